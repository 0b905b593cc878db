"""The page of default settings says what its results file holds, with the right statistics."""

import sys

import numpy as np
import pytest

from tests.toys import ROOT


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import bench_defaults

    return bench_defaults


def test_the_page_has_the_results_of_todays_defaults(bench):
    page = bench.RESULTS.with_suffix(".md").read_text("utf-8")
    assert bench.with_tables(page, bench.read_results(bench.RESULTS)) == page, "Run scripts/bench_defaults.py."


def test_the_interquartile_mean_drops_a_quarter_at_each_end(bench):
    assert bench.interquartile_mean(np.array([100.0, 3, 1, -50, 2, 4, 0, 9]), np.ones(8)) == 2.5
    assert bench.interquartile_mean(np.array([0.0, 3, 12]), np.ones(3)) == pytest.approx((0 + 4 * 3 + 12) / 6)


def test_each_task_counts_the_same_and_only_its_own_seeds_are_resampled(bench):
    assert bench.summary([[0.0] * 20, [1.0]]) == pytest.approx((0.5, 0.5, 0.5))
    assert bench.summary([[0.0, 1.0]]) == pytest.approx((0.5, 0, 1))


def test_sb3_is_judged_by_its_better_form(bench):
    task = bench.Task("PPO", "Toy", 1, random=10, good=20)
    scores = zip((bench.OURS, *bench.PEERS), (15, 12, 18), (1, 7, 9), strict=True)
    results = {(task.name, who): [{"score": score, "cpu_seconds": seconds}] for who, score, seconds in scores}
    assert bench.comparison([task], results).splitlines()[2:] == [
        "| rlpolicy | 0 of 1 | 0.50 | too few seeds | 1 |",
        "| SB3, in its better form | 1 of 1 | 0.80 | too few seeds | 9 |",
    ]


def test_the_untouched_half_cannot_be_tuned_on(bench, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench", "ppo/Tickets", "--set", "model.lr=1", "--results", "mine.json"])
    with pytest.raises(SystemExit):
        bench.main()
    assert "only tasks of the tuning half" in capsys.readouterr().err
