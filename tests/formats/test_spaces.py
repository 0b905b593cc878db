import numpy as np
import pytest
from gymnasium import spaces

from rlpolicy.formats.episodes import Episode, Episodes
from rlpolicy.formats.spaces import Ranges, action_units_warning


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


def test_actions_in_other_units_get_a_warning_that_names_the_option():
    rng, torque, price = np.random.default_rng(0), spaces.Box(-2, 2, (1,)), spaces.Box(10, 50, (1,))
    drawn, applied = rng.normal(size=(1000, 1)), rng.uniform(-2, 2, (1000, 1))
    assert action_units_warning(drawn, torque, "policy") is None
    assert action_units_warning(applied, torque, "environment") is None
    assert 'action_units="environment"' in action_units_warning(applied, torque, "policy")
    assert 'action_units="environment"' in action_units_warning(drawn + 30, price, "policy")
    assert 'action_units="policy"' in action_units_warning(drawn, price, "environment")
