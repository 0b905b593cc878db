"""The runners part of bench_speed.py: waiting simulators, overlap, cheap environments, RLlib's APPO, and memory.

It reads the processes' CPU time and memory from /proc, so it needs Linux.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
from bench_harness import WARM_UP_ITERATIONS, Clock, header, in_fresh_process, ratio, report, row, sb3_marker, start_ray
from bench_workers import Costly

RUNNER = {"vectorization": "runners", "num_workers": 1}
TWO_RUNNERS = {"vectorization": "runners", "num_workers": 2}
LAG = {"policy_lag": 1}


class Waiting(gym.Wrapper):
    """Each step sleeps for 5 to 50 ms, and adds that to `busy`."""

    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1", disable_env_checker=True))
        self.busy = 0.0

    def step(self, action: Any) -> Any:
        seconds = self.np_random.uniform(0.005, 0.05)
        time.sleep(seconds)
        self.busy += seconds
        return self.env.step(action)


# The environment, and then num_envs, rollout_steps, minibatch_size and epochs.
WORKLOADS: dict[str, tuple[Any, ...]] = {
    "waiting": (Waiting, 16, 128, 256, 10),
    "cheetah": ("HalfCheetah-v5", 1, 2048, 64, 10),
    "0.1 ms": (lambda: Costly(1e-4), 32, 32, 256, 10),
    "appo": ("HalfCheetah-v5", 8, 128, 1024, 1),
    "memory": ("CartPole-v1", 8, 128, 256, 4),
}


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def train_rlpolicy(job: dict[str, Any], clock: Clock) -> dict[str, Any]:
    """Notes after each iteration the CPU time and the memory of the learner and the runners, and how busy they were."""
    import lightning

    import rlpolicy as rp

    cpu, memory, sampling, busy = [], [], [], []

    class Meter(lightning.Callback):
        def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
            pids = [worker.process.pid for worker in getattr(data.envs.backend, "workers", ())]
            cpu.append((cpu_seconds(os.getpid()), sum(map(cpu_seconds, pids))))
            memory.append([megabytes(pid) for pid in (os.getpid(), *pids)])
            sampling.append(policy.rollout_stats.seconds["sample"])
            if job["workload"] == "waiting":
                busy.append(statistics.mean(data.get_attr("busy")))
            trainer.should_stop |= clock.mark(policy.counters.steps) or len(cpu) == job["iterations"]

    lightning.seed_everything(0, verbose=False)
    data = rp.RolloutDataModule(*WORKLOADS[job["workload"]], **job["way"])
    policy = rp.APPO() if data.policy_lag else rp.PPO()
    rp.Trainer(10**9, strategy=job["strategy"], accelerator="cpu", callbacks=[Meter()]).fit(policy, datamodule=data)
    first = WARM_UP_ITERATIONS - 1
    steps = clock.marks[-1][1] - clock.marks[first][1]
    return {
        "microseconds": [1e6 * (end - start) / steps for start, end in zip(cpu[first], cpu[-1], strict=True)],
        "sampling": sum(sampling[first + 1 :]) / (clock.marks[-1][0] - clock.marks[first][0]),
        "busy": (busy[-1] - busy[0]) / sum(sampling[1:]) if busy else None,
        "megabytes": [memory[len(memory) // 10], memory[-1]],
    }


def train_sb3(job: dict[str, Any], clock: Clock) -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.env_util import make_vec_env

    env, count, steps, minibatch, epochs = WORKLOADS[job["workload"]]
    envs = make_vec_env(env, count, seed=0, vec_env_cls=getattr(vec_env, job["way"]))
    model = PPO("MlpPolicy", envs, n_steps=steps, batch_size=minibatch, n_epochs=epochs, device="cpu", seed=0)
    model.learn(10**9, callback=sb3_marker(clock))
    envs.close()


def train_rllib(job: dict[str, Any], clock: Clock) -> None:
    """It counts the steps that RLlib samples, though its learner may drop some of them."""
    ray = start_ray(cpus=job["way"] + 1)
    from ray.rllib.algorithms.appo import APPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    env, count, steps, _, epochs = WORKLOADS[job["workload"]]
    algorithm = (
        APPOConfig()
        .environment(env, disable_env_checking=True)
        .env_runners(
            num_env_runners=job["way"], num_envs_per_env_runner=count // job["way"], rollout_fragment_length=steps
        )
        .training(train_batch_size_per_learner=count * steps, circular_buffer_iterations_per_batch=epochs)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
        .reporting(min_time_s_per_iteration=2)
        .build_algo()
    )
    while not clock.mark(int(algorithm.train().get("num_env_steps_sampled_lifetime", 0))):
        pass
    algorithm.stop()
    ray.shutdown()


def work(job: dict[str, Any]) -> None:
    clock = Clock(job["seconds"])
    train = {"rlpolicy": train_rlpolicy, "SB3": train_sb3, "RLlib": train_rllib}[job["library"]]
    report(train(job, clock) or {}, clock)


def measure(workload: str, way: Any, seconds: float, python: str = sys.executable, **job: Any) -> dict[str, Any]:
    """`way` is a DataModule's options, the name of SB3's vector environment, or the number of RLlib's runners."""
    library = {dict: "rlpolicy", str: "SB3", int: "RLlib"}[type(way)]
    job = {"workload": workload, "library": library, "way": way, "strategy": "fused", "iterations": None} | job
    return in_fresh_process(__file__, job | {"seconds": seconds}, python)


