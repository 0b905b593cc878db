"""How fast each format is read, and how time and memory grow with ten times the data.

    python scripts/bench_reading.py [--steps 20000] [--formats parquet csv] [--streamed]

Each measurement runs in a process of its own, after one small read that loads the libraries. Times are CPU seconds;
reading uses one thread. Memory is the peak above that of the small read, on Linux.
"""

import argparse
import base64
import json
import multiprocessing
import pickle
import re
import tempfile
import time
from pathlib import Path

import h5py
import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from rlpolicy.formats.reading import Recording, assemble
from rlpolicy.formats.recording import RecordingWriter

WIDTH = 8
SHARD_BYTES = 8 << 20


def make(steps, length):
    rng, t = np.random.default_rng(0), np.arange(steps)
    walk = rng.normal(size=(steps + steps // length + 1, WIDTH)).astype(np.float32)
    return {
        "eps_id": t // length,
        "obs": walk[t + t // length],
        "new_obs": walk[t + t // length + 1],
        "actions": rng.integers(4, size=steps),
        "rewards": rng.normal(size=steps),
        "terminateds": t % length == length - 1,
    }


def table(data):
    lists = {name: pa.FixedSizeListArray.from_arrays(data[name].ravel(), WIDTH) for name in ("obs", "new_obs")}
    return pa.table(data | lists)


def pack(array):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(array, 5))).decode()


def episodes(data):
    ends = np.flatnonzero(data["terminateds"]) + 1
    for start, stop in zip(np.r_[0, ends[:-1]], ends, strict=True):
        own = {name: column[start:stop] for name, column in data.items()}
        yield own, np.vstack([own["obs"], own["new_obs"][-1]])


def parquet(data, folder):
    pq.write_table(table(data), folder / "log.parquet", row_group_size=50_000)


def rlpolicy(data, folder):
    np.savez(source := folder / "source.npz", **data)
    with RecordingWriter(folder) as writer:
        writer.write(Recording(source).read().groups[""])
    source.unlink()


def csv(data, folder):
    wide = {f"{name}_{index}": data[name][:, index] for name in ("obs", "new_obs") for index in range(WIDTH)}
    pyarrow.csv.write_csv(pa.table({n: c for n, c in data.items() if c.ndim == 1} | wide), folder / "log.csv")


def jsonl(data, folder):
    with (folder / "log.jsonl").open("w") as file:
        for batch in table(data).to_batches(10_000):
            file.writelines(json.dumps(row) + "\n" for row in batch.to_pylist())


def npz(data, folder):
    np.savez(folder / "log.npz", **data)


def rllib_rows(data, folder):
    parquet_table = pa.table(data | {name: list(map(pack, data[name])) for name in ("obs", "new_obs")})
    pq.write_table(parquet_table, folder / "rows.parquet", row_group_size=50_000)


def rllib_json(data, folder):
    with (folder / "output.json").open("w") as file:
        for own, _ in episodes(data):
            columns = {name: pack(column) if column.ndim > 1 else column.tolist() for name, column in own.items()}
            file.write(json.dumps({"type": "SampleBatch"} | columns) + "\n")


def rllib_episodes(data, folder):
    def buffer(array):
        stored = {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}
        return {"data": stored, "lookback": 0, "finalized": True}

    items = [
        {"id_": str(own["eps_id"][0]), "t_started": 0, "is_terminated": True, "is_truncated": False}
        | {"observations": buffer(obs), "actions": buffer(own["actions"]), "rewards": buffer(own["rewards"])}
        for own, obs in episodes(data)
    ]
    pq.write_table(pa.table({"item": list(map(msgpack.packb, items))}), folder / "0.parquet", row_group_size=250)


def minari_hdf5(data, folder):
    with h5py.File(folder / "main_data.hdf5", "w") as file:
        for own, obs in episodes(data):
            group = file.create_group(f"episode_{own['eps_id'][0]}")
            group.update(observations=obs, actions=own["actions"], rewards=own["rewards"])
            group.update(terminations=own["terminateds"], truncations=own["terminateds"] & False)


def hdf5_groups(data, folder):
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for own, obs in episodes(data):
            file.create_group(f"data/demo_{own['eps_id'][0]}").update(whole_episode(own, obs))


def json_episodes(data, folder):
    with (folder / "episodes.jsonl").open("w") as file:
        for own, obs in episodes(data):
            file.write(json.dumps(whole_episode(own, obs), default=np.ndarray.tolist) + "\n")


def whole_episode(own, obs):
    return {"obs": obs} | {name: own[name] for name in ("actions", "rewards", "terminateds")}


def in_small_files(writer):
    def write(data, folder):
        for own, _ in episodes(data):
            (own_folder := folder / str(own["eps_id"][0])).mkdir()
            writer(own, own_folder)
            (file,) = own_folder.iterdir()
            file.rename(own_folder.with_suffix(file.suffix))
            own_folder.rmdir()

    return write


WRITERS = (rlpolicy, parquet, npz, csv, jsonl, hdf5_groups, json_episodes, minari_hdf5)
WRITERS += (rllib_rows, rllib_json, rllib_episodes)
CASES = {writer.__name__: (writer, 200) for writer in WRITERS} | {"parquet_one_step_episodes": (parquet, 1)}
CASES |= {f"{writer.__name__}_files": (in_small_files(writer), 200) for writer in (csv, jsonl, parquet, npz)}


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(small, folder, streamed):
    """The steps read, the seconds, and the rise of the process's peak memory in MB."""
    Recording(small).read()
    before, began = peak_megabytes(), time.process_time()
    recording = Recording(folder)
    parts = recording.shards(SHARD_BYTES) if streamed else [recording]
    steps = sum(assemble(part.rows(), recording.origin)[""].steps for part in parts)
    return steps, time.process_time() - began, peak_megabytes() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20_000, help="of the smaller data; a multiple of 200")
    parser.add_argument("--formats", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--streamed", action="store_true", help="read in shards of 8 MB")
    options = parser.parse_args()
    print(f"| format | seconds for {options.steps:,} steps | for {10 * options.steps:,} | MB | MB for 10× |")
    print("|---|---|---|---|---|")
    for name in options.formats:
        writer, length = CASES[name]
        with tempfile.TemporaryDirectory() as root, multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool:
            sizes = {Path(root, str(i)): size for i, size in enumerate((400, options.steps, 10 * options.steps))}
            for folder, size in sizes.items():
                folder.mkdir()
                writer(make(size, length), folder)
            small, *folders = sizes
            less, more = (pool.apply(measure, (small, folder, options.streamed)) for folder in folders)
            assert (less[0], more[0]) == (options.steps, 10 * options.steps)
            print(f"| {name} | {less[1]:.3f} | {more[1]:.2f} | {less[2]:.0f} | {more[2]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
