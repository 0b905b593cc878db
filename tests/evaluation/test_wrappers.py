import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlpolicy as rp
from rlpolicy.cli.main import main
from tests.evaluation.shop import Shop, one
from tests.toys import Counter, fit

LIMIT = {"TimeLimit": {"max_episode_steps": 2}}
STACK = {"FrameStackObservation": {"stack_size": 2}}


class Flip(gym.ActionWrapper):
    def action(self, action):
        return 1 - action


def trained(env=Counter, name="a.ckpt", **data):
    policy = rp.PPO()
    fit(policy, env, rollout_steps=4, epochs=1, **data).save_checkpoint(name)
    return policy


@pytest.mark.parametrize("limit", [LIMIT, partial(gym.wrappers.TimeLimit, max_episode_steps=2)])
def test_the_wrappers_of_training_are_put_on_again(limit):
    for policy in (trained(wrappers=[limit, STACK]), rp.load("a.ckpt")):
        assert rp.evaluate(policy, Counter, 1).lengths == rp.evaluate(policy, Counter(), 1).lengths == [2]
        assert rp.evaluate(policy, "tests.toys:Counter", 1, wrappers=[STACK]).lengths == [3]
        assert rp.record(policy, Counter, "out", 1).steps == 2
        assert rp.compare(policy, one, Counter, 1).baseline.lengths == [2]
        assert rp.compare("random", policy, Counter, 1).policy.lengths == [2]


def test_a_checkpoint_without_the_record_goes_by_its_datamodule():
    trained("tests.toys:Counter", wrappers=[LIMIT])
    checkpoint = torch.load("a.ckpt")
    del checkpoint["rlpolicy"]["training_wrappers"]
    torch.save(checkpoint, "a.ckpt")
    assert rp.evaluate(rp.load("a.ckpt"), Counter, 1).lengths == [2]


def test_wrappers_of_your_own_are_asked_for():
    trained(wrappers=[Flip])
    policy = rp.load("a.ckpt")
    for env in (Counter, lambda: Counter()):
        with pytest.raises(rp.ConfigError, match=r"Flip.*wrappers="):
            rp.evaluate(policy, env)
    for env, wrappers in ((Counter, [Flip]), (Counter, []), (lambda: Flip(Counter()), None), (Flip(Counter()), None)):
        assert rp.evaluate(policy, env, 1, wrappers=wrappers).lengths == [3]


def test_a_lambda_is_not_played_without_the_time_limit_of_training():
    def limited(steps):
        return lambda: gym.wrappers.TimeLimit(Counter(), steps)

    policy = trained(limited(9), wrappers=[LIMIT])
    with pytest.raises(rp.ConfigError, match="TimeLimit"):
        rp.evaluate(policy, limited(9))
    assert rp.evaluate(policy, limited(2), 1).lengths == [2]


@pytest.mark.parametrize("name", ["RecordVideo", "tests.evaluation.test_wrappers:Flip"])
def test_a_checkpoint_cannot_choose_a_wrapper_that_writes_or_imports(name):
    trained()
    checkpoint = torch.load("a.ckpt")
    checkpoint["rlpolicy"]["training_wrappers"]["wrappers"] = [(name, {})]
    torch.save(checkpoint, "a.ckpt")
    with pytest.raises(rp.ConfigError, match="cannot all be built from their names"):
        rp.evaluate(rp.load("a.ckpt"), Counter)


def test_two_checkpoints_are_compared_each_behind_its_own_wrappers(capsys):
    for name, wrappers in {"a": [STACK], "b": None, "c": [LIMIT]}.items():
        trained("tests.toys:Counter", f"{name}.ckpt", wrappers=wrappers)
    command = ["test", "--env", "tests.toys:Counter", "--ckpt_path", "a.ckpt", "--json", "--baseline"]
    assert main([*command, "b.ckpt"]) == 0
    assert json.loads(capsys.readouterr().out)["baseline"]["mean_length"] == 3
    assert main([*command, "c.ckpt"]) == 2
    assert "different time limits" in capsys.readouterr().err


def test_a_recorded_function_sees_the_bare_observation_and_the_file_has_the_wrapped_one():
    def negated(env):
        return gym.wrappers.TransformObservation(env, lambda obs: -obs, gym.spaces.Box(-1000, 0, (1,)))

    seen = []
    rp.record(lambda obs: seen.append(obs.item()) or 0, Counter, "out", 1, wrappers=[negated])
    assert (seen, rp.read_episodes("out")[0].obs.ravel().tolist()) == ([0, 1, 2], [0, -1, -2])


class Meddler(gym.Wrapper):
    def __init__(self, env, shift=0, cash=0):
        super().__init__(env)
        self.shift, self.cash = shift, cash

    def step(self, action):
        self.env.price = 2 * self.env.usual_price
        obs, *rest = self.env.step(action + self.shift)
        return obs | {"cash": obs["cash"] + np.float64(self.cash)}, *rest


def test_a_function_plays_through_another_wrapper_only_if_it_changes_nothing():
    assert rp.evaluate(one, Shop, 1, wrappers=[Meddler]).returns == [6]
    for change, what in (("shift", "actions"), ("cash", "observations")):
        with pytest.raises(rp.ConfigError, match=f"Meddler changes {what}"):
            rp.evaluate(one, Shop, 1, wrappers=[partial(Meddler, **{change: 1})])
    assert rp.evaluate(one, lambda: Meddler(Shop(), shift=1), 1).returns == [12]


class Shift(gym.Wrapper):
    def __init__(self, env, shift=0):
        super().__init__(env)
        self.shift = shift

    def step(self, action):
        return self.env.step(action + self.shift)


def test_a_function_is_checked_above_a_reward_wrapper_and_gets_the_raw_return():
    doubled = partial(gym.wrappers.TransformReward, func=lambda reward: 2 * reward)
    for wrappers in ([doubled, Shift], [Shift, doubled]):
        assert rp.evaluate(one, Shop, 1, wrappers=wrappers).returns == [3]
    with pytest.raises(rp.ConfigError, match="Shift changes actions"):
        rp.evaluate(one, Shop, 1, wrappers=[doubled, partial(Shift, shift=1)])


def test_a_wrapper_keeps_the_environment_that_it_was_built_on():
    built = []

    class Remembering(Shift):
        def __init__(self, env):
            super().__init__(env)
            built.append((self, env))

    rp.evaluate(one, Shop, 1, wrappers=[Remembering, lambda env: Remembering(env)])
    assert all(wrapper.env is env for wrapper, env in built)


def test_a_wrapper_function_is_given_the_environment_itself():
    def unlimited(env):
        return env.env if isinstance(env, gym.wrappers.TimeLimit) else env

    assert rp.evaluate(one, Counter, 1, wrappers=[LIMIT, unlimited]).lengths == [3]
