"""The program of a worker process, and the pickles that pass between it and the run.

The run sends an order: the name of a method of `WorkerHost`, with its arguments. The worker answers with a list.
"""

import copyreg
import faulthandler
import io
import mmap
import os
import pickle
import pkgutil
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import gymnasium as gym
import numpy as np

from rlpolicy.envs.attributes import layer_attribute
from rlpolicy.envs.factory import EnvFactory, is_batched, is_multi_agent
from rlpolicy.envs.group import EnvHandle, refuse_shared_copies
from rlpolicy.envs.interface import episode_end
from rlpolicy.envs.multi_agent import AgentEnvHandle, Turn
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.errors import ConfigError, EnvError, summarize
from rlpolicy.stop_signals import STOP_SIGNALS

PROGRESS_BYTES = 16
"""The size of the memory that a worker shares: two counts, as `WorkerHost` describes them."""

_LINGER_SECONDS = 0.002
_LONG_WORK_SECONDS = 0.001

Reply = tuple[int, bytes, bytes | None]
"""An environment's index; its pickled result and raw reward; and if wanted, the pickled mask or state after it."""


def _reduce_array(array: np.ndarray) -> Any:
    if array.dtype.kind in "biuf" and array.flags.c_contiguous and array.size:
        return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(array))  # type: ignore[arg-type]
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _reduce_number(number: np.generic) -> Any:
    return type(number), (number.item(),)


# numpy's own way pickles the dtype each time, which takes longer than all the rest of a step's result.
_NUMPY = {np.ndarray: _reduce_array, **dict.fromkeys((np.bool_, np.int64, np.float32, np.float64), _reduce_number)}


class _QuickPickler(pickle.Pickler):
    dispatch_table = copyreg.dispatch_table | _NUMPY  # type: ignore[assignment]


class _ScriptClassPickler(cloudpickle.Pickler):
    """The classes of the user's script came to the worker by value. They go back by name, to be the originals."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__" and "<" not in obj.__qualname__:
            return pkgutil.resolve_name, (f"__main__:{obj.__qualname__}",)
        return super().reducer_override(obj)


def _dumps(pickler: type[pickle.Pickler], value: Any) -> bytes:
    stream = io.BytesIO()
    pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def pickle_order(order: Any, is_data: bool = False) -> bytes:
    """Pickle what the run sends. Lambdas, closures and a script's classes go by value; plain data has a quicker way."""
    if is_data:
        with suppress(Exception):
            if b"__main__" not in (data := _dumps(_QuickPickler, order)):
                return data
    try:
        return cloudpickle.dumps(order)
    except Exception as error:
        raise ConfigError(
            f"Something cannot be sent to a worker, because pickle refuses it: {error}. Have the environment make "
            "it for itself, or use vectorization 'sync'."
        ) from error


def pickle_answer(value: Any) -> bytes:
    """Pickle what a worker sends."""
    try:
        return _dumps(_QuickPickler, value)
    except Exception:
        return _dumps(_ScriptClassPickler, value)


