"""Running an iteration's updates as a graph: tracing it, choosing what runs it, and gathering its statistics."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlpolicy.data.iteration import Iteration
from rlpolicy.policy.policy import Policy
from rlpolicy.ranks import from_all_ranks
from rlpolicy.strategies.adam import AdamTensors
from rlpolicy.strategies.capture import captured
from rlpolicy.strategies.graph import NotTraced, Trace, Tracer, TrainerView
from rlpolicy.strategies.inductor import NotCompiled, compile_graph
from rlpolicy.strategies.step_log import MAX_VALUES, LogCall, StepLog
from rlpolicy.strategies.traced.replay import Replay
from rlpolicy.strategies.update import ROWS, Columns, Update

Run = Callable[[int], Any]


class Part(NamedTuple):
    """One graph of an update, with its inputs and the table that it fills."""

    trace: Trace
    inputs: tuple[Any, ...]
    columns: Columns
    table: Tensor


@dataclass
class Outcome:
    """What some consecutive updates gave, on the CPU.

    Attributes:
        statistics: A vector for each.
        rows: The valid rows of each update.
        logged: The `[update, call]` values of `log_calls`.
    """

    statistics: dict[str, Tensor]
    rows: Tensor
    log_calls: list[LogCall]
    logged: Tensor


class UpdateRunner:
    """Runs an iteration's updates on a policy's own weights and its optimizer's own state.

    Dynamo's guards are checked before the first update, and again whenever a user's hook may have run.

    Args:
        path: traced or fused.
        insist: Raise `NotCompiled` where the fused path would otherwise give way to the traced one.
        obstacle: Says what would now rule a graph out, if anything.

    Attributes:
        path: The path from now on, which is stock once a graph is impossible.
        reason: Why it has changed.
        fingerprint: Identifies the graph that the fused path compiles. Any other one does not repay compiling.
    """

    def __init__(
        self, policy: Policy, path: str, insist: bool, obstacle: Callable[[], str | None], autocast: torch.dtype | None
    ) -> None:
        self.policy, self.path, self.insist, self._obstacle = policy, path, insist, obstacle
        self.reason: str | None = None
        self.fingerprint: str | None = None
        width = MAX_VALUES * len(policy.possible_learners())
        self.update = Update(policy, AdamTensors(), StepLog(width, policy.device), autocast)
        self._width = width
        self._tracers: dict[Any, Tracer] = {}
        self._tables: dict[Any, Tensor] = {}

    def run(self, iteration: Iteration) -> list[Outcome]:
        """Do the iteration's updates. If the path turns to stock, only those that came before are done."""
        adam, done = self.update.adam, 0
        stretches: list[tuple[int, list[Part]]] = []
        run: Run | None = None

        def hand_back() -> None:
            nonlocal run
            if run is not None:
                run = None
                adam.store()

        self.update.cursor.zero_()
        try:
            while done < len(iteration) and (not done or iteration.refill(before_hooks=hand_back)):
                if run is None:
                    parts, run = self._bind(iteration)
                    if not stretches or [p.trace for p in stretches[-1][1]] != [p.trace for p in parts]:
                        stretches.append((done, parts))
                run(iteration.burst)
                done += iteration.burst
        except NotTraced as error:
            self.path, self.reason = "stock", str(error)
        finally:
            hand_back()
        ends = [*(start for start, _ in stretches[1:]), done]
        return [self._outcome(parts, start, end) for (start, parts), end in zip(stretches, ends, strict=False)]

    def close(self) -> None:
        """Free the graphs and their memory."""
        while self._tracers:
            self._tracers.popitem()[1].close()

    def _outcome(self, parts: list[Part], start: int, end: int) -> Outcome:
        statistics, calls, logged = dict[str, Tensor](), [], []
        for part in parts:
            names, own_calls = part.columns.names, self.update.log.by_trace[part.columns.log_calls]
            # On a GPU this waits, so that the iteration's time includes its updates.
            lines = part.table[start:end, : len(names) + len(own_calls)].to("cpu", copy=True)
            statistics.update(zip(names, lines.unbind(1), strict=False))
            calls += own_calls
            logged.append(lines[:, len(names) :])
            if isinstance(replay := part.trace.runners.get("traced"), Replay):
                replay.release()
        return Outcome(statistics, statistics.pop(ROWS), calls, torch.cat(logged, 1))

    # Tracing.

    def _bind(self, iteration: Iteration) -> tuple[list[Part], Run]:
        """The update's graphs as they are now, and a function that makes so many updates. All ranks agree on both."""
        policy, update, trainer = self.policy, self.update, self.policy.trainer
        update.clip_value, update.clips_by_value = trainer.gradient_clip_val, trainer.gradient_clip_algorithm == "value"
        update.limits = policy.clip_limits(update.clip_value)
        parts, reached, failure = list[Part](), None, None
        try:
            if obstacle := self._obstacle():
                raise NotTraced(obstacle)
            update.adam.load(trainer.optimizers[0], policy.groups)
            with self._tracing():
                parts, reached = self._trace(iteration)
        except NotTraced as error:
            failure = str(error)
        is_built = all("fused" in part.trace.runners for part in parts)
        own = failure, reached, [part.trace.fingerprint for part in parts], is_built
        failures, reaches, fingerprints, are_built = zip(*from_all_ranks(own), strict=True)
        if any(failures):
            raise NotTraced(next(filter(None, failures)))
        if any(other != reached for other in reaches):
            raise NotTraced("the ranks' losses reach different parameters")
        if self.path == "fused":
            self._compile(parts, hashlib.sha256(repr(fingerprints).encode()).hexdigest(), all(are_built))
        return parts, self._joined([self._runner(part).bind(part.inputs) for part in parts])

    def _trace(self, iteration: Iteration) -> tuple[list[Part], list[bool]]:
        """The update's graphs, and which parameters the loss reaches."""
        part, reached = self._part(Update.whole, iteration)
        return self._trace_again(iteration) if self.update.adam.split_by(reached) else ([part], reached)

    def _trace_again(self, iteration: Iteration) -> tuple[list[Part], list[bool]]:
        """After a cohort was split. A new start keeps Dynamo from taking the cohorts' sizes for changing numbers."""
        self.close()
        return self._trace(iteration)

    def _part(self, function: Callable[..., Any], iteration: Iteration, *arguments: Any) -> tuple[Part, Any]:
        """Trace a function of `(update, iteration, table, *arguments)` that returns `Columns` and one more value."""
        if function not in self._tracers:
            self._tracers[function] = Tracer(function, is_static=self.insist and self.path == "fused")
        if len(self._tables.get(function, ())) != len(iteration):
            self._tables[function] = self.update.cursor.new_zeros((len(iteration), self._width), dtype=torch.float32)
        tracer, table, limit = self._tracers[function], self._tables[function], self.policy.max_retraces
        trace, inputs, (columns, result) = tracer.trace(self.update, iteration, table, *arguments)
        if limit is not None and tracer.traces - 1 > limit:
            raise NotTraced(
                f"the update was traced again more than max_retraces={limit} times, because this kept changing: "
                f"{tracer.last_change}. Keep that value in a tensor"
            )
        return Part(trace, inputs, columns, table), result

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        trainer, modules = self.policy._trainer, {self.policy, *self.policy.current_learners().values()}
        view = TrainerView(trainer)
        for module in modules:
            vars(module).update(_trainer=view, step_log=self.update.log)
        try:
            yield
        finally:
            for module in modules:
                vars(module).update(_trainer=trainer, step_log=None)

    # Running.

    def _compile(self, parts: list[Part], fingerprint: str, is_built: bool) -> None:
        """Build the graphs for the fused path, or leave that path."""
        failure = None
        self.fingerprint = self.fingerprint or fingerprint
        if not self.insist and fingerprint != self.fingerprint:
            failure = "the update changes during the run"
        # Unless the user insists, the first iteration does not wait for the compiler.
        elif not is_built and (self.insist or self.policy.trainer.current_epoch):
            try:
                for trace, inputs, *_ in parts:
                    trace.runners = {"fused": trace.runners.get("fused") or compile_graph(trace.graph, inputs)}
            except NotCompiled as error:
                failure = str(error)
            failure = next(filter(None, from_all_ranks(failure)), None)
        if failure and self.insist:
            raise NotCompiled(failure)
        if failure:
            self.path, self.reason = "traced", failure

    def _runner(self, part: Part) -> Any:
        trace, runners = part.trace, part.trace.runners
        if self.path == "fused" and "fused" in runners:
            return runners["fused"]
        if "traced" not in runners:
            if self.policy.device.type == "cuda":
                runners["traced"] = captured(trace.graph, trace.graph, self.policy.device)
            else:
                runners["traced"] = Replay(trace.graph, trace.numbers, trace.has_fixed_shapes)
        return runners["traced"]

    def _joined(self, runs: Sequence[Run]) -> Run:
        return runs[0]
