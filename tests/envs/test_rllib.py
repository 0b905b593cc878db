"""Environments in the style of RLlib's MultiAgentEnv."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import rlpolicy as rp
from rlpolicy.checkpoints.migrations import upgrade_actions
from rlpolicy.envs.factory import is_multi_agent
from rlpolicy.envs.rllib import MultiAgentEnv
from rlpolicy.packing import as_columns, as_rows, packed, unpacked
from tests.envs.crowds import Market
from tests.envs.observing import RolloutLog
from tests.envs.resuming import SMALL, assert_same_bits, run
from tests.games import gather, transitions
from tests.toys import History, fit

BOX, TWO, THREE = spaces.Box(0, 99, (1,)), spaces.Discrete(2), spaces.Discrete(3)
ON = {"__all__": False}


class Play(MultiAgentEnv):
    """Follows a script: who is observed at the reset, and then each step's `(observed, rewards, flags, flags)`."""

    observation_space, action_space = BOX, TWO

    def __init__(self, first, steps, agents="ab"):
        self.agents, self.first, self.steps = list(agents), first, steps
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {agent: np.float32([0]) for agent in self.first}, {}

    def step(self, actions):
        observed, *others = self.steps[self.time]
        self.time += 1
        return {agent: np.float32([self.time]) for agent in observed}, *others, {}


@pytest.mark.parametrize(
    ("first", "steps", "a", "b"),
    [
        pytest.param(
            "a",
            [("b", {"a": 1, "b": 50}, ON, {}), ("a", {"a": 2, "b": 4}, ON, {}), ("", {"b": 8}, {"__all__": True}, {})],
            [(0, 3, 2, False, False), (2, 0, 2, True, False)],
            [(1, 12, 1, True, False)],
            id="turns, and rewards for the one that waits",
        ),
        pytest.param(
            "ab",
            [("ab", {"a": 1, "b": None}, {"a": True}, {}), ("b", {"a": 9, "b": 2}, {"a": True}, {"__all__": True})],
            [(0, 1, 1, True, False)],
            [(0, 0, 1, False, False), (1, 2, 2, False, True)],
            id="a last observation is not acted on",
        ),
        pytest.param(
            "ab",
            [("ab", {}, {"a": True, "b": False, "__all__": True}, {"b": True, "__all__": False})],
            [(0, 0, 1, True, False)],
            [(0, 0, 1, False, True)],
            id="an agent's own truncation wins",
        ),
        pytest.param(
            "ab",
            [("ab", {}, {"a": True, **ON}, {"b": True, **ON})],
            [(0, 0, 1, True, False)],
            [(0, 0, 1, False, True)],
            id="every agent has ended",
        ),
        pytest.param(
            "a",
            [("", {}, {"a": True, **ON}, {}), ("b", {}, ON, {}), ("b", {"b": 1}, ON, True)],
            [(0, 0, 0, True, False)],
            [(2, 1, 3, False, True)],
            id="nobody for a step, and then Gymnasium's time limit",
        ),
    ],
)
def test_transitions_follow_who_is_observed(first, steps, a, b):
    rollouts, [stats] = gather(lambda: Play(first, steps), 2 * len(steps))
    assert (transitions(rollouts, 0), transitions(rollouts, 1)) == (a * 2, b * 2)
    assert stats.lengths == [len(steps)] * 2


def declaring(base=gym.Env, **attributes):
    return type("Own", (base,), attributes)


BY_AGENT = {"observation_spaces": {0: BOX, 1: TWO}, "action_spaces": {0: TWO, 1: THREE}}
AS_DICTS = {"observation_space": spaces.Dict({0: BOX, 1: TWO}), "action_space": spaces.Dict({0: TWO, 1: THREE})}
METHODS = {"get_observation_space": lambda _, a: (BOX, TWO)[a], "get_action_space": lambda _, a: (TWO, THREE)[a]}


@pytest.mark.parametrize(
    "env",
    [
        declaring(possible_agents=[0, 1], **BY_AGENT),
        declaring(agents=[0], **BY_AGENT),
        declaring(object, reset=None, step=None, close=lambda _: None, **BY_AGENT),
        declaring(agents=[0, 1], **METHODS),
        declaring(_agent_ids={1, 0}, **AS_DICTS),
        declaring(type("MultiAgentEnv", (gym.Env,), {}), **AS_DICTS),
        lambda: gym.wrappers.TimeLimit(declaring(MultiAgentEnv, **BY_AGENT)(), 5),
    ],
)
def test_every_way_to_declare_agents_and_spaces(env):
    found = rp.RolloutDataModule(env, 1).agent_spaces()
    assert (list(found.observations.items()), found.actions) == ([(0, BOX), (1, TWO)], {0: TWO, 1: THREE})


