"""The networks between an observation and an action distribution, as plain `nn.Module`s."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from rlpolicy.batch import Batch, network_inputs
from rlpolicy.errors import ConfigError
from rlpolicy.networks.critics import polyak_update, target_of
from rlpolicy.networks.memory import ColumnFeatures, Memory

ACTING_MODULES = ("encoder", "action_features", "memory", "actor")
"""The names of a model's networks, which are the same in a policy."""

Head = Callable[[Tensor], Tensor]
"""From features to the distribution's inputs."""


@dataclass(frozen=True)
class History:
    """The layout of the state that a policy carries from step to step.

    The state is a list of `[row, ...]` tensors, all zero when an episode starts. In order: `h`, and `c` for an LSTM;
    the previous action; each observation leaf's frames, and whether there are any yet. The methods are pure tensor
    code, so an export holds them too.

    Attributes:
        memory: The size of each memory tensor.
        action_columns: The previous action's size; 0 if it is not used.
        uses_reward: Whether the networks see the previous reward.
        frames: How many observations are stacked.
        agents: How many agents the networks tell apart by an id; 0 if they get none.
    """

    memory: tuple[int, ...]
    action_columns: int
    uses_reward: bool
    frames: int
    agents: int = 0

    @property
    def is_empty(self) -> bool:
        """Whether the policy sees nothing but the observation."""
        return not (self.memory or self.action_columns or self.uses_reward or self.frames > 1 or self.agents)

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
        if self.agents:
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


class Networks(Protocol):
    """What a `Model` and a `Policy` both have."""

    encoder: nn.Module
    action_features: ColumnFeatures | None
    memory: Memory | None
    actor: nn.Module
    history: History

    def features(self, obs: Any, **context: Any) -> tuple[Tensor, Tensor | None]:
        """`compute_features` of these networks."""


def compute_features(
    networks: Networks,
    obs: Any,
    state_in: Tensor | None = None,
    prev_actions: Tensor | None = None,
    prev_rewards: Tensor | None = None,
    resets: Tensor | None = None,
    agent_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """What the actor and the critic read, and the memory's new state. Acting and every loss go through this.

    The inputs are `[row, ...]`, or `[time, sequence, ...]` if `resets` is given.
    """
    history = networks.history
    if resets is None:
        features = networks.encoder(obs)
    else:
        features = networks.encoder(tree_map(lambda leaf: leaf.flatten(0, 1), obs)).unflatten(0, resets.shape)
    if history.is_empty:
        return features, None
    if history.action_columns and networks.action_features is not None:
        features = torch.cat([features, networks.action_features(prev_actions)], -1)
    if history.uses_reward and prev_rewards is not None:
        squeezed = prev_rewards.sign() * (prev_rewards.abs() + 1).log()  # keeps rewards of any size in range
        features = torch.cat([features, squeezed.unsqueeze(-1)], -1)
    if agent_ids is not None:
        features = torch.cat([features, one_hot_ids(agent_ids, history.agents).to(features.dtype)], -1)
    if networks.memory is None:
        return features, None
    if state_in is None:
        raise ConfigError("A recurrent policy needs its state. In a loss, call action_distribution(batch).")
    output, state_out = networks.memory(features, state_in, resets)
    return torch.cat([features, output], -1), state_out


def one_hot_ids(agent_ids: Tensor, agents: int) -> Tensor:
    """`[..., agents]` flags, true at each row's own agent."""
    return agent_ids.unsqueeze(-1) == torch.arange(agents, device=agent_ids.device)


def warmed_up(networks: Networks, steps: Mapping[str, Any], burn_in: Batch | None) -> Mapping[str, Any]:
    """`steps`, starting from the state that the memory has after `burn_in`, if there is one."""
    if burn_in is None:
        return steps
    with torch.no_grad():
        obs, context = network_inputs(burn_in)
        state = networks.features(obs, **context)[1]
    assert state is not None
    return {**steps, "state_in": state.unsqueeze(0)}


class Model(nn.Module):
    """A policy's encoder, memory and actor. It shares them with the policy; `copy.deepcopy` gives weights of its own.

    Args:
        networks: The policy, or another model.
        critic: From features to `[row, 1]` values in the reward's own units, if they are wanted.
    """

    def __init__(self, networks: Networks, critic: nn.Module | None = None) -> None:
        super().__init__()
        self.encoder, self.action_features = networks.encoder, networks.action_features
        self.memory = networks.memory
        self.actor: Any = getattr(networks, "actor", None)  # a policy that overrides `forward` need not have one
        self.critic = critic
        self.history = networks.history

    def features(self, obs: Any, **context: Any) -> tuple[Tensor, Tensor | None]:
        """What the actor reads, and the memory's new state."""
        return compute_features(self, obs, **context)

    def step(self, inputs: Mapping[str, Any], head: Head | None = None) -> tuple[Tensor, Tensor | None]:
        """The distribution's inputs and the memory's new state. `head` stands in for the actor."""
        obs, context = network_inputs(inputs)
        features, state_out = self.features(obs, **context)
        return (self.actor if head is None else head)(features), state_out

    def polyak_update(self, source: Networks, tau: float = 1.0, when: Tensor | None = None) -> None:
        """Move the weights a share `tau` of the way to those of `source`, if `when` holds."""
        for name in ACTING_MODULES:
            if getattr(self, name) is not None:
                polyak_update(getattr(self, name), getattr(source, name), tau, when)


class OverriddenModel(Model):
    """The model of a policy that overrides `forward` or `features`. It calls the policy's `acting_step`."""

    def __init__(self, networks: Networks, step: Callable[..., tuple[Tensor, Tensor | None]]) -> None:
        super().__init__(networks)
        self._step = step

    def step(self, inputs: Mapping[str, Any], head: Head | None = None) -> tuple[Tensor, Tensor | None]:
        return self._step(inputs, head)


def target_model(networks: Networks) -> Model:
    """A frozen copy of a policy's model."""
    return target_of(Model(networks))
