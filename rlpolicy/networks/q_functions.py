"""Networks that value actions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.networks.layers import value_layers


class DuelingHead(nn.Module):
    """`Q = V + A − mean(A)`, from two streams (Wang et al., 2016)."""

    def __init__(self, in_features: int, sizes: Sequence[int], activation: str, actions: int) -> None:
        super().__init__()
        self.value, self.advantage = (value_layers(in_features, sizes, activation, n) for n in (1, actions))

    def forward(self, features: Tensor) -> Tensor:
        advantages = self.advantage(features)
        return advantages + (self.value(features) - advantages.mean(-1, keepdim=True))


class TwinCritic(nn.Module):
    """Two values of a continuous action. They share an encoder, which is not the actor's."""

    def __init__(self, encoder: nn.Module, in_features: int, sizes: Sequence[int], activation: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.heads = nn.ModuleList(value_layers(in_features, sizes, activation, 1) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> list[Tensor]:
        """Both values, from the `encoder`'s features."""
        inputs = torch.cat([features, actions], -1)
        return [head(inputs).squeeze(-1) for head in self.heads]

    def frozen(self, features: Tensor, actions: Tensor, index: int) -> Tensor:
        """One of the values, with a gradient for the actions alone: an actor's loss must not train the critic."""
        x: Any = torch.cat([features.detach(), actions], -1)
        for layer in self.heads[index].children():
            is_linear = isinstance(layer, nn.Linear)
            x = nn.functional.linear(x, layer.weight.detach(), layer.bias.detach()) if is_linear else layer(x)  # type: ignore[operator]
        return x.squeeze(-1)
