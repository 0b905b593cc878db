"""Networks that make a team's value from its agents' values."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.networks.encoders import Encoder


class MonotonicMixer(nn.Module):
    """Two layers over the agents' values, with weights that hypernetworks make from the state and from who is alive.

    The weights are never negative, so the result never falls when an agent's value rises.
    """

    def __init__(self, encoder: Encoder, agents: int, size: int, hypernetwork_size: int) -> None:
        super().__init__()
        self.encoder, width = encoder, encoder.out_features + agents

        def hypernetwork(hidden: int, outputs: int) -> nn.Module:
            return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, outputs))

        self.first_weights, self.first_bias = hypernetwork(hypernetwork_size, agents * size), nn.Linear(width, size)
        self.last_weights, self.last_bias = hypernetwork(hypernetwork_size, size), hypernetwork(size, 1)

    def forward(self, values: Tensor, alive: Tensor, state: Any) -> Tensor:
        """`[...]`, from `[..., agent]` values. Those of the agents that are not `alive` do not count."""
        leading, agents = values.shape[:-1], values.shape[-1]
        values, alive = (values * alive).reshape(-1, agents, 1), alive.reshape(-1, agents).to(values.dtype)
        encoded = self.encoder(tree_map(lambda leaf: leaf.flatten(0, len(leading) - 1), state))
        features = torch.cat([encoded, alive], -1)
        weights = self.first_weights(features).abs().unflatten(-1, (agents, -1))
        hidden = nn.functional.elu((values * weights).mean(1) + self.first_bias(features))
        return ((hidden * self.last_weights(features).abs()).sum(-1) + self.last_bias(features)[:, 0]).view(leading)
