"""A target copy of everything between a policy's observations and its actor's outputs."""

from typing import Any

from torch import Tensor, nn

from rlpolicy.networks.targets import follow, target_of
from rlpolicy.policy.forward import ACTING_MODULES, ForwardModule


class TargetActor(nn.Module):
    """It has `features` and `actor` as the policy has."""

    encoder: nn.Module
    actor: nn.Module

    def __init__(self, policy: ForwardModule) -> None:
        super().__init__()
        self.memory, self.history = None, policy.history
        self.use_prev_action, self.use_prev_reward = policy.use_prev_action, policy.use_prev_reward
        self._names = [name for name in ACTING_MODULES if getattr(policy, name, None) is not None]
        for name in self._names:
            setattr(self, name, target_of(getattr(policy, name)))

    def features(self, obs: Any, **context: Any) -> tuple[Tensor, Tensor | None]:
        """`Policy.features`, through the copies."""
        return ForwardModule.features(self, obs, **context)  # type: ignore[arg-type]

    def follow(self, policy: ForwardModule, tau: float = 1.0, when: Tensor | None = None) -> None:
        """Move toward the policy's networks."""
        for name in self._names:
            follow(getattr(self, name), getattr(policy, name), tau, when)
