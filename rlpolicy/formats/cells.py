"""Decoding a column of cells into a tree of numeric arrays.

Cells come from Arrow, as Python objects, or as text that a person or a spreadsheet wrote. A row that cannot be decoded
is reported to a `Reject` function and filled with zeros.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpolicy.formats.arrow import (
    EXTENSION_NAME,
    EXTENSION_PARAMETERS,
    ArrowColumn,
    is_list,
    is_text,
    matches,
    pa,
    pc,
    struct_fields,
    to_mask,
)
from rlpolicy.formats.blocks import MAX_DEPTH, TOO_DEEP, describe_error
from rlpolicy.formats.episodes import Tree, join, layout, leaves, map_tree
from rlpolicy.formats.pickles import COMPRESSED_PREFIX, SafeUnpickler

Reject = Callable[[np.ndarray, Callable[[int], str]], None]
"""Takes a mask of bad rows, and a function that says what is wrong with one of them. It may raise to stop reading."""

EMPTY = "it is empty"
MISSING_VALUE = "stands for a missing value"
RAY_PICKLED_OBJECT = b"ray.data.arrow_pickled_object"
RAY_VARIABLE_TENSOR = b"ray.data.arrow_variable_shaped_tensor"
_ARROW_TENSORS = (b"arrow.fixed_shape_tensor", b"arrow.variable_shape_tensor")
_VARIABLE_TENSORS = (RAY_VARIABLE_TENSOR, b"arrow.variable_shape_tensor")

_FLAG_WORDS = {
    "1": ("true", "np.true_", "yes", "t", "y", "wahr", "vrai", "verdadero", "ja"),
    "0": ("false", "np.false_", "no", "f", "n", "falsch", "faux", "falso", "nein"),
}
_MISSING_WORDS = ("na", "n/a", "#n/a", "null", "none", "-")
_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_CURRENCY = "[ \xa0]*[$€£¥][ \xa0]*"
_ACCOUNTING_NEGATIVE = r"^\([$€£¥]?((\d+|\d{1,3}(,\d{3})+)(\.\d+)?)\)$"  # (12.5)
_LEADING_DIGITS = r"^[-+]?[1-9]\d{0,2}"
_AMBIGUOUS = {mark: rf"{_LEADING_DIGITS}[{mark}]\d{{3}}$" for mark in ",."}  # 1,234: thousands, or a fraction?


@dataclass
class UnreadableCell:
    """Stands in a list of values for one that could not be read."""

    cause: str


def decode_column(column: Any, reject: Reject, decimal_mark: str = "") -> Tree:
    """The numbers in any loaded column of a `Block`."""
    if isinstance(column, ArrowColumn):
        return _decode_arrow(column, reject, decimal_mark)
    if isinstance(column, list):
        return _decode_objects(column, reject)
    if isinstance(column, np.ndarray) and column.dtype.kind in "US" and column.ndim == 1:
        return _decode_arrow(ArrowColumn(pa.array(column.astype(str))), reject, decimal_mark)
    for _, leaf in leaves(column):
        if not leaf.size:
            return _reject_all(len(leaf), reject, EMPTY)
        if leaf.dtype.kind not in "biuf":
            return _reject_all(len(leaf), reject, f"it holds {leaf.dtype}, not numbers")
    return map_tree(_as_numbers, column)


def empty_cells(column: Any) -> Any:
    """Which cells of a loaded column are null, NaN or blank text; or `False` for a column of other arrays."""
    if isinstance(column, list):
        return np.array([cell is None or (isinstance(cell, float) and math.isnan(cell)) for cell in column])
    if isinstance(column, ArrowColumn):
        array = column.plain()
        return to_mask((trim_text(array) if is_text(array.type) else array).is_null(nan_is_null=True))
    if isinstance(column, np.ndarray) and column.dtype.kind == "f" and column.size:
        return np.isnan(column).reshape(len(column), -1).all(1)
    return False


def _reject_all(rows: int, reject: Reject, cause: str) -> np.ndarray:
    reject(np.ones(rows, bool), lambda _: cause)
    return np.zeros(rows)


def _decode_subset(good: np.ndarray, reject: Reject, decode: Callable[[Reject], Tree]) -> Tree:
    """Run `decode`, which sees only the `good` rows, and put zeros in the other rows of its result."""
    rows = np.flatnonzero(good)
    if not len(rows):
        return np.zeros(len(good))

    def scatter(leaf: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(good), *leaf.shape[1:]), leaf.dtype)
        whole[rows] = leaf
        return whole

    def reject_in_subset(bad: np.ndarray, why: Callable[[int], str]) -> None:
        reject(scatter(bad), lambda row: why(int(good[:row].sum())))

    return map_tree(scatter, decode(reject_in_subset))


def _other_shape(shape: object, usual: object) -> str:
    return f"it has the shape {shape}, where other rows have {usual}"


# Arrow columns


def _decode_arrow(column: ArrowColumn, reject: Reject, decimal_mark: str = "", depth: int = 0) -> Tree:
    array, metadata = column.plain(), column.metadata or {}
    if is_text(array.type):
        array = trim_text(array)
    if depth > MAX_DEPTH:
        return _reject_all(len(array), reject, TOO_DEEP)

    def decode(inner: ArrowColumn, reject: Reject) -> Tree:
        return _decode_arrow(inner, reject, decimal_mark, depth + 1)

    if array.null_count or not len(array):
        empty = to_mask(array.is_null())
        reject(empty, lambda _: EMPTY)
        return _decode_subset(~empty, reject, lambda reject: decode(ArrowColumn(array.drop_null(), metadata), reject))
    kind = array.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return array.to_numpy(zero_copy_only=False)
    if pa.types.is_decimal(kind):
        return array.cast(pa.float64()).to_numpy()
    if metadata.get(EXTENSION_NAME) == RAY_PICKLED_OBJECT:
        return _decode_each(array, SafeUnpickler().load, reject)
    if metadata.get(EXTENSION_NAME) in _VARIABLE_TENSORS:
        shapes = decode(ArrowColumn(array.field("shape")), reject)
        distinct, which, counts = np.unique(shapes, axis=0, return_inverse=True, return_counts=True)
        usual = distinct[counts.argmax()].tolist()
        reject(np.asarray(which.ravel() != counts.argmax()), lambda row: _other_shape(shapes[row].tolist(), usual))
        return _to_tensors(decode(ArrowColumn(array.field("data")), reject), usual, metadata)
    if pa.types.is_struct(kind) and kind.num_fields:
        parts = {name: decode(inner, reject) for name, inner in struct_fields(array).items()}
        if b"tuple" in metadata:  # our own recordings mark tuples, and keep keys that are not text
            return tuple(parts.values())
        keys = json.loads(metadata.get(b"keys", b"null")) or list(parts)
        return dict(zip(keys, parts.values(), strict=True))
    if is_list(kind):
        tree, shape = _decode_lists(array, reject, decode), declared_shape(metadata)
        if shape is not None and isinstance(tree, np.ndarray) and math.prod(shape) == math.prod(tree.shape[1:]):
            return _to_tensors(tree, shape, metadata)
        return tree
    if is_text(kind):
        return _decode_text(array, reject, decimal_mark)
    if pa.types.is_binary(kind) and array[0].as_py().startswith(COMPRESSED_PREFIX.encode()):
        return _decode_each(array, SafeUnpickler().decompress, reject)
    return _reject_all(len(array), reject, f"it holds {str(kind)!r:.80}, not numbers")


def declared_shape(metadata: dict[bytes, bytes]) -> Any:
    """The shape that a column's metadata gives its flat lists, or `None`."""
    extension = metadata.get(EXTENSION_NAME, b"")
    if extension in _ARROW_TENSORS:
        return json.loads(metadata[EXTENSION_PARAMETERS])["shape"]
    stored = metadata.get(EXTENSION_PARAMETERS if extension.startswith(b"ray.data.arrow_tensor") else b"shape")
    if not stored:
        return None
    return SafeUnpickler().load(stored) if stored.startswith(b"\x80") else json.loads(stored)


