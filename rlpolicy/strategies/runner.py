"""Running an iteration's updates as a graph: tracing it, choosing its executor, and reading back its statistics."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from rlpolicy.data.iteration import Iteration
from rlpolicy.policy.policy import Policy
from rlpolicy.ranks import add_up_over_ranks, copy_from_first_rank, from_all_ranks
from rlpolicy.strategies.cuda_graph import as_cuda_graph
from rlpolicy.strategies.paths import PathChoice, autocast_dtype, reason_of_any_rank, unsupported_reason
from rlpolicy.strategies.static_graph import StaticExecutor
from rlpolicy.strategies.torch_internals import (
    READS_TRAINER,
    CompileError,
    DynamoGraph,
    GraphTracer,
    TracingError,
    abort_tracing,
    compile_graph,
)
from rlpolicy.strategies.update import VALID_ROWS, GraphInfo, GraphUpdate, LogCall, UpdateResults

Repeat = Callable[[int], None]
"""Runs something a given number of times."""


class GraphExecutor(Protocol):
    """A way to run a graph that changes its inputs in place."""

    def bind(self, inputs: Sequence[Any]) -> Repeat:
        """A function that runs the graph on these inputs."""


class GraphCall(NamedTuple):
    """One graph of an update, with its current inputs and the table that it fills."""

    graph: DynamoGraph
    inputs: tuple[Any, ...]
    info: GraphInfo
    table: Tensor


class TrainerView:
    """What a traced loss may read of the Trainer: the attributes that do not change within an iteration."""

    def __init__(self, trainer: Trainer) -> None:
        names = ("current_epoch", "max_epochs", "total_steps", "global_rank", "world_size", "is_global_zero")
        vars(self).update({name: getattr(trainer, name) for name in names if hasattr(trainer, name)})

    def __getattr__(self, name: str) -> Any:
        abort_tracing(READS_TRAINER)


class UpdateRunner:
    """Runs an iteration's updates on a policy's own weights and its optimizer's own state.

    A user's hook can change anything: a learning rate, a number that the loss reads, a gradient hook. So the runner
    *binds* before an iteration's first update, and again after any hook has run within it. Binding checks that a
    graph is still allowed, copies in Adam's state, and has Dynamo check its guards. Unbinding copies the state back.

    Args:
        choice: The run's path, traced or fused. The runner falls back from it where it must.
    """

    def __init__(self, policy: Policy, choice: PathChoice) -> None:
        self._policy, self._choice = policy, choice
        self._update = GraphUpdate(policy, autocast_dtype(policy.trainer))
        self._tracers: dict[Callable[..., GraphInfo], GraphTracer] = {}
        self._tables: dict[Callable[..., GraphInfo], Tensor] = {}
        self._compiled: dict[DynamoGraph, GraphExecutor] = {}
        self._uncompiled: dict[DynamoGraph, GraphExecutor] = {}
        self._run_updates: Repeat | None = None  # while bound

    def run(self, iteration: Iteration) -> list[UpdateResults]:
        """Make the iteration's updates. If the run falls back to the stock path, the remaining ones are not made."""
        done = 0
        calls_from: dict[int, list[GraphCall]] = {}  # by the first update that each list of graphs made
        graphs: list[DynamoGraph] = []
        self._update.begin_iteration()
        try:
            while done < len(iteration):
                if done and not iteration.refill(before_hooks=self._unbind):
                    break
                if self._run_updates is None:
                    calls, self._run_updates = self._bind(iteration)
                    if graphs != [call.graph for call in calls]:
                        calls_from[done], graphs = calls, [call.graph for call in calls]
                self._run_updates(iteration.burst)
                done += iteration.burst
        except TracingError as error:
            self._choice.fall_back("stock", str(error))
        finally:
            self._unbind()
        spans = itertools.pairwise([*calls_from, done])
        return [self._finish(calls_from[start], start, end) for start, end in spans]

    def publish_gradients(self) -> None:
        """Leave the last update's gradient in each parameter's `.grad`."""
        for bucket in self._update.adam.buckets:
            bucket.publish_gradients()

    def close(self) -> None:
        """Free the graphs and their memory."""
        for tracer in self._tracers.values():
            tracer.close()
        self._tracers, self._compiled, self._uncompiled = {}, {}, {}

    def _bind(self, iteration: Iteration) -> tuple[list[GraphCall], Repeat]:
        """The update's graphs as they are now, and a function that makes updates. All ranks agree on both."""
        trainer = self._policy.trainer
        calls: list[GraphCall] = []
        failure = unsupported_reason(trainer)
        if failure is None:
            clips_by_value = trainer.gradient_clip_algorithm == "value"
            self._update.load(trainer.optimizers[0], trainer.gradient_clip_val, clips_by_value)
            try:
                with self._tracing():
                    calls = self._trace(iteration)
            except TracingError as error:
                failure = str(error)

        is_compiled = all(call.graph in self._compiled for call in calls)
        own = failure, [call.info.used for call in calls], [call.graph.fingerprint for call in calls], is_compiled
        failures, used, fingerprints, are_compiled = zip(*from_all_ranks(own), strict=True)
        if any(failures):
            raise TracingError(next(filter(None, failures)))
        if any(other != used[0] for other in used):
            raise TracingError("the ranks' losses reach different parameters")

        if self._choice.path == "fused" and not iteration.start:  # policies that take turns have a graph each
            self._choice.check_graph(hashlib.sha256(repr(fingerprints).encode()).hexdigest())
        # Unless the user asked for the fused path, the first iteration does not wait for the compiler.
        if self._choice.path == "fused" and not all(are_compiled) and (self._choice.is_forced or trainer.current_epoch):
            self._compile(calls)
        return calls, self._chain([self._executor(call.graph).bind(call.inputs) for call in calls])

    def _unbind(self) -> None:
        if self._run_updates is not None:
            self._run_updates = None
            self._update.adam.store()

    def _finish(self, calls: list[GraphCall], start: int, end: int) -> UpdateResults:
        """Read the results of updates `start` to `end` from the graphs' tables, and release their large inputs."""
        statistics: dict[str, Tensor] = {}
        log_calls: list[LogCall] = []
        logged = []
        for call in calls:
            names, own_log_calls = call.info.statistics, self._update.log.calls_by_trace[call.info.trace_index]
            # On a GPU this waits, so that the iteration's time includes its updates.
            values = call.table[start:end, : len(names) + len(own_log_calls)].to("cpu", copy=True)
            statistics.update(zip(names, values.unbind(1), strict=False))
            log_calls += own_log_calls
            logged.append(values[:, len(names) :])
            if isinstance(executor := self._uncompiled.get(call.graph), StaticExecutor):
                executor.release()
        rows = statistics.pop(VALID_ROWS)
        return UpdateResults(statistics, rows, log_calls, torch.cat(logged, 1))

    # Tracing.

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """Within this, the loss sees only a view of the Trainer, and `self.log` writes into a tensor."""
        trainer = self._policy.trainer
        policies = {self._policy, *self._policy.current_learners().values()}
        view = TrainerView(trainer)
        for policy in policies:
            policy.trainer = view  # type: ignore[assignment]
            policy.send_logs_to(self._update.log)
        try:
            yield
        finally:
            for policy in policies:
                policy.trainer = trainer
                policy.send_logs_to(None)

    def _trace(self, iteration: Iteration) -> list[GraphCall]:
        """The graphs of an update, in order."""
        return [self._trace_loss(GraphUpdate.run, iteration)]

    def _trace_loss(self, method: Callable[..., GraphInfo], iteration: Iteration, *arguments: Any) -> GraphCall:
        """Trace the method that computes the loss; and again, if that shows that Adam's buckets must be split."""
        call = self._trace_method(method, iteration, *arguments)
        while self._update.adam.split_off_unused(call.info.used):
            self.close()  # or Dynamo would take the buckets' sizes for numbers that keep changing
            call = self._trace_method(method, iteration, *arguments)
        return call

    def _trace_method(self, method: Callable[..., GraphInfo], iteration: Iteration, *arguments: Any) -> GraphCall:
        """Trace a method of `GraphUpdate`, or find the graph whose guards still hold."""
        if method not in self._tracers:
            self._tracers[method] = GraphTracer(method, is_static=self._choice.requested == "fused")
        if len(self._tables.get(method, ())) != len(iteration):
            self._tables[method] = self._update.new_table(len(iteration))
        tracer, table, limit = self._tracers[method], self._tables[method], self._policy.max_retraces
        graph, inputs, info = tracer.trace(self._update, iteration, table, *arguments)
        if limit is not None and tracer.traces - 1 > limit:
            raise TracingError(
                f"the update was traced again more than max_retraces={limit} times, because this kept changing: "
                f"{tracer.last_change}. Keep that value in a tensor"
            )
        return GraphCall(graph, inputs, info, table)

    # Executing.

    def _compile(self, calls: list[GraphCall]) -> None:
        """Compile the graphs. If any rank cannot, all fall back to the traced path."""
        failure = None
        try:
            for call in calls:
                if call.graph not in self._compiled:
                    self._compiled[call.graph] = compile_graph(call.graph.module, call.inputs)
                    self._uncompiled.pop(call.graph, None)
        except CompileError as error:
            failure = str(error)
        if reason := reason_of_any_rank(failure):
            self._choice.fall_back("traced", reason)

    def _executor(self, graph: DynamoGraph) -> GraphExecutor:
        if self._choice.path == "fused" and graph in self._compiled:
            return self._compiled[graph]
        if graph not in self._uncompiled:
            if self._policy.device.type == "cuda":
                self._uncompiled[graph] = as_cuda_graph(graph.module, graph.module, self._policy.device)
            else:
                self._uncompiled[graph] = StaticExecutor(graph.module, graph.number_inputs, graph.has_fixed_shapes)
        return self._uncompiled[graph]

    def _chain(self, graphs: Sequence[Repeat]) -> Repeat:
        """A function that makes updates, from one for each graph of `_trace`."""
        return graphs[0]


