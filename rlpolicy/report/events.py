"""The scalars in a run's TensorBoard files."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

from rlpolicy.report.curves import Curve

EVENT_FILES = "events.out.tfevents.*"
ITERATIONS = "counters/iterations"
TIMER = re.compile(r"time/(\w+)_seconds")


@dataclass
class Events:
    """
    Attributes:
        curves: By tag. Two timers are derived: `time/first_seconds`, the learning in each process's first iteration,
            and `time/other_seconds`, what the clock shows between iterations beyond the logged timers.
        started: The clock at the first event.
        is_cut: A file ends within a record, or has a damaged one. What came before it is kept.
        is_mixed: A later file begins at the first iteration again. What came before it is dropped.
    """

    curves: dict[str, Curve] = field(default_factory=dict)
    started: float = 0.0
    is_cut: bool = False
    is_mixed: bool = False


def read_events(folder: Path) -> Events:
    """Every scalar that TensorBoard would show. Its accumulator is not used, because it hides a damaged file."""
    found = Events()
    series: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    for file in sorted(filter(Path.is_file, folder.glob(EVENT_FILES))):
        previous, written = None, set[str]()
        try:
            for event in _events_in(file):
                found.started = found.started or event.wall_time
                if event.session_log.status == SessionLog.START:  # a dead process logged past its checkpoint
                    for steps, values in series.values():
                        kept = bisect_left(steps, event.step)
                        del steps[kept:], values[kept:]
                scalars = {v.tag: v.simple_value for v in event.summary.value if v.HasField("simple_value")}
                if scalars.get(ITERATIONS) == 1 and ITERATIONS in series and ITERATIONS not in written:
                    found.is_mixed, found.started = True, event.wall_time
                    for tag, (steps, values) in series.items():  # Lightning's logger may have begun this iteration
                        stale = len(steps) - (tag in written)
                        del steps[:stale], values[:stale]
                written.update(scalars)
                timed = sum(value for tag, value in scalars.items() if tag[:5] == "time/" and TIMER.fullmatch(tag))
                if timed and "time/learn_seconds" in scalars and previous is None:
                    scalars["time/first_seconds"] = scalars["time/learn_seconds"]
                if timed and previous is not None and ITERATIONS in scalars:  # Lightning's logger writes them apart
                    scalars["time/other_seconds"] = max(event.wall_time - previous - timed, 0.0)
                previous = event.wall_time if "time/learn_seconds" in scalars else previous
                for tag, value in scalars.items():
                    steps, values = series[tag]
                    while steps and steps[-1] >= event.step:  # the later word on a step counts
                        del steps[-1], values[-1]
                    steps.append(event.step)
                    values.append(value)
        except (errors.DataLossError, DecodeError):
            found.is_cut = True
    found.curves = {tag: (np.array(steps), np.array(values)) for tag, (steps, values) in series.items() if steps}
    return found


def _events_in(file: Path) -> Iterator[Event]:
    reader = pywrap_tensorflow.PyRecordReader_New(str(file.absolute()))
    with suppress(errors.OutOfRangeError):
        while True:
            reader.GetNext()
            yield Event.FromString(reader.record())
