"""Reading a list of scenarios from a YAML, JSON or CSV file."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from rlpolicy.arguments import to_plain
from rlpolicy.cli import yaml_text
from rlpolicy.cli.config_files import MAX_BYTES, _decode
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.scenarios import planned

_OWN_COLUMNS = ("seed", "name")
_RESULT_COLUMNS = {"episode", "seed", "return", "length", "capped"}
# Thousands, currencies, percentages and the like, which would otherwise reach the environment as text.
_FORMATTED = re.compile(r"[-+−–($€£¥\s]*\d[\d.,'’\s]*[-)%$€£¥\s]*")


def read_scenarios(given: Any) -> Any:
    """The scenarios in the file that `given` names. Anything but a name is returned as it is."""
    if not isinstance(given, str):
        return given
    path = Path(given).expanduser()
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the scenarios in {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is past the limit of {MAX_BYTES // 1024} KB for scenarios.")
    text, suffix = _decode(raw), path.suffix.lower()
    if "\0" in text or raw.startswith(b"PK\x03\x04"):
        raise ConfigError(f"{path} is not UTF-8 text. Save it as CSV (UTF-8), YAML or JSON.")
    is_table = suffix in (".csv", ".tsv")
    found = None if is_table else yaml_text.parse(text.replace("\t", " ") if suffix == ".json" else text, str(path))
    try:
        found = _table(text) if is_table else to_plain(found)
        found = found["scenarios"] if isinstance(found, dict) and list(found) == ["scenarios"] else found
        if "\ufffd" in repr(found):
            raise ConfigError("It has characters that are not UTF-8. Save it as UTF-8.")
        planned([] if found is None else found, None, 0)
    except (ConfigError, TypeError, csv.Error) as error:
        raise ConfigError(f"In {path}: {error}") from None
    return found


def _rows(text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Each row that holds anything, with its line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith(("#", "sep="))]


def _table(text: str) -> list[dict[str, Any]]:
    for delimiter in "\t;,|":
        rows = _rows(text, delimiter)
        headers = [i for i, (_, row) in enumerate(rows) if {cell.lower() for cell in row} & set(_OWN_COLUMNS)]
        if headers and (len(rows[headers[0]][1]) > 1 or delimiter == "|"):
            break
    else:
        raise ConfigError("No header names a column seed or name. The other columns are the options of reset().")
    (_, header), *rows = rows[headers[0] :]
    header = [name.lower() if name.lower() in _OWN_COLUMNS else name for name in header]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ConfigError(f"The column {repeated[0]!r} is there twice. Keep one.")
    is_result = set(header) >= _RESULT_COLUMNS  # as `test --csv` writes it, so that its episodes can be played again
    has_decimal_commas = delimiter != "," and any(re.fullmatch(r"[-+]?\d+,\d+", c) for _, row in rows for c in row)
    scenarios = []
    for line, row in rows:
        if len(row) < len(header) - header.count("") or any(row[len(header) :]):
            raise ConfigError(f"Line {line} has {len(row)} cells, but the header has {len(header)}.")
        scenario: dict[str, Any] = {}
        for name, cell in zip(header, row, strict=False):
            if cell and (not is_result or name in _OWN_COLUMNS or name.startswith("options.")):
                try:
                    _put(scenario, name, cell, delimiter, has_decimal_commas)
                except ConfigError as error:
                    raise ConfigError(f"Line {line}, column {name!r}: {error}") from None
        scenarios.append(scenario)
    return scenarios


def _put(scenario: dict[str, Any], name: str, cell: str, delimiter: str, has_decimal_commas: bool) -> None:
    if not name or name.count(".") >= yaml_text.MAX_DEPTH:
        raise ConfigError(f"{cell!r:.60} needs a column with a name, of under {yaml_text.MAX_DEPTH} levels.")
    *outer, last = [name] if name in _OWN_COLUMNS else ["options", *name.removeprefix("options.").split(".")]
    place = scenario
    for key in outer:
        if not isinstance(place := place.setdefault(key, {}), dict):
            break
    if not isinstance(place, dict) or last in place:
        raise ConfigError("Another column sets the same option.")
    if name == "name" or re.match(r"'[=+\-@]", cell) or (name != "seed" and re.fullmatch(r"0\d+", cell)):
        place[last] = re.sub(r"^'(?=[=+\-@])", "", cell)
    else:
        place[last] = _value(cell, delimiter, has_decimal_commas)


def _value(cell: str, delimiter: str, has_decimal_commas: bool) -> Any:
    if cell.startswith(("[", "{")):
        return yaml_text.parse(cell, "the cell")
    # Three digits after a mark may be thousands. Only between semicolons is a comma surely a decimal one.
    grouped = re.fullmatch(r"[-+]?[1-9]\d{0,2}([.,])\d{3}", cell)
    in_doubt = grouped and (has_decimal_commas if grouped[1] == "." else delimiter != ";")
    is_decimal = re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", cell)
    value = yaml_text.scalar(cell.replace(",", ".") if is_decimal else cell)
    if in_doubt or (isinstance(value, str) and _FORMATTED.fullmatch(cell)):
        raise ConfigError(f"{cell!r:.60} is not a plain number. Write it like 1234.5, with no thousands mark or unit.")
    return value
