import json
import os
from pathlib import Path

import pytest

from rlpolicy.cli.main import main
from rlpolicy.formats import reading
from rlpolicy.formats.reading import read_episodes

SAMPLES = Path(os.environ.get("RLPOLICY_SHARED") or Path(__file__).parents[3] / "shared") / "data"
TRUTH = json.loads((SAMPLES / "truth.json").read_text()) if (SAMPLES / "truth.json").exists() else {}
LOG = "episode,price,action,profit,terminated,propensity\na,1,0,1,0,50\nb,2,1,4,1,50\na,3,1,2,0,50\n"
SCHEMA = "{obs: [price], rewards: profit}"


def inspect(capsys, *arguments, status=0):
    assert main(["inspect", *map(str, arguments)]) == status
    printed = capsys.readouterr()
    return printed.err if status else printed.out


@pytest.mark.slow
@pytest.mark.parametrize("name", TRUTH)
def test_the_sample_sets_give_their_known_figures(name, capsys):
    found, truth = json.loads(inspect(capsys, SAMPLES / name, "--json")), TRUTH[name]
    assert [found[key] for key in ("format", "steps", "episodes")] == [
        truth[k] for k in ("format", "steps", "episodes")
    ]
    for key in ("reward_sum", "mean_return"):
        assert found[key] == pytest.approx(truth[key], rel=1e-5)
    assert any("action_units" in note for note in found["notes"]) == (name == "ray-pendulum-replay")
    if "first_obs" in truth and truth["steps"] < 1000:
        assert read_episodes(SAMPLES / name)[0].obs[0] == pytest.approx(truth["first_obs"])


def test_the_report_has_spaces_figures_and_doubts(capsys):
    Path("log.csv").write_text(LOG)
    report = " ".join(inspect(capsys, "log.csv", "--schema", SCHEMA).split())
    for words in (
        "format csv, 1 file steps 3 episodes 2 ends 1 terminated, 1 unfinished",
        "returns mean 3.5, standard deviation 0.5, from 3 to 4",
        "actions Discrete(2) (inferred)",
        "probability above 1",
    ):
        assert words in report


def test_large_data_gives_the_same_figures_through_shards(capsys, monkeypatch):
    Path("log.csv").write_text(LOG)
    Path("schema.yaml").write_text("obs: [price]\nrewards: profit\n")
    whole = json.loads(inspect(capsys, "log.csv", "--schema", "schema.yaml", "--json"))
    monkeypatch.setattr(reading, "SUMMARY_SHARD_BYTES", 1)
    monkeypatch.delattr(reading.Recording, "rows")
    assert json.loads(inspect(capsys, "--json", "log.csv", "--schema", SCHEMA)) == whole
    assert (whole["steps"], whole["episodes"], whole["reward_sum"]) == (3, 2, 7)


def test_bad_rows_stop_it_unless_they_are_skipped(capsys):
    Path("log.csv").write_text(LOG + "c,?,0,1,1,50\n")
    assert "log.csv, line 5, column 'price'" in inspect(capsys, "log.csv", "--schema", SCHEMA, status=1)
    for switch in (["--skip_bad_rows"], ["--skip_bad_rows", "true"]):
        assert "Skipped 1 bad row," in inspect(capsys, "log.csv", "--schema", SCHEMA, *switch)
    assert "Did you mean 'skip_bad_rows'" in inspect(capsys, "log.csv", "--skip-bad-rows", status=2)


def test_text_from_files_cannot_steer_the_terminal(capsys):
    Path("log.csv").write_text("obs,action,reward,\x1b[2Jx\n1,0,1,5\n")
    assert "\\x1b[2Jx" in inspect(capsys, "log.csv")
