"""The distribution of an action that has both choices and numbers, and the choice of a family."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlpolicy.distributions.base import Distribution, Family
from rlpolicy.distributions.categorical import Categorical, MultiCategorical
from rlpolicy.distributions.draws import MixedDraws
from rlpolicy.distributions.gaussian import DiagGaussian


class _Both(Distribution):
    def __init__(self, choices: Distribution, numbers: Distribution, order: Tensor, count: int) -> None:
        self.choices, self.numbers, self._order, self._count = choices, numbers, order, count

    def logp(self, actions: Tensor) -> Tensor:
        ordered = actions.index_select(-1, self._order)
        return self.choices.logp(ordered[..., : self._count]) + self.numbers.logp(ordered[..., self._count :])

    def entropy(self) -> Tensor:
        return self.choices.entropy() + self.numbers.entropy()


class Mixed(MixedDraws, Family):
    """Independent choices and numbers in one float vector. `columns` is that of the action codec."""

    choices: MultiCategorical
    numbers: DiagGaussian
    order: Tensor
    back: Tensor

    def __init__(self, columns: Sequence[int]) -> None:
        super().__init__()
        self.choices = MultiCategorical([size for size in columns if size])
        self.numbers = DiagGaussian(list(columns).count(0))
        self.logits, self.means = self.choices.logits, self.numbers.means
        order = np.argsort(np.array(columns) == 0, kind="stable")
        self._back = np.argsort(order)
        self.register_buffer("order", torch.tensor(order), persistent=False)
        self.register_buffer("back", torch.tensor(self._back), persistent=False)

    def forward(self, inputs: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> Distribution:
        choices, numbers = self.choices(inputs[..., : self.logits], mask), self.numbers(inputs[..., self.logits :])
        return _Both(choices, numbers, self.order, len(self.choices.sizes))

    def greedy(self, inputs: Tensor) -> Tensor:
        choices = self.choices.greedy(inputs[:, : self.logits]).to(inputs.dtype)
        return torch.cat([choices, self.numbers.greedy(inputs[:, self.logits :])], 1).index_select(1, self.back)


def family_for(columns: Sequence[int], lone: bool) -> Family:
    """The family for an action codec's `columns`; `lone` says that the space is one `Discrete`."""
    if lone:
        return Categorical(columns[0])
    if not any(columns):
        return DiagGaussian(len(columns))
    return MultiCategorical(columns) if all(columns) else Mixed(columns)
