"""Converting a block with a file's own columns and cells into a `RowTable` with ours."""

import copy
import json
import unicodedata
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats.arrow import ArrowColumn, is_text, matches, pa, pc, struct_fields, to_mask
from rlpolicy.formats.blocks import ONE_STEP_A_ROW, ROW_BITS, Block, DataFile, file_errors
from rlpolicy.formats.cells import (
    EMPTY,
    MISSING_VALUE,
    Reject,
    UnreadableCell,
    decode_column,
    empty_cells,
    parse_dates,
    trim_text,
)
from rlpolicy.formats.episodes import Tree, layout, leaves, map_tree, nonzero_rows, take
from rlpolicy.formats.pickles import NOT_RUN
from rlpolicy.formats.schema import FLAGS, IDS, USUAL_NAMES, ColumnMap, Schema, file_columns, names_in
from rlpolicy.formats.spaces import reshape_to
from rlpolicy.formats.steps import SKIP_HINT, ReadOptions, RowTable, file_slices, group_rows
from rlpolicy.spaces.labels import Label, spellings

MAX_ID_BYTES = 256
_MIN_UNWRITTEN_ROWS = 10
_ROUNDED_ID = r"^(\d([.,]\d+)?[eE]\+\d\d|\d{16,}\.0)$"  # 6.56E+17, as spreadsheets save a long number
_FULL_FLOAT = r"^\d\.\d{18}e\+\d\d$"  # as `numpy.savetxt` writes every number

OnBadRows = Callable[[str, np.ndarray, Callable[[int], str]], None]
"""Like `Reject`, but it first takes the name of the file's column."""


