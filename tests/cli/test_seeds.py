import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

import rlpolicy as rp
from rlpolicy.cli.main import main
from rlpolicy.cli.seeds import take_seeds
from tests.toys import assert_same_state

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
        ("--config seeds.yaml", "cannot hold seeds"),
    ],
)
def test_what_is_unclear_or_cannot_work_is_refused(arguments, message, capsys):
    Path("seeds.yaml").write_text("seeds: [0, 1]")
    assert main(["fit", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_job_that_is_submitted_again_goes_on_and_each_seed_equals_its_own_run(capfd):
    options = f"fit --env CartPole-v1 {SMALL} --total_steps 128".split()
    assert main([*options, "--seed", "3", "--total_steps", "64"]) == 0
    assert main([*options, "--seeds", "3-4", "--ckpt_path", "last"]) == 0
    printed = capfd.readouterr().out
    assert "at step 64" in printed
    assert sorted(os.listdir("runs")) == ["version_0", "version_1"]
    for number, seed in enumerate("34"):
        assert main([*options, "--seed", seed, "--trainer.default_root_dir", "alone"]) == 0
        assert_same_state(rp.load(f"runs/version_{number}"), rp.load(f"alone/version_{number}"))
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
