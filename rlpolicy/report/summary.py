"""The numbers of a report.

Runs that differ only by seed make a `Group`, and the groups on one environment make a `Task`. A task's `Summary` says
which curves to show, and has a `Row` for each group with its final score and where its time went.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlpolicy.report.curves import Interval, interquartile_mean
from rlpolicy.report.events import ITERATIONS, TIMER
from rlpolicy.report.runs import Run
from rlpolicy.report.settings import ALGORITHM

MAX_CURVES = 12

_LABEL_SETTINGS = 3
_NUMBERED = re.compile(r"version_\d+|lightning_logs")
# Each return, and the same without the agents of opponents that do not learn.
_RETURNS = {f"{kind}/return_mean": f"{kind}/learner_return_mean" for kind in ("eval", "episode")}
_OPPONENT_SCORE = "eval/opponent_score"
_PHASES = {
    "sample": "sampling",
    "load": "loading",
    "learn": "learning",
    "first": "first learning, with any compiling",
    "validate": "validating",
    "other": "evaluating, saving, logging",
}
PHASES = tuple(_PHASES.values())


@dataclass(eq=False)
class Group:
    """The seeds of one configuration."""

    runs: list[Run]
    label: str = ""

    @property
    def values(self) -> dict[str, str]:
        return self.runs[0].settings.values

    @property
    def counted(self) -> list[Run]:
        """The runs that enter bands and means: the finished ones, or while there are none, all."""
        return [run for run in self.runs if not run.is_unfinished] or self.runs


@dataclass
class Task:
    """Groups whose returns and steps can be compared."""

    title: str
    axis: str
    groups: list[Group]


@dataclass
class Row:
    """One group's results.

    Attributes:
        scores: The final value of the task's metric in each counted run that has a finite one.
        iqm: Their interquartile mean.
        seconds: By phase, the mean over the counted runs.
        rate: Steps for each of those seconds.
    """

    group: Group
    scores: list[float]
    iqm: Interval | None
    seconds: dict[str, float]
    rate: float


@dataclass
class Summary:
    """One task's results.

    Attributes:
        metric: The tag whose final values are compared, if the runs have a return.
        tags: The curves to draw.
        rows: One for each group, the highest score first.
    """

    task: Task
    metric: str | None
    tags: list[str]
    rows: list[Row]


def tasks_of(runs: list[Run], notes: list[str]) -> list[Task]:
    """Sort `runs` into labelled groups, and those into tasks."""
    alike: dict[tuple[str, str], dict[object, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        # Without even its algorithm, nothing shows that two runs are seeds of one configuration.
        key = frozenset(run.settings.values.items()) if ALGORITHM in run.settings.values else run.name
        alike[_title(run), run.axis][key].append(run)
    tasks = []
    for (title, axis), members in sorted(alike.items()):
        groups = [Group(_without_repeats(seeds, notes)) for seeds in members.values()]
        _label(groups, runs)
        tasks.append(Task(title, axis, groups))
        if sum(ALGORITHM not in group.values for group in groups) > 1:
            notes.append(f"Some runs on {title} do not record their algorithm, so each stands alone.")
        if "<lambda> with spaces" in title and sum(len(group.runs) for group in groups) > 1:
            notes.append(f"The runs on {title} are matched by their spaces alone. A named function would be surer.")
    return tasks


def differing(groups: list[Group]) -> list[str]:
    """The settings that are not the same in all `groups`, algorithm and environment first and the Trainer's last."""
    names = {name for group in groups for name in group.values}
    varied = (name for name in names if len({group.values.get(name) for group in groups}) > 1)
    return sorted(varied, key=lambda name: (name not in (ALGORITHM, "env"), name.startswith("trainer."), name))


