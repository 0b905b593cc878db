"""Evaluation as Lightning's validation and test loops."""

import copy
import csv
import io
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import optuna
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from optuna_integration import PyTorchLightningPruningCallback
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlpolicy as rp
from rlpolicy.callbacks.table import GrowingTable
from rlpolicy.evaluation.evaluator import SEED
from rlpolicy.report.events import EventLog
from tests.toys import SILENT, Counter, assert_same_state, data_for, fit, scalars

SMALL = {"rollout_steps": 4, "epochs": 1}  # 8 steps an iteration
PLAIN = SILENT | {"enable_model_summary": False}


def paying(*rewards):
    """Options under which evaluations come every other iteration, and score each of `rewards` in turn."""
    left = iter([0, *rewards])  # the first is that of the trial before training

    class Paying(Counter):
        def __init__(self):
            super().__init__(1, reward=next(left))

    return {"eval_every_steps": 16, "eval_episodes": 1, "eval_env": Paying}


def cartpole():
    return rp.RolloutDataModule("CartPole-v1", 2, **SMALL)


@pytest.mark.parametrize("kind", [rp.Trainer, L.Trainer])
def test_validate_and_test_play_their_own_episodes_with_any_policy(kind):
    data = cartpole()
    policy = rp.BC(observation_space=data.observation_space, action_space=data.action_space)
    [validated], [tested] = (run(policy, data, verbose=False) for run in (kind(**PLAIN).validate, kind(**PLAIN).test))
    assert validated["eval/return_mean"] == rp.evaluate(policy, "CartPole-v1", seed=SEED).mean_return
    expected = rp.evaluate(policy, "CartPole-v1")
    assert tested == {
        "test/return_mean": expected.mean_return,
        "test/return_std": expected.std_return,
        "test/length_mean": expected.mean_length,
    }


def test_a_test_leaves_the_validation_environment_alone():
    trainer = rp.Trainer(**SILENT, eval_env_kwargs={"reward": 0.1}, eval_scenarios=[5])
    policy, data = rp.PPO(), rp.RolloutDataModule(Counter, env_kwargs={"length": 1})
    assert trainer.validate(policy, data, verbose=False)[0]["eval/return_mean"] == pytest.approx(0.1)
    assert trainer.test(policy, data, verbose=False)[0]["test/return_mean"] == 1


def test_a_plain_command_line_tests_a_checkpoint(monkeypatch):
    fit(policy := rp.PPO(), "CartPole-v1", **SMALL).save_checkpoint("a.ckpt")
    command = "test --data.env CartPole-v1 --ckpt_path a.ckpt --trainer.logger false --trainer.accelerator cpu"
    command += " --trainer.callbacks+=rlpolicy.Evaluator --trainer.callbacks.episodes=3"
    monkeypatch.setattr("sys.argv", ["cli", *command.split()])
    cli = LightningCLI(rp.PPO, rp.RolloutDataModule, seed_everything_default=False)
    assert cli.trainer.callback_metrics["test/return_mean"] == rp.evaluate(policy, "CartPole-v1", 3).mean_return


@pytest.mark.parametrize("strategy", ["stock", pytest.param("traced", marks=pytest.mark.slow)])
def test_early_stopping_counts_evaluations_and_top_k_keeps_the_evaluated_weights(strategy):
    top = ModelCheckpoint("top", monitor="eval/return_mean", mode="max", save_top_k=2)
    callbacks = [EarlyStopping("eval/return_mean", mode="max", patience=2), top]
    options = paying(1, 5, 3, 2, 9) | {"callbacks": callbacks, "enable_checkpointing": True, "strategy": strategy}
    trainer = fit(policy := rp.PPO(), Counter, 20, options, **SMALL)
    assert policy.counters.steps == 64
    assert {rp.load(path).counters.steps: score for path, score in top.best_k_models.items()} == {32: 5, 48: 3}
    trainer.test(verbose=False)
    assert policy.counters.steps == 32


