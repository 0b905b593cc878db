"""A pass over the files, and what it learns that no single block can tell.

`Scan` converts block after block. `EpisodeNumbering` carries episode ids from one block to the next, and
`DatasetIndex` gathers the `DatasetFacts`.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats.arrow import matches, pa, pc
from rlpolicy.formats.blocks import ROW_BITS, Block, Chunk, DataFile, FileReader, check_expansion, file_errors
from rlpolicy.formats.conversion import BlockConverter
from rlpolicy.formats.episodes import Tree, leaves
from rlpolicy.formats.padding import PaddingFinder
from rlpolicy.formats.schema import FLAGS, IDS, MARKERS, Schema, file_columns, missing_columns_message
from rlpolicy.formats.steps import (
    SKIPPED_ROWS,
    TIMESTAMP_THRESHOLD,
    DatasetFacts,
    ReadNote,
    ReadOptions,
    RowTable,
    file_slices,
    group_rows,
    in_sorted,
    mix,
    row_hashes,
)

_UNREADABLE = "Skipped {count} line<|s> or row<|s> that could not be read at all; each may have held many steps."
_ID_COLUMNS = (*IDS, *FLAGS, *(f"_{name}" for name in MARKERS), "t", "actions", "rewards")
_RLLIB_RECORDER_FOLDER = re.compile(r"\brun-\d{6}-\d+[/\\]")
_MIN_TIME_LIMIT = 5


class Scan:
    """One pass over some chunks.

    Args:
        index: Is told of every block, if the pass covers the whole dataset.
        ids_only: Convert only ids, flags and `t`, which is enough to plan shards and much faster for some formats.

    Attributes:
        notes: What the pass found.
        categories: As in `Origin`.
    """

    def __init__(
        self, schema: Schema, options: ReadOptions, index: "DatasetIndex | None" = None, ids_only: bool = False
    ) -> None:
        self._schema, self._options, self._index, self._ids_only = schema, options, index, ids_only
        self.notes: list[ReadNote] = []
        self._fraction, self._bytes = 0.0, 0  # the share of the current file that has been read, and what it gave
        self.categories: dict[tuple[str, str], Tree] = {}

    def chunks(self, file: DataFile, keys: Sequence[Any] | None = None) -> Iterator[Chunk]:
        """All chunks of a file, or those with these keys."""

        def id_columns(names: list[str]) -> list[str]:
            column_map = self._schema.resolve([*file.partition, *names], file.reader.name)
            used = file_columns(column_map, *_ID_COLUMNS)
            return [name for name in names if any(column == name or column.startswith(f"{name}.") for column in used)]

        self._fraction, self._bytes = float(keys is not None), 0  # after a seek, a chunk's fraction is unreliable
        with file_errors(file.reader.name):
            yield from file.reader.chunks(keys, id_columns if self._ids_only else list)

    def tables(self, file: DataFile, chunk: Chunk, numbering: "EpisodeNumbering") -> Iterator[RowTable]:
        """The steps of a chunk. `numbering` must have seen all earlier chunks of the dataset, and moves on."""
        self._fraction = min(self._fraction + chunk.fraction, 1)
        for block in chunk.blocks:
            reader = file.reader.members[block.row_numbers[0] >> ROW_BITS]
            with file_errors(reader.name):
                tables = self._convert(file, reader, block, numbering)
                self._bytes += sum(map(_value_bytes, tables))
                if reader.origin.format != "rlpolicy":  # whatever we recorded must open
                    check_expansion(reader.name, self._bytes / self._fraction, file.reader.stored_bytes)
            yield from tables

    def _convert(
        self, file: DataFile, reader: FileReader, block: Block, numbering: "EpisodeNumbering"
    ) -> list[RowTable]:
        converter = BlockConverter(block, file, self._schema, self._options)
        if not converter.column_map:
            self.notes.append(ReadNote(_UNREADABLE, len(converter), converter.first_error))
            return []
        ids = converter.convert_ids()
        if self._options.padding == "first":
            ids.columns["_is_first"] |= ids.columns["_is_closing"]
        numbering.label(ids, file, block.env, "new_obs" in converter.column_map, _implied_end_flag(converter))
        if self._index is not None:
            self._index.add_block(reader, block, converter, ids)
        tables = [ids] if self._ids_only else converter.convert_values(ids)
        for table in tables:
            if self._index is not None:
                self._index.add_table(reader, converter, table)
            if not self._ids_only and not reader.origin.stores_episodes:
                is_reset = table.columns["_is_reset_obs"] = np.zeros(len(table), bool)
                for rows in file_slices(table.columns["_location"]) if "new_obs" in table.columns else ():
                    is_reset[rows] = _find_reset_observations(table.view(rows))
        self.categories |= converter.categories
        if converter.first_error:  # the rows are counted in assembly, where more may turn out to be bad
            self.notes.append(ReadNote(SKIPPED_ROWS, 0, converter.first_error))
        return tables


def _value_bytes(table: RowTable) -> int:
    """The size of what a table's file holds, without what reading adds or may have copied."""
    values = {name: column for name, column in table.columns.items() if name not in (*IDS, *FLAGS, "new_obs")}
    return sum(leaf.nbytes for path, leaf in leaves(values) if not path.startswith("._")) + len(table)