def _title(run: Run) -> str:
    """The name of the run's task: its environment or data, and where it was evaluated."""
    values = run.settings.values
    title = values.get("env") or values.get("path") or "Unknown environment"
    if title.endswith("<lambda>") and run.settings.spaces:
        title = f"<lambda> with spaces {run.settings.spaces}"
    title += _arguments(values, "env_kwargs.")
    elsewhere = values.get("trainer.eval_env", "") + _arguments(values, "trainer.eval_env_kwargs.")
    elsewhere += _arguments(values, "trainer.eval_env.")  # a function, with what it captures
    if opponents := _arguments(values, "trainer.eval_opponents."):
        elsewhere += f" against{opponents}"
    return f"{title}, evaluation: {elsewhere.strip()}" if elsewhere else title


def _arguments(values: dict[str, str], prefix: str) -> str:
    given = [f"{name.removeprefix(prefix)}={values[name]}" for name in sorted(values) if name.startswith(prefix)]
    return f" ({', '.join(given)})" if given else ""


def _without_repeats(runs: list[Run], notes: list[str]) -> list[Run]:
    """Keep one of each set of repeated runs, since copies would make the intervals too narrow.

    The seed alone does not show a repeat: a script that seeds once records that seed for all its runs.
    """
    kept: dict[object, Run] = {}
    for run in sorted(runs, key=lambda run: (run.steps, run.started), reverse=True):
        beginning = run.curves["train/loss"][1][:1].tobytes() if "train/loss" in run.curves else None
        key = run.origin if run.settings.seed is None else (run.settings.seed, beginning)
        if kept.setdefault(key, run) is not run:
            notes.append(f"{run.name} is left out: it repeats {kept[key].name}, with the same seed and settings.")
    return sorted(kept.values(), key=lambda run: (run.settings.seed or 0, run.started))


def _label(groups: list[Group], everything: list[Run]) -> None:
    """Name each group by its folder, its algorithm, and the settings that set it apart from that algorithm's others."""
    for algorithm in {group.values.get(ALGORITHM) for group in groups}:
        peers = [group for group in groups if group.values.get(ALGORITHM) == algorithm]
        names = _distinguishing(peers)
        more = "…" if len(names) < len(differing(peers)) else ""
        for group in peers:
            shown = [f"{name}={_shortened(group.values[name])}" for name in names if name in group.values]
            words = ", ".join(filter(None, (algorithm, *shown, more)))
            group.label = ": ".join(filter(None, (_own_folder(group, everything), words))) or group.runs[0].name
    uses = Counter(group.label for group in groups)
    for group in groups:
        if uses[group.label] > 1:
            group.label = f"{group.runs[0].name}: {group.label}"


def _shortened(value: str) -> str:
    return value if len(value) <= 30 else f"{value[:14]}…{value[-15:]}"


def _distinguishing(groups: list[Group]) -> list[str]:
    """A few settings that tell `groups` apart."""
    names = differing(groups)
    if len(names) <= _LABEL_SETTINGS:
        return names
    chosen: list[str] = []
    kinds = 1
    for name in sorted(names, key=lambda name: any(name not in group.values for group in groups)):
        if (more := len({tuple(map(group.values.get, [*chosen, name])) for group in groups})) > kinds:
            chosen, kinds = [*chosen, name], more
    return chosen[:_LABEL_SETTINGS]


def _own_folder(group: Group, everything: list[Run]) -> str:
    """The name of a folder that holds this group alone, which is what its owner calls it."""
    folder = Path(os.path.commonpath([run.folders[-1] for run in group.runs]))
    while _NUMBERED.fullmatch(folder.name):
        folder = folder.parent
    inside = (run for run in everything if run.folders[-1].parts[: len(folder.parts)] == folder.parts)
    is_shared = any(run.settings.values != group.values for run in inside)
    return "" if is_shared or folder.name == "runs" else folder.name


