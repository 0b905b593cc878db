"""The text that a log had where a policy has numbers: between a category's label and its index."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import EnvError
from rlpolicy.spaces.agents import listed

Labels = dict[str, list[list[str] | None]]
"""By a field's path, such as `obs.region`: for each of its entries, the categories in order; `None` for a number."""


def as_text(values: np.ndarray, columns: Sequence[list[str] | None]) -> np.ndarray:
    """A batch of one field, with labels in place of the indices."""
    if not any(columns):
        return values
    indices = values.reshape(len(values), len(columns))
    text = indices.astype(object)
    for column, labels in enumerate(columns):
        if labels:
            text[:, column] = np.array(labels, object)[indices[:, column].astype(np.int64)]
    return (text.astype(str) if all(columns) else text).reshape(values.shape)


def labelled(codec: Any, batch: Any, labels: Labels) -> Any:
    """A batch from `Codec.decode`, with labels in place of the indices."""
    if codec.kind == "nested":
        return codec.build([labelled(child, batch[key], labels) for key, child in codec.children.items()])
    return as_text(batch, labels.get(codec.path, ()))


def numbered(codec: Any, raw: Any, labels: Labels, is_batch: bool) -> Any:
    """A member of the space, or a batch, with indices in place of labels. A `Tuple` may come as the log's flat row."""
    if not any(f"{path}.".startswith(f"{codec.path}.") for path in labels):
        return raw
    if codec.kind != "nested":
        return _indices(codec.path, raw, labels[codec.path])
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


def _indices(path: str, raw: Any, columns: Sequence[list[str] | None]) -> Any:
    cells = np.array(raw, object)
    if cells.size % len(columns):
        return raw  # the codec names the shape that it needs
    rows = cells.reshape(-1, len(columns))
    for column, labels in enumerate(columns):
        if labels:
            places = {label: index for index, label in enumerate(labels)}
            rows[:, column] = [_index(path, value, places) for value in rows[:, column]]
    return rows.reshape(cells.shape).tolist()


def _index(path: str, value: Any, places: dict[str, int]) -> Any:
    """A number stands for an index only where no label is a number, which it could be taken for."""
    if isinstance(value, str):
        forms = [value]
    else:  # as a reader would have written it
        forms = [str(value), str(value).lower(), str(value).removesuffix(".0"), f"{value}.0"]
    if (label := next((form for form in forms if form in places), None)) is not None:
        return places[label]
    if not isinstance(value, str) and not any(map(_is_number, places)) and value in range(len(places)):
        return value
    raise EnvError(f"{path} is {value!r:.80}, which is none of its categories: {listed(places)}")


def _is_number(label: str) -> bool:
    with suppress(ValueError):
        return bool(np.isfinite(float(label)))
    return False
