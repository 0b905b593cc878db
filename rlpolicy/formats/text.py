"""CSV and JSON logs, as programs, editors and spreadsheets save them.

Text is read in runs of whole lines. Arrow parses a run if it is regular, which is fast. Otherwise Python's `csv` or
`json` parses it row by row, which can say what is wrong with each line.
"""

import bz2
import csv
import gzip
import importlib.util
import io
import json
import lzma
import re
import zipfile
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice, repeat
from typing import IO, Any, NamedTuple

import filetype
import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.arrow import ArrowColumn, matches, pa, pa_csv, pa_json, pc, table_columns, to_mask
from rlpolicy.formats.blocks import (
    MAX_DEPTH,
    TOO_DEEP,
    Block,
    Chunk,
    ColumnFilter,
    FileReader,
    check_expansion,
    describe_error,
)
from rlpolicy.formats.episodes import Origin
from rlpolicy.formats.json_layouts import steps_as_columns, unwrapped
from rlpolicy.formats.pickles import COMPRESSED_PREFIX
from rlpolicy.formats.rllib import BATCH_TYPES, BlockBuilder, written_by_rllib
from rlpolicy.formats.schema import Schema
from rlpolicy.storage import as_path

_DECOMPRESSORS: dict[str, Any] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_COMPRESSIONS = [filetype.get_type(ext=extension) for extension in _DECOMPRESSORS]

_HEAD_LENGTH = 1 << 16
_MAX_QUOTED_LINES = 10_000
_MAX_TITLE_LINES = 50
_SAMPLED_OBJECTS = 20
_COMMENT_LINE = r"(?m)^[ \t]*(#|//|```).*"
_TOTALS = r"(?i)^\s*((grand |sub)?totals?|sum|summe|gesamt|average):?\s*$"

JsonRecord = tuple[int, dict[str, Any] | list[Any] | str]
"""A line's number, and either its value or what is wrong with it."""


class TextPosition(NamedTuple):
    """Where a run of lines begins: the result of `tell`, and the line's number."""

    offset: int
    line: int


class _Text(io.TextIOWrapper):
    """Decoded text, with the file on the disk that it comes from."""

    buffer: Any
    on_disk: IO[bytes]


