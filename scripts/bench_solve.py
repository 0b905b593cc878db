"""The seconds to a solved task, from starting Python to its exit, beside Stable-Baselines3 with RL Zoo's settings.

A task is solved at the first periodic evaluation whose mean greedy return reaches the target. Both libraries play
the same episodes at the same steps. SB3's evaluations are taken off its time, and rlpolicy's are not. rlpolicy runs
a shipped config through its command line. Needs the `bench` extra, and an otherwise idle machine.
"""

import argparse
import csv
import json
import math
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Any

from bench_harness import Clock, header, in_fresh_process, report, require_peers, row


@dataclass(frozen=True)
class Race:
    env: str
    algorithm: str
    target: float
    every_steps: int
    episodes: int
    config: str


RACES = {
    "cartpole": Race("CartPole-v1", "PPO", 475, 4096, 10, "ppo/cartpole"),
    "pendulum-ppo": Race("Pendulum-v1", "PPO", -200, 4096, 10, "ppo/pendulum"),
    "pendulum-sac": Race("Pendulum-v1", "SAC", -200, 1000, 10, "sac/pendulum"),
    "cheetah": Race("HalfCheetah-v5", "PPO", 3000, 20480, 3, "ppo/halfcheetah"),
}


def zoo_settings(name: str) -> tuple[int, int, dict[str, Any]]:
    """The environments, the steps and the algorithm's arguments in RL Baselines3 Zoo 2.9. Its HalfCheetah is v4."""
    from torch import nn

    if name == "cartpole":
        falling = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
        return 8, 10**5, dict(n_steps=32, batch_size=256, gae_lambda=0.8, gamma=0.98, n_epochs=20, **falling)
    if name == "pendulum-ppo":
        return 4, 10**5, {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}
    if name == "pendulum-sac":
        return 1, 20_000, {"learning_rate": 1e-3}
    networks = {"log_std_init": -2, "ortho_init": False, "activation_fn": nn.ReLU, "net_arch": [256, 256]}
    loss = {"ent_coef": 0.000401762, "vf_coef": 0.58096, "clip_range": 0.1, "gamma": 0.98, "gae_lambda": 0.92}
    steps = {"n_steps": 512, "n_epochs": 20, "learning_rate": 2.0633e-5, "max_grad_norm": 0.8}
    return 1, 10**6, loss | steps | {"policy_kwargs": networks}


def race_sb3(name: str, seed: int, episode_seeds: list[int], patience: float) -> dict[str, Any]:
    deadline = time.time() + patience
    import gymnasium as gym
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    race, (count, steps, options) = RACES[name], zoo_settings(name)
    envs, judge = make_vec_env(race.env, count, seed=seed), gym.make(race.env)
    if name == "cheetah":
        envs = VecNormalize(envs, gamma=options["gamma"])
    model = getattr(stable_baselines3, race.algorithm)("MlpPolicy", envs, device="cpu", seed=seed, **options)
    result = {"solved": False, "stopped": False, "uncounted": 0.0}

    def play(seed: int) -> float:
        (obs, _), total, ended = judge.reset(seed=seed), 0.0, False
        while not ended:
            seen = envs.normalize_obs(obs) if isinstance(envs, VecNormalize) else obs
            obs, reward, terminated, truncated, _ = judge.step(model.predict(seen, deterministic=True)[0])
            total, ended = total + float(reward), terminated or truncated
        return total

    def goes_on(*_: Any) -> bool:
        # One step past the mark, so that the update on the steps up to it has been made.
        if model.num_timesteps % race.every_steps == count and model.num_timesteps > count:
            start = time.time()
            result["return"] = statistics.mean(map(play, episode_seeds))
            result["solved"] = result["return"] >= race.target
            result["uncounted"] += time.time() - start
        result["stopped"] = not result["solved"] and time.time() - result["uncounted"] > deadline
        return not (result["solved"] or result["stopped"])

    model.learn(steps, callback=goes_on)
    return result | {"steps": model.num_timesteps - count * result["solved"]}


def race_rlpolicy(name: str, seed: int, episode_seeds: list[int]) -> dict[str, Any]:
    from rlpolicy.cli.main import main

    race = RACES[name]
    sys.argv = ["rlpolicy", "fit", "--config", race.config, "--seed", str(seed), "--trainer.accelerator=cpu"]
    sys.argv += [f"--trainer.eval_every_steps={race.every_steps}", f"--trainer.target_return={race.target}"]
    sys.argv += [f"--trainer.eval_scenarios={episode_seeds}", "--trainer.eval_csv=true"]
    if main():
        sys.exit(1)
    with open("runs/version_0/evaluations.csv", encoding="utf-8-sig") as file:
        last = list(csv.DictReader(file))[-race.episodes :]
    solved = statistics.mean(float(episode["return"]) for episode in last) >= race.target
    return {"solved": solved, "stopped": False, "steps": int(last[0]["steps"]), "uncounted": 0.0}


def measure(name: str, library: str, seed: int, patience: float = math.inf, **environ: str) -> dict[str, Any]:
    job = {"race": name, "library": library, "seed": seed, "patience": patience}
    result = in_fresh_process(__file__, job, **environ)
    result["seconds"] = result["wall"] - result["uncounted"] if result["solved"] or result["stopped"] else math.inf
    print(f"{name}, {library}, seed {seed}: {result}", file=sys.stderr)
    return result


def summary(results: list[dict[str, Any]]) -> str:
    seconds = [result["seconds"] for result in results]
    spread = f" ({min(seconds):.0f}–{max(seconds):.0f})" if len(seconds) > 1 else ""
    return f"{statistics.median(seconds):.0f}{spread}".replace("inf", "unsolved")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--races", nargs="+", choices=list(RACES), default=list(RACES))
    parser.add_argument("--seeds", type=int, default=3, help="how many, counted from 0; medians are shown")
    parser.add_argument("--patience", type=float, default=math.inf, help="stop SB3 after so many seconds, for a bound")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if job := args.job:
        race = job["race"], job["seed"], list(range(1000, 1000 + RACES[job["race"]].episodes))
        return report(race_sb3(*race, job["patience"]) if job["library"] == "SB3" else race_rlpolicy(*race), Clock(0))
    require_peers()
    header("task", "seeds", "SB3 steps", "SB3 s", "steps", "s, cold", "s, warm", "times sooner, cold", "warm")
    for name in args.races:
        theirs, cold, warm = [], [], []
        for seed in range(args.seeds):
            theirs.append(measure(name, "SB3", seed, args.patience))
            with tempfile.TemporaryDirectory() as cache:  # the first run finds the compiler's cache empty
                for results in (cold, warm):
                    results.append(measure(name, "rlpolicy", seed, TORCHINDUCTOR_CACHE_DIR=cache))
        steps = [f"{statistics.median(result['steps'] for result in results):,.0f}" for results in (theirs, cold)]
        slow, *quick = (statistics.median(result["seconds"] for result in results) for results in (theirs, cold, warm))
        title = f"{RACES[name].algorithm}, {RACES[name].env} to {RACES[name].target:,}".replace(" -", " −")
        over = "over " * any(result["stopped"] for result in theirs)
        times = (f"{over}{slow / seconds:.1f}" if math.isfinite(slow + seconds) else "" for seconds in quick)
        row(title, args.seeds, over + steps[0], over + summary(theirs), steps[1], summary(cold), summary(warm), *times)


if __name__ == "__main__":
    main()
