"""From folders to numbers."""

import math
import os
import shutil
from datetime import date
from functools import partial
from pathlib import Path

import gymnasium as gym
import lightning as L
import pytest
import yaml

import rlpolicy as rp
from rlpolicy.checkpoints.outputs import update_run_record
from rlpolicy.cli.main import main
from rlpolicy.report.runs import read_runs
from rlpolicy.report.summary import differing, summarize, tasks_of
from tests.report.fakes import RETURN, checkpoint, log, run
from tests.toys import scalars


def summed(*paths):
    notes = []
    return [summarize(task, (), notes) for task in tasks_of(read_runs(paths or ["runs"], notes), notes)], " ".join(
        notes
    )


def scores(summary):
    return {row.group.label: row.scores for row in summary.rows}


def returns(summary):
    return [one.curves[RETURN][1].tolist() for row in summary.rows for one in row.group.runs]


def test_runs_that_differ_only_by_seed_and_folder_are_one_group():
    run("runs/a/version_0", [1, 2], seed=0, model={"sizes": [1, 2.0]})
    run("runs/b/deep/version_0", [1, 4], seed=1, model={"sizes": [1.0, 2]})
    run("runs/fast/version_0", [1, 9], seed=0, model={"sizes": [1, 2], "lr": 0.1})
    os.symlink(Path("runs").absolute(), "runs/a/loop")
    (summary,), notes = summed("runs", "runs/a/version_0")
    assert scores(summary) == {"fast: PPO, lr=0.1": [9], "PPO, lr=0.001": [2, 4]}
    assert (differing(summary.task.groups), notes) == (["lr"], "")


def test_environments_their_arguments_and_axes_are_never_pooled():
    run("runs/0", [1], seed=0)
    run("runs/1", [2], seed=1, env="Acrobot-v1")
    run("runs/2", [3], seed=2, data={"env_kwargs": {"size": 5}})
    run("runs/3", [4], seed=3, tag="eval/return_mean", offline=True)
    assert [(s.task.title, s.task.axis, s.rows[0].scores) for s in summed()[0]] == [
        ("Acrobot-v1", "environment steps", [2]),
        ("CartPole-v1", "environment steps", [1]),
        ("CartPole-v1", "gradient updates", [4]),
        ("CartPole-v1 (size=5)", "environment steps", [3]),
    ]


def test_a_resumed_run_is_one_run_without_the_steps_that_were_lost():
    run("runs/version_0", [1, 2, -1], seed=0, total_steps=400)
    run("runs/version_1", [5, 6], seed=1, total_steps=200)
    run("runs/version_2", [3], seed=0, total_steps=400, first=3)
    run("runs/version_3", [7, 8], seed=1, total_steps=400, first=3)
    run("runs/version_4", [4], seed=0, total_steps=400, first=4)
    (summary,), notes = summed()
    assert (returns(summary), notes) == ([[1, 2, 3, 4], [5, 6, 7, 8]], "")
    (summary,), notes = summed("runs/version_1", "runs/version_2")
    assert sorted(returns(summary)) == [[3], [5, 6]]
    assert "runs/version_2 resumes a run that is not among these" in notes


def test_resumed_runs_without_seeds_each_find_their_own_beginning():
    for number, (values, first) in enumerate([([1, 2], 1), ([50, 60], 1), ([3], 3), ([61], 3)]):
        run(f"runs/version_{number}", values, seed=None, first=first)
    assert returns(summed()[0][0]) == [[1, 2, 3], [50, 60, 61]]


def test_a_branch_with_other_settings_leaves_its_source_in_the_report():
    run("runs/version_0", [1, 2, 3])
    run("runs/version_1", [9], first=2, model={"lr": 0.5})
    (summary,), notes = summed()
    assert returns(summary) == [[1, 9], [1, 2, 3]]
    assert "resumes runs/version_0 with another lr" in notes


def test_a_resubmitted_job_drops_what_it_logged_after_its_checkpoint():
    run("runs/0", [1, 2, -1, -1])
    log("runs/0", [3], first=3, restart=True)
    assert returns(summed()[0][0]) == [[1, 2, 3]]


def test_a_repeat_of_a_seed_counts_once():
    for name, values, loss in (("killed", [1], 7), ("whole", [1, 2], 7), ("not_reseeded", [3, 4], 8)):
        run(f"runs/{name}", values, more={"train/loss": loss})
    (summary,), notes = summed()
    assert summary.rows[0].scores == [2, 4]
    assert "runs/killed is left out: it repeats runs/whole" in notes


def test_a_copy_of_a_run_without_a_seed_counts_once():
    run("runs/a/0", [1], seed=None), run("runs/a/1", [2], seed=None), run("runs/a/2", [3], seed=None, first=2)
    shutil.copytree("runs/a", "runs/backup")
    assert len(summed()[0][0].rows[0].scores) == 2


