import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import rlpolicy as rp
from tests.games import Timetable
from tests.toys import Counter, History, fit

NAMES = {"cost": "sum", "kpi.level": "mean", "won": "last", "time": "last"}
TRUTH = {"cost": 6, "kpi.level": 20, "won": 1, "time": 3}


class Shop(Counter):
    observation_space = spaces.Dict(time=spaces.Box(0, 9, (1,)))

    def reset(self, **kwargs):
        return {"time": super().reset(**kwargs)[0]}, {"cost": 100.0}

    def step(self, action):
        time, reward, ended, _, _ = super().step(action)
        info = {"cost": float(time[0]), "kpi": {"level": 10 * time[0]}} | ({"won": True} if ended else {})
        return {"time": time.copy()}, reward, ended, False, info


def vector(mode):
    return lambda: gym.vector.SyncVectorEnv([Shop] * 2, autoreset_mode=mode)


@pytest.mark.parametrize("env", [Shop, *map(vector, AutoresetMode)])
def test_keys_are_reduced_over_each_episode_in_training_and_in_evaluation(env):
    policy, history = rp.PPO(), History()
    fit(policy, env, 2, {"callbacks": [history]}, episode_metrics=NAMES)
    assert {name: history.rows[-1][f"episode/{name}"] for name in NAMES} == TRUTH
    assert rp.evaluate(policy, env, 3, episode_metrics=NAMES).metrics == {k: [v] * 3 for k, v in TRUTH.items()}


def test_a_step_has_the_mean_over_the_agents_that_report_or_the_teams_own_value():
    class Reporting(Timetable):
        def step(self, actions):
            return *super().step(actions)[:4], {"a": {"kills": 1}, "b": {"kills": 2}, "battle_won": self.time == 3}

    history = History()
    fit(rp.PPO(), Reporting, 1, {"callbacks": [history]}, episode_metrics={"kills": "sum", "battle_won": "last"})
    assert (history.rows[0]["episode/kills"], history.rows[0]["episode/battle_won"]) == (4.5, 1)


def test_a_misspelt_key_is_pointed_out():
    with pytest.warns(UserWarning, match="'cots'.*Did you mean 'cost'"):
        fit(rp.PPO(), Shop, episode_metrics=["cots"])


@pytest.mark.parametrize("value", ["3", np.nan, [1, 2]])
def test_a_value_must_be_one_finite_number(value):
    class Odd(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"x": value}

    with pytest.raises(rp.EnvError, match="'x', which episode_metrics names, must be one finite number"):
        fit(rp.PPO(), Odd, episode_metrics=["x"])


def test_an_unknown_reduction_is_refused():
    with pytest.raises(rp.ConfigError, match=r"episode_metrics\.cost must be one of last, sum, mean"):
        rp.RolloutDataModule(Shop, episode_metrics={"cost": "total"})
