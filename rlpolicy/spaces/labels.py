"""The text that a log had where a policy has numbers: between a category's label and its index."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import EnvError
from rlpolicy.spaces.agents import listed

Label = str | int | float | bool
Labels = dict[str, list[list[Label] | None]]
"""By a field's path, such as `obs.region`: for each of its entries, the categories in order; `None` for a number."""


def spellings(label: Any) -> list[str]:
    """The ways in which a file or a caller may write a label. Only text has just one."""
    text = str(label)
    if isinstance(label, bool | np.bool_):
        return [text, text.lower(), text.upper(), *spellings(int(label))]
    if not isinstance(label, str) and (whole := text.removesuffix(".0")).lstrip("-").isdecimal():
        return [whole, f"{whole}.0"]
    return [text]


def as_labels(values: np.ndarray, columns: Sequence[list[Label] | None]) -> np.ndarray:
    """A batch of one field, with labels in place of the indices."""
    if not any(columns):
        return values
    indices = values.reshape(len(values), len(columns))
    cells = indices.astype(object)
    for column, labels in enumerate(columns):
        if labels:
            cells[:, column] = np.array(labels, object)[indices[:, column].astype(np.int64)]
    is_of_one_type = all(columns) and len({type(label) for labels in columns for label in labels or ()}) == 1
    return (np.array(cells.tolist()) if is_of_one_type else cells).reshape(values.shape)


def labelled(codec: Any, batch: Any, labels: Labels) -> Any:
    """A batch from `Codec.decode`, with labels in place of the indices."""
    if codec.kind == "nested":
        return codec.build([labelled(child, batch[key], labels) for key, child in codec.children.items()])
    return as_labels(batch, labels.get(codec.path, ()))


def numbered(codec: Any, raw: Any, labels: Labels, is_batch: bool) -> Any:
    """A member of the space, or a batch, with indices in place of labels. A `Tuple` may come as the log's flat row."""
    if not any(f"{path}.".startswith(f"{codec.path}.") for path in labels):
        return raw
    if codec.kind != "nested":
        return _indices(codec.path, raw, labels[codec.path])
    if hasattr(raw, "__array__"):  # such as a row of pandas, or a frame, which would give its columns' names
        raw = np.asarray(raw)
    if is_batch and not isinstance(raw, Mapping | tuple):
        return [numbered(codec, member, labels, False) for member in raw]
    if isinstance(raw, Mapping):  # it may lack what only a critic sees
        known = {key: child for key, child in codec.children.items() if key in raw}
        return {**raw, **{key: numbered(child, raw[key], labels, is_batch) for key, child in known.items()}}
    parts = raw if is_batch else _parts_of_row(codec, raw)
    return tuple(numbered(child, codec.part(parts, key), labels, is_batch) for key, child in codec.children.items())


def _parts_of_row(codec: Any, raw: Any) -> Any:
    """A flat row, cut into the parts of the `Tuple` that it became. Anything else passes through."""
    is_row = isinstance(raw, list | tuple | np.ndarray) and len(raw) == len(codec.columns)
    children = list(codec.children.values())
    if not (is_row and isinstance(codec.space, spaces.Tuple) and all(map(np.isscalar, raw))):
        return raw
    ends = accumulate(len(child.columns) for child in children)
    pieces = [list(raw[end - len(child.columns) : end]) for child, end in zip(children, ends, strict=True)]
    return [piece[0] if child.kind == "category" else piece for child, piece in zip(children, pieces, strict=True)]


def _indices(path: str, raw: Any, columns: Sequence[list[Label] | None]) -> Any:
    cells = np.array(raw, object)
    if cells.size % len(columns):
        return raw  # the codec names the shape that it needs
    rows = cells.reshape(-1, len(columns))
    for column, labels in enumerate(columns):
        if labels:
            places = {form: index for index, label in enumerate(labels) for form in spellings(label)}
            rows[:, column] = [_index(path, value, labels, places) for value in rows[:, column]]
    return rows.reshape(cells.shape).tolist()


def _index(path: str, value: Any, labels: list[Label], places: dict[str, int]) -> Any:
    """A number stands for an index only where no label is a number, which it could be taken for."""
    if (label := next((form for form in spellings(value) if form in places), None)) is not None:
        return places[label]
    if not isinstance(value, bool | np.bool_) and value in range(len(labels)) and not any(map(is_number, labels)):
        return value
    raise EnvError(f"{path} is {value!r:.80}, which is none of its categories: {listed(list(map(str, labels)))}")


def is_number(label: Label) -> bool:
    """Whether a label is a number, or text that reads as one."""
    with suppress(ValueError):
        return bool(np.isfinite(float(label)))
    return False
