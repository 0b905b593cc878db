"""Proximal Policy Optimization (Schulman et al., 2017)."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.arguments import flag, number, positive_or_none
from rlpolicy.batch import Batch
from rlpolicy.distributions.gaussian import Normal
from rlpolicy.errors import ConfigError
from rlpolicy.functional.losses import clipped_surrogate, gaussian_kl, masked_mean, sampled_kl, value_error
from rlpolicy.functional.returns import lambda_returns
from rlpolicy.networks.layers import GaussianHead
from rlpolicy.networks.normalizers import Moments
from rlpolicy.policy.defaults import falling_from, first_rate
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.rates import RateControl
from rlpolicy.policy.values import as_rollout, in_passes, rollout_values
from rlpolicy.ranks import from_all_ranks
from rlpolicy.schedules import Schedule, Scheduled

_MAX_IMPORTANCE = 10.0
_LARGE_NETWORKS = 100_000  # weights


class PPO(Policy):
    """Proximal Policy Optimization, for any action space. It takes every option of `Policy` too.

    Args:
        gamma: The discount.
        lambda_: The λ of the λ-returns (and so of the advantages): 0 trusts the critic, 1 the rewards. Null means
            0.95; for continuous actions in a long run of over 100,000 steps, 0.9.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]]. Null means
            3e-4; in a long run, a rate that falls to 0 from 1e-3 or less. A long run begins with over 20,000
            total_steps, and with neither lr nor the data's minibatch_size.
        clip_param: How far the probability ratio may leave 1 before it stops being rewarded, or a schedule.
        vf_clip_param: How far a value may move in one iteration, in the critic's units (those of the
            reward, divided by the reward scale). Null turns it off.
        vf_loss_coeff: The weight of the value loss.
        entropy_coeff: The weight of the entropy bonus, or a schedule. Null means 0; for discrete actions in a long
            run, a weight that falls from 0.01 to 0.
        kl_coeff: The weight of a penalty on the KL divergence from the policy that collected the rollout.
        kl_target: Adapt kl_coeff after each iteration, to keep the divergence near this. Null keeps it fixed.
        kl_stop: Freeze the actor for the rest of an iteration once a minibatch's divergence passes this.
        lr_kl_target: Adapt the learning rate at each minibatch, to keep the divergence near this; 0.01 is usual. It
            starts at lr. Null keeps to lr.
        normalize_advantages: Standardise the advantages over each rollout.
        normalize_unrewarded: Scale up even those of a rollout without any reward, which are mostly the critic's noise
            and drain the entropy. Null means true; in a long run, false.
        normalize_rewards: Let the critic learn in units of the typical discounted reward sum.
        log_std_init: The first log standard deviation of continuous actions, in units of half their range. Null means
            -0.5; in a long run, the log of 1 / sqrt(their number).
    """

    learns_from = "rollout"
    kl_adaptation: Tensor
    minibatch_kl: Tensor
    advantage_mean: Tensor
    advantage_std: Tensor

    def __init__(
        self,
        gamma: float = 0.99,
        lambda_: float | None = None,
        *,
        lr: Scheduled | None = None,
        clip_param: Scheduled = 0.2,
        vf_clip_param: float | None = None,
        vf_loss_coeff: float = 0.5,
        entropy_coeff: Scheduled | None = None,
        kl_coeff: float = 0.0,
        kl_target: float | None = None,
        kl_stop: float | None = None,
        lr_kl_target: float | None = None,
        normalize_advantages: bool = True,
        normalize_unrewarded: bool | None = None,
        normalize_rewards: bool = True,
        log_std_init: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            gamma=gamma,
            lambda_=self.given_or("lambda_", lambda_, 0.95),
            lr=self.given_or("lr", lr, 3e-4),
            log_std_init=self.given_or("log_std_init", log_std_init, -0.5),
            **kwargs,
        )
        if self.critic_lr is None and self.has_critic:
            self.given_or("critic_lr", None, None)
        if kl_target is not None and not kl_coeff:
            raise ConfigError("kl_target adapts the KL penalty, so kl_coeff must be above 0; 0.2 is usual.")
        self.clip_param = Schedule("clip_param", clip_param)
        self.vf_clip_param = positive_or_none("vf_clip_param", vf_clip_param)
        self.vf_loss_coeff = number("vf_loss_coeff", vf_loss_coeff, 0)
        self.entropy_coeff = Schedule("entropy_coeff", self.given_or("entropy_coeff", entropy_coeff, 0.0))
        self.kl_coeff = number("kl_coeff", kl_coeff, 0)
        self.kl_target = positive_or_none("kl_target", kl_target)
        self.kl_stop = positive_or_none("kl_stop", kl_stop)
        self.lr_kl_target = positive_or_none("lr_kl_target", lr_kl_target)
        if self.lr_kl_target is not None and self.lr.varies:
            raise ConfigError("lr_kl_target adapts the learning rate, so lr is only its first value, not a schedule.")
        self.normalize_advantages = flag("normalize_advantages", normalize_advantages)
        scales_up = self.given_or("normalize_unrewarded", normalize_unrewarded, True)
        self.normalize_unrewarded = flag("normalize_unrewarded", scales_up)
        self.normalize_rewards = flag("normalize_rewards", normalize_rewards)
        self.register_buffer("kl_adaptation", torch.ones(()))
        self.register_buffer("minibatch_kl", torch.zeros(()), persistent=False)
        self.register_buffer("advantage_mean", torch.zeros(()), persistent=False)
        self.register_buffer("advantage_std", torch.ones(()), persistent=False)

    def long_run_defaults(self, total_steps: int) -> dict[str, Any]:
        defaults: dict[str, Any] = {"normalize_unrewarded": False}
        if means := self.distribution.means:
            # A high rate would narrow the Gaussian long before the run ends, but the critic needs one to keep up.
            rates = {"lr": first_rate(total_steps), "critic_lr": 3e-3}
            defaults |= {"log_std_init": -math.log(means) / 2, "data.minibatch_size": 256}
            if total_steps > 100_000:  # with time to learn, the critic can be trusted more
                defaults["lambda_"] = 0.9
        else:
            rates = {"lr": 1e-3}
            defaults |= {"entropy_coeff": falling_from(0.01), "data.minibatch_size": 128}
        if self.lr_kl_target is not None:
            return defaults
        if sum(weight.numel() for weight in self.parameters()) > _LARGE_NETWORKS:
            rates = {"lr": 3e-4}
        return defaults | {name: falling_from(rate) for name, rate in rates.items()}

    def use_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Deviations that still have their first value follow `log_std_init`."""
        before = self.log_std_init
        super().use_defaults(defaults)
        if self.log_std_init == before:
            return
        for head in self.modules():
            if isinstance(head, GaussianHead) and head.log_std.requires_grad and (head.log_std == before).all():
                nn.init.constant_(head.log_std, self.log_std_init)

    def rate_control(self) -> RateControl | None:
        if self.lr_kl_target is None:
            return None
        apart = () if self.critic_lr is None else self.critic_groups
        return RateControl(self.lr_kl_target, self.minibatch_kl, [g for g in self.update_rule.groups if g not in apart])

    def logged_schedules(self) -> dict[str, Schedule]:
        adapted = None if self.lr_kl_target is None else self.lr  # each update reports that
        return {name: schedule for name, schedule in super().logged_schedules().items() if schedule is not adapted}

    def values_of(self, rollout: Batch) -> tuple[Tensor, Tensor]:
        """The critic's values of each step of a rollout, and of the step after it."""
        return rollout_values(self.value, rollout)

    def _present_logp(self, rollout: Batch) -> Tensor:
        """`[time, env]`: the log-probability that the present weights give each action."""
        rows = rollout.map(lambda column: column.flatten(0, 1))
        logp = in_passes(lambda batch: self.action_distribution(batch).logp(batch["actions"]), rows)
        return logp.view_as(rollout["valid"])

    def _add_returns(self, rollout: Batch) -> Batch:
        values, next_values = self.values_of(rollout)
        ends = rollout["terminateds"].bool(), rollout["truncateds"].bool()
        targets = lambda_returns(rollout["rewards"], next_values, *ends, self.gamma, self.lambda_)
        return Batch(rollout, vf_preds=values, value_targets=targets, advantages=targets - values)

    def postprocess_trajectory(
        self, batch: Mapping[str, Any], other_agent_batches: Any = None, episode: Any = None
    ) -> Batch:
        with self.lock, self.acting():
            return as_rollout(self._add_returns, super().postprocess_trajectory(batch), self.dtype)

    def postprocess_rollout(self, rollout: Batch) -> Batch:
        valid = rollout["valid"]
        if self.normalize_rewards:
            ends = rollout["terminateds"] | rollout["truncateds"]
            self.reward_scale.observe(rollout["rewards"], ends, valid, self.gamma)
        rollout = super().postprocess_rollout(rollout)
        if "advantages" not in rollout:  # else a subclass's postprocess_trajectory has called ours
            rollout = self._add_returns(rollout)
        if not self.is_on_policy and "importance" not in rollout:
            # The clipped ratio must start at 1, so the exploration's own bias gets a separate weight.
            logp = self._present_logp(rollout)
            rollout.update(old_logp=logp, importance=(logp - rollout["action_logp"]).exp().clamp(max=_MAX_IMPORTANCE))

        moments = Moments.of(torch.stack([rollout["advantages"], rollout["value_targets"]], -1), valid)
        error_variance, target_variance = moments.variance.tolist()
        if target_variance > 0:
            self.statistics.report("explained_variance", 1 - error_variance / target_variance)
        self.statistics.report("reward_scale", self.reward_scale.scale.item())
        if not (self.normalize_unrewarded or any(from_all_ranks(bool((rollout["rewards"] * valid).any())))):
            error_variance = max(error_variance, self.reward_scale.scale.item() ** 2)
        self._standardise_by(moments.mean[0], error_variance)
        return rollout

    def fit_to_batch(self, batch: Batch) -> None:
        advantages = batch["advantages"][batch["valid"]].double()
        self._standardise_by(advantages.mean().item(), advantages.var(correction=0).item())

    def _standardise_by(self, mean: float, variance: float) -> None:
        scale = self.reward_scale.scale.item()
        self.advantage_mean.fill_(mean if self.normalize_advantages else 0)
        self.advantage_std.fill_(math.sqrt(variance) + 1e-8 * scale if self.normalize_advantages else scale)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        valid = batch["valid"]
        distribution, values = self.distribution_and_value(batch)
        old_logp = batch.get("old_logp", batch["action_logp"])

        # A row that is not valid gets a ratio of 1: a huge one would turn its zero gradient into NaN.
        log_ratio = torch.where(valid, distribution.logp(batch["actions"]) - old_logp, 0)
        ratio, clip = log_ratio.exp(), self.clip_param()
        advantages = (batch["advantages"] - self.advantage_mean) / self.advantage_std
        if "importance" in batch:
            advantages = advantages * batch["importance"]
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
        if self.lr_kl_target is not None:
            if type(distribution) is Normal and "action_dist_inputs" in batch:
                old_mean, old_log_std = batch["action_dist_inputs"].chunk(2, -1)
                kl = masked_mean(gaussian_kl(old_mean, old_log_std, distribution.mean, distribution.log_std), valid)
            self.minibatch_kl.copy_(kl.detach())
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
