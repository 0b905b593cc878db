"""The PPO parts of bench_speed.py: steady state beside the peers, whole runs, Lightning's habits, and one action."""

import json
import statistics
import sys
import tempfile
import timeit
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_harness import (
    OUR_WAYS,
    PATHS,
    Clock,
    against_peers,
    header,
    in_fresh_process,
    marker,
    ratio,
    report,
    row,
    sb3_like,
    sb3_marker,
    start_ray,
)


@dataclass(frozen=True)
class Workload:
    env: str
    num_envs: int
    rollout_steps: int
    minibatch_size: int
    epochs: int
    vectorization: str = "sync"
    kind: str = "plain"

    @property
    def rows(self) -> int:
        return self.num_envs * self.rollout_steps


WORKLOADS = {
    "cartpole": Workload("CartPole-v1", 4, 128, 128, 4),
    "cheetah": Workload("HalfCheetah-v5", 1, 2048, 64, 10),
    "wide": Workload("CartPole-v1", 64, 128, 2048, 4),
    "wide-native": Workload("CartPole-v1", 64, 128, 2048, 4, "native"),
    "masked": Workload("Taxi", 4, 128, 128, 4, kind="masked"),
    "recurrent": Workload("CartPole-v1", 8, 128, 256, 4, kind="recurrent"),
    "pong": Workload("ALE/Pong-v5", 8, 128, 256, 4, kind="atari"),
}


def make_env(load: Workload) -> Any:
    """One environment, the same for both libraries."""
    import gymnasium as gym

    if load.kind == "atari":
        from rlpolicy.cli.config import read_config
        from rlpolicy.envs.factory import EnvFactory

        data = read_config("ppo/pong")["data"]
        return EnvFactory(data["env"], data["env_kwargs"], data["wrappers"]).make()
    env = gym.make(load.env, disable_env_checker=True)
    if load.kind == "masked":  # sb3-contrib asks this method; rlpolicy finds the same mask in the info
        env.unwrapped.action_masks = lambda: env.unwrapped.action_mask(env.unwrapped.s)
    return env


def rollouts_of(load: Workload) -> Any:
    import rlpolicy as rp

    env = load.env if load.kind == "plain" else lambda: make_env(load)
    sizes = load.num_envs, load.rollout_steps, load.minibatch_size, load.epochs
    return rp.RolloutDataModule(env, *sizes, vectorization=load.vectorization)


def train_rlpolicy(load: Workload, strategy: str, steps: int, clock: Clock, has_habits: bool = False) -> Any:
    import lightning
    from lightning.pytorch.callbacks import LearningRateMonitor, TQDMProgressBar

    import rlpolicy as rp

    class Logging(rp.PPO):
        def training_step(self, batch: Any, batch_idx: int) -> Any:
            output = super().training_step(batch, batch_idx)
            self.log("mine", output["entropy"], prog_bar=True)
            return output

    algorithm, callbacks = (Logging, [TQDMProgressBar(), LearningRateMonitor()]) if has_habits else (rp.PPO, [])
    lightning.seed_everything(0, verbose=False)
    trainer = rp.Trainer(steps, strategy=strategy, accelerator="cpu", callbacks=[marker(clock), *callbacks])
    trainer.fit(algorithm(memory="lstm" if load.kind == "recurrent" else None), datamodule=rollouts_of(load))
    return trainer


def train_sb3(load: Workload, steps: int, clock: Clock, library: str = "SB3") -> Any:
    PPO = sb3_like(library).PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(lambda: make_env(load), load.num_envs, seed=0)
    sizes = {"n_steps": load.rollout_steps, "batch_size": load.minibatch_size, "n_epochs": load.epochs}
    algorithm, network, options = PPO, "CnnPolicy" if load.kind == "atari" else "MlpPolicy", {}
    if load.kind == "masked":
        from sb3_contrib import MaskablePPO as algorithm
    if load.kind == "recurrent":
        from sb3_contrib import RecurrentPPO as algorithm

        network, options = "MlpLstmPolicy", {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
    model = algorithm(network, envs, device="cpu", seed=0, policy_kwargs=options, **sizes)
    return model.learn(steps, callback=sb3_marker(clock))


def train_rllib(load: Workload, clock: Clock) -> None:
    ray = start_ray(cpus=1)
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    sizes = {"train_batch_size_per_learner": load.rows, "minibatch_size": load.minibatch_size}
    algorithm = (
        PPOConfig()
        .environment(load.env, disable_env_checking=True)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=load.num_envs)
        .training(**sizes, num_epochs=load.epochs, lr=3e-4, lambda_=0.95, use_kl_loss=False, grad_clip=0.5)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False))
        .build_algo()
    )
    while not clock.mark(int(algorithm.train()["num_env_steps_sampled_lifetime"])):
        pass
    ray.shutdown()


