"""A gradient update on several ranks: compiled gradients, one all-reduce of a flat buffer, and a compiled step."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from rlpolicy.errors import ConfigError
from rlpolicy.policy.base import Policy
from rlpolicy.ranks import add_up_over_ranks, copy_from_first_rank, from_all_ranks
from rlpolicy.strategies.adam import AdamTensors
from rlpolicy.strategies.compiled import (
    AnyIteration,
    CompiledUpdates,
    Graph,
    NotCompiled,
    clipped,
    differentiate,
    write_line,
)

Layout = dict[str, list[int]]
"""For each group that the loss reaches, the indices of the parameters that it reaches."""


def _send(
    policy: Policy,
    adam: AdamTensors,
    iteration: AnyIteration,
    cursor: Tensor,
    table: Tensor,
    flat: Tensor,
    buffers: list[Tensor],
    is_first_rank: Tensor,
) -> tuple[list[str], Layout, int]:
    """Fill `flat` so that its sum over the ranks is all that `_receive` needs. Returns also how much it fills.

    Each group has its valid rows, a vote to stand still, and its gradients times those rows. Then come the
    first rank's buffers, as DDP would broadcast them.
    """
    gradients, rows, statistics = differentiate(policy, adam, iteration, cursor, None)
    with torch.no_grad():
        parts = []
        for name, own in gradients.items():
            parts += [rows[name], ~policy.active[name], *(gradient * rows[name] for gradient in own.values())]
        parts += [torch.where(is_first_rank, buffer, 0) for buffer in buffers]
        message = torch.cat([part.flatten().to(flat.dtype) for part in parts])
        flat[: len(message)].copy_(message)
        write_line(table, cursor, statistics)
    return list(statistics), {name: list(own) for name, own in gradients.items()}, len(message)


def _receive(
    policy: Policy,
    adam: AdamTensors,
    cursor: Tensor,
    table: Tensor,
    flat: Tensor,
    buffers: list[Tensor],
    layout: Layout,
) -> list[str]:
    """Make the update that one process would make on the rows of all ranks, and advance `cursor`."""
    with torch.no_grad():
        start, rows, gradients = 0, {}, {}
        for name, members in layout.items():
            rows[name], own = flat[start], {}
            policy.active[name].copy_(flat[start + 1] == 0)
            start += 2
            for index in members:
                end = start + adam.parameters[index].numel()
                own[index], start = flat[start:end].view(adam.parameters[index].shape) / rows[name].clamp(min=1), end
            gradients[name] = own
        for buffer in buffers:
            buffer.copy_(flat[start : start + buffer.numel()].view(buffer.shape))
            start += buffer.numel()
        changes, statistics = clipped(policy, gradients, rows)
        write_line(table, cursor, statistics)
        adam.step(changes)
        policy.after_update()
        cursor.add_(1)
    return list(statistics)


class SharedUpdates(CompiledUpdates):
    """`CompiledUpdates` on every rank of a run. If one rank cannot compile, all of them raise `NotCompiled`."""

    def __init__(self, policy: Policy, optimizer: Optimizer) -> None:
        super().__init__(policy, optimizer)
        self._sender, self._receiver = Graph(_send, policy), Graph(_receive, policy)

    def _bind(
        self, iteration: AnyIteration, cursor: Tensor
    ) -> tuple[Callable[[], Any], list[tuple[list[str], Tensor]]]:
        policy, adam = self.policy, self.adam
        copy_from_first_rank(list(policy.buffers()))
        dtype = adam.parameters[0].dtype
        buffers = [buffer for buffer in policy.buffers() if buffer.dtype == dtype]
        room = sum(tensor.numel() for tensor in (*adam.parameters, *buffers)) + 2 * len(adam.members)
        flat, own, common = torch.zeros(room, dtype=dtype), self._table(iteration), self._table(iteration)
        outcome: Layout | Exception
        try:
            send, (own_names, layout, size) = self._sender.bind(
                policy, adam, iteration, cursor, own, flat, buffers, torch.tensor(dist.get_rank() == 0)
            )
            receive, common_names = self._receiver.bind(policy, adam, cursor, common, flat, buffers, layout)
            outcome = layout
        except (NotCompiled, ConfigError) as error:
            outcome = error
        _agree(outcome)
        message = flat[:size]

        def burst() -> None:
            for _ in range(iteration.burst):
                send(1)
                add_up_over_ranks(message)
                receive(1)

        return burst, [(own_names, own), (common_names, common)]


def _agree(outcome: Layout | Exception) -> None:
    """Raise on every rank unless all have compiled the same update. Nothing has run yet."""
    outcomes = from_all_ranks(outcome)
    if errors := [other for other in outcomes if isinstance(other, Exception)]:
        error = max(errors, key=lambda other: isinstance(other, ConfigError))  # that ends the run, on all ranks
        raise outcome if isinstance(outcome, type(error)) else error
    if any(other != outcome for other in outcomes):
        raise NotCompiled("the ranks' losses reach different parameters")
