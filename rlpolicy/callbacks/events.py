"""TensorBoard's event file, written so that neither a kill nor a full disk spoils the run or its curves."""

import io
import os
import re
import socket
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

_MAX_WAITING_BYTES = 2**24


class EventFile:
    """Stands in for TensorBoard's writer, whose thread may lag behind a checkpoint, and dies of a full disk.

    Each event is written at once. What the disk refuses waits in memory, and goes with a later event.
    """

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        # Readers take files in the order of their names, and an earlier run's clock may have been ahead.
        stamps = [re.match(r"events\.out\.tfevents\.(\d+)", file.name) for file in self.folder.glob("events.*")]
        stamp = max([int(time.time()), *(int(found[1]) + 1 for found in stamps if found)])
        self.path = self.folder / f"events.out.tfevents.{stamp:010d}.{socket.gethostname()}.{os.getpid()}.0"
        self._waiting, self._lock, self._failing = bytearray(), threading.Lock(), False
        self._file: io.FileIO | None = None
        self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def get_logdir(self) -> str:
        return str(self.folder)

    def add_event(self, event: Event) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        with self._lock:
            if len(self._waiting) < _MAX_WAITING_BYTES:
                self._waiting += record.getvalue()
        self.flush()

    def flush(self) -> None:
        with self._lock:
            try:
                while self._waiting:
                    self._file = self._file or io.FileIO(self.path, "ab")
                    del self._waiting[: self._file.write(bytes(self._waiting))]
                self._failing = False
            except OSError as error:
                if not self._failing:
                    self._failing = True
                    warnings.warn(f"Cannot write the curves in {self.folder}: {error}. Training goes on.", stacklevel=1)

    def close(self) -> None:
        self.flush()
        with self._lock, suppress(OSError):
            file, self._file = self._file, None
            if file is not None:
                file.close()


class _FileWriter(FileWriter):
    def __init__(self, folder: str) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.event_writer: Any = EventFile(folder)


class SturdyWriter(SummaryWriter):
    """torch's `SummaryWriter` on an `EventFile`."""

    def _get_file_writer(self) -> Any:
        if self.all_writers is None or self.file_writer is None:
            self.file_writer: Any = _FileWriter(self.log_dir)
            self.all_writers: Any = {self.log_dir: self.file_writer}
        return self.file_writer
