"""The curves in a run's TensorBoard files."""

import re
from bisect import bisect_left
from collections import defaultdict
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from rlpolicy.report.curves import Curve
from rlpolicy.storage import AnyPath, is_file, local_copy

EVENT_FILES = "events.out.tfevents.*"
ITERATIONS = "counters/iterations"
TIMER = re.compile(r"time/(\w+)_seconds")

_LEARN = "time/learn_seconds"
_FRAME_BYTES = 16  # a record's length and its two checksums


class EventLog:
    """Every scalar that TensorBoard would show for a folder.

    TensorBoard's loader reads the files. Its accumulator would hide a damaged file and mix two runs in one folder.

    Attributes:
        curves: By tag. Two timers are derived: `time/first_seconds`, the learning in each process's first iteration,
            and `time/other_seconds`, what the clock shows between iterations beyond the logged timers.
        started: The clock at the first event.
        is_cut: A file ends within a record, or has a damaged one. What came before it is kept.
        is_mixed: A later file begins at the first iteration again. What came before it is dropped.
    """

    def __init__(self, folder: AnyPath) -> None:
        self.started, self.is_cut, self.is_mixed = 0.0, False, False
        self._series: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        files: list[AnyPath] = [*folder.glob(EVENT_FILES)]
        for file in sorted(filter(is_file, files), key=lambda file: file.name):
            with local_copy(file) as copy:
                self._read(copy)
        self.curves: dict[str, Curve] = {
            tag: (np.array(steps), np.array(values)) for tag, (steps, values) in self._series.items() if steps
        }

    def _read(self, file: Path) -> None:
        unread, tags_in_file, last_iteration_time = file.stat().st_size, set[str](), None
        for record in RawEventFileLoader(str(file.absolute())).Load():  # it stops quietly at a damaged record
            try:
                event = Event.FromString(record)
            except DecodeError:
                break
            unread -= len(record) + _FRAME_BYTES
            self.started = self.started or event.wall_time
            if event.session_log.status == SessionLog.START:  # a dead process had logged past its checkpoint
                for tag in self._series:
                    self._drop_from(tag, event.step)
            scalars = {value.tag: value.simple_value for value in event.summary.value if value.HasField("simple_value")}
            if scalars.get(ITERATIONS) == 1 and ITERATIONS in self._series and ITERATIONS not in tags_in_file:
                self._drop_earlier_run(tags_in_file)
                self.is_mixed, self.started = True, event.wall_time
            tags_in_file.update(scalars)
            elapsed = None if last_iteration_time is None else event.wall_time - last_iteration_time
            for tag, value in (scalars | _derived_timers(scalars, elapsed)).items():
                if tag.startswith(("eval/", "val/")) and self._has_passed(event.step):
                    continue  # `validate` has looked back at an earlier checkpoint, which takes nothing from the curve
                steps, values = self._series[tag]
                if steps and steps[-1] >= event.step:  # the later value for a step counts
                    self._drop_from(tag, event.step)
                steps.append(event.step)
                values.append(value)
            if _LEARN in scalars:
                last_iteration_time = event.wall_time
        self.is_cut |= unread > 0

    def _has_passed(self, step: int) -> bool:
        iterations, _ = self._series.get(ITERATIONS, ([], []))
        return bool(iterations) and iterations[-1] > step

    def _drop_from(self, tag: str, step: int) -> None:
        steps, values = self._series[tag]
        kept = bisect_left(steps, step)
        del steps[kept:], values[kept:]

    def _drop_earlier_run(self, tags_in_file: set[str]) -> None:
        """Lightning's logger writes each tag as an event of its own, so the new run may have a point already."""
        for tag, (steps, values) in self._series.items():
            stale = len(steps) - 1 if tag in tags_in_file else len(steps)
            del steps[:stale], values[:stale]


def _derived_timers(scalars: dict[str, float], elapsed: float | None) -> dict[str, float]:
    """The timers that an event implies. `elapsed` is the time since the same process's last iteration, if any."""
    timed = sum(value for tag, value in scalars.items() if tag.startswith("time/") and TIMER.fullmatch(tag))
    if timed and elapsed is None and _LEARN in scalars:
        return {"time/first_seconds": scalars[_LEARN]}
    if timed and elapsed is not None and ITERATIONS in scalars:  # only an event with all the timers tells the rest
        return {"time/other_seconds": max(elapsed - timed, 0.0)}
    return {}
