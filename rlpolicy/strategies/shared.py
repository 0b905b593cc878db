"""A gradient update on several ranks: a graph for the gradients, one all-reduce, and a graph for the step."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlpolicy.data.iteration import Iteration
from rlpolicy.ranks import add_up_over_ranks, copy_from_first_rank
from rlpolicy.strategies.adam import flattened
from rlpolicy.strategies.runner import Part, Run, UpdateRunner
from rlpolicy.strategies.update import Columns, Update


def _send(
    update: Update, iteration: Iteration, table: Tensor, flat: Tensor, buffers: list[Tensor], is_first_rank: Tensor
) -> tuple[Columns, tuple[list[bool], list[int], int]]:
    """Fill `flat` so that its sum over the ranks is all that `_receive` needs.

    Each group has its valid rows, a vote to stand still, and its gradients times those rows. Then come the
    first rank's buffers, as DDP would broadcast them. Returns also which parameters and which cohorts the loss
    reaches, and how much of `flat` is filled.
    """
    log_calls = update.log.begin()
    gradients, reached, rows, statistics = update.differentiate(iteration)
    with torch.no_grad():
        parts = []
        for name, members in update.by_group(gradients).items():
            parts += [rows[name], ~update.policy.active[name], *(gradients[index] * rows[name] for index in members)]
        parts += [torch.where(is_first_rank, buffer, 0) for buffer in buffers]
        message = flattened([part.to(flat.dtype) for part in parts])
        flat[: len(message)].copy_(message)
        update.write_line(table, statistics)
    return Columns(list(statistics), log_calls), (reached, list(gradients), len(message))


def _receive(
    update: Update, iteration: Iteration, table: Tensor, flat: Tensor, buffers: list[Tensor], cohorts: list[int]
) -> tuple[Columns, None]:
    """Make the update that one process would make on the rows of all ranks."""
    log_calls = update.log.begin()
    with torch.no_grad():
        start, rows, gradients = 0, {}, {}
        for name, members in update.by_group(cohorts).items():
            rows[name] = flat[start]
            update.policy.active[name].copy_(flat[start + 1] == 0)
            start += 2
            for index in members:
                means = update.adam.cohorts[index].means
                gradients[index] = (flat[start : start + len(means)] / rows[name].clamp(min=1)).to(means.dtype)
                start += len(means)
        for buffer in buffers:
            buffer.copy_(flat[start : start + buffer.numel()].view(buffer.shape))
            start += buffer.numel()
        statistics = update.step(gradients, rows)
        update.write_line(table, statistics)
        update.cursor.add_(1)
    return Columns(list(statistics), log_calls), None


class SharedRunner(UpdateRunner):
    """`UpdateRunner` on every rank of a run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._flat = self._message = torch.zeros(0)
        self._is_first_rank = torch.tensor(dist.get_rank() == 0)

    def _bind(self, iteration: Iteration) -> tuple[list[Part], Run]:
        copy_from_first_rank(list(self.policy.buffers()))
        return super()._bind(iteration)

    def _trace(self, iteration: Iteration) -> tuple[list[Part], list[bool]]:
        adam = self.update.adam
        dtype = adam.parameters[0].dtype
        buffers = [buffer for buffer in self.policy.buffers() if buffer.dtype == dtype]
        room = sum(tensor.numel() for tensor in (*adam.parameters, *buffers)) + 2 * len(self.policy.groups)
        if (len(self._flat), self._flat.dtype) != (room, dtype):
            self._flat = torch.zeros(room, dtype=dtype)
        sender, (reached, cohorts, size) = self._part(_send, iteration, self._flat, buffers, self._is_first_rank)
        if adam.split_by(reached):
            return self._trace_again(iteration)
        self._message = self._flat[:size]
        return [sender, self._part(_receive, iteration, self._flat, buffers, cohorts)[0]], reached

    def _joined(self, runs: Sequence[Run]) -> Run:
        (send, receive), message = runs, self._message

        def run(repeats: int) -> None:
            for _ in range(repeats):
                send(1)
                add_up_over_ranks(message)
                receive(1)

        return run
