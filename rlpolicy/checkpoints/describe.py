"""Arguments as plain data that is equal for equal runs, whether they came from Python or from the command line.

`describe` looks inside functions and objects, so it may also differ by a timestamp that one of them holds.
`outline` only names them, so a difference in it is certainly one of settings. Checkpoints hold both, to be compared
when a run is resumed, so their results must stay as they are.
"""

import hashlib
import inspect
import os
import re
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from rlpolicy.arguments import option_names, to_plain
from rlpolicy.credentials import hidden

_MAX_SHOWN = 100
# Only this much of a large value is compared.
_MAX_ITEMS, _MAX_NUMBERS = 10_000, 1_000_000
_MAX_DEPTH = 8
_MAX_OBJECT_DEPTH = 3
# These say where an object writes, and not what it does.
_FOLDERS = ("dirpath", "save_dir", "log_dir", "video_folder")


def digest(value: Any) -> str:
    """A short hash of plain data."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]


def import_name(named: Any) -> str:
    """The dotted name of a class or function, which is the same whether its file is run or imported."""
    module = getattr(named, "__module__", None) or ""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is not None and "." not in module and Path(file).stem != "__init__":
        path = Path(file).resolve().with_suffix("")
        is_nearby = path.is_relative_to(Path.cwd()) and "site-packages" not in path.parts
        module = ".".join(path.relative_to(Path.cwd()).parts) if is_nearby else path.name
    return f"{module}.{named.__qualname__}"


def is_importable(named: Any) -> bool:
    """Whether this is a class or function that its name alone identifies."""
    return isinstance(named, type) or (isinstance(named, FunctionType) and "<" not in named.__qualname__)


def describe(value: Any, depth: int = _MAX_DEPTH, is_inside: bool = False) -> Any:
    """`value` as plain data. Text that `is_inside` an object may be a secret, so it becomes a digest."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str | os.PathLike):
        return digest(str(value)) if is_inside else str(value)
    if is_importable(value):
        return import_name(value)
    if isinstance(value, ModuleType | Enum):
        return str(value.name if isinstance(value, Enum) else value.__name__)
    if hasattr(type(value), "__array__"):
        with suppress(RuntimeError, TypeError, ValueError):  # a lazy or sparse tensor has no array
            size = getattr(value, "size", 0)
            if not isinstance(value, np.ndarray) and isinstance(size, int | np.integer) and size > _MAX_NUMBERS:
                value = value[: len(value) * _MAX_NUMBERS // size + 1]  # it may lie on the disk, as h5py's does
            return _array(np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value))
    if depth <= 0:
        return type(value).__name__
    inner = partial(describe, depth=depth - 1, is_inside=is_inside)
    if isinstance(value, partial):
        given = inner(({"args": value.args} if value.args else {}) | value.keywords)  # a text, if too deep or too long
        return {"function": inner(value.func), **(given if isinstance(given, dict) else {"args": given})}
    if not isinstance(value, Mapping | list | tuple | set | frozenset | range):
        return _object(value, min(depth, _MAX_OBJECT_DEPTH))
    parts: Any
    if isinstance(value, Mapping):
        parts = {str(key): inner(part) for key, part in islice(value.items(), _MAX_ITEMS) if key not in _FOLDERS}
    elif isinstance(value, set | frozenset):
        parts = sorted(map(inner, value), key=ascii)
    else:
        parts = list(map(inner, islice(value, _MAX_ITEMS)))
    return parts if len(value) <= _MAX_SHOWN else f"[{len(value)}] {digest(parts)}"


def abridged(value: Any) -> Any:
    """A copy of plain data, with its length and a hash in place of each long list or mapping."""
    if not isinstance(value, Mapping | list | tuple):
        return value
    if len(value) > _MAX_SHOWN:
        return describe(value)
    if isinstance(value, Mapping):
        return {key: abridged(part) for key, part in value.items()}
    return type(value)(map(abridged, value))


def outline(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """`value` as plain data, with arrays as hashes, and with only the names of functions and most objects."""
    with suppress(TypeError):
        return to_plain(value)
    if isinstance(value, np.ndarray | Tensor):
        array = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value
        return hashlib.sha256(array.tobytes()).hexdigest()[:16] if array.dtype != object else list(array.shape)
    parts: dict[Any, Any] | None = None
    if isinstance(value, Mapping):
        parts = {str(key): part for key, part in value.items()}
    elif isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif isinstance(value, partial):
        parts = {"function": value.func, "args": value.args, **value.keywords}
    elif is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in fields(value)}
    elif hasattr(value, "unwrapped") and not isinstance(value, type):  # a built environment
        parts = {"class": type(value.unwrapped), "spec": getattr(value, "spec", None)}
    if parts is None or not depth:
        return getattr(value, "__qualname__", type(value).__qualname__)
    return {key: outline(part, depth - 1) for key, part in parts.items()}


def _array(array: np.ndarray) -> str:
    sample = array.flat[:: 1 + array.size // _MAX_NUMBERS]
    content = ascii(describe(sample.tolist(), 2)).encode() if array.dtype == object else sample.tobytes()
    return f"{list(array.shape)} {hashlib.sha256(content).hexdigest()[:8]}"


def _object(value: Any, depth: int) -> dict[str, Any]:
    """Describe a closure by its code and captured variables, and an object by the constructor arguments it keeps."""
    if isinstance(value, FunctionType):
        return {"function": value.__name__, "code": digest(_code(value.__code__))} | _inside(_captured(value), depth)
    if isinstance(value, MethodType):
        return {"function": value.__name__} | _inside({"self": value.__self__}, depth)
    names = {field.name for field in fields(value)} if is_dataclass(value) else set()
    with suppress(TypeError, ValueError):  # a built-in class may have no signature
        names |= option_names(type(value))
    held = getattr(value, "__dict__", {})
    if isinstance(value, Namespace | SimpleNamespace):
        names = set(held)
    kept = {name: held.get(name, held.get(f"_{name}")) for name in sorted(names)}
    if isinstance(value, nn.Module):
        kept["weights"] = sum(weight.numel() for weight in value.parameters() if not nn.parameter.is_lazy(weight))
        kept["layers"] = re.sub(r" at 0x\w+", "", repr(value))
    elif not hasattr(value, "__dict__") and " at 0x" not in (text := repr(value)):  # a date, say
        kept["value"] = text
    return {"class": import_name(type(value))} | _inside(kept, depth)


def _inside(parts: dict[str, Any], depth: int) -> dict[str, Any]:
    known = {name: part for name, part in parts.items() if part is not None and name not in (*_FOLDERS, "seed")}
    return {name: describe(part, depth - 1, is_inside=True) for name, part in hidden(known).items()}


def _code(code: CodeType) -> list[Any]:
    constants = [_code(part) if isinstance(part, CodeType) else describe(part) for part in code.co_consts]
    return [code.co_code, code.co_names, constants]


def _captured(function: FunctionType) -> dict[str, Any]:
    """The variables that a function reads from around it, and its defaults."""
    found = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            found[name] = cell.cell_contents
    parameters = inspect.signature(function).parameters.values()
    found |= {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}
    return {name: part for name, part in found.items() if not isinstance(part, ModuleType)}
