"""Proximal Policy Optimization (Schulman et al., 2017)."""

import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

from rlpolicy.arguments import choice, count, flag, number, positive_or_none
from rlpolicy.batch import Batch
from rlpolicy.errors import ConfigError
from rlpolicy.functional.losses import clipped_surrogate, sampled_kl, value_error
from rlpolicy.functional.masked import masked_mean
from rlpolicy.functional.returns import lambda_returns
from rlpolicy.networks.encoders import encoder_for
from rlpolicy.networks.layers import ACTIVATIONS, action_head, hidden_layers, orthogonal
from rlpolicy.networks.normalizers import Moments
from rlpolicy.policy.base import Policy
from rlpolicy.policy.values import rollout_values
from rlpolicy.schedules import Schedule, Scheduled


class PPO(Policy):
    """Proximal Policy Optimization, for discrete and continuous actions.

    A schedule is a list of [step, value] points joined by straight lines, such as [[0, 3e-4], ["100%", 0]].

    Args:
        gamma: The discount.
        lambda_: The λ of the λ-returns (and so of the advantages): 0 trusts the critic, 1 the rewards.
        lr: Adam's learning rate, or a schedule.
        hidden_sizes: The hidden layers of the actor and of the critic, which are separate networks. Null means
            [64, 64], or none after an image encoder.
        activation: tanh, relu, elu or silu.
        log_std_init: The first log standard deviation of continuous actions, in units of half their range.
        clip_param: How far the probability ratio may leave 1 before it stops being rewarded, or a schedule.
        vf_clip_param: How far a value may move in one iteration, in the critic's units (those of the
            reward, divided by the reward scale). Null turns it off.
        vf_loss_coeff: The weight of the value loss.
        entropy_coeff: The weight of the entropy bonus, or a schedule.
        kl_coeff: The weight of a penalty on the KL divergence from the policy that collected the rollout.
        kl_target: Adapt kl_coeff after each iteration, to keep the divergence near this. Null keeps it fixed.
        kl_stop: Freeze the actor for the rest of an iteration once a minibatch's divergence passes this.
        grad_clip: The largest gradient norm of the actor and of the critic. Null turns it off.
        normalize_advantages: Standardise the advantages over each rollout.
        normalize_observations: Standardise observations with running statistics; never categories, masks
            or images.
        normalize_rewards: Let the critic learn in units of the typical discounted reward sum.
        observation_space: Builds the networks at once, together with action_space.
        action_space: See observation_space.
    """

    kl_adaptation: Tensor
    advantage_mean: Tensor
    advantage_std: Tensor

    def __init__(
        self,
        gamma: float = 0.99,
        lambda_: float = 0.95,
        lr: Scheduled = 3e-4,
        hidden_sizes: Sequence[int] | None = None,
        activation: str = "tanh",
        log_std_init: float = -0.5,
        clip_param: Scheduled = 0.2,
        vf_clip_param: float | None = None,
        vf_loss_coeff: float = 0.5,
        entropy_coeff: Scheduled = 0.0,
        kl_coeff: float = 0.0,
        kl_target: float | None = None,
        kl_stop: float | None = None,
        grad_clip: float | None = 0.5,
        normalize_advantages: bool = True,
        normalize_observations: bool = True,
        normalize_rewards: bool = True,
        observation_space: gym.Space[Any] | None = None,
        action_space: gym.Space[Any] | None = None,
    ) -> None:
        super().__init__(lr, grad_clip)
        if not isinstance(hidden_sizes, list | tuple | None):
            raise ConfigError(f"hidden_sizes must be a list such as [64, 64], but it is {hidden_sizes!r}.")
        if (observation_space is None) != (action_space is None):
            raise ConfigError("Pass both observation_space and action_space, or neither.")
        if kl_target is not None and not kl_coeff:
            raise ConfigError("kl_target adapts the KL penalty, so kl_coeff must be above 0; 0.2 is usual.")
        self.gamma = number("gamma", gamma, 0, 1)
        self.lambda_ = number("lambda_", lambda_, 0, 1)
        self.hidden_sizes = hidden_sizes and [count("Each of hidden_sizes", size, 1, 2**20) for size in hidden_sizes]
        self.activation = choice("activation", activation, ACTIVATIONS)
        self.log_std_init = number("log_std_init", log_std_init, -20, 20)
        self.clip_param = Schedule("clip_param", clip_param)
        self.vf_clip_param = positive_or_none("vf_clip_param", vf_clip_param)
        self.vf_loss_coeff = number("vf_loss_coeff", vf_loss_coeff, 0)
        self.entropy_coeff = Schedule("entropy_coeff", entropy_coeff)
        self.kl_target = positive_or_none("kl_target", kl_target)
        self.kl_stop = positive_or_none("kl_stop", kl_stop)
        self.normalize_advantages = flag("normalize_advantages", normalize_advantages)
        self.normalize_observations = flag("normalize_observations", normalize_observations)
        self.normalize_rewards = flag("normalize_rewards", normalize_rewards)
        self.kl_coeff = number("kl_coeff", kl_coeff, 0)
        self.register_buffer("kl_adaptation", torch.ones(()))
        self.register_buffer("advantage_mean", torch.zeros(()), persistent=False)
        self.register_buffer("advantage_std", torch.ones(()), persistent=False)
        if observation_space is not None and action_space is not None:
            self.set_spaces(observation_space, action_space)

    def build(self) -> None:
        self.encoder = encoder = encoder_for(self.observation_codec, self.normalize_observations)
        sizes = self.hidden_sizes
        if sizes is None:  # an image encoder is already a deep network, which the actor and the critic share
            sizes = [] if self.observation_codec.kind == "image" else [64, 64]
        width = [encoder.out_features, *sizes][-1]
        head, self.distribution = action_head(width, self.action_codec, self.log_std_init)
        self.actor = nn.Sequential(*hidden_layers(encoder.out_features, sizes, self.activation), head)
        output = orthogonal(nn.Linear(width, 1), gain=1)
        self.critic = nn.Sequential(*hidden_layers(encoder.out_features, sizes, self.activation), output)

    def postprocess_rollout(self, rollout: Batch) -> Batch:
        rollout = super().postprocess_rollout(rollout)
        rewards, valid = rollout["rewards"], rollout["valid"]
        terminateds, truncateds = rollout["terminateds"], rollout["truncateds"]
        if self.normalize_rewards:
            self.reward_scale.observe(rewards, terminateds | truncateds, valid, self.gamma)
        values, next_values = rollout_values(self.value, rollout)
        targets = lambda_returns(rewards, next_values, terminateds, truncateds, self.gamma, self.lambda_)
        rollout.update(vf_preds=values, value_targets=targets, advantages=targets - values)

        moments = Moments.of(torch.stack([rollout["advantages"], targets], -1), valid)
        error_variance, target_variance = moments.variance.tolist()
        if target_variance > 0:
            self.statistics.report("explained_variance", 1 - error_variance / target_variance)
        scale = self.reward_scale.scale.item()
        self.statistics.report("reward_scale", scale)
        if self.normalize_advantages:
            self.advantage_mean.fill_(moments.mean[0])
            self.advantage_std.fill_(math.sqrt(error_variance) + 1e-8 * scale)
        else:
            self.advantage_std.fill_(scale)
        return rollout

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        valid = batch["valid"]
        inputs, values = self.forward_with_value(batch["obs"])
        distribution = self.distribution(inputs)

        # A row that is not valid gets a ratio of 1: a huge one would turn its zero gradient into NaN.
        log_ratio = torch.where(valid, distribution.logp(batch["actions"]) - batch["action_logp"], 0)
        ratio, clip = log_ratio.exp(), self.clip_param()
        advantages = (batch["advantages"] - self.advantage_mean) / self.advantage_std
        policy_loss = -masked_mean(clipped_surrogate(ratio, advantages, clip), valid)

        unit = self.reward_scale.scale
        old_values, targets = batch["vf_preds"] / unit, batch["value_targets"] / unit
        vf_loss = masked_mean(value_error(values / unit, old_values, targets, self.vf_clip_param), valid)

        entropy = masked_mean(distribution.entropy(), valid)
        kl = masked_mean(sampled_kl(log_ratio), valid)
        loss = policy_loss + self.vf_loss_coeff * vf_loss - self.entropy_coeff() * entropy
        if self.kl_coeff:
            loss = loss + self.kl_coeff * self.kl_adaptation * kl
        if self.kl_stop is not None:
            self.deactivate("actor", kl > self.kl_stop)
        return {
            "loss": loss,
            "policy_loss": policy_loss,
            "vf_loss": vf_loss,
            "entropy": entropy,
            "kl": kl,
            "clip_fraction": masked_mean(((ratio - 1).abs() > clip).float(), valid),
        }

    def end_iteration(self, statistics: dict[str, float]) -> None:
        if self.kl_coeff:
            statistics["kl_coeff"] = self.kl_coeff * self.kl_adaptation.item()
        if self.kl_target is not None and "kl" in statistics:
            # The paper's rule, with limits that keep a long one-sided run from ending at 0 or infinity.
            excess = statistics["kl"] / self.kl_target
            self.kl_adaptation.mul_(2 if excess > 1.5 else 0.5 if excess < 1 / 1.5 else 1).clamp_(1e-6, 1e6)
