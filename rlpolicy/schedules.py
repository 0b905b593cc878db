"""Settings that change with the number of environment steps."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpolicy.arguments import number
from rlpolicy.errors import ConfigError

Scheduled = float | Sequence[Sequence[float | str]]
"""A constant, or `[step, value]` points joined by straight lines. A step may be a share such as `"50%"`."""


class Schedule(nn.Module):
    """A piecewise linear setting. Calling it gives a tensor, so a traced loss sees each new value."""

    current: Tensor

    def __init__(self, name: str, setting: Scheduled, low: float = 0.0, high: float = math.inf) -> None:
        super().__init__()
        self.name, self._limits = name, (low, high)
        self.register_buffer("current", torch.zeros(()), persistent=False)
        self.replace(setting)

    def replace(self, setting: Scheduled) -> None:
        """Follow another setting, from its first value."""
        name = self.name
        points = setting if isinstance(setting, list | tuple) else [(0, setting)]
        if not points or not all(map(_is_point, points)):
            raise ConfigError(
                f"{name} must be a number or a list of [step, value] points, such as "
                f"[[0, 3e-4], ['100%', 0]], but it is {setting!r}."
            )
        self._steps = [self._read_step(step) for step, _ in points]
        self._values = [number(name, value, *self._limits) for _, value in points]
        self.relative = any(is_share for _, is_share in self._steps)
        for shares in (False, True):
            self._check_order([step for step, is_share in self._steps if is_share == shares])
        if len(points) > 1 and not self.relative and self._steps[-1][0] <= 1:
            raise ConfigError(f"The {name} schedule ends after one step. For a share of the run, write '100%'.")
        self.value, self.varies = self._values[0], len(points) > 1
        self.current.fill_(self.value)

    def _read_step(self, step: float | str) -> tuple[float, bool]:
        if isinstance(step, str) and step.endswith("%") and step[:-1].strip().replace(".", "", 1).isdecimal():
            return float(step[:-1]) / 100, True
        return number(f"A step of the {self.name} schedule (or a share such as '50%')", step, 0), False

    def _check_order(self, steps: list[float]) -> None:
        if any(later <= earlier for earlier, later in pairwise(steps)):
            raise ConfigError(f"The steps of the {self.name} schedule must rise; each point is [step, value].")

    def move_to(self, env_steps: int, horizon: int | None) -> None:
        """Take the value for `env_steps`, in a run of `horizon` steps."""
        if self.varies:
            self.value = float(np.interp(env_steps, self.steps_in(horizon), self._values))
            self.current.fill_(self.value)

    def steps_in(self, horizon: int | None) -> list[float]:
        """The step of each point, in a run of `horizon` steps."""
        if self.relative and horizon is None:
            raise ConfigError(
                f"The {self.name} schedule uses percentages, but the run's length is unknown. "
                "Set total_steps (or max_epochs), or write the schedule in steps."
            )
        steps = [step * (horizon or 0) if is_share else step for step, is_share in self._steps]
        self._check_order(steps)
        return steps

    def forward(self) -> Tensor:
        return self.current


class SettingSchedule:
    """A setting of an environment: a constant, or `[step, value]` points.

    Numbers are joined by straight lines. Any other value holds until the next point, and so do numbers that
    are written as `{"hold": points}`.

    Attributes:
        rounds: Whether a line between points that are all ints gives ints.
    """

    rounds = False

    def __init__(self, name: str, setting: Any) -> None:
        holds = isinstance(setting, Mapping) and set(setting) == {"hold"}
        points = (
            setting["hold"] if holds else setting if isinstance(setting, list | tuple | Mapping) else [(0, setting)]
        )
        if not (isinstance(points, list | tuple) and points and all(map(_is_point, points))):
            raise ConfigError(
                f"{name} must be one value, [step, value] points such as [[0, 0.1], ['50%', 0.5]], or "
                f"{{hold: points}}, but it is {setting!r:.200}."
            )
        self._values = [value for _, value in points]
        are_numbers = all(isinstance(value, Real) and not isinstance(value, bool) for value in self._values)
        text = next((value for value in self._values if isinstance(value, str)), None)
        if not holds and text is not None and any(isinstance(value, Real) for value in self._values):
            raise ConfigError(
                f"{name} has the text {text!r:.60} among numbers. If that is meant, write {{hold: points}}."
            )
        self._holds = holds or not are_numbers or len(points) == 1
        line = [(step, value if are_numbers else 0) for step, value in points]
        self._line = Schedule(name, line, low=-math.inf)

    def at(self, env_steps: int, horizon: int | None) -> Any:
        """The value for `env_steps`, in a run of `horizon` steps."""
        steps = self._line.steps_in(horizon)
        if self._holds:
            return self._values[max(bisect_right(steps, env_steps) - 1, 0)]
        value = float(np.interp(env_steps, steps, self._values))
        return round(value) if self.rounds and all(isinstance(point, int) for point in self._values) else value


def _is_point(point: Any) -> bool:
    return isinstance(point, list | tuple) and len(point) == 2
