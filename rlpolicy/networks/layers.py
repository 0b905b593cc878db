"""Multilayer perceptrons and the heads that give a distribution's inputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rlpolicy.distributions.base import Family
from rlpolicy.errors import ConfigError

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": partial(nn.ELU, inplace=True),  # its gradient then comes from its result, with no second `exp`
    "silu": nn.SiLU,
}
MAX_LAYER_WEIGHTS = 2**28

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


class LayerStyle(NamedTuple):
    """What follows each hidden linear layer: a layer normalisation if asked, and then one of `ACTIVATIONS`."""

    activation: str
    layer_norm: bool = False


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    """`layer` with orthogonal weights and no bias to start from."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a QR decomposition rounds by the number of threads, and a seed should give one start
    try:
        nn.init.orthogonal_(layer.weight, gain)
    finally:
        torch.set_num_threads(threads)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def hidden_layers(in_features: int, sizes: Sequence[int], style: LayerStyle) -> list[nn.Module]:
    """A linear layer for each size, each followed by what `style` says."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([in_features, *sizes]):
        if inputs * outputs > MAX_LAYER_WEIGHTS:
            raise ConfigError(
                f"A layer of {inputs:,} by {outputs:,} is past the limit of {MAX_LAYER_WEIGHTS:,} weights. "
                "Choose smaller hidden_sizes."
            )
        layers.append(orthogonal(nn.Linear(inputs, outputs)))
        if style.layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(ACTIVATIONS[style.activation]())
    return layers


def value_layers(
    in_features: int, sizes: Sequence[int], style: LayerStyle, outputs: int, gain: float = 0.1
) -> nn.Sequential:
    """An MLP. With the usual `gain` of its last layer, its first outputs are near zero."""
    last = orthogonal(nn.Linear([in_features, *sizes][-1], outputs), gain)
    return nn.Sequential(*hidden_layers(in_features, sizes, style), last)


class GaussianHead(nn.Module):
    """Logits and means from the features, then learned log standard deviations that do not depend on them."""

    def __init__(self, mean: nn.Module, log_std: Tensor) -> None:
        super().__init__()
        self.mean = mean
        self.log_std = nn.Parameter(log_std)

    def forward(self, features: Tensor) -> Tensor:
        mean = self.mean(features)
        return torch.cat([mean, self.log_std.expand(*mean.shape[:-1], -1)], -1)


def action_head(in_features: int, family: Family, log_std: float) -> nn.Module:
    """An actor's last layer. Small weights make a broad first policy."""
    linear = orthogonal(nn.Linear(in_features, family.input_size - family.means), gain=0.01)
    return GaussianHead(linear, torch.full((family.means,), log_std)) if family.means else linear
