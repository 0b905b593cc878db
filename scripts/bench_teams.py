"""The QMIX parts of bench_speed.py: beside BenchMARL's on simple_spread, and with teams of 10 to 100 agents.

BenchMARL pins another version of TorchRL, so it runs under an interpreter of its own.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from bench_agents import make_env
from bench_harness import Clock, header, in_fresh_process, marker, ratio, report, row

NUM_ENVS, EPISODE, BUFFER = 10, 25, 20_000
ROUND = NUM_ENVS * EPISODE  # the steps between bursts of updates. BenchMARL's sequences are each environment's share.
# The first has BenchMARL's own minibatch and about its rate of updates. The second has the paper's: 32 episodes for
# each one that is played.
SETTINGS: dict[str, dict[str, Any]] = {
    "MLP": {"memory": None, "hidden_sizes": [64, 64], "minibatch": 128, "updates": 40},
    "GRU": {"memory": "gru", "hidden_sizes": [64], "minibatch": 32 * EPISODE, "updates": NUM_ENVS},
}
TEAM_SIZES = (10, 30, 100)


def train_rlpolicy(settings: dict[str, Any], strategy: str, clock: Clock) -> None:
    import rlpolicy as rp

    networks = {name: settings[name] for name in ("memory", "hidden_sizes")}
    policy = rp.QMIX(max_seq_len=EPISODE, use_prev_action=False, double_q=False, **networks)
    sizes = {"buffer_size": BUFFER, "warmup_steps": ROUND, "iteration_steps": 4 * ROUND}
    data = rp.ReplayDataModule(make_env, NUM_ENVS, EPISODE, settings["minibatch"], settings["updates"] / ROUND, **sizes)
    rp.Trainer(10**9, strategy=strategy, accelerator="cpu", callbacks=[marker(clock)]).fit(policy, datamodule=data)


def train_benchmarl(settings: dict[str, Any], clock: Clock) -> None:
    from contextlib import suppress

    from benchmarl.algorithms import QmixConfig
    from benchmarl.environments.pettingzoo.common import PettingZooClass
    from benchmarl.experiment import Callback, Experiment, ExperimentConfig
    from benchmarl.models import GruConfig, MlpConfig
    from torch import nn
    from torchrl.envs import PettingZooWrapper

    class Spread(PettingZooClass):
        """Its own task looks for the environment in PettingZoo, which has moved it to mpe2."""

        def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int, device: str) -> Any:
            return lambda: PettingZooWrapper(make_env(), return_state=True, categorical_actions=True, seed=seed)

        def __reduce__(self) -> Any:  # an experiment pickles its task and its callbacks, which are never read back
            return object, ()

    class Marker(Callback):
        __reduce__ = Spread.__reduce__

        def on_train_end(self, *_: Any) -> None:
            if clock.mark(self.experiment.total_frames):
                raise KeyboardInterrupt  # its way to stop early

    if settings["memory"]:
        model = GruConfig.get_from_yaml()
        model.hidden_size, model.mlp_num_cells, model.mlp_activation_class = 64, settings["hidden_sizes"], nn.ReLU
    else:
        model = MlpConfig(num_cells=settings["hidden_sizes"], layer_class=nn.Linear, activation_class=nn.ReLU)
    config = ExperimentConfig.get_from_yaml()
    config.off_policy_n_envs_per_worker, config.off_policy_collected_frames_per_batch = NUM_ENVS, ROUND
    config.off_policy_train_batch_size, config.off_policy_n_optimizer_steps = settings["minibatch"], settings["updates"]
    config.off_policy_memory_size, config.lr, config.clip_grad_val = BUFFER, 5e-4, 10.0
    config.soft_target_update, config.hard_target_update_frequency = False, 200
    config.evaluation, config.loggers, config.create_json, config.save_folder = False, [], False, os.getcwd()
    task = Spread("SIMPLE_SPREAD", {"max_cycles": EPISODE})
    with suppress(KeyboardInterrupt):
        Experiment(task, QmixConfig.get_from_yaml(), model, 0, config, callbacks=[Marker()]).run()


def make_crowd(agents: int) -> Any:
    """An environment that costs almost nothing. Each agent sees 16 numbers, and the state is all of them."""
    import numpy as np
    from gymnasium import spaces
    from pettingzoo import ParallelEnv

    seen, choices, generator = spaces.Box(0, 1, (16,)), spaces.Discrete(5), np.random.default_rng(0)

    class Crowd(ParallelEnv):
        def __init__(self) -> None:
            self.possible_agents = [f"agent_{index}" for index in range(agents)]

        def observation_space(self, agent: str) -> Any:
            return seen

        def action_space(self, agent: str) -> Any:
            return choices

        def state(self) -> Any:
            return self.numbers.ravel()

        def show(self) -> dict[str, Any]:
            self.numbers = generator.random((agents, 16), np.float32)
            return dict(zip(self.possible_agents, self.numbers, strict=True))

        def reset(self, seed: int | None = None, options: Any = None) -> Any:
            self.agents, self.time = list(self.possible_agents), 0
            return self.show(), {}

        def step(self, actions: dict[str, Any]) -> Any:
            self.time += 1
            self.agents = self.agents if self.time < EPISODE else []
            rewards = {agent: float(action == 0) for agent, action in actions.items()}
            return self.show(), rewards, dict.fromkeys(actions, False), dict.fromkeys(actions, not self.agents), {}

    return Crowd()


def train_crowd(agents: int, clock: Clock) -> dict[str, float]:
    """The default QMIX, with one update for each episode. Its buffer is full from the first update on."""
    import rlpolicy as rp

    sizes = {"buffer_size": 2000, "warmup_steps": 2000, "iteration_steps": 200}
    data = rp.ReplayDataModule(lambda: make_crowd(agents), 8, 1, 256, 1 / EPISODE, **sizes)
    trainer = rp.Trainer(10**9, strategy="traced", accelerator="cpu", callbacks=[marker(clock)])
    trainer.fit(rp.QMIX(), datamodule=data)
    started = time.perf_counter()
    trainer.save_checkpoint("saved/a.ckpt")
    seconds = time.perf_counter() - started
    return {"saving": seconds, "saved": sum(file.stat().st_size for file in Path("saved").iterdir()) / 1e6}


def work(job: dict[str, Any]) -> None:
    clock, result = Clock(job["seconds"]), {}
    if "agents" in job:
        result = train_crowd(job["agents"], clock)
    elif job["runner"] == "BenchMARL":
        train_benchmarl(SETTINGS[job["settings"]], clock)
    else:
        train_rlpolicy(SETTINGS[job["settings"]], job["runner"], clock)
    report(result, clock)


def medians(results: list[dict[str, Any]], *keys: str) -> list[float]:
    return [statistics.median(result[key] for result in results) for key in keys]


def beside_benchmarl(rounds: int, seconds: float, benchmarl: str | None) -> None:
    header("QMIX on simple_spread", "path", "steps/s", "× BenchMARL (range)", "start-up s", "peak MB")
    for name, settings in SETTINGS.items():
        paths = ["traced"] if settings["memory"] else ["fused", "traced"]  # compiling 25 steps of a GRU takes minutes
        runners = dict.fromkeys(paths, sys.executable) | ({"BenchMARL": benchmarl} if benchmarl else {})
        runs: dict[str, list[dict[str, Any]]] = {runner: [] for runner in runners}
        for _ in range(rounds):
            for runner, python in runners.items():
                job = {"runner": runner, "settings": name, "seconds": seconds}
                runs[runner].append(in_fresh_process(__file__, job, python, TQDM_DISABLE="1"))
        for runner, results in runs.items():
            rate, start_up, memory = medians(results, "rate", "start_up", "memory")
            times = ratio(results, runs["BenchMARL"]) if benchmarl and runner in paths else ""
            row(name, runner, f"{rate:,.0f}", times, f"{start_up:.1f}", f"{memory:.0f}")


def team_sizes(rounds: int, seconds: float) -> None:
    header("agents of QMIX", "ms a step", "µs an agent's step", "peak MB", "checkpoint MB", "checkpoint s")
    jobs = [{"agents": agents, "seconds": seconds} for agents in TEAM_SIZES]
    turns = [[in_fresh_process(__file__, job) for job in jobs] for _ in range(rounds)]
    for agents, *results in zip(TEAM_SIZES, *turns, strict=True):
        rate, memory, saved, saving = medians(results, "rate", "memory", "saved", "saving")
        row(agents, f"{1e3 / rate:.2f}", f"{1e6 / rate / agents:.0f}", f"{memory:.0f}", f"{saved:.1f}", f"{saving:.2f}")


if __name__ == "__main__":
    work(json.loads(sys.argv[-1]))
