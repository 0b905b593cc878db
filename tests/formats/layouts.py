"""Four episodes as flat arrays, and a reader that checks shards against a whole read."""

import numpy as np
import pandas as pd

from rlpolicy.formats.reading import Recording, assemble

SIZES = [4, 2, 6, 3]
T = np.concatenate([np.arange(size) for size in SIZES])
LAST = np.r_[T[1:] == 0, True]
FALLS = LAST & (T < 3)


def steps(rows=15, seed=0):
    generator = np.random.default_rng(seed)
    obs, actions = generator.normal(size=(rows, 3)), generator.integers(2, size=rows)
    return {"obs": obs, "actions": actions, "rewards": np.arange(1.0, rows + 1)}


def frame(**columns):
    return pd.DataFrame({name: np.asarray(column).tolist() for name, column in columns.items()})


def saved(**arrays):
    np.savez("log.npz", **arrays)
    return "log.npz"


def read(path, schema=None, **options):
    """The episodes, which must be the same in shards."""

    def facts(episodes):
        return sorted((e.eps_id, e.start, e.terminated, e.truncated, e.rewards.tobytes()) for e in episodes)

    recording = Recording(path, schema, **options)
    parts = [assemble(shard.rows(), recording.origin.copy()) for shard in recording.shards(recording.size // 3 + 1)]
    whole = recording.read()
    assert facts(e for part in parts for group in part.values() for e in group) == facts(whole)
    return whole


def ends(episodes):
    return " ".join(f"{len(e)}{'T' if e.terminated else 'L' if e.truncated else '?'}" for e in episodes)
