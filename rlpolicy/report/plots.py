"""Drawing on matplotlib's axes."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from rlpolicy.report.curves import Band
from rlpolicy.report.lettering import literal


def draw_band(axes: Axes, band: Band, label: str | None = None, color: str | None = None) -> Line2D:
    """Draw the mean as a line over its interval, and return the line. `label` is shown as it is written."""
    name = None if label is None else literal(label)
    marker = "o" if np.isfinite(band.mean).sum() == 1 else ""
    (line,) = axes.plot(band.steps, band.mean, label=name, color=color, marker=marker, linewidth=1.8, zorder=3)
    if marker:  # a single step has no width to shade
        axes.vlines(band.steps, band.low, band.high, color=line.get_color(), alpha=0.25, linewidth=6)
    elif np.isfinite(band.low).any():
        axes.fill_between(band.steps, band.low, band.high, color=line.get_color(), alpha=0.16, linewidth=0)
    return line
