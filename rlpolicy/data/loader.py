"""From a rollout to minibatches."""

from typing import Any

import torch

from rlpolicy.batch import Batch, for_training
from rlpolicy.data.iteration import IndexSampler
from rlpolicy.policy.policy import Policy


def horizon_of(trainer: Any, steps_per_iteration: int) -> int | None:
    """The run's length in `Counters.steps`, which is what 100% means in a schedule."""
    if getattr(trainer, "total_steps", None) is not None:
        return trainer.total_steps
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        left = trainer.max_epochs - trainer.current_epoch
        return trainer.lightning_module.counters.steps + left * steps_per_iteration
    return None


def sequence_length(policy: Any) -> int:
    """The steps in one of a policy's rows."""
    return 1 if policy.memory is None else policy.max_seq_len


def storage_for(policy: Policy, rollout: Batch) -> Batch:
    """A postprocessed rollout as the rows that the policy's minibatches are drawn from."""
    storage = for_training(rollout, policy.max_seq_len)
    for name in policy.unused_columns:
        storage.pop(name, None)
    return storage


def shuffled_passes(storage: Batch, minibatch_size: int, epochs: int, generator: torch.Generator) -> IndexSampler:
    """`epochs` passes over every row, each freshly shuffled.

    Every minibatch has one shape: a short last one is filled up with repeated rows that are not valid.
    """
    count, device = len(storage["valid"]), storage["valid"].device
    rows = torch.stack([torch.randperm(count, generator=generator) for _ in range(epochs)])
    keep = torch.ones((epochs, count + -count % minibatch_size), dtype=torch.bool)
    if count % minibatch_size:
        keep[:, count:] = False
        rows = torch.cat([rows, rows[:, : -count % minibatch_size]], 1)
    return IndexSampler(storage, rows.view(-1, minibatch_size).to(device), keep.view(-1, minibatch_size).to(device))


def dealt_passes(storage: Batch, minibatches: int, size: int, epochs: int, generator: torch.Generator) -> IndexSampler:
    """`epochs` passes over the valid rows only, dealt out like cards so that the minibatches get equal shares."""
    valid = storage["valid"]
    real = valid.reshape(len(valid), -1).any(1).nonzero()[:, 0].cpu()
    rows = torch.zeros((epochs, size * minibatches), dtype=torch.int64)
    for order in rows:
        order[: len(real)] = real[torch.randperm(len(real), generator=generator)]
    keep = (torch.arange(size * minibatches) < len(real)).expand_as(rows)
    rows, keep = (x.reshape(epochs, size, -1).transpose(1, 2).reshape(-1, size).contiguous() for x in (rows, keep))
    return IndexSampler(storage, rows.to(valid.device), keep.to(valid.device))
