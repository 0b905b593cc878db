"""Holding environments to Gymnasium's interface, with messages that say how to meet it."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.envs.group import add_env_index
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.spaces.base import Codec

BOOLEANS = frozenset((bool, np.bool_))
TIME_LIMIT_KEY = "TimeLimit.truncated"
"""How the `gym` package, whose `step` had one flag, said in `info` that it was a time limit."""


def checked_reset(result: Any) -> tuple[Any, dict[str, Any]]:
    """What a Gymnasium `reset` returned, if it is an observation and an info."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvError(f"reset() must return (observation, info), but it returned {result!r:.80}")
    return result


def flags_of(name: str, raw: Any, count: int = 1) -> np.ndarray:
    """So many end flags as booleans. Truth alone would take "False" and [False] for an end, and None for none."""
    try:
        values = np.asarray(raw.cpu() if hasattr(raw, "cpu") else raw)
    except (TypeError, ValueError):
        values = np.asarray(None)
    if values.dtype == object and all(type(value) in BOOLEANS for value in values.flat):
        values = values.astype(bool)
    if values.dtype.kind in "biuf" and (values.size == count or not values.ndim) and np.isin(values, (0, 1)).all():
        return np.broadcast_to(values.astype(bool).ravel(), count)
    each = "" if count == 1 else f" for each of the {count} environments"
    raise EnvError(
        f"{name} must be True or False (or 1 or 0){each}, but it is {raw!r:.80}; step() must return "
        "(observation, reward, terminated, truncated, info), in that order"
    )


def flag_of(name: str, raw: Any) -> bool:
    """One of those."""
    return bool(
        raw
        if type(raw) in BOOLEANS or (isinstance(raw, int | float | np.number) and raw in (0, 1))
        else flags_of(name, raw)[0]
    )


def _type_name(value: Any) -> str:
    return str(getattr(value, "dtype", type(value).__name__))


def refuse_swapped(reward: Any, terminated: Any) -> None:
    """A reward of 0 or 1 would pass for a flag, and a flag for a reward. Only their types tell."""
    if "bool" in _type_name(reward) and "float" in _type_name(terminated):
        raise EnvError(
            f"step() gave the reward {reward!r:.40} and terminated={terminated!r:.40}, which look swapped; it must "
            "return (observation, reward, terminated, truncated, info), with booleans as the two flags"
        )


def episode_end(reward: Any, terminated: Any, truncated: Any, info: Any) -> tuple[bool, bool]:
    """Whether one step terminated its episode, and whether it truncated it."""
    if type(terminated) not in BOOLEANS:
        refuse_swapped(reward, terminated)
    terminated, truncated = flag_of("terminated", terminated), flag_of("truncated", truncated)
    if terminated and isinstance(info, Mapping) and flag_of(TIME_LIMIT_KEY, info.get(TIME_LIMIT_KEY, False)):
        return False, True
    return terminated, truncated


def bad_step(result: Any, error: Exception, codec: Codec, *leading: int) -> EnvError:
    """The error for a result of `step` that could not be stored."""
    if isinstance(result, tuple) and len(result) == 5:
        codec.check(result[0], *leading)
    return EnvError(
        "step() must return (observation, reward, terminated, truncated, info), with one number as the "
        f"reward, but it returned {result!r:.200} ({error})"
    )


def check_copies(envs: Sequence[Any]) -> None:
    """Refuse ordinary environments that are not alike, or not apart."""
    for name in ("observation_space", "action_space"):
        if not all(hasattr(env, name) for env in envs):
            raise ConfigError(f"{type(envs[0]).__name__} must set self.{name} in its __init__.")
        if any(getattr(env, name) != getattr(envs[0], name) for env in envs):
            raise ConfigError(f"Every copy of the environment must have the same {name}.")
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise ConfigError("The env callable returned the same environment twice. It must build a new one.")


def reset_one(env: gym.Env[Any, Any], index: int, **how: Any) -> tuple[Any, dict[str, Any]]:
    """The observation and the info that environment `index` begins an episode with."""
    try:
        result = env.reset(**how)
    except Exception as error:
        if isinstance(error, TypeError) and any(f"argument {name!r}" in str(error) for name in how):
            raise EnvError("reset() must be declared as reset(self, *, seed=None, options=None)") from error
        add_env_index(error, index)
        raise
    return checked_reset(result)
