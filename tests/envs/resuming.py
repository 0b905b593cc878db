"""Runs that save a checkpoint at every iteration, or resume from one, for the tests of exact resume."""

import random

import gymnasium as gym
import lightning as L
import numpy as np
import torch

import rlpolicy as rp
from tests.games import Nim, Squad, Timetable
from tests.toys import SILENT, History, Masked, Wanderer, data_for


class Stock(gym.Env):
    """Remembers across episodes, draws from the global generators, and can save itself."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Discrete(2)

    def __init__(self):
        self.level = np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        return self.level.copy(), {}

    def step(self, action):
        self.level += action * np.random.random() - random.random() / 2
        return self.level.copy(), float(self.level[0]), False, False, {"level": self.level[0]}

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


def limited_stock():
    return gym.wrappers.TimeLimit(Stock(), 7)


MEMORY = {"memory": "lstm", "memory_size": 4, "max_seq_len": 4, "use_prev_action": True, "use_prev_reward": True}
SMALL = {"hidden_sizes": [8], "lr": [[0, 0.01], ["100%", 0.001]]}
SPREAD = "mpe2:mpe/simple_spread-v4"
CASES = {
    "ppo": (lambda: rp.PPO(kl_coeff=0.1, kl_target=0.01, **SMALL), "CartPole-v1", {}),
    "ppo recurrent masked": (lambda: rp.PPO(frame_stack=2, **MEMORY, **SMALL), Masked, {}),
    "ppo noisy weights": (lambda: rp.PPO(exploration="parameter_noise", **SMALL), "Pendulum-v1", {}),
    "ppo own state": (lambda: rp.PPO(**SMALL), limited_stock, {"episode_metrics": {"level": "sum"}}),
    "appo": (lambda: rp.APPO(**SMALL), "Pendulum-v1", {}),
    "dqn prioritized": (lambda: rp.DQN(frame_stack=2, **SMALL), Wanderer, {"prioritized": True, "buffer_size": 80}),
    "dqn recurrent": (lambda: rp.DQN(**MEMORY, **SMALL), lambda: Masked("obs"), {"n_step": 2, "burn_in": 2}),
    "sac": (lambda: rp.SAC(**SMALL), "Pendulum-v1", {"wrappers": [{"FrameStackObservation": {"stack_size": 2}}]}),
    "td3": (lambda: rp.TD3(exploration="ornstein_uhlenbeck", **SMALL), "Pendulum-v1", {}),
    "tqc recurrent": (lambda: rp.TQC(quantiles=4, **MEMORY, **SMALL), "Pendulum-v1", {"n_step": 2, "burn_in": 2}),
    "qrdqn": (lambda: rp.QRDQN(quantiles=3, target_update_every=5, **SMALL), Masked, {}),
    "pqn": (lambda: rp.PQN(**SMALL), Masked, {}),
    "td3bc": (lambda: rp.TD3BC(**SMALL), "Pendulum-v1", {}),
    "coma": (lambda: rp.COMA(memory="gru", max_seq_len=4, hidden_sizes=[8]), SPREAD, {}),
    "mappo": (lambda: rp.MAPPO(**SMALL), Squad, {}),
    "qmix": (
        lambda: rp.QMIX(target_update_every=5, **MEMORY, **SMALL),
        lambda: Timetable({"a": range(5), "b": range(2)}),
        {"n_step": 2, "burn_in": 2, "prioritized": True, "buffer_size": 100},
    ),
    "vdn": (lambda: rp.VDN(memory=None, frame_stack=2, **SMALL), Squad, {}),
    "self-play": (
        lambda: rp.MultiAgent({"me": rp.PPO(**MEMORY), "old": rp.PastVersions("me", 3, 1)}, MAPPING),
        Nim,
        {},
    ),
    "turn-based dqn": (lambda: rp.DQN(**SMALL), Nim, {}),
    "bc": (lambda: rp.BC(**MEMORY, **SMALL), "CartPole-v1", {}),
    "marwil streamed": (
        lambda: rp.MARWIL(**SMALL),
        "CartPole-v1",
        {"stream": True, "buffer_megabytes": 1e-3, "num_workers": 0},
    ),
    "iql": (lambda: rp.IQL(**SMALL), "Pendulum-v1", {"validation_share": 0.3, "validation_steps": 5}),
    "cql": (lambda: rp.CQL(action_samples=2, **SMALL), "Pendulum-v1", {}),
}
MAPPING = [dict(zip(Nim().possible_agents, names, strict=True)) for names in (["me", "old"], ["old", "me"])]


class SaveAt(L.Callback):
    def on_train_epoch_end(self, trainer, policy):
        trainer.save_checkpoint(f"{policy.counters.iterations}.ckpt", weights_only=False)


def run(case, ckpt_path=None, trainer=rp.Trainer, data=None, **options):
    make, env, own = CASES[case] if isinstance(case, str) else case
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0 if ckpt_path is None else 1)
    policy, history = make(), History()
    options = {"max_epochs": 5, "callbacks": [history, *[SaveAt()] * (ckpt_path is None)]} | SILENT | options
    trainer = trainer(**({"strategy": "stock"} if trainer is rp.Trainer else {}) | options)
    trainer.fit(policy, datamodule=data_for(policy, env, **own | (data or {})), ckpt_path=ckpt_path)
    logged = [{tag: x for tag, x in row.items() if not tag.startswith("time/")} for row in history.rows[-2:]]
    return policy.state_dict(), trainer.optimizers[0].state_dict()["state"], logged, trainer


def assert_same_bits(first, second):
    torch.testing.assert_close(first[:2], second[:2], rtol=0, atol=0)
    np.testing.assert_equal(first[2], second[2])
