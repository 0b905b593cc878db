"""Compiling the update's graph with Inductor, for the CPU and for CUDA.

Every private call to Inductor is here, and nothing of it is patched. Where another version of torch differs,
`compile_graph` raises `NotCompiled`.
"""

import copy
import functools
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlpolicy.errors import summarize
from rlpolicy.garbage import gc_paused
from rlpolicy.strategies.capture import captured
from rlpolicy.strategies.products import gains_from_a_copy, onednn_is_quicker, onednn_product

_CPU_OPTIONS = {
    "cpp_wrapper": True,  # one C++ call for the whole graph
    "pattern_matcher": False,  # its patterns are for large models, and one would undo a rewrite of ours
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add
    "size_asserts": False,  # Dynamo's guards have checked the sizes
    # The rest shorten a cold compile: no pool of workers, no test programs, no header built for one use, and no
    # tables for a debugger.
    "aot_inductor.enable_line_tables": False,
    "compile_threads": 1,
    "cpp.vec_isa_ok": True,
    "cpp_cache_precompile_headers": False,
}
_CUDA_OPTIONS = {
    "size_asserts": False,
    "compile_threads": 1,
    "online_softmax": False,  # meant for long rows; on short ones it gives way, with a warning
    # Kernels that are chosen by a clock take longer to compile, and may round differently from run to run.
    "deterministic": True,
    "shape_padding": False,
    "triton.autotune_pointwise": False,
}
# tanh(x) ≈ x·P(x²) / Q(x²), highest power first: a minimax fit on [0, 8], whose relative error there is 2e-8.
_TANH_P = (2.36892442e-11, -1.4773891e-08, 9.90202208e-06, 0.0029884588, 0.129816641, 1.0)
_TANH_Q = (0.000237559515, 0.0240386234, 0.463149859, 1.0)
_MAX_QUICK_TANHS = 24  # each takes most of a second to compile, and an unrolled memory has dozens

# An operator of our own, because Inductor lowers oneDNN's linear only for weights that never change.
_LIBRARY = torch.library.Library("rlpolicy", "FRAGMENT")
_LIBRARY.define("onednn_product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_LIBRARY.impl("onednn_product", onednn_product, "CPU")
_LIBRARY.impl("onednn_product", lambda left, right, bias: left.new_empty(len(left), right.shape[1]), "Meta")


class NotCompiled(Exception):
    """Inductor could not build a graph. Nothing was run."""


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor would call is there."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default)) is not None


def missing_tool(device: torch.device) -> str | None:
    """What compiling for the CPU or for CUDA lacks, if anything."""
    if device.type == "cpu":
        return None if has_compiler() else "there is no C++ compiler (install g++, or set CXX)"
    from torch.utils._triton import has_triton

    if not has_triton():
        return "Triton is not installed, or does not support this GPU"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang", "cl"])):
        return "there is no C compiler, which Triton needs (install gcc, or set CC)"
    return None


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> Any:
    """What runs the compiled graph: its `bind(inputs)` gives a function of the number of repeats."""
    try:
        with gc_paused(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Lightning gives the same advice
            if device := next((tensor.device for tensor in inputs if tensor.is_cuda), None):
                return captured(_compile(graph, inputs, _CUDA_OPTIONS), graph, device)
            return CompiledOnCPU(graph, inputs)
    except Exception as error:
        raise NotCompiled(f"torch {torch.__version__} could not compile the update: {summarize(error)}") from error


def _compile(graph: torch.fx.GraphModule, inputs: Sequence[Tensor], options: dict[str, Any], **hooks: Any) -> Any:
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx  # slow to import, and only the fused path needs it
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    known = config.get_config_copy()
    patches = {name: value for name, value in options.items() if name in known}
    own = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))  # Inductor changes the graph that it is given
    # Every shape is fixed, but without a `ShapeEnv` Inductor does not use its cache.
    with tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True))):
        return compile_fx(own, list(inputs), config_patches=patches, ignore_shape_env=True, **hooks)