@dataclass
class TextFile:
    """A text file, or a member of a zip file. Its first bytes give its compression and its encoding.

    Attributes:
        size: Its bytes on disk, or those of the member after unzipping.
        is_compressed: Whether it expands past `size`. It is known once the file has been opened.
    """

    path: str
    size: int
    member: str | None = None
    is_compressed: bool = False

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.path if self.member is None else f"{self.path} ({self.member!r:.200})"

    @contextmanager
    def _open(self) -> Iterator[tuple[_Text, Any]]:
        """Yield the text, and the stored bytes, whose position tells how much of `size` has been read."""
        with ExitStack() as stack:
            stored: Any = stack.enter_context(on_disk := as_path(self.path).open("rb"))
            if self.member is not None:
                archive = stack.enter_context(zipfile.ZipFile(stored))
                stored = stack.enter_context(archive.open(self.member))
            compression = filetype.match(stored.peek(16)[:16] or b" ", _COMPRESSIONS)
            self.is_compressed = compression is not None
            data = stored if compression is None else _DECOMPRESSORS[compression.extension](stored)
            # Escaping keeps bytes of another encoding distinct, so two ids never merge. Numbers have no such bytes.
            text = _Text(data, json.detect_encoding(data.peek(4)), "backslashreplace")
            text.on_disk = on_disk
            yield stack.enter_context(text), stored

    def _read_line(self, text: _Text, number: int) -> str:
        line = text.readline(blocks.MAX_CELL_BYTES + 1)
        check_expansion(self.name, text.buffer.tell(), text.on_disk.tell, is_text=True)
        if len(line) > blocks.MAX_CELL_BYTES:
            raise DataError(f"{self.name}, line {number}, is past the limit of {blocks.MAX_CELL_BYTES >> 20} MB.")
        return line

    def head(self, size: int = _HEAD_LENGTH) -> str:
        """The first `size` characters, and the rest of their last line."""
        with self._open() as (text, _):
            start = text.read(size)
            if len(re.findall("[\0-\x08]", start[:1000])) > 2:
                raise DataError(
                    f"{self.name} is not text, Parquet, Arrow, HDF5 or .npz. If it is text, save it as UTF-8."
                )
            return start + self._read_line(text, start.count("\n") + 1)

    def runs(
        self, starts: Sequence[TextPosition] | None, skip_lines: int = 0, quote: str | None = None
    ) -> Iterator[tuple[TextPosition, str, float]]:
        """Yield the start, the text and the fraction of the file of each run of lines, or of those at `starts`.

        A run does not end between a pair of `quote` characters.
        """
        with self._open() as (text, stored):
            for number in range(skip_lines):
                self._read_line(text, number + 1)
            line = skip_lines + 1
            for wanted in repeat(None) if starts is None else starts:
                start = wanted or TextPosition(text.tell(), line)
                if start.line != line:
                    text.seek(start.offset)
                bytes_before = 0 if start.line == skip_lines + 1 else stored.tell()
                run = self._read_run(text, start.line, quote)
                if not run:
                    return
                used = len(run) if text.buffer is stored else stored.tell() - bytes_before
                yield start, run, max(used, 1) / max(self.size, 1)
                line = start.line + run.count("\n")

    def _read_run(self, text: _Text, line: int, quote: str | None) -> str:
        run = text.read(blocks.BLOCK_BYTES // 2)
        line += run.count("\n")
        parts = [run + self._read_line(text, line)]
        if quote is not None:
            quotes = parts[0].count(quote)
            while quotes % 2 and parts[-1] and len(parts) < _MAX_QUOTED_LINES:
                parts.append(self._read_line(text, line + len(parts)))
                quotes += parts[-1].count(quote)
        return "".join(parts)


def text_reader(file: TextFile, schema: Schema) -> FileReader | None:
    """A JSON or a CSV reader, by how the text begins; or `None` if it is blank."""
    head = file.head()
    if not head.strip():
        return None
    start = re.sub(_COMMENT_LINE, "", head[:_HEAD_LENGTH]).lstrip()
    is_json = re.match(r'\{|\[\s*[{\[\]]|(.*\n\s*+){1,2}\{"', start)
    reader = JsonReader(file, head, schema) if is_json else CsvReader(file, head, schema)
    if not file.is_compressed or len(head) < _HEAD_LENGTH:
        reader.whole_bytes = max(file.size, len(head))
    return reader


class TextReader(FileReader):
    """A file whose rows follow its `header_lines`."""

    _file: TextFile
    header_lines = 0

    def body(self) -> str:
        """All text after the header of a small file, with an end to its last line."""
        return (self._file.head(self.whole_bytes) + "\n").split("\n", self.header_lines)[-1]

    @abstractmethod
    def parse_regular(self, text: str, first_line: int) -> Block | None:
        """The rows of some lines, if Arrow can read them exactly."""


def _nonempty_lines(data: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The index, the first byte and the end of each line that is not empty."""
    ends = np.flatnonzero(np.frombuffer(data + b"\n", np.uint8) == ord("\n"))
    starts = np.r_[0, ends[:-1] + 1]
    indices = np.flatnonzero(ends > starts)
    return indices, starts[indices], ends[indices]


def _csv_parser(max_cell_length: int) -> Any:
    """A new instance of the C module behind `csv`. Each has its own limit on cells, so the process keeps its own."""
    spec: Any = importlib.util.find_spec("_csv")
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(max_cell_length)
    return parser


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line.removeprefix("# ").rstrip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip().strip("\ufeff\u200b").removeprefix("# ") for cell in cells]


@lru_cache(64)  # the files of one folder mostly share a header
def _header_score(line: str, delimiter: str, schema: Schema) -> tuple[int, int]:
    """How many of a line's cells are known names, and how many are not empty."""
    cells = _split_line(line, delimiter)
    known = sum(schema.is_column_name(cell) for cell in cells[:200] if cell[:1] not in "-0123456789")
    return known if len(cells) > 1 else 0, sum(map(bool, cells))


def _find_header(lines: list[str], schema: Schema, file_name: str) -> tuple[int, str]:
    """The index of the header line, and the delimiter: the pair that gives the most names known to the schema."""
    best_score, header, delimiter = (-1, 0), 0, ","
    # Spaces, as `numpy.savetxt` writes them, are in titles too. So they count only where the steps have nothing else.
    last_lines = "".join(lines[-3:])
    delimiters = ",;\t|" if re.search(r"[,;\t|]", last_lines) or not re.search(r"\d +[-\d]", last_lines) else " "
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for candidate in (mark for mark in delimiters if mark == "," or mark in line):
            if (score := _header_score(line, candidate, schema)) > best_score:
                best_score, header, delimiter = score, index, candidate
        if best_score[0] >= 3 and index > header and re.search(r"(^|[,;\t|])[-\d]", line):
            break  # the data has begun
    names = _split_line(lines[header], delimiter)
    if all(re.fullmatch(r"[-+\d.,eE]*|(?i:true|false)", name) for name in names):
        raise DataError(f"{file_name} has no header. Add a first line of names, such as obs_0,obs_1,action,reward.")
    for number, line in enumerate(lines[:header], 1):
        numbers = sum(bool(re.match(r"[-\[]*\d", cell)) for cell in _split_line(line, delimiter))
        if best_score[0] >= 3 and numbers >= max(3, len(names) - 2):
            raise DataError(f"{file_name}, line {number}, looks like a step, but the header comes after it.")
    return header, delimiter


def _find_decimal_mark(lines: list[str], delimiter: str) -> str:
    """The mark that most numbers show in a place where it cannot separate thousands, or `""`."""
    text = re.sub(r"[$€£¥%]", "", "\n".join(lines))
    if re.search(r'[" \xa0]', text):
        text = "\n".join(cell for line in text.split("\n") for cell in _split_line(line, delimiter))
    elif delimiter == ",":
        return "." if re.search(r"\d\.(\d\d?|\d{4,})\b|\b0\.\d", text) else ""
    else:
        text = text.replace(delimiter, "\n")
    fraction = r"(?m)^[-+\u2212]?(0{0}\d+|\d+{0}(\d{{1,2}}|\d{{4,}})|\d{{4,}}{0}\d+)([eE][-+]?\d+)?$"
    commas, points = (len(re.findall(fraction.format(mark), text)) for mark in (",", r"\."))
    if commas or points:
        return "," if commas > points else "."
    if delimiter != ";":
        return ""
    # A program that prints three decimals prints them in every row. A spreadsheet writes 987 below 1.234.
    columns = map("\n".join, zip(*(_split_line(line, ";") for line in lines if line.strip()), strict=False))
    has_thousands = any(re.search(r"(?m)^-?\d{1,3}$", cells) and re.search(r"\d\.\d{3}", cells) for cells in columns)
    return "," if has_thousands or re.search(r"(?m)^-?\d+,\d+$", text) else ""


_CsvRows = tuple[Any, np.ndarray, dict[int, str]]
"""An Arrow table of text, the line of each row, and the cause for each broken row."""


class CsvReader(TextReader):
    """CSV with one step a row. Cells stay text here, and `cells` turns them into numbers."""

    def __init__(self, file: TextFile, head: str, schema: Schema) -> None:
        lines = head.split("\n")
        header, self._delimiter = _find_header(lines, schema, file.name)
        self._file, self.header_lines = file, header + 1
        names = _split_line(lines[header], self._delimiter)
        decimal_mark = _find_decimal_mark(lines[header + 1 :][:200], self._delimiter)
        super().__init__(file.path, file.name, Origin("csv"), file.size, names, "line", decimal_mark)

    @property
    def dialect(self) -> tuple[Any, ...]:
        return *super().dialect, self._delimiter

    def chunks(self, keys: Sequence[Any] | None = None, needed: ColumnFilter = list) -> Iterator[Chunk]:
        for start, text, fraction in self._file.runs(keys, self.header_lines, quote='"'):
            block = self.parse_regular(text, start.line) or self._to_block(*self._parse_by_row(text, start.line))
            if block is not None:
                yield Chunk(start, [block], fraction)

    def parse_regular(self, text: str, first_line: int) -> Block | None:
        rows = self._parse_with_arrow(text, first_line)
        return None if rows is None else self._to_block(*rows)

    def _to_block(self, table: Any, lines: np.ndarray, broken: dict[int, str]) -> Block | None:
        """The rows that are neither blank nor a header, if there are any."""
        keep = ~self._blank_or_header_rows(table)
        keep[list(broken)] = True
        if not keep.all():
            new_index = np.cumsum(keep) - 1
            table, lines = table.filter(keep), lines[keep]
            broken = {int(new_index[row]): cause for row, cause in broken.items()}
        totals = np.flatnonzero(matches(table.column(0), _TOTALS))
        broken |= dict.fromkeys(totals.tolist(), "it is a row of totals, not a step")
        return Block(table_columns(table, self.column_names, self.name), lines, broken) if len(lines) else None

    def _blank_or_header_rows(self, table: Any) -> np.ndarray:
        """The rows in which each cell is empty or its column's name. The header recurs where files were joined."""
        first_cells = pc.utf8_trim(table.column(0), " \t\ufeff")
        found = to_mask(pc.is_in(first_cells, pa.array(["", self.column_names[0]]))).copy()
        for column, name in zip(table.columns[1:], self.column_names[1:], strict=True):
            if found.any():
                cells = pc.utf8_trim_whitespace(column.filter(found))
                found[found] = to_mask(pc.is_in(cells, pa.array(["", name])))
        return found

    def _parse_with_arrow(self, text: str, first_line: int) -> _CsvRows | None:
        """The rows, if each is one line with a cell for every column."""
        if self._delimiter == " " and re.search("(?m)^ | $|  ", text):
            return None
        if f'{self._delimiter} "' in text or text.count('"') % 2:
            return None
        data = text.encode()
        unique_names = [str(index) for index in range(len(self.column_names))]
        try:
            table = pa_csv.read_csv(
                pa.py_buffer(data),
                pa_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=unique_names),
                pa_csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=True),
                pa_csv.ConvertOptions(column_types=dict.fromkeys(unique_names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        lines, _, _ = _nonempty_lines(data)
        if len(lines) != len(table):
            return None
        return table.rename_columns(self.column_names), lines + first_line, {}

    def _parse_by_row(self, text: str, first_line: int) -> _CsvRows:
        names, width = self.column_names, len(self.column_names)
        required = max(index for index, name in enumerate(names) if name) + 1  # unnamed last columns may be absent
        rows: list[list[str]] = []
        lines, broken = [], {}
        for line, cells, cause in self._split_rows(text, first_line):
            if not cause and (len(cells) < required or "".join(cells[width:]).strip()):
                cause = f"it has {len(cells)} cells, but the header has {width}"
                if len(cells) < width:
                    cause += f", so it stops before the column {names[len(cells)]!r:.60}"
            if cause:
                broken[len(rows)] = cause
            rows.append([""] * width if cause else (cells + [""] * width)[:width])
            lines.append(line)
        columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(width)]
        return pa.Table.from_arrays(columns, names), np.array(lines, np.int64), broken

    def _split_rows(self, text: str, first_line: int) -> Iterator[tuple[int, list[str], str]]:
        """Yield each row's line, its cells and its parsing error, if any. Blank lines and comments are left out."""
        width = len(self.column_names)
        parser = _csv_parser(len(text))
        reader = parser.reader(io.StringIO(text), delimiter=self._delimiter, skipinitialspace=True)
        while True:
            line = first_line + reader.line_num
            try:
                cells = next(reader)
            except StopIteration:
                return
            except parser.Error as error:
                yield line, [], describe_error(error)
                continue
            if not "".join(cells).strip(" \t\x1a") or (re.match(r"#(?!\d)|```", cells[0]) and len(cells) != width):
                continue
            spans_lines = first_line + reader.line_num - line > 1
            if spans_lines and any(cell.count(self._delimiter) >= width - 1 and "[" not in cell for cell in cells):
                raise DataError(f"{self.name}, line {line}: a quote opens here, and swallows the next rows. Close it.")
            yield line, cells, ""


def _bracket_depth(data: bytes) -> int:
    """How deeply the brackets in `data` nest. A closing bracket without an opening one is ignored."""
    brackets = np.frombuffer(data.translate(None, bytes(set(range(256)) - set(b"[]{}"))), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    depths = np.cumsum(np.where(opens, np.int8(1), np.int8(-1)), dtype=np.int32)
    return int((depths - np.minimum.accumulate(depths.clip(None, 0))).max(initial=0))


def _is_too_deep(data: bytes) -> bool:
    """Whether JSON nests past the limit. Parsers written in C overflow their stack on such text."""
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH or _bracket_depth(data) <= MAX_DEPTH:
        return False
    without_strings = re.sub(rb'"(?:[^"\\\n]++|\\.)*+"?', b"", data)
    return _bracket_depth(without_strings) > MAX_DEPTH


def _parse_object(line: str) -> dict[str, Any] | str:
    """The object in one line, or what is wrong with the line."""
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        if error.pos >= len(line) or error.msg.startswith("Unterminated"):
            return "it is cut off"
        return f"it is not JSON at character {error.colno} ({error.msg.lower()})"
    except RecursionError:
        return TOO_DEEP
    except ValueError as error:  # such as a number with too many digits
        return str(error)
    return value if isinstance(value, dict) else "it is not a JSON object"


def _parse_lines(text: str, first_line: int) -> Iterator[JsonRecord]:
    check_each_line = _is_too_deep(text.encode())
    for number, line in enumerate(text.split("\n"), first_line):
        line = line.strip(" \t\ufeff\x1a").removesuffix(",")
        if line and not line.startswith(("#", "//", "```")):
            yield number, TOO_DEEP if check_each_line and _is_too_deep(line.encode()) else _parse_object(line)


def _parse_document(file: TextFile, schema: Schema) -> list[JsonRecord]:
    """The items of a file that is one JSON value, or several indented objects."""
    text = file.head(blocks.MAX_CELL_BYTES + 1)
    if len(text) > blocks.MAX_CELL_BYTES:
        limit = blocks.MAX_CELL_BYTES >> 20
        raise DataError(f"{file.name} is one JSON value past the limit of {limit} MB. Write one step a line.")
    if _is_too_deep(text.encode()):
        raise DataError(f"{file.name}: {TOO_DEEP}.")
    decoder, not_space = json.JSONDecoder(), re.compile(r"\S")
    text, items, position = re.sub(_COMMENT_LINE, "", text), [], 0
    try:
        while next_value := not_space.search(text, position):
            value, position = decoder.raw_decode(text, next_value.start())
            items += value if isinstance(value, list) else [value]
    except json.JSONDecodeError as error:
        location = f"{file.name}, line {error.lineno}, character {error.colno}"
        raise DataError(f"{location}: the JSON is cut off or corrupt ({error.msg.lower()}).") from None
    items = unwrapped(items[0], schema) if len(items) == 1 and isinstance(items[0], dict) else items
    objects = (item if isinstance(item, dict | list) else "it is not a JSON object" for item in items)
    return list(enumerate(objects, 1))


def _json_column(rows: list[dict[str, Any]], name: str) -> Any:
    """One key's values: in Arrow if they are scalars of one type, and otherwise as a list."""
    values = [row.get(name) for row in rows]
    types = set(map(type, values)) - {type(None)}
    if len(types) > 1 or types & {dict, list}:
        return values
    try:
        return ArrowColumn(pa.array(values))
    except (pa.ArrowException, OverflowError, UnicodeError):
        return values


class JsonReader(TextReader):
    """JSON with a step, an episode or an RLlib sample batch in each line, or in each item of one document.

    Attributes:
        step_keys: The keys of the first few objects, or `None` if there are no objects or they are sample batches.
    """

    def __init__(self, file: TextFile, head: str, schema: Schema) -> None:
        self._file, self._schema = file, schema
        self._is_document = bool(re.match(r"\s*(\[|\{[ \t]*\n)", re.sub(_COMMENT_LINE, "", head[:_HEAD_LENGTH])))
        records = [] if self._is_document else list(islice(_parse_lines(head, 1), 3 * _SAMPLED_OBJECTS))
        if len(records) == 1 and isinstance(only := records[0][1], dict) and unwrapped(only, schema) != [only]:
            self._is_document = file.head(len(head) + 100).strip() == head.strip()
        if self._is_document:
            records = _parse_document(file, schema)
        values = [record for _, record in records[: 3 * _SAMPLED_OBJECTS] if not isinstance(record, str)]
        has_nested_steps = bool(values) and steps_as_columns(values[0], schema) is not None
        episodes = (steps_as_columns(value, schema) for value in values[:_SAMPLED_OBJECTS])
        objects = [value for value in (episodes if has_nested_steps else values) if isinstance(value, dict)]
        first = objects[0] if objects else {}
        begins_like_batch = '"type": "' in head[:30] and "Batch" in head[:30]
        self._has_batches = first.get("type") in BATCH_TYPES if first else begins_like_batch
        names = [] if self._has_batches else list(first)
        self.step_keys = set().union(*objects) if objects and not self._has_batches else None
        if self._has_batches:
            origin = Origin("rllib-json", "policy")
        elif written_by_rllib(names, str(first.get("obs")).startswith(COMPRESSED_PREFIX)):
            origin = Origin("rllib-rows-jsonl", "policy")
        else:
            origin = Origin("jsonl")
        super().__init__(file.path, file.name, origin, file.size, names, "item" if self._is_document else "line")
        self.has_nested_steps = has_nested_steps
        if origin.format == "jsonl":
            self.list_columns = [name for name in names if isinstance(first[name], list | dict)]

    def chunks(self, keys: Sequence[Any] | None = None, needed: ColumnFilter = list) -> Iterator[Chunk]:
        if self._is_document:
            yield Chunk(0, self._to_blocks(_parse_document(self._file, self._schema)), 1.0)
            return
        for start, text, fraction in self._file.runs(keys):
            block = self.parse_regular(text, start.line)
            yield Chunk(start, [block] if block else self._to_blocks(list(_parse_lines(text, start.line))), fraction)

    @property
    def dialect(self) -> tuple[Any, ...]:
        return *super().dialect, self._is_document, self.step_keys

    def parse_regular(self, text: str, first_line: int) -> Block | None:
        if self._is_document or self._has_batches or self.has_nested_steps:
            return None
        data = text.encode()
        lines, starts, ends = _nonempty_lines(data)
        if not len(lines) or (np.frombuffer(data, np.uint8)[starts] != ord("{")).any() or _is_too_deep(data):
            return None
        # Arrow gives each key a full column, so keys that differ from line to line would take quadratic memory.
        # It may therefore use only the keys of the first lines, and only if they are few.
        sample = data[: ends[:_SAMPLED_OBJECTS][-1]]
        if sample.count(b'":') * len(lines) > _SAMPLED_OBJECTS * len(data):
            return None
        try:
            options = pa_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
            schema = pa_json.read_json(pa.py_buffer(sample), options).schema
            parsing = pa_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
            table = pa_json.read_json(pa.py_buffer(data), options, parsing)
            table.validate(full=True)
        except pa.ArrowException:
            return None
        floats = [column for column in table.columns if pa.types.is_floating(column.type)]
        may_be_rounded = any((pc.max(pc.abs(column)).as_py() or 0) >= 2**53 for column in floats)  # ids past 63 bits
        if may_be_rounded or len(table) != len(lines):
            return None
        return self._block(table_columns(table, table.column_names, self.name), lines + first_line, {})

    def _to_blocks(self, records: list[JsonRecord]) -> list[Block]:
        if self.has_nested_steps:
            records = [(line, steps_as_columns(record, self._schema) or record) for line, record in records]
        records = [(line, "it is not a JSON object" if isinstance(r, list) else r) for line, r in records]
        if self._has_batches:
            builder = BlockBuilder()
            for line, record in records:
                if isinstance(record, dict):
                    builder.add_sample_batch(line, record)
                else:
                    builder.add_broken(line, str(record))
            return builder.blocks()
        if not records:
            return []
        rows = [record if isinstance(record, dict) else {} for _, record in records]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: partial(_json_column, rows, name) for name in names}
        broken = {row: record for row, (_, record) in enumerate(records) if isinstance(record, str)}
        return [self._block(columns, np.array([line for line, _ in records]), broken)]

    def _block(self, columns: dict[str, Any], lines: np.ndarray, broken: dict[int, str]) -> Block:
        """A block of steps. Keys of the file's first object that none of these steps has are empty columns."""
        empty = {name: ArrowColumn(pa.nulls(len(lines))) for name in self.column_names}
        return Block(empty | columns, lines, broken)
