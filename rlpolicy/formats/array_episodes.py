"""Arrays that are stored episode by episode: as robomimic, ManiSkill, d3rlpy and imitation do, or in a file each."""

import re
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from rlpolicy.formats.array_files import (
    ArrayFile,
    Arrays,
    flattened,
    hdf5_datasets,
    hdf5_member,
    is_pickled,
    open_hdf5,
    read_array,
)
from rlpolicy.formats.episodes import Origin
from rlpolicy.formats.rllib import BlockBuilder
from rlpolicy.formats.schema import FLAGS, USUAL_NAMES, Schema, file_columns
from rlpolicy.formats.whole_episodes import EpisodeReader, add_episode

Parts = dict[str, tuple[str, Any]]
"""For each of an episode's columns: the array that holds it, and its rows there. A number picks a single value."""

_EPISODE_GROUP = re.compile(r"(?i)(?:demo|demonstration|traj|trajectory|episode|ep|rollout)?[_-]?(\d{1,18})")
_NUMBERED_ARRAY = re.compile(r"(.*?\D)_(\d{1,9})(_\d{1,6})?")


def episode_groups(root: Any, schema: Schema) -> list[str]:
    """The groups of an HDF5 file that are episodes, such as `traj_0` or `data/demo_0`, in numeric order."""
    import h5py

    if schema.has_any(["actions"], root):
        return []
    found = []
    for outer in ["", *(name for name in root if not _EPISODE_GROUP.fullmatch(name) and name != "infos")]:
        if isinstance(parent := hdf5_member(root, outer) if outer else root, h5py.Group):
            numbers = {name: int(match[1]) for name in parent if (match := _EPISODE_GROUP.fullmatch(name))}
            names = sorted(numbers, key=numbers.__getitem__)
            first = hdf5_member(parent, names[0]) if names else None
            if isinstance(first, h5py.Group) and schema.has_any(("obs", "actions"), first):
                found += [f"{outer}/{name}".lstrip("/") for name in names]
    return found


def episode_parts(arrays: Arrays, schema: Schema, path: str) -> dict[str, Parts]:
    """By their ids, the episodes among a file's arrays. There are none if the arrays are a plain table of steps."""
    if numbered := _numbered_episodes(arrays, schema):
        return numbered
    column_map = schema.resolve(list(arrays), path)

    def shapes(*columns: str) -> list[tuple[int, ...]]:
        return [arrays[name].shape for name in file_columns(column_map, *columns) if name in arrays]

    lengths = {column: {shape[0] for shape in shapes(column) if shape} for column in ("obs", "actions")}
    if len(lengths["actions"]) != 1:
        return {}
    [steps] = lengths["actions"]
    if "indices" in arrays and lengths["obs"] == {steps + sum(arrays["indices"].shape) + 1}:
        return _split_at(read_array(arrays, "indices", (), path).tolist(), steps, arrays)
    flag_names = [name for name in file_columns(column_map, *FLAGS) if name in arrays]
    if _rows_are_episodes(arrays, shapes("obs", "actions"), shapes("rewards"), flag_names, path):
        rows = [name for name, array in arrays.items() if array.shape[:1] == (steps,) and not is_pickled(array)]
        return {str(index): {name: (name, index) for name in rows} for index in range(steps)}
    flags = [arrays[name] for name in flag_names]
    has_own_flag = not any(shapes(*FLAGS)) and any(flag.dtype == bool for flag in flags)
    return {"": {name: (name, ()) for name in arrays}} if steps + 1 in lengths["obs"] or has_own_flag else {}


