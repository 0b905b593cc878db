import base64
import math
import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from matplotlib.backends.backend_agg import RendererAgg

import rlpolicy as rp
from rlpolicy.checkpoints.outputs import update_run_record
from rlpolicy.cli.main import main
from rlpolicy.report.plots import fonts_for
from tests.report.fakes import checkpoint, run
from tests.toys import ROOT, python


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_command_writes_a_self_contained_page_and_its_pngs_without_torch():
    for seed, last in enumerate((10, 20, 30, 1000)):
        run(f"runs/version_{seed}", [0, last], seed=seed)
        checkpoint(f"runs/version_{seed}")
        update_run_record(Path(f"runs/version_{seed}"), seed=seed, settings={"algorithm": "PPO", "env": "CartPole-v1"})
    call = "m.main(['report', 'runs', '--output', 'out/a.html'])"
    result = python("-c", f"import sys, rlpolicy.cli.main as m; sys.exit({call} or 'torch' in sys.modules)")
    assert result.returncode == 0, result.stderr
    assert "PPO: 25 (95% interval -64.846 to 114.85, 4 seeds)" in result.stdout
    page = Page("out/a.html")
    assert "−64.85 to 114.8" in page.text
    links = [attributes[name] for _, attributes in page.tags for name in ("src", "href") if name in attributes]
    assert all(link.startswith(("data:", "#")) for link in links)
    embedded = {base64.b64decode(attributes["src"].partition(",")[2]) for tag, attributes in page.tags if tag == "img"}
    files = {file.name: file.read_bytes() for file in Path("out/a_plots").iterdir()}
    assert sorted(files) == [f"cartpole-v1-{name}.png" for name in ("episode-return-mean", "iqm", "time")]
    assert embedded == set(files.values())


@pytest.mark.filterwarnings("error")
def test_names_stay_text_on_the_page_and_in_the_pngs(monkeypatch):
    names, env = ["<script>a()&amp;", r"$\bad{x}$ \$", "_é {{ 7 * 7 }}", "007"], '../"><b>$x$'
    for number, name in enumerate(names):
        run(f"runs/{name}", [1, math.nan, number], env=env, model={"lr": number, "<i>": "</code><u>"})
    drawn, draw = [], RendererAgg.draw_text

    def record(self, context, x, y, text, font, angle, ismath=False, mtext=None):
        drawn.append((text.lstrip("\N{ZERO WIDTH SPACE}"), ismath))
        draw(self, context, x, y, text, font, angle, ismath, mtext)

    monkeypatch.setattr(RendererAgg, "draw_text", record)
    report = rp.write_report("runs")
    page = Page(report.page)
    assert not {"script", "u"} & {tag for tag, _ in page.tags}
    assert all(text in page.text for text in (*names, env, "<i>", "</code><u>", "none: one seed"))
    legend = [(f"{name}: PPO, lr={number} (1 seed, no band)", False) for number, name in enumerate(names)]
    assert {*legend, (env, False)} <= set(drawn)
    assert {image.parent for image in report.images} == {Path("report_plots")}


def test_a_letter_that_no_font_has_is_spelt_out():
    assert "é\U000e0041".translate(fonts_for(["é\U000e0041"])[1]) == r"é\U000e0041"


def test_recorded_data_without_a_return_still_has_a_page():
    run("runs/0", [math.nan], tag="train/loss", offline=True)
    report = rp.write_report(["runs/0"], metrics="counters/iterations")
    assert "have logged no return" in Page(report.page).text
    assert [image.stem[12:] for image in report.images] == ["train-loss", "counters-iterations", "time"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: RUN_DIR"),
        ("nowhere", "'nowhere' does not exist"),
        ("runs/0/config.yaml", "is a file"),
        ("runs empty", "There is no run in 'empty'"),
        ("begun", "nothing to report yet"),
        ("runs --output runs/0/config.yaml", "must be an HTML file"),
        ("runs --metric episode/return", "Did you mean 'episode/return_mean'"),
        ("runs --outptu a.html", "Did you mean 'output'"),
        ("runs --output runs/0/config.yaml/a.html", "Cannot write"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, capsys):
    run("runs/0", [1]), run("begun/0", []), Path("empty").mkdir()
    assert main(["report", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(rp.ConfigError, match=r"matplotlib: pip install 'rlpolicy\[report\]'"):
        rp.write_report("runs")


@pytest.mark.slow
def test_the_search_in_the_docs_prunes_and_reports():
    block = re.search(r"```python\n(.*?)```", (ROOT / "docs/guide/tuning.md").read_text(), re.DOTALL)[1]
    small, changes = re.subn(r"(?m)^(TRIALS, STEPS, EVAL_EVERY =) .*", r"\1 4, 512, 256", block)
    assert changes == 1
    small, changes = re.subn(r"optuna\.pruners\.MedianPruner\(.*\)", "EveryOther()", small)
    assert changes == 1

    class EveryOther(pytest.importorskip("optuna").pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number % 2 == 1

    exec(small, names := {"EveryOther": EveryOther})
    states = [trial.state.name for trial in names["study"].trials]
    assert states == ["COMPLETE", "PRUNED"] * 2
    assert not list(Path("runs/search").glob("*/version_1"))
    text = Page("search.html").text
    assert "4 runs of 4 configurations" in text
    assert text.count(", unfinished") == states.count("PRUNED")
