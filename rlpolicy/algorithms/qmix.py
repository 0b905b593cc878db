"""QMIX (Rashid et al., 2018): VDN's loss, with a monotonic mix that depends on the global state in place of the sum."""

from typing import Any

from torch import Tensor

from rlpolicy.algorithms.vdn import VDN
from rlpolicy.arguments import count
from rlpolicy.batch import Batch
from rlpolicy.networks.critics import polyak_update, target_of
from rlpolicy.networks.mixers import MonotonicMixer


class QMIX(VDN):
    """One recurrent Q-network for a team with Discrete actions, trained through a mixer. It takes VDN's options too.

    Args:
        gamma: The discount.
        lambda_: The λ of the targets, along each sequence: 0 trusts the target network, 1 the replayed rewards.
        mixer_size: The units of the mixer's hidden layer.
        hypernetwork_size: The hidden units of the networks that make the mixer's weights.
    """

    reads_state = True

    def __init__(
        self,
        gamma: float = 0.99,
        lambda_: float = 0.0,
        *,
        mixer_size: int = 32,
        hypernetwork_size: int = 64,
        **kwargs: Any,
    ) -> None:
        super().__init__(gamma=gamma, lambda_=lambda_, **kwargs)
        self.mixer_size = count("mixer_size", mixer_size, 1, 2**10)
        self.hypernetwork_size = count("hypernetwork_size", hypernetwork_size, 1, 2**12)

    def build(self) -> None:
        super().build()
        agents = len(self.team_agents)
        self.mixer = MonotonicMixer(self.make_state_encoder(), agents, self.mixer_size, self.hypernetwork_size)
        self.target_mixer = target_of(self.mixer)

    def mix(self, values: Tensor, steps: Batch, target: bool = False) -> Tensor:
        return (self.target_mixer if target else self.mixer)(values, steps["alive"], steps["state"])

    def after_update(self) -> None:
        super().after_update()
        polyak_update(self.target_mixer, self.mixer, when=self.updates_since_copy == 0)
