"""Players that need no training: a function of the raw observation, and random play."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.layers import changing_wrappers, layers
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.raw import copied
from rlpolicy.multiagent.opponents import RandomPlayer, Scripted
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.choose import codec_for, narrowed

Player = Policy | Callable[..., Any] | str
"""A policy, a function of the raw observation, or "random"."""

_MAX_ENTITIES = 1024
_TRANSLATE_OBSERVATIONS = (gym.ObservationWrapper, gym.wrappers.FrameStackObservation)


def as_policy(player: Player) -> Policy:
    """The policy itself, or a new one that plays as the baseline does."""
    if isinstance(player, Policy):
        return player
    if isinstance(player, str) and player == "random":
        return RandomPlayer()
    if not callable(player) or isinstance(player, type):
        raise ConfigError(
            f'The player must be a policy, a function of the observation or "random", but it is {player!r:.80}. '
            "Open a checkpoint with rp.load first, and make an instance of a class."
        )
    return Scripted(player)


def storable(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """An observation space without the keys that no array can hold, such as text."""
    if not isinstance(space, spaces.Dict):
        return narrowed(space, None, _MAX_ENTITIES)
    kept = {}
    for key, child in space.items():
        try:
            kept[key] = codec_for(storable(child), "obs").space
        except ConfigError:
            continue
    return spaces.Dict(kept) if kept else space


def for_a_function(recipe: EnvFactory, is_recorded: bool) -> EnvFactory:
    """The environment without the `wrappers` that only translate for a policy, which a rule of thumb never knew of.

    A recording keeps them, because a policy that learns from it will have them. The function then sees the
    `bare_observation`. Any other wrapper must pass observations and actions on unchanged.
    """
    own = copy.copy(recipe)
    own.wrappers = [(partial(_applied, wrapper, is_recorded), kwargs) for wrapper, kwargs in recipe.wrappers]
    return own


def bare_observation(env: Any, shown: Any) -> Any:
    """The latest observation from beneath the wrappers that `for_a_function` has kept; with none, the one `shown`."""
    return next((layer._obs for layer in reversed(layers(env)) if isinstance(layer, _Beneath)), shown)


def _applied(wrapper: Callable[..., Any], is_recorded: bool, env: Any, /, **kwargs: Any) -> Any:
    wrapped = wrapper(env, **kwargs)
    is_single = getattr(wrapped, "env", None) is env
    if isinstance(wrapped, (*_TRANSLATE_OBSERVATIONS, gym.ActionWrapper)) and is_single and not is_recorded:
        return env
    if not (added := changing_wrappers(wrapped)[len(changing_wrappers(env)) :]):
        return wrapped
    innermost = next((layer for layer in layers(wrapped) if getattr(layer, "env", None) is env), None)
    if not isinstance(innermost, gym.Wrapper):
        raise _unclear(added, "may change observations or actions")
    innermost.env = beneath = _Beneath(env)
    return wrapped if isinstance(wrapped, _TRANSLATE_OBSERVATIONS) and is_single else _Above(wrapped, beneath, added)


def _unclear(names: list[str], problem: str) -> ConfigError:
    return ConfigError(
        f"The wrapper {', '.join(names)} {problem}, but a function plays the environment beneath its wrappers. Leave "
        "it out of wrappers; or if the function was written for it, give env as a callable that includes it."
    )


class _Beneath(gym.Wrapper[Any, Any, Any, Any]):
    """Notes what passes beneath a wrapper, to which it looks like the environment itself."""

    _obs: Any = None
    _action: Any = None

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("env", "step") and not name.startswith("_"):
            return setattr(self.env, name, value)
        super().__setattr__(name, value)

    def reset(self, **how: Any) -> Any:
        result = self.env.reset(**how)
        self._obs = copied(result[0])
        return result

    def step(self, action: Any) -> Any:
        self._action = copied(action)
        result = self.env.step(action)
        self._obs = copied(result[0])
        return result


class _Above(gym.Wrapper[Any, Any, Any, Any]):
    """Stops as soon as the wrappers between it and `beneath` change an observation or an action."""

    def __init__(self, env: gym.Env[Any, Any], beneath: _Beneath, names: list[str]) -> None:
        super().__init__(env)
        self._beneath, self._names = beneath, names

    def reset(self, **how: Any) -> Any:
        return self._checked(self.env.reset(**how))

    def step(self, action: Any) -> Any:
        self._beneath._action = sent = copied(action)
        result = self.env.step(action)
        if not _is_same(sent, self._beneath._action):
            raise _unclear(self._names, "changes actions")
        return self._checked(result)

    def _checked(self, result: Any) -> Any:
        if not _is_same(result[0], self._beneath._obs):
            raise _unclear(self._names, "changes observations")
        return result


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_same(first[key], second[key]) for key in first)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return bool(np.array_equal(first, second))
