"""Reported returns are those beneath reward wrappers, and reading them changes none of the user's objects."""

import copy
import gc
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pettingzoo.utils
import pytest
from gymnasium.wrappers import NormalizeReward, TimeLimit, TransformReward

import rlpolicy as rp
from rlpolicy.envs.wrappers import RewardTap, changing_wrappers, layers
from tests.envs.simulators import Ticker
from tests.games import Timetable
from tests.toys import collect, fit


class Scaled(gym.RewardWrapper):
    scale, steps = 10.0, 0

    def reward(self, reward):
        self.steps += 1
        self.env.last_seen = reward
        return reward * self.scale * self.env.unwrapped.level


class Twice(gym.Wrapper):
    """Takes each action twice: once through a second name for its environment, and once through a stored method."""

    def __init__(self, env):
        super().__init__(env)
        self.inner, self.inner_step = env, env.step

    def step(self, action):
        reward = self.inner.step(action)[1]
        obs, more, *rest = self.inner_step(action)
        return obs, reward + more, *rest


class WarmUp(gym.Wrapper):
    def reset(self, **how):
        self.env.reset(**how)
        return self.env.step(0)[0], {}


class Rebuilding(Scaled):
    def reset(self, **how):
        self.env = Ticker(4)
        return self.env.reset(**how)


class LookAhead(Scaled):
    def reward(self, reward):
        return reward + copy.deepcopy(self.env).step(0)[1]


@pytest.mark.parametrize(
    ("make", "length", "total"),
    [
        (lambda: TimeLimit(Scaled(Ticker()), 3), 3, 3),
        (lambda: NormalizeReward(Scaled(Ticker())), 5, 5),
        (lambda: Twice(Scaled(Ticker(4))), 2, 4),
        (lambda: WarmUp(Scaled(Ticker())), 4, 4),
        (lambda: Rebuilding(Ticker()), 4, 4),
        (lambda: LookAhead(Ticker()), 5, 5),
    ],
    ids=["outer wrapper", "two reward wrappers", "frame skip", "steps in reset", "new env each episode", "look ahead"],
)
def test_returns_are_raw(make, length, total):
    for env, options in [(make(), {"num_envs": 1}), (lambda: gym.vector.SyncVectorEnv([make] * 2), {})]:
        _, [stats] = collect(env, 12, **options)
        assert (set(stats.lengths), set(stats.returns)) == ({length}, {total})
    assert set(rp.evaluate("random", make, 2).returns) == set(rp.check_env(make, 6).returns) == {total}


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_a_vector_environment_may_mix_wrapped_and_bare_copies(mode):
    def make():
        copies = gym.vector.SyncVectorEnv([Ticker, lambda: Scaled(Ticker())], autoreset_mode=mode)
        return gym.wrappers.vector.TransformReward(copies, lambda rewards: rewards * 2)

    rollout, [stats] = collect(make, 12)
    assert (rollout["rewards"][0].tolist(), set(stats.returns)) == ([2, 20], {5})


def test_the_wrappers_keep_their_state_and_see_later_changes():
    tap = RewardTap(env := TimeLimit(scaled := Scaled(Ticker()), 2))
    tap.reset()
    assert (tap.step(0)[1], tap.reward) == (10, 1)
    scaled.scale = 3
    assert tap.step(0)[1:4] == (3, False, True)
    assert (scaled.steps, env.unwrapped.last_seen) == (2, 1)


def test_training_leaves_a_built_environment_as_it_was():
    class Inspect(rp.Callback):
        def on_rollout_end(self, trainer, policy, rollout):
            assert layers(env) == stack
            assert [type(layer) for layer in stack] == [TimeLimit, TransformReward, Ticker]
            assert not any({"step", "reset"} & set(vars(layer)) for layer in stack)
            seen.extend(episode.total_reward for episode in rollout.episodes)

    env, seen = TimeLimit(TransformReward(Ticker(), np.negative), 3), []
    stack = layers(env)
    fit(rp.PPO(), env, 1, {"callbacks": [Inspect()]}, num_envs=1)
    assert set(seen) == {3}


def test_dropping_the_tap_does_not_finalize_the_wrapper():
    class Closing(Scaled):
        def __del__(self):
            closed.append(True)

    closed, env = [], Closing(Ticker())
    RewardTap(env)
    gc.collect()
    assert closed == []


