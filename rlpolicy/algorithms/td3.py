"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.arguments import count, number
from rlpolicy.batch import Batch
from rlpolicy.functional.losses import masked_mean
from rlpolicy.networks.critics import polyak_update
from rlpolicy.networks.layers import GaussianHead, hidden_layers, linear
from rlpolicy.policy.model import target_model
from rlpolicy.policy.off_policy import TwinCriticPolicy
from rlpolicy.policy.unroll import Unroll
from rlpolicy.schedules import Scheduled


class TD3(TwinCriticPolicy):
    """Twin delayed DDPG, for bounded continuous actions. It takes the options of `Policy` too.

    Args:
        gamma: The discount.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]].
        tau: The share of the way that the target networks move at each of the actor's updates.
        policy_delay: The critics' updates for each of the actor's.
        target_noise: The deviation of the noise on a target's action, in units of half the action's range.
        target_noise_clip: The limit of that noise.
        exploration: gaussian_noise, ornstein_uhlenbeck, random or parameter_noise; with options, as
            {type: gaussian_noise, std: 0.2}.
        hidden_sizes: The hidden layers of the actor and of each critic.
        activation: tanh, relu, elu or silu.
        grad_clip: The largest gradient norm of the actor and of the critics. Null turns it off.
    """

    updates_since_actor: Tensor
    has_own_distribution = False
    usual_exploration = "gaussian_noise"

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        lr: Scheduled = 1e-3,
        tau: float = 0.005,
        policy_delay: int = 2,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        exploration: str | dict = "gaussian_noise",
        hidden_sizes: Sequence[int] | None = (256, 256),
        activation: str = "relu",
        grad_clip: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            gamma=gamma,
            lr=lr,
            exploration=exploration,
            hidden_sizes=hidden_sizes,
            activation=activation,
            grad_clip=grad_clip,
            **kwargs,
        )
        self.tau, self.policy_delay = number("tau", tau, 1e-9, 1), count("policy_delay", policy_delay)
        self.target_noise = number("target_noise", target_noise, 0)
        self.target_noise_clip = number("target_noise_clip", target_noise_clip, 0)
        self.register_buffer("updates_since_actor", torch.zeros((), dtype=torch.int64))

    def build(self) -> None:
        self.replay_noise_size = len(self.action_columns)
        super().build()
        self.target = target_model(self)

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        """The action, and then a fixed log deviation, which most explorations replace with their own."""
        action = nn.Sequential(linear([in_features, *sizes][-1], self.replay_noise_size, gain=0.01), nn.Tanh())
        head = GaussianHead(action, torch.full((self.replay_noise_size,), self.log_std_init))
        head.log_std.requires_grad_(False)
        return nn.Sequential(*hidden_layers(in_features, sizes, self.layer_style), head)

    def actor_loss(self, batch: Batch, actions: Tensor, values: Tensor) -> dict[str, Tensor]:
        """The actor's term under `actor_loss`, and any statistics, from its actions and the first critic's values."""
        return {"actor_loss": -masked_mean(values, batch["valid"])}

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        with torch.no_grad():
            noise = (self.target_noise * batch["noise"]).clamp(-self.target_noise_clip, self.target_noise_clip)
            next_actions = self.distribution.greedy(self.target.actor(Unroll(self.target, batch).next()))
            next_values = self.next_value(batch, (next_actions + noise).clamp(-1, 1))
            targets = batch["rewards"] + batch["discounts"] * next_values
        features = self.critics.unroll(batch).now()
        critic = self.critic_loss(batch, features, targets)

        actions = self.distribution.greedy(self.actor(Unroll(self, batch).now()))
        actor = self.actor_loss(batch, actions, self.critics.frozen(features, actions, 0))
        self.set_group_active("actor", self.updates_since_actor + 1 >= self.policy_delay)
        return {"loss": critic["critic_loss"] + actor["actor_loss"], **critic, **actor}

    def after_update(self) -> None:
        is_due = self.updates_since_actor + 1 >= self.policy_delay
        self.updates_since_actor.copy_(torch.where(is_due, 0, self.updates_since_actor + 1))
        self.target.polyak_update(self, self.tau, is_due)
        polyak_update(self.target_critics, self.critics, self.tau, is_due)
