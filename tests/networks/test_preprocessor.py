from functools import partial

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from pettingzoo import ParallelEnv

import rlpolicy as rp
from rlpolicy.networks import preprocessor
from rlpolicy.networks.normalizers import ObservationNormalizer
from rlpolicy.spaces.choose import codec_for
from tests.toys import SILENT, Counter, Strict, collect, fit

UNITS = [(1.7e9, 1, np.float64), (1, 1e-9, np.float64), (2**40, 1, np.int64), (0, 1e-60, np.float64)]


class Signal(gym.Env):
    """Shows `offset + size * k`, for a whole k from 0 to 8, beside an ordinary number."""

    action_space = Discrete(2)

    def __init__(self, offset=0, size=1, dtype=np.float64):
        self.offset, self.size, self.dtype = offset, size, dtype
        self.observation_space = Box(-(2**62), 2**62, (2,), dtype)

    def member(self, k):
        return np.array([self.offset + self.size * k, k % 3], self.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.member(int(self.np_random.integers(9))), {}

    def step(self, action):
        return self.reset()[0], 1.0, False, self.np_random.random() < 0.2, {}


def outputs(policy, env, **arguments):
    members = [env.member(k) for k in range(9)]
    return policy.compute_actions(members, explore=False, **arguments)[2]["action_dist_inputs"]


def fitted(kind, env, **options):
    """With no learning, only the normalisers tell runs apart."""
    torch.manual_seed(0)
    policy = kind(lr=0, **options)
    return policy, fit(policy, env, 2)


@pytest.mark.slow
@pytest.mark.parametrize("units", UNITS, ids=str)
@pytest.mark.parametrize(("kind", "options"), [(rp.PPO, {}), (rp.PPO, {"frame_stack": 2}), (rp.DQN, {})])
def test_a_features_offset_size_and_type_change_no_output(units, kind, options):
    expected = outputs(fitted(kind, Signal, **options)[0], Signal())
    policy, trainer = fitted(kind, partial(Signal, *units), **options)
    trainer.save_checkpoint("a.ckpt")
    other = kind(observation_space=policy.observation_space, action_space=policy.action_space, **options)
    other.set_weights(policy.get_weights())
    started = kind(**options)
    rp.warm_start(started, "a.ckpt")
    for each in (policy, rp.load("a.ckpt"), other, started):
        np.testing.assert_allclose(outputs(each, Signal(*units)), expected, atol=2e-6)


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("units", UNITS, ids=str)
def test_the_loss_sees_what_acting_saw_before_and_after_the_origin_is_chosen(units, frames):
    for rollouts in (1, 2):
        policy = rp.PPO(frame_stack=frames)
        rollout, _ = collect(partial(Signal, *units), 8, policy=policy, rollouts=rollouts, num_envs=2)
        assert policy.preprocessor.is_centred
        assert rollout["obs"].dtype == rollout["new_obs"].dtype == torch.float32
        torch.testing.assert_close(policy(rollout["obs"].flatten(0, 1)), rollout["action_dist_inputs"].flatten(0, 1))


@pytest.mark.parametrize(("offset", "size"), [(1e5, 100), (0.1, 0), (1, 2**-52)])
def test_a_feature_that_float32_holds_is_stored_as_it_is(offset, size):
    rollout, _ = collect(partial(Signal, offset, size), 20, num_envs=2)
    assert rollout["obs"][..., 0].min() == np.float32(offset)


def test_an_export_takes_the_raw_numbers():
    policy = fitted(rp.PPO, partial(Signal, 1.7e9), hidden_sizes=[])[0]
    policy.actor[0].weight.data = torch.tensor([[0.0, 0], [1, 0]])  # action 1 above the feature's mean
    members = np.array([[1.7e9 + k, 1] for k in (0, 2, 6, 8)])
    [actions] = torch.export.load(policy.export_model(".")).module()(torch.from_numpy(members))
    assert actions.tolist() == [0, 0, 1, 1]


def test_recorded_features_keep_their_changes_too():
    found = []
    for offset in (0, 1.7e9):
        steps = [{"obs": Signal(offset).member(k).tolist(), "actions": k % 2, "rewards": 0.0} for k in range(9)]
        rows = [step | {"eps_id": 0, "terminateds": k == 8} for k, step in enumerate(steps)]
        pq.write_table(pa.Table.from_pylist(rows), "log.parquet")
        torch.manual_seed(0)
        data = rp.OfflineDataModule("log.parquet", minibatch_size=4, iteration_updates=4)
        rp.Trainer(max_epochs=1, strategy="stock", **SILENT).fit(policy := rp.BC(), datamodule=data)
        found.append(outputs(policy, Signal(offset)))
    np.testing.assert_allclose(*found, atol=2e-6)


def test_a_teams_observations_and_state_keep_their_changes():
    class Team(ParallelEnv):
        possible_agents, metadata = ("a", "b"), {}

        def __init__(self, offset):
            self.signal = Signal(offset)

        def observation_space(self, agent):
            return self.signal.observation_space

        def action_space(self, agent):
            return Signal.action_space

        def reset(self, seed=None, options=None):
            self.agents = list(self.possible_agents)
            return dict.fromkeys(self.agents, self.signal.reset(seed=seed)[0]), {}

        def step(self, actions):
            return self.reset()[0], dict.fromkeys(actions, 1.0), {}, {}, {}

    near, far = (fitted(rp.MAPPO, partial(Team, offset))[0] for offset in (0, 1.7e9))
    for name in ("encoder", "central_critic.observation_encoder", "central_critic.state_encoder.parts.0"):
        torch.testing.assert_close(*(each.get_submodule(name).normalizer.inverse_std for each in (near, far)))


def test_padding_has_no_say_in_the_origin():
    space = Sequence(Box(-np.inf, np.inf, (1,), np.float64))
    space.max_length = 3
    converter = rp.PPO(observation_space=Dict(ships=space), action_space=Discrete(2)).preprocessor
    members = [{"ships": [[1e9], [1e9 + 1]]}, {"ships": []}]
    converter.encode(converter.codec.join(members), 2, observe=True)
    converter.settle()
    assert converter.encode(members[0])["ships"]["items"][0, :2, 0].tolist() == [0, 1]


def test_all_ranks_take_one_origin(monkeypatch):
    other = {"obs": (np.array([1e9 - 5, 0]), np.array([1e9 - 4, 1]))}
    monkeypatch.setattr(preprocessor, "from_all_ranks", lambda own: [own, other])
    collect(partial(Signal, 1e9), 8, policy=(policy := rp.PPO()), num_envs=2)
    assert policy.encoder.normalizer.origin.tolist() == [1e9 - 5, 0]


def test_a_number_past_float32_stops_the_run():
    with pytest.raises(rp.NonFiniteError, match="too large for a float32"):
        collect(partial(Signal, 1e200), 2, num_envs=1)


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (Box(0, 255, (4, 64, 64, 3), np.uint8), "image"),
        (Box(0, 255, (8, 7, 7, 3), np.uint8), "image"),
        (Box(0, 255, (210, 160), np.uint8), "image"),
        (Box(-1, 1, (3, 64, 64)), "image"),
        (Box(0, 1, (64, 64)), "image"),
        (Box(0, 1, (84, 84), bool), "image"),
        (Box(0, 1, (3, 9, 9)), "image"),
        (Box(-np.inf, np.inf, (48, 64, 3)), "image"),
        (Box(0, 1, (5, 4, 3)), "values"),
        (Box(0, 1, (30, 10, 5)), "values"),
        (Box(0, 255, (5, 4, 3), np.uint8), "values"),
        (Box(0, 255, (4, 128), np.uint8), "values"),
        (Box(-np.inf, np.inf, (64, 64)), "values"),
        (Box(-np.inf, np.inf, (60, 50, 5)), "values"),
        (Box(0, 1, (6, 7, 2), np.int8), "mask"),
    ],
    ids=str,
)
def test_images_are_told_from_tables(space, kind):
    assert codec_for(space, "obs").kind == kind


