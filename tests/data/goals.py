"""A goal environment that keeps its episodes, and a slow, obvious check of a minibatch against them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Line(gym.Env):
    """A random walk. It shows its episode's number and step, pays for effort, and may crash whatever the goal."""

    action_space = spaces.Discrete(2)

    def __init__(self, episodes=None, ends_at_goal=True, goal=None, offset=0.0, is_continuous=False):
        self.episodes, self.ends_at_goal = episodes, ends_at_goal
        self.fixed_goal, self.offset, self.prize = goal, offset, 1.0
        place = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        keys = {"observation": spaces.Box(0, 1e6, (2,)), "achieved_goal": place, "desired_goal": place}
        self.observation_space = spaces.Dict(keys)
        if is_continuous:
            self.action_space = spaces.Box(-2, 2, (1,))

    def compute_reward(self, achieved, desired, info):
        return self.prize * (np.abs(achieved - desired)[..., 0] < 0.5)

    def compute_terminated(self, achieved, desired, info):  # for one pair only, as in gymnasium-robotics
        return self.ends_at_goal and bool(np.linalg.norm(achieved - desired) < 0.5)

    def show(self):
        number = 0 if self.episodes is None else self.number
        goals = {"achieved_goal": np.array([self.place]), "desired_goal": np.array([self.goal])}
        return {"observation": np.float32([number, len(self.steps)]), **goals}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = self.offset, []
        self.goal = self.offset + (self.fixed_goal or self.np_random.choice([-3, 2, 40]))
        if self.episodes is not None:
            self.number = len(self.episodes)
            self.episodes.append((self.goal, self.steps))
        return self.show(), {}

    def step(self, action):
        self.place += self.np_random.integers(-1, 3)
        effort, crashed = -0.25 * abs(float(np.sum(action))), self.np_random.random() < 0.08
        self.steps.append((self.place, effort, crashed))
        obs = self.show()
        goals = obs["achieved_goal"], obs["desired_goal"], {}
        terminated = crashed or self.compute_terminated(*goals)
        return obs, effort + self.compute_reward(*goals), terminated, len(self.steps) == 9, {}


def expected(steps, time, goal, n_step, gamma, ends_at_goal):
    """The reward sum, the discount and the next step's number of a window, if `goal` had been the episode's."""
    total, window = 0.0, steps[time : time + n_step]
    for done, (place, effort, crashed) in enumerate(window):
        total += gamma**done * (effort + (place == goal))
        if crashed or (ends_at_goal and place == goal):
            return total, 0.0, time + done + 1
    return total, gamma ** len(window), time + len(window)
