"""A whole gradient update (gather, loss, gradient, clipping, Adam) as tensor code that one graph can hold."""

import functools
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlpolicy.data.iteration import Iteration
from rlpolicy.policy.gradients import clip_factor, gradient_statistics, should_update
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import step_statistics
from rlpolicy.strategies.adam import AdamTensors, computed_once
from rlpolicy.strategies.graph import refuse
from rlpolicy.strategies.step_log import StepLog

ROWS = "valid rows"


class Columns(NamedTuple):
    """What a graph writes into a table: statistics by name, and then the values of some calls of `self.log`."""

    names: list[str]
    log_calls: int


class Update:
    """The parts of an update. All that they change is tensors, in place, so a graph of them can simply be run again.

    Args:
        autocast: The lower precision in which the loss is computed, if it is mixed.

    Attributes:
        cursor: The number of the coming update.
        limits: The largest gradient norm of each group.
        clip_value: The Trainer's `gradient_clip_val`.
        clips_by_value: Whether that limits each number, and not the norm of all gradients.
    """

    def __init__(self, policy: Policy, adam: AdamTensors, log: StepLog, autocast: torch.dtype | None) -> None:
        self.policy, self.adam, self.log, self.autocast = policy, adam, log, autocast
        self.cursor = torch.zeros(1, dtype=torch.int64, device=policy.device)
        self.limits: dict[str, float | None] = {}
        self.clip_value: float | None = None
        self.clips_by_value = False

    def whole(self, iteration: Iteration, table: Tensor) -> tuple[Columns, list[bool]]:
        """Do one update and write its line of `table`. Returns also which parameters the loss reaches."""
        log_calls = self.log.begin()
        gradients, reached, rows, statistics = self.differentiate(iteration)
        with torch.no_grad():
            statistics = statistics | self.step(gradients, rows)
            self.write_line(table, statistics)
            self.cursor.add_(1)
        return Columns(list(statistics), log_calls), reached

    def differentiate(
        self, iteration: Iteration
    ) -> tuple[dict[int, Tensor], list[bool], dict[str, Tensor], dict[str, Tensor]]:
        """What `AdamTensors.gradients` gives, each group's valid rows, and the loss's statistics."""
        cursor = self.cursor
        batch = iteration.minibatch(cursor)
        valid_rows = batch["valid"].sum()
        if self.autocast is None:
            output: Any = self.policy.training_step(batch, cursor[0].clone())
        else:
            with torch.autocast(cursor.device.type, self.autocast):
                output = self.policy.training_step(batch, cursor[0].clone())
        loss = output if isinstance(output, Tensor) else output["loss"]
        if isinstance(output, Mapping):  # a plain number would become a tensor on the CPU
            output = {
                name: cursor.new_full((), float(x), dtype=torch.float32) if isinstance(x, Real) else x
                for name, x in output.items()
            }
        gradients, reached = self.adam.gradients(loss)
        rows = {name: self.policy.group_rows.get(name, valid_rows) for name in self.by_group(gradients)}
        return gradients, reached, rows, {ROWS: valid_rows} | step_statistics(output)

    def by_group(self, cohorts: Any) -> dict[str, list[int]]:
        """Indices of cohorts, by their group."""
        groups: dict[str, list[int]] = {}
        for index in cohorts:
            groups.setdefault(self.adam.cohorts[index].group, []).append(index)
        return groups

    def step(self, gradients: Mapping[int, Tensor], rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Clip the cohorts' gradients, take Adam's step and call `after_update`. Returns the gradients' statistics."""
        groups, norms, updated, factors = self.by_group(gradients), [], [], []
        for name, members in groups.items():
            norm = functools.reduce(torch.add, [gradients[index].dot(gradients[index]) for index in members]).sqrt()
            limit = self.limits.get(name)
            factor = torch.ones_like(norm) if limit is None else clip_factor(norm, limit)
            factor, moves = computed_once(factor, should_update(self.policy.active[name], norm, rows[name]).to(factor))
            norms.append(norm)
            updated.append(moves > 0)
            factors.append(factor)
        if groups and self.clip_value and not self.clips_by_value:
            clipped_norms = torch.where(torch.stack(updated), torch.stack(norms) * torch.stack(factors), 0)
            overall = clip_factor(clipped_norms.square().sum().sqrt(), self.clip_value)
            factors = list(computed_once(*[factor * overall for factor in factors]))
        for members, factor, moves in zip(groups.values(), factors, updated, strict=True):
            for index in members:
                gradient = gradients[index] * factor
                if self.clip_value and self.clips_by_value:
                    gradient = gradient.clamp(-self.clip_value, self.clip_value)
                self.adam.cohorts[index].step(gradient, moves)
        self.policy.after_update()
        return gradient_statistics(list(groups), norms, updated)

    def write_line(self, table: Tensor, statistics: Mapping[str, Tensor]) -> None:
        """Keep the statistics of this update, and what it has logged."""
        values = torch.stack([value.to(table.device, torch.float32) for value in statistics.values()])
        logged = self.log.values()
        if (spare := table.shape[1] - len(values) - len(logged)) < 0:
            refuse("training_step returns and logs too many values")
        table.index_copy_(0, self.cursor, torch.cat([values, logged, table.new_zeros(spare)])[None])