@pytest.mark.parametrize(
    ("shape", "order"), [((2, 7, 6, 3), (1, 2, 0, 3)), ((2, 3, 7, 6), (2, 3, 0, 1)), ((7, 6, 2, 3), (0, 1, 2, 3))]
)
def test_stacked_frames_become_channels(shape, order):
    stacked, plain = (
        rp.PPO(observation_space=Box(0, 255, s, np.uint8), action_space=Discrete(2)).encoder for s in (shape, (7, 6, 6))
    )
    plain.load_state_dict(stacked.state_dict())
    image = torch.randint(256, shape, dtype=torch.uint8)
    torch.testing.assert_close(stacked(image[None]), plain(image.permute(order).flatten(2)[None]))


class Filled(Strict):
    def __init__(self, space, low, high):
        super().__init__(space, Discrete(2))
        self.values = Box(low, high, space.shape, space.dtype, seed=0)

    def reset(self, **how):
        return self.values.sample(), super().reset(**how)[1]

    def step(self, action):
        return self.values.sample(), *super().step(action)[1:]


@pytest.mark.parametrize(
    ("space", "low", "high", "message"),
    [
        (Box(0, 1, (6, 6, 3)), 30000, 30300, "pixels from 0 to 1.*--model.images false"),
        (Box(0, 255, (6, 6, 3)), 0, 1, "pixels from 0 to 255"),
        (Box(0, 1, (4,), np.int64), 0, 500, "flags from 0 to 1.*bounds"),
        (Box(0, 1, (30, 24)), 0, 1, r"a grey picture or a table.*images \[obs\]"),
    ],
)
def test_a_guess_that_may_be_wrong_is_refused_before_any_update(space, low, high, message):
    with pytest.raises(rp.ConfigError, match=message):
        fit(policy := rp.PPO(), partial(Filled, space, low, high))
    assert policy.counters.updates == 0