def test_steps_through_a_closure_count():
    class Hidden(gym.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.forward = lambda action: env.step(action)

        def step(self, action):
            return self.forward(action)

    _, [stats] = collect(lambda: Hidden(Scaled(Ticker())), 5, num_envs=1)
    assert stats.returns == [5]


def test_a_step_that_raises_leaves_the_wrappers_as_they_were():
    class Failing(Scaled):
        def reward(self, reward):
            raise KeyError

    tap = RewardTap(env := Failing(real := Ticker()))
    tap.reset()
    with pytest.raises(KeyError):
        tap.step(0)
    assert env.env is real


def test_a_wrapper_that_steps_the_real_environment_is_refused_before_a_return_is_reported():
    class Direct(gym.Wrapper):
        def step(self, action):
            return self.unwrapped.step(action)

    with pytest.raises(rp.ConfigError, match="does not step its environment through"):
        collect(lambda: Direct(Scaled(TimeLimit(Ticker(), 9))), 5, num_envs=1)


def test_steps_that_go_straight_to_the_real_environment_count_too():
    class FrameSkip(gym.Wrapper):
        def step(self, action):
            assert isinstance(self.unwrapped, Ticker)
            self.unwrapped.step(action)
            return self.env.step(action)

    tap = RewardTap(FrameSkip(Scaled(Ticker())))
    tap.reset()
    assert (tap.step(0)[1], tap.reward) == (10, 2)


def test_a_step_that_a_wrapper_skips_pays_nothing():
    class Skipping(gym.Wrapper):
        def step(self, action):
            return super().step(action) if action else (None, -1.0, False, False, {})

    tap = RewardTap(Skipping(Scaled(Ticker())))
    tap.reset()
    assert [(tap.step(action)[1], tap.reward) for action in (0, 1, 0)] == [(-1, 0), (10, 1), (-1, 0)]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))], ids=["copy", "pickle"])
def test_steps_in_a_copy_do_not_count(clone):
    class Planner(gym.Wrapper):
        def step(self, action):
            clone(self.env).step(action)
            return self.env.step(action)

    class PlanningReward(gym.RewardWrapper):
        def reward(self, reward):
            return clone(self.env).step(0)[1]

    for make in (lambda: Planner(Scaled(Ticker())), lambda: PlanningReward(Ticker())):
        result = rp.evaluate("random", make, 1)
        assert (result.returns[0], result.lengths[0]) == (5, 5)


class Skill:
    def __init__(self, env):
        self.env = env

    def __call__(self, action):
        return self.env.step(action)


class Skills(gym.Wrapper):
    """Action 0 is one step, action 1 a skill, and action 2 a step and then a skill."""

    def __init__(self, env, make_skill):
        super().__init__(env)
        self.make_skill = make_skill

    def reset(self, **how):
        self.skills = {"walk": self.make_skill(self)}
        return self.env.reset(**how)

    def walk(self, action):
        return self.env.step(action)

    def step(self, action):
        result = None if action == 1 else self.env.step(0)
        return self.skills["walk"](0) if action else result


@pytest.mark.parametrize(
    "make_skill",
    [
        lambda own: Skill(own.env),
        lambda own: own.walk,
        lambda own: partial(own.walk),
        lambda own: lambda a: own.walk(a),
    ],
    ids=["helper", "method", "partial", "closure"],
)
@pytest.mark.parametrize("make_env", [Ticker, lambda: TimeLimit(Ticker(), 9)])
def test_steps_through_a_stored_helper_count(make_skill, make_env):
    tap = RewardTap(Skills(Scaled(make_env()), make_skill))
    tap.reset()
    assert [(tap.step(action)[1], tap.reward) for action in (0, 1, 2)] == [(10, 1), (10, 1), (10, 2)]


def zoo_wrapper(name):
    return getattr(pettingzoo.utils.wrappers, name, None) or pytest.skip(f"This PettingZoo has no {name}.")


class Game(Timetable):
    """With an entry for every agent in every result, as PettingZoo's conversions need."""

    metadata, render_mode = {}, None

    def reset(self, **how):
        return super().reset(**how)[0], {"a": {}, "b": {}}

    def step(self, actions):
        observations, rewards, *flags, _ = super().step(actions)
        return observations, rewards, *({"a": False, "b": False} | own for own in flags), {"a": {}, "b": {}}


CLIPPED_GAMES = {
    "parallel": lambda: zoo_wrapper("ClipRewardParallelV1")(Game()),
    "turn-based": lambda: zoo_wrapper("ClipRewardV1")(pettingzoo.utils.parallel_to_aec(Game())),
    "as SuperSuit does it": lambda: pettingzoo.utils.aec_to_parallel(CLIPPED_GAMES["turn-based"]()),
}


@pytest.mark.parametrize("make", CLIPPED_GAMES.values(), ids=CLIPPED_GAMES)
def test_agents_learn_from_clipped_rewards_and_report_raw_ones(make):
    class Inspect(rp.Callback):
        def on_rollout_end(self, trainer, policy, rollout):
            learned.update(rollout.batch["rewards"][rollout.batch["valid"]].tolist())
            reported.extend(episode.agent_returns for episode in rollout.episodes)

    learned, reported, recorded = set(), [], []
    fit(rp.PPO(hidden_sizes=[4]), make, 1, {"callbacks": [Inspect()]}, num_envs=1, rollout_steps=6)
    assert (learned, reported[0]) == ({1}, {"a": 111, "b": 111})
    assert rp.evaluate("random", make, 1, sinks=[recorded.extend]).returns == [222]
    assert [[step["rewards"] for step in own.steps] for own in recorded] == [[1, 10, 100]] * 2


def test_pettingzoos_wrappers_that_change_observations_are_told_from_its_guards():
    delayed = zoo_wrapper("DelayObservationParallelV1")(CLIPPED_GAMES["as SuperSuit does it"](), 1)
    assert changing_wrappers(delayed) == ["DelayObservationParallelV1"]
