"""Parquet and Arrow files, opened so that no extension type's code runs.

PyArrow hands a column's metadata to the class that is registered under the column's extension name, and Ray's classes
unpickle it. PyArrow has no switch for that. So it is shown the file with the key of that name spelled differently. It
then treats the name and the parameters as plain metadata, which `cells` reads. The registry is left as it is.
"""

import base64
import importlib
import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.blocks import MAX_CELL_BYTES, Block, Chunk, ColumnFilter, FileReader, check_expansion, file_errors
from rlpolicy.formats.episodes import Origin
from rlpolicy.formats.pickles import COMPRESSED_PREFIX
from rlpolicy.storage import as_path

EXTENSION_NAME = b"ARROW:EXTENSION:name"
EXTENSION_PARAMETERS = b"ARROW:extension:metadata"
_STORED_KEY = b"ARROW:extension:name"
# Parquet holds the Arrow schema in base64, where the key may begin at any of three places in a group of bytes.
_RESPELLINGS = [(_STORED_KEY, EXTENSION_NAME)] + [
    (base64.b64encode(_STORED_KEY[shift : shift + 18]), base64.b64encode(EXTENSION_NAME[shift : shift + 18]))
    for shift in range(3)
]
ARROW_STREAM = b"\xff\xff\xff\xff"
_FRAME_MAGICS = (0xFD2FB528, 0x184D2204)  # of Zstandard and LZ4
_FEW_ROWS = 256


class _ArrowModule:
    """Imports a PyArrow module at first use, so that a program that reads no files neither needs nor loads it."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            value = getattr(importlib.import_module(self._module), name)
        except ModuleNotFoundError:
            raise DataError("Recorded data needs pyarrow: pip install 'rlpolicy[offline]'") from None
        setattr(self, name, value)
        return value


pa: Any = _ArrowModule("pyarrow")
pc: Any = _ArrowModule("pyarrow.compute")
pq: Any = _ArrowModule("pyarrow.parquet")
pa_csv: Any = _ArrowModule("pyarrow.csv")
pa_json: Any = _ArrowModule("pyarrow.json")


class ArrowColumn(NamedTuple):
    """An Arrow array, with its field's metadata."""

    array: Any
    metadata: dict[bytes, bytes] | None = None

    def plain(self) -> Any:
        """The values as one array, with no chunks, extension type or dictionary encoding."""
        array = self.array
        if isinstance(array, pa.ChunkedArray):
            array = array.combine_chunks()
        if isinstance(array, pa.ExtensionArray):  # PyArrow makes its own for Parquet's JSON and UUID columns
            array = array.storage
        return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def struct_fields(array: Any) -> dict[str, ArrowColumn]:
    """The columns inside an array of structs."""
    pairs = zip(array.type, array.flatten(), strict=True)
    return {field.name: ArrowColumn(values, field.metadata) for field, values in pairs}


def table_columns(table: Any, names: Sequence[str], file_name: str) -> dict[str, Any]:
    """The columns of an Arrow table or record batch, and `None` for those of `names` that were not read."""
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{file_name} has two columns called {repeated[0]!r:.60}. Rename one of them.")
    table.validate(full=True)
    pairs = zip(table.schema, table.columns, strict=True)
    return dict.fromkeys(names) | {field.name: ArrowColumn(values, field.metadata) for field, values in pairs}


def to_mask(booleans: Any) -> np.ndarray:
    """An Arrow array of booleans in numpy, with false for null."""
    if booleans.null_count:
        booleans = booleans.fill_null(False)
    return np.asarray(booleans.to_numpy(zero_copy_only=False))


def matches(texts: Any, pattern: str) -> np.ndarray:
    """Which entries of an Arrow array of text contain a match of a regular expression."""
    return to_mask(pc.match_substring_regex(texts, pattern))


def is_text(arrow_type: Any) -> bool:
    """Whether an Arrow type holds text."""
    return bool(pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type))


def is_list(arrow_type: Any) -> bool:
    """Whether an Arrow type holds lists."""
    types = pa.types
    return bool(types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type))


def list_columns(schema: Any) -> list[str]:
    """The columns that hold lists or structs."""
    return [field.name for field in schema if pa.types.is_nested(field.type)]


class _RespelledFile(io.BufferedReader):
    """A file with the extension key respelled in its schema.

    That is in a footer, after which come its 4-byte length and `magic`. An Arrow stream has it at the start.
    """

    def __init__(self, path: str, magic: bytes) -> None:
        super().__init__(as_path(path).open("rb"))
        size = self.seek(0, os.SEEK_END)
        length_start = self.seek(4 if magic == ARROW_STREAM else max(size - 4 - len(magic), 0))
        length = min(int.from_bytes(super().read(4), "little"), size)
        self._schema_start = self.seek(8 if magic == ARROW_STREAM else max(length_start - length, 0))
        self._schema = super().read(length)
        for old, new in _RESPELLINGS:
            self._schema = self._schema.replace(old, new)
        self.seek(0)

    def read(self, size: int | None = -1, /) -> bytes:
        start = self.tell() - self._schema_start  # negative before the schema
        data = super().read(size)
        before, inside = max(-start, 0), self._schema[max(start, 0) : max(start + len(data), 0)]
        return data[:before] + inside + data[before + len(inside) :] if inside else data


@contextmanager
def open_parquet(path: str) -> Iterator[Any]:
    """A `ParquetFile` that is read a megabyte at a time, and whose checksums are verified if it has any."""
    with _RespelledFile(path, b"PAR1") as file:
        yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


