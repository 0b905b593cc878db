"""EnvPool: a stand-in with its interface, and the real one where it is installed."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch

import rlpolicy as rp
from rlpolicy.envs.factory import is_known_env
from tests.toys import collect, fit

TASK = "envpool:CartPole-v1"


class StandIn:
    """It is seeded as it is built, has one copy's spaces, and resets a copy in the step after its end. Also a spec."""

    def __init__(self, task, num_envs, seed=0, batch_size=None, max_episode_steps=500):
        self.envs = gym.make_vec(task, num_envs, max_episode_steps=max_episode_steps)
        self.gymnasium_observation_space = self.envs.single_observation_space
        self.gymnasium_action_space = self.envs.single_action_space
        self.config = SimpleNamespace(batch_size=batch_size or num_envs)
        self.step, self.close = self.envs.step, self.envs.close
        assert seed + num_envs < 2**31
        self.envs.reset(seed=seed)

    def reset(self):
        return self.envs.reset()


@pytest.fixture(params=["stand-in", "real"])
def envpool(request, monkeypatch):
    if request.param == "real":
        return pytest.importorskip("envpool")
    module = SimpleNamespace(make_gymnasium=StandIn, make_spec=StandIn, list_all_envs=lambda: ["CartPole-v1"])
    module.__spec__ = ModuleSpec("envpool", None)
    monkeypatch.setitem(sys.modules, "envpool", module)
    return module


def test_transitions_obey_the_cart_and_the_seed(envpool):
    first, again, other = (
        collect(TASK, 20, seed, num_envs=3, env_kwargs={"max_episode_steps": 5})[0]
        for seed in (1, 1, 2)
        if torch.manual_seed(0)
    )
    assert torch.equal(first["obs"], again["obs"])
    assert not torch.equal(first["obs"][0], other["obs"][0])
    assert first["valid"].T.tolist() == [[t % 6 != 5 for t in range(20)]] * 3
    assert first["truncateds"].T.tolist() == [[t % 6 == 4 for t in range(20)]] * 3
    obs, new_obs = first["obs"][first["valid"]], first["new_obs"][first["valid"]]
    torch.testing.assert_close(new_obs[:, 0], obs[:, 0] + 0.02 * obs[:, 1])


def test_training_recording_and_evaluation(envpool):
    fit(policy := rp.PPO(), TASK, trainer={"record_dir": "steps"})
    assert rp.read_episodes("steps").steps == policy.counters.env_steps
    three, one = rp.evaluate(policy, TASK, 3, explore=True), rp.evaluate(policy, TASK, 1, explore=True)
    assert three.returns == three.lengths
    assert three.returns[:1] == one.returns
    assert is_known_env(TASK)
    assert not is_known_env("envpool:make")


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("envpool:CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        (TASK, {"batch_size": 2}, "asynchronous mode"),
        (TASK, {"seed": 2}, "Leave seed out"),
        (TASK, {"colour": 2}, "colour"),
    ],
)
def test_what_cannot_work_is_refused(envpool, env, options, message):
    with pytest.raises(rp.ConfigError, match=message):
        _ = rp.RolloutDataModule(env, env_kwargs=options).envs


@pytest.mark.filterwarnings("ignore:EnvPool seeds are fixed")
def test_a_pool_that_the_user_built():
    envpool = pytest.importorskip("envpool")
    fit(policy := rp.DQN(), envpool.make_gymnasium("FrozenLake-v1", num_envs=2), trainer={"record_dir": "steps"})
    assert rp.read_episodes("steps").steps == policy.counters.env_steps
    with pytest.raises(rp.ConfigError, match="asynchronous mode"):
        _ = rp.RolloutDataModule(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2)).envs
