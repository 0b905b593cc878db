import os
import random
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import rlpolicy as rp
from tests.toys import SILENT, Counter, History, assert_same_state, fit


@pytest.fixture
def trainer():
    trainer = fit(rp.PPO(gamma=np.float64(0.9), hidden_sizes=(8,)), "Pendulum-v1", 3)
    trainer.save_checkpoint("a.ckpt")
    return trainer


def resume(policy, env="Pendulum-v1", path="a.ckpt", **options):
    trainer = rp.Trainer(**SILENT | options)
    trainer.fit(policy, datamodule=rp.RolloutDataModule(env, 2, 16, epochs=2), ckpt_path=path)
    return trainer


def edit(change):
    checkpoint = torch.load("a.ckpt", weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, "a.ckpt")


def test_load_save_and_load_again_gives_the_same_state(trainer):
    stream = torch.get_rng_state()
    loaded = rp.load("a.ckpt")
    assert torch.equal(torch.get_rng_state(), stream)
    resume(loaded, path=None, total_steps=1).save_checkpoint("b.ckpt")
    for policy in (loaded, rp.load("b.ckpt"), rp.PPO.load_from_checkpoint("a.ckpt", weights_only=True)):
        assert_same_state(policy, trainer.lightning_module)
        assert (policy.gamma, policy.counters) == (0.9, trainer.lightning_module.counters)


def test_a_plain_trainers_checkpoint_loads():
    policy, trainer = rp.PPO(), L.Trainer(max_epochs=1, **SILENT | {"enable_checkpointing": True})
    trainer.fit(policy, datamodule=rp.RolloutDataModule(lambda: Counter(), 1, 8))
    assert_same_state(rp.load(trainer.checkpoint_callback.best_model_path), policy)


@pytest.mark.slow
def test_resuming_goes_on_with_counters_and_optimizer_and_a_new_lr_wins(trainer):
    history = History()
    resumed = resume(rp.PPO(hidden_sizes=(8,), lr=0.125), total_steps=160, callbacks=[history])
    assert history.column("counters/env_steps_sampled") == [128, 160]
    assert history.column("train/lr") == [0.125, 0.125]
    assert (resumed.current_epoch, resumed.global_step) == (5, 10)
    assert {state["step"].item() for state in resumed.optimizers[0].state.values()} == {10}
    assert resumed.lightning_module.encoder.normalizer.moments.count == 160


@pytest.mark.slow
def test_an_assigned_ckpt_path_is_resumed_once(trainer):
    policy, history = rp.PPO(hidden_sizes=(8,)), History()
    resumed = rp.Trainer(**SILENT, callbacks=[history], total_steps=128)
    resumed.ckpt_path = "a.ckpt"
    for steps in (128, 160):
        resumed.total_steps = steps
        resumed.fit(policy, datamodule=rp.RolloutDataModule("Pendulum-v1", 2, 16, epochs=2))
    assert history.column("counters/env_steps_sampled") == [128, 160]


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_end", "on_train_epoch_start"])
def test_a_checkpoint_from_any_moment_resumes_with_whole_iterations(hook):
    def save(trainer, policy, *_):
        if policy.counters.iterations == 2 and not os.path.exists("a.ckpt"):
            trainer.save_checkpoint("a.ckpt")

    fit(rp.PPO(), "Pendulum-v1", 3, {"callbacks": [LambdaCallback(**{hook: save})]})
    history, start = History(), torch.load("a.ckpt")["global_step"]
    resume(rp.PPO(), max_epochs=4, callbacks=[history])
    assert history.column("counters/updates") == [start + 2, start + 4]


def test_checkpoints_follow_steps_and_survive_ctrl_c():
    saved = []

    def watch(trainer, policy):
        if trainer.last_checkpoint.last_model_path:
            saved.append(rp.load("runs/version_0").counters.env_steps)
        if len(saved) == 5:
            raise KeyboardInterrupt

    options = {"checkpoint_every_steps": 100, "enable_checkpointing": True}
    with pytest.raises(SystemExit):
        fit(rp.PPO(), Counter, 99, options | {"callbacks": [LambdaCallback(on_train_epoch_start=watch)]})
    assert saved == [32, 32, 32, 128, 128]
    assert rp.load("runs/version_0").counters.env_steps == 160


