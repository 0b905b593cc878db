"""Quicker ways to some matrix products on the CPU, for both fast paths."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

_MIN_MULTIPLICATIONS = 2**21  # a call of oneDNN costs as much as a small product
_MAX_COPIED_WEIGHTS = 2**15


def gains_from_a_copy(rows: int, shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether so many rows are multiplied sooner by a contiguous copy of a matrix, such as transposed weights."""
    return strides[1] != 1 and min(rows, *shape) >= 8 and shape[0] * shape[1] <= _MAX_COPIED_WEIGHTS


@functools.cache
def _mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD processors. Elsewhere it is as quick as oneDNN, or quicker."""
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))


def onednn_is_quicker(left: Tensor, right: Tensor) -> bool:
    """Whether `onednn_product` is the quicker way to `left @ right`."""
    is_large = left.numel() * right.shape[1] >= _MIN_MULTIPLICATIONS
    return is_large and left.is_cpu and left.dtype == torch.float32 and left.is_contiguous() and _mkl_is_slow()


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`left @ right + bias`."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], "")
