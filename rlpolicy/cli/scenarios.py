"""Reading a list of scenarios from a YAML, JSON or CSV file."""

import csv
import io
import re
from collections import Counter
from typing import Any

from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.scenarios import planned
from rlpolicy.storage import as_path
from rlpolicy.yaml_files import MAX_DEPTH, parse_yaml, read_text, read_yaml, scalar

_OWN_COLUMNS = ("seed", "name")
_RESULT_COLUMNS = {"episode", "seed", "return", "length", "capped"}
# Thousands, currencies, percentages and the like, which would otherwise reach the environment as text.
_FORMATTED = re.compile(r"[-+−–($€£¥\s]*+\d[\d.,．'’\s]*+[-)%$€£¥\s]*+")
# With both marks, as in 1,500.25 or 1 500,25, there is no doubt which is which.
_GROUPED = re.compile(r"(?P<whole>[-+]?[1-9]\d{0,2}([.,'’\s])\d{3}(\2\d{3})*)(?!\2)[.,](?P<fraction>\d+)")
_QUOTED = re.compile("^'")  # in a table of results, also text that looks like another value
_ESCAPED = re.compile(r"^'(?=[=+\-@])")  # text that a spreadsheet would take for a formula

Rows = list[tuple[int, list[str]]]
"""Cells, with the number of their line."""


def read_scenarios(given: Any) -> Any:
    """The scenarios in the file that `given` names. Anything but a name is returned as it is."""
    if not isinstance(given, str):
        return given
    path = as_path(given)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    found: Any = read_text(path) if is_table else read_yaml(path)
    try:
        if is_table:
            found = _table(found)
        elif isinstance(found, dict) and list(found) == ["scenarios"]:
            found = found["scenarios"]
        if "\ufffd" in repr(found):
            raise ConfigError("It has characters that are not UTF-8. Save it as UTF-8.")
        planned([] if found is None else found, None, 0)  # so that an error names the file
    except (ConfigError, csv.Error) as error:
        raise ConfigError(f"In {path}: {error}") from None
    return found


def _header_and_rows(text: str) -> tuple[list[str], Rows, str]:
    """The header, the rows below it, and the delimiter. The header is the first row with a cell seed or name."""
    for delimiter in "\t;,|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
        start = next((i for i, (_, row) in enumerate(rows) if {c.lower() for c in row} & set(_OWN_COLUMNS)), None)
        if start is not None and (len(rows[start][1]) > 1 or delimiter == "|"):
            break
    else:
        raise ConfigError("No header names a column seed or name. The other columns are the options of reset().")
    header = [name.lower() if name.lower() in _OWN_COLUMNS else name for name in rows[start][1]]
    if repeated := [name for name, times in Counter(header).items() if name and times > 1]:
        raise ConfigError(f"The column {repeated[0]!r} is there twice. Keep one.")
    rows = [(line, row) for line, row in rows[start + 1 :] if not (row[0].startswith("# ") and not any(row[1:]))]
    width = max(index for index, name in enumerate(header, 1) if name)
    for line, row in rows:
        if len(row) < width or any(row[width:]):
            raise ConfigError(f"Line {line} has {len(row)} cells, but the header has {width}.")
    if rows and re.fullmatch(r"(grand )?totals?:?|sum|average|mean", rows[-1][1][0].lower()):
        raise ConfigError(f"Line {rows[-1][0]} looks like a row of totals. Remove it, or give it another name.")
    return header[:width], rows, delimiter


def _table(text: str) -> list[dict[str, Any]]:
    header, rows, delimiter = _header_and_rows(text)
    is_result = set(header) >= _RESULT_COLUMNS  # as `test --csv` writes it, so that its episodes can be played again
    has_decimal_commas = delimiter != "," and any(re.fullmatch(r"[-+]?\d+,\d+", c) for _, row in rows for c in row)
    scenarios: list[dict[str, Any]] = [{} for _ in rows]
    for index, name in enumerate(header):
        if is_result and not (name in _OWN_COLUMNS or name.startswith("options.")):
            continue
        cells = [(line, row[index], own) for (line, row), own in zip(rows, scenarios, strict=True) if row[index]]
        has_zeros = name != "seed" and not is_result and any(re.fullmatch(r"0\d+", cell) for _, cell, _ in cells)
        are_codes = name == "name" or has_zeros  # with 007 in the column, 120 is text too
        escaped = _QUOTED if is_result and name != "name" else _ESCAPED
        kinds: dict[type, tuple[int, str]] = {}  # the first line and cell of each type
        for line, cell, scenario in cells:
            try:
                is_text = are_codes or escaped.match(cell)
                value = escaped.sub("", cell) if is_text else _value(cell, delimiter, has_decimal_commas)
                _put(scenario, name, value)
            except ConfigError as error:
                raise ConfigError(f"Line {line}, column {name!r}: {error}") from None
            kinds.setdefault(float if type(value) is int else type(value), (line, cell))
        if float in kinds and str in kinds and not is_result:
            raise ConfigError(
                f"Line {kinds[str][0]}, column {name!r}: {kinds[str][1]!r:.60} is text among numbers. "
                "Leave the cell empty to leave the option out; to mix the two, use YAML."
            )
    return scenarios


def _put(scenario: dict[str, Any], name: str, value: Any) -> None:
    """Store a cell in its scenario. The column `shop.size` is `options["shop"]["size"]`."""
    if not name or name.count(".") >= MAX_DEPTH:
        raise ConfigError(f"{value!r:.60} needs a column with a name, of under {MAX_DEPTH} levels.")
    *outer, last = [name] if name in _OWN_COLUMNS else ["options", *name.removeprefix("options.").split(".")]
    place = scenario
    for key in outer:
        if not isinstance(place := place.setdefault(key, {}), dict):
            break
    if not isinstance(place, dict) or last in place:
        raise ConfigError("Another column sets the same option.")
    place[last] = value


def _value(cell: str, delimiter: str, has_decimal_commas: bool) -> Any:
    if cell.startswith(("[", "{")):
        return parse_yaml(cell, "the cell")
    cell = re.sub(r"^−(?=\d)", "-", cell)
    if parts := _GROUPED.fullmatch(cell):
        return scalar(re.sub(r"[^-+\d]", "", parts["whole"]) + "." + parts["fraction"])
    # Three digits after a mark may be thousands. Only between semicolons is a comma surely a decimal one.
    grouped = re.fullmatch(r"[-+]?[1-9]\d{0,2}([.,])\d{3}", cell)
    in_doubt = grouped and (has_decimal_commas if grouped[1] == "." else delimiter != ";")
    is_decimal = re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", cell)
    value = scalar(cell.replace(",", ".") if is_decimal else cell)
    if in_doubt or (isinstance(value, str) and _FORMATTED.fullmatch(cell)):
        raise ConfigError(f"{cell!r:.60} is not a plain number. Write it like 1234.5, with no thousands mark or unit.")
    return value
