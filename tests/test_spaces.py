import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Text
from hypothesis import given
from hypothesis import strategies as st

import rlpolicy as rp
from rlpolicy.spaces.choose import codec_for, space_from
from tests.toys import Strict, fit

inf = np.inf
SPACES = [
    Discrete(3, start=-1),
    Discrete(1),
    Box(np.float32([0, -5]), np.float32([0.1, 100])),
    Box(0.1, 0.7, (2, 3), np.float64),
    Box(-1, 1, (), np.float32),
    Box(0.1, 0.3, (2,), np.float16),
    Box(np.float32([-inf, 0, -inf]), np.float32([inf, inf, 2])),
    Box(-3, 4, (2,), np.int32),
    Box(-inf, inf, (1,), np.int64),
    Box(0, 1, (3,), np.bool_),
    Box(0, 255, (5, 5, 3), np.uint8),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
@given(st.floats(-1e6, 1e6, width=32))
def test_any_sample_becomes_a_member_of_the_space(space, value):
    codec = codec_for(space, "actions")
    size = codec.columns[0]
    sample = np.array([int(value) % size]) if size else np.full((1, len(codec.columns)), value, "f")
    assert space.contains(codec.decode(sample)[0, ...])


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_trains_acts_and_reloads_as_observation_and_action(space):
    policy = rp.PPO(hidden_sizes=[8])
    fit(policy, lambda: Strict(space, space), 2).save_checkpoint("a.ckpt")
    loaded, obs = rp.load("a.ckpt"), space.sample()
    assert loaded.observation_space == loaded.action_space == space
    action = loaded.compute_single_action(obs, explore=False)[0]
    np.testing.assert_array_equal(action, policy.compute_single_action(obs, explore=False)[0])
    assert space.contains(action)
    assert space_from(codec_for(space, "").describe()) == space


def test_bounded_actions_are_rescaled_and_unbounded_ones_are_not():
    largest = np.finfo(np.float32).max
    codec = codec_for(Box(np.float32([0, -inf, 1, -largest]), np.float32([10, inf, inf, largest])), "")
    actions = np.float32([[-1, -1, -1, -1], [0.5, 0.5, 0.5, 0.5], [7, 7, 7, 7]])
    assert codec.decode(actions).tolist() == [[0, -1, 1, -1], [7.5, 0.5, 1, 0.5], [10, 7, 7, 7]]


def test_integer_actions_are_rounded():
    assert codec_for(Box(0, 4, (3,), np.int64), "").decode(np.float32([[-0.3, 0.4, 0.9]])).tolist() == [[1, 3, 4]]


def test_stored_observations_count_from_zero_and_keep_only_images_as_bytes():
    assert codec_for(Discrete(3, start=-1), "").encode(-1).tolist() == [0]
    assert codec_for(Box(0, 1, (2,), np.float64), "").encode([0, 1]).dtype == np.float32
    assert codec_for(Box(0, 255, (4, 4, 3), np.uint8), "").encode(np.ones((4, 4, 3), np.uint8)).dtype == np.uint8


@pytest.mark.parametrize(
    ("space", "raw", "message"),
    [
        (Box(0, 1, (3,)), [0.5], r"shape \(1,\)"),
        (Box(0, 1, (1,)), {"a": 1}, "must be numbers"),
        (Box(0, 1, (2,)), [0, np.nan], "nan"),
        (Discrete(3, start=-1), 2, "is 2, outside"),
        (Discrete(3, start=-1), -2, "is -2, outside"),
        (Discrete(3), 1.5, "cannot"),
        (Box(0, 255, (2, 2, 1), np.uint8), np.full((2, 2, 1), 0.5), "cannot"),
    ],
)
def test_a_bad_observation_is_refused(space, raw, message):
    with pytest.raises(rp.RLPolicyError, match=message):
        codec_for(space, "").encode(raw)


def test_a_huge_finite_observation_is_not_taken_for_infinite():
    assert codec_for(Box(-inf, inf, (1,)), "").encode([2.0**100]).item() == 2.0**100


def test_other_spaces_are_refused_by_name():
    with pytest.raises(rp.ConfigError, match="actions is Text"):
        codec_for(Text(3), "actions")
