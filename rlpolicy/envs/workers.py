"""Environments in worker processes, as the run sees them: starting workers, giving orders, and replacing lost ones."""

import math
import mmap
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import warnings
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import IO, Any

import gymnasium as gym
import numpy as np

from rlpolicy.arguments import count, positive_or_none
from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.group import EnvBackend, EnvGroup
from rlpolicy.envs.multi_agent import Turn
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.worker_process import PROGRESS_BYTES, Raised, Reply, pickle_order
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.imports import users_argv

DEFAULT_TIMEOUT = 120.0
MAX_WORKERS = 1024
IN_WORKERS = ("workers", "runners")
"""The vectorizations that keep environments in worker processes. A runner is a worker that also acts."""

Order = tuple[Any, ...]
"""The name of a method of `WorkerHost`, and its arguments."""

# Not `multiprocessing.Process`: spawning would run the user's script again, and a fork would copy torch's threads.
_PROGRAM = (
    "import sys; numbers = list(map(int, sys.argv[1:5])); sys.path[:] = sys.argv[5:]; del sys.argv[1:]; "
    "from rlpolicy.envs.worker_process import serve; serve(*numbers)"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_ONE_WRITE_BYTES = 4096
_POLL_SECONDS = 0.5
_CLOSING_SECONDS = 5
_LONG_TIMEOUT = 600  # for all orders but steps and resets: building may import much, and a resume replays episodes


@dataclass(frozen=True)
class WorkerOptions:
    """A DataModule's `num_workers`, `worker_timeout` and `worker_restarts`, and the ranks that share this machine."""

    count: int | None = None
    timeout: float = DEFAULT_TIMEOUT
    restarts: int = 0
    ranks: int = 1

    def shares(self, num_envs: int) -> list[range]:
        """Each worker's environments. The default is the fewest workers that keep the largest share smallest."""
        workers = self.count or math.ceil(num_envs / math.ceil(num_envs / _cores_per_rank(self.ranks)))
        workers = min(workers, num_envs)
        return [range(num_envs * n // workers, num_envs * (n + 1) // workers) for n in range(workers)]


def worker_options(vectorization: str, arguments: Mapping[str, Any]) -> WorkerOptions:
    """The options among a DataModule's arguments, checked."""
    num_workers = arguments.get("num_workers")
    options = WorkerOptions(
        None if num_workers is None else count("num_workers", num_workers, 1, MAX_WORKERS),
        positive_or_none("worker_timeout", arguments.get("worker_timeout", DEFAULT_TIMEOUT)) or math.inf,
        count("worker_restarts", arguments.get("worker_restarts", 0), 0),
    )
    if vectorization not in IN_WORKERS and options != WorkerOptions():
        raise ConfigError(
            f"num_workers, worker_timeout and worker_restarts need vectorization 'workers' or 'runners', but it is "
            f"{vectorization!r}. Set one (--data.vectorization runners), or leave them out."
        )
    return options


def _cores_per_rank(ranks: int) -> int:
    """A rank's share of the cores that the machine or the container has, within those that this process may use."""
    ranks = max(ranks, int(os.environ.get("LOCAL_WORLD_SIZE") or 1))  # torchrun's, known before the Trainer is
    cores = os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = _CPU_QUOTA.read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    return max(min(allowed, cores // ranks), 1)


class WorkerLostError(EnvError):
    """A worker has died, or has been killed for not answering."""


class Worker:
    """A process for the environments `indices`.

    Args:
        timeout: The seconds that it has for a step.

    Attributes:
        is_busy: Whether it has an order whose answer has not been read.
        loss: What became of it, once it is dead.
        kill: Ends it at once, with every process that it has started. Dropping this object does too.
    """

    def __init__(self, indices: range, timeout: float) -> None:
        self.indices, self.is_busy, self._steps_seen = indices, False, 0
        self.loss = WorkerLostError("a worker was lost earlier")
        self.connection, far_end = Pipe()
        _limit_stalls(self.connection, min(timeout, _LONG_TIMEOUT))
        listener, lifeline = Pipe(duplex=False)  # never written to: the worker dies when it closes
        with far_end, listener, _unnamed_file() as memory:
            memory.write(bytes(PROGRESS_BYTES))
            self._progress = memoryview(mmap.mmap(memory.fileno(), PROGRESS_BYTES)).cast("Q")
            shared = far_end.fileno(), memory.fileno(), listener.fileno()
            command = [sys.executable, "-u", "-c", _PROGRAM, *map(str, (os.getpid(), *shared, *sys.path))]
            # In a session of its own, it misses the signals that a terminal or a launcher sends to the run's group.
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=shared, start_new_session=True, env=_ONE_THREAD | os.environ
            )
        self.kill = weakref.finalize(self, _kill, self.process, (self.connection, lifeline), os.getpid())

    def send(self, message: bytes) -> None:
        """Send a pickled order. If the worker has died or hangs, waiting for its answer finds that out."""
        self.is_busy = True
        try:
            self.connection.send_bytes(message)
        except OSError:
            pass
        except BaseException:
            if len(message) > _ONE_WRITE_BYTES:  # an interrupt may have left half of it in the pipe
                self.kill()
            raise

    def receive(self, timeout: float) -> bytes | WorkerLostError:
        """The pickled answer that has begun to arrive."""
        try:
            answer = self.connection.recv_bytes()
        except BlockingIOError:
            return self.lost(timeout)
        except (EOFError, OSError):
            return self.lost()
        self.is_busy = False
        return answer

    def discard_answer(self, timeout: float) -> WorkerLostError | None:
        """Skip what an interrupt left in the pipe: all, part or none of an answer. An echo marks where that ends."""
        token = os.urandom(16)
        self.send(pickle_order(("echo", token)))
        echo, tail = pickle.dumps([token]), b""
        while not tail.endswith(echo):
            if not self.connection.poll(timeout if math.isfinite(timeout) else None):
                return self.lost(timeout)
            data = b""
            with suppress(ConnectionError):
                data = os.read(self.connection.fileno(), 2**16)
            if not data:
                return self.lost()
            tail = tail[-len(echo) :] + data
        self.is_busy = False
        return None

    def has_stepped(self) -> bool:
        """Whether a runner has taken a step since the last call."""
        seen, self._steps_seen = self._steps_seen, self._progress[1]
        return seen != self._steps_seen

    def lost(self, waited: float | None = None) -> WorkerLostError:
        """Kill what is left of a worker that has died, or that has hung for `waited` seconds, and describe it."""
        inside, first, last = self._progress[0] - 1, self.indices[0], self.indices[-1]
        if waited is not None:
            self.process.send_signal(signal.SIGQUIT)  # it prints its stack
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_POLL_SECONDS if waited is None else 0.2)
        self.kill()
        code = self.process.returncode
        how = f"exit status {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"
        what = f"crashed ({how})" if waited is None else f"gave no answer for {waited:g} s (worker_timeout)"
        whose = f"environment {first}" if first == last else f"environments {first} to {last}"
        where = "" if inside < 0 or first == last else f" in environment {inside}"
        self.loss = WorkerLostError(f"the worker of {whose} {what}{where}")
        return self.loss


def _unnamed_file() -> IO[bytes]:
    """A file to share as memory. It has no name, so it cannot be left behind."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("rlpolicy-worker"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _limit_stalls(connection: Connection, seconds: float) -> None:
    """Have a transfer fail if the worker stops in the middle of a message. A `Connection` would block for ever."""
    with socket.socket(fileno=os.dup(connection.fileno())) as channel:
        channel.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", math.ceil(seconds), 0))
        # A worker that is still starting reads nothing, so sending gets the long timeout.
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _LONG_TIMEOUT, 0))


def _kill(process: "subprocess.Popen[bytes]", connections: Iterable[Connection], owner: int) -> None:
    if os.getpid() == owner:  # not in a fork of the run
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    for connection in connections:
        connection.close()


Answers = dict[Worker, list[Any] | WorkerLostError]
_RawAnswers = dict[Worker, bytes | WorkerLostError]


def _exchange(orders: Mapping[Worker, Order], seconds: float) -> Answers:
    """Give each worker its order, and gather their answers within `seconds`. An exception in a worker is raised."""
    _send(orders, seconds)
    return _opened(_gather(orders, seconds))


def _send(orders: Mapping[Worker, Order], seconds: float) -> None:
    messages = {worker: pickle_order(order, is_data=order[0] == "step") for worker, order in orders.items()}
    for worker in orders:
        if worker.is_busy and worker.kill.alive:
            worker.discard_answer(seconds)
    for worker in orders:
        if worker.kill.alive:
            worker.send(messages[worker])


def _gather(workers: Iterable[Worker], seconds: float) -> _RawAnswers:
    """Each worker's pickled answer. It may take `seconds`, which a runner gets anew with each step that it takes.

    Time in which the run was suspended does not count against them.
    """
    answers: _RawAnswers = {worker: worker.loss for worker in workers}
    waiting: dict[Any, Worker] = {worker.connection: worker for worker in answers if worker.kill.alive}
    left, pause = dict.fromkeys(answers, seconds), min(seconds, _POLL_SECONDS)
    while waiting:
        ready = wait(waiting, pause)
        for connection in ready:
            worker = waiting.pop(connection)
            answers[worker] = worker.receive(seconds)
        for connection, worker in () if ready else list(waiting.items()):
            left[worker] = seconds if worker.has_stepped() else left[worker] - pause
            # A fork of a dead worker may keep its pipe open, so silence is a reason to look at the processes.
            if (is_dead := worker.process.poll() is not None) or left[worker] <= 0:
                answers[waiting.pop(connection)] = worker.lost(None if is_dead else seconds)
    return answers


def _opened(answers: _RawAnswers) -> Answers:
    return {
        w: _returned(pickle.loads(answer)) if isinstance(answer, bytes) else answer for w, answer in answers.items()
    }


def _returned(value: Any) -> Any:
    """What a call in a worker returned. What it raised is raised."""
    if type(value) is Raised:
        raise value.error()
    return value


def _ask_one(worker: Worker, order: Order, seconds: float) -> list[Any]:
    answer = _exchange({worker: order}, seconds)[worker]
    if isinstance(answer, WorkerLostError):
        raise answer
    return answer


class RemoteHandle:
    """Stands for an `EnvHandle` in a worker. `reset` and `step` return the results that have already arrived.

    Attributes:
        is_lost: Whether its episode was lost with its worker. The result that waits is the new worker's reset.
    """

    def __init__(self) -> None:
        self.raw_reward: Any = None
        self.is_lost = False
        self._waiting: deque[tuple[bytes, bytes | None]] = deque()
        self._extra: bytes | None = None

    @property
    def has_result(self) -> bool:
        """Whether a result waits to be taken."""
        return bool(self._waiting)

    def clear(self, is_lost: bool = False) -> None:
        """Drop the results that were never taken."""
        self._waiting.clear()
        self.is_lost = is_lost

    def add_result(self, result: bytes, extra: bytes | None) -> None:
        """Queue a pickled result, with the mask or the global state that goes with it."""
        self._waiting.append((result, extra))

    def set_extra(self, extra: bytes) -> None:
        """Store the present mask or global state."""
        if self.is_lost:  # it belongs to the new episode, which the run has not seen yet
            self._waiting[-1] = self._waiting[-1][0], extra
        if not self.is_lost or self._extra is None:
            self._extra = extra

    def reset(self, **how: Any) -> Any:
        """The next result."""
        data, extra = self._waiting.popleft()
        self._extra, self.is_lost = extra or self._extra, False
        result, self.raw_reward = pickle.loads(data)
        return _returned(result)

    def step(self, action: Any) -> Any:
        """The next result; if the episode was lost, the new one's first observation, in the form of a step."""
        if not self.is_lost:
            return self.reset()
        obs, info = self.reset()
        return obs, 0.0, False, False, info

    def read_mask(self) -> Any:
        """The mask after the result that was last taken."""
        assert self._extra is not None
        return _returned(pickle.loads(self._extra))


class RemoteAgentHandle(RemoteHandle):
    """Stands for an `AgentEnvHandle` in a worker."""

    def reset(self, **how: Any) -> Turn:
        return Turn(*super().reset())

    state = RemoteHandle.read_mask  # what comes with each result is the global state instead


class _ReplacedWorker(EnvBackend):
    """The environments of a worker that was just started again, for the `on_restart` hooks."""

    def __init__(self, worker: Worker, seconds: float) -> None:
        self.indices, self._worker, self._seconds = worker.indices, worker, seconds

    def call(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> list[Any]:
        return list(map(pickle.loads, _ask_one(self._worker, ("call", method, arguments), self._seconds)))


class WorkerBackend(EnvBackend):
    """`count` environments, shared out among workers that step at the same time. None is built in this process.

    Attributes:
        restarts: How many workers have been replaced.
    """

    handles: list[RemoteHandle]

    def __init__(self, factory: EnvFactory, count: int, options: WorkerOptions) -> None:
        if os.name != "posix":
            raise ConfigError("Worker processes need Linux or macOS. Use vectorization 'auto', or WSL.")
        if factory.is_instance:
            raise ConfigError("Workers build their own environments. Pass an id, a class or a function instead.")
        self.indices, self.restarts = range(count), 0
        self.workers: list[Worker] = []
        self._options, self._long_timeout = options, max(options.timeout, _LONG_TIMEOUT)
        self._factory, self._specs = pickle_order(factory), _registered_specs()
        # From numpy's global stream, which `seed_everything` sets, without moving it.
        self._seed = zlib.crc32(pickle.dumps(np.random.get_state()))
        self._seed_digests: dict[int, int] = {}  # of all the seeds that each environment was reset with
        self._settings: dict[str, tuple[Any, ...]] = {}
        self._restart_hooks: list[Callable[[EnvGroup], Any]] = []
        self._wants_extras = self._has_extras = False
        self._owner = os.getpid()
        self._at_work: list[Worker] = []
        self._work_done: _RawAnswers = {}
        try:
            self.is_multi_agent = self._start(options.shares(count))
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and not error.__cause__:
                raise ConfigError(f"A worker could not be started: {error}. Lower num_workers.") from error
            raise
        kind = RemoteAgentHandle if self.is_multi_agent else RemoteHandle
        self.handles = [kind() for _ in self.indices]

    def _start(self, shares: list[range]) -> bool:
        for indices in shares:
            self.workers.append(Worker(indices, self._options.timeout))
        for answer in _exchange({w: self._build_order(w) for w in self.workers}, self._long_timeout).values():
            if isinstance(answer, WorkerLostError):
                raise WorkerLostError(f"As the environments were being built, {answer}.")
            [is_multi_agent] = answer
        return is_multi_agent

    def _build_order(self, worker: Worker) -> Order:
        seed = derive_seed(self._seed, Stream.ENVIRONMENTS, self.restarts, worker.indices[0])
        return "build", self._factory, self._specs, worker.indices, seed, users_argv()

    def _own_workers(self) -> list[Worker]:
        """A rank that `ddp_fork` makes inherits its parent's workers, and must start its own instead."""
        if self._owner != os.getpid():
            self._owner = os.getpid()
            self.workers = [Worker(worker.indices, self._options.timeout) for worker in self.workers]
            for worker in self.workers:
                self._bring_up(worker)
        return self.workers

    def _ask(self, orders: Mapping[Worker, Order]) -> list[Any]:
        """The workers' answers, joined. A worker that is lost is replaced and asked again."""
        self._await_work()
        self._has_extras = False  # the order may change what they depend on
        values = []
        for worker, answer in _exchange(orders, self._long_timeout).items():
            order = orders[worker]
            while isinstance(answer, WorkerLostError):
                worker = self.replace(worker, answer)
                answer = _exchange({worker: order}, self._long_timeout)[worker]
            values += answer
        return values

    def _shared_out(self, by_index: Mapping[int, Any]) -> dict[Worker, dict[int, Any]]:
        """Each worker's part of a mapping, for the workers that have one."""
        parts = {w: {index: by_index[index] for index in w.indices if index in by_index} for w in self._own_workers()}
        return {worker: own for worker, own in parts.items() if own}

    def call(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> list[Any]:
        orders = {worker: ("call", method, own) for worker, own in self._shared_out(arguments).items()}
        return list(map(pickle.loads, self._ask(orders)))

    def configure(self, method: str, *arguments: Any) -> list[Any]:
        self._settings[method] = arguments
        return self.call_all(method, *arguments)

    def send_resets(self, seeds: Mapping[int, int | None], how: Mapping[str, Any]) -> None:
        # A plain reset after an episode's end has been made already, together with the step.
        seeds = {i: seed for i, seed in seeds.items() if seed is not None or how or not self.handles[i].has_result}
        orders = {worker: ("reset", own, how, self._wants_extras) for worker, own in self._shared_out(seeds).items()}
        for index, seed in seeds.items():
            self.handles[index].clear()
            self._seed_digests[index] = derive_seed(self._seed_digests.get(index, 0), Stream.ENVIRONMENTS, seed or 0)
        self._play(orders)

    def send_steps(self, actions: Sequence[Any], restart: bool, info_keys: Sequence[str] | None) -> Collection[int]:
        handles, orders = self.handles, {}
        for worker in self._own_workers():
            own = {index: actions[index] for index in worker.indices if not handles[index].is_lost}
            orders[worker] = "step", own, restart, info_keys, self._wants_extras
            for index in own:
                handles[index].clear()
        self._play(orders)
        self._has_extras = self._wants_extras
        return [index for index, handle in enumerate(handles) if handle.is_lost]

    def _play(self, orders: Mapping[Worker, Order]) -> None:
        for worker, answer in _exchange(orders, self._options.timeout).items():
            if isinstance(answer, WorkerLostError):
                self.replace(worker, answer)
            else:
                self._deliver(answer)

    def _deliver(self, replies: Iterable[Reply]) -> None:
        for index, result, extra in replies:
            self.handles[index].add_result(result, extra)

    def fetch_extras(self) -> None:
        # Once they have been asked for, they come with every result, and only other orders put them out of date.
        if not self._has_extras:
            self._wants_extras = True
            extras = self._ask(dict.fromkeys(self._own_workers(), ("extras",)))
            for handle, extra in zip(self.handles, extras, strict=True):
                handle.set_extra(extra)
            self._has_extras = True

    def has_lost_episodes(self) -> bool:
        return any(handle.is_lost for handle in self.handles)

    def on_restart(self, hook: Callable[[EnvGroup], Any]) -> None:
        self._restart_hooks.append(hook)

    def random_streams(self) -> dict[int, Any]:
        streams = self._ask(dict.fromkeys(self._own_workers(), ("random_streams",)))
        return {worker.indices[0]: own for worker, own in zip(self.workers, streams, strict=True)}

    def set_random_streams(self, streams: Mapping[int, Any]) -> None:
        workers = [worker for worker in self._own_workers() if worker.indices[0] in streams]
        self._ask({worker: ("set_random_streams", streams[worker.indices[0]]) for worker in workers})

    def ask_guests(self, workers: Iterable[Worker], guest: type, order: Order) -> list[Any]:
        """Call a method of the `guest` that each of these workers hosts, and join the lists that they return."""
        return list(map(pickle.loads, self._ask(dict.fromkeys(workers, ("guest", guest, *order)))))

    def begin_work(self, workers: Sequence[Worker], guest: type, order: Order) -> None:
        """`ask_guests`, without waiting. Any other order waits for this one, so timing cannot change what it meets."""
        _send(dict.fromkeys(workers, ("guest", guest, *order)), self._long_timeout)
        self._at_work, self._work_done = list(workers), {}

    def _await_work(self) -> None:
        if self._at_work:
            workers, self._at_work = self._at_work, []
            self._work_done = _gather(workers, self._options.timeout)

    def finish_work(self) -> Answers:
        """Each worker's answer to `begin_work`. One that was lost has not been replaced for that."""
        self._await_work()
        answers, self._work_done = _opened(self._work_done), {}
        return {w: list(map(pickle.loads, own)) if isinstance(own, list) else own for w, own in answers.items()}

    def replace(self, worker: Worker, cause: WorkerLostError) -> Worker:
        """Start another worker for the environments of one that is lost, unless that has been done."""
        place, allowed = [other.indices for other in self.workers].index(worker.indices), self._options.restarts
        if self.workers[place] is not worker:
            return self.workers[place]
        while self.restarts < allowed:
            self.restarts += 1
            warnings.warn(
                f"Restart {self.restarts} of at most {allowed}: {cause}. Its episodes count as truncated.", stacklevel=1
            )
            worker = self.workers[place] = Worker(worker.indices, self._options.timeout)
            try:
                self._bring_up(worker)
                return worker
            except WorkerLostError as error:
                cause = error
        fix = f"worker_restarts={allowed} is used up" if allowed else "worker_restarts would let the run go on"
        raise WorkerLostError(f"{cause}; {fix}")

    def _bring_up(self, worker: Worker) -> None:
        """Build a new worker's environments, repeat the settings, and reset those that had an episode."""
        _ask_one(worker, self._build_order(worker), self._long_timeout)
        backend = _ReplacedWorker(worker, self._long_timeout)
        for method, arguments in self._settings.items():
            backend.call_all(method, *arguments)
        for hook in self._restart_hooks:
            hook(EnvGroup(backend))
        started = [index for index in worker.indices if index in self._seed_digests]
        seeds = {index: derive_seed(self._seed_digests[index], Stream.ENVIRONMENTS, self.restarts) for index in started}
        replies = _ask_one(worker, ("reset", seeds, {}, self._wants_extras), self._options.timeout)
        for index in started:
            self.handles[index].clear(is_lost=True)
        self._deliver(replies)

    def close(self) -> None:
        """Give the idle workers a few seconds to close their environments and exit, and then kill them all."""
        workers, self.workers = self.workers, []
        if self._owner != os.getpid():
            return
        deadline, idle = time.monotonic() + _CLOSING_SECONDS, [worker for worker in workers if not worker.is_busy]
        try:
            _exchange(dict.fromkeys(idle, ("close",)), _CLOSING_SECONDS)
            for worker in idle:
                worker.connection.close()
            for worker in idle:
                with suppress(subprocess.TimeoutExpired):
                    worker.process.wait(deadline - time.monotonic())
        finally:
            for worker in workers:
                worker.kill()


def _registered_specs() -> list[bytes]:
    """What this process has added to Gymnasium's registry, pickled, for a callable that calls `gym.make`."""
    specs = []
    for spec in gym.registry.values():
        if not str(spec.entry_point).startswith("gymnasium.") or spec.namespace is None:
            with suppress(ConfigError):
                specs.append(pickle_order(spec))
    return specs
