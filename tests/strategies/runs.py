"""Short runs of one policy on different paths."""

import lightning as L
import pytest
import torch

import rlpolicy as rp
from tests.toys import SILENT, History, assert_same_state


def run(make_policy, env, strategy, iterations=4, ckpt_path=None, options=None, **data):
    """With no `strategy`, under a plain Trainer. An iteration has six updates."""
    torch.manual_seed(0)
    policy, history = make_policy(), History()
    options = SILENT | {"max_epochs": iterations, "enable_model_summary": False} | (options or {})
    options["callbacks"] = [*options.get("callbacks", ()), history]
    trainer = L.Trainer(**options) if strategy is None else rp.Trainer(strategy=strategy, **options)
    data = {"num_envs": 3, "rollout_steps": 25, "minibatch_size": 32, "epochs": 2} | data
    trainer.fit(policy, datamodule=rp.RolloutDataModule(env, **data), ckpt_path=ckpt_path)
    return policy, trainer, history


def assert_same_run(first, second):
    assert_same_state(first[0], second[0], 2e-5)
    assert first[1].global_step == second[1].global_step
    assert first[1].fit_loop.state_dict() == second[1].fit_loop.state_dict()
    states = [trainer.optimizers[0].state_dict()["state"] for _, trainer, _ in (first, second)]
    torch.testing.assert_close({key: states[0][key] for key in states[1]}, states[1], rtol=1e-3, atol=1e-6)
    for one, other in zip(first[2].rows, second[2].rows, strict=True):
        one, other = ({k: v for k, v in row.items() if not k.startswith("time/")} for row in (one, other))
        assert one == pytest.approx(other, rel=1e-3, abs=1e-5)
