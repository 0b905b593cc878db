"""Recorded episodes laid out as a replay buffer's slots, so that minibatches are gathered from both alike."""

import copy
from operator import itemgetter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rlpolicy.batch import CONTEXT, MASK, Batch
from rlpolicy.data.buffer import INPUTS, NO_STEP, STEP, StepStorage, Window, are_equal
from rlpolicy.data.offline.encoding import flat_masks
from rlpolicy.errors import DataError
from rlpolicy.formats.episodes import Episodes
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.values import in_passes

# Computing a memory's states is a Python loop over time, so a longer episode starts afresh this often.
MAX_REMEMBERED_STEPS = 2000


def on_device(policy: Policy, batch: Batch) -> Batch:
    """`batch` on the policy's device, with floats of its type."""
    return batch.map(lambda x: x.to(policy.device, policy.dtype if x.is_floating_point() else x.dtype))


def lacks_next_step(policy: Policy, episodes: Episodes) -> np.ndarray:
    """Which encoded episodes were cut off with no observation, or no mask, for the step after their last."""
    has_mask = MASK not in episodes.columns or _final_masks(policy, episodes) is not None
    return ~episodes.terminated & ~(episodes.has_final_obs & has_mask)


def _final_masks(policy: Policy, episodes: Episodes) -> np.ndarray | None:
    """The masks in the episodes' last observations, if observations hold masks like those of the steps."""
    if (raw := policy.masks.find(episodes.final_obs)) is None:
        return None
    masks = flat_masks(raw)
    return masks if masks.shape[1] == episodes.columns[MASK].shape[1] else None


