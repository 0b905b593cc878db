"""One worker process as the run sees it, and waiting for several."""

import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rlpolicy.envs.workers.mailbox import Mailbox, new_memory
from rlpolicy.envs.workers.pickling import opened, pickled_order
from rlpolicy.errors import EnvError

Order = tuple[Any, ...]
"""The name of a method of `Host`, and its arguments."""

# A new interpreter, because multiprocessing would run the user's script again, and a fork would copy torch's threads.
_PROGRAM = (
    "import sys; numbers = list(map(int, sys.argv[1:5])); sys.path[:] = sys.argv[5:]; del sys.argv[1:]; "
    "from rlpolicy.envs.workers.host import serve; serve(*numbers)"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_GLANCE_SECONDS = 0.5


class WorkerLostError(EnvError):
    """A worker has died, or has been killed for not answering."""


def _end(process: "subprocess.Popen[bytes]", mailbox: Mailbox, lifeline: int, owner: int) -> None:
    if os.getpid() == owner:  # not in a fork of the run
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    mailbox.close()
    os.close(lifeline)


class Worker:
    """A process for the environments `indices`.

    Attributes:
        is_busy: Whether it has an order whose answer has not been taken.
        kill: Ends it at once, with all that it has started. Dropping this object does too.
    """

    def __init__(self, indices: range) -> None:
        self.indices, self.is_busy = indices, False
        memory, (near, far), (listener, lifeline) = new_memory(), socket.socketpair(), os.pipe()
        near.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        far.setblocking(True)
        self.mailbox, shared = Mailbox(memory, near), (memory, far.fileno(), listener)
        command = [sys.executable, "-u", "-c", _PROGRAM, *map(str, (os.getpid(), *shared, *sys.path))]
        # In a session of its own, it misses the signals that a terminal or a launcher sends to the run's group.
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=shared, start_new_session=True, env=_ONE_THREAD | os.environ
        )
        self.kill = weakref.finalize(self, _end, self.process, self.mailbox, lifeline, os.getpid())
        far.close()
        os.close(listener)

    def lost(self, waited: float | None = None) -> WorkerLostError:
        """Kill what is left of a worker that has died, or that has hung for `waited` seconds, and say so."""
        place, first, last = self.mailbox.place, self.indices[0], self.indices[-1]
        if waited is not None:
            self.process.send_signal(signal.SIGQUIT)  # it prints where it is
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_GLANCE_SECONDS if waited is None else 0.2)
        self.kill()
        code = self.process.returncode
        how = f"exit status {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
        what = f"crashed ({how})" if waited is None else f"gave no answer for {waited:g} s (worker_timeout)"
        whose = f"environment {first}" if first == last else f"environments {first} to {last}"
        where = "" if place is None or first == last else f" in environment {place}"
        return WorkerLostError(f"the worker of {whose} {what}{where}")


def exchange(orders: Mapping[Worker, Order], seconds: float) -> dict[Worker, list[Any] | WorkerLostError]:
    """Give each worker its order, and gather what each answers within `seconds`. What one raised is raised."""
    messages = {worker: pickled_order(order, is_data=order[0] == "step") for worker, order in orders.items()}
    answers: dict[Worker, Any] = {w: WorkerLostError("a worker was lost earlier") for w in orders if not w.kill.alive}
    if unheard := [worker for worker in orders if worker.is_busy and worker not in answers]:  # after an interrupt
        answers |= {worker: end for worker, end in _wait(unheard, seconds).items() if not isinstance(end, int)}
    asked = [worker for worker in orders if worker not in answers]
    for worker in asked:
        worker.is_busy = True
        with suppress(ConnectionError):  # waiting finds out why
            worker.mailbox.send([messages[worker]])
    for worker, end in _wait(asked, seconds).items():
        answers[worker] = list(map(opened, worker.mailbox.read(end))) if isinstance(end, int) else end
    return {worker: answers[worker] for worker in orders}


def dismiss(workers: Sequence[Worker], seconds: float) -> None:
    """Have the idle workers close their environments and exit as any program does, and kill all within `seconds`."""
    deadline, idle = time.monotonic() + seconds, [worker for worker in workers if not worker.is_busy]
    try:
        exchange(dict.fromkeys(idle, ("close",)), seconds)
        for worker in idle:
            worker.mailbox.bell.close()
        for worker in idle:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(deadline - time.monotonic())
    finally:
        for worker in workers:
            worker.kill()


def _wait(workers: Iterable[Worker], seconds: float) -> dict[Worker, int | WorkerLostError]:
    """Where each worker's answer ends. Time in which the run was suspended does not count against them."""
    ends: dict[Worker, int | WorkerLostError] = {}
    waiting, bells, left = {worker.mailbox.bell.fileno(): worker for worker in workers}, select.poll(), seconds
    for bell in waiting:
        bells.register(bell, select.POLLIN)
    while waiting and left > 0:
        began = time.monotonic()
        rung = [bell for bell, _ in bells.poll(math.ceil(1000 * min(left, _GLANCE_SECONDS)))]
        left -= min(time.monotonic() - began, _GLANCE_SECONDS)
        # A fork of a dead worker may keep its bell open.
        for bell in rung or [bell for bell, worker in waiting.items() if worker.process.poll() is not None]:
            bells.unregister(bell)
            worker = waiting.pop(bell)
            try:
                ends[worker] = worker.mailbox.wait() if rung else worker.lost()
            except ConnectionError:
                ends[worker] = worker.lost()
            worker.is_busy = False
    return ends | {worker: worker.lost(seconds) for worker in waiting.values()}
