"""Writes episodes with vector observations in each format, as the formats' own writers lay them out."""

import base64
import gzip
import io
import json
import pickle
import zipfile
import zlib
from pathlib import Path

import h5py
import lz4.frame
import msgpack
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from rlpolicy.formats.episodes import Episodes
from rlpolicy.formats.recording import RecordingWriter
from tests.formats.samples import CHOICE, VECTOR, episodes_in


def sample(seed=0, lengths=(3, 1, 6, 4, 2, 5)):
    """Episodes that all have an end flag, and numbers that every format holds exactly."""
    episodes = episodes_in(lengths=lengths, seed=seed)
    for episode in episodes:
        episode.truncated = not episode.terminated
        episode.columns["obs"], episode.final_obs = (np.round(x * 64) / 64 for x in (episode.obs, episode.final_obs))
    return episodes


def steps(episodes, rng=None):
    """A dict for each step; with `rng`, the episodes are interleaved."""
    queues = [
        [
            {
                "eps_id": 2**60 + int(e.eps_id),
                "obs": e.obs[t].tolist(),
                "actions": int(e.actions[t]),
                "rewards": float(e.rewards[t]),
                "new_obs": (e.obs[t + 1] if t + 1 < len(e) else e.final_obs).tolist(),
                "terminateds": e.terminated and t + 1 == len(e),
                "truncateds": e.truncated and t + 1 == len(e),
            }
            for t in range(len(e))
        ]
        for e in episodes
    ]
    turns = np.repeat(np.arange(len(queues)), [len(queue) for queue in queues])
    return [queues[turn].pop(0) for turn in (turns if rng is None else rng.permutation(turns))]


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def runs(items, size):
    return [items[first : first + size] for first in range(0, len(items), size)]


def pack(value):
    raw = value if isinstance(value, bytes) else pickle.dumps(value, 5)
    return base64.b64encode(lz4.frame.compress(raw)).decode()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def batch(rows, packed=("obs", "new_obs")):
    return {"type": "SampleBatch"} | {n: pack(np.array(c)) if n in packed else c for n, c in columns(rows).items()}


def flat(rows):
    frame = pd.DataFrame(rows)
    for name, stem in (("obs", "obs"), ("new_obs", "next_obs")):
        frame[[f"{stem}_{index}" for index in range(3)]] = frame.pop(name).tolist()
    return frame


def csv(episodes, folder, rng=None):
    for number, rows in enumerate(runs(steps(episodes, rng), 12)):
        flat(rows).to_csv(folder / f"day{number}.csv", index=False)


def csv_gz_without_ids(episodes, folder, rng=None):
    text = pd.DataFrame(steps(episodes)).drop(columns="eps_id").to_csv(index=False, sep=";")
    (folder / "log.csv.gz").write_bytes(gzip.compress(text.encode("utf-16"), mtime=0))


def jsonl(episodes, folder, rng=None):
    (folder / "log.jsonl").write_text(json_lines(steps(episodes, rng)))


def parquet(episodes, folder, rng=None):
    table = pa.table(columns(steps(episodes, rng)))
    pq.write_table(table, folder / "log.parquet", row_group_size=8, write_page_checksum=True)


def arrow(episodes, folder, rng=None):
    table = pa.table(columns(steps(episodes, rng)))
    with pa.ipc.new_file(folder / "log.arrow", table.schema) as file:
        file.write_table(table, 8)


def d4rl(episodes):
    names = {
        "obs": "observations",
        "new_obs": "next_observations",
        "terminateds": "terminals",
        "truncateds": "timeouts",
    }
    return {names.get(n, n): np.array(c) for n, c in columns(steps(episodes)).items() if n != "eps_id"}


def npz(episodes, folder, rng=None):
    np.savez(folder / "log.npz", **d4rl(episodes), gamma=0.99)


def npz_compressed(episodes, folder, rng=None):
    np.savez_compressed(folder / "log.npz", **d4rl(episodes))


def hdf5(episodes, folder, rng=None):
    with h5py.File(folder / "log.hdf5", "w") as file:
        file.update(d4rl(episodes))


def rllib_json(episodes, folder, rng=None):
    for number, lines in enumerate(runs(runs(steps(episodes, rng), 4), 3)):
        (folder / f"output_{number + 9}.json").write_text(json_lines(map(batch, lines)))


