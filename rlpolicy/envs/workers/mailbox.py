"""Messages between a run and one worker, in memory that they share."""

import io
import mmap
import os
import pickle
import pkgutil
import socket
import tempfile
import traceback
from collections.abc import Iterable
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

_WORD = 8
_FIRST_SIZE = 2**16


def new_memory() -> int:
    """A file descriptor. The memory has no name, so it goes with the last process that holds it, however that ends."""
    if hasattr(os, "memfd_create"):
        memory = os.memfd_create("rlpolicy-worker")
    else:
        with tempfile.TemporaryFile() as file:
            memory = os.dup(file.fileno())
    os.ftruncate(memory, _FIRST_SIZE)
    return memory


class Mailbox:
    """The two sides take turns to write a list of pickles. The `bell` carries only how long that list is.

    The first word of the memory is the index of the environment that the worker is in, for the day that it dies there.
    """

    def __init__(self, memory: int, bell: socket.socket) -> None:
        self.bell, self._file = bell, io.FileIO(memory, "r+")
        self._memory = mmap.mmap(memory, 0)

    @property
    def place(self) -> int | None:
        """The environment that the worker is in."""
        word = int.from_bytes(self._memory[:_WORD])
        return word - 1 if word else None

    @place.setter
    def place(self, index: int | None) -> None:
        self._memory[:_WORD] = (0 if index is None else index + 1).to_bytes(_WORD)

    def send(self, pickles: Iterable[bytes]) -> None:
        """Write each as it comes, then ring."""
        end = _WORD
        for data in pickles:
            start, end = end, end + _WORD + len(data)
            self._reach(end)
            self._memory[start : start + _WORD] = len(data).to_bytes(_WORD)
            self._memory[start + _WORD : end] = data
        self.bell.sendall(end.to_bytes(_WORD))

    def wait(self) -> int:
        """Where the other side's message ends, once there is one; `ConnectionError` if that side has gone."""
        ring = self.bell.recv(_WORD, socket.MSG_WAITALL)
        if len(ring) < _WORD:
            raise ConnectionResetError
        return int.from_bytes(ring)

    def read(self, end: int) -> list[Any]:
        """That message's values, which share nothing with the memory."""
        self._reach(end)
        values, start = [], _WORD
        while start < end:
            stop = start + _WORD + int.from_bytes(self._memory[start : start + _WORD])
            values.append(pickle.loads(self._memory[start + _WORD : stop]))
            start = stop
        return values

    def _reach(self, end: int) -> None:
        if end > len(self._memory):
            if end > self._memory.size():
                self._file.truncate(2 * end)
            self._memory.close()
            self._memory = mmap.mmap(self._file.fileno(), 0)

    def close(self) -> None:
        """Give up this side."""
        for part in (self.bell, self._memory, self._file):
            part.close()


class _HomewardPickler(cloudpickle.Pickler):
    """The classes of the user's script came to the worker by value. They go back by name, to be the originals."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<" not in obj.__qualname__:
            return pkgutil.resolve_name, (f"__main__:{obj.__qualname__}",)
        return super().reducer_override(obj)


def pickled(value: Any) -> bytes:
    """What a worker sends."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        stream = io.BytesIO()
        _HomewardPickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
        return stream.getvalue()


def sendable(value: Any) -> Any:
    """`value`, with its `repr` in the place of each part that cannot be pickled, such as a simulator in an `info`."""
    try:
        pickled(value)
    except Exception:
        if isinstance(value, dict):
            return {key: sendable(part) for key, part in value.items()}
        return type(value)(map(sendable, value)) if type(value) in (list, tuple) else repr(value)
    return value


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker. Its text is the traceback there."""


class Raised:
    """An exception on its way from a worker, to be raised where the call would have been made in-process."""

    def __init__(self, error: Exception) -> None:
        self._traceback = "".join(traceback.format_exception(error))
        self._summary, self._pickle = f"{type(error).__name__}: {error}", pickled(sendable(error))

    def error(self) -> Exception:
        """The exception itself, or a `RuntimeError` if it does not survive pickling."""
        try:
            error = pickle.loads(self._pickle)
        except Exception:
            error = None
        error = error if isinstance(error, Exception) else RuntimeError(self._summary)
        error.__cause__ = WorkerTraceback(f"in a worker process\n{self._traceback}")
        return error


def opened(value: Any) -> Any:
    """What a worker's call returned. What it raised is raised."""
    if type(value) is Raised:
        raise value.error()
    return value