class CompiledOnCPU:
    """A compiled graph, called without torch's wrappers where that is safe. They take a fifth of a small update.

    The first call goes through the wrappers and watches them. They are left out from then on only if they did
    nothing: they passed on some of the inputs themselves, and got no result back to copy or to view.

    Attributes:
        is_direct: Whether the wrappers are left out.
    """

    def __init__(self, graph: torch.fx.GraphModule, inputs: Sequence[Tensor]) -> None:
        from torch._functorch import config
        from torch._inductor.compile_fx import compile_fx_inner

        self.is_direct = False
        self._kernels: list[Any] = []
        self._places: list[int] | None = None

        def keeping(*args: Any, **kwargs: Any) -> Any:
            kwargs.pop("get_decomp_fn", None)  # ours have been applied, and the cache can make no key of them
            self._kernels.append(compile_fx_inner(*args, **kwargs))
            return self._kernels[-1]

        # The cache of whole results would skip `keeping`. Inductor's own, which saves the C++ build, stays on.
        with config.patch(enable_autograd_cache=False):
            self._wrapped = _compile(
                graph, inputs, _CPU_OPTIONS, inner_compile=keeping, decompositions=_rewrites(graph)
            )
        (self._kernel,) = self._kernels
        self._inner = self._kernel.current_callable

    def _watch(self, inputs: Sequence[Tensor]) -> None:
        calls, places = [], {id(tensor): place for place, tensor in enumerate(inputs)}

        def noting(arguments: list[Any]) -> Any:
            taken = [places.get(id(argument), -1) for argument in arguments]  # the call empties the list
            results = self._inner(arguments)
            calls.append((taken, len(results)))
            return results

        self._kernel.current_callable = noting
        try:
            self._wrapped(*inputs)
        finally:
            self._kernel.current_callable = self._inner
        self.is_direct = len(calls) == 1 and -1 not in calls[0][0] and not calls[0][1]
        self._places = calls[0][0] if self.is_direct else []

    def bind(self, inputs: Sequence[Tensor]) -> Callable[[int], None]:
        """A function that runs the graph so many times on these inputs."""
        return functools.partial(self._run, inputs)

    def _run(self, inputs: Sequence[Tensor], repeats: int) -> None:
        if self._places is None:
            self._watch(inputs)
            repeats -= 1
        if not self.is_direct:
            for _ in range(repeats):
                self._wrapped(*inputs)
            return
        inner, arguments = self._inner, [inputs[place] for place in self._places or ()]
        with torch.no_grad():
            for _ in range(repeats):
                inner(arguments.copy())


def _rewrites(graph: torch.fx.GraphModule) -> dict[Any, Callable[..., Any]]:
    """Inductor's decompositions, with quicker products and a quicker tanh. They take most of an update's time."""
    from torch._inductor.decomposition import select_decomp_table

    usual, aten = select_decomp_table(), torch.ops.aten

    def mm(left: Tensor, right: Tensor) -> Any:
        result = _product(left, right)
        return usual[aten.mm.default](left, right) if result is NotImplemented else result

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
        if scales:
            return usual[aten.addmm.default](bias, left, right, **scales)
        result = _product(left, right, bias)
        return left @ right + bias if result is NotImplemented else result  # the sum joins the activation's loop

    table: dict[Any, Any] = {**usual, aten.mm.default: mm, aten.addmm.default: addmm}
    if sum(node.target in ("tanh", torch.tanh) for node in graph.graph.nodes) <= _MAX_QUICK_TANHS:
        table[aten.tanh.default] = _tanh
    return table


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    """A quicker way to `left @ right + bias` than MKL's, for the shapes that have one."""
    rows, columns = len(left), right.shape[1]
    if left.dtype != torch.float32 or (bias is not None and bias.shape != (columns,)):
        return NotImplemented
    if not left.is_contiguous():
        # A first layer's weight gradient: a thin result is up to five times slower than its transpose.
        return (right.T @ left.T).T if bias is None and columns <= 24 < rows else NotImplemented
    if onednn_is_quicker(left, right):
        return torch.ops.rlpolicy.onednn_product(left, right, bias)
    if bias is None and gains_from_a_copy(rows, right.shape, right.stride()):
        return left @ _stored(right.contiguous())
    return NotImplemented


def _stored(tensor: Tensor) -> Tensor:
    """`tensor`, which the compiler must write to memory, in this layout."""
    from torch._inductor.inductor_prims import force_stride_order

    return force_stride_order(tensor, tensor.stride())


def _tanh(given: Tensor) -> Any:
    """`tanh` of float32 numbers, to a few roundings, with no call to `exp`."""
    if given.dtype != torch.float32 or not given.dim():
        return NotImplemented
    x = given.clamp(-9, 9)  # the fit has passed 1 there, and tanh has rounded to it
    square = x * x
    above, below = (functools.reduce(lambda total, term: total * square + term, terms) for terms in (_TANH_P, _TANH_Q))
    # Else the compiler writes the formula out again for each reader, which takes long.
    return _stored((x * above / below).clamp(-1, 1))
