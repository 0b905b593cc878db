"""Quicker matrix products and a quicker tanh for the compiled update on the CPU. They take most of its time."""

import functools
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

# An operator of our own, because Inductor lowers oneDNN's linear only for weights that never change.
_LIBRARY = torch.library.Library("rlpolicy", "FRAGMENT")
_LIBRARY.define("onednn_product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_LIBRARY.impl(
    "onednn_product",
    lambda left, right, bias: torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], ""),
    "CPU",
)
_LIBRARY.impl("onednn_product", lambda left, right, bias: left.new_empty(len(left), right.shape[1]), "Meta")

# tanh(x) ≈ x·P(x²) / Q(x²), highest power first: a minimax fit on [0, 8], whose relative error there is 2e-8.
_TANH_P = (2.36892442e-11, -1.4773891e-08, 9.90202208e-06, 0.0029884588, 0.129816641, 1.0)
_TANH_Q = (0.000237559515, 0.0240386234, 0.463149859, 1.0)


def _tanh_in_cpp() -> str:
    """A C++ function for `tanh` of a vector of float32 numbers, to a few roundings, with no call to `exp`.

    As tensor code, the compiler would write it out again for each reader, and take minutes over an LSTM.
    """

    def polynomial(terms: tuple[float, ...]) -> str:
        return functools.reduce("({} * square + {})".format, [f"V({term}f)" for term in terms])

    def within(x: str, limit: int) -> str:
        return f"at::vec::clamp_max(at::vec::clamp_min({x}, V(-{limit}.0f)), V({limit}.0f))"  # these keep a NaN

    # The fit has passed 1 at 9, and tanh has rounded to it.
    start = f"using V = decltype(given); V x = {within('given', 9)}, square = x * x;"
    return f"[](auto given) {{ {start} return {within(f'x * {polynomial(_TANH_P)} / {polynomial(_TANH_Q)}', 1)}; }}"


def _onednn_is_quicker() -> bool:
    """MKL leaves AVX-512 unused on AMD processors. oneDNN uses it, but without it is a seventh slower than MKL."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() != "AVX2"


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    """A quicker way to `left @ right + bias` than MKL's, for the shapes that have one."""
    (rows, inner), columns = left.shape, right.shape[1]
    if not left.is_cpu or left.dtype != torch.float32 or (bias is not None and bias.shape != (columns,)):
        return NotImplemented
    if not left.is_contiguous():
        # A first layer's weight gradient: a thin result is up to five times slower than its transpose.
        return (right.T @ left.T).T if bias is None and columns <= 24 < rows else NotImplemented
    if rows * inner * columns >= 2**21 and _onednn_is_quicker():
        return torch.ops.rlpolicy.onednn_product(left, right, bias)
    return NotImplemented


@contextmanager
def quicker_operators() -> Iterator[None]:
    """Put these in Inductor's own tables for a while. Passing it another table would turn its cache off."""
    from torch._inductor.codegen.cpp import CppVecOverrides
    from torch._inductor.decomposition import select_decomp_table

    table, aten = select_decomp_table(), torch.ops.aten
    before, usual_tanh, quick_tanh = dict(table), CppVecOverrides.tanh, _tanh_in_cpp()

    def mm(left: Tensor, right: Tensor) -> Any:
        result = _product(left, right)
        return before[aten.mm.default](left, right) if result is NotImplemented else result

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
        if scales:
            return before[aten.addmm.default](bias, left, right, **scales)
        result = _product(left, right, bias)
        return left @ right + bias if result is NotImplemented else result  # the sum joins the activation's loop

    def tanh(vector: Any) -> Any:
        return f"{quick_tanh}({vector})" if vector.dtype == torch.float32 else usual_tanh(vector)

    # The cache's key leaves these out, so it would hand back a graph that another version rewrote.
    tag = torch.compiler.config.cache_key_tag + hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    with (
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        mock.patch.dict(table, {aten.mm.default: mm, aten.addmm.default: addmm}),
        mock.patch.object(CppVecOverrides, "tanh", staticmethod(tanh)),
    ):
        yield
