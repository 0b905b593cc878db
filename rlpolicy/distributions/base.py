"""The interface of action distributions."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn

from rlpolicy.distributions.draws import Draws


class Distribution(ABC):
    """A batch of distributions over actions, as a loss uses it."""

    @abstractmethod
    def logp(self, actions: Tensor) -> Tensor:
        """The log-probability (or log-density) of each row's action."""

    @abstractmethod
    def entropy(self) -> Tensor:
        """The entropy of each row."""


class Family(Draws, nn.Module):
    """The distributions of one action space. Calling it on a network's outputs gives a `Distribution`.

    The methods of `Draws` serve acting.
    """

    @property
    def input_size(self) -> int:
        """How many outputs an actor must have."""
        return self.logits + 2 * self.means + self.context

    @abstractmethod
    def forward(self, inputs: Tensor, mask: Tensor | None = None, actions: Tensor | None = None) -> Distribution:
        """`mask` is true for what is allowed. Autoregressive draws need the `actions` to be scored."""

    @abstractmethod
    def greedy(self, inputs: Tensor) -> Tensor:
        """`draw` without noise, in torch, for exporting."""

    def score(self, inputs: np.ndarray, actions: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        device = next(self.buffers(), torch.empty(0)).device
        outputs, chosen = torch.from_numpy(inputs).to(device), torch.from_numpy(actions).to(device)
        with torch.no_grad():
            allowed = None if mask is None else torch.from_numpy(mask).to(device)
            return self(outputs, allowed, chosen).logp(chosen).cpu().numpy()
