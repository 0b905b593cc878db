"""Assembling rows into episodes: check, group, sort, drop duplicates, and cut at ends and gaps.

All of it is vectorised: nothing loops over rows or episodes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import DataError
from rlpolicy.formats.blocks import ONE_STEP_A_ROW, ROW_BITS
from rlpolicy.formats.episodes import Episodes, Origin, Tree, layout, leaves, take
from rlpolicy.formats.padding import MEANINGS, MOVES_WITH
from rlpolicy.formats.schema import FLAGS, IDS, PADDINGS
from rlpolicy.formats.spaces import Space, fits, leaves_with_spaces, reshape_to
from rlpolicy.formats.steps import (
    SKIP_HINT,
    SKIPPED_ROWS,
    TIMESTAMP_THRESHOLD,
    DatasetFacts,
    ReadOptions,
    Rows,
    RowTable,
    group_rows,
    in_sorted,
    mix,
    row_hashes,
    row_slices,
)

_DUPLICATES = "Dropped {count} repeated row<|s>."
_COPIES = "Dropped {count} row<|s> of episodes that are copies of another file's."
_KEPT_REPEATS = (
    "Kept {count} row<|s> that another file repeats with the same id: they are few enough to recur by chance."
)
_JOINED_BY_ID = "In {count} place<|s>, only its id says that an episode goes on in another file."
_GAPS = "Cut episodes at {count} gap<|s>, where a step is missing or new_obs is not the next obs."
_REUSED_IDS = "{count} episode<|s> reuse<s|> the id of an earlier one, and <has|have> #2, #3 and so on added to it."
_AT_TIME_LIMIT = (
    "The data has only dones. {count} episodes end at the time limit of %d steps: they are truncated, without a final "
    "observation."
)
_TIME_LIMIT_OR_TERMINAL = (
    "The data has only dones, and many episodes end at the greatest length, %d steps. Nothing tells whether the task "
    'ends there or a time limit cuts it off. Set dones="terminated" for the first, or dones="time_limit".'
)
_NO_BOUNDARIES = (
    "The data has no episode ids, end flags, step numbers or next observations. If each row is an episode, use the "
    'schema {"dones": true}. If each file is one, set dones="terminated" or dones="truncated".'
)
_ASSUMED_TERMINAL = (
    'The data has only dones. A terminal state is assumed at {count} end<|s>; if not, set dones="truncated".'
)
_UNFINISHED = "{count} episode<|s> stop<s|> without an end flag, and count<s|> as truncated."
_RESET_OBS = "{count} final observation<|s> <is|are> the first of another episode, and <is|are> not used."
_CLOSING_ROWS = "{count} row<|s> without an action or a reward <is|are> taken for an episode's final observation."
_REPEATED_FLAGS = "{count} step<|s> <has|have> an end flag that lasts to the last step. The episode ends there."
_NO_PROBABILITY = "{count} step<|s> <has|have> no usable probability. Only estimates need it."
_FLOAT32_MAX = np.finfo(np.float32).max


def assemble(rows: Rows, origin: Origin) -> dict[str, Episodes]:
    """Build the episodes in `rows`.

    Args:
        rows: From `Recording.rows` or `Shard.rows`.
        origin: The recording's `origin`, or a copy. Whatever is dropped, cut or assumed is added to its `notes`, whose
            counts grow with each call.

    Returns:
        The episodes under `""` for one agent. For several, they are under the name of each module, or of each agent
        where there are no modules or a module's agents differ in shape.
    """
    for note in rows.notes:
        origin.note(*note)
    origin.add_categories(rows.categories)
    if rows.facts.has_no_boundaries and rows.options.dones == "auto":
        origin.ask(_NO_BOUNDARIES)
    groups: dict[str, list[RowTable]] = {}
    for part in filter(len, rows.parts):
        for name, table in _split_groups(part, rows.facts):
            groups.setdefault(name, []).append(table)
    checker = _RowChecker(rows.options, rows.facts, origin)
    found = {}
    for name, tables in groups.items():
        table = checker.join_layouts(tables)
        checker.refuse_whole_episodes(table)
        episodes = _Assembler(table, rows.options, rows.facts, origin).run(checker)
        if episodes is not None:
            found[name] = episodes
    return found


def _split_groups(table: RowTable, facts: DatasetFacts) -> list[tuple[str, RowTable]]:
    """A table of one module's steps under the name of its group, or split into a group for each agent."""
    if not facts.is_multi_agent:
        return [("", table)]
    module = table.label("module_id", 0)
    if module and module not in facts.mixed_modules:
        return [(module, table)]
    by_agent = [table.select(rows) for rows in group_rows(table.columns["agent_id"])]
    return [(steps.label("agent_id", 0) or module, steps) for steps in by_agent]


