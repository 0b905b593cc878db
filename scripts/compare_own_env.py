"""PPO at a constant rate on examples/warehouse.py, beside sb3-contrib's MaskablePPO and the rule of thumb.

    scripts/run python scripts/compare_own_env.py --steps 102400 --seeds 0 1 2 3 4

Every policy plays the same episodes in the unscaled environment, through one loop that belongs to neither library.
It needs the `bench` extra.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from bench_harness import require_peers
from gymnasium import spaces

import rlpolicy as rp

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from warehouse import Warehouse, rule_of_thumb

FIRST_EVALUATION_SEED = 1_000_000


def scaled(obs, factor):
    return obs | {"stock": obs["stock"] * factor}


def train_ours(steps, seed, reward_factor=1, stock_factor=1, minibatch_size=None):
    def make():
        env = gym.wrappers.TransformReward(Warehouse(), lambda reward: reward * reward_factor)
        space = spaces.Dict(env.observation_space.spaces | {"stock": spaces.Box(0, np.inf, (1,))})
        return gym.wrappers.TransformObservation(env, partial(scaled, factor=stock_factor), space)

    L.seed_everything(seed, verbose=False)
    policy = rp.PPO(lr=3e-4)
    trainer = rp.Trainer(steps, logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu")
    trainer.fit(policy, datamodule=rp.RolloutDataModule(make, minibatch_size=minibatch_size))
    return lambda obs, mask: policy.compute_single_action(scaled(obs, stock_factor), explore=False, action_mask=mask)[0]


def train_peer(steps, seed):
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    # VecNormalize refuses a Discrete key unless it is told which others to take.
    boxes = [key for key, space in Warehouse().observation_space.items() if isinstance(space, spaces.Box)]
    env = VecNormalize(make_vec_env(Warehouse, seed=seed), norm_obs_keys=boxes)
    model = MaskablePPO("MultiInputPolicy", env, seed=seed, device="cpu").learn(steps)
    return lambda obs, mask: model.predict(env.normalize_obs(obs), action_masks=mask, deterministic=True)[0]


def at_random(steps, seed):
    rng = np.random.default_rng(seed)
    return lambda obs, mask: rng.choice(np.flatnonzero(mask))


CONTESTANTS = {
    "random": at_random,
    "rule": lambda steps, seed: lambda obs, mask: rule_of_thumb(obs),
    "ours": train_ours,
    "rewards_x1000": partial(train_ours, reward_factor=1000),
    "stock_x1000": partial(train_ours, stock_factor=1000),
    "minibatch_256": partial(train_ours, minibatch_size=256),
    "maskable_ppo": train_peer,
}


def play(decide, episodes):
    """The mean profit and the mean fill rate."""
    env, results = Warehouse(), []
    for episode in range(episodes):
        (obs, _), profit, is_over = env.reset(seed=FIRST_EVALUATION_SEED + episode), 0.0, False
        while not is_over:
            mask = env.action_masks()
            action = decide(obs, mask)
            assert mask[action]
            obs, reward, _, is_over, info = env.step(action)
            profit += reward
        results.append((profit, info["kpi"]["fill_rate"]))
    return np.mean(results, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=102_400, help="a multiple of 2,048, which both take exactly")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    options = parser.parse_args()
    if "maskable_ppo" in options.only:
        require_peers()
    torch.set_num_threads(1)
    for name in options.only:
        rows = []
        for seed in options.seeds[: 1 if name == "rule" else None]:
            started = time.process_time()
            decide = CONTESTANTS[name](options.steps, seed)
            seconds = time.process_time() - started
            rows.append((*play(decide, options.episodes), seconds))
            print(f"  {name}, seed {seed}: profit {rows[-1][0]:,.0f}, fill rate {rows[-1][1]:.4f}", flush=True)
        profits, fill_rates, seconds = np.transpose(rows)
        print(
            f"{name}: profit {profits.mean():,.0f} ({profits.min():,.0f} to {profits.max():,.0f}), "
            f"fill rate {fill_rates.mean():.1%}, {np.median(seconds):.0f} CPU seconds of training",
            flush=True,
        )


if __name__ == "__main__":
    main()
