"""Environments as people write them: every route calls them alike, and takes results whose meaning is plain."""

import struct
import sys
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import ClipReward, FrameStackObservation, TransformObservation, TransformReward

import rlpolicy as rp
from rlpolicy.cli.main import main
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.evaluation.scenarios import planned
from rlpolicy.spaces.choose import codec_for
from tests.games import Squad
from tests.toys import Counter, Masked, collect, fit


def returns_by_route(env, **options):
    """The set of returns in training, in evaluation and in the check."""
    _, [stats] = collect(env, 6, **options)
    report = rp.check_env(env, 6, **options)
    assert report.faults == []
    return [set(stats.returns), set(rp.evaluate("random", env, 4, **options).returns), set(report.returns)]


class Native(Counter):
    """It hands its seed to C, takes no options, and trains a model whenever it is called."""

    def __init__(self):
        super().__init__()
        self.weight = torch.ones(1, requires_grad=True)
        self.weight.square().backward()

    def reset(self, seed=None):
        struct.pack("i", seed or 0)
        return self.observed(super().reset(seed=seed)[0]), {}

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return self.observed(obs), self.weight[0] * reward, *rest

    def observed(self, obs):
        self.weight.square().backward()
        return self.weight * torch.tensor(obs)


def test_every_route_gives_small_seeds_and_gradients():
    assert returns_by_route(Native) == [{3}] * 3


def test_seeds_that_fit_a_c_int_are_those_of_the_seed_sequence():
    def whole(stream, index):
        return int(np.random.SeedSequence(0, spawn_key=(stream, index)).generate_state(1)[0])

    assert [each.seed for each in planned(None, 20, 0)] == [whole(3, i) % 2**31 for i in range(20)]
    assert [derive_seed(0, Stream.ENVIRONMENTS, i) for i in range(20)] == [whole(0, i) % 2**31 for i in range(20)]
    assert [derive_seed(0, Stream.ACTIONS, i) for i in range(20)] == [whole(1, i) for i in range(20)]


