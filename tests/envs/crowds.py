"""Agents that come and go. This file imports no torch, so that workers start quickly."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from rlpolicy.envs.rllib import MultiAgentEnv

# Two are alive at first, and twelve at the peak, which is after the first rollouts of a run.
SWELLING = {"host": (0, 44)} | {f"job_{n}": (3 * n, 3 * n + 1) for n in range(11)}
SWELLING |= {f"late_{n}": (34 + n % 3, 38) for n in range(11)}


class Shifts(ParallelEnv):
    """Each agent acts from the first step of its shift to the last, sees `[step, its number]` and earns its action."""

    def __init__(self, shifts=SWELLING):
        self.shifts, self.possible_agents = shifts, list(shifts)

    def observation_space(self, agent):
        return spaces.Box(0, 100, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def show(self, acted):
        self.agents = [agent for agent, (first, last) in self.shifts.items() if first <= self.time <= last]
        return {agent: np.float32([self.time, self.possible_agents.index(agent)]) for agent in [*acted, *self.agents]}

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.show([]), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.time += 1
        return self.show(actions), actions, {agent: agent not in self.agents for agent in actions}, {}, {}


class Market(MultiAgentEnv):
    """In RLlib's style. A seller and a buyer take turns, and each sale pays both. Then the next buyer comes."""

    def __init__(self, config=None):
        super().__init__()
        self.possible_agents = ["seller", *range(config.get("buyers", 3))]
        self.observation_space, self.action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buyer = 0
        return {"seller": self.draw()}, {}

    def draw(self):
        return self.np_random.random(1, np.float32)

    def step(self, actions):
        [(mover, action)] = actions.items()
        if mover == "seller":
            return {self.buyer: self.draw()}, {}, {"__all__": False}, {}, {}
        self.buyer += 1
        terminateds = {mover: True, "__all__": self.buyer not in self.possible_agents}
        rewards = {mover: float(action), "seller": 1.0}
        return {"seller": self.draw()}, rewards, terminateds, {}, {"__common__": {"sales": self.buyer}}
