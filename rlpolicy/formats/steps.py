"""Steps in the order of the files, under our column names, before they are assembled into episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats.arrow import pa
from rlpolicy.formats.blocks import ROW_BITS
from rlpolicy.formats.episodes import Tree, join, layout, leaves, shared_columns, take

TIMESTAMP_THRESHOLD = 1e9
"""A `t` this large is a date and time, which several steps may share."""
SKIPPED_ROWS = "Skipped {count} bad row<|s>, and cut the episode<|s> there."
SKIP_HINT = "Fix it, or leave such rows out with skip_bad_rows."


@dataclass
class RowTable:
    """Steps whose observations and actions have one layout.

    Attributes:
        columns: `obs`, `actions`, `rewards`, `terminateds`, `truncateds`, `dones` (ends of an unknown kind), `eps_id`,
            `agent_id` and `module_id`; `new_obs` and `t` if the files have them; any others; and the reader's own.
        labels: For each of the three id columns, an Arrow array of text. The column holds indices into it.

    The reader's own columns say this of a row:

    - `_location`: its file and row, as `ROW_BITS` describes.
    - `_bad`: it could not be read. It stays in the table so that its episode is cut there.
    - `_is_closing`: it has an observation, but no action or reward. So it may hold an episode's final observation.
    - `_has_new_obs`: its `new_obs` is real.
    - `_is_reset_obs`: its `new_obs` is the first observation of another episode.
    - `_is_first`: a start flag marks it.
    - `_is_mid_episode`: there is evidence that it is not an episode's first step.
    - `_id_is_generated`: its file has no `eps_id`.
    - `_id_is_counter`: its `eps_id` looks like `7` or `ep_007`, so another file may reuse it.
    - `_t_is_shared`: interleaved episodes draw `t` from one counter.
    - `_restarts`: how often the data has started over before it, modulo 256.
    """

    columns: dict[str, Tree]
    labels: dict[str, Any]

    def __len__(self) -> int:
        return len(self.columns["_location"])

    @property
    def nbytes(self) -> int:
        """The size of all columns."""
        return sum(leaf.nbytes for _, leaf in leaves(self.columns))

    @property
    def layout(self) -> str:
        """The shapes of an observation and an action, as text."""
        return f"obs {layout(self.columns['obs'])} and actions {layout(self.columns['actions'])}"

    def text(self, name: str, rows: Any = slice(None)) -> np.ndarray:
        """The `eps_id`, `agent_id` or `module_id` of these rows. It is empty where the files have none."""
        return self.labels[name].to_numpy(zero_copy_only=False).astype(str)[self.columns[name][rows]]

    def label(self, name: str, row: int) -> str:
        """The `eps_id`, `agent_id` or `module_id` of one row."""
        return str(self.labels[name][self.columns[name][row]].as_py())

    def ends(self) -> np.ndarray:
        """Which rows have any end flag."""
        return np.asarray(self.columns["terminateds"] | self.columns["truncateds"] | self.columns["dones"])

    def agent_keys(self) -> np.ndarray:
        """For each row, a number for its module and agent."""
        return np.asarray(self.columns["module_id"] * np.int64(len(self.labels["agent_id"])) + self.columns["agent_id"])

    def trajectory_keys(self) -> np.ndarray:
        """For each row, a number for its episode, module and agent."""
        agents = self.agent_keys()
        return np.asarray(self.columns["eps_id"] * (agents.max() + 1) + agents)

    def id_hashes(self, name: str) -> np.ndarray:
        """For each row, a hash of its `eps_id`, `agent_id` or `module_id`. Hashes agree between tables."""
        return np.asarray(text_hashes(self.labels[name])[self.columns[name]])

    def fragment_hashes(self) -> np.ndarray:
        """For each row, a hash of its file and its `eps_id`. One file's part of an episode is called a fragment."""
        return mix(self.id_hashes("eps_id") + mix(self.columns["_location"] >> ROW_BITS))

    def select(self, rows: np.ndarray) -> "RowTable":
        """The rows at these indices, or where this mask is true."""
        columns, labels = take(self.columns, rows), {}
        for name in self.labels:
            used, codes = np.unique(columns[name], return_inverse=True)
            columns[name], labels[name] = codes.astype(np.int32), self.labels[name].take(used)
        return RowTable(columns, labels)

    def view(self, rows: slice) -> "RowTable":
        """These rows, in the same memory and with all the labels."""
        return RowTable(take(self.columns, rows), self.labels)

    def in_file_order(self) -> "RowTable":
        """A copy that is sorted by file and row."""
        return self.select(np.argsort(self.columns["_location"], kind="stable"))

    @classmethod
    def concatenate(cls, tables: Sequence["RowTable"]) -> "RowTable":
        """The rows of all `tables`, with the columns that they all have. The tables are emptied to save memory."""
        labels = {}
        for name in tables[0].labels:
            merged = pa.concat_arrays([table.labels[name] for table in tables]).dictionary_encode()
            codes, labels[name] = merged.indices.to_numpy(), merged.dictionary
            offset = 0
            for table in tables:
                table.columns[name] = codes[offset:][table.columns[name]]
                offset += len(table.labels[name])
        if any("new_obs" in table.columns for table in tables):
            for table in tables:
                table.columns.setdefault("new_obs", table.columns["obs"])  # `_has_new_obs` is false there
        names = shared_columns([table.columns for table in tables])
        return cls({name: join([table.columns.pop(name) for table in tables]) for name in names}, labels)


