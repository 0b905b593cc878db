"""Environments that raise one of the exceptions in `restart_on`."""

import json

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlpolicy as rp
from rlpolicy.cli.main import main
from rlpolicy.envs import restarts
from tests.envs.simulators import Crew, Ticker
from tests.envs.test_worker_faults import fit_with, rows_of
from tests.toys import fit

OPTIONS = {"restart_on": (LookupError,), "curriculum": {"level": 2.0}}


@pytest.mark.filterwarnings("ignore:Rebuilding environment 2, which raised KeyError")
@pytest.mark.parametrize(
    ("make", "env", "vectorization"),
    [(rp.PPO, Ticker, "sync"), (rp.MAPPO, Crew, "sync"), (rp.PPO, Ticker, "workers"), (rp.MAPPO, Crew, "runners")],
)
def test_only_the_episode_that_raised_is_lost(make, env, vectorization):
    options = OPTIONS | {"vectorization": vectorization} | ({} if vectorization == "sync" else {"num_workers": 1})
    _, seen = fit_with(("raise", 9), make(), env, options, record_dir="steps")
    agents = 1 if env is Ticker else 2
    for row in range(3 * agents):
        obs, new_obs, rewards, _, truncateds = rows_of(seen, row)
        is_hit = row >= 2 * agents
        times = np.array([*range(8), *range(23)] if is_hit else range(32)) % 5
        assert obs[:, 1].tolist() == times.tolist()
        assert torch.equal(new_obs, obs + torch.tensor([0, 1]))
        assert (rewards == 2).all()  # the new environment has the curriculum's value too
        assert truncateds.nonzero().flatten().tolist() == [7] * is_hit
        assert len(set(obs[times == 0, 0].tolist())) == (times == 0).sum()  # no episode is played again
    assert {episode["total_reward"] for episode in seen.episodes} == {10 * agents}
    assert sum(map(len, rp.read_episodes("steps"))) == 95 * agents


class Remote(Ticker):
    """Each call takes the next entry of `script`, and fails if that is its name."""

    script = ()

    def check(self, name):
        if Remote.script[:1] == [name]:
            raise ConnectionResetError(Remote.script.pop(0))

    def __init__(self):
        self.check("build")
        super().__init__()

    def reset(self, **how):
        self.check("reset")
        return super().reset(**how)

    def step(self, action):
        self.check("step")
        return super().step(action)


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(restarts, "time", type("Clock", (), {"sleep": (slept := []).append}))
    return slept


def test_a_simulator_that_is_down_for_a_while_is_waited_for(pauses):
    Remote.script = ["reset", "build", "reset", "step"]
    with pytest.warns(UserWarning, match="Rebuilding environment 0"):
        trainer = fit(rp.PPO(), Remote, num_envs=1, restart_on=["ConnectionError"])
    assert pauses == [0, 1, 2, 4]
    assert trainer.lightning_module.counters.env_steps == 15


@pytest.mark.parametrize("script", [["step"] * 9, ["step"] + ["build"] * 9, ["reset"] * 9])
def test_one_that_stays_down_stops_the_run(script, pauses):
    Remote.script = list(script)
    with pytest.warns(UserWarning, match="Rebuilding"), pytest.raises(rp.EnvError, match="failed 6 times in a row"):
        fit(rp.PPO(), Remote, num_envs=1, restart_on=ConnectionError)
    assert sum(pauses) == 15


@pytest.mark.parametrize("env", [Ticker, Crew])
def test_an_evaluation_plays_the_episode_again(env, pauses):
    def make():
        built = env()
        built.how, built.at = "raise", 8  # so each copy gets through one episode of five steps
        return built

    options = {"eval_every_steps": 8, "eval_episodes": 4}
    with pytest.warns(UserWarning, match="Rebuilding") as caught:
        trainer = fit(rp.PPO(), make, 1, options, rollout_steps=4, restart_on=KeyError, episode_metrics={"paid": "sum"})
    assert sum("Rebuilding" in str(warning.message) for warning in caught) == 3
    assert trainer.callback_metrics["eval/return_mean"] == (5 if env is Ticker else 10)
    assert env is Crew or trainer.callback_metrics["eval/paid"] == 5
    assert not any(pauses)


def test_other_exceptions_stop_the_run():
    with pytest.raises(KeyError, match="no such shelf"):
        fit_with(("raise", 4), rp.PPO(), Ticker, {"restart_on": [ConnectionError]})


def test_exceptions_are_kept_and_matched_by_name():
    data = rp.RolloutDataModule(Ticker, restart_on=(OSError, "json:JSONDecodeError"))
    assert data.arguments["init_args"]["restart_on"] == ["OSError", "json.JSONDecodeError"]
    assert data.envs.restarts.applies_to(json.JSONDecodeError("", "", 0))
    assert not data.envs.restarts.applies_to(ValueError())
    with pytest.raises(rp.ConfigError, match=r"Did you mean.*ConnectionError"):
        rp.RolloutDataModule(Ticker, restart_on=["ConectionError"])
    with pytest.raises(rp.ConfigError, match="one environment at a time"):
        _ = rp.RolloutDataModule(lambda: gym.vector.SyncVectorEnv([Ticker]), restart_on=[OSError]).envs


@pytest.mark.slow
def test_a_checkpoint_may_name_exceptions_because_they_are_not_imported():
    fit(rp.PPO(), "CartPole-v1", restart_on=["no_such_module.Crashed"]).save_checkpoint("a.ckpt")
    assert main(["fit", "--ckpt_path", "a.ckpt", "--total_steps", "64", "--trainer.strategy", "stock"]) == 0
