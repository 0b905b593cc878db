"""Value-decomposition networks (Sunehag et al., 2018): Q-learning on the sum of a team's values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.arguments import count, flag
from rlpolicy.batch import MASK, Batch
from rlpolicy.distributions.categorical import masked
from rlpolicy.errors import ConfigError
from rlpolicy.functional.losses import gather_actions, masked_mean
from rlpolicy.functional.returns import discounted_scan
from rlpolicy.networks.layers import value_layers
from rlpolicy.policy.off_policy import TargetQPolicy
from rlpolicy.policy.team import TeamOffPolicy
from rlpolicy.policy.unroll import next_inputs
from rlpolicy.schedules import Scheduled


class VDN(TeamOffPolicy, TargetQPolicy):
    """One recurrent Q-network for a team with Discrete actions. It takes the options of `Policy` too.

    Args:
        gamma: The discount.
        lambda_: The λ of the targets, along each sequence: 0 trusts the target network, 1 the replayed rewards.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]].
        team_reward: The sum or the mean of the rewards of the agents that acted.
        double_q: Let the online network choose the next actions, which the target network values.
        target_update_every: The updates between copies into the target network.
        exploration: epsilon_greedy, soft_q, random or parameter_noise; with options, as
            {type: epsilon_greedy, epsilon: [[0, 1], ["10%", 0.05]]}.
        grad_clip: The largest gradient norm. Null turns it off.
        hidden_sizes: The agents' hidden layers, after their memory.
        activation: tanh, relu, elu or silu.
        memory: gru or lstm. Null means none.
        use_prev_action: Give each agent its previous action.
    """

    def __init__(
        self,
        gamma: float = 0.99,
        lambda_: float = 0.0,
        *,
        lr: Scheduled = 5e-4,
        team_reward: str = "sum",
        double_q: bool = True,
        target_update_every: int = 200,
        exploration: str | dict = {"type": "epsilon_greedy", "epsilon": [[0, 1.0], [50_000, 0.05]]},  # noqa: B006
        grad_clip: float | None = 10.0,
        hidden_sizes: Sequence[int] | None = (64,),
        activation: str = "relu",
        memory: str | None = "gru",
        use_prev_action: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            gamma=gamma,
            lambda_=lambda_,
            lr=lr,
            team_reward=team_reward,
            exploration=exploration,
            grad_clip=grad_clip,
            hidden_sizes=hidden_sizes,
            activation=activation,
            memory=memory,
            use_prev_action=use_prev_action,
            **kwargs,
        )
        self.double_q = flag("double_q", double_q)
        self.target_update_every = count("target_update_every", target_update_every)
        self.register_buffer("updates_since_copy", torch.zeros((), dtype=torch.int64))

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        return value_layers(in_features, sizes, self.layer_style, self.distribution.logits)

    def mix(self, values: Tensor, steps: Batch, target: bool = False) -> Tensor:
        """The team's value in units of `reward_scale`, from `[..., agent]` values in units of one agent's share."""
        return (values * steps["alive"]).mean(-1)

    def targets(self, batch: Batch, next_values: Tensor) -> Tensor:
        """What the team's value should be, given the online network's `[..., agent, action]` next values."""
        following, valuing = next_inputs(batch), self.agent_outputs(batch, self.target)[1]
        # The mix is monotonic, so the team's best action is each agent's own best one.
        best = masked(next_values if self.double_q else valuing, following.get(MASK)).argmax(-1)
        next_q = self.mix(gather_actions(valuing, best), following, target=True)
        targets = batch["rewards"] / self.reward_scale.scale + batch["discounts"] * next_q
        if not self.lambda_:
            return targets
        valid = batch["valid"]
        if "ahead" not in batch or len(batch["ahead"]["alive"]) > len(valid) + 1:
            raise ConfigError("lambda_ needs a memory's sequences, and an n_step of 1. Set lambda_ to 0.")
        # Where the sequence has the next step, that step's own target replaces a share of its value.
        decay = self.lambda_ * batch["discounts"] * torch.cat([valid[1:], torch.zeros_like(valid[:1])])
        return discounted_scan(targets - decay * next_q, decay)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        values, next_values = self.agent_outputs(batch)
        team_q, unit = self.mix(gather_actions(values, batch["actions"]), batch), self.reward_scale.scale
        with torch.no_grad():
            targets = self.targets(batch, next_values)
        return {
            "loss": self.weighted_mean((team_q - targets).square(), batch),
            "q_mean": masked_mean(team_q, batch["valid"]) * unit,
            "td_error": self.report_td_errors(batch, (team_q - targets) * unit),
        }
