"""How the update's graph is compiled for the CPU."""

import os
import shutil
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlpolicy.strategies.products import quicker_products

_OPTIONS = {
    "cpp_wrapper": True,  # one C++ call for the whole graph
    "cpp.use_decompose_tanh": True,  # through exp, which is several times faster than the library's tanh
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-add
    "size_asserts": False,  # Dynamo's guards have checked the sizes
    # The rest shorten a cold compile: no pool of workers, no test programs, no header built for one use.
    "compile_threads": 1,
    "cpp.vec_isa_ok": True,
    "cpp_cache_precompile_headers": False,
}


def has_compiler() -> bool:
    """Whether the C++ compiler that Inductor would call is there."""
    default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    return shutil.which(os.environ.get("CXX", default)) is not None


def compile_graph(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
    """A function of `(repeats, *inputs)` that runs the graph so many times."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx  # slow to import, and only the fused path needs it

    known = config.get_config_copy()
    options = {name: value for name, value in _OPTIONS.items() if name in known}
    with quicker_products():
        compiled: Any = compile_fx(graph, example_inputs, config_patches=options)

    def run(repeats: int, *inputs: Tensor) -> Any:
        for _ in range(repeats - 1):
            compiled(*inputs)
        return compiled(*inputs)

    return run
