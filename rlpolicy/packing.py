"""Packing values that hold numpy arrays into plain data for a checkpoint, and unpacking them bit for bit."""

import base64
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from itertools import islice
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


def as_columns(rows: Sequence[Any]) -> tuple[str, Any]:
    """Many like values as a few arrays, which pack far quicker. Dicts, such as actions by agent, may differ in keys."""
    kind = type(rows[0]) if len(set(map(type, rows))) == 1 else object
    if issubclass(kind, np.number | np.bool_):
        return "scalars", np.array(rows)
    if kind is np.ndarray and len({(row.dtype, row.shape) for row in rows}) == 1:
        return "arrays", np.array(rows)
    if kind is tuple and len(set(map(len, rows))) == 1 and rows[0]:
        return "tuples", [as_columns(column) for column in zip(*rows, strict=True)]
    if kind is not dict:
        return "values", list(rows)
    by_key: dict[Any, list[Any]] = {}
    for row in rows:
        for key, value in row.items():
            by_key.setdefault(key, []).append(value)
    places = {key: place for place, key in enumerate(by_key)}
    order = np.array([places[key] for row in rows for key in row], np.min_scalar_type(len(places)))
    return "dicts", (list(by_key), order, np.array(list(map(len, rows))), list(map(as_columns, by_key.values())))


def as_rows(columns: tuple[str, Any]) -> list[Any]:
    """The inverse of `as_columns`."""
    form, content = columns
    if form == "tuples":
        return list(zip(*map(as_rows, content), strict=True))
    if form != "dicts":
        return [np.asarray(row) for row in content] if form == "arrays" else list(content)
    keys, order, sizes, by_key = content
    values, places = [iter(as_rows(column)) for column in by_key], iter(order.tolist())
    return [{keys[place]: next(values[place]) for place in islice(places, size)} for size in sizes.tolist()]


def packed_where_possible(value: Any) -> Any:
    """`packed`, but with `None` in place of each part of a dict or tuple that cannot be packed."""
    try:
        return packed(value)
    except TypeError:
        if isinstance(value, Mapping):
            return {key: packed_where_possible(item) for key, item in value.items() if type(key) in (int, str)}
        return tuple(map(packed_where_possible, value)) if isinstance(value, tuple) else None
