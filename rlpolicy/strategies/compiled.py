"""A whole gradient update (gather, loss, gradient, clipping, Adam) as one compiled graph."""

import functools
import re
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rlpolicy.batch import Iteration, JointIteration
from rlpolicy.data.loader import ReplayIteration
from rlpolicy.errors import ConfigError
from rlpolicy.garbage import without_garbage_collection
from rlpolicy.policy.base import Policy
from rlpolicy.policy.gradients import clip_factor, gradient_statistics, should_update
from rlpolicy.policy.statistics import step_statistics
from rlpolicy.strategies.adam import AdamTensors, computed_once
from rlpolicy.strategies.inductor import compile_graph

_MAX_STATISTICS = 64
AnyIteration = Iteration | JointIteration | ReplayIteration
_ROWS = "valid rows"
GroupGradients = dict[str, dict[int, Tensor]]
"""By group and by index in `AdamTensors.parameters`. What the loss does not reach is left out."""


class NotCompiled(Exception):
    """The update cannot be one graph. No weight or optimizer state has changed."""


class _NoTrainer:
    """Stands in for the Trainer, whose state does not advance between the updates of one graph."""

    def __getattr__(self, name: str) -> Any:
        raise NotCompiled


def differentiate(
    policy: Policy, adam: AdamTensors, iteration: AnyIteration, cursor: Tensor, autocast: torch.dtype | None
) -> tuple[GroupGradients, dict[str, Tensor], dict[str, Tensor]]:
    """The gradients of update number `cursor`, each group's valid rows, and the loss's statistics."""
    batch = iteration.minibatch(cursor)
    valid_rows = batch["valid"].sum()
    if autocast is None:
        output: Any = policy.training_step(batch, cursor[0].clone())
    else:
        with torch.autocast(cursor.device.type, autocast):
            output = policy.training_step(batch, cursor[0].clone())
    loss = output if isinstance(output, Tensor) else output["loss"]
    if isinstance(output, Mapping):  # a plain number would become a tensor on the CPU
        output = {
            name: cursor.new_full((), float(x), dtype=torch.float32) if isinstance(x, Real) else x
            for name, x in output.items()
        }
    found = torch.autograd.grad(loss, adam.parameters, allow_unused=True)
    gradients = {}
    for name, members in adam.members.items():
        if used := {index: found[index] for index in members if found[index] is not None}:
            gradients[name] = used
    rows = {name: policy.group_rows.get(name, valid_rows) for name in gradients}
    return gradients, rows, {_ROWS: valid_rows} | step_statistics(output)


def clipped(
    policy: Policy, gradients: GroupGradients, rows: Mapping[str, Tensor]
) -> tuple[list[tuple[int, Tensor, Tensor]], dict[str, Tensor]]:
    """What `AdamTensors.step` takes, and the gradients' statistics."""
    norms, updated, changes = [], [], []
    for name, own in gradients.items():
        norms.append(functools.reduce(torch.add, [gradient.square().sum() for gradient in own.values()]).sqrt())
        limit = policy.clip_of(name)
        factor = torch.ones_like(norms[-1]) if limit is None else clip_factor(norms[-1], limit)
        factor, moves = computed_once(factor, should_update(policy.active[name], norms[-1], rows[name]).to(factor))
        updated.append(moves > 0)
        changes += [(index, gradient * factor, updated[-1]) for index, gradient in own.items()]
    return changes, gradient_statistics(list(gradients), norms, updated)


def write_line(table: Tensor, cursor: Tensor, statistics: Mapping[str, Tensor]) -> None:
    """Keep one update's statistics."""
    line = torch.stack([value.to(table.device, torch.float32) for value in statistics.values()])
    table.index_copy_(0, cursor, torch.nn.functional.pad(line, (0, table.shape[1] - len(line)))[None])


def _update(
    policy: Policy,
    adam: AdamTensors,
    iteration: AnyIteration,
    cursor: Tensor,
    table: Tensor,
    autocast: torch.dtype | None,
) -> list[str]:
    """Do update number `cursor`, write its statistics into `table`, and advance `cursor`."""
    gradients, rows, statistics = differentiate(policy, adam, iteration, cursor, autocast)
    with torch.no_grad():
        changes, of_gradients = clipped(policy, gradients, rows)
        statistics = statistics | of_gradients
        write_line(table, cursor, statistics)
        adam.step(changes)
        policy.after_update()
        cursor.add_(1)
    return list(statistics)


