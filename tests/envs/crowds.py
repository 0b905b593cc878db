"""Agents that come and go. This file imports no torch, so that workers start quickly."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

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
