"""Reading recorded data, whole or in shards. The rest of the package reaches the readers only through this module."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np

from rlpolicy.arguments import choice, count, flag, refuse_unknown_keywords
from rlpolicy.errors import DataError
from rlpolicy.formats.assembly import assemble
from rlpolicy.formats.blocks import Chunk, DataFile
from rlpolicy.formats.discovery import Paths, discover
from rlpolicy.formats.episodes import Episode, Episodes, Origin, map_tree
from rlpolicy.formats.progress import ReadProgress, with_progress
from rlpolicy.formats.scanning import DatasetIndex, EpisodeNumbering, Scan, final_rewards_stand_out
from rlpolicy.formats.schema import SCHEMA_REORDERED, Schema, align_schema, merge_schemas
from rlpolicy.formats.small_files import with_small_files_joined
from rlpolicy.formats.spaces import Ranges, infer_action_units
from rlpolicy.formats.steps import DatasetFacts, ReadNote, ReadOptions, Rows, RowTable, in_sorted, text_hashes
from rlpolicy.formats.summary import summarize

__all__ = [
    "DONES",
    "SCHEMA_REORDERED",
    "Paths",
    "Ranges",
    "ReadEpisodes",
    "Recording",
    "Rows",
    "Shard",
    "align_schema",
    "assemble",
    "final_rewards_stand_out",
    "infer_action_units",
    "merge_schemas",
    "read_episodes",
    "with_progress",
]

DONES = ("auto", "terminated", "truncated", "time_limit")
SUMMARY_SHARD_BYTES = 256 << 20


@dataclass(repr=False)
class ReadEpisodes(Sequence[Episode]):
    """All episodes of a recording, in the order of its files.

    Attributes:
        groups: The same episodes in columns: under `""` for one agent, or else by module or agent.
        origin: What the files say about them, and notes on what reading them found.
    """

    groups: dict[str, Episodes]
    origin: Origin

    @property
    def steps(self) -> int:
        """The steps of all episodes and agents."""
        return sum(group.steps for group in self.groups.values())

    @cached_property
    def _order(self) -> np.ndarray:
        locations = [np.zeros(len(g)) if g.locations is None else g.locations for g in self.groups.values()]
        return np.argsort(np.concatenate(locations), kind="stable")

    def __len__(self) -> int:
        return sum(map(len, self.groups.values()))

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        position = int(self._order[index])
        for group in self.groups.values():
            if position < len(group):
                break
            position -= len(group)
        return group[position]

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes with {self.steps:,} steps, from {self.origin.format}>"


@dataclass(repr=False)
class Shard:
    """Some whole episodes of a recording, not yet read. It can be pickled, and so sent to a worker process.

    Attributes:
        steps: Its rows, including any duplicates and bad rows.
        size: An estimate of their bytes in memory.
    """

    steps: int
    size: int
    _episode_hashes: np.ndarray  # sorted
    _chunks: list[tuple[DataFile, dict[Any, EpisodeNumbering]]]  # by its key, the numbering before each chunk
    _schema: Schema
    _options: ReadOptions
    _facts: DatasetFacts
    _notes: list[ReadNote] = field(default_factory=list)

    def rows(self) -> Rows:
        """Read the steps of its episodes, for `assemble`. Other episodes' steps are dropped chunk by chunk."""
        scan, tables = Scan(self._schema, self._options), []
        for file, numberings in self._chunks:
            for chunk in scan.chunks(file, list(numberings)):
                for table in scan.tables(file, chunk, numberings[chunk.key].copy()):
                    is_ours = in_sorted(text_hashes(table.labels["eps_id"]), self._episode_hashes)
                    if is_ours.any():
                        tables.append(table if is_ours.all() else table.select(is_ours[table.columns["eps_id"]]))
        if sum(map(len, tables)) != self.steps:
            raise DataError(f"{file.reader.name} or a file before it changed after it was scanned. Start again.")
        examples = [note for note in scan.notes if not note.cases]  # the first shard has the counts of the whole scan
        return Rows(_join(tables, self._facts), self._options, self._facts, self._notes + examples, scan.categories)


class _ChunkContents(NamedTuple):
    """The episodes in one table of a chunk, by their hashes, and how to read that chunk again."""

    file: DataFile
    key: Any
    numbering: EpisodeNumbering
    episode_hashes: np.ndarray
    episode_rows: np.ndarray


