"""Every logger gets one rising axis and the run's hyperparameters, and keeps its run over a resume."""

import csv
import os
from pathlib import Path

import lightning as L
import pytest
import yaml
from lightning.pytorch.callbacks import DeviceStatsMonitor, LambdaCallback, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger

import rlpolicy as rp
from tests.games import Nim
from tests.toys import SILENT, Counter, data_for, fit, scalars


def rows(logger):
    with open(Path(logger.log_dir, "metrics.csv"), newline="") as file:
        return list(csv.DictReader(file))


def column(logger, tag):
    return [(int(row["step"]), float(row[tag])) for row in rows(logger) if row.get(tag)]


def train(steps, logger, policy=None, ckpt_path=None, **options):
    """Iterations of 32 steps and 2 updates."""
    policy = policy or rp.PPO(hidden_sizes=[])
    trainer = rp.Trainer(
        steps, **SILENT | {"logger": logger, "enable_checkpointing": True, "strategy": "stock"} | options
    )
    trainer.fit(policy, data_for(policy, Counter), ckpt_path=ckpt_path)
    return trainer


class Logs(rp.PPO):
    def training_step(self, batch, batch_idx):
        self.log("index", batch_idx * 1.0)
        return super().training_step(batch, batch_idx)


class Crash(L.Callback):
    """Fails at 96 steps, once they are logged. The checkpoint is from the first iteration."""

    def __init__(self, is_on):
        type(self).is_on = is_on  # on the class, so that both runs are one job

    def on_train_epoch_end(self, trainer, policy):
        if self.is_on and policy.counters.steps == 96:
            raise ConnectionError


@pytest.mark.parametrize("plain", [False, True])
def test_self_log_and_lightnings_monitors_share_the_axis_of_environment_steps(plain):
    logger, policy = CSVLogger("logs"), Logs()
    policy.counters.env_steps = start = 2**30 + 1  # float32 would round it
    monitors = [LearningRateMonitor("epoch"), DeviceStatsMonitor(cpu_stats=False)]
    options = SILENT | {"max_epochs": 3, "logger": logger, "log_every_n_steps": 3, "callbacks": monitors}
    (L.Trainer if plain else rp.Trainer)(**options).fit(policy, datamodule=data_for(policy, Counter))
    steps = [int(row["step"]) - start for row in rows(logger)]
    assert (steps, set(steps)) == (sorted(steps), {0, 32, 64, 96})
    assert column(logger, "index") == [(start + 64, 0), (start + 96, 1)]  # the third and the sixth update


@pytest.mark.parametrize("strategy", ["stock", pytest.param("traced", marks=pytest.mark.slow)])
def test_on_recorded_data_the_axis_counts_each_update(strategy):
    class Cloning(rp.BC):
        def training_step(self, batch, batch_idx):
            self.log("index", batch_idx * 1.0)
            return super().training_step(batch, batch_idx)

    logger = CSVLogger("logs")
    fit(Cloning(), Counter, 2, {"logger": logger, "log_every_n_steps": 3, "strategy": strategy})
    assert column(logger, "index") == [(3, 2), (6, 1)]
    assert [int(row["step"]) for row in rows(logger)] == [3, 4, 6, 8]


def test_each_iteration_is_on_the_disk_before_the_next():
    logger, seen = CSVLogger("logs"), []
    look = LambdaCallback(on_train_epoch_end=lambda *_: seen.append(len(rows(logger))))
    fit(rp.PPO(), Counter, 3, {"logger": logger, "callbacks": [look]})
    assert seen == [1, 2, 3]


def test_self_log_works_in_every_hook():
    class Everywhere(rp.PPO):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            self.log("longest", float(len(batch["rewards"])), reduce_fx="max")
            return batch

        def postprocess_rollout(self, rollout):
            self.log("bonus", 2 * rollout["rewards"].mean(), prog_bar=True, on_step=True)
            return super().postprocess_rollout(rollout)

        def end_iteration(self, statistics):
            self.log("ended", 3.0)

        def on_fit_start(self):
            self.log("first", 4.0)

        def on_train_end(self):
            self.log("last", 5.0)

    class Episodes(rp.Callback):
        def on_episode_end(self, trainer, policy, episode):
            self.log("episodes", 1.0, reduce_fx="sum")
            policy.log("env", float(episode.env_index))

    logger, policy = CSVLogger("logs"), Everywhere()
    trainer = fit(policy, Counter, 2, {"logger": logger, "callbacks": [Episodes()]})
    for tag, value in {"longest": 3, "bonus": 2, "ended": 3, "episodes": 10, "env": 0.5}.items():
        assert column(logger, tag) == [(32, value), (64, value)]
    assert (column(logger, "first"), column(logger, "last")) == ([(0, 4)], [(64, 5)])
    assert (trainer.progress_bar_metrics, trainer.callback_metrics["bonus"]) == ({"bonus": 2}, 2)
    with pytest.warns(UserWarning, match="no Trainer is running"):
        policy.end_iteration({})


