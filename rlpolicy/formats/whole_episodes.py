"""Files that hold an episode in each item, group or row. Each episode becomes a run of steps as soon as it is read.

An item is one episode as a dict. Its values are lists or arrays with an entry for each step, or single values.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from rlpolicy.formats import blocks
from rlpolicy.formats.arrow import ArrowColumn
from rlpolicy.formats.blocks import Block, Chunk, ColumnFilter, FileReader
from rlpolicy.formats.episodes import leaves, take
from rlpolicy.formats.rllib import BlockBuilder, column_length, to_objects
from rlpolicy.formats.schema import FLAGS, IDS, NEXT_OBS, USUAL_NAMES, ColumnMap, Schema, file_columns

Item = dict[str, Any]

_SAMPLED_ITEMS = 20


def _keys(item: Item, column_map: ColumnMap, *columns: str) -> list[str]:
    """The item's keys that hold these of our columns. `info.profit` is inside `info`."""
    return [name if name in item else name.partition(".")[0] for name in file_columns(column_map, *columns)]


def add_episode(builder: BlockBuilder, number: int, item: Item, schema: Schema, file_name: str, eps_id: str) -> None:
    """Add the steps of an item. With one more observation than actions, each step gets its next observation.

    Args:
        number: Where the item is in its file.
        eps_id: The id, unless the item has its own. It is empty for a file's only item, which may be a plain table.
    """
    if "acts" in item and "terminal" in item and "terminateds" not in schema.given:  # in imitation, any end
        item = {"dones" if name == "terminal" else name: value for name, value in item.items()}
    column_map = schema.resolve(list(item), file_name)
    obs, flags, ids = (_keys(item, column_map, *columns) for columns in (["obs"], FLAGS, IDS))
    used = _keys(item, column_map, *USUAL_NAMES, *(column for column in column_map if column.startswith("_")))
    of_states = obs + _keys(item, column_map, "t", "invalid_action_mask")
    steps = column_length(item[_keys(item, column_map, "actions")[0]])
    if steps is None:
        builder.add_broken(number, "it has no list of actions")
        return
    columns, is_episode = {}, bool(eps_id)
    for name, value in item.items():
        length = column_length(value)
        if length == steps + 1 and (name in of_states or name not in used):
            columns[name] = take(value, slice(-1))
            if name in obs:
                columns[NEXT_OBS.format(name)], is_episode = take(value, slice(1, None)), True
        elif length is None and name in flags and np.ndim(value) == 0 and value in (0, 1):
            columns[name], is_episode = (np.arange(steps) == steps - 1) & bool(value), True
        elif length is None and name in obs + ids and np.ndim(value) == 0:
            columns[name] = np.full(steps, value)
        elif length == steps or name in used:
            columns[name] = value
    has_id_in_each_step = any(column_length(item[name]) for name in _keys(item, column_map, "eps_id"))
    if is_episode and not has_id_in_each_step:
        added = {"t": np.arange(steps)} | ({"eps_id": eps_id} if eps_id else {})
        columns |= {name: value for name, value in added.items() if name not in column_map}
    builder.add_steps(number, columns, steps)


def _are_episodes(items: list[Item], schema: Schema, file_name: str) -> bool:
    """Whether a file's first items are episodes, and not steps with vectors, or with several agents or environments."""
    first = items[0]
    column_map = schema.resolve(list(first), file_name)

    def values(*columns: str) -> list[Any]:
        return [item[name] for item in items for name in _keys(first, column_map, *columns) if name in item]

    def lengths(*columns: str) -> set[int | None]:
        return {column_length(first[name]) for name in _keys(first, column_map, *columns)}

    def varies(column: str) -> bool:
        name = _keys(first, column_map, column)[0]
        return len({column_length(item[name]) for item in items if name in item}) > 1

    steps = lengths("actions").pop()
    if steps is None or (steps < 2 and not varies("actions")) or lengths("rewards", "t") - {steps, steps + 1}:
        return False
    ids = [str(value) for value in values("eps_id") if column_length(value) is None]
    if lengths("obs").isdisjoint({steps, steps + 1}) or len(set(ids)) < len(ids):
        return False
    if varies("actions") and varies("obs"):
        return True
    stands_alone = len(items) == 1 or len(ids) > 1
    if "rewards" not in column_map:  # a step's vectors can have such lengths by chance, but its observation is flat
        parts = [leaf for _, leaf in leaves(values("obs")[0]) if column_length(leaf)]
        return stands_alone and any(column_length(part[0]) for part in parts)
    flags = values(*FLAGS)
    are_final = [not isinstance(flag, list) or not any(flag[:-1]) for flag in flags]
    ends_last = all(are_final) and sum(not isinstance(flag, list) or any(flag) for flag in flags) >= len(items)
    return stands_alone or ends_last or steps + 1 in lengths("obs")


