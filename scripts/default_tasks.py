"""The suite that judges the default settings. Its budgets and seeds were fixed before any default was tuned."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym

from rlpolicy.imports import import_callable

ROOT = Path(__file__).resolve().parent.parent
TUNING_SEEDS = 100  # seeds from here on are for trying settings, and those from 0 for reporting
_OWN = {
    "Warehouse": f"{ROOT}/examples/warehouse.py:Warehouse",
    "Tickets": f"{ROOT}/scripts/suite_envs.py:Tickets",
    "MinAtar-Breakout": f"{ROOT}/scripts/suite_envs.py:breakout",
}


@dataclass(frozen=True)
class Task:
    """An algorithm, an environment and a budget.

    Attributes:
        model: PPO, DQN or SAC.
        env: A Gymnasium id, or one of the suite's own environments.
        steps: The run's `total_steps`.
        random: The return of random legal actions, which is a normalised score of 0.
        good: The return that is a normalised score of 1: the best possible, Gymnasium's threshold, a rule of thumb's,
            or a round figure that tuned runs reach.
        episodes: Greedy episodes that score the last weights.
        seeds: How many, counted from 0.
        continuous: How many numbers an action has; 0 if it is discrete.
    """

    model: str
    env: str
    steps: int
    random: float
    good: float
    episodes: int = 30
    seeds: int = 5
    continuous: int = 0

    @property
    def name(self) -> str:
        return f"{self.model.lower()}/{self.env}"

    def normalised(self, score: float) -> float:
        return (score - self.random) / (self.good - self.random)

    def make_env(self) -> gym.Env:
        if self.env in _OWN:
            make: Callable[[], gym.Env] = import_callable(_OWN[self.env])
            return make()
        if self.env.startswith("MiniGrid"):
            from minigrid.wrappers import ImgObsWrapper

            return ImgObsWrapper(gym.make(self.env))
        return gym.make(self.env, max_episode_steps=gym.spec(self.env).max_episode_steps or 200)


# In each half the cheapest come first.
TUNING = [
    Task("PPO", "CartPole-v1", 100_000, 21, 500, episodes=10, seeds=20),
    Task("PPO", "LunarLanderContinuous-v3", 100_000, -217, 200, episodes=10, continuous=2),
    Task("PPO", "FrozenLake-v1", 200_000, 0.01, 0.744, episodes=500),
    Task("PPO", "Pendulum-v1", 200_000, -1170, -150, continuous=1),
    Task("DQN", "CartPole-v1", 100_000, 21, 500, episodes=10, seeds=10),
    Task("DQN", "CliffWalking-v1", 30_000, -1784, -13, episodes=1),
    Task("DQN", "MountainCar-v0", 120_000, -200, -110),
    Task("PPO", "MountainCar-v0", 300_000, -200, -110),
    Task("PPO", "MountainCarContinuous-v0", 300_000, -33, 90, episodes=10, continuous=1),
    Task("PPO", "Taxi-v4", 200_000, -191, 7.93, episodes=300),
    Task("PPO", "InvertedDoublePendulum-v5", 300_000, 51, 9100, episodes=20, continuous=1),
    Task("PPO", "MiniGrid-DoorKey-6x6-v0", 200_000, 0, 0.96),
    Task("PPO", "Warehouse", 1_000_000, 48_742, 76_896, episodes=100),
    Task("PPO", "HalfCheetah-v5", 1_000_000, -315, 4800, episodes=10, continuous=6),
    # This one was added after the others.
    Task("SAC", "HalfCheetah-v5", 100_000, -315, 4800, episodes=10, continuous=6),
]
# Never run these to choose a setting.
UNTOUCHED = [
    Task("PPO", "Blackjack-v1", 30_000, -0.4, -0.045, episodes=5000),
    Task("PPO", "InvertedPendulum-v5", 30_000, 5, 1000, episodes=10, continuous=1),
    Task("PPO", "Tickets", 50_000, 17_603, 24_723, episodes=100),
    Task("PPO", "Acrobot-v1", 50_000, -500, -100, episodes=20),
    Task("DQN", "Tickets", 30_000, 17_603, 24_723, episodes=100),
    Task("PPO", "Reacher-v5", 100_000, -42, -3.75, continuous=2),
    Task("PPO", "BipedalWalker-v3", 100_000, -98, 300, episodes=5, continuous=4),  # in place of LunarLander
    Task("DQN", "Acrobot-v1", 50_000, -500, -100, episodes=20),
    Task("PPO", "MiniGrid-LavaGapS5-v0", 50_000, 0.08, 0.94),
    Task("PPO", "MinAtar-Breakout", 100_000, 0.37, 10),
    Task("SAC", "InvertedPendulum-v5", 15_000, 5, 1000, episodes=10, continuous=1),
]
HALVES = {"tuning": TUNING, "untouched": UNTOUCHED}
TASKS = {task.name: task for task in (*TUNING, *UNTOUCHED)}
