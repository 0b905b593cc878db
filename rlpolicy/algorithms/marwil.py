"""Monotonic advantage re-weighted imitation learning (Wang et al., 2018)."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rlpolicy.arguments import number
from rlpolicy.batch import Batch
from rlpolicy.functional.losses import advantage_weights, masked_mean
from rlpolicy.functional.returns import lambda_returns
from rlpolicy.policy.model import warmed_up
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.values import rollout_values
from rlpolicy.schedules import Scheduled


class MARWIL(Policy):
    """Cloning that favours the actions that did better than expected. It takes the options of `Policy` too.

    Args:
        gamma: The discount.
        lambda_: The λ of the λ-returns: 0 trusts the critic, 1 the rewards.
        beta: How strongly an advantage weighs, in units of the typical one. 0 is behaviour cloning.
        max_weight: The most that one step can weigh.
        vf_loss_coeff: The weight of the value loss.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 1e-3], ["100%", 0]].
    """

    learns_from = "offline"

    def __init__(
        self,
        gamma: float = 0.99,
        lambda_: float = 1.0,
        *,
        beta: float = 1.0,
        max_weight: float = 20.0,
        vf_loss_coeff: float = 1.0,
        lr: Scheduled = 1e-3,
        **kwargs: Any,
    ) -> None:
        super().__init__(gamma=gamma, lambda_=lambda_, lr=lr, **kwargs)
        self.beta, self.max_weight = number("beta", beta, 0), number("max_weight", max_weight, 1)
        self.vf_loss_coeff = number("vf_loss_coeff", vf_loss_coeff, 0)

    def survey_recording(self, rollout: Batch) -> None:
        super().survey_recording(rollout)
        ends = rollout["terminateds"] | rollout["truncateds"]
        self.reward_scale.observe(rollout["rewards"], ends, rollout["valid"], self.gamma)

    def _with_returns(self, rollout: Batch) -> Batch:
        ends = rollout["terminateds"].bool(), rollout["truncateds"].bool()
        rollout = Batch(rollout, rewards=rollout["rewards"].to(self.dtype))
        next_values = rollout_values(self.value, rollout)[1]
        rollout["value_targets"] = lambda_returns(rollout["rewards"], next_values, *ends, self.gamma, self.lambda_)
        return rollout

    def postprocess_trajectory(
        self, batch: Mapping[str, Any], other_agent_batches: Any = None, episode: Any = None
    ) -> Batch:
        with self.lock, self.acting():
            alone = Batch(super().postprocess_trajectory(batch)).map(lambda column: column.unsqueeze(1))
            return self._with_returns(alone).map(lambda column: column[:, 0])

    def postprocess_rollout(self, rollout: Batch) -> Batch:
        rollout = super().postprocess_rollout(rollout)
        # A subclass's postprocess_trajectory may have called ours.
        return rollout if "value_targets" in rollout else self._with_returns(rollout)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        valid = batch["valid"]
        distribution, values = self.distribution_and_value(warmed_up(self, batch, batch.get("burn_in")))
        advantages = (batch["value_targets"] - values) / self.reward_scale.scale
        vf_loss = masked_mean(advantages.square(), valid)

        typical = vf_loss.detach().sqrt() + 1e-8
        weights = advantage_weights(advantages.detach() / typical, self.beta, self.max_weight)
        policy_loss = -masked_mean(weights * distribution.logp(batch["actions"]), valid)
        return {
            "loss": policy_loss + self.vf_loss_coeff * vf_loss,
            "policy_loss": policy_loss,
            "vf_loss": vf_loss,
            "weight_mean": masked_mean(weights, valid),
            "entropy": masked_mean(distribution.entropy(), valid),
        }
