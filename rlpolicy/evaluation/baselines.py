"""Players that need no training: a function of the raw observation, and random play."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from rlpolicy.envs.layers import changing_wrappers
from rlpolicy.envs.recipe import Recipe
from rlpolicy.errors import ConfigError
from rlpolicy.multiagent.opponents import RandomPlayer, Scripted
from rlpolicy.policy.base import Policy
from rlpolicy.spaces.choose import codec_for, narrowed

Player = Policy | Callable[..., Any] | str
"""A policy, a function of the raw observation, or "random"."""

_MAX_ENTITIES = 1024
_TRANSLATORS = (gym.ObservationWrapper, gym.ActionWrapper, gym.wrappers.FrameStackObservation)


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


def for_a_function(recipe: Recipe, is_recorded: bool) -> Recipe:
    """The environment without the `wrappers` that only translate for a policy, which a rule of thumb never knew of.

    A recording keeps them, because a policy that learns from it will have them.
    """
    own = copy.copy(recipe)
    own.wrappers = [(partial(_applied, wrapper, is_recorded), kwargs) for wrapper, kwargs in recipe.wrappers]
    return own


def _applied(wrapper: Callable[..., Any], is_recorded: bool, env: Any, /, **kwargs: Any) -> Any:
    wrapped = wrapper(env, **kwargs)
    if isinstance(wrapped, _TRANSLATORS) and wrapped.env is env and not is_recorded:
        return env
    for name in changing_wrappers(wrapped)[len(changing_wrappers(env)) :]:
        warnings.warn(
            f"The baseline plays through the wrapper {name}, which may change observations or actions. If the "
            "function was written for the bare environment, its results are wrong.",
            stacklevel=1,
        )
    return wrapped
