import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import rlpolicy as rp
from tests.toys import SILENT, Counter, fit, python, scalars

TWO_RANKS = """
import lightning as L, torch, rlpolicy as rp

class Keep(L.Callback):
    def on_train_end(self, trainer, policy):
        obs = trainer.train_dataloader.iteration.samplers[""].storage["obs"]
        torch.save({"state": policy.state_dict(), "obs": obs}, f"rank{trainer.global_rank}.pt")

L.seed_everything(0, verbose=False)
options = dict(strategy="ddp", devices=2, accelerator="cpu", callbacks=[Keep()])
trainer = rp.Trainer(256, **options)
trainer.fit(rp.PPO(lr=0.01, kl_stop=0.001), datamodule=rp.RolloutDataModule("CartPole-v1", 2, 16, 8, 3))
"""


@pytest.mark.slow
def test_two_ranks_keep_one_policy_with_their_own_experience():
    Path("train.py").write_text(TWO_RANKS)
    result = python("train.py")
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
    assert not torch.equal(first["obs"], second["obs"])
    [folder] = Path("runs").iterdir()
    assert [step for step, _ in scalars(folder)["train/loss"]] == [64, 128, 192, 256]
    assert rp.load(folder).encoder.normalizer.moments.count == 256


@pytest.mark.parametrize(("width", "chosen", "expected"), [(64, False, 1), (64, True, 2), (1024, False, 2)])
def test_a_small_network_trains_on_one_thread_unless_the_user_chose(width, chosen, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2") if chosen else monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    seen = []
    watch = LambdaCallback(on_train_epoch_end=lambda *_: seen.append(torch.get_num_threads()))
    torch.set_num_threads(2)
    try:
        fit(rp.PPO(hidden_sizes=[width, width]), Counter, 1, {"callbacks": [watch]})
        assert [*seen, torch.get_num_threads()] == [expected, 2]
    finally:
        torch.set_num_threads(1)


def test_a_run_needs_an_end():
    with pytest.raises(rp.ConfigError, match="Set total_steps"):
        rp.Trainer().fit(rp.PPO(), datamodule=rp.RolloutDataModule(Counter))


@pytest.mark.slow
def test_one_trainer_can_go_on_with_another_datamodule():
    policy, trainer = rp.PPO(), rp.Trainer(1e1, **SILENT)
    trainer.fit(policy, rp.RolloutDataModule(Counter, 1, 10))
    trainer.total_steps = 30
    trainer.fit(policy, rp.RolloutDataModule(Counter, 1, 20))
    assert (policy.counters.env_steps, policy.counters.iterations) == (30, 2)


TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "6", "LOCAL_WORLD_SIZE": "3", "RANK": "0", "LOCAL_RANK": "0"}
SBATCH = {
    "SLURM_NTASKS": "6",
    "SLURM_NTASKS_PER_NODE": "3",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}


@pytest.mark.parametrize("launcher", [TORCHRUN, SBATCH | {"SLURM_STEP_NUM_TASKS": "6", "SLURM_STEP_NUM_NODES": "2"}])
def test_the_ranks_are_the_launchers(launcher):
    os.environ.update(launcher)
    trainer = rp.Trainer(8, accelerator="cpu")
    assert (trainer.num_nodes, trainer.num_devices, trainer.world_size) == (2, 3, 6)


def test_one_of_several_processes_does_not_train_alone_but_a_batch_script_does():
    os.environ.update(SBATCH)
    assert rp.Trainer(8, accelerator="cpu").world_size == 1
    os.environ.update(TORCHRUN, WORLD_SIZE="3")
    with pytest.raises(rp.ConfigError, match="one of 3 processes"):
        rp.Trainer(8, accelerator="cpu", devices=1)
