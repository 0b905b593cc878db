"""The docs' tables and learning curves, from the results of bench_scores.py."""

import re
import statistics
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from score_tasks import TASKS, TUNED, Task

from rlpolicy.report.curves import band
from rlpolicy.report.plots import draw_band

Results = dict[str, dict[int, dict[str, Any]]]
HEADLINE = ("ppo/lunarlander", "ppo/halfcheetah", "ppo/hopper", "mappo/simple_spread")


def verdict(task: Task, runs: dict[int, dict[str, Any]]) -> str:
    """Only a task with all its seeds can have reached its bar."""
    if len(runs) < task.seeds:
        return f"**{len(runs)} of {task.seeds} seeds run**"
    scores = [run["score"] for run in runs.values()]
    return "reached" if (min if task.every_seed else statistics.mean)(scores) >= task.bar else "**missed**"


def number(value: float) -> str:
    return (f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}").replace("-", "−")


def _score_cells(runs: dict[int, dict[str, Any]]) -> list[str]:
    """The mean, and each seed's score."""
    scores = [runs[seed]["score"] for seed in sorted(runs)]
    return [number(statistics.mean(scores)) if scores else "", "; ".join(map(number, scores))]


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def table(tasks: list[Task], results: Results) -> str:
    """For the terminal: whether each task has reached its bar."""
    rows = [
        [task.name, *_score_cells(results[task.name]), number(task.bar), verdict(task, results[task.name])]
        for task in tasks
    ]
    return markdown(["task", "mean", "each seed", "bar", "verdict"], rows)


def page_table(tasks: list[Task], results: Results) -> str:
    """For the docs: each task's scores beside its reference."""
    rows = []
    for task in tasks:
        title = f"{task.title} (`{task.name}`)"
        steps = EngFormatter(sep="")(task.steps) + (" updates" if task.data else "")
        mean, each_seed = _score_cells(results[task.name])
        if len(results[task.name]) < task.seeds:
            each_seed += f" {verdict(task, results[task.name])}"
        rows.append([title, steps, mean, each_seed, task.reference])
    return markdown(["task", "steps", "mean", "each seed", "reference"], rows)


def draw(tasks: list[Task], results: Results, path: Path, columns: int) -> None:
    """A panel for each task that plays while it learns."""
    tasks = [task for task in tasks if results[task.name] and not (task.data or task.opponent or task.success)]
    rows = -(-len(tasks) // columns) or 1
    figure = Figure(figsize=(3.1 * columns, 2.3 * rows), layout="constrained")
    for place, task in enumerate(tasks, 1):
        axes, curves = figure.add_subplot(rows, columns, place), [run["curve"] for run in results[task.name].values()]
        draw_band(axes, band([tuple(np.transpose(curve)) for curve in curves]))
        if task.reference_score is not None:
            axes.axhline(task.reference_score, color="0.4", linestyle=":", linewidth=1)
        scores = [run["score"] for run in results[task.name].values()]
        axes.plot([task.steps] * len(scores), scores, "o", color="C1", markersize=4, zorder=4)
        axes.set_title(textwrap.fill(task.title, 36), fontsize=9)
        axes.xaxis.set(major_locator=MaxNLocator(4), major_formatter=EngFormatter(sep=""))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("environment steps", fontsize=9)
    figure.supylabel("return", fontsize=9)
    figure.savefig(path, dpi=90, metadata={"Software": None})


def with_tables(page: str, results: Results) -> str:
    """The page, with the table of `results`."""
    return with_table(page, "tuned", page_table(TUNED, results))


def with_table(page: str, mark: str, text: str) -> str:
    """The page, with `text` in place of the table after a mark."""
    return re.sub(rf"<!-- {mark} -->\n\n(\|.*\n)*", f"<!-- {mark} -->\n\n{text}\n", page)


def write(results: Results, docs: Path) -> None:
    page = docs / "scores.md"
    page.write_text(with_tables(page.read_text("utf-8"), results), "utf-8")
    draw(TUNED, results, docs / "scores.png", 3)
    draw([TASKS[name] for name in HEADLINE], results, docs / "scores-headline.png", len(HEADLINE))
