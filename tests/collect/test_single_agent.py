import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

import rlpolicy as rp
from rlpolicy.collect.single_agent import EpisodeTally
from rlpolicy.envs.seeding import Stream, derive_seed
from tests.toys import Counter, Strict, Wanderer, collect


def vector(env, mode, count=3):
    return lambda: gym.vector.SyncVectorEnv([env] * count, copy=False, autoreset_mode=mode)


@pytest.mark.parametrize("terminate", [True, False])
def test_the_final_observation_is_kept_though_its_buffer_is_reused(terminate):
    rollout, _ = collect(Counter, 5, num_envs=1, env_kwargs={"terminate": terminate})
    assert rollout["obs"].flatten().tolist() == [0, 1, 2, 0, 1]
    assert rollout["new_obs"].flatten().tolist() == [1, 2, 3, 1, 2]
    assert rollout["terminateds"].flatten().tolist() == [False, False, terminate, False, False]
    assert rollout["truncateds"].flatten().tolist() == [False, False, not terminate, False, False]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_the_transitions_of_plain_environments(mode):
    plain, _ = collect(Wanderer, 60, num_envs=3)
    rollout, _ = collect(vector(Wanderer, mode), 60)
    assert plain["terminateds"].any()
    assert plain["truncateds"].any()
    for env in range(3):
        real = rollout["valid"][:, env]
        assert real.all() == (mode is not AutoresetMode.NEXT_STEP)
        for name in ("obs", "new_obs", "rewards", "terminateds", "truncateds"):
            assert torch.equal(rollout[name][real, env], plain[name][: real.sum(), env]), name


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 6])
def test_filler_steps_are_not_counted_wherever_the_rollout_ends(steps):
    _, all_stats = collect(vector(Counter, AutoresetMode.NEXT_STEP, 1), steps, rollouts=12 // steps)
    assert sum(stats.env_steps for stats in all_stats) == 9
    assert [length for stats in all_stats for length in stats.lengths] == [3, 3, 3]
    assert [value for stats in all_stats for value in stats.returns] == [3, 3, 3]


@given(st.integers(0, 999), st.integers(1, 8), st.integers(1, 4))
def test_episode_sums_match_a_plain_loop(seed, steps, num_envs):
    rng, tally, running = np.random.default_rng(seed), EpisodeTally(num_envs), [[] for _ in range(num_envs)]
    for _ in range(4):
        rewards, ends, finished = rng.normal(size=(steps, num_envs)), rng.random((steps, num_envs)) < 0.3, []
        for t, env in np.ndindex(steps, num_envs):
            running[env].append(rewards[t, env])
            if ends[t, env]:
                finished.append(running[env])
                running[env] = []
        returns, lengths = tally.add(rewards, ends, np.ones_like(ends))
        assert returns == pytest.approx([sum(episode) for episode in finished])
        assert lengths == [len(episode) for episode in finished]


def test_no_two_seeds_ranks_or_environments_share_a_stream():
    assert len({derive_seed(s, Stream.ENVIRONMENTS, r, i) for s, r, i in np.ndindex(8, 8, 8)}) == 512
    for env in (Wanderer, vector(Wanderer, AutoresetMode.SAME_STEP)):
        firsts = [collect(env, 1, seed, num_envs=3)[0]["obs"][0, :, 0] for seed in (0, 1, 2, 0)]
        assert len(set(torch.cat(firsts).tolist())) == 9


def test_the_loss_sees_the_unclipped_sample():
    space = gym.spaces.Box(0, 0.5, (2,))
    rollout, _ = collect(lambda: Strict(space, space), 50, policy=rp.PPO(log_std_init=1))
    assert rollout["actions"].abs().max() > 3


def spoiled(at, **changes):
    """Counters, of which the second returns `changes` at step `at`."""
    made = []

    class Spoiled(Counter):
        def step(self, action):
            result = dict(zip(["obs", "reward", "terminated", "truncated", "info"], super().step(action), strict=True))
            spoil = self is made[1] and self.buffer[0] == at
            return tuple(value for value in (result | (changes if spoil else {})).values() if value is not ...)

    return lambda: made.append(Spoiled()) or made[-1]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (spoiled(2, obs=[np.nan]), r"step 2: the observation \(obs\) of environment 1 holds nan"),
        (spoiled(2, obs=[np.inf], truncated=True), r"step 2: the observation \(obs\) of environment 1 holds inf"),
        (spoiled(2, reward=-np.inf), r"step 2: the reward \(rewards\) of environment 1 is -inf"),
        (spoiled(2, reward=None), r"step 2: the reward \(rewards\) of environment 1 is nan"),
        (spoiled(2, obs=[1, 2]), r"step 2: the observation \(obs\) has shape \(2,\)"),
        (spoiled(2, obs=["1"]), r"step 2: the observation \(obs\) must be numbers"),
        (spoiled(2, reward=[1, 2]), "one number as the reward"),
        (spoiled(1, truncated=...), r"must return \(observation, reward, terminated, truncated, info\)"),
    ],
)
def test_a_faulty_environment_stops_the_run_with_the_place(env, message):
    with pytest.raises(rp.RLPolicyError, match=message):
        collect(env, 5, num_envs=3)