def step_environment(load: Workload, clock: Clock) -> None:
    """The environments alone, with random actions drawn beforehand."""
    import gymnasium as gym

    native = load.vectorization == "native"
    if native:
        envs: list[Any] = [gym.make_vec(load.env, load.num_envs, vectorization_mode="vector_entry_point")]
    else:
        envs = [make_env(load) for _ in range(load.num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actions = [envs[0].action_space.sample() for _ in range(load.rollout_steps)]
    while not clock.mark(len(clock.marks) * load.rows):
        for action in actions:
            for env in envs:
                _, _, terminated, truncated, _ = env.step(action)
                if not native and (terminated or truncated):
                    env.reset()


def time_one_action(load: Workload) -> list[float]:
    """Microseconds for one greedy action of a saved and loaded policy: SB3's, then rlpolicy's."""
    import gymnasium as gym

    import rlpolicy as rp

    obs, _ = gym.make(load.env).reset(seed=0)
    model = train_sb3(load, load.rows, Clock(1e9))
    model.save("model")
    train_rlpolicy(load, "stock", load.rows, Clock(1e9)).save_checkpoint("model.ckpt")
    theirs, ours = type(model).load("model", device="cpu"), rp.load("model.ckpt")
    calls = [
        lambda: theirs.predict(obs, deterministic=True),
        lambda: ours.compute_single_action(obs, explore=False),
    ]
    turns = [[timeit.timeit(call, number=500) / 500 * 1e6 for call in calls] for _ in range(30)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def work(job: dict[str, Any]) -> None:
    """One measurement, in this process."""
    load, runner, clock = WORKLOADS[job["workload"]], job["runner"], Clock(job["seconds"])
    result: dict[str, Any] = {}
    if runner == "action":
        result["microseconds"] = time_one_action(load)
    elif runner == "env":
        step_environment(load, clock)
    elif runner in ("SB3", "SBX"):
        train_sb3(load, job["steps"], clock, runner)
    elif runner == "RLlib":
        train_rllib(load, clock)
    else:
        strategy, _, habits = runner.partition(" with ")
        result["path"] = getattr(train_rlpolicy(load, strategy, job["steps"], clock, bool(habits)).strategy, "path", "")
    report(result, clock)


def measure(workload: str, runner: str, seconds: float = 1e9, steps: int = 10**9, **how: str) -> dict[str, Any]:
    job = {"workload": workload, "runner": runner, "seconds": seconds, "steps": steps}
    return in_fresh_process(__file__, job, **how)


def steady_state(workloads: list[str], rounds: int, seconds: float, peers: dict[str, str]) -> None:
    """`peers` gives each one's interpreter. Only SB3 runs the workloads that are not plain."""
    columns = "steps/s", "× SB3 (range)", "× the fastest peer", "of the env's limit", "start-up s", "peak MB"
    header("workload", "path", *columns)
    for name in workloads:
        load = WORKLOADS[name]
        present = peers if load.kind == "plain" else {"SB3": peers["SB3"]}
        ways = {peer: {"runner": peer, "python": python} for peer, python in present.items()}
        ways |= OUR_WAYS
        runs: dict[str, list[dict[str, Any]]] = {path: [] for path in ways}
        for _ in range(rounds):
            for path, how in ways.items():
                runs[path].append(measure(name, seconds=seconds, **how))
        limit = measure(name, "env", seconds / 2)["rate"]
        for path, results in runs.items():
            assert all(result.get("path") == PATHS.get(path) for result in results)
            rate, start_up = (statistics.median(r[key] for r in results) for key in ("rate", "start_up"))
            memory, times = max(result["memory"] for result in results), against_peers(path, runs, present)
            row(name, path, f"{rate:,.0f}", *times, f"{rate / limit:.0%}", f"{start_up:.1f}", f"{memory:.0f}")
        row(name, "env alone", f"{limit:,.0f}", *[""] * 5)


def whole_runs(rounds: int) -> None:
    header("whole cartpole run of 100,000 steps", "path", "seconds", "× SB3 (range)", "peak MB")

    cases = {"SB3": "SB3", "default, cold cache": "auto", "fused, cold cache": "fused", "fused, warm cache": "fused"}
    runs: dict[str, list[dict[str, Any]]] = {label: [] for label in cases}
    with tempfile.TemporaryDirectory() as caches:
        for number in range(rounds):
            for label, runner in cases.items():
                cache = str(Path(caches, f"{runner}-{number}"))  # new, except for the second fused run
                runs[label].append(measure("cartpole", runner, steps=10**5, TORCHINDUCTOR_CACHE_DIR=cache))
    for label, results in runs.items():
        wall, memory = statistics.median(r["wall"] for r in results), max(r["memory"] for r in results)
        speeds = [[{"rate": 1 / result["wall"]} for result in each] for each in (results, runs["SB3"])]
        row(label, results[0].get("path", ""), f"{wall:.1f}", ratio(*speeds) * (label != "SB3"), f"{memory:.0f}")


def lightning_habits(rounds: int, seconds: float) -> None:
    """A subclass that calls `self.log`, with a TQDM bar and `LearningRateMonitor`, beside plain PPO."""
    header("cartpole", "plain steps/s", "with Lightning's habits", "share (range)")
    for path in ("traced", "fused"):
        plain, habits = [], []
        for _ in range(rounds):
            plain.append(measure("cartpole", path, seconds))
            habits.append(measure("cartpole", f"{path} with habits", seconds))
        rates = (f"{statistics.median(result['rate'] for result in results):,.0f}" for results in (plain, habits))
        row(path, *rates, ratio(habits, plain, ".0%"))


def single_actions() -> None:
    header("one action", "SB3 predict µs", "compute_single_action µs", "× SB3")
    for name in ("cartpole", "cheetah"):
        theirs, ours = measure(name, "action")["microseconds"]
        row(name, f"{theirs:.0f}", f"{ours:.0f}", f"{theirs / ours:.1f}")


if __name__ == "__main__":
    work(json.loads(sys.argv[-1]))
