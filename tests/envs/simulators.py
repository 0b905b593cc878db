"""Environments for worker processes. This file imports no torch, so that they start quickly."""

import ctypes
import os
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec


class Shop(gym.Env):
    """Everything depends on the seed, the actions and `shelves`. It reuses its observation and its info."""

    def __init__(self, source="info"):
        self.source, self.shelves = source, 3
        self.action_space = spaces.MultiDiscrete([4, 2]) if source == "tree" else spaces.Discrete(4)
        self.observation_space = spaces.Dict(stock=spaces.Box(-99, 99, (3,), np.float64), day=spaces.Discrete(99))
        if source == "obs":
            self.observation_space["action_mask"] = spaces.Box(0, 1, (4,))
        if source == "method":
            self.action_masks = self.allowed
        self.obs, self.info = {"stock": np.zeros(3)}, {}

    def allowed(self):
        return np.float32(np.roll(np.arange(4) < self.shelves, self.shift))

    def show(self):
        self.shift = int(self.np_random.integers(4))
        self.obs["day"], self.info["kpi"] = self.day, {"stock": self.obs["stock"].sum()}
        if self.source in ("obs", "info"):
            (self.obs if self.source == "obs" else self.info)["action_mask"] = self.allowed()
        if self.source == "tree":
            self.info["valid_action_tree"] = {int(a): {int(a % 2): {}} for a in np.flatnonzero(self.allowed())}
        return self.obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.obs["stock"][:] = 0, self.np_random.normal(size=3)
        return self.show(), self.info

    def step(self, action):
        self.day += 1
        self.obs["stock"] += self.np_random.normal(size=3) + 0.1 * np.sum(action)
        terminated, truncated = self.np_random.random() < 0.15, self.day == 5
        return self.show(), self.obs["stock"][0] + self.shelves, terminated, truncated, self.info

    def has_torch(self):
        return "torch" in sys.modules

    def lock(self):
        return threading.Lock()

    def pid(self):
        return os.getpid()


class Picky(Exception):
    def __init__(self, first, second):  # so that it cannot be unpickled
        super().__init__(f"{first} and {second}")


def fail(how):
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "exit":
        os._exit(3)
    elif how == "hang":
        Path("hanging").touch()
        ctypes.PyDLL(None).sleep(1000)  # it keeps the GIL
    raise Picky(1, 2) if how == "picky" else KeyError("no such shelf")


class Faults:
    """Fails `how` in its step number `at`."""

    how, at, steps, level = None, 0, 0, 1.0

    def count_step(self):
        self.steps += 1
        if self.steps == self.at:
            fail(self.how)


def arm(env, fault):
    """For `apply`: have the environment fail `how` in its step number `at`, if the fault is not None."""
    if fault is not None:
        env.unwrapped.how, env.unwrapped.at = fault


class Ticker(Faults, gym.Env):
    """Shows a number drawn for the episode, and the step. It pays `level`, and ends after `length` steps."""

    observation_space = spaces.Box(0, 1000, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, info=None):
        self.length, self.info = length, info or dict

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([self.np_random.random(), 0])
        return self.obs, {}

    def step(self, action):
        self.count_step()
        self.obs[1] += 1
        return self.obs, self.level, self.obs[1] == self.length, False, {"paid": self.level} | self.info()

    def draw(self):
        return np.random.random()

    def nap(self, seconds):
        time.sleep(seconds)
        return seconds


class Drifter(Ticker):
    """Pays from numpy's global stream, and can save itself."""

    def step(self, action):
        self.level = np.random.random()
        return super().step(action)

    def state_dict(self):
        return {"obs": getattr(self, "obs", None)}

    def load_state_dict(self, state):
        self.obs = state["obs"]


class Crew(Faults, ParallelEnv):
    """`Ticker` for two agents, with masks and a state. If it is `random`, so are its rewards and its ends."""

    metadata, render_mode, possible_agents = {"name": "crew"}, None, ["a", "b"]

    def __init__(self, length=5, random=False, has_state=True):
        self.length, self.random, self.has_state = length, random, has_state

    def observation_space(self, agent):
        return Ticker.observation_space

    def action_space(self, agent):
        return Shop().action_space

    def state(self):
        if not self.has_state:
            raise NotImplementedError
        return self.obs

    def show(self):
        infos = {a: {"action_mask": self.rng.permutation([0, 1, 1, 1]), "paid": self.level} for a in self.agents}
        return dict.fromkeys(self.agents, self.obs), infos

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.obs = list(self.possible_agents), np.float32([self.rng.random(), 0])
        return self.show()

    def step(self, actions):
        self.count_step()
        self.obs = self.obs + np.float32([0, 1])
        observations, infos = self.show()
        rewards = {a: self.level + self.random * self.rng.random() * actions[a] for a in self.agents}
        terminated, truncated = bool(self.obs[1] == self.length), self.random and self.rng.random() < 0.2
        ends = dict.fromkeys(self.agents, terminated), dict.fromkeys(self.agents, truncated)
        if terminated or truncated:
            self.agents = []
        return observations, rewards, *ends, infos


def crew_in_turns(**options):
    return parallel_to_aec(Crew(**options))
