"""Other ways to mark episodes, whole buffers, partitions and copies: each is read rightly, or refused."""

import shutil
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pytest

import rlpolicy as rp
from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.episodes import Origin
from rlpolicy.formats.reading import Recording, assemble, read_episodes
from rlpolicy.formats.spaces import infer_action_units
from tests.formats import writers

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
        return sorted((e.eps_id, e.start, e.terminated, e.truncated, e.rewards.tolist()) for e in episodes)

    recording = Recording(path, schema, **options)
    parts = [assemble(shard.rows(), recording.origin.copy()) for shard in recording.shards(recording.size // 3 + 1)]
    whole = recording.read()
    assert facts(e for part in parts for group in part.values() for e in group) == facts(whole)
    return whole


def ends(episodes):
    return " ".join(f"{len(e)}{'T' if e.terminated else 'L' if e.truncated else '?'}" for e in episodes)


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
    for others in ({}, {"dones": at_end}, {"dones": anywhere, "next_obs": obs[:, 1:]}):
        with pytest.raises(DataError, match="one step a row"):
            read(saved(**arrays, **others))
    frame(episode=range(20), obs=obs, actions=actions, reward=np.ones(20)).to_json("log.json", orient="records")
    with pytest.raises(DataError, match=r'may be 6 steps.*\{"dones": true\}'):
        read("log.json")
    assert len(read("log.json", {"dones": True})) == 20


def test_one_episodes_group_is_not_taken_for_the_whole_file():
    with h5py.File("log.h5", "w") as file:
        file.update({f"data/demo_{n}/{name}": array for n in range(2) for name, array in steps().items()})
    with pytest.raises(DataError, match="a group for each episode"):
        read("log.h5", {name: f"data/demo_0/{name}" for name in steps()})


@pytest.mark.parametrize("columns", [["agent_id"], ["terminated", "agent_id"], ["action", "episode"], ["t"]])
def test_partitions_are_columns(columns):
    rows = np.arange(12)
    table = frame(episode=rows // 6, t=rows % 6 // 2, agent_id=["a b", "c"] * 6, obs=rows, reward=rows)
    table = table.assign(action=rows % 3, terminated=rows % 6 > 3)
    table.to_parquet("flat.parquet")
    table.to_parquet("done=7/logs", partition_cols=columns)
    flat, split = (
        sorted((e.eps_id, e.agent_id, e.terminated, e.rewards.tolist(), e.actions.tolist()) for e in read(path))
        for path in ("flat.parquet", "done=7/logs")
    )
    assert split == flat


def test_partitions_that_lose_the_order_of_steps_are_refused_and_those_of_text_files_are_read():
    table = frame(**steps(), episode=np.cumsum(T == 0), done=LAST)
    table.to_parquet("split", partition_cols=["actions"])
    with pytest.raises(DataError, match="partitioned by 'actions', so the order of its steps is lost"):
        read("split")
    for agent in "ab":
        Path(f"logs/agent_id={agent}/step=100").mkdir(parents=True)
        table.to_csv(f"logs/agent_id={agent}/step=100/part.csv")
    assert {name: ends(group) for name, group in read("logs").groups.items()} == dict.fromkeys("ab", "4T 2T 6T 3T")


def coin_flips(episodes, seed):
    """Two-step episodes, of which there are four kinds."""
    rows = np.arange(2 * episodes)
    flips = np.random.default_rng(seed).integers(2, size=len(rows))
    return frame(episode=rows // 2, obs=rows % 2 / 4, action=flips, reward=flips, done=rows % 2)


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


def test_actions_that_end_at_one_in_a_wider_space_do_not_tell_their_units():
    scaled, torque = np.tanh(np.random.default_rng(0).normal(0, 2, (500, 1))), gym.spaces.Box(-2, 2, (1,))
    with pytest.raises(rp.DataError, match="action_units"):
        infer_action_units(scaled, torque, Origin("npz", "environment"))
    assert infer_action_units(2 * scaled, torque, Origin("npz", "environment")) == "environment"


def test_a_folder_named_after_a_setting_is_no_end_flag():
    Path("logs/timeout=30").mkdir(parents=True)
    Path("logs/timeout=30/log.csv").write_text("obs,action,reward,terminated\n1,0,1,0\n2,0,1,1\n")
    assert ends(read("logs")) == "2T"
