"""The offline part of bench_speed.py: BC beside RLlib on the same Parquet files, and the memory of streaming."""

import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench_harness import Clock, header, in_fresh_process, marker, ratio, report, row, start_ray

ROWS, ROWS_PER_FILE, EPISODE, MINIBATCH = 100_000, 25_000, 200, 1024
STREAMED_ROWS, BUFFER_MEGABYTES = (2 * 10**6, 2 * 10**7), 20


def write_files(folder: Path, rows: int) -> str:
    """Random steps with CartPole's spaces, in the columns of RLlib's own recordings."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    generator = np.random.default_rng(0)
    for first in range(0, rows, ROWS_PER_FILE):
        index = np.arange(first, first + ROWS_PER_FILE)
        paths = generator.uniform(-0.2, 0.2, (ROWS_PER_FILE // EPISODE, EPISODE + 1, 4)).astype(np.float32)
        obs, new_obs = (pa.FixedSizeListArray.from_arrays(part.ravel(), 4) for part in (paths[:, :-1], paths[:, 1:]))
        columns = {"eps_id": (index // EPISODE).astype(str), "obs": obs, "new_obs": new_obs}
        columns |= {"actions": (paths[:, :-1, 2].ravel() > 0).astype(np.int32), "rewards": np.ones(len(index))}
        columns |= {"terminateds": index < 0, "truncateds": index % EPISODE == EPISODE - 1}
        pq.write_table(pa.table(columns), folder / f"{first // ROWS_PER_FILE}.parquet")
    return str(folder)


def train_rlpolicy(path: str, strategy: str, clock: Clock) -> None:
    import rlpolicy as rp

    data = rp.OfflineDataModule(path, "CartPole-v1", MINIBATCH)
    rp.Trainer(10**9, strategy=strategy, accelerator="cpu", callbacks=[marker(clock)]).fit(rp.BC(), datamodule=data)
    clock.marks = [(moment, updates * MINIBATCH) for moment, updates in clock.marks]


def train_rllib(path: str, cached: bool, clock: Clock) -> None:
    import gymnasium as gym

    ray = start_ray(cpus=4)
    from ray.rllib.algorithms.bc import BCConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    # Ray Data's readers wait for CPUs of their own, so it is told of four. They may use every core that there is.
    env = gym.make("CartPole-v1")
    reading = {"materialize_data": True, "materialize_mapped_data": cached, "dataset_num_iters_per_learner": 10}
    algorithm = (
        BCConfig()
        .environment(observation_space=env.observation_space, action_space=env.action_space)
        .offline_data(input_=[path], map_batches_kwargs={"concurrency": 2, "num_cpus": 1}, **reading)
        .training(train_batch_size_per_learner=MINIBATCH, lr=1e-3)
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[64, 64]))
        .build_algo()
    )
    while not clock.mark(int(algorithm.train()["learners"]["__all_modules__"]["num_module_steps_trained_lifetime"])):
        pass
    ray.shutdown()


def stream_once(path: str, rows: int) -> dict[str, float]:
    """The seconds of the first look at the files, and of one pass of training."""
    import rlpolicy as rp

    data = rp.OfflineDataModule(path, "CartPole-v1", 4096, iteration_updates=25, buffer_megabytes=BUFFER_MEGABYTES)
    policy, started = rp.BC(hidden_sizes=[]), time.time()
    assert data.source.streams
    looked = time.time()
    rp.Trainer(rows // 4096, strategy="stock", accelerator="cpu").fit(policy, datamodule=data)
    worker = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return {"look": looked - started, "pass": time.time() - looked, "worker": worker}


def work(job: dict[str, Any]) -> None:
    clock, runner, result = Clock(job.get("seconds", 0)), job["runner"], {}
    if runner == "stream":
        result = stream_once(job["path"], job["rows"])
    elif runner.startswith("RLlib"):
        train_rllib(job["path"], runner.endswith("cached"), clock)
    else:
        train_rlpolicy(job["path"], runner, clock)
    report(result, clock)


def run(rounds: int, seconds: float, rllib: str | None) -> None:
    peers = ["RLlib", "RLlib, cached"] if rllib else []
    runs: dict[str, list[dict[str, Any]]] = {runner: [] for runner in [*peers, "auto", "stock"]}
    with tempfile.TemporaryDirectory() as root:
        job = {"path": write_files(Path(root, "small"), ROWS), "seconds": 3 * seconds}
        for _ in range(rounds):
            for runner, results in runs.items():
                python = rllib if rllib and runner in peers else sys.executable
                results.append(in_fresh_process(__file__, job | {"runner": runner}, python))
        header("BC", "rows/s", *(f"× {peer} (range)" for peer in peers), "start-up s")
        for runner, results in runs.items():
            rate, start_up = (statistics.median(r[key] for r in results) for key in ("rate", "start_up"))
            row(
                runner,
                f"{rate:,.0f}",
                *("" if runner in peers else ratio(results, runs[p]) for p in peers),
                f"{start_up:.1f}",
            )

        header("streamed rows", "first look, s", "one pass, s", "peak MB", "worker's peak MB")
        for rows in STREAMED_ROWS:
            job = {"runner": "stream", "path": write_files(Path(root, str(rows)), rows), "rows": rows}
            result = in_fresh_process(__file__, job)
            row(
                f"{rows:,}",
                *(f"{result[key]:.1f}" for key in ("look", "pass")),
                *(f"{result[key]:.0f}" for key in ("memory", "worker")),
            )


if __name__ == "__main__":
    work(json.loads(sys.argv[-1]))
