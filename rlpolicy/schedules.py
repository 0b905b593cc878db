"""Settings that change with the number of environment steps."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from rlpolicy.arguments import number
from rlpolicy.errors import ConfigError

Scheduled = float | Sequence[Sequence[float | str]]
"""A constant, or `[step, value]` points joined by straight lines. A step may be a share such as `"50%"`."""


class Schedule(nn.Module):
    """A piecewise linear setting. Calling it gives a tensor, so a compiled loss sees each new value."""

    current: Tensor

    def __init__(self, name: str, setting: Scheduled, low: float = 0.0, high: float = math.inf) -> None:
        super().__init__()
        self.name = name
        points = setting if isinstance(setting, list | tuple) else [(0, setting)]
        if not points or not all(isinstance(point, list | tuple) and len(point) == 2 for point in points):
            raise ConfigError(
                f"{name} must be a number or a list of [step, value] points, such as "
                f"[[0, 3e-4], ['100%', 0]], but it is {setting!r}."
            )
        self._steps = [self._read_step(step) for step, _ in points]
        self._values = [number(name, value, low, high) for _, value in points]
        self.relative = any(is_share for _, is_share in self._steps)
        for shares in (False, True):
            self._check_order([step for step, is_share in self._steps if is_share == shares])
        if len(points) > 1 and not self.relative and self._steps[-1][0] <= 1:
            raise ConfigError(f"The {name} schedule ends after one step. For a share of the run, write '100%'.")
        self.value, self.varies = self._values[0], len(points) > 1
        self.register_buffer("current", torch.tensor(self.value), persistent=False)

    def _read_step(self, step: float | str) -> tuple[float, bool]:
        if isinstance(step, str) and step.endswith("%") and step[:-1].strip().replace(".", "", 1).isdecimal():
            return float(step[:-1]) / 100, True
        return number(f"A step of the {self.name} schedule (or a share such as '50%')", step, 0), False

    def _check_order(self, steps: list[float]) -> None:
        if any(later <= earlier for earlier, later in pairwise(steps)):
            raise ConfigError(f"The steps of the {self.name} schedule must rise; each point is [step, value].")

    def move_to(self, env_steps: int, horizon: int | None) -> None:
        """Take the value for `env_steps`, in a run of `horizon` steps."""
        if not self.varies:
            return
        if self.relative and horizon is None:
            raise ConfigError(
                f"The {self.name} schedule uses percentages, but the run's length is unknown. "
                "Set total_steps (or max_epochs), or write the schedule in steps."
            )
        steps = [step * (horizon or 0) if is_share else step for step, is_share in self._steps]
        self._check_order(steps)
        self.value = float(np.interp(env_steps, steps, self._values))
        self.current.fill_(self.value)

    def forward(self) -> Tensor:
        return self.current
