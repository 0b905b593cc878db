"""Flat arrays and whole buffers, in `.npz` and HDF5."""

import h5py
import numpy as np
import pytest

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.reading import read_episodes
from tests.formats.layouts import LAST, T, ends, frame, read, saved, steps


def test_arrays_of_objects_or_of_another_length_are_refused():
    arrays = {"observations": np.arange(6.0).reshape(2, 3).T, "actions": np.zeros(3), "rewards": np.ones((3, 1))}
    np.savez("log.npz", **arrays, infos=np.array([{}] * 3))
    assert read_episodes("log.npz")[0].obs.tolist() == [[0, 3], [1, 4], [2, 5]]
    for obs, message in ((np.array([{}] * 3), "pickled objects, which is not loaded"), (np.ones(5), "has 5 rows")):
        np.savez("log.npz", **arrays | {"observations": obs})
        with pytest.raises(DataError, match=message):
            read_episodes("log.npz")


@pytest.mark.parametrize("message", ["is a link", "expands past the limit"])
def test_hdf5_may_not_reach_into_other_files_or_claim_terabytes(message):
    with h5py.File("log.h5", "w") as file:
        file.update(actions=[0], rewards=[0])
        if "link" in message:
            file["observations"] = h5py.ExternalLink("other.h5", "/secret")
        else:
            file.create_dataset("observations", (1, 10**12), "f4", chunks=(1, 10))
    with pytest.raises(DataError, match=message):
        read_episodes("log.h5")


def padded(arrays, rows):
    return {name: np.concatenate([a, np.zeros((rows, *a.shape[1:]), a.dtype)]) for name, a in arrays.items()}


@pytest.mark.parametrize("marks", [{"done": LAST}, {"not_done": ~LAST}, {"done": LAST, "episode": np.cumsum(T == 0)}])
def test_a_buffers_unwritten_rows_are_no_steps(marks):
    assert ends(read(saved(**padded(steps() | marks, 1)))) == "4T 2T 6T 3T"
    frame(**padded(steps() | marks, 20)).to_parquet("log.parquet")
    with pytest.raises(DataError, match=r"row 16: .*unwritten rows.*skip_bad_rows"):
        read("log.parquet")
    assert ends(read("log.parquet", skip_bad_rows=True)) == "4T 2T 6T 3T"


def test_a_few_steps_of_zeros_are_kept_in_a_task_that_has_such_steps():
    lake = {"obs": T, "actions": T % 2, "rewards": LAST * 1.0, "terminals": LAST}
    assert [read(saved(**padded(lake, rows))).steps for rows in (2, 50)] == [17, 15]


def side_by_side(**marks):
    """Two environments, of which the second has the episodes in reverse order."""
    first, second = (steps(seed=seed) | {name: own[seed] for name, own in marks.items()} for seed in range(2))
    return {name: np.stack([first[name], second[name]], 1) for name in first}


@pytest.mark.parametrize("block_bytes", [400, 10**6])
def test_each_environment_of_a_buffer_has_its_own_episodes(block_bytes, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    arrays = side_by_side(dones=[LAST, (T == 0)[::-1]])
    found = read(saved(**padded(arrays, 5)))
    for env, wanted in enumerate(("4T 2T 6T 3T", "3T 6T 2T 4T")):
        own = [e for e in found if e.eps_id.startswith(f"{env}:")]
        assert ends(own) == wanted
        assert np.concatenate([e.obs for e in own]).tolist() == arrays["obs"][:, env].tolist()


def test_rows_that_are_whole_episodes_are_not_taken_for_steps():
    generator = np.random.default_rng(0)
    obs, actions = generator.normal(size=(20, 7, 3)), generator.integers(2, size=(20, 6))
    arrays = {"obs": obs[:, :-1], "actions": actions, "rewards": np.ones((20, 6))}
    at_end, anywhere = np.tile(np.arange(6) == 5, (20, 1)), generator.random((20, 6)) < 0.1
    for others in ({}, {"dones": at_end | anywhere}, {"dones": anywhere, "next_obs": obs[:, 1:]}):
        with pytest.raises(DataError, match="one step a row"):
            read(saved(**arrays, **others))
    frame(episode=range(20), obs=obs, actions=actions, reward=np.ones(20)).to_json("log.json", orient="records")
    with pytest.raises(DataError, match=r'may be 6 steps.*\{"dones": true\}'):
        read("log.json")
    assert len(read("log.json", {"dones": True})) == 20
