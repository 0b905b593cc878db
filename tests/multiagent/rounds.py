"""A game in a module of its own, which a runner imports without torch."""

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv

CARDS = gym.spaces.Discrete(6)


class Rounds(ParallelEnv):
    """Both play a card in each of three rounds. The higher last card wins, and the infos list them all."""

    metadata, possible_agents = {}, ("a", "b")

    def observation_space(self, agent):
        return CARDS

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.played = list(self.possible_agents), []
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.played.append(actions)
        agents, is_over = self.agents, len(self.played) == 3
        self.agents, won = [] if is_over else agents, is_over * float(np.sign(actions["a"] - actions["b"]))
        infos = {agent: {"cards": [int(one[agent]) for one in self.played]} for agent in agents}
        return dict.fromkeys(agents, 0), {"a": won, "b": -won}, dict.fromkeys(agents, is_over), {}, infos