class Recording:
    """Files of recorded steps, found and recognised but not yet read.

    Args:
        path: A file, a folder (searched recursively), a glob, or a list of these.
        schema: The files' names for our columns, such as `{"rewards": "profit", "obs": ["price", "stock"]}`.
        action_units: `policy` (about -1 to 1) or `environment`, for continuous actions. By default the data decides.
        skip_bad_rows: Leave out and count rows that cannot be read or learned from, instead of stopping.
        dones: What an episode's end means where no flag says which kind it is: `terminated`, `truncated`,
            `time_limit` (truncated if many episodes end at the greatest length, and otherwise terminal), or `auto`.
        ignore_final_observation: Trust no observation after an episode's last step.
        needs_probabilities: A row whose action's probability is empty or impossible is bad. Otherwise it has NaN.

    Attributes:
        origin: The format, the action units, and any spaces that the files declare.
        files: The paths, in the order in which they are read.
    """

    def __init__(
        self,
        path: Paths,
        schema: Mapping[str, Any] | None = None,
        *,
        action_units: str | None = None,
        skip_bad_rows: bool = False,
        dones: str = "auto",
        ignore_final_observation: bool = False,
        needs_probabilities: bool = False,
    ) -> None:
        if action_units is not None:
            choice("action_units", action_units, ("policy", "environment"))
        self._schema = Schema(schema)
        self._options = ReadOptions(
            flag("skip_bad_rows", skip_bad_rows),
            choice("dones", dones, DONES),
            flag("ignore_final_observation", ignore_final_observation),
            needs_probabilities,
            self._schema.settings.get("padding"),
        )
        files, self.origin = discover(path, self._schema, action_units)
        self.files = [file.reader.path for file in files]
        self._files = with_small_files_joined(files)

    @property
    def size(self) -> int:
        """An estimate of the bytes that the rows take in memory, from the first few megabytes."""
        return self._estimated_bytes[0]

    def rows(self) -> Rows:
        """Read all steps, in the order of the files."""
        index, numbering = DatasetIndex(self._files, self._options), EpisodeNumbering()
        scan, tables = Scan(self._schema, self._options, index), list[RowTable]()
        for file, chunk in self._chunks(scan, "Reading"):
            tables += scan.tables(file, chunk, numbering)
        facts, notes = index.conclude(numbering, scan.notes)
        return Rows(_join(tables, facts), self._options, facts, notes, scan.categories)

    def read(self) -> ReadEpisodes:
        """Read all episodes."""
        origin = self.origin.copy()
        groups = assemble(self.rows(), origin)
        if not groups:
            raise DataError(f"No row of {self.files[0]} can be used. {' '.join(origin.notes)}")
        return ReadEpisodes(groups, origin)

    def summary(self) -> dict[str, Any]:
        """The figures that `rlpolicy inspect` shows, as plain data. Large data is read shard by shard."""
        origin = self.origin.copy()
        parts: Iterable[Shard | Recording] = [self]
        if self.size > SUMMARY_SHARD_BYTES:
            parts = with_progress(self.shards(SUMMARY_SHARD_BYTES), "Reading")
        return summarize((assemble(part.rows(), origin) for part in parts), origin, self.files)

    def shards(self, max_bytes: int) -> list[Shard]:
        """Scan all files, and divide the episodes into shards. Each episode is in one shard, whole.

        Args:
            max_bytes: About the most memory that a shard's rows may take, unless one episode alone takes more.
        """
        count("max_bytes", max_bytes)
        _, row_bytes = self._estimated_bytes
        contents, facts, notes = self._locate_episodes(ids_only=True)
        all_hashes = np.concatenate([chunk.episode_hashes for chunk in contents])
        hashes, first_seen, episode_of_entry = np.unique(all_hashes, return_index=True, return_inverse=True)
        lengths = np.bincount(episode_of_entry, np.concatenate([chunk.episode_rows for chunk in contents]))
        order = np.argsort(first_seen)
        members = np.split(order, _split_points(lengths[order], max_bytes / row_bytes))
        shard_of_episode = np.empty(len(order), np.int32)
        shard_of_episode[order] = np.repeat(np.arange(len(members)), [len(episodes) for episodes in members])

        to_read: list[dict[int, dict[Any, EpisodeNumbering]]] = [{} for _ in members]
        start = 0
        for chunk in contents:
            stop = start + len(chunk.episode_hashes)
            for number in np.unique(shard_of_episode[episode_of_entry[start:stop]]):
                to_read[number].setdefault(chunk.file.number, {})[chunk.key] = chunk.numbering
            start = stop

        shards: list[Shard] = []
        files = {file.number: file for file in self._files}
        for episodes, by_file in zip(members, to_read, strict=True):
            steps = int(lengths[episodes].sum())
            chunks = [(files[number], numberings) for number, numberings in by_file.items()]
            counts = [] if shards else [note for note in notes if note.cases]
            size, own = int(steps * row_bytes), hashes[np.sort(episodes)]
            shards.append(Shard(steps, size, own, chunks, self._schema, self._options, facts, counts))
        return shards

    def _locate_episodes(self, ids_only: bool) -> tuple[list[_ChunkContents], DatasetFacts, list[ReadNote]]:
        """Scan all files, and keep only which episodes lie where. Starts again in full if ids are not enough."""
        index, numbering = DatasetIndex(self._files, self._options), EpisodeNumbering()
        scan, contents = Scan(self._schema, self._options, index, ids_only), []
        for file, chunk in self._chunks(scan, "Scanning"):
            before = numbering.copy()
            for table in scan.tables(file, chunk, numbering):
                rows = np.bincount(table.columns["eps_id"]).astype(np.int32)
                contents.append(_ChunkContents(file, chunk.key, before, text_hashes(table.labels["eps_id"]), rows))
            if index.needs_values:
                break
        if index.needs_values:
            return self._locate_episodes(ids_only=False)
        return contents, *index.conclude(numbering, scan.notes)

    def _chunks(self, scan: Scan, label: str) -> Iterator[tuple[DataFile, Chunk]]:
        """All chunks of all files, with a progress bar if they take long."""
        with ReadProgress(label, len(self.files)) as bar:
            for file in self._files:
                files, end = len(file.reader.members), file.number + len(file.reader.members)
                for chunk in scan.chunks(file):
                    yield file, chunk
                    bar.update(min(chunk.fraction * files, end - bar.n))
                bar.update(end - bar.n)

    @cached_property
    def _estimated_bytes(self) -> tuple[int, float]:
        """The bytes of all rows and of the widest row, if they are like the first of the largest file of their kind."""
        total, row_bytes = 0.0, []
        largest_by_kind = {type(file.reader): file for file in sorted(self._files, key=lambda file: file.reader.size)}
        for kind, largest in largest_by_kind.items():
            tables, fraction = self._first_steps(largest)
            size_of_kind = sum(file.reader.size for file in self._files if type(file.reader) is kind)
            total += sum(table.nbytes for table in tables) / fraction * size_of_kind / max(largest.reader.size, 1)
            row_bytes += [table.nbytes / len(table) for table in tables]
        return int(total), max(row_bytes, default=1)

    def _first_steps(self, file: DataFile) -> tuple[list[RowTable], float]:
        """The first chunk of a file that has any steps, and its fraction of the file."""
        scan = Scan(self._schema, self._options)
        for chunk in scan.chunks(file):
            if tables := list(scan.tables(file, chunk, EpisodeNumbering())):
                return tables, chunk.fraction
        return [], 1.0


