"""Score the default settings on the suite of default_tasks.py, and Stable-Baselines3's defaults beside them.

    python scripts/bench_defaults.py                       # what defaults.json lacks; then the docs' page
    python scripts/bench_defaults.py 'dqn/*' --seeds 2     # only these tasks, and only their first two seeds
    python scripts/bench_defaults.py 'ppo/Cart*' --set model.lr=0.001 data.epochs=4 --results mine.json

`--set` tries other settings. It uses seeds from 100, and refuses the untouched half.

Stop it at any time: a finished run is not repeated unless its task or the defaults for its length have changed.
Every task gets its first seed before any gets its second. Several copies may share the work.
Needs the extras `bench`, `box2d` and `minigrid`, and the package `minatar`.
"""

import argparse
import fnmatch
import functools
import hashlib
import json
import multiprocessing
import os
import re
import resource
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from bench_harness import require_peers
from bench_scores import add_result, stored_runs
from default_tasks import HALVES, ROOT, TASKS, TUNING, TUNING_SEEDS, UNTOUCHED, Task
from filelock import FileLock, Timeout
from score_pages import markdown, number, with_table

import rlpolicy as rp
from rlpolicy.policy.defaults import LONG_RUN
from rlpolicy.yaml_files import parse_yaml

RESULTS = ROOT / "docs/benchmarks/defaults.json"
OURS, PEERS = "rlpolicy", ("SB3", "SB3 with VecNormalize")
FIRST_EPISODE = 10**6  # every policy is scored on the same episodes, far from those of any training seed
RESAMPLES = 2000

Run = dict[str, Any]
Results = dict[tuple[str, str], list[Run]]  # by task and player: a library, or ours with the words of --set


