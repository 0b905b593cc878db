"""Means over seeds, with their confidence intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlpolicy.functional.student import t_quantile

CONFIDENCE = 0.95


class Interval(NamedTuple):
    """An estimate and its bounds, which are NaN for a single seed."""

    value: float
    low: float
    high: float


def half_width(values: np.ndarray, kept: int | None = None) -> np.ndarray:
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
    cut = math.floor(len(ordered) / 4)
    middle = ordered[cut : len(ordered) - cut]
    mean, half = float(middle.mean()), float(half_width(ordered.clip(middle[0], middle[-1]), len(middle)))
    return Interval(mean, mean - half, mean + half)
