from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.data.buffer import STEP
from rlpolicy.envs.goals import Goals
from rlpolicy.errors import ConfigError, NonFiniteError
from tests.data.buffers import Listening
from tests.data.goals import Line, expected
from tests.envs.resuming import assert_same_bits, run
from tests.games import Nim
from tests.toys import SILENT, assert_same_state, data_for, fit


def newest(column, frames):
    return column[..., -1, :] if frames > 1 else column


@pytest.mark.parametrize(
    ("env", "frames", "data"),
    [
        ({}, 1, {}),
        ({}, 1, {"n_step": 3, "buffer_size": 60, "num_envs": 3}),
        ({"ends_at_goal": False}, 1, {"n_step": 4, "prioritized": True, "buffer_size": 50}),
        ({}, 3, {"n_step": 3, "buffer_size": 70}),
        ({"offset": 1e9}, 1, {"n_step": 2, "demonstrations": "demos"}),
        ({}, 2, {"n_step": 3, "demonstrations": "demos", "prioritized": True}),
    ],
)
def test_every_row_is_what_its_episode_would_have_given_under_its_goal(env, frames, data):
    episodes, n_step, seen = [], data.get("n_step", 1), Counter()
    make = partial(lambda **options: Line(episodes, **options), **env)
    if "demonstrations" in data:
        pytest.importorskip("pyarrow")
        rp.record("random", make, "demos", episodes=4, seed=0)
    policy = Listening(gamma=0.5, frame_stack=frames, hidden_sizes=[4])

    def given(key, stored):
        normalizer = policy.preprocessor.normalizers[f"obs.{key}"]
        return stored.double() + (0 if normalizer.origin is None else normalizer.origin.item())

    def listen(batch):
        buffer = policy.trainer.datamodule.buffers[""]
        stored = buffer.columns["obs"]["observation"][buffer.columns["kind"] == STEP].int().tolist()
        lengths = {number: time + 1 for number, time in sorted(stored)}  # the newest steps may not be in yet
        assert batch["valid"].all()
        for row, (number, time) in enumerate(newest(batch["obs"]["observation"], frames).int().tolist()):
            real_goal, steps = episodes[number]
            steps = steps[: lengths.get(number)]
            windows = [batch[name]["desired_goal"][row] for name in ("obs", "new_obs", "inner_obs") if name in batch]
            [goal] = given("desired_goal", torch.cat([window.flatten() for window in windows])).unique().tolist()
            assert goal == real_goal or goal in [place for place, *_ in steps[time:]]
            total, discount, then = expected(steps, time, goal, n_step, 0.5, env.get("ends_at_goal", True))
            assert (batch["rewards"][row], batch["discounts"][row]) == (total, discount)
            assert batch["terminateds"][row] == (discount == 0)
            assert newest(batch["new_obs"]["observation"][row], frames).tolist() == [number, then]
            seen[goal != real_goal, discount == 0] += 1

    policy.listen = listen
    fit(policy, make, 4, hindsight=0.8, minibatch_size=24, **data)
    assert len(seen) == 4
    assert policy.preprocessor.is_centred == ("offset" in env)


class Stairs(Line):
    """Four steps to the places 1, 2, 3 and 4."""

    def step(self, action):
        self.place += 1
        self.steps.append(None)
        return self.show(), 0.0, False, len(self.steps) == 4, {}


def test_the_share_is_relabelled_with_each_later_place_alike():
    policy, rows = Listening(hidden_sizes=[4]), []
    policy.listen = lambda batch: rows.append((batch["obs"]["observation"][:, 1], batch["obs"]["desired_goal"][:, 0]))
    sizes = {"minibatch_size": 20_000, "rollout_steps": 4, "iteration_steps": 8, "updates_per_step": 0.125}
    fit(policy, partial(Stairs, goal=9), hindsight=0.6, **sizes)
    [(times, goals)] = rows
    for time in range(4):
        shares = [(goals[times == time] == goal).float().mean() for goal in (*range(time + 1, 5), 9)]
        assert shares == pytest.approx([0.6 / (4 - time)] * (4 - time) + [0.4], abs=0.025)


def test_goals_come_from_the_next_observations_as_a_hook_has_left_them():
    class Moved(Listening):
        def postprocess_rollout(self, rollout):
            return rp.Batch(
                rollout, new_obs=rollout["new_obs"] | {"achieved_goal": 0 * rollout["obs"]["achieved_goal"] + 7}
            )

    policy, goals = Moved(hidden_sizes=[4]), set()
    policy.listen = lambda batch: goals.update(batch["obs"]["desired_goal"].flatten().tolist())
    fit(policy, Stairs, hindsight=1)
    assert goals == {7}


