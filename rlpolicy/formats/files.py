"""Finding the files of a recording."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlpolicy.errors import ConfigError, DataError
from rlpolicy.formats.blocks import reading
from rlpolicy.formats.schema import Schema

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

DATA_SUFFIX = re.compile(r"(?i)\.(parquet|pq|json|jsonl|ndjson|csv|tsv|npz|hdf5|h5|arrow|feather|zip|gz|bz2|xz)$")
_NEVER_DATA = re.compile(r"(?i)(\.(md|rst|py|ya?ml|bak|old|orig|tmp|part)|~)$")
_BINARY = (b"PAR1", b"ARROW1", b"\x89HDF")


def natural_order(path: str) -> list[Any]:
    """A key that sorts `part-2` before `part-10`."""
    return [
        [int(run) if index % 2 else run for index, run in enumerate(re.split(r"([0-9]+)", part))]
        for part in Path(path).parts
    ]


def first_bytes(path: str, size: int = 8) -> bytes:
    """The beginning of a file."""
    with reading(path), open(path, "rb") as file:
        return file.read(size)


def _inside(folder: str) -> Iterator[str]:
    seen = set()
    for root, folders, names in os.walk(folder, followlinks=True, onerror=_unlisted):
        if (real := os.path.realpath(root)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX", "_temporary")))
        yield from (os.path.join(root, name) for name in names if not name.startswith((".", "~$", "_SUCCESS")))


def _unlisted(error: OSError) -> None:
    raise DataError(f"Cannot list {error.filename}: {error.strerror}.")


def _is_data(file: str, schema: Schema) -> bool:
    """By its ending, by its first bytes, or by a first line that names observations and actions."""
    if DATA_SUFFIX.search(file) or (head := first_bytes(file, 1 << 16)).startswith(_BINARY):
        return True
    line = head.decode("utf-8-sig", "replace").lstrip().partition("\n")[0]
    names = re.findall(r'"([^"]{1,80})":', line) if line.startswith("{") else re.split(r'"?[,;\t|]"?', line.strip('"'))
    is_batch = re.match(r'\{"type": ?"\w+Batch"', line)
    has_steps = is_batch or all(schema.finds([column], names[:2000]) for column in ("obs", "actions"))
    return bool(has_steps) and not _NEVER_DATA.search(file)


def _expand(name: str, schema: Schema, others: list[str]) -> list[str]:
    """The data files that `name` stands for. Other files in its folders are added to `others`."""
    path = os.path.expanduser(name)
    matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    if not matches:
        remote = " Only local files can be read: download it first." if "://" in name else ""
        raise DataError(f"There is no file or folder {name!r}.{remote}")
    found: list[str] = []
    for match in matches:
        for file in _inside(match) if os.path.isdir(match) else [match]:
            named = file == match and (file == path or not path.endswith("*"))
            is_data = os.path.isfile(file) and (named or _is_data(file, schema))
            (found if is_data else others).append(file)
    if not found:
        there = f"only others, such as {others[0]}" if others else "it is empty"
        raise DataError(f"{name} holds no data files: {there}. Parquet, JSON lines, CSV, .npz and HDF5 can be read.")
    return sorted(found, key=natural_order)


def find_files(paths: Paths, schema: Schema) -> tuple[list[str], list[str]]:
    """The data files in `paths`, each once, and the other files that lie among them."""
    names = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(names, Sequence) or not names or not all(isinstance(n, str | os.PathLike) for n in names):
        raise ConfigError(f"The data's path must be a file, a folder, a glob or a list of them, not {paths!r:.80}.")
    others: list[str] = []
    files: dict[str, str] = {}
    for name in names:
        for file in _expand(os.fspath(name), schema, others):
            files.setdefault(os.path.realpath(file), file)
    return list(files.values()), others
