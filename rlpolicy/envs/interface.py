"""Holding environments to Gymnasium's interface, with messages that say how to meet it."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from rlpolicy.envs.group import blame
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.spaces.base import Codec


def checked_reset(result: Any) -> tuple[Any, dict[str, Any]]:
    """What a Gymnasium `reset` returned, if it is an observation and an info."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvError(f"reset() must return (observation, info), but it returned {result!r:.80}")
    return result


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
        blame(error, index)
        raise
    return checked_reset(result)
