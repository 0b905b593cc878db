"""A shop with known answers, and rules of thumb for it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Shop(gym.Env):
    """Each of three days pays `price` times the action, plus luck that only the seed decides.

    Action 3 is never allowed. `served` is in every step's info, and `kpi.total` only in the last one's.
    """

    observation_space = spaces.Dict(day=spaces.Discrete(4, start=1), cash=spaces.Box(-np.inf, np.inf, (1,), np.float64))
    action_space = spaces.Discrete(4)

    def __init__(self, price=1.0, luck=0.0, global_luck=False):
        self.usual_price, self.luck, self.global_luck = price, luck, global_luck

    def action_masks(self):
        return [1, 1, 1, 0]

    def show(self):
        return {"day": self.day, "cash": np.array([self.cash])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.price, self.day, self.cash, self.total = (options or {}).pop("price", self.usual_price), 1, 0.1, 0
        self.bonus = self.luck * (np.random if self.global_luck else self.np_random).normal()
        return self.show(), {"hint": 2}

    def step(self, action):
        if self.global_luck:
            np.random.normal(size=action)
        reward = self.price * int(action) + self.bonus
        self.day, self.cash, self.total = self.day + 1, self.cash + reward, self.total + int(action)
        info = {"hint": 1, "served": int(action)} | ({"kpi": {"total": self.total}} if self.day == 4 else {})
        return self.show(), reward, self.day == 4, False, info


def one(obs):
    return 1


def two(obs):
    return 2
