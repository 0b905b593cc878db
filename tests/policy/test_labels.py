"""A policy that learned from text categories takes and returns that text."""

import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlpolicy as rp
from rlpolicy.spaces.choose import codec_for
from rlpolicy.spaces.labels import numbered
from tests.logs import train, write
from tests.toys import SILENT

REGIONS, OFFERS = ["north", "south", "east"], ["wait", "push", "never"]
CATEGORIES = {"region": REGIONS, "offer": OFFERS, "member": ["no", "yes"], "size": [2, 0, 5]}


def trained(policy=None, env=None, **schema):
    row = {"price": 0.5, "member": "no", "reward": 0, "terminated": True}
    rows = [row | {"episode": n, "region": REGIONS[n], "offer": OFFERS[n], "size": [2, 0, 5][n]} for n in range(3)]
    policy = policy or rp.BC()
    train(
        policy, write(rows), 1, env=env, schema={"obs": "region", "actions": "offer", "categories": CATEGORIES} | schema
    )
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


def test_the_text_is_part_of_the_state():
    policy = trained()
    twin = rp.BC(observation_space=policy.observation_space, action_space=policy.action_space)
    twin.set_state(policy.get_state())
    assert twin.compute_single_action("east")[0] in OFFERS


def test_an_action_may_hold_text_and_a_number():
    offer, price = trained(actions=["offer", "price"]).compute_single_action("north")[0]
    assert (offer in OFFERS, price.shape) == (True, (1,))


def test_a_label_that_is_a_number_is_returned_as_one():
    action, _, extras = trained(actions="size").compute_single_action("north")
    assert json.dumps(action.tolist()) == "205"[extras["normalized_actions"]]


def test_a_truth_value_is_no_index():
    with pytest.raises(rp.EnvError, match="obs is True, which is none of its categories"):
        trained(obs="member").compute_single_action(True)


def test_a_number_is_no_index_among_truth_values():
    codec, labels = codec_for(gym.spaces.Discrete(2), "obs"), {"obs": [[True, False]]}
    assert numbered(codec, [True, 1, 1.0, False, 0], labels, True) == [0, 0, 0, 1, 1]


def test_a_table_is_read_by_its_rows():
    class Frame:
        """Like that of pandas, it iterates over its columns' names."""

        def __array__(self, dtype=None, copy=None):
            return np.array([[0.5, "east"]], object)

        def __iter__(self):
            return iter(["price", "region"])

    policy = trained(obs=["price", "region"])
    found, expected = (policy.compute_actions(obs)[2]["action_dist_inputs"] for obs in (Frame(), [[0.5, "east"]]))
    assert (found == expected).all()


class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return 2, {}

    def step(self, action):
        return 2, 0.0, True, False, {}


@pytest.mark.parametrize("how", ["beside", "after"])
def test_with_an_environment_the_labels_are_kept_and_served_on_request(how):
    trained(env=Shop if how == "beside" else None).save("a.ckpt")
    if how == "after":
        trainer, data = rp.Trainer(8, strategy="stock", **SILENT), rp.RolloutDataModule(Shop, 1, 8, epochs=1)
        trainer.fit(rp.PPO(), datamodule=data, init_from="a.ckpt")
        trainer.save_checkpoint("a.ckpt")
    policy = rp.load("a.ckpt")
    index = policy.compute_single_action(2, explore=False)[0]
    assert Shop.action_space.contains(index)
    with pytest.raises(rp.EnvError, match=r"set policy\.serves_labels = True"):
        policy.compute_single_action("east")
    policy.serves_labels = True
    policy.save("b.ckpt")
    assert rp.load("b.ckpt").compute_single_action("east", explore=False)[0] == OFFERS[index]


def test_a_later_log_with_fewer_categories_loses_none():
    policy, row = trained(), {"region": "north", "offer": "wait", "reward": 0}
    schema = {"obs": "region", "actions": "offer", "dones": True}
    train(policy, write([row]), 2, schema=schema | {"categories": {"region": ["north"], "offer": ["wait"]}})
    assert policy.labels == {"obs": [REGIONS], "actions": [OFFERS]}


@pytest.mark.slow
def test_an_export_lists_the_categories():
    path = trained(obs={"to": "region", "at": ["price", "member"]}).export_model(".")
    with zipfile.ZipFile(path) as archive:
        about = json.loads(archive.read(next(name for name in archive.namelist() if name.endswith("/rlpolicy"))))
    assert about["categories"] == {"at": [None, ["no", "yes"]], "to": REGIONS, "actions": OFFERS}
    assert set(about["categories"]) == {*about["inputs"], *about["outputs"]}
