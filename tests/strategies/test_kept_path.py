"""`auto` keeps a resumed run on the path that it began on."""

import pytest

from rlpolicy.strategies import fused
from tests.test_exact_resume import assert_same_bits, run

pytestmark = pytest.mark.usefixtures("traced_only")


def test_the_rest_of_a_fused_run_is_fused_however_short(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fused, "repays_compiling", lambda trainer: True)
        whole = run("ppo", total_steps=160)
    resumed = run("ppo", "2.ckpt", total_steps=160, max_epochs=None)
    assert whole[3].strategy.fused
    assert resumed[3].strategy.fused
    assert_same_bits(whole, resumed)
    assert run("ppo", "2.ckpt", total_steps=128)[3].strategy.reason == "the run is too short to repay compiling"


def test_the_rest_of_a_stock_run_is_stock_unless_the_user_insists(monkeypatch):
    whole = run("ppo", strategy="stock")
    monkeypatch.setattr(fused, "repays_compiling", lambda trainer: True)
    assert_same_bits(whole, resumed := run("ppo", "2.ckpt"))
    assert resumed[3].strategy.reason == "the run began on it"
    assert run("ppo", "4.ckpt", strategy="fused")[3].strategy.fused
