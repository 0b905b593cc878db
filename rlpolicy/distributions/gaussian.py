"""The distributions of continuous actions: a normal one, which is not clipped here, and one passed through tanh."""

import math

import torch
from torch import Tensor

from rlpolicy.distributions.base import Distribution, Family
from rlpolicy.distributions.draws import LOG_ROOT_TWO_PI, LOG_STD_RANGE, TANH_EDGE, GaussianDraws, SquashedDraws


class Normal(Distribution):
    """Independent normal distributions along the last axis."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mean, self.log_std = mean, log_std

    def logp(self, actions: Tensor) -> Tensor:
        z = (actions - self.mean) / self.log_std.exp()
        return -(torch.addcmul(self.log_std, z, z, value=0.5) + LOG_ROOT_TWO_PI).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (0.5 + LOG_ROOT_TWO_PI)).sum(-1)


class DiagGaussian(GaussianDraws, Family):
    """`size` numbers."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.means = size

    def forward(self, inputs: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> Normal:
        return Normal(*inputs.chunk(2, -1))

    def greedy(self, inputs: Tensor) -> Tensor:
        return inputs[..., : self.means]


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
        unsquashed = actions.clamp(-TANH_EDGE, TANH_EDGE).atanh()
        return self._logp(unsquashed, (unsquashed - self.mean) / self.log_std.exp())

    def entropy(self) -> Tensor:
        raise NotImplementedError("A squashed normal's entropy has no closed form. Estimate it from `sample`.")


class SquashedGaussian(SquashedDraws, DiagGaussian):
    """`size` numbers between -1 and 1."""

    def forward(self, inputs: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> SquashedNormal:
        mean, log_std = inputs.chunk(2, -1)
        return SquashedNormal(mean, log_std.clamp(*LOG_STD_RANGE))

    def greedy(self, inputs: Tensor) -> Tensor:
        return inputs[..., : self.means].tanh()
