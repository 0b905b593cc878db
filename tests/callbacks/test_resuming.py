"""A job that is submitted again, unchanged."""

import csv
import os
import shutil
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing import plugin_event_accumulator

import rlpolicy as rp
from rlpolicy.callbacks import run_folder
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.outputs import locked
from rlpolicy.cli.main import main
from tests.toys import Counter, scalars

SMALL = "--data.num_envs 1 --data.rollout_steps 16 --data.epochs 1"
JOB = f"--env tests.toys:Counter {SMALL}"


def submit(steps, flags=JOB, ckpt_path="last"):
    os.environ.pop("PL_GLOBAL_SEED", None)  # as in a new process
    return main(f"fit --ckpt_path {ckpt_path} --total_steps {steps} --trainer.accelerator cpu {flags}".split())


def runs():
    return [read_checkpoint(run)["rlpolicy"]["counters"]["env_steps"] for run in sorted(Path("runs").iterdir())]


def train(steps, policy=None, seed=0, ckpt_path="last", **options):
    torch.manual_seed(seed)
    policy = policy or rp.PPO()
    trainer = rp.Trainer(steps, accelerator="cpu", enable_progress_bar=False, **options)
    trainer.fit(policy, rp.RolloutDataModule(Counter, 1, 16, epochs=1), ckpt_path=ckpt_path)
    return policy.counters.steps


@pytest.mark.slow
def test_the_same_command_starts_goes_on_and_then_has_nothing_to_do(capsys):
    assert submit(32) == 0
    seed = yaml.safe_load(Path("runs/version_0/config.yaml").read_text())["seed_everything"]
    assert submit(64) == submit(64) == 0
    printed = capsys.readouterr().out
    assert "will differ" not in printed
    assert [printed.count(words) for words in ("Starting afresh", "Resuming", "Nothing to train")] == [1, 2, 1]
    assert yaml.safe_load(Path("runs/version_0/config.yaml").read_text())["seed_everything"] == seed
    assert submit(80, "") == 2
    assert "again as --env. Then write --ckpt_path runs/version_0 in place" in capsys.readouterr().err
    assert submit(80, "--config runs/version_0/config.yaml") == submit(96) == 0
    assert runs() == [96]
    assert [step for step, _ in scalars("runs/version_0")["train/loss"]] == [16, 32, 48, 64, 80, 96]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ("--seed 2", "its seed is 1, not 2"),
        ("", "its seed is 1, not None"),
        ("--seed 1 --model.lr 0.5", "its model.lr is"),
        ("--seed 1 --data.env_kwargs.length 5", "its data.env_kwargs is"),
        ("--seed 1 --init_from runs/version_0", "its init_from is None"),
    ],
)
@pytest.mark.slow
def test_jobs_that_share_a_folder_each_find_their_own_run(other, reason, capsys):
    for steps, flags in ((16, "--seed 1"), (32, other), (48, "--seed 1"), (64, other)):
        assert submit(steps, f"{JOB} {flags}") == 0
    assert runs() == [48, 64]
    assert f"version_0 is another run: {reason}" in capsys.readouterr().out


@pytest.mark.slow
def test_last_alone_means_the_newest_run_and_a_path_makes_a_new_folder(capsys):
    job = f"--env CartPole-v1 {SMALL}"
    assert submit(16, "") == 2
    assert "There is no checkpoint in runs" in capsys.readouterr().err
    assert submit(16, job) == submit(32, "") == submit(48, "", "runs/version_0") == submit(64, job) == 0
    assert runs() == [32, 64]
    assert [step for step, _ in scalars("runs/version_1")["train/loss"]] == [48, 64]


@pytest.mark.slow
def test_several_agents_and_their_opponents_tell_jobs_apart():
    job = f"--model MultiAgent --env rlpolicy/TwoStep-v0 {SMALL} --model.policies.agent_0 PPO --model.policies.agent_1"
    assert submit(16, f"{job} random") == submit(32, f"{job} PPO") == submit(48, f"{job} random") == 0
    assert runs() == [48, 32]


@pytest.mark.slow
def test_python_tells_jobs_apart_by_torchs_seed_with_or_without_a_logger():
    for steps, seed in ((16, 0), (32, 1), (48, 0)):
        train(steps, seed=seed, logger=False)
    assert runs() == [48, 32]


