import lightning as L
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlpolicy as rp
from rlpolicy.strategies.paths import unsupported_reason
from tests.games import Nim, Squad, Timetable
from tests.toys import Counter, assert_same_state, fit


class Shop(Counter):
    """Reports its sales in one reused `info`, which its reset clears."""

    def __init__(self, length=3, terminate=True):
        super().__init__(length, terminate, reward=2.0)
        self.info = {"kpi": {"sold": np.zeros(1)}}

    def reset(self, *, seed=None, options=None):
        self.info["kpi"]["sold"][:] = 0
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        self.info["kpi"]["sold"] += 10
        obs, *outcome, _ = super().step(action)
        return obs.copy(), *outcome, self.info


class Log(rp.Callback):
    def __init__(self):
        self.episodes, self.rollouts = [], []

    def on_episode_end(self, trainer, policy, episode):
        self.episodes.append(episode)

    def on_rollout_end(self, trainer, policy, rollout):
        self.rollouts.append(rollout)
        self.columns = {name: set(batch) for name, batch in rollout.batches.items()}


def logged(policy, env, iterations=2, **data):
    log = Log()
    fit(policy, env, iterations, {"callbacks": [log]}, **data)
    assert [id(e) for rollout in log.rollouts for e in rollout.episodes] == list(map(id, log.episodes))
    assert len(log.episodes) == policy.counters.episodes > 0
    assert sum(rollout.env_steps for rollout in log.rollouts) == policy.counters.env_steps
    return log


@pytest.mark.parametrize("policy_class", [rp.PPO, rp.DQN])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_each_episode_comes_with_its_own_last_info(policy_class, mode):
    shops = iter([Shop(3), Shop(5, terminate=False)])
    make = shops.__next__ if mode is None else lambda: SyncVectorEnv([shops.__next__] * 2, autoreset_mode=mode)
    log = logged(policy_class(), make)
    assert [e.env_index for e in log.episodes[:3]] == [0, 1, 0]
    for episode in log.episodes:
        length = (3, 5)[episode.env_index]
        assert (episode.length, episode.total_reward, episode.terminated) == (length, 2 * length, length == 3)
        assert episode.info == {"kpi": {"sold": 10 * length}}
    assert log.rollouts[0].batch["rewards"].shape[1] == 2
    assert "advantages" not in log.columns[""]


@pytest.mark.parametrize("member", ["PPO", "DQN"])
def test_several_agents_come_with_their_returns_and_last_infos(member):
    class Leaving(Timetable):
        def step(self, actions):
            return *super().step(actions)[:4], {agent: {"left": self.time} for agent in actions}

    policy = rp.MultiAgent({"a": member, "b": "random"})
    log = logged(policy, Leaving, env_kwargs={"turns": {"a": [0], "b": [0, 1, 2]}})
    assert [e.env_index for e in log.episodes[:4]] == [0, 1, 0, 1]
    for episode in log.episodes:
        assert (episode.length, episode.total_reward, episode.terminated) == (3, 112, False)
        assert episode.agent_returns == episode.policy_returns == {"a": 1, "b": 111}
        assert episode.info == {"a": {"left": 1}, "b": {"left": 3}}
    assert log.rollouts[0].agents == {"a": ["a"], "b": ["b"]}
    with pytest.raises(rp.ConfigError, match=r"batches\[NAME\]"):
        _ = log.rollouts[0].batch


def test_a_turn_based_game_reports_its_winner():
    [episode, *_] = logged(rp.PPO(), Nim, env_kwargs={"stones": 1}).episodes
    assert (episode.agent_returns, episode.terminated) == ({"first": 1, "second": -1}, True)
    assert episode.info == {"first": {}, "second": {}}


def test_a_plain_lightning_callback_is_heard_and_changes_nothing():
    class Lengths(L.Callback):
        def on_episode_end(self, trainer, policy, episode):
            lengths.append(episode.length)

    lengths, policies = [], []
    for callbacks in ([rp.Callback()], [Lengths(), Log()]):
        L.seed_everything(0)
        policies.append(rp.PPO())
        trainer = fit(policies[-1], Shop, 1, {"callbacks": callbacks})
        assert unsupported_reason(trainer) is None
        assert bool(trainer.datamodule._hooks) == (len(callbacks) == 2)
    assert lengths == [3] * 10
    assert_same_state(*policies)


class Scalar(rp.Policy):
    learns_from = "replay"

    def training_step(self, batch, batch_idx):
        return -self.action_distribution(batch).logp(batch["actions"]).mean()


class TreeSquad(Squad):
    def action_space(self, agent):
        return spaces.MultiDiscrete([2, 2])

    def show(self, won):
        return super().show(won)[0], {agent: {"valid_action_tree": {0: {1: {}}}} for agent in self.agents}


@pytest.mark.parametrize("env", ["rlpolicy/Harvest-v0", TreeSquad])
def test_replay_refuses_trees_that_only_the_environment_announces(env):
    policy = Scalar()
    with pytest.raises(rp.ConfigError, match="cannot learn from replay"):
        fit(policy, env)
    assert policy.limited_by is None
