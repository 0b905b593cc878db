"""Two small multi-agent tasks with known answers. Importing this module registers them with PettingZoo."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import pettingzoo
from gymnasium import spaces

from rlpolicy.arguments import count


class TwoStepGame(pettingzoo.ParallelEnv):
    """The two-step game of the QMIX paper (Rashid et al., 2018), for two agents with two actions each.

    The first agent's first action picks a matrix game, which both then play. The first game pays the team 7
    whatever it does. The second pays 8 if both take action 1, 1 if one does, and else 0. Each agent gets
    half, so that the sum over the agents is the paper's figure.
    """

    metadata: ClassVar[dict[str, Any]] = {"name": "two_step_v0"}
    state_space = spaces.Discrete(3)
    _choices = spaces.Discrete(2)

    def __init__(self) -> None:
        self.possible_agents = ["agent_0", "agent_1"]

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.state_space

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self._choices

    def state(self) -> int:
        return self._stage

    def _each(self, value: Any) -> dict[str, Any]:
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.agents, self._stage = list(self.possible_agents), 0
        return self._each(0), self._each({})

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        ended, reward = self._stage > 0, 0
        if ended:
            self.agents, reward = [], 7 if self._stage == 1 else (0, 1, 8)[sum(actions.values())]
        else:
            self._stage = 1 + int(actions["agent_0"])
        return tuple(map(self._each, (self._stage, reward / 2, ended, False, {})))


class MultiCartPole(pettingzoo.ParallelEnv):
    """Each agent balances a CartPole-v1 of its own, and leaves when its pole falls."""

    metadata: ClassVar[dict[str, Any]] = {"name": "multi_cartpole_v0"}

    def __init__(self, num_agents: int = 2) -> None:
        self.possible_agents = [f"agent_{index}" for index in range(count("num_agents", num_agents, 1, 2**12))]
        self._poles = {agent: gym.make("CartPole-v1", disable_env_checker=True) for agent in self.possible_agents}

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self._poles[agent].observation_space

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self._poles[agent].action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.agents = list(self.possible_agents)
        if seed is not None:
            streams = np.random.default_rng(seed).spawn(len(self.agents))
            for pole, stream in zip(self._poles.values(), streams, strict=True):
                pole.np_random = stream
        return {agent: pole.reset()[0] for agent, pole in self._poles.items()}, {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
        results = {agent: self._poles[agent].step(actions[agent]) for agent in self.agents}
        self.agents = [agent for agent, result in results.items() if not (result[2] or result[3])]
        return tuple({agent: result[part] for agent, result in results.items()} for part in range(5))


pettingzoo.register("parallel", "rlpolicy/TwoStep-v0", TwoStepGame)
pettingzoo.register("parallel", "rlpolicy/MultiCartPole-v0", MultiCartPole)