def summarize(task: Task, extra: Sequence[str], notes: list[str]) -> Summary:
    """Sum up one task, with the curves of the tags in `extra` too."""
    counted = [run for group in task.groups for run in group.counted]
    having = Counter(tag for run in counted for tag in run.curves)
    # Evaluation and training returns are never mixed: the one that more runs have stands for all.
    metric = max((tag for tag in _RETURNS if having[tag]), key=having.__getitem__, default=None)
    if having[_OPPONENT_SCORE]:  # a task's runs all have the same opponents
        metric = _OPPONENT_SCORE
    elif metric is not None and having[_RETURNS[metric]]:
        metric = _RETURNS[metric]
        _fill_learner_returns([run for group in task.groups for run in group.runs])
    usual = _usual_tags(sorted(having))
    if len(usual) > MAX_CURVES:
        notes.append(f"{task.title} shows the first {MAX_CURVES} of its {len(usual)} curves. --metric adds others.")
    tags = list(dict.fromkeys([*usual[:MAX_CURVES], *(tag for tag in extra if having[tag])]))
    rows = [_row(group, metric) for group in task.groups]
    for group in task.groups:
        notes += _caveats(group, metric, tags)
    return Summary(task, metric, tags, sorted(rows, key=lambda row: -row.iqm.value if row.iqm else math.inf))


def _fill_learner_returns(runs: list[Run]) -> None:
    """Where a lone policy plays every agent, the whole return is the learner's."""
    for run in runs:
        if not any(tag.startswith("policies/") for tag in run.curves):
            run.curves |= {own: run.curves[whole] for whole, own in _RETURNS.items() if whole in run.curves}


def _usual_tags(logged: list[str]) -> list[str]:
    """The curves that are drawn without being asked for: returns, or without episodes, losses and estimates."""
    members = "policies" if any(tag.startswith("policies/") for tag in logged) else "agents"
    patterns = [own if own in logged else whole for whole, own in reversed(_RETURNS.items())]
    patterns += [_OPPONENT_SCORE, "eval/[^/]+/win_rate", f"{members}/.+/return_mean"]
    if "episode/return_mean" not in logged:
        patterns += ["train/loss", "val/loss", "off_policy_estimation/.+/v_target"]
    return [tag for pattern in patterns for tag in logged if re.fullmatch(pattern, tag)]


def _row(group: Group, metric: str | None) -> Row:
    runs = group.counted
    scores = [score for run in runs if metric and math.isfinite(score := run.last(metric))]
    totals = dict.fromkeys(_PHASES, 0.0)
    steps = 0.0
    for run in runs:
        for tag, (_, values) in run.curves.items():
            if timer := TIMER.fullmatch(tag):
                totals[timer[1] if timer[1] in totals else "other"] += float(values[np.isfinite(values)].sum())
        steps += _timed_steps(*run.curves[ITERATIONS])
    totals["learn"] = max(totals["learn"] - totals["first"], 0.0)
    seconds = {_PHASES[phase]: total / len(runs) for phase, total in totals.items()}
    rate = steps / sum(totals.values()) if any(totals.values()) else math.nan
    return Row(group, scores, interquartile_mean(scores) if scores else None, seconds, rate)


def _timed_steps(steps: np.ndarray, iterations: np.ndarray) -> float:
    """The steps that the timers cover. That is all of them, unless the run's beginning is missing."""
    return float(steps[-1] - steps[0] + steps[0] / max(iterations[0], 1))


def _caveats(group: Group, metric: str | None, tags: list[str]) -> list[str]:
    notes = []
    for run in group.runs:
        if run.is_unfinished:
            fate = "" if run in group.counted else " It is drawn, but left out of bands and means."
            notes.append(f"{run.name} has {run.steps:,} of its {run.settings.total_steps:,} steps.{fate}")
        if bad := [tag for tag in tags if tag in run.curves and not np.isfinite(run.curves[tag][1]).all()]:
            notes.append(f"{run.name} has NaN or infinite values of {', '.join(bad)}, which are drawn as gaps.")
        if metric and run in group.counted and not math.isfinite(run.last(metric)):
            notes.append(f"{run.name} has no finite last {metric}, so it is left out of the interquartile mean.")
    if len({run.steps for run in group.counted}) > 1:
        notes.append(
            f"The runs of {group.label} differ in length. Their band ends with the shortest, and each is scored at "
            "its own end."
        )
    return notes
