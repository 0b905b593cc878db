"""The part of bench_speed.py on several ranks: two CPU processes beside one fused process, on the wide workload.

A shared machine's speed swings for seconds at a time. So all runs start first, and then take many short turns, in
which the others sleep. Their rates are all their steps over all their seconds.
"""

import json
import math
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from bench_harness import WARM_UP_ITERATIONS, Clock, header, in_fresh_process, report, row
from bench_rollouts import WORKLOADS, rollouts_of

# Runs at once, the ranks of each, and the path. The first is what the others are compared with. Two runs that
# share nothing show what the machine's second core is worth.
RUNNERS = {
    "one fused process": (1, 1, "fused"),
    "two fused ranks": (1, 2, "fused"),
    "two separate fused runs": (2, 1, "fused"),
    "two stock ranks": (1, 2, "stock"),
}
TURN_SECONDS = 2.0

Turn = tuple[int, float]
"""Steps, and the seconds that they took."""


def work(job: dict[str, Any]) -> None:
    """Lightning starts the second rank by running this script again."""
    import lightning

    import rlpolicy as rp
    from rlpolicy.ranks import from_all_ranks

    class Turns(lightning.Callback):
        steps, start = 0, -math.inf

        def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
            seconds = from_all_ranks(time.time() - self.start)[0]
            if trainer.current_epoch + 1 < WARM_UP_ITERATIONS or seconds < TURN_SECONDS:
                return
            if trainer.is_global_zero:
                referee.send((policy.counters.steps - self.steps, seconds))
            trainer.should_stop = not from_all_ranks(trainer.is_global_zero and referee.recv())[0]
            self.steps, self.start = policy.counters.steps, time.time()

    lightning.seed_everything(0, verbose=False)
    trainer = rp.Trainer(10**9, strategy=job["path"], accelerator="cpu", devices=job["ranks"], callbacks=[Turns()])
    if trainer.is_global_zero:
        referee = Client(job["address"])
    trainer.fit(rp.PPO(), datamodule=rollouts_of(WORKLOADS["wide"]))
    if trainer.is_global_zero:
        report({}, Clock(0))


def take_turn(runs: list[Connection]) -> Turn:
    for connection in runs:
        connection.send(True)
    steps, seconds = zip(*(connection.recv() for connection in runs), strict=True)
    return sum(steps), statistics.mean(seconds)


def measure(count: int) -> dict[str, list[Turn]]:
    """`count` turns of each runner."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(8) as pool, ExitStack() as connections:
        runs: dict[str, list[Connection]] = {name: [] for name in RUNNERS}
        with Listener(f"{folder}/turns") as listener:
            for name, (copies, ranks, path) in RUNNERS.items():
                for _ in range(copies):
                    job = {"ranks": ranks, "path": path, "address": listener.address}
                    ending = pool.submit(in_fresh_process, __file__, job)
                    ending.add_done_callback(lambda ended: ended.exception() and Client(f"{folder}/turns").close())
                    runs[name].append(connections.enter_context(listener.accept()))
        everyone = [connection for own in runs.values() for connection in own]
        for connection in everyone:
            connection.recv()  # it has warmed up
        turns: dict[str, list[Turn]] = {name: [] for name in RUNNERS}
        for _ in range(count):
            for name, own in runs.items():
                turns[name].append(take_turn(own))
        for connection in everyone:
            connection.send(False)
    return turns


def rate_of(turns: list[Turn]) -> float:
    return sum(steps for steps, _ in turns) / sum(seconds for _, seconds in turns)


def run(rounds: int, seconds: float) -> None:
    turns = measure(max(math.ceil(rounds * seconds / TURN_SECONDS), 2))
    header("wide", "steps/s in all", "× one fused process", "quartiles of the turns")
    alone = turns["one fused process"]
    for name, own in turns.items():
        low, _, high = statistics.quantiles(rate_of([a]) / rate_of([b]) for a, b in zip(own, alone, strict=True))
        gains = ("", "") if own is alone else (f"{rate_of(own) / rate_of(alone):.2f}", f"{low:.2f}–{high:.2f}")
        row(name, f"{rate_of(own):,.0f}", *gains)


if __name__ == "__main__":
    work(json.loads(sys.argv[-1]))