class DistributedUpdateRunner(UpdateRunner):
    """`UpdateRunner` on each rank of a run. An update is two graphs, with an all-reduce between them.

    On GPUs all three are only queued, so the host still runs ahead of the device.
    """

    def __init__(self, policy: Policy, choice: PathChoice) -> None:
        super().__init__(policy, choice)
        self._is_first_rank = torch.tensor(policy.trainer.is_global_zero, device=policy.device)
        self._message = torch.zeros(0)  # long enough for a loss that uses every parameter
        self._message_size = 0

    def _bind(self, iteration: Iteration) -> tuple[list[GraphCall], Repeat]:
        copy_from_first_rank(list(self._policy.buffers()))
        return super()._bind(iteration)

    def _trace(self, iteration: Iteration) -> list[GraphCall]:
        update = self._update
        dtype = update.adam.parameters[0].dtype
        buffers = [buffer for buffer in self._policy.buffers() if buffer.dtype == dtype]
        capacity = update.message_size(range(len(update.adam.buckets)), buffers)
        if len(self._message) != capacity or self._message.dtype != dtype:
            self._message = torch.zeros(capacity, dtype=dtype, device=self._policy.device)
        before = self._trace_loss(GraphUpdate.before_all_reduce, iteration, self._message, buffers, self._is_first_rank)
        after = self._trace_method(GraphUpdate.after_all_reduce, iteration, self._message, buffers, before.info.buckets)
        self._message_size = update.message_size(before.info.buckets, buffers)
        return [before, after]

    def _chain(self, graphs: Sequence[Repeat]) -> Repeat:
        before, after = graphs
        message = self._message[: self._message_size]

        def run_updates(count: int) -> None:
            for _ in range(count):
                before(1)
                add_up_over_ranks(message)
                after(1)

        return run_updates
