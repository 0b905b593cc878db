"""Tiny environments with known answers, and short ways to run them."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from gymnasium import spaces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlpolicy as rp
from rlpolicy.collect.collector import ActorGroup, ActorMapping, CollectorOptions
from rlpolicy.collect.single_agent import SingleAgentCollector

ROOT = Path(__file__).parents[1]
SILENT = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}


class Counter(gym.Env):
    """Shows its step in the episode, pays `reward`, and ends after `length` steps. It reuses one buffer."""

    observation_space = spaces.Box(0, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, terminate=True, reward=1.0):
        self.length, self.terminate, self.reward = length, terminate, reward
        self.buffer = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[0] = 0
        return self.buffer, {}

    def step(self, action):
        self.buffer += 1
        ended = bool(self.buffer[0] == self.length)
        return self.buffer, self.reward, ended and self.terminate, ended and not self.terminate, {}


class Wanderer(gym.Env):
    """Random observations, rewards and ends of both kinds, whatever the action."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=2), {}

    def step(self, action):
        terminated, truncated = (self.np_random.random(2) < 0.15).tolist()
        return self.np_random.normal(size=2), self.np_random.normal(), terminated, truncated, {}


class Strict(gym.Env):
    """Takes any spaces, and fails on an action outside its own."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.3, False, {}


class Masked(gym.Env):
    """Allows two of four actions, fails on any other, and allows none once its three steps are over."""

    observation_space = spaces.Box(0, 3, (1,))
    action_space = spaces.Discrete(4)

    def __init__(self, source="info"):
        self.source = source
        if source == "obs":
            self.observation_space = spaces.Dict(action_mask=spaces.Box(0, 1, (4,)), time=self.observation_space)
        if source == "method" and not hasattr(self, "action_masks"):
            self.action_masks = lambda: self.mask

    def show(self):
        self.mask, obs = self.np_random.permutation([0, 0, 1, 1]) * (self.time < 3), np.float32([self.time])
        obs = {"action_mask": np.float32(self.mask), "time": obs} if self.source == "obs" else obs
        return obs, {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        assert self.mask[action]
        self.time += 1
        obs, info = self.show()
        return obs, float(action), self.time == 3, False, info


def data_for(policy, env, **data):
    """A small DataModule of the kind that the policy learns from."""
    if policy.learns_from == "offline":
        from tests.logs import played, write

        sizes = {"minibatch_size": 12, "iteration_updates": 4}
        return rp.OfflineDataModule(write(played(env, 3), f"log{os.getpid()}.parquet"), env, **sizes | data)
    if policy.learns_from == "replay":
        sizes = {"minibatch_size": 12, "updates_per_step": 0.25, "iteration_steps": 32, "warmup_steps": 16}
        return rp.ReplayDataModule(env, **{"num_envs": 2, "buffer_size": 1000} | sizes | data)
    return rp.RolloutDataModule(env, **{"num_envs": 2, "rollout_steps": 16, "epochs": 2} | data)


def fit(policy, env, iterations=1, trainer=None, **data):
    """Train silently on the stock path, and return the Trainer."""
    trainer = rp.Trainer(**SILENT | {"max_epochs": iterations, "strategy": "stock"} | (trainer or {}))
    trainer.fit(policy, datamodule=data_for(policy, env, **data))
    return trainer


def collect(env, steps, seed=0, policy=None, rollouts=1, **data):
    """The last of some rollouts, before any postprocessing, with the stats of each."""
    envs = rp.RolloutDataModule(env, **data).envs
    policy = policy or rp.PPO()
    policy.set_spaces(envs.observations.space, envs.actions.space)
    options = CollectorOptions(seed, (0,), for_replay=policy.learns_from in ("replay", "offline"))
    collector, stats = SingleAgentCollector(envs, ActorMapping([ActorGroup("", policy.new_actor(True))]), options), []
    with policy.acting():
        for _ in range(rollouts):
            rollout = collector.collect(steps)
            policy.store_observations(rollout.batch)
            policy.note_masks(rollout.groups[0].mask_kind)
            stats.append(rollout.stats)
    return rollout.batch, stats


class History(L.Callback):
    """The logged metrics of every iteration."""

    def __init__(self):
        self.rows = []

    def on_train_epoch_end(self, trainer, policy):
        self.rows.append({name: float(value) for name, value in trainer.callback_metrics.items()})

    def column(self, name):
        return [row[name] for row in self.rows]


def scalars(folder):
    """Each tag's (step, value) pairs in a run's event file."""
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def assert_same_state(first, second, tolerance=0.0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=tolerance, atol=tolerance)


def python(*arguments):
    """Run a fresh interpreter."""
    environ = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environ, timeout=300)
