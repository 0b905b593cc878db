"""Hiding part of an observation, which makes a task need memory."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np


class KeepFeatures(gym.ObservationWrapper[np.ndarray, Any, np.ndarray]):
    """Shows only the elements of a flat `Box` observation at `indices`."""

    def __init__(self, env: gym.Env[Any, Any], indices: Sequence[int]) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        self.indices = list(indices)
        self.observation_space = gym.spaces.Box(space.low[self.indices], space.high[self.indices], dtype=space.dtype)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self.indices]
