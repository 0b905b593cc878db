"""Student's t distribution, for confidence intervals."""

import math

import numpy as np


def _t_coverage(angle: float, degrees: int) -> float:
    """`P(|T| < √degrees · tan(angle))` under Student's t, which is a finite sum for whole `degrees`."""
    cosine, odd = math.cos(angle), degrees % 2
    steps = np.arange(1 + odd, degrees - 2, 2)
    series = (1 + np.cumprod(steps / (steps + 1) * cosine**2).sum()) * (degrees > 1)
    return float(2 / math.pi * (angle + math.sin(angle) * cosine * series) if odd else math.sin(angle) * series)


def t_quantile(confidence: float, degrees: int) -> float:
    """The `t` within which a Student's t variable lies, on either side of 0, with probability `confidence`."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_coverage(middle, degrees) < confidence else (low, middle)
    return math.sqrt(degrees) * math.tan(low)
