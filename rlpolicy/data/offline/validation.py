"""A policy's loss on episodes that it does not learn from."""

from typing import Any

import numpy as np
import torch

from rlpolicy.batch import select
from rlpolicy.data.loader import sequence_length
from rlpolicy.data.offline.feed import rows_first
from rlpolicy.data.offline.prelearner import PreLearner
from rlpolicy.data.offline.table import on_device
from rlpolicy.formats.episodes import Episodes
from rlpolicy.policy.statistics import Statistics, step_statistics


class Validation:
    """The same steps with the same noise each time, so that its curves show the policy's change alone."""

    def __init__(
        self, policy: Any, prelearner: PreLearner, episodes: Episodes, steps: int, minibatch_size: int
    ) -> None:
        self.policy, self.prelearner, length = policy, prelearner, sequence_length(policy)
        self.table, self.rows = prelearner.to_table(policy, episodes), max(minibatch_size // length, 1)
        self.starts = np.random.default_rng(0).permutation(self.table.starts(length))[: max(steps // length, 1)]

    def run(self) -> dict[str, float]:
        """The means of what `training_step` returns. No buffer that it changes stays changed."""
        policy, statistics, noise = self.policy, Statistics(), torch.Generator().manual_seed(0)
        kept = [(tensor, tensor.clone()) for tensor in (*policy.buffers(), *policy.active.values())]
        with policy.acting():
            table = self.prelearner.postprocess(policy, self.table)
            for done in range(0, len(self.starts), self.rows):
                batch = self.prelearner.to_batch(policy, table, self.starts[done : done + self.rows])
                storage = on_device(policy, rows_first(policy, batch, noise))
                rows = torch.arange(len(storage["valid"]), device=policy.device)
                batch = select(storage, rows)
                statistics.add_updates(step_statistics(policy.training_step(batch, 0)), batch["valid"].sum())
            for tensor, before in kept:
                tensor.copy_(before)
        return statistics.take_means()
