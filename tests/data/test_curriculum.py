from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from pettingzoo.utils import BaseParallelWrapper, OrderEnforcingWrapper, aec_to_parallel, parallel_to_aec

import rlpolicy as rp
from rlpolicy.cli.main import main
from rlpolicy.schedules import SettingSchedule
from tests.games import Nim, Squad
from tests.toys import SILENT, Counter, data_for, scalars


class Dial(Counter):
    def __init__(self, reward=1.0):
        super().__init__(length=2, reward=reward)
        self.level, self.mode, self.prices, self.weights, self.at_reset = 1, "easy", {}, np.zeros(2), []

    def reset(self, *, seed=None, options=None):
        self.at_reset.append(self.reward)
        return super().reset(seed=seed)

    def set_price(self, item, price):
        self.prices[item] = price

    def set_level(self, level):
        self.level = level

    def harden(self):
        self.level += 1

    def pay(self, times):
        return self.reward * times

    @property
    def fixed(self):
        return 1


def wrapped():
    return gym.wrappers.TimeLimit(gym.wrappers.RecordEpisodeStatistics(Dial()), 9)


class Rewards(rp.Callback):
    def __init__(self):
        self.seen = []

    def on_rollout_end(self, trainer, policy, rollout):
        [reward] = set(rollout.batch["rewards"][rollout.batch["valid"]].tolist())
        self.seen += [reward] * (self.seen[-1:] != [reward])


def train(policy, data, steps, *callbacks, ckpt_path=None, **options):
    rewards = Rewards()
    trainer = rp.Trainer(steps, **SILENT | {"strategy": "stock", "callbacks": [rewards, *callbacks]} | options)
    trainer.fit(policy, datamodule=data, ckpt_path=ckpt_path)
    trainer.save_checkpoint("a.ckpt")
    return rewards.seen


@pytest.mark.parametrize(
    "env", [wrapped, lambda: SyncVectorEnv([wrapped] * 2), lambda: AsyncVectorEnv([wrapped] * 2, context="fork")]
)
def test_settings_reach_the_real_environment_and_outlive_it(env):
    data = data_for(policy := rp.PPO(), env)
    data.set_attr("reward", 5.0)
    assert data.call("pay", times=2) == [10, 10]
    with pytest.raises(rp.ConfigError, match="have 'rewrd'"):
        data.set_attr("rewrd", 0)
    assert train(policy, data, 16) == [5]
    assert data.get_attr("reward") == [5, 5]  # in new environments: the fit closed the others
    data.teardown("fit")


def test_settings_reach_a_native_vector_environment():
    data = rp.RolloutDataModule("CartPole-v1", 16)
    data.set_attr("max_episode_steps", 2)
    assert data.get_attr("max_episode_steps") == [2]
    train(policy := rp.PPO(), data, 1, limit_train_batches=1)
    assert policy.counters.episodes == 16 * 43  # of 128 steps, every third is filler


