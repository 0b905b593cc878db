"""A user's BatchNorm and Dropout under an on-policy loss."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import rlpolicy as rp
from tests.games import Squad
from tests.toys import History, Strict, collect, fit


def noisy(features=4):
    return nn.Sequential(nn.BatchNorm1d(features), nn.Linear(features, 8), nn.Dropout(0.5))


def sensitive(policy):
    """An untrained actor's outputs are too near zero to show what its inputs were."""
    for weight in policy.actor.parameters():
        weight.detach().normal_(0, 0.3)
    return policy


def ppo(**options):
    env = gym.make("CartPole-v1")
    return sensitive(rp.PPO(observation_space=env.observation_space, action_space=env.action_space, **options))


@pytest.mark.slow
@pytest.mark.parametrize("is_fast", [False, True])
def test_the_ratio_is_1_until_a_weight_moves(is_fast, fast):
    policy, history = ppo(encoder=noisy(), lr=0), History()
    fit(policy, "CartPole-v1", 3, {"callbacks": [history], "strategy": fast if is_fast else "stock"})
    assert max(history.column("train/kl")) < 1e-10
    assert policy.encoder[0].num_batches_tracked == 3
    assert all(module.training for module in policy.modules())


def test_so_it_is_in_a_loop_of_ones_own():
    policy = ppo(encoder=noisy())
    rollout = collect("CartPole-v1", 16, policy=policy, num_envs=1)[0]
    batch = policy.postprocess_trajectory(rollout.map(lambda column: column[:, 0]))
    assert policy.learn_on_batch(batch)["learner_stats"]["kl"] < 1e-10


def test_so_it_is_for_a_member_of_a_multi_agent():
    crew, history = rp.PPO(lr=0), History()
    team = rp.MultiAgent({"crew": crew}, {"*": "crew"})
    team.take_spaces_of(rp.RolloutDataModule(Squad))
    sensitive(crew).actor.insert(1, nn.BatchNorm1d(64))
    fit(team, Squad, 2, {"callbacks": [history]})
    assert max(history.column("train/crew/kl")) < 1e-10
    assert crew.actor[1].num_batches_tracked == 2


def test_running_statistics_follow_the_observations_unless_the_user_has_frozen_them():
    def env():
        return Strict(gym.spaces.Box(49, 51, (1,), np.float32), gym.spaces.Discrete(2))

    policy = rp.PPO(encoder=nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.BatchNorm1d(1).eval()))
    fit(policy, env)
    moving, frozen = policy.encoder
    assert moving.running_mean.item() == pytest.approx(50, abs=0.5)
    assert (frozen.running_mean.item(), frozen.training) == (0, False)


def test_a_loss_that_reads_replay_keeps_its_dropout():
    modes = []

    class Watched(rp.DQN):
        def training_step(self, batch, batch_idx):
            modes.append(self.encoder[2].training)
            return super().training_step(batch, batch_idx)

    fit(Watched(encoder=noisy(), hidden_sizes=[4]), "CartPole-v1")
    assert set(modes) == {True}


def test_batch_statistics_alone_are_refused():
    with pytest.raises(rp.ConfigError, match="track_running_stats"):
        fit(ppo(encoder=nn.BatchNorm1d(4, track_running_stats=False)), "CartPole-v1")


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_weights_of_16_bits_are_refused_before_they_are_rounded(precision):
    policy = ppo()
    with pytest.raises(rp.ConfigError, match="bf16-mixed"):
        fit(policy, "CartPole-v1", trainer={"precision": precision})
    assert {weight.dtype for weight in policy.parameters()} == {torch.float32}
    with pytest.raises(rp.ConfigError, match="bf16-mixed"):
        policy.bfloat16().update_rule.activate_groups()
