"""Tiny multi-agent environments with known answers."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

import rlpolicy as rp
from rlpolicy.collect.collector import ActorMapping, CollectorOptions
from rlpolicy.collect.multi_agent import MultiAgentCollector


class Timetable(ParallelEnv):
    """Each agent acts at the steps that `turns` lists for it, and ends one step after the last.

    It shows `[step, agent's number]` in one reused buffer, and the step from `t` pays every present agent
    `10 ** t`. The agents that last longest are truncated; the others terminate.
    """

    def __init__(self, turns=None, choices=2, with_state=False):
        self.turns = turns or {"a": [0, 1, 2], "b": [0, 1, 2]}
        self.possible_agents, self.choices = list(self.turns), choices
        self.length = max(max(steps) for steps in self.turns.values()) + 1
        self.buffers = {agent: np.float32([0, index]) for index, agent in enumerate(self.turns)}
        if with_state:
            self.state = lambda: np.float32([self.time, -1, -1])

    def observation_space(self, agent):
        return spaces.Box(0, 100, (2,))

    def action_space(self, agent):
        return spaces.Discrete(self.choices)

    def show(self, agents):
        for agent in agents:
            self.buffers[agent][0] = self.time
        self.agents = [agent for agent, steps in self.turns.items() if steps[0] <= self.time <= steps[-1]]
        return {agent: self.buffers[agent] for agent in agents}

    def due(self):
        return [agent for agent, steps in self.turns.items() if self.time in steps]

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.show(self.due()), {}

    def step(self, actions):
        assert sorted(actions) == sorted(self.due())
        rewards = dict.fromkeys(self.agents, 10.0**self.time)
        ended = [agent for agent in self.agents if self.turns[agent][-1] == self.time]
        self.time += 1
        flags = [dict.fromkeys(ended, (self.time == self.length) == last) for last in (False, True)]
        return self.show(self.due() + ended), rewards, *flags, {}


class Nim(AECEnv):
    """Two players take one or two stones in turn. Whoever takes the last gets 1, and the other -1.

    The mover wins by leaving a multiple of three. Each move also pays the other player `tip`.
    """

    def __init__(self, stones=4, tip=0.0):
        self.possible_agents, self.first, self.tip = ["first", "second"], stones, tip

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(self.first + 1), action_mask=spaces.Box(0, 1, (2,), np.int8))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return {"observation": self.stones, "action_mask": np.int8([self.stones > 0, self.stones > 1])}

    def reset(self, seed=None, options=None):
        self.agents, self.stones, self.agent_selection = list(self.possible_agents), self.first, "first"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action < self.stones
        self.stones -= int(action) + 1
        self.agent_selection = other = "second" if mover == "first" else "first"
        won = self.stones == 0
        self._cumulative_rewards[mover], self.rewards = 0, {mover: float(won), other: self.tip - won}
        self.terminations = dict.fromkeys(self.agents, won)
        self._accumulate_rewards()


class Squad(ParallelEnv):
    """Agents see a cue, and all get 1 if the first agent's action matches it. The others' actions do nothing."""

    def __init__(self, agents=3, choices=4, length=2, masked=False, continuous=False):
        self.possible_agents = [f"agent_{index}" for index in range(agents)]
        self.choices, self.length, self.masked = choices, length, masked
        self.actions = spaces.Box(0, choices - 1, (1,)) if continuous else spaces.Discrete(choices)
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Discrete(self.choices)

    def action_space(self, agent):
        return self.actions

    def show(self, won):
        self.cue = int(self.rng.integers(self.choices))
        self.mask = np.arange(self.choices) != ((self.cue + 1) % self.choices if self.masked else -1)
        info = {"battle_won": won} | ({"action_mask": self.mask} if self.masked else {})
        return dict.fromkeys(self.agents, self.cue), dict.fromkeys(self.agents, info)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.time = list(self.possible_agents), 0
        return self.show(False)

    def step(self, actions):
        assert all(action in self.actions and self.mask[int(np.rint(action).item())] for action in actions.values())
        won = bool(np.rint(actions["agent_0"]) == self.cue)
        self.time += 1
        (observations, infos), agents = self.show(won), self.agents
        self.agents = agents if self.time < self.length else []
        return observations, dict.fromkeys(agents, float(won)), dict.fromkeys(agents, not self.agents), {}, infos


class Unlike(Squad):
    """The last agent has one more action than the others, and sees a vector."""

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,)) if agent == self.possible_agents[-1] else super().observation_space(agent)

    def action_space(self, agent):
        return spaces.Discrete(self.choices + 1) if agent == self.possible_agents[-1] else self.actions

    def show(self, won):
        observations, infos = super().show(won)
        return observations | {self.possible_agents[-1]: np.float32([self.cue, 1])}, infos

    def step(self, actions):
        assert actions.pop(self.possible_agents[-1]) in range(self.choices + 1)
        return super().step(actions)


def follow_cue(obs):
    return obs


def take_one(obs):
    return 0


def gather(env, steps, policy=None, rollouts=1, num_envs=1, **kwargs):
    """Rollouts before any postprocessing, each by policy name, and the stats of each."""
    policy, data = policy or rp.PPO(), rp.RolloutDataModule(env, num_envs, env_kwargs=kwargs)
    policy.take_spaces_of(data)
    mapping, results = policy.map_agents(data.agent_spaces()), []
    actors = ActorMapping.of(mapping, num_envs, explore=True, learners=policy.possible_learners())
    collector = MultiAgentCollector(data.envs, actors, CollectorOptions(0, (0,)))
    with policy.acting():
        for _ in range(rollouts):
            results.append(rollout := collector.collect(steps))
            for group, own in zip(mapping.groups, rollout.groups, strict=True):
                learns = group.name in policy.current_learners()
                group.policy.store_observations(own.batch, learns=learns)
                if learns and own.mask_kind:
                    group.policy.note_masks(own.mask_kind)
    return [rollout.batches for rollout in results], [rollout.stats for rollout in results]


def transitions(rollouts, row, name=""):
    """One agent row's `(step seen, reward, next step seen, terminated, truncated)` in a `Timetable`, over rollouts."""
    rows = []
    for rollout in rollouts:
        own = rollout[name].map(lambda column, valid=rollout[name]["valid"]: column[:, row][valid[:, row]])
        columns = own["obs"][:, 0], own["rewards"], own["new_obs"][:, 0], own["terminateds"], own["truncateds"]
        rows += zip(*(column.tolist() for column in columns), strict=True)
    return rows
