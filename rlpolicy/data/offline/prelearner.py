"""The steps from a file's rows to a policy's batches."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpolicy.batch import Batch
from rlpolicy.data.loader import sequence_length
from rlpolicy.data.offline.encoding import encoded
from rlpolicy.data.offline.table import Table, on_device
from rlpolicy.formats.episodes import Episode, Episodes, Origin
from rlpolicy.formats.reading import assemble
from rlpolicy.formats.rows import Rows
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

    def to_table(self, policy: Policy, episodes: Episodes) -> Table:
        """Lay encoded episodes out for sampling."""
        margin = sequence_length(policy) + self.n_step + self.burn_in
        return Table(policy, episodes, margin, policy.reads_next_step, self.recorded_states)

    def depends_on_weights(self, policy: Policy) -> bool:
        """Whether `postprocess` has anything to do, which it then does again in every iteration."""
        return policy.memory is not None or _postprocesses(policy) or _overrides(self, PreLearner, "postprocess")

    def postprocess(self, policy: Policy, table: Table) -> Table:
        """Run the policy's memory and its own postprocessing over whole episodes, with its current weights."""
        if policy.memory is not None:
            table.remember(policy)
        if not _postprocesses(policy):
            return table
        return table.with_rollout(policy.postprocess_rollout(on_device(policy, table.rollout())))

    def to_batch(self, policy: Policy, table: Table, starts: np.ndarray) -> Batch:
        """The steps that start at these slots, as `[row]` columns; with memory, the sequences, as `[time, row]`."""
        return table.gather(policy, starts, self.n_step, self.burn_in)


def _overrides(instance: Any, base: type, method: str) -> bool:
    return getattr(type(instance), method) is not getattr(base, method)


def _postprocesses(policy: Policy) -> bool:
    return _overrides(policy, Policy, "postprocess_rollout") or _overrides(policy, Policy, "postprocess_trajectory")
