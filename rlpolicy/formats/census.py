"""What only a pass over all the data can tell: ids for episodes without, a time limit, and where each episode lies."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats.arrow import pa, pc
from rlpolicy.formats.blocks import Source
from rlpolicy.formats.hashes import mix, text_hashes
from rlpolicy.formats.rows import Rules, Steps
from rlpolicy.formats.schema import FLAGS

MIN_TIME_LIMIT = 5
CLOCK = 1e9
"""A `t` this large is a date and time, which several steps may share."""
_RECORDERS_FOLDER = re.compile(r"\brun-\d{6}-\d+[/\\]")


def ends(columns: dict[str, Any]) -> np.ndarray:
    """The rows that an end flag marks."""
    return np.asarray(columns["terminateds"] | columns["truncateds"] | columns["dones"])


def final_rewards_stand_out(last: np.ndarray, low: float, high: float) -> bool:
    """Whether the rewards of some `last` steps lie far outside the range of all others: the task pays at its end."""
    width = high - low
    return bool(width >= 0 and np.count_nonzero((last < low - width) | (last > high + width)) >= 2)


def seats(steps: Steps) -> np.ndarray:
    """For each row, a number for its module and agent."""
    return np.asarray(steps.columns["module_id"] * np.int64(len(steps.labels["agent_id"])) + steps.columns["agent_id"])


def trajectories(steps: Steps) -> np.ndarray:
    """For each row, a number for its episode, module and agent."""
    seat = seats(steps)
    return np.asarray(steps.columns["eps_id"] * (seat.max() + 1) + seat)


def rows_by(keys: np.ndarray) -> list[np.ndarray]:
    """The rows with each value of `keys`."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _counted(ids: Any, source: Source) -> np.ndarray:
    """Which ids look like those of a counter (`7`, `ep_007`), which may start again, rather than drawn at random."""
    if source.origin.format.startswith(("rl", "minari")) or _RECORDERS_FOLDER.search(source.path):
        return np.zeros(len(ids), bool)
    drawn = pc.match_substring_regex(ids, r"(?i)[1-9a-f][0-9a-f]{7}")
    return np.asarray(pc.and_not(pc.match_substring_regex(ids, r"\d"), drawn).to_numpy(zero_copy_only=False))


def _shares_t(steps: Steps) -> bool:
    """Whether interleaved episodes draw `t` from one count, so that each skips the others' steps."""
    if "t" not in steps.columns or not (np.diff(steps.columns["t"]) > 0).all():
        return False
    return bool(np.count_nonzero(np.diff(steps.columns["eps_id"])) >= len(steps.labels["eps_id"]))


