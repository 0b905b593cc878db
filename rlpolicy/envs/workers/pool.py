"""The workers of one rank: giving them orders, and replacing those that are lost."""

import os
import pickle
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.group import Group
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.vector import Narrow
from rlpolicy.envs.workers.host import EXTRA, RESULT
from rlpolicy.envs.workers.options import WorkerOptions
from rlpolicy.envs.workers.pickling import opened, pickled_order
from rlpolicy.envs.workers.process import Order, Worker, WorkerLostError, dismiss, exchange
from rlpolicy.errors import ConfigError

_PATIENT_SECONDS = 600  # for all but steps and resets: starting may import much, and a resume replays whole episodes
_CLOSING_SECONDS = 5


class Slot:
    """What has come from one environment, and has not been asked for yet.

    Attributes:
        extra: Its action mask or its global state, after the result that was last taken.
        paid: Its reward beneath any reward wrappers.
        seed: Made from all those that it was given; `None` before its first reset.
        is_broken: Its episode was lost with its worker. The result that waits is the new worker's reset.
    """

    def __init__(self) -> None:
        self.frames: deque[tuple[int, Any]] = deque()
        self.extra: Any = None
        self.paid: Any = 0.0
        self.seed: int | None = None
        self.is_broken = False

    def take(self) -> Any:
        """The result of its next step or reset."""
        result, self.is_broken = self.frames.popleft()[1], False
        while self.frames and self.frames[0][0] != RESULT:
            kind, value = self.frames.popleft()
            self.extra, self.paid = (value, self.paid) if kind == EXTRA else (self.extra, value)
        return opened(result)


class _Share(Group):
    """The environments of a worker that has just been started again."""

    def __init__(self, worker: Worker, seconds: float) -> None:
        self._worker, self._seconds = worker, seconds

    def built(self) -> list[Any]:
        return []

    def apply(self, function: Callable[..., Any], arguments: Sequence[Any] | None = None) -> list[Any]:
        return self.ask("apply", function, arguments)

    def ask(self, *order: Any) -> list[Any]:
        answer = exchange({self._worker: order}, self._seconds)[self._worker]
        if isinstance(answer, WorkerLostError):
            raise answer
        return answer


