import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

import rlpolicy as rp
from rlpolicy.cli.main import main
from rlpolicy.cli.scores import score_table
from rlpolicy.cli.seeds import take_seeds
from tests.toys import assert_same_state, scalars

SMALL = "--data.num_envs 2 --data.rollout_steps 16 --data.epochs 1 --trainer.accelerator cpu"
# Stands in for a run. It signals the command alone, and ends well once the signal has been passed on to it.
SIGNALLED = "trap 'exit 0' {0}; kill -{0} $PPID; for _ in $(seq 200); do sleep 0.05; done; touch unheard"


@pytest.mark.parametrize(
    ("words", "seeds"),
    [("0 1 2", [0, 1, 2]), ("0-2 7", [0, 1, 2, 7]), ("3,1", [3, 1]), ("[0, 1]", [0, 1]), ("5-5", [5])],
)
def test_lists_and_ranges(words, seeds):
    assert take_seeds(["--env", "E", "--seeds", *words.split(), "-c", "a"]) == (seeds, ["--env", "E", "-c", "a"])
    assert take_seeds([f"--seeds={words}"]) == (seeds, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seeds 5", "Write --seeds 0-4 for 5 seeds, or --seed 5 for one run"),
        ("--seeds --env E", "needs seeds"),
        ("--seeds 4-0", "cannot take '4-0'"),
        ("--seeds -1 2", "cannot take '-1'"),
        ("--seeds 0-2 1", "has 1 twice"),
        ("--seeds 0-99999999999", "at most 1,000"),
        ("--seeds 0 4294967296", "Each of --seeds"),
        ("--seeds 0 1 --seed 3", "Give one of them"),
        ("--seeds 0 1 --print_config", "describes one run"),
        ("--seeds 0 1 --ckpt_path runs/version_0", "belongs to one seed"),
        ("--seeds 0 1 --ckpt_path last", "repeat the whole command"),
        ("--seeds 0 1 --trainer.num_nodes 2", "one job for each --seed"),
        ("--seeds 0 1 --jobs 0", "--jobs"),
        ("--env CartPole-v1 --jobs 2", "--seeds 0-4 --jobs 2"),
        ("--config seeds.yaml", "cannot hold seeds"),
    ],
)
def test_what_is_unclear_or_cannot_work_is_refused(arguments, message, capsys):
    Path("seeds.yaml").write_text("seeds: [0, 1]")
    assert main(["fit", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.default_path
def test_a_job_that_is_submitted_again_goes_on_and_each_seed_equals_its_own_run(capfd):
    options = f"fit --env CartPole-v1 {SMALL} --total_steps 128".split()
    assert main([*options, "--seed", "3"]) == 0
    assert main([*options, "--seed", "4", "--total_steps", "64"]) == 0
    assert main([*options, "--seeds", "3-4", "--jobs", "2", "--ckpt_path", "last"]) == 0
    printed = capfd.readouterr().out
    assert re.search(r"^\[seed 4\] .*at step 64", printed, re.MULTILINE)
    assert sorted(os.listdir("runs")) == ["version_0", "version_1"]
    table = dict(line.split() for line in printed.splitlines()[-5:-1])
    for number, seed in enumerate("34"):
        assert main([*options, "--seed", seed, "--trainer.default_root_dir", "alone"]) == 0
        assert_same_state(rp.load(f"runs/version_{number}"), rp.load(f"alone/version_{number}"))
        logged = scalars(f"alone/version_{number}")["episode/return_mean"][-1][1]
        assert float(table[seed]) == pytest.approx(logged, rel=1e-5)
    assert main(shlex.split(printed.splitlines()[-1].removeprefix("Compare them: rlpolicy"))) == 0
    assert "2 seeds" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("exit 1", 1),
        ("kill -9 $$", 137),
        *[
            (SIGNALLED.format(name), status)
            for name, status in (("INT", 1), ("TERM", 143), ("USR1", 128 + signal.SIGUSR1))
        ],
    ],
)
def test_no_seed_starts_after_a_failure_or_a_signal(script, status, monkeypatch, capsys):
    Path("python").write_text(f'#!/bin/sh\necho "$@" >> calls\n{script}')
    Path("python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", "./python")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job begins with it ignored
    try:
        with pytest.raises(SystemExit) as stop:
            main(["fit", "--env", "E", "--seeds", "0", "1"])
    finally:
        signal.signal(signal.SIGINT, before)
    assert (stop.value.code, Path("calls").read_text()) == (status, "-m rlpolicy fit --env E --seed 0\n")
    assert capsys.readouterr().out.endswith("rlpolicy fit --env E --seeds 0 1 --ckpt_path last\n")
    assert not Path("unheard").exists()


def test_jobs_run_side_by_side_and_a_failure_lets_the_others_finish(monkeypatch, capsys):
    # Seed 0 fails once seed 1 has begun, and seed 1 ends only after that.
    wait = "for _ in $(seq 200); do [ -e {} ] && break; sleep 0.05; done"
    zero, one = f"{wait.format('began1')}; echo no >&2; touch failed; exit 1", f"{wait.format('failed')}; sleep 0.3; ls"
    Path("python").write_text(f"#!/bin/sh\ntouch began$7\nif [ $7 = 0 ]; then {zero}; else {one}; fi")
    Path("python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", "./python")
    with pytest.raises(SystemExit) as stop:
        main(["fit", "--env", "E", "--seeds", "0-2", "--jobs=2"])
    printed = capsys.readouterr()
    assert (stop.value.code, printed.err) == (1, "[seed 0] no\n")
    assert "[seed 1] failed\n" in printed.out
    assert not Path("began2").exists()


def test_the_table_of_scores():
    by_seed = {7: {"training return": 1.0, "evaluation return": 1200.0}, 8: {"training return": 4.0}}
    assert score_table(by_seed) == [
        "seed  evaluation return  training return",
        "   7              1,200                1",
        "   8                  -                4",
        "mean                  -              2.5",
        " std                  -          2.12132",
    ]
