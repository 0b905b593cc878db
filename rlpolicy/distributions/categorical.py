"""The distributions of discrete actions."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rlpolicy.distributions.base import Distribution, Family
from rlpolicy.distributions.draws import CategoricalDraws, MultiCategoricalDraws
from rlpolicy.errors import ConfigError

MAX_CATEGORIES = 2**24  # float32, which holds actions and one-hot inputs, tells no more apart


def masked(logits: Tensor, mask: Tensor | None) -> Tensor:
    """Logits under which what `mask` rules out has probability exactly 0, in any precision."""
    return logits if mask is None else torch.where(mask, logits, -math.inf)


def floored(logits: Tensor, mask: Tensor | None, epsilon: Tensor) -> Tensor:
    """The log of `(1 − ε)·softmax + ε / n`, over the `n` actions that `mask` allows."""
    even = masked(torch.zeros_like(logits), mask).softmax(-1)
    probabilities = (1 - epsilon) * masked(logits, mask).softmax(-1) + epsilon * even
    return masked(probabilities.clamp(min=1e-30).log(), mask)


class Softmax(Distribution):
    """A choice along the last axis of `logits`; the last `joint` axes before it are choices made together."""

    def __init__(self, logits: Tensor, joint: int = 0) -> None:
        self.log_probs = logits.log_softmax(-1)
        self._joint = joint

    def _total(self, values: Tensor) -> Tensor:
        return values.flatten(-self._joint).sum(-1) if self._joint else values

    def logp(self, actions: Tensor) -> Tensor:
        chosen = actions.long().reshape(*self.log_probs.shape[:-1], 1)
        return self._total(self.log_probs.gather(-1, chosen).squeeze(-1))

    def entropy(self) -> Tensor:
        finite = torch.where(self.log_probs > -math.inf, self.log_probs, 0)  # 0 times infinity is NaN
        return self._total(-(self.log_probs.exp() * finite).sum(-1))


class Categorical(CategoricalDraws, Family):
    """One choice among `size`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.logits = size

    def forward(self, inputs: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> Softmax:
        return Softmax(masked(inputs, mask))

    def greedy(self, inputs: Tensor) -> Tensor:
        return inputs.argmax(-1)


class MultiCategorical(MultiCategoricalDraws, Family):
    """Several independent choices, whose logits lie end to end.

    Attributes:
        sizes: The number of categories of each choice.
        offsets: Where each one's logits start.
    """

    places: Tensor
    real: Tensor

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes = list(sizes)
        *self.offsets, self.logits = accumulate(sizes, initial=0)
        if len(sizes) * max(sizes) > MAX_CATEGORIES:
            raise ConfigError(
                f"The action space has {len(sizes):,} choices among up to {max(sizes):,} values each, which is past "
                f"the limit of {MAX_CATEGORIES:,} in all. Use fewer actions."
            )
        # Padding the choices to one size lets a single softmax serve them all.
        steps = np.arange(max(sizes))
        self._real = steps < np.array(sizes)[:, None]
        self._places = np.where(self._real, np.array(self.offsets)[:, None] + steps, 0)
        self.register_buffer("places", torch.tensor(self._places), persistent=False)
        self.register_buffer("real", torch.tensor(self._real), persistent=False)

    def table(self, logits: Tensor) -> Tensor:
        """`[..., logits]` as `[..., choice, category]`."""
        return masked(logits.index_select(-1, self.places.flatten()).unflatten(-1, self.places.shape), self.real)

    def forward(self, inputs: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> Softmax:
        return Softmax(self.table(masked(inputs, mask)), joint=1)

    def greedy(self, inputs: Tensor) -> Tensor:
        return self.table(inputs).argmax(-1)