def test_monitors_of_training_still_act_after_every_iteration():
    every = ModelCheckpoint("all", save_top_k=-1)
    callbacks = [every, EarlyStopping("counters/iterations", mode="max", stopping_threshold=2.5)]
    trainer = fit(rp.PPO(), Counter, 9, paying(7, 4) | {"callbacks": callbacks, "enable_checkpointing": True}, **SMALL)
    assert (len(list(Path("all").iterdir())), trainer.callback_metrics["eval/return_mean"]) == (3, 4)
    for name, steps in [("best", 16), ("last", 24)]:
        trainer.test(ckpt_path=name, verbose=False)
        assert trainer.lightning_module.counters.steps == steps


def test_optuna_prunes_by_the_evaluations():
    def objective(trial):
        pruner = PyTorchLightningPruningCallback(trial, "eval/return_mean")
        fit(rp.PPO(), Counter, 8, paying(5, 4, 1, 9) | {"callbacks": [pruner]}, **SMALL)

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=2))
    study.optimize(objective, 1)
    assert (study.trials[0].state.name, study.trials[0].intermediate_values) == ("PRUNED", {1: 5, 3: 4, 5: 1})


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, []),
        ({"check_val_every_n_epoch": 2}, [16]),
        ({"callbacks": [rp.Evaluator(1)]}, [8, 16, 24]),
        ({"callbacks": [EarlyStopping("eval/return_mean", patience=1)]}, [8, 16]),
    ],
)
def test_a_plain_trainer_plays_when_it_is_asked_to(options, steps):
    logger = L.pytorch.loggers.CSVLogger("logs")
    trainer = L.Trainer(**PLAIN | options | {"logger": logger}, max_epochs=3, log_every_n_steps=1)
    trainer.fit(rp.PPO(), rp.RolloutDataModule(Counter, 2, **SMALL))
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert [int(row["step"]) for row in rows if row.get("eval/return_mean")] == steps


@pytest.mark.slow
@pytest.mark.parametrize("kind", [rp.PPO, rp.DQN])
@pytest.mark.parametrize("plain", [False, True])
def test_a_checkpoint_from_validation_resumes_exactly(kind, plain):
    def train(ckpt_path=None, **options):
        L.seed_everything(0, verbose=False)
        policy, settings = kind(), PLAIN | {"enable_checkpointing": True, "max_epochs": 4} | options
        trainer = L.Trainer(**settings) if plain else rp.Trainer(**settings, strategy="stock")
        sizes = {"warmup_steps": 8} if kind is rp.DQN else SMALL
        trainer.fit(policy, data_for(policy, "CartPole-v1", **sizes), ckpt_path=ckpt_path)
        return policy

    top = ModelCheckpoint("top", "{epoch}", monitor="eval/return_mean", save_top_k=-1)
    schedule = {"check_val_every_n_epoch": 2} if plain else {"eval_every_steps": 1}
    unbroken = train()
    assert_same_state(unbroken, train(callbacks=[top], **schedule))
    assert_same_state(unbroken, train("top/epoch=1.ckpt", **schedule))


def test_testing_a_checkpoint_does_not_make_the_next_fit_resume_it():
    fit(rp.DQN(), Counter, warmup_steps=8).save_checkpoint("a.ckpt")
    policies = []
    for tests_first in (False, True):
        data = data_for(rp.DQN(), Counter, warmup_steps=8)
        if tests_first:
            rp.Trainer(**SILENT).test(rp.DQN(), data, "a.ckpt", verbose=False)
        torch.manual_seed(0)
        policies.append(rp.DQN())
        rp.Trainer(**SILENT, max_epochs=1, strategy="stock").fit(policies[-1], data)
    assert_same_state(*policies)


def test_testing_the_best_checkpoint_takes_nothing_from_the_run():
    options = paying(5, 1, 5, 0, 0, 0) | {"enable_checkpointing": True, "logger": True, "max_epochs": None}
    trainer = fit(policy := rp.PPO(), Counter, 0, options | {"total_steps": 32}, **SMALL)
    folder, last = trainer.log_dir, rp.load(trainer.log_dir)
    trainer.validate(ckpt_path="best", verbose=False)
    assert policy.counters.steps == 16
    assert EventLog(Path(folder)).curves["eval/return_mean"][1].tolist() == [5, 1]
    trainer.fit(policy, trainer.datamodule)
    assert trainer.log_dir != folder
    assert_same_state(last, rp.load(folder))