def test_an_image_of_unknown_range_is_normalised():
    policy = rp.PPO(images=True, frame_stack=2)
    fit(policy, partial(Filled, Box(-np.inf, np.inf, (3, 4)), 100, 112), 2)
    assert policy.encoder.normalizer.mean.tolist() == pytest.approx([106] * 12, abs=3)


def test_the_user_says_which_fields_are_images_and_the_run_prints_it(capsys):
    space = Dict(
        bytes=Box(0, 255, (7, 7, 3), np.uint8), grid=Box(0, 1, (3, 4)), on=Box(0, 1, (2,), bool), id=Discrete(3)
    )
    env = partial(Strict, space, Discrete(2))
    fit(rp.PPO(images=["grid"]), env, trainer={"enable_progress_bar": True}).save_checkpoint("a.ckpt")
    line = "Encoders: bytes [7, 7, 3] normalised, grid [3, 4] as an image (CNN), id one-hot, on [2] as it is."
    assert line in capsys.readouterr().out.splitlines()
    assert len(rp.evaluate(rp.load("a.ckpt"), env, 2).returns) == 2
    with pytest.raises(rp.CheckpointError, match=r"images=\['grid'\]"):
        rp.load("a.ckpt", images=False)
    for images, message in [(["gird"], "Did you mean"), (["on"], "no Box of two"), ("grid", "a list of keys")]:
        with pytest.raises(rp.ConfigError, match=message):
            rp.PPO(images=images, observation_space=space, action_space=Discrete(2))


@pytest.mark.parametrize(("spread", "is_shifted"), [(4e-4, False), (4e-6, True)])
def test_a_users_hook_sees_a_feature_as_it_is_unless_float32_would_lose_it(spread, is_shifted):
    class Latitude(gym.ObservationWrapper):
        observation_space = gym.spaces.Box(-90, 90, (1,), np.float64)

        def observation(self, obs):
            return 37.7749 + spread * obs.astype(float) / 3

    class Hooked(rp.PPO):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            seen.append(float(batch["obs"].max()))
            return batch

    seen = []
    fit(Hooked(), lambda: Latitude(Counter()))
    assert seen[-1] == pytest.approx(0 if is_shifted else 37.7749, abs=1e-3)


def test_a_feature_that_outgrows_its_unit_stops_the_run():
    normalizer = ObservationNormalizer(1)
    normalizer.choose_origin(np.array([0.0]), np.array([1e-87]))
    with pytest.raises(rp.EnvError, match="logarithm"):
        normalizer.centred(np.array([[0.5]]))