def test_a_failed_write_or_a_nan_weight_leaves_the_last_checkpoint(trainer, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    before = Path("a.ckpt").read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(rp.CheckpointError, match="No space left"):
        trainer.save_checkpoint("a.ckpt")
    trainer.lightning_module.critic[0].bias.data[0] = torch.nan
    with pytest.raises(rp.NonFiniteError, match=r"critic\.0\.bias"):
        trainer.save_checkpoint("a.ckpt")
    assert os.listdir() == ["a.ckpt"]
    assert Path("a.ckpt").read_bytes() == before


def test_a_cut_or_flipped_file_is_refused_or_still_right(trainer):
    whole, rng = Path("a.ckpt").read_bytes(), random.Random(0)
    for size in (0, 3, len(whole) // 2, len(whole) - 1):
        Path("bad.ckpt").write_bytes(whole[:size])
        with pytest.raises(rp.CheckpointError, match="cut short"):
            rp.load("bad.ckpt")
    refused = 0
    for _ in range(60):
        flipped = bytearray(whole)
        flipped[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        Path("bad.ckpt").write_bytes(flipped)
        try:
            assert_same_state(rp.load("bad.ckpt"), trainer.lightning_module)
        except rp.CheckpointError:
            refused += 1
    assert refused > 10


def test_loading_runs_no_code(trainer):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    edit(lambda checkpoint: checkpoint.update(extra=Payload()))
    for load in (lambda: rp.load("a.ckpt"), lambda: resume(rp.PPO(), total_steps=999)):
        with pytest.raises(rp.CheckpointError, match="could run code"):
            load()
    assert not os.path.exists("ran")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["rlpolicy"].update(format_version=99), "version 99.*Upgrade"),
        (lambda c: c.pop("rlpolicy"), "not an rlpolicy checkpoint"),
        (lambda c: c["rlpolicy"].pop("spaces"), "lacks spaces"),
        (lambda c: c["rlpolicy"]["spaces"]["action"].pop("low"), "damaged"),
        (lambda c: c["rlpolicy"]["policy"].update({"class": "this.Policy"}), "never imports code"),
        (lambda c: c["state_dict"].pop("actor.0.bias"), r"actor\.0\.bias is missing"),
    ],
)
def test_an_unusable_checkpoint_is_refused_with_its_cause(trainer, change, message):
    edit(change)
    with pytest.raises(rp.CheckpointError, match=message):
        rp.load("a.ckpt")


def test_resuming_with_other_spaces_or_networks_is_refused_before_a_folder_is_made(trainer):
    with pytest.raises(rp.ConfigError, match="observation space"):
        resume(rp.PPO(hidden_sizes=(8,)), "CartPole-v1", total_steps=999, logger=True)
    with pytest.raises(rp.CheckpointError, match="other networks"):
        resume(rp.PPO(), total_steps=999, logger=True)
    assert os.listdir() == ["a.ckpt"]


class Bonus(rp.PPO):
    def __init__(self, bonus, shape=None, **kwargs):
        super().__init__(gamma=0.5, **kwargs)
        self.bonus, self.shape = bonus, shape


def test_a_subclass_loads_with_its_own_arguments():
    fit(Bonus(3, lambda x: x, hidden_sizes=[4]), Counter).save_checkpoint("a.ckpt")
    with pytest.raises(rp.CheckpointError, match="shape"):
        rp.load("a.ckpt")
    loaded = rp.load("a.ckpt", shape=abs)
    assert (type(loaded), loaded.bonus, loaded.shape, loaded.gamma, loaded.hidden_sizes) == (
        Bonus,
        3,
        abs,
        0.5,
        [4],
    )
