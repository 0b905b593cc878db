"""Flat arrays with one entry a step, in `.npz`, `.npy` or HDF5: D4RL's datasets, and whole replay buffers."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.array_episodes import ArrayEpisodeReader, episode_groups, episode_parts
from rlpolicy.formats.array_files import ArrayFile, Arrays, open_hdf5, read_array
from rlpolicy.formats.blocks import EPISODE_ARRAYS, MAX_CELL_BYTES, Block, Chunk, ColumnFilter, FileReader, NoStepsError
from rlpolicy.formats.episodes import Origin, nonzero_rows
from rlpolicy.formats.schema import FLAGS, ColumnMap, Schema, file_columns, missing_columns_message, names_in

_ZERO_ROWS_MARGIN = 10


def array_reader(file: ArrayFile, schema: Schema) -> FileReader:
    """The reader for the layout that the file has."""
    if file.format == "hdf5":
        with open_hdf5(file.path) as root:
            if groups := episode_groups(root, schema):
                return ArrayEpisodeReader(file, dict.fromkeys(groups), schema)
    with file.open(seekable=True) as arrays:
        if arrays and not schema.has_any(("obs", "actions"), arrays):
            raise NoStepsError(missing_columns_message(file.path, list(arrays), {}))
        if episodes := episode_parts(arrays, schema, file.path):
            reader = ArrayEpisodeReader(file, episodes, schema)
            reader.whole_bytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays.values())
            return reader
        return ArrayReader(file, _without_scalars(arrays), schema)


def _without_scalars(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if array.shape}


class ArrayReader(FileReader):
    """Arrays whose first axis is the step. Scalars, such as settings, are ignored. A chunk's key is its first row.

    A preallocated buffer may end in rows that were never written, and may have a second axis for environments.
    `size` counts the written rows.
    """

    def __init__(self, file: ArrayFile, arrays: Arrays, schema: Schema) -> None:
        super().__init__(file.path, file.path, Origin(file.format))
        self._file, column_map = file, schema.resolve(list(arrays), file.path)
        required = file_columns(column_map, "rewards", "actions", "obs")
        self._length = Counter(arrays[name].shape[0] for name in required if name in arrays).most_common(1)[0][0]
        per_step = [array for array in arrays.values() if array.shape[0] == self._length]
        row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in per_step)
        if row_bytes > MAX_CELL_BYTES:
            raise DataError(f"{self.name} has rows past the limit of {MAX_CELL_BYTES >> 20} MB.")
        self._chunk_rows = max(1, blocks.BLOCK_BYTES // max(row_bytes, 1))

        self.size = self._count_written_rows(arrays, column_map)
        if unwritten := self._length - self.size:
            self.origin.notes.append(f"Left out the last {unwritten:,} rows of {self.name}: they hold only zeros.")
        self._envs = _shared_second_axis(arrays, column_map)
        if self._envs and not self._is_time_major(arrays, column_map):
            raise DataError(
                f"The arrays of {self.name} all begin with the axes [{self._length}, {self._envs}], and neither next "
                "observations nor end flags show these to be [time, env]. Save them with one step a row. "
                f"{EPISODE_ARRAYS}"
            )
        self.unit, self.whole_bytes = "step" if self._envs else "row", row_bytes * self.size

    def _read(self, arrays: Arrays, name: str, rows: slice) -> np.ndarray:
        if (length := arrays[name].shape[0]) != self._length:
            raise DataError(f"{self.name}: {name!r} has {length} rows, but the other arrays have {self._length}.")
        return read_array(arrays, name, rows, self.name)

    def _count_written_rows(self, arrays: Arrays, column_map: ColumnMap) -> int:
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

    def _is_time_major(self, arrays: Arrays, column_map: ColumnMap) -> bool:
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
        with self._file.open(seekable=keys is not None) as stored:
            arrays = _without_scalars(stored)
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


def _shared_second_axis(arrays: Arrays, column_map: ColumnMap) -> int:
    """The size of a second axis longer than 1 that observations, actions, rewards and flags all have; or 0."""
    if not any(isinstance(column_map.get(column), str) for column in ("rewards", *FLAGS)):
        return 0
    names = file_columns(column_map, "obs", "new_obs", "actions", "rewards", *FLAGS)
    sizes = {arrays[name].shape[1] if name in arrays and len(arrays[name].shape) > 1 else 0 for name in names}
    return sizes.pop() if len(sizes) == 1 and max(sizes) > 1 else 0