def test_one_policy_that_steers_all_agents_stays_a_single_agent():
    assert not is_multi_agent(declaring(possible_agents=[0, 1], **AS_DICTS)())
    joint = gym.Wrapper(declaring(MultiAgentEnv, **BY_AGENT)())
    assert is_multi_agent(joint)
    joint.action_space = spaces.MultiDiscrete([2, 3])
    assert not is_multi_agent(joint)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (declaring(MultiAgentEnv, observation_space=BOX, action_space=TWO), "Own must set self.possible_agents"),
        (declaring(possible_agents=[0, 1, 2], **BY_AGENT), "Own has no observation space for the agent 2"),
        (lambda: Play("c", []), "the agent 'c', which is not in its possible_agents"),
        (lambda: Play("a", [("a", {}, ON)]), r"step\(\) must return \(observations, rewards"),
        (declaring(observation_space=BOX, action_space=TWO, reset=lambda *_, **__: ({"a": 1}, {})), "MultiAgentEnv"),
    ],
)
def test_faults_are_named(env, message):
    with pytest.raises(rp.RLPolicyError, match=message):
        fit(rp.PPO(), env)


def test_an_episode_that_waits_for_ever_is_stopped(monkeypatch):
    monkeypatch.setattr("rlpolicy.envs.multi_agent._MAX_EMPTY_STEPS", 5)
    with pytest.raises(rp.EnvError, match="no agent has been alive for 5 steps"):
        rp.evaluate("random", lambda: Play("a", [("", {}, {"a": True, **ON}, {})] * 6))


def test_it_is_checked_trained_scored_and_recorded():
    how, history = {"env_kwargs": {"buyers": 2}}, History()
    assert rp.check_env(Market, 20, **how).ok
    policy = rp.MultiAgent({"seller": "MAPPO", "buyers": lambda obs: 1}, {"seller": "seller", "*": "buyers"})
    fit(policy, Market, 1, {"callbacks": [history]}, episode_metrics=["sales"], **how)
    assert (history.rows[-1]["episode/sales"], history.rows[-1]["episode/length_mean"]) == (2, 4)
    scores = rp.record(policy, Market, "steps", 1, env_kwargs={"config": {"buyers": 2}}).evaluation
    assert scores.mean_agent_returns == {"seller": 2, "0": 1, "1": 1}
    assert sorted(episode["rewards"].tolist() for episode in rp.read_episodes("steps")) == [[1], [1], [1, 1]]


@pytest.mark.slow
def test_workers_give_the_same_steps_and_a_run_resumes_exactly(capsys):
    case, logs = (lambda: rp.PPO(**SMALL), Market, {"env_kwargs": {"buyers": 11}}), [RolloutLog(), RolloutLog()]
    for log, how in zip(logs, ({}, {"vectorization": "workers", "num_workers": 1}), strict=True):
        run(case, data=how, max_epochs=2, callbacks=[log])
    np.testing.assert_equal(*([x.numpy() for x in log.batches[-1][""].values()] for log in logs))
    case = *case[:2], case[2] | {"vectorization": "runners", "num_workers": 1, "rollout_steps": 15}
    assert_same_bits(run(case, max_epochs=3), run(case, "1.ckpt", max_epochs=3))
    assert "differ" not in capsys.readouterr().out


LEAVES = st.sampled_from([np.int64(1), np.int64(2), np.float32(3), 4, np.zeros(2), np.ones(2), np.array(5), (6, 7)])


@given(st.lists(st.dictionaries(st.sampled_from(["a", "b", 0]), LEAVES), max_size=3) | st.lists(LEAVES, max_size=3))
def test_an_episodes_actions_come_back_from_their_columns(actions):
    assert repr(as_rows(unpacked(packed(as_columns(actions))))) == repr(actions)


def test_actions_that_were_saved_one_by_one_are_read():
    assert as_rows(upgrade_actions({"actions": [{"a": 1}], "arrays": False})) == [{"a": 1}]
    assert repr(as_rows(upgrade_actions({"actions": np.int64([1]), "arrays": True}))) == "[array(1)]"
