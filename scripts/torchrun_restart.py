"""Two torchrun nodes on loopback. One rank is killed, and the job must end exactly as one that was left alone.

It then prints what the ranks exchange in an iteration, and what that would cost on more machines. Other arguments go to
`rlpolicy fit`, in place of the default run.
"""

import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from bench_harness import header, row
from lightning import Callback
from lightning.fabric.plugins.environments.lightning import find_free_network_port

import rlpolicy as rp

RUN = "--config ppo/halfcheetah --data.vectorization runners --data.num_workers 1 --total_steps 12288"
KILLED_IN = 3  # the iteration, counted from 0
LATENCY, BYTES_PER_SECOND = 50e-6, 1.25e9  # 10 Gbit/s Ethernet
EXCHANGES = ("all_reduce", "all_gather_object", "broadcast", "broadcast_object_list", "barrier")


class KillOnce(Callback):
    """Kills rank 1 in the middle of an iteration, unless the file `killed` exists."""

    def on_train_epoch_start(self, trainer: Any, policy: Any) -> None:
        if trainer.global_rank == 1 and trainer.current_epoch == KILLED_IN and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)


class CountExchanges(Callback):
    """Writes the kind and the bytes of each exchange of rank 0's second iteration to `exchanges.json`."""

    def setup(self, trainer: Any, policy: Any, stage: str) -> None:
        self._seen: list[tuple[str, int]] = []
        for kind in EXCHANGES:
            setattr(dist, kind, self._counted(kind, getattr(dist, kind)))

    def _counted(self, kind: str, exchange: Any) -> Any:
        def counted(*arguments: Any, **options: Any) -> Any:
            sent = arguments[kind == "all_gather_object"] if arguments else None
            self._seen.append((kind, sent.nbytes if torch.is_tensor(sent) else len(pickle.dumps(sent))))
            return exchange(*arguments, **options)

        return counted

    def on_train_epoch_start(self, trainer: Any, policy: Any) -> None:
        if trainer.is_global_zero and trainer.current_epoch == 2:
            Path("exchanges.json").write_text(json.dumps(self._seen))
        self._seen.clear()


def train(folder: Path, run: list[str]) -> str:
    """Run the job to its end on two nodes, and return what they printed."""
    launch = "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 2 --local-addr 127.0.0.1"
    launch += f" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{find_free_network_port()} --rdzv-id job"
    fit = "--seed 0 --ckpt_path last --trainer.accelerator cpu --trainer.checkpoint_every_steps 1"
    fit += " --trainer.callbacks+=torchrun_restart.KillOnce --trainer.callbacks+=torchrun_restart.CountExchanges"
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with (folder / "log").open("a") as log:
        command = [sys.executable, *launch.split(), "-m", "rlpolicy", "fit", *run, *fit.split()]
        nodes = [subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log) for _ in range(2)]
        try:
            statuses = [node.wait(900) for node in nodes]
        finally:
            for node in nodes:
                node.terminate()
    printed = (folder / "log").read_text()
    assert statuses == [0, 0], printed
    return printed


def seconds(kind: str, size: int, machines: int) -> float:
    """One exchange between so many machines with one rank each: round a ring, or for a broadcast down a tree."""
    if kind == "all_reduce":
        return 2 * (machines - 1) * (LATENCY + size / machines / BYTES_PER_SECOND)
    if kind == "all_gather_object":  # the sizes go round, and then the objects
        return (machines - 1) * (2 * LATENCY + size / BYTES_PER_SECOND)
    messages = 1 if kind == "broadcast" else 2
    return math.ceil(math.log2(machines)) * (messages * LATENCY + size / BYTES_PER_SECOND)


def main() -> None:
    run = sys.argv[1:] or RUN.split()
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        alone, killed = Path(first), Path(second)
        printed = train(killed, run)
        assert (killed / "killed").exists(), "The run ended before the kill. Raise --total_steps."
        assert "Resuming" in printed, printed
        (alone / "killed").touch()
        train(alone, run)
        expected, found = (rp.load(run) for folder in (alone, killed) for run in (folder / "runs").iterdir())
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert found.counters == expected.counters
        exchanges = json.loads((alone / "exchanges.json").read_text())
    print(f"The job resumed after the kill, and ended with the same weights at step {found.counters.steps:,}.\n")
    sizes = (8, 16, 32, 64)
    header("exchange", "in an iteration", "largest, bytes", *(f"{machines} machines, ms" for machines in sizes))
    for kind in EXCHANGES:
        if own := [size for name, size in exchanges if name == kind]:
            costs = [1000 * sum(seconds(kind, size, machines) for size in own) for machines in sizes]
            row(kind, str(len(own)), f"{max(own):,}", *(f"{cost:,.1f}" for cost in costs))


if __name__ == "__main__":
    main()
