"""The interface of action distributions."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn


class Distribution(ABC):
    """A batch of distributions over actions, as a loss uses it."""

    @abstractmethod
    def logp(self, actions: Tensor) -> Tensor:
        """The log-probability (or log-density) of each row's action."""

    @abstractmethod
    def entropy(self) -> Tensor:
        """The entropy of each row."""


class Family(nn.Module, ABC):
    """The distributions of one action space. Calling it on a network's outputs gives a `Distribution`.

    The numpy methods serve acting, where a call costs far less than in torch. They take `[row, inputs]`
    that are already masked. Drawing is a pure function of noise, so a rollout's noise is made at once.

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

    @property
    def input_size(self) -> int:
        """How many outputs an actor must have."""
        return self.logits + 2 * self.means + self.context

    @abstractmethod
    def forward(self, inputs: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> Distribution:
        """`mask` is true for what is allowed. Autoregressive draws need the `actions` to be scored."""

    @abstractmethod
    def noise(self, shape: tuple[int, ...], generator: torch.Generator | None) -> np.ndarray:
        """Noise for `draw`, for a batch of this shape."""

    @abstractmethod
    def draw(self, inputs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        """One sample for each row; without noise, the most likely action."""

    @abstractmethod
    def greedy(self, inputs: Tensor) -> Tensor:
        """`draw` without noise, in torch, for exporting."""

    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """The log-probability of each row's action."""
        device = next(self.buffers(), torch.empty(0)).device
        outputs, chosen = torch.from_numpy(inputs).to(device), torch.from_numpy(actions).to(device)
        with torch.no_grad():
            allowed = None if mask is None else torch.from_numpy(mask).to(device)
            return self(outputs, allowed, chosen).logp(chosen).cpu().numpy()
