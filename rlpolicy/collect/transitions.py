"""Turning the moves of one policy's seats into a rollout."""

from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves, tree_map

from rlpolicy.batch import MASK, Batch
from rlpolicy.collect.agent_batch import AgentBatch
from rlpolicy.policy.actor import Step
from rlpolicy.spaces.nested import as_tree


class TransitionBuilder:
    """A transition opens when a seat acts, and closes at its next turn or at its episode's end.

    A rollout holds the transitions that closed in it, as `[time, seat]` columns. Each seat's follow one
    another without gaps and end at the last row; the rows before them are not valid. So a policy sees
    what it would of single agents. A transition that is still open waits for the next rollout.

    Attributes:
        cut_off: The seats whose episode was abandoned before they had a transition in the coming rollout.
    """

    def __init__(self, seats: AgentBatch) -> None:
        self.seats = seats
        self._all = np.arange(seats.size)
        self._moves: list[Step] = []
        self._outcomes: list[Step] = []
        self._closings: list[tuple[np.ndarray, np.ndarray]] = []
        self._latest_move = np.zeros(seats.size, np.intp)
        self.cut_off: set[int] = set()

    def open(self, step: Step, **columns: Any) -> None:
        """Note what the seats that are due have just done."""
        self._latest_move[self.seats.due] = len(self._moves)
        self._moves.append({"step": step, "obs": as_tree(self.seats.obs.values.copy()), **columns})

    def close(self, **columns: Any) -> None:
        """Note the outcomes that this step has brought, and have the seats close those transitions."""
        seats = self.seats
        new_obs, mask = seats.obs.values.copy(), None if seats.mask is None else seats.mask.copy()
        terminateds, truncateds = np.zeros((2, seats.size), bool)
        for seat, terminated, last_mask in seats.ends:
            new_obs[seat] = seats.finals.values[seat]
            terminateds[seat], truncateds[seat] = terminated, not terminated
            if mask is not None:
                mask[seat] = True if last_mask is None else last_mask
        self._closings.append((seats.close(), self._latest_move.copy()))
        ends = {"terminateds": terminateds, "truncateds": truncateds}
        columns |= {"new_obs": as_tree(new_obs), "rewards": np.array(seats.paid, np.float32), **ends}
        self._outcomes.append(columns if mask is None else columns | {f"new_{MASK}": mask})

    def abandon(self, env: int) -> None:
        """The environment's open transitions will have no outcome, so each seat's last closed one is truncated."""
        for seat in self.seats.abandon(env):
            closings = zip(self._closings, self._outcomes, strict=True)
            if outcomes := [outcome for (closed, _), outcome in closings if closed[seat]]:
                outcomes[-1]["truncateds"][seat] = not outcomes[-1]["terminateds"][seat]
            else:
                self.cut_off.add(seat)

    def rollout(self) -> Batch:
        """The transitions that have closed since the last call."""
        closed, move_numbers = (np.stack(part) for part in zip(*self._closings, strict=True))
        moves, outcomes = _stacked(self._moves), _stacked(self._outcomes)
        times = np.argsort(closed, 0, kind="stable")
        valid = closed[times, self._all]
        numbers = move_numbers[times, self._all]
        self._moves = [tree_map(lambda column: column[self._latest_move, self._all], moves)]
        self._outcomes, self._closings, self._latest_move[:] = [], [], 0
        self.cut_off = set()

        columns = tree_map(lambda column: column[numbers, self._all], moves)
        columns |= tree_map(lambda column: column[times, self._all], outcomes)
        columns["rewards"][~valid] = 0
        return self.seats.actor.packed_rollout(columns.pop("step"), valid=valid, **columns)


def _stacked(rows: list[Step]) -> Step:
    """Rows as `[row, seat]` columns. Masks are absent until a policy's first agent has joined; those allow all."""

    def stack(name: str) -> Any:
        parts = [row[name] if name in row else np.ones_like(rows[-1][name]) for row in rows]
        if name == "step":
            return _stacked(parts)
        is_flat = tree_leaves(parts[0])[0] is parts[0]
        return np.stack(parts) if is_flat else tree_map(lambda *leaves: np.stack(leaves), *parts)

    return {name: stack(name) for name in rows[-1]}
