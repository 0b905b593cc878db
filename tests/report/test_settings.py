"""Which real runs are seeds of one configuration."""

import io
from datetime import date
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import FlattenObservation
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback

import rlpolicy as rp
from rlpolicy.checkpoints.describe import describe
from rlpolicy.cli.main import main
from rlpolicy.report.runs import read_runs
from rlpolicy.report.summary import differing, summarize, tasks_of
from tests.games import Nim, Squad
from tests.toys import Counter

FLAGS = "--total_steps 4 --data.num_envs 1 --data.rollout_steps 4 --data.epochs 1 --trainer.strategy stock"


def train(seed, env=Counter, policy=rp.PPO, data=None, steps=4, ckpt_path=None, **options):
    L.seed_everything(seed, verbose=False)
    trainer = rp.Trainer(steps, accelerator="cpu", strategy="stock", enable_progress_bar=False, **options)
    trainer.fit(policy(), datamodule=rp.RolloutDataModule(env, 1, 4, epochs=1, **data or {}), ckpt_path=ckpt_path)


def tasks():
    return tasks_of(read_runs(["runs"], []), [])


def seeds():
    return sorted([run.settings.seed for run in group.runs] for task in tasks() for group in task.groups)


def test_python_and_the_command_line_record_one_configuration_alike():
    train(0, data={"wrappers": [FlattenObservation]}, callbacks=[EarlyStopping("train/loss", patience=5)])
    own = "--env tests.toys:Counter --data.wrappers [FlattenObservation] --seed 1 --trainer.accelerator cpu"
    own += " --trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor train/loss --trainer.callbacks.patience 5"
    assert main(f"fit {FLAGS} {own}".split()) == 0
    assert (seeds(), differing(tasks()[0].groups)) == ([[0, 1]], [])


def test_runs_from_python_are_told_apart_by_their_trainers():
    for seed, length in enumerate((1, 1, 2)):
        train(seed, eval_every_steps=4, eval_env_kwargs={"length": length}, enable_checkpointing=seed != 1)
    train(3, callbacks=EarlyStopping("train/loss", patience=5))
    train(4, callbacks=EarlyStopping("train/loss", patience=6))
    assert seeds() == [[0, 1], [2], [3], [4]]
    titles = [task.title.removeprefix("tests.toys.Counter") for task in tasks()]
    assert titles == ["", ", evaluation: (length=1)", ", evaluation: (length=2)"]


def test_objects_are_told_apart_and_left_as_they_are():
    stream, values = io.TextIOWrapper(io.BytesIO()), [*AutoresetMode, date(2020, 1, 1), date(2020, 1, 2), range(10**12)]
    values += [stream, np.zeros(2), np.ones(2), np.array([{}, 1]), torch.nn.Linear(1, 2), torch.nn.LazyLinear(2)]
    assert len({str(describe(value)) for value in values}) == len(values)
    assert stream.write("open") == 4


@pytest.mark.slow
def test_lambdas_and_built_environments_are_told_apart_by_their_arguments():
    for seed, length in enumerate((1, 1, 2)):
        train(seed, lambda length=length: Counter(length))
        train(seed + 3, Counter(length))
    assert seeds() == [[0, 1], [2], [3, 4], [5]]


def test_another_frozen_opponent_makes_another_configuration():
    for seed in (8, 9):
        train(seed, Squad, default_root_dir=f"rivals/{seed}")
    for seed, rival in enumerate((8, 8, 9)):
        members = {"me": "PPO", "rival": {"checkpoint": f"rivals/{rival}/version_0"}}
        train(seed, Squad, lambda m=members: rp.MultiAgent(m, {"agent_0": "me", "*": "rival"}, ["me"]))
    assert seeds() == [[0, 1], [2]]


@pytest.mark.slow
def test_runs_are_scored_by_their_games_and_only_against_the_same_opponents():
    for seed, opponent in enumerate(("random", "random", "tests.games:take_one")):
        train(seed, Nim, eval_every_steps=4, eval_episodes=1, eval_opponents={"rival": opponent})
    summaries = [summarize(task, [], []) for task in tasks()]
    assert [len(summary.rows[0].group.runs) for summary in summaries] == [2, 1]
    assert (summaries[0].metric, "eval/rival/win_rate" in summaries[0].tags) == ("eval/opponent_score", True)


def test_a_run_resumed_under_another_seed_is_joined_to_the_one_that_it_names():
    train(0), train(1), train(0, steps=8, ckpt_path="runs/version_1")
    assert sorted([folder.name for folder in run.folders] for run in read_runs(["runs"], [])) == [
        ["version_0"],
        ["version_1", "version_2"],
    ]


def test_no_credential_is_written():
    class Notify(L.Callback):
        def __init__(self, address):
            self.address = address

    def connect(api_key):
        return Counter()

    train(0, connect, data={"env_kwargs": {"api_key": "sesame-123"}}, callbacks=Notify("sesame-456"))
    text = Path("runs/version_0/run.json").read_text()
    assert ("api_key" in text, "Notify" in text, "sesame" in text) == (True, True, False)


def test_a_seed_that_diverged_counts_and_one_that_was_broken_off_does_not():
    def failing(error):
        def stop(trainer, policy):
            if trainer.current_epoch:
                raise error

        return LambdaCallback(on_train_epoch_start=stop)

    train(0, steps=8)
    for seed, error in enumerate((rp.NonFiniteError, MemoryError), 1):
        with pytest.raises(error):
            train(seed, steps=8, callbacks=[failing(error)])
    assert {run.settings.seed: run.is_unfinished for run in read_runs(["runs"], [])} == {0: False, 1: False, 2: True}