@pytest.mark.slow
def test_points_after_the_checkpoint_leave_the_curve_and_the_table():
    def die(trainer, policy):
        if policy.counters.steps == 96:
            raise MemoryError

    options = {"checkpoint_every_steps": 64, "eval_every_steps": 32, "eval_episodes": 1, "eval_csv": True}
    with pytest.raises(MemoryError):
        train(128, callbacks=[LambdaCallback(on_train_epoch_start=die)], **options)
    [events] = Path("runs/version_0").glob("events*")
    events.write_bytes(events.read_bytes()[:-5])  # killed in the middle of a record, on a node whose clock is ahead
    events.rename(events.with_name("events.out.tfevents.9000000000.z"))
    assert (runs(), train(128, **options)) == ([64], 128)
    served = plugin_event_accumulator.EventAccumulator("runs/version_0").Reload().Tensors("train/loss")
    assert [event.step for event in served] == list(range(16, 129, 16))
    assert [step for step, _ in scalars("runs/version_0")["eval/return_mean"]] == [32, 64, 96, 128]
    with open("runs/version_0/evaluations.csv") as file:
        assert [row["steps"] for row in csv.DictReader(file)] == ["32", "64", "96", "128"]


@pytest.mark.slow
def test_a_run_that_reached_its_target_stays_finished_until_the_target_moves():
    options = {"eval_every_steps": 32, "eval_episodes": 1}
    assert [train(96, target_return=target, **options) for target in (3, 3, 4)] == [32, 32, 96]


@pytest.mark.slow
def test_a_run_that_stopped_early_stays_finished():
    steps = [train(160, callbacks=[EarlyStopping("episode/return_mean", patience=1)]) for _ in range(2)]
    assert steps == [32, 32]


@pytest.mark.slow
def test_a_live_or_damaged_run_is_not_passed_over(monkeypatch):
    monkeypatch.setattr(run_folder, "_PATIENCE_SECONDS", 0)

    def twin(*_):
        with pytest.raises(rp.ConfigError, match="still running"):
            train(64)

    train(16)
    assert train(32, callbacks=[LambdaCallback(on_train_start=twin)]) == 32
    with locked(Path("runs/version_0")) as is_ours:
        assert is_ours
    Path("runs/version_0/checkpoints/last.ckpt").write_bytes(b"PK")
    with pytest.raises(rp.CheckpointError, match=r"damaged.*move it away"):
        train(64)


@pytest.mark.slow
def test_a_run_in_a_folder_named_last_is_a_path():
    train(16)
    shutil.move("runs/version_0", "last")
    train(32, rp.PPO(lr=0.5))
    assert [step for step, _ in scalars("runs/version_0")["train/loss"]] == [32]


@pytest.mark.slow
def test_jobs_that_differ_only_in_objects_or_in_loaded_weights_are_told_apart():
    def fit(env=Counter, policy=None, **data):
        torch.manual_seed(0)
        trainer = rp.Trainer(32, accelerator="cpu", enable_progress_bar=False)
        trainer.fit(policy or rp.PPO(), rp.RolloutDataModule(env, 1, 16, epochs=1, **data), ckpt_path="last")

    for _ in range(2):
        fit(partial(Counter, 3)), fit(partial(Counter, 4))
        fit(env_kwargs={"reward": np.ones(1)}), fit(env_kwargs={"reward": np.zeros(1)})
        assert runs() == [32] * 4
    for seed in (1, 2):
        train(16, seed=seed, default_root_dir=f"start{seed}")
    for seed in (1, 2, 1):
        fit(policy=rp.load(f"start{seed}/version_0"))
    assert runs() == [32] * 6


@pytest.mark.parametrize("place", [{"version": "fixed"}, {"sub_dir": "tb"}])
@pytest.mark.slow
def test_a_logger_of_ones_own_is_searched_and_another_jobs_checkpoint_is_kept(place, capsys):
    for steps in (16, 32):
        train(steps, logger=TensorBoardLogger("logs", **place))
    assert "at step 16" in capsys.readouterr().out
    if "version" in place:
        with pytest.raises(rp.ConfigError, match="would overwrite"):
            train(16, rp.PPO(gamma=0.5), logger=TensorBoardLogger("logs", **place))


@pytest.mark.slow
def test_a_used_trainer_does_not_hand_its_checkpoint_to_another_job():
    trainer, data = rp.Trainer(16, accelerator="cpu"), rp.RolloutDataModule(Counter, 1, 16, epochs=1)
    trainer.fit(rp.PPO(), data, ckpt_path="last")
    trainer.fit(rp.PPO(gamma=0.5), data, ckpt_path="last")
    assert [rp.load(f"runs/version_{number}").gamma for number in (0, 1)] == [0.99, 0.5]


