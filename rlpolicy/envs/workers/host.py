"""The inside of a worker: it builds its share of the environments, and follows orders until the run has gone."""

import faulthandler
import fcntl
import os
import pickle
import random
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.games import AgentEnvs, Turn
from rlpolicy.envs.interface import check_copies, episode_end
from rlpolicy.envs.mask_attributes import reader_of
from rlpolicy.envs.raw_rewards import refuse_outside_normalizers, tap_rewards
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.vector import Narrow
from rlpolicy.envs.workers.mailbox import Mailbox
from rlpolicy.envs.workers.pickling import Raised, pickled, sendable
from rlpolicy.envs.zoo import is_multi_agent
from rlpolicy.errors import ConfigError, EnvError, summarize
from rlpolicy.stop_signals import STOP_SIGNALS

RESULT, EXTRA, PAID = range(3)
"""What a frame holds: the result of a step or a reset; the mask or the global state after it; a tapped reward."""

Frames = Iterator[bytes]


def _attempt(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return call(*args, **kwargs)
    except Exception as error:
        return Raised(error)


def _seed_global_streams(seed: int) -> None:
    """For environments that draw from them, which would otherwise be the same in all workers, or never repeat."""
    random.seed(seed)
    np.random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


class Host:
    """Its public methods are the orders. Each yields pickles, made before an environment can reuse a buffer."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox, self._first = mailbox, 0
        self._envs: dict[int, Any] = {}
        self._taps: dict[int, Any] = {}
        self._games: AgentEnvs | None = None
        self._mask_name, self._mask_readers = "", dict[int, Any]()

    def build(self, recipe: bytes, specs: Sequence[bytes], indices: range, narrow: Narrow, seed: int) -> Frames:
        """Yields the roster of PettingZoo environments, or what a stand-in must know of the others."""
        self._first = indices[0]
        _seed_global_streams(seed)
        try:
            maker: EnvFactory = pickle.loads(recipe)
        except Exception as error:
            raise ConfigError(
                f"A worker could not load the environment: {summarize(error)}. Define it in a file that can be "
                "imported, or in the script that you run."
            ) from error
        for index in indices:
            self._mailbox.place = index
            self._envs[index] = _make(maker, specs)
        envs = list(self._envs.values())
        if is_multi_agent(envs[0]):
            self._games = AgentEnvs(envs, narrow)
            yield pickled(self._games.roster)
            return
        if isinstance(envs[0], gym.vector.VectorEnv):
            raise ConfigError(f"{maker.name} gives a vector environment, but workers need ordinary ones. Give one.")
        check_copies(envs)
        for index, env in self._envs.items():
            refuse_outside_normalizers(env)
            tap = self._taps[index] = tap_rewards(env)
            yield pickled((env.observation_space, env.action_space, bool(tap)))

    def reset(self, seeds: Mapping[int, int | None], how: dict[str, Any], wants_extra: bool) -> Frames:
        """Start new episodes."""
        for index, seed in seeds.items():
            self._mailbox.place = index
            if seed is not None:
                _seed_global_streams(derive_seed(seed, Stream.ENVIRONMENTS, index))
            yield from self._frames(index, self._reset(index, seed=seed, **how), wants_extra, is_last=True)

    def step(self, actions: Mapping[int, Any], restart: bool, wants_extra: bool, keys: Sequence[str] | None) -> Frames:
        """Step, and reset at an episode's end. Before an end, only the `keys` of an `info` are sent, if given."""
        for index, action in actions.items():
            self._mailbox.place = index
            result, is_over = self._step(index, action, keys)
            yield from self._frames(index, result, wants_extra, is_last=not (is_over and restart))
            if is_over and restart:
                yield from self._frames(index, self._reset(index), wants_extra, is_last=True)

    def _reset(self, index: int, **how: Any) -> Any:
        if self._games is None:
            return _attempt(self._envs[index].reset, **how)
        return _as_tuple(_attempt(self._games.reset, index - self._first, **how))

    def _step(self, index: int, action: Any, keys: Sequence[str] | None) -> tuple[Any, bool]:
        if self._games is not None:
            turn = _attempt(self._games.step, index - self._first, action)
            return _as_tuple(turn), type(turn) is Turn and turn.is_over
        result = _attempt(self._envs[index].step, action)
        try:
            obs, reward, terminated, truncated, info = result
            is_over = any(episode_end(reward, terminated, truncated, info))
        except (TypeError, ValueError, EnvError):  # the run says what is wrong with it
            return result, False
        if keys is not None and not is_over and isinstance(info, dict):
            result = obs, reward, terminated, truncated, {key: info[key] for key in keys if key in info}
        return result, is_over

    def _frames(self, index: int, result: Any, wants_extra: bool, is_last: bool) -> Frames:
        try:
            yield pickled((index, RESULT, result))
        except Exception:
            yield pickled((index, RESULT, sendable(result)))
        if wants_extra:
            yield self._extra(index)
        if is_last and (tap := self._taps.get(index)):
            yield pickled((index, PAID, tap.take()))

    def _extra(self, index: int) -> bytes:
        if self._games is None:
            return pickled((index, EXTRA, _attempt(self._mask, index)))
        return pickled((index, EXTRA, _attempt(self._games.state, index - self._first)))

    def read_masks_from(self, name: str) -> Frames:
        """As `Envs.read_masks_from`."""
        self._mask_name, self._mask_readers = name, {}
        yield from ()

    def _mask(self, index: int) -> Any:
        if self._mask_readers.get(index) is None:  # only now, because a new worker's attribute may come with its reset
            self._mask_readers[index] = reader_of(self._envs[index], self._mask_name)
        return self._mask_readers[index] and self._mask_readers[index]()

    def extras(self) -> Frames:
        """Each environment's mask or global state, as it is now."""
        for index in self._envs:
            self._mailbox.place = index
            yield self._extra(index)

    def apply(self, function: Callable[..., Any], arguments: Sequence[Any] | None) -> Frames:
        """As `Group.apply`."""
        for index, env in self._envs.items():
            self._mailbox.place = index
            result = function(env) if arguments is None else function(env, arguments[index - self._first])
            try:
                yield pickled(result)
            except Exception as error:
                raise ConfigError(f"{result!r:.80} cannot leave a worker, because pickle refuses it: {error}") from None

    def notes(self) -> Frames:
        """As `Group.notes`. The first holds this process's global random streams too."""
        notes = [{} for _ in self._envs] if self._games is None else self._games.notes()
        notes[0]["streams"] = random.getstate(), np.random.get_state()
        yield from map(pickled, notes)

    def take_notes(self, notes: Sequence[Any]) -> Frames:
        """The inverse of `notes`, which may have been taken with other workers or none."""
        if self._games is not None:
            self._games.take_notes(notes)
        if streams := (notes[0] or {}).get("streams"):
            random.setstate(streams[0])
            np.random.set_state(streams[1])
        yield from ()

    def games(self, method: str) -> Frames:
        """Call a method of this worker's `AgentEnvs`."""
        yield pickled(getattr(self._games, method)())

    def close(self) -> Frames:
        """Close the environments."""
        while self._envs:
            self._envs.pop(next(iter(self._envs))).close()
        yield from ()


def _as_tuple(turn: Any) -> Any:
    return (turn.due, turn.rewards, turn.ends, turn.infos, turn.is_over) if type(turn) is Turn else turn


def _make(recipe: EnvFactory, specs: Sequence[bytes]) -> Any:
    """The run's own registrations are loaded only if they are missed, because that may import much."""
    try:
        return recipe.make()
    except ConfigError as error:
        if not isinstance(error.__cause__, gym.error.UnregisteredEnv | gym.error.DeprecatedEnv):
            raise
    for data in specs:
        with suppress(Exception):
            spec = pickle.loads(data)
            gym.registry.setdefault(spec.id, spec)
    return recipe.make()


def _end_with(parent: int, lifeline: int) -> None:
    """Have this process, and all that its environments start, killed when the run has gone."""
    if hasattr(fcntl, "F_SETSIG"):  # the kernel does it as the pipe closes, even if an environment holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # for other systems, and for a pipe that a fork of the run keeps open
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def serve(parent: int, memory: int, bell: int, lifeline: int) -> None:
    """A worker's whole life. The last three are file descriptors, and it leads a process group of its own."""
    # A scheduler signals every process of a job, and it is the run that decides when to stop. These are handlers
    # because an environment's own subprocesses would inherit SIG_IGN.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    with suppress(RuntimeError):  # there may be no stderr
        faulthandler.enable(all_threads=False)
        faulthandler.register(signal.SIGQUIT, all_threads=False)
    for descriptor in (memory, bell, lifeline):
        os.set_inheritable(descriptor, False)
    _end_with(parent, lifeline)
    mailbox = Mailbox(memory, socket.socket(fileno=bell))
    host = Host(mailbox)

    def answer(end: int) -> Frames:
        try:
            [(order, *arguments)] = mailbox.read(end)
            yield from getattr(host, order)(*arguments)
        except Exception as error:
            yield pickled(Raised(error))
        mailbox.place = None

    with suppress(ConnectionError):
        while True:
            end, started = mailbox.wait(), time.thread_time()
            mailbox.send(answer(end))
            mailbox.linger(time.thread_time() - started)
