"""Flat arrays with one entry a step, in `.npz` or HDF5: D4RL's datasets, and whole replay buffers."""

import math
import os
import re
import struct
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import IO, Any

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.blocks import (
    MAX_CELL_BYTES,
    MAX_DEPTH,
    ONE_STEP_A_ROW,
    Block,
    Chunk,
    ColumnFilter,
    FileReader,
    NoStepsError,
    file_errors,
)
from rlpolicy.formats.episodes import Origin, nonzero_rows
from rlpolicy.formats.schema import FLAGS, ColumnMap, Schema, file_columns, missing_columns_message, names_in
from rlpolicy.storage import RemotePath, as_path

_EPISODE_GROUP = re.compile(r"(?i)(^|/)(demo|traj|trajectory|episode|ep)_?\d+/")
_ZERO_ROWS_MARGIN = 10


def hdf5_member(group: Any, name: str) -> Any:
    """One group or dataset. It must be stored in the file itself."""
    import h5py

    if group.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
        raise ValueError(f"{name!r} is a link, and links are not followed")
    item = group[name]
    if isinstance(item, h5py.Dataset):
        if item.external or item.is_virtual:
            raise ValueError(f"{name!r} is stored in another file")
        # Compression shrinks by about a thousand times at most; unwritten parts take no room at all.
        if item.nbytes > MAX_CELL_BYTES and item.nbytes > 2000 * group.file.id.get_filesize():
            raise ValueError(f"{name!r} claims the shape {item.shape}, far more than the file holds")
    return item


@contextmanager
def open_hdf5(path: str) -> Iterator[Any]:
    """An HDF5 file, for reading. h5py reads a local one faster by its name."""
    import h5py

    file = as_path(path)
    with file.open("rb") if isinstance(file, RemotePath) else nullcontext(file) as source, h5py.File(source) as root:
        yield root


def hdf5_datasets(root: Any) -> dict[str, Any]:
    """The datasets of a group in nested dicts, without those of its `infos` and `metadata`."""
    import h5py

    seen = set()

    def walk(group: Any, depth: int) -> dict[str, Any]:
        if depth > MAX_DEPTH or group.id in seen:
            raise ValueError(f"its groups contain each other, or are nested past the limit of {MAX_DEPTH} levels")
        seen.add(group.id)
        items = {name: hdf5_member(group, name) for name in group if depth or name not in ("infos", "metadata")}
        return {name: walk(item, depth + 1) if isinstance(item, h5py.Group) else item for name, item in items.items()}

    return walk(root, 0)


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, item in tree.items():
        flat |= _flatten(item, f"{prefix}{name}/") if isinstance(item, dict) else {prefix + name: item}
    return flat


class _NpyArray:
    """An array in an `.npz` file that is sliced by rows without loading all of it, which `numpy.load` cannot do."""

    def __init__(self, stream: IO[bytes], member_bytes: int) -> None:
        header_start = stream.tell()
        major, _ = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(stream)
        self._stream, self._data_start = stream, stream.tell()
        self._data_bytes = member_bytes - (self._data_start - header_start)
        self._whole: np.ndarray | None = None
        if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize != self._data_bytes:
            raise ValueError(f"it claims the shape {self.shape}, but holds {self._data_bytes} bytes")

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._is_fortran:
            if self._whole is None:
                data = self._stream.read(self._data_bytes)
                self._whole = np.frombuffer(data, self.dtype).reshape(self.shape, order="F")
            return self._whole[rows]
        count, row_bytes = rows.stop - rows.start, math.prod(self.shape[1:]) * self.dtype.itemsize
        position = self._data_start + rows.start * row_bytes
        if self._stream.tell() != position:
            self._stream.seek(position)
        return np.frombuffer(self._stream.read(count * row_bytes), self.dtype).reshape(count, *self.shape[1:])


