"""Running statistics that keep observations and values near unit scale."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.functional.returns import rewards_so_far
from rlpolicy.ranks import from_all_ranks

OBSERVATION_CLIP = 10.0
_BLOCK_NUMBERS = 2**20
LARGEST_STORED = float(np.finfo(np.float32).max)

# Relative to a feature's size: a range that float32 cuts into under 1,000 steps, and one that is float64's rounding.
_BLURRED, _ROUNDING = 2.0**-14, 2.0**-48
_LOST = 2.0**-20  # a range of under 16 steps
_LARGE_CONSTANT = 2.0**20  # from here, float32 would lose a later change of under an eighth
_SMALLEST_STORED = 1e-30


@dataclass(frozen=True)
class Moments:
    """The count, mean and variance of some rows, in float64."""

    count: float
    mean: np.ndarray
    variance: np.ndarray

    @staticmethod
    def of(values: Tensor, valid: Tensor) -> "Moments":
        """The moments of the valid rows on all ranks. `valid` covers the leading axes of `values`."""
        is_remote = not (values.is_cpu or values.is_mps)  # Apple's GPUs have no float64
        local = Moments._on_device(values, valid) if is_remote else Moments._on_host(values, valid)
        return reduce(Moments.merge, from_all_ranks(local))

    @staticmethod
    def _on_device(values: Tensor, valid: Tensor) -> "Moments":
        """Only the result leaves the device."""
        keep = valid.reshape(-1, 1).to(values.device)
        rows, count = values.detach().reshape(len(keep), -1).masked_fill(~keep, 0), keep.sum(0, dtype=torch.float64)
        mean = rows.sum(0, dtype=torch.float64) / count.clamp(min=1)
        variance = (rows - mean).masked_fill_(~keep, 0).square_().sum(0) / count.clamp(min=1)
        numbers = torch.cat([count, mean, variance]).numpy(force=True)
        return Moments(float(numbers[0]), *numbers[1:].reshape(2, -1))

    @staticmethod
    def _on_host(values: Tensor, valid: Tensor) -> "Moments":
        """In blocks, because float64 copies of a whole rollout would take more memory than all the rest."""
        keep, rows = valid.cpu().reshape(-1), values.detach().cpu().reshape(valid.numel(), -1)
        size = max(_BLOCK_NUMBERS // max(rows.shape[1], 1), 1)
        blocks = zip(rows.split(size), keep.split(size), strict=True)
        return reduce(Moments.merge, (Moments._of_block(some.double().numpy(), kept.numpy()) for some, kept in blocks))

    @staticmethod
    def _of_block(rows: np.ndarray, keep: np.ndarray) -> "Moments":
        if not keep.all():
            rows = rows.compress(keep, 0)
        # Products with a vector of ones sum a tall, thin matrix far faster than `sum(0)`.
        ones, count = np.ones(len(rows)), max(len(rows), 1)
        mean = ones.dot(rows) / count
        return Moments(len(rows), mean, ones.dot(np.square(rows - mean)) / count)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows together."""
        count = self.count + other.count
        share, shift = other.count / max(count, 1), other.mean - self.mean
        variance = (1 - share) * self.variance + share * other.variance + share * (1 - share) * shift**2
        return Moments(count, self.mean + share * shift, variance)


