"""Encoders turn a batch of stored observations into `[row, out_features]` floats."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from rlpolicy.networks.layers import linear, orthogonal
from rlpolicy.networks.memory import ColumnFeatures
from rlpolicy.networks.normalizers import ObservationNormalizer
from rlpolicy.spaces.images import height_axis

_ENTITY_FEATURES = 64


class Encoder(nn.Module):
    """The part of a policy that depends on the observation space."""

    out_features: int

    def observe(self, observations: Any, valid: Tensor) -> None:
        """Show observations to any normaliser. `valid` covers all their leading axes."""


class FlatEncoder(Encoder):
    """Flattens a box, and standardises it if asked."""

    def __init__(self, size: int, normalize: bool, path: str = "obs") -> None:
        super().__init__()
        self.out_features, self.path = size, path
        self.normalizer = ObservationNormalizer(size) if normalize else None

    def observe(self, observations: Tensor, valid: Tensor) -> None:
        if self.normalizer is not None:
            self.normalizer.observe(observations, valid)

    def forward(self, observations: Tensor) -> Tensor:
        features = observations.reshape(-1, self.out_features)
        return features if self.normalizer is None else self.normalizer(features)


class OneHotEncoder(Encoder):
    """One input for each category of each column."""

    def __init__(self, columns: list[int]) -> None:
        super().__init__()
        self.columns, self.features = len(columns), ColumnFeatures(columns)
        self.out_features = self.features.out_features

    def forward(self, observations: Tensor) -> Tensor:
        return self.features(observations.reshape(-1, self.columns))


class ImageEncoder(Encoder):
    """The Atari CNN of Mnih et al. (2015), or a small one for images under 36 pixels a side.

    Every axis but the two sides becomes channels, and so do stacked frames. Pixels are scaled by their range;
    where that is unknown, they are standardised like any other numbers.
    """

    def __init__(self, codec: Any, normalize: bool, frames: int = 1) -> None:
        super().__init__()
        self.path, self.pixels, self.frames = codec.path, codec.pixels, frames
        self.normalizer = ObservationNormalizer(len(codec.columns)) if normalize and self.pixels is None else None
        axis = height_axis(codec.shape)
        sides = list(codec.shape[axis : axis + 2])
        self.shape = (frames * math.prod(codec.shape[:axis]), *sides, math.prod(codec.shape[axis + 2 :]))
        self.small, channels = min(sides) < 36, self.shape[0] * self.shape[-1]
        if self.small:
            plan, self.out_features = [(16, 3, 1, 1), (32, 3, 2, 1)], 128
        else:
            plan, self.out_features = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)], 512
        layers: list[nn.Module] = []
        for width, kernel, stride, padding in plan:
            layers += [orthogonal(nn.Conv2d(channels, width, kernel, stride, padding)), nn.ReLU()]
            channels, sides = width, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        dense = linear(channels * math.prod(sides), self.out_features)
        self.dense = nn.Sequential(nn.Flatten(), dense, nn.ReLU())
        self.convolutions = nn.Sequential(*layers)

    def observe(self, observations: Tensor, valid: Tensor) -> None:
        if self.normalizer is not None:
            self.normalizer.observe(observations.reshape(*valid.shape, self.frames, -1)[..., -1, :], valid)

    def forward(self, observations: Tensor) -> Tensor:
        if self.normalizer is not None:
            observations = self.normalizer(observations.reshape(-1, len(self.normalizer.mean)))
        # Channels last in memory, which the CPU's convolutions are much quicker on.
        pixels = observations.reshape(-1, *self.shape).permute(0, 2, 3, 1, 4)
        images = pixels.flatten(3).contiguous().permute(0, 3, 1, 2).to(next(self.parameters()).dtype)
        return self.dense(self.convolutions(self._scaled(images)))

    def _scaled(self, images: Tensor) -> Tensor:
        if self.pixels is None or self.pixels[0] < 0:
            return images
        if self.small:  # often a grid of small codes in a space that goes to 255; a logarithm keeps them apart
            return (images + 1).log() / math.log1p(self.pixels[1])
        return images / self.pixels[1]


class NestedEncoder(Encoder):
    """An encoder for each key, with their features side by side. It reads no other key."""

    def __init__(self, children: dict[Any, Encoder]) -> None:
        super().__init__()
        self.keys, self.parts = list(children), nn.ModuleList(children.values())
        self.out_features = sum(child.out_features for child in children.values())

    def observe(self, observations: Any, valid: Tensor) -> None:
        for key, part in zip(self.keys, self.parts, strict=True):
            part.observe(observations[key], valid)  # type: ignore[operator]

    def forward(self, observations: Any) -> Tensor:
        features = [part(observations[key]) for key, part in zip(self.keys, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, -1)


def _each(encoder: Encoder, observations: Any, count: int) -> Tensor:
    """`[row, count, features]` from observations with an axis of `count` after the rows."""
    features = encoder(tree_map(lambda leaf: leaf.flatten(0, 1), observations))
    return features.reshape(-1, count, encoder.out_features)


class SetEncoder(Encoder):
    """One network for every entity, then the mean and the maximum over the real ones, and their number.

    Neither the order of the entities nor the padding changes its output.
    """

    def __init__(self, item: Encoder) -> None:
        super().__init__()
        self.item, self.out_features = item, 2 * _ENTITY_FEATURES + 1
        first, second = (linear(n, _ENTITY_FEATURES) for n in (item.out_features, _ENTITY_FEATURES))
        self.entity = nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

    def observe(self, observations: Any, valid: Tensor) -> None:
        self.item.observe(observations["items"], observations["mask"] & valid.unsqueeze(-1))

    def forward(self, observations: Any) -> Tensor:
        real = observations["mask"].unsqueeze(-1)
        features = torch.where(real, self.entity(_each(self.item, observations["items"], real.shape[1])), 0)
        count = real.to(features.dtype).sum(1)
        return torch.cat([features.sum(1) / count.clamp(min=1), features.amax(1), (count + 1).log()], -1)


class StackEncoder(Encoder):
    """The features of each of several frames, side by side."""

    def __init__(self, frame: Encoder, frames: int) -> None:
        super().__init__()
        self.frame, self.frames, self.out_features = frame, frames, frame.out_features * frames

    def observe(self, observations: Any, valid: Tensor) -> None:
        self.frame.observe(tree_map(lambda leaf: leaf.select(valid.dim(), -1), observations), valid)

    def forward(self, observations: Any) -> Tensor:
        return _each(self.frame, observations, self.frames).flatten(1)


def encoder_for(codec: Any, normalize: bool, frames: int = 1) -> Encoder:
    """The default encoder of a codec's observations. Categories, masks and pixels are never normalised."""
    if codec.kind == "nested":
        return NestedEncoder({key: encoder_for(child, normalize, frames) for key, child in codec.children.items()})
    if codec.kind == "image":
        return ImageEncoder(codec, normalize, frames)
    if frames > 1:
        return StackEncoder(encoder_for(codec, normalize), frames)
    if codec.kind == "sequence":
        return SetEncoder(encoder_for(codec.item, normalize))
    if codec.kind in ("category", "categories"):
        return OneHotEncoder(codec.columns)
    return FlatEncoder(len(codec.columns), normalize and codec.kind == "values", codec.path)
