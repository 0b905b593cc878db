"""Finding the files of a dataset, and choosing a reader for each by its content."""

import json
import os
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rlpolicy.errors import ConfigError, DataError
from rlpolicy.formats.array_files import ArrayFile, hdf5_member, open_hdf5
from rlpolicy.formats.arrays import array_reader
from rlpolicy.formats.arrow import ARROW_STREAM, EXTENSION_NAME, ArrowReader, ParquetReader, list_columns, open_parquet
from rlpolicy.formats.blocks import (
    DataFile,
    FileReader,
    NoStepsError,
    check_expansion,
    file_errors,
)
from rlpolicy.formats.episodes import Origin
from rlpolicy.formats.minari import MinariReader, read_minari_metadata
from rlpolicy.formats.progress import with_progress
from rlpolicy.formats.recording import recorded_origin
from rlpolicy.formats.rllib import EpisodeChunkReader, SampleBatchReader, has_sample_batches, written_by_rllib
from rlpolicy.formats.schema import FLAGS, REQUIRED, Schema, file_columns, names_in
from rlpolicy.formats.text import CsvReader, JsonReader, TextFile, text_reader
from rlpolicy.formats.whole_episodes import with_episodes_as_steps
from rlpolicy.storage import (
    AnyPath,
    PathOrUrl,
    RemotePath,
    absolute,
    as_path,
    as_public_path,
    common_folder,
    expand_glob,
    is_dir,
    is_file,
    resolved,
    walk,
)

Paths = PathOrUrl | Sequence[PathOrUrl]

_ONE_PATH = (str, os.PathLike, RemotePath)
_DATA_SUFFIX = re.compile(r"(?i)\.(parquet|pq|json|jsonl|ndjson|csv|tsv|npz|npy|hdf5|h5|arrow|feather|zip|gz|bz2|xz)$")
_NEVER_DATA_SUFFIX = re.compile(r"(?i)(\.(md|rst|py|ya?ml|bak|old|orig|tmp|part)|~)$")
_SIDE_FILES = (".", "~$", "_SUCCESS", "_metadata", "_common_metadata", "_started_", "_committed_")
_LFS_POINTER = b"version https://git-lfs"
_PARQUET, _ARROW, _HDF5, _ZIP = b"PAR1", b"ARROW1", b"\x89HDF", b"PK\x03\x04"


def discover(paths: Paths, schema: Schema, action_units: str | None) -> tuple[list[DataFile], Origin]:
    """The files of steps in `paths`, each once and in the order of reading, and what they say together."""
    roots = [paths] if isinstance(paths, _ONE_PATH) else paths
    if not isinstance(roots, Sequence) or not roots or not all(isinstance(root, _ONE_PATH) for root in roots):
        raise ConfigError(f"The data's path must be a file, a folder, a glob or a list of them, not {paths!r:.80}.")
    ignored: list[str] = []
    by_real_path: dict[tuple[AnyPath, str], str] = {}
    real_folder, absolute_folder = cache(resolved), cache(absolute)
    for root in roots:
        for path in _list_data_files(as_path(root), schema, ignored):
            file = resolved(path) if os.path.islink(path) else as_path(path)
            by_real_path.setdefault((real_folder(file.parent), file.name), path)
    readers = _open_readers(list(by_real_path.values()), schema, ignored)

    folders = [absolute_folder(as_path(reader.path).parent) for reader in readers]
    top = common_folder([root for root in map(as_path, roots) if is_dir(root)] + folders)
    files = []
    for number, (reader, folder) in enumerate(zip(readers, folders, strict=True)):
        above = [folder, *folder.parents] if "=" in str(folder) else []
        files.append(DataFile(number, reader, _partition(reader, above, top, schema)))
    for _, reader, partition in files:
        if isinstance(reader, CsvReader):  # or one damaged line would pass for the header of a file without rows
            schema.resolve([*partition, *reader.column_names], reader.name)
    _check_partitions_keep_order([file for file in files if file.partition], schema)

    origin = _merge_origins(readers, action_units)
    for column, space in (("obs", "observation_space"), ("actions", "action_space")):
        if schema.given.get(column, column) != column:  # what the files declare is the space of another column
            setattr(origin, space, None)
            origin.agent_spaces = {}
    if ignored:
        names = sorted(set(ignored), key=lambda name: (not _DATA_SUFFIX.search(name), name))
        more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
        origin.notes.append(f"Ignored files without steps: {', '.join(names[:5])}{more}.")
    return files, origin


