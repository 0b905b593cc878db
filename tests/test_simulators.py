"""Tensor simulators as users meet them: training, evaluating, recording, checking and resuming."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import LambdaCallback

import rlpolicy as rp
from rlpolicy.errors import ConfigError, NonFiniteError
from tests import simulators as sims
from tests.toys import SILENT, assert_same_state

SMALL = {"rollout_steps": 4, "epochs": 1}
REPLAY = {"updates_per_step": 0.25, "minibatch_size": 8, "iteration_steps": 16, "warmup_steps": 8, "buffer_size": 1000}


def train(policy, data, **options):
    torch.manual_seed(0)
    ckpt_path = options.pop("ckpt_path", None)
    trainer = rp.Trainer(**SILENT | {"strategy": "stock"} | options)
    trainer.fit(policy, datamodule=data, ckpt_path=ckpt_path)
    return trainer


def walked(env, episode=0, push=0.0):
    """The return and the length of an episode with a constant action."""
    x, total = sims.first_position(env, episode), 0.0
    for length in range(1, sims.LIMIT + 1):
        x += 0.125 + push / 4
        total += x
        if abs(x) > 1 or length == sims.LIMIT:
            return total, length
    raise AssertionError


@pytest.mark.slow
@pytest.mark.parametrize("gives_finals", [True, False])
def test_the_critic_learns_10_where_episodes_only_time_out(gives_finals):
    policy = rp.PPO(gamma=0.9, lambda_=1, hidden_sizes=[], lr=[[0, 0.1], ["100%", 0]], grad_clip=None)
    data = rp.RolloutDataModule(sims.Constant(gives_finals, 4), rollout_steps=10, epochs=3)
    train(policy, data, max_epochs=45)
    assert policy.value(torch.ones(1, 1)).item() == pytest.approx(10, abs=0.3)


@pytest.mark.parametrize("make", [sims.IsaacLab2, sims.IsaacLab3])
@pytest.mark.parametrize("kind", [rp.SAC, rp.TD3])
def test_replay_holds_only_true_transitions(make, kind):
    data = rp.ReplayDataModule(make, **REPLAY | {"warmup_steps": 80})
    train(kind(hidden_sizes=[4], action_bounds=[-1, 1]), data, total_steps=96)
    buffer = data.buffers[""]
    batch = buffer.gather(torch.from_numpy(buffer.draw(500, np.random.default_rng(0))), data._samplers[""].window)
    goes_on = batch["discounts"] > 0
    before, after = batch["obs"]["position"][goes_on], batch["new_obs"]["position"][goes_on]
    torch.testing.assert_close(after[:, 0], before[:, 0] + 0.125 + batch["actions"][goes_on, 0] / 4)
    assert torch.equal(after[:, 1], before[:, 1])  # the same episode
    assert batch["terminateds"].any()
    assert (buffer.steps == 96) == (make is sims.IsaacLab3)


@pytest.mark.slow
def test_dqn_learns_the_best_open_door():
    policy = rp.DQN(hidden_sizes=[], gamma=0, lr=0.1)
    train(policy, rp.ReplayDataModule(sims.Doors, **REPLAY | {"updates_per_step": 0.5}), total_steps=200)
    assert rp.evaluate(policy, sims.Doors, 1).returns == [2 + 2 + 1 + 2]


@pytest.mark.parametrize(
    "make", [sims.IsaacLab2, sims.Mjlab, sims.ManiSkillVector, partial(sims.numpy_to_torch, AutoresetMode.NEXT_STEP)]
)
def test_evaluation_plays_one_whole_episode_in_each_environment(make):
    result = rp.evaluate(lambda obs: [0.5], make, 6)
    assert list(zip(result.returns, result.lengths, strict=True)) == [walked(env % 4, 0, 0.5) for env in range(6)]


def test_evaluation_without_a_reset_lets_the_running_episodes_finish():
    sim = sims.RslRl()
    sim.step(torch.zeros(4, 1))
    result = rp.evaluate(lambda obs: [0.0], sim, 4)
    assert list(zip(result.returns, result.lengths, strict=True)) == [walked(env, 1) for env in range(4)]


def test_evaluation_counts_no_episode_that_the_reset_gave_an_age():
    class Spread(sims.IsaacLab2):
        def reset(self, *, seed=None, options=None):
            result = super().reset()
            self.t.copy_(self.indices)
            return result

    result = rp.evaluate(lambda obs: [0.0], Spread, 4)
    assert list(zip(result.returns, result.lengths, strict=True)) == [walked(env, env > 0) for env in range(4)]


def test_evaluation_reports_capped_episodes_and_success():
    assert rp.evaluate("random", partial(sims.Constant, True), 3, max_episode_steps=2).returns == [2, 2, 2]
    result = rp.evaluate(lambda obs: [0.0], sims.ManiSkill, 4)
    assert result.mean_metrics["success_rate"] == np.mean([sims.first_position(env, 0) > 0.375 for env in range(4)])


def test_a_policy_takes_each_place_against_an_opponent():
    result = rp.evaluate(lambda obs: [1.0], sims.Vmas, 2, opponent=lambda obs: [0.0])
    assert result.policy_returns["policy"] == [walked(0, 0, 1.0)[0], -2 * walked(1, 0, -0.5)[0]]


class Only(sims.IsaacLab2):
    """There may be only one in a process."""

    count = 0

    def __init__(self):
        super().__init__()
        type(self).count += 1
        assert self.count == 1


class Resumable(sims.Saved, sims.IsaacLab3):
    pass


class ResumablePair(sims.Saved, sims.Vmas):
    pass


@pytest.mark.slow
def test_evaluating_in_the_training_simulator_still_lets_training_reach_the_ends_of_episodes(monkeypatch):
    monkeypatch.setattr(Only, "count", 0)
    trainer = train(rp.PPO(), rp.RolloutDataModule(Only, **SMALL), max_epochs=2, eval_every_steps=1)
    assert "eval/return_mean" in trainer.callback_metrics

    policy = rp.PPO()
    data = rp.RolloutDataModule(sims.Constant(True), rollout_steps=2, epochs=1)
    train(policy, data, max_epochs=3, eval_every_steps=1)
    assert (policy.counters.episodes, policy.rollout_stats.returns) == (16, [5] * 16)


@pytest.mark.slow
def test_a_simulator_with_a_state_dict_is_not_disturbed_by_evaluations():
    plain, evaluated = (rp.PPO(observation_space=sims.SEEN, action_space=sims.ACTIONS) for _ in range(2))
    evaluated.load_state_dict(plain.state_dict())
    train(plain, rp.RolloutDataModule(Resumable, **SMALL), max_epochs=3)
    train(evaluated, rp.RolloutDataModule(Resumable, **SMALL), max_epochs=3, eval_every_steps=1)
    assert_same_state(plain, evaluated)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_policy", "make_data"),
    [
        (partial(rp.PPO, memory="gru"), partial(rp.RolloutDataModule, Resumable, **SMALL)),
        (rp.MAPPO, partial(rp.RolloutDataModule, ResumablePair, **SMALL)),
        (
            partial(rp.TD3, hidden_sizes=[4], action_bounds=[-1, 1], exploration="ornstein_uhlenbeck"),
            partial(rp.ReplayDataModule, Resumable, **REPLAY),
        ),
    ],
)
def test_resuming_is_exact(make_policy, make_data):
    whole, resumed = make_policy(), make_policy()
    train(whole, make_data(), max_epochs=3)
    train(make_policy(), make_data(), max_epochs=1).save_checkpoint("first.ckpt")
    train(resumed, make_data(), max_epochs=3, ckpt_path="first.ckpt")
    assert_same_state(whole, resumed)


def test_a_run_from_another_kind_of_device_goes_on_with_new_episodes(capsys):
    train(rp.PPO(), rp.RolloutDataModule(Resumable, **SMALL), max_epochs=1).save_checkpoint("a.ckpt")
    checkpoint = torch.load("a.ckpt")
    [progress] = checkpoint["RolloutDataModule"]["progress"]["ranks"]
    progress["episodes"]["generator"] = torch.zeros(16, dtype=torch.uint8)  # as CUDA's is
    torch.save(checkpoint, "a.ckpt")
    train(policy := rp.PPO(), rp.RolloutDataModule(Resumable, **SMALL), max_epochs=2, ckpt_path="a.ckpt")
    assert policy.counters.env_steps == 32
    assert "another kind of device" in capsys.readouterr().out


def test_the_ranks_gpu_is_chosen_before_the_simulator_is_built(monkeypatch):
    events = []
    monkeypatch.setattr("rlpolicy.trainer.CUDAAccelerator", CPUAccelerator)
    monkeypatch.setattr(torch.cuda, "set_device", events.append)
    data = rp.RolloutDataModule(lambda: events.append("built") or sims.RslRl(), **SMALL)
    assert events == [train(rp.PPO(), data, max_epochs=1).strategy.root_device, "built"]


@pytest.mark.slow
def test_a_nan_stops_the_run_and_the_last_checkpoint_stays(tmp_path):
    sim = sims.IsaacLab3()

    def spoil(trainer, policy):
        if trainer.current_epoch == 2:
            sim.position[3, 1] = torch.nan

    options = {"enable_checkpointing": True, "checkpoint_every_steps": 1, "default_root_dir": tmp_path}
    callbacks = [LambdaCallback(on_train_epoch_end=spoil)]
    with pytest.raises(NonFiniteError, match=r"At step 13: .*\(obs.position\) of environment 3 holds nan"):
        train(rp.PPO(), rp.RolloutDataModule(sim, **SMALL), max_epochs=5, callbacks=callbacks, **options)
    [last] = tmp_path.rglob("last.ckpt")
    assert rp.load(last).counters.env_steps == 48


@pytest.mark.slow
@pytest.mark.parametrize("make", [sims.IsaacLab3, sims.IsaacLab2])
def test_recordings_hold_the_steps_that_were_played(make):
    recorded = rp.record(lambda obs: [0.5], make, "played", 4)
    assert recorded.steps == sum(walked(env, 0, 0.5)[1] for env in range(4))
    train(rp.PPO(), rp.RolloutDataModule(make, **SMALL), max_epochs=3, record_dir="trained")
    for folder in ("played", "trained"):
        for episode in rp.read_episodes(folder):
            positions, actions = episode.obs["position"][:, 0], episode.actions[:, 0]
            np.testing.assert_allclose(episode.rewards, positions[: len(actions)] + 0.125 + actions / 4, atol=1e-5)


def test_check_reports_ranges_returns_and_faults():
    report = rp.check_env(partial(sims.Constant, False), 200)
    assert report.ok
    assert (report.returns, report.ranges["obs"].max) == ([5] * 16, 1)
    assert "no final observation" in str(report)
    assert rp.check_env(sims.Doors, 100).ranges["reward"].min == 0
    assert rp.check_env(sims.Vmas, 10).agents == ["right", "left"]
    assert "log.level" in rp.check_env(sims.IsaacLab3, 10).info_keys

    sim = sims.IsaacLab3()
    sim.single_observation_space = spaces.Dict(position=spaces.Box(-0.5, 9, (2,)))
    assert [fault.kind for fault in rp.check_env(sim, 100).faults] == ["outside_space"]
    sim.single_observation_space = spaces.Dict(position=spaces.Box(-9, 9, (3,)))
    assert "(obs.position) has shape (4, 2)" in rp.check_env(sim).faults[0].message


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match="num_envs is 8, but the simulator has 4"):
        rp.RolloutDataModule(sims.RslRl, num_envs=8).envs  # noqa: B018
    sim = sims.RslRl()
    sim.get_observations = lambda: np.zeros((4, 2))
    with pytest.raises(ConfigError, match="not torch tensors"):
        rp.RolloutDataModule(sim).envs  # noqa: B018
