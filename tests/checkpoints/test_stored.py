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
