"""The fastest way to run each of torch's operators on CPU tensors whose memory is fixed.

On small tensors a call costs more than its arithmetic, and a numpy call costs a third of a torch call. So a kernel here
returns numpy calls on views of the same memory, or `None` where it does not apply. A kernel is only ever a shortcut:
all else runs through torch. The choice depends on shapes and types alone, so that a seed gives one result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tag, Tensor

from rlpolicy.networks.layers import fast_elu_, has_fast_elu

aten = torch.ops.aten

Call = Callable[[], Any]
Kernel = Callable[..., list[Call] | None]

_MAX_ELEMENTS = 2**16  # past this torch's own loops are as fast, and may use several threads
_MAX_IN_PASSES = 2**14  # the limit where torch makes one pass over the memory, and numpy several
_MAX_PRODUCT = 2**18  # multiplications; past this numpy's BLAS starts threads that torch cannot limit
_MAX_DOT = 10_000  # likewise
_MAX_BLOCKS, _MIN_BLOCK_ROWS = 8, 16
_MIN_ONEDNN_PRODUCT = 2**21  # multiplications; a call of oneDNN costs as much as a small product
_MAX_COPIED_WEIGHTS = 2**15
_TYPES: dict[torch.dtype, Any] = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.int64: np.int64,
    torch.int32: np.int32,
    torch.int8: np.int8,
    torch.uint8: np.uint8,
    torch.bool: np.bool_,
}
# Besides those that are pointwise, these have an `out=` form that writes nothing but the result.
_WRITE_OUT = {
    *(aten.mm, aten.addmm, aten.bmm, aten.sum, aten.mean, aten.cat, aten.stack, aten.index_select, aten.gather),
    *(aten._log_softmax, aten._log_softmax_backward_data, aten._softmax, aten.argmax, aten.linalg_vector_norm),
}
_WRITE_THREE = {aten.native_layer_norm.default, aten.native_layer_norm_backward.default}  # as `out0`, `out1` and `out2`
_KERNELS: dict[Any, Kernel] = {}


def leaves(value: Any, kind: Any) -> Iterator[Any]:
    """Each instance of `kind` in an operator's argument or result, which may be nested lists."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, kind)


def calls_for(operator: Any, arguments: dict[str, Any], results: Sequence[Tensor | None]) -> list[Call]:
    """Calls that do what `operator` does, and leave the tensors that it returns in `results`."""
    if kernel := _KERNELS.get(operator):
        out = arguments["self"] if results[0] is None else results[0]
        tensors = [out, *leaves(tuple(arguments.values()), Tensor)]
        if all(x.dtype in _TYPES and x.numel() for x in tensors) and (calls := kernel(out, *arguments.values())):
            return calls
    if len(results) == 1 and results[0] is not None and (found := _out_overload(operator)):
        overload, out_name = found
        return [partial(overload, **arguments, **{out_name: results[0]})]
    if operator in _WRITE_THREE and all(result is not None for result in results):
        outs = {f"out{index}": result for index, result in enumerate(results)}
        return [partial(operator.overloadpacket.out._op, *arguments.values(), **outs)]

    def call_and_copy() -> None:
        for result, value in zip(results, leaves(operator._op(**arguments), Tensor | None), strict=True):
            if result is not None:
                result.copy_(value)

    return [call_and_copy if any(result is not None for result in results) else partial(operator._op, **arguments)]


