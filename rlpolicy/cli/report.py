"""`rlpolicy report`. It imports neither torch nor Lightning, so it starts at once."""

import math
from collections.abc import Sequence

from rlpolicy.cli.parser import Parser
from rlpolicy.errors import printable
from rlpolicy.report.summary import Row
from rlpolicy.report.writing import write_report


def _score(row: Row) -> str:
    if row.iqm is None:
        return "no return"
    if math.isnan(row.iqm.low):
        return f"{row.iqm.value:.5g} (one seed, so no interval)"
    return "{:.5g} (95% interval {:.5g} to {:.5g}, ".format(*row.iqm) + f"{len(row.scores)} seeds)"


def run(arguments: Sequence[str]) -> None:
    """Write the page and its PNGs, and print the scores."""
    description = "Compare runs on one HTML page: curves across seeds, interquartile means, times and settings."
    parser = Parser("report", description=description)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN_DIR", help="run folders, or folders that hold them at any depth")
    add("-o", "--output", default="report.html", help="the page (default: report.html); PNGs go to report_plots/")
    add("--metric", action="append", default=[], metavar="TAG", help="also draw this, as in train/entropy; repeatable")
    options = parser.parse_intermixed_args(arguments)
    report = write_report(options.runs, options.output, options.metric)
    lines = []
    for summary in report.summaries:
        method = f", interquartile mean of the last {summary.metric}" if summary.metric else ""
        lines.append(summary.task.title + method)
        lines += [f"  {row.group.label}: {_score(row)}" for row in summary.rows]
    lines += [f"Note: {note}" for note in report.notes]
    lines += [f"Plots: {image.parent}" for image in report.images[:1]]
    print("\n".join(map(printable, [*lines, f"Report: {report.page}"])))
