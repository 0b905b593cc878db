"""One learning curve from those of several seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlpolicy.errors import ConfigError
from rlpolicy.report.intervals import half_width

MAX_POINTS = 1000

Curve = tuple[np.ndarray, np.ndarray]


class Band(NamedTuple):
    """The mean over seeds at each step, and its 95% Student's t interval, which is NaN for a single seed."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def band(curves: Sequence[Curve]) -> Band:
    """The band of one `(steps, values)` for each seed, at up to `MAX_POINTS` of the steps that they logged.

    It covers only the steps that every seed has reached: nothing is extrapolated, and the mean never jumps because
    a seed has dropped out. Between its own points a curve is a straight line. A value that is not finite leaves a gap.
    """
    seeds = [_in_order(*curve) for curve in curves]
    if not seeds:
        raise ConfigError("A band needs at least one curve.")
    first, last = max(steps[0] for steps, _ in seeds), min(steps[-1] for steps, _ in seeds)
    grid = np.unique(np.concatenate([steps for steps, _ in seeds]))
    grid = grid[(grid >= first) & (grid <= last)]
    if len(grid) > MAX_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, MAX_POINTS).round().astype(int)]
    values = np.stack([np.interp(grid, *seed) for seed in seeds])
    mean, half = values.mean(0), half_width(values)
    return Band(grid, mean, mean - half, mean + half)


def _in_order(steps: np.ndarray, values: np.ndarray) -> Curve:
    steps, values = np.asarray(steps, dtype=float), np.asarray(values, dtype=float)
    if steps.ndim != 1 or steps.shape != values.shape or not len(steps):
        raise ConfigError(
            f"A curve needs one value for each of its steps, and at least one; got {steps.shape} and {values.shape}."
        )
    order = np.argsort(steps, kind="stable")
    return steps[order], np.where(np.isfinite(values), values, np.nan)[order]