# Listing files


def _list_data_files(root: AnyPath, schema: Schema, ignored: list[str]) -> list[str]:
    """The files that a path or glob stands for and that may hold steps. The others are added to `ignored`."""
    as_public_path(root)  # the files' names go to messages, workers and checkpoints
    if not (matched := expand_glob(root)):
        raise DataError(f"There is no file or folder {str(root)!r}.")
    found = []
    for match in matched:
        for file in _walk(match) if is_dir(match) else [match]:
            is_asked_for = file == match and (file == root or not root.name.endswith("*"))
            if not is_asked_for and file.name.startswith(_SIDE_FILES):
                continue
            if is_file(file) and (is_asked_for or _looks_like_data(str(file), schema)):
                found.append(str(file))
            else:
                ignored.append(str(file))
    if not found:
        there = f"only others, such as {ignored[0]}" if ignored else "it is empty"
        raise DataError(f"{root} holds no data files: {there}. Parquet, JSON lines, CSV, .npz and HDF5 can be read.")
    return sorted(found, key=_natural_order)


def _walk(folder: AnyPath) -> Iterator[AnyPath]:
    """The files below `folder`, except those in side folders. Links are followed, but each folder comes once."""

    def fail(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}.")

    for root, folders, names in walk(folder, fail):
        folders[:] = [name for name in folders if not name.startswith(("__MACOSX", "_temporary"))]
        if "data" in folders and "meta" in folders:  # LeRobot's statistics have the names of the steps' columns
            folders.remove("meta")
        yield from (root / name for name in names)


def _natural_order(path: str) -> list[Any]:
    """A sort key that puts `part-2` before `part-10`."""
    return [_natural_parts(name) for name in Path(path).parts]


@lru_cache(64)  # for the names of folders
def _natural_parts(name: str) -> list[Any]:
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", name))]


def _first_bytes(path: str, size: int) -> bytes:
    with file_errors(path), as_path(path).open("rb") as file:
        return file.read(size)


def _looks_like_data(path: str, schema: Schema) -> bool:
    """Judge by the suffix, by the first bytes, or by a first line that names observations and actions."""
    if _DATA_SUFFIX.search(path):
        return True
    head = _first_bytes(path, 1 << 16)
    if head.startswith((_PARQUET, _ARROW, _HDF5)):
        return True
    if _NEVER_DATA_SUFFIX.search(path):
        return False
    line = head.decode(json.detect_encoding(head), "replace").lstrip().partition("\n")[0]
    if re.match(r'\{"type": ?"\w+Batch"', line):
        return True
    names = re.findall(r'"([^"]{1,80})":', line) if line.startswith("{") else re.split(r'"?[,;\t|]"?', line.strip('"'))
    return all(schema.has_any([column], names[:2000]) for column in ("obs", "actions"))


# Choosing readers


