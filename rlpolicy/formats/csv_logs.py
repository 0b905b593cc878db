"""CSV with one step a row, as programs and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats.arrow import pa, pa_csv, pc
from rlpolicy.formats.blocks import Block, Chunk, Source, cause_of
from rlpolicy.formats.episodes import Origin
from rlpolicy.formats.lines import TextFile
from rlpolicy.formats.parquet import columns_of
from rlpolicy.formats.schema import Schema

_TITLE_LINES = 50
_TOTALS = r"(?i)^\s*((grand |sub)?totals?|sum|summe|gesamt|average):?\s*$"


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip().strip("\ufeff\u200b").removeprefix("# ") for cell in cells]


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """The mark that the numbers show, where it cannot be one between thousands."""
    text = "\n".join(cells)
    fraction = r"(?m)^[-+\u2212]?(0{0}\d+|\d+{0}(\d{{1,2}}|\d{{4,}})|\d{{4,}}{0}\d+)([eE][-+]?\d+)?$"
    commas, points = (len(re.findall(fraction.format(mark), text)) for mark in (",", r"\."))
    if commas or points:
        return "," if commas > points else "."
    return "," if delimiter == ";" and re.search(r"(?m)^-?\d+,\d+$", text) else ""


class Csv(Source):
    """The header is the line, and the delimiter the one, that give the most names known to the schema."""

    unit = "line"

    def __init__(self, file: TextFile, head: str, schema: Schema) -> None:
        self.file, self.path, self.name, self.weight, self.origin = file, file.path, file.name, file.size, Origin("csv")
        lines, best = head.split("\n"), (-1, 0)
        for number, line in enumerate(lines[:_TITLE_LINES]):
            for delimiter in (mark for mark in ",;\t|" if mark == "," or mark in line):
                cells = _cells(line, delimiter)
                known = sum(schema.knows(cell) for cell in cells[:200] if not cell[:1].isdigit())
                if (score := (known if len(cells) > 1 else 0, sum(map(bool, cells)))) > best:
                    best, self.names, self.delimiter, self.skip = score, cells, delimiter, number + 1
            if best[0] >= 3 and number >= self.skip and re.search(r"(^|[,;\t|])[-\d]", line):
                break
        if all(re.fullmatch(r"[-+\d.,eE]*|(?i:true|false)", name) for name in self.names):
            raise DataError(f"{self.name} has no header. Add a first line of names, such as obs_0,obs_1,action,reward.")
        for number, line in enumerate(lines[: self.skip - 1], 1):
            figures = sum(bool(re.match(r"[-\[]*\d", cell)) for cell in _cells(line, self.delimiter))
            if best[0] >= 3 and figures >= max(3, len(self.names) - 2):
                raise DataError(f"{self.name}, line {number}, looks like a step, but the header comes after it.")
        sample = [cell for line in lines[self.skip :][:200] for cell in _cells(line, self.delimiter)]
        self.decimal = _decimal_mark(sample, self.delimiter)

    def chunks(self, keys: Sequence[Any] | None = None, needed: Callable[[list[str]], Any] = list) -> Iterator[Chunk]:
        for key, text, share in self.file.runs(keys, self.skip, quoted=True):
            table, places, broken = self._regular(text, key[-1]) or self._irregular(text, key[-1])
            first = pc.utf8_trim(table.column(0), " \t\ufeff")
            filler = pc.equal(first, self.names[0]) if self.names[0] else pc.equal(first, "")
            filler = pc.or_(filler, pc.equal(first, "")).to_numpy(zero_copy_only=False).copy()
            # Rows with nothing in them, and the header again where files were joined, are not steps.
            for column, name in zip(table.columns[1:], self.names[1:], strict=True):
                if filler.any():
                    cells = pc.utf8_trim_whitespace(column.filter(filler))
                    filler[filler] = pc.is_in(cells, pa.array(["", name])).to_numpy(zero_copy_only=False)
            filler[list(broken)] = False
            if filler.any():
                moved = np.cumsum(~filler) - 1
                table, places = table.filter(~filler), places[~filler]
                broken = {int(moved[row]): cause for row, cause in broken.items()}
            totals = pc.match_substring_regex(table.column(0), _TOTALS).to_numpy(zero_copy_only=False)
            broken |= dict.fromkeys(np.flatnonzero(totals).tolist(), "it is a row of totals, not a step")
            if len(places):
                yield Chunk(key, [Block(columns_of(table, self.names, self.name), places, broken)], share)

    def _regular(self, text: str, line: int) -> tuple[Any, np.ndarray, dict[int, str]] | None:
        """The rows, if each is one line with a cell for each name. Arrow reads these without Python objects."""
        data = text.encode()
        if f'{self.delimiter} "' in text or text.count('"') % 2:
            return None
        names = [str(index) for index in range(len(self.names))]
        try:
            table = pa_csv.read_csv(
                pa.py_buffer(data),
                pa_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                pa_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
                pa_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        breaks = np.flatnonzero(np.frombuffer(data + b"\n", np.uint8) == ord("\n"))
        filled = np.flatnonzero(np.diff(breaks, prepend=-1) > 1)
        return (table.rename_columns(self.names), filled + line, {}) if len(filled) == len(table) else None

    def _irregular(self, text: str, line: int) -> tuple[Any, np.ndarray, dict[int, str]]:
        width, places, broken = len(self.names), [], {}
        rows: list[list[str]] = []
        needed = max(index for index, name in enumerate(self.names) if name) + 1
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        reader = csv.reader(io.StringIO(text), delimiter=self.delimiter, skipinitialspace=True)
        while True:
            place, cause = line + reader.line_num, ""
            try:
                if (cells := next(reader, None)) is None:
                    break
            except csv.Error as error:
                cells, cause = [], cause_of(error)
            if not cause and (
                not "".join(cells).strip(" \t\x1a") or (re.match(r"#(?!\d)|```", cells[0]) and len(cells) != width)
            ):
                continue
            spanned = line + reader.line_num - place
            if spanned > 1 and any(cell.count(self.delimiter) >= width - 1 and "[" not in cell for cell in cells):
                raise DataError(f"{self.name}, line {place}: a quote opens here, and takes in the next rows. Close it.")
            if not cause and (len(cells) < needed or "".join(cells[width:]).strip()):
                cause = f"it has {len(cells)} cells, but the header has {width}"
                cause += f", so it stops before the column {self.names[len(cells)]!r:.60}" if len(cells) < width else ""
            if cause:
                broken[len(rows)], cells = cause, []
            rows.append((cells + [""] * width)[:width])
            places.append(place)
        columns = [pa.array([row[index] for row in rows], pa.string()) for index in range(width)]
        return pa.Table.from_arrays(columns, self.names), np.array(places, np.int64), broken
