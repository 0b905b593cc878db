"""Recorded data that tests write, and a decision process whose values can be worked out."""

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_map

import rlpolicy as rp
from tests.toys import SILENT


def played(env, episodes, choose=None, seed=0):
    """One dict a step. `choose(obs, generator)` gives an action, or one and its probability; by default a legal one."""
    env, generator, rows = gym.make(env) if isinstance(env, str) else env(), np.random.default_rng(seed), []
    env.action_space.seed(seed)

    def plain(value):
        return tree_map(lambda leaf: np.asarray(leaf).tolist(), value)

    for episode in range(episodes):
        (obs, info), ended = env.reset(seed=seed + episode), False
        while not ended:
            row, mask = {"eps_id": episode, "obs": plain(obs)}, info.get("action_mask")
            row |= {} if mask is None else {"action_mask": plain(mask)}
            mask = obs.get("action_mask") if isinstance(obs, dict) else mask
            action = (
                choose(obs, generator) if choose else env.action_space.sample(mask if mask is None else np.int8(mask))
            )
            if isinstance(action, tuple):
                action, row["action_prob"] = action
            obs, reward, terminated, truncated, info = env.step(action)
            row |= {"actions": plain(action), "rewards": float(reward), "new_obs": plain(obs)}
            rows.append(row | {"terminateds": bool(terminated), "truncateds": bool(truncated)})
            ended = terminated or truncated
    return rows


def write(rows, path="log.parquet", without=(), **options):
    pq.write_table(pa.Table.from_pylist(rows).drop_columns(list(without)), path, **options)
    return str(path)


def numbered(lengths, terminated=(), **columns):
    """Steps that tell where they are: step `t` of episode `e` observes `[100e + t]`, and earns that too."""
    return [
        {
            "eps_id": e,
            "obs": [100.0 * e + t],
            "actions": t % 2,
            "rewards": 100.0 * e + t,
            "new_obs": [100.0 * e + t + 1],
        }
        | {"terminateds": t == n - 1 and e in terminated, "truncateds": t == n - 1 and e not in terminated}
        | columns
        for e, n in enumerate(lengths)
        for t in range(n)
    ]


def train(policy, path, updates, trainer=None, **data):
    """Train silently on the stock path, and return the Trainer."""
    trainer = rp.Trainer(updates, **SILENT | {"strategy": "stock"} | (trainer or {}))
    trainer.fit(policy, datamodule=rp.OfflineDataModule(path, **{"iteration_updates": updates} | data))
    return trainer


class Chain(gym.Env):
    """Three states and two actions, with random moves and rewards, a chance to end, and a limit of four steps."""

    observation_space, action_space, limit = spaces.Discrete(3), spaces.Discrete(2), 4
    # [state, action, next state]; what is missing from 1 ends the episode.
    moves = np.array(
        [[[0.6, 0.3, 0], [0.1, 0.2, 0.6]], [[0.5, 0.4, 0], [0, 0.2, 0.7]], [[0.8, 0.1, 0], [0.1, 0.1, 0.7]]]
    )
    pay = np.array([[1.0, 0], [0.5, -0.5], [0, 3.0]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = int(self.np_random.integers(2)), 0
        return self.state, {}

    def step(self, action):
        reward = self.pay[self.state, action] + self.np_random.normal(0, 0.3)
        after = int(np.searchsorted(self.moves[self.state, action].cumsum(), self.np_random.random()))
        self.state, self.time = after % 3, self.time + 1
        return self.state, reward, after == 3, after < 3 and self.time == self.limit, {}

    @classmethod
    def value(cls, table, gamma):
        """The exact mean discounted return of the policy with these `[state, action]` probabilities."""
        values = np.zeros(3)
        for _ in range(cls.limit):
            values = (table * (cls.pay + gamma * cls.moves @ values)).sum(1)
        return values[:2].mean()


def drawing_from(table):
    def choose(obs, generator):
        action = int(generator.random() < table[obs][1])
        return action, table[obs][action]

    return choose


def tabular(table, gamma=0.9):
    """A policy for `Chain` with exactly these probabilities."""
    policy = rp.BC(gamma, hidden_sizes=[], observation_space=Chain.observation_space, action_space=Chain.action_space)
    policy.actor[0].weight.detach().copy_(torch.tensor(table).log().T)
    return policy


class Watcher(rp.Policy):
    """Keeps every minibatch that it is trained on."""

    def __init__(self, **options):
        super().__init__(gamma=0.5, hidden_sizes=[], **options)
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen += [batch] * self.training
        return sum(weight.sum() for weight in self.parameters())

    def column(self, name):
        return (
            torch.cat([batch[name][batch["valid"]] for batch in self.seen])
            .flatten(1 if name == "obs" else 0)
            .squeeze()
            .tolist()
        )
