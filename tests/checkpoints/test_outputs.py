import os
from pathlib import Path

import pytest

import rlpolicy as rp
from rlpolicy.checkpoints.outputs import read_run_record, update_run_record
from rlpolicy.cli.main import main
from rlpolicy.timeline import Timeline
from tests.report.fakes import run
from tests.toys import Counter, fit

TEST = "test --baseline random --env CartPole-v1 --episodes 1"


@pytest.fixture
def checkpoint():
    fit(rp.PPO(), "CartPole-v1", rollout_steps=4, epochs=1).save_checkpoint("a.ckpt")
    return Path("a.ckpt").read_bytes()


def test_no_command_replaces_a_file_of_another_kind(checkpoint, capsys):
    run("runs/0", [1])
    commands = {
        "a.ckpt": "test --ckpt_path a.ckpt --trace",
        "notes.txt": f"{TEST} --trace",
        "data.csv": f"{TEST} --csv",
        "a.gif": "record --ckpt_path a.ckpt --video",
        "a.pt2": "export --ckpt_path a.ckpt --output",
        "a.onnx": "export --ckpt_path a.ckpt --output",
        "index.html": "report runs -o",
    }
    for name, command in commands.items():
        for content in (checkpoint, b"seed,price\n1,2\n")[: 1 if name == "a.ckpt" else 2]:
            Path(name).write_bytes(content)
            assert main([*command.split(), name]) == 2
            assert "so it is not replaced" in capsys.readouterr().err
            assert Path(name).read_bytes() == content


def test_python_calls_are_held_to_the_same(checkpoint):
    Path("model.pt2").write_bytes(checkpoint)
    with pytest.raises(rp.ConfigError, match="not an exported policy"):
        rp.load("a.ckpt").export_model(".")
    with pytest.raises(rp.ConfigError, match="not a table of episodes"):
        rp.evaluate("random", Counter, 1).write_csv("a.ckpt")


@pytest.mark.slow
def test_a_command_refreshes_its_own_outputs(checkpoint):
    run("runs/0", [1])
    Path("a.txt").touch()
    for command in (
        "test --ckpt_path a.ckpt --episodes 1 --baseline random --trace a.txt --csv a.csv",
        f"{TEST} --trace a.txt --csv a.csv",
        "export --ckpt_path a.ckpt --output a.pt2",
        "report runs",
    ):
        assert [main(command.split()) for _ in range(2)] == [0, 0]


def test_a_table_that_is_being_played_is_not_replaced():
    assert main(f"{TEST} --csv a.csv".split()) == 0
    before = Path("a.csv").read_bytes()
    os.symlink("a.csv", "link.csv")
    assert main(f"{TEST} --scenarios a.csv --csv link.csv".split()) == 2
    assert main(f"{TEST} --trace new --csv ./new".split()) == 2
    assert (Path("a.csv").read_bytes(), Path("new").exists()) == (before, False)


def test_a_pipe_is_not_replaced():
    os.mkfifo("pipe")
    assert (main(f"{TEST} --csv pipe".split()), Path("pipe").is_fifo()) == (2, True)


class Restless(Counter):
    def __init__(self):
        super().__init__()
        os.chdir("elsewhere")


def test_outputs_stay_where_they_were_asked_for_when_the_environment_moves(tmp_path):
    os.mkdir("elsewhere")
    assert main(f"test --baseline random --env {__name__}:Restless --csv a.csv --trace a.txt".split()) == 0
    rp.record("random", Restless, "logs", 1)
    assert (sorted(os.listdir()), os.listdir("elsewhere")) == (["a.csv", "a.txt", "elsewhere", "logs"], [])


def test_a_timeline_leaves_an_earlier_one():
    assert [Timeline(Path("a.json")).path.name for _ in range(2)] == ["a.json", "a-1.json"]


def test_the_run_record_keeps_the_fields_of_each_writer():
    assert read_run_record(Path()) == {}
    update_run_record(Path(), seed=1, failures=0)
    update_run_record(Path(), failures=2)
    assert read_run_record(Path()) == {"format_version": 1, "seed": 1, "failures": 2}


@pytest.mark.parametrize(
    ("text", "reason"), [("{", "Expecting"), ("[]", "version 1"), ("[" * 10**5, "recursion|Stack overflow")], ids=len
)
def test_a_damaged_run_record_is_refused_and_then_replaced(text, reason):
    Path("run.json").write_text(text)
    with pytest.raises(ValueError, match=reason):
        read_run_record(Path())
    update_run_record(Path(), seed=1)
    assert read_run_record(Path()) == {"format_version": 1, "seed": 1}