def train_ours(task: Task, seed: int, changes: list[str]) -> rp.Policy:
    options: dict[str, dict[str, Any]] = {"model": {}, "data": {}}
    for change in changes:
        section, name, value = re.split("[.=]", change, maxsplit=2)
        options[section][name] = parse_yaml(value, "--set")
    L.seed_everything(seed, verbose=False)
    policy = getattr(rp, task.model)(**options["model"])
    data = (rp.RolloutDataModule if task.model == "PPO" else rp.ReplayDataModule)(task.make_env, **options["data"])
    rp.Trainer(task.steps, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(policy, data)
    return policy


def train_peer(task: Task, seed: int, normalizes: bool) -> Callable[..., Any]:
    """SB3's default MLP, on flattened observations where it cannot take them as they are."""
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    space = task.make_env().observation_space
    flattens = not isinstance(space, gym.spaces.Discrete)
    envs = make_vec_env(task.make_env, seed=seed, wrapper_class=gym.wrappers.FlattenObservation if flattens else None)
    if normalizes:
        envs = VecNormalize(envs, norm_obs=flattens)
    model = getattr(sb3, task.model)("MlpPolicy", envs, seed=seed, device="cpu")
    model.learn(task.steps)

    def decide(obs: Any) -> Any:
        obs = gym.spaces.flatten(space, obs) if flattens else obs
        return model.predict(envs.normalize_obs(obs) if normalizes else obs, deterministic=True)[0][()]

    return decide


def measure(task: Task, player: str, seed: int) -> Run:
    """Train and score one run. Its time is that of training, with any compiler's, and without imports."""

    def seconds() -> float:
        return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

    torch.set_num_threads(1)
    task.make_env()
    if player in PEERS:
        import stable_baselines3  # noqa: F401
    started = seconds()
    policy = train_peer(task, seed, player != "SB3") if player in PEERS else train_ours(task, seed, player.split()[1:])
    spent = seconds() - started
    episodes = list(range(FIRST_EPISODE, FIRST_EPISODE + task.episodes))
    score = rp.evaluate(policy, task.make_env, scenarios=episodes).mean_return
    run = {"task": task.name, "player": player, "seed": seed, "settings": fingerprint(task, player)}
    return run | {"score": score, "cpu_seconds": round(spent, 1)}


def fingerprint(task: Task, player: str) -> str:
    """Changes with the task's budget, and for our runs with the defaults that follow it."""
    defaults = None if player in PEERS else long_run_defaults(task)
    return hashlib.sha256(json.dumps([task.steps, task.episodes, defaults], sort_keys=True).encode()).hexdigest()[:12]


@functools.cache
def long_run_defaults(task: Task) -> dict[str, Any]:
    """Those for a policy with the task's kind of actions. The environment itself may need an extra."""
    actions = gym.spaces.Box(-1, 1, (task.continuous,)) if task.continuous else gym.spaces.Discrete(2)
    policy = getattr(rp, task.model)(observation_space=gym.spaces.Discrete(2), action_space=actions)
    return policy.long_run_defaults(task.steps) if task.steps > LONG_RUN else {}


def read_results(path: Path) -> Results:
    """The runs that were made with today's settings."""
    results: Results = {}
    for run in stored_runs(path):
        if run["task"] in TASKS and run["settings"] == fingerprint(TASKS[run["task"]], run["player"]):
            results.setdefault((run["task"], run["player"]), []).append(run)
    return results


def interquartile_mean(scores: np.ndarray, weights: np.ndarray) -> float:
    """The mean of the middle half of the scores' weight."""
    order = np.argsort(scores)
    edges = np.clip(np.cumsum([0, *weights[order]]) / weights.sum(), 0.25, 0.75)
    return float(2 * np.diff(edges) @ scores[order])


def summary(by_task: list[list[float]]) -> tuple[float, float, float]:
    """The interquartile mean with its 95% interval, from resampling each task's seeds (Agarwal et al., 2021).

    Every task counts the same, however many seeds it has.
    """
    weights, rng = np.concatenate([np.full(len(own), 1 / len(own)) for own in by_task]), np.random.default_rng(0)
    resampled = np.hstack([rng.choice(own, (RESAMPLES, len(own))) for own in by_task])
    low, high = np.quantile([interquartile_mean(scores, weights) for scores in resampled], [0.025, 0.975])
    return interquartile_mean(np.concatenate(by_task), weights), low, high


def _mean(runs: list[Run], field: str = "score") -> float:
    return statistics.mean(run[field] for run in runs)


def _cell(runs: list[Run]) -> str:
    scores = [run["score"] for run in runs]
    if len(scores) < 2:
        return number(scores[0]) + " (1 seed)" if scores else "not run"
    return f"{number(_mean(runs))} ({number(min(scores))} to {number(max(scores))}; {len(scores)} seeds)"


def table(tasks: list[Task], players: list[str], results: Results) -> str:
    """Each task's mean score, with its worst and best seed."""
    rows = [
        [f"{task.model}, {task.env}", f"{task.steps:,}", number(task.random), number(task.good)]
        + [_cell(results.get((task.name, player), [])) for player in players]
        for task in tasks
    ]
    return markdown(["task", "steps", "random", "good", *players], rows)


def comparison(tasks: list[Task], results: Results) -> str:
    """Ours beside the better of SB3's two forms on each task, over the tasks that all three have run."""
    tasks = [task for task in tasks if all((task.name, player) in results for player in (OURS, *PEERS))]
    if not tasks:
        return markdown(["library"], [["no task has been run by both"]])
    ours = [results[task.name, OURS] for task in tasks]
    theirs = [max((results[task.name, peer] for peer in PEERS), key=_mean) for task in tasks]
    rows = []
    for name, own, other in ((OURS, ours, theirs), ("SB3, in its better form", theirs, ours)):
        scores = [[task.normalised(run["score"]) for run in runs] for task, runs in zip(tasks, own, strict=True)]
        mean, low, high = summary(scores)
        interval = f"{low:.2f} to {high:.2f}" if min(map(len, scores)) > 2 else "too few seeds"
        matched = sum(_mean(a) >= _mean(b) for a, b in zip(own, other, strict=True))
        seconds = sum(_mean(runs, "cpu_seconds") for runs in own)
        rows.append([name, f"{matched} of {len(tasks)}", f"{mean:.2f}", interval, f"{seconds:,.0f}"])
    return markdown(["library", "at least the other's mean", "interquartile mean", "95% interval", "CPU seconds"], rows)


def with_tables(page: str, results: Results) -> str:
    """The page, with the table after each of its marks replaced."""
    tables = {
        "tuning": table(TUNING, [OURS], results),
        "untouched": table(UNTOUCHED, [OURS, *PEERS], results),
        "comparison": comparison(UNTOUCHED, results),
    }
    for mark, text in tables.items():
        page = with_table(page, mark, text)
    return page


def complete(task: Task, player: str, seed: int, results: Path, locks: Path) -> None:
    """Make a run, unless it has a result or another copy of this script is making it."""
    name = re.sub(r"\W", "-", f"{task.name} {player} {seed}")[:200]
    with suppress(Timeout), FileLock(locks / f"{name}.lock", timeout=0):
        if all(run["seed"] != seed for run in read_results(results).get((task.name, player), [])):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                run = process.submit(measure, task, player, seed).result()
            add_result(results, run, locks / "results.lock")
            print(f"{task.name}, {player}, seed {seed}: {run['score']:.5g} in {run['cpu_seconds']} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=["*"], help="names, patterns, tuning or untouched; all by default")
    parser.add_argument("--seeds", type=int, help="at most so many of each task's seeds")
    parser.add_argument("--set", nargs="*", metavar="SECTION.NAME=VALUE", help="model or data options to try")
    parser.add_argument("--no_peers", action="store_true", help="leave SB3 out of the untouched half")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--locks", type=Path, default=Path("runs/defaults"), help="where copies of this script meet")
    args = parser.parse_args()
    chosen = {word: HALVES.get(word) or [TASKS[name] for name in fnmatch.filter(TASKS, word)] for word in args.tasks}
    if unknown := [word for word, tasks in chosen.items() if not tasks]:
        parser.error(f"No task matches {unknown[0]!r}. There are: {', '.join(TASKS)}.")
    tasks = list({task: None for tasks in chosen.values() for task in tasks})
    is_tuning, is_public = args.set is not None, args.results.resolve() == RESULTS
    if is_tuning and (is_public or set(tasks) & set(UNTOUCHED)):
        parser.error("--set needs a file of its own as --results, and only tasks of the tuning half.")
    if bad := [change for change in args.set or () if not re.fullmatch(r"(model|data)\.\w+=\S+", change)]:
        parser.error(f"Write {bad[0]!r} as model.NAME=VALUE or data.NAME=VALUE, without spaces.")
    ours = " ".join([OURS, *(args.set or ())])
    peers = PEERS if set(tasks) & set(UNTOUCHED) and not args.no_peers else ()
    if peers:
        require_peers()
    os.environ["OMP_NUM_THREADS"] = "1"
    args.locks.mkdir(parents=True, exist_ok=True)
    for index in range(args.seeds or max(task.seeds for task in tasks)):
        for task in (task for task in tasks if index < task.seeds):
            for player in (ours, *(peers if task in UNTOUCHED else ())):
                complete(task, player, index + (TUNING_SEEDS if is_tuning else 0), args.results, args.locks)
    results = read_results(args.results)
    if is_public:
        page = RESULTS.with_suffix(".md")
        page.write_text(with_tables(page.read_text("utf-8"), results), "utf-8")
    print(table(tasks, [ours, *peers], results))


if __name__ == "__main__":
    main()
