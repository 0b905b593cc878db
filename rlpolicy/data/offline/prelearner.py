"""The steps from a file's rows to a policy's batches."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from rlpolicy.batch import Batch
from rlpolicy.data.offline.encoding import encoded
from rlpolicy.data.offline.table import StepTable, on_device
from rlpolicy.data.sampler import window_for
from rlpolicy.formats.episodes import Episode, Episodes, Origin
from rlpolicy.formats.reading import Rows, assemble
from rlpolicy.policy.policy import Policy


@dataclass
class PreLearner:
    """Each method is one step, in order. Override any, and pass the class to `OfflineDataModule` as `prelearner`.

    Attributes:
        origin: What the files say of themselves. `to_episodes` may add to its notes.
        n_step: With `burn_in` and `recorded_states`, the DataModule's options.
    """

    origin: Origin
    n_step: int = 1
    burn_in: int = 0
    recorded_states: bool = False

    def to_episodes(self, rows: Rows) -> dict[str, Episodes] | Iterable[Episode]:
        """Build and check episodes, and drop duplicates. `rows.columns` are arrays, named by the schema.

        With streaming it runs in worker processes, on some whole episodes at a time, and again in every pass.
        """
        return assemble(rows, self.origin)

    def encode(self, policy: Policy, episodes: Episodes) -> Episodes:
        """Put observations and actions in the policy's units."""
        return encoded(policy, episodes, self.origin.action_units)

    def to_table(self, policy: Policy, episodes: Episodes) -> StepTable:
        """Lay encoded episodes out for sampling."""
        margin = policy.steps_per_row + self.n_step + self.burn_in
        return StepTable(policy, episodes, margin, policy.reads_next_step, self.recorded_states)

    def depends_on_weights(self, policy: Policy) -> bool:
        """Whether `postprocess` has anything to do, which it then does again in every iteration."""
        is_overridden = type(self).postprocess is not PreLearner.postprocess
        return policy.memory is not None or policy.has_own_postprocessing or is_overridden

    def postprocess(self, policy: Policy, table: StepTable) -> StepTable:
        """Run the policy's memory and its own postprocessing over whole episodes, with its current weights."""
        if policy.memory is not None:
            table.remember(policy)
        if not policy.has_own_postprocessing:
            return table
        return table.with_rollout(policy.postprocess_rollout(on_device(policy, table.rollout())))

    def to_batch(self, policy: Policy, table: StepTable, starts: np.ndarray) -> Batch:
        """The steps that start at these slots, as `[row]` columns; with memory, the sequences, as `[time, row]`."""
        return table.gather(torch.as_tensor(starts, dtype=torch.int64), window_for(policy, self.n_step, self.burn_in))
