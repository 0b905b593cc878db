"""What takes the whole dataset to tell: where episodes end, time limits, and copies."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from rlpolicy.formats import blocks
from rlpolicy.formats.reading import Recording, read_episodes
from tests.formats import writers
from tests.formats.layouts import FALLS, LAST, T, ends, frame, read, saved, steps


@pytest.mark.slow
@pytest.mark.parametrize("block_bytes", [1, 10**6])
@pytest.mark.parametrize(
    ("marks", "schema", "wanted"),
    [
        ({"episode_starts": T == 0}, None, "4T 2T 6T 3?"),
        ({"new": T == 0}, {"episode_starts": "new"}, "4T 2T 6T 3?"),
        ({"is_first": T == 0, "is_terminal": FALLS}, None, "4L 2T 6L 3T"),
        ({"is_first": T == 0, "is_last": LAST, "is_terminal": FALLS}, None, "4L 2T 6L 3T"),
        ({"episode_terminals": LAST, "terminals": FALLS}, None, "4L 2T 6L 3T"),
        ({"is_first": T == 1, "episode": np.cumsum(T == 0), "done": LAST}, None, "4T 2T 6T 3T"),
        ({"episode_end": T + 7, "terminated": FALLS, "truncated": LAST & ~FALLS}, None, "4L 2T 6L 3T"),
        ({"not_done": 1.0 - LAST}, None, "4T 2T 6T 3T"),
        ({"masks": ~FALLS, "dones_float": LAST}, {"not_dones": "masks"}, "4L 2T 6L 3T"),
        ({"is_first": T == 1, "done": LAST}, {"episode_starts": None}, "4T 2T 6T 3T"),
    ],
)
def test_start_flags_and_inverted_flags_mark_episodes(marks, schema, wanted, block_bytes, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    assert ends(read(saved(**steps(), **marks), schema)) == wanted


def test_a_broken_row_does_not_pass_for_an_inverted_flag():
    Path("log.csv").write_text("obs,action,reward,not_done\n1,0,1,1\n2,0\n3,0,1,\n4,0,1,0\n")
    assert [(e.start, len(e), e.terminated) for e in read("log.csv", skip_bad_rows=True)] == [
        (0, 1, False),
        (2, 2, True),
    ]


def test_an_episode_whose_start_is_missing_is_not_whole():
    def whole(path):
        return read(path).groups[""].are_whole.tolist()

    def without_the_first_row(**marks):
        return saved(**{name: column[1:] for name, column in (steps() | {"done": LAST} | marks).items()})

    for marks in ({"is_first": T == 0}, {"t": T}, {"t": T + 1}):
        assert whole(without_the_first_row(**marks)) == [False, True, True, True]
    assert whole(saved(**steps(), done=LAST, t=np.arange(15))) == [True] * 4  # `t` counts the steps of the run
    obs = np.arange(15.0) + (np.arange(15) > 7)
    assert whole(saved(**steps() | {"obs": obs}, new_obs=obs + 1, done=LAST)) == [True, True, False, False, True]
    Path("logs").mkdir()
    for name, rows in (("1", slice(8)), ("2", slice(8, None))):
        frame(**steps(), done=LAST)[rows].to_csv(f"logs/{name}.csv")
    assert whole("logs") == [True, True, False, False, True]


@pytest.mark.parametrize(
    ("lengths", "last_reward", "wanted", "is_open"),
    [
        ([5, 5, 5], 9, "5T 5T 5T", False),  # the task pays for its last step, so it ends there
        ([5, 2, 5, 5], 1, "5L 2T 5L 5L", False),
        ([5, 2, 3, 5, 5], 9, "5L 2T 3T 5L 5L", True),
        ([5, 5, 5], None, "5L 5L 5L", True),
    ],
)
def test_the_rewards_say_what_ends_of_one_length_are_or_it_stays_open(lengths, last_reward, wanted, is_open):
    done = np.concatenate([np.arange(length) == length - 1 for length in lengths])
    rewards = {} if last_reward is None else {"rewards": np.where(done, last_reward, 1)}
    found = read(path := saved(**steps(len(done)) | rewards, done=done))
    assert (ends(found), 'dones="time_limit"' in found.origin.open_question) == (wanted, is_open)
    told = read(path, dones="time_limit")
    assert (ends(told), told.origin.open_question) == (wanted.replace("5T", "5L"), "")


def test_the_environments_time_limit_tells_even_one_end_from_a_terminal_one():
    recording = Recording(saved(**steps(), done=LAST))
    recording.origin.max_episode_steps = 6
    assert ends(recording.read()) == "4T 2T 6L 3T"


def test_the_option_dones_speaks_of_last_rows_where_no_flag_does():
    ids = np.cumsum(T == 0)
    assert ends(read(saved(**steps(), episode=ids))) == "4? 2? 6? 3?"
    assert ends(read("log.npz", dones="terminated")) == "4T 2T 6T 3T"
    assert ends(read(saved(**steps(), episode=ids, terminals=FALLS), dones="truncated")) == "4L 2T 6L 3T"
    assert ends(read(saved(**steps(), episode=ids, done=FALLS), dones="truncated")) == "4? 2L 6? 3L"
    lost = steps() | {"rewards": np.where(np.arange(15) == 3, np.nan, 1)}
    assert ends(read(saved(**lost, episode=ids), dones="terminated", skip_bad_rows=True)) == "3? 2T 6T 3T"


def coin_flips(episodes, seed):
    """Two-step episodes, of which there are four kinds."""
    rows = np.arange(2 * episodes)
    flips = np.random.default_rng(seed).integers(2, size=len(rows))
    return frame(episode=rows // 2, obs=rows % 2 / 4, action=flips, reward=flips, done=rows % 2)


@pytest.mark.slow
@pytest.mark.parametrize("ids", [[], ["episode"]])
def test_a_copy_is_read_once_but_episodes_that_recur_by_chance_all_count(ids):
    Path("logs").mkdir()
    coin_flips(40, 0).drop(columns=ids).to_csv("logs/1.csv")
    coin_flips(40, 1).drop(columns=ids).to_csv("logs/2.csv")
    for seed in range(12):
        coin_flips(1, seed).drop(columns=ids).to_csv(f"logs/3-{seed}.csv")
    assert len(read("logs")) == 92
    shutil.copy("logs/1.csv", "logs/1 (1).csv")
    coin_flips(50, 1).drop(columns=ids).to_parquet("logs/4.parquet")  # a later export of the second
    found = read("logs")
    assert len(found) == 102
    assert any(note.startswith("Dropped 160 rows of episodes that are copies") for note in found.origin.notes)


def test_exports_that_overlap_and_copies_of_long_episodes_or_of_datasets_are_read_once():
    rows = np.arange(30)
    table = frame(**steps(30), episode=rows // 3, done=rows % 3 == 2)
    for folder, parts in (("overlap", (table[:21], table[12:])), ("long", [frame(**steps(100))] * 2)):
        Path(folder).mkdir()
        parts[0].to_csv(f"{folder}/1.csv")
        parts[1].to_parquet(f"{folder}/2.parquet")
    assert (read("overlap").steps, read("long").steps) == (30, 100)
    shutil.copytree(writers.written(writers.minari_hdf5, writers.sample()), "again")
    assert len(read_episodes(["data", "again"])) == 6
