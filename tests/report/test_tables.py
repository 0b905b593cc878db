"""Runs that were logged by `CSVLogger`."""

import shutil
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.loggers import CSVLogger

import rlpolicy as rp
from rlpolicy.report.runs import read_runs
from rlpolicy.report.tables import TableLog
from tests.toys import SILENT, Counter, data_for

TEXT = "counters/iterations,mine,step\n1,,32\n,0.5,32\n,0.25,32\n2,-1e3,64\n"


def curves(table):
    return {tag: list(zip(*map(list, curve), strict=True)) for tag, curve in table.curves.items()}


@pytest.mark.parametrize(
    "text",
    [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n"), TEXT.replace("\n", ",\n,,,\n\n"), TEXT.replace(",", " , ")],
)
def test_each_column_is_a_curve_and_the_later_value_at_a_step_counts(text):
    table = TableLog(text.encode())
    assert curves(table) == {"counters/iterations": [(32, 1), (64, 2)], "mine": [(32, 0.25), (64, -1000)]}
    assert not table.problems


@pytest.mark.parametrize(
    ("more", "mine", "problem"),
    [
        ("3,7,9", [(32, 0.25), (64, -1000)], "may be cut short"),
        ('3,"1,5",96\n', None, "line 6 of metrics.csv has '1,5'"),
        ("1,7,16\n", [(16, 7)], "another run begins at line 6"),
    ],
)
def test_what_is_not_used_is_named(more, mine, problem):
    table = TableLog((TEXT + more).encode())
    assert curves(table).get("mine") == mine
    assert problem in table.problems[0]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (TEXT.replace(",", ";"), "between commas"),
        (TEXT + "3,1,5,96\n", "line 6 of metrics.csv has 4 cells"),
        (TEXT + "3,1,1.024\n", "not a whole number"),
        (TEXT + '3,"1,96\n', "damaged"),
        ("", "no iteration"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_with_the_reason(text, reason):
    Path("metrics.csv").write_text(text)
    with pytest.raises(rp.ConfigError, match=reason):
        read_runs(["."], [])


@pytest.mark.slow
def test_a_report_joins_resumed_runs_and_groups_seeds():
    def train(steps, reward, **how):
        policy, options = rp.PPO(), {"logger": CSVLogger("runs", ""), "enable_checkpointing": True, "strategy": "stock"}
        rp.Trainer(steps, **SILENT | options).fit(
            policy, data_for(policy, Counter, env_kwargs={"reward": reward}), **how
        )

    for seed, steps in ((0, 32), (1, 64)):
        L.seed_everything(seed, verbose=False)
        train(steps, 2.0)
    L.seed_everything(0, verbose=False)
    train(64, 2.0, ckpt_path="runs/version_0")
    shutil.copytree("runs/version_1", "runs/copy")
    [row] = rp.write_report(["runs"], "report.html").summaries[0].rows
    assert list(row.scores) == [6, 6]
    assert [(run.settings.seed, list(run.curves["episode/return_mean"][0])) for run in row.group.runs] == [
        (0, [32, 64]),
        (1, [32, 64]),
    ]


def test_the_seed_of_a_plain_trainers_run_is_no_setting():
    for seed in (1, 2):
        L.seed_everything(seed, verbose=False)
        policy = rp.PPO()
        L.Trainer(max_epochs=1, **SILENT | {"logger": CSVLogger("runs")}).fit(policy, data_for(policy, Counter))
    first, second = (run.settings for run in read_runs(["runs"], []))
    assert (first.seed, second.seed, first.values["algorithm"]) == (1, 2, "PPO")
    assert first.values == second.values
