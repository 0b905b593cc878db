"""A learning rate that follows the KL divergence, as in the usual PPO for legged robots (Rudin et al., 2021)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_FACTOR, _LOWEST, _HIGHEST = 1.5, 1e-5, 1e-2
_ROUNDING = 1e-10  # the divergence before an iteration's first step, which says nothing of the rate


class RateControl(NamedTuple):
    """Adapts the rate of some parameter groups between each loss and its step. The optimizer keeps that rate.

    Attributes:
        target: The divergence to stay near.
        kl: Where the loss leaves its mean divergence on this rank's minibatch.
        groups: The names of the groups, the actor's first. The rate moves only in updates that move the actor.
    """

    target: float
    kl: Tensor
    groups: list[str]

    def adapted(self, rate: Tensor, kl: Tensor, enabled: Tensor) -> Tensor:
        """The next rate: lower if `kl` is above twice the target, and higher if it is below half."""
        lower, higher = (rate / _FACTOR).clamp(min=_LOWEST), (rate * _FACTOR).clamp(max=_HIGHEST)
        rate = torch.where(enabled & (kl > 2 * self.target), lower, rate)
        return torch.where(enabled & (kl < self.target / 2) & (kl > _ROUNDING), higher, rate)


def set_rate(group: dict[str, Any], rate: float) -> None:
    """Give one of an optimizer's groups a rate. `scheduled_lr` notes that it is ours, and not a scheduler's."""
    group.update({name: rate for name in ("lr", "scheduled_lr") if name in group})
