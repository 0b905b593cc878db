"""The part of bench_speed.py on several ranks: two CPU processes beside one fused process, on the wide workload."""

import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bench_harness import Clock, header, in_fresh_process, marker, ratio, report, row

# The environment, num_envs, rollout_steps, minibatch_size and epochs of each rank.
WIDE = ("CartPole-v1", 64, 128, 2048, 4)
# Runs at once, the ranks of each, and the path. The first is what the others are compared with. Two runs that
# share nothing show what the machine's second core is worth.
RUNNERS = {
    "one fused process": (1, 1, "fused"),
    "two fused ranks": (1, 2, "fused"),
    "two separate fused runs": (2, 1, "fused"),
    "two stock ranks": (1, 2, "stock"),
}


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


def measure(copies: int, ranks: int, path: str, seconds: float) -> dict[str, Any]:
    job = {"ranks": ranks, "path": path, "seconds": seconds}
    with ThreadPoolExecutor(copies) as pool:
        results = list(pool.map(in_fresh_process, [__file__] * copies, [job] * copies))
    return results[0] | {"rate": sum(result["rate"] for result in results)}


def run(rounds: int, seconds: float) -> None:
    header("wide", "steps/s in all", "× one fused process (range)", "start-up s", "peak MB a process")
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in RUNNERS}
    for _ in range(rounds):
        for name, how in RUNNERS.items():
            runs[name].append(measure(*how, seconds))
    alone = runs["one fused process"]
    for name, results in runs.items():
        rate, start_up, memory = (statistics.median(r[k] for r in results) for k in ("rate", "start_up", "memory"))
        gain = "" if results is alone else ratio(results, alone, ".2f")
        row(name, f"{rate:,.0f}", gain, f"{start_up:.1f}", f"{memory:.0f}")


if __name__ == "__main__":
    work(json.loads(sys.argv[-1]))
