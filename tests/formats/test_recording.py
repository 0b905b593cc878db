import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from rlpolicy.errors import DataError
from rlpolicy.formats import recording
from rlpolicy.formats.episodes import Episodes, grouped, leaves, take
from rlpolicy.formats.reading import read_episodes
from rlpolicy.formats.recording import RecordingWriter
from rlpolicy.spaces.choose import narrowed
from tests.formats.samples import CHOICE, VECTOR, episodes_in, summary

IMAGE = spaces.Box(0, 255, (5, 4, 3), np.uint8)
NESTED = spaces.Dict(a=spaces.Tuple([VECTOR, spaces.Discrete(4, start=-1)]), b=spaces.Dict({1: IMAGE, 2: CHOICE}))
SPACES = [
    (VECTOR, CHOICE),
    (IMAGE, spaces.MultiDiscrete([[2, 3], [4, 5]])),
    (CHOICE, spaces.MultiBinary(3)),
    (spaces.Box(-np.inf, np.inf, (), np.float64), spaces.Box(-2, 5, (1,), np.float64)),
    (NESTED, spaces.Dict(move=spaces.Tuple([CHOICE, VECTOR]))),
]


def record(episodes, folder="out", *declared, **options):
    with RecordingWriter(folder, *declared, **options) as writer:
        for group in grouped(episodes).values():
            writer.write(group)
    return writer


@pytest.mark.parametrize("declared", SPACES)
def test_what_is_recorded_reads_back_exactly(declared):
    episodes = episodes_in(*declared)
    episodes[2].final_obs, episodes[3].start = None, 7
    for episode in episodes:
        episode.columns["action_logp"] = -np.arange(len(episode), dtype=np.float32) / 3
        episode.columns["invalid_action_mask"] = np.eye(len(episode), 3, dtype=bool)
    assert record(episodes, "out", *declared, env_id="Toy-v0").steps == 14
    read = read_episodes("out")
    assert summary(read, "start") == summary(episodes, "start")
    assert [leaf.dtype for _, leaf in leaves(read[0].columns)] == [x.dtype for _, x in leaves(episodes[0].columns)]
    assert (read.origin.observation_space, read.origin.action_space) == declared
    assert (read.origin.format, read.origin.action_units, read.origin.env_id) == ("rlpolicy", "environment", "Toy-v0")
    assert pd.read_parquet("out")["rewards"].sum() == sum(episode.rewards.sum() for episode in episodes)


def test_agents_keep_their_own_spaces():
    declared = {"a": (VECTOR, CHOICE), "b": (IMAGE, VECTOR), "c": (VECTOR, CHOICE), "d": (VECTOR, CHOICE)}
    modules = {"a": "mixed", "b": "mixed", "c": "alike", "d": "alike"}
    episodes = [e for a, pair in declared.items() for e in episodes_in(*pair, agent_id=a, module_id=modules[a])]
    record(episodes, agent_spaces=declared)
    read = read_episodes("out")
    assert {name: len(group) for name, group in read.groups.items()} == {"a": 4, "b": 4, "alike": 8}
    assert read.origin.agent_spaces == declared
    assert len({episode.eps_id for episode in read}) == 4
    assert sorted(map(repr, summary(read, "agent_id", "module_id"))) == sorted(
        map(repr, summary(episodes, "agent_id", "module_id"))
    )


def test_two_equal_recordings_in_one_folder_add_up():
    record(episodes_in())
    record(episodes_in())
    read = read_episodes("out")
    assert summary(read) == 2 * summary(episodes_in())
    assert len({episode.eps_id for episode in read}) == 8


def test_pieces_of_an_episode_are_joined_across_bounded_files(monkeypatch):
    monkeypatch.setattr(recording, "FILE_BYTES", 100)
    whole = episodes_in(lengths=[12])[0]
    pieces = [
        replace(whole, columns=take(whole.columns, slice(t, t + 3)), start=t, terminated=t == 9, final_obs=final)
        for t, final in zip((0, 3, 6, 9), (whole.obs[3], None, whole.obs[9], whole.final_obs), strict=True)
    ]
    assert len(record(pieces).files) == len(os.listdir("out")) == 4
    assert summary(read_episodes("out")) == summary([whole])


def test_a_full_disk_leaves_no_broken_file_and_loses_nothing(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    writer = RecordingWriter("out")
    writer.write(Episodes.from_list(episodes_in()))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(DataError, match="No space left"):
            writer.close()
    assert os.listdir("out") == []
    writer.close()
    assert read_episodes("out").steps == 14


def test_episodes_unlike_the_declared_space_are_refused():
    with pytest.raises(DataError, match=r"obs of the shape \[3\] as Box"):
        record(episodes_in(), "out", IMAGE, CHOICE)


@pytest.mark.parametrize("name", ["t", "done", "_own"])
def test_a_column_that_would_be_read_as_another_is_refused(name):
    episode = episodes_in(lengths=[2])[0]
    episode.columns[name] = np.ones(2)
    with pytest.raises(DataError, match="Rename it"):
        record([episode])


def test_a_newer_format_asks_for_an_upgrade():
    path = record(episodes_in()).files[0]
    pq.write_table(pq.read_table(path).replace_schema_metadata({"rlpolicy": json.dumps({"version": 2})}), path)
    with pytest.raises(DataError, match=r"version 2.*Upgrade"):
        read_episodes("out")


def test_a_stored_recording_of_version_1_opens():
    read = read_episodes(Path(__file__).parent / "stored" / "version_1.parquet")
    assert [(len(e), e.terminated, e.truncated) for e in read] == [(2, True, False), (1, False, True)]
    assert read[0].obs["x"].tolist() == [[0, 1], [2, 3]]
    assert read[0].final_obs["x"].tolist() == [4, 5]
    assert read[1].final_obs is None
    assert read.groups[""].returns.tolist() == [1.5, -2]
    assert read.origin.observation_space == spaces.Dict(x=spaces.Box(0, 9, (2,)))
    assert read.origin.action_space == spaces.Discrete(2, start=1)


def test_a_sequence_is_recorded_padded():
    space = narrowed(spaces.Dict(crowd=spaces.Sequence(VECTOR)), None, 2)
    padded = spaces.Dict(crowd=spaces.Dict(items=spaces.Box(-9, 9, (2, 3)), mask=spaces.MultiBinary(2)))
    record(episodes_in(padded), "out", space, CHOICE)
    record(episodes_in(padded), "out", space, CHOICE)
    read = read_episodes("out")
    assert summary(read) == 2 * summary(episodes_in(padded))
    assert read.origin.observation_space["crowd"].max_length == 2
