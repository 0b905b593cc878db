"""Multilayer perceptrons and the heads that give a distribution's inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from rlpolicy.distributions.base import Family

_CACHED_ELEMENTS = 2**16  # two blocks of this many floats fit a core's own cache
_MIN_FAST_ELU = 2**14  # elements; with fewer, five calls cost more than they save


def has_fast_elu(x: Tensor) -> bool:
    """Whether `fast_elu_` applies to `x`, and is faster than torch's."""
    return x.is_cpu and x.dtype == torch.float32 and x.is_contiguous() and x.numel() >= _MIN_FAST_ELU


def fast_elu_(x: Tensor) -> Tensor:
    """`max(x, exp(min(x, 0)) − 1)` in place, in blocks that stay in the cache. `exp2` is far faster than `expm1`."""
    for block in x.view(-1).split(_CACHED_ELEMENTS):
        torch.maximum(block, block.clamp_max(0).mul_(math.log2(math.e)).exp2_().sub_(1), out=block)
    return x


class ELU(nn.ELU):
    """ELU in place, so that its gradient comes from its result. It is faster on large batches that need no gradient."""

    def __init__(self) -> None:
        super().__init__(inplace=True)

    def forward(self, input: Tensor) -> Tensor:
        is_plain = not (torch.compiler.is_compiling() or torch.is_grad_enabled()) and self.alpha == 1
        return fast_elu_(input) if is_plain and has_fast_elu(input) else super().forward(input)


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": ELU,
    "silu": nn.SiLU,
}
MAX_LAYER_WEIGHTS = 2**28
_WEIGHTS_BEFORE_COUNTING = 2**23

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


@dataclass
class Sketch:
    """What has been made within `sketching`: the weights of `linear`, and a hidden layer past the limit, if any."""

    weights: int = 0
    too_large: nn.Linear | None = None

    @property
    def is_real(self) -> bool:
        """Whether every layer has its weights."""
        return self.weights <= _WEIGHTS_BEFORE_COUNTING


_sketch: ContextVar[Sketch | None] = ContextVar("sketch", default=None)


@contextmanager
def sketching() -> Iterator[Sketch]:
    """Within this block, once `linear` has made some millions of weights, its layers have shapes but no memory."""
    token = _sketch.set(sketch := Sketch())
    try:
        yield sketch
    finally:
        _sketch.reset(token)


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2), bias: bool = True) -> nn.Linear:
    """An `orthogonal` linear layer."""
    if (sketch := _sketch.get()) is not None:
        sketch.weights += inputs * outputs
        if not sketch.is_real:
            return nn.Linear(inputs, outputs, bias, device="meta")
    return orthogonal(nn.Linear(inputs, outputs, bias), gain)


def hidden_layers(in_features: int, sizes: Sequence[int], style: LayerStyle) -> list[nn.Module]:
    """A linear layer for each size, each followed by what `style` says."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([in_features, *sizes]):
        layers.append(layer := linear(inputs, outputs))
        if inputs * outputs > MAX_LAYER_WEIGHTS and (sketch := _sketch.get()) is not None:
            sketch.too_large = layer
        if style.layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(ACTIVATIONS[style.activation]())
    return layers


def value_layers(
    in_features: int, sizes: Sequence[int], style: LayerStyle, outputs: int, gain: float = 0.1
) -> nn.Sequential:
    """An MLP. With the usual `gain` of its last layer, its first outputs are near zero."""
    last = linear([in_features, *sizes][-1], outputs, gain)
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
    last = linear(in_features, family.input_size - family.means, gain=0.01)
    return GaussianHead(last, torch.full((family.means,), log_std)) if family.means else last