class Pool:
    """`count` environments, shared out among workers that step at the same time.

    Attributes:
        descriptions: What `Host.build` gave, worker after worker.
        on_restart: As for `Group`.
        standing_orders: What a new worker is told before that.
    """

    def __init__(self, recipe: EnvFactory, count: int, narrow: Narrow, options: WorkerOptions) -> None:
        self.slots, self.restarts = [Slot() for _ in range(count)], 0
        self.on_restart: list[Callable[[Group], Any]] = []
        self.standing_orders: list[Order] = []
        self._options, self._patience = options, max(options.timeout, _PATIENT_SECONDS)
        self._recipe, self._specs, self._narrow = pickled_order(recipe), _registrations(), narrow
        # From numpy's global stream, which `seed_everything` sets, without moving it.
        self._seed = zlib.crc32(pickle.dumps(np.random.get_state()))
        self._wants_extras = self._has_extras = False
        self.workers: list[Worker] = []
        self._owner = os.getpid()
        try:
            self.workers += map(Worker, options.shares(count))
            self.descriptions = self._start()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and not error.__cause__:
                raise ConfigError(f"A worker could not be started: {error}. Lower num_workers.") from error
            raise

    def _start(self) -> list[Any]:
        answers = exchange({worker: self._building(worker) for worker in self.workers}, self._patience)
        if lost := [answer for answer in answers.values() if isinstance(answer, WorkerLostError)]:
            raise WorkerLostError(f"As the environments were being built, {lost[0]}.")
        return [description for answer in answers.values() for description in answer]  # type: ignore[union-attr]

    def _building(self, worker: Worker) -> Order:
        seed = derive_seed(self._seed, Stream.ENVIRONMENTS, self.restarts, worker.indices[0])
        return "build", self._recipe, self._specs, worker.indices, self._narrow, seed

    def _own_workers(self) -> list[Worker]:
        """A rank that `ddp_fork` makes inherits the workers of the process before it, and must not talk to them."""
        if self._owner != os.getpid():
            self._owner, self.workers = os.getpid(), [Worker(worker.indices) for worker in self.workers]
            for worker in self.workers:
                self._bring_up(worker)
        return self.workers

    def ask(self, order_for: Callable[[range], Order | None]) -> list[Any]:
        """What the workers answer, one after another. One that is lost is asked again, once it is replaced."""
        self._has_extras = False  # the order may change what they depend on
        orders = {worker: order for worker in self._own_workers() if (order := order_for(worker.indices))}
        values = []
        for worker, answer in exchange(orders, self._patience).items():
            order = orders[worker]
            while isinstance(answer, WorkerLostError):
                worker = self._replace(worker, answer)
                answer = exchange({worker: order}, self._patience)[worker]
            values += answer
        return values

    def apply(self, function: Callable[..., Any], arguments: Sequence[Any] | None) -> list[Any]:
        """As `Group.apply`."""
        if arguments is not None and len(arguments) != len(self.slots):
            raise ValueError(f"There are {len(arguments)} arguments for {len(self.slots)} environments.")
        return self.ask(lambda own: ("apply", function, None if arguments is None else [arguments[i] for i in own]))

    def reset(self, seeds: Mapping[int, int | None], how: Mapping[str, Any]) -> None:
        """Have these environments' slots hold a reset."""
        shares = {worker: {i: seeds[i] for i in worker.indices if i in seeds} for worker in self._own_workers()}
        for index, seed in seeds.items():
            slot = self.slots[index]
            slot.frames.clear()
            slot.seed = derive_seed(slot.seed or 0, Stream.ENVIRONMENTS, seed or 0)
        self._play({worker: ("reset", own, how, self._wants_extras) for worker, own in shares.items() if own})
        for index in seeds:
            self.slots[index].is_broken = False

    def step(self, actions: Sequence[Any], restart: bool, keys: Sequence[str] | None = None) -> list[int]:
        """Have every slot hold a step, and the reset after an end. Returns the broken ones, which hold only a reset."""
        orders = {}
        for worker in self._own_workers():
            own = {index: actions[index] for index in worker.indices if not self.slots[index].is_broken}
            orders[worker] = "step", own, restart, self._wants_extras, keys
            for index in own:
                self.slots[index].frames.clear()
        self._play(orders)
        self._has_extras = self._wants_extras
        return [index for index, slot in enumerate(self.slots) if slot.is_broken]

    def extra(self, index: int) -> Any:
        """An environment's mask or global state. Once one is asked for, they come with every result."""
        if not self._has_extras:
            self._wants_extras = True
            for other, _, value in self.ask(lambda _: ("extras",)):
                slot = self.slots[other]
                if slot.is_broken:  # the run has yet to hear of the new episode
                    slot.frames.append((EXTRA, value))
                if not slot.is_broken or slot.extra is None:
                    slot.extra = value
            self._has_extras = True
        return opened(self.slots[index].extra)

    def _play(self, orders: Mapping[Worker, Order]) -> None:
        for worker, answer in exchange(orders, self._options.timeout).items():
            if isinstance(answer, WorkerLostError):
                self._replace(worker, answer)
            else:
                self._file(answer)

    def _file(self, frames: Iterable[tuple[int, int, Any]]) -> None:
        for index, kind, value in frames:
            self.slots[index].frames.append((kind, value))

    def _replace(self, worker: Worker, cause: WorkerLostError) -> Worker:
        place, allowed = self.workers.index(worker), self._options.restarts
        while self.restarts < allowed:
            self.restarts += 1
            warnings.warn(
                f"Restart {self.restarts} of at most {allowed}: {cause}. Its episodes count as truncated.", stacklevel=1
            )
            worker = self.workers[place] = Worker(worker.indices)
            try:
                self._bring_up(worker)
                return worker
            except WorkerLostError as error:
                cause = error
        fix = f"worker_restarts={allowed} is used up" if allowed else "worker_restarts would let the run go on"
        raise WorkerLostError(f"{cause}; {fix}")

    def _bring_up(self, worker: Worker) -> None:
        share = _Share(worker, self._patience)
        for order in (self._building(worker), *self.standing_orders):
            share.ask(*order)
        for hook in self.on_restart:
            hook(share)
        old = {index: seed for index in worker.indices if (seed := self.slots[index].seed) is not None}
        seeds = {index: derive_seed(seed, Stream.ENVIRONMENTS, self.restarts) for index, seed in old.items()}
        frames = _Share(worker, self._options.timeout).ask("reset", seeds, {}, self._wants_extras)
        for index in seeds:
            self.slots[index].frames.clear()
            self.slots[index].is_broken = True
        self._file(frames)

    def close(self) -> None:
        """Give the environments a few seconds to close, and end the workers."""
        workers, self.workers = self.workers, []
        if self._owner == os.getpid():
            dismiss(workers, _CLOSING_SECONDS)


def _registrations() -> list[bytes]:
    """What this process has added to Gymnasium's registry, for a callable that calls `gym.make`."""
    specs = []
    for spec in gym.registry.values():
        if not str(spec.entry_point).startswith("gymnasium.") or spec.namespace is None:
            with suppress(ConfigError):
                specs.append(pickled_order(spec))
    return specs
