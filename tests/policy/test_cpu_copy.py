"""The copy that acts for a policy on a GPU. It can copy one on the CPU just as well."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.policy.numpy_backend import Backend

SPACES = {"observation_space": spaces.Box(-9, 9, (3,)), "action_space": spaces.Discrete(4)}


def backend_of(policy):
    """The backend that the policy would have on another device."""
    return Backend(policy.as_model(), torch.device("meta"))


def scramble(policy):
    with torch.no_grad():
        for tensor in [*policy.parameters(), policy.encoder.normalizer.mean, policy.reward_scale.scale]:
            tensor.normal_(std=0.3)


def test_its_numpy_functions_take_up_new_weights_when_they_are_pulled():
    policy, obs = rp.PPO(**SPACES), torch.randn(5, 3)
    host = backend_of(policy)
    before = host.outputs(obs.numpy())
    scramble(policy)
    np.testing.assert_array_equal(host.outputs(obs.numpy()), before)
    host.cpu_copy.pull()
    np.testing.assert_allclose(host.outputs(obs.numpy()), policy(obs).detach(), atol=1e-5)
    np.testing.assert_allclose(host.value(obs.numpy())[:, 0], policy.value(obs).detach(), atol=1e-5)


def test_its_numpy_form_of_categories_is_right_from_the_first():
    policy = rp.PPO(observation_space=spaces.MultiDiscrete([3, 4]), action_space=spaces.Discrete(2))
    obs = torch.tensor([[0, 3], [2, 1]])
    np.testing.assert_allclose(backend_of(policy).outputs(obs.numpy()), policy(obs).detach(), atol=1e-7)


def test_it_steps_a_memory_and_notices_a_replaced_layer():
    policy = rp.PPO(memory="gru", use_prev_action=True, **SPACES)
    inputs = {"obs": torch.randn(2, 3), "state_in": torch.randn(2, 64), "prev_actions": torch.tensor([[1.0], [3.0]])}
    first = policy.acting_backend()
    assert policy.acting_backend() is first
    policy.actor[-1] = torch.nn.Linear(64, 4)
    scramble(policy)
    assert policy.acting_backend() is not first
    torch.testing.assert_close(backend_of(policy).cpu_copy.model.step(inputs), policy.acting_step(inputs))


class Doubled(rp.PPO):
    def features(self, obs, **context):
        return super().features(2 * obs, **context)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Doubled(**SPACES),
        lambda: rp.PPO(encoder=torch.nn.Sequential(torch.nn.Dropout()), **SPACES),
        lambda: rp.PPO(hidden_sizes=[1024, 1024], **SPACES),
    ],
)
def test_there_is_none_of_a_large_or_unknown_network(make):
    assert backend_of(make()).cpu_copy is None


def test_many_rows_are_left_to_the_gpu_and_a_copy_of_the_policy_has_its_own():
    policy = rp.PPO(**SPACES)
    host = backend_of(policy)
    assert [host.cpu_copy.suits(np.zeros((rows, 3))) for rows in (64, 10_000)] == [True, False]
    own = policy.acting_backend()
    for other in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        assert other.acting_backend().model.actor is other.actor is not own.model.actor