def _rows_are_episodes(
    arrays: Arrays, values: list[tuple[int, ...]], rewards: list[tuple[int, ...]], flag_names: list[str], path: str
) -> bool:
    """Whether the arrays are `[episode, time]` without padding: every row has an end flag, and in its last entry."""
    shapes = {arrays[name].shape for name in flag_names}.union(rewards)
    if not flag_names or len(shapes) != 1 or len(shape := shapes.pop()) != 2 or shape[1] < 2:
        return False
    if any(value[:2] not in (shape, (shape[0], shape[1] + 1)) for value in values):
        return False
    ends = np.any([read_array(arrays, name, (), path) != 0 for name in flag_names], 0)
    return bool(ends[:, -1].all() and not ends[:, :-1].any())


def _numbered_episodes(arrays: Arrays, schema: Schema) -> dict[str, Parts]:
    """d3rlpy's `actions_7` is episode 7. But in a table, it is entry 7 of a vector."""
    episodes: dict[int, Parts] = {}
    for name in arrays:
        if match := _NUMBERED_ARRAY.fullmatch(name):
            episodes.setdefault(int(match[2]), {})[match[1] + (match[3] or "")] = name, ()
        elif schema.standard_name(name) and arrays[name].shape:
            return {}
    if not episodes or not all(schema.has_any(["actions"], parts) for parts in episodes.values()):
        return {}
    lengths = {max(arrays[name].shape[:1] for name, _ in parts.values()) for parts in episodes.values()}
    first = episodes[min(episodes)]
    are_entries = len(lengths) == 1 and all(len(arrays[name].shape) <= 1 for name, _ in first.values())
    if are_entries and not schema.has_any(("rewards", *FLAGS), first):
        return {}
    return {str(number): episodes[number] for number in sorted(episodes)}


def _split_at(indices: list[int], steps: int, arrays: Arrays) -> dict[str, Parts]:
    """imitation's layout: episodes begin at `indices`, and each has one more observation than actions."""
    edges, count, episodes = [0, *indices, steps], len(indices) + 1, {}
    if (np.diff(edges) <= 0).any():
        raise ValueError("its indices do not divide its actions into episodes")
    for index in range(count):
        start, stop = edges[index : index + 2]
        rows = {count: index, steps: slice(start, stop), steps + count: slice(start + index, stop + index + 1)}
        lengths = {name: sum(array.shape[:1]) for name, array in arrays.items() if name != "indices"}
        episodes[str(index)] = {name: (name, rows[length]) for name, length in lengths.items() if length in rows}
    return episodes


class ArrayEpisodeReader(EpisodeReader):
    """Reads episodes that `episode_groups` or `episode_parts` has found. Messages count them from 0.

    Args:
        episodes: By their ids, the `Parts` of each; or `None` for one whose id is the path of an HDF5 group.
    """

    def __init__(self, file: ArrayFile, episodes: dict[str, Parts] | dict[str, None], schema: Schema) -> None:
        super().__init__(file.path, file.path, Origin(file.format), len(episodes), unit="episode")
        self._file, self._episodes, self._schema = file, list(episodes.items()), schema
        self.column_names = list(episodes.get("") or ())  # a lone episode is a table, and may be a half-full buffer

    def _open(self) -> AbstractContextManager[Any]:
        return open_hdf5(self.path) if self._episodes[0][1] is None else self._file.open()

    def _add(self, builder: BlockBuilder, file: Any, index: int) -> None:
        eps_id, parts = self._episodes[index]
        arrays = file
        if parts is None:
            arrays = flattened(hdf5_datasets(hdf5_member(file, eps_id)))
            parts = {name: (name, ()) for name in arrays}
        name = f"{self.name}, episode {eps_id!r:.80}," if eps_id else self.name
        used = file_columns(self._schema.resolve(list(parts), name), *USUAL_NAMES)
        item = {}
        for column, (array, rows) in parts.items():
            if isinstance(rows, int):
                item[column] = read_array(arrays, array, slice(rows, rows + 1), self.name)[0]
            elif column in used or not is_pickled(arrays[array]):
                item[column] = read_array(arrays, array, rows, self.name)
        add_episode(builder, index, item, self._schema, name, eps_id)
