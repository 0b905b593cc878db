"""What one policy learns from in one run: its share of the episodes, as training rows and for validation."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlpolicy.batch import MASK
from rlpolicy.data.iteration import IndexSampler
from rlpolicy.data.loader import sequence_length
from rlpolicy.data.offline.casting import played_by
from rlpolicy.data.offline.feed import RowIterator, row_bytes, rows_first
from rlpolicy.data.offline.prelearner import PreLearner
from rlpolicy.data.offline.source import Agent, Source
from rlpolicy.data.offline.table import lacks_next_step, on_device
from rlpolicy.data.offline.validation import Validation
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.errors import DataError
from rlpolicy.formats.census import stand_out
from rlpolicy.formats.episodes import Episodes
from rlpolicy.networks.normalizers import ObservationNormalizer, RewardScale

_SURVEY_STEPS, _SURVEY_BYTES = 10**6, 2**28
# Validation takes larger minibatches than training, because it is never traced.
_VALIDATION_MINIBATCHES = 8


class PolicyDataset:
    """It encodes the first episodes when it is made, so that data which the policy cannot use is refused then.

    Args:
        agents: Whose episodes the policy learns from; `None` for single-agent data.

    Attributes:
        row_bytes: The size of one training row, which is a step or a sequence.
        unusable: The last steps, among the first episodes, that the policy cannot learn from.
    """

    def __init__(self, policy: Any, source: Source, prelearner: PreLearner, agents: set[Agent] | None) -> None:
        self.policy, self.source, self.prelearner, self.agents = policy, source, prelearner, agents
        self.feed: RowIterator | None = None
        self.validation: Validation | None = None
        first = next(self._encoded(source.fixed_order), None)
        if first is None:
            raise DataError("validation_share leaves a policy no episode to learn from. Lower it.")
        self.unusable = int(lacks_next_step(first).sum()) * policy.reads_next_step
        if self.unusable == first.steps:
            raise DataError(
                f"{type(policy).__name__} learns from each step's next observation, but every episode is one step "
                "that has none. If each decision stands alone, mark it as terminated; else add the column new_obs."
            )
        if MASK in first.columns and policy.limited_by is None:
            policy.limited_by = "tree" if policy.action_tree else "mask"
        self._first: Episodes | None = first
        self._preprocessor = policy.preprocessor
        table = prelearner.to_table(policy, first.select(np.array([first.lengths.argmax()])))
        one = prelearner.to_batch(policy, table, np.zeros(1, np.int64))
        self.row_bytes = row_bytes(rows_first(policy, one, torch.Generator()))

    def refuse_lost_rewards(self) -> None:
        """Stop if the task pays in the very steps that cannot be learned from. Call it before `start`."""
        assert self._first is not None
        if self.unusable:
            rewards, lasts = self._first.columns["rewards"], self._first.offsets[1:] - 1
            lost = lasts[lacks_next_step(self._first)]
            kept = np.delete(rewards, lost)
            if stand_out(rewards[lost], kept.min(), kept.max()):
                raise DataError(
                    f"{self.unusable:,} episodes are cut off with no next observation, so their last steps cannot be "
                    "learned from, but those hold rewards that no other step has. If the task ends there, set "
                    'dones="terminated", or name the flag that marks them as terminateds in the schema. If it is cut '
                    "off there, add the column new_obs."
                )

    def _encoded(self, order: list[int], held_out: bool = False) -> Iterator[Episodes]:
        for block in self.source.blocks(order, held_out):
            own = (played_by(episodes, self.agents) for episodes in block)
            parts = [self.prelearner.encode(self.policy, episodes) for episodes in own if len(episodes)]
            block.clear()
            if parts:
                parts = [parts[0] if len(parts) == 1 else Episodes.concatenate(parts)]
                yield parts.pop()

    def _some(self, episodes: Episodes, steps: int) -> Episodes:
        """Random episodes with about so many steps."""
        if episodes.steps <= steps:
            return episodes
        order = np.random.default_rng(0).permutation(len(episodes))
        return episodes.select(order[: np.searchsorted(episodes.lengths[order].cumsum(), steps) + 1])

    def start(self, seed: int, rank: int, ranks: int, survey: bool) -> None:
        """Begin the passes. All ranks call this together, with one seed."""
        policy, source, first, self._first = self.policy, self.source, self._first, None
        assert first is not None
        policy.settle(policy.preprocessor)
        if policy.preprocessor.is_centred or policy.preprocessor is not self._preprocessor:  # or a checkpoint's
            first = next(self._encoded(source.fixed_order))
        if survey:
            steps = min(_SURVEY_STEPS, _SURVEY_BYTES * sequence_length(policy) // self.row_bytes)
            table = self.prelearner.to_table(policy, self._some(first, steps))
            # Weights that were trained with a normaliser would mean something else under new statistics.
            fitted = [
                m for m in policy.modules() if isinstance(m, ObservationNormalizer | RewardScale) and m.moments.count
            ]
            before = [copy.deepcopy(module.state_dict()) for module in fitted]
            with policy.acting():
                policy.survey_recording(on_device(policy, table.rollout()))
            for module, state in zip(fitted, before, strict=True):
                module.load_state_dict(state)
        # Ranks read different shards where there are enough; otherwise all read all, and take different rows.
        by_shard, kept = source.streams and len(source) >= 2 * ranks, [] if source.streams else [first]

        def blocks(number: int) -> Any:
            order = np.random.default_rng(derive_seed(seed, Stream.MINIBATCHES, number)).permutation(len(source))
            return kept or self._encoded((order[rank::ranks] if by_shard else order).tolist())

        share, noise_seed = (0, 1) if by_shard else (rank, ranks), derive_seed(seed, Stream.ACTIONS, rank)
        self.feed = RowIterator(policy, self.prelearner, blocks, not source.streams, share, seed, noise_seed)

    def hold_out(self, steps: int, minibatch_size: int) -> None:
        """Set `validation` up, on about so many held-out steps."""
        parts: list[Episodes] = []
        for episodes in self._encoded(self.source.fixed_order, held_out=True):
            parts.append(self._some(episodes, steps))
            if sum(part.steps for part in parts) >= steps:
                break
        if parts:
            size = minibatch_size * _VALIDATION_MINIBATCHES
            self.validation = Validation(self.policy, self.prelearner, Episodes.concatenate(parts), steps, size)

    def iteration(self, updates: int, minibatch_size: int, convert: Any) -> IndexSampler:
        """The next rows, as so many minibatches on the policy's device."""
        assert self.feed is not None
        policy, size = self.policy, minibatch_size // sequence_length(self.policy)
        with policy.acting():
            storage = convert(self.feed.take(updates * size).to(policy.device))
        rows = torch.arange(updates * size, device=policy.device).view(updates, size)
        return IndexSampler(storage, rows, rows >= 0)

    def close(self) -> None:
        """Stop the workers that read ahead."""
        if self.feed is not None:
            self.feed.close()
