"""A small grid game whose actions form a tree. Importing this registers it as `rlpolicy/Harvest-v0`."""

from typing import Any

import gymnasium as gym
import numpy as np

_MOVE, _GATHER = 0, 1
_DIRECTIONS = {1: (-1, 0), 2: (0, -1), 3: (1, 0), 4: (0, 1)}


class Harvest(gym.Env[np.ndarray, np.ndarray]):
    """Workers walk to crops and gather them, for a reward of 1 each.

    An action is `(x, y, type, direction)`: the worker at `(x, y)` moves (type 0) or gathers (type 1) towards
    a neighbouring cell, and a move with direction 0 waits. A step takes one action or several. An invalid
    one does nothing, and is counted in `info["invalid_actions"]`; the all-zero one means no action. The
    observation has a plane for the workers and one for the crops.
    """

    def __init__(self, size: int = 5, workers: int = 2, crops: int = 6) -> None:
        self.size, self.workers, self.crops = size, workers, crops
        self.observation_space = gym.spaces.Box(0, 1, (2, size, size), np.int8)
        self.action_space = gym.spaces.MultiDiscrete([size, size, 2, 5])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        cells = self.np_random.permutation(self.size**2)[: self.workers + self.crops].tolist()
        places = [divmod(cell, self.size) for cell in cells]
        self._workers, self._crops = set(places[: self.workers]), set(places[self.workers :])
        return self._planes(), {"valid_action_tree": self._tree(), "invalid_actions": 0}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        tree, reward, invalid = self._tree(), 0.0, 0
        for x, y, kind, direction in np.reshape(action, (-1, 4)).tolist():
            if direction not in tree.get(x, {}).get(y, {}).get(kind, {}):
                invalid += any((x, y, kind, direction))
            elif direction:
                del tree[x][y]  # a worker acts once a step
                target = (x + _DIRECTIONS[direction][0], y + _DIRECTIONS[direction][1])
                if kind == _GATHER and target in self._crops:  # another worker may have been quicker
                    self._crops.remove(target)
                    reward += 1
                elif kind == _MOVE and target not in self._workers:
                    self._workers ^= {(x, y), target}
        info = {"valid_action_tree": self._tree(), "invalid_actions": invalid}
        return self._planes(), reward, not self._crops, False, info

    def _tree(self) -> dict[int, Any]:
        tree: dict[int, Any] = {}
        for x, y in self._workers:
            branches: dict[int, dict[int, Any]] = {_MOVE: {0: {}}}
            for direction, (dx, dy) in _DIRECTIONS.items():
                target = (x + dx, y + dy)
                if min(target) >= 0 and max(target) < self.size and target not in self._workers:
                    branches.setdefault(_GATHER if target in self._crops else _MOVE, {})[direction] = {}
            tree.setdefault(x, {})[y] = branches
        return tree

    def _planes(self) -> np.ndarray:
        planes = np.zeros((2, self.size, self.size), np.int8)
        for plane, places in zip(planes, (self._workers, self._crops), strict=True):
            for place in places:
                plane[place] = 1
        return planes


gym.register("rlpolicy/Harvest-v0", f"{__name__}:Harvest", max_episode_steps=20)