def _open_readers(paths: list[str], schema: Schema, ignored: list[str]) -> list[FileReader]:
    """A reader for each file or Minari dataset with steps. The other files are added to `ignored`."""
    read_metadata = cache(read_minari_metadata)
    dataset_of = {path: folder for path in paths if (folder := _dataset_folder(path)) is not None}
    datasets: dict[str, list[str]] = {}
    for path, folder in dataset_of.items():
        if read_metadata(folder) is not None:
            datasets.setdefault(folder, []).append(path)

    npy_sets = _npy_sets([path for path in paths if path.endswith(".npy")], schema)
    readers: list[FileReader] = []
    refusals: list[NoStepsError] = []
    for path in with_progress(paths, "Opening files"):
        folder = dataset_of.get(path)
        head = _first_bytes(path, len(_LFS_POINTER))
        if head == _LFS_POINTER:
            raise DataError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
        with file_errors(path):
            if path in npy_sets:
                if path == npy_sets[path].path:
                    readers.append(array_reader(npy_sets[path], schema))
            elif folder is None or folder not in datasets:
                try:
                    found = _open_file(path, head, schema)
                except NoStepsError as error:
                    found = [None]
                    refusals.append(error)
                readers += [with_episodes_as_steps(reader, schema) for reader in found if reader]
                if None in found:
                    ignored.append(path)
            elif path == datasets[folder][0]:
                parts = [part for part in datasets[folder] if as_path(part).name != "metadata.json"]
                if not parts:
                    raise DataError(f"{folder} has the metadata of a Minari dataset, but none of its episodes.")
                id_prefix = f"{list(datasets).index(folder)}/" if len(datasets) > 1 else ""
                readers.append(MinariReader(parts, folder, read_metadata(folder) or {}, id_prefix))

    with_steps = [reader for reader in readers if not _has_no_steps(reader, schema)]
    if with_steps:
        ignored += {reader.name for reader in readers} - {reader.name for reader in with_steps}
        return with_steps
    if refusals:
        raise refusals[0]
    if not readers:
        raise DataError(f"{paths[0]} is empty.")
    return readers  # reading them will say which columns are missing


def _npy_sets(paths: list[str], schema: Schema) -> dict[str, ArrayFile]:
    """For each `.npy` file that has one, its dataset: `run1_action.npy` goes with `run1_state.npy` beside it."""
    by_prefix: dict[str, dict[str, str]] = {}
    for path in paths:
        stem, name_start = path.removesuffix(".npy"), len(path) - len(as_path(path).name)
        for start in (name_start, *(index + 1 for index in range(name_start, len(stem)) if stem[index] in "_-.")):
            by_prefix.setdefault(stem[:start], {})[stem[start:]] = path
    sets: dict[str, ArrayFile] = {}
    for prefix in sorted(by_prefix, key=len):  # so that a file ends up with the longest prefix that it has
        members = by_prefix[prefix]
        is_of_next_step = prefix.endswith(("next_", "prev_"))
        if not is_of_next_step and all(schema.has_any([column], members) for column in ("obs", "actions")):
            actions = next(path for name, path in members.items() if schema.has_any(["actions"], [name]))
            sets |= dict.fromkeys(members.values(), ArrayFile(actions, "npy", members))
    return sets


def _dataset_folder(path: str) -> str | None:
    """The folder of the Minari dataset that a file with this name would belong to."""
    if not re.search(r"part-\d|metadata\.json|main_data", path):
        return None
    file = as_path(path)
    if file.parent.name.isdecimal() and re.match(r"part-\d+\.|metadata\.json$", file.name):
        return str(file.parent.parent)
    return str(file.parent) if file.name in ("main_data.hdf5", "metadata.json") else None


def _open_file(path: str, head: bytes, schema: Schema) -> list[FileReader | None]:
    """The reader of a file, or one for each member of a zip file. `None` stands for an empty one."""
    if head.startswith(_PARQUET) or path.lower().endswith(".parquet"):
        return [_open_parquet(path)]
    if not head:
        return [None]
    if head.startswith((_ARROW, ARROW_STREAM)):
        return [ArrowReader(path)]
    if head.startswith(_HDF5):
        with open_hdf5(path) as file:
            first = hdf5_member(file, name) if (name := next(iter(file), "")) else file
            if "pandas_type" in first.attrs:
                raise NoStepsError(
                    f"{path} comes from pandas' to_hdf, which stores pickles. Save the table with to_parquet instead."
                )
            is_minari = name.startswith("episode_") and isinstance(first, Mapping)
            is_minari = is_minari and {"observations", "terminations", "truncations"} <= set(first)
        return [MinariReader([path], path, {}) if is_minari else array_reader(ArrayFile(path, "hdf5"), schema)]
    if head.startswith(_ZIP):
        return _open_zip(path, schema)
    if head.startswith(b"\x93NUMPY"):
        records = ArrayFile(path, "npy", {"": path})
        with records.open() as arrays:
            if "" in arrays:
                raise NoStepsError(
                    f"{path} is a single array. Give the folder that holds obs.npy and actions.npy, or save the "
                    "arrays by name with numpy.savez."
                )
        return [array_reader(records, schema)]
    if head.startswith(b"\x80"):
        raise DataError(f"{path} is a pickle, and loading it could run code. Save it as Parquet, or with numpy.savez.")
    return [text_reader(TextFile(path, as_path(path).stat().st_size), schema)]