def _implied_end_flag(converter: BlockConverter) -> str | None:
    """The end flag that a start flag implies for the row before it, if start flags are what separates episodes."""
    flags = converter.end_flags
    if "_episode_starts" not in converter.column_map or "eps_id" in converter.column_map or flags - {"terminateds"}:
        return None
    return "truncateds" if flags else "dones"


def _find_reset_observations(table: RowTable) -> np.ndarray:
    """The last rows whose `new_obs` is another episode's first `obs`, as an environment that resets itself gives it."""
    keys = table.trajectory_keys()
    order = np.argsort(keys, kind="stable")
    begins = np.r_[True, (np.diff(keys[order]) != 0) | table.ends()[order[:-1]]]
    first_rows, last_rows = order[begins], order[np.r_[begins[1:], True]]
    is_reset = np.zeros(len(table), bool)
    if len(first_rows) < 2:
        return is_reset
    first_obs = row_hashes(table.columns["obs"], first_rows)
    final_obs = row_hashes(table.columns["new_obs"], last_rows)
    sorted_first_obs = np.sort(first_obs)
    if np.diff(sorted_first_obs).all():  # each episode starts differently, so a single match is evidence
        matched = in_sorted(final_obs, sorted_first_obs)
        is_reset[last_rows] = matched & (final_obs != first_obs)
    else:  # a single match is chance; and if observations never change, matches do no harm
        matched = final_obs[:-1] == first_obs[1:]
        matched &= (final_obs != row_hashes(table.columns["obs"], last_rows)).any()
    is_reset[last_rows] |= matched.sum() >= 0.9 * (len(last_rows) - 1)  # the last episode has none after it
    return is_reset


class _LastStep(NamedTuple):
    """The latest step of one agent in data without episode ids."""

    episode: int = -1
    ended: bool = True
    t: float = math.nan
    file: str = ""
    location: int = 0


