"""Behaviour cloning: maximum likelihood of the recorded actions."""

from typing import Any

from torch import Tensor

from rlpolicy.batch import Batch
from rlpolicy.functional.losses import masked_mean
from rlpolicy.policy.model import warmed_up
from rlpolicy.policy.policy import Policy
from rlpolicy.schedules import Scheduled


class BC(Policy):
    """Behaviour cloning, for any action space. It takes the options of `Policy` too.

    Args:
        gamma: The discount. Cloning ignores rewards, so only estimates of its return use this.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 1e-3], ["100%", 0]].
    """

    learns_from = "offline"
    has_critic = False
    reads_next_step = False

    def __init__(self, gamma: float = 0.99, *, lr: Scheduled = 1e-3, **kwargs: Any) -> None:
        super().__init__(gamma=gamma, lr=lr, **kwargs)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        distribution = self.action_distribution(warmed_up(self, batch, batch.get("burn_in")))
        return {
            "loss": -masked_mean(distribution.logp(batch["actions"]), batch["valid"]),
            "entropy": masked_mean(distribution.entropy(), batch["valid"]),
        }
