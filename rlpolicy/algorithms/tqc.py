"""Truncated quantile critics (Kuznetsov et al., 2020): SAC whose critics learn the distribution of returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.algorithms.sac import SAC
from rlpolicy.arguments import count
from rlpolicy.batch import Batch
from rlpolicy.functional.losses import masked_mean, quantile_huber
from rlpolicy.policy.critics import Critics


class TQC(SAC):
    """Truncated quantile critics, for bounded continuous actions. It takes the options of `SAC` too.

    Args:
        gamma: The discount.
        quantiles: How many quantiles of the return each of the two critics gives.
        drop_quantiles: How many of the highest quantiles a target leaves out, for each critic. More makes the
            values more pessimistic.
    """

    takes_discrete_actions = False

    def __init__(self, gamma: float = 0.99, *, quantiles: int = 25, drop_quantiles: int = 2, **kwargs: Any) -> None:
        self.quantiles = count("quantiles", quantiles, 2, 1000)
        self.drop_quantiles = count("drop_quantiles", drop_quantiles, 0, self.quantiles - 1)
        super().__init__(gamma=gamma, **kwargs)

    def long_run_defaults(self, total_steps: int) -> dict[str, Any]:
        return {}  # those of SAC were not measured for it

    def default_critics(self, encoder: nn.Module, width: int, sizes: Sequence[int]) -> Critics:
        return Critics(self, encoder, width, sizes, self.layer_style, len(self.action_columns), self.quantiles)

    def next_value(self, batch: Batch, actions: Tensor) -> Tensor:
        """`[kept, ...]`: the target critics' quantiles, pooled, without the highest."""
        pooled = torch.cat(self.target_critics(self.target_critics.unroll(batch).next(), actions), -1)
        kept = 2 * (self.quantiles - self.drop_quantiles)
        return pooled.topk(kept, largest=False, sorted=False).values.movedim(-1, 0)

    def critic_loss(self, batch: Batch, features: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """The quantile loss of both critics against every kept target, under `critic_loss`, and statistics."""
        first, second = (values.movedim(-1, 0) for values in self.critics.of_taken(features, batch["actions"]))
        losses = (quantile_huber(first, targets) + quantile_huber(second, targets)) / 2
        q = (first + second).mean(0) / 2
        return {
            "critic_loss": self.weighted_mean(losses, batch),
            "q_mean": masked_mean(q, batch["valid"]),
            "td_error": self.report_td_errors(batch, q - targets.mean(0)),
        }

    def actor_value(self, features: Tensor, actions: Tensor) -> Tensor:
        """The mean of all quantiles. Only the targets are truncated."""
        return (self.critics.frozen(features, actions, 0) + self.critics.frozen(features, actions, 1)).mean(-1) / 2