def read_episodes(path: Paths, schema: Mapping[str, Any] | None = None, **options: Any) -> ReadEpisodes:
    """Read all episodes of recorded data, in any supported format.

    Args:
        path: A file, a folder (searched recursively), a glob, or a list of these.
        schema: The files' names for our columns, such as `{"rewards": "profit", "obs": ["price", "stock"]}`.
        **options: `action_units`, `skip_bad_rows`, `dones` and `ignore_final_observation`, as for `Recording`.
    """
    refuse_unknown_keywords("read_episodes", options, Recording)
    return Recording(path, schema, **options).read()


def _split_points(lengths: np.ndarray, max_rows: float) -> list[int]:
    """Where to split episodes of these lengths so that each part has at most `max_rows` rows, or one episode."""
    rows_before = np.r_[0, np.cumsum(lengths)]
    points = [0]
    while points[-1] < len(lengths):
        fitting = int(np.searchsorted(rows_before, rows_before[points[-1]] + max_rows, "right")) - 1
        points.append(max(fitting, points[-1] + 1))
    return points[1:-1]


def _join(tables: list[RowTable], facts: DatasetFacts) -> list[RowTable]:
    """One writable table for each module and layout, in the order of the files."""
    alike: dict[tuple[str, str], list[RowTable]] = {}
    for table in tables:
        module = table.label("module_id", 0)
        for name in facts.partial_columns.get(module, ()):
            table.columns.pop(name, None)
        alike.setdefault((module, table.layout), []).append(table)
    joined = []
    for table in map(RowTable.concatenate, alike.values()):
        if (np.diff(table.columns["_location"]) < 0).any():
            joined.append(table.in_file_order())
        else:  # Arrow's memory is read-only, and so is that of a cell that was unpickled
            columns = map_tree(lambda leaf: np.require(leaf, requirements="W"), table.columns)
            joined.append(RowTable(columns, table.labels))
    return joined
