"""A small goal environment with a sparse reward, and a script that solves it."""

from typing import Any

import gymnasium as gym
import numpy as np

Observation = dict[str, np.ndarray]
_SPEED, _RADIUS, _GOAL = 0.2, 0.1, 0.5


class Reach(gym.Env[Observation, np.ndarray]):
    """Move a point across a cube to its goal. Each step costs 1, until the point is close and the episode ends."""

    def __init__(self, dimensions: int = 4) -> None:
        self.action_space = cube = gym.spaces.Box(-1, 1, (dimensions,))
        self.observation_space = gym.spaces.Dict({"achieved_goal": cube, "desired_goal": cube})  # type: ignore[assignment]
        self._place, self._goal = np.zeros(dimensions, np.float32), np.full(dimensions, _GOAL, np.float32)

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        """Whether the goal is reached, for one pair of goals or for a batch."""
        return np.abs(achieved_goal - desired_goal).max(-1) < _RADIUS

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        """0 at the goal, and -1 elsewhere."""
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._place = self.np_random.uniform(-0.8, -0.2, len(self._goal)).astype(np.float32)
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self._place = (self._place + _SPEED * np.clip(action, -1, 1)).clip(-1, 1).astype(np.float32)
        is_reached = bool(self.compute_terminated(self._place, self._goal, {}))
        return self._observation(), is_reached - 1.0, is_reached, False, {"is_success": is_reached}

    def _observation(self) -> Observation:
        return {"achieved_goal": self._place.copy(), "desired_goal": self._goal.copy()}


def expert(obs: Observation) -> np.ndarray:
    """Go half of the remaining way, as far as the speed allows."""
    return np.clip((obs["desired_goal"] - obs["achieved_goal"]) / (2 * _SPEED), -1, 1)


gym.register("rlpolicy/Reach-v0", f"{__name__}:Reach", max_episode_steps=50)
