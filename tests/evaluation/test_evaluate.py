import copy
import random

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlpolicy as rp
from tests.toys import Counter, assert_same_state, fit


@pytest.fixture
def policy():
    return rp.PPO(observation_space=Counter.observation_space, action_space=Counter.action_space)


def test_reports_raw_returns(policy):
    result = rp.evaluate(policy, Counter, 3, env_kwargs={"length": 4, "reward": 250})
    assert (result.returns, result.lengths, result.mean_return, result.capped) == (
        [1000] * 3,
        [4] * 3,
        1000,
        0,
    )


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_short_episodes_are_not_favoured(policy, mode):
    envs = gym.vector.SyncVectorEnv([lambda: Counter(1), lambda: Counter(20)], autoreset_mode=mode)
    assert rp.evaluate(policy, envs, 5).returns == [1, 20, 1, 20, 1]


def test_an_endless_episode_is_capped_and_counted(policy):
    result = rp.evaluate(policy, lambda: Counter(-1), 2, max_episode_steps=50)
    assert (result.lengths, result.capped) == ([50, 50], 2)


@pytest.mark.parametrize("explore", [False, True])
def test_repeats_with_its_seed_and_changes_no_state_or_random_stream(explore):
    def streams():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    policy = rp.PPO()
    fit(policy, "Pendulum-v1", 2)
    before, streams_before = copy.deepcopy(policy), streams()
    first, again, other = (rp.evaluate(policy, "Pendulum-v1", 3, seed, explore=explore).returns for seed in (0, 0, 1))
    assert first == again
    assert len({*first, *other}) == 6
    assert streams() == streams_before
    assert policy.counters == before.counters
    assert_same_state(policy, before)


def test_refuses_other_spaces_and_a_nan_reward(policy):
    with pytest.raises(rp.ConfigError, match="observation space"):
        rp.evaluate(policy, "CartPole-v1")
    with pytest.raises(rp.NonFiniteError, match="episode 1: the reward of environment 0 is nan at step 1"):
        rp.evaluate(policy, lambda: Counter(reward=np.nan))
