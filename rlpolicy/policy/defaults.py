"""Options whose default depends on the run's length."""

from collections.abc import Mapping
from operator import attrgetter
from types import MappingProxyType
from typing import Any

from rlpolicy.schedules import Schedule, Scheduled

LONG_RUN = 20_000
"""A run needs more `total_steps` than this for its algorithm's `long_run_defaults`."""


def falling_from(value: float) -> Scheduled:
    """A schedule that falls to 0 over the run."""
    return (0, value), ("100%", 0)


def first_rate(total_steps: int) -> float:
    """A learning rate for continuous control: 1e-3 up to 100,000 steps, then less in proportion, down to 3e-4."""
    return min(max(100 / total_steps, 3e-4), 1e-3)


class RunDefaults:
    """Gives each option that was left at `None` a constant, or during a long run the algorithm's choice.

    Attributes:
        unset: Those options, each with its constant. A name such as `a.b` is a `Schedule` of the attribute `a`.
        defaults_in_use: The values that a long run has given some of them.
    """

    unset: Mapping[str, Any] = MappingProxyType({})
    defaults_in_use: Mapping[str, Any] = MappingProxyType({})

    def given_or(self, name: str, given: Any, constant: Any) -> Any:
        """The value that a constructor gives an option."""
        if given is not None:
            return given
        self.unset = {**self.unset, name: constant}
        return constant

    def use_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Give the `unset` options these values. Any that had one before goes back to its constant."""
        for name, constant in self.unset.items():
            before, value = self.defaults_in_use.get(name, constant), defaults.get(name, constant)
            if value == before:
                continue
            is_scheduled = isinstance(own := attrgetter(name)(self), Schedule)
            if is_scheduled and value is not None:
                own.replace(value)
            elif is_scheduled or own == before:  # else the user has assigned it since
                setattr(self, name, Schedule(name, value) if isinstance(value, tuple) else value)
        self.defaults_in_use = {name: defaults[name] for name in self.unset if name in defaults}
