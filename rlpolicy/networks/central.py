"""The critic of a team, which is used in training only."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.networks.encoders import Encoder
from rlpolicy.networks.layers import value_layers


class CentralCritic(nn.Module):
    """An MLP over the global state, one agent's observation, and `extra_features` more. It has no memory."""

    def __init__(
        self,
        state_encoder: Encoder,
        observation_encoder: Encoder,
        extra_features: int,
        sizes: Sequence[int],
        outputs: int,
        activation: str,
    ) -> None:
        super().__init__()
        self.state_encoder, self.observation_encoder = state_encoder, observation_encoder
        width = self.state_encoder.out_features + self.observation_encoder.out_features + extra_features
        self.layers = value_layers(width, sizes, activation, outputs)

    def observe(self, state: Any, obs: Any, valid: Tensor) -> None:
        """Show a rollout to the normalisers."""
        self.state_encoder.observe(state, valid)
        self.observation_encoder.observe(obs, valid)

    def forward(self, state: Any, obs: Any, extra: Tensor) -> Tensor:
        """`[..., outputs]`, where the leading axes are those of `extra`."""
        leading = extra.shape[:-1]
        if len(leading) > 1:
            state, obs = tree_map(lambda leaf: leaf.flatten(0, len(leading) - 1), (state, obs))
        parts = [self.state_encoder(state), self.observation_encoder(obs), extra.flatten(0, -2)]
        return self.layers(torch.cat(parts, -1)).unflatten(0, leading)
