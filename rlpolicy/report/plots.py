"""Drawing with matplotlib: a band on axes of your own, and the charts of a report."""

import io
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from rlpolicy.errors import printable
from rlpolicy.report.curves import Band, band
from rlpolicy.report.summary import PHASES, Row, Summary

# One for each group that is drawn. The first six are Okabe and Ito's, which colour-blind readers tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#8c564b", "#7f8c1f", "#444444")

_PHASE_COLORS = dict(zip(PHASES, ("#2a9d8f", "#e9c46a", "#34506b", "#9db4c9", "#e07a5f", "#d5d8dc"), strict=True))
_INK, _MUTED = "#1c2430", "#5b6675"
_STYLE = {
    "font.size": 10,
    "text.color": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c5cbd3",
    "axes.labelcolor": _MUTED,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "grid.color": "#eceff2",
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
    "legend.frameon": False,
    "legend.fontsize": 9,
}
_WIDTH, _LINE = 5.6, 0.2  # inches
_COLUMNS = 56  # letters in a line of a title or a label
_FONT = "DejaVu Sans"  # comes with matplotlib

Wrap = Callable[[str], str]
"""Shortens a name, breaks it into lines, and spells out the letters that no font has."""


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


class Chart(NamedTuple):
    """A picture, the words for its file's name, and what it shows."""

    name: str
    description: str
    png: bytes


def charts_of(summary: Summary) -> Iterator[Chart]:
    """The curves, the final scores and the times of the best groups, as many as there are colours."""
    rows, task = summary.rows[: len(COLORS)], summary.task
    fonts, spelt = fonts_for([task.title, *summary.tags, *(row.group.label for row in rows)])

    def wrap(text: str) -> str:
        text = printable(text).translate(spelt)
        lines = textwrap.wrap(
            text if len(text) <= 110 else f"{text[:54]}…{text[-54:]}", _COLUMNS, break_on_hyphens=False
        )
        return "\n".join(lines)

    # Each function draws on the axes, and returns the height in inches that its figure needs.
    drawings: list[tuple[str, str, Callable[..., float]]]
    drawings = [(tag, _breakable(tag), partial(_curves, tag=tag, axis=task.axis)) for tag in summary.tags]
    if any(row.iqm for row in rows):
        drawings.append(("iqm", f"Interquartile mean of the last {summary.metric}", _scores))
    if any(any(row.seconds.values()) for row in rows):
        drawings.append(("time", "Where the time went", _times))
    for name, heading, draw in drawings:
        # The default style first, because a user's own may hand all text to TeX.
        with matplotlib.style.context(["default", _STYLE | {"font.family": fonts}]):
            figure = Figure(layout="constrained")
            axes = figure.subplots()
            height = draw(figure, axes, rows, wrap)
            title = literal(wrap(task.title))
            above = axes.set_title(literal(wrap(heading)), loc="left", fontsize=10.5, fontweight="bold")
            axes.annotate(title, (0, 1.25), xycoords=above, va="bottom", color=_MUTED, fontsize=9)
            figure.set_size_inches(_WIDTH, height + _LINE * title.count("\n"))
            png = io.BytesIO()
            figure.savefig(png, format="png", dpi=170)
        yield Chart(name, f"{heading}, on {task.title}", png.getvalue())


def _breakable(tag: str) -> str:
    """A long tag then wraps at its last slash, and not within a word."""
    return "/ ".join(tag.rsplit("/", 1)) if len(tag) > _COLUMNS else tag


def _curves(figure: Figure, axes: Axes, rows: list[Row], wrap: Wrap, tag: str, axis: str) -> float:
    lines, seen = 0, []
    for row, color in zip(rows, COLORS, strict=False):
        curves = [run.curves[tag] for run in row.group.counted if tag in run.curves]
        for run in row.group.runs:
            if tag in run.curves:
                steps, values = run.curves[tag]
                seen.append(values[np.isfinite(values)])
                marker = "." if len(steps) == 1 else ""
                axes.plot(steps, values, color=color, alpha=0.4, linewidth=0.6, marker=marker)
        if curves:
            seeds = f"{len(curves)} seeds" if len(curves) > 1 else "1 seed, no band"
            label = f"{wrap(row.group.label)} ({seeds})"
            draw_band(axes, band(curves), label, color)
            lines += 1 + label.count("\n")
    _limit_to(axes, np.concatenate([np.empty(0), *seen]))
    axes.set(xlabel=axis)
    axes.set_xlim(left=0)
    axes.xaxis.set(
        major_locator=MaxNLocator(6, steps=[1, 2, 5, 10], integer=True), major_formatter=EngFormatter(sep="")
    )
    if lines:
        figure.legend(loc="outside lower left")
    return 3.5 + _LINE * lines