def _to_tensors(flat: np.ndarray, shape: Sequence[int], metadata: dict[bytes, bytes]) -> np.ndarray:
    """Give each row `shape`. Arrow may store the axes in another order: logical axis `i` is axis `permutation[i]`."""
    tensors = flat.reshape(len(flat), *shape)
    if metadata.get(EXTENSION_NAME) not in _ARROW_TENSORS:
        return tensors
    parameters = json.loads(metadata.get(EXTENSION_PARAMETERS) or b"{}")
    order = parameters.get("permutation") or parameters.get("permutations")  # Arrow's Rust library writes the second
    return np.ascontiguousarray(tensors.transpose(0, *(axis + 1 for axis in order))) if order else tensors


def _decode_lists(array: Any, reject: Reject, decode: Callable[[ArrowColumn, Reject], Tree]) -> Tree:
    """Lists of the most common length become a new axis. Lists whose entries differ in length become a tuple."""
    lengths = pc.list_value_length(array).to_numpy()
    if (lengths != lengths[0]).any() or not lengths[0]:
        counts = np.bincount(lengths)
        counts[0] = 0
        usual = lengths[0] if counts[lengths[0]] == counts.max() else counts.argmax()
        good = np.asarray((lengths == usual) & (lengths > 0))
        reject(~good, lambda row: _other_shape(f"[{lengths[row]}]", f"[{usual}]") if lengths[row] else EMPTY)
        return _decode_subset(good, reject, lambda reject: _decode_lists(array.filter(good), reject, decode))
    width, entries = int(lengths[0]), array.flatten()
    if is_list(entries.type) and not entries.null_count:
        sizes = pc.list_value_length(entries).to_numpy().reshape(-1, width)
        if (sizes[0] != sizes[0, 0]).any() and (sizes == sizes[0]).all(1).mean() > 0.5:
            return tuple(decode(ArrowColumn(pc.list_element(array, index)), reject) for index in range(width))

    def reject_entries(bad: np.ndarray, why: Callable[[int], str]) -> None:
        by_row = bad.reshape(-1, width)
        first_bad = by_row.argmax(1) + np.arange(len(by_row)) * width
        bad_rows = np.asarray(by_row.any(1))
        reject(bad_rows, lambda row: why(int(first_bad[row])).replace(EMPTY, "one of its entries is empty"))

    tree = decode(ArrowColumn(entries, array.type.value_field.metadata), reject_entries)
    return map_tree(lambda leaf: leaf.reshape(len(array), width, *leaf.shape[1:]), tree)


