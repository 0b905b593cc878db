"""TD3+BC (Fujimoto and Gu, 2021): TD3 on recorded data, with an actor that stays near the recorded actions."""

from typing import Any

from torch import Tensor

from rlpolicy.algorithms.td3 import TD3
from rlpolicy.arguments import number
from rlpolicy.batch import Batch
from rlpolicy.functional.losses import masked_mean
from rlpolicy.schedules import Scheduled


class TD3BC(TD3):
    """TD3 with behaviour cloning, for recordings of bounded continuous actions. It takes the options of `TD3` too.

    Args:
        gamma: The discount.
        q_weight: The weight of the critic's value, in units of its mean size, beside the squared distance to the
            recorded action. It is the paper's α. 0 is behaviour cloning.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]].
    """

    learns_from = "offline"

    def __init__(self, gamma: float = 0.99, *, q_weight: float = 2.5, lr: Scheduled = 3e-4, **kwargs: Any) -> None:
        self.q_weight = number("q_weight", q_weight, 0)
        super().__init__(gamma=gamma, lr=lr, **kwargs)

    def actor_loss(self, batch: Batch, actions: Tensor, values: Tensor) -> dict[str, Tensor]:
        valid = batch["valid"]
        size = masked_mean(values.detach().abs(), valid).clamp(min=1e-8)  # so the rewards' scale does not matter
        cloning = masked_mean((actions - batch["actions"].clamp(-1, 1)).square().mean(-1), valid)
        return {"actor_loss": cloning - self.q_weight * masked_mean(values, valid) / size, "bc_loss": cloning}
