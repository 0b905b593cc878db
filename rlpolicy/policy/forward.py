"""Running a policy's networks: from observations to features, distributions and values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.batch import MASK, network_inputs
from rlpolicy.distributions.base import Distribution, Family
from rlpolicy.errors import ConfigError
from rlpolicy.networks.memory import ColumnFeatures, Memory
from rlpolicy.networks.mirror import is_altered
from rlpolicy.networks.normalizers import RewardScale
from rlpolicy.policy.history import History

ACTING_MODULES = ("encoder", "action_features", "memory", "actor")
"""What lies between an observation and the distribution's inputs."""


class ForwardModule(LightningModule):
    """Acting and the loss both go through these methods. `NetworkModule` builds what they run."""

    encoder: nn.Module
    memory: Memory | None
    actor: nn.Module
    critic: nn.Module | None
    distribution: Family
    reward_scale: RewardScale
    history: History
    action_features: ColumnFeatures
    use_prev_action: bool
    use_prev_reward: bool
    team_agents: Sequence[str] = ()  # the agents that the networks tell apart, if they do

    def features(
        self,
        obs: Any,
        state_in: Tensor | None = None,
        prev_actions: Tensor | None = None,
        prev_rewards: Tensor | None = None,
        resets: Tensor | None = None,
        agent_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """What the actor and critic read, and the memory's new state. `resets` marks `[time, sequence]` inputs."""
        if resets is None:
            features = self.encoder(obs)
        else:
            features = self.encoder(tree_map(lambda leaf: leaf.flatten(0, 1), obs)).unflatten(0, resets.shape)
        if self.history.is_empty:
            return features, None
        if self.use_prev_action:
            features = torch.cat([features, self.action_features(prev_actions)], -1)
        if self.use_prev_reward and prev_rewards is not None:  # a logarithm keeps rewards of any size in range
            features = torch.cat([features, (prev_rewards.sign() * (prev_rewards.abs() + 1).log()).unsqueeze(-1)], -1)
        if agent_ids is not None:
            features = torch.cat([features, self.id_features(agent_ids)], -1)
        if self.memory is None:
            return features, None
        if state_in is None:
            raise ConfigError("A recurrent policy needs its state. In a loss, call action_distribution(batch).")
        output, state_out = self.memory(features, state_in, resets)
        return torch.cat([features, output], -1), state_out

    def id_features(self, agent_ids: Tensor) -> Tensor:
        """One feature for each agent of the team, which is 1 for a row's own."""
        places = torch.arange(len(self.team_agents), device=agent_ids.device)
        return (agent_ids.unsqueeze(-1) == places).to(self.reward_scale.scale.dtype)

    def forward(self, obs: Any, **context: Any) -> Tensor:
        """The distribution's inputs for stored observations. `context` is as for `features`."""
        return self.actor(self.features(obs, **context)[0])

    def value(self, obs: Any, **context: Any) -> Tensor:
        """The critic's value of each row, in the reward's own units."""
        return self._value_of(self.features(obs, **context)[0])

    def _value_of(self, features: Tensor) -> Tensor:
        if self.critic is None:
            raise ConfigError(f"{type(self).__name__} has no critic.")
        return self.reward_scale(self.critic(features)).squeeze(-1)

    def action_distribution(self, batch: Mapping[str, Any]) -> Distribution:
        """The current distribution of a batch's actions, under its masks and with its memory."""
        obs, context = network_inputs(batch)
        return self.distribution(self(obs, **context), batch.get(MASK), batch.get("actions"))

    def distribution_and_value(self, batch: Mapping[str, Any]) -> tuple[Distribution, Tensor]:
        """`action_distribution` and `value`, in one pass through the encoder unless one is overridden."""
        obs, context = network_inputs(batch)
        if not self.is_plain():
            return self.action_distribution(batch), self.value(obs, **context)
        features = self.features(obs, **context)[0]
        return self.distribution(self.actor(features), batch.get(MASK), batch.get("actions")), self._value_of(features)

    def step(self, inputs: Mapping[str, Any], actor: Any = None) -> tuple[Tensor, Tensor | None]:
        """The distribution's inputs and the memory's new state; `actor` may stand in for the policy's own."""
        obs, context = network_inputs(inputs)
        if self.is_plain():
            features, state_out = self.features(obs, **context)
            return (self.actor if actor is None else actor)(features), state_out
        return self(obs, **context), None if self.memory is None else self.features(obs, **context)[1]

    def is_plain(self) -> bool:
        """Whether `forward` and `value` are just the modules, one after another."""
        cls = type(self)
        return cls.forward is ForwardModule.forward and cls.value is ForwardModule.value and not is_altered(self)

    def train(self, mode: bool = True) -> Self:
        """Target networks stay in evaluation mode, so that dropout and batch statistics leave targets alone."""
        super().train(mode)
        for module in self.modules():
            if "_is_target" in vars(module):
                module.eval()
        return self

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Evaluation mode without gradients; afterwards each module has the mode that it had."""
        training = [module for module in self.modules() if module.training]
        for module in training:
            module.__dict__["training"] = False  # Module.__setattr__ is slow enough to show in a rollout
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.__dict__["training"] = True
