from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from pettingzoo import ParallelEnv
from pettingzoo.utils import parallel_to_aec

import rlpolicy as rp
from rlpolicy.envs.opening import group_of
from rlpolicy.envs.wrappers import changing_wrappers
from tests.envs.telling import Told
from tests.toys import Counter, collect

FORMS = [int, float, np.float32, np.array, lambda x: np.array([x]), lambda x: [x], torch.tensor]
NO_FLAGS = [str, lambda x: x or None, lambda x: 0.5, lambda x: np.nan, lambda x: 2 * x, lambda x: {}, lambda x: [x, x]]


def old_gym(ended):
    return 1.0, ended, False, {"TimeLimit.truncated": True} if ended else {}


def ends(env, **data):
    rollout, _ = collect(env, 3, **data)
    return rollout["terminateds"][:, 0].tolist(), rollout["truncateds"][:, 0].tolist()


NEVER, THIRD = [False] * 3, [False, False, True]


@pytest.mark.parametrize("form", FORMS)
def test_a_flag_may_be_any_lone_zero_or_one(form):
    assert ends(partial(Told, lambda x: (1.0, form(x), form(False), {})), num_envs=1) == (THIRD, NEVER)
    assert ends(partial(Told, lambda x: (1.0, form(False), form(x), {})), num_envs=1) == (NEVER, THIRD)


@pytest.mark.parametrize("form", NO_FLAGS)
def test_anything_else_is_refused(form):
    make = partial(Told, lambda x: (1.0, False, form(x), {}))
    with pytest.raises(rp.EnvError, match="truncated must be True or False"):
        ends(make, num_envs=1)
    assert [fault.kind for fault in rp.check_env(make, steps=3).faults] == ["interface"]


def test_swapped_results_are_refused():
    with pytest.raises(rp.EnvError, match="look swapped"):
        ends(partial(Told, lambda x: (x, 1.0, False, {})), num_envs=1)
    with pytest.raises(rp.EnvError, match="in that order"):
        ends(partial(Told, lambda x: (1.0, x, {}, False)), num_envs=1)


def test_the_old_gyms_time_limit_is_a_truncation():
    make = partial(Told, old_gym)
    assert ends(make, num_envs=1) == (NEVER, THIRD)
    assert ends(partial(Told, lambda x: (1.0, x, x, {"TimeLimit.truncated": False})), num_envs=1)[0] == THIRD
    for mode in AutoresetMode:
        assert ends(partial(gym.vector.SyncVectorEnv, [make] * 2, autoreset_mode=mode)) == (NEVER, THIRD)


def test_workers_read_flags_alike():
    make = partial(Told, lambda x: (1.0, [x], [False], {"TimeLimit.truncated": x}))
    assert ends(make, num_envs=1, vectorization="workers", num_workers=1) == (NEVER, THIRD)


def test_a_vector_environments_flags_are_read_or_refused():
    class Vector(gym.vector.VectorWrapper):
        def __init__(self, form):
            super().__init__(gym.vector.SyncVectorEnv([Counter] * 2))
            self.form = form

        def step(self, actions):
            obs, rewards, terminated, *rest = self.env.step(actions)
            return obs, rewards, self.form(terminated), *rest

    for form in (np.float32, list, lambda x: x[:, None], torch.tensor):
        assert ends(partial(Vector, form)) == (THIRD, NEVER)
    for form in (lambda x: x.astype(str), lambda x: None, lambda x: x + 0.5, lambda x: x[:1]):
        with pytest.raises(rp.EnvError, match="terminated must be True or False"):
            ends(partial(Vector, form))


class Lone(ParallelEnv):
    possible_agents, metadata, render_mode = ["a"], {}, None

    def __init__(self, *result):
        self.result = result

    def observation_space(self, agent):
        return Counter.observation_space

    def action_space(self, agent):
        return Counter.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["a"]
        return {"a": np.float32([0])}, {"a": {}}

    def step(self, actions):
        return tuple({"a": part} for part in (np.float32([0]), *self.result))


@pytest.mark.parametrize("wrap", [lambda env: env, parallel_to_aec])
def test_pettingzoo_flags_are_read_or_refused(wrap):
    def ends_of(*result):
        envs = group_of([wrap(Lone(*result))], lambda space: space)
        envs.reset(0)
        return [terminated for _, terminated in envs.step(0, {"a": 0}).ends.values()]

    assert ends_of(1.0, np.array([0]), 0.0, {}) == []
    assert ends_of(1.0, 1, 0, {}) == [True]
    assert ends_of(*old_gym(True)) == [False]
    for flag in ("False", None):
        with pytest.raises(rp.EnvError, match="terminated must be True or False"):
            ends_of(1.0, flag, False, {})


def vector(mode, wrapper):
    return gym.make_vec("CartPole-v1", 2, mode, wrappers=[wrapper])


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_vector_environment_hides_no_wrapper(mode):
    class Mine(gym.wrappers.NormalizeObservation):
        pass

    with pytest.raises(rp.ConfigError, match="NormalizeObservation keeps statistics"):
        collect(partial(vector, mode, Mine), 1)
    assert changing_wrappers(vector(mode, gym.wrappers.FlattenObservation)) == ["FlattenObservation"]


def test_returns_are_raw_or_refused_behind_a_reward_wrapper_in_a_vector_environment():
    _, [experience] = collect(partial(vector, "sync", gym.wrappers.NormalizeReward), 60)
    assert experience.returns == experience.lengths != []
    with pytest.raises(rp.ConfigError, match="NormalizeReward inside an AsyncVectorEnv"):
        collect(partial(vector, "async", gym.wrappers.NormalizeReward), 1)
