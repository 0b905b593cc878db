"""The replay buffer: how steps are laid out in slots, how they are gathered, and their priorities."""

from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rlpolicy.batch import CONTEXT, MASK, Batch, round_up
from rlpolicy.collect.rollout import HAS_NEW_OBS
from rlpolicy.errors import CheckpointError, ConfigError, EnvError
from rlpolicy.functional.returns import n_step_returns

INPUTS = ("obs", MASK, *CONTEXT)
"""What an agent has before it acts. A step's `new_` columns are the next slot's inputs, so nothing is stored twice."""

NO_STEP, STEP, HEAD = 0, 1, 2
"""The values of the column `kind`. `HEAD` marks where a ring's slots break off, as after its newest step."""

GOAL_OUTCOME = "goal_outcome"
"""With hindsight, what a step's own goal gave when it was played: `(reward, ended, is_known)`.

A step that terminated without a last observation has `ended`, but not `is_known`."""

_NOT_STORED = ("valid", "resets", "action_dist_inputs", "eps_id", "t", "arrival", "agent_index", HAS_NEW_OBS)
_NOT_GATHERED = ("kind", "resets", GOAL_OUTCOME)
_MADE_BY_REPLAY = {"kind", "discounts", "noise", "errors"}
_REQUIRED = {"kind", "resets", "obs", "rewards", "terminateds", "truncateds", "actions"}
_SLOTS_PER_COPY = 4096
_FAN_OUT = 64  # a wide tree has few levels, and each level costs a handful of numpy calls
_MIN_PRIORITY = 1e-6


@dataclass(frozen=True)
class Window:
    """Which slots around a drawn one make up a row of a minibatch.

    Attributes:
        gamma: The discount of the n-step sums.
        n_step: How many rewards are summed.
        sequence_length: The steps in a row of a recurrent policy; `None` for single steps.
        burn_in: The steps before a sequence that only warm up the memory.
        inner_steps: Also gather the observations inside a single step's n-step window.
    """

    gamma: float
    n_step: int = 1
    sequence_length: int | None = None
    burn_in: int = 0
    inner_steps: bool = False