FORMS = {
    "number": lambda obs: float(obs[0]),
    "row": lambda obs: obs[None],
    "objects": lambda obs: obs.astype(object),
    "tensor": lambda obs: torch.tensor(obs, requires_grad=True) * 1,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_right_numbers_in_another_form_are_trained_on_and_recorded(form, tmp_path):
    def env():
        return TransformObservation(Counter(), form, Counter.observation_space)

    rollout, _ = collect(env, 4, num_envs=1)
    assert (rollout["obs"].ravel().tolist(), rollout["new_obs"].ravel().tolist()) == ([0, 1, 2, 0], [1, 2, 3, 1])
    assert rp.record("random", env, tmp_path / "out", episodes=1).steps == 3


def test_a_form_that_could_mean_other_numbers_is_refused():
    codec = codec_for(spaces.Box(0, 9, (2, 3)), "obs")
    assert codec.encode(np.arange(6).reshape(2, 1, 3)).tolist() == [[[0, 1, 2], [3, 4, 5]]]
    assert codec_for(spaces.Box(0, 9, (3,)), "obs").encode([1, np.array([2.0]), True]).tolist() == [[1, 2, 1]]
    for raw in (np.zeros((3, 2)), np.zeros(6), np.zeros(3), np.full((2, 3), "1", object), np.full((2, 3), None)):
        assert not codec.accepts(raw)


class BadEnding(Counter):
    def __init__(self, last, terminate=True):
        super().__init__(terminate=terminate)
        self.last = last

    def step(self, action):
        obs, *rest = super().step(action)
        return self.last if obs[0] == 3 else obs, *rest


@pytest.mark.parametrize("last", [None, np.float32([np.nan]), np.zeros(2)], ids=["none", "nan", "shape"])
def test_the_observation_before_a_termination_stands_in_for_a_broken_last_one(last, tmp_path):
    rollout, _ = collect(partial(BadEnding, last), 4, num_envs=1)
    assert rollout["new_obs"].ravel().tolist() == [1, 2, 2, 1]
    assert returns_by_route(partial(BadEnding, last)) == [{3}] * 3
    assert rp.record("random", partial(BadEnding, last), tmp_path / "out", episodes=2).steps == 6
    with pytest.raises(rp.RLPolicyError, match=r"At step 3: the observation"):
        collect(partial(BadEnding, last, terminate=False), 4)


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_a_vector_environment_may_end_with_nan(mode):
    copies = [partial(BadEnding, np.float32([np.nan])), partial(Counter, 9)]
    rollout, _ = collect(lambda: gym.vector.SyncVectorEnv(copies, autoreset_mode=mode), 3)
    assert rollout["new_obs"][..., 0].T.tolist() == [[1, 2, 2], [1, 2, 3]]


def test_replay_takes_a_stack_of_frames_that_ends_with_nan():
    def env():
        return FrameStackObservation(TransformObservation(BadEnding(np.float32([np.nan])), np.copy, None), 2)

    trainer = fit(rp.DQN(hidden_sizes=[4]), env)
    buffer = trainer.datamodule.buffers[""]
    assert (buffer.frames, buffer.columns["terminateds"].any()) == (2, True)


class InPlace(Counter):
    """It changes its observation in place, and at a reset too unless it `renews` it."""

    def __init__(self, renews):
        super().__init__(terminate=False)
        self.renews, self.array = renews, np.zeros(1, np.float32)

    def reset(self, **how):
        self.array = self.array.copy() if self.renews else self.array
        self.array[:], info = super().reset(**how)
        return self.array, info

    def step(self, action):
        self.array[:], *rest = super().step(action)
        return self.array, *rest


def test_a_last_observation_that_same_step_autoreset_overwrites_is_refused():
    def copies(renews):
        return gym.vector.SyncVectorEnv([partial(InPlace, renews)], autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)

    assert collect(partial(copies, True), 5)[0]["new_obs"].ravel().tolist() == [1, 2, 3, 1, 2]
    with pytest.raises(rp.EnvError, match="At step 4: a copy reuses its observation's array"):
        collect(partial(copies, False), 5)


def test_agents_may_end_with_a_broken_observation():
    class Broken(Squad):
        def step(self, actions):
            observations, rewards, terminations, truncations, infos = super().step(actions)
            ends = {agent: terminations.get(agent) or truncations.get(agent, False) for agent in observations}
            observations |= {agent: "gone" for agent in ends if ends[agent]}
            return observations, rewards, ends, truncations, infos

    assert rp.evaluate("random", Broken, 2).returns == rp.evaluate("random", Squad, 2).returns


@pytest.mark.parametrize(
    ("reward", "to_number"),
    [(np.array([5.0, -1.0]), sum), ([5, -1], sum), ({"a": 4}, lambda parts: parts["a"]), (None, lambda _: 4)],
)
def test_returns_are_read_where_the_reward_first_is_a_number(reward, to_number):
    def clipped():
        return ClipReward(TransformReward(Counter(reward=reward), to_number), -1, 1)

    assert returns_by_route(lambda: TransformReward(Counter(reward=reward), to_number)) == [{12}] * 3
    assert returns_by_route(clipped) == [{12}] * 3
    rollout, [stats] = collect(lambda: gym.vector.SyncVectorEnv([clipped] * 2), 3)
    assert (set(rollout["rewards"].ravel().tolist()), stats.returns) == ({1}, [12, 12])


def test_several_objectives_without_their_wrapper_ask_for_it():
    with pytest.raises(rp.EnvError, match="add a wrapper, and give it to evaluations too"):
        rp.evaluate("random", partial(Counter, reward=np.ones(2)), 1)


def test_a_list_has_a_function_for_each_copy():
    makers = [partial(Counter, 2), lambda: TransformReward(Counter(3), np.negative), partial(Counter, 4)]
    assert rp.RolloutDataModule(makers).get_attr("length") == [2, 3, 4]
    assert rp.evaluate("random", makers, 4).returns == [2, 3, 4, 2]
    assert rp.check_env(makers, 1).returns == [2, 3, 4]
    with pytest.raises(rp.ConfigError, match="env lists 3 copies"):
        rp.RolloutDataModule(makers, num_envs=2).get_attr("length")
    with pytest.raises(rp.ConfigError, match="a function for each copy"):
        rp.RolloutDataModule([Counter()])


@pytest.mark.slow
def test_workers_build_their_own_part_of_a_list():
    data = rp.RolloutDataModule([partial(Counter, n) for n in (2, 3, 4)], vectorization="workers", num_workers=2)
    assert data.get_attr("length") == [2, 3, 4]
    data.teardown("fit")


def test_restart_on_covers_the_mask_and_rebuilds_the_same_copy():
    class Flaky(Masked):
        def action_masks(self):
            calls.append(self.name)
            if self.name == "second" and calls.count("second") == 4:
                raise ConnectionError
            return self.mask

    def make(name):
        built.append(name)
        env = Flaky(source="method")
        env.name = name
        return env

    built, calls = [], []
    with pytest.warns(UserWarning, match="Rebuilding environment 1"):
        rollout, _ = collect([partial(make, "first"), partial(make, "second")], 6, restart_on=ConnectionError)
    assert (built, (~rollout["valid"]).sum(0).tolist()) == (["first", "second", "second"], [0, 1])


@pytest.mark.slow
def test_restart_on_covers_the_global_state():
    class Flaky(Squad):
        state_space = spaces.Box(0, 1, (1,))

        def state(self):
            calls.append(self)
            if len(calls) == 5:
                raise ConnectionError
            return np.zeros(1, np.float32)

    calls = []
    with pytest.warns(UserWarning, match="Rebuilding environment 0"):
        fit(rp.MAPPO(), Flaky, 1, num_envs=1, restart_on=ConnectionError)
    assert calls[4] is not calls[5]


ROOM = "\nfrom tests.toys import Counter\ndef Room():\n    return Counter(SIZE)\n"
PARSES = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--size', {})\n"


@pytest.mark.parametrize(
    ("file", "text", "status", "said"),
    [
        ("parses.py", PARSES.format("default=2") + "SIZE = parser.parse_args().size", 0, "episodes of 2 to 2 steps"),
        ("demands.py", PARSES.format("required=True") + "parser.parse_args()", 2, "it called sys.exit(2)"),
        ("plant/hall/room.py", "from ..sizes import SIZE", 0, "episodes of 4 to 4 steps"),
        ("plant/v1.2/shop.py", "try:\n from . import SIZE\nexcept ImportError:\n SIZE = 5", 0, "of 5 to 5 steps"),
        ("plant/office.py", "from plant.sizes import SIZE", 0, "episodes of 4 to 4 steps"),
    ],
)
def test_a_file_may_parse_argv_or_be_part_of_a_package(file, text, status, said, tmp_path, monkeypatch, capsys):
    (tmp_path / "plant/hall").mkdir(parents=True)
    (tmp_path / "plant/v1.2").mkdir()
    for name, content in {"plant/__init__.py": "", "plant/sizes.py": "SIZE = 4", file: text + ROOM}.items():
        (tmp_path / name).write_text(content)
    argv = ["/bin/rlpolicy", "check", f"{tmp_path / file}:Room", "--steps", "2"]
    monkeypatch.setattr(sys, "argv", argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        assert (main(argv[1:]), sys.argv) == (status, argv)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "plant"]:
            del sys.modules[name]
    assert said in "".join(capsys.readouterr())


def foreign(module, *bases):
    return type("Theirs", bases, {"__module__": module, "num_envs": 2})


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        (foreign("gym.core"), "old gym package.*shimmy"),
        (foreign("gym.core")(), "old gym package.*shimmy"),
        (type("Half", (Counter,), {"action_space": foreign("gym.spaces.box")()}), "instead of gym.spaces"),
        ("Stockroom-v0", "registered with the old gym package"),
        (foreign("supersuit.vector.concat_vec_env", gym.vector.VectorEnv), "Pass the PettingZoo environment itself"),
        (foreign("stable_baselines3.common.vec_env.dummy_vec_env"), "Pass the list of functions"),
    ],
)
def test_other_libraries_environments_are_recognised(env, advice, monkeypatch):
    monkeypatch.setitem(sys.modules, "gym.envs.registration", SimpleNamespace(registry={"Stockroom-v0": None}))
    with pytest.raises(rp.ConfigError, match=advice):
        rp.check_env(env)


def test_loggers_get_only_the_size_of_data_in_env_kwargs():
    prices = list(range(1000))
    data = rp.RolloutDataModule(Counter, env_kwargs={"length": 3, "reward": prices})
    logged = data.hparams_initial["env_kwargs"]
    assert (logged["length"], logged["reward"][:7]) == (3, "[1000] ")
    assert data.hparams["env_kwargs"]["reward"] == prices
