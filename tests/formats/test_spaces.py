import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.errors import DataError
from rlpolicy.formats.episodes import Episode, Episodes, Origin
from rlpolicy.formats.spaces import Ranges, infer_action_units


def episodes(actions, **columns):
    zeros = np.zeros(len(actions))
    return Episodes.from_list([Episode({"obs": zeros, "actions": np.array(actions), "rewards": zeros} | columns)])


@pytest.mark.parametrize(
    ("actions", "units", "space"),
    [
        ([0, 2], "environment", spaces.Discrete(3)),
        ([-1.0, 1.0], "environment", spaces.Discrete(3, start=-1)),
        ([1, 2], "policy", spaces.Discrete(3)),
        ([[0, 1], [2, 4]], "environment", spaces.MultiDiscrete([3, 4], start=[0, 1])),
        ([[0.5, 1], [2, 4]], "environment", spaces.Box(np.float32([0.5, 1]), np.float32([2, 4]))),
        ([[-1.0], [3.0]], "policy", spaces.Box(-1, 1, (1,))),
        ([100, 9900], "environment", spaces.Box(100, 9900, ())),
    ],
)
def test_the_action_space_follows_from_the_values_in_all_parts(actions, units, space):
    assert Ranges.of(episodes(actions)).spaces(units)[1] == space
    assert Ranges.of(episodes(actions[:1])).merge(Ranges.of(episodes(actions[1:]))).spaces(units)[1] == space


def test_a_mask_tells_of_actions_never_taken():
    assert Ranges.of(episodes([1], invalid_action_mask=np.ones((1, 4), bool))).spaces()[1] == spaces.Discrete(4)


def test_observations_are_unbounded_unless_they_are_images():
    obs = {"frame": np.zeros((1, 4, 4, 3), np.uint8), "rest": (np.zeros((1, 2), int),)}
    assert Ranges.of(episodes([0], obs=obs)).spaces()[0] == spaces.Dict(
        frame=spaces.Box(0, 255, (4, 4, 3), np.uint8), rest=spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,))])
    )


DRAWN, EVEN = np.random.default_rng(0).normal(size=(1000, 1)), np.linspace(-1, 1, 1000)[:, None]
TORQUE, PRICE = spaces.Box(-2, 2, (1,)), spaces.Box(10, 50, (1,))


@pytest.mark.parametrize(
    ("actions", "space", "usual", "units"),
    [
        (DRAWN, TORQUE, "policy", "policy"),  # too many lie past the bounds
        (DRAWN, PRICE, "policy", "policy"),
        (np.tanh(2 * DRAWN), TORQUE, "policy", "policy"),
        (2 * EVEN, TORQUE, "policy", "environment"),
        (30 + DRAWN, PRICE, "policy", "environment"),
        (0.8 + DRAWN / 20, TORQUE, "policy", None),
        (DRAWN, spaces.Box(-10, 10, (1,)), "policy", None),
        (100 + DRAWN, PRICE, "policy", None),
        (0.8 + DRAWN / 20, spaces.Box(-1, 1, (1,)), "policy", "policy"),  # both mean the same
        (EVEN / 2, TORQUE, "environment", "environment"),
        (1.5 * DRAWN, TORQUE, "environment", "environment"),  # logged before they were clipped
        (DRAWN, PRICE, "environment", None),
        (90 * EVEN, TORQUE, "environment", None),
        (EVEN / 2, None, "policy", "policy"),
        (2 * EVEN, None, "policy", "environment"),
        (DRAWN, None, "policy", None),
    ],
    ids=range(16),
)
def test_the_values_and_the_space_settle_the_units_or_the_user_must(actions, space, usual, units):
    if units is None:
        with pytest.raises(DataError, match=r'action_units="environment".*action_units="policy"'):
            infer_action_units(actions, space, Origin("any", usual))
    else:
        assert infer_action_units(actions, space, Origin("any", usual)) == units
    assert infer_action_units(actions, space, Origin("any", usual, states_units=True)) == usual


def test_actions_that_end_at_one_in_a_wider_space_do_not_tell_their_units():
    scaled, torque = np.tanh(np.random.default_rng(0).normal(0, 2, (500, 1))), gym.spaces.Box(-2, 2, (1,))
    with pytest.raises(rp.DataError, match="action_units"):
        infer_action_units(scaled, torque, Origin("npz", "environment"))
    assert infer_action_units(2 * scaled, torque, Origin("npz", "environment")) == "environment"
