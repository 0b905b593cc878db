"""A policy that learned from text categories takes and returns that text."""

import json
import zipfile

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from tests.logs import train, write

REGIONS, OFFERS = ["north", "south", "east"], ["wait", "push", "never"]
CATEGORIES = {"region": REGIONS, "offer": OFFERS, "member": ["no", "yes"], "size": [2, 0, 5]}


def trained(policy=None, **schema):
    row = {"price": 0.5, "member": "no", "reward": 0, "terminated": True}
    rows = [row | {"episode": n, "region": REGIONS[n], "offer": OFFERS[n], "size": [2, 0, 5][n]} for n in range(3)]
    policy = policy or rp.BC()
    train(policy, write(rows), 1, schema={"obs": "region", "actions": "offer", "categories": CATEGORIES} | schema)
    return policy


@pytest.mark.parametrize(
    ("obs", "text", "numbers"),
    [
        ("region", "east", 2),
        (["region", "member"], ["south", "yes"], [1, 1]),
        (["price", "member"], [0.5, "yes"], [0.5, 1]),
        (["price", "region"], [0.5, "east"], ([0.5], 2)),
        (["price", "region"], [[0.5], "east"], ([0.5], 2)),
        ({"to": "region", "at": ["price"]}, {"to": "south", "at": [1]}, {"to": 1, "at": [1]}),
    ],
)
def test_text_means_what_its_index_does(obs, text, numbers):
    policy = trained(obs=obs)
    action, _, extras = policy.compute_single_action(text, explore=False)
    assert action == OFFERS[extras["normalized_actions"]]
    expected = policy.compute_single_action(numbers)[2]["action_dist_inputs"]
    assert (extras["action_dist_inputs"] == expected).all()
    actions, _, extras = policy.compute_actions([text, numbers])
    np.testing.assert_allclose(extras["action_dist_inputs"], [expected] * 2, atol=1e-6)
    np.testing.assert_allclose(policy.compute_log_likelihoods(actions, [text] * 2), extras["action_logp"], atol=1e-6)


def test_a_label_that_is_a_number_is_never_taken_for_an_index():
    policy = trained(obs="size")
    outputs = policy.compute_actions([2, "0", 5.0])[2]["action_dist_inputs"]
    np.testing.assert_allclose(outputs, policy(torch.arange(3)).detach(), atol=1e-6)
    with pytest.raises(rp.EnvError, match="obs is 1, which is none of its categories: 2, 0, 5"):
        policy.compute_single_action(1)


def test_the_text_survives_a_checkpoint_and_serves_as_the_previous_action():
    trained(rp.BC(use_prev_action=True)).save("a.ckpt")
    policy = rp.load("a.ckpt")
    state = policy.get_initial_state()
    by_text, by_index = (policy.compute_single_action("north", state, previous) for previous in ("never", 2))
    assert by_text[0] in OFFERS
    assert (by_text[2]["action_dist_inputs"] == by_index[2]["action_dist_inputs"]).all()
    with pytest.raises(rp.EnvError, match="obs is 'west', which is none of its categories: north, south, east"):
        policy.compute_single_action("west")


def test_an_action_may_hold_text_and_a_number():
    offer, price = trained(actions=["offer", "price"]).compute_single_action("north")[0]
    assert (offer in OFFERS, price.shape) == (True, (1,))


def test_a_policy_that_goes_on_in_an_environment_returns_its_actions():
    trained().save("a.ckpt")
    rp.warm_start(policy := rp.PPO(), "a.ckpt")
    assert spaces.Discrete(3).contains(policy.compute_single_action(0)[0])


@pytest.mark.slow
def test_an_export_lists_the_categories():
    path = trained(obs={"to": "region", "at": ["price", "member"]}).export_model(".")
    with zipfile.ZipFile(path) as archive:
        about = json.loads(archive.read(next(name for name in archive.namelist() if name.endswith("/rlpolicy"))))
    assert about["categories"] == {"at": [None, ["no", "yes"]], "to": REGIONS, "actions": OFFERS}
    assert set(about["categories"]) == {*about["inputs"], *about["outputs"]}
