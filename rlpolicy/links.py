"""Unix sockets between the ranks of one machine.

Gloo hands each exchange to threads of its own, which wait for a core while the ranks keep every core busy. That can
cost as much as a small update, and an iteration has dozens of exchanges. Here a rank's own thread does the work.
"""

import os
import pickle
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import numpy as np


class Links:
    """Rank 0 has a connection to each other rank, in rank order; those have one, to rank 0."""

    def __init__(self, rank: int, connections: Sequence[Connection], timeout: float | None) -> None:
        self._is_hub, self._connections, self._timeout = rank == 0, connections, timeout

    @classmethod
    def open(cls, rank: int, gather: Callable[[Any], list[Any]], timeout: float | None) -> "Links | None":
        """Call it on every rank, with a way to `gather` a value from each. All get `None` unless all can connect."""
        with ExitStack() as stack:
            address, ranks = None, len(gather(None))
            if rank == 0 and hasattr(socket, "AF_UNIX"):
                with suppress(OSError):
                    folder = stack.enter_context(tempfile.TemporaryDirectory())  # which only this user can enter
                    listener = stack.enter_context(Listener(os.path.join(folder, "ranks"), "AF_UNIX", ranks))
                    address = listener.address
            address, connections = gather(address)[0], []
            if rank and address:
                with suppress(OSError):
                    connections.append(Client(address, "AF_UNIX"))
                    connections[0].send(rank)
            if not all(gather(bool(connections if rank else address))):
                cls(rank, connections, timeout).close()
                return None
            if rank == 0:
                connections = sorted((listener.accept() for _ in range(ranks - 1)), key=lambda other: other.recv())
        return cls(rank, connections, timeout)

    def _receive(self, connection: Connection) -> bytes:
        if not connection.poll(self._timeout):
            raise TimeoutError(f"another rank has not answered for {self._timeout:g} seconds")
        return connection.recv_bytes()

    def _exchange(self, own: bytes, join: Callable[[list[bytes]], bytes]) -> bytes:
        """What rank 0 makes of every rank's message."""
        try:
            if not self._is_hub:
                self._connections[0].send_bytes(own)
                return self._receive(self._connections[0])
            joined = join([own, *map(self._receive, self._connections)])
            for connection in self._connections:
                connection.send_bytes(joined)
            return joined
        except (EOFError, OSError) as error:
            self.close()  # so that the other ranks stop too
            cause = error if isinstance(error, TimeoutError) else "another rank has ended"
            raise RuntimeError(f"The ranks cannot go on: {cause}. Its own output may say why.") from None

    def gather(self, value: Any) -> list[Any]:
        """A copy of every rank's `value`, in rank order."""
        return [pickle.loads(part) for part in pickle.loads(self._exchange(pickle.dumps(value), pickle.dumps))]

    def add_up(self, array: np.ndarray) -> None:
        """Replace a vector with its sum over the ranks, which has the same bits on all."""

        def total(parts: list[bytes]) -> bytes:
            with np.errstate(all="ignore"):  # a gradient that is not finite is refused later, by every rank
                return np.add.reduce([np.frombuffer(part, array.dtype) for part in parts], dtype=array.dtype).tobytes()

        array[:] = np.frombuffer(self._exchange(array.tobytes(), total), array.dtype)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()
