"""The workers part of bench_speed.py: whole PPO training in-process, in two workers, and in Gymnasium's processes."""

import json
import statistics
import sys
import time
from typing import Any

import gymnasium as gym
from bench_harness import Clock, header, in_fresh_process, marker, ratio, report, row

# The CPU seconds that a step of CartPole is made to cost, and the number of environments.
WORKLOADS = {"1 ms": (1e-3, 8), "0.1 ms": (1e-4, 32)}
RUNNERS = ("in-process", "2 workers", "AsyncVectorEnv")


class Costly(gym.Wrapper):
    """Each step keeps a core busy. It counts CPU time, so that waiting for a core does not count as work."""

    def __init__(self, seconds: float) -> None:
        super().__init__(gym.make("CartPole-v1", disable_env_checker=True))
        self.seconds = seconds

    def step(self, action: Any) -> Any:
        done = time.thread_time() + self.seconds
        result = self.env.step(action)
        while time.thread_time() < done:
            pass
        return result


def work(job: dict[str, Any]) -> None:
    import rlpolicy as rp

    (seconds, count), clock = WORKLOADS[job["workload"]], Clock(job["seconds"])

    def asynchronous() -> Any:  # same-step mode, in which every step counts
        return gym.vector.AsyncVectorEnv([lambda: Costly(seconds)] * count, autoreset_mode="SameStep")

    options: dict[str, Any] = {
        "in-process": {"env": lambda: Costly(seconds), "vectorization": "sync"},
        "2 workers": {"env": lambda: Costly(seconds), "vectorization": "workers", "num_workers": 2},
        "AsyncVectorEnv": {"env": asynchronous},
    }[job["runner"]]
    data = rp.RolloutDataModule(num_envs=count, rollout_steps=1024 // count, minibatch_size=256, **options)
    trainer = rp.Trainer(10**9, strategy="fused", accelerator="cpu", callbacks=[marker(clock)])
    trainer.fit(rp.PPO(), datamodule=data)
    report({}, clock)


def run(rounds: int, seconds: float) -> None:
    header("a step costs", "environments", "stepped by", "steps/s", "× in-process (range)", "start-up s")
    for name, (_, count) in WORKLOADS.items():
        runs: dict[str, list[dict[str, Any]]] = {runner: [] for runner in RUNNERS}
        for _ in range(rounds):
            for runner, results in runs.items():
                results.append(in_fresh_process(__file__, {"workload": name, "runner": runner, "seconds": seconds}))
        for runner, results in runs.items():
            rate, start_up = (statistics.median(r[key] for r in results) for key in ("rate", "start_up"))
            gain = "" if runner == RUNNERS[0] else ratio(results, runs[RUNNERS[0]], ".2f")
            row(name, count, runner, f"{rate:,.0f}", gain, f"{start_up:.1f}")


if __name__ == "__main__":
    work(json.loads(sys.argv[-1]))