@contextmanager
def open_arrow(path: str) -> Iterator[Any]:
    """A reader of the record batches in an Arrow file or stream."""
    with as_path(path).open("rb") as stored:
        is_stream = stored.read(4) == ARROW_STREAM
    with _RespelledFile(path, ARROW_STREAM if is_stream else b"ARROW1") as file:
        yield pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)


def _count_batches(stream_path: str) -> int:
    with as_path(stream_path).open("rb") as file:
        return sum(message.type == "record batch" for message in pa.ipc.MessageReader.open_stream(file))


def _unpacked_bytes(path: str) -> float:
    """What the compressed buffers near the start of an Arrow file declare. Each is its length and then a frame."""
    with as_path(path).open("rb") as file:
        data = file.read(2 * blocks.BLOCK_BYTES)
    words = np.frombuffer(data, "<u8", len(data) // 8)
    lengths = words[:-1][np.isin(words[1:].astype(np.uint32), _FRAME_MAGICS)]
    return float(lengths[lengths < 1 << 44].sum())  # a larger one is data that looks like a frame by chance


class ParquetReader(FileReader):
    """A Parquet file with one step a row. A chunk's key is its row group and its first row."""

    def __init__(self, path: str, origin: Origin, rows: int, column_names: Sequence[str] = ()) -> None:
        super().__init__(path, path, origin, rows, column_names)
        self._chunk_rows = 0

    def chunks(self, keys: Sequence[Any] | None = None, needed: ColumnFilter = list) -> Iterator[Chunk]:
        starts_by_group: dict[int, set[int]] = {}
        for group, start in keys or ():
            starts_by_group.setdefault(group, set()).add(start)
        with open_parquet(self.path) as file:
            end = 0
            for group in range(file.metadata.num_row_groups):
                start, end = end, end + file.metadata.row_group(group).num_rows
                if start != end and (keys is None or group in starts_by_group):
                    with file_errors(f"{self.name}, in rows {start + 1} to {end},"):
                        yield from self._read_group(file, group, range(start, end), starts_by_group.get(group), needed)

    def _read_group(
        self, file: Any, group: int, rows: range, wanted_starts: set[int] | None, needed: ColumnFilter
    ) -> Iterator[Chunk]:
        self._chunk_rows = self._chunk_rows or self._estimate_chunk_rows(file)
        names = file.schema_arrow.names
        # Without `column_names`, the steps' columns are inside the cells, so all of the file's are needed.
        columns = (needed(names) or names[:1]) if self.column_names else names
        start = rows.start
        for batch in file.iter_batches(self._chunk_rows, [group], None if columns == names else columns, False):
            if wanted_starts is None or start in wanted_starts:
                row_numbers = np.arange(start, start + len(batch)) + 1
                yield Chunk((group, start), self._to_blocks(batch, names, row_numbers), len(batch) / self.size)
            start += len(batch)
            if wanted_starts is not None and start > max(wanted_starts):
                return
        if start != rows.stop:
            raise ValueError(f"row {start + 1} is missing")

    def _estimate_chunk_rows(self, file: Any) -> int:
        """How many rows make a chunk, judged by the sizes of the row groups and of the first row.

        The sizes in the columns' metadata would tell too, but PyArrow aborts the process if they are damaged.
        """
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        row_bytes = max((group.total_byte_size / group.num_rows for group in groups if group.num_rows > 0), default=1)
        if row_bytes > 4 * MAX_CELL_BYTES:
            raise DataError(f"{self.name} has rows past the limit of {MAX_CELL_BYTES >> 20} MB.")
        if self.size > _FEW_ROWS:  # values that repeat take far less room in the file than in memory
            first = next(file.iter_batches(1, use_threads=False))
            row_bytes = max(row_bytes, first.nbytes)
            texts = [column[0].as_py() or "" for column in first.columns if is_text(column.type)]
            if any(text.startswith(COMPRESSED_PREFIX) for text in texts):
                row_bytes *= 4  # compressed cells become Python objects
        return max(1, int(blocks.BLOCK_BYTES / max(row_bytes, 32)))

    def _to_blocks(self, batch: Any, names: list[str], row_numbers: np.ndarray) -> list[Block]:
        return [Block(table_columns(batch, names, self.name), row_numbers)]


class ArrowReader(FileReader):
    """An Arrow (Feather) file or stream. A chunk is a record batch; its key is its index and first row."""

    def __init__(self, path: str) -> None:
        with open_arrow(path) as file:
            super().__init__(path, path, Origin("arrow"), as_path(path).stat().st_size, file.schema.names)
            self.list_columns = list_columns(file.schema)
            self._is_stream = isinstance(file, pa.ipc.RecordBatchStreamReader)
            self._batch_count = _count_batches(path) if self._is_stream else file.num_record_batches
        check_expansion(path, _unpacked_bytes(path), self.stored_bytes)

    def chunks(self, keys: Sequence[Any] | None = None, needed: ColumnFilter = list) -> Iterator[Chunk]:
        first_rows = dict(keys or ())
        with open_arrow(self.path) as file:
            row = 1
            indices = first_rows or range(self._batch_count)
            if self._is_stream:
                batches = (pair for pair in enumerate(islice(file, max(indices, default=-1) + 1)) if pair[0] in indices)
            else:
                batches = ((index, file.get_batch(index)) for index in indices)
            for index, batch in batches:
                row = first_rows.get(index, row)
                if len(batch):
                    block = Block(table_columns(batch, batch.schema.names, self.name), np.arange(len(batch)) + row)
                    yield Chunk((index, row), [block], 1 / self._batch_count)
                row += len(batch)
