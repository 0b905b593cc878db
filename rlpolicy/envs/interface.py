"""Calling `reset` and `step`, and checking their results against Gymnasium's interface."""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from rlpolicy.errors import EnvError

BOOLEANS = frozenset((bool, np.bool_))
TIME_LIMIT_KEY = "TimeLimit.truncated"
"""The key in `info` by which the old `gym` package, whose `step` had one flag, marked a time limit."""


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def with_gradients(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorates what calls an environment, which so runs in torch's ordinary mode and may train a model of its own."""

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        torch = sys.modules.get("torch")  # a worker need not have it
        if torch is None or torch.is_grad_enabled():
            return function(*args, **kwargs)
        with torch.set_grad_enabled(True):
            return function(*args, **kwargs)

    return call


def checked_reset(result: Any) -> tuple[Any, dict[str, Any]]:
    """What a Gymnasium `reset` returned, if it is an observation and an info."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise EnvError(f"reset() must return (observation, info), but it returned {result!r:.80}")
    return result


def flags_of(name: str, raw: Any, count: int = 1) -> np.ndarray:
    """`count` end flags as booleans. Plain `bool()` would take "False" and [False] for true, and accept None."""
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


def _flag_of(name: str, raw: Any) -> bool:
    if type(raw) in BOOLEANS or (isinstance(raw, int | float | np.number) and raw in (0, 1)):
        return bool(raw)
    return bool(flags_of(name, raw)[0])


def _type_name(value: Any) -> str:
    return str(getattr(value, "dtype", type(value).__name__))


def refuse_swapped(reward: Any, terminated: Any) -> None:
    """Raise if the reward and the flag seem to have changed places. With values of 0 and 1, only the types show it."""
    if "bool" in _type_name(reward) and "float" in _type_name(terminated):
        raise EnvError(
            f"step() gave the reward {reward!r:.40} and terminated={terminated!r:.40}, which look swapped; it must "
            "return (observation, reward, terminated, truncated, info), with booleans as the two flags"
        )


def episode_end(reward: Any, terminated: Any, truncated: Any, info: Any) -> tuple[bool, bool]:
    """Whether one step terminated its episode, and whether it truncated it."""
    if type(terminated) not in BOOLEANS:
        refuse_swapped(reward, terminated)
    terminated, truncated = _flag_of("terminated", terminated), _flag_of("truncated", truncated)
    if terminated and isinstance(info, Mapping) and _flag_of(TIME_LIMIT_KEY, info.get(TIME_LIMIT_KEY, False)):
        return False, True
    return terminated, truncated


def bad_step(result: Any, error: Exception) -> EnvError:
    """The error for a result of `step` that could not be stored."""
    reward: Any = result[1] if isinstance(result, tuple) and len(result) == 5 else None
    if isinstance(reward, Mapping | list | tuple) or getattr(reward, "ndim", 0) > 0:
        by_agent = "; if that is by agent, derive the environment from rp.MultiAgentEnv"
        return EnvError(
            f"step() must give one number as the reward, but it gave {reward!r:.80}; to combine several objectives, "
            f"add a wrapper, and give it to evaluations too{by_agent if isinstance(reward, Mapping) else ''}"
        )
    return EnvError(
        "step() must return (observation, reward, terminated, truncated, info), with one number as the "
        f"reward, but it returned {result!r:.200} ({error})"
    )
