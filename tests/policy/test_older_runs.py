"""A run that an earlier release began goes on with the settings that it had."""

import shutil
from pathlib import Path

import pytest
import torch

import rlpolicy as rp
from rlpolicy.checkpoints.migrations import upgrade_optimizer_state
from rlpolicy.cli.main import main
from tests.toys import SILENT, data_for, fit

STORED = Path(__file__).parents[1] / "checkpoints" / "stored" / "v3"


class Passing(rp.DQN):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


class Squared(rp.DQN):
    def __init__(self, **kwargs):
        super().__init__(huber_delta=None, **kwargs)


def resumed(policy, path):
    trainer = rp.Trainer(**SILENT, total_steps=policy.counters.steps + 80, strategy="stock")
    trainer.fit(policy, datamodule=data_for(policy, "CartPole-v1"), ckpt_path=path)
    trainer.save_checkpoint("again.ckpt")
    return policy.huber_delta, policy.grad_clip


@pytest.mark.filterwarnings("ignore")
def test_a_script_that_names_no_loss_keeps_dqns_former_one_over_several_resumes():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    assert resumed(rp.DQN(hidden_sizes=[4], huber_delta=None), "dqn.ckpt") == (None, 10)
    assert resumed(rp.DQN(hidden_sizes=[4]), "dqn.ckpt") == (1, 10)
    assert rp.load("again.ckpt").huber_delta == 1
    assert resumed(rp.DQN(hidden_sizes=[4]), "again.ckpt") == (1, 10)


@pytest.mark.parametrize(("cls", "delta"), [(Passing, 1.0), (Squared, None)])
def test_a_subclass_whose_record_lacks_the_options_keeps_them(cls, delta):
    checkpoint = torch.load(STORED / "dqn.ckpt")
    checkpoint["rlpolicy"]["policy"]["init_args"] = {"hidden_sizes": [4]}
    checkpoint["hyper_parameters"]["huber_delta"] = delta
    torch.save(checkpoint, "old.ckpt")
    policy = rp.load("old.ckpt", cls)
    assert (policy.huber_delta, policy.grad_clip) == (delta, 10)


@pytest.mark.slow
def test_cql_keeps_the_entropy_in_its_target_unless_the_user_says_otherwise():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    assert rp.load("cql.ckpt", backup_entropy=False).backup_entropy is False
    assert main(["fit", "--ckpt_path", "cql.ckpt", "--total_steps", "12"]) == 0
    assert rp.load("runs/version_0").backup_entropy is True


def test_a_new_run_keeps_todays_defaults():
    fit(rp.DQN(hidden_sizes=[4]), "CartPole-v1").save_checkpoint("new.ckpt")
    policy = rp.load("new.ckpt", Passing)
    assert (policy.huber_delta, policy.grad_clip) == (None, None)


def test_adams_moments_stay_with_their_parameters_when_a_group_comes_between():
    saved = {
        "state": {0: "first", 2: "third"},
        "param_groups": [{"name": "a/actor", "params": [0, 1], "lr": 1}, {"name": "b/actor", "params": [2], "lr": 2}],
    }
    groups = {"a/actor": 2, "a/critic": 0, "a/other": 2, "b/actor": 1}
    assert upgrade_optimizer_state(saved, groups) == {
        "state": {0: "first", 4: "third"},
        "param_groups": [
            {"name": "a/actor", "params": [0, 1], "lr": 1},
            {"name": "a/other", "params": [2, 3], "lr": 1},
            {"name": "b/actor", "params": [4], "lr": 2},
        ],
    }