class _BadValues(NamedTuple):
    """The values of a column in some rows, a mask of those that are wrong, and why."""

    column: str
    rows: np.ndarray
    values: np.ndarray
    wrong: np.ndarray
    cause: str


class _RowChecker(NamedTuple):
    """Finds rows that could be read, but cannot be learned from."""

    options: ReadOptions
    facts: DatasetFacts
    origin: Origin

    def report(self, error: str) -> None:
        """Raise the error of a bad row, or note it if such rows are skipped."""
        if not self.options.skip_bad_rows:
            raise DataError(f"{error}. {SKIP_HINT}")
        self.origin.note(SKIPPED_ROWS, 0, error)

    def join_layouts(self, tables: list[RowTable]) -> RowTable:
        """The tables of one group as one. Rows whose shapes are not the most common ones are bad."""
        if len(tables) == 1:
            return tables[0]
        usual = max(tables, key=lambda table: int(_are_steps(table).sum()))
        alike = []
        for table in tables:
            columns = dict(table.columns)
            if table.layout != usual.layout:
                if len(good := columns["_location"][_are_steps(table)]):
                    here, there = self.facts.describe(good[0]), self.facts.describe(usual.columns["_location"][0])
                    self.report(f"{here}: it has {table.layout}, but {there} has {usual.layout}")
                filler = take(usual.columns, np.zeros(len(table), int))
                kept = {name: c for name, c in columns.items() if name in filler and layout(c) == layout(filler[name])}
                columns = filler | kept | {"_bad": columns["_bad"] | ~columns["_is_closing"] | ("obs" not in kept)}
            alike.append(RowTable(columns, table.labels))
        return RowTable.concatenate(alike).in_file_order()

    def refuse_whole_episodes(self, table: RowTable) -> None:
        """Refuse unlinked rows that each hold as many observations as actions, or one more, unless a space says so."""
        is_always_steps = self.origin.format.startswith(("rlpolicy", "rllib"))
        if not self.facts.rows_are_unlinked or self.origin.action_space is not None or is_always_steps:
            return
        obs_shapes = [leaf.shape[1:] for _, leaf in leaves(table.columns["obs"])]
        action_shapes = [leaf.shape[1:] for _, leaf in leaves(table.columns["actions"])]
        length = action_shapes[0][0] if action_shapes[0] else 0
        share_an_axis = all(shape[:1] == (length,) for shape in action_shapes)
        share_an_axis &= all(shape[:1] in ((length,), (length + 1,)) for shape in obs_shapes)
        min_length = 2 if any(len(shape) > 1 for shape in obs_shapes) else 5  # two short vectors often match by chance
        if share_an_axis and length >= min_length:
            location = self.facts.describe(table.columns["_location"][0])
            raise DataError(
                f"{location} has {table.layout}, which may be {length} steps. {ONE_STEP_A_ROW} "
                'If it is one step, give env or action_space, or the schema {"dones": true}.'
            )

    def bad_rows(self, table: RowTable) -> np.ndarray:
        """Which rows to skip. Without `skip_bad_rows`, the first of them is an error."""
        columns, bad = table.columns, table.columns["_bad"].copy()
        if "rewards" in columns:
            columns["rewards"] = np.asarray(columns["rewards"], np.float64)  # a pre-learner may have replaced it
        for path, leaf in leaves({name: column for name, column in columns.items() if not name.startswith("_")}):
            if len(leaf) != len(table):
                raise DataError(f"The column {path[1:]} has {len(leaf)} rows, but the others have {len(table)}.")
        names = ["obs", "actions", "rewards"]
        if self.options.needs_probabilities:
            names.append("action_logp")
        elif "action_logp" in columns:
            self.origin.note(_NO_PROBABILITY, int((~np.isfinite(columns["action_logp"][_are_steps(table)])).sum()))
        for column, rows, values, wrong, cause in [*_non_finite(table, names), *self._actions_outside_space(table)]:
            newly_bad = wrong.reshape(len(rows), -1).any(1) & ~bad[rows]
            if not column.startswith("obs"):
                newly_bad &= ~columns["_is_closing"][rows]
            if newly_bad.any():
                first = int(newly_bad.argmax())
                location = self.facts.describe(columns["_location"][rows[first]])
                if "t" in columns and columns["t"][rows[first]] < TIMESTAMP_THRESHOLD:
                    location += f" (step {columns['t'][rows[first]]:.0f})"
                value = np.asarray(values[first])[wrong[first]].flat[0]
                self.report(f"{location}, column {column!r}: {value} {cause}")
                bad[rows[newly_bad]] = True
        self.origin.note(SKIPPED_ROWS, int(bad.sum()))
        return np.asarray(bad)

    def _actions_outside_space(self, table: RowTable) -> Iterator[_BadValues]:
        by_agent = group_rows(table.columns["agent_id"]) if self.origin.agent_spaces else [np.arange(len(table))]
        for rows in by_agent:
            _, space = self.origin.spaces_of(table.label("agent_id", rows[0]))
            if space is not None and fits(actions := reshape_to(table.columns["actions"], space), space):
                for path, leaf, part in leaves_with_spaces(take(actions, rows), space, "actions"):
                    if (outside := _outside_discrete_space(leaf, part)) is not None:
                        yield _BadValues(path, rows, leaf, outside, f"is outside {part}")