@dataclass(frozen=True)
class ReadOptions:
    """The user's options, which `Recording` describes."""

    skip_bad_rows: bool
    dones: str
    ignore_final_observation: bool
    needs_probabilities: bool
    padding: str | None


@dataclass(frozen=True)
class DatasetFacts:
    """What only a scan of all files can tell. With these, a shard gives the same episodes as a whole read.

    Attributes:
        files: The name of each file, and what its rows are called.
        is_multi_agent: Whether there are several agents, or one with a name in our own recordings.
        mixed_modules: The modules whose agents differ in shape.
        partial_columns: For each module, the columns that only some of its rows have.
        time_limit: The greatest episode length, if the only end flag is `dones` and many episodes end there.
        time_limit_kind: What the rewards say those ends are: `time_limit`, `terminated`, or `""` for unknown.
        stops_are_ends: Whether the option `dones` applies to each episode's last row, because no flag marks it.
        has_no_boundaries: Whether some file has no ids, flags, `t` or `new_obs` that show where episodes end.
        rows_are_unlinked: Whether nothing links one row to the next, so that each might hold a whole episode.
        first_t: The `t` of an episode's first step, if `t` starts again in each episode.
        late_end_flags: By location, the end flag of rows that a start flag follows in the next block.
        copied_fragments: The sorted `fragment_hashes` of what repeats an earlier file, if anything does.
        padding: Which of `PADDINGS` the rows have.
        no_rewards_message: What to say of data without rewards. A user's pre-learner may yet add them.
    """

    files: list[tuple[str, str]]
    is_multi_agent: bool
    mixed_modules: frozenset[str]
    partial_columns: Mapping[str, frozenset[str]]
    time_limit: int | None
    time_limit_kind: str
    stops_are_ends: bool
    has_no_boundaries: bool
    rows_are_unlinked: bool
    first_t: float | None
    late_end_flags: Mapping[int, str]
    copied_fragments: np.ndarray | None
    padding: str
    no_rewards_message: str

    def describe(self, location: int) -> str:
        """A location as text, such as `log.csv, line 7`."""
        file, row = divmod(int(location), 1 << ROW_BITS)
        name, unit = self.files[file]
        return f"{name}, {unit} {row}"


class ReadNote(NamedTuple):
    """The arguments of one call of `Origin.note`."""

    template: str
    cases: int = 1
    first: str = ""


@dataclass
class Rows:
    """Steps in the order of the files, which `assemble` turns into episodes.

    Attributes:
        parts: One table for each module and layout, so single-agent data has one.
        options: The options of the `Recording`.
        facts: What is known about the whole dataset, of which these rows may be a shard.
        notes: What reading found.
        categories: As in `Origin`.
    """

    parts: list[RowTable]
    options: ReadOptions
    facts: DatasetFacts
    notes: list[ReadNote] = field(default_factory=list)
    categories: dict[tuple[str, str], Tree] = field(default_factory=dict)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def columns(self) -> dict[str, Tree]:
        """The columns of the only part. Change them in place, or replace them."""
        if len(self.parts) != 1:
            raise DataError(f"These rows have {len(self.parts)} layouts. Use the columns of each of `rows.parts`.")
        return self.parts[0].columns


def group_rows(keys: np.ndarray) -> list[np.ndarray]:
    """The indices of the rows with each value of `keys`."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def file_slices(locations: np.ndarray) -> list[slice]:
    """The rows of each file, among rows that are in the order of the files."""
    edges = [0, *(np.flatnonzero(np.diff(locations >> ROW_BITS)) + 1).tolist(), len(locations)]
    return list(map(slice, edges[:-1], edges[1:]))


def row_slices(tree: Tree, rows: int) -> list[slice]:
    """Slices that cover this many rows of `tree`, each small enough to convert to float64."""
    size = max(1, (1 << 18) // max(1, sum(leaf[:1].size for _, leaf in leaves(tree))))
    return [slice(start, start + size) for start in range(0, rows, size)]


# 64-bit hashes of whole columns. They are the same in every process.


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble 64-bit numbers, with the constants of SplitMix64."""
    values = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))


def text_hashes(texts: Any) -> np.ndarray:
    """A hash of each entry of an Arrow array of text: the sum of the hashes of its bytes and their positions."""
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts) + 1].astype(np.int64)
    letters = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    edges -= edges[0]
    positions = np.arange(len(letters)) - np.repeat(edges[:-1], np.diff(edges))
    sums = np.r_[np.uint64(0), np.cumsum(mix(positions * 256 + letters))]
    return np.asarray(sums[edges[1:]] - sums[edges[:-1]])


def row_hashes(tree: Tree, rows: np.ndarray) -> np.ndarray:
    """A hash of the numbers in each of these rows, whatever their dtype."""
    hashes = np.zeros(len(rows), np.uint64)
    for part in row_slices(tree, len(rows)):
        for _, leaf in leaves(tree):
            values = leaf[rows[part]].reshape(len(rows[part]), -1).astype(np.float64) + 0.0  # -0.0 becomes 0.0
            entries = mix(values.view(np.uint64) + mix(np.arange(values.shape[1])))
            hashes[part] = mix(hashes[part] + entries.sum(1, dtype=np.uint64))
    return hashes


def in_sorted(hashes: np.ndarray, sorted_hashes: np.ndarray) -> np.ndarray:
    """Which of `hashes` are in `sorted_hashes`. For 64-bit numbers, `np.isin` is several times slower."""
    return np.asarray(sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip") == hashes)
