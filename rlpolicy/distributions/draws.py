"""Drawing and scoring actions in numpy, where a call costs far less than in torch.

Each built-in `Family` has one of these classes as its first base. A runner process gets that part alone, and so need
not import torch. The methods take `[row, inputs]` that are already masked.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rlpolicy.errors import MaskError

if TYPE_CHECKING:
    import torch

Generator: TypeAlias = "torch.Generator | np.random.Generator | None"
"""Where noise comes from. `None` is torch's global generator."""

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
LOG_STD_RANGE = (-20.0, 2.0)
TANH_EDGE = 1 - 1e-7  # tanh rounds to 1 in float32, whose inverse is infinite


def _random(shape: tuple[int, ...], generator: Generator, is_normal: bool) -> np.ndarray:
    if isinstance(generator, np.random.Generator):
        return (generator.standard_normal if is_normal else generator.random)(shape, np.float32)
    import torch

    draw, device = torch.randn if is_normal else torch.rand, None if generator is None else generator.device
    return draw(shape, generator=generator, dtype=torch.float32, device=device).numpy(force=True)


def uniform(shape: tuple[int, ...], generator: Generator) -> np.ndarray:
    """Numbers from 0 up to 1."""
    return _random(shape, generator, is_normal=False)


def gumbel(shape: tuple[int, ...], generator: Generator) -> np.ndarray:
    """Finite noise. The largest logit after adding it is a sample of the softmax."""
    return -np.log(-np.log(np.maximum(uniform(shape, generator), np.float32(1e-30))))


