"""The fused path on a GPU, beside the stock path there and both paths on the CPU.

Every measurement is a fresh process with one thread and an empty compiler cache, which trains through the
public API with its default logging and checkpoints. The processes start and compile together, which needs
about a core and 3 GB for each, and are then timed one at a time.
"""

import argparse
import fcntl
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from bench_harness import Clock, header, in_fresh_process, marker, report, row

PATHS = {
    "gpu-fused": {"accelerator": "gpu", "strategy": "fused"},
    "gpu-traced": {"accelerator": "gpu", "strategy": "traced"},
    "gpu-bf16": {"accelerator": "gpu", "strategy": "fused", "precision": "bf16-mixed"},
    "gpu-stock": {"accelerator": "gpu", "strategy": "stock"},
    "cpu-fused": {"accelerator": "cpu", "strategy": "fused"},
    "cpu-stock": {"accelerator": "cpu", "strategy": "stock"},
}
WORKLOADS = ("cartpole", "wide", "recurrent", "dqn", "sac", "images")


class Screens(gym.Env[Any, Any]):
    """Atari's shapes at almost no cost: 84×84 frames of noise, six actions, and episodes of 500 steps."""

    observation_space, action_space = gym.spaces.Box(0, 255, (84, 84), np.uint8), gym.spaces.Discrete(6)
    frames = np.random.default_rng(0).integers(256, size=(501, 84, 84), dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.time = 0
        return self.frames[0], {}

    def step(self, action: Any) -> Any:
        self.time += 1
        return self.frames[self.time], float(action == self.time % 6), self.time == 500, False, {}


def build(workload: str) -> tuple[Any, Any]:
    """A workload's policy and DataModule."""
    import rlpolicy as rp

    rollout, replay = rp.RolloutDataModule, rp.ReplayDataModule
    return {
        "cartpole": lambda: (rp.PPO(), rollout("CartPole-v1", 4, 128, 128, 4)),
        "wide": lambda: (rp.PPO(), rollout("CartPole-v1", 64, 128, 2048, 4, vectorization="native")),
        "recurrent": lambda: (rp.PPO(memory="lstm", max_seq_len=8), rollout("CartPole-v1", 8, 128, 256, 4)),
        "dqn": lambda: (rp.DQN(), replay("CartPole-v1", 1, 4, 64, 0.25)),
        "sac": lambda: (rp.SAC(), replay("Pendulum-v1", iteration_steps=250)),
        "images": lambda: (rp.PPO(frame_stack=4), rollout(Screens, 8, 128, 256, 4)),
    }[workload]()


def measure(job: dict[str, Any]) -> None:
    """Warm up while holding the lock file together with the others, and then be timed while holding it alone."""
    with Path(job["lock"]).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        import lightning
        import torch

        import rlpolicy as rp

        clock, first = Clock(job["seconds"]), []

        def take_turn(trainer: Any, policy: Any) -> None:
            if trainer.current_epoch == 0:
                first.append(policy.counters.env_steps / float(trainer.callback_metrics["time/steps_per_second"]))
                fcntl.flock(lock, fcntl.LOCK_EX)
            elif trainer.should_stop:
                fcntl.flock(lock, fcntl.LOCK_UN)

        lightning.seed_everything(0, verbose=False)
        callbacks = [marker(clock), lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_end=take_turn)]
        trainer = rp.Trainer(10**9, devices=1, callbacks=callbacks, **PATHS[job["path"]])
        policy, data = build(job["workload"])
        trainer.fit(policy, datamodule=data)
    parts = {name: float(trainer.callback_metrics[f"time/{name}_seconds"]) for name in ("sample", "load", "learn")}
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    report({"machine": machine, "first": first[0], "parts": parts}, clock)


def cold(job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        return in_fresh_process(__file__, job, TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--seconds", type=float, default=3, help="how long each measurement is timed")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        return measure(json.loads(arguments.job))
    pairs = [(w, p) for w in arguments.workloads for p in arguments.paths if p != "gpu-bf16" or w == "images"]
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(len(pairs)) as pool:
        jobs = [{"workload": w, "path": p, "seconds": arguments.seconds, "lock": lock.name} for w, p in pairs]
        header("workload", "path", "steps/s", "first iteration, s", "last iteration: sample, load, learn, ms")
        for (workload, path), result in zip(pairs, pool.map(cold, jobs), strict=True):
            parts = ", ".join(f"{1000 * seconds:,.1f}" for seconds in result["parts"].values())
            row(workload, path, f"{result['rate']:,.0f}", f"{result['first']:.1f}", parts)
    print(f"\n{result['machine']}")


if __name__ == "__main__":
    main()
