"""Train PPO on rlpolicy/Harvest-v0 in each action tree mode, with seeds 0 to 4.

docs/benchmarks/other.md has the results.
"""

import argparse
import statistics
from typing import Any

import gymnasium as gym
import lightning
import torch

import rlpolicy as rp
from rlpolicy.cli.config import read_config


class Curve(lightning.Callback):
    def __init__(self) -> None:
        self.returns: list[float] = []

    def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
        self.returns.append(float(trainer.callback_metrics["episode/return_mean"]))


def train(mode: str, seed: int, steps: int) -> tuple[list[float], float]:
    """The learning curve, and the share of steps whose action the environment found invalid."""
    invalid = []

    class Count(gym.Wrapper):
        def step(self, action: Any) -> Any:
            result = super().step(action)
            invalid.append(result[-1]["invalid_actions"])
            return result

    config, curve = read_config("ppo/harvest"), Curve()
    lightning.seed_everything(seed, verbose=False)
    policy = rp.PPO(**config["model"]["init_args"] | {"action_tree": mode})
    trainer = rp.Trainer(steps, callbacks=[curve], logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(policy, datamodule=rp.RolloutDataModule(**config["data"], wrappers=[Count]))
    return curve.returns, statistics.mean(invalid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    print("| mode | return at a quarter | at half | at the end | invalid actions |\n|---|---|---|---|---|")
    for mode in ("conditional", "collapsed", "none"):
        curves, shares = zip(*(train(mode, seed, steps) for seed in range(5)), strict=True)
        points = [[curve[len(curve) * quarters // 4 - 1] for curve in curves] for quarters in (1, 2, 4)]
        cells = [f"{statistics.mean(point):.2f} ± {statistics.pstdev(point):.2f}" for point in points]
        print(f"| {mode} | {' | '.join(cells)} | {statistics.mean(shares):.1%} |", flush=True)


if __name__ == "__main__":
    main()
