"""Quicker matrix products for the compiled update. They take most of its time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
def quicker_products() -> Iterator[None]:
    """Put these products in Inductor's table of rewrites. Passing it another table would turn its cache off."""
    from torch._inductor.decomposition import select_decomp_table

    table, aten = select_decomp_table(), torch.ops.aten
    own = {operator: table[operator] for operator in (aten.mm.default, aten.addmm.default)}

    def mm(left: Tensor, right: Tensor) -> Any:
        result = _product(left, right)
        return own[aten.mm.default](left, right) if result is NotImplemented else result

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
        result = NotImplemented if scales else _product(left, right, bias)
        return own[aten.addmm.default](bias, left, right, **scales) if result is NotImplemented else result

    table.update({aten.mm.default: mm, aten.addmm.default: addmm})
    try:
        yield
    finally:
        table.update(own)
