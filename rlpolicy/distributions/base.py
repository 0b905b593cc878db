"""The interface of an action distribution."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor


class Distribution(ABC):
    """A batch of distributions over actions, given by a network's outputs `[..., inputs]`.

    An instance serves the loss, in torch. The static methods serve acting, in numpy, where a call costs
    far less. Drawing is a pure function of noise, so a whole rollout's noise is made at once.
    """

    @abstractmethod
    def __init__(self, inputs: Tensor) -> None: ...

    @abstractmethod
    def logp(self, actions: Tensor) -> Tensor:
        """The log-probability (or log-density) of each row's action."""

    @abstractmethod
    def entropy(self) -> Tensor:
        """The entropy of each row."""

    @staticmethod
    @abstractmethod
    def noise(shape: tuple[int, ...], generator: torch.Generator | None) -> np.ndarray:
        """Noise for `draw`; the last axis has the action codec's size."""

    @staticmethod
    @abstractmethod
    def draw(inputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """One sample for each row."""

    @staticmethod
    @abstractmethod
    def mode(inputs: np.ndarray) -> np.ndarray:
        """The most likely action of each row."""

    @classmethod
    @abstractmethod
    def act(cls, inputs: np.ndarray, noise: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """A sample (or, without noise, the mode) of each of `[row, inputs]`, and its log-probability."""