@pytest.mark.parametrize(
    ("before", "after"), [("lr: 0.001", "lr: 0.5"), ("everything: 1", "everything: 7"), ("steps: 100", "steps: 900")]
)
def test_editing_a_config_for_the_next_run_does_not_change_the_one_that_wrote_it(before, after):
    for seed in range(3):
        run(f"runs/{seed}", [seed], seed=seed, total_steps=100)
        checkpoint(f"runs/{seed}", config=yaml.safe_load(Path(f"runs/{seed}/config.yaml").read_text()))
    Path("runs/1/config.yaml").write_text(Path("runs/1/config.yaml").read_text().replace(before, after))
    Path("runs/2/config.yaml").unlink()
    (summary,), notes = summed()
    assert scores(summary) == {"PPO": [0, 1, 2]}
    assert notes == "In runs/1, config.yaml differs from the settings in last.ckpt, which are used."


def test_runs_from_python_are_told_apart_by_length_and_can_be_unfinished():
    runs = [([1, 2], [200]), ([1, 4], [200]), ([0], [200]), ([7, 8, 9], [300]), ([-1], [1, -1]), ([-1, -2], [2, -1])]
    for seed, (values, length) in enumerate(runs):
        log(f"runs/{seed}", values)
        checkpoint(f"runs/{seed}", policy={"class": "A"}, job={"seed": seed}, path={"run_length": length})
    (summary,), notes = summed()
    assert [row.scores for row in summary.rows] == [[9], [2, 4], [-1], [-2]]
    assert "runs/2 has 100 of its 200 steps" in notes


@pytest.mark.parametrize(("total_steps", "groups"), [(100, 1), (None, 2)])
def test_precautions_against_faults_make_no_other_configuration(total_steps, groups):
    run("runs/0", [1], seed=0, total_steps=total_steps)
    run("runs/1", [2], seed=1, total_steps=total_steps, data={"worker_timeout": 9, "worker_restarts": 3})
    config = Path("runs/1/config.yaml")
    config.write_text(config.read_text().replace("trainer:", "trainer:\n  max_time: '00:01:00:00'"))
    assert len(summed()[0][0].rows) == groups


def test_a_folder_that_two_runs_have_written_gives_only_the_later():
    run("runs/0", [1, 2, 3], more={"eval/return_mean": 500})
    run("runs/0", [4, 5])
    (summary,), notes = summed()
    assert (summary.rows[0].scores, returns(summary)) == ([5], [[4, 5]])
    assert "runs/0 has the logs of several runs" in notes


def test_an_unfinished_run_stays_out_of_the_mean_unless_all_are():
    for seed, values in enumerate(([1, 2, 3], [1, 2, 5], [0])):
        run(f"runs/{seed}", values, seed=seed, total_steps=300)
    (summary,), notes = summed()
    assert summary.rows[0].iqm.value == 4
    assert "runs/2 has 100 of its 300 steps. It is drawn, but left out" in notes
    assert summed("runs/2")[0][0].rows[0].scores == [0]


@pytest.mark.parametrize("damage", [lambda content: content[:-9], lambda content: content[:-9] + bytes(9)])
def test_a_damaged_event_file_gives_what_comes_before_and_the_next_file_goes_on(damage):
    file = run("runs/0", [1, 2, -1])
    file.write_bytes(damage(file.read_bytes()))
    log("runs/0", [4], first=4)
    run("runs/just_begun", [])
    (summary,), notes = summed()
    assert returns(summary) == [[1, 2, 4]]
    assert "cut short or damaged" in notes
    assert "runs/just_begun is left out" in notes


def test_a_run_that_ends_in_nan_has_no_score():
    run("runs/0", [1, math.nan], seed=0)
    run("runs/1", [1, 2], seed=1)
    (summary,), notes = summed()
    assert summary.rows[0].scores == [2]
    assert "runs/0 has no finite last" in notes


def test_evaluation_and_training_returns_are_never_mixed():
    run("runs/0", [1], seed=0, more={"eval/return_mean": 10})
    run("runs/1", [2], seed=1, more={"eval/return_mean": 20})
    assert summed()[0][0].rows[0].scores == [10, 20]
    run("runs/2", [3], seed=2)
    assert summed()[0][0].rows[0].scores == [1, 2, 3]


def test_the_curves_suit_the_kind_of_run():
    run("team/0", [1], more={"agents/a/return_mean": 1, "policies/p/return_mean": 1, "train/loss": 1})
    run("logs/0", [1], tag="train/loss", offline=True, env=None, data={"path": "/data"}, more={"val/loss": 1})
    (logs, team), _ = summed("team", "logs")
    assert team.tags == [RETURN, "policies/p/return_mean"]
    assert (logs.task.title, logs.tags, logs.metric) == ("/data", ["train/loss", "val/loss"], None)


