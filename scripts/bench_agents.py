"""How CPU time and memory grow with the number of agents, with one shared policy and with a policy each.

    python scripts/bench_agents.py [--agents 10 100] [--strategy traced]

It is also the multi-agent part of bench_speed.py: independent PPO on simple_spread, and acting for 3 and 30 agents.
RLlib pins other versions of Gymnasium, so there it runs under an interpreter of its own.
"""

import argparse
import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench_harness import Clock, header, in_fresh_process, marker, peak_megabytes, ratio, report, row, start_ray

AGENTS = ("agent_0", "agent_1", "agent_2")
NUM_ENVS, ROLLOUT_STEPS, MINIBATCH, EPOCHS = 8, 128, 256, 4


def make_env(agents: int = 3) -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(N=agents)


def train_rlpolicy(strategy: str, clock: Clock) -> None:
    import rlpolicy as rp

    data = rp.RolloutDataModule(make_env, NUM_ENVS, ROLLOUT_STEPS, MINIBATCH, EPOCHS)
    trainer = rp.Trainer(10**9, strategy=strategy, accelerator="cpu", callbacks=[marker(clock)])
    trainer.fit(rp.MultiAgent(dict.fromkeys(AGENTS, "PPO")), datamodule=data)


def train_rllib(clock: Clock) -> None:
    ray = start_ray(cpus=1)
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune.registry import register_env

    register_env("spread", lambda _: ParallelPettingZooEnv(make_env()))
    sizes = {"train_batch_size_per_learner": NUM_ENVS * ROLLOUT_STEPS, "minibatch_size": MINIBATCH}
    algorithm = (
        PPOConfig()
        .environment("spread")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=NUM_ENVS)
        .training(**sizes, num_epochs=EPOCHS, lr=3e-4, lambda_=0.95, use_kl_loss=False, grad_clip=0.5)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
        .multi_agent(policies=set(AGENTS), policy_mapping_fn=lambda agent, *_, **__: agent)
        .build_algo()
    )
    while not clock.mark(int(algorithm.train()["num_env_steps_sampled_lifetime"])):
        pass
    ray.shutdown()