@dataclass
class EpisodeNumbering:
    """Numbers the episodes of data without ids, and notices where data with ids starts over.

    It sees the blocks in order. A copy that is made before a block labels that block the same way again.

    Attributes:
        late_end_flags: As in `DatasetFacts`.
        last_steps: By environment, module and agent.
        flagged_file: The last file in which an end flag was seen.
        restarts: Counts the folders that begin with the same episode as the folder before, as RLlib's recorder writes
            them, and the files in which a counter of episodes starts again.
        folder_start: The current folder, and its first `eps_id`.
        file_start: The current file, and its first `eps_id` if that is a counter's first and the file moves past it.
    """

    late_end_flags: dict[int, str] = field(default_factory=dict)
    last_steps: dict[tuple[str, str, str], _LastStep] = field(default_factory=dict)
    flagged_file: str = ""
    restarts: int = 0
    folder_start: tuple[str, str] = ("", "")
    file_start: tuple[str, str] = ("", "")

    def copy(self) -> "EpisodeNumbering":
        """A copy that later blocks leave as it is. `late_end_flags` is only an output, and stays shared."""
        return replace(self, last_steps=dict(self.last_steps))

    def label(self, table: RowTable, file: DataFile, env: str, has_new_obs: bool, end_flag: str | None) -> None:
        """Give `table` an `eps_id` if it has none, and the columns that say how far ids and `t` can be trusted.

        `end_flag` is set in each row that a start flag follows.
        """
        columns, is_generated = table.columns, "eps_id" not in table.columns
        is_counter, t_is_shared = np.zeros(len(table), bool), np.zeros(len(table), bool)
        restarts, episodes = np.zeros(len(table), np.uint8), np.zeros(len(table), np.int64)
        files = file_slices(columns["_location"])
        readers = [file.reader.members[(columns["_location"][rows.start] >> ROW_BITS) - file.number] for rows in files]
        if not is_generated:
            is_counter = _are_counters(table.labels["eps_id"], readers[0])[columns["eps_id"]]
            episodes = columns["eps_id"]
        for reader, rows in zip(readers, files, strict=True):
            if is_generated:
                episodes[rows] = self._generate_ids(table.view(rows), reader, env, has_new_obs, end_flag)
            elif is_counter[rows.start]:
                self._notice_counter_restart(table.label("eps_id", rows.start), episodes[rows], reader)
            else:
                self._notice_repeated_folder(table.label("eps_id", rows.start), reader)
            restarts[rows] = self.restarts % 256
            t_is_shared[rows] = "t" in columns and _shares_t(columns["t"][rows], episodes[rows])
        if is_generated:
            encoded = pa.array(episodes).dictionary_encode()
            columns["eps_id"], table.labels["eps_id"] = encoded.indices.to_numpy(), encoded.dictionary.cast(pa.string())
        if env:
            table.labels["eps_id"] = pc.binary_join_element_wise(env, table.labels["eps_id"], ":")
        columns["_id_is_generated"] = np.full(len(table), is_generated)
        columns |= {"_id_is_counter": is_counter, "_t_is_shared": t_is_shared, "_restarts": restarts}

    def _notice_repeated_folder(self, first_id: str, reader: FileReader) -> None:
        folder = os.path.dirname(reader.path) + "/"
        if folder != self.folder_start[0]:
            self.restarts += first_id == self.folder_start[1]
            self.folder_start = folder, first_id

    def _notice_counter_restart(self, first_id: str, episodes: np.ndarray, reader: FileReader) -> None:
        if reader.name != self.file_start[0]:
            rows = np.flatnonzero(episodes == episodes[0])
            self.restarts += first_id == self.file_start[1]
            moves_past_it = 1 < len(rows) < len(episodes) and rows[-1] == len(rows) - 1
            is_counters_first = re.fullmatch(r"\D*0*[01]", first_id)
            self.file_start = reader.name, first_id if moves_past_it and is_counters_first else ""

    def _generate_ids(
        self, table: RowTable, reader: FileReader, env: str, has_new_obs: bool, end_flag: str | None
    ) -> np.ndarray:
        columns = table.columns
        ended, is_first, t = table.ends(), columns["_is_first"], columns.get("t", np.full(len(table), np.nan))
        episodes, is_closing = np.zeros(len(table), np.int64), columns["_is_closing"] & ~is_first
        for rows in group_rows(table.agent_keys()):
            first, last = rows[0], rows[-1]
            agent = env, table.label("module_id", first), table.label("agent_id", first)
            previous = self.last_steps.get(agent, _LastStep())
            if end_flag:
                columns[end_flag][rows[:-1]] |= is_first[rows[1:]] & ~ended[rows[:-1]]
                if is_first[first] and not previous.ended and previous.file == reader.name:
                    self.late_end_flags[previous.location] = end_flag
            if (closes := is_closing[rows]).any():
                ended[rows] |= closes & np.r_[previous.ended, ended[rows[:-1]]]
                t[rows] = np.where(closes & np.isnan(t[rows]), np.r_[previous.t, t[rows[:-1]]] + 1, t[rows])
            starts_anew = previous.ended
            if previous.file != reader.name:
                columns["_is_mid_episode"][first] |= not (previous.ended or is_first[first] or t[first] <= previous.t)
                # Joining two episodes does more harm than cutting one, so going on in a new file takes evidence.
                assembly_will_check = has_new_obs and self.flagged_file == previous.file
                goes_on = t[first] == previous.t + 1 or assembly_will_check or reader.origin.format == "rllib-json"
                starts_anew = starts_anew or not goes_on
            if (np.diff(t[rows]) < 0).sum() > max(1, 0.6 * (len(rows) - 1)):
                raise DataError(
                    f"{reader.name} has no episode ids, and its steps run backwards in time. Sort it with the oldest "
                    'first, or, if that column is not a time, leave it out with the schema {"t": null}.'
                )
            t_restarts = (t[rows] <= np.r_[previous.t, t[rows[:-1]]]) & (t[rows] < TIMESTAMP_THRESHOLD)
            begins = (np.r_[starts_anew, ended[rows[:-1]]] & ~closes) | t_restarts | is_first[rows]
            episodes[rows] = previous.episode + np.cumsum(begins)
            location = int(columns["_location"][last])
            self.last_steps[agent] = _LastStep(int(episodes[last]), bool(ended[last]), t[last], reader.name, location)
        if ended.any():
            self.flagged_file = reader.name
        return episodes


