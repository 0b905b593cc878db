"""The networks between an observation and an action distribution, as plain `nn.Module`s."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.batch import Batch, network_inputs
from rlpolicy.errors import ConfigError
from rlpolicy.networks.critics import polyak_update, target_of
from rlpolicy.networks.memory import ColumnFeatures, Memory
from rlpolicy.policy.history import History as History

ACTING_MODULES = ("encoder", "action_features", "memory", "actor")
"""The names of a model's networks, which are the same in a policy."""

Head = Callable[[Tensor], Tensor]
"""From features to the distribution's inputs."""


class Networks(Protocol):
    """What a `Model` and a `Policy` both have."""

    encoder: nn.Module
    action_features: ColumnFeatures | None
    memory: Memory | None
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
    history, features = networks.history, encoded(networks.encoder, obs, resets)
    if history.is_empty:
        return features, None
    if history.action_columns and networks.action_features is not None:
        features = torch.cat([features, networks.action_features(prev_actions)], -1)
    if history.uses_reward and prev_rewards is not None:
        squeezed = prev_rewards.sign() * (prev_rewards.abs() + 1).log()  # keeps rewards of any size in range
        features = torch.cat([features, squeezed.unsqueeze(-1)], -1)
    if agent_ids is not None:
        features = torch.cat([features, encoded_ids(agent_ids, history).to(features.dtype)], -1)
    if networks.memory is None:
        return features, None
    if state_in is None:
        raise ConfigError("A recurrent policy needs its state. In a loss, call action_distribution(batch).")
    output, state_out = networks.memory(features, state_in, resets)
    return torch.cat([features, output], -1), state_out


def encoded(encoder: nn.Module, obs: Any, resets: Tensor | None) -> Tensor:
    """An encoder's features of `[row]` observations, or with `resets`, of `[time, sequence]` ones."""
    if resets is None:
        return encoder(obs)
    return encoder(tree_map(lambda leaf: leaf.flatten(0, 1), obs)).unflatten(0, resets.shape)


def one_hot_ids(agent_ids: Tensor, agents: int) -> Tensor:
    """`[..., agents]` flags, true at each row's own agent."""
    return agent_ids.unsqueeze(-1) == torch.arange(agents, device=agent_ids.device)


def encoded_ids(agent_ids: Tensor, history: History) -> Tensor:
    """`[..., flag]`: which agent each row is, as the actor sees it."""
    if not history.id_digits:
        return one_hot_ids(agent_ids, history.agents)
    return agent_ids.unsqueeze(-1) // 2 ** torch.arange(history.id_digits, device=agent_ids.device) % 2 == 1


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
