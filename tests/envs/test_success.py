"""`is_success` or `success` in an episode's last info is logged without being asked for."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import rlpolicy as rp
from rlpolicy.envs.episode_metrics import EpisodeMetrics
from tests.games import Nim
from tests.toys import Counter, History, fit


class Fourth(Counter):
    """Every fourth episode of two steps succeeds. Each claims success before its end."""

    def __init__(self, key="is_success", tells_failure=True):
        super().__init__(length=2)
        self.key, self.tells_failure, self.episodes = key, tells_failure, 0

    def step(self, action):
        *result, _ = super().step(action)
        self.episodes += result[2]
        success = not result[2] or self.episodes % 4 == 0
        return *result, {self.key: np.float32(success)} if success or self.tells_failure else {}


def rates(env, **data):
    fit(rp.PPO(hidden_sizes=[]), env, 4, {"callbacks": [history := History()]}, minibatch_size=4, **data)
    return [row.get("episode/success_rate") for row in history.rows]


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_training_logs_the_share_of_episodes_that_succeed(key):
    assert rates(partial(Fourth, key), rollout_steps=4) == [0, 1 / 4, 1 / 6, 1 / 4]


def test_an_environment_that_reports_only_successes_has_failed_in_the_other_episodes():
    assert rates(partial(Fourth, tells_failure=False), rollout_steps=4) == [None, 1 / 4, 1 / 6, 1 / 4]
    result = rp.evaluate(fit(rp.PPO(), Counter).model, Fourth(tells_failure=False), episodes=5)
    assert result.metrics == {"success_rate": [0, 0, 0, 1, 0]}


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
@pytest.mark.parametrize("tells_failure", [True, False])
def test_vector_environments_report_it_in_every_autoreset_mode(mode, tells_failure):
    envs = gym.vector.SyncVectorEnv([partial(Fourth, tells_failure=tells_failure)] * 2, autoreset_mode=mode)
    steps = 6 if mode is gym.vector.AutoresetMode.NEXT_STEP else 4  # two episodes of each copy
    assert rates(envs, rollout_steps=steps)[1:] == [1 / 4, 1 / 6, 1 / 4]


def test_the_terminal_shows_it_beside_the_length_and_the_latest_evaluation(capsys):
    options = {"enable_progress_bar": True, "eval_every_steps": 32, "eval_episodes": 1}
    fit(rp.PPO(), Fourth, 1, options)
    assert "mean return 2 | length 2 | success 25% | eval return 2 | eval success " in capsys.readouterr().out


def test_several_agents_count_by_their_share_and_other_values_under_the_key_are_left_alone():
    metrics = EpisodeMetrics(None, 1)
    for value in ("yes", None, 3, [1, 0], {"a": 1}, float("nan")):
        metrics.note_last(0, {"success": value})
        metrics.end(0)
    assert metrics.take() == {}
    for info in ({}, {"success": True}, {"success": False}, {"is_success": 1}):
        metrics.note_last(0, {"agent": info}, info)
    metrics.end(0)
    assert metrics.take() == {"success_rate": [0.5]}


def test_each_agent_counts_with_the_info_at_its_own_end():
    class Judged(Nim):
        def step(self, action):
            super().step(action)
            for agent in self.agents:
                self.infos[agent] = self.infos[agent] | {"is_success": agent == "first"}

    assert fit(rp.PPO(), Judged, minibatch_size=16).callback_metrics["episode/success_rate"] == 0.5
