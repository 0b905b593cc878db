"""Curricula: settings of the environments that change during a run, and are restored when it resumes."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from rlpolicy.arguments import record, to_plain
from rlpolicy.credentials import hidden
from rlpolicy.envs.group import EnvGroup
from rlpolicy.errors import CheckpointError, ConfigError
from rlpolicy.schedules import SettingSchedule

CURRICULUM_VERSION = 1
# Gymnasium's own methods, which would reach any attribute or the simulator's state.
_NOT_SETTERS = ("set_attr", "set_wrapper_attr", "set_state")

Change = dict[str, Any]
"""One setting as it is stored: an attribute's `name` and `value`, or a method's `name`, `args` and `kwargs`."""


def _is_setter(name: str) -> bool:
    """Whether calls of this method are remembered and repeated. A checkpoint can call no other."""
    return name.startswith("set_") and name not in _NOT_SETTERS


class Curriculum:
    """Remembers what was set, so that it can set it again in environments that are newly opened.

    Args:
        schedules: As the `curriculum` of a DataModule.
        env_kwargs: Those of the environments. One that differs on a resume wins over what was saved.
    """

    def __init__(self, schedules: Mapping[str, Any] | None, env_kwargs: Mapping[str, Any]) -> None:
        if not isinstance(schedules, Mapping | None):
            raise ConfigError(f"curriculum must be like {{noise: [[0, 0.1], ['50%', 0.5]]}}, but it is {schedules!r}.")
        self._schedules = {name: SettingSchedule(f"curriculum.{name}", s) for name, s in (schedules or {}).items()}
        self._env_kwargs = record(env_kwargs)["init_args"]
        self._changes: dict[Any, Change] = {}  # oldest first
        self._lost: set[str] = set()  # the names of changes that cannot be made again
        self._overwritten: set[str] = set()  # those that the user has been warned of
        self._logged_texts: dict[str, str] = {}

    def set_attr(self, envs: EnvGroup, name: str, value: Any) -> None:
        """Set an attribute of each environment, and remember it."""
        self._refuse_scheduled(name)
        self._change(envs, {"name": name, "value": value})

    def call(self, envs: EnvGroup, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Call a method of each environment. A call of a setter is remembered."""
        self._refuse_scheduled(name)
        if isinstance(name, str) and _is_setter(name):
            return self._change(envs, {"name": name, "args": list(args), "kwargs": kwargs})
        results = envs.call(name, *args, **kwargs)
        if all(result is None for result in results):  # it returned nothing, so it presumably changed something
            self._lost.add(name)
        return results

    def _refuse_scheduled(self, name: str) -> None:
        if name in self._schedules:
            raise ConfigError(f"{name} is in the curriculum, whose schedule would overwrite it. Use one or the other.")

    def _change(self, envs: EnvGroup, change: Change) -> list[Any]:
        name = change["name"]
        if not _has_a_credential(change):
            envs.note_change(change)
        results = _apply(change, envs)
        try:
            change = _unpacked(_packed(change))  # a copy, which the caller cannot change later
        except TypeError as error:
            warnings.warn(f"{name} will not be restored on resume, because its {error}.", stacklevel=4)
        # `set_price("tea", 2)` replaces the last call for tea, but not the one for coffee.
        arguments = _arguments(change)
        key = name, tuple(arguments), repr(list(arguments.values())[:-1])
        self._changes.pop(key, None)
        self._changes[key] = change
        if envs.restarts is not None:
            envs.restarts.changes = list(self._changes.values())
        return results

    def repeat_in(self, envs: EnvGroup) -> None:
        """Check the schedules' names in environments that were just opened, and bring those up to date."""
        for name, schedule in self._schedules.items():
            is_method = envs.is_method(name)
            if is_method and not _is_setter(name):
                raise ConfigError(f"curriculum.{name} must name an attribute, or a method of your own named set_….")
            schedule.rounds = is_method or isinstance(envs.get_attr(name)[0], int | np.integer)
        changes, self._changes, self._logged_texts = self._changes, {}, {}
        for change in changes.values():
            try:
                self._change(envs, change)
            except ConfigError:  # an attribute that only a reset creates
                self._lost.add(change["name"])
        self._report_lost()
        envs.on_restart(self.catch_up)

    def catch_up(self, envs: EnvGroup) -> None:
        """Make every change again, as in the environments of a worker that was replaced."""
        lost = set(self._lost)
        for change in self._changes.values():
            try:
                _apply(change, envs)
            except ConfigError:
                lost.add(change["name"])
        _warn_of_lost(lost)

    def _report_lost(self) -> None:
        _warn_of_lost(self._lost)
        self._lost = set()

    def move_to(self, envs: EnvGroup, env_steps: int, horizon: int | None) -> None:
        """Give the environments the scheduled values that have changed."""
        self._warn_of_overwritten(envs)
        current = {change["name"]: _logged_value(change) for change in self._changes.values()}
        for name, schedule in self._schedules.items():
            value = schedule.at(env_steps, horizon)
            if name not in current or repr(current[name]) != repr(value):
                how = {"args": [value], "kwargs": {}} if envs.is_method(name) else {"value": value}
                self._change(envs, {"name": name, **how})

    def _warn_of_overwritten(self, envs: EnvGroup) -> None:
        """An environment that draws a setting anew at each reset would make the logged value wrong."""
        for change in self._changes.values():
            name, value = change["name"], change.get("value")
            if isinstance(value, Real | str) and name not in self._overwritten:
                found = envs.get_attr(name)[0]
                if _differs(found, value):
                    self._overwritten.add(name)
                    warnings.warn(
                        f"{name} was set to {value!r:.80}, but the environment has since made it {found!r:.80}. Set "
                        "something that reset() and step() only read.",
                        stacklevel=1,
                    )

    def log(self, trainer: Trainer, step: int) -> None:
        """Log the values that are in force from `step` on: numbers as curves, and the rest as text."""
        if not self._changes:
            return
        values = {}
        for change in self._changes.values():
            if not _has_a_credential(change):
                name = change["name"] if "value" in change else change["name"].removeprefix("set_")
                values[f"curriculum/{name}"] = _logged_value(change)
        numbers = {tag: float(value) for tag, value in values.items() if isinstance(value, Real)}
        texts = {tag: f"{value!r:.1000}" for tag, value in values.items() if tag not in numbers}
        trainer.callback_metrics.update({tag: torch.tensor(x, dtype=torch.float64) for tag, x in numbers.items()})
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if numbers:
                logger.log_metrics(numbers, step=step)
            for tag, text in texts.items() - self._logged_texts.items():
                with suppress(OSError):  # a full disk must not end the run
                    if add_text := getattr(getattr(logger, "experiment", None), "add_text", None):
                        add_text(tag, "    " + " ".join(text.split()), step)  # indented, so it is not Markdown
        self._logged_texts = texts

    def state_dict(self) -> dict[str, Any]:
        """Plain data; empty if nothing was ever set."""
        changes, lost = [], set(self._lost)
        for change in self._changes.values():
            if _has_a_credential(change):  # the program that set it sets it again
                continue
            try:
                changes.append(_packed(change))
            except TypeError:
                lost.add(change["name"])
        if not (changes or lost):
            return {}
        kwargs = {c["name"]: self._env_kwargs.get(c["name"]) for c in changes}
        return {"format_version": CURRICULUM_VERSION, "changes": changes, "lost": sorted(lost), "env_kwargs": kwargs}

    def load_state_dict(self, envs: EnvGroup, state: Any) -> None:
        """Set what a checkpoint holds. It wins over what was set before the resume, but not over a schedule."""
        try:
            if (version := state["format_version"]) != CURRICULUM_VERSION:
                raise CheckpointError(f"The checkpoint's curriculum has format version {version!r}. Upgrade rlpolicy.")
            changes, kwargs = [_checked(_unpacked(change)) for change in state["changes"]], dict(state["env_kwargs"])
            self._lost = set(map(str, state["lost"]))
        except CheckpointError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise CheckpointError(f"The checkpoint's curriculum is damaged: {error!r}. Use an earlier one.") from error
        self._report_lost()
        for change in changes:
            name = change["name"]
            if self._env_kwargs.get(name, kwargs.get(name)) != kwargs.get(name):
                continue
            try:
                if "value" in change:
                    _packed(envs.get_attr(name)[0])  # a file may not replace an object, such as `spec`
                self._change(envs, change)
            except (ConfigError, TypeError) as error:
                warnings.warn(f"The checkpoint's setting {name!r:.80} was not restored: {error}", stacklevel=1)


