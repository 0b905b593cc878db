"""Reading many small files as one. Converting a block has a fixed cost, which is that of thousands of rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.arrow import ArrowColumn, pa
from rlpolicy.formats.blocks import ROW_BITS, Block, Chunk, ColumnFilter, DataFile, FileReader, file_errors
from rlpolicy.formats.episodes import join, layout, leaves
from rlpolicy.formats.text import TextReader


def with_small_files_joined(files: list[DataFile]) -> list[DataFile]:
    """`files`, with one in place of each run of small ones that fill a chunk together."""
    runs: list[list[DataFile]] = []
    room = 0
    for file in files:
        size = file.reader.whole_bytes
        is_small = 0 < size <= blocks.BLOCK_BYTES // 16
        if not (is_small and size <= room and file.partition.keys() == runs[-1][0].partition.keys()):
            runs.append([])
            room = blocks.BLOCK_BYTES // 2 if is_small else 0
        runs[-1].append(file)
        room -= size
    return [run[0]._replace(reader=SmallFiles(run)) if len(run) > 1 else run[0] for run in runs]


class SmallFiles(FileReader):
    """Consecutive files, as one chunk. A row's number has its file's index in the bits above `ROW_BITS`."""

    def __init__(self, files: list[DataFile]) -> None:
        self._files, self._readers, first = files, [file.reader for file in files], files[0].reader
        super().__init__(first.path, first.name, first.origin, sum(reader.whole_bytes for reader in self._readers))

    @property
    def members(self) -> Sequence[FileReader]:
        return self._readers

    def chunks(self, keys: Sequence[Any] | None = None, needed: ColumnFilter = list) -> Iterator[Chunk]:
        found: list[Block] = []
        for _, alike in groupby(range(len(self._readers)), lambda index: self._readers[index].dialect):
            indices = list(alike)
            if (block := self._parse_together(indices)) is not None:
                found.append(block)
            else:
                loaded = chain.from_iterable(self._load(index, needed) for index in indices)
                found += [_joined(list(run)) for _, run in groupby(loaded, _column_types)]
        for block in found if self._files[0].partition else ():
            for name in self._files[0].partition:
                values = pa.array([file.partition[name] for file in self._files], pa.string())
                block.columns.setdefault(name, ArrowColumn(values.take(block.row_numbers >> ROW_BITS)))
        yield Chunk(0, found, 1.0)

    def _parse_together(self, indices: list[int]) -> Block | None:
        """The rows of text files of one dialect, if they are all regular. Starting a parser has a fixed cost too."""
        readers = [reader for index in indices if isinstance(reader := self._readers[index], TextReader)]
        if not readers:
            return None
        bodies = []
        for reader in readers:
            with file_errors(reader.name):
                bodies.append(reader.body())
        with file_errors(readers[0].name):
            block = readers[0].parse_regular("".join(bodies), 0)
        if block is not None:
            starts = np.cumsum([0, *(body.count("\n") for body in bodies)])
            file = np.searchsorted(starts, block.row_numbers, "right") - 1
            first_lines = np.array([reader.header_lines + 1 for reader in readers])
            block.row_numbers = block.row_numbers - starts[file] + first_lines[file] + ((file + indices[0]) << ROW_BITS)
        return block

    def _load(self, index: int, needed: ColumnFilter) -> Iterator[Block]:
        """The blocks of one file. Their columns are loaded, because the file is closed before they are used."""
        reader = self._readers[index]
        with file_errors(reader.name):
            for chunk in reader.chunks(None, needed):
                for block in chunk.blocks:
                    block.columns = {name: _loaded(column) for name, column in block.columns.items()}
                    block.row_numbers = block.row_numbers + (index << ROW_BITS)
                    yield block


def _raise(error: DataError) -> None:
    raise error


def _loaded(column: Any) -> Any:
    """The column's values; or, if they cannot be loaded, a column that raises only if it is used."""
    try:
        return column() if callable(column) else column
    except DataError as error:
        return partial(_raise, error)


def _column_types(block: Block) -> Any:
    """What is equal for blocks that can be joined."""

    def kind(column: Any) -> Any:
        if isinstance(column, ArrowColumn):
            return column.array.type, column.metadata
        if isinstance(column, np.ndarray | dict | tuple):
            return layout(column), [leaf.dtype for _, leaf in leaves(column)]
        return type(column)

    return id(block) if block.broken_rows or block.env else [(name, kind(c)) for name, c in block.columns.items()]


def _joined(run: list[Block]) -> Block:
    def joined_column(parts: list[Any]) -> Any:
        if isinstance(parts[0], ArrowColumn):
            pieces = chain.from_iterable(getattr(part.array, "chunks", [part.array]) for part in parts)
            return parts[0]._replace(array=pa.chunked_array(list(pieces), parts[0].array.type))
        if isinstance(parts[0], list):
            return list(chain.from_iterable(parts))
        return join(parts) if isinstance(parts[0], np.ndarray | dict | tuple) else parts[0]

    if len(run) == 1:
        return run[0]
    columns = {name: joined_column([block.columns[name] for block in run]) for name in run[0].columns}
    return Block(columns, np.concatenate([block.row_numbers for block in run]))