def picklable(value: Any) -> Any:
    """`value`, with its `repr` in place of each part that cannot be pickled, such as a simulator in an `info`."""
    try:
        pickle_answer(value)
    except Exception:
        if isinstance(value, dict):
            return {key: picklable(part) for key, part in value.items()}
        return type(value)(map(picklable, value)) if type(value) in (list, tuple) else repr(value)
    return value


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker. Its text is the traceback there."""


class Raised:
    """An exception on its way from a worker, to be raised where the call would have been made in-process."""

    def __init__(self, error: Exception) -> None:
        self._traceback = "".join(traceback.format_exception(error))
        self._summary, self._pickle = f"{type(error).__name__}: {error}", pickle_answer(picklable(error))

    def error(self) -> Exception:
        """The exception itself, or a `RuntimeError` if it does not survive pickling."""
        try:
            error = pickle.loads(self._pickle)
        except Exception:
            error = None
        error = error if isinstance(error, Exception) else RuntimeError(self._summary)
        error.__cause__ = WorkerTraceback(f"in a worker process\n{self._traceback}")
        return error


def _attempt(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except Exception as error:
        return Raised(error)


class WorkerHost:
    """A worker's environments. The public methods are the orders.

    Each result is pickled at once, before the environment can reuse its buffers.

    Args:
        progress: Shared memory. The first count tells a crash report which environment the worker was in. The second
            rises whenever it enters one, by which the run sees that a long order does not hang.
    """

    def __init__(self, progress: mmap.mmap) -> None:
        self._progress = memoryview(progress).cast("Q")
        self._guest: Any = None
        self.handles: dict[int, EnvHandle] = {}

    def answer(self, message: bytes) -> list[Any] | Raised:
        """Carry out a pickled order."""
        try:
            method, *arguments = pickle.loads(message)
            return list(getattr(self, method)(*arguments) or ())
        except Exception as error:
            return Raised(error)
        finally:
            self._progress[0] = 0

    def enter(self, index: int) -> None:
        """Note which environment is about to run."""
        self._progress[0] = index + 1
        self._progress[1] += 1

    def build(
        self, pickled_factory: bytes, specs: Sequence[bytes], indices: range, seed: int, argv: list[str]
    ) -> list[bool]:
        """Build the environments. The answer is whether they have several agents."""
        seed_global_streams(seed)
        sys.argv = argv  # an environment may read its settings there
        try:
            factory: EnvFactory = pickle.loads(pickled_factory)
        except Exception as error:
            raise ConfigError(
                f"A worker could not load the environment: {summarize(error)}. Define it in a file that can be "
                "imported, or in the script that you run."
            ) from error
        for index in indices:
            self.enter(index)
            env = _make(factory, index, specs)
            if is_batched(env) and (not isinstance(env, gym.Env) or layer_attribute(env, "num_envs") > 1):
                raise ConfigError(f"{factory.name} gives a vector environment, but workers need ordinary ones.")
            self.handles[index] = AgentEnvHandle(env) if is_multi_agent(env) else EnvHandle(env)
        refuse_shared_copies([handle.env for handle in self.handles.values()])
        return [is_multi_agent(env)]

    def call(self, method: str, arguments: Mapping[int, Sequence[Any]]) -> Iterator[bytes]:
        """As `EnvBackend.call`."""
        for index, own in arguments.items():
            self.enter(index)
            result = getattr(self.handles[index], method)(*own)
            try:
                yield pickle_answer(result)
            except Exception as error:
                raise ConfigError(f"{result!r:.80} cannot leave a worker, because pickle refuses it: {error}") from None

    def reset(self, seeds: Mapping[int, int | None], how: dict[str, Any], with_extra: bool) -> Iterator[Reply]:
        """Start new episodes."""
        for index, seed in seeds.items():
            self.enter(index)
            handle = self.handles[index]
            if seed is not None and not handle.is_resuming:
                seed_global_streams(derive_seed(seed, Stream.ENVIRONMENTS, index))
            yield self._reply(index, _attempt(handle.reset, seed=seed, **how), with_extra)

    def step(
        self, actions: Mapping[int, Any], restart: bool, info_keys: Sequence[str] | None, with_extra: bool
    ) -> Iterator[Reply]:
        """As `EnvBackend.send_steps`."""
        for index, action in actions.items():
            self.enter(index)
            handle = self.handles[index]
            result, is_over = _trimmed(_attempt(handle.step, action), info_keys)
            yield self._reply(index, result, with_extra)
            if is_over and restart:
                how = {"seed": None} if isinstance(handle, AgentEnvHandle) else {}  # as the call in-process has it
                yield self._reply(index, _attempt(handle.reset, **how), with_extra)

    def _reply(self, index: int, result: Any, with_extra: bool) -> Reply:
        if type(result) is Turn:  # a tuple is quicker to pickle, and `picklable` can look into it
            result = result.due, result.rewards, result.ends, result.infos, result.is_over, result.raw_rewards
        value = result, self.handles[index].raw_reward
        try:
            data = pickle_answer(value)
        except Exception:
            data = pickle_answer(picklable(value))
        return index, data, self._extra(index) if with_extra else None

    def _extra(self, index: int) -> bytes:
        handle = self.handles[index]
        return pickle_answer(_attempt(handle.state if isinstance(handle, AgentEnvHandle) else handle.read_mask))

    def extras(self) -> Iterator[bytes]:
        """Each environment's present mask, or with several agents its global state."""
        for index in self.handles:
            self.enter(index)
            yield self._extra(index)

    def random_streams(self) -> list[Any]:
        """The state of this process's global generators."""
        return [(random.getstate(), np.random.get_state())]

    def set_random_streams(self, streams: tuple[Any, Any]) -> None:
        """The inverse of `random_streams`."""
        random.setstate(streams[0])
        np.random.set_state(streams[1])

    def guest(self, kind: Callable[["WorkerHost"], Any], method: str, *arguments: Any) -> Iterator[bytes]:
        """Call a method of an object that lives here and drives the environments itself, as a runner does."""
        self._guest = self._guest or kind(self)
        return map(pickle_answer, getattr(self._guest, method)(*arguments))

    def echo(self, token: bytes) -> list[bytes]:
        """Send the token back."""
        return [token]

    def close(self) -> None:
        """Close the environments."""
        for index in list(self.handles):
            self.handles.pop(index).env.close()


