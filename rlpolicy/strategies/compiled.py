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
from rlpolicy.policy.base import Policy
from rlpolicy.policy.gradients import clip_factor, gradient_statistics, should_update
from rlpolicy.policy.statistics import step_statistics
from rlpolicy.strategies.adam import AdamTensors
from rlpolicy.strategies.inductor import compile_graph

_MAX_STATISTICS = 64
AnyIteration = Iteration | JointIteration | ReplayIteration
_ROWS = "valid rows"


class NotCompiled(Exception):
    """The update cannot be one graph. No weight or optimizer state has changed."""


class _NoTrainer:
    """Stands in for the Trainer, whose state does not advance between the updates of one graph."""

    def __getattr__(self, name: str) -> Any:
        raise NotCompiled


def _update(
    policy: Policy,
    adam: AdamTensors,
    iteration: AnyIteration,
    cursor: Tensor,
    table: Tensor,
    autocast: torch.dtype | None,
) -> list[str]:
    """Do update number `cursor`, write its statistics into `table`, and advance `cursor`."""
    batch = iteration.minibatch(cursor)
    valid_rows = batch["valid"].sum()
    if autocast is None:
        output: Any = policy.training_step(batch, cursor[0].clone())
    else:
        with torch.autocast(table.device.type, autocast):
            output = policy.training_step(batch, cursor[0].clone())
    loss = output if isinstance(output, Tensor) else output["loss"]
    if isinstance(output, Mapping):  # a plain number would become a tensor on the CPU
        output = {name: table.new_full((), float(x)) if isinstance(x, Real) else x for name, x in output.items()}
    gradients = torch.autograd.grad(loss, adam.parameters, allow_unused=True)
    with torch.no_grad():
        names, norms, updated, changes = [], [], [], []
        for name, members in adam.members.items():
            used = [(index, gradients[index]) for index in members if gradients[index] is not None]
            if not used:
                continue
            names.append(name)
            norms.append(functools.reduce(torch.add, [gradient.square().sum() for _, gradient in used]).sqrt())
            updated.append(should_update(policy.active[name], norms[-1], policy.group_rows.get(name, valid_rows)))
            limit = policy.clip_of(name)
            factor = 1.0 if limit is None else clip_factor(norms[-1], limit)
            changes += [(index, gradient * factor, updated[-1]) for index, gradient in used]
        statistics = {_ROWS: valid_rows} | step_statistics(output) | gradient_statistics(names, norms, updated)
        line = torch.stack([value.to(table.device, torch.float32) for value in statistics.values()])
        table.index_copy_(0, cursor, torch.nn.functional.pad(line, (0, table.shape[1] - len(line)))[None])
        adam.step(changes)
        policy.after_update()
        cursor.add_(1)
    return list(statistics)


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
        self.compilations = 0
        self._repeats = 0
        self._again: Callable[[], Any] | None = None
        # Dynamo keeps compiled graphs with the code object; a copy keeps this run's apart from any other's.
        update = types.FunctionType(_update.__code__.replace(), _update.__globals__)
        self._changes: list[str] = []
        self._update = torch._dynamo.optimize(
            self._backend, nopython=True, dynamic=False, guard_fail_fn=self._note_change
        )(update)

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
        compiled = compile_graph(graph, example_inputs)

        def repeat(*inputs: Tensor) -> Any:
            self._again = functools.partial(compiled, self._repeats, *inputs)
            return self._again()

        return repeat

    def run(self, iteration: AnyIteration) -> tuple[dict[str, Tensor], Tensor]:
        """Do every update. Returns their statistics and their numbers of valid rows, as vectors on the CPU."""
        learners = self.policy.current_learners().values()
        device, width = self.policy.device, _MAX_STATISTICS * len(learners)
        cursor = torch.zeros(1, dtype=torch.int64, device=device)
        table = torch.zeros(len(iteration), width, dtype=torch.float32, device=device)
        self._repeats, self._again = iteration.burst, None
        self.adam.load(self.policy.groups)
        arguments = (self.policy, self.adam, iteration, cursor, table, self.autocast)
        try:
            names, done = self._first_burst(arguments, (self.policy, *learners)), iteration.burst
            while done < len(iteration) and iteration.advance():
                self._again()  # type: ignore[misc]
                done += iteration.burst
        finally:
            self._again = None
            self.adam.store()
        if len(names) > width:
            raise ValueError(f"training_step returns too many statistics: the limit is {_MAX_STATISTICS - 8}.")
        table = table.cpu()  # the one wait for the GPU, so that the iteration's time includes its updates
        statistics = dict(zip(names, table[:done].T[: len(names)].unbind(), strict=True))
        return statistics, statistics.pop(_ROWS)

    def _first_burst(self, arguments: tuple[Any, ...], modules: tuple[Policy, ...]) -> list[str]:
        """This one goes through Dynamo, which checks that the graph still holds, or compiles it."""
        trainer = self.policy._trainer
        for module in modules:
            module.__dict__["_trainer"] = _NoTrainer()
        try:
            with _tracing():
                return self._update(*arguments)
        except Exception as error:
            if self._again is not None:
                raise
            if isinstance(cause := getattr(error, "inner_exception", None), ConfigError):
                raise cause from None
            raise NotCompiled(_reason(error)) from error
        finally:
            for module in modules:
                module.__dict__["_trainer"] = trainer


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
    return f"training_step does not compile as one graph: {text.splitlines()[0][:200]}"
