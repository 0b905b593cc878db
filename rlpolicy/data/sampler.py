"""Drawing minibatches from a replay buffer."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rlpolicy.batch import Batch
from rlpolicy.data.buffer import ReplayBuffer, StepStorage, Window
from rlpolicy.data.hindsight import Hindsight, Relabelling
from rlpolicy.data.iteration import row_for
from rlpolicy.errors import ConfigError
from rlpolicy.policy.policy import Policy

if TYPE_CHECKING:
    from rlpolicy.data.demonstrations import DemonstrationSteps

_UNWRITTEN = -2.0  # the loss writes absolute errors, and -1 for a row that is not valid


def window_for(policy: Policy, n_step: int, burn_in: int) -> Window:
    """What this policy's loss needs of each drawn step."""
    if policy.memory is None:
        return Window(policy.gamma, n_step, inner_steps=n_step > 1 and policy.reads_inner_steps)
    return Window(policy.gamma, n_step, int(policy.max_seq_len), burn_in)


@dataclass(frozen=True)
class SamplerOptions:
    """The settings of a `ReplaySampler`.

    Attributes:
        minibatch_size: The steps in a minibatch.
        minibatches: How many are drawn at a time; with priorities, one.
        n_step: How many rewards are summed.
        burn_in: The steps that warm up a memory before each sequence.
        hindsight: How rows are relabelled, if any are.
        demonstrations: Recorded steps, which fill `demonstration_share` of each minibatch.
    """

    minibatch_size: int
    minibatches: int = 1
    n_step: int = 1
    burn_in: int = 0
    hindsight: Hindsight | None = None
    demonstrations: "DemonstrationSteps | None" = None
    demonstration_share: float = 0.5


class _DrawnRows:
    """The rows of the coming minibatches that are from one storage."""

    def __init__(self, storage: StepStorage, window: Window, rows: int, options: SamplerOptions) -> None:
        self._storage, self._window, hindsight = storage, window, options.hindsight
        self.slots = storage.columns["kind"].new_zeros((options.minibatches, rows), dtype=torch.int64)
        self._relabelling = None if hindsight is None else Relabelling(hindsight, storage, window, self.slots)

    def refill(self, slots: np.ndarray, generator: np.random.Generator) -> None:
        self.slots.copy_(torch.from_numpy(slots.reshape(self.slots.shape)))
        if self._relabelling is not None:
            self._relabelling.refill(generator)

    def gather(self, starts: Tensor, update: int | Tensor) -> Batch:
        if self._relabelling is None:
            return self._storage.gather(starts, self._window)
        return self._relabelling.gather(starts, update)


