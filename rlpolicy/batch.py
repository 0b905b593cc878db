"""The data that flows from a DataModule to a policy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class Batch(dict[str, Any]):
    """Named columns of (nested) tensors: `[time, env, ...]` when collected, `[row, ...]` in a minibatch.

    The boolean column `valid` marks the real rows. Every loss and statistic is a mean over those.
    """

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        """A new batch with `function` applied to every tensor."""
        return Batch(
            {
                name: function(column) if isinstance(column, Tensor) else pytree.tree_map(function, column)
                for name, column in self.items()
            }
        )

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """This batch on `device`."""
        device = torch.device(device)
        if self["valid"].device == device:
            return self
        return self.map(lambda column: column.to(device, non_blocking=non_blocking))


pytree.register_pytree_node(
    Batch,
    lambda batch: (list(batch.values()), list(batch)),
    lambda columns, names: Batch(zip(names, columns, strict=True)),
)


def select(storage: Batch, rows: Tensor, keep: Tensor) -> Batch:
    """The minibatch of `rows`, in which the rows that `keep` leaves out are not valid."""
    minibatch = storage.map(lambda column: column.index_select(0, rows))
    minibatch["valid"] = minibatch["valid"] & keep
    return minibatch


@dataclass
class Iteration:
    """One Lightning epoch of training data, which the stock and the fused path both consume.

    Attributes:
        storage: Columns laid out `[row, ...]`.
        rows: `[update, minibatch_size]`, the storage rows of each gradient update.
        keep: The same shape; false where a short last minibatch is padded.
    """

    storage: Batch
    rows: Tensor
    keep: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def minibatch(self, update: int) -> Batch:
        """The data of one gradient update."""
        return select(self.storage, self.rows[update], self.keep[update])