class StepStorage:
    """Steps in numbered slots, from which minibatches are gathered. Replay and offline data share it.

    Each environment, or each agent in one, has a ring of slots, and slot numbers are `time * num_rings + ring`.
    A ring's steps lie in order. An episode's last observation takes a slot of its own, which is not a step.
    Reading is tensor code, so a traced update can hold it.

    Attributes:
        columns: `[slot, ...]` tensors. `kind` says which slots are steps, and `resets` marks each episode's first.
        size: The slots of all rings.
        frames: Observations are stacks of this many frames, of which only the newest is stored.
        blind_steps: The slots of the steps whose next observation is unknown, so that their own stands in for it.
    """

    inputs: tuple[str, ...] = INPUTS

    def __init__(self, num_rings: int, size: int, frames: int) -> None:
        self.num_rings, self.size, self.frames = num_rings, size, frames
        self.columns = Batch()
        self.blind_steps = np.zeros(0, np.int64)
        self._last_steps: np.ndarray | None = None  # what `steps_left` has found, until a slot's kind changes

    def shifted(self, slots: Any, steps: Any) -> Any:
        """The slots that lie `steps` later in the same rings, or earlier if it is negative. Tensors or arrays."""
        return (slots + (self.size + steps * self.num_rings)) % self.size

    def steps_left(self, slots: np.ndarray) -> np.ndarray:
        """For each of these steps, how many its episode holds from there on, itself included."""
        length = self.size // self.num_rings
        if self._last_steps is None:
            # Each ring counts twice, end to end, because an episode may run past its last slot.
            is_step = self.columns["kind"].numpy(force=True) == STEP
            times, rings = np.divmod(np.flatnonzero(is_step & ~np.roll(is_step, -self.num_rings)), self.num_rings)
            places = rings * 2 * length + times
            self._last_steps = np.sort(np.concatenate([places, places + length]))
        places = slots % self.num_rings * 2 * length + slots // self.num_rings
        return self._last_steps[np.searchsorted(self._last_steps, places)] - places + 1

    def read(self, name: str, slots: Tensor) -> Any:
        """A column's values at `slots`, which may have any shape. Stacks of frames are rebuilt."""
        if name == "obs" and self.frames > 1:
            frames = [slots]
            for _ in range(self.frames - 1):  # an episode's first frame stands in for those before it
                oldest = frames[0]
                frames.insert(0, torch.where(self.columns["resets"][oldest], oldest, self.shifted(oldest, -1)))
            slots = torch.stack(frames, -1)
        column = self.columns[name]
        return column[slots] if isinstance(column, Tensor) else tree_map(lambda leaf: leaf[slots], column)

    def gather(self, starts: Tensor, window: Window, outcomes: tuple[Tensor, Tensor] | None = None) -> Batch:
        """The rows that begin at the slots `starts`: steps as `[row]` columns, or sequences as `[time, row]`.

        `outcomes` replace the stored `rewards` and `terminateds` of the windows' steps, as `[step, row]`.
        """
        length = window.sequence_length or 1
        offsets = torch.arange(-window.burn_in, length + window.n_step, device=starts.device).unsqueeze(1)
        reach = self.shifted(starts, offsets)
        before, slots = reach[: window.burn_in], reach[window.burn_in :]
        kind = self.read("kind", slots)
        # A window stops before a slot that is not a step. One follows each episode's end, and the newest step.
        rewards, terminateds = outcomes or (self.read("rewards", slots[:-1]), self.read("terminateds", slots[:-1]))
        sums, discounts, last = n_step_returns(
            rewards, terminateds, kind[1:] != STEP, window.gamma, window.n_step, length
        )
        own = 0 if window.sequence_length is None else slice(length)
        inputs = [name for name in self.inputs if name in self.columns]
        skipped = [*_NOT_GATHERED, *(f"new_{name}" for name in inputs)]
        batch = Batch({name: self.read(name, slots[own]) for name in self.columns if name not in skipped})
        batch["rewards"], batch["discounts"] = sums[own], discounts[own]
        batch["terminateds"] = terminateds.gather(0, last)[own]
        batch["truncateds"] = self.read("truncateds", slots.gather(0, last)[own])
        batch["valid"] = ((kind == STEP) & ((kind == HEAD).cumsum(0) == 0))[own]

        if window.sequence_length is not None:
            batch["resets"], batch["new_rows"] = self.read("resets", slots[own]), last + 1
            batch["ahead"] = Batch({name: self.read(name, slots) for name in (*inputs, "resets")})
            if window.burn_in:
                batch["burn_in"] = Batch({name: self.read(name, before) for name in (*inputs, "resets")})
            return batch
        for name in inputs:
            if f"new_{name}" in self.columns:
                batch[f"new_{name}"] = self.read(f"new_{name}", slots.gather(0, last)[0])
            else:
                batch[f"new_{name}"] = self.read(name, slots.gather(0, last + 1)[0])
        if window.inner_steps:
            # Past a short window's end its last step repeats, with a discount of 0.
            steps, ends = torch.arange(1, window.n_step, device=starts.device), last[0].unsqueeze(1)
            inner = slots.T.gather(1, torch.minimum(steps, ends))
            batch.update({f"inner_{name}": self.read(name, inner) for name in inputs})
            batch["inner_discounts"] = (window.gamma ** steps.to(sums.dtype)) * (steps <= ends)
        return batch

    def _check_added_columns(self, rollout: Batch) -> None:
        if taken := sorted(_MADE_BY_REPLAY.intersection(rollout)):
            raise ConfigError(
                f"Postprocessing adds the column {taken[0]!r}, which replay makes itself. Give it another name."
            )

    def _check_can_store_apart(self, name: str, in_sequences: bool) -> None:
        """Sequences and stacks are rebuilt from consecutive slots, so a separate `new_` column would go unread."""
        if in_sequences or (name == "obs" and self.frames > 1):
            raise ConfigError(
                f"A hook has made a step's new_{name} differ from the next step's {name}, but with memory or stacked "
                "frames one is read from the other. Change both alike, or change the environment or the data."
            )