def _are_steps(table: RowTable) -> np.ndarray:
    return np.asarray(~table.columns["_bad"] & ~table.columns["_is_closing"])


def _non_finite(table: RowTable, names: list[str]) -> Iterator[_BadValues]:
    for name in names:
        for path, leaf in leaves(table.columns.get(name, ()), name):
            if leaf.dtype.kind == "f" and not -_FLOAT32_MAX <= leaf.min() <= leaf.max() <= _FLOAT32_MAX:
                wrong = ~(np.abs(leaf) <= _FLOAT32_MAX)
                yield _BadValues(path, np.arange(len(table)), leaf, wrong, "is not a finite float32")


def _outside_discrete_space(values: np.ndarray, space: Space) -> np.ndarray | None:
    """Which values are outside `space`, or `None` if it is not discrete."""
    if isinstance(space, spaces.Discrete):
        inside = (values >= space.start) & (values < space.start + space.n)
    elif isinstance(space, spaces.MultiDiscrete):
        inside = (values >= space.start) & (values < space.start + space.nvec)
    elif isinstance(space, spaces.MultiBinary):
        inside = (values >= 0) & (values < 2)
    else:
        return None
    return np.asarray(~inside | (values != np.round(values * 1.0)))


def _changes(values: np.ndarray) -> np.ndarray:
    """Which entries differ from the one before. The first does."""
    return np.r_[True, values[1:] != values[:-1]]


def _run_starts(begins: np.ndarray) -> np.ndarray:
    """For each entry, the index of the latest one at which `begins` is true."""
    return np.flatnonzero(begins)[np.cumsum(begins) - 1]


