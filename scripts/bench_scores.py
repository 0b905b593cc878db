"""Train every task of score_tasks.py over fixed seeds, through the command line, and keep the results in one file.

    python scripts/bench_scores.py --data FOLDER                # what scores.json lacks; then the docs' page
    python scripts/bench_scores.py 'ppo/*' --results mine.json  # these tasks afresh, with the docs left alone

Stop it at any time: a finished seed is not run again unless its config has changed, and a broken one goes on
from its last checkpoint. Several copies may share the work. It exits with 1 unless every chosen bar is reached.
Needs the extras of the tasks, and `report`.
"""

import argparse
import fnmatch
import hashlib
import io
import json
import multiprocessing
import os
import shlex
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import score_pages
from filelock import FileLock, Timeout
from score_tasks import TASKS, Task

from rlpolicy.checkpoints.outputs import whole_file
from rlpolicy.cli.config import read_config
from rlpolicy.cli.main import main as command_line
from rlpolicy.evaluation.recording import record
from rlpolicy.imports import import_callable
from rlpolicy.report.events import EventLog

RESULTS = Path(__file__).resolve().parent.parent / "docs/benchmarks/scores.json"
FORMAT, CURVE_POINTS = 1, 25
DEMONSTRATIONS, DEMONSTRATION_SEED = 10, 10**6  # far from the seeds of the episodes that are scored


def _command(arguments: list[str]) -> str:
    with redirect_stdout(io.StringIO()) as output:
        if status := command_line(arguments):
            raise RuntimeError(f"`rlpolicy {shlex.join(arguments)}` ended with status {status}.")
    return output.getvalue()


def rlpolicy(*arguments: Any) -> str:
    """What a command prints. Its process is a fork of one that has imported torch, which saves seconds a run."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "rlpolicy.cli.fit", "rlpolicy.cli.test", "torch._inductor.compile_fx"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_command, list(map(str, arguments))).result()


def fingerprint(task: Task) -> str:
    """Changes with the task and the values in its config. It knows nothing of the library's code or defaults."""
    config = read_config(task.name) | {"total_steps": task.steps}
    settings = [config, task.episodes, task.data, task.opponent, task.agents]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def stored_runs(path: Path) -> list[dict[str, Any]]:
    """Every run in a file of results, which need not exist."""
    stored = json.loads(path.read_text()) if path.exists() else {"format": FORMAT, "runs": []}
    if stored["format"] != FORMAT:
        sys.exit(f"{path} has format {stored['format']}, and this script reads {FORMAT}.")
    return stored["runs"]


def read_results(path: Path) -> score_pages.Results:
    """By task and by seed, the results that were got with today's settings."""
    current = {name: fingerprint(task) for name, task in TASKS.items()}
    results: score_pages.Results = {name: {} for name in TASKS}
    for run in stored_runs(path):
        if current.get(run["task"]) == run["settings"]:
            results[run["task"]][run["seed"]] = run
    return results


def add_result(path: Path, run: dict[str, Any], lock: Path) -> None:
    with FileLock(lock):
        runs = {(other["task"], other.get("player"), other["seed"]): other for other in (*stored_runs(path), run)}
        lines = ",\n".join(json.dumps(runs[key]) for key in sorted(runs))
        with whole_file(path) as temporary:
            temporary.write_text(f'{{"format": {FORMAT}, "runs": [\n{lines}\n]}}\n')


def learning_curve(run: Path, divisor: int) -> list[list[float]]:
    """The latest mean return at evenly spaced steps. Recorded data has none."""
    if (curve := EventLog(run).curves.get("episode/return_mean")) is None:
        return []
    steps, values = curve
    chosen = np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], CURVE_POINTS), "right") - 1)
    return [[int(steps[index]), float(f"{values[index] / divisor:.5g}")] for index in chosen]


def measure(task: Task, seed: int, folder: Path, data: Path) -> dict[str, Any]:
    options = ["--config", task.name, "--total_steps", task.steps]
    if task.data:
        if not (data / task.data).exists():
            raise FileNotFoundError(f"there is no {data / task.data}. Give the folder that holds it as --data.")
        options += ["--data.path", str(data / task.data)]
    if task.expert:
        demonstrations, env = folder / "demonstrations", read_config(task.name)["data"]["env"]
        if not demonstrations.exists():
            record(import_callable(task.expert), env, demonstrations, DEMONSTRATIONS, DEMONSTRATION_SEED + seed * 100)
        options += ["--data.demonstrations", demonstrations]
    rlpolicy("fit", *options, "--seed", seed, "--trainer.default_root_dir", folder, "--ckpt_path", "last")
    run = max(folder.glob("*/checkpoints/last.ckpt"), key=lambda file: file.stat().st_mtime).parent.parent
    test = ["test", "--ckpt_path", run, "--config", run / "config.yaml", "--episodes", task.episodes, "--json"]
    test += ["--data.episode_metrics", "[is_success]"] if task.success else []
    result = json.loads(rlpolicy(*test, *(["--opponent", task.opponent] if task.opponent else [])))
    score = result["win_rate"] if task.opponent else result["mean_return"] / task.agents
    seats = {seat: rates["win_rate"] for seat, rates in result["seat_rates"].items()} if task.worst_seat else {}
    score = min(seats.values(), default=score)
    return {
        "task": task.name,
        "seed": seed,
        "settings": fingerprint(task),
        "score": result["mean_metrics"]["is_success"] if task.success else score,
        **({"return": score} if task.success else {}),
        **({"seats": seats} if seats else {}),
        "curve": learning_curve(run, task.agents),
    }


def complete(task: Task, results: Path, runs: Path, data: Path) -> None:
    """Run each seed that has no result, and that no other copy of this script is running."""
    for seed in range(task.seeds):
        folder = runs / f"{task.name.replace('/', '-')}-{fingerprint(task)}-seed{seed}"
        with suppress(Timeout), FileLock(f"{folder}.lock", timeout=0):
            if seed not in read_results(results)[task.name]:
                run = measure(task, seed, folder, data)
                add_result(results, run, runs / "results.lock")
                shutil.rmtree(folder)  # or a later benchmark would resume it, and score old weights as new
                print(f"{task.name}, seed {seed}: {run['score']:.5g}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=["*"], help="names or patterns; all by default")
    parser.add_argument("--data", type=Path, default=Path(), help="the folder that holds RLlib's recordings")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--runs", type=Path, default=Path("runs/scores"), help="where unfinished runs are kept")
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.tasks if not fnmatch.filter(TASKS, pattern)]:
        parser.error(f"No task matches {unknown[0]!r}. There are: {', '.join(TASKS)}.")
    tasks = list({TASKS[name]: None for pattern in args.tasks for name in fnmatch.filter(TASKS, pattern)})
    os.environ["OMP_NUM_THREADS"] = "1"
    args.runs.mkdir(parents=True, exist_ok=True)
    for task in tasks:
        try:
            complete(task, args.results, args.runs, args.data)
        except (RuntimeError, FileNotFoundError) as error:  # such as a missing extra; the other tasks can still run
            print(f"{task.name} cannot run: {error}", file=sys.stderr)
    results = read_results(args.results)
    if args.results.resolve() == RESULTS:
        score_pages.write(results, RESULTS.parent)
    print(score_pages.table(tasks, results))
    return int(any(score_pages.verdict(task, results[task.name]) != "reached" for task in tasks))


if __name__ == "__main__":
    sys.exit(main())
