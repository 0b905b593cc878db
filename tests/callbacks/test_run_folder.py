"""A run keeps its own folder, and never writes over another's."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import rlpolicy as rp
from tests.toys import SILENT, Counter, fit, scalars

SAVING = SILENT | {"enable_checkpointing": True, "strategy": "stock"}


def data(env=Counter):
    return rp.RolloutDataModule(env, 1, 16, epochs=1)


class Wandering(Counter):
    """A simulator that works in a scratch folder, and removes it."""

    def __init__(self):
        super().__init__()
        self.scratch = tempfile.mkdtemp()
        os.chdir(self.scratch)

    def close(self):
        os.chdir(tempfile.gettempdir())
        shutil.rmtree(self.scratch)


def test_an_environment_that_changes_folder_takes_nothing_with_it():
    home, options = Path.cwd(), {"logger": True, "record_dir": "steps", "timeline_dir": "times"}
    rp.Trainer(32, **SAVING | options).fit(rp.PPO(), data(Wandering))
    assert Path.cwd() == home
    assert rp.load("runs/version_0").counters.steps == 32
    assert [step for step, _ in scalars("runs/version_0")["train/loss"]] == [16, 32]
    assert (sum(map(len, rp.read_episodes("steps"))), len(os.listdir("times"))) == (32, 1)
    rp.Trainer(48, **SAVING).fit(rp.PPO(), data(Wandering), ckpt_path="runs/version_0")
    assert rp.load("runs/version_1").counters.steps == 48
    with pytest.raises(rp.ConfigError, match="absolute folder"):
        rp.Trainer(32, **SAVING | {"logger": CSVLogger("logs")}).fit(rp.PPO(), data(Wandering))


@pytest.mark.slow
@pytest.mark.parametrize("logger", [True, False])
def test_a_used_trainer_gives_each_other_run_a_new_folder(logger):
    trainer, first = rp.Trainer(16, **SAVING | {"logger": logger}), rp.PPO(gamma=0.5)
    trainer.fit(first, data())
    trainer.save_checkpoint("early.ckpt")
    trainer.total_steps = 48
    trainer.fit(first, data())
    trainer.total_steps = 32
    trainer.fit(first, data(), ckpt_path="early.ckpt")
    trainer.fit(rp.PPO(gamma=0.25), data())
    kept = [rp.load(folder) for folder in sorted(Path("runs").iterdir())]
    assert [(policy.gamma, policy.counters.steps) for policy in kept] == [(0.5, 48), (0.5, 32), (0.25, 32)]


def test_a_loggers_fixed_folder_takes_only_the_run_that_goes_on_from_it():
    def train(policy, steps, **how):
        rp.Trainer(steps, **SAVING | {"logger": CSVLogger("logs", "", "mine")}).fit(policy, data(), **how)

    train(policy := rp.PPO(), 16)
    train(policy, 32)
    train(rp.load("logs/mine"), 48)
    train(rp.PPO(), 64, ckpt_path="logs/mine")
    curves = Path("logs/mine/metrics.csv").read_text()
    for other, how in ((rp.PPO(), {}), (policy, {}), (rp.PPO(), {"init_from": "logs/mine"})):
        with pytest.raises(rp.ConfigError, match="would overwrite"):
            train(other, 80, **how)
    assert (rp.load("logs/mine").counters.steps, Path("logs/mine/metrics.csv").read_text()) == (64, curves)


def keeper():
    return ModelCheckpoint(".", monitor="counters/iterations", mode="max", save_top_k=2, save_last=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("victim", ["notes.txt", "other.ckpt", None])
def test_a_resumed_model_checkpoint_deletes_only_files_of_its_own_run(victim):
    Path("notes.txt").write_text("mine")
    fit(rp.PPO(), Counter).save_checkpoint("other.ckpt")
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    rp.Trainer(32, **SAVING, callbacks=[keeper()]).fit(rp.PPO(), data())
    checkpoint = torch.load("last.ckpt")
    if victim:
        state, path = checkpoint["callbacks"][keeper().state_key], os.path.abspath(victim)
        state.update(best_model_path=path, last_model_path=path, kth_best_model_path=path)
        state["best_k_models"] = {path: torch.tensor(0.0), os.path.abspath("epoch=1-step=2.ckpt"): torch.tensor(2.0)}
    torch.save(checkpoint, "shared.ckpt")
    rp.Trainer(64, **SAVING, callbacks=[keeper()]).fit(rp.PPO(), data(), ckpt_path="shared.ckpt")
    assert {name: Path(name).read_bytes() for name in before} == before
    kept = {file.name for file in Path().glob("epoch*")} - ({"epoch=0-step=1.ckpt"} if victim else set())
    assert kept == {"epoch=2-step=3.ckpt", "epoch=3-step=4.ckpt"}


@pytest.mark.parametrize(("env", "agents"), [(Counter, 1), ("rlpolicy/MultiCartPole-v0", 2)])
def test_a_recording_holds_every_step_of_each_checkpoint(env, agents):
    on_disk = []

    def count(trainer, policy):
        if policy.counters.steps:
            on_disk.append(sum(map(len, rp.read_episodes("steps"))))

    options = {
        "record_dir": "steps",
        "checkpoint_every_steps": 8,
        "callbacks": [LambdaCallback(on_train_epoch_start=count)],
    }
    fit(rp.PPO(), env, 3, options | {"enable_checkpointing": True}, num_envs=2, rollout_steps=4)
    assert on_disk == [8 * agents, 16 * agents]
    assert sum(map(len, rp.read_episodes("steps"))) == 24 * agents


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_model_checkpoint_of_weights_alone_keeps_its_best_across_a_resume_and_from_another_policy():
    for steps in (16, 32):
        first = ModelCheckpoint(filename="top", monitor="counters/iterations", save_weights_only=True)
        trainer = rp.Trainer(steps, **SAVING | {"logger": True}, callbacks=[first])
        torch.manual_seed(0)
        trainer.fit(rp.PPO(), data(), ckpt_path="last")
    with pytest.raises(rp.ConfigError, match="new callbacks"):
        trainer.fit(rp.PPO(), data())
    assert [rp.load(file).counters.steps for file in Path("runs").rglob("top*")] == [16]