def test_time_is_summed_by_phase_without_the_wait_for_a_resume():
    run("runs/version_0", [1, 2, 3])
    run("runs/version_1", [4, 5], first=4)
    (row,) = summed()[0][0].rows
    assert {phase.split()[0]: seconds for phase, seconds in row.seconds.items() if seconds} == {
        "sampling": 5,
        "learning": 6,
        "first": 4,
        "evaluating,": 3,
    }
    assert row.rate == pytest.approx(500 / 18)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trapped",)


def test_reading_a_folder_runs_no_code():
    log("runs/0", [1])
    Path("runs/0/hparams.yaml").write_text(
        "env: E\nsizes: !!python/tuple [8]\nx: !!python/object/apply:os.mkdir [trapped]"
    )
    shutil.copytree("runs/0", "runs/1")
    checkpoint("runs/0", job={"seed": 7})
    checkpoint("runs/1", job={"seed": 8}, x=Trap())
    found = read_runs(["runs"], notes := [])
    assert [one.settings.seed for one in found] == [7, None]
    assert all(one.settings.values == {"env": "E", "sizes": "[8]", "x.os.mkdir": "[trapped]"} for one in found)
    assert "In runs/1, last.ckpt is passed over: it holds objects" in notes[0]
    assert not Path("trapped").exists()


def test_hyperparameters_of_any_type_are_read_as_text():
    log("runs/0", [1])
    hparams = {"env": Variant, "raw": b"a", "day": date(2020, 1, 2), "cells": {(1, 2): "wall"}}
    Path("runs/0/hparams.yaml").write_text(yaml.dump(hparams))
    values = read_runs(["runs"], [])[0].settings.values
    assert values.pop("env").endswith("test_runs.Variant")
    assert values == {"raw": "YQ==\n", "day": "2020-01-02", "cells.(1, 2)": "wall"}


def test_a_runs_record_wins_over_its_other_files_and_a_damaged_one_stands_alone():
    for seed in range(3):
        run(f"runs/{seed}", [seed], model={"lr": seed})
        update_run_record(Path(f"runs/{seed}"), seed=seed, settings={"algorithm": "A", "env": "E"})
    Path("runs/2/run.json").write_text("{")
    (known, unknown), notes = summed()
    assert (scores(known), unknown.task.title) == ({"A": [0, 1]}, "Unknown environment")
    assert "In runs/2, run.json is passed over" in notes


@pytest.mark.parametrize("text", ["a: [", "", "a: &a [*a]", "a: !!int x", "a: \udcff"])
def test_runs_whose_settings_cannot_be_read_are_not_taken_for_seeds(text):
    for seed in range(2):
        run(f"runs/{seed}", [seed])
        Path(f"runs/{seed}/config.yaml").write_text(text, errors="surrogateescape")
    (summary,), notes = summed()
    assert [row.scores for row in summary.rows] == [[1], [0]]
    assert "config.yaml is passed over" in notes


class Variant(rp.PPO):
    pass


@pytest.mark.slow
def test_real_runs_from_python_and_from_the_command_line():
    def train(kind, seed, steps=64, env="CartPole-v1", **resume):
        L.seed_everything(seed, verbose=False)
        data = rp.RolloutDataModule(env, num_envs=1, rollout_steps=32, epochs=1)
        rp.Trainer(steps, accelerator="cpu").fit(kind(hidden_sizes=(8,)), datamodule=data, **resume)

    train(rp.PPO, 0), train(rp.PPO, 1, 128), train(Variant, 0), train(rp.PPO, 0, 128, ckpt_path="runs/version_0")
    train(rp.PPO, 0, 32, lambda: gym.make("CartPole-v1")), train(rp.PPO, 1, 32, lambda: gym.make("Acrobot-v1"))
    train(rp.PPO, 0, 32, partial(gym.make, "Acrobot-v1")), train(rp.PPO, 0, 32, gym.make("Pendulum-v1"))
    (first, second, cartpole, *others), _ = summed()
    assert first.task.title != second.task.title
    assert [other.task.title for other in others] == [
        "Pendulum-v1",
        "gymnasium.envs.registration.make (args=[Acrobot-v1])",
    ]
    found = {row.group.label.rpartition(".")[2]: row.group.runs for row in cartpole.rows}
    assert {label: [(one.settings.seed, one.steps) for one in runs] for label, runs in found.items()} == {
        "PPO": [(0, 128), (1, 128)],
        "Variant": [(0, 64)],
    }
    logged = scalars("runs/version_0")[RETURN] + scalars("runs/version_3")[RETURN]
    assert list(zip(*found["PPO"][0].curves[RETURN], strict=True)) == logged

    options = "--env CartPole-v1 --data.num_envs 1 --data.rollout_steps 32 --data.epochs 1 --total_steps 640"
    options += " --trainer.eval_every_steps 32 --trainer.eval_episodes 1 --trainer.target_return 1"
    assert main(f"fit {options} --trainer.accelerator cpu --trainer.default_root_dir early".split()) == 0
    (summary,), notes = summed("early")
    assert (summary.metric, summary.rows[0].group.runs[0].steps, notes) == ("eval/return_mean", 32, "")
