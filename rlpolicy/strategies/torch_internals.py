"""The private calls to torch that the fast path makes: tracing with Dynamo, and compiling with Inductor.

Nothing of torch is patched. Where another version differs, tracing raises `TracingError` and compiling raises
`CompileError`, and the run falls back to a slower path.
"""

import copy
import functools
import hashlib
import itertools
import math
import os
import re
import shutil
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.source import RandomValueSource
from torch.distributions import Distribution
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from rlpolicy.errors import summarize
from rlpolicy.garbage import gc_paused
from rlpolicy.strategies.cuda_graph import CudaGraphExecutor, as_cuda_graph
from rlpolicy.strategies.kernels import (
    onednn_is_faster,
    onednn_product,
    prefers_contiguous_copy,
    prefers_transposed_product,
)


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook runs before or after the optimizer's step."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Whether a hook runs when the parameter gets its gradient."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


# Dynamo turns a function into a graph. Its guards say when the graph no longer holds.

READS_TRAINER = "training_step reads what can change with every update: global_step, the optimizer, a .grad or the like"

_DYNAMO_OPTIONS = {
    "trace_autograd_ops": True,
    "skip_nnmodule_hook_guards": False,
    # Python side effects and numpy's draws would happen once an iteration, not once an update, so they must fail.
    "side_effect_replay_policy": "error",
    "use_numpy_random_stream": True,
    # The policy's `max_retraces` stands in for these.
    "recompile_limit": 2**30,
    "accumulated_recompile_limit": 2**30,
}
# What Lightning changes between updates, as it appears in the name of a guard.
_CHANGES_PER_UPDATE = re.compile(r"\.(epoch_loop|_logger_connector)\b|(?<!autograd)(?<!func)\.grad$")
_tracer_numbers = itertools.count()


class TracingError(Exception):
    """The function cannot be one graph. Nothing was run."""


def abort_tracing(reason: str) -> NoReturn:
    """End the tracing, from within the traced code. Unlike an exception, no `except` in a user's loss catches this."""
    torch._dynamo.graph_break(msg=f"<<{reason}>>")
    raise TracingError(reason)


@dataclass(eq=False)
class DynamoGraph:
    """One traced graph.

    Attributes:
        number_inputs: The indices of the inputs that are changing Python numbers, which Dynamo passes as tensors.
    """

    module: torch.fx.GraphModule
    number_inputs: list[int]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for equal graphs, in any process."""
        return hashlib.sha256(self.module.code.encode()).hexdigest()

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether no tensor's shape depends on the data."""
        values = tree_leaves([node.meta.get("example_value") for node in self.module.graph.nodes])
        return not any(free_unbacked_symbols(value) for value in values if isinstance(value, Tensor))