class ArrayReader(FileReader):
    """Arrays whose first axis is the step. Scalars, such as settings, are ignored. A chunk's key is its first row.

    A preallocated buffer may end in rows that were never written, and may have a second axis for environments.
    `size` counts the written rows.
    """

    def __init__(self, path: str, file_format: str, schema: Schema) -> None:
        super().__init__(path, path, Origin(file_format))
        with self._open(seekable=True) as arrays:
            if arrays and not schema.has_any(("obs", "actions"), arrays):
                raise NoStepsError(missing_columns_message(path, list(arrays), {}))
            column_map = schema.resolve(list(arrays), path)
            required = file_columns(column_map, "rewards", "actions", "obs")
            self._length = Counter(arrays[name].shape[0] for name in required if name in arrays).most_common(1)[0][0]
            per_step = [array for array in arrays.values() if array.shape[0] == self._length]
            row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in per_step)
            if row_bytes > MAX_CELL_BYTES:
                raise DataError(f"{path} has rows past the limit of {MAX_CELL_BYTES >> 20} MB.")
            self._chunk_rows = max(1, blocks.BLOCK_BYTES // max(row_bytes, 1))
            self._refuse_episode_groups(required, list(arrays))

            self.size = self._count_written_rows(arrays, column_map)
            if unwritten := self._length - self.size:
                self.origin.notes.append(f"Left out the last {unwritten:,} rows of {path}: they hold only zeros.")
            self._envs = _shared_second_axis(arrays, column_map)
            if self._envs and not self._is_time_major(arrays, column_map):
                raise DataError(
                    f"The arrays of {path} all begin with the axes [{self._length}, {self._envs}], and neither next "
                    f"observations nor end flags show these to be [time, env]. {ONE_STEP_A_ROW}"
                )
            self.unit = "step" if self._envs else "row"

    @contextmanager
    def _open(self, seekable: bool) -> Iterator[dict[str, Any]]:
        """The arrays with at least one axis, by name. `seekable` gives fast seeks, but skips the zip's checksums."""
        with ExitStack() as stack:
            arrays: dict[str, Any] = {}
            if self.origin.format == "hdf5":
                arrays = _flatten(hdf5_datasets(stack.enter_context(open_hdf5(self.path))))
            else:
                archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(as_path(self.path).open("rb"))))
                for info in archive.infolist():
                    with file_errors(f"{self.name}, array {info.filename!r:.60},"):
                        stream = stack.enter_context(archive.open(info))
                        if seekable and info.compress_type == zipfile.ZIP_STORED:  # `zipfile` seeks by reading
                            stream = stack.enter_context(as_path(self.path).open("rb"))
                            stream.seek(info.header_offset + 26)  # to the lengths of the name and the extra field
                            stream.seek(sum(struct.unpack("<HH", stream.read(4))), os.SEEK_CUR)
                        arrays[info.filename.removesuffix(".npy")] = _NpyArray(stream, info.file_size)
            yield {name: array for name, array in arrays.items() if getattr(array, "shape", None)}

    def _read(self, arrays: dict[str, Any], name: str, rows: slice) -> np.ndarray:
        array = arrays[name]
        if (length := array.shape[0]) != self._length:
            raise DataError(f"{self.name}: {name!r} has {length} rows, but the other arrays have {self._length}.")
        if isinstance(array, _NpyArray) and array.dtype.hasobject:
            raise DataError(
                f"{self.name}: {name!r} is an array of pickled objects, which is not loaded. If its rows differ in "
                "length, pad them; then save it as numbers."
            )
        values = array[rows]
        return np.asarray(values.astype(bytes) if values.dtype.hasobject else values)

    def _refuse_episode_groups(self, used: list[str], names: list[str]) -> None:
        """Refuse a schema that names the arrays in one episode's group, since it would leave the other groups out."""
        patterns = {_EPISODE_GROUP.sub("*", name) for name in used if _EPISODE_GROUP.search(name)}
        for name in names:
            if name not in used and _EPISODE_GROUP.sub("*", name) in patterns:
                raise DataError(
                    f"{self.name} has a group for each episode, such as that of {name!r:.80}, which cannot be read. "
                    "Save flat arrays with one entry a step, and an array of episode ids."
                )

    def _count_written_rows(self, arrays: dict[str, Any], column_map: ColumnMap) -> int:
        """The rows before a tail of zeros that cannot be real steps.

        They cannot be if no observation before them is all zeros, or if they far outlast every earlier run of zeros.
        """
        length = self._length
        obs_names = file_columns(column_map, "obs")
        other_names = file_columns(column_map, "rewards", "actions", *FLAGS, "t", "new_obs")

        def nonzero(names: list[str], start: int) -> np.ndarray:
            rows = slice(start, min(start + self._chunk_rows, length))
            return nonzero_rows({name: self._read(arrays, name, rows) for name in names})

        if not length or any(nonzero([name], length - 1)[0] for name in other_names + obs_names):
            return length
        starts = range(0, length, self._chunk_rows)
        has_obs = np.concatenate([nonzero(obs_names, start) for start in starts])
        has_others = np.concatenate([nonzero(other_names, start) for start in starts])
        filled = np.flatnonzero(has_obs | has_others)
        if not len(filled):
            return 0
        written = int(filled[-1]) + 1
        longest_zero_run = int(np.diff(filled, prepend=-1).max()) - 1
        is_long_tail = length - written > 2 * longest_zero_run + _ZERO_ROWS_MARGIN
        return written if has_obs[:written].all() or is_long_tail else length

    def _is_time_major(self, arrays: dict[str, Any], column_map: ColumnMap) -> bool:
        """Whether the first chunk shows the first two axes to be `[time, env]`, and not `[episode, time]`."""
        rows = slice(0, min(max(self._chunk_rows, 2), self.size))

        def sample(column: str) -> np.ndarray:
            values = self._read(arrays, next(names_in(column_map[column])), rows)
            return values.reshape(*values.shape[:2], -1)

        obs = sample("obs")
        if self.size < 2:
            return False
        if "new_obs" in column_map and (new_obs := sample("new_obs")).shape == obs.shape:
            links_down = (new_obs[:-1] == obs[1:]).all(-1).mean()
            links_across = (new_obs[:, :-1] == obs[:, 1:]).all(-1).mean()
            if abs(links_down - links_across) > 0.25:
                return bool(links_down > links_across)
        flag_columns = (*FLAGS, "_episode_ends", "_episode_starts")
        flags = [sample(column) != 0 for column in flag_columns if isinstance(column_map.get(column), str)]
        if "_not_dones" in column_map:
            flags.append(sample("_not_dones") == 0)
        if not flags or self.size <= obs.shape[1]:
            return False
        flagged = np.any([flag.any(-1) for flag in flags], 0)
        # If rows are episodes, each has a flag or the flags lie in the last column.
        if flagged.any(1).all() or (flagged[:, -1].sum() > 2 and not flagged[:, :-1].any()):
            return False
        # Observations change least along the time axis.
        change_down, change_across = (np.abs(np.diff(obs.astype(np.float32), axis=axis)).mean() for axis in (0, 1))
        return bool(change_across >= 0.7 * change_down)

    def chunks(self, keys: Sequence[Any] | None = None, needed: ColumnFilter = list) -> Iterator[Chunk]:
        with self._open(seekable=keys is not None) as arrays:
            for start in range(0, self.size, self._chunk_rows) if keys is None else keys:
                rows = slice(start, min(start + self._chunk_rows, self.size))
                columns = {name: partial(self._read, arrays, name, rows) for name in arrays}
                indices = np.arange(rows.start, rows.stop)
                found = self._split_envs(columns, indices) if self._envs else [Block(columns, indices + 1)]
                yield Chunk(start, found, len(indices) / self.size)

    def _split_envs(self, columns: dict[str, Any], indices: np.ndarray) -> list[Block]:
        """A block for each environment. An array without an axis for environments is shared by all."""

        def load_env(load: Callable[[], np.ndarray], env: int) -> np.ndarray:
            values = load()
            return values[:, env] if values.shape[1:2] == (self._envs,) else values

        loaders = {name: cache(load) for name, load in columns.items()}
        found = []
        for env in range(self._envs):
            env_columns = {name: partial(load_env, load, env) for name, load in loaders.items()}
            found.append(Block(env_columns, indices * self._envs + env + 1, env=str(env)))
        return found


def _shared_second_axis(arrays: dict[str, Any], column_map: ColumnMap) -> int:
    """The size of a second axis longer than 1 that observations, actions, rewards and flags all have; or 0."""
    if not isinstance(column_map.get("rewards"), str):
        return 0
    names = file_columns(column_map, "obs", "new_obs", "actions", "rewards", *FLAGS)
    sizes = {arrays[name].shape[1] if name in arrays and len(arrays[name].shape) > 1 else 0 for name in names}
    return sizes.pop() if len(sizes) == 1 and max(sizes) > 1 else 0
