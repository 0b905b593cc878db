"""The data that flows from a DataModule to a policy."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from rlpolicy.columns import MASK as MASK
from rlpolicy.columns import map_leaves
from rlpolicy.errors import ConfigError

CONTEXT = ("state_in", "prev_actions", "prev_rewards", "agent_ids")
"""The columns that networks may take beside `obs`. Each has a `new_` column too, for the step after."""


class Batch(dict[str, Any]):
    """Named columns of (nested) tensors: `[time, env, ...]` when collected, `[row, ...]` in a minibatch.

    The boolean column `valid` marks the real rows. Every loss and statistic is a mean over those.
    """

    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"The batch has no column {name!r}, only: {', '.join(self.keys())}. "
            "A built policy leaves out those in its unused_columns."
        )

    def map(self, function: Callable[[Any], Any]) -> "Batch":
        """A new batch with `function` applied to every tensor."""
        return Batch(
            {
                name: function(column) if isinstance(column, Tensor) else pytree.tree_map(function, column)
                for name, column in self.items()
            }
        )

    @staticmethod
    def concat(batches: Iterable["Batch"], dim: int = 0) -> "Batch":
        """One batch with the rows of all. They must have the same columns.

        For a recurrent policy, join whole episodes, or pieces that follow on from each other. In any other order of
        rows, gradients flow back through one step only.

        Args:
            batches: Such as those from `policy.postprocess_trajectory`.
            dim: The axis to join. In `[time, env]` batches, 0 appends steps and 1 adds environments or sequences.
        """
        parts = list(batches)
        if not parts or not all(isinstance(part, Batch) for part in parts):  # raw columns are in other units
            raise ConfigError("Batch.concat takes one or more batches. policy.postprocess_trajectory makes one.")
        if uneven := set().union(*parts) - set(parts[0]).intersection(*parts):
            raise ConfigError(f"Only some of the batches have {', '.join(sorted(uneven))}. Give all the same columns.")
        result = Batch()
        for name in parts[0]:
            try:
                result[name] = pytree.tree_map(lambda *leaves: torch.cat(leaves, dim), *(part[name] for part in parts))
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                raise ConfigError(f"The batches' {name} cannot be joined along axis {dim}: {error}") from None
        return result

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


def as_tensors(columns: Mapping[str, Any]) -> Batch:
    """Columns of numpy arrays as a batch that shares their memory."""
    return Batch(map_leaves(torch.from_numpy, columns))


def as_batch(columns: Mapping[str, Any]) -> Batch:
    """A user's columns of arrays, lists or tensors as a batch: floats are float32, and `valid` is there."""

    def tensor(value: Any) -> Tensor:
        result = value if isinstance(value, Tensor) else torch.tensor(np.ascontiguousarray(value))
        return result.float() if result.dtype == torch.float64 else result

    def convert(column: Any) -> Any:
        return pytree.tree_map(tensor, column, is_leaf=lambda value: isinstance(value, list))

    batch = Batch({name: convert(column) for name, column in columns.items() if name != "infos"})
    if "valid" not in batch:
        first = pytree.tree_leaves(batch)[0]
        shape = batch["resets"].shape if "resets" in batch else first.shape[:1]
        batch["valid"] = torch.ones(shape, dtype=torch.bool, device=first.device)
    return batch


def network_inputs(batch: Mapping[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    """The observations in `batch`, and the other columns that a policy's networks take."""
    context = {name: batch[name] for name in CONTEXT if name in batch}
    if "state_in" in context and context["state_in"].ndim == 3:
        context["resets"] = batch["resets"]
    return batch["obs"], context


def following(batch: Mapping[str, Any]) -> Batch:
    """What the agent had at the step after: the `new_` columns, named without that prefix."""
    return Batch({name: batch[f"new_{name}"] for name in ("obs", MASK, *CONTEXT) if name in batch})


def round_up(number: int, multiple: int) -> int:
    """The smallest multiple of `multiple` that is at least `number`."""
    return (number + multiple - 1) // multiple * multiple


def for_training(rollout: Batch, max_seq_len: int) -> Batch:
    """`[time, env]` columns as `[row]`; or, with memory, as `[sequence, time]` slices of equal length."""
    if "state_in" not in rollout:
        return rollout.map(lambda column: column.flatten(0, 1))
    steps = len(rollout["valid"])
    length = min(max_seq_len, steps)
    # A short last slice repeats its last step, which unlike zeros has a mask that allows something.
    times = torch.arange(round_up(steps, length), device=rollout["valid"].device)
    padded = rollout.map(lambda column: column[times.clamp(max=steps - 1)]) if steps % length else Batch(rollout)
    padded["valid"] = padded["valid"] & (times < steps)[:, None]
    del padded["new_state_in"]
    storage = padded.map(lambda column: column.unflatten(0, (-1, length)).transpose(1, 2).flatten(0, 1))
    storage["state_in"] = storage["state_in"][:, :1].contiguous()
    return storage


def valid_first(rollout: Batch) -> Batch:
    """`[time, agent row]` columns with the steps that are not valid last, so that they feed no memory."""
    valid = rollout["valid"]
    times = (~valid).to(torch.uint8).argsort(dim=0, stable=True)
    rows = torch.arange(valid.shape[1], device=valid.device)
    return rollout.map(lambda column: column[times, rows])


def select(storage: Batch, rows: Tensor, keep: Tensor | bool = True) -> Batch:
    """The minibatch of `rows`, in which those that `keep` leaves out are not valid. Sequences come time first."""
    minibatch = storage.map(lambda column: column.index_select(0, rows))
    if storage["valid"].dim() == 2:
        minibatch = minibatch.map(lambda column: column.transpose(0, 1))
    minibatch["valid"] = minibatch["valid"] & keep
    return minibatch


def joined(batches: dict[str, Batch]) -> Batch:
    """A batch with each named policy's own under `policies`, and all their `valid` flags end to end."""
    return Batch({"policies": batches, "valid": torch.cat([batch["valid"].flatten() for batch in batches.values()])})
