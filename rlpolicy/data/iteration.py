"""One Lightning epoch of minibatches, and the loader that hands them to Lightning."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rlpolicy.batch import Batch, joined, select


class Sampler(Protocol):
    """Gives one policy's minibatches."""

    def minibatch(self, update: int | Tensor) -> Batch:
        """The data of one gradient update, in shapes that never change.

        The fast path traces this method. `update` is then a tensor of one element.
        """


def row_for(update: int | Tensor, table: Tensor) -> Tensor:
    """The row of a table that an update reads. The updates take the rows in turn."""
    row = update % len(table)
    return table.index_select(0, row.to(table.device))[0] if isinstance(row, Tensor) else table[row]


@dataclass
class IndexSampler:
    """Minibatches that are listed in advance, as indices into stored rows.

    Attributes:
        storage: Columns laid out `[row, ...]`, where a row is a step or a sequence.
        rows: `[update, minibatch_size]`, the storage rows of each gradient update.
        keep: The same shape; false where a short minibatch is padded.
    """

    storage: Batch
    rows: Tensor
    keep: Tensor

    def minibatch(self, update: int | Tensor) -> Batch:
        """The data of one gradient update."""
        if isinstance(update, Tensor):
            return select(self.storage, self.rows.index_select(0, update)[0], self.keep.index_select(0, update)[0])
        return select(self.storage, self.rows[update], self.keep[update])


class Iteration:
    """The minibatches of one Lightning epoch. Every update path consumes it, whatever the data's origin.

    Updates come in bursts. The first burst is ready at once, and `refill` prepares each further one.

    Args:
        samplers: By policy name, which is empty for a lone policy.
        updates: The most updates that it can have. This is its `len`, which is the same throughout a run.
        burst: The updates in one burst; by default, all of them.
        refills: Each step of it does some work between two bursts. It gives true when the samplers are ready for
            the next burst, and false just before a user's hooks run. When it is exhausted, the iteration is over.
    """

    start = 0

    def __init__(
        self, samplers: Mapping[str, Sampler], updates: int, burst: int | None = None, refills: Iterable[bool] = ()
    ) -> None:
        self.samplers = dict(samplers)
        self.burst = updates if burst is None else burst
        self._updates = updates
        self._refills = iter(refills)

    def __len__(self) -> int:
        return self._updates

    def minibatch(self, update: int | Tensor) -> Batch:
        """The data of one gradient update. With named policies, each one's batch is under `policies`."""
        batches = {name: sampler.minibatch(update) for name, sampler in self.samplers.items()}
        return batches[""] if "" in batches else joined(batches)

    def refill(self, before_hooks: Callable[[], None] | None = None) -> bool:
        """Prepare the next burst, and return whether there is one.

        Unless it calls `before_hooks`, only the contents of tensors change, so a traced update stays valid.
        """
        for is_ready in self._refills:
            if is_ready:
                return True
            if before_hooks is not None:
                before_hooks()
        return False


class IterationInTurns(Iteration):
    """Several policies' iterations, one after another, each with its own minibatches and number of updates.

    Args:
        turns: Each is over after its own `len`.
        updates: The most that there can be in all.
        begin_turn: Is told the names of the policies whose turn has come.

    Attributes:
        samplers: Those of all the turns.
        start: The number of the present turn's first update.
    """

    def __init__(
        self, turns: Sequence[Iteration], updates: int, begin_turn: Callable[[list[str]], None], device: torch.device
    ) -> None:
        super().__init__({name: sampler for turn in turns for name, sampler in turn.samplers.items()}, updates)
        self._turns, self._begin_turn = iter(turns), begin_turn
        self._start_tensor = torch.zeros(1, dtype=torch.int64, device=device)  # so that a graph need not hold it
        self._take(next(self._turns))

    def _take(self, turn: Iteration) -> None:
        self._turn, self.burst = turn, turn.burst
        self._start_tensor.fill_(self.start)
        self._begin_turn(list(turn.samplers))

    def minibatch(self, update: int | Tensor) -> Batch:
        if isinstance(update, Tensor):
            return self._turn.minibatch(update - self._start_tensor)
        return self._turn.minibatch(update - self.start)

    def refill(self, before_hooks: Callable[[], None] | None = None) -> bool:
        if self._turn.refill(before_hooks):
            return True
        if (turn := next(self._turns, None)) is None:
            return False
        if before_hooks is not None:  # the update is another one from now on
            before_hooks()
        self.start += len(self._turn)
        self._take(turn)
        return True


class IterationLoader:
    """Makes a new `Iteration` for each epoch, and hands out its minibatches.

    It has an exact length and starts work only on the first `next()`. Otherwise Lightning would prefetch,
    and so collect with stale weights.

    Args:
        begin: Makes an iteration.
        end: Completes one, and returns metrics to log.
        updates: The length of each iteration.

    Attributes:
        minibatch_size: The rows in one minibatch.
        steps: What this rank adds to `Counters.steps` in an iteration.
        iteration: The latest one.
    """

    def __init__(
        self,
        begin: Callable[[], Iteration],
        end: Callable[[], dict[str, float]],
        updates: int,
        minibatch_size: int,
        steps: int,
    ) -> None:
        self._begin, self._end, self._updates = begin, end, updates
        self.minibatch_size = minibatch_size
        self.steps = steps
        self.iteration: Iteration | None = None

    def __len__(self) -> int:
        return self._updates

    def __iter__(self) -> Iterator[Batch]:
        self.iteration = None  # frees the last rollout before the next is allocated
        self.iteration = self._begin()
        ready = self.iteration.burst
        for update in range(self._updates):
            if update == ready:
                if not self.iteration.refill():
                    return
                ready += self.iteration.burst
            yield self.iteration.minibatch(update)

    def end_iteration(self) -> dict[str, float]:
        """Call this when the epoch is over, even if it ended early. Returns the data's own metrics."""
        return {} if self.iteration is None else self._end()