@pytest.mark.parametrize("n_step", [1, 2])
def test_a_recorded_step_whose_outcome_is_unknown_keeps_its_goal(n_step):
    places = np.arange(3.0)[:, None]  # the last step reaches the goal, at 3, but the file does not show it
    obs = np.hstack([places, np.full((3, 1), 3), np.zeros((3, 1)), places])
    ends = np.array([False, False, True])
    np.savez("log.npz", obs=obs, actions=np.zeros(3, int), rewards=1.0 * ends, terminateds=ends)
    policy, rows = Listening(gamma=0.5, hidden_sizes=[4]), set()

    def listen(batch):
        columns = (*(batch["obs"][key][:, 0] for key in ("achieved_goal", "desired_goal")), batch["rewards"])
        rows.update(zip(*(column[50:].tolist() for column in (*columns, batch["discounts"])), strict=True))

    policy.listen = listen
    fit(policy, Line, hindsight=1, demonstrations="log.npz", n_step=n_step, minibatch_size=100)
    windows = {(0, 2, 0, 0.5), (1, 2, 1, 0)} if n_step == 1 else {(0, 2, 0.5, 0), (1, 3, 0.5, 0)}
    assert rows == {(0, 1, 1, 0), (2, 3, 1, 0)} | windows


class Cliff(Line):
    """Three steps to the places 1, 2 and 3. The last shows nothing, and has both flags."""

    def step(self, action):
        self.place += 1
        is_over = self.place == 3
        return None if is_over else self.show(), float(is_over), is_over, is_over, {}


@pytest.mark.parametrize("vectorization", ["sync", pytest.param("runners", marks=pytest.mark.slow)])
def test_a_played_step_whose_outcome_is_unknown_keeps_its_goal(vectorization):
    policy, rows = Listening(gamma=0.5, hidden_sizes=[4]), set()

    def listen(batch):
        columns = (*(batch["obs"][key][:, 0] for key in ("achieved_goal", "desired_goal")), batch["rewards"])
        rows.update(zip(*(column.tolist() for column in (*columns, batch["discounts"])), strict=True))

    policy.listen = listen
    workers = {"num_workers": 1} if vectorization == "runners" else {}
    fit(policy, partial(Cliff, goal=3), hindsight=1, minibatch_size=100, vectorization=vectorization, **workers)
    assert rows == {(0, 1, 1, 0), (0, 2, 0, 0.5), (1, 2, 1, 0), (2, 3, 1, 0)}


def test_a_goal_that_never_varies_is_still_told_from_the_relabelled_ones():
    policy = rp.DQN(hidden_sizes=[4])
    fit(policy, partial(Line, goal=40), hindsight=0.8)
    assert policy.preprocessor.normalizers["obs.desired_goal"](torch.tensor([[1.0], [2.0]])).unique().numel() == 2


class Dial(gym.Env):
    """Categories that start at 5, a reward for one pair at a time, and no compute_terminated."""

    observation_space = spaces.Dict(dict.fromkeys(("achieved_goal", "desired_goal"), spaces.Discrete(4, start=5)))
    action_space = spaces.Discrete(3)

    def compute_reward(self, achieved, desired, info):
        return float(10 * achieved + desired)

    def reset(self, *, seed=None, options=None):
        return {"achieved_goal": 5, "desired_goal": 8}, {}

    def step(self, action):
        return {"achieved_goal": 5 + action, "desired_goal": 8}, 10.0 * (5 + action) + 8, action == 0, False, {}


def test_categories_and_endings_that_the_environment_does_not_explain():
    policy = Listening(hidden_sizes=[4])

    def listen(batch):
        assert torch.equal(batch["rewards"], 10.0 * (5 + batch["actions"]) + 5 + batch["obs"]["desired_goal"])
        assert torch.equal(batch["terminateds"], batch["actions"] == 0)
        assert batch["obs"]["desired_goal"].max() < 3

    policy.listen = listen
    with pytest.warns(UserWarning, match="no compute_terminated"):
        fit(policy, Dial, hindsight=1)


def test_rewards_follow_the_environments_settings():
    data = rp.ReplayDataModule(lambda: gym.vector.SyncVectorEnv([Line, Line]))
    goals, places = Goals(data.envs), np.array([[1.0], [2.0]])
    data.set_attr("prize", 3.0)
    assert goals.rewards(places, np.ones((2, 1))).tolist() == [3, 0]
    assert goals.ends(places, np.ones((2, 1))).tolist() == [True, False]


class Narrowing(Line):
    """One step to the place 1. That is close enough to the goal at 2 only while `radius` is above 1."""

    radius = 5.0

    def compute_terminated(self, achieved, desired, info):
        return np.abs(achieved - desired)[..., 0] < self.radius

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def step(self, action):
        self.place, self.goal = 1.0, 2.0
        return self.show(), (self.radius > 1) - 1.0, self.radius > 1, self.radius <= 1, {}


def test_a_success_that_a_curriculum_no_longer_counts_earns_nothing_under_a_new_goal():
    policy, rewards = Listening(hidden_sizes=[4]), set()
    policy.listen = lambda batch: rewards.update(batch["rewards"].tolist())
    data = fit(policy, Narrowing, 2, hindsight=1, curriculum={"radius": {"hold": [[0, 5.0], [10, 0.5]]}}).datamodule
    assert set(data.buffers[""].columns["rewards"].tolist()) == {0, -1}
    assert rewards == {0}