class GraphTracer:
    """Traces a function that changes tensors in place and returns only plain Python values.

    Args:
        is_static: Trace again for each new value of a Python number. Otherwise one that has changed becomes an input.

    Attributes:
        traces: How many graphs it has made.
        last_change: What made it trace again.
    """

    def __init__(self, function: Callable[..., Any], is_static: bool) -> None:
        self.traces, self.last_change = 0, ""
        self._function, self._is_static = function, is_static
        self._last_call: tuple[DynamoGraph, tuple[Any, ...]] | None = None
        self._options = _DYNAMO_OPTIONS | {"allow_unspec_int_on_nn_module": not is_static}
        # Dynamo keeps graphs by code object, and changing numbers by its name. So each tracer has its own of both.
        self._code = _entry.__code__.replace(co_name=f"update_{next(_tracer_numbers)}")
        with _without_validation():
            self._guarded = torch._dynamo.optimize(
                self._backend,
                nopython=True,
                dynamic=False if is_static else None,
                guard_fail_fn=self._on_guard_failure,
                guard_export_fn=_check_guards,
            )(types.FunctionType(self._code, dict(globals())))

    def trace(self, *arguments: Any) -> tuple[DynamoGraph, tuple[Any, ...], Any]:
        """The graph that holds for these arguments, its inputs, and what the function returns. Nothing is run."""
        try:
            with torch._dynamo.config.patch(self._options), _without_validation(), gc_paused():
                result = self._guarded(self._function, *arguments)
        except Exception as error:
            raise TracingError(_explain(error)) from error
        call, self._last_call = self._last_call, None
        assert call is not None
        return *call, result

    def close(self) -> None:
        """Free the graphs, which Dynamo would keep for as long as the process lives."""
        torch._dynamo.reset_code(self._code)

    def _on_guard_failure(self, failure: Any) -> None:
        self.last_change = re.sub(r"^\d+/\d+: ", "", str(failure.reason)).partition("#")[0].strip()

    def _backend(self, module: torch.fx.GraphModule, _: Any) -> Callable[..., Any]:
        """Dynamo calls this with each new graph. What it returns only keeps the graph's inputs, and runs nothing."""
        sources = [node.meta["grapharg"] for node in module.graph.find_nodes(op="placeholder")]
        if any(isinstance(each.source, RandomValueSource) for each in sources):
            raise TracingError("training_step draws from Python's random module; draw with torch instead")
        for node in module.graph.nodes:
            if node.target in (Tensor.set_, "set_") or "shallow_copy_data_" in str(node.target):  # newer torch's form
                raise TracingError("the update assigns to a tensor's .data; use copy_ instead")
            if node.target is torch.ops.higher_order.tag_activation_checkpoint and not self._is_static:
                raise TracingError("training_step uses torch.utils.checkpoint")  # only Inductor repeats its dropout
            if node.target is torch.nn.functional.one_hot and len(node.args) + len(node.kwargs) == 2:
                node.target = _one_hot
        module.recompile()
        self.traces += 1
        numbers = [index for index, each in enumerate(sources) if each.pass_arg_as_tensor and not each.is_tensor]
        graph = DynamoGraph(module, numbers)
        outputs = [None] * len(module.graph.output_node().args[0])  # type: ignore[arg-type]

        def keep_inputs(*inputs: Any) -> list[None]:
            self._last_call = graph, inputs
            return outputs

        return keep_inputs


def _entry(function: Callable[..., Any], *arguments: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise TracingError("torch's tracer is turned off")
    return function(*arguments)


@contextmanager
def _without_validation() -> Iterator[None]:
    """A distribution checks its arguments by a branch on a tensor. Dynamo would turn that check off for good."""
    before = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def _one_hot(input: Tensor, num_classes: int) -> Tensor:
    """`one_hot` without torch's check of the input, which reads it as Python numbers."""
    if num_classes < 0:
        return torch.nn.functional.one_hot(input)
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input.unsqueeze(-1), 1)


def _check_guards(guards: Iterable[Any]) -> None:
    """A loss can reach the real Trainer through a script's global, but guards are checked only once an iteration."""
    if any(_CHANGES_PER_UPDATE.search(guard.name) for guard in guards):
        raise TracingError(READS_TRAINER)


def _explain(error: BaseException) -> str:
    """One line for the user, from an error of Dynamo's."""
    inner = getattr(error, "inner_exception", error)
    text = str(inner).strip() or type(inner).__name__
    if isinstance(inner, TracingError):
        return text
    if aborted := re.search(r"<<([^{}\n]+?)>>", text):
        return aborted[1]
    if "side effect" in text:
        changed = re.search(r"double check: \[.(.*?).(?:, |\]$)", text, re.MULTILINE)
        name = re.sub(r"L\['arguments'\]\[0\]\.policy", "self", changed[1] if changed else "unknown")
        name = re.sub(r"\._modules\['(\w+)'\]", r".\1", name)
        return f"training_step changes a Python object ({name}); change tensors in place instead"
    if raised := re.search(r": (?:got|raised exception) (\w+\(.*\))$", text, re.MULTILINE):  # in the loss itself
        text = raised[1]
    stack = getattr(error, "real_stack", None) or ()
    frames = [frame for frame in stack if not frame.filename.startswith(os.path.dirname(torch.__file__))]
    place = f" ({os.path.basename(frames[-1].filename)}, line {frames[-1].lineno})" if frames else ""
    return f"training_step is not one graph: {text.splitlines()[0][:200].rstrip('.')}{place}"


