"""Tracing a function into a graph, with Dynamo's guards to say when it no longer holds.

Every private call to Dynamo is here.
"""

import hashlib
import itertools
import os
import re
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.source import RandomValueSource
from torch.distributions import Distribution
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from rlpolicy.garbage import gc_paused

_SETTINGS = {
    "trace_autograd_ops": True,
    "skip_nnmodule_hook_guards": False,
    # Each of these would happen once an iteration, and not once an update.
    "side_effect_replay_policy": "error",
    "use_numpy_random_stream": True,
    # `max_retraces` stands in for these.
    "recompile_limit": 2**30,
    "accumulated_recompile_limit": 2**30,
}
# What Lightning changes between updates, as it stands in a guard's path.
_PER_UPDATE = re.compile(r"\.(epoch_loop|_logger_connector)\b|(?<!autograd)(?<!func)\.grad$")
_USES_TRAINER = "training_step reads what can change with every update: global_step, the optimizer, a .grad or the like"
_serial_numbers = itertools.count()


class NotTraced(Exception):
    """The function cannot be one graph. Nothing was run."""


def refuse(reason: str) -> NoReturn:
    """End the tracing, from within the traced code. Unlike an exception, no `except` in a user's loss catches this."""
    torch._dynamo.graph_break(msg=f"<<{reason}>>")
    raise NotTraced(reason)


@dataclass(eq=False)
class Trace:
    """One graph.

    Attributes:
        numbers: The places of the inputs that are changing Python numbers, which Dynamo passes as tensors.
        runners: By path, what has been made to run it.
    """

    graph: torch.fx.GraphModule
    numbers: list[int]
    runners: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal graphs, in any process."""
        return hashlib.sha256(self.graph.code.encode()).hexdigest()

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether no tensor's shape depends on the data."""
        values = tree_leaves([node.meta.get("example_value") for node in self.graph.graph.nodes])
        return not any(free_unbacked_symbols(value) for value in values if isinstance(value, Tensor))


class TrainerView:
    """What a traced loss may read of the Trainer: that which does not change within an iteration."""

    def __init__(self, trainer: Any) -> None:
        names = ("current_epoch", "max_epochs", "total_steps", "global_rank", "world_size", "is_global_zero")
        vars(self).update({name: getattr(trainer, name) for name in names if hasattr(trainer, name)})

    def __getattr__(self, name: str) -> Any:
        refuse(_USES_TRAINER)


def _entry(function: Callable[..., Any], *arguments: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise NotTraced("torch's tracer is turned off")
    return function(*arguments)


class Tracer:
    """Traces a function that changes tensors in place and returns only plain values.

    Args:
        is_static: Trace again for each new value of a Python number. Otherwise one that has changed becomes an input.

    Attributes:
        traces: How many graphs it has made.
        last_change: What made it trace again.
    """

    def __init__(self, function: Callable[..., Any], is_static: bool) -> None:
        self.traces, self.last_change = 0, ""
        self._function, self._is_static = function, is_static
        self._called: tuple[Trace, tuple[Any, ...]] | None = None
        self._settings = _SETTINGS | {"allow_unspec_int_on_nn_module": not is_static}
        # Dynamo keeps its graphs with a code object, and what it has seen change with that one's name.
        self._code = _entry.__code__.replace(co_name=f"update_{next(_serial_numbers)}")
        with _without_validation():
            self._guarded = torch._dynamo.optimize(
                self._backend,
                nopython=True,
                dynamic=False if is_static else None,
                guard_fail_fn=self._note_change,
                guard_export_fn=_check_guards,
            )(types.FunctionType(self._code, dict(globals())))

    def close(self) -> None:
        """Free the graphs, which Dynamo would keep for as long as the process lives."""
        torch._dynamo.reset_code(self._code)

    def _note_change(self, failure: Any) -> None:
        self.last_change = re.sub(r"^\d+/\d+: ", "", str(failure.reason)).partition("#")[0].strip()

    def _backend(self, graph: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
        given = [node.meta["grapharg"] for node in graph.graph.find_nodes(op="placeholder")]
        if any(isinstance(each.source, RandomValueSource) for each in given):
            raise NotTraced("training_step draws from Python's random module; draw with torch instead")
        for node in graph.graph.nodes:
            if node.target in (Tensor.set_, "set_"):
                raise NotTraced("the update assigns to a tensor's .data; use copy_ instead")
            if node.target is torch.ops.higher_order.tag_activation_checkpoint and not self._is_static:
                raise NotTraced("training_step uses torch.utils.checkpoint")  # only Inductor repeats its dropout
            if node.target is torch.nn.functional.one_hot and len(node.args) + len(node.kwargs) == 2:
                node.target = _one_hot
        graph.recompile()
        self.traces += 1
        trace = Trace(
            graph, [place for place, each in enumerate(given) if each.pass_arg_as_tensor and not each.is_tensor]
        )
        outputs = [None] * len(graph.graph.output_node().args[0])  # type: ignore[arg-type]

        def note_inputs(*inputs: Any) -> Any:
            self._called = trace, inputs
            return outputs

        return note_inputs

    def trace(self, *arguments: Any) -> tuple[Trace, tuple[Any, ...], Any]:
        """The graph that holds for these arguments, its inputs, and what the function returns. Nothing is run."""
        try:
            with torch._dynamo.config.patch(self._settings), _without_validation(), gc_paused():
                result = self._guarded(self._function, *arguments)
        except Exception as error:
            raise NotTraced(_reason(error)) from error
        called, self._called = self._called, None
        assert called is not None
        return *called, result


@contextmanager
def _without_validation() -> Iterator[None]:
    """A distribution checks its arguments by a branch on a tensor. Dynamo would turn that off for good."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def _one_hot(input: Tensor, num_classes: int) -> Tensor:
    """torch's own checks its input by reading it as Python numbers."""
    if num_classes < 0:
        return torch.nn.functional.one_hot(input)
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input.unsqueeze(-1), 1)


def _check_guards(guards: Iterable[Any]) -> None:
    """A script's own variable leads to the real Trainer, and its guards would be checked only once an iteration."""
    if any(_PER_UPDATE.search(guard.name) for guard in guards):
        raise NotTraced(_USES_TRAINER)


def _reason(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", error)
    text = str(inner).strip() or type(inner).__name__
    if isinstance(inner, NotTraced):
        return text
    if own := re.search(r"<<([^{}\n]+?)>>", text):
        return own[1]
    if "side effect" in text:
        changed = re.search(r"double check: \[.(.*?).(?:, |\]$)", text, re.MULTILINE)
        name = re.sub(r"L\['arguments'\]\[0\]\.policy", "self", changed[1] if changed else "unknown")
        name = re.sub(r"\._modules\['(\w+)'\]", r".\1", name)
        return f"training_step changes a Python object ({name}); change tensors in place instead"
    if raised := re.search(r": (?:got|raised exception) (\w+\(.*\))$", text, re.MULTILINE):  # in the loss itself
        text = raised[1]
    torch_folder = os.path.dirname(torch.__file__)
    frames = [
        frame for frame in getattr(error, "real_stack", None) or () if not frame.filename.startswith(torch_folder)
    ]
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return f"training_step is not one graph: {text.splitlines()[0][:200].rstrip('.')}{place}"
