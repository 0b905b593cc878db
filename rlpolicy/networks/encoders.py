"""Encoders turn a batch of stored observations into `[row, out_features]` floats."""

import math

import torch
from torch import Tensor, nn

from rlpolicy.networks.layers import orthogonal
from rlpolicy.networks.normalizers import ObservationNormalizer
from rlpolicy.spaces import Codec


class Encoder(nn.Module):
    """The part of a policy that depends on the observation space."""

    out_features: int

    def observe(self, observations: Tensor, valid: Tensor) -> None:
        """Show a rollout's observations to any normaliser."""


class FlatEncoder(Encoder):
    """Flattens a box, and standardises it if asked."""

    def __init__(self, size: int, normalize: bool) -> None:
        super().__init__()
        self.out_features = size
        self.normalizer = ObservationNormalizer(size) if normalize else None

    def observe(self, observations: Tensor, valid: Tensor) -> None:
        if self.normalizer is not None:
            self.normalizer.observe(observations, valid)

    def forward(self, observations: Tensor) -> Tensor:
        features = observations.reshape(-1, self.out_features)
        return features if self.normalizer is None else self.normalizer(features)


class OneHotEncoder(Encoder):
    """One input for each category."""

    categories: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.out_features = size
        self.register_buffer("categories", torch.arange(size, dtype=torch.float32), persistent=False)

    def forward(self, observations: Tensor) -> Tensor:
        return (observations.unsqueeze(-1) == self.categories).to(self.categories.dtype)


class ImageEncoder(Encoder):
    """The Atari CNN of Mnih et al. (2015), or a small one for images under 36 pixels a side.

    Channels are the shorter of the first and last axes (the last on a tie); a 2-D image has one.
    Pixels are divided by the space's upper bound.
    """

    def __init__(self, shape: tuple[int, ...], brightest: float) -> None:
        super().__init__()
        self.shape = shape if len(shape) == 3 else (1, *shape)
        self.channels_last = len(shape) == 3 and shape[2] <= shape[0]
        self.brightest = brightest
        channels, *sides = (shape[2], *shape[:2]) if self.channels_last else self.shape
        if min(sides) >= 36:
            plan, self.out_features = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512
        else:
            plan, self.out_features = [(16, 3, 1, 1), (32, 3, 2, 1)], 128
        layers: list[nn.Module] = []
        for width, kernel, stride, padding in plan:
            layers += [orthogonal(nn.Conv2d(channels, width, kernel, stride, padding)), nn.ReLU()]
            channels, sides = width, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        dense = orthogonal(nn.Linear(channels * math.prod(sides), self.out_features))
        self.dense = nn.Sequential(nn.Flatten(), dense, nn.ReLU())
        self.convolutions = nn.Sequential(*layers)

    def forward(self, observations: Tensor) -> Tensor:
        images = observations.reshape(-1, *self.shape).to(next(self.parameters()).dtype) / self.brightest
        return self.dense(self.convolutions(images.permute(0, 3, 1, 2) if self.channels_last else images))


def encoder_for(codec: Codec, normalize: bool) -> Encoder:
    """The default encoder. Categories, masks and images are never normalised."""
    if codec.kind == "category":
        return OneHotEncoder(codec.size)
    if codec.kind == "image":
        return ImageEncoder(codec.shape, codec.largest)
    return FlatEncoder(codec.size, normalize and codec.kind == "values")
