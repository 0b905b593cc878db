"""The table of scores that `rlpolicy fit --seeds` ends with. Each run leaves its own in a file for the command."""

import json
import os
import statistics
from collections.abc import Mapping
from pathlib import Path

SCORES_FILE = "RLPOLICY_SCORES_FILE"
"""The environment variable that names a run's file."""

Scores = dict[str, float]

# Each column's tags. The first that a run has logged counts.
_COLUMNS = {
    "evaluation return": ("eval/learner_return_mean", "eval/return_mean"),
    "training return": ("episode/learner_return_mean", "episode/return_mean"),
    "held-out loss": ("val/loss",),
}


def leave_scores(metrics: Mapping[str, float]) -> None:
    """Write a run's last scores to its file."""
    logged = {column: [metrics[tag] for tag in tags if tag in metrics] for column, tags in _COLUMNS.items()}
    scores = {column: float(values[0]) for column, values in logged.items() if values}
    Path(os.environ[SCORES_FILE]).write_text(json.dumps(scores))


def read_scores(file: Path) -> Scores:
    """What a run has left, if anything."""
    return json.loads(file.read_text()) if file.exists() else {}


def score_table(by_seed: Mapping[int, Scores]) -> list[str]:
    """A line for each seed, then the mean and the sample's standard deviation of each score that all have."""
    columns = [column for column in _COLUMNS if any(column in scores for scores in by_seed.values())]
    rows = {str(seed): scores for seed, scores in by_seed.items()}
    whole = {
        name: [own[name] for own in rows.values()] for name in columns if all(name in own for own in rows.values())
    }
    if len(by_seed) > 1 and whole:
        means = {name: statistics.fmean(values) for name, values in whole.items()}
        squares = {name: sum((value - means[name]) ** 2 for value in values) for name, values in whole.items()}
        rows |= {"mean": means, "std": {name: (total / (len(by_seed) - 1)) ** 0.5 for name, total in squares.items()}}
    cells = [["seed", *columns]]
    cells += [
        [label, *(f"{own[name]:,.6g}" if name in own else "-" for name in columns)] for label, own in rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in cells] if columns else []
