"""The scores page says what the results file holds, and a miss is printed as one."""

from statistics import mean

import pytest

from tests.docs.pages import read
from tests.toys import ROOT


@pytest.fixture
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import bench_scores

    return bench_scores, bench_scores.score_pages


def test_the_page_has_the_results_of_todays_configs(scripts):
    bench, pages = scripts
    page = (ROOT / "docs/benchmarks/scores.md").read_text("utf-8")
    assert pages.with_tables(page, bench.read_results(bench.RESULTS)) == page, "Run scripts/bench_scores.py."


@pytest.mark.parametrize(
    ("scores", "every_seed", "expected"),
    [
        ([6, 8], False, "| 7 | 6; 8 | 7 | reached |"),
        ([6, 8], True, "| 7 | 6; 8 | 7 | **missed** |"),
        ([6, 7.5], False, "| 6.75 | 6; 7.5 | 7 | **missed** |"),
        ([9], False, "| 9 | 9 | 7 | **1 of 2 seeds run** |"),
    ],
)
def test_only_all_seeds_can_reach_a_bar(scripts, scores, every_seed, expected):
    bench, pages = scripts
    task = bench.Task("coma/two_step", "game", 7, "none", seeds=2, every_seed=every_seed)
    assert expected in pages.table([task], {task.name: dict(enumerate({"score": score} for score in scores))})


def test_the_count_of_published_scores_that_are_matched(scripts):
    bench, _ = scripts
    results = bench.read_results(bench.RESULTS)
    sources = ("Zoo", "Tianshou", "XuanCe", "PettingZoo", "CleanRL")
    tasks = [task for task in bench.TASKS.values() if any(source in task.reference for source in sources)]
    matched = sum(mean(run["score"] for run in results[task.name].values()) >= task.reference_score for task in tasks)
    for page in ("README.md", "docs/benchmarks/scores.md"):
        assert f"{matched} of the {len(tasks)} " in read(page), page
