"""Reading a run's YAML and the plain part of its checkpoint, without building any object that they name."""

import io
import itertools
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

MAX_YAML_BYTES = 2**20
MAX_VALUES = 20_000
MAX_PICKLE_BYTES = 2**24

_TAG = "tag:yaml.org,2002:"


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in `path`. Lightning writes tuples and objects with Python's tags, which a safe load refuses.

    Raises:
        ValueError: With the reason, if it cannot be read.
    """
    if path.stat().st_size > MAX_YAML_BYTES:
        raise ValueError(f"it is past the limit of {MAX_YAML_BYTES // 2**20} MB")
    try:
        content = _plain(yaml.compose(path.read_bytes(), yaml.SafeLoader), itertools.count())
    except (yaml.YAMLError, RecursionError, KeyError):
        raise ValueError("it is not valid YAML") from None
    if not isinstance(content, dict):
        raise ValueError("it holds no settings")
    return content


def _plain(node: Any, seen: Iterator[int]) -> Any:
    if next(seen) > MAX_VALUES:  # aliases count in full
        raise ValueError(f"it is past the limit of {MAX_VALUES:,} values")
    if node is None:
        return None
    kind = node.tag.removeprefix(_TAG)
    if isinstance(node, yaml.MappingNode):
        content: Any = {str(_plain(key, seen)): _plain(value, seen) for key, value in node.value}
    elif isinstance(node, yaml.SequenceNode):
        content = [_plain(item, seen) for item in node.value]
    elif kind in ("null", "bool", "int", "float"):
        return yaml.constructor.SafeConstructor().construct_object(node)
    else:
        content = node.value
    name = kind.partition(":")[2]  # as in python/name:my_envs.Warehouse
    return content if not name else {name: content} if content else name


class _Nothing(dict[Any, Any]):
    """Stands for every tensor, class and function."""

    def __init__(self, *arguments: Any) -> None:
        pass


class _Unpickler(pickle._Unpickler):  # the C one allocates as much as a file's memo index asks for
    def find_class(self, module: str, name: str) -> Any:
        return _Nothing

    def persistent_load(self, identifier: Any) -> None:
        return None


def read_section(checkpoint: Path) -> dict[str, Any]:
    """rlpolicy's own section of a checkpoint, or nothing. `torch.load` would cost seconds of importing."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            (entry,) = (entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl"))
            with archive.open(entry) as file:
                return dict(_Unpickler(io.BytesIO(file.read(MAX_PICKLE_BYTES))).load()["rlpolicy"])
    except Exception:  # a damaged pickle can raise anything, and the curves do not depend on it
        return {}
