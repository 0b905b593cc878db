"""A run that is resumed from a checkpoint ends with the bits of one that never stopped."""

import copy
import random
from collections import Counter, defaultdict
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import rlpolicy as rp
from rlpolicy.envs import snapshot
from rlpolicy.packing import packed, unpacked
from tests.envs.resuming import CASES, assert_same_bits, run
from tests.toys import python


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_every_algorithm_on_the_stock_path(case, capsys):
    assert_same_bits(run(case, strategy="stock"), run(case, "3.ckpt", strategy="stock"))
    assert "differ" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ppo", "dqn prioritized", "sac", "td3", "mappo", "iql", "self-play", "bc"])
def test_the_traced_path(case):
    assert_same_bits(run(case, strategy="auto"), resumed := run(case, "2.ckpt", strategy="auto"))
    assert resumed[3].strategy.path == "traced"


def test_a_plain_trainer_and_a_checkpoint_saved_after_its_run():
    case = (rp.PPO, "Pendulum-v1", {})
    run(case, trainer=L.Trainer, max_epochs=2)[3].save_checkpoint("after.ckpt", weights_only=False)
    assert_same_bits(run(case, trainer=L.Trainer), run(case, "after.ckpt", trainer=L.Trainer))


def test_mujoco(capsys):
    pytest.importorskip("mujoco")
    case = (rp.PPO, "Hopper-v5", {})
    assert_same_bits(run(case), run(case, "3.ckpt"))
    assert "differ" not in capsys.readouterr().out


