"""Options whose default depends on the run's length."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from rlpolicy.schedules import Schedule

LONG_RUN = 20_000
"""A run needs more `total_steps` than this for its algorithm's `long_run_defaults`."""


class RunDefaults:
    """Gives each option that was left at `None` a constant, or during a long run the algorithm's choice.

    Attributes:
        unset: Those options, each with its constant.
    """

    unset: Mapping[str, Any] = MappingProxyType({})
    _in_use: Mapping[str, Any] = MappingProxyType({})

    def given_or(self, name: str, given: Any, constant: Any) -> Any:
        """The value that a constructor gives an option."""
        if given is not None:
            return given
        self.unset = {**self.unset, name: constant}
        return constant

    def use_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Give the `unset` options these values. Any that had one before goes back to its constant."""
        for name, constant in self.unset.items():
            if (value := defaults.get(name, constant)) == self._in_use.get(name, constant):
                continue
            if isinstance(schedule := getattr(self, name), Schedule):
                schedule.replace(value)
            else:
                setattr(self, name, value)
        self._in_use = dict(defaults)
