"""Quantile regression DQN (Dabney et al., 2018): Q-learning of the distribution of returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.arguments import count, flag, number
from rlpolicy.batch import Batch
from rlpolicy.distributions.categorical import masked
from rlpolicy.functional.losses import masked_mean, quantile_huber
from rlpolicy.networks.critics import QuantileHead
from rlpolicy.policy.off_policy import TargetQPolicy
from rlpolicy.policy.unroll import Unroll, next_mask
from rlpolicy.schedules import Scheduled


def _of_actions(quantiles: Tensor, actions: Tensor) -> Tensor:
    """From `[..., action, quantile]`, the `[quantile, ...]` of each row's action."""
    index = actions[..., None, None].expand(*actions.shape, 1, quantiles.shape[-1])
    return quantiles.gather(-2, index).squeeze(-2).movedim(-1, 0)


class QRDQN(TargetQPolicy):
    """Quantile regression DQN, for a Discrete action space. It takes the options of `Policy` too.

    Its `actor` gives Q-values, each the mean of an action's quantiles.

    Args:
        gamma: The discount.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]].
        quantiles: How many quantiles of the return the network gives for each action; 200 is usual on Atari.
        double_q: Let the online network choose the next action, whose quantiles the target network gives.
        target_update_every: The updates between copies into the target network.
        huber_delta: The error below which the quantile loss is quadratic, in the reward's units.
        exploration: epsilon_greedy, soft_q, random or parameter_noise; with options, as
            {type: epsilon_greedy, epsilon: [[0, 1], ["10%", 0.05]]}.
        grad_clip: The largest gradient norm. Null turns it off.
        activation: tanh, relu, elu or silu.
    """

    actor: QuantileHead

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        lr: Scheduled = 5e-4,
        quantiles: int = 25,
        double_q: bool = True,
        target_update_every: int = 250,
        huber_delta: float = 1.0,
        exploration: str | dict = "epsilon_greedy",
        grad_clip: float | None = None,
        activation: str = "relu",
        **kwargs: Any,
    ) -> None:
        self.quantiles, self.double_q = count("quantiles", quantiles, 1, 1000), flag("double_q", double_q)
        self.target_update_every = count("target_update_every", target_update_every)
        self.huber_delta = number("huber_delta", huber_delta, 1e-9)
        super().__init__(
            gamma=gamma, lr=lr, exploration=exploration, grad_clip=grad_clip, activation=activation, **kwargs
        )
        self.register_buffer("updates_since_copy", torch.zeros((), dtype=torch.int64))

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        return QuantileHead(in_features, sizes, self.layer_style, self.distribution.logits, self.quantiles)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        online = Unroll(self, batch)
        with torch.no_grad():
            next_quantiles = self.target.actor.quantiles(Unroll(self.target, batch).next())
            next_q = self.actor(online.next()) if self.double_q else next_quantiles.mean(-1)
            best = masked(next_q, next_mask(batch)).argmax(-1)
            targets = batch["rewards"] + batch["discounts"] * _of_actions(next_quantiles, best)
        quantiles = _of_actions(self.actor.quantiles(online.now()), batch["actions"])
        losses = self.quantiles * quantile_huber(quantiles, targets, self.huber_delta)  # the paper sums over quantiles
        return {
            "loss": self.weighted_mean(losses, batch),
            "q_mean": masked_mean(quantiles.mean(0), batch["valid"]),
            "td_error": self.report_td_errors(batch, quantiles.mean(0) - targets.mean(0)),
        }
