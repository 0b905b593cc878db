import copy
import json
from functools import partial

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces

from rlpolicy.cli.main import main
from rlpolicy.evaluation.checking import check_env
from tests.games import Nim, Squad, Timetable, Unlike
from tests.toys import Counter, Masked, Strict, Wanderer


def spoiled(change, at=2, env=Counter):
    """An environment whose step `at` of each episode returns `change(obs, reward, terminated, truncated, info)`."""

    class Spoiled(gym.Wrapper):
        def reset(self, **kwargs):
            self.time = 0
            return super().reset(**kwargs)

        def step(self, action):
            self.time += 1
            result = super().step(action)
            return change(*result) if self.time == at else result

    return lambda: Spoiled(env())


class Leaky(Counter):
    def step(self, action):
        self.reward += 1
        return super().step(action)


class Unseeded(Counter):
    def reset(self, *, seed=None, options=None):
        return np.float32([np.random.default_rng().random()]), {}

    def step(self, action):
        return self.buffer, 0, True, False, {}


class OldGym(Counter):
    def reset(self, *, seed=None, options=None):
        return self.buffer


def test_the_figures_are_those_of_the_environment():
    report = check_env(spoiled(lambda *step: (*step[:4], {"kpi": {"sold": 1}, "name": "x"})), steps=10)
    assert (report.ok, report.steps, report.returns, report.lengths) == (True, 12, [3] * 4, [3] * 4)
    assert {name: (seen.min, seen.max) for name, seen in report.ranges.items()} == {"obs": (0, 3), "reward": (1, 1)}
    assert (report.info_keys, report.masks, report.notes, report.mean_return) == (["kpi.sold"], None, [], 3)
    assert report.steps_per_second == 12 / report.seconds > 0


@pytest.mark.parametrize(
    ("source", "name"), [("obs", "obs['action_mask']"), ("info", "info['action_mask']"), ("method", "action_masks()")]
)
@pytest.mark.slow
def test_actions_are_even_among_the_legal_ones(source, name):
    report = check_env(Masked, 400, env_kwargs={"source": source}, num_envs=1)
    assert (report.faults, report.masks, report.legal_share) == ([], name, 0.5)
    assert report.mean_return == pytest.approx(4.5, abs=0.53)  # three standard errors


def test_the_return_is_that_beneath_reward_wrappers():
    report = check_env(Counter, 6, wrappers=["NormalizeReward"])
    assert (report.faults, report.returns) == ([], [3, 3])


@pytest.mark.slow
def test_healthy_environments_pass():
    class Seeded(Strict):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                self.observation_space.seed(seed)
            return super().reset(seed=seed)

    seen = spaces.Dict(
        a=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3], start=[-1, 4])]),
        b=spaces.Box(0, 255, (4, 4, 3), np.uint8),
        c=spaces.Sequence(spaces.Dict(x=spaces.Discrete(3, start=1))),
    )
    done = spaces.Dict(a=spaces.Box(-3, 7, (2,), np.int32), b=spaces.Discrete(2, start=5), c=spaces.Box(0, np.inf))
    rounded = gym.wrappers.TransformObservation(Counter(), lambda _: np.array([0.7]), spaces.Box(0, 0.7))
    envs = [
        "CartPole-v1",
        "Pendulum-v1",
        "Taxi",
        "rlpolicy/Harvest-v0",
        lambda: Seeded(copy.deepcopy(seen), done),
        rounded,
    ]
    for env in [*envs, Nim, Unlike, "mpe2:mpe/simple_spread-v4", lambda: Squad(masked=True)]:
        assert check_env(env, 60, max_entities=100).faults == [], env


def test_several_agents_are_summed_and_grouped_by_their_spaces():
    report = check_env(Timetable, 3, env_kwargs={"turns": {"a": [0], "b": [0, 2]}})
    assert (report.agents, report.returns, list(report.ranges)) == (["a", "b"], [112], ["obs", "reward"])
    assert check_env(Unlike, 3).action_spaces == {"agent_0: actions": "Discrete(4)", "agent_2: actions": "Discrete(5)"}


class Stuck(Nim):
    def observe(self, agent):
        return super().observe(agent) | {"action_mask": np.int8([agent == "first", 0])}


class Endless(Squad):
    def __init__(self):
        super().__init__(length=np.inf)


Truncating = partial(Counter, terminate=False)


class ListedInfos(Squad):
    def step(self, actions):
        return *super().step(actions)[:4], [{}, {}]


class FailsToClose(Counter):
    def close(self):
        raise OSError("busy")


