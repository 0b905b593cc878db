"""Our own recordings: Parquet files with one step a row, and the spaces in their metadata."""

import json
import re
import uuid
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from rlpolicy.checkpoints.outputs import whole_file
from rlpolicy.errors import DataError
from rlpolicy.formats.arrow import pa, pq
from rlpolicy.formats.blocks import check_space_size
from rlpolicy.formats.episodes import Episodes, Origin, Tree, layout, leaves, map_tree
from rlpolicy.formats.schema import FLAGS, IDS, Schema
from rlpolicy.formats.spaces import Space, fits
from rlpolicy.spaces.choose import codec_for, space_from
from rlpolicy.storage import AnyPath, PathOrUrl, as_path, check_writable

VERSION = 1
METADATA_KEY = b"rlpolicy"
FILE_BYTES = 64 << 20
"""A file is written once this much is pending, counted before compression."""
_ROW_GROUP_BYTES = 4 << 20
_BOOKKEEPING_COLUMNS = ("eps_id", "t", "new_obs", "terminateds", "truncateds")


def _describe_space(space: Space | None, path: str) -> Any:
    """A space as JSON data. A `Dict`'s parts become pairs, because JSON would turn keys that are numbers into text."""

    def with_pairs(description: Any) -> Any:
        if not isinstance(description, dict):
            return description
        result = {key: with_pairs(value) for key, value in description.items() if key != "spaces"}
        if "spaces" in description:
            result["spaces"] = [[key, with_pairs(part)] for key, part in description["spaces"].items()]
        return result

    return None if space is None else with_pairs(codec_for(space, path).describe())


@lru_cache(maxsize=64)  # every file of a recording has the same spaces
def _parse_space(text: str) -> Space | None:
    def without_pairs(description: dict[str, Any]) -> dict[str, Any]:
        check_space_size(description.get("shape", ()))
        return description | {"spaces": dict(description["spaces"])} if "spaces" in description else description

    description = json.loads(text, object_hook=without_pairs)
    return None if description is None else space_from(description)


def recorded_origin(arrow_schema: Any, file_name: str) -> Origin | None:
    """What the metadata of a Parquet file says, if the file is one of our recordings."""
    if not (text := (arrow_schema.metadata or {}).get(METADATA_KEY)):
        return None
    stored = json.loads(text)
    if stored["version"] != VERSION:
        raise DataError(
            f"{file_name} is a recording of format version {stored['version']!r:.20}, but this rlpolicy reads version "
            f"{VERSION}. Upgrade rlpolicy."
        )
    if missing := set(_BOOKKEEPING_COLUMNS).difference(arrow_schema.names):
        raise ValueError(f"its column {min(missing)} is missing")
    if stored["action_units"] not in ("environment", "policy"):
        raise ValueError(f"its action units are {stored['action_units']!r:.20}")

    def parse(descriptions: list[Any]) -> Any:
        return tuple(_parse_space(json.dumps(description)) for description in descriptions)

    agent_spaces = {agent: parse(pair) for agent, pair in stored["agent_spaces"].items()}
    observation_space, action_space = parse([stored["observation_space"], stored["action_space"]])
    return Origin("rlpolicy", stored["action_units"], observation_space, action_space, agent_spaces, stored["env_id"])


def _to_arrow(name: str, tree: Tree, missing: np.ndarray | None = None) -> tuple[Any, Any]:
    """A field and its array: structs for dicts and tuples, and flat lists with their shape in the metadata."""
    mask = None if missing is None else pa.array(missing)
    if isinstance(tree, dict | tuple):
        parts = tree if isinstance(tree, dict) else dict(enumerate(tree))
        fields, arrays = zip(*(_to_arrow(str(key), part, missing) for key, part in parts.items()), strict=True)
        array = pa.StructArray.from_arrays(arrays, fields=fields, mask=mask)
        metadata = {"keys": json.dumps(list(tree))} if isinstance(tree, dict) else {"tuple": "true"}
    elif tree.ndim == 1:
        array, metadata = pa.array(tree, mask=missing), {}
    else:
        values = tree if missing is None else tree[~missing]
        sizes = np.full(len(tree), tree[0].size) if missing is None else np.where(missing, 0, tree[0].size)
        offsets = pa.array(np.r_[0, np.cumsum(sizes)], pa.int32())
        array = pa.ListArray.from_arrays(offsets, pa.array(values.reshape(-1)), mask=mask)
        metadata = {"shape": json.dumps(tree.shape[1:])}
    return pa.field(name, array.type, metadata=metadata or None), array


