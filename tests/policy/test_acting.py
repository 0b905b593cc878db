import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import rlpolicy as rp
from tests.toys import Strict, fit

OBS = np.float32([0.3, -2, 40])


def small(cls=rp.PPO, **kwargs):
    return cls(observation_space=Box(-99, 99, (3,)), action_space=Discrete(2), **kwargs)


def inputs_of(policy):
    return policy.compute_single_action(OBS)[2]["action_dist_inputs"]


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["tanh", "relu", "silu"])
@pytest.mark.parametrize("observation_space", [Box(-50, 90, (2, 2)), Discrete(5, start=2)], ids=str)
@pytest.mark.parametrize("action_space", [Box(-2, 2, (3,)), Discrete(4)], ids=str)
def test_acting_computes_what_the_torch_networks_do(activation, observation_space, action_space):
    policy = rp.PPO(activation=activation, lr=0.01)
    fit(policy, lambda: Strict(observation_space, action_space), 3)
    raw = [observation_space.sample() for _ in range(6)]
    actions, state, extras = policy.compute_actions(raw)
    obs = torch.from_numpy(policy.observation_codec.encode(raw, 6))
    np.testing.assert_allclose(extras["action_dist_inputs"], policy(obs).detach(), atol=1e-5)
    np.testing.assert_allclose(extras["vf_preds"], policy.value(obs).detach(), atol=1e-5)
    np.testing.assert_allclose(extras["action_prob"], np.exp(extras["action_logp"]))
    assert state == []
    assert all(action in action_space for action in actions)


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.actor[-1].bias.data.add_(1),
        lambda policy: setattr(policy.actor[-1].bias, "data", torch.ones(2)),
        lambda policy: policy.actor.append(nn.Linear(2, 2)),
        lambda policy: policy.actor.__setitem__(1, nn.ReLU()),
        lambda policy: policy.actor[0].register_forward_hook(lambda module, args, out: -out),
        lambda policy: policy.register_forward_hook(lambda module, args, out: out + 1),
        lambda policy: setattr(policy.actor, "forward", lambda x: x[:, :2]),
    ],
)
def test_acting_follows_every_kind_of_change_to_the_networks(change):
    policy = small()
    before = inputs_of(policy)
    change(policy)
    assert not np.allclose(inputs_of(policy), before)
    np.testing.assert_allclose(inputs_of(policy), policy(torch.from_numpy(OBS)[None])[0].detach(), atol=1e-6)


def test_an_overridden_forward_both_acts_and_learns():
    class Biased(rp.PPO):
        def forward(self, obs):
            return super().forward(obs) + torch.tensor([0.0, 3.0])

    policy = Biased(lr=0)
    trainer = fit(policy, "CartPole-v1")
    assert policy.compute_single_action(np.zeros(4), explore=False)[2]["action_prob"] == pytest.approx(0.9526, abs=1e-3)
    assert trainer.callback_metrics["train/kl"] < 1e-10


def test_dropout_is_off_while_acting_and_on_again_afterwards():
    policy = small()
    policy.actor.insert(1, nn.Dropout(0.9))
    np.testing.assert_array_equal(inputs_of(policy), inputs_of(policy))
    assert policy.actor[1].training


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda policy: pickle.loads(pickle.dumps(policy))])
def test_a_copy_acts_with_its_own_weights(duplicate):
    policy = small()
    before, twin = inputs_of(policy), duplicate(policy)
    policy.actor[-1].bias.data += 1
    np.testing.assert_array_equal(inputs_of(twin), before)


def test_exploring_samples_and_not_exploring_does_not():
    policy = small()
    assert {int(policy.compute_single_action(OBS)[0]) for _ in range(50)} == {0, 1}
    assert len({int(policy.compute_single_action(OBS, explore=False)[0]) for _ in range(50)}) == 1


def test_acting_needs_spaces_and_a_fitting_observation():
    with pytest.raises(rp.ConfigError, match="knows no spaces"):
        rp.PPO().compute_single_action(OBS)
    with pytest.raises(rp.EnvError, match=r"shape \(2, 3\)"):
        small().compute_single_action([OBS, OBS])
