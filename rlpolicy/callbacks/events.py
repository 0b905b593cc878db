"""torch's `SummaryWriter`, without its background thread.

That thread dies with a traceback on a full disk, and every later call raises. The records are still TensorBoard's own.
"""

import io
import math
import os
import re
import socket
import threading
import time
import warnings
from contextlib import suppress
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from rlpolicy.storage import AnyPath, as_path, is_url

_MAX_UNWRITTEN_BYTES = 2**24
_MAX_UPLOAD_BYTES = 2**22
_UPLOAD_SECONDS = 30.0


class EventFile(FileWriter):
    """Writes each event at once. What the disk refuses waits in memory, and is written with a later event."""

    def __init__(self, folder: AnyPath) -> None:  # the parent's would start the thread
        folder.mkdir(parents=True, exist_ok=True)
        # Readers take files in the order of their names, and an earlier process may have had a clock that was ahead.
        names = [re.match(r"events\.out\.tfevents\.(\d+)", file.name) for file in folder.glob("events.*")]
        stamp = max([int(time.time()), *(int(name[1]) + 1 for name in names if name)])
        self._path = folder / f"events.out.tfevents.{stamp:010d}.{socket.gethostname()}.{os.getpid()}.0"
        self._file: io.FileIO | None = None
        self._unwritten, self._lock, self._is_failing = bytearray(), threading.Lock(), False
        self._has_curves = False  # a disk that is full before the first step stops the run, with an error of its own
        self.add_event(Event(file_version="brain.Event:2"))

    def get_logdir(self) -> str:
        return str(self._path.parent)

    def add_event(self, event: Event, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time = time.time() if walltime is None else walltime
        if step is not None:
            event.step, self._has_curves = int(step), True
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        with self._lock:
            if len(self._unwritten) < _MAX_UNWRITTEN_BYTES:
                self._unwritten += record.getvalue()
        if self._is_due():
            self.flush()

    def flush(self) -> None:
        with self._lock:
            try:
                self._write()
                self._is_failing = False
            except OSError as error:
                if self._has_curves and not self._is_failing:
                    self._is_failing = True
                    message = (
                        f"Cannot write the curves in {self._path.parent}: {error.strerror or error}. Training goes on."
                    )
                    warnings.warn(message, stacklevel=1)

    def _is_due(self) -> bool:
        return True

    def _write(self) -> None:
        while self._unwritten:  # the disk may take only part of a record
            self._file = self._file or io.FileIO(str(self._path), "ab")
            del self._unwritten[: self._file.write(bytes(self._unwritten))]

    def close(self) -> None:
        self.flush()
        with self._lock, suppress(OSError):
            file, self._file = self._file, None
            if file is not None:
                file.close()


class UploadedEventFile(EventFile):
    """An object store cannot append. So the file is uploaded anew now and then, and a large one gets a successor."""

    _uploaded, _tried_at, _successors = b"", -math.inf, 0

    def _is_due(self) -> bool:
        return time.monotonic() - self._tried_at >= _UPLOAD_SECONDS

    def _write(self) -> None:
        if not self._unwritten:
            return
        try:
            self._path.write_bytes(content := self._uploaded + self._unwritten)
        finally:
            self._tried_at = time.monotonic()
        self._uploaded, self._unwritten = content, bytearray()
        if len(content) >= _MAX_UPLOAD_BYTES:
            self._uploaded, self._successors = b"", self._successors + 1
            self._path = self._path.with_name(f"{self._path.stem}.{self._successors:06d}")


class DirectSummaryWriter(SummaryWriter):
    """A `SummaryWriter` on an `EventFile`."""

    def _get_file_writer(self) -> Any:
        if self.all_writers is None or self.file_writer is None:
            folder = as_path(self.log_dir)
            self.file_writer: Any = UploadedEventFile(folder) if is_url(folder) else EventFile(folder)
            self.all_writers: Any = {self.log_dir: self.file_writer}
        return self.file_writer