def _log_softmax_at(logits: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The log-probability of each `chosen` entry of the last axis, in the shape of `chosen`."""
    table = logits.reshape(-1, logits.shape[-1])
    shifted = table - np.maximum.reduce(table, 1, keepdims=True)
    totals = np.log(np.add.reduce(np.exp(shifted), 1))
    return (shifted[np.arange(len(table)), chosen.ravel().astype(np.intp)] - totals).reshape(chosen.shape)


class Draws(ABC):
    """Drawing is a pure function of noise, so a rollout's noise is made at once.

    Attributes:
        logits: The inputs start with this many logits, and a mask has one entry for each.
        means: Then come this many means, and as many log standard deviations.
        context: Then this many features for autoregressive draws.
        walks: Whether it can draw from action trees.
        squashes: Whether samples pass through tanh.
    """

    logits = 0
    means = 0
    context = 0
    walks = False
    squashes = False

    @abstractmethod
    def noise(self, shape: tuple[int, ...], generator: Generator) -> np.ndarray:
        """Noise for `draw`, for a batch of this shape."""

    @abstractmethod
    def draw(self, inputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        """One sample for each row; without noise, the most likely action."""

    @abstractmethod
    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """The log-probability of each row's action. Only the masks of a tree must be given."""


class CategoricalDraws(Draws):
    """Those of `Categorical`."""

    def noise(self, shape: tuple[int, ...], generator: Generator) -> np.ndarray:
        return gumbel((*shape, self.logits), generator)

    def draw(self, inputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        return (inputs if noise is None else inputs + noise).argmax(-1)

    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        if inputs.size > 2048 or mask is not None:
            return _log_softmax_at(inputs if mask is None else np.where(mask, inputs, -np.inf), actions)
        total = np.logaddexp.reduce(inputs.T.astype(np.float64, "C"))
        return (inputs[np.arange(len(actions)), actions] - total).astype(inputs.dtype)


class MultiCategoricalDraws(Draws):
    """Those of `MultiCategorical`."""

    sizes: list[int]
    offsets: list[int]
    _places: np.ndarray
    _real: np.ndarray

    def _table(self, logits: np.ndarray) -> np.ndarray:
        return np.where(self._real, logits[..., self._places], -np.inf)

    def noise(self, shape: tuple[int, ...], generator: Generator) -> np.ndarray:
        return gumbel((*shape, self.logits), generator)

    def draw(self, inputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        return self._table(inputs if noise is None else inputs + noise).argmax(-1)

    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        table = self._table(inputs if mask is None else np.where(mask, inputs, -np.inf))
        return _log_softmax_at(table, actions.reshape(len(actions), -1)).sum(1)


class GaussianDraws(Draws):
    """Those of `DiagGaussian`."""

    def noise(self, shape: tuple[int, ...], generator: Generator) -> np.ndarray:
        return _random((*shape, self.means), generator, is_normal=True)

    def draw(self, inputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        mean = inputs[:, : self.means]
        return mean if noise is None else mean + np.exp(inputs[:, self.means :]) * noise

    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        log_std = inputs[:, self.means :]
        z = (actions - inputs[:, : self.means]) / np.exp(log_std)
        return -self.means * LOG_ROOT_TWO_PI - np.add.reduce(log_std + 0.5 * z * z, -1)


class SquashedDraws(GaussianDraws):
    """Those of `SquashedGaussian`."""

    squashes = True

    def _limited(self, inputs: np.ndarray) -> np.ndarray:
        log_std = np.minimum(np.maximum(inputs[:, self.means :], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
        return np.concatenate([inputs[:, : self.means], log_std], 1)

    def draw(self, inputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        return np.tanh(super().draw(self._limited(inputs), noise))

    def unsquashed(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of tanh."""
        return np.arctanh(np.minimum(np.maximum(actions, np.float32(-TANH_EDGE)), np.float32(TANH_EDGE)))

    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        unsquashed = self.unsquashed(actions)
        return super().score(self._limited(inputs), unsquashed) + 2 * np.log(np.cosh(unsquashed)).sum(-1)

    def around_mode(self, inputs: np.ndarray) -> np.ndarray:
        """The inputs of a plain normal distribution about the squashed mean, for noise in the action's units."""
        return np.concatenate([np.tanh(inputs[:, : self.means]), inputs[:, self.means :]], 1)

    def without_tanh(self) -> GaussianDraws:
        """The draws that go with `around_mode`."""
        plain = GaussianDraws()
        plain.means = self.means
        return plain


class MixedDraws(Draws):
    """Those of `Mixed`."""

    choices: Draws
    numbers: Draws
    _back: np.ndarray

    def noise(self, shape: tuple[int, ...], generator: Generator) -> np.ndarray:
        return np.concatenate([self.choices.noise(shape, generator), self.numbers.noise(shape, generator)], -1)

    def draw(self, inputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        first, second = (None, None) if noise is None else np.split(noise, [self.logits], 1)
        parts = self.choices.draw(inputs[:, : self.logits], first), self.numbers.draw(inputs[:, self.logits :], second)
        return np.concatenate(parts, 1, dtype=np.float32, casting="unsafe")[:, self._back]

    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        choices, numbers = np.split(actions[:, np.argsort(self._back)], [-self.means], 1)
        logp = self.choices.score(inputs[:, : self.logits], choices, mask)
        return logp + self.numbers.score(inputs[:, self.logits :], numbers)


def tree_paths(tree: Any, sizes: Sequence[int]) -> np.ndarray:
    """Every whole action in `tree`, as `[action, level]`. A branch that stops early holds none, but not all may."""
    branches: list[tuple[tuple[int, ...], Any]] = [((), tree or {})]
    try:
        for _ in sizes:
            branches = [((*path, key), child) for path, node in branches for key, child in node.items()]
        paths = np.array([path for path, _ in branches]).reshape(-1, len(sizes))
        if paths.dtype.kind == "U" and np.char.isdecimal(paths).all():  # JSON's keys are always text
            paths = paths.astype(np.int64)
        sound = not len(paths) or (paths.dtype.kind in "iu" and ((paths >= 0) & (paths < sizes)).all())
    except (AttributeError, TypeError, ValueError, OverflowError):
        sound = False
    if not sound or any(leaf for _, leaf in branches) or (tree and not branches and _depth(tree) < len(sizes)):
        raise MaskError(
            f"valid_action_tree must be dicts {len(sizes)} deep, with whole-number keys under {list(sizes)} "
            f"and empty leaves, but it is {tree!r:.200}"
        )
    return paths.astype(np.int64)


def _depth(tree: Mapping[Any, Any]) -> int:
    return 1 + max(map(_depth, tree.values())) if tree else 0


class TreeDraws(MultiCategoricalDraws):
    """Those of `TreeCategorical`."""

    walks = True
    mode: str
    allow_nop: bool
    draws: int

    def _shift_after(self, earlier: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """What an autoregressive draw adds to its logits, for each row's `earlier` draw."""
        raise NotImplementedError

    def noise(self, shape: tuple[int, ...], generator: Generator) -> np.ndarray:
        return gumbel((*shape, self.draws * self.logits), generator)

    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        actions = actions.reshape(len(inputs), self.draws, -1).astype(np.intp)
        logits = inputs[:, None, : self.logits].repeat(self.draws, 1)
        for draw in range(1, self.draws) if self.context else ():
            logits[:, draw] += self._shift_after(actions[:, draw - 1], inputs)
        if mask is not None:
            logits[~mask.reshape(logits.shape)] = -np.inf
        return _log_softmax_at(self._table(logits), actions).sum((1, 2))

    def walk(self, inputs: np.ndarray, noise: np.ndarray | None, trees: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's actions, and the masks under which they were drawn."""
        rows = len(inputs)
        actions = np.zeros((rows, self.draws, len(self.sizes)), np.int64)
        masks = np.full((rows, self.draws, self.logits), self.mode == "none")
        paths: list[np.ndarray] = [] if self.mode == "none" else [tree_paths(tree, self.sizes) for tree in trees]
        for draw in range(self.draws):
            keys = inputs[:, : self.logits]
            if draw and self.context:
                keys = keys + self._shift_after(actions[:, draw - 1], inputs)
            if noise is not None:
                keys = keys + noise[:, draw * self.logits : (draw + 1) * self.logits]
            if self.mode == "none":
                actions[:, draw] = self.draw(keys, None)
            for row, left in enumerate(paths):
                self._descend(keys[row], left, actions[row, draw], masks[row, draw])
                if draw + 1 < self.draws:
                    paths[row] = left[(left[:, :2] != actions[row, draw, :2]).any(1)]
        return actions.reshape(rows, -1), masks.reshape(rows, -1)

    def _descend(self, keys: np.ndarray, paths: np.ndarray, action: np.ndarray, mask: np.ndarray) -> None:
        if not len(paths):
            mask[self.offsets] = True  # the all-zero action is certain, so it adds nothing to any loss
            return
        for level, offset in enumerate(self.offsets):
            choices = paths[:, level]
            if level == len(action) - 1 and not self.allow_nop and choices.any():
                choices = choices[choices != 0]
            places = choices + offset
            mask[places] = True
            action[level] = choices[keys[places].argmax()]
            if self.mode == "conditional":
                paths = paths[paths[:, level] == action[level]]
