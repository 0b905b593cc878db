"""Break runs at seeded random times and report what was lost, or watch memory over a long run. Linux only.

    python scripts/soak.py faults
    python scripts/soak.py memory

docs/benchmarks/other.md has the method and the results. It exits with 1 if a check fails.
"""

import argparse
import ctypes
import logging
import os
import random
import resource
import shlex
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import chdir, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import rlpolicy as rp
from rlpolicy.checkpoints.files import AtomicCheckpointIO
from rlpolicy.cli.main import main as rlpolicy
from rlpolicy.errors import CheckpointError

ITERATION, ITERATIONS, SAVE_EVERY = 128, 160, 4
SIGNALS = {"SIGINT": (signal.SIGINT, 1), "SIGTERM": (signal.SIGTERM, 143), "kill -9": (signal.SIGKILL, -9)}
OF_PROCESSES = (*SIGNALS, "kill -9 in a save", "full disk", "full disk, then kill -9", "kill -9 at start-up")
OF_ENVIRONMENTS = ("environment raises", "environment crashes", "environment hangs")
PPO = "--model PPO --data.num_envs 4 --data.rollout_steps 32 --data.minibatch_size 64 --data.epochs 2"
DQN = "--model DQN --data.num_envs 4 --data.iteration_steps 128 --data.warmup_steps 128 --data.updates_per_step 0.03125"
WORKERS = "--data.vectorization workers --data.num_workers 1 --data.worker_restarts 99 --data.worker_timeout 2"
PATIENCE_SECONDS = 300


class Job(NamedTuple):
    flags: str
    faults: tuple[str, ...]


JOBS = {
    "ppo": Job(f"{PPO} --env CartPole-v1 --trainer.strategy stock", OF_PROCESSES * 3),
    "dqn": Job(f"{DQN} --env CartPole-v1 --trainer.strategy stock --data.prioritized true", OF_PROCESSES * 3),
    "fused": Job(f"{PPO} --env CartPole-v1 --trainer.strategy fused", ("SIGTERM", "kill -9")),
    "workers": Job(
        f"{PPO} --env soak_env:Fragile --trainer.strategy stock {WORKERS}", (*OF_ENVIRONMENTS * 2, *SIGNALS)
    ),
    "ddp": Job(
        f"{PPO} --data.num_envs 2 --env CartPole-v1 --trainer.strategy ddp --trainer.devices 2",
        ("SIGINT", "kill -9", "full disk"),
    ),
}


class Gauge(Callback):
    """Tells the parent the steps so far, in a file too small for a full disk to matter."""

    def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
        if trainer.is_global_zero:
            with open("gauge", "r+b", buffering=0) as file:
                file.write(policy.counters.steps.to_bytes(8))


def steps_done() -> int:
    return int.from_bytes(Path("gauge").read_bytes())