class SharedClock(Counter):
    shared = np.zeros(1, np.float32)

    def __init__(self):
        super().__init__(length=4)
        self.buffer = self.shared

    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        return obs, reward, bool(obs[0] >= self.length), truncated, info


class OnePort(Counter):
    is_taken = False

    def __init__(self):
        super().__init__()
        if OnePort.is_taken:
            raise OSError("address in use")
        OnePort.is_taken = True

    def close(self):
        OnePort.is_taken = False


class Alternating(pettingzoo.AECEnv):
    """Six moves, each of which pays the mover 1."""

    def __init__(self, clears=True, accumulates=True):
        self.clears, self.accumulates, self.possible_agents, self.metadata = clears, accumulates, ["a", "b"], {}

    def observation_space(self, agent):
        return spaces.Discrete(1)

    action_space = observation_space

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves, self.infos = ["a", "b"], "a", 0, {"a": {}, "b": {}}
        self.rewards, self._cumulative_rewards = dict.fromkeys("ab", 0), dict.fromkeys("ab", 0)
        self.terminations, self.truncations = dict.fromkeys("ab", False), dict.fromkeys("ab", False)

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        if self.clears:
            self._cumulative_rewards[mover] = 0
        self.moves += 1
        self.rewards = {agent: float(agent == mover) for agent in "ab"}
        self.terminations, self.agent_selection = dict.fromkeys("ab", self.moves == 6), "ab"[self.moves % 2]
        return self._accumulate_rewards() if self.accumulates else None


class LiveState(Timetable):
    """Its state lists the agents that are alive, of which there are none after the time limit."""

    def state(self):
        return np.stack([self.buffers[agent] for agent in self.agents])


class DictState(Squad):
    def state(self):
        return {"cue": self.cue}


class Studious(Alternating):
    def step(self, action):
        torch.ones(1, requires_grad=True).square().backward()
        return super().step(action)


def test_the_audit_of_rewards_runs_with_gradients_too():
    assert check_env(Studious, 6).faults == []


def test_a_fault_is_not_named_after_the_words_in_its_message():
    env = spoiled(lambda obs, reward, *rest: (obs, reward, "mask", False, {}))
    assert [fault.kind for fault in check_env(env, 6).faults] == ["interface"]


FAULTS = [
    (LiveState, "state", "At step 3 of episode 1: state() must also work after an episode's last step"),
    (DictState, "state", "must set self.state_space. Only algorithms that call state()"),
    (spoiled(lambda _, *rest: (np.float32([-1]), *rest)), "outside_space", "step 2 of episode 1: obs is -1.0, outside"),
    (spoiled(lambda _, *rest: (np.float32([2000]), *rest), 3, Truncating), "outside_space", "obs is 2000.0"),
    (spoiled(lambda _, *rest: (np.zeros(2), *rest)), "outside_space", "has shape (2,)"),
    (spoiled(lambda _, *rest: (None, *rest), 3, Truncating), "outside_space", "must be numbers"),
    (spoiled(lambda _, *rest: (16, *rest), 1, lambda: gym.make("FrozenLake-v1")), "outside_space", "is 16, outside"),
    (
        spoiled(lambda _, *rest: (np.float32([np.nan]), *rest)),
        "not_finite",
        "(obs) of environment 0 holds nan",
    ),
    (spoiled(lambda obs, _, *rest: (obs, 1e300, *rest)), "not_finite", "inf as a float32"),
    (spoiled(lambda obs, _, *rest: (obs, [1, 2], *rest)), "interface", "one number"),
    (spoiled(lambda obs, _, *rest: (obs, np.ones(2), *rest)), "interface", "one number"),
    (spoiled(lambda *step: step[:4]), "interface", "step() must return"),
    (OldGym, "interface", "reset() must return"),
    (spoiled(lambda *step: 1 / 0), "exception", "raised ZeroDivisionError"),
    (spoiled(lambda *step: 1 / 0), "exception", "The action was"),
    (spoiled(lambda *step: (*step[:4], {"action_mask": np.zeros(4)}), env=Masked), "mask", "allows nothing"),
    (spoiled(lambda *step: (*step[:4], {"action_mask": np.ones(3)}), env=Masked), "mask", "4 zeros and ones"),
    (spoiled(lambda *step: (*step[:4], {}), env=Masked), "mask", "info has no 'action_mask'"),
    (spoiled(lambda *step: (*step[:4], {"action_mask": [1, 1]})), "mask", "return it from both"),
    (spoiled(lambda *step: (*step[:4], {"legal_moves": [1]}), 1), "mask", "set the policy's mask_key"),
    (ListedInfos, "interface", "each a dict by agent"),
    (FailsToClose, "exception", "Outside the episodes: the environment raised OSError"),
    (SharedClock, "shared_state", "While a second copy plays in the same process, obs differs at step 2 of episode 1"),
    (OnePort, "shared_state", "A second copy cannot be built"),
    (partial(Alternating, accumulates=False), "rewards", "step 2 of episode 1: last() pays a 0,"),
    (partial(Alternating, clears=False), "rewards", "step 4 of episode 1: last() pays a 2,"),
    (Stuck, "mask", "agent second allows nothing"),
    (lambda: Counter(length=-1), "time_limit", "At step 50 of episode 1"),
    (Endless, "time_limit", "has not ended"),
    (Unseeded, "seed", "obs differs at the reset of episode 1. Seed a generator"),
    (Leaky, "seed", "the reward differs at step 1 of episode 1. A new environment does reproduce"),
]


