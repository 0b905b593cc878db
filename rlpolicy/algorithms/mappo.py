"""Multi-agent PPO (Yu et al., 2022): PPO's loss, with a critic that sees the global state."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from rlpolicy.algorithms.ppo import PPO
from rlpolicy.batch import Batch
from rlpolicy.distributions.base import Distribution
from rlpolicy.policy.team import TeamPolicy
from rlpolicy.policy.values import now_and_next

_CRITIC_READS = ("obs", "state", "agent_ids")


class MAPPO(TeamPolicy, PPO):
    """One actor for a team, trained by PPO's `training_step` against a central critic. It takes PPO's options too.

    Args:
        gamma: The discount.
        lambda_: The λ of the λ-returns (and so of the advantages): 0 trusts the critic, 1 the rewards.
        critic_hidden_sizes: The hidden layers of the central critic.
    """

    def __init__(
        self,
        gamma: float = 0.99,
        lambda_: float = 0.95,
        *,
        critic_hidden_sizes: Sequence[int] = (128, 128),
        **kwargs: Any,
    ) -> None:
        super().__init__(gamma=gamma, lambda_=lambda_, critic_hidden_sizes=critic_hidden_sizes, **kwargs)

    def long_run_defaults(self, total_steps: int) -> dict[str, Any]:
        return {}  # those of PPO were not measured for it

    def build(self) -> None:
        super().build()
        self.central_critic = self.make_central_critic(outputs=1)

    def central_value(self, batch: Mapping[str, Any]) -> Tensor:
        """Each row's value to its agent, in the reward's own units."""
        values = self.central_critic(batch["state"], batch["obs"], self.id_features(batch["agent_ids"]))
        return self.reward_scale(values).squeeze(-1)

    def values_of(self, rollout: Batch) -> tuple[Tensor, Tensor]:
        return now_and_next(self.central_value, rollout, _CRITIC_READS)

    def distribution_and_value(self, batch: Mapping[str, Any]) -> tuple[Distribution, Tensor]:
        return self.action_distribution(batch), self.central_value(batch)