def test_a_test_under_another_trainer_leaves_the_optimizers_moments():
    trainer = fit(policy := rp.PPO(), Counter, **SMALL)
    rp.Trainer(**SILENT, eval_episodes=1).test(policy, trainer.datamodule, verbose=False)
    policy.save("a.ckpt")
    saved, fitted = (
        own[0].state_dict()["state"] for own in (rp.load("a.ckpt").current_optimizers(), trainer.optimizers)
    )
    torch.testing.assert_close(saved, fitted)


@pytest.mark.parametrize("shared", ["trainer", "policy", "data"])
def test_a_test_in_the_middle_of_a_fit_is_refused(shared):
    def test(trainer, policy):
        other = trainer if shared == "trainer" else L.Trainer(**PLAIN)
        data = trainer.datamodule if shared == "data" else cartpole()
        other.test(copy.deepcopy(policy) if shared == "data" else policy, data)

    with pytest.raises(rp.ConfigError, match="in the middle of a fit"):
        fit(rp.PPO(), "CartPole-v1", 2, {"callbacks": [LambdaCallback(on_train_epoch_end=test)]}, **SMALL)


def test_a_monitor_never_sees_an_old_estimate():
    callbacks = [EarlyStopping("off_policy_estimation/direct_method/v_target", strict=False)]
    with pytest.raises(rp.ConfigError, match="every 4 updates, but there is a new one only every 8"):
        fit(rp.BC(), Counter, 2, {"estimate_every_steps": 8, "callbacks": callbacks})


@pytest.mark.parametrize(
    ("monitor", "options", "message", "iterations"),
    [
        ("eval/return_mean", {}, "Set eval_every_steps", 0),
        ("eval/retrun_mean", {"eval_every_steps": 1e6}, "Did you mean 'eval/return_mean'", 0),
        ("val/loss", {}, "validation_share", 0),
        ("accuracy", {}, "ModelCheckpoint monitors 'accuracy', which this run does not log", 0),
        ("train/los", {}, "Did you mean 'train/loss'", 1),
        (None, {"eval_every_steps": 8, "check_val_every_n_epoch": 2}, "Give one of them", 0),
    ],
)
def test_a_monitor_that_names_nothing_is_refused(monitor, options, message, iterations):
    options = options | {"callbacks": [ModelCheckpoint(monitor=monitor)], "enable_checkpointing": True}
    with pytest.raises(rp.ConfigError, match=message):
        fit(policy := rp.PPO(), Counter, 3, options, **SMALL)
    assert policy.counters.iterations == iterations


@pytest.mark.filterwarnings("ignore:episode_metrics names")
def test_an_earlier_evaluations_score_never_stands_in_for_a_missing_one():
    infos = iter([{}, {"is_success": True, "cost": 4}, {}])

    class Telling(Counter):
        def __init__(self):
            super().__init__(1)
            self.info = next(infos)

        def step(self, action):
            return *super().step(action)[:4], self.info

    options = {"eval_every_steps": 1, "eval_episodes": 1, "eval_env": Telling}
    metrics = fit(rp.PPO(), Counter, 2, options, episode_metrics=["cost"], **SMALL).callback_metrics
    assert (metrics["eval/success_rate"], "eval/cost" in metrics) == (0, False)


def test_a_programs_own_metric_can_be_monitored():
    own = LambdaCallback(on_validation_epoch_end=lambda trainer, policy: policy.log("mine", 1.0))
    fit(policy := rp.PPO(), Counter, 9, paying(1, 1) | {"callbacks": [own, EarlyStopping("mine", patience=1)]}, **SMALL)
    assert policy.counters.steps == 32


class Paid(rp.BC):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) | {"reward": batch["rewards"].mean()}


