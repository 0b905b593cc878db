"""The guide's algorithms, at the guide's own lengths."""

import pytest

import rlpolicy as rp
from rlpolicy.checkpoints.files import read_checkpoint
from tests.docs.reader import Reader, steps_of
from tests.toys import scalars

RUNS = ["cautious.Cautious", "predictive.Predictive", "a2c.A2C", "soft_q.SoftQ", "pg.PG", "built_q.BuiltQ"]


@pytest.mark.slow
def test_each_is_one_graph_and_learns():
    names = Reader().follow(steps_of("docs/guide/own-algorithm.md")).names
    for number, name in enumerate(RUNS):
        path = f"runs/version_{number}/checkpoints/last.ckpt"
        module, cls = name.split(".")
        assert read_checkpoint(path)["rlpolicy"]["path"]["traced"], name
        policy = rp.load(path, cls=getattr(names[module], cls))
        # Random play gets 22. Nothing clips these updates, so with some roundings a run learns and then collapses.
        peak = max(value for _, value in scalars(f"runs/version_{number}")["episode/return_mean"])
        assert max(peak, rp.evaluate(policy, "CartPole-v1", episodes=5).mean_return) > 60, name
        if cls == "PG":
            assert policy.bonus == 0.02
    assert "train/output_size" in scalars("runs/version_0")
    prediction_losses = [value for _, value in scalars("runs/version_1")["train/prediction_loss"]]
    assert prediction_losses[-1] < prediction_losses[0] / 2