def _open_parquet(path: str) -> FileReader:
    with open_parquet(path) as file:
        fields = file.schema_arrow
        if fields.names == ["item"]:
            return EpisodeChunkReader(path, file)
        if has_sample_batches(file):
            return SampleBatchReader(path, file)
        origin = recorded_origin(fields, path)
        if origin is None:
            has_ray_cells = any(b"ray.data" in (field.metadata or {}).get(EXTENSION_NAME, b"") for field in fields)
            is_rllib = written_by_rllib(fields.names, has_ray_cells)
            origin = Origin("rllib-rows", "policy") if is_rllib else Origin("parquet")
        reader = ParquetReader(path, origin, file.metadata.num_rows, fields.names)
        reader.list_columns = list_columns(fields) if origin.format == "parquet" else ()
        unpacked = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        reader.whole_bytes = max(unpacked, 8 * len(fields) * reader.size)
        if origin.format != "rlpolicy":
            check_expansion(path, unpacked, reader.stored_bytes)
        return reader


def _open_zip(path: str, schema: Schema) -> list[FileReader | None]:
    with as_path(path).open("rb") as stored, zipfile.ZipFile(stored) as archive:
        # With a damaged length in its directory, `zipfile` takes the later entries for a comment and misses them.
        if any(b"PK\x01\x02" in info.comment + info.extra for info in archive.infolist()):
            raise ValueError("the directory of its members is damaged")
        sizes = {info.filename: info.file_size for info in archive.infolist() if not info.is_dir()}
        is_npz = any(name.endswith(".npy") for name in sizes)
        check_expansion(path, sum(sizes.values()), lambda: stored.seek(0, os.SEEK_END), is_text=not is_npz)
    if is_npz:
        return [array_reader(ArrayFile(path, "npz"), schema)]
    if "xl/workbook.xml" in sizes or "content.xml" in sizes:
        raise DataError(f"{path} is a spreadsheet. Save it as CSV.")
    members = [name for name in sizes if not re.search(r"(^|/)(\.|__MACOSX)", name)]
    if len(members) > 1:
        members = [name for name in members if _DATA_SUFFIX.search(name)]
    if not members or not all(re.search(r"(?i)\.(json|jsonl|ndjson|csv|tsv|txt)$|^[^.]*$", name) for name in members):
        message = f"{path} is a zip file with other things than JSON lines or CSV in it. Unpack it first."
        has_data = any(re.search(r"(?i)\.(parquet|npz|hdf5|h5|csv|jsonl)$", name) for name in sizes)
        raise DataError(message) if has_data else NoStepsError(message)
    readers = []
    for member in sorted(members, key=_natural_order):
        file = TextFile(path, sizes[member], member)
        with file_errors(file.name):
            readers.append(text_reader(file, schema))
    return readers


def _has_no_steps(reader: FileReader, schema: Schema) -> bool:
    """Whether a file clearly has neither observations nor actions, like a `params.json` or a table of results."""
    names: Collection[str] | None = None
    if isinstance(reader, JsonReader):
        names = reader.step_keys
    elif reader.origin.format == "parquet":
        names = reader.column_names
    elif isinstance(reader, CsvReader):
        # Steps whose header is lost or damaged must stay an error.
        has_data_in_header = any(re.match(r"[-\[(\d]|.*\\x", name) for name in reader.column_names)
        has_no_delimiter = len(reader.column_names) <= 1 and _DATA_SUFFIX.search(reader.path)
        names = None if has_data_in_header or has_no_delimiter else reader.column_names
    return names is not None and not schema.has_any(("obs", "actions"), names)