def record(folder, reward):
    rp.record("random", Counter, folder, episodes=6, env_kwargs={"reward": reward}, seed=0)


def test_held_out_data_is_validated_after_every_iteration_or_on_the_schedule():
    record("logs", 3)
    for options, steps in [({"reload_dataloaders_every_n_epochs": 1}, [2, 4, 5]), ({"eval_every_steps": 4}, [4, 5])]:
        policy, data = Paid(), rp.OfflineDataModule("logs", validation_share=0.5, iteration_updates=2)
        trainer = rp.Trainer(5, **SILENT | {"logger": True} | options, strategy="stock")
        trainer.fit(policy, data)
        assert scalars(trainer.log_dir)["val/reward"] == [(step, 3) for step in steps]
    last = trainer.callback_metrics["val/loss"].item()
    assert L.Trainer(**PLAIN).validate(policy, data, verbose=False)[0]["val/loss"] == pytest.approx(last)


def test_other_data_is_a_test_set_but_the_training_data_is_not():
    record("logs", 3)
    record("unseen", 7)
    policy, trainer = Paid(), rp.Trainer(1, **SILENT, strategy="stock")
    trainer.fit(policy, rp.OfflineDataModule("logs"))
    assert trainer.test(policy, rp.OfflineDataModule("unseen"), verbose=False)[0]["test/reward"] == 7
    with pytest.raises(rp.ConfigError, match="has learned from this data"):
        trainer.test(policy, rp.OfflineDataModule("logs"))


def test_a_datamodule_of_ones_own_is_evaluated_in_eval_env():
    class Own(L.LightningDataModule):
        observation_space, action_space = Counter().observation_space, Counter().action_space

        def train_dataloader(self):
            obs = policy.blank_observations(2)
            return torch.utils.data.DataLoader([{"obs": obs, "valid": torch.ones(2, dtype=bool)}], batch_size=None)

    class Flat(rp.BC):
        def training_step(self, batch, batch_idx):
            return self(batch["obs"]).square().mean()

    trainer = rp.Trainer(**SILENT | paying(6), max_epochs=1, strategy="stock")
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(policy := Flat(), Own())
    assert trainer.callback_metrics["eval/return_mean"] == 6


def test_the_table_is_appended_to_until_a_column_is_new():
    table, path = GrowingTable(Path("a.csv"), 0), Path("a.csv")
    row = {"steps": 1, "episode": 1, "seed": 2, "options.day": "5"}
    table.add([row])
    first = path.stat().st_ino
    table.add([row | {"steps": 2}])
    assert path.stat().st_ino == first
    table.add([row | {"steps": 3, "cost": 4}])
    assert path.read_text().split() == ["steps,episode,seed,options.day,cost", "1,1,2,'5,", "2,1,2,'5,", "3,1,2,'5,4"]
    GrowingTable(path, 1).add([row | {"steps": 9}])
    assert path.read_text().split()[1:] == ["1,1,2,'5,", "9,1,2,'5,"]


class Fading(Counter):
    def __init__(self, render_mode=None):
        super().__init__(3)
        self.render_mode, self.shown = render_mode, 0

    def render(self):
        self.shown += 1
        return np.full((400, 640, 3), 60 * self.shown, np.uint8) if self.render_mode else None


def test_an_evaluation_logs_a_video_of_its_first_episode():
    trainer = fit(rp.PPO(), Fading, 1, {"eval_every_steps": 1, "eval_video": True, "logger": True}, **SMALL)
    [event] = EventAccumulator(trainer.log_dir).Reload().Images("eval/video")
    assert event.encoded_image_string == Path(trainer.log_dir, "videos", "eval_8.gif").read_bytes()
    video = Image.open(io.BytesIO(event.encoded_image_string))
    assert (event.step, video.n_frames, video.size) == (8, 4, (320, 200))
    with pytest.raises(rp.ConfigError, match=r"cannot run.*render_mode"):
        fit(rp.PPO(), Counter, 1, {"eval_every_steps": 1e6, "eval_video": True})