@dataclass
class Numbering:
    """Goes through the blocks in order. A copy, made before a block, numbers that block the same way again.

    Attributes:
        latest: For each stream and agent, its episode's number, whether that ended, and its last `t`, file and place.
        closed: As in `Rules`.
        flagged: The last file in which an end flag was seen.
        folder: The current folder, and its first `eps_id`.
        copy: Counts the folders that begin with the same episode as the one before, as RLlib's recorder writes them,
            and the files in which a counter of episodes starts again.
        opening: The current file, and its first `eps_id` if that is a counter's first and the file leaves it behind.
    """

    latest: dict[tuple[str, str, str], tuple[int, bool, float, str, int]] = field(default_factory=dict)
    closed: dict[int, str] = field(default_factory=dict)
    flagged: str = ""
    folder: tuple[str, str] = ("", "")
    copy: int = 0
    opening: tuple[str, str] = ("", "")

    def clone(self) -> "Numbering":
        """A copy that later blocks leave as it is."""
        return replace(self, latest=dict(self.latest))

    def label(self, steps: Steps, source: Source, stream: str, has_new_obs: bool, end_flag: str | None) -> None:
        """Give `steps` an `eps_id` if they have none, and `_made_up`, `_counted`, `_shared_t` and `_copy`.

        `end_flag` is the one to set in each row that a start flag follows.
        """
        made_up = "eps_id" not in steps.columns
        counted = np.zeros(len(steps), bool)
        if made_up:
            self._number(steps, source, stream, has_new_obs, end_flag)
        elif (counted := _counted(steps.labels["eps_id"], source)[steps.columns["eps_id"]])[0]:
            self._follow_counter(steps, source)
        elif (folder := os.path.dirname(source.path) + "/") != self.folder[0]:
            first = steps.labels["eps_id"][0].as_py()
            self.copy += first == self.folder[1]
            self.folder = folder, first
        if stream:
            steps.labels["eps_id"] = pc.binary_join_element_wise(stream, steps.labels["eps_id"], ":")
        steps.columns["_made_up"] = np.full(len(steps), made_up)
        steps.columns["_counted"], steps.columns["_shared_t"] = counted, np.full(len(steps), _shares_t(steps))
        steps.columns["_copy"] = np.full(len(steps), self.copy % 256, np.uint8)

    def _follow_counter(self, steps: Steps, source: Source) -> None:
        if source.name != self.opening[0]:
            first, rows = steps.labels["eps_id"][0].as_py(), np.flatnonzero(steps.columns["eps_id"] == 0)
            self.copy += first == self.opening[1]
            left_behind = 1 < len(rows) == rows[-1] + 1 < len(steps) and re.fullmatch(r"\D*0*[01]", first)
            self.opening = source.name, first if left_behind else ""

    def _number(self, steps: Steps, source: Source, stream: str, has_new_obs: bool, end_flag: str | None) -> None:
        ended, t = ends(steps.columns), steps.columns.get("t", np.full(len(steps), np.nan))
        numbers, first = np.zeros(len(steps), np.int64), steps.columns["_first"]
        for rows in rows_by(seats(steps)):
            module, agent = (steps.labels[n][steps.columns[n][rows[0]]].as_py() for n in ("module_id", "agent_id"))
            number, was_over, before, file, place = self.latest.get((stream, module, agent), (-1, True, np.nan, "", 0))
            if end_flag:
                steps.columns[end_flag][rows[:-1]] |= first[rows[1:]] & ~ended[rows[:-1]]
                if first[rows[0]] and not was_over and file == source.name:
                    self.closed[place] = end_flag
            if file != source.name:
                # Joining two episodes does more harm than cutting one, so going on in a new file takes evidence.
                checked = has_new_obs and self.flagged == file
                goes_on = t[rows[0]] == before + 1 or checked or source.origin.format == "rllib-json"
                steps.columns["_midway"][rows[0]] |= not (was_over or first[rows[0]] or t[rows[0]] <= before)
                was_over |= not goes_on
            if (np.diff(t[rows]) < 0).sum() > max(1, 0.6 * (len(rows) - 1)):
                raise DataError(
                    f"{source.name} has no episode ids, and its steps run backwards in time. Sort it with the oldest "
                    'first, or, if that column is not a time, leave it out with the schema {"t": null}.'
                )
            restarts = (t[rows] <= np.r_[before, t[rows[:-1]]]) & (t[rows] < CLOCK)
            begins = np.r_[was_over, ended[rows[:-1]]] | restarts | first[rows]
            numbers[rows] = number + np.cumsum(begins)
            last, place = rows[-1], int(steps.columns["_place"][rows[-1]])
            self.latest[stream, module, agent] = int(numbers[last]), bool(ended[last]), t[last], source.name, place
        self.flagged = source.name if ended.any() else self.flagged
        coded = pa.array(numbers).dictionary_encode()
        steps.columns["eps_id"], steps.labels["eps_id"] = coded.indices.to_numpy(), coded.dictionary.cast(pa.string())