def _trimmed(result: Any, info_keys: Sequence[str] | None) -> tuple[Any, bool]:
    """A step's result without the parts of its info that the run will not read, and whether it ended the episode."""
    if type(result) is Turn:
        return result, result.is_over
    try:
        obs, reward, terminated, truncated, info = result
        is_over = any(episode_end(reward, terminated, truncated, info))
    except (TypeError, ValueError, EnvError):  # the run will say what is wrong with it
        return result, False
    if info_keys is not None and not is_over and isinstance(info, dict):
        result = obs, reward, terminated, truncated, {key: info[key] for key in info_keys if key in info}
    return result, is_over


def seed_global_streams(seed: int) -> None:
    """For environments that draw from them. Unseeded, a run would never repeat."""
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


def _make(factory: EnvFactory, index: int, specs: Sequence[bytes]) -> Any:
    """Build one environment. The run's registered `specs` may import much, so they are loaded only if needed."""
    try:
        return factory.make(index)
    except ConfigError as error:
        if not isinstance(error.__cause__, gym.error.UnregisteredEnv | gym.error.DeprecatedEnv):
            raise
    for data in specs:
        with suppress(Exception):
            spec = pickle.loads(data)
            gym.registry.setdefault(spec.id, spec)
    return factory.make(index)


def _exit_with_parent(parent: int, lifeline: int) -> None:
    """Have this process, and all that its environments start, killed when the run has gone."""
    import fcntl  # Windows has none, and imports this module too

    if hasattr(fcntl, "F_SETSIG"):  # the kernel does it as the pipe closes, even if an environment holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # for other systems, and for a pipe that a fork of the run keeps open
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def linger(connection: Connection, worked: float) -> None:
    """Poll briefly for the next order instead of sleeping, because a sleeping core is slow to wake.

    `worked` is the CPU time of the last answer. After a short one, polling would mostly take a core from the run.
    """
    if worked >= _LONG_WORK_SECONDS:
        until = time.monotonic() + _LINGER_SECONDS
        while not connection.poll() and time.monotonic() < until:
            os.sched_yield()


def serve(parent: int, pipe: int, position: int, lifeline: int) -> None:
    """Answer orders until the run closes the pipe. The last three arguments are file descriptors."""
    # A scheduler signals every process of a job, but the run decides when to stop. These are handlers, because an
    # environment's own subprocesses would inherit SIG_IGN.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    with suppress(RuntimeError):  # there may be no stderr
        faulthandler.enable(all_threads=False)
        faulthandler.register(signal.SIGQUIT, all_threads=False)
    for descriptor in (pipe, position, lifeline):
        os.set_inheritable(descriptor, False)
    _exit_with_parent(parent, lifeline)
    connection, host = Connection(pipe), WorkerHost(mmap.mmap(position, PROGRESS_BYTES))
    with suppress(EOFError, OSError):
        while True:
            message, started = connection.recv_bytes(), time.thread_time()
            connection.send_bytes(pickle.dumps(host.answer(message)))
            linger(connection, time.thread_time() - started)
