"""The HTML page. Every value passes through the template's escaping."""

import base64
import math
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from rlpolicy.errors import printable
from rlpolicy.report.charts import COLORS, Chart
from rlpolicy.report.groups import differing
from rlpolicy.report.summary import Summary


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "–"
    return (f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}").replace("-", "−")


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:,.1f} {unit}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _visible(value: Any) -> Any:
    """Control characters could reorder the text around a name, and a path's stray bytes cannot be written."""
    return printable(value) if type(value) is str else value  # a macro gives Markup, which is a subclass


def render(sections: Sequence[tuple[Summary, list[Chart]]], notes: Sequence[str]) -> str:
    """One page that needs no other file, no network and no script."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_visible, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": _number, "duration": _duration, "counted": _counted}
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = environment.from_string(files("rlpolicy.report").joinpath("page.html").read_text("utf-8"))
    groups = [group for summary, _ in sections for group in summary.task.groups]
    return template.render(
        sections=sections,
        notes=notes,
        groups=groups,
        runs=sum(len(group.runs) for group in groups),
        colors=COLORS,
        differing=differing,
    )