# Inductor compiles the graph, for the CPU and for CUDA. It is slow to import, so functions import it as they need it.

_CPU_OPTIONS = {
    "cpp_wrapper": True,  # one C++ call for the whole graph
    "pattern_matcher": False,  # its patterns are for large models, and one would undo a rewrite of ours
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add
    "size_asserts": False,  # Dynamo's guards have checked the sizes
    # The rest shorten a first compile: no tables for a debugger, no pool of workers, no test programs, and no
    # header that is built for one use.
    "aot_inductor.enable_line_tables": False,
    "compile_threads": 1,
    "cpp.vec_isa_ok": True,
    "cpp_cache_precompile_headers": False,
}
_CUDA_OPTIONS = {
    "size_asserts": False,
    "compile_threads": 1,
    "online_softmax": False,  # meant for long rows; on short ones it falls back, with a warning
    # Kernels that are chosen by timing take longer to compile, and may round differently from run to run.
    "deterministic": True,
    "shape_padding": False,
    "triton.autotune_pointwise": False,
}
# tanh(x) ≈ x·P(x²) / Q(x²), highest power first: a minimax fit on [0, 8], whose relative error there is 2e-8.
_TANH_P = (2.36892442e-11, -1.4773891e-08, 9.90202208e-06, 0.0029884588, 0.129816641, 1.0)
_TANH_Q = (0.000237559515, 0.0240386234, 0.463149859, 1.0)
_EXPM1_SERIES = tuple(1 / math.factorial(power) for power in range(6, 0, -1))  # highest power first
_MAX_CACHED_SUM = 2**17  # elements
_MAX_UNROLLED = 4  # terms of a product, as in the gradient of a head with few outputs
_LARGEST_KEPT_BLOCK = 30 * 2**20  # bytes; glibc ignores blocks of over 32 MiB
_MAX_FAST_TANHS = 24  # each takes most of a second to compile, and an unrolled recurrent network has dozens

# An operator of our own, because Inductor lowers oneDNN's linear only for weights that never change.
_LIBRARY = torch.library.Library("rlpolicy", "FRAGMENT")
_LIBRARY.define("onednn_product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_LIBRARY.impl("onednn_product", onednn_product, "CPU")
_LIBRARY.impl("onednn_product", lambda left, right, bias: left.new_empty(len(left), right.shape[1]), "Meta")


class CompileError(Exception):
    """Inductor could not compile a graph. Nothing was run."""


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor would call is installed."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default)) is not None


def missing_compiler_reason(device: torch.device) -> str | None:
    """What is missing to compile for the CPU or for CUDA, or `None` if nothing is."""
    if device.type == "cpu":
        return None if has_compiler() else "there is no C++ compiler (install g++, or set CXX)"
    from torch.utils._triton import has_triton

    if not has_triton():
        return "Triton is not installed, or does not support this GPU"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang", "cl"])):
        return "there is no C compiler, which Triton needs (install gcc, or set CC)"
    return None


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> "InductorExecutor | CudaGraphExecutor":
    """Compile a graph for the device of its inputs."""
    try:
        with gc_paused(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Lightning gives the same advice
            if device := next((tensor.device for tensor in inputs if tensor.is_cuda), None):
                return as_cuda_graph(_compile(graph, inputs, _CUDA_OPTIONS), graph, device)
            return InductorExecutor(graph, inputs)
    except Exception as error:
        raise CompileError(f"torch {torch.__version__} could not compile the update: {summarize(error)}") from error


def _compile(graph: torch.fx.GraphModule, inputs: Sequence[Tensor], options: dict[str, Any], **hooks: Any) -> Any:
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode

    known = config.get_config_copy()
    options = {name: value for name, value in options.items() if name in known}
    own = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))  # Inductor changes the graph that it is given
    # Every shape is fixed, but without a `ShapeEnv` Inductor does not use its cache.
    with tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True))):
        return compile_fx(own, list(inputs), config_patches=options, ignore_shape_env=True, **hooks)