class ReplaySampler:
    """One policy's minibatches from its buffer. Return a subclass from `ReplayDataModule.make_sampler`.

    Override `draw` to choose other steps. It runs between bursts of updates, and may be any Python.
    Override `minibatch` to change what is gathered. The fast path traces it, so it must be tensor code of fixed
    shapes, and whatever it reads must be a tensor that changes only in place.

    Attributes:
        buffer: The policy's steps.
        slots: `[minibatches, rows]`, the buffer's slots that were drawn last. The updates take them in turn.
            In a minibatch, the rows of any demonstrations come after these.
    """

    def __init__(self, buffer: ReplayBuffer, policy: Policy, options: SamplerOptions) -> None:
        self.buffer = buffer
        self.window = window_for(policy, options.n_step, options.burn_in)
        self._device, self._algorithm = policy.device, type(policy).__name__
        length = self.window.sequence_length
        rows = options.minibatch_size // (length or 1)
        shape = (rows,) if length is None else (length, rows)
        self._demonstrations, recorded = options.demonstrations, 0
        if self._demonstrations is not None:
            recorded = min(max(round(rows * options.demonstration_share), 1), rows - 1)
            self._recorded = _DrawnRows(self._demonstrations.table, self.window, recorded, options)
        self._played = _DrawnRows(buffer, self.window, rows - recorded, options)
        self.slots = self._played.slots
        self._noise = torch.zeros((options.minibatches, *shape, policy.replay_noise_size), device=buffer.device)
        self._weights = torch.ones(rows, device=buffer.device)
        self._errors = torch.zeros(shape, device=policy.device)
        self._beta, self._drew_by_priority = 1.0, False
        self._awaiting_errors: np.ndarray | None = None

    def draw(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """The slots of `count` steps, drawn uniformly or by priority. Use `generator`, so that resuming is exact."""
        if self.buffer.priorities is None:
            return self.buffer.draw(count, generator)
        slots, weights = self.buffer.priorities.draw(count, self._beta, generator)
        self._weights[:count].copy_(torch.from_numpy(weights))
        if self._demonstrations is not None:  # weights have no natural unit, and must not shift the share of the loss
            self._weights[count:] = float(weights.mean())
        self._drew_by_priority = True
        return slots

    def starts(self, update: int | Tensor) -> Tensor:
        """The `[row]` slots at which the rows of an update's minibatch begin."""
        return row_for(update, self.slots)

    def minibatch(self, update: int | Tensor) -> Batch:
        """The data of one gradient update. In a graph, `update` is a tensor of one element."""
        buffer = self.buffer
        batch = self._played.gather(self.starts(update), update)
        if self._demonstrations is not None:
            recorded = self._recorded.gather(row_for(update, self._recorded.slots), update)
            batch = _side_by_side(batch, recorded, row_axis=batch["valid"].dim() - 1)
        batch["noise"] = row_for(update, self._noise)
        if buffer.priorities is not None:
            batch["weights"] = self._weights.expand_as(batch["valid"]) * batch.get("weights", 1)
        if buffer.device != self._device:
            batch = batch.to(self._device)
        if buffer.priorities is not None:
            batch["errors"] = self._errors
        return batch

    def refill(self, beta: float, generator: np.random.Generator, noise_generator: torch.Generator) -> None:
        """Draw the next minibatches, in place. While the buffer has no step, none of its rows is valid."""
        if self._noise.numel():
            self._noise.copy_(torch.randn(self._noise.shape, generator=noise_generator, dtype=torch.float32))
        if self.buffer.steps:
            self._refill_played(beta, generator)
        if self._demonstrations is not None:
            self._recorded.refill(self._demonstrations.draw(self._recorded.slots.numel(), generator), generator)

    def _refill_played(self, beta: float, generator: np.random.Generator) -> None:
        self._beta = beta
        slots = self.draw(self.slots.numel(), generator)
        self._played.refill(slots, generator)
        if self.buffer.priorities is not None:
            if not self._drew_by_priority:
                raise ConfigError(
                    f"prioritized is set, but {type(self).__name__}.draw ignores the priorities. Have it call "
                    "super().draw, or turn prioritized off."
                )
            self._errors.fill_(_UNWRITTEN)
            self._awaiting_errors = slots

    def update_priorities(self, required: bool = True) -> None:
        """Turn the errors that the loss wrote into priorities. Call it before the buffer next changes.

        Args:
            required: Whether the loss has surely run, so that missing errors are a fault.
        """
        slots, self._awaiting_errors = self._awaiting_errors, None
        if slots is None or self.buffer.priorities is None:
            return
        errors = self._errors.numpy(force=True)[..., : len(slots)]
        if errors.flat[0] == _UNWRITTEN:
            if required:
                raise ConfigError(
                    f"prioritized needs a loss that calls report_td_errors, but that of {self._algorithm} does not."
                )
            return
        if self.window.sequence_length is not None:  # as in R2D2
            errors = 0.9 * errors.max(0) + 0.1 * errors.clip(min=0).sum(0) / (errors >= 0).sum(0).clip(min=1)
        if math.isfinite(errors.sum()):  # otherwise the run stops at this iteration's end, and says why
            self.buffer.priorities.update(slots, errors)


def _side_by_side(first: Any, second: Any, row_axis: int) -> Any:
    """The rows of two batches, with the columns that both have."""
    if isinstance(first, Batch):
        return Batch({name: _side_by_side(first[name], second[name], row_axis) for name in first if name in second})
    return tree_map(lambda *leaves: torch.cat(leaves, row_axis), first, second)
