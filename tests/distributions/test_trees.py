import copy
import json
import math

import numpy as np
import pytest
import torch

import rlpolicy as rp
from rlpolicy.distributions.draws import tree_paths
from rlpolicy.distributions.trees import TreeCategorical
from rlpolicy.envs.harvest import Harvest
from tests.toys import collect

SIZES = [16, 16, 6, 5]
TREE = {3: {2: {4: {0: {}, 2: {}, 3: {}, 4: {}}}}, 2: {3: {4: {0: {}, 1: {}, 3: {}, 4: {}}}}}


def sample(tree=TREE, mode="conditional", allow_nop=True, draws=1, rows=400):
    family = TreeCategorical(SIZES, mode, allow_nop, draws, False)
    inputs = np.zeros((rows, family.input_size), np.float32)
    actions, masks = family.walk(inputs, family.noise((rows,), None), [tree] * rows)
    return actions, family.score(inputs, actions, masks)


@pytest.mark.parametrize(
    ("mode", "allow_nop", "count"),
    [("conditional", True, 8), ("conditional", False, 6), ("collapsed", True, 20), ("none", True, 7680)],
)
def test_each_mode_is_uniform_over_its_number_of_actions(mode, allow_nop, count):
    actions, logp = sample(mode=mode, allow_nop=allow_nop)
    assert logp == pytest.approx(-math.log(count), abs=1e-5)
    assert len(np.unique(actions, axis=0)) == count or count > len(actions)
    if mode == "conditional":
        assert all(last in TREE[x][y][kind] for x, y, kind, last in actions.tolist())


def test_nop_stays_where_it_is_the_only_choice():
    actions, logp = sample({1: {2: {3: {0: {}}}}}, allow_nop=False, rows=1)
    assert (actions.tolist(), logp.tolist()) == ([[1, 2, 3, 0]], [0])


def test_several_draws_use_each_unit_once_and_then_give_zeros():
    before = copy.deepcopy(TREE)
    actions, logp = sample(draws=3)
    assert all({tuple(row[:2]), tuple(row[4:6])} == {(3, 2), (2, 3)} for row in actions.tolist())
    assert not actions[:, 8:].any()
    assert logp == pytest.approx(math.log(1 / 8) + math.log(1 / 4), abs=1e-5)
    assert before == TREE


@pytest.mark.parametrize("tree", [None, {}])
def test_a_missing_tree_gives_the_zero_action_with_certainty(tree):
    actions, logp = sample(tree, rows=1)
    assert (actions.tolist(), logp.tolist()) == ([[0] * 4], [0])


def test_a_tree_may_come_through_json():
    tree = json.loads(json.dumps({3: {12: {}, 2: {}}, 10: {0: {}}}))
    assert tree_paths(tree, [16, 16]).tolist() == [[3, 12], [3, 2], [10, 0]]


@pytest.mark.parametrize(
    "tree", [{16: {0: {0: {0: {}}}}}, {"x": {0: {0: {0: {}}}}}, {0: {0: {0: {}}}}, {0: {0: {0: {0: {0: {}}}}}}, [1]]
)
def test_a_malformed_tree_is_refused(tree):
    with pytest.raises(rp.EnvError, match="4 deep"):
        tree_paths(tree, SIZES)


def test_autoregressive_draws_are_as_frequent_as_the_loss_takes_them_to_be():
    family = TreeCategorical([3], "none", True, 2, True)
    torch.nn.init.normal_(family.shift, std=0.4)
    inputs = np.zeros((40_000, family.input_size), np.float32)
    actions, masks = family.walk(inputs, family.noise((40_000,), None), [])
    pairs, first, counts = np.unique(actions, axis=0, return_index=True, return_counts=True)
    probabilities = np.exp(family.score(inputs, actions, masks))[first]
    assert probabilities == pytest.approx(counts / 40_000, abs=0.01)
    assert np.ptp(probabilities[pairs[:, 1] == 0]) > 0.05


@pytest.mark.parametrize(
    ("options", "valid"), [({}, True), ({"actions_per_step": 3}, True), ({"action_tree": "collapsed"}, False)]
)
def test_only_conditional_draws_are_always_valid_in_the_grid_game(options, valid):
    invalid = []

    class Counting(Harvest):
        def step(self, action):
            result = super().step(action)
            invalid.append(result[-1]["invalid_actions"])
            return result

    collect(Counting, 100, policy=rp.PPO(**options), num_envs=2)
    assert (sum(invalid) == 0) == valid


def test_trains_on_real_griddly():
    pytest.importorskip("griddly")
    rollout, _ = collect("rlpolicy.envs.griddly:Griddly", 20, num_envs=2)
    assert not rollout["invalid_action_mask"].all()
