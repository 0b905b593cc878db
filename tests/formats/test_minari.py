"""Minari's frames and spaces."""

import io
from pathlib import Path

import h5py
import numpy as np
from gymnasium import spaces
from PIL import Image

from rlpolicy.formats.reading import Recording, assemble, read_episodes
from tests.formats import writers


def test_minari_decodes_frames_and_tuples_and_leaves_text_out():
    image = {"type": "Box", "dtype": "uint8", "shape": [32, 40], "low": [[0] * 40] * 32, "high": [[255] * 40] * 32}
    parts = {"type": "Tuple", "subspaces": [{"type": "Discrete", "n": 9}, image]}
    space = {"type": "Dict", "subspaces": {"seen": parts, "mission": {"type": "Text"}}}
    ((_, _, others),) = writers.minari(writers.sample(lengths=[1]), Path(), "hdf5", space)
    frames = [io.BytesIO(), io.BytesIO()]
    for frame, shade in zip(frames, (40, 200), strict=True):
        Image.new("L", (40, 32), shade).save(frame, "JPEG")
    with h5py.File("main_data.hdf5", "w") as file:
        episode = file.create_group("episode_0")
        episode.update(others | {"observations/seen/_index_0": [7, 8], "observations/mission": ["go", "go"]})
        stored = episode.create_dataset("observations/seen/_index_1", (2,), h5py.vlen_dtype(np.uint8))
        stored[0], stored[1] = (np.frombuffer(frame.getvalue(), np.uint8) for frame in frames)
    read = read_episodes("main_data.hdf5")
    assert read.origin.observation_space["seen"][1] == spaces.Box(0, 255, (32, 40), np.uint8)
    assert (read[0].obs["seen"][0].tolist(), read[0].obs["seen"][1].mean(), read[0].final_obs["seen"][1].mean()) == (
        [7],
        40,
        200,
    )
    assert (read.origin.env_id, read.origin.notes) == ("Toy-v0", ["Left out 'obs.mission', a 'Text' space."])


def test_the_rows_of_a_lone_episode_can_be_changed_in_place():
    """The file holds one array of observations, from which both `obs` and `new_obs` are cut."""
    [episode] = writers.sample(lengths=[3])
    recording = Recording(writers.written(writers.minari_hdf5, [episode]))
    rows = recording.rows()
    rows.columns["obs"] *= 2
    rows.columns["new_obs"] *= 2
    [doubled] = assemble(rows, recording.origin)[""]
    assert doubled.obs.tolist() == (2 * episode.obs).tolist()
    assert doubled.final_obs.tolist() == (2 * episode.final_obs).tolist()