class Priorities:
    """A sum tree that draws slots in proportion to `(|error| + 1e-6) ** alpha` (Schaul et al., 2016).

    Attributes:
        values: One for each slot; 0 for one that cannot be drawn.
        largest: The largest value so far, which a new step gets.
    """

    def __init__(self, size: int, alpha: float) -> None:
        self.alpha, self.largest = alpha, 1.0
        self._levels = [np.zeros(round_up(size, _FAN_OUT))]
        while len(self._levels[-1]) > _FAN_OUT:
            self._levels.append(np.zeros(round_up(len(self._levels[-1]) // _FAN_OUT, _FAN_OUT)))
        self.values = self._levels[0]
        self._changed: list[np.ndarray] = []

    def raise_largest(self, value: float) -> None:
        """Give new steps at least this value."""
        self.largest = max(self.largest, value)

    def set(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Give slots these values."""
        self.values[slots] = values
        self.largest = float(np.max(values, initial=self.largest))
        self._changed.append(slots.ravel())

    def admit(self, slots: np.ndarray, are_steps: np.ndarray) -> None:
        """Give newly written slots the largest value, or 0 where they are not steps."""
        self.values[slots] = are_steps * self.largest
        self._changed.append(slots.ravel())

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Set the slots' values from the absolute errors that the loss found there."""
        self.set(slots, (errors.astype(np.float64) + _MIN_PRIORITY) ** self.alpha)

    def draw(self, count: int, beta: float, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """`count` slots, and their importance weights: `probability ** -beta`, divided by the largest of them."""
        nodes, self._changed = np.concatenate([np.zeros(0, np.int64), *self._changed]), []
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            nodes = np.unique(nodes // _FAN_OUT)
            above[nodes] = below.reshape(-1, _FAN_OUT)[nodes].sum(1)  # summed afresh, so rounding never builds up
        slots = np.zeros(count, np.int64)
        # A fresh number at each level cannot land on an empty child, as a remainder with rounding errors could.
        for level, shares in zip(self._levels[::-1], generator.random((len(self._levels), count, 1)), strict=True):
            edges = level.reshape(-1, _FAN_OUT)[slots].cumsum(1)
            slots = slots * _FAN_OUT + (edges >= (1 - shares) * edges[:, -1:]).argmax(1)
        drawn = self.values[slots]
        return slots, (drawn.min() / drawn) ** beta


class ReplayBuffer(StepStorage):
    """The newest steps of each environment or agent. Writing uses numpy, which is quicker for a few rows.

    Once a hook makes a step's `new_obs` differ from the next step's `obs`, `new_obs` gets a column of its own.
    The same holds for the other inputs.

    Args:
        length: The slots of each ring.
        lookback: How many slots before a step are read with it. The oldest steps lack them, and are not drawn.

    Attributes:
        steps: How many steps can be drawn.
        written: For each ring, the time of its next step: how many slots it has ever filled.
    """

    def __init__(
        self,
        num_rings: int,
        length: int,
        frames: int,
        lookback: int,
        device: torch.device,
        priorities: Priorities | None,
    ) -> None:
        super().__init__(num_rings, num_rings * length, frames)
        self.length, self.device, self.priorities = length, device, priorities
        self._lookback = lookback
        # After a ring's newest step come its head, and then the oldest slots, which are only looked back at.
        self._head_offsets = np.arange(lookback + 1)[:, None]
        self._head_kinds = np.where(self._head_offsets, NO_STEP, HEAD)
        self._hooked: set[str] = set()  # the inputs that a hook has changed
        self._empty(num_rings)

    def _empty(self, num_rings: int) -> None:
        self.num_rings, self.size, self.steps = num_rings, num_rings * self.length, 0
        self.written = np.zeros(num_rings, np.int64)
        self._rings = np.arange(num_rings)
        self._kind = np.zeros(self.size, np.int8)
        self.columns = Batch(kind=torch.from_numpy(self._kind).to(self.device))
        self._leaves: dict[str, list[Any]] = {}  # of each column: numpy views on the CPU, and tensors elsewhere
        self._start_episodes(self._rings)

    def spread_over(self, num_rings: int, places: np.ndarray) -> None:
        """Have more rings. The present ones move to these `places` among them, and their episodes go on."""
        state, written = self.state_dict(), self.written
        columns = state["columns"] = Batch(state["columns"])
        kind = columns.pop("kind").numpy()
        if self.priorities is not None:
            self.priorities = Priorities(num_rings * self.length, self.priorities.alpha)
            self.priorities.raise_largest(state["largest_priority"])
        self._empty(num_rings)
        for slots in _in_chunks(len(kind)):
            times, rings = np.divmod(slots, len(places))
            self._copy_slots(state, slots, self.slots_at(times, places[rings]), kind[slots])
        self.written[places] = written

    def slots_at(self, times: np.ndarray, rings: Any) -> np.ndarray:
        """The slots of these rings at these times, which count as `written` does."""
        return times % self.length * self.num_rings + rings

    def draw(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """The slots of `count` steps, drawn uniformly. The buffer must hold a step."""
        used = min(int(self.written.max()), self.length) * self.num_rings
        found = np.zeros(0, np.int64)
        while len(found) < count:  # a few more than are needed on average, so that one round usually does
            slots = (generator.random(int(count * 1.25 * used / self.steps) + 4) * used).astype(np.int64)
            found = np.concatenate([found, slots[self._kind[slots] == STEP]])
        return found[:count]

    def add(self, rollout: Batch, collected: Batch | None = None) -> None:
        """Append the valid rows of `[time, ring]` columns, which continue the last ones added.

        Args:
            rollout: The steps to learn from.
            collected: The same before any hook saw them, if one may have changed them.
        """
        valid = drawable = _as_array(rollout["valid"])
        if GOAL_OUTCOME in self.columns and GOAL_OUTCOME not in rollout:  # a resumed run has turned hindsight off
            del self.columns[GOAL_OUTCOME], self._leaves[GOAL_OUTCOME]
        if collected is not None:
            self._note_changes(rollout, collected)
            valid = drawable | _as_array(collected["valid"])  # a step that a hook drops keeps its place in the episode
        ended = (_as_array(rollout["terminateds"]) | _as_array(rollout["truncateds"])) & valid
        rows, rings = valid.nonzero()
        own = self.slots_at(self._reserve(valid + ended.astype(np.int64))[rows, rings], rings)
        following, ended = self.shifted(own, 1), ended[rows, rings]

        def valid_rows(column: Any) -> Any:
            if not isinstance(column, Tensor):
                return tree_map(valid_rows, column)
            return column.flatten(0, 1) if len(rows) == valid.size else column[rows, rings]

        self._write("resets", following, np.zeros(len(rows), bool))
        if ended.any():
            self._write("resets", self.shifted(following[ended], 1), np.ones(ended.sum(), bool))
        for name, column in rollout.items():
            if name in self.inputs:
                now, then = valid_rows(column), valid_rows(rollout[f"new_{name}"])
                if name == "obs" and self.frames > 1:
                    now, then = self._newest_frames(now, then, own, valid_rows(rollout["terminateds"]))
                if name in self._hooked or f"new_{name}" in self.columns:
                    self._write_hooked(name, own, now, then, in_sequences="state_in" in rollout)
                else:
                    self._write(name, following, then)
                    self._write(name, own, now)
            elif name not in _NOT_STORED and name.removeprefix("new_") not in self.inputs:
                self._write(name, own, valid_rows(column))
        self._mark(own, STEP if collected is None else np.where(drawable[rows, rings], STEP, NO_STEP))
        self._mark_heads()

    def end_episodes(self, rings: np.ndarray | None = None) -> None:
        """Cut off the unfinished episodes of these rings, or of all, so that their next steps start new ones."""
        rings = self._rings if rings is None else rings
        unfinished = np.zeros(self.num_rings, bool)
        unfinished[rings] = ~_as_array(self.columns["resets"][self.slots_at(self.written[rings], rings)])
        self.written = self.written + unfinished
        self._start_episodes(rings)
        self._mark_heads()

    # Writing.

    def _reserve(self, counts: np.ndarray) -> np.ndarray:
        """Take `[time, ring]` counts of slots, and return the time of each one's first.

        What is about to be overwritten stops being a step first, so that a signal within `add` leaves a sound buffer.
        """
        ends, margin = counts.cumsum(0) + self.written, self._lookback + 1
        times = self.written + np.arange(int((ends[-1] - self.written).max()) + margin)[:, None]
        self._mark(self.slots_at(times, self._rings)[times < ends[-1] + margin], NO_STEP)
        self.written = ends[-1]
        return ends - counts

    def _allocate(self, name: str, rows: Any) -> None:
        def zeros(leaf: Tensor) -> Tensor:  # numpy's zeros take no memory until they are written
            dtype = np.float32 if leaf.is_floating_point() else leaf[:0].cpu().numpy().dtype
            array = torch.from_numpy(np.zeros((self.size, *leaf.shape[1:]), dtype))
            return array if self.device.type == "cpu" else torch.zeros_like(array, device=self.device)

        self.columns[name] = tree_map(zeros, rows)
        if name == MASK:  # a slot that was never written may be read, though it is never learned from
            self.columns[name].fill_(True)
        self._leaves[name] = [leaf.numpy() if leaf.is_cpu else leaf for leaf in tree_leaves(self.columns[name])]

    def _write(self, name: str, slots: np.ndarray, rows: Any) -> None:
        if name not in self._leaves:
            self._allocate(name, rows)
        parts = [rows] if isinstance(rows, Tensor | np.ndarray) else tree_leaves(rows)
        for leaf, part in zip(self._leaves[name], parts, strict=True):
            if isinstance(leaf, Tensor):
                leaf[slots] = torch.as_tensor(part).to(leaf)
            else:
                leaf[slots] = part if isinstance(part, np.ndarray) else _as_array(part)

    def _mark(self, slots: np.ndarray, kind: Any) -> None:
        """Set the `kind` of slots, which must all differ."""
        self.steps -= int(np.count_nonzero(self._kind[slots] == STEP))
        self._kind[slots], self._last_steps = kind, None
        are_steps = self._kind[slots] == STEP
        self.steps += int(np.count_nonzero(are_steps))
        if self.device.type != "cpu":
            self.columns["kind"][slots] = torch.from_numpy(self._kind[slots]).to(self.device)
        if self.priorities is not None:
            self.priorities.admit(slots, are_steps)

    def _mark_heads(self) -> None:
        self._mark(self.slots_at(self.written + self._head_offsets, self._rings), self._head_kinds)

    def _start_episodes(self, rings: np.ndarray) -> None:
        self._write("resets", self.slots_at(self.written[rings], rings), torch.ones(len(rings), dtype=torch.bool))

    def _used_slots(self) -> int:
        return min(int(self.written.max()) + 1, self.length) * self.num_rings

    def _newest_frames(self, stacks: Any, new_stacks: Any, slots: np.ndarray, terminateds: Tensor) -> Any:
        starts, goes_on = self.columns["resets"][slots].cpu(), ~terminateds
        for now, then in zip(tree_leaves(stacks), tree_leaves(new_stacks), strict=True):
            # After a termination the stack may be a stand-in. The second test copies, so it is made only if needed.
            moves_on = torch.equal(now[:, 1:], then[:, :-1]) or torch.equal(now[goes_on, 1:], then[goes_on, :-1])
            if not (moves_on and (now[starts] == now[starts, :1]).all()):
                raise EnvError(
                    "The observations are not plain stacks of frames, so the buffer could not rebuild them. "
                    "Stack with the policy's frame_stack, in place of the wrapper, and let hooks keep the stacks whole."
                )
        return tree_map(lambda leaf: leaf[:, -1], (stacks, new_stacks))

    # Inputs that a hook has changed.

    def _note_changes(self, rollout: Batch, collected: Batch) -> None:
        self._check_added_columns(rollout)
        for name in rollout.keys() & self.inputs:
            pair = name, f"new_{name}"
            if not all(key in collected and are_equal(rollout[key], collected[key]) for key in pair):
                self._hooked.add(name)

    def _write_hooked(self, name: str, own: np.ndarray, now: Any, then: Any, in_sequences: bool) -> None:
        """Write an input and its `new_` column, which share slots for as long as they agree."""
        following, new_name = self.shifted(own, 1), f"new_{name}"

        def store_apart_unless_held(slots: np.ndarray, rows: Any) -> None:
            if new_name not in self.columns and not are_equal(tree_map(itemgetter(slots), self.columns[name]), rows):
                self._check_can_store_apart(name, in_sequences)
                self._store_apart(name)

        # Where an episode goes on from the last rollout, the slot already holds that rollout's last `new_` value.
        if len(continued := np.flatnonzero(self._kind[self.shifted(own, -1)] == STEP)):
            store_apart_unless_held(own[continued], tree_map(itemgetter(continued), now))
        self._write(name, following, then)
        self._write(name, own, now)
        store_apart_unless_held(following, then)
        if new_name in self.columns:
            self._write(new_name, own, then)

    def _store_apart(self, name: str) -> None:
        """Give an input a `new_` column, filled with what the steps so far have read from their next slots."""
        for slots in _in_chunks(self._used_slots()):
            self._write(f"new_{name}", slots, tree_map(itemgetter(self.shifted(slots, 1)), self.columns[name]))

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        """Views of the slots that are in use."""
        used = self._used_slots()
        state = {"length": self.length, "frames": self.frames, "written": self.written.tolist()}
        if self.priorities is not None:
            state["priorities"] = torch.from_numpy(self.priorities.values[:used])
            state["largest_priority"] = self.priorities.largest
        # Through numpy, because torch would save the whole storage of a slice.
        return state | {"columns": dict(self.columns.map(lambda leaf: torch.from_numpy(leaf[:used].cpu().numpy())))}

    def has_layout_of(self, state: Mapping[str, Any]) -> bool:
        """Whether a saved buffer has as many rings as this one, of the same length."""
        return (len(state["written"]), state["length"]) == (self.num_rings, self.length)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Append saved steps, whatever the layout of their buffer. The newest that fit are kept."""
        if state["frames"] != self.frames:
            raise CheckpointError(f"The saved buffer stacks {state['frames']} frames, not {self.frames}.")
        columns = Batch(state["columns"])
        if not any(state["written"]):  # saved before its first step, and so before it had columns
            return
        if state["length"] < 1 or min(state["written"]) < 0 or not columns.keys() >= _REQUIRED:
            raise KeyError("its sizes or its columns are wrong")
        for name in self.inputs:  # either buffer may be the one that has a separate `new_` column
            new_name = f"new_{name}"
            if new_name in self.columns and new_name not in columns:
                columns[new_name] = tree_map(lambda leaf: leaf.roll(-len(state["written"]), 0), columns[name])
            elif new_name in columns and new_name not in self.columns and name in self.columns:
                self._store_apart(name)
        if self.priorities is not None:
            self.priorities.raise_largest(float(state.get("largest_priority", 0)))
        state = {**state, "kind": columns.pop("kind").numpy(), "columns": columns}
        if self.has_layout_of(state) and not self.written.any():
            # Every slot gets what it had, so that the same random numbers draw the same steps.
            for slots in _in_chunks(len(state["kind"])):
                self._copy_slots(state, slots, slots, state["kind"][slots])
            self.written = np.array(state["written"], np.int64)
        else:
            self._append_saved(state)
        self._mark_heads()

    def _append_saved(self, state: Mapping[str, Any]) -> None:
        """Copy the saved rings in pieces, oldest first. If the number of rings differs, the emptiest gets each."""
        self.end_episodes()
        saved_rings, saved_length = len(state["written"]), state["length"]
        piece_length = max(min(_SLOTS_PER_COPY, (self.length - self._lookback) // 4), 1)
        pieces = []
        for source, written in enumerate(state["written"]):
            oldest = max(written + 1 - saved_length, 0)
            for start in range(oldest, written, piece_length):
                pieces.append((start - written, source, oldest, start, min(start + piece_length, written)))
        last_piece: dict[int, tuple[int, int]] = {}
        for _, source, oldest, start, stop in sorted(pieces):
            ring = source if saved_rings == self.num_rings else int(self.written.argmin())
            # A piece brings the slots that its steps read: the one after them, and those before unless they are there.
            if last_piece.get(ring) == (source, start):
                times = np.arange(start, stop + 1)
                self.written[ring] -= 1
            else:
                times = np.arange(max(start - self._lookback, oldest), stop + 1)
            last_piece[ring] = source, stop
            saved = times % saved_length * saved_rings + source
            kind = np.where(times == stop, HEAD, np.where(times < start, NO_STEP, state["kind"][saved]))
            self._copy_slots(state, saved, self.slots_at(self.written[ring] + np.arange(len(times)), ring), kind)
            self.written[ring] += len(times)
        self._start_episodes(self._rings)

    def _copy_slots(self, state: Mapping[str, Any], saved: np.ndarray, slots: np.ndarray, kind: np.ndarray) -> None:
        for name, rows in state["columns"].map(itemgetter(saved)).items():
            self._write(name, slots, rows)
        self._mark(slots, kind)
        if self.priorities is not None and "priorities" in state:
            self.priorities.set(slots, state["priorities"][saved].numpy() * (kind == STEP))


def are_equal(first: Any, second: Any) -> bool:
    """Whether two trees of tensors hold the same values, in the types of the first."""
    return all(torch.equal(a, b.to(a)) for a, b in zip(tree_leaves(first), tree_leaves(second), strict=True))


def _in_chunks(size: int) -> list[np.ndarray]:
    """The first `size` slots, a few at a time, so that copying a large buffer needs little more memory."""
    return [np.arange(start, min(start + _SLOTS_PER_COPY, size)) for start in range(0, size, _SLOTS_PER_COPY)]


def _as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