class DatasetIndex:
    """Gathers the facts in `Rules` from every block."""

    def __init__(self) -> None:
        self.agents: set[tuple[str, str]] = set()
        self._layouts: dict[str, dict[str, set[str]]] = {}
        self._columns: dict[str, set[frozenset[str]]] = {}
        self._runs: list[tuple[np.ndarray, ...]] = []
        self._reward_range = np.inf, -np.inf
        self._flags: Counter[str] = Counter()
        self._early_times: Counter[float] = Counter()

    def add(self, steps: Steps, names: set[str]) -> None:
        """Count a block whose file has the columns `names`."""
        modules, agents = (steps.labels[name].to_pylist() for name in ("module_id", "agent_id"))
        good = ~steps.columns["_bad"] if "obs" in steps.columns else slice(0)
        with_shape = set(np.unique(seats(steps)[good]).tolist())
        for seat in np.unique(seats(steps)).tolist():
            module, agent = modules[seat // len(agents)], agents[seat % len(agents)]
            self.agents.add((module, agent))
            self._columns.setdefault(module, set()).add(frozenset(names))
            if seat in with_shape:
                self._layouts.setdefault(module, {}).setdefault(steps.layout, set()).add(agent)
        self._flags.update({name: int(steps.columns[name].sum()) for name in FLAGS})
        if (t := steps.columns.get("t")) is not None:
            self._early_times.update({-1: int((t < 0).sum()), 0: int((t == 0).sum()), 1: int((t == 1).sum())})

    def add_dones(self, steps: Steps, rewards: np.ndarray) -> None:
        """Count the episodes in a block whose only end flag is `dones`."""
        keys, done = np.zeros(len(steps), np.uint64), steps.columns["dones"]
        for name, labels in steps.labels.items():
            keys = mix(keys + text_hashes(labels)[steps.columns[name]])
        self._runs.append(_merged(keys, np.ones(len(steps), np.int64), done, np.where(done, rewards, 0)))
        # A block's last row may yet turn out to be an episode's last, by a start flag in the next block.
        others, (low, high) = rewards[:-1][~done[:-1] & ~np.isnan(rewards[:-1])], self._reward_range
        self._reward_range = others.min(initial=low), others.max(initial=high)

    def conclude(self, rules: Rules, names_agents: bool) -> Rules:
        """`rules` with the facts. With `names_agents`, even one agent with a name makes the data multi-agent."""
        several = len(self.agents) > 1 or (names_agents and self.agents != {("", "")})
        mixed = frozenset(module for module, layouts in self._layouts.items() if len(layouts) > 1)
        partial = {m: set(frozenset.union(*each) - frozenset.intersection(*each)) for m, each in self._columns.items()}
        limit, meaning = self._time_limit() if self._runs else (None, "")
        seen = set(+self._flags)
        return replace(
            rules,
            several_agents=several,
            mixed_modules=mixed,
            partial=partial,
            time_limit=limit,
            at_time_limit=meaning,
            stops_are_ends=seen <= {"terminateds"}
            if rules.dones == "truncated"
            else rules.dones == "terminated" and not seen,
            first_t=None if several else self._first_t(),
        )

    def _first_t(self) -> float | None:
        """0 or 1, if most episodes begin there. If not, `t` counts something else, such as all steps of a run."""
        least = min(+self._early_times, default=-1)
        return least if least >= 0 and self._early_times[least] >= max(2, self._flags.total() / 2) else None

    def _time_limit(self) -> tuple[int | None, str]:
        """The greatest length, if episodes pile up there as they would not by chance; and what those ends are."""
        _, lengths, done, rewards = _merged(*(np.concatenate(column) for column in zip(*self._runs, strict=True)))
        longest = int(lengths.max())
        at_limit, just_below = (int((done & (lengths == length)).sum()) for length in (longest, longest - 1))
        if at_limit < (2 if longest >= 50 else 3) or at_limit <= 2 * just_below or longest < MIN_TIME_LIMIT:
            return None, ""
        last, (low, high) = rewards[done & (lengths == longest) & ~np.isnan(rewards)], self._reward_range
        if low == high and (last == low).all():  # all steps pay alike, so the last holds nothing that could be lost
            return longest, "time_limit"
        is_fixed = at_limit >= done.sum() - 1  # a log may begin within an episode
        return longest, "terminated" if is_fixed and final_rewards_stand_out(last, low, high) else ""


def _merged(keys: np.ndarray, lengths: np.ndarray, done: np.ndarray, paid: np.ndarray) -> tuple[np.ndarray, ...]:
    """Runs of steps, with those of one key joined up to each `done`. `paid` is the reward at that `done`."""
    order = np.argsort(keys, kind="stable")
    keys, done = keys[order], done[order]
    firsts = np.flatnonzero(np.r_[True, (keys[1:] != keys[:-1]) | done[:-1]])
    lengths, paid = (np.add.reduceat(column[order], firsts) for column in (lengths, paid))
    return keys[firsts], lengths, np.logical_or.reduceat(done, firsts), paid


stand_out = final_rewards_stand_out  # MOVED