def step_environment(clock: Clock) -> None:
    """The environments alone, with random actions drawn beforehand."""
    envs = [make_env() for _ in range(NUM_ENVS)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actions = [{agent: envs[0].action_space(agent).sample() for agent in AGENTS} for _ in range(ROLLOUT_STEPS)]
    while not clock.mark(len(clock.marks) * NUM_ENVS * ROLLOUT_STEPS):
        for joint in actions:
            for env in envs:
                env.step(joint)
                if not env.agents:
                    env.reset()


def time_acting(model: str, agents: int) -> float:
    """The median microseconds of the collector's `act` span: noise, the forward pass, and handing out the actions."""
    import rlpolicy as rp

    sizes = {"num_envs": NUM_ENVS, "rollout_steps": 100, "epochs": 1, "env_kwargs": {"num_agents": agents}}
    trainer = rp.Trainer(max_epochs=3, timeline_dir="timeline", accelerator="cpu")
    trainer.fit(getattr(rp, model)(), datamodule=rp.RolloutDataModule("rlpolicy/MultiCartPole-v0", **sizes))
    [file] = Path("timeline").iterdir()
    spans = json.loads(file.read_text())["traceEvents"]
    return statistics.median(span["dur"] for span in spans if span["name"].startswith("act"))


def median_seconds(function: Callable[[], Any]) -> float:
    """Of CPU, in three calls. One may include a pass of the garbage collector over all that torch has imported."""
    return statistics.median(timeit.repeat(function, "import gc; gc.enable()", time.process_time, 3, 1))


def measure_scaling(agents: int, is_shared: bool, strategy: str) -> dict[str, float]:
    """The CPU seconds of a run's parts, in an environment that costs next to nothing and whose episodes never end."""
    import gymnasium as gym
    import numpy as np

    import rlpolicy as rp

    class Crowd(rp.MultiAgentEnv):
        observation_space, action_space = gym.spaces.Box(0, 1, (8,)), gym.spaces.Discrete(4)

        def __init__(self, count: int) -> None:
            self.possible_agents = [f"agent_{index}" for index in range(count)]

        def observe(self) -> dict[str, Any]:
            rows = self.np_random.random((len(self.possible_agents), 8), np.float32)
            return dict(zip(self.possible_agents, rows, strict=True))

        def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
            super().reset(seed=seed)
            return self.observe(), {}

        def step(self, actions: dict[str, Any]) -> tuple[Any, ...]:
            return self.observe(), {agent: float(action == 0) for agent, action in actions.items()}, {}, {}, {}

    marks: list[float] = []

    class Marker(rp.Callback):
        def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
            marks.append(time.process_time())

    def train(count: int, iterations: int) -> rp.Trainer:
        policy = rp.PPO() if is_shared else rp.MultiAgent(dict.fromkeys(Crowd(count).possible_agents, "PPO"))
        trainer = rp.Trainer(max_epochs=iterations, strategy=strategy, accelerator="cpu", callbacks=[Marker()])
        trainer.fit(policy, datamodule=rp.RolloutDataModule(Crowd, 4, 64, 128, 2, env_kwargs={"count": count}))
        return trainer

    train(1, 1)  # so that imports and whatever else is done once count in none of the figures
    marks[:], memory_before = [time.process_time()], peak_megabytes()
    trainer = train(agents, 4)
    save = median_seconds(lambda: trainer.save_checkpoint("saved.ckpt"))
    peak = peak_megabytes()
    return {
        "start and first iteration s": marks[1] - marks[0],
        "later iteration s": statistics.median(np.diff(marks[1:])),
        "save s": save,
        "load s": median_seconds(lambda: rp.load("saved.ckpt")),
        "checkpoint MB": Path("saved.ckpt").stat().st_size / 1e6,
        "peak MB": peak,
        "of which the run's": peak - memory_before,
    }


def compare_scaling(few: int, many: int, strategy: str) -> None:
    for is_shared, title in ((True, "one shared PPO"), (False, "a PPO each")):
        job = {"runner": "scaling", "is_shared": is_shared, "strategy": strategy}
        small, large = (in_fresh_process(__file__, job | {"agents": agents})["parts"] for agents in (few, many))
        header(f"{title}, {strategy} path", f"{few} agents", f"{many} agents", "ratio")
        for name in small:
            row(name, f"{small[name]:.3g}", f"{large[name]:.3g}", f"{large[name] / max(small[name], 1e-9):.1f}")


def work(job: dict[str, Any]) -> None:
    clock, runner, result = Clock(job.get("seconds", 0)), job["runner"], dict[str, Any]()
    if runner == "scaling":
        result["parts"] = measure_scaling(job["agents"], job["is_shared"], job["strategy"])
    elif runner == "act":
        result["microseconds"] = time_acting(job["model"], job["agents"])
    elif runner == "env":
        step_environment(clock)
    elif runner == "rllib":
        train_rllib(clock)
    else:
        train_rlpolicy(runner, clock)
    report(result, clock)


def run(rounds: int, seconds: float, rllib: str | None) -> None:
    runners = {"env alone": "env", "fused": "fused", "stock": "stock"} | ({"RLlib": "rllib"} if rllib else {})
    runs: dict[str, list[dict[str, Any]]] = {label: [] for label in runners}
    for _ in range(rounds):
        for label, runner in runners.items():
            python = rllib if rllib and runner == "rllib" else sys.executable
            job = {"runner": runner, "seconds": seconds}
            runs[label].append(in_fresh_process(__file__, job, python))
    header("simple_spread", "steps/s", "× RLlib (range)", "of the env's limit (range)", "start-up s", "peak MB")
    for label, results in runs.items():
        rate, start_up, memory = (statistics.median(r[key] for r in results) for key in ("rate", "start_up", "memory"))
        times = ratio(results, runs["RLlib"]) if rllib and label in ("fused", "stock") else ""
        share = ratio(results, runs["env alone"], ".0%") if label != "env alone" else ""
        row(label, f"{rate:,.0f}", times, share, f"{start_up:.1f}", f"{memory:.0f}")

    header(f"acting in {NUM_ENVS} environments", "3 agents µs", "30 agents µs", "ratio")
    for model in ("PPO", "COMA"):
        jobs = [{"runner": "act", "model": model, "agents": agents} for agents in (3, 30)]
        # A turn lasts a fraction of a second, and on a shared machine one can be four times as slow as the next.
        turns = [[in_fresh_process(__file__, job)["microseconds"] for job in jobs] for _ in range(2 * rounds + 1)]
        few, many = map(statistics.median, zip(*turns, strict=True))
        row(model, f"{few:.0f}", f"{many:.0f}", f"{many / few:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agents", type=int, nargs=2, default=[10, 100], help="the two numbers of agents")
    parser.add_argument("--strategy", default="stock", help="the update path: stock, traced or fused")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        work(options.job)
    else:
        compare_scaling(*options.agents, options.strategy)
