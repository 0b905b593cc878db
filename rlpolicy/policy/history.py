"""The state that a policy carries from step to step: memory, the previous action, and stacked frames."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten


@dataclass(frozen=True)
class History:
    """The layout of that state, as a list of `[row, ...]` tensors that are all zero when an episode starts.

    In order: `h`, and `c` for an LSTM; the previous action; each observation leaf's frames, and whether
    there are any yet. The methods are pure tensor code, so an export holds them too.

    Attributes:
        memory: The size of each memory tensor.
        action_columns: The previous action's size; 0 if it is not used.
        frames: How many observations are stacked.
        uses_id: Whether the networks are told which agent they play.
    """

    memory: tuple[int, ...]
    action_columns: int
    uses_reward: bool
    frames: int
    uses_id: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether the policy sees nothing but the observation."""
        return not (self.memory or self.action_columns or self.uses_reward or self.frames > 1 or self.uses_id)

    def initial(self, obs: Any) -> list[Tensor]:
        """The state for a batch of first observations."""
        leaves = tree_leaves(obs)
        rows = len(leaves[0])
        state = [torch.zeros(rows, size, dtype=torch.float32) for size in (*self.memory, self.action_columns) if size]
        if self.frames > 1:
            state += [leaf.new_zeros(rows, self.frames - 1, *leaf.shape[1:]) for leaf in leaves]
            state.append(torch.zeros(rows, dtype=torch.bool))
        return state

    def recall(
        self, obs: Any, state: list[Tensor], prev_rewards: Tensor | None, agent_ids: Tensor | None = None
    ) -> dict[str, Any]:
        """What the networks take for this step, under the names of a batch's columns."""
        inputs = {"obs": obs}
        if self.memory:
            inputs["state_in"] = torch.cat(state[: len(self.memory)], -1)
        if self.action_columns:
            inputs["prev_actions"] = state[len(self.memory)]
        if self.uses_reward:
            inputs["prev_rewards"] = prev_rewards
        if self.uses_id:
            inputs["agent_ids"] = agent_ids
        if self.frames > 1:
            leaves, structure = tree_flatten(obs)
            stacks = []
            for leaf, earlier in zip(leaves, state[-len(leaves) - 1 : -1], strict=True):
                started, newest = state[-1].reshape(-1, *[1] * leaf.dim()), leaf.unsqueeze(1)
                # An episode's first observation stands in for those before it.
                if leaf.dtype == torch.bool:  # ONNX Runtime has no `where` for booleans
                    stacks.append(torch.cat([(started & earlier) | (~started & newest), newest], 1))
                else:
                    stacks.append(torch.cat([torch.where(started, earlier, newest), newest], 1))
            inputs["obs"] = tree_unflatten(stacks, structure)
        return inputs

    def remember(self, inputs: dict[str, Any], state_out: Tensor | None, sent: Tensor | None) -> list[Tensor]:
        """The state after a step, from its inputs, the memory's new state and the action as it was sent."""
        state = [] if state_out is None else list(state_out.split(self.memory[0], -1))
        if sent is not None:
            state.append(sent)
        if self.frames > 1:
            state += [leaf[:, 1:] for leaf in tree_leaves(inputs["obs"])]
            state.append(torch.ones(state[-1].shape[0], dtype=torch.bool))
        return state

    @staticmethod
    def next_frames(stacked: Any, new_obs: Any) -> Any:
        """The `[time, env, frame]` stacks that follow `stacked`."""
        return tree_map(lambda old, new: torch.cat([old[:, :, 1:], new.unsqueeze(2)], 2), stacked, new_obs)