class StepTable(StepStorage):
    """One ring on the CPU: each episode's steps, then a slot for its last observation; at the end, empty slots.

    Args:
        episodes: Encoded for the policy.
        margin: The empty slots: as many as a window can reach past either end.
        needs_next: A last step that lacks its next observation then serves only as the next of the step before.
        recorded_states: Take a memory's states from the columns `state_in_0`, … .

    Attributes:
        steps: The slots that are steps, in order.
    """

    def __init__(
        self,
        policy: Policy,
        episodes: Episodes,
        margin: int = 1,
        needs_next: bool = False,
        recorded_states: bool = False,
    ) -> None:
        super().__init__(1, episodes.steps + len(episodes) + margin, policy.frame_stack)
        own = np.arange(episodes.steps) + np.repeat(np.arange(len(episodes)), episodes.lengths)
        firsts, lasts = own[episodes.offsets[:-1]], own[episodes.offsets[1:] - 1]
        self._firsts, self._lengths, self._recorded_states = firsts, episodes.lengths, recorded_states

        def spread(values: Any, slots: np.ndarray = own, empty: Any = 0) -> np.ndarray:
            column = np.full((self.size, *np.shape(values)[1:]), empty, np.asarray(values).dtype)
            column[slots] = values
            return column

        columns = {name: tree_map(spread, column) for name, column in episodes.columns.items() if name != MASK}
        for column, final in zip(tree_leaves(columns["obs"]), tree_leaves(episodes.final_obs), strict=True):
            column[lasts + 1] = final
        if MASK in episodes.columns:
            columns[MASK] = spread(episodes.columns[MASK], empty=True)
            if (final := _final_masks(policy, episodes)) is not None:
                columns[MASK][lasts + 1] = final | ~final.any(1, keepdims=True)
        dropped = lacks_next_step(policy, episodes) & needs_next
        columns["kind"] = spread(np.int8(STEP), empty=NO_STEP)
        columns["kind"][lasts[dropped]] = NO_STEP
        columns["resets"] = spread(True, firsts)
        columns["resets"][self.size - margin :] = True
        columns["terminateds"] = spread(episodes.terminated, lasts)
        columns["truncateds"] = spread(True, (lasts - dropped)[~episodes.terminated]) & (columns["kind"] == STEP)
        if policy.use_prev_action:
            columns["prev_actions"] = spread(columns["actions"][own].reshape(len(own), -1).astype(np.float32), own + 1)
        if policy.use_prev_reward:
            columns["prev_rewards"] = spread(episodes.columns["rewards"], own + 1)
        states = [columns.pop(name) for name in sorted(columns) if name.startswith("state_in_")]
        if policy.memory is not None:
            columns["state_in"] = self._initial_states(policy.memory.state_size, states)
        self.columns = Batch(tree_map(torch.from_numpy, columns))
        self.steps, self.blind_steps = np.flatnonzero(columns["kind"] == STEP), lasts[~episodes.has_final_obs]

    def _initial_states(self, width: int, recorded: list[np.ndarray]) -> np.ndarray:
        if not self._recorded_states:
            return np.zeros((self.size, width), np.float32)
        parts = [part.reshape(self.size, -1).astype(np.float32) for part in recorded]
        if (found := sum(part.shape[1] for part in parts)) != width:
            raise DataError(
                f"recorded_states needs columns state_in_0, … with {width} numbers a step, as the policy's memory "
                f"has, but the data has {found}. Leave recorded_states out, and the states are worked out."
            )
        return np.concatenate(parts, 1)

    def starts(self, length: int, phase: int = 0) -> np.ndarray:
        """The first slots of sequences of `length` that hold every step once. `phase` shifts their edges."""
        return np.unique((self.steps + phase) // length) * length - phase if length > 1 else self.steps

    def rows(self, slots: np.ndarray) -> Batch:
        """Single steps, with their `new_` columns, whether or not the policy has memory."""
        batch = self.gather(torch.from_numpy(slots), Window(gamma=1.0))
        del batch["discounts"]
        return batch

    def rollout(self) -> Batch:
        """Every step, as the `[time, 1]` columns of one environment."""
        return self.rows(self.steps).map(lambda column: column.unsqueeze(1))

    def with_rollout(self, rollout: Batch) -> Self:
        """A copy of this table that has the columns of a postprocessed `rollout`."""
        self._check_added_columns(rollout)
        table, slots = copy.copy(self), torch.from_numpy(self.steps)
        table.columns = Batch(self.columns)
        rows = rollout.map(lambda leaf: leaf[:, 0].to("cpu", torch.float32 if leaf.is_floating_point() else None))
        valid = rows.pop("valid")

        def rewritten(column: Tensor, now: Tensor, then: Tensor) -> Tensor:
            return column.index_copy(0, slots + 1, then).index_copy_(0, slots, now)

        for name in [name for name in INPUTS if name in self.columns and name in rows]:
            now, then = rows.pop(name), rows.pop(f"new_{name}")
            if name == "obs" and self.frames > 1:
                now, then = tree_map(lambda leaf: leaf[:, -1], (now, then))
            table.columns[name] = tree_map(rewritten, self.columns[name], now, then)
            if not are_equal(tree_map(itemgetter(slots + 1), table.columns[name]), then):
                self._check_can_store_apart(name, in_sequences="state_in" in self.columns)
                rows[f"new_{name}"] = then
        table.columns |= rows.map(lambda leaf: leaf.new_zeros(self.size, *leaf.shape[1:]).index_copy_(0, slots, leaf))
        table.columns["kind"] = self.columns["kind"].index_fill(0, slots[~valid], NO_STEP)
        return table

    def remember(self, policy: Policy, limit: int = MAX_REMEMBERED_STEPS) -> None:
        """Give each step the state that the policy's memory, with its current weights, has before it.

        Episodes are cut into pieces of at most `limit` steps, which each start afresh and are all run together.
        """
        if self._recorded_states:  # only the states after the episodes' last steps are missing
            self._step_memory(policy, self._firsts + self._lengths - 1)
            return
        pieces = -(-self._lengths // limit)
        offsets = (np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)) * limit
        slots, left = np.repeat(self._firsts, pieces) + offsets, np.repeat(self._lengths, pieces) - offsets
        for time in range(min(int(left.max()), limit)):
            slots, left = slots[left > time], left[left > time]
            self._step_memory(policy, slots + time)

    def _step_memory(self, policy: Policy, slots: np.ndarray) -> None:
        def next_states(rows: Batch) -> Tensor:
            rows = on_device(policy, rows)
            _, states = policy.features(rows["obs"], **{name: rows[name] for name in CONTEXT if name in rows})
            assert states is not None
            return states

        index = torch.from_numpy(slots)
        inputs = Batch({name: self.read(name, index) for name in INPUTS if name in self.columns})
        self.columns["state_in"][index + 1] = in_passes(next_states, inputs).float().cpu()