def compare(
    workload: str, ways: dict[str, Any], peers: dict[str, Any], rounds: int, seconds: float, python: str
) -> None:
    """A row for each way, against the first of our own and against the best of the peer's."""
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in ways | peers}
    for _ in range(rounds):
        for name, way in (ways | peers).items():
            runs[name].append(measure(workload, way, seconds, python if name in peers else sys.executable))
    rates = {name: statistics.median(result["rate"] for result in results) for name, results in runs.items()}
    first, best = next(iter(ways)), max(peers, key=rates.__getitem__, default=None)
    for name, results in runs.items():
        cells = ["", "", "", ""]
        if name in ways:
            cells[0] = "" if name == first else ratio(results, runs[first], ".2f")
            cells[1] = "" if best is None else ratio(results, runs[best])
            cells[2] = " + ".join(f"{microseconds:.0f}" for microseconds in results[-1]["microseconds"])
            cells[3] = f"{results[-1]['sampling']:.0%}"
        row(workload, name, f"{rates[name]:,.0f}", *cells)


def run(rounds: int, seconds: float, rllib: str | None) -> None:
    header("16 environments of 5 to 50 ms", "busy share of the sampling time", "MB for each process")
    for kind in ("workers", "runners"):
        result = measure("waiting", {"vectorization": kind, "num_workers": 16}, 1e9, iterations=3, strategy="stock")
        row(f"16 {kind}", f"{result['busy']:.0%}", f"{statistics.mean(result['megabytes'][-1][1:]):.0f}")

    cpu, waits = "CPU µs a step: learner + runners", "time that the learner samples or waits"
    header("workload", "way", "steps/s", "× one process (range)", "× the peer's best (range)", cpu, waits)
    sb3 = {f"SB3, {kind}": kind for kind in ("DummyVecEnv", "SubprocVecEnv")}
    compare("cheetah", {"one process": {}, "a runner, lag 1": RUNNER | LAG}, sb3, rounds, seconds, sys.executable)
    ways = {"one process": {}, "2 runners": TWO_RUNNERS, "2 runners, lag 1": TWO_RUNNERS | LAG}
    compare("0.1 ms", ways, {}, rounds, seconds, sys.executable)
    if rllib:
        peers = {"RLlib, 1 runner": 1, "RLlib, 2 runners": 2}
        compare("appo", {"2 runners, lag 1": TWO_RUNNERS | LAG}, peers, 1, seconds, rllib)

    header("APPO on CartPole, after", "learner MB", "each runner's MB")
    result = measure("memory", TWO_RUNNERS | LAG, 1e9, iterations=400, strategy="traced")
    for iterations, (learner, *runners) in zip((40, 400), result["megabytes"], strict=True):
        row(f"{iterations} iterations", f"{learner:.1f}", ", ".join(f"{each:.1f}" for each in runners))


if __name__ == "__main__":
    work(json.loads(sys.argv[-1]))