def _are_counters(ids: Any, reader: FileReader) -> np.ndarray:
    """Which ids look like those of a counter (`7`, `ep_007`), which may start again, rather than like random ones."""
    if reader.origin.format.startswith(("rlpolicy", "rllib", "minari")) or _RLLIB_RECORDER_FOLDER.search(reader.path):
        return np.zeros(len(ids), bool)
    return np.asarray(matches(ids, r"\d") & ~matches(ids, r"(?i)[1-9a-f][0-9a-f]{7}"))


def _shares_t(t: np.ndarray, episodes: np.ndarray) -> bool:
    """Whether interleaved episodes draw `t` from one counter, so that each skips the others' steps."""
    changes = np.count_nonzero(episodes[1:] != episodes[:-1])
    return bool(changes and (t[1:] > t[:-1]).all() and changes >= len(np.unique(episodes)))


class DatasetIndex:
    """Is told of every block of a dataset, and then gives its `DatasetFacts`.

    Attributes:
        needs_values: Whether it was given only ids and flags where it needs whole steps, so the scan must be redone.
    """

    def __init__(self, files: Sequence[DataFile], options: ReadOptions) -> None:
        self._readers, self._options = [reader for file in files for reader in file.reader.members], options
        self._agents: set[tuple[str, str]] = set()
        self._layouts: dict[str, set[str]] = {}  # by module, like the next
        self._column_sets: dict[str, set[frozenset[str]]] = {}
        self._flag_counts: Counter[str] = Counter()
        self._early_t_counts: Counter[int] = Counter()
        self._has_no_boundaries, self._rows_are_unlinked = False, True
        self._no_rewards_message = "The rows have no column for rewards."
        self._time_limits = _TimeLimitFinder()
        self._copies, self._padding = _CopyFinder(), PaddingFinder(options.padding)
        self._has_closing_rows = self._t_outlasts_episodes = False
        self.needs_values = False

    def add_block(self, reader: FileReader, block: Block, converter: BlockConverter, ids: RowTable) -> None:
        """Take in what a block's columns and flags say about how episodes end."""
        column_map, flags = converter.column_map, converter.end_flags
        rows_are_episodes = column_map.get("dones") is True
        if (flags == {"dones"} and not rows_are_episodes) or _implied_end_flag(converter) == "dones":
            self._time_limits.add(ids, converter.numbers_or_nan("rewards"))
        self._has_closing_rows |= bool(ids.columns["_is_closing"].any())
        has_markers = bool(flags or column_map.keys() & {"eps_id", "t", "_episode_starts"})
        if not has_markers and "new_obs" not in column_map:
            self._has_no_boundaries = True
        has_vector_of_columns = any(isinstance(column_map[name], list) for name in ("obs", "actions"))
        shares_ids = has_markers and len(ids.labels["eps_id"]) < len(ids)
        if rows_are_episodes or "t" in column_map or has_vector_of_columns or shares_ids:
            self._rows_are_unlinked = False
        if "rewards" not in column_map:
            is_batch = reader.origin.format == "rllib-json"
            location = (
                f"{reader.name}, {reader.unit} {block.row_numbers[0] % (1 << ROW_BITS)}," if is_batch else reader.name
            )
            self._no_rewards_message = missing_columns_message(location, list(block.columns), column_map)

    def add_table(self, reader: FileReader, converter: BlockConverter, table: RowTable) -> None:
        """Take in the steps that a block was converted to, with or without their values."""
        names = {"action_logp" if name == "action_prob" else name for name in converter.column_map}
        value_names = frozenset(name for name in names - {*IDS, *FLAGS, "new_obs"} if not name.startswith("_"))
        columns, has_values = table.columns, "obs" in table.columns
        for rows in group_rows(table.agent_keys()):
            module = table.label("module_id", rows[0])
            self._agents.add((module, table.label("agent_id", rows[0])))
            self._column_sets.setdefault(module, set()).add(value_names)
            if has_values and not (columns["_bad"] | columns["_is_closing"])[rows].all():
                self._layouts.setdefault(module, set()).add(table.layout)
        self._flag_counts.update({name: int(columns[name].sum()) for name in FLAGS})
        if (t := columns.get("t")) is not None:
            self._early_t_counts.update({-1: int((t < 0).sum()), 0: int((t == 0).sum()), 1: int((t == 1).sum())})
            follows_an_end = (table.ends() & columns["_id_is_generated"])[:-1] & ~columns["_is_closing"][1:]
            self._t_outlasts_episodes |= bool((np.diff(t)[follows_an_end] == 1).any())

        # Minari's ids are counters too, but they are kept apart by a prefix for each dataset.
        has_weak_ids = (columns["_id_is_generated"] | columns["_id_is_counter"]).any()
        may_be_copy = len(self._readers) > 1 and (has_weak_ids or reader.origin.format.startswith("minari"))
        if may_be_copy and has_values:
            self._copies.add(table)
        may_be_padded = self._padding.add(reader.name, converter.column_map, table)
        if not has_values and (may_be_copy or may_be_padded or len(self._agents) > 1):  # agents are grouped by shape
            self.needs_values = True

    def conclude(self, numbering: EpisodeNumbering, notes: list[ReadNote]) -> tuple[DatasetFacts, list[ReadNote]]:
        """The facts after a whole scan, and that scan's `notes` with those that follow from the facts."""
        first = self._readers[0]
        if not self._agents:
            cause = f": {notes[0].first}" if notes else ""
            raise DataError(f"{first.name} holds no steps{cause}.")
        is_multi_agent = len(self._agents) > 1 or (first.origin.format == "rlpolicy" and self._agents != {("", "")})
        partial = {
            module: frozenset.union(*sets) - frozenset.intersection(*sets) for module, sets in self._column_sets.items()
        }
        flags_seen = {name for name, count in self._flag_counts.items() if count}
        if self._options.dones == "truncated":
            stops_are_ends = flags_seen <= {"terminateds"}
        else:
            stops_are_ends = self._options.dones == "terminated" and not flags_seen
        time_limit, time_limit_kind = self._time_limits.find()
        padding = self._padding.find()
        if time_limit and padding != "none" and not self._has_closing_rows:  # it has taken the padding for a step
            time_limit, time_limit_kind = time_limit - 1, ""
        facts = DatasetFacts(
            files=[(reader.name, reader.unit) for reader in self._readers],
            is_multi_agent=is_multi_agent,
            mixed_modules=frozenset(module for module, layouts in self._layouts.items() if len(layouts) > 1),
            partial_columns=partial,
            time_limit=time_limit,
            time_limit_kind=time_limit_kind,
            stops_are_ends=stops_are_ends,
            has_no_boundaries=self._has_no_boundaries,
            rows_are_unlinked=self._rows_are_unlinked,
            first_t=None if is_multi_agent else self._first_t(),
            late_end_flags=dict(numbering.late_end_flags),
            copied_fragments=self._copies.find(),
            padding=padding,
            no_rewards_message=self._no_rewards_message,
        )
        left_out = sorted(set().union(*partial.values()))
        return facts, notes + [
            ReadNote(f"Left out the column {name!r:.60}, which only some of the data has.") for name in left_out
        ]

    def _first_t(self) -> float | None:
        """0 or 1, if most episodes begin there. If not, `t` counts something else, such as all steps of a run."""
        least = min((t for t, count in self._early_t_counts.items() if count), default=-1)
        is_common = self._early_t_counts[least] >= max(2, self._flag_counts.total() / 2)
        return least if least >= 0 and is_common and not self._t_outlasts_episodes else None


