"""The loader that makes one Lightning epoch of one iteration."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rlpolicy.batch import Batch, Iteration, JointIteration, for_training, joined
from rlpolicy.policy.policy import Policy


@dataclass
class ReplayIteration:
    """An iteration that collects between its bursts of updates. It has `Iteration`'s methods.

    Attributes:
        samplers: By policy name, which is empty for a lone policy.
        bursts: It gives true when the samplers are ready for `burst` more updates, and false before hooks run.
        finish: Counts the iteration's steps and episodes, and may give metrics to log.
    """

    samplers: dict[str, Any]
    updates: int
    burst: int
    bursts: Iterator[bool]
    finish: Callable[[], dict[str, float] | None]

    def __len__(self) -> int:
        return self.updates

    def advance(self, before_hooks: Callable[[], None] | None = None) -> bool:
        for is_ready in self.bursts:
            if is_ready:
                return True
            if before_hooks is not None:
                before_hooks()
        return False

    def minibatch(self, update: int | torch.Tensor) -> Batch:
        batches = {name: sampler.minibatch(update) for name, sampler in self.samplers.items()}
        return batches[""] if "" in batches else joined(batches)


class IterationLoader:
    """Makes a new iteration for each pass, and hands out its minibatches.

    It has an exact length and starts work only on the first `next()`; otherwise Lightning would
    prefetch, and collect with stale weights.

    Attributes:
        steps: What this rank adds to `Counters.steps` in an iteration.
    """

    def __init__(self, make: Callable[[], Any], updates: int, minibatch_size: int, steps: int) -> None:
        self._make = make
        self._updates = updates
        self.minibatch_size = minibatch_size
        self.steps = steps
        self.iteration: Iteration | JointIteration | ReplayIteration | None = None

    def __len__(self) -> int:
        return self._updates

    def __iter__(self) -> Iterator[Batch]:
        self.iteration = None  # frees the last rollout before the next is allocated
        self.iteration = self._make()
        for update in range(self._updates):
            if update and update % self.iteration.burst == 0 and not self.iteration.advance():
                return
            yield self.iteration.minibatch(update)

    def end_iteration(self) -> dict[str, float] | None:
        """The epoch is over, perhaps early. The metrics callback calls this, before it logs."""
        return self.iteration.finish() if isinstance(self.iteration, ReplayIteration) else None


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


def shuffled_passes(storage: Batch, minibatch_size: int, epochs: int, generator: torch.Generator) -> Iteration:
    """`epochs` passes over every row, each freshly shuffled.

    Every minibatch has one shape: a short last one is filled up with repeated rows that are not valid.
    """
    count, device = len(storage["valid"]), storage["valid"].device
    rows = torch.stack([torch.randperm(count, generator=generator) for _ in range(epochs)])
    keep = torch.ones((epochs, count + -count % minibatch_size), dtype=torch.bool)
    if count % minibatch_size:
        keep[:, count:] = False
        rows = torch.cat([rows, rows[:, : -count % minibatch_size]], 1)
    return Iteration(storage, rows.view(-1, minibatch_size).to(device), keep.view(-1, minibatch_size).to(device))


def dealt_passes(storage: Batch, minibatches: int, size: int, epochs: int, generator: torch.Generator) -> Iteration:
    """`epochs` passes over the valid rows only, dealt out like cards so that the minibatches get equal shares."""
    valid = storage["valid"]
    real = valid.reshape(len(valid), -1).any(1).nonzero()[:, 0].cpu()
    rows = torch.zeros((epochs, size * minibatches), dtype=torch.int64)
    for order in rows:
        order[: len(real)] = real[torch.randperm(len(real), generator=generator)]
    keep = (torch.arange(size * minibatches) < len(real)).expand_as(rows)
    rows, keep = (x.reshape(epochs, size, -1).transpose(1, 2).reshape(-1, size).contiguous() for x in (rows, keep))
    return Iteration(storage, rows.to(valid.device), keep.to(valid.device))