@pytest.mark.parametrize(("env", "kind", "text"), FAULTS)
def test_each_fault_is_found_and_no_other(env, kind, text):
    report = check_env(env, 12, max_episode_steps=50)
    assert [fault.kind for fault in report.faults] == [kind]
    assert text in str(report)
    assert json.loads(json.dumps(report.as_dict(), allow_nan=False))["ok"] is False


def test_a_time_limit_that_may_be_missing_is_only_a_note():
    bare = check_env(gym.make("CartPole-v1").unwrapped, 100)
    long = check_env("Pendulum-v1", max_episode_steps=10)
    assert (bare.ok, long.ok, check_env(Wanderer, 100).notes) == (True, True, [])
    assert "No time limit was seen" in bare.notes[0]
    assert "time limit of 200 steps" in long.notes[0]


def test_what_training_refuses_is_a_fault_even_beneath_a_reward_wrapper():
    report = check_env(Counter, 6, wrappers=[{"TransformReward": {"func": lambda reward: [reward, reward]}}])
    assert [fault.kind for fault in report.faults] == ["interface"]
    assert "one number as the reward" in report.faults[0].message


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_each_copy_of_a_vector_environment_plays_its_last_episode_out(mode):
    report = check_env(lambda: gym.vector.SyncVectorEnv([Counter, partial(Counter, 5)], autoreset_mode=mode), 2)
    assert (report.faults, report.returns) == ([], [3, 5])


def test_sound_bookkeeping_and_a_lone_simulator_pass():
    report = check_env(Alternating, 12)
    assert (report.faults, report.returns) == ([], [6, 6])
    assert check_env(SharedClock, 6, num_envs=1).ok


def test_the_copies_of_a_list_must_not_share_state_either():
    assert check_env([SharedClock, SharedClock], 6, max_episode_steps=9).faults[-1].kind == "shared_state"


def test_a_doubtful_mask_is_settled_as_in_training():
    env = spoiled(lambda *step: (*step[:4], {"legal_moves": [1]}), 1)
    assert check_env(env, 6, mask_key=False).ok


def test_global_generators_are_seeded_and_put_back_and_are_no_shared_state():
    env, before = spoiled(lambda obs, _, *rest: (obs, np.random.rand(), *rest)), np.random.get_state()
    first, second = check_env(env, 6), check_env(env, 6)
    assert (first.faults, first.returns) == ([], second.returns)
    assert "global generator" in first.notes[0]
    np.testing.assert_equal(np.random.get_state(), before)


def test_text_from_the_environment_cannot_steer_the_terminal():
    assert "\\x1b[2J" in str(check_env(spoiled(lambda *step: (*step[:4], {"\x1b[2J": 1})), 3))


def test_the_command_takes_arguments_and_wrappers_and_fails_on_a_fault(capsys):
    endless = ["check", "tests.toys:Counter", "--data.env_kwargs.length", "-1", "--max_episode_steps", "1e2", "--json"]
    assert main(endless) == 1
    output = capsys.readouterr()
    assert [fault["kind"] for fault in json.loads(output.out)["faults"]] == ["time_limit"]
    assert output.err == "error: tests.toys:Counter has 1 fault.\n"
    assert main([*endless, "--data.wrappers", "[{TimeLimit: {max_episode_steps: 7}}]", "--steps", "8"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [7, 7]
    assert main(["check", "-c", "ppo/cartpole", "--steps", "1"]) == 0
    assert capsys.readouterr().out.endswith("No faults.\n")
    assert (main(["check"]), main(["check", "CartPole-v1", "--step", "1"])) == (2, 2)
