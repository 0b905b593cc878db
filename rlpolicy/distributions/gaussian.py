"""The distribution of a continuous action. Samples are not clipped here."""

import math

import numpy as np
import torch
from torch import Tensor

from rlpolicy.distributions.base import Distribution, Family

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Normal(Distribution):
    """Independent normal distributions along the last axis."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def logp(self, actions: Tensor) -> Tensor:
        z = (actions - self.mean) / self.log_std.exp()
        return -(torch.addcmul(self.log_std, z, z, value=0.5) + LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + LOG_ROOT_TWO_PI)).sum(-1)


class DiagGaussian(Family):
    """`size` numbers."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.means = size

    def forward(self, inputs: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> Normal:
        return Normal(*inputs.chunk(2, -1))

    def noise(self, shape: tuple[int, ...], generator: torch.Generator | None) -> np.ndarray:
        return torch.randn((*shape, self.means), generator=generator, dtype=torch.float32).numpy()

    def draw(self, inputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        mean = inputs[:, : self.means]
        return mean if noise is None else mean + np.exp(inputs[:, self.means :]) * noise

    def greedy(self, inputs: Tensor) -> Tensor:
        return inputs[:, : self.means]

    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        log_std = inputs[:, self.means :]
        z = (actions - inputs[:, : self.means]) / np.exp(log_std)
        return -self.means * LOG_ROOT_TWO_PI - np.add.reduce(log_std + 0.5 * z * z, -1)