@pytest.mark.parametrize("strategy", ["stock", pytest.param("traced", marks=pytest.mark.slow)])
def test_what_is_logged_between_bursts_of_updates_is_reduced_over_the_iteration(strategy):
    class Counting(rp.DQN):
        def postprocess_rollout(self, rollout):
            self.log("steps", rollout["valid"].sum().float(), reduce_fx="sum")
            return super().postprocess_rollout(rollout)

        def training_step(self, batch, batch_idx):
            self.log("index", batch_idx * 1.0)
            return super().training_step(batch, batch_idx)

    logger = CSVLogger("logs")
    fit(Counting(), Counter, 3, {"logger": logger, "strategy": strategy})
    ends = [0, *(step for step, _ in column(logger, "counters/iterations"))]
    assert column(logger, "steps") == [(end, end - ends[place]) for place, end in enumerate(ends[1:])]


def test_the_members_of_a_multi_agent_log_while_they_postprocess():
    class Member(rp.PPO):
        def postprocess_rollout(self, rollout):
            self.log("members", 1.0, reduce_fx="sum")
            return super().postprocess_rollout(rollout)

    trainer = fit(rp.MultiAgent({"first": Member(), "second": Member()}), Nim, minibatch_size=16)
    assert trainer.callback_metrics["members"] == 2


@pytest.mark.parametrize("plain", [False, True])
def test_the_hyperparameters_tell_runs_apart(plain):
    L.seed_everything(4321, verbose=False)
    logger, policy = CSVLogger("logs"), rp.PPO(gamma=0.5)
    options = SILENT | {"logger": logger}
    trainer = L.Trainer(max_epochs=1, **options) if plain else rp.Trainer(30, strategy="stock", **options)
    trainer.fit(policy, datamodule=data_for(policy, Counter))
    logged = yaml.load(Path(logger.log_dir, "hparams.yaml").read_text(), yaml.BaseLoader)
    wanted = {
        "algorithm": "PPO",
        "seed": "4321",
        "gamma": "0.5",
        "num_envs": "2",
        "total_steps": None if plain else "30",
    }
    assert {name: logged.get(name) for name in wanted} == wanted
    assert "seed" not in policy.hparams  # those build the policy again


def test_hyperparameters_can_be_left_out():
    logger = train(32, CSVLogger("logs"), enable_autolog_hparams=False).logger
    assert not Path(logger.log_dir, "hparams.yaml").exists()


@pytest.mark.slow
def test_a_crashed_run_goes_on_in_its_loggers_folders_and_logs_no_step_twice():
    def loggers():
        return [CSVLogger("logs", "csv"), TensorBoardLogger("logs", "board")]

    with pytest.raises(ConnectionError):
        train(128, loggers(), ckpt_path="last", callbacks=[Crash(True)])
    with open("logs/csv/version_0/metrics.csv", "a") as file:
        file.write("1,2")  # as after a kill in mid-write
    table, board = train(128, loggers(), ckpt_path="last", callbacks=[Crash(False)]).loggers
    wanted = [(32, 1), (64, 2), (96, 3), (128, 4)]
    assert (os.listdir("logs/csv"), os.listdir("logs/board")) == (["version_0"], ["version_0"])
    assert column(table, "counters/iterations") == scalars(board.log_dir)["counters/iterations"] == wanted


def test_a_table_in_a_fixed_folder_keeps_its_rows_when_the_run_goes_on():
    train(32, CSVLogger("logs", "", "mine"))
    logger = train(64, CSVLogger("logs", "", "mine"), Logs(hidden_sizes=[]), "logs/mine", log_every_n_steps=4).logger
    assert (column(logger, "counters/iterations"), column(logger, "index")) == ([(32, 1), (64, 2)], [(64, 1)])


def test_a_test_leaves_a_runs_table_and_hyperparameters():
    trainer = train(32, logger := CSVLogger("logs", "", "mine"), eval_episodes=1)
    policy = trainer.lightning_module
    trainer.test(policy, data_for(policy, Counter, num_envs=1), verbose=False)
    assert yaml.safe_load(Path("logs/mine/hparams.yaml").read_text())["num_envs"] == 2
    train(32, CSVLogger("logs", "", "mine"), ckpt_path="logs/mine", eval_episodes=1).test(policy, verbose=False)
    assert (column(logger, "counters/iterations"), len(column(logger, "test/return_mean"))) == ([(32, 1)], 2)


def test_the_axis_rises_within_a_replay_runs_iteration():
    class Learning(rp.DQN):
        def training_step(self, batch, batch_idx):
            self.log("reward", batch["rewards"].mean())
            return super().training_step(batch, batch_idx)

    logger = CSVLogger("logs")
    fit(Learning(), Counter, 1, {"logger": logger, "log_every_n_steps": 2})  # 16 steps of warm-up, then 4 an update
    steps = [int(row["step"]) for row in rows(logger)]
    assert steps == sorted(steps)
    assert [step for step, _ in column(logger, "reward")] == [24, 32, 40, 48]