def _apply(change: Change, envs: EnvGroup) -> list[Any]:
    if "value" not in change:
        return envs.call(change["name"], *change["args"], **change["kwargs"])
    envs.set_attr(change["name"], change["value"])
    return []


def _warn_of_lost(names: set[str]) -> None:
    if lost := sorted(names):
        warnings.warn(
            f"These environments are new, so what was done to the last ones by {lost!r:.200} is not in force. "
            "What is restored is plain data, given to a method named set_… or to an attribute that __init__ makes.",
            stacklevel=1,
        )


def _differs(found: Any, value: Any) -> bool:
    """A property may store a number as a float32, or text as an object, without having changed it."""
    if isinstance(found, Real) and isinstance(value, Real):
        return not math.isclose(found, value, rel_tol=1e-6)
    return isinstance(found, str) and found != value


def _arguments(change: Change) -> dict[int | str, Any]:
    """A change's values, by position or keyword."""
    return {0: change["value"]} if "value" in change else {**dict(enumerate(change["args"])), **change["kwargs"]}


def _logged_value(change: Change) -> Any:
    values = list(_arguments(change).values())
    return values[0] if len(values) == 1 else values


def _has_a_credential(change: Change) -> bool:
    named = {change["name"]: [change.get("value"), change.get("args"), change.get("kwargs")]}
    return hidden(named) is not named


def _checked(change: Any) -> Change:
    """Refuse a saved change that is neither an attribute's value nor a call of a setter."""
    kinds = {key: type(value) for key, value in change.items()}
    is_call = kinds == {"name": str, "args": list, "kwargs": dict} and _is_setter(change["name"])
    if not (is_call or (kinds.keys() == {"name", "value"} and kinds["name"] is str)):
        raise CheckpointError(f"The checkpoint asks the environment for {change!r:.200}, which a file may not do.")
    return change


def _packed(value: Any) -> Any:
    """`to_plain`, with numpy's arrays of numbers as tensors."""
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if type(value) in (list, tuple):
        return type(value)(map(_packed, value))
    return {to_plain(k): _packed(v) for k, v in value.items()} if type(value) is dict else to_plain(value)


def _unpacked(value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, value)