class Named(Squad):
    metadata, render_mode = {"name": "squad", "is_parallelizable": True}, None


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (lambda: BaseParallelWrapper(aec_to_parallel(parallel_to_aec(Named()))), "length"),
        (lambda: OrderEnforcingWrapper(Nim()), "tip"),
    ],
)
def test_settings_pass_pettingzoos_wrappers(env, name):
    data = rp.RolloutDataModule(env, 2)
    data.set_attr(name, 7)
    assert [vars(game.unwrapped)[name] for game in data.envs.built()] == data.get_attr(name) == [7, 7]
    with pytest.raises(rp.ConfigError, match="have 'nothing'"):
        data.call("nothing")


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda data: data.get_attr("levle"), "Did you mean 'level'"),
        (lambda data: data.set_attr("pay", 1), "is a method"),
        (lambda data: data.set_attr("fixed", 2), "cannot be set"),
        (lambda data: data.set_attr("__class__", 2), "cannot be the name"),
        (lambda data: data.set_attr("reward", 2), "schedule would overwrite"),
        (lambda data: data.call("level", 2), "not a method"),
        (lambda data: data.call("reset"), "would disturb"),
        (lambda data: rp.RolloutDataModule(Dial, curriculum={"rewad": 1}).envs, "Did you mean 'reward'"),
        (lambda data: rp.RolloutDataModule(Dial, curriculum={"pay": 1}).envs, "must name an attribute"),
        (lambda data: rp.RolloutDataModule(Dial, curriculum={"reward": [0, 1]}), r"\[step, value\] points"),
        (lambda data: rp.RolloutDataModule(Dial, curriculum={"mode": [[5, "a"], [2, "b"]]}), "must rise"),
        (lambda data: rp.RolloutDataModule(Dial, curriculum=["reward"]), "must be like"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises(rp.ConfigError, match=message):
        act(rp.RolloutDataModule(wrapped, 1, curriculum={"reward": 1.0}))


@pytest.mark.parametrize(
    ("setting", "rounds", "values"),
    [
        ([[0, -1], ["50%", 1]], False, [-1.0, -0.2, 1.0, 1.0]),
        ([[0, 0], [100, 4]], True, [0, 1, 2, 4]),
        ([[0, 0.0], [100, 4]], True, [0.0, 0.8, 2.0, 4.0]),
        ({"hold": [[10, 3], [50, 9]]}, False, [3, 3, 9, 9]),
        ([[0, "easy"], ["20%", "hard"], [100, [1, 2]]], False, ["easy", "hard", "hard", [1, 2]]),
        ([[0, False], [50, True]], True, [False, False, True, True]),
        (3, False, [3, 3, 3, 3]),
    ],
)
def test_schedules_of_numbers_and_of_anything_else(setting, rounds, values):
    schedule = SettingSchedule("x", setting)
    schedule.rounds = rounds
    found = [schedule.at(step, 100) for step in (0, 20, 50, 100)]
    assert list(map(type, found)) == list(map(type, values))
    assert found == [pytest.approx(value) if type(value) is float else value for value in values]


@pytest.mark.parametrize("policy_class", [rp.PPO, rp.DQN])
def test_a_schedule_is_in_force_from_the_first_reset_and_goes_on_after_a_resume(policy_class):
    def data():
        curriculum = {"reward": [[0, 2], [128, 6]], "set_level": [[0, 0], [128, 4]]}
        return data_for(policy_class(), Dial, curriculum=curriculum, **{"warmup_steps": 0} if is_replay else {})

    is_replay = policy_class is rp.DQN
    [env, _] = (first := data()).envs.built()
    assert train(policy_class(), first, 64) == [2, 3]
    assert (env.at_reset[0], repr(env.level)) == (2, "1")
    assert train(policy_class(), data(), 128, ckpt_path="a.ckpt") == [4, 5]


class Teacher(rp.Callback):
    def on_train_epoch_end(self, trainer, policy):
        data = trainer.datamodule
        data.set_attr("reward", data.get_attr("reward")[0] * 2)
        data.set_attr("weights", np.float32([1, 2]))
        for item, price in (("tea", 1), ("coffee", 2), ("tea", 3)):
            data.call("set_price", item, price)


@pytest.mark.parametrize(("policy_class", "options"), [(rp.PPO, {}), (rp.DQN, {}), (rp.DQN, {"save_buffer": False})])
@pytest.mark.filterwarnings("ignore:The run goes on with an empty buffer")
def test_what_a_callback_set_is_restored(policy_class, options):
    assert train(policy_class(), data_for(policy_class(), Dial, **options), 64, Teacher()) == [1, 2]
    data = data_for(policy_class(), Dial, **options)
    data.set_attr("reward", 1.0)  # as the same script would do again
    assert train(policy_class(), data, 96, ckpt_path="a.ckpt") == [4]
    assert data.get_attr("prices") == [{"tea": 3, "coffee": 2}] * 2
    np.testing.assert_array_equal(data.get_attr("weights")[0], np.float32([1, 2]), strict=True)
    changed = data_for(policy_class(), Dial, env_kwargs={"reward": 9.0}, **options)
    assert train(policy_class(), changed, 160, ckpt_path="a.ckpt") == [9]


def test_what_cannot_be_restored_is_named():
    data = data_for(rp.PPO(), Dial)
    data.call("harden")
    with pytest.warns(UserWarning, match="mode will not be restored"):
        data.set_attr("mode", object())
    train(rp.PPO(), data, 32)
    with pytest.warns(UserWarning, match=r"\['harden', 'mode'\] is not in force"):
        train(rp.PPO(), data_for(rp.PPO(), Dial), 64, ckpt_path="a.ckpt")


def test_a_setting_that_the_environment_overwrites_is_named():
    class Drawn(Dial):
        def reset(self, *, seed=None, options=None):
            self.level, self.late = 2, 0
            return super().reset(seed=seed)

    class Late(rp.Callback):
        def on_train_end(self, trainer, policy):
            data.set_attr("late", 1)

    data = data_for(rp.PPO(), Drawn, curriculum={"level": 5, "reward": 3})
    with pytest.warns(UserWarning, match="level was set to 5, but the environment has since made it 2") as caught:
        train(rp.PPO(), data, 96, Late())
    assert sum("was set to" in str(warning.message) for warning in caught) == 1
    with pytest.warns(UserWarning, match=r"\['late'\] is not in force"):
        assert data.get_attr("reward") == [3, 3]


def restored(*changes):
    data = rp.RolloutDataModule("CartPole-v1", 1)
    state = {"format_version": 1, "changes": list(changes), "lost": [], "env_kwargs": {}}
    data.load_state_dict({"curriculum": state})
    return data


@pytest.mark.parametrize("name", ["render", "set_wrapper_attr", "__setattr__"])
def test_a_checkpoint_calls_only_setters(name):
    with pytest.raises(rp.CheckpointError, match="a file may not"):
        restored({"name": name, "args": ["gravity", 1], "kwargs": {}})


@pytest.mark.parametrize("name", ["spec", "step", "__dict__", "spec.entry_point", "missing"])
def test_a_checkpoint_replaces_only_plain_data(name):
    with pytest.warns(UserWarning, match="was not restored"):
        data = restored({"name": name, "value": "os:getcwd"}, {"name": "gravity", "value": 1.0})
    assert (data.get_attr("gravity"), data.get_attr("spec")[0].id) == ([1], "CartPole-v1")


@pytest.mark.parametrize("change", [None, 3, {"name": 1, "value": 1}, {"name": "set_x", "args": torch.ones(1)}, "ab"])
def test_a_damaged_state_is_refused(change):
    with pytest.raises(rp.CheckpointError):
        restored(change)


@pytest.mark.slow
def test_yaml_schedules_are_logged_and_resumed_but_evaluation_keeps_env_kwargs(capsys):
    Path("run.yaml").write_text(
        "data:\n  env: tests.data.test_curriculum:Dial\n  num_envs: 1\n  rollout_steps: 8\n  epochs: 1\n"
        "  curriculum:\n    reward: [[0, 2], [32, 6]]\n    mode: [[0, easy], [50%, 'no']]\n"
        "    level: {hold: [[0, 1], [16, 5]]}\ntrainer: {eval_every_steps: 8, eval_episodes: 1}\n"
    )
    assert main(["fit", "-c", "run.yaml", "--total_steps", "16"]) == 0
    again = ["--ckpt_path", "runs/version_0", "--env", "tests.data.test_curriculum:Dial"]
    assert main(["fit", *again, "--total_steps", "32"]) == 0
    logs = [scalars(f"runs/version_{run}") for run in (0, 1)]
    assert logs[0]["curriculum/reward"] + logs[1]["curriculum/reward"] == [(0, 2), (8, 3), (16, 4), (24, 5)]
    assert logs[0]["curriculum/level"] + logs[1]["curriculum/level"] == [(0, 1), (8, 1), (16, 5), (24, 5)]
    assert b"    'no'" in next(Path("runs/version_1").glob("events*")).read_bytes()
    assert {value for _, value in logs[1]["eval/return_mean"]} == {2}
    capsys.readouterr()
    assert main(["test", *again]) == 0
    assert "Mean return 2 " in capsys.readouterr().out
