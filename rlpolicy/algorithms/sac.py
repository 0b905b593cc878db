"""Soft actor-critic with a learned temperature (Haarnoja et al., 2018; for Discrete actions, Christodoulou, 2019)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.arguments import flag, number
from rlpolicy.batch import MASK, Batch
from rlpolicy.distributions.gaussian import SquashedGaussian
from rlpolicy.errors import ConfigError
from rlpolicy.functional.losses import masked_mean
from rlpolicy.networks.critics import polyak_update
from rlpolicy.networks.layers import hidden_layers, linear
from rlpolicy.policy.critics import Critics, DiscreteCritics
from rlpolicy.policy.defaults import falling_from, first_rate
from rlpolicy.policy.off_policy import TwinCriticPolicy, never_empty
from rlpolicy.policy.unroll import Unroll, next_mask
from rlpolicy.schedules import Scheduled

_DISCRETE_ENTROPY_SHARE = 0.89


class SAC(TwinCriticPolicy):
    """Soft actor-critic, for bounded continuous or Discrete actions. It takes the options of `Policy` too.

    Args:
        gamma: The discount.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]]. Null means
            3e-4; for continuous actions in a long run, a rate that falls to 0 from 1e-3 or less. A long run begins
            with over 20,000 total_steps, and with neither lr nor the data's minibatch_size.
        tau: The share of the way that the target critics move at each update. Null means 0.005; for continuous
            actions in a long run, twenty times the first rate.
        alpha: The first temperature, which weighs entropy against reward.
        learn_alpha: Adapt the temperature, to bring the entropy to target_entropy.
        target_entropy: In nats, with actions between -1 and 1. Null means minus the number of dimensions, or
            for Discrete actions 0.89 of the most that the legal ones allow.
        hidden_sizes: The hidden layers of the actor and of each critic.
        activation: tanh, relu, elu or silu.
        grad_clip: The largest gradient norm of the actor, of the critics and of the temperature. Null turns it off.
    """

    distribution: Any  # a SquashedGaussian, or a Categorical
    takes_discrete_actions = True
    is_discrete = False
    backup_entropy: bool | None = True  # the critics value the entropy to come, beside the rewards

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        lr: Scheduled | None = None,
        tau: float | None = None,
        alpha: float = 1.0,
        learn_alpha: bool = True,
        target_entropy: float | None = None,
        hidden_sizes: Sequence[int] | None = (256, 256),
        activation: str = "relu",
        grad_clip: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.tau = number("tau", self.given_or("tau", tau, 0.005), 1e-9, 1)
        self.learn_alpha, rate = flag("learn_alpha", learn_alpha), self.given_or("lr", lr, 3e-4)
        self.target_entropy = None if target_entropy is None else number("target_entropy", target_entropy)
        super().__init__(
            gamma=gamma, lr=rate, hidden_sizes=hidden_sizes, activation=activation, grad_clip=grad_clip, **kwargs
        )
        self.alpha = number("alpha", alpha, 1e-30)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(self.alpha)))

    def build(self) -> None:
        self.is_discrete = self.action_codec.kind == "category"
        if not self.is_discrete:
            self.distribution = SquashedGaussian(len(self.action_columns))
            self.replay_noise_size = 2 * len(self.action_columns)
        elif self.target_entropy is not None and not 0 < self.target_entropy < math.log(self.distribution.logits):
            raise ConfigError(
                f"target_entropy is {self.target_entropy}, but the entropy of {self.action_space} lies between 0 and "
                f"{math.log(self.distribution.logits):.3g}. Choose a value in between, or null."
            )
        super().build()

    def long_run_defaults(self, total_steps: int) -> dict[str, Any]:
        if self.is_discrete:  # a higher rate only made its temperature grow faster
            return {}
        rate = first_rate(total_steps)
        return {"lr": falling_from(rate), "tau": 20 * rate, "data.rollout_steps": 16}

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        head = linear([in_features, *sizes][-1], self.distribution.input_size, gain=0.01)
        if not self.is_discrete:
            nn.init.constant_(head.bias[self.distribution.means :], self.log_std_init)
        return nn.Sequential(*hidden_layers(in_features, sizes, self.layer_style), head)

    def default_critics(self, encoder: nn.Module, width: int, sizes: Sequence[int]) -> Critics:
        if self.is_discrete:
            return DiscreteCritics(self, encoder, width, sizes, self.layer_style, 0, self.distribution.logits)
        return super().default_critics(encoder, width, sizes)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        return super().parameter_groups() | {"alpha": [self.log_alpha]}

    @property
    def reads_inner_steps(self) -> bool:  # type: ignore[override]
        """The entropy at the steps inside an n-step window is part of the target."""
        return bool(self.backup_entropy)

    def choose(self, features: Tensor, mask: Tensor | None, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A sampled action and its `−log π`; for Discrete actions, each one's probability and the exact entropy."""
        distribution = self.distribution(self.actor(features), never_empty(mask))
        if self.is_discrete:
            return distribution.log_probs.exp(), distribution.entropy()
        actions, logp = distribution.sample(noise)
        return actions, -logp

    def critic_targets(self, batch: Batch, actor: Unroll, alpha: Tensor | float, noise: Tensor) -> Tensor:
        """The n-step soft return. Each step after the first earns the current policy's entropy there, times `alpha`."""
        next_actions, next_entropy = self.choose(actor.next(), next_mask(batch), noise)
        rewards = batch["rewards"]
        if self.backup_entropy:
            rewards = rewards + alpha * batch["discounts"] * next_entropy
            if (inner := actor.inner(self.gamma)) is not None:
                features, masks, discounts = inner  # they share one draw of noise, which leaves the mean as it is
                rewards = rewards + alpha * (discounts * self.choose(features, masks, noise)[1]).sum(0)
        return rewards + batch["discounts"] * self.next_value(batch, next_actions)

    def actor_value(self, features: Tensor, actions: Tensor) -> Tensor:
        """What the actor maximises beside its entropy."""
        return self.critics.lower(features, actions)

    def _wanted_entropy(self, batch: Batch) -> Tensor | float:
        if not self.is_discrete:
            return -len(self.action_columns) if self.target_entropy is None else self.target_entropy
        legal = batch[MASK].sum(-1) if MASK in batch else torch.full_like(batch["actions"], self.distribution.logits)
        most = legal.to(self.log_alpha.dtype).log()
        wanted = _DISCRETE_ENTROPY_SHARE * most
        if self.target_entropy is not None:  # only an infinite temperature would reach `most`
            wanted = torch.where(self.target_entropy < most, self.target_entropy, wanted)
        return masked_mean(wanted, batch["valid"])

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        valid, (noise, next_noise) = batch["valid"], batch["noise"].chunk(2, -1)
        alpha = self.log_alpha.detach().exp() if self.learn_alpha else self.alpha
        actor = Unroll(self, batch)
        with torch.no_grad():
            targets = self.critic_targets(batch, actor, alpha, next_noise)
        features = self.critics.unroll(batch).now()
        critic = self.critic_loss(batch, features, targets)

        actions, entropies = self.choose(actor.now(), batch.get(MASK), noise)
        actor_loss = -masked_mean(self.actor_value(features, actions) + alpha * entropies, valid)

        entropy = masked_mean(entropies.detach(), valid)
        alpha_loss = self.log_alpha * (entropy - self._wanted_entropy(batch)) * self.learn_alpha
        loss = critic["critic_loss"] + actor_loss + alpha_loss
        return {"loss": loss, **critic, "actor_loss": actor_loss, "entropy": entropy, "alpha": alpha + 0 * entropy}

    def after_update(self) -> None:
        polyak_update(self.target_critics, self.critics, self.tau)