def final_rewards_stand_out(final_rewards: np.ndarray, low: float, high: float) -> bool:
    """Whether several episodes' last rewards lie far outside the range, `low` to `high`, of all other rewards."""
    width = high - low
    return bool(width >= 0 and np.count_nonzero((final_rewards < low - width) | (final_rewards > high + width)) >= 2)


class _Runs(NamedTuple):
    """Runs of one trajectory's steps: its hash, their number, whether the last is `done`, and the reward there."""

    keys: np.ndarray
    lengths: np.ndarray
    done: np.ndarray
    final_rewards: np.ndarray

    def merged(self) -> "_Runs":
        """The runs of each trajectory, joined up to each `done`."""
        order = np.argsort(self.keys, kind="stable")
        keys, lengths, done, rewards = (column[order] for column in self)
        starts = np.flatnonzero(np.r_[True, (keys[1:] != keys[:-1]) | done[:-1]])
        lengths, rewards = np.add.reduceat(lengths, starts), np.add.reduceat(rewards, starts)
        return _Runs(keys[starts], lengths, np.logical_or.reduceat(done, starts), rewards)


class _TimeLimitFinder:
    """Looks for a time limit in data whose only end flag is `dones`."""

    def __init__(self) -> None:
        self._runs: list[_Runs] = []
        self._low, self._high = np.inf, -np.inf  # of the rewards of steps that end no episode

    def add(self, table: RowTable, rewards: np.ndarray) -> None:
        keys, done = np.zeros(len(table), np.uint64), table.columns["dones"]
        for name in table.labels:
            keys = mix(keys + table.id_hashes(name))
        is_step = ~table.columns["_is_closing"]
        self._runs.append(_Runs(keys, is_step.astype(np.int64), done, np.where(done, rewards, 0)).merged())
        # A block's last row is left out, since a start flag in the next block may yet make it an episode's last.
        others = rewards[:-1][~done[:-1] & ~np.isnan(rewards[:-1])]
        self._low, self._high = others.min(initial=self._low), others.max(initial=self._high)

    def find(self) -> tuple[int | None, str]:
        """The greatest length, if more episodes end there than chance explains; and what kind of end that is."""
        if not self._runs:
            return None, ""
        _, lengths, done, rewards = _Runs(*map(np.concatenate, zip(*self._runs, strict=True))).merged()
        longest = int(lengths.max())
        at_limit = done & (lengths == longest)
        one_shorter = done & (lengths == longest - 1)
        enough = 2 if longest >= 50 else 3
        if longest < _MIN_TIME_LIMIT or at_limit.sum() < enough or at_limit.sum() <= 2 * one_shorter.sum():
            return None, ""
        final_rewards = rewards[at_limit & ~np.isnan(rewards)]
        if self._low == self._high and (final_rewards == self._low).all():
            return longest, "time_limit"  # all steps pay alike, so truncating loses no final reward
        has_fixed_length = at_limit.sum() >= done.sum() - 1  # a log may begin within an episode
        is_terminal = has_fixed_length and final_rewards_stand_out(final_rewards, self._low, self._high)
        return longest, "terminated" if is_terminal else ""


