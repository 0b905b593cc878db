"""Environments that only the suite of default settings uses."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PRICES = np.array([60.0, 90.0, 120.0, 160.0, 220.0, 300.0])
SEATS, DAYS = 180, 30


class Tickets(gym.Env):
    """Price a flight's seats each day. Later buyers pay more, sales are random, and unsold seats earn nothing.

    The fields range from thousandths to hundreds of thousands, and the reward is the day's takings in dollars. On
    the suite's 100 flights the best policy expects 24,723, by backward induction over days and seats.
    """

    def __init__(self):
        self.action_space = spaces.Discrete(len(PRICES))
        self.observation_space = spaces.Dict(
            seats=spaces.Box(0, SEATS, (1,)),
            hours_left=spaces.Box(0, 24 * DAYS, (1,)),
            searches=spaces.Box(5e4, 2e5, (1,)),
            click_rate=spaces.Box(1e-3, 2e-3, (1,)),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.searches, self.click_rate = self.np_random.uniform([5e4, 1e-3], [2e5, 2e-3])
        self.seats, self.day = SEATS, 0
        return self.observe(), {}

    def step(self, action):
        price, usual_budget = PRICES[int(action)], 70 + 4 * self.day
        buyers = self.np_random.poisson(self.searches * self.click_rate / 10 * np.exp(-price / usual_budget))
        sold = min(buyers, self.seats)
        self.seats, self.day = self.seats - sold, self.day + 1
        return self.observe(), float(sold * price), self.day == DAYS or not self.seats, False, {}

    def observe(self):
        fields = {"seats": self.seats, "hours_left": 24 * (DAYS - self.day)}
        fields |= {"searches": self.searches, "click_rate": self.click_rate}
        return {name: np.float32([value]) for name, value in fields.items()}


def breakout():
    """MinAtar's Breakout, which registers no id by itself."""
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 1000)
