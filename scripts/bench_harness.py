"""What the parts of the speed benchmark share: a clock, fresh processes, and tables."""

import importlib.util
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

WARM_UP_ITERATIONS = 2
# How rlpolicy runs beside its peers, and the path that each way must take.
OUR_WAYS = {"fused": {"runner": "fused"}, "no compiler": {"runner": "auto", "CXX": "no-such-compiler"}}
PATHS = {"fused": "fused", "no compiler": "traced"}


class Clock:
    """Notes when each iteration ends, and says when enough have been timed."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.marks: list[tuple[float, int]] = []

    def mark(self, steps: int) -> bool:
        self.marks.append((time.time(), steps))
        timed = self.marks[WARM_UP_ITERATIONS - 1 :]
        return len(timed) > 2 and timed[-1][0] - timed[0][0] > self.seconds

    def result(self) -> dict[str, float]:
        (start, first), (end, last) = self.marks[WARM_UP_ITERATIONS - 1], self.marks[-1]
        return {"rate": (last - first) / (end - start), "first_iteration_at": self.marks[0][0]}


def marker(clock: Clock) -> Any:
    """A Lightning callback that marks `clock` after each iteration, and stops the run when it has enough."""
    import lightning

    class Marker(lightning.Callback):
        def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
            trainer.should_stop |= clock.mark(policy.counters.steps)

    return Marker()


def sb3_marker(clock: Clock) -> Any:
    """The same as `marker`, as a callback for SB3's on-policy algorithms."""
    from stable_baselines3.common.callbacks import BaseCallback

    class Marker(BaseCallback):
        enough = False

        def _on_rollout_start(self) -> None:
            self.enough = bool(self.model.num_timesteps) and clock.mark(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return not self.enough

    return Marker()


def peak_megabytes() -> float:
    """The most memory that this process has held so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def report(result: dict[str, Any], clock: Clock) -> None:
    """Hand a measurement to the `in_fresh_process` that started this one."""
    if clock.marks:
        result |= clock.result()
    result["memory"] = peak_megabytes()
    Path("result.json").write_text(json.dumps(result))


def in_fresh_process(script: str, job: dict[str, Any], python: str = sys.executable, **environ: str) -> dict[str, Any]:
    """What `script` reports for a job, which it gets as JSON after `--job`. It has one thread."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    with tempfile.TemporaryDirectory() as folder:
        start = time.time()
        command = [os.path.abspath(python), str(Path(script).resolve()), "--job", json.dumps(job)]
        subprocess.run(command, cwd=folder, env=os.environ | threads | environ, check=True, stdout=subprocess.DEVNULL)
        result = json.loads(Path(folder, "result.json").read_text())
    return result | {"wall": time.time() - start, "start_up": result.get("first_iteration_at", start) - start}


def ratio(ours: list[dict[str, Any]], theirs: list[dict[str, Any]], form: str = ".1f") -> str:
    """The median and the range of the ratios of rates, turn by turn."""
    ratios = [a["rate"] / b["rate"] for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):{form}} ({min(ratios):{form}}–{max(ratios):{form}})"


def against_peers(path: str, runs: dict[str, list[dict[str, Any]]], peers: Collection[str]) -> tuple[str, str]:
    """A path's rate over SB3's, and for one of ours, over that of the fastest peer."""
    fastest = max(peers, key=lambda peer: statistics.median(result["rate"] for result in runs[peer]))
    return (
        "" if path == "SB3" else ratio(runs[path], runs["SB3"]),
        "" if path in peers else f"{ratio(runs[path], runs[fastest]).split()[0]} ({fastest})",
    )


def require_peers() -> None:
    """Stop before anything is measured if the `bench` extra is missing."""
    if missing := [name for name in ("stable_baselines3", "sb3_contrib") if not importlib.util.find_spec(name)]:
        sys.exit(f"This comparison needs {' and '.join(missing)}. In the checkout, run: pip install -e '.[bench]'")


def sb3_like(library: str) -> Any:
    """The package of SB3, or of SBX, which has the same interface."""
    if library == "SBX" and hasattr(os, "sched_setaffinity"):  # JAX has no setting for one thread
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    return importlib.import_module({"SB3": "stable_baselines3", "SBX": "sbx"}[library])


def start_ray(cpus: int) -> Any:
    """A local Ray that reports nothing. Call this in a job's own process and folder, before anything imports Ray.

    Ray 2.61 still binds some ports on every interface and asks the DNS resolver. No setting here stops that.
    """
    # Even with its statistics off, Ray asks the clouds' metadata addresses where it is, unless this file says so.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    # The last one applies on Linux too. Without it, Ray finds its own address by a route to 8.8.8.8, and listens there.
    os.environ.update(HOME=os.getcwd(), RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    ray = importlib.import_module("ray")
    ray.init(address="local", num_cpus=cpus, include_dashboard=False, log_to_driver=False, _temp_dir=os.getcwd())
    return ray


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))