def test_a_validation_within_an_iteration_does_not_set_the_axis_back():
    logger = CSVLogger("logs")
    options = {"logger": logger, "val_check_interval": 2, "eval_episodes": 1, "log_every_n_steps": 1}
    fit(rp.BC(), Counter, 1, options | {"callbacks": [LearningRateMonitor("step")]})
    steps = [int(row["step"]) for row in rows(logger)]
    assert steps == sorted(steps)
    assert [step for step, _ in column(logger, "eval/return_mean")] == [2, 4]


@pytest.fixture
def mlflow_logger(tmp_path):
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", MLFLOW_ALLOW_FILE_STORE="true")
    pytest.importorskip("mlflow")
    return lambda store="store", **options: MLFlowLogger(tracking_uri=f"file:{tmp_path / store}", **options)


@pytest.mark.slow
def test_mlflow_has_one_run_over_a_resume_with_another_length(mlflow_logger):
    first = train(64, mlflow_logger(), Logs(), log_every_n_steps=2).logger
    second = train(96, mlflow_logger(), Logs(), "runs/version_0", log_every_n_steps=2).logger
    client, run = second.experiment, second.experiment.get_run(first.run_id)
    assert (second.run_id, run.info.status) == (first.run_id, "FINISHED")
    assert (run.data.params["algorithm"], run.data.params["seed"]) == ("Logs", "0")
    assert (run.data.params["total_steps"], run.data.tags["total_steps"]) == ("64", "96")
    for tag in ("index", "episode/return_mean"):
        assert [point.step for point in client.get_metric_history(first.run_id, tag)] == [32, 64, 96]

    # A second run from that checkpoint would mix its curves with the first's. Another store does not know the id.
    assert train(96, mlflow_logger(), Logs(), "runs/version_0").logger.run_id != first.run_id
    assert train(128, mlflow_logger("other"), Logs(), "runs/version_1").logger.run_id != first.run_id


@pytest.mark.slow
def test_mlflow_gets_the_runs_checkpoints_and_the_users(mlflow_logger):
    options = {"eval_every_steps": 32, "eval_episodes": 1, "callbacks": [ModelCheckpoint("kept", "mine")]}
    logger = train(32, mlflow_logger(log_model=True), **options).logger
    assert {artifact.path for artifact in logger.experiment.list_artifacts(logger.run_id)} == {"best", "last", "mine"}


@pytest.fixture
def wandb(tmp_path):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true", WANDB_CONSOLE="off")
    os.environ.update({f"WANDB_X_DISABLE_{part}": "true" for part in ("META", "STATS", "MACHINE_INFO", "VIEWER")})
    os.environ.update({f"WANDB_{part}_DIR": str(tmp_path) for part in ("CACHE", "CONFIG", "DATA")})
    yield (module := pytest.importorskip("wandb"))
    module.teardown()


@pytest.mark.slow
def test_wandb_has_one_id_over_a_resume_unless_it_is_given_another(wandb):
    runs = []
    for steps, options in ((32, {}), (64, {}), (96, {"id": "mine"})):
        logger = WandbLogger(log_model=True, **options)
        run = train(steps, logger, Logs(), "last", log_every_n_steps=2).logger.experiment
        assert [Path(file).name for file in logger._logged_model_time] == ["last.ckpt"]
        runs.append((run.id, run.config["total_steps"], run.summary["trainer/global_step"], run.summary["index"]))
        assert (run.offline, run.config["algorithm"], run.config["seed"]) == (True, "Logs", 0)
        wandb.finish()
    assert runs == [(runs[0][0], 32, 32, 1), (runs[0][0], 64, 64, 1), ("mine", 96, 96, 1)]


def test_runs_that_start_together_get_different_folders():
    def rival():  # another process takes the number that this logger has just seen free
        Path("logs/version_0").mkdir(parents=True, exist_ok=True)
        return Counter()

    policy, logger = rp.PPO(), CSVLogger("logs", "")
    rp.Trainer(32, **SILENT | {"logger": logger, "strategy": "stock"}).fit(policy, data_for(policy, rival))
    assert (logger.version, os.listdir("logs/version_0")) == (1, [])


@pytest.mark.parametrize("kind", [rp.PPO, rp.DQN])
def test_evaluations_and_a_later_test_are_on_the_axis(kind):
    class Judged(kind):
        def on_validation_batch_end(self, *_):
            self.log("mine", 1.0, on_step=True, on_epoch=False)

    logger, policy = CSVLogger("logs"), Judged()
    trainer = fit(policy, Counter, 3, {"logger": logger, "eval_every_steps": 1, "eval_episodes": 1})
    trainer.test(policy, datamodule=data_for(policy, Counter), verbose=False)
    ends, steps = [step for step, _ in column(logger, "counters/iterations")], [int(r["step"]) for r in rows(logger)]
    assert column(logger, "eval/return_mean") == [(end, 3) for end in ends]
    assert column(logger, "mine") == [(end, 1) for end in ends]
    assert (column(logger, "test/return_mean"), steps) == ([(ends[-1], 3)], sorted(steps))
