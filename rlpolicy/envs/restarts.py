"""Rebuilding an environment that has raised one of the exceptions in `restart_on`."""

import builtins
import sys
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from rlpolicy.credentials import hidden_in_text
from rlpolicy.envs.attributes import call_method, set_attribute
from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.errors import ConfigError, EnvError, RLPolicyError, did_you_mean, summarize

if TYPE_CHECKING:
    from rlpolicy.envs.group import EnvBackend

PAUSES = (0, 1, 2, 4, 8)
"""The seconds to wait before each attempt, while an environment fails without having taken a step."""


def exception_names(restart_on: Any) -> list[str]:
    """The names of exceptions that are given as classes or by name. A checkpoint can hold those."""
    given = restart_on if isinstance(restart_on, list | tuple) else () if restart_on is None else [restart_on]
    known = [name for name, value in vars(builtins).items() if _is_exception(value)]
    names = [_name_of(kind) if _is_exception(kind) else kind for kind in given]
    for name in names:
        if not (isinstance(name, str) and (name in known or "." in name or ":" in name)):
            raise ConfigError(
                f"restart_on takes exceptions, such as ConnectionError or my_simulator.Crashed, but it has {name!r}."
                f"{did_you_mean(str(name), known)}"
            )
    return [name.rpartition("/")[2].replace(".py:", ".").replace(":", ".") for name in names]


def _is_exception(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Exception)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _is_named(error: BaseException | None, name: str) -> bool:
    """A name is never imported, because it may come from a checkpoint. An error's own module has been loaded."""
    module, _, attribute = name.rpartition(".")
    exported = getattr(sys.modules.get(module), attribute, None)
    return any(kind is exported or _name_of(kind) == name for kind in type(error).__mro__)


class EnvRestarts:
    """The restarts of one group of environments.

    Attributes:
        seeds: For each environment, the seed from which that of its next copy is derived.
        changes: What the curriculum has set, oldest first, which a new copy must get too.
        first_index: The run's number for the group's first environment.
    """

    def __init__(self, factory: EnvFactory, names: Sequence[str]) -> None:
        self._factory, self._names = factory, names
        self.seeds: dict[int, int] = {}
        self.changes: list[dict[str, Any]] = []
        self.first_index = 0
        self._failures: Counter[int] = Counter()  # in a row
        self._failed_at: dict[int, int] = {}

    def applies_to(self, error: Exception) -> bool:
        """Whether the user has named this error. rlpolicy's own checks always stop the run."""
        return not isinstance(error, RLPolicyError) and any(_is_named(error, name) for name in self._names)

    def rebuild(self, backend: "EnvBackend", index: int, error: Exception, step: int) -> int:
        """Replace the environment that raised `error` at this `step` of the group. Returns the seed to reset with."""
        if step > self._failed_at.get(index, step) + 1:
            self._failures[index] = 0
        self._failed_at[index] = step
        while self._failures[index] < len(PAUSES):
            problem = hidden_in_text(summarize(error), self._factory.kwargs)
            warnings.warn(f"Rebuilding environment {self.first_index + index}, which raised {problem}", stacklevel=1)
            time.sleep(PAUSES[self._failures[index]])
            self._failures[index] += 1
            try:
                backend.call("rebuild", {index: (partial(self._make, self.first_index + index),)})
            except _StillFails as failure:
                error = failure
            else:
                self.seeds[index] = derive_seed(self.seeds.get(index, index), Stream.ENVIRONMENTS)
                return self.seeds[index]
        raise EnvError(
            f"environment {index} has failed {len(PAUSES) + 1} times in a row, despite restart_on"
        ) from error

    def _make(self, index: int) -> Any:
        """A new environment with the curriculum's settings. It runs in the environment's own process."""
        try:
            env = self._factory.make(index)
            for change in self.changes:
                with suppress(ConfigError):  # an attribute that only a reset creates
                    apply_change(env, change)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, ConfigError) else error  # the factory wraps what it meets
            if isinstance(cause, Exception) and self.applies_to(cause):
                raise _StillFails(summarize(cause)) from error
            raise
        return env


class _StillFails(Exception):
    """Building the new environment raised one of the exceptions too."""


def apply_change(env: Any, change: dict[str, Any]) -> None:
    """Set an attribute or call a method, as the curriculum has."""
    if "value" in change:
        set_attribute(env, change["name"], change["value"])
    else:
        call_method(env, change["name"], tuple(change["args"]), change["kwargs"])