def _decode_each(array: Any, parse: Callable[[Any], Any], reject: Reject) -> Tree:
    """Parse the cells one at a time. `parse` raises `ValueError` for a bad one."""
    values, bad = [], np.zeros(len(array), bool)
    causes: dict[int, str] = {}
    for row, cell in enumerate(array.to_pylist()):
        try:
            values.append(parse(cell))
        except ValueError as error:
            bad[row], causes[row] = True, describe_error(error)
            if len(causes) == 1:  # report the first at once, so that a file of huge cells is refused quickly
                reject(bad.copy(), causes.__getitem__)
    reject(bad, causes.__getitem__)
    return _decode_subset(~bad, reject, lambda reject: _decode_objects(values, reject))


# Python objects


def _as_numbers(value: Any) -> np.ndarray | None:
    """`value` as one numeric array in native byte order, or `None` if it is not one."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, OverflowError):
        return None
    return array.astype(array.dtype.newbyteorder("="), copy=False) if array.dtype.kind in "biuf" else None


def _decode_objects(values: Sequence[Any], reject: Reject) -> Tree:
    """Decode a list with one value a row: numbers, arrays, lists, or dicts and tuples of them."""
    whole = None if isinstance(values[0], tuple | dict) else _as_numbers(values)
    if whole is not None and whole.size:
        return whole
    trees: dict[int, Tree] = {}
    causes: dict[int, str] = {}
    for row, value in enumerate(values):
        try:
            trees[row] = _decode_object(value)
        except ValueError as error:
            causes[row] = str(error)
            if row == 0:  # report it at once, so that a column of text is given up quickly
                reject(np.arange(len(values)) == 0, causes.__getitem__)
    layouts = {row: layout(tree) for row, tree in trees.items()}
    usual = Counter(layouts.values()).most_common(1)[0][0] if layouts else ""
    good = np.array([layouts.get(row) == usual for row in range(len(values))])
    reject(~good, lambda row: causes[row] if row in causes else _other_shape(layouts[row], usual))
    kept = [tree for row, tree in trees.items() if good[row]]
    return _decode_subset(good, reject, lambda _: join(kept))


def _decode_object(value: Any, depth: int = 0) -> Tree:
    """One value as a tree of arrays with one row. Raises `ValueError` with the cause."""
    if isinstance(value, UnreadableCell):
        raise ValueError(value.cause)
    if depth > MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, str):  # some lines of a log may quote their numbers
        number, bad = _parse_numbers(pa.array([value.strip()]), "")
        if bad[0]:
            raise ValueError(_why_not_a_number(value) if value.strip() else EMPTY)
        return number
    if isinstance(value, dict) and value:
        return {key: _decode_object(part, depth + 1) for key, part in value.items()}
    array = None if isinstance(value, tuple) else _as_numbers(value)
    if array is not None and array.size:
        return array[None]
    if isinstance(value, list | tuple) and value:
        parts = tuple(_decode_object(part, depth + 1) for part in value)
        stacked = _as_numbers(parts) if isinstance(value, list) else None
        return parts if stacked is None else stacked.swapaxes(0, 1)
    raise ValueError(EMPTY if value is None or array is not None else f"{value!r:.60} is not a number")


# Text


def trim_text(texts: Any) -> Any:
    """An Arrow array of text without the space around each entry, and with null where nothing is left."""
    texts = pc.utf8_trim_whitespace(texts)
    empty = pc.equal(pc.binary_length(texts), 0)
    return pc.if_else(empty, None, texts) if pc.any(empty).as_py() else texts


def _decode_text(texts: Any, reject: Reject, decimal_mark: str) -> Tree:
    """Decode numbers, lists or compressed cells. The majority of the first five rows says which."""
    sample = texts[:5].to_pylist()
    if 2 * sum(cell.startswith(COMPRESSED_PREFIX) for cell in sample) >= len(sample):
        return _decode_each(texts, SafeUnpickler().decompress, reject)
    bracketed = [cell for cell in sample if cell.startswith(("[", "(", "{", "array", "tenso"))]
    tuples = [c for c in bracketed if re.match(r"\(\d+,[\d,]+\)", c) or not re.match(_ACCOUNTING_NEGATIVE, c)]
    if 2 * len(tuples) < len(sample):
        numbers, bad = _parse_numbers(texts, decimal_mark)
        reject(bad, lambda row: _why_not_a_number(texts[row].as_py()))
        return numbers
    lists = _split_flat_lists(texts)
    if lists is None:
        return _decode_each(texts, _parse_nested, reject)
    return _decode_arrow(ArrowColumn(lists), reject)  # a program wrote these, so the file's decimal mark does not apply


def _cast_to_numbers(texts: Any) -> np.ndarray | None:
    """The entries as int64, or else as float64; or `None` if any is not a plain number."""
    for kind in (pa.int64(), pa.float64()):
        try:
            texts[:20].cast(kind)  # a cast that fails takes far longer than one that works, so try a few first
            if kind == pa.float64() or not matches(texts, "[.xXeE]").any():
                return np.asarray(texts.cast(kind).to_numpy())
        except pa.ArrowInvalid:
            pass
    return None


def _parse_numbers(texts: Any, decimal_mark: str) -> tuple[np.ndarray, np.ndarray]:
    """The number in each cell, and a mask of the cells that hold none or an ambiguous one."""
    ambiguous = matches(texts, _AMBIGUOUS["."]) if decimal_mark == "," else np.zeros(len(texts), bool)
    if (numbers := _cast_to_numbers(texts)) is not None:
        return numbers, ambiguous
    lower = pc.utf8_lower(texts)
    for digit, words in _FLAG_WORDS.items():
        texts = pc.if_else(pc.is_in(lower, pa.array(words, lower.type)), digit, texts)
    if (numbers := _cast_to_numbers(texts)) is not None:
        return numbers, ambiguous
    is_money = matches(texts, _CURRENCY)
    currency = re.sub("[^$€£¥]", "", texts[int(is_money.argmax())].as_py())
    in_other_currency = is_money & ~matches(texts, re.escape(currency))
    texts = _respell_signs(pc.replace_substring_regex(texts, _CURRENCY, ""))
    if decimal_mark != ".":
        ambiguous = matches(texts, _AMBIGUOUS["." if decimal_mark else ","])
        ambiguous = ambiguous | (is_money & matches(texts, _AMBIGUOUS["."]))
    texts = _respell_numbers(texts, decimal_mark)
    good = matches(texts, _NUMBER)
    numbers = _cast_to_numbers(pc.if_else(good, texts, "0"))
    assert numbers is not None
    return numbers, ambiguous | in_other_currency | ~good


def _respell_signs(texts: Any) -> Any:
    """Rewrite `np.float32(1.5)`, `+1.5`, `(1.5)` and `1.5-` with at most a minus in front."""
    texts = pc.replace_substring_regex(texts, r"^np\.\w+\((.*)\)$", r"\1")
    texts = pc.replace_substring(texts, "\u2212", "-")
    texts = pc.replace_substring_regex(texts, r"^\+", "")
    texts = pc.replace_substring_regex(texts, r"^(\d[\d.,]*)-$", r"-\1")
    return pc.replace_substring_regex(texts, _ACCOUNTING_NEGATIVE, r"-\1")


def _respell_numbers(texts: Any, decimal_mark: str) -> Any:
    """Rewrite `1,5`, `1 234,5` and `150%` as plain numbers."""
    space = "[ '\u2019\xa0\u202f]"
    one_comma = r"|,\d{3}" if decimal_mark == "." else ""
    # For each thousands separator, what must follow the leading digits for it to be one.
    groups_by_separator = {
        ",": r"(,\d{3})+\.\d*|(,\d{3}){2,}" + one_comma,
        r"\.": r"(\.\d{3})+,\d*|(\.\d{3}){2,}",
        space: "(" + space + r"\d{3})+([.,]\d*)?",
    }
    for separator, groups in groups_by_separator.items():
        if (has_groups := matches(texts, f"{_LEADING_DIGITS}({groups})$")).any():
            texts = pc.if_else(has_groups, pc.replace_substring_regex(texts, separator, ""), texts)
    return pc.replace_substring_regex(pc.replace_substring(texts, ",", "."), f"{space}?%$", "e-2")


def _why_not_a_number(cell: str) -> str:
    amount = re.sub(_CURRENCY, "", cell)
    if any(re.match(pattern, amount.strip("()-\u2212")) for pattern in _AMBIGUOUS.values()):
        return f"{cell!r} could be a fraction or a number of thousands; save the file without thousands separators"
    if amount != cell and re.search(r"\d", amount):
        return f"{cell!r:.60} is not an amount in the currency of the rows before it"
    return f"{cell!r:.60} {MISSING_VALUE if cell.lower() in _MISSING_WORDS else 'is not a number'}"


def parse_dates(texts: Any) -> Any:
    """Dates as spreadsheets save them, with or without times, as timestamps; `None` unless all cells are such.

    Raises `ValueError` if it could as well be the day or the month that comes first.
    """
    readings = []
    texts = pc.replace_substring_regex(texts, "[-./]", " ")
    if matches(texts[:1], r"^\d{4} \d\d? \d").all():
        orders = ["%Y %m %d"]
    else:
        year = "%Y" if matches(texts[:1], r"\d{4}").all() else "%y"
        orders = [f"{start} {year}" for start in ("%d %m", "%m %d", "%d %b", "%b %d,")]
        fields = pc.extract_regex(texts, r"^(?P<first>\d\d) \d\d? (?P<last>\d\d?)\b")
        if not fields.null_count and len(fields.field(0).unique()) < len(fields.field(1).unique()):
            orders.append("%y %m %d")  # the year is what changes least
    for order in orders:
        layouts = [order + time for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")]
        for cells in (texts[:1], texts):
            dates = pc.coalesce(*(pc.strptime(cells, layout, "s", error_is_null=True) for layout in layouts))
            if dates.null_count:
                break
        else:
            readings.append(dates)
    if any(dates != readings[0] for dates in readings):
        raise ValueError("its dates could begin with the day, the month or the year. Save them like 2024-01-31")
    return readings[0] if readings else None


def _split_flat_lists(texts: Any) -> Any:
    """Cells such as `[1, 2]`, `(1; 2)` and numpy's `[1. 2.]` as lists of text; `None` unless all are like that."""
    if not matches(texts, r"^(\[[^\[\](){}\"]*\]|\([^\[\](){}\"]*\))$").all():
        return None
    inside = pc.utf8_trim(texts, "[]() \t\n,")
    for separator in ";,":
        if pc.any(pc.match_substring(inside, separator)).as_py():
            return pc.split_pattern(inside, separator)
    return pc.split_pattern_regex(inside, r"\s+")


