"""The distributions of continuous actions: a normal one, which is not clipped here, and one passed through tanh."""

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


_LOG_STD_RANGE = (-20.0, 2.0)
_EDGE = 1 - 1e-7  # tanh rounds to 1 in float32, whose inverse is infinite


class SquashedNormal(Normal):
    """Densities are those of the squashed action, in [-1, 1] units."""

    def _logp(self, unsquashed: Tensor, z: Tensor) -> Tensor:
        log_slope = 2 * (math.log(2) - unsquashed - torch.nn.functional.softplus(-2 * unsquashed))
        return -(0.5 * z * z + self.log_std + LOG_ROOT_TWO_PI + log_slope).sum(-1)

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The actions for standard normal `noise`, and their log-densities, both with gradients."""
        unsquashed = self.mean + self.log_std.exp() * noise
        return unsquashed.tanh(), self._logp(unsquashed, noise)

    def logp(self, actions: Tensor) -> Tensor:
        unsquashed = actions.clamp(-_EDGE, _EDGE).atanh()
        return self._logp(unsquashed, (unsquashed - self.mean) / self.log_std.exp())

    def entropy(self) -> Tensor:
        raise NotImplementedError("A squashed normal's entropy has no closed form. Estimate it from `sample`.")


class SquashedGaussian(DiagGaussian):
    """`size` numbers between -1 and 1."""

    squashes = True

    def forward(self, inputs: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> SquashedNormal:
        mean, log_std = inputs.chunk(2, -1)
        return SquashedNormal(mean, log_std.clamp(*_LOG_STD_RANGE))

    def _limited(self, inputs: np.ndarray) -> np.ndarray:
        log_std = np.minimum(np.maximum(inputs[:, self.means :], _LOG_STD_RANGE[0]), _LOG_STD_RANGE[1])
        return np.concatenate([inputs[:, : self.means], log_std], 1)

    def draw(self, inputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        return np.tanh(super().draw(self._limited(inputs), noise))

    def greedy(self, inputs: Tensor) -> Tensor:
        return inputs[:, : self.means].tanh()

    def unsquashed(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of tanh."""
        return np.arctanh(np.minimum(np.maximum(actions, np.float32(-_EDGE)), np.float32(_EDGE)))

    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        unsquashed = self.unsquashed(actions)
        return super().score(self._limited(inputs), unsquashed) + 2 * np.log(np.cosh(unsquashed)).sum(-1)

    def around_mode(self, inputs: np.ndarray) -> np.ndarray:
        """The inputs of a plain normal distribution about the squashed mean, for noise in the action's units."""
        return np.concatenate([np.tanh(inputs[:, : self.means]), inputs[:, self.means :]], 1)
