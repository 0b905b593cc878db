"""A whole gradient update (minibatch, loss, gradient, clipping, Adam) as tensor code that a graph can hold."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from rlpolicy.data.iteration import Iteration
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.rates import RateControl
from rlpolicy.policy.statistics import step_statistics
from rlpolicy.policy.update import clip_factor, gradient_statistics, should_update
from rlpolicy.strategies.adam import FlatAdam, flatten
from rlpolicy.strategies.torch_internals import abort_tracing

VALID_ROWS = "valid rows"
"""The statistic that counts an update's valid rows."""

_MAX_VALUES = 256  # the statistics and logged values of one policy's update


class LogCall(NamedTuple):
    """A call of `self.log`, without its value."""

    name: str
    options: dict[str, Any]


class GraphInfo(NamedTuple):
    """What is known of a graph once it is traced. Each update writes a row of a table: statistics, then logged values.

    Attributes:
        statistics: The names of the table's first columns.
        trace_index: Where `TracedLog.calls_by_trace` has the calls of `self.log` that fill the next columns.
        used: Whether the loss uses each of `FlatAdam.parameters`.
        buckets: The indices of the buckets that get a gradient.
    """

    statistics: list[str]
    trace_index: int
    used: list[bool]
    buckets: list[int]


class TracedLog:
    """Takes the calls of `self.log` while an update is traced, and keeps their values in a tensor.

    A graph may not change a Python object. So the methods that record names and options run only during tracing.

    Attributes:
        calls_by_trace: The calls of each graph that was traced.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self._values = torch.zeros(capacity, dtype=torch.float32, device=device)
        self._calls: list[LogCall] = []
        self.calls_by_trace: list[list[LogCall]] = []

    @torch.compiler.assume_constant_result
    def begin_trace(self) -> int:
        """Start a new list of calls. Returns its index in `calls_by_trace`."""
        self._calls = []
        self.calls_by_trace.append(self._calls)
        return len(self.calls_by_trace) - 1

    @torch.compiler.assume_constant_result
    def _add_call(self, name: str, **options: Any) -> int:
        self._calls.append(LogCall(name, options))
        return len(self._calls) - 1

    @torch.compiler.assume_constant_result
    def _call_count(self) -> int:
        return len(self._calls)

    def __call__(self, name: str, value: Any, **options: Any) -> None:
        is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
        if not is_number or isinstance(options.get("batch_size"), Tensor):
            abort_tracing("training_step gives self.log something other than one number and plain options")
        index = self._add_call(name, **options)
        if index >= len(self._values):
            abort_tracing("training_step logs too many values")
        if isinstance(value, Tensor):
            self._values[index].copy_(value.detach().reshape(()))
        else:
            self._values[index].fill_(value)

    def values(self) -> Tensor:
        """What the update has logged, as a vector."""
        return self._values[: self._call_count()]


class GraphUpdate:
    """The functions that are traced: `run` on one rank, and `before_all_reduce` and `after_all_reduce` on several.

    They change only tensors, in place, so running their graph again makes the next update.

    Args:
        autocast: The lower precision in which the loss is computed, if precision is mixed.
    """

    def __init__(self, policy: Policy, autocast: torch.dtype | None) -> None:
        self.policy, self._rule, self._autocast = policy, policy.update_rule, autocast
        self._width = _MAX_VALUES * len(policy.possible_learners())
        self.adam = FlatAdam()
        self.log = TracedLog(self._width, policy.device)
        self._index = torch.zeros(1, dtype=torch.int64, device=policy.device)  # of the coming update
        self._max_norms: dict[str, float | None] = {}
        self._clip_val: float | None = None
        self._clips_by_value = False

    def new_table(self, updates: int) -> Tensor:
        """An `[update, value]` table for statistics and logged values."""
        return self._index.new_zeros((updates, self._width), dtype=torch.float32)

    def begin_iteration(self) -> None:
        """Make the next update the iteration's first."""
        self._index.zero_()

    def load(self, optimizer: Optimizer, clip_val: float | None, clips_by_value: bool) -> None:
        """Take the optimizer's state, until `adam.store()`, and the Trainer's settings for gradient clipping."""
        self._clip_val, self._clips_by_value = clip_val, clips_by_value
        self._max_norms = self._rule.clip_limits(clip_val)
        self.adam.load(optimizer, self._rule.groups)

    # One rank.

    def run(self, iteration: Iteration, table: Tensor) -> GraphInfo:
        """Make one update, and write its row of `table`."""
        trace_index = self.log.begin_trace()
        gradients, used, rows, statistics = self._differentiate(iteration)
        with torch.no_grad():
            statistics = statistics | self._step(gradients, rows, [c.kl for c in self._controls(gradients).values()])
            self._write_row(table, statistics)
            self._index.add_(1)
        return GraphInfo(list(statistics), trace_index, used, list(gradients))

    # Several ranks. Their message holds, for each group, its valid rows, a vote to skip its step, and its gradients
    # times those rows. Then come the divergence of each rate control, times its rows too, and the buffers of rank 0,
    # which DDP would broadcast.

    def message_size(self, buckets: Collection[int], buffers: list[Tensor]) -> int:
        """The length of the message, if these buckets get a gradient."""
        groups = self._by_group(buckets)
        gradients = sum(self.adam.buckets[index].size for members in groups.values() for index in members)
        return 2 * len(groups) + gradients + len(self._controls(buckets)) + sum(buffer.numel() for buffer in buffers)

    def before_all_reduce(
        self, iteration: Iteration, table: Tensor, message: Tensor, buffers: list[Tensor], is_first_rank: Tensor
    ) -> GraphInfo:
        """Compute this rank's gradients, and write its share to the start of `message`."""
        trace_index = self.log.begin_trace()
        gradients, used, rows, statistics = self._differentiate(iteration)
        with torch.no_grad():
            pieces = []
            for name, members in self._by_group(gradients).items():
                pieces += [rows[name], ~self._rule.active[name]]
                pieces += [gradients[index] * rows[name] for index in members]
            pieces += [control.kl * rows[control.groups[0]] for control in self._controls(gradients).values()]
            pieces += [torch.where(is_first_rank, buffer, 0) for buffer in buffers]
            share = flatten([piece.to(message.dtype) for piece in pieces])
            message[: len(share)].copy_(share)
            self._write_row(table, statistics)
        return GraphInfo(list(statistics), trace_index, used, list(gradients))

    def after_all_reduce(
        self, iteration: Iteration, table: Tensor, message: Tensor, buffers: list[Tensor], buckets: list[int]
    ) -> GraphInfo:
        """From the sum of the ranks' messages, make the update that one process would make on all their rows."""
        trace_index = self.log.begin_trace()
        with torch.no_grad():
            start, rows, gradients = 0, {}, {}
            for name, members in self._by_group(buckets).items():
                rows[name] = message[start]
                self._rule.active[name].copy_(message[start + 1] == 0)
                start += 2
                for index in members:
                    bucket = self.adam.buckets[index]
                    total = message[start : start + bucket.size]
                    gradients[index] = (total / rows[name].clamp(min=1)).to(bucket.dtype)
                    start += bucket.size
            divergences = []
            for control in self._controls(buckets).values():
                divergences.append(message[start] / rows[control.groups[0]])
                start += 1
            for buffer in buffers:
                buffer.copy_(message[start : start + buffer.numel()].view(buffer.shape))
                start += buffer.numel()
            statistics = self._step(gradients, rows, divergences)
            self._write_row(table, statistics)
            self._index.add_(1)
        return GraphInfo(list(statistics), trace_index, [], [])

    # The steps of an update.

    def _differentiate(
        self, iteration: Iteration
    ) -> tuple[dict[int, Tensor], list[bool], dict[str, Tensor], dict[str, Tensor]]:
        """The two results of `FlatAdam.gradients`, each group's valid rows, and the statistics of the loss."""
        index = self._index
        batch = iteration.minibatch(index)
        valid_rows = batch["valid"].sum()
        if self._autocast is None:
            output: Any = self.policy.training_step(batch, index[0].clone())
        else:
            with torch.autocast(index.device.type, self._autocast):
                output = self.policy.training_step(batch, index[0].clone())
        loss = output if isinstance(output, Tensor) else output["loss"]
        if isinstance(output, Mapping):  # a plain number would become a tensor on the CPU
            output = {
                name: index.new_full((), float(value), dtype=torch.float32) if isinstance(value, Real) else value
                for name, value in output.items()
            }
        gradients, used = self.adam.gradients(loss)
        rows = {name: self._rule.group_rows.get(name, valid_rows) for name in self._by_group(gradients)}
        return gradients, used, rows, {VALID_ROWS: valid_rows} | step_statistics(output)

    def _by_group(self, buckets: Iterable[int]) -> dict[str, list[int]]:
        """Indices of buckets, by the name of their group."""
        groups: dict[str, list[int]] = {}
        for index in buckets:
            groups.setdefault(self.adam.buckets[index].group, []).append(index)
        return groups

    def _controls(self, buckets: Iterable[int]) -> dict[str, RateControl]:
        """The rate controls whose actors are among these buckets."""
        groups = self._by_group(buckets)
        return {name: control for name, control in self._rule.rate_controls.items() if control.groups[0] in groups}

    def _step(
        self, gradients: Mapping[int, Tensor], rows: Mapping[str, Tensor], divergences: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """Clip the gradients, adapt the rates, take Adam's step and call `after_update`. Returns statistics."""
        groups = self._by_group(gradients)
        norms, updated, factors = [], [], []
        for name, members in groups.items():
            norm = functools.reduce(torch.add, [gradients[index].dot(gradients[index]) for index in members]).sqrt()
            max_norm = self._max_norms.get(name)
            factor = torch.ones_like(norm) if max_norm is None else clip_factor(norm, max_norm)
            factor, gate = _materialize(factor, should_update(self._rule.active[name], norm, rows[name]).to(factor))
            norms.append(norm)
            updated.append(gate > 0)
            factors.append(factor)
        if groups and self._clip_val and not self._clips_by_value:  # the Trainer limits the norm of all together
            clipped_norms = torch.where(torch.stack(updated), torch.stack(norms) * torch.stack(factors), 0)
            overall = clip_factor(clipped_norms.square().sum().sqrt(), self._clip_val)
            factors = list(_materialize(*[factor * overall for factor in factors]))
        statistics, is_updated = (
            gradient_statistics(list(groups), norms, updated),
            dict(zip(groups, updated, strict=True)),
        )
        for (name, control), kl in zip(self._controls(gradients).items(), divergences, strict=True):
            rates = [bucket.rate for bucket in self.adam.buckets if bucket.group in control.groups]
            for rate in rates:
                rate.copy_(control.adapted(rate, kl, is_updated[control.groups[0]]))
            statistics[name] = rates[0].float()
        for members, factor, enabled in zip(groups.values(), factors, updated, strict=True):
            for index in members:
                gradient = gradients[index] * factor
                if self._clip_val and self._clips_by_value:
                    gradient = gradient.clamp(-self._clip_val, self._clip_val)
                self.adam.buckets[index].step(gradient, enabled)
        self.policy.after_update()
        return statistics

    def _write_row(self, table: Tensor, statistics: Mapping[str, Tensor]) -> None:
        """Write this update's statistics and logged values to its row of `table`."""
        values = torch.stack([value.to(table.device, torch.float32) for value in statistics.values()])
        logged = self.log.values()
        padding = table.shape[1] - len(values) - len(logged)
        if padding < 0:
            abort_tracing("training_step returns and logs too many values")
        table.index_copy_(0, self._index, torch.cat([values, logged, table.new_zeros(padding)])[None])


def _materialize(*scalars: Tensor) -> tuple[Tensor, ...]:
    """The same values, written to memory. Otherwise Inductor repeats their formula in each loop that reads them."""
    return torch.stack(scalars).unbind()


class UpdateResults(NamedTuple):
    """What consecutive updates with the same graphs gave, on the CPU.

    Attributes:
        statistics: An `[update]` vector for each name.
        rows: `[update]`, the number of valid rows.
        log_calls: The calls of `self.log` that each update made.
        logged: `[update, call]`, the values of those calls.
    """

    statistics: dict[str, Tensor]
    rows: Tensor
    log_calls: list[LogCall]
    logged: Tensor
