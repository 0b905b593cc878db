"""Episodes with a row for each observation, as RLDS and Dreamer store them."""

from pathlib import Path

import numpy as np
import pytest

from rlpolicy.errors import ConfigError, DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.schema import align_schema, merge_schemas
from tests.formats.layouts import ends, frame, read, saved

# Two episodes: observations 1 to 4 with a terminal last one, and 5 to 7 cut off.
ROWS = {
    "observation": np.arange(1.0, 8),
    "is_first": np.array([1, 0, 0, 0, 1, 0, 0], bool),
    "is_last": np.array([0, 0, 0, 1, 0, 0, 1], bool),
    "is_terminal": np.array([0, 0, 0, 1, 0, 0, 0], bool),
}
ACTIONS, REWARDS = np.array([0.1, 0.2, 0.3, 0.5, 0.6]), np.array([10.0, 20, 30, 50, 60])


def padded(padding, actions=ACTIONS, rewards=REWARDS, filler=0):
    first, last = [0, 3], [3, 5]
    return ROWS | {
        "action": np.insert(actions, first if padding == "first" else last, filler),
        "reward": np.insert(rewards, last if padding == "last" else first, filler),
    }


def assert_steps(found, actions=ACTIONS, rewards=REWARDS):
    assert ends(found) == "3T 2L"
    assert [(e.start, e.obs.tolist(), e.final_obs) for e in found] == [(0, [1, 2, 3], 4), (0, [5, 6], 7)]
    assert found.groups[""].columns["actions"].tolist() == actions.tolist()
    assert found.groups[""].columns["rewards"].tolist() == rewards.tolist()


@pytest.mark.parametrize("padding", ["last", "first", "both"])
@pytest.mark.parametrize("block_bytes", [1, 10**6])
def test_zeros_that_no_step_has_settle_the_padding(padding, block_bytes, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    assert_steps(read(saved(**padded(padding))))


@pytest.mark.parametrize("padding", ["last", "first", "both"])
def test_rewards_settle_it_for_discrete_actions_in_a_file_for_each_episode(padding):
    Path("logs").mkdir()
    actions = np.array([1, 0, 1, 1, 1])
    for number, rows in enumerate((slice(4), slice(4, None))):
        np.savez(f"logs/{number}.npz", **{name: column[rows] for name, column in padded(padding, actions).items()})
    assert_steps(read("logs"), actions)


@pytest.mark.parametrize("padding", ["last", "first", "both"])
def test_zeros_that_may_be_real_need_the_option(padding):
    actions, rewards = np.array([1, 0, 1, 1, 1]), np.array([0.0, 0, 1, 0, 0])
    path = saved(**padded(padding, actions, rewards))
    with pytest.raises(DataError, match=f'{{"padding": "{padding}"}} if .*"none"'):
        read(path)
    assert_steps(read(path, {"padding": padding}), actions, rewards)
    assert ends(read(path, {"padding": "none"})) == "4T 3L"


@pytest.mark.parametrize("column", ["action", "reward"])
def test_a_last_value_that_looks_real_is_not_taken_on_trust(column):
    with pytest.raises(DataError, match='"padding": "last"'):
        read(saved(**padded("last") | {column: np.ones(7)}))


def test_a_file_with_a_discount_and_no_flags_is_one_episode():
    path = saved(observation=[1.0, 2, 3], action=[0, 0.1, 0.2], reward=[0.0, 0, 5], discount=[1.0, 1, 0])
    [found] = read(path, dones="terminated")
    assert (found.obs.tolist(), found.actions.tolist(), found.rewards.tolist()) == ([1, 2], [0.1, 0.2], [0, 5])
    assert (found.final_obs, found.terminated, found.columns["discount"].tolist()) == (3, True, [1, 0])


def test_an_empty_first_action_is_padding_if_the_schema_says_so():
    frame(**padded("first", filler=np.nan)).to_csv("log.csv", index=False)
    with pytest.raises(DataError, match=r'line 2: its action is empty.*{"padding": "first"}'):
        read("log.csv")
    assert_steps(read("log.csv", {"padding": "first"}))
    assert_steps(read("log.csv", {"padding": "first", "episode_starts": None}))


def test_no_action_moves_across_a_skipped_row():
    rows = {"observation": [1, 2, np.nan, 4, 5], "action": [0, 0.1, 0.2, 0.3, 0.4], "reward": [0, 1, 2, 3, 4]}
    found = read(saved(**rows), {"padding": "first"}, skip_bad_rows=True)
    assert [(e.start, e.obs.tolist(), e.actions.tolist()) for e in found] == [(0, [1], [0.1]), (3, [4], [0.4])]


def test_the_padding_of_one_file_is_not_applied_to_another():
    np.savez("steps.npz", obs=[1.0, 2], action=[0.1, 0.2], reward=[1, 2], done=[0, 1])
    with pytest.raises(DataError, match=r"In log\.npz, .* But in steps\.npz every row is a step"):
        read([saved(**padded("first")), "steps.npz"])


def test_a_time_limit_counts_steps_and_not_the_padding():
    t = np.tile(np.arange(7), 3)
    path = saved(observation=np.arange(21.0), action=(t < 6) * 0.5, reward=(t < 6) * 1.0, is_last=t == 6)
    assert "greatest length, 6 steps" in read(path).origin.open_question
    assert ends(read(path, dones="time_limit")) == "6L 6L 6L"


def test_a_policy_remembers_the_padding():
    assert merge_schemas({"padding": "first"}, None)["padding"] == "first"
    assert align_schema({"obs": ["a", "b"], "padding": "last"}, {"obs": ["b", "a"]})["padding"] == "last"
    with pytest.raises(ConfigError, match="padding must be one of none, last, first, both"):
        read(saved(**padded("last")), {"padding": True})
