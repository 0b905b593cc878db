"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.arguments import flag, number
from rlpolicy.batch import Batch
from rlpolicy.distributions.gaussian import SquashedGaussian
from rlpolicy.functional.losses import masked_mean
from rlpolicy.networks.critics import polyak_update
from rlpolicy.networks.layers import hidden_layers, orthogonal
from rlpolicy.policy.off_policy import TwinCriticPolicy
from rlpolicy.schedules import Scheduled


class SAC(TwinCriticPolicy):
    """Soft actor-critic, for bounded continuous actions. It takes the options of `Policy` too.

    Args:
        gamma: The discount.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]].
        tau: The share of the way that the target critics move at each update.
        alpha: The first temperature, which weighs entropy against reward.
        learn_alpha: Adapt the temperature, to bring the entropy to target_entropy.
        target_entropy: In nats, with actions between -1 and 1. Null means minus the number of dimensions.
        hidden_sizes: The hidden layers of the actor and of each critic.
        activation: tanh, relu, elu or silu.
        grad_clip: The largest gradient norm of the actor, of the critics and of the temperature. Null turns it off.
    """

    distribution: SquashedGaussian
    backup_entropy: bool | None = True  # the critics value the entropy to come, beside the rewards

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        lr: Scheduled = 3e-4,
        tau: float = 0.005,
        alpha: float = 1.0,
        learn_alpha: bool = True,
        target_entropy: float | None = None,
        hidden_sizes: Sequence[int] | None = (256, 256),
        activation: str = "relu",
        grad_clip: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.tau, self.learn_alpha = number("tau", tau, 1e-9, 1), flag("learn_alpha", learn_alpha)
        self.target_entropy = None if target_entropy is None else number("target_entropy", target_entropy)
        super().__init__(
            gamma=gamma, lr=lr, hidden_sizes=hidden_sizes, activation=activation, grad_clip=grad_clip, **kwargs
        )
        self.alpha = number("alpha", alpha, 1e-30)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(self.alpha)))

    def build(self) -> None:
        self.distribution = SquashedGaussian(len(self.action_columns))
        self.replay_noise_size = 2 * len(self.action_columns)
        super().build()

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        head = orthogonal(nn.Linear([in_features, *sizes][-1], self.distribution.input_size), gain=0.01)
        nn.init.constant_(head.bias[self.distribution.means :], self.log_std_init)
        return nn.Sequential(*hidden_layers(in_features, sizes, self.layer_style), head)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return super().parameter_groups() | {"alpha": [self.log_alpha]}

    @property
    def reads_inner_steps(self) -> bool:  # type: ignore[override]
        """The entropy at the steps inside an n-step window is part of the target."""
        return bool(self.backup_entropy)

    def critic_targets(self, batch: Batch, alpha: Tensor | float, noise: Tensor) -> Tensor:
        """The n-step soft return. Each step after the first earns the current policy's entropy there, times `alpha`."""
        next_actions, next_logp = self.distribution(self(batch["new_obs"])).sample(noise)
        next_values = self.next_value(batch, next_actions)
        if not self.backup_entropy:
            return batch["rewards"] + batch["discounts"] * next_values
        targets = batch["rewards"] + batch["discounts"] * (next_values - alpha * next_logp)
        if "inner_obs" not in batch:
            return targets
        discounts = batch["inner_discounts"]
        inputs = self(tree_map(lambda leaf: leaf.flatten(0, 1), batch["inner_obs"])).unflatten(0, discounts.shape)
        inner_logp = self.distribution(inputs).sample(noise.unsqueeze(1))[1]  # a shared draw leaves the mean as it is
        return targets - alpha * (discounts * inner_logp).sum(1)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        valid, (noise, next_noise) = batch["valid"], batch["noise"].chunk(2, -1)
        alpha = self.log_alpha.detach().exp() if self.learn_alpha else self.alpha
        with torch.no_grad():
            targets = self.critic_targets(batch, alpha, next_noise)
        features = self.critics.encoder(batch["obs"])
        critic = self.critic_loss(batch, features, targets)

        actions, logp = self.distribution(self(batch["obs"])).sample(noise)
        value = torch.minimum(self.critics.frozen(features, actions, 0), self.critics.frozen(features, actions, 1))
        actor_loss = masked_mean(alpha * logp - value, valid)

        entropy = -masked_mean(logp.detach(), valid)
        wanted = -actions.shape[-1] if self.target_entropy is None else self.target_entropy
        alpha_loss = self.log_alpha * (entropy - wanted) * self.learn_alpha
        loss = critic["critic_loss"] + actor_loss + alpha_loss
        return {"loss": loss, **critic, "actor_loss": actor_loss, "entropy": entropy, "alpha": alpha + 0 * entropy}

    def after_update(self) -> None:
        polyak_update(self.target_critics, self.critics, self.tau)
