"""The tensor simulator part of bench_speed.py: the config ppo/legged_robot beside rsl_rl, on pendulums in torch."""

import json
import math
import statistics
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from bench_harness import OUR_WAYS, PATHS, Clock, header, in_fresh_process, marker, ratio, report, row
from rsl_rl_peer import runner_for

from rlpolicy.yaml_files import read_yaml

SMALL, USUAL = [64, 64], [512, 256, 128]
WORKLOADS = [(SMALL, 1024), (SMALL, 4096), (USUAL, 1024)]
GROWTH = (1024, 4096, 16_384)
MINIBATCHES, OBSERVATIONS = 4, 3


class Pendulums:
    """The equations of Pendulum-v1 for many copies, as rsl_rl's `VecEnv`. `groups` makes the observation's mapping."""

    num_actions, max_episode_length, device, cfg = 1, 200, "cpu", None

    def __init__(self, num_envs: int, groups: Any = dict) -> None:
        self.num_envs, self._groups = num_envs, groups
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int64)
        self.angle, self.speed = self._starts()

    def _starts(self) -> tuple[torch.Tensor, torch.Tensor]:
        angle, speed = 2 * torch.rand(2, self.num_envs) - 1
        return math.pi * angle, speed

    def get_observations(self) -> Any:
        return self._groups({"policy": torch.stack([self.angle.cos(), self.angle.sin(), self.speed], 1)})

    def step(self, actions: torch.Tensor) -> Any:
        torque, from_top = actions[:, 0].clamp(-2, 2), (self.angle + math.pi) % (2 * math.pi) - math.pi
        rewards = -(from_top**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        speed = (self.speed + (15 * self.angle.sin() + 3 * torque) * 0.05).clamp(-8, 8)
        over, (new_angle, new_speed) = self.episode_length_buf + 1 >= self.max_episode_length, self._starts()
        self.angle = torch.where(over, new_angle, self.angle + speed * 0.05)
        self.speed = torch.where(over, new_speed, speed)
        self.episode_length_buf = torch.where(over, 0, self.episode_length_buf + 1)
        return self.get_observations(), rewards, over, {"time_outs": over}


def train_rlpolicy(copies: int, model: dict[str, Any], data: dict[str, Any], clock: Clock, strategy: str) -> Any:
    import rlpolicy as rp

    trainer = rp.Trainer(10**10, strategy=strategy, accelerator="cpu", callbacks=[marker(clock)])
    trainer.fit(rp.PPO(**model), datamodule=rp.RolloutDataModule(Pendulums(copies), **data))
    return trainer


def train_rsl_rl(copies: int, model: dict[str, Any], data: dict[str, Any], clock: Clock) -> None:
    from tensordict import TensorDict

    env = Pendulums(copies, lambda groups: TensorDict(groups, [copies]))
    runner = runner_for(env, model, data, {"actor": ["policy"], "critic": ["policy"]})
    runner.learn(1, init_at_random_ep_len=True)
    while not clock.mark((len(clock.marks) + 1) * copies * data["rollout_steps"]):
        runner.learn(1)


def multiply(copies: int, model: dict[str, Any], data: dict[str, Any], clock: Clock) -> None:
    """Only the matrix products of both networks' hidden layers: a forward pass for the rollout, and the updates."""
    rows, forward, backward = data["minibatch_size"], [], []
    for inputs, outputs in pairwise([OBSERVATIONS, *model["hidden_sizes"]]):
        x, weight, y = torch.randn(rows, inputs), torch.randn(inputs, outputs), torch.randn(rows, outputs)
        forward.append((x, weight, y.clone()))
        backward += [(x.T, y, weight.clone()), *([] if inputs == OBSERVATIONS else [(y, weight.T, x.clone())])]
    products = 2 * MINIBATCHES * (forward + data["epochs"] * (forward + backward))
    while not clock.mark(len(clock.marks) * copies * data["rollout_steps"]):
        for left, right, out in products:
            torch.mm(left, right, out=out)


def job_for(sizes: list[int], copies: int) -> dict[str, Any]:
    config = read_yaml(Path(__file__).parents[1] / "configs/ppo/legged_robot.yaml")
    data = config["data"] | {"minibatch_size": copies * config["data"]["rollout_steps"] // MINIBATCHES}
    return {"copies": copies, "model": config["model"]["init_args"] | {"hidden_sizes": sizes}, "data": data}


def work(runner: str, seconds: float, **job: Any) -> None:
    """One measurement, in this process."""
    torch.manual_seed(0)
    clock, result = Clock(seconds), {}
    if runner in ("rsl_rl", "products"):
        (train_rsl_rl if runner == "rsl_rl" else multiply)(**job, clock=clock)
    else:
        result["path"] = train_rlpolicy(**job, clock=clock, strategy=runner).strategy.path
    report(result, clock)


def measure(sizes: list[int], copies: int, seconds: float, runner: str, **environ: str) -> dict[str, Any]:
    return in_fresh_process(__file__, job_for(sizes, copies) | {"runner": runner, "seconds": seconds}, **environ)


def run(rounds: int, seconds: float) -> None:
    header("networks", "copies", "path", "steps/s", "× rsl_rl (range)", "of the matrix-product limit", "peak MB")
    ways = {"rsl_rl": {"runner": "rsl_rl"}} | OUR_WAYS
    for sizes, copies in WORKLOADS:
        runs: dict[str, list[dict[str, Any]]] = {path: [] for path in ways}
        for _ in range(rounds):
            for path, how in ways.items():
                runs[path].append(measure(sizes, copies, seconds, **how))
        limit, name = measure(sizes, copies, seconds / 2, "products")["rate"], "-".join(map(str, sizes))
        for path, results in runs.items():
            assert all(result.get("path") == PATHS.get(path) for result in results)
            rate, memory = statistics.median(r["rate"] for r in results), max(r["memory"] for r in results)
            times = "" if path == "rsl_rl" else ratio(results, runs["rsl_rl"])
            row(name, f"{copies:,}", path, f"{rate:,.0f}", times, f"{rate / limit:.0%}", f"{memory:.0f}")
        row(name, f"{copies:,}", "products alone", f"{limit:,.0f}", "", "", "")

    header("copies", "µs for a step of one copy", "peak MB")
    for copies in GROWTH:
        result = measure(SMALL, copies, seconds, **OUR_WAYS["no compiler"])
        row(f"{copies:,}", f"{1e6 / result['rate']:.2f}", f"{result['memory']:.0f}")


if __name__ == "__main__":
    work(**json.loads(sys.argv[-1]))
