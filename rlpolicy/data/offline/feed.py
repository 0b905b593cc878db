"""An endless, shuffled supply of one policy's rows."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from rlpolicy.batch import Batch
from rlpolicy.data.loader import sequence_length
from rlpolicy.data.offline.prelearner import PreLearner
from rlpolicy.data.offline.table import Table
from rlpolicy.errors import DataError
from rlpolicy.formats.episodes import Episodes

# A policy that postprocesses does so for every step that an iteration draws from. So that its cost stays in
# proportion, those are random episodes with about as many steps as the iteration takes, but at least this many.
MIN_POOL_STEPS = 2**16


def rows_first(policy: Any, batch: Batch, generator: torch.Generator) -> Batch:
    """A gathered batch as an `Iteration`'s storage, with the loss's noise."""
    batch = Batch({name: column for name, column in batch.items() if name not in policy.unused_columns})
    if not policy.reads_next_step:
        batch = Batch({name: column for name, column in batch.items() if name != "ahead" and name[:4] != "new_"})
    shape = (*batch["valid"].shape, policy.replay_noise_size)
    batch["noise"] = torch.randn(shape, generator=generator, dtype=torch.float32)
    return batch if policy.memory is None else batch.map(lambda column: column.transpose(0, 1).contiguous())


def row_bytes(storage: Batch) -> int:
    """The size of one row of `storage`."""
    return sum(leaf[0].nbytes for leaf in tree_leaves(storage))


class RowIterator:
    """Every step comes once in each pass over the data.

    Args:
        blocks: Gives the encoded episodes of a pass, as many at a time as are shuffled together.
        is_fixed: Every pass has the same single block.
        share: `(rank, ranks)`, for ranks that all have these blocks and this seed. Each takes its own rows.
        seed: That of the order; `noise_seed` is that of the loss's noise.

    Attributes:
        passes: The passes that have begun.
    """

    def __init__(
        self,
        policy: Any,
        prelearner: PreLearner,
        blocks: Callable[[int], Iterable[Episodes]],
        is_fixed: bool,
        share: tuple[int, int],
        seed: int,
        noise_seed: int,
    ) -> None:
        self.policy, self.prelearner, self.passes, self._dealt = policy, prelearner, 0, 0
        self._blocks, self._is_fixed, self._share = blocks, is_fixed, share
        self._seed, self._noise = seed, torch.Generator().manual_seed(noise_seed)
        self._pools: Any = None
        self._table: Any = None
        self._starts = np.zeros(0, np.int64)
        self._first_pass = 0

    def position(self) -> dict[str, Any]:
        """Where it is: the pass, the rows of it that have been dealt, and the noise's stream."""
        return {"pass": max(self.passes - 1, self._first_pass), "dealt": self._dealt, "noise": self._noise.get_state()}

    def move_to(self, position: dict[str, Any]) -> None:
        """Go on from a `position` of a feed with the same seed. Call it before `take`."""
        self._noise.set_state(position["noise"])
        self._first_pass, self._dealt = int(position["pass"]), int(position["dealt"])

    def _tables(self, block: Episodes, pool_steps: int, order: np.random.Generator) -> Iterator[Table]:
        pools = block.steps // pool_steps if self.prelearner.depends_on_weights(self.policy) else 1
        if min(pools, len(block)) <= 1:
            yield self.prelearner.to_table(self.policy, block)
            return
        for chosen in np.array_split(order.permutation(len(block)), min(pools, len(block))):
            yield self.prelearner.to_table(self.policy, block.select(chosen))

    def _all_pools(self, pool_steps: int) -> Iterator[tuple[Table, np.ndarray]]:
        """Tables, each with its rows in the order in which they are dealt."""
        only: list[Table] = []
        length, skipped = sequence_length(self.policy), self._dealt
        for number in itertools.count(self._first_pass):
            # A pass's order follows from its number, so a resumed run finds its place again.
            splits, order = np.random.default_rng([self._seed, number]).spawn(2)
            self.passes, self._dealt, found = number + 1, skipped, 0
            for table in only or (t for block in self._blocks(number) for t in self._tables(block, pool_steps, splits)):
                starts = order.permutation(table.starts(length, int(order.integers(length))))
                found += 1 if len(starts) else 0
                if skipped < len(starts):
                    yield table, starts[skipped:]
                skipped = max(skipped - len(starts), 0)
            if not found:
                raise DataError(
                    "This rank's share of the data has no step to learn from. Use fewer ranks, or stream=False."
                )
            only, skipped = [table] if self._is_fixed and found == 1 and len(table.steps) else [], 0

    def take(self, count: int) -> Batch:
        """The next `count` rows, postprocessed with the policy's current weights. Call it within `acting()`."""
        policy, (rank, ranks) = self.policy, self._share
        self._pools = self._pools or self._all_pools(max(MIN_POOL_STEPS, count * sequence_length(policy) * ranks))
        runs: list[tuple[Table, list[np.ndarray]]] = []
        taken = 0
        while taken < count * ranks:
            if not len(self._starts):
                self._table = None  # frees it, if it is not needed below, before the next is read
                self._table, self._starts = next(self._pools)
            starts, self._starts = np.split(self._starts, [count * ranks - taken])
            if not runs or runs[-1][0] is not self._table:
                runs.append((self._table, []))
            runs[-1][1].append(starts[(rank - taken) % ranks :: ranks])
            taken, self._dealt = taken + len(starts), self._dealt + len(starts)
        pieces = [
            self.prelearner.to_batch(policy, self.prelearner.postprocess(policy, table), np.concatenate(starts))
            for table, starts in runs
            if sum(map(len, starts))
        ]
        pieces = [rows_first(policy, piece, self._noise) for piece in pieces]
        return pieces[0] if len(pieces) == 1 else tree_map(lambda *leaves: torch.cat(leaves), *pieces)

    def close(self) -> None:
        """Stop the workers that read ahead."""
        if self._pools is not None:
            self._pools.close()