def _limit_to(axes: Axes, values: np.ndarray) -> None:
    """Keep the y axis near the `values`. The interval of two seeds is so wide that it would flatten every curve."""
    if len(values) and (margin := 0.15 * np.ptp(values)):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, values.min() - margin), min(high, values.max() + margin))


def _name_rows(axes: Axes, rows: list[Row], wrap: Wrap) -> float:
    """Put each name above its row, where a long one takes no room from the data. Returns the rows' height."""
    names = [literal(wrap(row.group.label)) for row in rows]
    for place, name in enumerate(names):
        axes.text(0.005, place - 0.2, name, transform=axes.get_yaxis_transform(), va="bottom", size=9, in_layout=False)
    axes.set(yticks=[], ylim=(len(rows) - 0.6, -0.85))
    axes.spines["left"].set_visible(False)
    return (len(rows) + 0.25) * (0.5 + _LINE * max(name.count("\n") for name in names))


def _scores(figure: Figure, axes: Axes, rows: list[Row], wrap: Wrap) -> float:
    for place, (row, color) in enumerate(zip(rows, COLORS, strict=False)):
        if row.iqm is not None:
            if math.isfinite(row.iqm.low):
                axes.barh(place, row.iqm.high - row.iqm.low, 0.3, row.iqm.low, color=color, alpha=0.25)
            axes.plot(row.scores, [place] * len(row.scores), "o", color=color, markersize=4, alpha=0.8)
            axes.vlines(row.iqm.value, place - 0.17, place + 0.17, color=_INK, linewidth=2, zorder=3)
    axes.use_sticky_edges = False
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.set_xlabel("line: IQM     bar: 95% interval     dots: seeds")
    return 1.2 + _name_rows(axes, rows, wrap)


def _times(figure: Figure, axes: Axes, rows: list[Row], wrap: Wrap) -> float:
    left = np.zeros(len(rows))
    for phase, color in _PHASE_COLORS.items():
        seconds = np.array([row.seconds[phase] for row in rows])
        if seconds.any():
            axes.barh(range(len(rows)), seconds, 0.3, left, color=color, label=phase)
        left += seconds
    axes.set_xlabel("seconds of a run, mean over seeds")
    figure.legend(loc="outside lower left", ncols=2)
    return 1.8 + _name_rows(axes, rows, wrap)


def literal(text: str) -> str:
    """`text` such that `$x$` is no formula, and a legend does not skip it for its leading underscore."""
    text = text.replace("$", r"\$")
    return "\N{ZERO WIDTH SPACE}" + text if text.startswith("_") else text


def fonts_for(texts: Iterable[str]) -> tuple[list[str], dict[int, str]]:
    """The installed families that cover `texts`, and a table for `str.translate` that spells out what none does."""
    missing, families = {ord(letter) for text in texts for letter in text}, []
    installed = {f.name: f.fname for f in font_manager.fontManager.ttflist if (f.style, f.weight) == ("normal", 400)}
    # The Last Resort font draws a box for every letter, and TeX's fonts draw other signs than their tables say.
    others = sorted(name for name in installed if not name.startswith(("Last Resort", "cm", "STIX")))
    for family in (_FONT, *others):
        with suppress(OSError, RuntimeError):  # a font that is gone, or has bitmaps only
            covered = missing & font_manager.get_font(installed[family]).get_charmap().keys()
            if covered or family == _FONT:
                families.append(family)
            missing -= covered
        if not missing:
            break
    return families, {code: ascii(chr(code))[1:-1] for code in missing}