def _out_overload(operator: Any) -> tuple[Callable[..., Any], str] | None:
    """The overload that writes `operator`'s result into a given tensor, and the name of that argument."""
    if operator.overloadpacket not in _WRITE_OUT and Tag.pointwise not in operator.tags:
        return None
    wanted = [(each.name, str(each.type)) for each in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        *given, last = overload._schema.arguments
        if last.is_out and [(each.name, str(each.type)) for each in given] == wanted:
            return overload._op, last.name
    return None


def _kernel(*operators: Any) -> Callable[[Kernel], Kernel]:
    """Register a function of the result's tensor and of the operator's arguments, in their order."""

    def register(kernel: Kernel) -> Kernel:
        _KERNELS.update(dict.fromkeys(operators, kernel))
        return kernel

    return register


def _array(value: Any, dtype: torch.dtype) -> np.ndarray:
    """A view of a tensor, or a Python number in `dtype`."""
    return value.numpy() if isinstance(value, Tensor) else torch.full((), value, dtype=dtype).numpy()


def _operand(value: Any, dtype: torch.dtype) -> np.ndarray:
    """An argument of a ufunc. A single number, even an expanded one, is fastest as an array with no axes."""
    array = _array(value, dtype)
    if array.ndim and not any(array.strides):
        return array[(slice(1),) * array.ndim].reshape(())
    return array


def _fits(value: Any, dtype: torch.dtype) -> bool:
    """Whether `value` is a tensor, or a number that keeps its meaning in `dtype`."""
    if isinstance(value, Tensor | bool):
        return True
    if dtype.is_floating_point:
        return isinstance(value, int | float) and not torch.finfo(dtype).max < abs(value) < np.inf
    return isinstance(value, int) and dtype != torch.bool and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def _apply(ufunc: Any, out: Tensor, *operands: Any, dtype: torch.dtype | None = None) -> list[Call] | None:
    """`out = ufunc(*operands)`, computed in `dtype`, which is the result's unless it is given."""
    dtype = dtype or out.dtype
    if out.numel() > _MAX_ELEMENTS or not all(_fits(x, dtype) for x in operands):
        return None
    arrays, casts = [_operand(x, dtype) for x in operands], list[Call]()
    for place, array in enumerate(arrays):
        if array.dtype != _TYPES[dtype]:  # numpy promotes types by other rules
            arrays[place] = np.empty(array.shape, _TYPES[dtype])
            casts.append(partial(arrays[place].__setitem__, ..., array))
    if ufunc in (np.maximum, np.minimum):  # these take their result only by name
        return [*casts, partial(ufunc, *arrays, out=out.numpy())]
    return [*casts, partial(ufunc, *arrays, out.numpy())]


def _chain(*parts: list[Call] | None) -> list[Call] | None:
    """The calls of several kernels in a row, or `None` if one of them does not apply."""
    return None if None in parts else [call for part in parts for call in part or ()]


# Arithmetic and logic.


def _arithmetic(ufunc: Any, out: Tensor, *operands: Any) -> list[Call] | None:
    return None if out.dtype == torch.bool else _apply(ufunc, out, *operands)


def _sum_or_difference(ufunc: Any, out: Tensor, left: Any, right: Any, alpha: Any) -> list[Call] | None:
    return _arithmetic(ufunc, out, left, right) if alpha == 1 else None


def _comparison(ufunc: Any, out: Tensor, left: Tensor, right: Any) -> list[Call] | None:
    return _apply(ufunc, out, left, right, dtype=torch.result_type(left, right))


def _register(kernel: Kernel, overloads: Sequence[str], **ufuncs: Any) -> None:
    for name, ufunc in ufuncs.items():
        _kernel(*(getattr(getattr(aten, name), overload) for overload in overloads))(partial(kernel, ufunc))


_PLAIN, _TENSOR_OR_SCALAR = ["default"], ["Tensor", "Scalar"]
_register(_arithmetic, _PLAIN, neg=np.negative, abs=np.absolute, reciprocal=np.reciprocal, sqrt=np.sqrt, tanh=np.tanh)
_register(_arithmetic, _PLAIN, exp=np.exp, expm1=np.expm1, log=np.log, log1p=np.log1p)
_register(_arithmetic, _PLAIN, minimum=np.minimum, maximum=np.maximum)
_register(_arithmetic, _TENSOR_OR_SCALAR, mul=np.multiply, div=np.divide)
_register(_sum_or_difference, _TENSOR_OR_SCALAR, add=np.add, sub=np.subtract)
_register(_comparison, _TENSOR_OR_SCALAR, eq=np.equal, lt=np.less, gt=np.greater)
_register(_comparison, _TENSOR_OR_SCALAR, ne=np.not_equal, le=np.less_equal, ge=np.greater_equal)
_register(_apply, _TENSOR_OR_SCALAR, bitwise_and=np.bitwise_and, bitwise_or=np.bitwise_or)
_register(_apply, _PLAIN, bitwise_not=np.invert, logical_and=np.logical_and)


def _in_place(kernel: Kernel, out: Tensor, left: Tensor, right: Any, *rest: Any) -> list[Call] | None:
    """torch computes in the wider of the two types, so the kernel applies only if that is the result's."""
    if torch.result_type(left, right) != out.dtype:
        return None
    return kernel(out, left, right, *rest)


for _name in ("add", "sub", "mul", "div"):
    _KERNELS[getattr(aten, f"{_name}_").Tensor] = partial(_in_place, _KERNELS[getattr(aten, _name).Tensor])


@_kernel(aten.rsub.Scalar)
def _subtracted_from(out: Tensor, right: Tensor, left: Any, alpha: Any) -> list[Call] | None:
    return _sum_or_difference(np.subtract, out, left, right, alpha)


@_kernel(aten.remainder.Scalar)
def _remainder(out: Tensor, values: Tensor, divisor: Any) -> list[Call] | None:
    return _apply(np.remainder, out, values, divisor) if out.dtype == torch.int64 and divisor > 0 else None


@_kernel(aten.pow.Tensor_Scalar)
def _power(out: Tensor, base: Tensor, exponent: Any) -> list[Call] | None:
    if exponent == 1:
        return _clone(out, base)
    return _arithmetic(np.multiply, out, base, base) if exponent == 2 else None


@_kernel(aten.clamp.default, aten.clamp.Tensor)
def _clamp(out: Tensor, values: Tensor, low: Any, high: Any) -> list[Call] | None:
    if out.numel() > _MAX_IN_PASSES // 8:  # against one number, numpy's loop is slow
        return None
    if low is None or high is None:
        return _arithmetic(np.minimum if low is None else np.maximum, out, values, high if low is None else low)
    return _chain(_arithmetic(np.maximum, out, values, low), _arithmetic(np.minimum, out, out, high))


@_kernel(aten.lerp_.Tensor)
def _lerp(out: Tensor, _: Tensor, end: Tensor, weight: Tensor) -> list[Call] | None:
    if out.numel() > _MAX_IN_PASSES:
        return [partial(out.lerp_, end, weight)]
    way = torch.empty_like(out)
    return _chain(
        _apply(np.subtract, way, end, out), _apply(np.multiply, way, way, weight), _apply(np.add, out, out, way)
    )


# Activations and their gradients.


@_kernel(aten.relu.default)
def _relu(out: Tensor, values: Tensor) -> list[Call] | None:
    if out.numel() > _MAX_IN_PASSES:
        return [partial(torch.clamp_min, values, 0, out=out)]
    return _arithmetic(np.maximum, out, values, torch.zeros_like(out))  # against one number, numpy's loop is slow


@_kernel(aten.elu_.default)
def _elu(out: Tensor, _: Tensor, *scales: Any) -> list[Call] | None:
    return [partial(fast_elu_, out)] if scales == (1, 1, 1) and has_fast_elu(out) else None


@_kernel(aten.elu_backward.default)
def _elu_backward(out: Tensor, *arguments: Any) -> list[Call]:
    return [partial(aten.elu_backward.grad_input._op, *arguments, grad_input=out)]


@_kernel(aten.sigmoid.default)
def _sigmoid(out: Tensor, values: Tensor) -> list[Call] | None:
    if out.numel() > _MAX_IN_PASSES // 4:
        return None
    denominator = _apply(np.negative, out, values), _apply(np.exp, out, out), _apply(np.add, out, out, 1)
    return _chain(*denominator, _apply(np.divide, out, 1, out))


@_kernel(aten.sigmoid_backward.default)
def _sigmoid_backward(out: Tensor, gradient: Tensor, result: Tensor) -> list[Call] | None:
    if out.numel() > _MAX_IN_PASSES:
        return None
    slope = _apply(np.subtract, out, 1, result), _apply(np.multiply, out, out, result)
    return _chain(*slope, _apply(np.multiply, out, out, gradient))


@_kernel(aten.tanh_backward.default)
def _tanh_backward(out: Tensor, gradient: Tensor, result: Tensor) -> list[Call] | None:
    if out.numel() > _MAX_IN_PASSES:
        return None
    slope = _apply(np.multiply, out, result, result), _apply(np.subtract, out, 1, out)
    return _chain(*slope, _apply(np.multiply, out, out, gradient))


@_kernel(aten._log_softmax_backward_data.default)
def _log_softmax_backward(out: Tensor, gradient: Tensor, result: Tensor, dim: int, dtype: Any) -> list[Call] | None:
    if not out.dim() or out.numel() > _MAX_ELEMENTS:
        return None
    totals = torch.empty_like(out.narrow(dim, 0, 1), memory_format=torch.contiguous_format)
    shares = _sum(totals, gradient, [dim], True, None), _apply(np.exp, out, result)
    return _chain(*shares, _apply(np.multiply, out, out, totals), _apply(np.subtract, out, gradient, out))


# Copying and choosing.


def _copy_call(out: Tensor, source: Tensor) -> Call:
    if out.numel() > _MAX_ELEMENTS:
        return partial(out.copy_, source)
    return partial(out.numpy().__setitem__, ..., _operand(source, out.dtype))


@_kernel(aten.copy_.default, aten.fill_.Tensor)
def _copy(out: Tensor, _: Tensor, source: Tensor, *options: Any) -> list[Call]:
    return [_copy_call(out, source)]


@_kernel(aten.clone.default, aten._to_copy.default)
def _clone(out: Tensor, source: Tensor, *options: Any) -> list[Call]:
    return [_copy_call(out, source)]


@_kernel(aten.cat.default)
def _cat(out: Tensor, parts: Sequence[Tensor], dim: int) -> list[Call] | None:
    places = out.split([part.shape[dim] for part in parts], dim)
    return list(map(_copy_call, places, parts))


@_kernel(aten.stack.default)
def _stack(out: Tensor, parts: Sequence[Tensor], dim: int) -> list[Call] | None:
    return list(map(_copy_call, out.unbind(dim), parts))


@_kernel(aten.where.self)
def _where(out: Tensor, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> list[Call] | None:
    if condition.numel() == 1:
        flag, yes, no = condition.numpy(), _copy_call(out, chosen), _copy_call(out, otherwise)
        return [lambda: yes() if flag else no()]
    if out.numel() > _MAX_ELEMENTS or not chosen.dtype == otherwise.dtype == out.dtype:
        return None
    overwrite = partial(np.copyto, out.numpy(), _operand(chosen, out.dtype), "no", condition.numpy())
    return [_copy_call(out, otherwise), overwrite]


@_kernel(aten.masked_fill_.Scalar)
def _masked_fill(out: Tensor, _: Tensor, mask: Tensor, value: Any) -> list[Call] | None:
    if out.numel() > _MAX_ELEMENTS or not _fits(value, out.dtype):
        return None
    return [partial(np.copyto, out.numpy(), _array(value, out.dtype), "no", mask.numpy())]


@_kernel(aten.slice_backward.default)
def _slice_backward(out: Tensor, gradient: Tensor, sizes: Any, *where: int) -> list[Call] | None:
    return [partial(out.numpy().fill, 0), _copy_call(aten.slice(out, *where), gradient)]


@_kernel(aten.select_backward.default)
def _select_backward(out: Tensor, gradient: Tensor, sizes: Any, dim: int, index: int) -> list[Call] | None:
    return [partial(out.numpy().fill, 0), _copy_call(out.select(dim, index), gradient)]


# Indexing.


def _check_not_negative(indices: np.ndarray) -> None:
    """numpy would count such an index from the end."""
    if indices[indices.argmin()] < 0:
        raise IndexError(f"index {indices.min()} is out of range")


@_kernel(aten.index_select.default)
def _index_select(out: Tensor, source: Tensor, dim: int, index: Tensor) -> list[Call] | None:
    if out.numel() > _MAX_ELEMENTS or index.dim() != 1 or not (source.dim() and source.is_contiguous()):
        return None
    return [partial(_check_not_negative, index.numpy()), partial(source.numpy().take, index.numpy(), dim, out.numpy())]


@_kernel(aten.index_copy_.default)
def _index_copy(out: Tensor, _: Tensor, dim: int, index: Tensor, source: Tensor) -> list[Call] | None:
    if dim or index.shape != (1,) or not out.dim():
        return None
    return [
        partial(_check_not_negative, index.numpy()),
        partial(out.numpy().__setitem__, index.numpy(), source.numpy()),
    ]


def _flat_indices(index: Tensor, dim: int, indexed: Tensor) -> Callable[[], Any] | None:
    """A function that turns `index`, which is along `dim`, into indices of the flattened `indexed`."""
    if index.numel() > _MAX_IN_PASSES // 8 or not (index.dim() == indexed.dim() > 0 and indexed.is_contiguous()):
        return None
    grid = list(np.indices(tuple(index.shape)))
    grid[dim] = index.numpy()
    return partial(np.ravel_multi_index, tuple(grid), tuple(indexed.shape))


@_kernel(aten.gather.default)
def _gather(out: Tensor, source: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> list[Call] | None:
    places, take, result = _flat_indices(index, dim, source), source.numpy().take, out.numpy()
    return None if places is None else [lambda: take(places(), None, result, "clip")]


@_kernel(aten.scatter_add.default)
def _scatter_add(out: Tensor, start: Tensor, dim: int, index: Tensor, values: Tensor) -> list[Call] | None:
    if (places := _flat_indices(index, dim, out)) is None or values.shape != index.shape or out.dtype == torch.bool:
        return None
    totals, added = out.numpy().reshape(-1), values.numpy()
    return [_copy_call(out, start), lambda: np.add.at(totals, places().ravel(), added.ravel())]


@_kernel(aten.index.Tensor)
def _index(out: Tensor, source: Tensor, indices: Sequence[Tensor | None]) -> list[Call] | None:
    if len(indices) > 1 or indices[0] is None or out.numel() > _MAX_ELEMENTS or not source.is_contiguous():
        return None
    return [partial(source.numpy().take, indices[0].numpy(), 0, out.numpy())]


# Reductions.


@_kernel(aten.dot.default)
def _dot(out: Tensor, left: Tensor, right: Tensor) -> list[Call]:
    if len(left) > _MAX_DOT or not out.is_floating_point():
        return [partial(torch.dot, left, right, out=out)]
    return [partial(left.numpy()[None].dot, right.numpy(), out.numpy()[None])]


@_kernel(aten._log_softmax.default)
def _log_softmax(out: Tensor, logits: Tensor, dim: int, half_to_float: bool) -> list[Call] | None:
    """numpy and torch have a fixed cost for each row, so short rows are transposed into columns."""
    if out.dim() < 2 or dim % out.dim() != out.dim() - 1 or out.shape[-1] > 32 or out.numel() > _MAX_IN_PASSES:
        return None
    logits, out = logits.movedim(-1, 0), out.movedim(-1, 0)
    shifted, powers = (torch.empty(out.shape, dtype=out.dtype) for _ in range(2))
    total = torch.empty(out.shape[1:], dtype=out.dtype)
    largest = partial(np.maximum.reduce, shifted.numpy(), 0, None, total.numpy())
    shifting = _chain([_copy_call(shifted, logits), largest], _apply(np.subtract, shifted, shifted, total))
    summing = _apply(np.exp, powers, shifted), _sum(total, powers, [0], False, None), _apply(np.log, total, total)
    return _chain(shifting, *summing, _apply(np.subtract, out, shifted, total))


@_kernel(aten.argmax.default)
def _argmax(out: Tensor, values: Tensor, dim: int | None, keepdim: bool) -> list[Call] | None:
    if dim is None or not values.dim() or values.numel() > _MAX_ELEMENTS:
        return None
    return [partial(values.numpy().argmax, dim, out.numpy(), keepdims=keepdim)]


@_kernel(aten.cumsum.default)
def _cumulative_sum(out: Tensor, values: Tensor, dim: int, dtype: Any) -> list[Call] | None:
    if out.dtype != torch.int64 or not out.dim() or out.numel() > _MAX_ELEMENTS:  # torch sums floats more exactly
        return None
    return [partial(np.add.accumulate, values.numpy(), dim, np.int64, out.numpy())]


@_kernel(aten.sum.default)
def _sum_of_all(out: Tensor, values: Tensor, dtype: Any) -> list[Call] | None:
    return _sum(out, values, None, False, dtype)


@_kernel(aten.sum.dim_IntList)
def _sum(out: Tensor, values: Tensor, dims: Sequence[int] | None, keepdim: bool, dtype: Any) -> list[Call] | None:
    if values.numel() > _MAX_IN_PASSES or not values.dim() or out.dtype == torch.bool:
        return None
    axes = tuple(sorted(dim % values.dim() for dim in dims or range(values.dim())))
    is_dense = values.is_contiguous() and out.is_contiguous()
    if values.dtype == out.dtype and out.is_floating_point() and is_dense and values.numel() <= _MAX_DOT:
        # A product with ones is several times faster than numpy's sum along an axis.
        ones = np.ones(values.numel() // out.numel(), _TYPES[out.dtype])
        if axes == tuple(range(len(axes))):
            return [partial(ones.dot, values.numpy().reshape(len(ones), -1), out.numpy().reshape(-1))]
        if axes == tuple(range(values.dim() - len(axes), values.dim())):
            return [partial(values.numpy().reshape(-1, len(ones)).dot, ones, out.numpy().reshape(-1))]
    return [partial(np.add.reduce, values.numpy(), axes, _TYPES[out.dtype], out.numpy(), keepdim)]


# Matrix products. The compiled path uses the first of these too.


def prefers_contiguous_copy(rows: int, shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a product of `rows` rows with a matrix, such as transposed weights, is faster from a contiguous copy."""
    return strides[1] != 1 and min(rows, *shape) >= 8 and shape[0] * shape[1] <= _MAX_COPIED_WEIGHTS


def prefers_transposed_product(left: Tensor, right: Tensor) -> bool:
    """Whether `left @ right` is thin, as a first layer's weight gradient is, and so faster transposed."""
    return not left.is_contiguous() and right.shape[1] <= 24 < len(left)


@cache
def _mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD processors. Elsewhere it is as fast as oneDNN, or faster."""
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))


def onednn_is_faster(left: Tensor, right: Tensor) -> bool:
    """Whether `onednn_product` is the faster way to `left @ right`."""
    is_large = left.numel() * right.shape[1] >= _MIN_ONEDNN_PRODUCT
    return is_large and left.is_cpu and left.dtype == torch.float32 and left.is_contiguous() and _mkl_is_slow()


def onednn_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """`left @ right + bias`."""
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, bias, "none", [], "")


def _blocks_for_numpy(rows: int, inner: int, columns: int) -> int | None:
    """Into how many blocks of rows a matrix product must be cut to run in numpy, if it is to run there."""
    if inner < 2:  # BLAS skips a lone factor of 0, and with it a NaN
        return None
    fewest = math.ceil(rows * inner * columns / _MAX_PRODUCT)
    counts = (count for count in range(fewest, _MAX_BLOCKS + 1) if not rows % count)
    return next((count for count in counts if count == 1 or rows // count >= _MIN_BLOCK_ROWS), None)


@_kernel(aten.mm.default)
def _product(out: Tensor, left: Tensor, right: Tensor) -> list[Call] | None:
    if onednn_is_faster(left, right):
        return [lambda: out.copy_(onednn_product(left, right, None))]
    if left.shape[1] == 1 and out.numel() <= _MAX_IN_PASSES and (calls := _arithmetic(np.multiply, out, left, right)):
        return calls
    is_dense = out.is_contiguous() and all(x.is_contiguous() or x.T.is_contiguous() for x in (left, right))
    blocks = _blocks_for_numpy(len(left), *right.shape)
    if not blocks and prefers_transposed_product(left, right):
        transposed = out.new_empty(out.T.shape)
        return [partial(torch.mm, right.T, left.T, out=transposed), _copy_call(out, transposed.T)]
    if not (is_dense and blocks and out.is_floating_point()):
        return [partial(torch.mm, left, right, out=out)]
    if blocks == 1:
        return [partial(left.numpy().dot, right.numpy(), out.numpy())]
    left, out = (x.unflatten(0, (blocks, -1)) for x in (left, out))
    return [partial(np.matmul, left.numpy(), right.numpy(), out.numpy())]


@_kernel(aten.addmm.default)
def _affine(out: Tensor, bias: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> list[Call] | None:
    if beta != 1 or alpha != 1:
        return None
    if onednn_is_faster(left, right) and bias.shape == out.shape[1:]:
        return [lambda: out.copy_(onednn_product(left, right, bias))]
    if out.numel() > _MAX_IN_PASSES:
        return [partial(torch.addmm, bias, left, right, out=out)]
    return _chain(_product(out, left, right), _apply(np.add, out, out, bias))
