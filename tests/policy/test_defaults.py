"""Options that are left unset follow the run's length, and a resumed run keeps what it began with."""

import shutil

import lightning as L
import pytest
import torch

import rlpolicy as rp
from rlpolicy.cli.main import main
from tests.toys import ROOT, SILENT, Counter

STORED = ROOT / "tests/checkpoints/stored"


class Settings(L.Callback):
    """Notes what the first iteration uses, and ends the run before its second update."""

    def on_train_batch_start(self, trainer, policy, batch, batch_idx):
        data = trainer.datamodule
        self.seen = {"lr": trainer.optimizers[0].param_groups[0]["lr"], "rows": len(batch["valid"])}
        if isinstance(policy, rp.PPO):
            self.seen |= {"entropy": policy.entropy_coeff.value}
        else:
            self.seen |= {"period": policy.target_update_every, "updates": trainer.num_training_batches}
            self.seen |= {"n_step": data._samplers[""].window.n_step}
        trainer.should_stop = True
        return -1 if batch_idx else None


def settings(policy, total_steps, env=Counter, ckpt_path=None, save=None, **data):
    watch, kind = Settings(), rp.RolloutDataModule if policy.learns_from == "rollout" else rp.ReplayDataModule
    trainer = rp.Trainer(total_steps, max_epochs=None if total_steps else 9, callbacks=[watch], **SILENT)
    trainer.fit(policy, kind(env, **data), ckpt_path=ckpt_path)
    if save:
        trainer.save_checkpoint(save)
    return watch.seen


SHORT_PPO, LONG_PPO = {"lr": 3e-4, "rows": 64, "entropy": 0}, {"lr": 1e-3, "rows": 128, "entropy": 0.01}
SHORT_DQN = {"lr": 5e-4, "rows": 256, "period": 250, "updates": 1000, "n_step": 1}


@pytest.mark.parametrize(
    ("policy", "steps", "data", "expected"),
    [
        (rp.PPO(), 20_001, {}, LONG_PPO),
        (rp.PPO(), 20_000, {}, SHORT_PPO),
        (rp.PPO(), None, {}, SHORT_PPO),
        (rp.PPO(lr=3e-4), 10**5, {}, SHORT_PPO),
        (rp.PPO(), 10**5, {"minibatch_size": 64}, SHORT_PPO),
        (rp.APPO(), 10**5, {}, SHORT_PPO),
        (rp.PPO(entropy_coeff=0), 10**5, {}, LONG_PPO | {"entropy": 0}),
        (rp.PPO(), 10**5, {"env": "Pendulum-v1"}, LONG_PPO | {"entropy": 0, "rows": 256}),
        (rp.PPO(), 10**5, {"rollout_steps": 10}, LONG_PPO | {"rows": 80}),
        (rp.PPO(hidden_sizes=[256, 256]), 10**5, {}, LONG_PPO | {"lr": 3e-4}),
        (rp.PPO(lr_kl_target=0.01), 10**5, {}, LONG_PPO | {"lr": 3e-4}),
        (rp.DQN(), 10**5, {}, {"lr": 1e-3, "rows": 128, "period": 50, "updates": 992, "n_step": 1}),
        (rp.DQN(), 10**5, {"n_step": 5}, {"lr": 1e-3, "rows": 128, "period": 50, "updates": 992, "n_step": 5}),
        (rp.DQN(), 20_000, {}, SHORT_DQN),
        (rp.QRDQN(), 10**5, {}, SHORT_DQN),
    ],
)
def test_the_table_of_defaults(policy, steps, data, expected):
    assert settings(policy, steps, **data) == expected


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        (102_400, 204_800, {"lr": 0.995e-3, "rows": 128, "entropy": 0.00995}),
        (102_400, None, SHORT_PPO),
        (10_000, 10**6, SHORT_PPO),
    ],
)
def test_a_resumed_run_keeps_its_choice(first, then, expected, tmp_path):
    settings(rp.PPO(), first, save=tmp_path / "a.ckpt")
    assert settings(rp.PPO(), then, ckpt_path=tmp_path / "a.ckpt") == pytest.approx(expected)


@pytest.mark.slow
def test_a_run_from_before_these_defaults_keeps_the_constants(tmp_path):
    shutil.copytree(STORED / "v3", tmp_path / "v3")
    for name, expected in (("ppo", SHORT_PPO), ("dqn", SHORT_DQN)):
        path = tmp_path / f"v3/{name}.ckpt"
        old = rp.load(path)
        policy = type(old)(hidden_sizes=old.hidden_sizes)
        assert settings(policy, 10**6, "CartPole-v1", path) == expected


@pytest.mark.slow
def test_last_tells_an_unset_rate_from_its_constant(tmp_path, capsys):
    command = f"fit --env CartPole-v1 --total_steps 1e5 --ckpt_path last --trainer.default_root_dir {tmp_path}"
    command += " --data.rollout_steps 8 --data.epochs 1 --trainer.strategy stock --trainer.max_epochs"
    for words in ("1 --model.lr 3e-4", "1"):
        main(f"{command} {words}".split())
        assert "Starting afresh" in capsys.readouterr().out
    main(f"{command} 2".split())
    assert "version_1/checkpoints/last.ckpt at step 64" in capsys.readouterr().out
    assert [rp.load(tmp_path / f"version_{n}").is_long_run for n in (0, 1)] == [False, True]


@pytest.mark.slow
def test_last_finds_a_job_from_before_these_defaults(tmp_path, capsys):
    command = f"fit --env CartPole-v1 --total_steps 1e5 --ckpt_path last --trainer.default_root_dir {tmp_path}"
    command += " --data.rollout_steps 8 --data.epochs 1 --trainer.strategy stock --trainer.max_epochs"
    main(f"{command} 1 --model.lr 3e-4 --model.entropy_coeff 0".split())
    checkpoint = torch.load(file := tmp_path / "version_0/checkpoints/last.ckpt")
    del checkpoint["rlpolicy"]["is_long_run"]
    torch.save(checkpoint, file)
    for iterations in (2, 3):
        main(f"{command} {iterations}".split())
        assert f"version_0/checkpoints/last.ckpt at step {64 * (iterations - 1)}" in capsys.readouterr().out
    assert torch.load(file)["optimizer_states"][0]["param_groups"][0]["lr"] == 3e-4


@pytest.mark.parametrize(("steps", "reward", "floored"), [(10**5, 0.0, True), (10**5, 1.0, False), (10**4, 0.0, False)])
def test_a_long_run_does_not_scale_up_a_rollout_without_rewards(steps, reward, floored):
    L.seed_everything(0)
    policy = rp.PPO()
    settings(policy, steps, env_kwargs={"reward": reward})
    assert policy.advantage_std <= policy.reward_scale.scale
    assert bool(policy.advantage_std == policy.reward_scale.scale) == floored


def test_after_a_long_run_a_lone_update_has_the_constant_rate():
    policy = rp.PPO()
    settings(policy, 10**5)
    policy.apply_gradients([weight * 0 for weight in policy.parameters()])
    assert policy.current_optimizers()[0].param_groups[0]["lr"] == 3e-4