# What the files say together


def _partition(
    reader: FileReader, folders: Sequence[AnyPath], top: AnyPath | None, schema: Schema
) -> dict[str, str | None]:
    """The columns that the names of a table's folders give, such as `agent_id=a`.

    From `top` upward a folder may just as well name an experiment, so it gives only `eps_id` and what the schema names.
    """
    partition: dict[str, str | None] = {}
    if not reader.column_names or reader.origin.stores_episodes:
        return partition
    for folder in reversed(folders):
        name, equals, value = map(unquote, folder.name.partition("="))
        if not equals or name in reader.column_names:
            continue
        column = schema.standard_name(name)
        is_in_reach = top in folder.parents or column == "eps_id"
        is_new = column is None or not schema.has_any([column], reader.column_names)
        is_training_step = column == "t" and name != "t"  # step=1000
        is_setting = column in FLAGS and value.lower() not in ("true", "false", "0", "1")  # timeout=30
        if (is_in_reach and is_new and not is_training_step and not is_setting) or name in names_in(schema.given):
            partition[name] = None if value == "__HIVE_DEFAULT_PARTITION__" else value
    return partition


def _check_partitions_keep_order(files: list[DataFile], schema: Schema) -> None:
    """Partitioning by a step's own value, such as its action, splits episodes. Only `eps_id` and `t` rejoin them."""
    if not files:
        return
    _, reader, partition = files[0]
    column_map = schema.resolve([*partition, *reader.column_names], reader.name)
    if column_map.keys() >= {"eps_id", "t"} or column_map.get("dones") is True:
        return
    for name in file_columns(column_map, *REQUIRED, *FLAGS):
        if len({file.partition.get(name) for file in files}) > 1:
            raise DataError(
                f"{reader.name} is partitioned by {name!r:.60}, so the order of its steps is lost. Name the "
                'columns for eps_id and t in the schema; or, if each row is an episode, add {"dones": true}.'
            )


def _merge_origins(readers: list[FileReader], action_units: str | None) -> Origin:
    """One `Origin` for all files. They must agree on the action units and on any spaces that they declare."""
    first = readers[0]
    merged = first.origin.copy()
    merged.agent_spaces = {}
    for reader in readers:
        origin = reader.origin
        if action_units is None and origin.action_units != merged.action_units:
            raise DataError(
                f"{first.name} ({first.origin.format}) holds actions in the {merged.action_units}'s units, but "
                f"{reader.name} ({origin.format}) in the {origin.action_units}'s. Read them separately, or set "
                "action_units."
            )
        pairs = [(merged.observation_space, origin.observation_space), (merged.action_space, origin.action_space)]
        for agent, spaces in origin.agent_spaces.items():
            pairs += zip(merged.agent_spaces.setdefault(agent, spaces), spaces, strict=True)
        for earlier, space in pairs:
            if earlier is not None and space is not None and earlier is not space and earlier != space:
                raise DataError(
                    f"{reader.name} declares the space {space!r:.200}, but an earlier file has {earlier!r:.200}. "
                    "Keep the recordings of each environment in a folder of their own."
                )
        if merged.observation_space is None:
            merged.observation_space = origin.observation_space
        if merged.action_space is None:
            merged.action_space = origin.action_space
        merged.env_id = merged.env_id or origin.env_id
        merged.notes += [note for note in origin.notes if note not in merged.notes]
    formats = dict.fromkeys(reader.origin.format for reader in readers)
    merged.format = " and ".join(formats)
    merged.action_units = action_units or merged.action_units
    merged.states_units = action_units is not None or all(name.startswith(("rlpolicy", "minari")) for name in formats)
    return merged
