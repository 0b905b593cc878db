"""Finding the files of a recording, and telling their formats from their content."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rlpolicy.errors import ConfigError, DataError
from rlpolicy.formats.blocks import Source, reading
from rlpolicy.formats.episodes import Origin
from rlpolicy.formats.parquet import Feather, Parquet, open_parquet
from rlpolicy.formats.schema import Schema

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_DATA = re.compile(r"(?i)\.(parquet|pq|json|jsonl|ndjson|csv|tsv|npz|hdf5|h5|arrow|feather|zip|gz|bz2|xz)$")
_BINARY = (b"PAR1", b"ARROW1", b"\x89HDF")


def _natural(path: str) -> list[Any]:
    """A key that sorts `part-2` before `part-10`."""
    return [
        [int(run) if index % 2 else run for index, run in enumerate(re.split(r"([0-9]+)", part))]
        for part in Path(path).parts
    ]


def _head(path: str) -> bytes:
    with reading(path), open(path, "rb") as file:
        return file.read(8)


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


def _expand(name: str, others: list[str]) -> list[str]:
    """The data files that `name` stands for. Other files in its folders are added to `others`."""
    path = os.path.expanduser(name)
    matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    if not matches:
        remote = " Only local files can be read: download it first." if "://" in name else ""
        raise DataError(f"There is no file or folder {name!r}.{remote}")
    found: list[str] = []
    for match in matches:
        for file in _inside(match) if os.path.isdir(match) else [match]:
            is_data = os.path.isfile(file) and (file == match or _DATA.search(file) or _head(file).startswith(_BINARY))
            (found if is_data else others).append(file)
    if not found:
        there = f"only others, such as {others[0]}" if others else "it is empty"
        raise DataError(f"{name} holds no data files: {there}. Parquet, JSON lines, CSV, .npz and HDF5 can be read.")
    return sorted(found, key=_natural)


def _sources(path: str, schema: Schema) -> list[Source]:
    head = _head(path)
    if head.startswith(b"ARROW1"):
        return [Feather(path)]
    with open_parquet(path) as file:
        return [Parquet(path, file)]


def find_sources(paths: Paths, schema: Schema) -> tuple[list[Source], list[str]]:
    """The sources in `paths`, each once, and notes on the files that were passed over."""
    names = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(names, Sequence) or not names or not all(isinstance(n, str | os.PathLike) for n in names):
        raise ConfigError(f"The data's path must be a file, a folder, a glob or a list of them, not {paths!r:.80}.")
    others: list[str] = []
    files: dict[str, str] = {}
    for name in names:
        for file in _expand(os.fspath(name), others):
            files.setdefault(os.path.realpath(file), file)
    sources = []
    for file in files.values():
        with reading(file):
            sources += _sources(file, schema)
    notes = [f"Passed over {len(set(others)):,} files that are not data, such as {min(others)}."] if others else []
    return sources, notes


def origin_of(sources: list[Source], action_units: str | None, notes: list[str]) -> Origin:
    """What all the sources say together."""
    origin = sources[0].origin.copy()
    origin.agent_spaces = {}
    for source in sources:
        own = source.origin
        if action_units is None and own.action_units != origin.action_units:
            raise DataError(
                f"{sources[0].name} ({sources[0].origin.format}) holds actions in the {origin.action_units}'s units, "
                f"but {source.name} ({own.format}) in the {own.action_units}'s. Read them apart, or set action_units."
            )
        pairs = [(origin.observation_space, own.observation_space), (origin.action_space, own.action_space)]
        for agent, spaces in own.agent_spaces.items():
            pairs += zip(origin.agent_spaces.setdefault(agent, spaces), spaces, strict=True)
        for known, other in pairs:
            if known is not None and other is not None and known is not other and known != other:
                raise DataError(
                    f"{source.name} declares the space {other!r:.200}, but an earlier file has {known!r:.200}. "
                    "Keep the recordings of each environment in a folder of their own."
                )
        if origin.observation_space is None:
            origin.observation_space = own.observation_space
        if origin.action_space is None:
            origin.action_space = own.action_space
        origin.env_id = origin.env_id or own.env_id
        origin.notes += [note for note in own.notes if note not in origin.notes]
    origin.format = " and ".join(dict.fromkeys(source.origin.format for source in sources))
    origin.action_units = action_units or origin.action_units
    origin.notes += notes
    return origin
