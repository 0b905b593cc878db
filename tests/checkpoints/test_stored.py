"""Checkpoints that earlier releases wrote."""

import shutil
from pathlib import Path

import pytest

import rlpolicy as rp
from rlpolicy.cli.main import main

STORED = Path(__file__).parent / "stored"


def test_version_1_acts_as_it_did_and_resumes():
    shutil.copy(STORED / "ppo_v1.ckpt", "old.ckpt")
    extras = rp.load("old.ckpt").compute_single_action([0, 0.1, 0, -0.1], explore=False)[2]
    assert (extras["action_logp"], extras["vf_preds"]) == pytest.approx((-0.68760383, 6.4380355))
    assert main(["fit", "--ckpt_path", "old.ckpt", "--total_steps", "3000", "--trainer.accelerator", "cpu"]) == 0
    counters = rp.load("runs/version_0").counters
    assert (counters.env_steps, counters.agent_steps, counters.agent_steps_trained) == (3072, 3072, 3072)


def test_version_2_acts_as_it_did_resumes_and_starts_a_new_run():
    shutil.copy(STORED / "dqn_v2.ckpt", "old.ckpt")
    extras = rp.load("old.ckpt").compute_single_action([0, 0.1, 0, -0.1], explore=False)[2]
    assert extras["action_dist_inputs"] == pytest.approx([2.6187572, 2.9981124])
    with pytest.warns(UserWarning, match="empty buffer"):
        assert main(["fit", "--ckpt_path", "old.ckpt", "--total_steps", "1020", "--trainer.accelerator", "cpu"]) == 0
    assert main(["fit", "--init_from", "old.ckpt", "--total_steps", "20", "--trainer.accelerator", "cpu"]) == 0
    assert [rp.load(f"runs/version_{run}").counters.steps for run in range(2)] == [1020, 20]
