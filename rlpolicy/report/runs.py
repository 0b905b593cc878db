"""Finding run folders, and joining a resumed run to its beginning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import Path

import numpy as np

from rlpolicy.errors import ConfigError, StorageError, printable
from rlpolicy.report.curves import Curve
from rlpolicy.report.events import EVENT_FILES, ITERATIONS, EventLog
from rlpolicy.report.settings import ALGORITHM, RunSettings, read_run_settings
from rlpolicy.report.tables import TABLE, TableLog
from rlpolicy.storage import (
    AnyPath,
    PathOrUrl,
    absolute,
    as_path,
    common_folder,
    is_dir,
    is_file,
    is_url,
    resolved,
    walk,
)

MAX_RUNS = 1000


@dataclass(eq=False)
class Run:
    """One training run, which may have been resumed in further folders.

    Attributes:
        folders: The one in which it began, then those in which it was resumed. They are shortened for display.
        settings: Those of the last folder.
        started: The clock when the last folder began; for a table, its first iteration.
        origin: Tells the run from others. A copy of the run has the same.
        place: The real path of the last folder.
    """

    folders: list[Path]
    settings: RunSettings
    curves: dict[str, Curve]
    started: float
    origin: float
    place: AnyPath

    @property
    def name(self) -> str:
        return self.folders[-1].as_posix()

    @property
    def steps(self) -> int:
        return int(self.curves[ITERATIONS][0][-1])

    @property
    def axis(self) -> str:
        return "environment steps" if "counters/env_steps_sampled" in self.curves else "gradient updates"

    @property
    def is_unfinished(self) -> bool:
        """It is still running, or was stopped."""
        return self.steps < (self.settings.total_steps or 0) and not self.settings.ended_early

    def last(self, tag: str) -> float:
        """The latest value of `tag`, or NaN."""
        return float(self.curves[tag][1][-1]) if tag in self.curves else math.nan


def read_runs(paths: Sequence[PathOrUrl], notes: list[str]) -> list[Run]:
    """The runs in or under `paths`, oldest first. What the reader should know of them goes to `notes`."""
    folders = _find(paths)
    base, parts = common_folder(folder.parent for folder in folders), []
    for folder in folders:
        name = Path(str(folder).removeprefix("" if base is None else str(base.parent)).lstrip("/\\"))
        try:
            parts.append(_read_part(folder, name, notes))
        except StorageError:  # a report without that run could mislead
            raise
        except (OSError, ValueError) as error:
            notes.append(f"{name} is left out: {error}.")
    if not parts:
        raise ConfigError(printable(f"There is nothing to report yet. {notes[-1]} Try again after one has ended."))
    return _joined(sorted(parts, key=lambda part: part.started), notes)


def _read_part(folder: AnyPath, name: Path, notes: list[str]) -> Run:
    """The run in one folder, from its event files, or else from its table."""
    events, problems = EventLog(folder), []
    curves, started, origin = events.curves, events.started, events.started
    if events.is_cut:
        notes.append(f"{name} has an event file that is cut short or damaged. What comes before that is used.")
    if events.is_mixed:
        notes.append(f"{name} has the logs of several runs. The latest is used, and may have had other settings.")
    if ITERATIONS not in curves and (folder / TABLE).is_file():
        table = TableLog((folder / TABLE).read_bytes())
        curves, problems, origin = table.curves, table.problems, table.fingerprint
        started = curves[ITERATIONS][1][0] if ITERATIONS in curves else 0.0  # it has no clock
    if ITERATIONS not in curves:
        raise ValueError("; ".join([f"it has logged no iteration to TensorBoard or {TABLE}", *problems]))
    settings = read_run_settings(folder)
    notes += [f"In {name}, {problem}." for problem in (*problems, *settings.problems)]
    return Run([name], settings, curves, started, origin, folder.resolve())


def _find(paths: Sequence[PathOrUrl]) -> list[AnyPath]:
    if not paths:
        raise ConfigError("Which runs? Give at least one folder, such as runs.")
    found: dict[AnyPath, AnyPath] = {}
    for path in paths:
        path, root, is_empty = as_path(path), absolute(path), True
        if not is_dir(root):
            problem = "is a file" if is_file(root) else "does not exist"
            raise ConfigError(f"{str(path)!r} {problem}. Give a run's folder, or one that holds runs, such as runs.")
        for folder, inner, files in walk(root):
            is_run = (
                matching(files, EVENT_FILES) or TABLE in files or ("config.yaml" in files and "checkpoints" in inner)
            )
            if is_run:
                is_empty = False
                found.setdefault(resolved(folder), folder)
            if len(found) > MAX_RUNS:
                raise ConfigError(f"A report takes at most {MAX_RUNS:,} run folders. Name fewer.")
        if is_empty:
            raise ConfigError(f"There is no run in {str(path)!r}. Give the default_root_dir of `rlpolicy fit`.")
    return list(found.values())


def _joined(parts: list[Run], notes: list[str]) -> list[Run]:
    """Join each of the `parts`, which are oldest first, to the run that it resumes."""
    runs: list[Run] = []
    continued: set[Run] = set()
    replaced: set[Run] = set()
    for part in parts:
        before = int(part.curves[ITERATIONS][1][0]) - 1  # the iterations before its first
        if before > 0 and (candidates := _sources(part, runs, before)):
            earlier = min(candidates, key=lambda run: _distance(run, part, before, run in continued))
            if changed := [name for name in _changes(earlier, part) if name != "total_steps"]:
                notes.append(f"{part.name} resumes {earlier.name} with another {', '.join(changed)}.")
            continued.add(earlier)
            if earlier.steps <= part.steps:  # else an early checkpoint has only begun a branch
                replaced.add(earlier)
            _prepend(earlier, part, _step_of(earlier, before))
        elif before > 0:
            notes.append(f"{part.name} resumes a run that is not among these, so its curves begin late.")
        runs.append(part)
    return [run for run in runs if run not in replaced]


def _step_of(run: Run, iteration: int) -> float:
    """The step at which `run` ended that iteration; infinite if it did not."""
    steps, iterations = run.curves[ITERATIONS]
    return float(min(steps[iterations == iteration], default=math.inf))


def _sources(part: Run, runs: list[Run], iteration: int) -> list[Run]:
    """The run that `part` says it resumes. If it does not say, or that folder is gone, those that lead up to it."""
    first_step = part.curves[ITERATIONS][0][0]
    earlier = [run for run in reversed(runs) if run.axis == part.axis and _step_of(run, iteration) < first_step]
    if (resumes := part.settings.resumes) is not None:
        named = [run for run in earlier if str(run.place) == resumes]  # it is in another store
        if named or is_url(resumes) or "::" in resumes:  # a file may not choose a server to ask
            return named
        if is_dir((folder := absolute(part.place / resumes)) / "checkpoints"):
            return [run for run in earlier if run.place == folder]
    return [run for run in earlier if _is_alike(run, part)]


def _is_alike(run: Run, part: Run) -> bool:
    seeds = {run.settings.seed, part.settings.seed} - {None}
    return len(seeds) < 2 and not {ALGORITHM, "env"} & set(_changes(run, part))


def _changes(run: Run, part: Run) -> list[str]:
    """The settings that both record, with different values."""
    return [name for name, value in run.settings.values.items() if part.settings.values.get(name, value) != value]


def _distance(run: Run, part: Run, iteration: int, is_continued: bool) -> tuple[float, ...]:
    """Orders the runs that `part` could resume. The last terms are for runs that have no seed to tell them apart."""
    step, tag, jump = _step_of(run, iteration), "episode/return_mean", 0.0
    if tag in run.curves and tag in part.curves:
        jump = abs(np.interp(step, *run.curves[tag]) - part.curves[tag][1][0])
    differences = len(run.settings.values.items() ^ part.settings.values.items())
    is_elsewhere = run.folders[-1].parent != part.folders[-1].parent
    return run.settings.seed != part.settings.seed, differences, is_elsewhere, run.steps != step, is_continued, jump


def _prepend(earlier: Run, part: Run, step: float) -> None:
    """Put the curves of `earlier`, up to `step`, before those of `part`."""
    part.folders, part.origin = earlier.folders + part.folders, earlier.origin
    for tag, (steps, values) in earlier.curves.items():
        later_steps, later_values = part.curves.get(tag, (steps[:0], values[:0]))
        kept = (steps <= step) & (steps < min(later_steps[:1], default=math.inf))
        if kept.any():
            part.curves[tag] = np.append(steps[kept], later_steps), np.append(values[kept], later_values)
