"""Implicit Q-learning (Kostrikov et al., 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.arguments import number
from rlpolicy.batch import Batch
from rlpolicy.functional.losses import advantage_weights, expectile_error, masked_mean
from rlpolicy.networks.critics import TwinCritic, polyak_update, target_of
from rlpolicy.networks.encoders import Encoder
from rlpolicy.networks.memory import ColumnFeatures
from rlpolicy.policy.off_policy import OffPolicy, refuse_memory
from rlpolicy.schedules import Scheduled


class IQL(OffPolicy):
    """Implicit Q-learning, for any action space. It takes the options of `Policy` too.

    Its `critic` values observations, and its `critics` value actions. No action is valued but the recorded ones.

    Args:
        gamma: The discount.
        expectile: How far up among the recorded actions' values a state's is: 0.5 is their mean, near 1 the best.
        beta: How strongly an advantage weighs, in units of the typical reward. 0 is behaviour cloning.
        max_weight: The most that one step can weigh.
        tau: The share of the way that the target critics move at each update.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]].
        hidden_sizes: The hidden layers of the actor and of each critic.
        activation: tanh, relu, elu or silu.
        grad_clip: The largest gradient norm of the actor and of each kind of critic. Null turns it off.
    """

    learns_from = "offline"
    has_critic = True
    critic_groups = ("critic", "q")

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        expectile: float = 0.7,
        beta: float = 3.0,
        max_weight: float = 100.0,
        tau: float = 0.005,
        lr: Scheduled = 3e-4,
        hidden_sizes: Sequence[int] | None = (256, 256),
        activation: str = "relu",
        grad_clip: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            gamma=gamma, lr=lr, hidden_sizes=hidden_sizes, activation=activation, grad_clip=grad_clip, **kwargs
        )
        self.expectile, self.tau = number("expectile", expectile, 0.01, 0.9999), number("tau", tau, 1e-9, 1)
        self.beta, self.max_weight = number("beta", beta, 0), number("max_weight", max_weight, 1)

    def build(self) -> None:
        refuse_memory(self)
        super().build()
        self.action_inputs = ColumnFeatures(self.action_columns)
        encoder = self.make_critic_encoder()
        width = self.measure_width(encoder, "encoder") + self.action_inputs.out_features
        sizes = self.critic_sizes(self.hidden_sizes or (256,))
        self.critics = TwinCritic(encoder, width, sizes, self.layer_style)
        self.target_critics = target_of(self.critics)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        groups, q = super().parameter_groups(), [p for p in self.critics.parameters() if p.requires_grad]
        return groups | {"actor": [p for p in groups["actor"] if all(p is not other for other in q)], "q": q}

    def survey_recording(self, rollout: Batch) -> None:
        super().survey_recording(rollout)
        if isinstance(self.critics.encoder, Encoder):
            self.critics.encoder.observe(rollout["obs"], rollout["valid"])
        # With no discount, the unit in which the critics learn is the size of one reward.
        self.reward_scale.observe(rollout["rewards"], rollout["valid"], rollout["valid"], gamma=0)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        valid, unit = batch["valid"], self.reward_scale.scale
        actions = self.action_inputs(batch["actions"].reshape(len(valid), -1))
        with torch.no_grad():
            targets = (batch["rewards"] + batch["discounts"] * self.value(batch["new_obs"])) / unit
            q = torch.minimum(*self.target_critics(self.target_critics.encoder(batch["obs"]), actions))
        first, second = self.critics(self.critics.encoder(batch["obs"]), actions)
        q_loss = masked_mean(((first - targets).square() + (second - targets).square()) / 2, valid)

        distribution, values = self.distribution_and_value(batch)
        advantages = q - values / unit
        vf_loss = masked_mean(expectile_error(advantages, self.expectile), valid)

        weights = advantage_weights(advantages.detach(), self.beta, self.max_weight)
        policy_loss = -masked_mean(weights * distribution.logp(batch["actions"]), valid)
        return {
            "loss": q_loss + vf_loss + policy_loss,
            "q_loss": q_loss,
            "vf_loss": vf_loss,
            "policy_loss": policy_loss,
            "q_mean": masked_mean(q, valid) * unit,
            "weight_mean": masked_mean(weights, valid),
        }

    def after_update(self) -> None:
        polyak_update(self.target_critics, self.critics, self.tau)
