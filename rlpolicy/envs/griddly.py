"""Griddly's games, which speak the old `gym` API, as Gymnasium environments with action trees."""

from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.errors import ConfigError


class Griddly(gym.Env[np.ndarray, np.ndarray]):
    """A single-player Griddly game, observed as planes of 0 and 1.

    Args:
        yaml_file: A game that comes with Griddly, or your own file.
        **kwargs: Those of `griddly.GymWrapper`, such as `level` and `max_steps`.
    """

    def __init__(self, yaml_file: str = "Single-Player/GVGAI/clusters.yaml", **kwargs: Any) -> None:
        try:
            from griddly import GymWrapper, gd
        except ImportError as error:
            raise ConfigError(f"This needs rlpolicy's griddly extra: pip install griddly ({error})") from None
        vector = {"player_observer_type": gd.ObserverType.VECTOR, "global_observer_type": gd.ObserverType.VECTOR}
        self._max_steps = kwargs.pop("max_steps", 1000)  # Griddly would report a time limit as an end
        self._env = GymWrapper(yaml_file, **vector | kwargs)
        if self._env.player_count != 1:
            raise ConfigError(f"{yaml_file} has {self._env.player_count} players. Choose a single-player game.")
        self.observation_space = gym.spaces.Box(0, 1, np.shape(self._env.reset()), np.uint8)
        space = self._env.action_space
        self.action_space = gym.spaces.MultiDiscrete(space.nvec if hasattr(space, "nvec") else [space.n])

    def _info(self) -> dict[str, Any]:
        return {"valid_action_tree": self._env.game.build_valid_action_trees()[0]}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.game.seed(seed % 2**31)
        self._steps = 0
        return np.array(self._env.reset()), self._info()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, done, _ = self._env.step(np.asarray(action).tolist())
        self._steps += 1
        return np.array(obs), float(reward), bool(done), self._steps >= self._max_steps, self._info()

    def close(self) -> None:
        self._env.close()
