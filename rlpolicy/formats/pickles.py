"""Pickled and compressed cells, read without running anything that they name.

`pickle.Unpickler` with a list of allowed names is not enough: `numpy.ndarray` and a dtype's state can be made to read
any address, and a few bytes can ask its memo for gigabytes. So the opcodes that arrays need are interpreted here.
"""

import binascii
import math
import pickletools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlpolicy.formats.blocks import MAX_CELL_BYTES, MAX_DEPTH

COMPRESSED_PREFIX = "BCJNG"
"""How RLlib's compressed cells begin: the base64 of LZ4's magic number."""
MAX_VALUES = 2_000_000
NOT_RUN = "nothing in it was run"

_ALLOWED = {"numpy.dtype": "dtype", "numpy.ndarray": "ndarray"} | {
    f"numpy.{core}.{name}": name.partition(".")[2]
    for core in ("core", "_core")
    for name in ("numeric._frombuffer", "multiarray._reconstruct", "multiarray.scalar")
}
_ALLOWED["ray.cloudpickle.cloudpickle_fast._numpy_frombuffer"] = "_frombuffer"
_BYTES = {"SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_LITERALS = _BYTES | {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "SHORT_BINUNICODE", "BINUNICODE", "NONE"}
_CONSTANTS: dict[str, Any] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass
class _PickledCall:
    """A call that a pickle asks for: an allowed name, its arguments and its state. It is recorded, never made."""

    name: str
    arguments: Any = None
    state: Any = None


def _allowed_call(module: Any, name: Any) -> _PickledCall:
    full = f"{module}.{name}" if isinstance(module, str) and isinstance(name, str) else "?"
    if full not in _ALLOWED:
        raise ValueError(f"its pickle names {full!r:.100}, which is not allowed; {NOT_RUN}")
    return _PickledCall(_ALLOWED[full])


def _interpret(raw: bytes) -> tuple[Any, list[slice]]:
    """The pickle as plain data and `_PickledCall`s, and where its byte strings lie in `raw`."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    payloads, payload_size = [], None

    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for number, (opcode, argument, at) in enumerate(pickletools.genops(raw)):
        code: str = opcode.name
        value: Any = argument
        if number > MAX_VALUES:
            raise ValueError(f"its pickle is past the limit of {MAX_VALUES:,} values")
        if payload_size is not None and at is not None:  # a byte string ends where the next opcode begins
            payloads.append(slice(at - payload_size, at))
        payload_size = len(value) if code in _BYTES else None
        if code in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if value is None else value] = stack[-1]
        elif code in _LITERALS:
            stack.append(value)
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code]())
        elif code in _TUPLES or code == "TUPLE":
            stack.append(tuple(pop(_TUPLES[code] if code in _TUPLES else len(stack) - marks.pop())))
        elif code == "MARK":
            marks.append(len(stack))
        elif code in ("BINGET", "LONG_BINGET"):
            stack.append(memo[value])
        elif code in ("GLOBAL", "STACK_GLOBAL", "INST"):
            stack.append(_allowed_call(*(pop(2) if value is None else value.split(" ", 1))))
        elif code == "REDUCE":
            function, arguments = pop(2)
            stack.append(_PickledCall(function.name, arguments))
        elif code == "BUILD":
            stack[-1].state = stack.pop()
        elif code in ("APPEND", "APPENDS"):
            items = pop(1 if code == "APPEND" else len(stack) - marks.pop())
            stack[-1].extend(items)
        elif code in ("SETITEM", "SETITEMS"):
            items = pop(2 if code == "SETITEM" else len(stack) - marks.pop())
            if not all(isinstance(key, str | int) for key in items[::2]):
                raise ValueError("its pickle has a key that is neither text nor a whole number")
            stack[-1].update(zip(items[::2], items[1::2], strict=True))
        elif code not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"its pickle holds more than arrays (opcode {code}); {NOT_RUN}")
    return stack.pop(), payloads


def plain_dtype(code: Any) -> np.dtype:
    """The dtype of numbers or text that `code` names."""
    if not isinstance(code, str) or not re.fullmatch(r"[<>|=]?[biufUSO]\d{0,8}", code):
        raise ValueError("it holds an array of neither numbers nor text")
    return np.dtype(code)


class _ArrayBuilder:
    """Makes the arrays. It counts what it makes, because a pickle can refer to one value any number of times."""

    def __init__(self) -> None:
        self.values = self.bytes = 0

    def build(self, item: Any, depth: int = 0) -> Any:
        self.values += 1
        self.bytes += len(item) if isinstance(item, bytes | bytearray | str) else 0
        if depth > MAX_DEPTH or self.values > MAX_VALUES or self.bytes > MAX_CELL_BYTES:
            limits = f"{MAX_DEPTH} levels, {MAX_VALUES:,} values and {MAX_CELL_BYTES >> 20} MB"
            raise ValueError(f"its pickle is past the limits of {limits}")
        if isinstance(item, dict):
            return {key: self.build(part, depth + 1) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return type(item)(self.build(part, depth + 1) for part in item)
        if not isinstance(item, _PickledCall):
            return item
        if item.name == "dtype":
            return plain_dtype(item.arguments[0]).newbyteorder(item.state[1] if item.state else "=")
        if item.name == "_reconstruct":
            shape, dtype, fortran, data = self.build(item.state[-4:], depth + 1)
            if isinstance(data, list):  # an array of objects becomes nested lists
                return np.fromiter(data, object, len(data)).reshape(shape).tolist()
            return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
        if item.name == "scalar":
            dtype, data = self.build(item.arguments, depth + 1)
            return np.frombuffer(data, dtype)[0]
        if item.name == "_frombuffer":
            data, dtype, shape, order, *axes = self.build(item.arguments, depth + 1)
            if order == "K" and axes and axes[0] is not None:
                return np.frombuffer(data, dtype).reshape(shape).transpose(axes[0])
            return np.frombuffer(data, dtype).reshape(shape, order="F" if order == "F" else "C")
        raise ValueError("its pickle calls numpy.ndarray, which no saved array does")


class SafeUnpickler:
    """Reads pickled cells. An array that differs from an earlier one only in its numbers is not parsed again."""

    def __init__(self) -> None:
        # By a pickle's length: its bytes before and after the numbers, and the array's dtype and shape.
        self._known: dict[int, tuple[bytes, bytes, np.dtype, tuple[int, ...]]] = {}

    def load(self, raw: bytes) -> Any:
        """The arrays, dicts, tuples, lists, numbers and text in a pickle."""
        if known := self._known.get(len(raw)):
            before, after, dtype, shape = known
            if raw.startswith(before) and raw.endswith(after):
                return np.ndarray(shape, dtype, raw, len(before))
        try:
            plain, payloads = _interpret(raw)
            value = _ArrayBuilder().build(plain)
        except (IndexError, KeyError, AttributeError, TypeError, OverflowError, MemoryError):
            raise ValueError("its pickle is corrupt") from None
        # An empty array takes no memory, but its other axes would once it is split into rows.
        if isinstance(value, np.ndarray) and value.size == 0 and math.prod(filter(None, value.shape)) > MAX_VALUES:
            raise ValueError(f"its pickle is past the limit of {MAX_VALUES:,} values")
        if isinstance(value, np.ndarray) and value.flags.c_contiguous and payloads:
            at = payloads[0 if getattr(plain, "name", "") == "_frombuffer" else -1]
            if raw[at] == value.tobytes():
                self._known[len(raw)] = raw[: at.start], raw[at.stop :], value.dtype, value.shape
        return value

    def decompress(self, text: str | bytes) -> Any:
        """The value in one of RLlib's compressed cells: base64 of an LZ4 frame of a pickle."""
        import lz4.frame

        try:
            frame = binascii.a2b_base64(text)
            # LZ4 shrinks by 255 times at most, and the library sets aside as much as it is allowed to give.
            most = min(256 * len(frame), MAX_CELL_BYTES)
            raw, _, whole = lz4.frame.decompress_chunk(lz4.frame.create_decompression_context(), frame, most)
        except (ValueError, RuntimeError):
            raise ValueError("its compressed cell is corrupt") from None
        if len(raw) >= MAX_CELL_BYTES:
            raise ValueError(f"its compressed cell is past the limit of {MAX_CELL_BYTES >> 20} MB")
        if not whole:
            raise ValueError("its compressed cell is cut off")
        if not raw.startswith(b"\x80") and not raw.endswith(b"."):
            raise ValueError(
                "its compressed cell is no pickle. RLlib used pyarrow.serialize before February 2020, which no "
                "current library reads: load the file with that old Ray, and write it without compress_columns"
            )
        return self.load(raw)

    def decompress_column(self, value: Any) -> Any:
        """`value`, decompressed if it is a compressed cell, or a list of them, or a cell that holds such a list."""
        if isinstance(value, str) and value.startswith(COMPRESSED_PREFIX):
            value = self.decompress(value)
        if isinstance(value, np.ndarray) and value.dtype.kind in "US":
            value = value.astype(str).tolist()
        if isinstance(value, list) and value and isinstance(value[0], str) and value[0].startswith(COMPRESSED_PREFIX):
            cells, value, size = value, [], 0
            for cell in cells:
                value.append(self.decompress(cell))
                size += getattr(value[-1], "nbytes", 0)
                if size > MAX_CELL_BYTES:
                    raise ValueError(f"its compressed cells are past the limit of {MAX_CELL_BYTES >> 20} MB")
        return value
