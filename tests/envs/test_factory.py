import sys
from pathlib import Path

import gymnasium as gym
import pytest

import rlpolicy as rp
from rlpolicy.envs.vector import GymVectorEnvs, PlainEnvs
from tests.toys import Counter, collect

SOURCE = """
import gymnasium as gym
from tests.toys import Counter
class Shop(Counter): pass
gym.register("Shop-v0", Shop)
"""


@pytest.mark.parametrize("env", ["shop_env.Shop", "shop_env:Shop", "shop_env.py:Shop", "shop_env:Shop-v0"])
def test_finds_a_class_in_the_current_folder(env):
    Path("shop_env.py").write_text(SOURCE)
    try:
        _, [experience] = collect(env, 7, num_envs=1, env_kwargs={"length": 7, "reward": 2})
    finally:
        sys.modules.pop("shop_env", None)
        sys.path.remove(str(Path.cwd()))
        gym.registry.pop("Shop-v0", None)
    assert experience.returns == [14]


@pytest.mark.parametrize(
    "wrapper",
    [
        {"TimeLimit": {"max_episode_steps": 2}},
        {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 2}},
        {"class_path": "gymnasium.wrappers.TimeLimit", "init_args": {"max_episode_steps": 2}},
        lambda env: gym.wrappers.TimeLimit(env, 2),
    ],
)
def test_wrappers_in_every_form(wrapper):
    assert collect(Counter, 4, num_envs=1, wrappers=[wrapper])[1][0].lengths == [2, 2]


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"num_envs": 4}, PlainEnvs),
        ({"num_envs": 16}, GymVectorEnvs),
        ({"num_envs": 16, "vectorization": "sync"}, PlainEnvs),
        ({"num_envs": 16, "wrappers": ["FlattenObservation"]}, PlainEnvs),
        ({"num_envs": 2, "vectorization": "native"}, GymVectorEnvs),
    ],
)
def test_the_choice_of_vectorization(options, kind):
    assert type(rp.RolloutDataModule("CartPole-v1", **options).envs) is kind


def test_env_kwargs_reach_the_native_environment():
    options = {"num_envs": 2, "vectorization": "native", "env_kwargs": {"max_episode_steps": 3}}
    assert collect("CartPole-v1", 8, **options)[1][0].lengths == [3] * 4


def test_copies_do_not_share_a_mutable_argument():
    def make(stock):
        return Counter(length=stock.pop())

    assert collect(make, 4, num_envs=2, env_kwargs={"stock": [1, 4]})[1][0].lengths == [4, 4]


ONE = Counter()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("no_such_module.Env", {}, "no module 'no_such_module'"),
        ("missing.py:Env", {}, "no file"),
        ("tests.toys:Countr", {}, "Did you mean 'Counter'"),
        (Counter, {"env_kwargs": {"lenght": 2}}, "Did you mean 'length'"),
        (Counter, {"wrappers": ["TimeLimt"]}, "Did you mean 'TimeLimit'"),
        (Counter, {"wrappers": ["TimeLimit"]}, "max_episode_steps"),
        (Counter, {"vectorization": "native"}, "no native vector version"),
        (Counter, {"num_envs": 2, "rollout_steps": 4, "minibatch_size": 9}, "more than the whole rollout"),
        (Counter, {"num_envs": 8, "rollout_steps": 1e13}, "GB"),
        (Counter, {"epochs": 0}, "epochs must be at least 1"),
        (Counter, {"num_envs": 2.5}, "whole number"),
        (dict, {}, "not a gymnasium.Env"),
        (ONE, {"num_envs": 2}, "One built environment"),
        (lambda: ONE, {}, "same environment twice"),
        (lambda: gym.vector.SyncVectorEnv([Counter] * 2), {"num_envs": 3}, "has 2"),
    ],
)
def test_bad_input_is_refused_with_its_cause(env, options, message):
    with pytest.raises(rp.ConfigError, match=message):
        _ = rp.RolloutDataModule(env, **options).envs


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(rp.ConfigError, match=r"pip install 'gymnasium\[mujoco\]'"):
        _ = rp.RolloutDataModule("HalfCheetah-v5").envs