@pytest.mark.slow
def test_a_bare_last_refuses_a_changed_setting_and_tells_of_a_damaged_newer_run(capsys):
    flags = f"--env CartPole-v1 {SMALL} --seed 1"
    assert submit(16, flags) == submit(32, flags, "runs/version_0") == 0
    assert submit(48, "--model.gamma 0.5") == 2
    assert "model.gamma cannot change" in capsys.readouterr().err
    Path("runs/version_1/checkpoints/last.ckpt").write_bytes(b"PK")
    assert submit(32, flags) == 0
    assert "A newer checkpoint is passed over" in capsys.readouterr().out


@pytest.mark.slow
def test_a_job_that_has_no_checkpoint_yet_is_not_started_twice(monkeypatch):
    monkeypatch.setattr(run_folder, "_PATIENCE_SECONDS", 0)

    def twin(*_):
        with pytest.raises(rp.ConfigError, match="still running"):
            train(32)
        train(16, seed=1)

    train(32, callbacks=[LambdaCallback(on_train_start=twin), Bonus(1)])
    assert runs() == [32, 16]


class Sized(Counter):
    def __init__(self, size):
        super().__init__(size)
        self._size, self.pid = size, os.urandom(4).hex()


class Bonus(rp.Callback):
    def __init__(self, size):
        self.size = size


def preset(size):
    data = rp.RolloutDataModule(Counter, 1, 16)
    data.set_attr("length", size)
    return {"data": data}


JOBS = {
    "closure": lambda size: {"data": rp.RolloutDataModule(lambda: Counter(size), 1, 16)},
    "lambda": lambda size: {"data": rp.RolloutDataModule({3: lambda: Counter(3), 4: lambda: Counter(4)}[size], 1, 16)},
    "namespace": lambda size: {"data": rp.RolloutDataModule(lambda a=Namespace(n=size): Counter(a.n), 1, 16)},  # noqa: B008
    "instance": lambda size: {"data": rp.RolloutDataModule(Sized(size), 1, 16)},
    "module": lambda size: {"policy": rp.PPO(encoder=torch.nn.Sequential(torch.nn.LeakyReLU(size)))},
    "callback": lambda size: {"callbacks": [Bonus(size)]},
    "set_attr": preset,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", JOBS)
def test_jobs_that_differ_only_inside_a_function_or_an_object_are_told_apart(kind):
    def fit(steps, size):
        torch.manual_seed(0)
        job = {"policy": rp.PPO(), "data": rp.RolloutDataModule(Counter, 1, 16), "callbacks": []} | JOBS[kind](size)
        trainer = rp.Trainer(steps, strategy="stock", enable_progress_bar=False, callbacks=job["callbacks"])
        trainer.fit(job["policy"], job["data"], ckpt_path="last")

    fit(16, 3)
    with nullcontext() if kind == "set_attr" else pytest.raises(rp.ConfigError, match="something inside"):
        fit(16, 4)
    fit(32, 3)
    assert runs() == ([32, 16] if kind == "set_attr" else [32])


class Flaky(Counter):
    """Its 40th random number raises, whenever that number is drawn."""

    fatal = None

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return super().reset()

    def step(self, action):
        draw, self.taken = self.np_random.random(), getattr(self, "taken", 0) + 1
        Flaky.fatal = Flaky.fatal or (draw if self.taken == 40 else None)
        if draw == Flaky.fatal:
            raise RuntimeError("hiccup")
        return super().step(action)


@pytest.mark.slow
def test_an_error_that_comes_twice_at_one_step_is_passed_with_new_episodes(capsys, monkeypatch):
    monkeypatch.setattr(Flaky, "fatal", None)
    flags = f"--env {__name__}:Flaky {SMALL} --seed 0 --trainer.strategy stock"
    for _ in range(2):
        with pytest.raises(RuntimeError, match="hiccup"):
            submit(64, flags)
    printed = capsys.readouterr()
    assert ("will differ" in printed.out, printed.err.count("twice after step 32")) == (False, 1)
    assert submit(64, flags) == submit(80, flags) == 0
    assert (runs(), capsys.readouterr().out.count("New episodes begin")) == ([80], 1)


@pytest.mark.slow
def test_a_job_that_began_under_earlier_defaults_goes_on_with_them():
    flags = "--model DQN --env tests.toys:Counter --seed 0 --data.iteration_steps 16 --trainer.strategy stock"
    assert submit(16, f"{flags} --model.huber_delta 1 --model.grad_clip 10") == 0
    checkpoint = torch.load(file := "runs/version_0/checkpoints/last.ckpt")
    del checkpoint["rlpolicy"]["job"]["run"], checkpoint["rlpolicy"]["former_settings"]
    torch.save(checkpoint, file)
    assert submit(32, flags) == submit(48, flags) == submit(48, "--config runs/version_0/config.yaml") == 0
    assert (runs(), rp.load(file).huber_delta, rp.load(file).grad_clip) == ([48], 1, 10)