def test_a_resumed_run_may_turn_it_off_and_on_again():
    start, rewards = None, set()
    for iterations, (hindsight, radius) in enumerate([(1, 5.0), (0, 0.5), (1, 0.5)], 1):
        policy, trainer = Listening(hidden_sizes=[4]), rp.Trainer(**SILENT, max_epochs=iterations, strategy="stock")
        policy.listen = lambda batch: rewards.update(batch["rewards"].tolist())
        rewards.clear()
        sizes = {"buffer_size": 60, "rollout_steps": 4, "iteration_steps": 32}
        data = data_for(policy, Narrowing, hindsight=hindsight, curriculum={"radius": radius}, **sizes)
        trainer.fit(policy, datamodule=data, ckpt_path=start)
        trainer.save_checkpoint(start := f"{iterations}.ckpt")
    assert rewards == {0}


MIXED = {"hindsight": 0.8, "n_step": 2, "buffer_size": 90}
SAC_CASE = (lambda: rp.SAC(hidden_sizes=[8]), partial(Line, is_continuous=True), MIXED)


@pytest.mark.slow
def test_resuming_and_workers_change_no_bit():
    whole = run(SAC_CASE)
    assert_same_bits(whole, run(SAC_CASE, "3.ckpt"))
    assert_same_bits(whole, run(SAC_CASE, data={"vectorization": "workers", "num_workers": 1}))


@pytest.mark.slow
def test_the_fast_path_learns_the_same_with_demonstrations_and_priorities(fast):
    pytest.importorskip("pyarrow")
    make, env, data = SAC_CASE
    rp.record("random", env, "demos", episodes=3, seed=0)
    trainers = []
    for strategy in ("stock", fast):
        torch.manual_seed(0)
        trainers.append(fit(make(), env, 2, {"strategy": strategy}, demonstrations="demos", prioritized=True, **data))
    assert trainers[1].strategy.path == fast
    assert_same_state(*(trainer.lightning_module for trainer in trainers), tolerance=1e-4)


def line_with(**methods):
    return type("Own", (Line,), methods)


def bounded(env):
    space = spaces.Dict(dict(env.observation_space) | {"achieved_goal": spaces.Box(-9, 9, (1,))})
    return gym.wrappers.TransformObservation(env, lambda obs: obs, space)


@pytest.mark.parametrize(
    ("env", "model", "data", "message"),
    [
        ("CartPole-v1", {}, {}, "needs a Dict observation with the keys achieved_goal and desired_goal"),
        (Line, {}, {"observation_keys": ["observation", "desired_goal"]}, "keep both keys in observation_keys"),
        (line_with(compute_reward=None), {}, {}, "needs the method compute_reward.*which Own lacks"),
        (line_with(compute_reward=lambda self, a, d, info: info.get("x", 0)), {}, {}, "reads info"),
        (line_with(compute_reward=lambda self, a, d: 0), {}, {}, "failed with TypeError"),
        (Line, {}, {"wrappers": [{"ClipReward": {"min_reward": 0, "max_reward": 1}}]}, "reward wrapper"),
        (Line, {}, {"wrappers": [bounded]}, "A wrapper changes achieved_goal"),
        (Line, {"memory": "gru", "max_seq_len": 4}, {}, "Use frame_stack"),
        (Nim, {}, {}, "one agent"),
    ],
)
def test_what_cannot_be_relabelled_is_refused_before_any_step(env, model, data, message):
    policy = rp.DQN(**model)
    with pytest.raises(ConfigError, match=message):
        fit(policy, env, hindsight=0.8, **data)
    assert policy.counters.timestep == 0


def test_a_reward_that_is_not_finite_names_its_goals():
    env = line_with(compute_reward=lambda self, a, d, info: np.where((a == d)[..., 0], np.nan, 0))
    with pytest.raises(NonFiniteError, match="compute_reward is not finite"):
        fit(rp.DQN(), partial(env, goal=99), hindsight=0.8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "ends"),
    [
        ("gymnasium_robotics:FetchReach-v4", False),
        ("gymnasium_robotics:PointMaze_UMaze-v3", False),
        ("panda_gym:PandaReach-v3", True),
        ("highway_env:parking-v0", True),
    ],
)
def test_the_goal_environments_of_other_libraries(env, ends):
    pytest.importorskip(env.partition(":")[0])
    data = rp.ReplayDataModule(env)
    goals, [real] = Goals(data.envs), data.envs.built()
    real.reset(seed=0)
    obs, reward, *_ = real.step(np.zeros_like(real.action_space.low))
    achieved, desired = np.stack([obs["achieved_goal"]] * 2), np.stack([obs["desired_goal"], obs["achieved_goal"]])
    missed, reached = goals.rewards(achieved, desired)
    assert missed == pytest.approx(reward)
    assert reached > missed
    assert goals.ends(achieved, desired).tolist() == [False, ends]
