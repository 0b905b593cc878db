"""How the update's graph is compiled, for the CPU and for CUDA."""

import os
import shutil
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlpolicy.strategies.capture import CapturedStep, touches_the_host
from rlpolicy.strategies.direct import DirectCalls
from rlpolicy.strategies.rewrites import quicker_operators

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


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor would call is there."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default)) is not None


def missing_tool(device: torch.device) -> str | None:
    """What compiling for `device` lacks, if anything."""
    if device.type == "cpu":
        return None if has_compiler() else "there is no C++ compiler (install g++, or set CXX)"
    if device.type != "cuda":
        return f"it runs on the CPU and on CUDA only, and the device is {device}"
    from torch.utils._triton import has_triton

    if not has_triton():
        return "Triton is not installed, or does not support this GPU"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang", "cl"])):
        return "there is no C compiler, which Triton needs (install gcc, or set CC)"
    return None


def _compile(graph: torch.fx.GraphModule, example_inputs: list[Tensor], options: dict[str, Any]) -> Any:
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx  # slow to import, and only the fused path needs it

    known = config.get_config_copy()
    return compile_fx(graph, example_inputs, config_patches={k: v for k, v in options.items() if k in known})


def compile_graph(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
    """A function of `(repeats, *inputs)` that runs the graph so many times."""
    if device := next((tensor.device for tensor in example_inputs if tensor.is_cuda), None):
        capturable = not touches_the_host(graph)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Lightning gives the same advice
            return CapturedStep(_compile(graph, example_inputs, _CUDA_OPTIONS), device, capturable)
    with quicker_operators():
        return DirectCalls(_compile(graph, example_inputs, _CPU_OPTIONS))