class _CopyFinder:
    """Finds fragments that one file has from another, in data whose ids cannot tell: counters, or none.

    Equal episodes are not always copies. A small task repeats its episodes by chance, and how often it does is part of
    the data. So they count as copies only where chance cannot explain them.
    """

    HASHED_ENTRIES = 16  # of each array of an observation; whole images would take long
    MIN_SURPRISE = 10.0  # in nats, for one pair of files
    MIN_STEPS_IF_VARIED, MIN_STEPS_IF_UNIFORM = 20, 100
    MIN_DISTINCT_STARTS = 5

    def __init__(self) -> None:
        self._fragments: list[tuple[np.ndarray, ...]] = []
        self._distinct_steps: dict[int, int] = {}  # by file

    def add(self, table: RowTable) -> None:
        """Hash each fragment's steps, its id if that is a counter, and its first observation if that is not whole."""
        columns = table.columns
        obs = [leaf.reshape(len(leaf), -1) for _, leaf in leaves(columns["obs"])]
        obs = [leaf[:, :: math.ceil(leaf.shape[1] / self.HASHED_ENTRIES)] for leaf in obs]
        others = [leaf for _, leaf in leaves((columns["actions"], columns.get("rewards", ())))]
        keys, first_rows, fragment_of_row = np.unique(table.fragment_hashes(), return_index=True, return_inverse=True)
        with np.errstate(over="ignore"):  # in float32, a copy in another format has the same numbers
            steps = row_hashes(tuple(leaf.astype(np.float32) for leaf in obs + others), np.arange(len(table)))
            first_obs = np.concatenate([leaf[first_rows] for leaf in obs], 1).astype(np.float32)
        ids = (table.id_hashes("eps_id") * columns["_id_is_counter"])[first_rows]
        starts = row_hashes(first_obs, np.arange(len(keys))) * (first_obs != np.round(first_obs)).any(1)
        contents = _sum_by(fragment_of_row, steps)
        self._fragments.append((keys, contents, columns["_location"][first_rows], ids, starts))
        files = columns["_location"] >> ROW_BITS
        numbers, counts = np.unique(files[~_seen_before(steps + mix(files))], return_counts=True)
        for file, count in zip(numbers.tolist(), counts.tolist(), strict=True):
            self._distinct_steps[file] = max(self._distinct_steps.get(file, 0), count)

    def find(self) -> np.ndarray | None:
        """The sorted `fragment_hashes` of the copies, if there are any."""
        if len(self._distinct_steps) < 2:
            return None
        keys, contents, locations, ids, starts = map(np.concatenate, zip(*self._fragments, strict=True))
        keys, firsts, fragment = np.unique(keys, return_index=True, return_inverse=True)  # it may span several blocks
        order = np.argsort(locations[firsts], kind="stable")
        keys, contents, firsts = keys[order], _sum_by(fragment, contents)[order], firsts[order]
        files, contents_with_id = locations[firsts] >> ROW_BITS, mix(contents + ids[firsts])
        copied = self._shared_beginnings(files, contents, contents_with_id)
        if self._episodes_never_recur(files, contents, starts[firsts]):
            copied |= _seen_before(contents_with_id)
        return np.sort(keys[copied]) if copied.any() else None

    def _shared_beginnings(self, files: np.ndarray, contents: np.ndarray, contents_with_id: np.ndarray) -> np.ndarray:
        """The fragments with which an earlier file begins too, if they are too many or too long for chance."""
        file_numbers, file_starts, file = np.unique(files, return_index=True, return_inverse=True)
        hashes = mix(contents_with_id + mix(np.arange(len(files)) - file_starts[file]))
        sums = np.cumsum(hashes)
        repeated = _seen_before(sums - (sums - hashes)[file_starts][file])  # hashes each file up to each fragment
        _, kind, frequencies = np.unique(contents, return_inverse=True, return_counts=True)
        surprise = np.bincount(file, repeated * np.log(len(files) / frequencies[kind]))
        is_surprising = surprise > self.MIN_SURPRISE + 2 * math.log(len(file_numbers))

        is_wholly_repeated = np.bincount(file, repeated) == np.bincount(file)
        is_varied = np.bincount(file[~_seen_before(mix(contents + mix(files)))]) > 1
        steps = np.array([self._distinct_steps[number] for number in file_numbers.tolist()])
        is_long = steps >= np.where(is_varied, self.MIN_STEPS_IF_VARIED, self.MIN_STEPS_IF_UNIFORM)
        return np.asarray(repeated & (is_surprising | (is_wholly_repeated & is_long))[file])

    def _episodes_never_recur(self, files: np.ndarray, contents: np.ndarray, starts: np.ndarray) -> bool:
        """Whether nearly every episode starts from real numbers of its own, and no file repeats one of its own."""
        starts = starts[~_seen_before(contents)]
        distinct = len(np.unique(starts[starts != 0]))
        recurs_within_a_file = _seen_before(contents + mix(files)).any()
        return distinct >= max(self.MIN_DISTINCT_STARTS, 0.9 * len(starts)) and not recurs_within_a_file


def _sum_by(groups: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    sums = np.zeros(groups.max() + 1, np.uint64)
    np.add.at(sums, groups, hashes)
    return sums


def _seen_before(hashes: np.ndarray) -> np.ndarray:
    seen = np.ones(len(hashes), bool)
    seen[np.unique(hashes, return_index=True)[1]] = False
    return seen
