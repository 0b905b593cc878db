"""Numbers, flags and lists as people and spreadsheets write them in text cells."""

import json
import re
from typing import Any

import numpy as np

from rlpolicy.formats.arrow import pa, pc
from rlpolicy.formats.blocks import TOO_DEEP, check_depth

_NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
_WORDS = {
    "1": ("true", "np.true_", "yes", "t", "y", "wahr", "vrai", "verdadero", "ja"),
    "0": ("false", "np.false_", "no", "f", "n", "falsch", "faux", "falso", "nein"),
}
_NOTHING = ("na", "n/a", "#n/a", "null", "none", "-")
_EITHER = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"  # a thousand and more, or a fraction
BRACKETED = r"^\((\d+(\.\d+)?|\d{1,3}(,\d{3})+\.\d+)\)$"
"""A negative number as accountants write it."""
_GROUPS = r"^[-+]?[1-9]\d{0,2}"


def trimmed(array: Any) -> Any:
    """Text without the space around it, and null where nothing is left."""
    array = pc.utf8_trim_whitespace(array)
    empty = pc.equal(pc.binary_length(array), 0)
    return pc.if_else(empty, None, array) if pc.any(empty).as_py() else array


def _matches(array: Any, pattern: str) -> Any:
    return pc.match_substring_regex(array, pattern)


def _cast(array: Any) -> np.ndarray | None:
    # A cast that fails takes far longer than one that works, so a few cells are tried first.
    for kind in (pa.int64(), pa.float64()):
        try:
            array[:20].cast(kind)
            if kind == pa.float64() or not pc.any(_matches(array, "[.xXeE]")).as_py():
                return np.asarray(array.cast(kind).to_numpy())
        except pa.ArrowInvalid:
            pass
    return None


def numbers(array: Any, decimal: str) -> tuple[np.ndarray, np.ndarray]:
    """The number in each cell, and which cells hold none. `decimal` is the file's decimal mark, if that is known."""
    doubtful = np.zeros(len(array), bool)
    if decimal == ",":
        doubtful = _matches(array, _EITHER.replace("[.,]", r"\.")).to_numpy(zero_copy_only=False)
    if (values := _cast(array)) is not None:
        return values, doubtful
    lower = pc.utf8_lower(array)
    for digit, words in _WORDS.items():
        array = pc.if_else(pc.is_in(lower, pa.array(words, lower.type)), digit, array)
    if (values := _cast(array)) is not None:
        return values, doubtful
    if not decimal:
        doubtful = _matches(array, _EITHER.replace("[.,]", ",")).to_numpy(zero_copy_only=False)
    array = pc.replace_substring_regex(array, r"^np\.\w+\((.*)\)$", r"\1")
    array = pc.replace_substring_regex(pc.replace_substring(array, "\u2212", "-"), r"^\+", "")
    array = pc.replace_substring_regex(array, BRACKETED, r"-\1")
    with_commas = r"((,\d{3})+\.\d*|(,\d{3}){2,}" + (r"|,\d{3})$" if decimal == "." else ")$")
    spaces = "[ '\u2019\xa0\u202f]"
    for mark, rest in (
        (",", with_commas),
        (r"\.", r"((\.\d{3})+,\d*|(\.\d{3}){2,})$"),
        (spaces, "(" + spaces + r"\d{3})+([.,]\d*)?$"),
    ):
        if pc.any(in_groups := _matches(array, _GROUPS + rest)).as_py():
            array = pc.if_else(in_groups, pc.replace_substring_regex(array, mark, ""), array)
    array = pc.replace_substring(array, ",", ".")
    good = _matches(array, _NUMBER)
    values = _cast(pc.if_else(good, array, "0"))
    assert values is not None
    return values, doubtful | ~good.to_numpy(zero_copy_only=False)


def why_no_number(cell: str) -> str:
    """What is wrong with a cell that `numbers` refused."""
    if re.match(_EITHER, cell):
        return f"{cell!r} could be a fraction or a number of thousands; save the file without thousands separators"
    return f"{cell!r:.60} {'stands for a missing value' if cell.lower() in _NOTHING else 'is not a number'}"


def flat_lists(array: Any) -> Any:
    """Cells such as `[1, 2]`, `(1; 2)` and numpy's `[1. 2.]` as lists of text; `None` unless all are like that."""
    if not pc.all(_matches(array, r"^(\[[^\[\](){}\"]*\]|\([^\[\](){}\"]*\))$")).as_py():
        return None
    inside = pc.utf8_trim(array, "[]() \t\n,")
    for mark, pattern in ((";", ";"), (",", ","), (" ", r"\s+")):
        if mark == " " or pc.any(pc.match_substring(inside, mark)).as_py():
            return pc.split_pattern_regex(inside, pattern) if mark == " " else pc.split_pattern(inside, mark)


def nested(cell: str) -> Any:
    """The value in a cell of JSON, or of what Python prints for lists, dicts and arrays."""
    if cell.lower() in (*_NOTHING, "nan"):
        return None
    try:
        try:
            value = json.loads(cell)
        except json.JSONDecodeError:
            text = re.sub(r",\s{0,99}(dtype|device)='?[\w.:]+'?", "", cell).replace("'", '"')
            text = re.sub(r"\b(?:array|tensor|np\.\w{1,12})\(([^()]*)\)", r"\1", text)
            text = re.sub(
                r"\b(?:np\.)?(True|False)_?\b", lambda word: word[1].lower(), text.translate({40: "[", 41: "]"})
            )
            text = re.sub(r"(?<=[\d\]e])\s+(?=[-\d\[tf])", ",", re.sub(r"(?<=\d)\.(?!\d)", ".0", text))
            value = json.loads(text.replace(",]", "]"))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError:
        raise ValueError(f"{cell!r:.60} is not a list of numbers") from None
    check_depth(value)
    return value
