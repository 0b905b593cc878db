"""The replay, quantiles and hindsight parts of bench_speed.py: replay algorithms beside SB3, sb3-contrib and SBX."""

import importlib
import json
import statistics
import sys
import timeit
from collections.abc import Sequence
from typing import Any

from bench_harness import OUR_WAYS, PATHS, Clock, against_peers, header, in_fresh_process, marker, report, row, sb3_like

# The algorithm, the environment, the hidden size, the minibatch, and the steps for each update.
WORKLOADS = {
    "dqn": ("DQN", "CartPole-v1", 64, 32, 4),
    "dqn-every-step": ("DQN", "CartPole-v1", 64, 32, 1),
    "sac": ("SAC", "Pendulum-v1", 256, 256, 1),
    "qrdqn": ("QRDQN", "Acrobot-v1", 64, 32, 4),
    "tqc": ("TQC", "Pendulum-v1", 256, 256, 1),
    "hindsight": ("SAC", "rlpolicy.envs.reach:rlpolicy/Reach-v0", 64, 256, 1),
}
PLAIN, QUANTILES = ("dqn", "dqn-every-step", "sac"), ("qrdqn", "tqc")
HINDSIGHT = ("hindsight",)
# What makes the Q-networks the same as the peers' defaults.
AS_PEERS = {"DQN": {"double_q": False, "dueling": False}, "QRDQN": {"double_q": False, "quantiles": 200}}
WARM_UP_STEPS, STEPS_PER_MARK, BUFFER = 100, 200, 10**6
# SAC's passes through a 256 × 256 layer: eight forward, five back to an input, and three to a weight.
FORWARD, TO_INPUT, TO_WEIGHT = 8, 5, 3


def train_rlpolicy(name: str, strategy: str, clock: Clock) -> str:
    import rlpolicy as rp

    algorithm, env, hidden, minibatch, every = WORKLOADS[name]
    plain = AS_PEERS.get(algorithm, {})
    sizes = {"buffer_size": BUFFER, "warmup_steps": WARM_UP_STEPS} | (
        {} if plain else {"iteration_steps": STEPS_PER_MARK}
    )
    data = rp.ReplayDataModule(env, 1, every, minibatch, 1 / every, hindsight=0.8 * (name in HINDSIGHT), **sizes)
    trainer = rp.Trainer(10**9, strategy=strategy, accelerator="cpu", callbacks=[marker(clock)])
    trainer.fit(getattr(rp, algorithm)(hidden_sizes=[hidden] * 2, **plain), datamodule=data)
    return trainer.strategy.path


def train_sb3(name: str, library: str, clock: Clock) -> None:
    import gymnasium as gym

    algorithm, env, hidden, minibatch, every = WORKLOADS[name]
    sizes = {"buffer_size": BUFFER, "learning_starts": WARM_UP_STEPS, "batch_size": minibatch, "train_freq": every}
    # Its ε falls over a share of the run. This share makes that 10,000 steps, as rlpolicy's is.
    sizes |= {"exploration_fraction": 1e-5} if algorithm in AS_PEERS else {}
    package = importlib.import_module("sb3_contrib") if name in QUANTILES else sb3_like(library)
    if name in HINDSIGHT:  # by default it relabels four rows in five, with the future strategy
        sizes["replay_buffer_class"] = package.HerReplayBuffer
    model = getattr(package, algorithm)(
        "MultiInputPolicy" if name in HINDSIGHT else "MlpPolicy",
        gym.make(env, disable_env_checker=True),
        device="cpu",
        policy_kwargs={"net_arch": [hidden] * 2},
        **sizes,
    )
    model.learn(
        10**9, callback=lambda *_: bool(model.num_timesteps % STEPS_PER_MARK) or not clock.mark(model.num_timesteps)
    )


def product_limit() -> float:
    """Updates per second if SAC did only its large products, each as fast as the quicker of MKL and oneDNN can."""
    import torch

    a, b = torch.randn(2, 256, 256)
    ways = [lambda: a @ b, lambda: a @ b.T, lambda: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")]
    seconds = min(statistics.median(timeit.repeat(way, number=50, repeat=21)) / 50 for way in ways)
    return 1 / (seconds * (FORWARD + TO_INPUT + TO_WEIGHT))


def work(job: dict[str, Any]) -> None:
    clock, runner, result = Clock(job["seconds"]), job["runner"], {}
    if runner == "products":
        result["rate"] = product_limit()
    elif runner in ("SB3", "SBX"):
        train_sb3(job["workload"], runner, clock)
    else:
        result["path"] = train_rlpolicy(job["workload"], runner, clock)
    report(result, clock)


def measure(workload: str, seconds: float, runner: str, **how: str) -> dict[str, Any]:
    return in_fresh_process(__file__, {"workload": workload, "runner": runner, "seconds": seconds}, **how)


def run(rounds: int, seconds: float, peers: dict[str, str], workloads: Sequence[str] = PLAIN) -> None:
    peers = {name: python for name, python in peers.items() if name != "RLlib"}
    header("workload", "path", "steps/s", "× SB3 (range)", "× the fastest peer", "start-up s", "peak MB")
    for name in workloads:
        ways = {peer: {"runner": peer, "python": python} for peer, python in peers.items()} | OUR_WAYS
        ways |= {"products": {"runner": "products"}} if name == "sac" else {}
        runs: dict[str, list[dict[str, Any]]] = {way: [] for way in ways}
        for _ in range(rounds):
            for way, how in ways.items():
                runs[way].append(measure(name, seconds, **how))
        for runner, results in runs.items():
            assert all(result.get("path") == PATHS.get(runner) for result in results)
            rate, start_up, memory = (statistics.median(r[k] for r in results) for k in ("rate", "start_up", "memory"))
            process = ("", "") if runner == "products" else (f"{start_up:.1f}", f"{memory:.0f}")
            row(name, runner, f"{rate:,.0f}", *against_peers(runner, runs, peers), *process)


if __name__ == "__main__":
    work(json.loads(sys.argv[-1]))