class _Accumulator(nn.Module):
    """Keeps its moments outside buffers, which `.to()` would cast and DDP would overwrite."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = Moments(0, np.zeros(size), np.zeros(size))

    def get_extra_state(self) -> Tensor:
        return torch.from_numpy(np.hstack([self.moments.count, self.moments.mean, self.moments.variance]))

    def set_extra_state(self, state: Tensor) -> None:
        numbers = state.cpu().numpy().copy()
        self.moments = Moments(float(numbers[0]), *numbers[1:].reshape(2, len(self.moments.mean)))


class ObservationNormalizer(_Accumulator):
    """Standardises each feature and clips it to ±10.

    What `observe` learns is applied only by `refresh`, so acting and the loss see the same numbers.
    A feature that has never varied gives 0 whatever its value, because no weight has learned what a change means.

    Attributes:
        origin, unit: `None`, unless a feature would lose its changes in a float32. Then features are stored as
            `(raw - origin) / unit`, and the statistics are of those. Every other feature has 0 and 1.
    """

    mean: Tensor
    inverse_std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("inverse_std", torch.ones(size))
        self.origin: np.ndarray | None = None
        self.unit: np.ndarray | None = None

    def get_extra_state(self) -> Tensor:
        moments = super().get_extra_state()
        if self.origin is None or self.unit is None:
            return moments
        return torch.from_numpy(np.hstack([moments.numpy(), self.origin, self.unit]))

    def set_extra_state(self, state: Tensor) -> None:
        size = len(self.mean)
        super().set_extra_state(state[: 1 + 2 * size])
        rest = state[1 + 2 * size :].cpu().numpy().copy()
        self.origin, self.unit = rest.reshape(2, size) if len(rest) else (None, None)

    def choose_origin(self, low: np.ndarray, high: np.ndarray, only_if_lost: bool = False) -> None:
        """Choose from the extremes of the first raw observations. The output for those stays as it was.

        With `only_if_lost`, a feature that float32 merely blurs keeps its own numbers.
        """
        size, spread = np.maximum(np.abs(low), np.abs(high)), high - low
        moves = (spread > size * _ROUNDING) | (spread >= 1)
        is_far = np.where(moves, spread < size * _BLURRED, size >= _LARGE_CONSTANT)
        if only_if_lost:
            is_far &= moves & (spread < size * _LOST)
        scale = np.where(is_far & moves, spread, size)
        is_tiny = (scale > 0) & (scale < _SMALLEST_STORED)
        if not self.moments.count and (is_far | is_tiny).any():
            self.origin, self.unit = origin, unit = np.where(is_far, low, 0), np.where(is_tiny, scale, 1)
            self.mean.copy_(torch.from_numpy(-origin / unit))
            self.inverse_std.copy_(torch.from_numpy(unit))

    def centred(self, raw: np.ndarray) -> np.ndarray:
        """Raw observations, measured from `origin`."""
        with np.errstate(over="ignore"):
            rows = (raw.reshape(-1, len(self.origin)) - self.origin) / self.unit  # type: ignore[arg-type]
        if (np.isfinite(raw).ravel() & (np.abs(rows) > LARGEST_STORED).ravel()).any():
            raise EnvError(
                "a feature of the observation has grown to more than 1e38 times its size in the first rollout, which "
                "float32 cannot hold; show its logarithm, or declare it as float32"
            )
        return rows.reshape(raw.shape)

    def observe(self, observations: Tensor, valid: Tensor) -> None:
        """Add the valid observations of all ranks to the statistics."""
        self.moments = self.moments.merge(Moments.of(observations, valid))

    def refresh(self) -> None:
        """Start using everything observed so far."""
        if self.moments.count:
            # No epsilon is added: it would erase a feature that is small in its own units. A computed constant
            # may flicker in its last bit, but in a large number that bit is a whole count.
            std, size = np.sqrt(self.moments.variance), np.abs(self.moments.mean)
            rounding = np.where(size < _LARGE_CONSTANT, size * np.finfo(np.float32).eps, 0)
            inverse = np.divide(1, std, out=np.zeros_like(std), where=std > rounding)
            self.mean.copy_(torch.from_numpy(self.moments.mean))
            self.inverse_std.copy_(torch.from_numpy(inverse).clamp(max=torch.finfo(self.inverse_std.dtype).max))

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) * self.inverse_std).clamp(-OBSERVATION_CLIP, OBSERVATION_CLIP)


@contextmanager
def refusing_blind_clips(network: nn.Module) -> Iterator[None]:
    """Within this, a normaliser that has no statistics refuses the values that it would otherwise clip unscaled."""

    def check(normalizer: Any, inputs: tuple[Tensor, ...]) -> None:
        if (((inputs[0] - normalizer.mean) * normalizer.inverse_std).abs() > OBSERVATION_CLIP).any():
            raise ConfigError(
                f"An observation is past ±{OBSERVATION_CLIP:g}, where a normaliser clips it, and only a Trainer fits "
                "normalisers. Scale the observations, or build the policy with normalize_observations=False."
            )

    with ExitStack() as hooks:
        for module in network.modules():
            if not isinstance(module, ObservationNormalizer) or module.moments.count:
                continue
            if module.origin is not None or not module.mean.any():  # else the user has set the mean
                hooks.enter_context(module.register_forward_pre_hook(check))
        yield


class RewardScale(_Accumulator):
    """The root mean square of discounted reward sums: the unit in which a critic learns.

    Rewards are never rewritten. The standard deviation would not do: it is 0 for a constant return.
    The scale is at least a third of the largest reward, or rare rewards would be huge in its units, and
    the critic's gradient would drown the actor's in whatever they share.
    """

    scale: Tensor
    largest: Tensor

    def __init__(self) -> None:
        super().__init__(1)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("largest", torch.zeros(()))
        self._carry: Tensor | None = None

    @property
    def unfinished_sums(self) -> Tensor | None:
        """The discounted sums of the episodes that go on. They are this rank's own, so no part of the state."""
        return self._carry

    @unfinished_sums.setter
    def unfinished_sums(self, sums: Tensor | None) -> None:
        self._carry = None if sums is None else sums.to(self.scale.device)

    def forget_episodes(self) -> None:
        """The next rewards belong to new episodes."""
        self._carry = None

    def observe(self, rewards: Tensor, ends: Tensor, valid: Tensor, gamma: float) -> None:
        """Update the scale from `[time, env]` rewards that follow the last ones observed."""
        if self._carry is None or self._carry.shape != rewards.shape[1:]:
            self._carry = torch.zeros_like(rewards[0])
        sums, self._carry = rewards_so_far(rewards, ends, gamma, self._carry)
        self.moments = self.moments.merge(Moments.of(sums, valid))
        largest = max(self.largest.item(), *from_all_ranks(rewards.abs().max().item()))
        self.largest.fill_(largest)
        size = max(float(np.sqrt(self.moments.variance + self.moments.mean**2)[0]), largest / 3)
        self.scale.fill_(size if size > 1e-30 else 1.0)

    def forward(self, values: Tensor) -> Tensor:
        """A critic's outputs in the reward's own units."""
        return values * self.scale


@contextmanager
def keeping_statistics(network: nn.Module) -> Iterator[None]:
    """Afterwards, the normalisers and scales that already had statistics forget what they have observed in this."""
    fitted = [module for module in network.modules() if isinstance(module, _Accumulator) and module.moments.count]
    before = [copy.deepcopy(module.state_dict()) for module in fitted]
    yield
    for module, state in zip(fitted, before, strict=True):
        module.load_state_dict(state)
