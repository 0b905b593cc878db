"""The distribution of a continuous action."""

import math

import numpy as np
import torch
from torch import Tensor

from rlpolicy.distributions.base import Distribution

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class DiagGaussian(Distribution):
    """Its inputs are the means, then the log standard deviations. Samples are not clipped here."""

    def __init__(self, inputs: Tensor) -> None:
        self.mean, self.log_std = inputs.chunk(2, -1)

    def logp(self, actions: Tensor) -> Tensor:
        z = (actions - self.mean) / self.log_std.exp()
        return -(torch.addcmul(self.log_std, z, z, value=0.5) + _LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + _LOG_ROOT_TWO_PI)).sum(-1)

    @staticmethod
    def noise(shape: tuple[int, ...], generator: torch.Generator | None) -> np.ndarray:
        return torch.randn(shape, generator=generator, dtype=torch.float32).numpy()

    @staticmethod
    def draw(inputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        size = noise.shape[-1]
        return inputs[..., :size] + np.exp(inputs[..., size:]) * noise

    @staticmethod
    def mode(inputs: np.ndarray) -> np.ndarray:
        return inputs[..., : inputs.shape[-1] // 2]

    @classmethod
    def act(cls, inputs: np.ndarray, noise: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        size = inputs.shape[-1] // 2
        terms = inputs[:, size:] if noise is None else inputs[:, size:] + 0.5 * noise * noise
        logp = -size * _LOG_ROOT_TWO_PI - np.add.reduce(terms, -1)
        return cls.mode(inputs) if noise is None else cls.draw(inputs, noise), logp
