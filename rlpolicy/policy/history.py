"""The state that a policy carries from step to step."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rlpolicy.columns import leaves, map_leaves

Array: TypeAlias = Any
"""A numpy array or a tensor."""


@dataclass(frozen=True)
class History:
    """The layout of that state.

    The state is a list of `[row, ...]` arrays, all zero when an episode starts. In order: `h`, and `c` for an LSTM;
    the previous action; each observation leaf's frames, and whether there are any yet. The methods are pure, and take
    numpy arrays or tensors, so an actor and an export share them.

    Attributes:
        memory: The size of each memory tensor.
        action_columns: The previous action's size; 0 if it is not used.
        uses_reward: Whether the networks see the previous reward.
        frames: How many observations are stacked.
        agents: How many agents the networks tell apart by an id; 0 if they get none.
        id_digits: How many binary digits an id is given as; 0 if it is one-hot.
    """

    memory: tuple[int, ...]
    action_columns: int
    uses_reward: bool
    frames: int
    agents: int = 0
    id_digits: int = 0

    @property
    def is_empty(self) -> bool:
        """Whether the policy sees nothing but the observation."""
        return not (self.memory or self.action_columns or self.uses_reward or self.frames > 1 or self.agents)

    def initial(self, obs: Any) -> list[Array]:
        """The state for a batch of first observations."""
        first = leaves(obs)[0]
        float32 = _library(first).float32
        state = [_zeros(first, (size,), float32) for size in (*self.memory, self.action_columns) if size]
        if self.frames > 1:
            state += [_zeros(leaf, (self.frames - 1, *leaf.shape[1:]), leaf.dtype) for leaf in leaves(obs)]
            state.append(_zeros(first, (), bool))
        return state

    def recall(
        self, obs: Any, state: list[Array], prev_rewards: Array | None, agent_ids: Array | None = None
    ) -> dict[str, Any]:
        """What the networks take for this step, under the names of a batch's columns."""
        inputs = {"obs": obs}
        if self.memory:
            inputs["state_in"] = joined(state[: len(self.memory)], -1)
        if self.action_columns:
            inputs["prev_actions"] = state[len(self.memory)]
        if self.uses_reward:
            inputs["prev_rewards"] = prev_rewards
        if self.agents:
            inputs["agent_ids"] = agent_ids
        if self.frames > 1:
            earlier = iter(state[-len(leaves(obs)) - 1 : -1])
            inputs["obs"] = map_leaves(lambda leaf: _stacked(next(earlier), leaf, state[-1]), obs)
        return inputs

    def remember(self, inputs: dict[str, Any], state_out: Array | None, sent: Array | None) -> list[Array]:
        """The state after a step, from its inputs, the memory's new state and the action as it was sent."""
        state = []
        if state_out is not None:
            state += [state_out[..., index * size : (index + 1) * size] for index, size in enumerate(self.memory)]
        if sent is not None:
            state.append(sent)
        if self.frames > 1:
            state += [leaf[:, 1:] for leaf in leaves(inputs["obs"])]
            state.append(~_zeros(state[-1], (), bool))
        return state

    @staticmethod
    def next_frames(stacked: Any, new_obs: Any) -> Any:
        """The `[time, env, frame]` stacks that follow `stacked`."""
        return map_leaves(lambda old, new: joined([old[:, :, 1:], new[:, :, None]], 2), stacked, new_obs)


def _stacked(earlier: Array, leaf: Array, has_started: Array) -> Array:
    """The earlier frames and then `leaf`. An episode's first observation stands in for those before it."""
    started, newest = has_started.reshape(-1, *[1] * leaf.ndim), leaf[:, None]
    if leaf.dtype == started.dtype:  # ONNX Runtime has no `where` for booleans
        return joined([(started & earlier) | (~started & newest), newest], 1)
    return joined([_library(leaf).where(started, earlier, newest), newest], 1)


def _library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def joined(parts: Sequence[Array], axis: int) -> Array:
    """Arrays or tensors, end to end along an axis."""
    return np.concatenate(parts, axis) if isinstance(parts[0], np.ndarray) else _library(parts[0]).cat(parts, axis)


def _zeros(rows: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros of this shape for each of the `rows`, in their library and on their device."""
    shape = rows.shape[0], *shape
    return np.zeros(shape, dtype) if isinstance(rows, np.ndarray) else rows.new_zeros(shape, dtype=dtype)
