"""`rp.write_report`: the HTML page and its charts. matplotlib and jinja2 are optional, so they are imported late."""

import base64
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from rlpolicy.checkpoints.outputs import PAGE, PLOT, checked_output, whole_file
from rlpolicy.errors import ConfigError, did_you_mean, printable
from rlpolicy.report.runs import read_runs
from rlpolicy.report.summary import Summary, differing, summarize, tasks_of
from rlpolicy.storage import AnyPath, PathOrUrl, RemotePath, as_path, is_dir

if TYPE_CHECKING:
    from rlpolicy.report.plots import Chart


@dataclass
class Report:
    """What `write_report` has written.

    Attributes:
        page: The HTML file.
        images: The charts that it embeds, as PNG files.
        summaries: The numbers, one for each environment.
        notes: What the page says of runs that are unfinished, damaged or left out.
    """

    page: AnyPath
    images: list[AnyPath]
    summaries: list[Summary]
    notes: list[str]


def write_report(
    runs: PathOrUrl | Iterable[PathOrUrl], output: PathOrUrl = "report.html", metrics: str | Sequence[str] = ()
) -> Report:
    """Compare runs on one self-contained page. Its charts also go to a folder beside it, `report_plots`.

    Args:
        runs: Run folders, or folders that hold them at any depth.
        output: The page.
        metrics: Logged tags to draw beside the returns, such as `train/entropy`.
    """
    if missing := [name for name in ("matplotlib", "jinja2") if find_spec(name) is None]:
        raise ConfigError(f"A report needs {' and '.join(missing)}: pip install 'rlpolicy[report]'")
    from rlpolicy.report.plots import charts_of

    page, metrics = as_path(output), [metrics] if isinstance(metrics, str) else metrics
    if page.suffix.lower() not in (".html", ".htm") or is_dir(page):
        raise ConfigError(f"The output must be an HTML file, such as report.html, but it is {str(page)!r}.")
    real_page = checked_output(page, PAGE)
    notes: list[str] = []
    found = read_runs([runs] if isinstance(runs, str | os.PathLike | RemotePath) else list(runs), notes)
    logged = {tag for run in found for tag in run.curves}
    for tag in metrics:
        if tag not in logged:
            raise ConfigError(f"No run has logged {tag!r}.{did_you_mean(tag, logged)} TensorBoard lists the tags.")
    summaries = [summarize(task, metrics, notes) for task in tasks_of(found, notes)]
    sections = [(summary, list(charts_of(summary))) for summary in summaries]
    images: dict[AnyPath, bytes] = {}
    for summary, charts in sections:
        for chart in charts:
            stem = f"{_slug(summary.task.title)}-{_slug(chart.name)}"
            while (path := page.with_name(f"{page.stem}_plots") / f"{stem}.png") in images:
                stem += f"-{len(images)}"
            images[path] = chart.png
    outputs = {checked_output(path, PLOT): png for path, png in images.items()}
    try:
        for path, content in (outputs | {real_page: _render(sections, notes).encode()}).items():
            with whole_file(path) as temporary:
                temporary.write_bytes(content)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another output.") from None
    return Report(page, list(images), summaries, notes)


def _slug(text: str) -> str:
    """A part of a file's name that is safe on every system."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[-60:].strip("-") or "chart"


def _render(sections: Sequence[tuple[Summary, list["Chart"]]], notes: Sequence[str]) -> str:
    """One page that needs no other file, no network and no script. Every value is escaped."""
    import jinja2

    from rlpolicy.report.plots import COLORS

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


def _number(value: float) -> str:
    if not math.isfinite(value):
        return "–"
    return (f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}").replace("-", "−")


def _duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:,.1f} {unit}"


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _visible(value: Any) -> Any:
    """Control characters could reorder the text around a name, and a path's stray bytes cannot be written."""
    return printable(value) if type(value) is str else value  # a macro gives Markup, which is a subclass
