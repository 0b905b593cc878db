"""Packing values that hold numpy arrays into plain data for a checkpoint, and unpacking them bit for bit."""

import base64
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

_ARRAY = "numpy array"


def packed(value: Any) -> Any:
    """A copy of `value` made of built-in types and tensors; `TypeError` if it holds anything else."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_ARRAY: [value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple, set):
        return type(value)(map(packed, value))
    if type(value) in (dict, OrderedDict, Counter):  # any other would come back as a dict, and behave otherwise
        keys = [key.item() if isinstance(key, np.generic) else packed(key) for key in value]
        return type(value)(dict(zip(keys, map(packed, value.values()), strict=True)))
    if type(value).__module__ == "torch" and hasattr(value, "detach"):  # worker processes need not import torch
        return value.detach().cpu().clone()
    raise TypeError(f"a {type(value).__name__} is not plain data")


def unpacked(value: Any) -> Any:
    """The inverse of `packed`."""
    if type(value) in (list, tuple, set):
        return type(value)(map(unpacked, value))
    if not isinstance(value, dict):
        return value
    if _ARRAY not in value:
        return type(value)({key: unpacked(item) for key, item in value.items()})
    dtype, shape, text = value[_ARRAY]
    if np.dtype(dtype).kind not in "biuf":
        raise TypeError(f"an array of {dtype!r:.40} is not plain data")
    flat = np.frombuffer(base64.b64decode(text), dtype).copy()
    return flat[0] if shape is None else flat.reshape(shape)


def packed_where_possible(value: Any) -> Any:
    """`packed`, but with `None` in place of each part of a dict or tuple that cannot be packed."""
    try:
        return packed(value)
    except TypeError:
        if isinstance(value, Mapping):
            return {key: packed_where_possible(item) for key, item in value.items() if type(key) in (int, str)}
        return tuple(map(packed_where_possible, value)) if isinstance(value, tuple) else None
