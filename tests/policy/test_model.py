"""The `Model` and `Actor` contracts, with no environment and no Trainer."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.policy.model import target_model

SPACES = {"observation_space": spaces.Box(-9, 9, (2,)), "action_space": spaces.Discrete(3)}
OBS = np.ones((2, 2), np.float32)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def prefer(networks, action):
    networks.actor[-1].weight.zero_()
    networks.actor[-1].bias.copy_(torch.eye(3)[action])


def greedy(actor):
    return actor.act(OBS, None, None, None)["actions"].tolist()


@pytest.mark.parametrize("activation", ["tanh", "silu"], ids=["numpy", "torch"])
def test_an_actor_plays_a_copy_of_the_model_until_it_syncs_with_the_policy_again(activation):
    policy = rp.PPO(activation=activation, **SPACES)
    prefer(policy, 1)
    frozen, actor = copy.deepcopy(policy.as_model()), policy.new_actor(explore=False)
    prefer(policy, 2)
    actor.sync(frozen)
    assert actor.uses_numpy == (activation == "tanh")
    assert greedy(actor) == [1, 1]
    actor.sync()
    assert greedy(actor) == [2, 2]


def test_the_model_is_a_view_that_adds_nothing_to_the_policys_weights():
    policy = rp.PPO(memory="gru", use_prev_action=True, **SPACES)
    keys = list(policy.state_dict())
    model = policy.acting_backend().model
    assert (model.encoder, model.memory, model.actor) == (policy.encoder, policy.memory, policy.actor)
    assert list(policy.state_dict()) == keys


def test_a_target_model_moves_a_share_of_the_way():
    policy = rp.PPO(**SPACES)
    prefer(policy, 0)
    target = target_model(policy)
    prefer(policy, 2)
    target.polyak_update(policy, tau=0.25)
    assert target.step({"obs": torch.ones(1, 2)})[0].tolist() == [[0.75, 0, 0.25]]


def test_reset_starts_new_episodes_in_the_marked_rows_alone():
    policy = rp.PPO(memory="lstm", use_prev_action=True, use_prev_reward=True, frame_stack=2, **SPACES)
    actor = policy.new_actor(explore=False)
    first = actor.act(OBS, None, None, None)["new_state_in"]
    actor.observe(np.full(2, 5.0), np.zeros(2, bool))
    actor.reset(np.array([True, False]))
    step = actor.act(OBS, None, None, None)
    assert step["resets"].tolist() == [True, False]
    assert step["prev_rewards"].tolist() == [0, 5]
    np.testing.assert_array_equal(step["new_state_in"][0], first[0])
    assert not np.allclose(step["new_state_in"][1], first[1])


def test_a_new_actor_goes_on_from_anothers_state_dict():
    policy = rp.PPO(memory="gru", use_prev_reward=True, **SPACES)
    old, new = policy.new_actor(explore=False), policy.new_actor(explore=False)
    old.act(OBS, None, None, None)
    old.observe(np.array([1.0, 2.0]), np.array([False, True]))
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    np.testing.assert_equal(new.act(OBS, None, None, None), old.act(OBS, None, None, None))


def test_a_hook_on_every_module_is_obeyed_even_if_it_comes_after_the_first_action():
    policy = rp.PPO(**SPACES)
    prefer(policy, 0)
    assert policy.compute_single_action(OBS[0], explore=False)[0] == 0
    handle = torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: output.flip(-1) if module is policy.actor else None
    )
    try:
        assert policy.compute_single_action(OBS[0], explore=False)[0] == 2
    finally:
        handle.remove()