class Unsaved(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        obs, *rest = self.env.step(action)
        return obs + np.float32(random.random()), *rest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "before", "after", "reason"),
    [
        ((rp.PPO, Unsaved, {}), {}, {}, "CartPoleEnv ended up elsewhere"),
        ("ppo", {"vectorization": "native"}, {"vectorization": "native"}, "vector environment with no state_dict"),
        ("ppo", {}, {"num_envs": 4}, "the number of environments"),
        ((rp.PPO, "Pendulum-v1", {}), {}, {}, "more than 40 steps"),
        ("dqn prioritized", {}, {"buffer_size": 60}, "the buffer is not as it was"),
        ("bc", {}, {"validation_share": 0.5}, "the data or its split is another"),
    ],
)
def test_what_cannot_be_restored_is_said_and_the_run_goes_on(case, before, after, reason, capsys, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_EPISODE_STEPS", 40)
    run(case, data=before)
    assert run(case, "3.ckpt", data=after)[3].current_epoch == 5
    assert reason in capsys.readouterr().out


class Shop(gym.Env):
    """Reads one setting when it resets and one at each step, warms up in `reset`, and looks ahead in a copy."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,)), gym.spaces.Discrete(2)

    def __init__(self, days=20):
        self.days, self.noise, self.looks = days, 1.0, True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.level = self.days, 0.0
        return self.step(0)[0], {}

    def step(self, action):
        if self.looks:
            twin = copy.copy(self)
            twin.looks = False
            twin.step(0)
        self.left, self.level = self.left - 1, self.level + self.noise * self.np_random.normal()
        return np.float32([self.level]), float(action), self.left == 0, False, {}


class SavingShop(Shop):
    def state_dict(self):
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("env", [Shop, SavingShop])
def test_settings_that_a_curriculum_changes_come_back_as_they_were(env, capsys):
    case = (rp.PPO, env, {"curriculum": {"days": {"hold": [[0, 20], [90, 7]]}, "noise": [[0, 1], [160, 3]]}})
    assert_same_bits(run(case, strategy="stock"), run(case, "3.ckpt", strategy="stock"))
    assert "differ" not in capsys.readouterr().out


def test_a_changed_argument_wins_over_the_saved_state(capsys):
    run((rp.PPO, SavingShop, {}))
    assert run((rp.PPO, SavingShop, {"env_kwargs": {"days": 3}}), "3.ckpt")[2][-1]["episode/length_mean"] < 5
    assert "env_kwargs or wrappers have changed" in capsys.readouterr().out


@pytest.mark.parametrize("env", [Shop, SavingShop])
def test_a_recording_of_a_resumed_run_goes_on_in_mid_episode(env):
    case = (rp.PPO, env, {"num_envs": 1})
    assert_same_bits(run(case, record_dir="whole"), run(case, "3.ckpt", record_dir="rest"))
    whole, rest = (rp.read_episodes(folder).groups[""] for folder in ("whole", "rest"))
    assert rest.starts.tolist() == [48 % 19, 0, 0]
    np.testing.assert_array_equal(rest.columns["obs"], whole.columns["obs"][48:])


def test_a_mapping_that_would_come_back_as_another_kind_is_refused():
    with pytest.raises(TypeError, match="defaultdict is not plain data"):
        packed({"orders": defaultdict(int)})
    assert repr(unpacked(packed(Counter("aab")))) == repr(Counter("aab"))


def test_an_environment_that_the_user_built_is_left_as_it_was():
    env = gym.make("CartPole-v1")
    run((rp.PPO, env, {"num_envs": 1}), max_epochs=1)
    assert not {"step", "reset"} & set(vars(env))


@given(
    st.recursive(
        st.none()
        | st.integers()
        | st.text()
        | hnp.arrays(hnp.scalar_dtypes().filter(lambda d: d.kind in "biuf"), hnp.array_shapes(min_dims=0, min_side=0)),
        lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(max_size=3), inner),
        max_leaves=5,
    )
)
def test_packing_keeps_every_type_and_bit(value):
    assert repr(unpacked(packed(value))) == repr(value)


RANKS = """

from tests.envs.resuming import assert_same_bits, run
if __name__ == "__main__":
    for case in ("ppo", "turn-based dqn", "coma", "marwil streamed", "cql", "sac"):
        options = dict(strategy="ddp", devices=2)
        assert_same_bits(whole := run(case, **options), run(case, "3.ckpt", **options))
        assert whole[3].lightning_module.is_plain()  # else it acts through torch, slowly and with other rounding
        whole[3].strategy.barrier()
    print("compared")
"""


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_their_checkpoint_resumes_on_one(capsys):
    Path("ranks.py").write_text(RANKS)
    result = python("ranks.py")
    assert (result.returncode, result.stdout.count("compared")) == (0, 2), result.stderr
    assert "differ" not in result.stdout
    steps = rp.load("3.ckpt").counters.env_steps
    logged = run("sac", "3.ckpt", data={"iteration_steps": 4})[2]
    assert logged[0]["train/buffer_steps"] > 0.9 * steps  # the steps of both ranks
    assert "from 2 ranks, not 1" in capsys.readouterr().out


class Seasons(Shop):
    """Its episodes so far show only later."""

    episodes = 0

    def reset(self, **how):
        self.episodes += 1
        return super().reset(**how)


def test_state_that_has_not_shown_yet_is_named(capsys):
    run((rp.PPO, Seasons, {}))
    run((rp.PPO, Seasons, {}), "3.ckpt")
    assert "may differ from an unbroken one: Seasons.episodes is not as it was" in capsys.readouterr().out


def test_another_path_or_version_of_torch_is_named(capsys, monkeypatch):
    run("ppo")
    run("ppo", "4.ckpt", strategy="traced")
    assert "the path was stock, and is traced" in capsys.readouterr().out
    monkeypatch.setattr(torch, "__version__", "99")
    run("ppo", "4.ckpt")
    assert "and is 99" in capsys.readouterr().out


@pytest.mark.parametrize("trainer", [rp.Trainer, L.Trainer])
def test_a_checkpoint_from_within_an_iteration_does_not_pass_for_exact(trainer, capsys):
    run("ppo", trainer=trainer, max_steps=3)[3].save_checkpoint("cut.ckpt", weights_only=False)
    run("ppo", "cut.ckpt", trainer=trainer)
    assert "within an iteration" in capsys.readouterr().out


class Wordle(SavingShop):
    secret = "crane"

    def reset(self, **how):
        result = super().reset(**how)
        self.secret = str(self.np_random.choice(["elephants", "crocodiles", "orangutans", "butterflies"]))
        return result

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(len(self.secret) * action), *rest


def test_state_with_the_name_of_a_credential_comes_back():
    assert_same_bits(run((rp.PPO, Wordle, {})), run((rp.PPO, Wordle, {}), "3.ckpt"))