class RecordingWriter:
    """Writes episodes to a folder, beside any recordings that are there. Close it, or use it in a `with` block.

    Each `eps_id` is stored behind a random token of this writer, so no two writers' episodes are taken for one.
    An episode may come in several pieces with the same `eps_id`, each with its `start`.

    Args:
        folder: Where to write. It is created if it does not exist.
        observation_space: The space of the raw observations; a `Sequence` comes padded, as `{"items": …, "mask": …}`.
        action_space: The space of the actions, which are in the environment's units.
        agent_spaces: In place of those two, the observation and action space of each agent id.
        env_id: The environment's name.
        prefix: The beginning of the files' names.

    Attributes:
        steps: How many steps it was given.
        files: The files that it has written.
    """

    def __init__(
        self,
        folder: PathOrUrl,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        *,
        agent_spaces: Mapping[Any, tuple[Space, Space]] | None = None,
        env_id: str | None = None,
        prefix: str = "",
    ) -> None:
        self.folder, self.steps = as_path(folder).absolute(), 0
        self.files: list[AnyPath] = []
        self._env_id = env_id
        self.declare(observation_space, action_space, agent_spaces)
        self._prefix, self._token = prefix, uuid.uuid4().hex[:12]
        self._pending: dict[Hashable, list[Episodes]] = {}
        self._pending_bytes = 0
        try:
            check_writable(self.folder)
            taken = (re.search(r"(\d+)-[0-9a-f]{12}\.parquet$", file.name) for file in self.folder.glob("*"))
            self._number = max((int(match[1]) + 1 for match in taken if match), default=0)
        except OSError as error:
            raise DataError(f"Cannot record to the folder {self.folder}: {error.strerror}.") from None

    def declare(
        self,
        observation_space: Space | None = None,
        action_space: Space | None = None,
        agent_spaces: Mapping[Any, tuple[Space, Space]] | None = None,
    ) -> None:
        """Set the spaces, before the first `write`."""
        self._spaces = observation_space, action_space
        self._agent_spaces = {str(agent): pair for agent, pair in (agent_spaces or {}).items()}
        metadata = {
            "version": VERSION,
            "action_units": "environment",
            "env_id": self._env_id,
            "observation_space": _describe_space(observation_space, "obs"),
            "action_space": _describe_space(action_space, "actions"),
            "agent_spaces": {
                agent: [_describe_space(obs, "obs"), _describe_space(actions, "actions")]
                for agent, (obs, actions) in self._agent_spaces.items()
            },
        }
        self._metadata = pa.KeyValueMetadata({METADATA_KEY: json.dumps(metadata)})

    def write(self, episodes: Episodes) -> None:
        """Add a copy of `episodes`. They reach the disk when enough have gathered, or at `flush` or `close`."""
        if not episodes.steps:
            return
        self._check(episodes)
        sizes = episodes.lengths * _row_bytes(episodes)
        files = (self._pending_bytes + np.cumsum(sizes) - sizes) // FILE_BYTES
        for chosen in np.split(np.arange(len(episodes)), np.flatnonzero(np.diff(files)) + 1):
            part = episodes.select(chosen)
            self._pending.setdefault(_table_kind(part), []).append(part)
            self._pending_bytes += int(sizes[chosen].sum())
            self.steps += part.steps
            if self._pending_bytes >= FILE_BYTES:
                self.flush()

    def _check(self, episodes: Episodes) -> None:
        read_as = Schema(None).resolve([*_BOOKKEEPING_COLUMNS, *episodes.columns], "An episode")
        for name in episodes.columns:
            if read_as.get(name) != name or name in (*IDS, *FLAGS, *_BOOKKEEPING_COLUMNS):
                raise DataError(f"The column {name!r} would not be read back under that name. Rename it.")
        for path, leaf in leaves(episodes.columns):
            if leaf.dtype.kind not in "biuf" or len(leaf) != episodes.steps or not leaf.size:
                found = f"{leaf.dtype} of shape {leaf.shape}"
                raise DataError(f"{path[1:]} must be numbers for each of {episodes.steps} steps, but it is {found}.")
        for agent in [""] if episodes.agent_ids is None else np.unique(episodes.agent_ids):
            for name, space in zip(("obs", "actions"), self._agent_spaces.get(str(agent), self._spaces), strict=True):
                if space is not None and not fits(column := episodes.columns[name], space):
                    raise DataError(f"Cannot record {name} of the shape {layout(column)} as {space!r:.200}.")

    def flush(self) -> None:
        """Write the pending episodes. A file appears under its name only once it is whole."""
        for kind in list(self._pending):
            episodes = Episodes.concatenate(self._pending[kind])
            path = self.folder / f"{self._prefix}{self._number:05d}-{self._token}.parquet"
            try:
                with whole_file(path, keep_suffix=False) as temporary, temporary.open("wb") as file:
                    rows = max(1, _ROW_GROUP_BYTES // _row_bytes(episodes))
                    pq.write_table(self._table(episodes), file, rows, compression="zstd", write_page_checksum=True)
            except OSError as error:
                raise DataError(f"Cannot write {path}: {error.strerror or error}.") from None
            del self._pending[kind]
            self.files.append(path)
            self._number += 1
        self._pending_bytes = 0

    def _table(self, episodes: Episodes) -> Any:
        episode_of_row = np.repeat(np.arange(len(episodes)), episodes.lengths)
        last_rows, has_steps = episodes.offsets[1:] - 1, episodes.lengths > 0
        is_last = np.arange(episodes.steps) == last_rows[episode_of_row]

        def shift_to_next(obs: np.ndarray, final_obs: np.ndarray) -> np.ndarray:
            shifted = np.roll(obs, -1, 0)
            shifted[last_rows[has_steps]] = final_obs[has_steps]
            return shifted

        pairs = []
        eps_ids = np.char.add(f"{self._token}-", episodes.eps_ids.astype(str))
        for name, ids in zip(IDS, (eps_ids, episodes.agent_ids, episodes.module_ids), strict=True):
            if ids is not None:
                texts = pa.array(ids.astype(str)).take(episode_of_row)
                pairs.append((pa.field(name, texts.type), texts))
        columns = {
            "t": np.arange(episodes.steps) + (episodes.starts - episodes.offsets[:-1])[episode_of_row],
            **episodes.columns,
            "terminateds": is_last & episodes.terminated[episode_of_row],
            "truncateds": is_last & episodes.truncated[episode_of_row],
        }
        pairs += [_to_arrow(name, column) for name, column in columns.items()]
        new_obs = map_tree(shift_to_next, episodes.columns["obs"], episodes.final_obs)
        pairs.append(_to_arrow("new_obs", new_obs, is_last & ~episodes.has_final_obs[episode_of_row]))
        fields, arrays = zip(*pairs, strict=True)
        return pa.Table.from_arrays(list(arrays), schema=pa.schema(fields, self._metadata))

    def close(self) -> None:
        """Write the pending episodes."""
        self.flush()

    def __enter__(self) -> "RecordingWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _table_kind(episodes: Episodes) -> Hashable:
    """Equal for episodes that can share a file: with the same columns, shapes, dtypes and kinds of id."""
    dtypes = tuple((path, leaf.dtype.str) for path, leaf in leaves(episodes.columns))
    return dtypes, layout(episodes.columns), episodes.agent_ids is None, episodes.module_ids is None


def _row_bytes(episodes: Episodes) -> int:
    """The bytes of one step, whose observation is stored twice."""
    return sum(leaf[:1].nbytes for _, leaf in leaves((episodes.columns, episodes.columns["obs"])))
