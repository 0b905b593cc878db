"""What one policy learns from in one run: its share of the episodes, as training rows and for validation."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils._pytree import tree_leaves, tree_map

from rlpolicy.batch import MASK, Batch, select
from rlpolicy.data.offline.prelearner import PreLearner
from rlpolicy.data.offline.source import EpisodeSource, RecordedAgent, played_by
from rlpolicy.data.offline.table import StepTable, lacks_next_step, on_device
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.errors import DataError
from rlpolicy.formats.episodes import Episodes
from rlpolicy.formats.reading import final_rewards_stand_out
from rlpolicy.networks.normalizers import keeping_statistics
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import Statistics, step_statistics

# A policy that postprocesses does so for a whole table in each iteration. To keep that cost in proportion, its
# tables are pools of random episodes with about as many steps as an iteration takes, but at least this many.
MIN_POOL_STEPS = 2**16
_SURVEY_STEPS, _SURVEY_BYTES = 10**6, 2**28
# Validation takes larger minibatches than training, because it is never traced.
_VALIDATION_MINIBATCHES = 8


class PolicyDataset:
    """It encodes the first episodes when it is made, so that data which the policy cannot use is refused then.

    Args:
        agents: Whose episodes the policy learns from; `None` for single-agent data.

    Attributes:
        row_bytes: The size of one training row, which is a step or a sequence.
        unusable: How many of the first episodes have a last step that the policy cannot learn from.
        validation: The held-out steps, once `hold_out` has found some.
    """

    def __init__(
        self, policy: Policy, source: EpisodeSource, prelearner: PreLearner, agents: set[RecordedAgent] | None
    ) -> None:
        self.policy, self.source, self.prelearner, self.agents = policy, source, prelearner, agents
        self.validation: HeldOutSteps | None = None
        first = next(self._encoded(source.fixed_order), None)
        if first is None:
            raise DataError("validation_share leaves a policy no episode to learn from. Lower it.")
        if not first.has_rewards and (policy.reads_next_step or policy.use_prev_reward):
            why = "learns from rewards" if policy.reads_next_step else "with use_prev_reward takes rewards as input"
            raise DataError(
                f"{type(policy).__name__} {why}, but the data has none. {source.origin.no_rewards} BC needs no rewards."
            )
        self.unusable = int(lacks_next_step(policy, first).sum()) if policy.reads_next_step else 0
        if self.unusable == first.steps:
            raise DataError(
                f"{type(policy).__name__} learns from each step's next observation, but every episode is one step "
                "that has none. If each decision stands alone, mark it as terminated; else add the column new_obs."
            )
        if MASK in first.columns and policy.limited_by is None:
            policy.note_masks("tree" if policy.action_tree else "mask")
        self._first: Episodes | None = first
        self._first_preprocessor = policy.preprocessor
        longest = prelearner.to_table(policy, first.select(np.array([first.lengths.argmax()])))
        one_row = _as_storage(policy, prelearner.to_batch(policy, longest, np.zeros(1, np.int64)), torch.Generator())
        self.row_bytes = sum(leaf[0].nbytes for leaf in tree_leaves(one_row))

    def notes(self) -> Iterator[str]:
        """What the user should know of how the policy reads the episodes."""
        if not all(self.policy.action_columns):
            yield f"Recorded actions are read in the {self.source.origin.action_units}'s units (option action_units)."
        if self.unusable:
            which = "episodes of the first shards" if self.source.streams else "episodes"
            yield (
                f"{self.unusable:,} {which} are cut off with no next observation or mask, so their last "
                "step serves only as the next of the one before."
            )

    def refuse_lost_rewards(self) -> None:
        """Stop if the task pays in the very steps that cannot be learned from. Call it before `start`."""
        assert self._first is not None
        if not self.unusable:
            return
        rewards, lasts = self._first.columns["rewards"], self._first.offsets[1:] - 1
        lost = lasts[lacks_next_step(self.policy, self._first)]
        kept = np.delete(rewards, lost)
        if final_rewards_stand_out(rewards[lost], kept.min(), kept.max()):
            raise DataError(
                f"{self.unusable:,} episodes are cut off with no next observation, so their last steps cannot be "
                "learned from, but those hold rewards that no other step has. If the task ends there, set "
                'dones="terminated", or name the flag that marks them as terminateds in the schema. If it is cut '
                "off there, add the column new_obs."
            )

    def start(self, seed: int, rank: int, ranks: int, survey: bool) -> "RowIterator":
        """This rank's rows. `survey` fits the normalisers first. All ranks call this together, with one seed."""
        policy, source, first = self.policy, self.source, self._take_first()
        if survey:
            self._survey(first)
        # Ranks read different shards where there are enough. Otherwise all read everything, and take different rows.
        by_shard = source.streams and len(source) >= 2 * ranks

        def read_pass(number: int) -> Iterator[Episodes]:
            order = np.random.default_rng(derive_seed(seed, Stream.MINIBATCHES, number)).permutation(len(source))
            return self._encoded((order[rank::ranks] if by_shard else order).tolist())

        share, noise_seed = (0, 1) if by_shard else (rank, ranks), derive_seed(seed, Stream.ACTIONS, rank)
        return RowIterator(policy, self.prelearner, read_pass if source.streams else first, share, seed, noise_seed)

    def whole_table(self) -> StepTable:
        """In place of `start`: all the steps of a source that is not streamed. All ranks call this together."""
        return self.prelearner.to_table(self.policy, self._take_first())

    def hold_out(self, steps: int, minibatch_size: int) -> None:
        """Set `validation` up, on about so many held-out steps; or on any steps, if the source holds none out."""
        parts: list[Episodes] = []
        for episodes in self._encoded(self.source.fixed_order, held_out=bool(self.source.held_out)):
            parts.append(_random_subset(episodes, steps))
            if sum(part.steps for part in parts) >= steps:
                break
        if parts:
            size = minibatch_size * _VALIDATION_MINIBATCHES
            self.validation = HeldOutSteps(self.policy, self.prelearner, Episodes.concatenate(parts), steps, size)

    def _take_first(self) -> Episodes:
        """The first episodes, encoded as the policy stores observations from now on."""
        policy, first, self._first = self.policy, self._first, None
        assert first is not None
        policy.settle(policy.preprocessor)
        # A checkpoint may have brought another preprocessor since the first episodes were encoded.
        if policy.preprocessor.is_centred or policy.preprocessor is not self._first_preprocessor:
            return next(self._encoded(self.source.fixed_order))
        return first

    def _encoded(self, order: list[int], held_out: bool = False) -> Iterator[Episodes]:
        """This policy's episodes in each block of shards. It keeps no reference to a block, so memory holds one."""
        for block in self.source.blocks(order, held_out):
            own = (played_by(episodes, self.agents) for episodes in block)
            parts = [self.prelearner.encode(self.policy, episodes) for episodes in own if len(episodes)]
            block.clear()
            if parts:
                parts = [parts[0] if len(parts) == 1 else Episodes.concatenate(parts)]
                yield parts.pop()

    def _survey(self, episodes: Episodes) -> None:
        policy = self.policy
        steps = min(_SURVEY_STEPS, _SURVEY_BYTES * policy.steps_per_row // self.row_bytes)
        table = self.prelearner.to_table(policy, _random_subset(episodes, steps))
        # Weights that were trained with a normaliser would mean something else under new statistics.
        with keeping_statistics(policy), policy.acting():
            policy.survey_recording(on_device(policy, table.rollout()))


class RowIterator:
    """An endless, shuffled supply of one policy's rows. Every step comes once in each pass over the data.

    Args:
        episodes: Encoded ones that are held in memory; or a function from a pass's number to its blocks of them.
        share: `(rank, ranks)`, for ranks that all have these episodes and this seed. Each takes its own rows.
        seed: That of the order; `noise_seed` is that of the loss's noise.

    Attributes:
        passes: The passes that have begun.
    """

    def __init__(
        self,
        policy: Policy,
        prelearner: PreLearner,
        episodes: Episodes | Callable[[int], Iterable[Episodes]],
        share: tuple[int, int],
        seed: int,
        noise_seed: int,
    ) -> None:
        self._policy, self._prelearner, self._episodes = policy, prelearner, episodes
        self._share, self._seed = share, seed
        self._noise = torch.Generator().manual_seed(noise_seed)
        self.passes = self._first_pass = 0
        self._dealt = 0  # the rows of this pass that have been taken, by all ranks
        self._tables: Generator[tuple[StepTable, np.ndarray], None, None] | None = None
        self._table: StepTable | None = None
        self._starts = np.zeros(0, np.int64)  # the rows of that table that are still to come

    def take(self, count: int) -> Batch:
        """The next `count` rows, postprocessed with the policy's current weights. Call it within `acting()`."""
        policy, prelearner, (rank, ranks) = self._policy, self._prelearner, self._share
        if self._tables is None:
            self._tables = self._shuffled_tables(max(MIN_POOL_STEPS, count * policy.steps_per_row * ranks))
        chosen: dict[StepTable, list[np.ndarray]] = {}
        taken = 0
        while taken < count * ranks:
            if self._table is None or not len(self._starts):
                self._table = None  # frees it before the next is read, unless rows were just chosen from it
                self._table, self._starts = next(self._tables)
            starts, self._starts = np.split(self._starts, [count * ranks - taken])
            chosen.setdefault(self._table, []).append(starts[(rank - taken) % ranks :: ranks])
            taken += len(starts)
            self._dealt += len(starts)
        pieces = [
            prelearner.to_batch(policy, prelearner.postprocess(policy, table), np.concatenate(starts))
            for table, starts in chosen.items()
            if sum(map(len, starts))
        ]
        pieces = [_as_storage(policy, piece, self._noise) for piece in pieces]
        return pieces[0] if len(pieces) == 1 else tree_map(lambda *leaves: torch.cat(leaves), *pieces)

    def state_dict(self) -> dict[str, Any]:
        """The pass, how many of its rows have been taken, and the noise's generator."""
        return {"pass": max(self.passes - 1, self._first_pass), "dealt": self._dealt, "noise": self._noise.get_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the state of an iterator with the same seed. Call it before `take`."""
        self._noise.set_state(state["noise"])
        self._first_pass, self._dealt = int(state["pass"]), int(state["dealt"])

    def close(self) -> None:
        """Stop the workers that read ahead."""
        if self._tables is not None:
            self._tables.close()

    def _shuffled_tables(self, pool_steps: int) -> Generator[tuple[StepTable, np.ndarray], None, None]:
        """The tables of one pass after another, each with its rows in the order in which they are taken."""
        reused: list[StepTable] = []  # the only table, if every pass has the same
        length, to_skip = self._policy.steps_per_row, self._dealt
        for number in itertools.count(self._first_pass):
            # A pass's order follows from its number, so a resumed run finds its place again.
            splits, order = np.random.default_rng([self._seed, number]).spawn(2)
            self.passes, self._dealt, with_steps = number + 1, to_skip, 0
            for table in reused or self._tables_of_pass(number, pool_steps, splits):
                starts = order.permutation(table.starts(length, int(order.integers(length))))
                with_steps += len(starts) > 0
                if to_skip < len(starts):
                    yield table, starts[to_skip:]
                to_skip = max(to_skip - len(starts), 0)
            if not with_steps:
                raise DataError(
                    "This rank's share of the data has no step to learn from. Use fewer ranks, or stream=False."
                )
            is_only_table = isinstance(self._episodes, Episodes) and with_steps == 1 and len(table.steps)
            reused, to_skip = [table] if is_only_table else [], 0

    def _tables_of_pass(self, number: int, pool_steps: int, splits: np.random.Generator) -> Iterator[StepTable]:
        policy, prelearner = self._policy, self._prelearner
        for block in [self._episodes] if isinstance(self._episodes, Episodes) else self._episodes(number):
            pools = min(block.steps // pool_steps, len(block)) if prelearner.depends_on_weights(policy) else 1
            if pools <= 1:
                yield prelearner.to_table(policy, block)
                continue
            for pool in np.array_split(splits.permutation(len(block)), pools):
                yield prelearner.to_table(policy, block.select(pool))


class HeldOutSteps:
    """Steps that the policy does not learn from. They and their noise stay the same, so curves show only its change."""

    def __init__(
        self, policy: Policy, prelearner: PreLearner, episodes: Episodes, steps: int, minibatch_size: int
    ) -> None:
        length = policy.steps_per_row
        self._policy, self._prelearner = policy, prelearner
        self._table = prelearner.to_table(policy, episodes)
        self._starts = np.random.default_rng(0).permutation(self._table.starts(length))[: max(steps // length, 1)]
        self._rows = max(minibatch_size // length, 1)

    def score(self) -> dict[str, float]:
        """The means of what `training_step` returns. It logs nothing, and changes no buffer or random stream."""
        policy, statistics, noise = self._policy, Statistics(), torch.Generator().manual_seed(0)
        kept = [(tensor, tensor.clone()) for tensor in (*policy.buffers(), *policy.update_rule.active.values())]
        with ExitStack() as stack, policy.acting(), isolate_rng(include_cuda=policy.device.type == "cuda"):
            policy.send_logs_to(lambda *_, **__: None)
            stack.callback(policy.send_logs_to, None)
            table = self._prelearner.postprocess(policy, self._table)
            for done in range(0, len(self._starts), self._rows):
                batch = self._prelearner.to_batch(policy, table, self._starts[done : done + self._rows])
                storage = on_device(policy, _as_storage(policy, batch, noise))
                batch = select(storage, torch.arange(len(storage["valid"]), device=policy.device))
                statistics.add_updates(step_statistics(policy.training_step(batch, 0)), batch["valid"].sum())
            for tensor, before in kept:
                tensor.copy_(before)
        return statistics.take_means()


def _as_storage(policy: Policy, batch: Batch, generator: torch.Generator) -> Batch:
    """A gathered batch as `[row, ...]` columns: without those that the loss does not read, and with its noise."""
    batch = Batch({name: column for name, column in batch.items() if name not in policy.unused_columns})
    if not policy.reads_next_step:
        batch = Batch({name: x for name, x in batch.items() if name != "ahead" and not name.startswith("new_")})
    shape = (*batch["valid"].shape, policy.replay_noise_size)
    batch["noise"] = torch.randn(shape, generator=generator, dtype=torch.float32)
    return batch if policy.memory is None else batch.map(lambda column: column.transpose(0, 1).contiguous())


def _random_subset(episodes: Episodes, steps: int) -> Episodes:
    """Whole episodes with about so many steps, the same ones in every run."""
    if episodes.steps <= steps:
        return episodes
    order = np.random.default_rng(0).permutation(len(episodes))
    return episodes.select(order[: np.searchsorted(episodes.lengths[order].cumsum(), steps) + 1])
