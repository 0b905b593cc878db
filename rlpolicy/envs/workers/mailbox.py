"""Messages between a run and one worker, in memory that they share."""

import io
import mmap
import os
import pickle
import select
import socket
import tempfile
import time
from collections.abc import Iterable
from typing import Any

_WORD = 8
_FIRST_SIZE = 2**16
_LINGER_SECONDS = 0.002
_LONG_WORK_SECONDS = 0.001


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

    def linger(self, worked: float) -> None:
        """Stay awake a moment for the next ring, because a sleeping core is slow to wake.

        `worked` is the answer's CPU seconds. After a short one, this would mostly take a core from the run itself.
        """
        if worked < _LONG_WORK_SECONDS:
            return
        bell, until = select.poll(), time.monotonic() + _LINGER_SECONDS
        bell.register(self.bell, select.POLLIN)
        while not bell.poll(0) and time.monotonic() < until:
            os.sched_yield()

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
