"""The part of bench_speed.py on several ranks: two CPU processes beside one fused process, on the wide workload."""

import json
import statistics
import sys
from typing import Any

from bench_harness import Clock, header, in_fresh_process, marker, ratio, report, row

# The environment, num_envs, rollout_steps, minibatch_size and epochs of each rank.
WIDE = ("CartPole-v1", 64, 128, 2048, 4)
# Ranks and path. The first is what the others are compared with.
RUNNERS = [(1, "fused"), (2, "fused"), (2, "stock")]


def work(job: dict[str, Any]) -> None:
    """Lightning starts the second rank by running this script again."""
    import lightning

    import rlpolicy as rp

    lightning.seed_everything(0, verbose=False)
    clock = Clock(job["seconds"])
    trainer = rp.Trainer(
        10**9, strategy=job["path"], accelerator="cpu", devices=job["ranks"], callbacks=[marker(clock)]
    )
    trainer.fit(rp.PPO(), datamodule=rp.RolloutDataModule(*WIDE, vectorization="sync"))
    if trainer.is_global_zero:
        report({}, clock)


def run(rounds: int, seconds: float) -> None:
    header("ranks", "path", "steps/s over all ranks", "× one fused process (range)", "start-up s", "peak MB a rank")
    runs: list[list[dict[str, Any]]] = [[] for _ in RUNNERS]
    for _ in range(rounds):
        for (ranks, path), results in zip(RUNNERS, runs, strict=True):
            results.append(in_fresh_process(__file__, {"ranks": ranks, "path": path, "seconds": seconds}))
    for (ranks, path), results in zip(RUNNERS, runs, strict=True):
        rate, start_up, memory = (statistics.median(r[k] for r in results) for k in ("rate", "start_up", "memory"))
        gain = "" if results is runs[0] else ratio(results, runs[0], ".2f")
        row(ranks, path, f"{rate:,.0f}", gain, f"{start_up:.1f}", f"{memory:.0f}")


if __name__ == "__main__":
    work(json.loads(sys.argv[-1]))