def _parse_nested(cell: str) -> Any:
    """The value in a cell of JSON, or of what Python prints for lists, dicts, arrays and tensors."""
    if cell.lower() in (*_MISSING_WORDS, "nan"):
        return None
    try:
        try:
            value = json.loads(cell)
        except json.JSONDecodeError:
            value = json.loads(_repr_to_json(cell))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError:
        raise ValueError(f"{cell!r:.60} is not a list of numbers") from None
    _check_depth(value)
    return value


def _repr_to_json(text: str) -> str:
    text = re.sub(r",\s{0,99}(dtype|device)='?[\w.:]+'?", "", text).replace("'", '"')
    text = re.sub(r"\b(?:array|tensor|np\.\w{1,12})\(([^()]*)\)", r"\1", text)
    text = text.replace("(", "[").replace(")", "]")
    text = re.sub(r"\b(?:np\.)?(True|False)_?\b", lambda word: word[1].lower(), text)
    text = re.sub(r"(?<=\d)\.(?!\d)", ".0", text)  # numpy prints 1.0 as `1.`
    text = re.sub(r"(?<=[\d\]e])\s+(?=[-\d\[tf])", ",", text)  # and no commas
    return text.replace(",]", "]")


def _check_depth(value: Any) -> None:
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH + 1):
        contents = (item.values() if isinstance(item, dict) else item for item in containers)
        containers = [item for content in contents for item in content if isinstance(item, dict | list)]
        if not containers:
            return
    raise ValueError(TOO_DEEP)
