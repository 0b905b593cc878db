"""Statistics over seeds: the band around a learning curve, and the interquartile mean of final scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlpolicy.errors import ConfigError
from rlpolicy.functional.student import t_quantile

MAX_POINTS = 1000
CONFIDENCE = 0.95

Curve = tuple[np.ndarray, np.ndarray]
"""Steps, and the value at each."""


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
    mean, half = values.mean(0), _half_width(values)
    return Band(grid, mean, mean - half, mean + half)


def _in_order(steps: np.ndarray, values: np.ndarray) -> Curve:
    steps, values = np.asarray(steps, dtype=float), np.asarray(values, dtype=float)
    if steps.ndim != 1 or steps.shape != values.shape or not len(steps):
        raise ConfigError(
            f"A curve needs one value for each of its steps, and at least one; got {steps.shape} and {values.shape}."
        )
    order = np.argsort(steps, kind="stable")
    return steps[order], np.where(np.isfinite(values), values, np.nan)[order]


class Interval(NamedTuple):
    """An estimate and its bounds, which are NaN for a single seed."""

    value: float
    low: float
    high: float


def _half_width(values: np.ndarray, kept: int | None = None) -> np.ndarray:
    """`t(kept − 1) · √(Σ(x − x̄)² / (kept · (kept − 1)))` over the first axis; with all kept, Student's interval."""
    kept = len(values) if kept is None else kept
    if kept < 2:
        return np.full(values.shape[1:], np.nan)
    squares = np.square(values - values.mean(0)).sum(0)
    return t_quantile(CONFIDENCE, kept - 1) * np.sqrt(squares / (kept * (kept - 1)))


def interquartile_mean(scores: Sequence[float]) -> Interval:
    """The mean without the lowest and the highest `⌊n / 4⌋` scores, and Yuen's t interval for it.

    A percentile bootstrap never reaches past the scores themselves, so with a few seeds it is far too narrow.
    """
    ordered = np.sort(np.asarray(scores, dtype=float))
    cut = len(ordered) // 4
    middle = ordered[cut : len(ordered) - cut]
    mean, half = float(middle.mean()), float(_half_width(ordered.clip(middle[0], middle[-1]), len(middle)))
    return Interval(mean, mean - half, mean + half)
