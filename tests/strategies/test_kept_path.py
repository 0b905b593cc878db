"""`auto` keeps a resumed run on the path that it began on."""

import pytest
import torch

import rlpolicy as rp
from rlpolicy.strategies import paths
from tests.envs.resuming import SMALL, assert_same_bits, run

pytestmark = pytest.mark.slow


def test_the_rest_of_a_fused_run_is_fused_however_short(monkeypatch, unbuilt):
    with monkeypatch.context() as patch:
        patch.setattr(paths, "repays_compiling", lambda trainer: True)
        whole = run("ppo", strategy="auto", total_steps=160)
    resumed = run("ppo", "2.ckpt", strategy="auto", total_steps=160, max_epochs=None)
    assert whole[3].strategy.path == resumed[3].strategy.path == "fused"
    assert_same_bits(whole, resumed)
    assert run("ppo", "2.ckpt", strategy="auto", total_steps=128)[3].strategy.path == "traced"


def test_the_rest_of_a_slower_run_is_on_its_path_unless_the_user_insists(long_run):
    for path in ("stock", "traced"):
        assert_same_bits(run("ppo", strategy=path), resumed := run("ppo", "2.ckpt", strategy="auto"))
        assert (resumed[3].strategy.path, resumed[3].strategy.reason) == (path, "the run began on it")
    assert run("ppo", "4.ckpt", strategy="fused")[3].strategy.path == "fused"


def test_a_checkpoint_from_before_the_traced_path_stays_on_the_stock_one():
    run("ppo", strategy="stock")
    checkpoint = torch.load("2.ckpt")
    checkpoint["rlpolicy"]["path"] = {"fused": False, "run_length": [5, -1]}
    torch.save(checkpoint, "2.ckpt")
    assert run("ppo", "2.ckpt", strategy="auto")[3].strategy.path == "stock"


def test_a_fused_run_that_other_code_traced_stays_fused(long_run):
    run("ppo", strategy="auto")
    checkpoint = torch.load("2.ckpt")
    saved = checkpoint["rlpolicy"]["path"]
    saved["graph"] = "another graph"
    torch.save(checkpoint, "changed.ckpt")
    del saved["traced_by"]
    torch.save(checkpoint, "older.ckpt")
    taken = [run("ppo", name, strategy="auto")[3].strategy.path for name in ("changed.ckpt", "older.ckpt")]
    assert taken == ["traced", "fused"]


class Phased(rp.PPO):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] * (0.5 if self.current_epoch >= 2 else 1.0)


def test_a_loss_that_changes_just_at_the_checkpoint_leaves_the_fused_path_all_the_same(long_run):
    case = (lambda: Phased(**SMALL), "CartPole-v1", {})
    whole, resumed = run(case, strategy="auto"), run(case, "2.ckpt", strategy="auto")
    assert whole[3].strategy.reason == resumed[3].strategy.reason == "the update changes during the run"
    assert_same_bits(whole, resumed)
