"""Asynchronous PPO: PPO's clipped loss, with the V-trace targets of IMPALA (Espeholt et al., 2018)."""

from typing import Any

import torch
from torch import Tensor

from rlpolicy.algorithms.ppo import PPO
from rlpolicy.arguments import number
from rlpolicy.batch import Batch
from rlpolicy.functional.returns import vtrace
from rlpolicy.policy.values import with_present_memory


class APPO(PPO):
    """PPO for rollouts that older weights collected, as with `policy_lag=1`. It takes every option of `PPO` too.

    Three policies take part: the one that acted, the one that this iteration starts from, and the one that is being
    learned. V-trace and an importance weight correct for the step from the first to the second. The clipped ratio
    measures the step from the second to the third, so it starts at 1, as in PPO. With no lag, this is PPO.

    Args:
        gamma: The discount.
        lambda_: The λ of the traces: 0 trusts the critic, 1 the rewards.
        rho_clip: The cap on the ratio that weights a step's own error in V-trace.
        c_clip: The cap on the ratio that carries later errors back to a step. It may not exceed rho_clip.
        importance_clip: The cap on the ratio that weights a step's advantage.
    """

    unused_columns = {"action_dist_inputs"}  # noqa: RUF012 (lr_kl_target must not count the lag as part of its step)

    def __init__(
        self,
        gamma: float = 0.99,
        lambda_: float = 0.95,
        *,
        rho_clip: float = 1.0,
        c_clip: float = 1.0,
        importance_clip: float = 2.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(gamma=gamma, lambda_=lambda_, **kwargs)
        self.rho_clip = number("rho_clip", rho_clip, 1e-6)
        self.c_clip = number("c_clip", c_clip, 0, self.rho_clip)
        self.importance_clip = number("importance_clip", importance_clip, 1e-6)

    def long_run_defaults(self, total_steps: int) -> dict[str, Any]:
        return {}  # those of PPO were not measured for it

    def _add_importance(self, rollout: Batch) -> tuple[Batch, Tensor]:
        """The rollout with what the loss needs to know of the lag, and each action's ratio without a cap."""
        logp = self._present_logp(rollout).to(rollout["rewards"].dtype)
        # A row that is not valid has no action to speak of. Its ratio of 0 keeps it out of every target.
        ratios = torch.where(rollout["valid"], (logp - rollout["action_logp"]).exp(), 0)
        return Batch(rollout, old_logp=logp, importance=ratios.clamp(max=self.importance_clip)), ratios

    def _add_returns(self, rollout: Batch) -> Batch:
        rollout, ratios = self._add_importance(rollout)
        values, next_values = self.values_of(rollout)
        ends = rollout["terminateds"].bool(), rollout["truncateds"].bool()
        options = self.gamma, self.lambda_, self.rho_clip, self.c_clip
        targets, advantages = vtrace(rollout["rewards"], values, next_values, ratios, *ends, *options)
        return Batch(rollout, vf_preds=values, value_targets=targets, advantages=advantages)

    def postprocess_rollout(self, rollout: Batch) -> Batch:
        if self.memory is not None:
            rollout = with_present_memory(self.features, rollout)
        rollout = super().postprocess_rollout(rollout)
        if "old_logp" not in rollout:  # a subclass's postprocess_trajectory has made its own advantages
            rollout, _ = self._add_importance(rollout)
        if len(log_ratios := (rollout["old_logp"] - rollout["action_logp"])[rollout["valid"]]):
            self.statistics.report("lag_kl", (log_ratios.expm1() - log_ratios).mean().item())
        return rollout