def rllib_zip(episodes, folder, rng=None):
    with zipfile.ZipFile(folder / "output.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("output.json", json_lines(batch(rows, ()) for rows in runs(steps(episodes, rng), 3)))


def rllib_batches(episodes, folder, rng=None):
    table = pa.Table.from_pylist([batch(rows) for rows in runs(steps(episodes, rng), 4)])
    pq.write_table(table, folder / "0.parquet", row_group_size=2)


def rllib_table(rows):
    table = columns(rows) | {"agent_id": [None] * len(rows), "module_id": [None] * len(rows)}
    return pa.table(table | {name: [pack(np.array(x)) for x in table[name]] for name in ("obs", "new_obs")})


def rllib_rows(episodes, folder, rng=None):
    """As the default recorder does, each folder repeats the rows of the one before."""
    rows = steps(episodes, rng)
    for run, stop in enumerate((len(rows) // 3 + 1, len(rows))):
        (folder / f"run-{run}").mkdir()
        for number, part in enumerate(runs(rows[:stop], 12)):
            pq.write_table(rllib_table(part), folder / f"run-{run}" / f"{number}.parquet")


def msgpack_numpy(value):
    head = {b"nd": isinstance(value, np.ndarray), b"type": value.dtype.str}
    return head | ({b"kind": b"", b"shape": value.shape} if head[b"nd"] else {}) | {b"data": value.tobytes()}


def chunk(episode, start, stop, finalized):
    def bound(values):
        np.save(stream := io.BytesIO(), values)
        return base64.b64encode(zlib.compress(stream.getvalue())).decode()

    def buffer(values, stop):
        data = values[start - (start > 0) : stop]
        return {"data": data if finalized else list(data), "lookback": int(start > 0), "finalized": finalized}

    is_last = stop >= len(episode)
    box = {"space": "box", "low": bound(VECTOR.low), "high": bound(VECTOR.high), "shape": [3], "dtype": "<f4"}
    state = {
        "id_": episode.eps_id,
        "observations": buffer(np.vstack([episode.obs, episode.final_obs]), stop + 1),
        "actions": buffer(episode.actions, stop),
        "rewards": buffer(episode.rewards, stop),
        "is_terminated": np.bool_(episode.terminated and is_last),
        "is_truncated": episode.truncated and is_last,
        "t_started": start,
        "_observation_space": box,
        "_action_space": {"space": "discrete", "n": 3},
    }
    return msgpack.packb(state, default=msgpack_numpy)


def rllib_episodes(episodes, folder, rng=None):
    items = [chunk(e, start, start + 2, len(e) % 2 == 0) for e in episodes for start in range(0, len(e), 2)]
    items = items if rng is None else [items[index] for index in rng.permutation(len(items))]
    for number, part in enumerate((items[:3], items)):
        pq.write_table(pa.table({"item": part}), folder / f"{number}.parquet", row_group_size=4)


def minari(episodes, folder, kind, observation_space=None):
    """Writes the metadata, and gives each episode's arrays."""
    box = {"type": "Box", "dtype": "float32", "shape": [3], "low": [-np.inf] * 3, "high": [np.inf] * 3}
    metadata = {
        "total_episodes": len(episodes),
        "data_format": kind,
        "observation_space": json.dumps(observation_space or box),
        "action_space": json.dumps({"type": "Discrete", "dtype": "int64", "start": 0, "n": 3}),
        "env_spec": json.dumps({"id": "Toy-v0", "entry_point": "this:never"}),
    }
    (folder / "metadata.json").write_text(json.dumps(metadata))
    for number, e in enumerate(episodes, 8):
        last = np.arange(len(e)) == len(e) - 1
        flags = {"terminations": last & e.terminated, "truncations": last & e.truncated}
        yield number, np.vstack([e.obs, e.final_obs]), {"actions": e.actions, "rewards": e.rewards} | flags


def minari_hdf5(episodes, folder, rng=None):
    with h5py.File(folder / "main_data.hdf5", "w") as file:
        for number, obs, others in minari(episodes, folder, "hdf5"):
            file.create_group(f"episode_{number}").update(others | {"observations": obs})


def minari_arrow(episodes, folder, rng=None):
    for number, obs, others in minari(episodes, folder, "arrow"):
        padded = {name: np.pad(values, (0, 1)) for name, values in others.items()}
        table = pa.table(padded | {"observations": pa.FixedSizeListArray.from_arrays(obs.ravel(), 3)})
        (folder / str(number)).mkdir()
        with pa.ipc.new_file(folder / str(number) / "part-0.arrow", table.schema) as file:
            file.write_table(table)


def rlpolicy(episodes, folder, rng=None):
    with RecordingWriter(folder, VECTOR, CHOICE) as writer:
        writer.write(Episodes.from_list(episodes))


FORMATS = {
    csv: "csv",
    csv_gz_without_ids: "csv",
    jsonl: "jsonl",
    parquet: "parquet",
    arrow: "arrow",
    npz: "npz",
    npz_compressed: "npz",
    hdf5: "hdf5",
    rllib_json: "rllib-json",
    rllib_zip: "rllib-json",
    rllib_batches: "rllib-batches",
    rllib_rows: "rllib-rows",
    rllib_episodes: "rllib-episodes",
    minari_hdf5: "minari-hdf5",
    minari_arrow: "minari-arrow",
    rlpolicy: "rlpolicy",
}


def written(writer, episodes, name="data", rng=None):
    folder = Path(name)
    folder.mkdir()
    writer(episodes, folder, rng)
    return folder


def mutated(data, rng):
    at, kind = int(rng.integers(len(data))), rng.integers(4)
    if kind == 0:
        return data[:at]
    if kind == 1:
        return data[:at] + bytes([data[at] ^ 1 << int(rng.integers(8))]) + data[at + 1 :]
    return data[:at] + (rng.bytes(4) if kind == 2 else b"") + data[at + 4 :]