class BlockConverter:
    """Converts one block, in two stages: `convert_ids` is enough to plan shards, and `convert_values` does the rest.

    A bad row raises `DataError`, or is marked if `skip_bad_rows` is set.

    Attributes:
        column_map: Which of the block's columns are which of ours. It is empty if every row is broken.
        first_error: The location and the cause of the first row that was skipped.
        categories: As in `Origin`, after `convert_values`.
    """

    def __init__(self, block: Block, file: DataFile, schema: Schema, options: ReadOptions) -> None:
        self._file, self._schema = file, schema
        self._reader = file.reader.members[block.row_numbers[0] >> ROW_BITS]
        self._skip_bad_rows, self._needs_probabilities = options.skip_bad_rows, options.needs_probabilities
        self._row_numbers, self._has_broken_rows = block.row_numbers, bool(block.broken_rows)
        self._columns: dict[str, Any] = {
            name: ArrowColumn(pa.repeat(pa.scalar(value, pa.string()), len(self)))
            for name, value in file.partition.items()
        } | block.columns
        self._bad, self._is_closing = np.zeros(len(self), bool), np.zeros(len(self), bool)
        self._widths: dict[str, int] = {}
        self.first_error = ""
        self.categories: dict[tuple[str, str], Tree] = {}
        if block.broken_rows:
            self._reject("", np.isin(np.arange(len(self)), list(block.broken_rows)), block.broken_rows.__getitem__)
        self.column_map: ColumnMap = {} if self._bad.all() else schema.resolve(list(self._columns), self._reader.name)
        if self._reader.origin.stores_episodes:  # there, columns such as `is_first` are only carried along
            self.column_map = {name: entry for name, entry in self.column_map.items() if not name.startswith("_")}
        pairs = zip(file_columns(self.column_map, "new_obs"), file_columns(self.column_map, "obs"), strict=False)
        self._obs_column_of = dict(pairs)

    def __len__(self) -> int:
        return len(self._row_numbers)

    @property
    def end_flags(self) -> set[str]:
        """Which of the three end flags the block has. Inverted flags and ends of any kind count as `dones`."""
        flags = self.column_map.keys() & set(FLAGS)
        return flags | {"dones"} if self.column_map.keys() & {"_episode_ends", "_not_dones"} else flags

    def convert_ids(self) -> RowTable:
        """The ids, the flags and `t`. There is no `eps_id` if the file has none."""
        columns = {"_location": self._row_numbers.astype(np.int64) + (self._file.number << ROW_BITS)}
        labels = {}
        for name in IDS:
            parts = [self._id_text(column, name == "eps_id") for column in file_columns(self.column_map, name)]
            if parts:
                ids = pc.binary_join_element_wise(*parts, "/") if len(parts) > 1 else parts[0]
                encoded = ids.dictionary_encode()
                columns[name], labels[name] = encoded.indices.to_numpy(), encoded.dictionary
            elif name != "eps_id":
                columns[name], labels[name] = np.zeros(len(self), np.int32), pa.array([""])
        columns |= self._end_flag_columns()
        columns["_is_closing"] = self._is_closing = self._closing_rows()
        columns["_is_first"] = self._flag("_episode_starts")
        columns["_is_mid_episode"] = ~columns["_is_first"] & ("_episode_starts" in self.column_map)
        if "t" in self.column_map:
            columns["t"] = self._times()
        return RowTable(columns, labels)

    def convert_values(self, ids: RowTable) -> list[RowTable]:
        """`ids` with all other columns: as one table, or as one for each agent if they may differ in shape."""
        agents = group_rows(ids.agent_keys())
        if len(agents) == 1:
            return [self._add_values(ids)]
        if len(ids.labels["module_id"]) == 1:
            try:
                return [self._add_values_of(np.arange(len(self)), ids, skip_bad_rows=False)]
            except DataError:
                pass  # the agents differ in shape, or a row is bad
        return [self._add_values_of(rows, ids.select(rows), self._skip_bad_rows) for rows in agents]

    def numbers_or_nan(self, name: str) -> np.ndarray:
        """One of our columns with one number a row, and NaN where it cannot be read. This marks no row as bad."""
        unread = np.zeros(len(self), bool)

        def mark(column: str, bad: np.ndarray, why: Callable[[int], str]) -> None:
            unread[bad] = True

        values = self._scalars(name, mark) if name in self.column_map else np.nan
        return np.where(unread, np.nan, values)

    # Bad rows

    def _reject(self, column: str, bad: np.ndarray, why: Callable[[int], str], hint: str = SKIP_HINT) -> None:
        if self._is_closing.any() and column not in file_columns(self.column_map, "obs"):
            bad = bad & ~self._is_closing
        if bad.any() and not self.first_error:
            row = int(bad.argmax())
            index, number = divmod(int(self._row_numbers[row]), 1 << ROW_BITS)
            location = f"{self._file.reader.members[index].name}, {self._reader.unit} {number}"
            if column:
                location += f", column {column!r:.60}"
            self.first_error = f"{location}: {why(row)}"
            if not self._skip_bad_rows:
                raise DataError(f"{self.first_error}. {hint}")
        self._bad |= bad

    def _reject_optional(self, name: str) -> OnBadRows:
        """For one of our columns that the user can do without."""
        hint = f'{SKIP_HINT} The schema {{"{name.lstrip("_")}": null}} leaves the column out.'
        return partial(self._reject, hint=hint)

    def _reject_or_suggest_categories(self, column: str, bad: np.ndarray, why: Callable[[int], str]) -> None:
        """For observations and actions. If the column holds a few distinct words, the error shows how to list them."""
        hint = SKIP_HINT
        will_raise = bad.any() and not self._skip_bad_rows
        if will_raise and why(int(bad.argmax())).endswith("is not a number") and _is_flat(self._load(column)):
            values = pc.unique(self._arrow_scalars(column).drop_null().cast(pa.string()))
            are_words = ~matches(values, r"[\[(]|^\W*\d[\W\d]*$")
            if 0 < len(values) <= 50 and are_words.mean() > 0.5:
                example = json.dumps({"categories": {column: sorted(values.to_pylist())}})
                hint = f"To number its values from 0, list them in the schema: {example:.600}."
        self._reject(column, bad, why, hint)

    # The file's columns

    def _column_errors(self, column: str) -> AbstractContextManager[None]:
        return file_errors(f"{self._reader.name}, column {column!r:.60},")

    def _load(self, column: str) -> Any:
        """One of the file's columns, or a key inside one such as `info.profit`, as the block holds it."""
        top, *keys = [column] if column in self._columns else column.split(".")
        if callable(self._columns[top]):
            with self._column_errors(top):
                self._columns[top] = self._columns[top]()
        cells = self._columns[top]
        for key in keys:
            inside = cells if isinstance(cells, dict) else {}
            if isinstance(cells, ArrowColumn) and pa.types.is_struct((array := cells.plain()).type):
                inside = struct_fields(array)
            elif isinstance(cells, list) and any(isinstance(row, dict) and key in row for row in cells):
                inside = {key: [row.get(key) if isinstance(row, dict) else None for row in cells]}
            if key not in inside:
                raise DataError(f"{self._reader.name} has no {key!r} in the column {top!r}, only {list(inside)}.")
            cells = inside[key]
        return cells

    def _arrow_scalars(self, column: str) -> Any:
        """A column with one value a row as an Arrow array, with null for empty text."""
        cells = self._load(column)
        array = None
        if isinstance(cells, list):
            bad = np.array([isinstance(cell, UnreadableCell | list | dict) for cell in cells])
            self._reject(column, bad, lambda row: getattr(cells[row], "cause", "it holds more than one value"))
            texts = [None if cell is None or is_bad else str(cell) for cell, is_bad in zip(cells, bad, strict=True)]
            array = pa.array(texts, pa.string())
        elif isinstance(cells, np.ndarray) and cells.size == len(self):
            array = ArrowColumn(pa.array(cells.ravel().astype(cells.dtype.newbyteorder("=")))).plain()
        elif isinstance(cells, ArrowColumn):
            array = cells.plain()
        if array is None or pa.types.is_nested(array.type):
            raise DataError(f"{self._reader.name}: the column {column!r} must hold one value a row.")
        return trim_text(array) if is_text(array.type) else array

    def _decode(self, entry: Any, on_bad: OnBadRows) -> Tree:
        """The numbers for one entry of the column map: a column, a list of them (a vector), or a dict of entries."""
        if isinstance(entry, dict):
            return {key: self._decode(part, on_bad) for key, part in entry.items()}
        if isinstance(entry, list):
            parts = []
            for column in entry:
                flat = [leaf.reshape(len(self), -1) for _, leaf in leaves(self._decode(column, on_bad))]
                self._widths[column] = sum(leaf.shape[1] for leaf in flat)
                parts += flat
            return np.concatenate(parts, 1)
        # `next_region` has the categories of `region`.
        categories = self._schema.categories_of(self._obs_column_of.get(entry, entry))
        categories = categories or self._schema.categories_of(entry)
        with self._column_errors(entry):
            if categories is None:
                return decode_column(self._load(entry), partial(on_bad, entry), self._reader.decimal_mark)
            return _category_indices(self._arrow_scalars(entry), categories, partial(on_bad, entry))

    def _scalars(self, name: str, on_bad: OnBadRows) -> np.ndarray:
        """One of our columns that must have one number a row."""
        values = self._decode(self.column_map[name], on_bad)
        if not isinstance(values, np.ndarray) or values.size != len(self):
            found = f"{self.column_map[name]!r:.80} has the shape {layout(values)}"
            raise DataError(f"{self._reader.name}: {name} must be one number a row, but {found}. {ONE_STEP_A_ROW}")
        return values.reshape(-1)

    # Ids, flags and times

    def _id_text(self, column: str, required: bool) -> Any:
        """A column of ids as Arrow text. An id that went through a float and may have been rounded is bad."""
        ids = self._arrow_scalars(column)
        rounded = np.zeros(len(self), bool)
        if is_text(ids.type) and matches(ids[:1], _FULL_FLOAT).all() and matches(ids, _FULL_FLOAT).all():
            ids = ids.cast(pa.float64())
        if pa.types.is_floating(ids.type):
            ids = pc.if_else(pc.is_nan(ids), None, ids)
            largest_exact = 2.0 ** (np.finfo(ids.type.to_pandas_dtype()).nmant + 1)
            rounded = to_mask(pc.greater_equal(pc.abs(ids), largest_exact))
            if not rounded.any() and pc.all(pc.equal(pc.floor(ids), ids)).as_py():
                ids = ids.cast(pa.int64())
        elif is_text(ids.type):
            rounded = matches(ids, _ROUNDED_ID)
            too_long = to_mask(pc.greater(pc.binary_length(ids), MAX_ID_BYTES))
            self._reject(column, too_long, lambda _: f"the id is past the limit of {MAX_ID_BYTES} bytes")
            ids = pc.if_else(too_long, None, ids)
            if not pc.all(pc.string_is_ascii(ids)).as_py():  # macOS may spell an accent apart from its letter
                ids = pa.array([one and unicodedata.normalize("NFC", one) for one in ids.to_pylist()], pa.string())
        self._reject(column, rounded, lambda row: f"the id {ids[row]} was rounded as a float, which may merge episodes")
        if required and ids.null_count:
            self._reject(column, to_mask(ids.is_null()), lambda _: EMPTY)
        with self._column_errors(column):
            ids = ids.cast(pa.string())
        # A skipped row cuts an episode. If it has no id, it cuts that of the row before it in its file.
        if ids.null_count and (required or self._has_broken_rows):
            files = self._row_numbers >> ROW_BITS
            follows_an_id = np.maximum.accumulate(np.where(to_mask(ids.is_valid()), files, -1)) == files
            ids = pc.fill_null_backward(pc.if_else(follows_an_id, pc.fill_null_forward(ids), None))
        return ids.fill_null("")

    def _closing_rows(self) -> np.ndarray:
        """The rows of a table in which the action and the reward are empty."""
        origin = self._reader.origin
        is_closing = ~self._bad & (not origin.stores_episodes and not origin.format.startswith("rllib"))
        for column in file_columns(self.column_map, "actions", "rewards"):
            if is_closing.any():
                is_closing &= empty_cells(self._load(column))
        return is_closing

    def _flag(self, name: str) -> np.ndarray:
        """One of our flag columns. It is false where a cell is empty, and everywhere if the file lacks it."""
        entry = self.column_map.get(name)
        if entry is None or entry is True:
            return np.full(len(self), entry is True)
        reject = self._reject_optional(name)

        def reject_unless_empty(column: str, bad: np.ndarray, why: Callable[[int], str]) -> None:
            if bad.any() and why(int(bad.argmax())) != EMPTY:
                reject(column, bad, why)

        values = self._scalars(name, reject_unless_empty)
        reject(str(entry), (values != 0) & (values != 1), lambda row: f"{values[row]} is neither true nor false")
        return values == 1

    def _end_flag_columns(self) -> dict[str, np.ndarray]:
        """The three end flags. `dones` stays true only where no other flag says which kind of end it is."""
        present = self.column_map.keys()
        terminated, truncated, done = map(self._flag, FLAGS)
        if "_not_dones" in present and "dones" not in present:  # a cell that is empty or unreadable ends no episode
            done = ~self._flag("_not_dones") & ~np.isnan(self.numbers_or_nan("_not_dones"))
        if present & {"dones", "_not_dones"}:
            truncated = truncated | (self._flag("_episode_ends") & ~done & ~terminated)
        else:
            done = self._flag("_episode_ends")
        if "terminateds" in present:
            truncated, done = truncated | (done & ~terminated), np.zeros_like(done)
        elif "truncateds" in present or self.column_map.get("dones") is True:
            terminated, done = done & ~truncated, np.zeros_like(done)
        return {"terminateds": terminated, "truncateds": truncated, "dones": done}

    def _times(self) -> np.ndarray:
        """Step numbers, or dates and times in microseconds, which only order the steps. NaN where unreadable."""
        column = self.column_map["t"]
        if (timestamps := self._timestamps(column)) is not None:
            return timestamps
        reject, unread = self._reject_optional("t"), np.zeros(len(self), bool)

        def reject_and_mark(column: str, bad: np.ndarray, why: Callable[[int], str]) -> None:
            reject(column, bad, why)
            unread[bad] = True

        values = self._scalars("t", reject_and_mark).astype(np.float64)
        reject_and_mark(str(column), ~np.isfinite(values), lambda row: f"it holds {values[row]}")
        values[unread] = np.nan
        return values

    def _timestamps(self, column: Any) -> np.ndarray | None:
        """The column in microseconds, if every cell is a date or time."""
        if not (isinstance(column, str) and isinstance(cells := self._load(column), ArrowColumn) and _is_flat(cells)):
            return None
        array = self._arrow_scalars(column)
        is_iso = is_text(array.type) and matches(array, r"^\d{4}-\d\d-\d\d").all()
        if is_text(array.type) and not is_iso and matches(array[:1], r"^\w+[-./ ]\w+,?[-./ ]\d\d").all():
            try:
                array = parse_dates(array) or array
            except ValueError as error:
                raise DataError(f"{self._reader.name}, column {column!r:.60}: {error}.") from None
        if array.null_count or not (is_iso or pa.types.is_temporal(array.type)):
            return None
        has_zone = is_iso and matches(array, r":.*[-+Z]").any()
        with self._column_errors(column):
            nanoseconds = array.cast(pa.timestamp("ns", "UTC" if has_zone else None)).cast(pa.int64())
        return np.asarray(nanoseconds.to_numpy() / 1000)

    # Observations, actions, rewards and other columns

    def _add_values_of(self, rows: np.ndarray, ids: RowTable, skip_bad_rows: bool) -> RowTable:
        """Like `_add_values`, for some rows only. If it raises, this converter is as it was."""
        subset = copy.copy(self)
        subset._columns = {name: partial(self._load_rows, name, rows) for name in self._columns}
        subset._row_numbers, subset._bad = self._row_numbers[rows], self._bad[rows]
        subset._skip_bad_rows, subset.first_error, subset.categories = skip_bad_rows, "", {}
        table = subset._add_values(ids)
        self.first_error = self.first_error or subset.first_error
        self.categories |= subset.categories
        return table

    def _load_rows(self, column: str, rows: np.ndarray) -> Any:
        cells = self._load(column)
        if isinstance(cells, ArrowColumn):
            return ArrowColumn(cells.array.take(rows), cells.metadata)
        return [cells[row] for row in rows] if isinstance(cells, list) else take(cells, rows)

    def _add_values(self, ids: RowTable) -> RowTable:
        origin, column_map = self._reader.origin, self.column_map
        self._is_closing = ids.columns["_is_closing"]
        obs = self._decode(column_map["obs"], self._reject_or_suggest_categories)
        actions = self._decode(column_map["actions"], self._reject_or_suggest_categories)
        if self._schema.categories:
            self.categories["obs", layout(obs)] = self._labels(column_map["obs"], obs)
            self.categories["actions", layout(actions)] = self._labels(column_map["actions"], actions)
        new_obs, has_new_obs = self._new_obs(obs)
        columns = {"obs": reshape_to(obs, origin.observation_space)}
        columns["actions"] = reshape_to(actions, origin.action_space)
        if "rewards" in column_map:
            columns["rewards"] = self._scalars("rewards", self._reject).astype(np.float64)
        self._reject_unwritten_rows(columns, ids)
        if new_obs is not None:
            columns["new_obs"] = reshape_to(new_obs, origin.observation_space)
        columns |= self._action_probabilities()
        if entry := column_map.get("invalid_action_mask"):
            mask = self._decode(entry, self._reject_optional("invalid_action_mask"))
            columns["invalid_action_mask"] = map_tree(lambda leaf: leaf > 0, mask)
        for name in column_map:
            if name not in USUAL_NAMES and not name.startswith("_") and (extra := self._extra(name)) is not None:
                columns[name] = extra
        return RowTable(columns | ids.columns | {"_has_new_obs": has_new_obs, "_bad": self._bad}, ids.labels)

    def _labels(self, entry: Any, tree: Tree) -> Tree:
        """For each number in a row of `tree`, the list of its column's categories, or `None`. It has one row."""
        if isinstance(entry, dict):
            return {key: self._labels(part, tree[key]) for key, part in entry.items()}
        labels = np.fromiter(map(self._schema.categories_of, names_in(entry)), object)
        if isinstance(entry, list):
            return np.repeat(labels, [self._widths[column] for column in entry])[None]
        return map_tree(lambda leaf: np.broadcast_to(labels, (1, *leaf.shape[1:])), tree)

    def _new_obs(self, obs: Tree) -> tuple[Tree | None, np.ndarray]:
        """`new_obs`, and which rows have one. It may be empty or NaN, as it often is in an episode's last row."""
        if "new_obs" not in self.column_map:
            return None, np.zeros(len(self), bool)
        present = np.ones(len(self), bool)

        def reject_unless_missing(column: str, bad: np.ndarray, why: Callable[[int], str]) -> None:
            present[bad] = False
            if bad.any() and not why(int(bad.argmax())).endswith((EMPTY, MISSING_VALUE)):
                self._reject_optional("new_obs")(column, bad, why)

        new_obs = self._decode(self.column_map["new_obs"], reject_unless_missing)
        for _, leaf in leaves(new_obs):
            if leaf.dtype.kind == "f" and not np.isfinite([leaf.min(), leaf.max()]).all():
                present &= np.isfinite(leaf).reshape(len(self), -1).all(1)
        if not (present & ~self._bad).any():
            return None, np.zeros(len(self), bool)
        if layout(new_obs) != layout(obs):
            raise DataError(
                f"{self._reader.name}: obs has the shape {layout(obs)}, but new_obs has {layout(new_obs)}. "
                'Give both in the schema, or leave the second out with {"new_obs": null}.'
            )
        return new_obs, present

    def _reject_unwritten_rows(self, columns: dict[str, Tree], ids: RowTable) -> None:
        """Reject a long tail of zeros in a table whose real observations are never all zeros: a half-full buffer."""
        if not self._reader.column_names:
            return
        values = columns | {name: ids.columns.get(name, ()) for name in ("t", "terminateds", "truncateds")}
        files = file_slices(self._row_numbers)
        last_rows = np.array([rows.stop - 1 for rows in files])
        for index in np.flatnonzero(~nonzero_rows(take(values, last_rows)) & ~self._bad[last_rows]):
            rows, tail = files[index], np.zeros(len(self), bool)
            tail[rows] = np.logical_and.accumulate(~nonzero_rows(take(values, rows))[::-1])[::-1]
            obs, others = take(columns["obs"], rows), ~(tail | self._bad)[rows]
            is_vector = sum(leaf[0].size for _, leaf in leaves(obs)) > 1
            if tail.sum() >= _MIN_UNWRITTEN_ROWS and is_vector and others.any() and nonzero_rows(obs)[others].all():
                self._reject("", tail, lambda _: "from here on every value is 0, as in a buffer's unwritten rows")

    def _action_probabilities(self) -> dict[str, np.ndarray]:
        """Whichever of `action_prob` and `action_logp` the file has. The first gives the second if that is missing."""
        names: list[str] = [name for name in ("action_prob", "action_logp") if name in self.column_map]
        if self._needs_probabilities:
            columns = {name: self._scalars(name, self._reject_optional(name)) for name in names}
        else:
            columns = {name: self.numbers_or_nan(name) for name in names}
        if names == ["action_prob"]:
            prob = columns["action_prob"]
            self._reject_optional("action_prob")(
                str(self.column_map["action_prob"]),
                ~(prob > 0) & self._needs_probabilities,
                lambda row: f"{prob[row]} cannot be the probability of an action that was taken",
            )
            columns["action_logp"] = np.log(np.where(prob > 0, prob, np.nan))
        return columns

    def _extra(self, column: str) -> Tree | None:
        """A column that is only carried along, with NaN in empty cells; `None` unless it holds numbers of one shape."""
        empty = np.zeros(len(self), bool)

        def allow_only_empty(_: str, bad: np.ndarray, why: Callable[[int], str]) -> None:
            newly_bad = bad & ~self._bad
            if newly_bad.any() and (cause := why(int(newly_bad.argmax()))) != EMPTY:
                if NOT_RUN in cause and not self._skip_bad_rows:  # the user should hear of a pickle that names code
                    self._reject(column, bad, why, "With skip_bad_rows, the column is left out.")
                raise DataError("The column does not hold numbers.")
            empty[bad] = True

        try:
            tree = self._decode(column, allow_only_empty)
        except DataError as error:
            if NOT_RUN in str(error):
                raise
            return None
        if (empty & ~self._bad).any():
            tree = map_tree(lambda leaf: np.where(empty.reshape(-1, *[1] * (leaf.ndim - 1)), np.nan, leaf), tree)
        return None if empty.all() else tree


def _category_indices(values: Any, categories: list[Label], reject: Reject) -> np.ndarray:
    texts = values.cast(pa.string())
    places = {form: index for index, label in enumerate(categories) for form in spellings(label)}
    indices = pa.array(places.values()).take(pc.index_in(texts, pa.array(places.keys())))
    empty = to_mask(texts.is_null())
    reject(empty, lambda _: EMPTY)
    reject(to_mask(indices.is_null()) & ~empty, lambda row: f"{texts[row].as_py()!r:.60} is not among its categories")
    return np.asarray(indices.fill_null(0).to_numpy().astype(np.int64))


def _is_flat(cells: Any) -> bool:
    """Whether a loaded column holds one value a row."""
    if isinstance(cells, ArrowColumn):
        return not pa.types.is_nested(cells.plain().type)
    return all(isinstance(cell, str) for cell in cells) if isinstance(cells, list) else cells.ndim == 1