class Attempt:
    """One submission of a job, forked from this process, which has done the imports."""

    def __init__(self, job: Job, seed: int) -> None:
        flags = f"fit {job.flags} --seed {seed} --total_steps {ITERATION * ITERATIONS} --ckpt_path last"
        flags += f" --trainer.checkpoint_every_steps {ITERATION * SAVE_EVERY} --trainer.accelerator cpu"
        words = [*shlex.split(flags), "--trainer.callbacks", "[{class_path: soak.Gauge}]"]
        Path("gauge").write_bytes(bytes(8))
        sys.stdout.flush()
        self.status: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os._exit(self._run(words))
            finally:
                traceback.print_exc()
                os._exit(1)  # as the interpreter would

    @staticmethod
    def _run(words: list[str]) -> int:
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for stream in (1, 2):
            os.dup2(os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        if "ddp" in words:  # Lightning starts the other ranks by repeating the command
            os.execv(sys.executable, [sys.executable, "-m", "rlpolicy", *words])
        try:
            return rlpolicy(words)
        except SystemExit as stop:
            return int(stop.code or 0)
        finally:
            with suppress(OSError):
                sys.stdout.flush()

    def lives_until(self, condition: Callable[[], Any], pause: float = 0.005) -> bool:
        """Wait for the condition, or for the process to end. One that does neither is killed."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.status is None and not condition():
            if time.monotonic() > deadline:
                os.killpg(self.pid, signal.SIGKILL)
                raise TimeoutError(f"The run hangs. It printed:\n{Path('output.txt').read_text()[-2000:]}")
            time.sleep(pause)
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.status = os.waitstatus_to_exitcode(status) if pid else None
        return self.status is None

    def ends_with(self, status: int) -> bool:
        self.lives_until(lambda: False, 0.02)
        return self.status == status

    def goes_on_for(self, iterations: int) -> bool:
        goal = steps_done() + iterations * ITERATION
        return self.lives_until(lambda: steps_done() >= goal)

    def suffers(self, fault: str, rng: random.Random) -> bool:
        """Inject the fault, and tell whether the run did what the docs say."""
        time.sleep(rng.uniform(0, 1 if "start-up" in fault else 0.03))
        if fault in OF_ENVIRONMENTS:
            shown = Path("output.txt").stat().st_size
            Path("order").write_text(fault)
            Path("order").rename("fault")
            self.lives_until(lambda: not Path("fault").exists())
            if "raises" in fault:
                return self.ends_with(1) and b"RuntimeError: injected" in Path("output.txt").read_bytes()[shown:]
            return self.goes_on_for(2)
        if "full disk" in fault:
            limits = resource.prlimit(self.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(self.pid, resource.RLIMIT_FSIZE, (rng.randrange(8, 20_000), limits[1]))
            if not self.goes_on_for(rng.randint(SAVE_EVERY + 1, 2 * SAVE_EVERY)):
                return False
            if "kill" not in fault:
                resource.prlimit(self.pid, resource.RLIMIT_FSIZE, limits)
                return self.goes_on_for(1)
        if "in a save" in fault:
            before = set(Path().glob("runs/*/checkpoints/.*"))
            if not self.lives_until(lambda: set(Path().glob("runs/*/checkpoints/.*")) - before, 0.0005):
                return False
        number, status = SIGNALS.get(fault, SIGNALS["kill -9"])
        (os.killpg if number == signal.SIGINT or rng.random() < 0.5 else os.kill)(self.pid, number)
        return self.ends_with(status)


def processes_left() -> int:
    """How many descendants outlive their run by ten seconds. As orphans they have become our children."""
    deadline = time.monotonic() + 10
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            time.sleep(0 if os.waitpid(-1, os.WNOHANG)[0] else 0.02)
        left = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
        for pid in map(int, left):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        return max(len(left), 1)
    return 0


def saved_steps(failures: Counter[str]) -> int:
    """Those of the checkpoint, which must load with its replay file."""
    steps = 0
    for file in Path().glob("runs/*/checkpoints/*.ckpt"):
        try:
            state = AtomicCheckpointIO().load_checkpoint(file).get("ReplayDataModule", {})
            failures["checkpoints that failed to load"] += "replay_file" in state
            steps = max(steps, rp.load(file).counters.steps)
        except CheckpointError:
            failures["checkpoints that failed to load"] += 1
    return steps


def litter() -> int:
    files = [file for file in Path().glob("runs/**/*") if ".tmp" in file.name or file.suffix == ".replay"]
    return len(files) - any(file.suffix == ".replay" and ".tmp" not in file.name for file in files)


def curve() -> list[int]:
    """The steps of a metric's points over all run folders, as TensorBoard reads them."""
    runs = [EventAccumulator(str(folder), {"tensors": 0}).Reload() for folder in sorted(Path("runs").iterdir())]
    tag = "counters/iterations"
    return [event.step for run in runs if tag in run.Tags()["tensors"] for event in run.Tensors(tag)]


def weights() -> dict[str, Any]:
    return rp.load(max(Path().glob("runs/*/checkpoints/last.ckpt"), key=os.path.getmtime)).state_dict()


def soak(name: str, seed: int, lost: dict[str, list[int]], failures: Counter[str]) -> None:
    job, rng = JOBS[name], random.Random(f"{name} {seed}")
    faults = rng.sample(job.faults, len(job.faults))
    # The run must outlast its faults, each of which may let it advance.
    moments = sorted(rng.randrange(ITERATION * ITERATIONS // 2) for _ in faults)
    attempt, most_litter = None, 0
    for fault, moment in zip(faults, moments, strict=True):
        if attempt is not None and "start-up" in fault:  # a live run has to end first
            attempt.suffers("SIGTERM", rng)
            attempt = None
        attempt = attempt or Attempt(job, seed)
        # The second iteration comes after the process's first save, which ends it if that fails.
        is_ready = "start-up" in fault or (attempt.goes_on_for(1) and attempt.goes_on_for(1))
        is_ready = is_ready and attempt.lives_until(lambda: "start-up" in fault or steps_done() >= moment)  # noqa: B023
        if not (is_ready and attempt.suffers(fault, rng)):
            failures["wrong endings"] += 1
            print(f"{name}, {fault}: status {attempt.status}\n{Path('output.txt').read_text()[-1500:]}")
        if attempt.status is None:
            lost[fault].append(0)
        else:
            attempt = None
            failures["processes left"] += processes_left()
            lost[fault].append(max(steps_done() - saved_steps(failures), 0))
            most_litter = max(most_litter, litter())
    failures["wrong endings"] += not (attempt or Attempt(job, seed)).ends_with(0)
    failures["processes left"] += processes_left()
    failures["files left at the end"] += litter()
    points = curve()
    failures["forks in the curves"] += sum(later <= earlier for earlier, later in pairwise(points))
    failures["gaps in the curves"] += sum(later - earlier > 2 * ITERATION - 1 for earlier, later in pairwise(points))
    failures["gaps in the curves"] += points[0] > 2 * ITERATION or points[-1] < ITERATION * ITERATIONS
    verdict = "not compared"
    if not set(faults) & set(OF_ENVIRONMENTS):
        broken = weights()
        Path("runs").rename("broken")
        failures["wrong endings"] += not Attempt(job, seed).ends_with(0)
        is_same = all(torch.equal(broken[key], value) for key, value in weights().items())
        failures["runs whose weights differ"] += not is_same
        verdict = "the same as an unbroken run's" if is_same else "DIFFERENT from an unbroken run's"
    print(f"{name}: {len(faults)} faults, at most {most_litter} stray files at a time, weights {verdict}")


def inject_faults(args: argparse.Namespace) -> bool:
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it reports each point that it drops
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # so that each fork has everything imported
        rlpolicy(shlex.split(f"fit {JOBS['ppo'].flags} --total_steps 1 --trainer.enable_progress_bar false"))
    lost: dict[str, list[int]] = defaultdict(list)
    failures: Counter[str] = Counter()
    for name in args.jobs:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            soak(name, args.seed, lost, failures)
    print(f"\n{sum(map(len, lost.values()))} faults, with a checkpoint every {ITERATION * SAVE_EVERY} steps\n")
    print("| fault | times | steps lost, mean | most |\n|---|---|---|---|")
    for fault in filter(lost.get, (*OF_PROCESSES, *OF_ENVIRONMENTS)):
        print(f"| {fault} | {len(lost[fault])} | {sum(lost[fault]) / len(lost[fault]):.0f} | {max(lost[fault])} |")
    failures["signals that lost steps"] += sum(map(bool, lost["SIGINT"] + lost["SIGTERM"]))
    print("", *(f"{what}: {number}" for what, number in failures.items()), sep="\n")
    return not failures.total()


class Resident(Callback):
    """The process's resident memory after each iteration, in MB."""

    def __init__(self) -> None:
        self.sizes: list[tuple[int, float]] = []

    def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        self.sizes.append((policy.counters.steps, pages * resource.getpagesize() / 1e6))


def watch_memory(args: argparse.Namespace) -> bool:
    torch.manual_seed(args.seed)
    resident, data = Resident(), rp.RolloutDataModule("CartPole-v1", 64, 128, 2048, 4, vectorization="native")
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"strategy": "fused", "accelerator": "cpu", "enable_progress_bar": False}
        rp.Trainer(args.steps, default_root_dir=folder, callbacks=[resident], **options).fit(rp.PPO(), data)
    peaks = {min(10 * steps // args.steps, 9): 0.0 for steps, _ in resident.sizes}
    for steps, size in resident.sizes:
        tenth = min(10 * steps // args.steps, 9)
        peaks[tenth] = max(peaks[tenth], size)
    print("Most resident memory in each tenth of the run, MB:", *(f"{size:.1f}" for size in peaks.values()))
    first, *later = peaks.values()
    return max(later, default=first) <= 1.02 * first


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("faults", "memory"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="for faults")
    parser.add_argument("--steps", type=int, default=10_000_000, help="for memory")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    return int(not (inject_faults if args.part == "faults" else watch_memory)(args))


if __name__ == "__main__":
    sys.exit(main())