class Graph:
    """A function that changes tensors in place and returns none, as one compiled graph."""

    def __init__(self, function: Any, policy: Policy) -> None:
        self.policy = policy
        self.compilations = 0
        self._bound: Callable[[int], Any] | None = None
        self._changes: list[str] = []
        # Dynamo keeps compiled graphs with the code object; a copy keeps this run's apart from any other's.
        own = types.FunctionType(function.__code__.replace(), function.__globals__)
        self._function = torch._dynamo.optimize(
            self._backend, nopython=True, dynamic=False, guard_fail_fn=self._note_change
        )(own)

    def _note_change(self, failure: Any) -> None:
        self._changes.append(re.sub(r"^\d+/\d+: ", "", str(failure.reason)).partition("#")[0].strip())

    def _backend(self, graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        self.compilations += 1
        limit = self.policy.max_retraces
        if limit is not None and self.compilations - 1 > limit:
            raise ConfigError(
                f"The update was compiled again more than max_retraces={limit} times, because this kept changing: "
                f"{''.join(self._changes[-1:])}. Keep that value in a tensor, or use strategy='stock'."
            )
        outputs = [None] * len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
        compiled = compile_graph(graph, example_inputs)

        def note_inputs(*inputs: Tensor) -> Any:
            self._bound = lambda repeats: compiled(repeats, *inputs)
            return outputs

        return note_inputs

    def bind(self, *arguments: Any) -> tuple[Callable[[int], Any], Any]:
        """A function that runs the graph so many times on these arguments, and the plain values that it returns.

        Dynamo checks that the graph still holds, or compiles it. Nothing is run.
        """
        trainer, modules = self.policy._trainer, (self.policy, *self.policy.current_learners().values())
        for module in modules:
            module.__dict__["_trainer"] = _NoTrainer()
        try:
            with _tracing(), without_garbage_collection():
                result = self._function(*arguments)
        except Exception as error:
            if isinstance(cause := getattr(error, "inner_exception", None), ConfigError):
                raise cause from None
            raise NotCompiled(_reason(error)) from error
        finally:
            for module in modules:
                module.__dict__["_trainer"] = trainer
        bound, self._bound = self._bound, None
        assert bound is not None
        return bound, result


class CompiledUpdates:
    """Runs an iteration's updates on a policy's own weights and its optimizer's own state.

    Everything that an update changes is a tensor changed in place. So Dynamo's guards are checked once
    an iteration, and the compiled graph is then simply called again and again.

    Args:
        autocast: The lower precision in which the loss is computed, if it is mixed.
    """

    def __init__(self, policy: Policy, optimizer: Optimizer, autocast: torch.dtype | None = None) -> None:
        self.policy, self.autocast = policy, autocast
        self.adam = AdamTensors(optimizer)
        self._graph = Graph(_update, policy)

    def _table(self, iteration: AnyIteration) -> Tensor:
        width = _MAX_STATISTICS * len(self.policy.current_learners())
        return torch.zeros(len(iteration), width, dtype=torch.float32, device=self.policy.device)

    def _bind(
        self, iteration: AnyIteration, cursor: Tensor
    ) -> tuple[Callable[[], Any], list[tuple[list[str], Tensor]]]:
        """A function that does one burst of updates, and the tables that it fills, with their columns' names."""
        table = self._table(iteration)
        update, names = self._graph.bind(self.policy, self.adam, iteration, cursor, table, self.autocast)
        return functools.partial(update, iteration.burst), [(names, table)]

    def run(self, iteration: AnyIteration) -> tuple[dict[str, Tensor], Tensor]:
        """Do every update. Returns their statistics and their numbers of valid rows, as vectors on the CPU."""
        self.adam.load(self.policy.groups)
        burst, tables = self._bind(iteration, torch.zeros(1, dtype=torch.int64, device=self.policy.device))
        if any(len(names) > table.shape[1] for names, table in tables):
            raise ValueError(f"training_step returns too many statistics: the limit is {_MAX_STATISTICS - 8}.")
        done = 0
        try:
            while done < len(iteration) and (not done or iteration.advance()):
                burst()
                done += iteration.burst
        finally:
            self.adam.store()
        statistics: dict[str, Tensor] = {}
        for names, table in tables:
            # The one wait for the GPU, so that the iteration's time includes its updates.
            statistics.update(zip(names, table.cpu()[:done].T[: len(names)].unbind(), strict=True))
        return statistics, statistics.pop(_ROWS)


@contextmanager
def _tracing() -> Iterator[None]:
    config = torch._dynamo.config
    # A Python side effect would happen once an iteration, not once an update.
    limits = {"recompile_limit": 2**30, "accumulated_recompile_limit": 2**30}  # max_retraces stands in for these
    with config.patch({"trace_autograd_ops": True, "side_effect_replay_policy": "error", **limits}):
        yield


def _reason(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", error)
    text = str(inner).strip() or type(inner).__name__
    if "NotCompiled" in text or "_trainer" in text or "self.log" in text:
        return "training_step uses self.log or the Trainer; return statistics in its dict instead"
    if "side effect" in text:
        return "training_step changes a Python object; change tensors in place instead"
    if raised := re.search(r": (?:got|raised exception) (\w+\(.*\))$", text, re.MULTILINE):  # in the loss itself
        text = raised[1]
    return f"training_step does not compile as one graph: {text.splitlines()[0][:200]}"