def _items(block: Block, limit: int | None = None) -> list[Item]:
    """The first rows of a block, or all, without their empty cells."""
    columns = {}
    for name, stored in block.columns.items():
        cells = stored() if callable(stored) else stored
        is_arrow = isinstance(cells, ArrowColumn)
        columns[name] = to_objects(cells._replace(array=cells.array[:limit])) if is_arrow else cells[:limit]
    rows = range(len(block.row_numbers))[:limit]
    return [{name: cells[row] for name, cells in columns.items() if cells[row] is not None} for row in rows]


def with_episodes_as_steps(reader: FileReader, schema: Schema) -> FileReader:
    """`reader`, or an `EpisodeRowsReader` of it if its rows are episodes."""
    scalars = set(reader.column_names).difference(reader.list_columns)
    has_lists = all(schema.has_any([column], reader.list_columns) for column in ("obs", "actions"))
    if not has_lists or any(schema.standard_name(name) == "t" for name in scalars):
        return reader
    column_map = schema.resolve(list(reader.column_names), reader.name)
    if scalars.intersection(file_columns(column_map, "rewards", "actions")) or column_map.get("dones") is True:
        return reader
    items: list[Item] = []
    rows = 0
    for block in (block for chunk in reader.chunks() for block in chunk.blocks):
        rows += len(block.row_numbers)
        items += filter(None, _items(block, _SAMPLED_ITEMS))
        if len(items) >= _SAMPLED_ITEMS or (len(items) > 1 and _are_episodes(items, schema, reader.name)):
            break
    if items and (reader.has_nested_steps or _are_episodes(items, schema, reader.name)):
        return EpisodeRowsReader(reader, schema, is_alone=rows == 1)
    return reader


class EpisodeRowsReader(FileReader):
    """JSON, Parquet or Arrow with an episode in each row. A row that `is_alone` in its file may hold many."""

    def __init__(self, rows: FileReader, schema: Schema, is_alone: bool) -> None:
        super().__init__(rows.path, rows.name, rows.origin, rows.size, rows.column_names, rows.unit)
        self._rows, self._schema, self._is_alone = rows, schema, is_alone
        self.whole_bytes = rows.whole_bytes
        if is_alone:
            self.unit = "step"

    def chunks(self, keys: Sequence[Any] | None = None, needed: ColumnFilter = list) -> Iterator[Chunk]:
        for chunk in self._rows.chunks(keys):
            builder = BlockBuilder()
            for block in chunk.blocks:
                for row, (number, item) in enumerate(zip(block.row_numbers.tolist(), _items(block), strict=True)):
                    if row in block.broken_rows:
                        builder.add_broken(number, block.broken_rows[row])
                    elif missing := [name for name in ("obs", "actions") if not self._schema.has_any([name], item)]:
                        builder.add_broken(number, f"it has no {missing[0]}")
                    else:
                        eps_id = "" if self._is_alone else str(number)
                        add_episode(builder, number, item, self._schema, self.name, eps_id)
            found = builder.blocks()
            for block in found if self._is_alone else ():
                block.row_numbers = np.arange(len(block.row_numbers)) + 1
            yield chunk._replace(blocks=found)


class EpisodeReader(FileReader):
    """Reads `size` episodes one by one. A chunk holds whole episodes, and its key is the index of the first."""

    @abstractmethod
    def _open(self) -> AbstractContextManager[Any]:
        """What `_add` reads from."""

    @abstractmethod
    def _add(self, builder: BlockBuilder, file: Any, index: int) -> None:
        """Add the steps of one episode."""

    def chunks(self, keys: Sequence[Any] | None = None, needed: ColumnFilter = list) -> Iterator[Chunk]:
        with self._open() as file:
            if keys is not None:
                yield from (self._read_chunk(file, start)[0] for start in keys)
                return
            start = 0
            while start < self.size:
                chunk, start = self._read_chunk(file, start)
                yield chunk

    def _read_chunk(self, file: Any, start: int) -> tuple[Chunk, int]:
        """The chunk that begins at this index, and the index after its last episode."""
        builder, stop = BlockBuilder(), start
        while stop < self.size and builder.nbytes < blocks.BLOCK_BYTES:
            self._add(builder, file, stop)
            stop += 1
        return Chunk(start, builder.blocks(), (stop - start) / self.size), stop