class InductorExecutor:
    """A graph compiled for the CPU. It skips torch's wrappers, which take a fifth of a small update, if that is safe.

    The first call goes through the wrappers. They are skipped from then on only if they did nothing: they passed on
    some of the inputs unchanged, and got no result back to copy or to view.
    """

    def __init__(self, graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> None:
        from torch._functorch import config
        from torch._inductor.compile_fx import compile_fx_inner

        compiled: list[Any] = []

        def inner_compile(*args: Any, **kwargs: Any) -> Callable[..., Any]:
            kwargs.pop("get_decomp_fn", None)  # ours have been applied, and the cache can make no key of them
            compiled.append(compile_fx_inner(*args, **kwargs))
            return self._call_compiled

        # The cache of whole results would skip `inner_compile`. Inductor's own, which saves the C++ build, stays on.
        with config.patch(enable_autograd_cache=False):
            hooks = {"inner_compile": inner_compile, "decompositions": _decompositions(graph)}
            self._wrapped = _compile(graph, inputs, _CPU_OPTIONS, **hooks)
        # The compiled code allocates its activations at every update. glibc gives such blocks back to the system, whose
        # page faults then take a third of a large update, until it has seen a larger block freed. This is that block.
        torch.empty(_LARGEST_KEPT_BLOCK, dtype=torch.uint8, device="cpu")
        (self._compiled,) = compiled
        self._kernel = self._compiled.current_callable  # it takes a list of tensors, and empties it
        self._first_calls: list[tuple[Sequence[Tensor], int]] | None = []  # until the first run is over
        self._kernel_inputs: list[int] | None = None

    @property
    def skips_wrappers(self) -> bool:
        """Whether the compiled code is called directly."""
        return self._kernel_inputs is not None

    def bind(self, inputs: Sequence[Tensor]) -> Callable[[int], None]:
        """A function that runs the graph a given number of times on these inputs."""
        return functools.partial(self._run, inputs)

    def _run(self, inputs: Sequence[Tensor], repeats: int) -> None:
        if self._first_calls is not None:
            self._wrapped(*inputs)
            calls, self._first_calls = self._first_calls, None
            indices = {id(tensor): index for index, tensor in enumerate(inputs)}
            if len(calls) == 1:
                given, result_count = calls[0]
                if result_count == 0 and all(id(tensor) in indices for tensor in given):
                    self._kernel_inputs = [indices[id(tensor)] for tensor in given]
            repeats -= 1
        if self._kernel_inputs is None:
            for _ in range(repeats):
                self._wrapped(*inputs)
            return
        kernel, arguments = self._kernel, [inputs[index] for index in self._kernel_inputs]
        with torch.no_grad():
            for _ in range(repeats):
                kernel(arguments.copy())

    def _call_compiled(self, *arguments: Tensor) -> Any:
        """What torch's wrappers call. In the first run it notes the arguments and the number of results."""
        results = self._compiled(list(arguments))
        if self._first_calls is not None:
            self._first_calls.append((arguments, len(results)))
        return results


def _decompositions(graph: torch.fx.GraphModule) -> dict[Any, Callable[..., Any]]:
    """Inductor's decompositions, with faster matrix products and activations. Those take most of an update's time."""
    from torch._inductor.decomposition import select_decomp_table

    usual, aten = select_decomp_table(), torch.ops.aten

    def mm(left: Tensor, right: Tensor) -> Any:
        result = _faster_product(left, right)
        return usual[aten.mm.default](left, right) if result is NotImplemented else result

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
        if scales:
            return usual[aten.addmm.default](bias, left, right, **scales)
        result = _faster_product(left, right, bias)
        return left @ right + bias if result is NotImplemented else result  # the sum joins the activation's loop

    def elu(x: Tensor, *scales: Any) -> Any:
        is_plain = x.dtype == torch.float32 and x.dim() and all(scale == 1 for scale in scales)
        return _fast_elu(x) if is_plain else usual[aten.elu.default](x, *scales)

    def elu_backward(gradient: Tensor, *options: Any) -> Any:
        *scales, is_result, result = options
        if is_result and all(scale == 1 for scale in scales):
            return gradient * (result.clamp(max=0) + 1)
        return usual[aten.elu_backward.default](gradient, *options)

    table: dict[Any, Any] = {**usual, aten.mm.default: mm, aten.addmm.default: addmm, aten.elu.default: elu}
    table[aten.elu_backward.default] = elu_backward
    table[aten.sum.dim_IntList] = _column_sums
    if sum(node.target in ("tanh", torch.tanh) for node in graph.graph.nodes) <= _MAX_FAST_TANHS:
        table[aten.tanh.default] = _fast_tanh
    return table


def _faster_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    """A faster way to `left @ right + bias` than MKL's, or `NotImplemented` for shapes that have none."""
    rows, columns = len(left), right.shape[1]
    if left.dtype != torch.float32 or (bias is not None and bias.shape != (columns,)):
        return NotImplemented
    if len(right) <= _MAX_UNROLLED and rows * columns > _MAX_CACHED_SUM:  # this joins the activation's loop
        terms = [left[:, i, None] * row for i, row in enumerate(_in_memory(right.contiguous()))]
        return functools.reduce(torch.add, terms if bias is None else [bias, *terms])
    if not left.is_contiguous():
        return (right.T @ left.T).T if bias is None and prefers_transposed_product(left, right) else NotImplemented
    if onednn_is_faster(left, right):
        return torch.ops.rlpolicy.onednn_product(left, right, bias)
    if bias is None and prefers_contiguous_copy(rows, right.shape, right.stride()):
        return left @ _in_memory(right.contiguous())
    return NotImplemented


def _fast_tanh(given: Tensor) -> Any:
    """`tanh` of float32 numbers, right to a few roundings, with no call to `exp`."""
    if given.dtype != torch.float32 or not given.dim():
        return NotImplemented
    x = given.clamp(-9, 9)  # the fit has passed 1 there, and tanh has rounded to it
    square = x * x
    above, below = (functools.reduce(lambda total, term: total * square + term, terms) for terms in (_TANH_P, _TANH_Q))
    # Otherwise Inductor repeats the formula for each reader, which is slow to compile.
    return _in_memory((x * above / below).clamp(-1, 1))


def _fast_elu(given: Tensor) -> Tensor:
    """`elu` of float32 numbers, with no call to `exp`: a series for `expm1(x / 16)`, whose argument is then doubled."""
    x = given.clamp(-18, 0) / 16  # `expm1` has rounded to -1 there
    below = x * _EXPM1_SERIES[0]
    for term in _EXPM1_SERIES[1:]:
        below = (below + term) * x
    for _ in range(4):
        below = below * (below + 2)
    return _in_memory(torch.where(given > 0, given, below))


def _column_sums(values: Tensor, dims: Sequence[int] | None, keepdim: bool = False, **options: Any) -> Any:
    """A bias's gradient as a product. Inductor would walk down a tall matrix once for every few columns."""
    is_tall = values.dim() == 2 and values.numel() > _MAX_CACHED_SUM and values.is_contiguous()
    if not (is_tall and list(dims or ()) == [0] and values.dtype == torch.float32) or options.get("dtype"):
        return NotImplemented
    sums = values.new_ones(1, len(values)) @ values
    return sums if keepdim else sums[0]


def _in_memory(tensor: Tensor) -> Tensor:
    """`tensor`, which Inductor must write to memory in this layout."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(tensor, tensor.stride())