class _Assembler:
    """Builds the episodes of one group. No rows move until the end: each stage only rearranges `order`.

    A trajectory is one agent's rows with one `eps_id`. It holds several episodes if the id is reused. Gaps cut an
    episode into pieces, and each piece becomes one `Episode`.

    Attributes:
        order: The rows that are kept, trajectory by trajectory, in the order of time.
        keys: For each row of the table, a number for its trajectory.
        ended: For each row, whether it has an end flag.
        t: For each row, its step number; `None` if there is none, or only a timestamp.
        t_counts_steps: Whether `t` counts an agent's steps from 0. Elsewhere it may count from 1, or something else.
        follows_skipped: For each row, whether the row before it was skipped.
        precedes_skipped: For each row, whether the next row of its trajectory was skipped.
        skipped_before: For each row, how many rows of its episode were skipped just before it.
        closing_row: For each row, the row without an action that holds its next observation, or -1.
        time_limit: The length at which a lone `done` may be a time limit.
    """

    def __init__(self, table: RowTable, options: ReadOptions, facts: DatasetFacts, origin: Origin) -> None:
        self.table, self.columns, self.options, self.facts, self.origin = table, table.columns, options, facts, origin
        for flag in set(facts.late_end_flags.values()):
            locations = [location for location, name in facts.late_end_flags.items() if name == flag]
            self.columns[flag] = self.columns[flag] | np.isin(self.columns["_location"], locations)
        self.keys = table.trajectory_keys()
        self.order = np.argsort(self.keys, kind="stable")
        self.ended, self.t = table.ends(), self.columns.get("t")
        is_rllib = origin.format.startswith("rllib")
        self.t_counts_steps = origin.stores_episodes or (is_rllib and not facts.is_multi_agent)
        self.follows_skipped = np.zeros(len(table), bool)
        self.precedes_skipped = np.zeros(len(table), bool)
        self.skipped_before = np.zeros(len(table), np.int64)
        self.closing_row = np.full(len(table), -1)
        self.time_limit = facts.time_limit or (origin.max_episode_steps if options.dones == "auto" else None)

    def run(self, checker: _RowChecker) -> Episodes | None:
        """The episodes, or `None` if no row is left."""
        self._drop_copies()
        self._drop_bad_rows(checker.bad_rows(self.table))
        if not len(self.order):
            return None
        self._sort_by_time()
        self._remove_padding()
        self._take_closing_rows(checker)
        if not len(self.order):
            return None
        self._drop_repeated_flags()
        begins, gaps = self._find_boundaries()
        if self._drop_repeated_runs(begins | gaps):
            begins, gaps = self._find_boundaries()
        if "t" not in self.columns:
            unproven = np.r_[False, ~self.columns["_has_new_obs"][self.order[:-1]]] & ~begins
            self._note(_JOINED_BY_ID, self.order[unproven & self._counter_enters_file(self.order)])
        return self._build(begins, gaps)

    def _note(self, template: str, rows: np.ndarray) -> None:
        if len(rows):
            self.origin.note(template, len(rows), self.facts.describe(self.columns["_location"][rows].min()))

    def _files(self, rows: np.ndarray) -> np.ndarray:
        return np.asarray(self.columns["_location"][rows] >> ROW_BITS)

    def _counter_enters_file(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows have a counter for an id, and lie in another file than the one before."""
        return np.asarray(self.columns["_id_is_counter"][rows] & _changes(self._files(rows)))

    def _content_hashes(self, rows: np.ndarray) -> np.ndarray:
        return row_hashes({name: self.columns.get(name, ()) for name in ("obs", "actions", "rewards")}, rows)

    def _drop_copies(self) -> None:
        if self.facts.copied_fragments is not None:
            copied = in_sorted(self.table.fragment_hashes(), self.facts.copied_fragments)
            self._note(_COPIES, np.flatnonzero(copied))
            self.order = self.order[~copied[self.order]]

    def _drop_bad_rows(self, is_bad: np.ndarray) -> None:
        order, bad = self.order, is_bad[self.order]
        if not bad.any():
            return
        new_trajectory = _changes(self.keys[order])
        self.follows_skipped[order[1:]] |= bad[:-1]
        self.precedes_skipped[order[:-1]] |= bad[1:] & ~new_trajectory[1:]
        count_restarts = new_trajectory | np.r_[True, (~bad | self.ended[order])[:-1]]
        self.skipped_before[order] += np.arange(len(bad)) - _run_starts(count_restarts)
        self.order = order[~bad]

    def _sort_by_time(self) -> None:
        """Sort by `t`, and keep one of equal rows with one step number. A reused id stays in the files' order."""
        if self.t is None:
            return
        t, keys = self.t, self.keys[self.order]
        unnumbered = np.flatnonzero(np.isnan(t[self.order]))  # closing rows
        t[self.order[unnumbered]] = np.nan_to_num(t[self.order[unnumbered - 1]]) + 1
        new_trajectory = _changes(keys)
        has_timestamps = t[self.order].min() >= TIMESTAMP_THRESHOLD
        if not has_timestamps and (new_trajectory[1:] | (np.diff(t[self.order]) > 0)).all():
            return
        order = self.order[np.lexsort((t[self.order], keys))]
        if has_timestamps:
            self.order, self.t = order, None
            return
        is_twin = ~new_trajectory & ~_changes(t[order])  # has the same id and `t` as the row before
        reused = np.isin(keys, self._reused_keys(order, is_twin))
        self.origin.note(_DUPLICATES, int((is_twin & ~reused).sum()))
        self.order = np.where(reused, self.order, order)[~is_twin | reused]

    def _reused_keys(self, order: np.ndarray, is_twin: np.ndarray) -> np.ndarray:
        """The trajectories that hold several episodes, given their rows in the order of `t`."""
        keys, twins = self.keys[order], np.flatnonzero(is_twin)
        new_trajectory = _changes(keys)
        differ = self._content_hashes(order[twins]) != self._content_hashes(order[twins - 1])
        # A deterministic task that is run again repeats its ids and rows: in another file, or from first step to last.
        is_last = np.r_[new_trajectory[1:], True]
        repeats_to_the_end = np.isin(keys[twins], keys[is_twin & is_last])
        far_apart = self.columns["_location"][order[twins]] - self.columns["_location"][order[twins - 1]] > 1
        in_same_file = self.columns["_id_is_counter"][order[twins]] & repeats_to_the_end & far_apart
        is_rerun = new_trajectory[twins - 1] & (self._counter_enters_file(order)[twins] | in_same_file)
        goes_on_after_end = self.ended[order[:-1]] & ~new_trajectory[1:] & ~is_twin[1:]
        goes_on_after_end &= ~self.columns["_is_closing"][order[1:]]
        return np.r_[keys[twins[differ | is_rerun]], keys[1:][goes_on_after_end]]

    def _remove_padding(self) -> None:
        """Move each action and reward to the row of the observation before it. Last rows become closing rows."""
        order, columns, places = self.order, self.columns, PADDINGS[self.facts.padding]
        if not places:
            return
        self.origin.note(f"The rows are read with the padding {self.facts.padding!r}: {MEANINGS[self.facts.padding]}.")
        begins, gaps = self._find_boundaries()
        is_last, before_gap = np.r_[begins[1:], True], np.r_[gaps[1:], False]
        next_rows = np.arange(len(self.table))
        next_rows[order[:-1]] = order[1:]
        for moved in (MOVES_WITH[name] for name, place in places.items() if place == "first"):
            columns |= take({name: columns[name] for name in moved if name in columns}, next_rows)
        columns["_is_closing"][order[is_last]] = True
        unusable = np.zeros(len(self.table), bool)
        unusable[order] = (is_last & (begins | gaps)) | (before_gap & ("first" in places.values()))
        self._drop_bad_rows(unusable)

    def _take_closing_rows(self, checker: _RowChecker) -> None:
        """Give the observation and the flags of a row without an action to the step before. It must end an episode."""
        order, columns = self.order, self.columns
        is_closing = columns["_is_closing"][order]
        if not is_closing.any():
            return
        begins = _changes(self.keys[order]) | columns["_is_first"][order]
        if self.t is not None:
            begins[1:] |= np.diff(self.t[order]) <= 0
        ended = self.ended[order]
        is_last = np.r_[(begins | self._counter_enters_file(order))[1:], True] | ended | np.r_[False, ended[:-1]]
        closes = is_closing & is_last & ~begins & ~np.r_[False, is_closing[:-1]]
        if len(stray := order[is_closing & ~closes]):
            location = self.facts.describe(columns["_location"][stray].min())
            cause = "its action is empty, but it is not the row after an episode's last step"
            if is_closing[0]:
                cause += f'. If {MEANINGS["first"]}, give the schema {{"padding": "first"}}'
            checker.report(f"{location}: {cause}")
            self.origin.note(SKIPPED_ROWS, len(stray))
        used = np.flatnonzero(closes & ~self.follows_skipped[order])
        rows, steps = order[used], order[used - 1]
        if self.facts.padding == "none":
            self._note(_CLOSING_ROWS, rows)
        self.closing_row[steps] = rows
        for name in FLAGS:
            columns[name][steps] |= columns[name][rows] & ~ended[used - 1]
        self.ended = self.table.ends()
        self.order = order[~closes]
        self._drop_bad_rows(columns["_is_closing"])

    def _drop_repeated_flags(self) -> None:
        """Robots are recorded for a few steps past their success, with the flag set in each. That is one episode."""
        if self.t is None:
            return
        order, ended = self.order, self.ended[self.order]
        goes_on = ~_changes(self.keys[order]) & np.r_[False, np.diff(self.t[order]) == 1]
        is_repeat = goes_on & ended & np.r_[False, ended[:-1]]
        if not is_repeat.any():
            return
        run_starts = _run_starts(~is_repeat)
        # The run of flags must follow a step of its episode and reach the last. Otherwise these are short episodes.
        final_runs = run_starts[is_repeat & np.r_[~goes_on[1:], True] & goes_on[run_starts]]
        rows = order[np.flatnonzero(is_repeat & np.isin(run_starts, final_runs)) - 1]
        self._note(_REPEATED_FLAGS, rows)
        self.ended[rows] = False

    def _find_boundaries(self) -> tuple[np.ndarray, np.ndarray]:
        """For each entry of `order`: whether an episode begins there, and whether steps are missing before it."""
        before, after = self.order[:-1], self.order[1:]
        begins = _changes(self.keys[self.order])
        begins[1:] |= self.ended[before] | (self.closing_row[before] >= 0) | self.columns["_is_first"][after]
        checkable = self.columns["_has_new_obs"][before] & ~begins[1:]
        linked = np.zeros(len(before), bool)
        if checkable.any():
            linked[checkable] = self._leads_to(before[checkable], after[checkable])
        gaps = np.r_[False, (checkable & ~linked) | self.follows_skipped[after]]
        if "t" not in self.columns:
            restarted = self.columns["_restarts"][after] != self.columns["_restarts"][before]
            begins[1:] |= self._counter_enters_file(self.order)[1:] & ~linked & (checkable | restarted)
        elif self.t is not None:
            t_steps = self.t[after] - self.t[before]
            begins[1:] |= t_steps <= 0
            jumps = (t_steps > 1) & ~self.columns["_t_is_shared"][after]
            if not self.t_counts_steps:  # then a jump is a gap only in an episode where `t` also goes up by 1
                episode = np.cumsum(begins)[1:]
                jumps &= ~linked & np.isin(episode, episode[(t_steps == 1) & ~begins[1:]])
            gaps[1:] |= jumps
        return begins, gaps & ~begins

    def _leads_to(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """Whether `new_obs` of each row `before` is `obs` of the row `after`, up to rounding by float32 or printing."""
        same = np.ones(len(before), bool)
        for (_, new_obs), (_, obs) in zip(leaves(self.columns["new_obs"]), leaves(self.columns["obs"]), strict=True):
            for part in row_slices(obs, len(before)):
                expected, found = new_obs.take(before[part], 0), obs.take(after[part], 0)
                if not (equal := expected == found).all():
                    if "f" in (expected.dtype.kind, found.dtype.kind):
                        equal = np.isclose(expected, found, rtol=1e-6, atol=1e-9)
                    same[part] &= equal.reshape(len(found), -1).all(1)
        return same

    def _drop_repeated_runs(self, boundaries: np.ndarray) -> bool:
        """Drop what another file repeats under an id that is no counter. Returns whether there was any."""
        repeated, is_counter = self._find_repeated_runs(boundaries), self.columns["_id_is_counter"][self.order]
        self._note(_KEPT_REPEATS, self.order[repeated & is_counter])
        dropped = repeated & ~is_counter
        if not dropped.any():
            return False
        self.origin.note(_DUPLICATES, int(dropped.sum()))
        self.order = self.order[~dropped]
        return True

    def _find_repeated_runs(self, boundaries: np.ndarray) -> np.ndarray:
        """Which entries of `order` lie in a run of steps with which a run of their trajectory in another file begins.

        Single rows cannot be compared: an agent that walks into a wall twice writes the same row twice.
        """
        begins = boundaries | _changes(self.columns["_restarts"][self.order])
        keys, files = self.keys[self.order], self._files(self.order)
        repeated = np.zeros(len(keys), bool)
        resumes_elsewhere = ~_changes(keys[begins]) & _changes(files[begins])
        if not resumes_elsewhere.any():
            return repeated
        suspects = np.flatnonzero(np.isin(keys, keys[begins][resumes_elsewhere]))
        begins, keys, files, rows = begins[suspects], keys[suspects], files[suspects], self.order[suspects]
        run, run_start = np.cumsum(begins) - 1, _run_starts(begins)
        hashes = mix(self._content_hashes(rows) + mix(np.arange(len(rows)) - run_start))
        if self.t is not None:
            hashes = mix(hashes + row_hashes(self.t, rows))
        sums = np.cumsum(hashes)
        prefixes = sums - sums[run_start] + hashes[run_start] + mix(keys)  # hashes each run up to each row
        # Of the runs that share a prefix, the longest is the original; of those, the earliest.
        lengths = np.bincount(run)
        ranked = np.lexsort((run, -lengths[run], prefixes))
        original = np.empty(len(rows), int)
        original[ranked] = ranked[_run_starts(_changes(prefixes[ranked]))]
        run_ends = np.cumsum(lengths) - 1
        repeated[suspects] = (files[run_start[original[run_ends]]] != files[run_start[run_ends]])[run]
        return repeated

    def _build(self, begins: np.ndarray, gaps: np.ndarray) -> Episodes:
        order, columns = self.order, self.columns
        lost_rows = gaps & ~self.follows_skipped[order]
        self._note(_GAPS, order[lost_rows])
        # Without ids, nothing says that what follows a gap is the same episode.
        gaps_without_ids = lost_rows & columns["_id_is_generated"][order]
        begins = begins | gaps_without_ids

        # From here on, arrays have one entry a piece.
        offsets = np.r_[np.flatnonzero(begins | gaps), len(order)]
        piece_starts, episode_starts = offsets[:-1], _run_starts(begins)[offsets[:-1]]
        first_rows, last_rows = order[piece_starts], order[offsets[1:] - 1]
        stops = ~self.ended[last_rows] & np.r_[begins[piece_starts[1:]], True]
        unflagged_ends = stops & ~self.precedes_skipped[last_rows] & self.facts.stops_are_ends
        self.origin.note(_UNFINISHED, int((stops & ~unflagged_ends).sum()))

        skipped = np.r_[0, np.cumsum(self.skipped_before[order])]
        rows_before = piece_starts - episode_starts + skipped[piece_starts + 1] - skipped[episode_starts]
        starts = self._first_step_numbers(first_rows, rows_before, gaps_without_ids[piece_starts])
        at_time_limit = rows_before + np.diff(offsets) == self.time_limit
        if self.t is not None and self.t_counts_steps:
            at_time_limit |= starts + np.diff(offsets) == self.time_limit
        terminated, truncated, timed_out = self._classify_ends(last_rows, at_time_limit, unflagged_ends)
        final_obs, has_final_obs = self._final_observations(last_rows, timed_out)

        not_kept = (*IDS, *FLAGS, "t", "new_obs")
        kept = {name: column for name, column in columns.items() if name not in not_kept and not name.startswith("_")}
        if "rewards" not in kept:
            kept["rewards"] = np.full(len(self.table), np.nan)
            self.origin.no_rewards = self.facts.no_rewards_message
            self.origin.note(f"Only behaviour cloning can use data without rewards. {self.origin.no_rewards}")
        is_unmoved = len(order) == len(self.table) and bool((np.diff(order) == 1).all())
        locations = columns["_location"][order[episode_starts]]
        episodes = Episodes(
            columns=kept if is_unmoved else take(kept, order),
            offsets=offsets,
            final_obs=final_obs,
            has_final_obs=has_final_obs,
            terminated=terminated,
            truncated=truncated,
            eps_ids=self._unique_ids(first_rows, begins[piece_starts]),
            starts=starts,
            agent_ids=self._agent_names("agent_id", first_rows),
            module_ids=self._agent_names("module_id", first_rows),
            locations=locations,
        )
        return episodes if (np.diff(locations) >= 0).all() else episodes.select(np.argsort(locations, kind="stable"))

    def _first_step_numbers(self, first_rows: np.ndarray, rows_before: np.ndarray, after_gap: np.ndarray) -> np.ndarray:
        """Each piece's `start`: by `t` if that can be trusted, and otherwise by the rows of its episode before it."""
        if self.t is not None and self.t_counts_steps:
            return np.asarray(self.t[first_rows].clip(0, 2**62).astype(np.int64))
        if self.t is not None and self.facts.first_t is not None:
            by_t = np.ceil(self.t[first_rows] - self.facts.first_t).clip(0, 2**62).astype(np.int64)
            return np.asarray(np.maximum(rows_before, by_t))
        if self.facts.stops_are_ends:
            return rows_before
        start_is_missing = after_gap | self.columns["_is_mid_episode"][first_rows]
        return np.asarray(np.maximum(rows_before, start_is_missing))

    def _classify_ends(
        self, last_rows: np.ndarray, at_time_limit: np.ndarray, unflagged_ends: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each piece: `terminated`, `truncated`, and whether a lone `done` was taken for a time limit."""
        terminated, truncated, done = (self.columns[name][last_rows] & self.ended[last_rows] for name in FLAGS)
        done = done | unflagged_ends
        if self.options.dones == "terminated":
            return terminated | done, truncated, np.zeros_like(done)
        if self.options.dones == "truncated":
            return terminated, truncated | done, np.zeros_like(done)
        kind = self.facts.time_limit_kind if self.options.dones == "auto" else "time_limit"
        timed_out = done & at_time_limit & (kind != "terminated")
        if kind or self.time_limit == self.origin.max_episode_steps:
            self.origin.note(_AT_TIME_LIMIT % (self.time_limit or 0), int(timed_out.sum()))
        elif timed_out.any():
            self.origin.ask(_TIME_LIMIT_OR_TERMINAL % self.time_limit)
        self.origin.note(_ASSUMED_TERMINAL, int((done & ~timed_out).sum()))
        return terminated | (done & ~timed_out), truncated | timed_out, timed_out

    def _final_observations(self, last_rows: np.ndarray, timed_out: np.ndarray) -> tuple[Tree, np.ndarray]:
        """For each piece: its final observation or zeros, and whether it has one that can be trusted."""
        columns = self.columns
        closing_rows = self.closing_row[last_rows]
        is_closed = closing_rows >= 0
        trusted = columns["_has_new_obs"][last_rows] & ~timed_out
        if "_is_reset_obs" in columns and not self.options.ignore_final_observation:
            is_reset = trusted & columns["_is_reset_obs"][last_rows]
            self.origin.note(_RESET_OBS, int(is_reset.sum()))
            trusted &= ~is_reset
        trusted = (trusted | is_closed) & (not self.options.ignore_final_observation)
        final_obs = take(columns.get("new_obs", columns["obs"]), last_rows)
        for (_, leaf), (_, obs) in zip(leaves(final_obs), leaves(columns["obs"]), strict=True):
            leaf[is_closed] = obs[closing_rows[is_closed]]
            leaf[~trusted] = 0
        return final_obs, trusted

    def _unique_ids(self, first_rows: np.ndarray, begins: np.ndarray) -> np.ndarray:
        """Each piece's `eps_id`, with `#2`, `#3` and so on for later episodes with the same id."""
        eps_ids, episode = self.table.text("eps_id", first_rows), np.cumsum(begins)
        use = episode - episode[_run_starts(_changes(self.keys[first_rows]))] + 1
        if use.max() == 1:
            return eps_ids
        self._note(_REUSED_IDS, first_rows[(use > 1) & begins & ~self.columns["_id_is_generated"][first_rows]])
        suffixes = np.char.add("#", use.astype(f"U{len(str(use.max()))}"))
        return np.char.add(eps_ids, np.where(use > 1, suffixes, ""))

    def _agent_names(self, column: str, rows: np.ndarray) -> np.ndarray | None:
        names = self.table.text(column, rows)
        return names if self.facts.is_multi_agent and (names != "").any() else None
