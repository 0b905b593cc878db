"""Players that need no training: random play, and a function of the raw observation."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from rlpolicy.batch import MASK
from rlpolicy.collect.observer import StepObserver, copy_raw
from rlpolicy.collect.single_agent import SingleAgentStepper
from rlpolicy.envs.episode_metrics import EpisodeMetrics
from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.vector import Envs
from rlpolicy.envs.wrappers import changing_wrappers, layers
from rlpolicy.errors import ConfigError
from rlpolicy.multiagent.opponents import RandomPlayer, Scripted
from rlpolicy.policy.actor import Step
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.script import ScriptActor, ScriptInput
from rlpolicy.spaces.choose import codec_for, narrowed

Player = Policy | Callable[..., Any] | str
"""A policy, a function of the raw observation, or "random"."""

_MAX_ENTITIES = 1024
_OBSERVATION_WRAPPERS = (gym.ObservationWrapper, gym.wrappers.FrameStackObservation)


def as_policy(player: Player) -> Policy:
    """The policy itself, or a new one that plays as the baseline does."""
    if isinstance(player, Policy):
        return player
    if isinstance(player, str) and player == "random":
        return RandomPlayer()
    if not callable(player) or isinstance(player, type):
        fix = "Wrap it in a function, as in lambda obs: model.predict(obs)[0]."
        if isinstance(player, type | str | os.PathLike):
            fix = "Make an instance of it." if isinstance(player, type) else "Open a checkpoint with rp.load first."
        raise ConfigError(
            f'The player must be a policy, a function of the observation or "random", but it is {player!r:.80}. {fix}'
        )
    return Scripted(player)


def storable_space(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """An observation space without the keys that no array can hold, such as text."""
    if not isinstance(space, spaces.Dict):
        return narrowed(space, None, _MAX_ENTITIES)
    kept = {}
    for key, child in space.items():
        try:
            kept[key] = codec_for(storable_space(child), "obs").space
        except ConfigError:
            continue
    return spaces.Dict(kept) if kept else space


class ScriptStepper(SingleAgentStepper):
    """Asks a function for each action, showing it the environment's own observation and info.

    Args:
        title: What an error message calls the episode.
    """

    def __init__(
        self, envs: Envs, actor: ScriptActor, metrics: EpisodeMetrics, observers: Sequence[StepObserver], title: str
    ) -> None:
        super().__init__(envs, actor, metrics, observers)
        self._script, self._title, self._steps = actor, title, 0
        self._probe = next((layer for layer in reversed(layers(envs.built()[0])) if isinstance(layer, _Probe)), None)

    def choose(self, obs: Any, noise: np.ndarray | None) -> tuple[Any, Step]:
        envs, live, (mask, _) = self.envs, self.envs.live(), self.masks.read(obs)
        self._steps += 1
        inputs = {}
        for env in range(envs.count):
            if live is None or live[env]:  # the function is not asked about an episode that is over
                raw, info = envs.latest(env)
                raw = raw if self._probe is None else self._probe.latest_obs
                own_mask = None if mask is None else mask[env].copy()
                inputs[env] = ScriptInput(raw, info, own_mask, None, f"{self._title}, step {self._steps:,}")
        chosen, step = self._script.ask(inputs, envs.count)
        filler, space = next(iter(chosen.values())), envs.actions.space
        empty: Any = create_empty_array(space, envs.count)
        actions = concatenate(space, [chosen.get(env, filler) for env in range(envs.count)], empty)
        return actions, step if mask is None else step | {MASK: mask}


def factory_for_script(factory: EnvFactory, is_recorded: bool) -> EnvFactory:
    """The environment that a function plays: it was written for the observations and actions beneath `wrappers`.

    Wrappers that only convert observations or actions for a policy are left out. A recording keeps those of
    observations, because a policy that learns from it will have them, and the function is shown what they were given.
    Any other wrapper must pass observations and actions on unchanged.
    """
    own = copy.copy(factory)
    own.wrappers = [(partial(_wrap, wrapper, is_recorded), kwargs) for wrapper, kwargs in factory.wrappers]
    return own


def _wrap(wrapper: Callable[..., Any], is_recorded: bool, env: Any, /, **kwargs: Any) -> Any:
    probe = _Probe(env) if isinstance(env, gym.Env) else None
    # A function may look at the type of its argument, or unwrap it. So it gets the probe only if that is needed.
    is_class = isinstance(getattr(wrapper, "func", wrapper), type)
    inner = probe if is_class and probe is not None else env
    wrapped = wrapper(inner, **kwargs)
    is_one_layer = getattr(wrapped, "env", None) is inner
    if isinstance(wrapped, (*_OBSERVATION_WRAPPERS, gym.ActionWrapper)) and is_one_layer and not is_recorded:
        return env
    added = changing_wrappers(wrapped)[len(changing_wrappers(inner)) :]
    if not added:
        return wrapped
    if probe is not None and inner is env and any(layer is env for layer in layers(wrapped)):
        wrapped = wrapper(probe, **kwargs)
    if probe is None or not any(layer is probe for layer in layers(wrapped)):
        raise _wrapper_error(added, "may change observations or actions")
    if isinstance(wrapped, _OBSERVATION_WRAPPERS) and is_one_layer:
        return wrapped
    return _PassThroughCheck(wrapped, probe, added)


def _wrapper_error(names: list[str], problem: str) -> ConfigError:
    return ConfigError(
        f"The wrapper {', '.join(names)} {problem}, but a function plays the environment beneath its wrappers. Leave "
        "it out of wrappers; or if the function was written for it, give env as a callable that includes it."
    )


class _Probe(gym.Wrapper[Any, Any, Any, Any]):
    """Goes beneath a user's wrapper, and keeps copies of what passes. It forwards all public attributes."""

    _obs: Any = None
    _actions: list[Any]

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._actions = []

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("env", "reset", "step") or name.startswith("_"):  # forwarding a patched method would recurse
            super().__setattr__(name, value)
        else:
            setattr(self.env, name, value)

    @property
    def latest_obs(self) -> Any:
        return self._obs

    def take_last_action(self, default: Any) -> Any:
        """The last action that has passed since the previous call, if any has."""
        actions, self._actions = self._actions, []
        return actions[0] if actions else default

    def reset(self, **how: Any) -> Any:
        result = self.env.reset(**how)
        self._obs = copy_raw(result[0])
        return result

    def step(self, action: Any) -> Any:
        self._actions = [copy_raw(action)]
        result = self.env.step(action)
        self._obs = copy_raw(result[0])
        return result


class _PassThroughCheck(gym.Wrapper[Any, Any, Any, Any]):
    """Raises as soon as the wrappers between it and a probe change an observation or an action."""

    def __init__(self, env: gym.Env[Any, Any], probe: _Probe, names: list[str]) -> None:
        super().__init__(env)
        self._probe, self._names = probe, names

    def reset(self, **how: Any) -> Any:
        result = self.env.reset(**how)
        self._probe.take_last_action(None)  # a wrapper may take steps of its own in a reset
        return self._checked(result)

    def step(self, action: Any) -> Any:
        sent = copy_raw(action)
        result = self.env.step(action)
        if not _are_equal(sent, self._probe.take_last_action(sent)):
            raise _wrapper_error(self._names, "changes actions")
        return self._checked(result)

    def _checked(self, result: Any) -> Any:
        if not _are_equal(result[0], self._probe.latest_obs):
            raise _wrapper_error(self._names, "changes observations")
        return result


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_are_equal(first[key], second[key]) for key in first)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return bool(np.array_equal(first, second))
