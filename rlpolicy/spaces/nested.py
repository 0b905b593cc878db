"""The codecs of spaces made of other spaces."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import EnvError, ObservationError
from rlpolicy.spaces.base import Codec


class NestedArray:
    """Arrays with shared leading axes. It indexes like one array, and takes raw observations by assignment."""

    def __init__(self, codec: Any, parts: dict[Any, Any]) -> None:
        self.codec, self.parts = codec, parts

    def __getitem__(self, index: Any) -> "NestedArray":
        return NestedArray(self.codec, {key: part[index] for key, part in self.parts.items()})

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(value, NestedArray):
            for key, part in self.parts.items():
                part[index] = value.parts[key]
        else:
            self.codec.write(self, index, value)

    def copy(self) -> "NestedArray":
        """A copy of every array."""
        return NestedArray(self.codec, {key: part.copy() for key, part in self.parts.items()})

    @property
    def nbytes(self) -> int:
        """The size of all the arrays."""
        return sum(part.nbytes for part in self.parts.values())


def as_tree(stored: Any) -> Any:
    """Stored observations as an array, or as dicts and tuples of arrays, which is what networks take."""
    if not isinstance(stored, NestedArray):
        return stored
    parts = {key: as_tree(part) for key, part in stored.parts.items()}
    return tuple(parts.values()) if isinstance(stored.codec.space, spaces.Tuple) else parts


class NestedCodec(Codec):
    """`Dict` and `Tuple`. Keys are matched by name and kept sorted; an observation may have others too."""

    def __init__(self, space: spaces.Dict | spaces.Tuple, path: str, children: dict[Any, Codec]) -> None:
        self.space, self.path, self.kind, self.children = space, path, "nested", children
        self.columns = [column for child in children.values() for column in child.columns]
        self.bounded = all(child.bounded for child in children.values())

    def build(self, values: Any) -> Any:
        """A member or a batch of this space, from one value for each child."""
        return dict(zip(self.children, values, strict=True)) if isinstance(self.space, spaces.Dict) else tuple(values)

    def part(self, raw: Any, key: Any) -> Any:
        """One entry of a raw value."""
        try:
            return raw[key]
        except (KeyError, IndexError, TypeError):
            if isinstance(raw, Mapping) and str(key) in raw:  # JSON's keys are always text
                return raw[str(key)]
            raise ObservationError(f"the observation ({self.path}) has no entry {key!r}: it is {raw!r:.80}") from None

    def allocate(self, *leading: int) -> NestedArray:
        return NestedArray(self, {key: child.allocate(*leading) for key, child in self.children.items()})

    def write(self, store: NestedArray, index: Any, raw: Any) -> None:
        """Assign raw observations to `store[index]`."""
        for key, part in store.parts.items():
            part[index] = self.part(raw, key)

    def check(self, raw: Any, *leading: int) -> Any:
        return self.build([child.check(self.part(raw, key), *leading) for key, child in self.children.items()])

    def admit(self, observations: NestedArray, first: int = 0) -> None:
        for key, child in self.children.items():
            child.admit(observations.parts[key], first)

    def decode(self, actions: np.ndarray) -> Any:
        edges = np.cumsum([len(child.columns) for child in self.children.values()])[:-1]
        pieces = np.split(actions, edges, 1)
        return self.build([child.decode(piece) for child, piece in zip(self.children.values(), pieces, strict=True)])

    def encode_actions(self, batch: Any) -> np.ndarray:
        return np.concatenate([child.encode_actions(batch[key]) for key, child in self.children.items()], 1)

    def split(self, batch: Any) -> list[Any]:
        each = [child.split(batch[key]) for key, child in self.children.items()]
        return [self.build(values) for values in zip(*each, strict=True)]

    def length(self, batch: Any) -> int:
        key, child = next(iter(self.children.items()))
        return child.length(self.part(batch, key))

    def join(self, members: Any) -> Any:
        if isinstance(members, Mapping | tuple):
            return members
        return self.build([child.join([self.part(m, key) for m in members]) for key, child in self.children.items()])

    def describe(self) -> dict[str, Any]:
        name = "Dict" if isinstance(self.space, spaces.Dict) else "Tuple"
        return {"type": name, "spaces": {key: child.describe() for key, child in self.children.items()}}

    def signature(self) -> Any:
        return {key: child.signature() for key, child in self.children.items()}


def _unstacked(codec: Codec, raw: Any) -> list[Any]:
    """The members of a batch whose leaves are arrays, or JSON's lists. A list of members passes through."""
    if not (isinstance(codec, NestedCodec) and isinstance(raw, Mapping | tuple)):
        return list(raw)
    parts = [_unstacked(child, codec.part(raw, key)) for key, child in codec.children.items()]
    return [codec.build(values) for values in zip(*parts, strict=True)]


class SequenceCodec(Codec):
    """A varying number of entities, stored as `{"items": padded with zeros, "mask": which are real}`."""

    space: spaces.Sequence

    def __init__(self, space: spaces.Sequence, path: str, item: Codec, max_length: int) -> None:
        self.space, self.path, self.kind, self.item, self.max_length = space, path, "sequence", item, max_length
        self.columns = []

    def allocate(self, *leading: int) -> NestedArray:
        shape = (*leading, self.max_length)
        return NestedArray(self, {"items": self.item.allocate(*shape), "mask": np.zeros(shape, bool)})

    def entities(self, raw: Any) -> list[Any]:
        """The raw entities of one raw sequence."""
        try:
            entities = _unstacked(self.item, raw) if self.space.stack else list(raw)
        except (TypeError, ValueError, EnvError):
            raise ObservationError(f"the observation ({self.path}) must be a sequence, but it is {raw!r:.80}") from None
        if len(entities) > self.max_length:
            raise ObservationError(
                f"the observation ({self.path}) has {len(entities)} entities, more than the {self.max_length} "
                "that max_entities allows"
            )
        return entities

    def write(self, store: NestedArray, index: Any, raw: Any) -> None:
        """Assign one raw sequence to `store[index]`, or, if `index` is `...`, one to each row."""
        for place, sequence in enumerate(raw) if index is ... else [(index, raw)]:
            entities, row = self.entities(sequence), store[place]
            row.parts["mask"][:] = np.arange(self.max_length) < len(entities)
            row.parts["items"][...] = self.item.allocate(self.max_length)
            for number, entity in enumerate(entities):
                row.parts["items"][number] = self.item.check(entity)

    def check(self, raw: Any, *leading: int) -> Any:
        return raw  # `write` checks every entity

    def admit(self, observations: NestedArray, first: int = 0) -> None:
        for row, length in enumerate(observations.parts["mask"].sum(1).tolist()):
            for number in range(length):
                self.item.admit(observations.parts["items"][row, number : number + 1], first + row)

    def decode(self, actions: np.ndarray) -> Any:
        raise TypeError("A Sequence is never an action space.")

    def encode_actions(self, batch: Any) -> np.ndarray:
        raise TypeError("A Sequence is never an action space.")

    def describe(self) -> dict[str, Any]:
        sizes = {"max_length": self.max_length, "stack": self.space.stack}
        return {"type": "Sequence", "item": self.item.describe(), **sizes}

    def signature(self) -> Any:
        return self.max_length, self.item.signature()
