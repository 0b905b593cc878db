"""The distribution of a discrete action."""

import numpy as np
import torch
from torch import Tensor

from rlpolicy.distributions.base import Distribution


class Categorical(Distribution):
    """Its inputs are logits."""

    def __init__(self, inputs: Tensor) -> None:
        self.log_probs = inputs.log_softmax(-1)

    def logp(self, actions: Tensor) -> Tensor:
        return self.log_probs.gather(-1, actions.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        # The clamp keeps a logit of minus infinity from giving 0 times infinity.
        finite = self.log_probs.clamp(min=torch.finfo(self.log_probs.dtype).min)
        return -(self.log_probs.exp() * finite).sum(-1)

    @staticmethod
    def noise(shape: tuple[int, ...], generator: torch.Generator | None) -> np.ndarray:
        uniform = torch.rand(shape, generator=generator, dtype=torch.float32).numpy()
        return -np.log(-np.log(np.maximum(uniform, np.float32(1e-30))))

    @staticmethod
    def draw(inputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        # The largest logit after adding Gumbel noise is a sample of the softmax.
        return (inputs + noise).argmax(-1)

    @staticmethod
    def mode(inputs: np.ndarray) -> np.ndarray:
        return inputs.argmax(-1)

    @classmethod
    def act(cls, inputs: np.ndarray, noise: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        actions = cls.mode(inputs) if noise is None else cls.draw(inputs, noise)
        total = np.logaddexp.reduce(inputs.astype(np.float64), -1)
        return actions, (inputs[np.arange(len(actions)), actions] - total).astype(inputs.dtype)
