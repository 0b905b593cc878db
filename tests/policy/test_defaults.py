"""Options that are left unset follow the run's length, and a resumed run keeps what it began with."""

import math
import shutil

import lightning as L
import pytest
import torch
from gymnasium.spaces import Box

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
            self.seen |= {"entropy": policy.entropy_coeff.value, "lambda": policy.lambda_}
        elif isinstance(policy, rp.SAC):
            self.seen |= {"tau": policy.tau, "steps": data.rollout_steps}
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


class Joints(Counter):
    action_space = Box(-1, 1, (4,))


SHORT_PPO = {"lr": 3e-4, "rows": 64, "entropy": 0, "lambda": 0.95}
LONG_PPO = {"lr": 1e-3, "rows": 128, "entropy": 0.01, "lambda": 0.95}
CONTINUOUS_PPO = {"lr": 1e-3, "rows": 256, "entropy": 0, "lambda": 0.95}
SHORT_DQN = {"lr": 5e-4, "rows": 256, "period": 250, "updates": 1000, "n_step": 1}
LONG_DQN = {"lr": 1e-3, "rows": 128, "period": 50, "n_step": 1}
SHORT_SAC = {"lr": 3e-4, "rows": 256, "tau": 0.005, "steps": 1}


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
        (rp.PPO(), 10**5, {"env": Joints}, CONTINUOUS_PPO),
        (rp.PPO(), 200_000, {"env": Joints}, CONTINUOUS_PPO | {"lr": 5e-4, "lambda": 0.9}),
        (rp.PPO(lambda_=0.95), 10**6, {"env": Joints}, CONTINUOUS_PPO | {"lr": 3e-4}),
        (rp.PPO(), 10**6, {}, LONG_PPO),
        (rp.PPO(), 10**5, {"rollout_steps": 10}, LONG_PPO | {"rows": 80}),
        (rp.PPO(hidden_sizes=[256, 256]), 10**5, {}, LONG_PPO | {"lr": 3e-4}),
        (rp.PPO(lr_kl_target=0.01), 10**5, {}, LONG_PPO | {"lr": 3e-4}),
        (rp.DQN(), 40_000, {}, LONG_DQN | {"updates": 992}),
        (rp.DQN(), 80_000, {}, LONG_DQN | {"updates": 496}),
        (rp.DQN(), 80_001, {}, LONG_DQN | {"updates": 248}),
        (rp.DQN(), 10**5, {"updates_per_step": 1}, LONG_DQN | {"updates": 992}),
        (rp.DQN(), 10**5, {"n_step": 5}, LONG_DQN | {"updates": 248, "n_step": 5}),
        (rp.DQN(), 20_000, {}, SHORT_DQN),
        (rp.QRDQN(), 10**5, {}, SHORT_DQN),
        (rp.SAC(), 10**5, {"env": Joints}, {"lr": 1e-3, "rows": 256, "tau": 0.02, "steps": 16}),
        (rp.SAC(), 10**6, {"env": Joints}, {"lr": 3e-4, "rows": 256, "tau": pytest.approx(0.006), "steps": 16}),
        (rp.SAC(), 10**5, {"env": Joints, "num_envs": 5}, {"lr": 1e-3, "rows": 256, "tau": 0.02, "steps": 4}),
        (rp.SAC(), 10**5, {}, SHORT_SAC),
        (rp.TQC(), 10**5, {"env": Joints}, SHORT_SAC),
    ],
)
def test_the_table_of_defaults(policy, steps, data, expected):
    assert settings(policy, steps, **data) == expected


class FirstDeviations(L.Callback):
    def on_train_start(self, trainer, policy):
        self.values = policy.actor[-1].log_std.detach().exp().tolist()


@pytest.mark.parametrize(
    ("options", "steps", "assigned", "expected"),
    [
        ({}, 10**5, None, 1),
        ({"action_space": Joints.action_space}, 10**5, None, 1 / 2),
        ({}, 10**4, None, math.exp(-0.5)),
        ({"log_std_init": -0.5}, 10**5, None, math.exp(-0.5)),
        ({}, 10**5, -2, math.exp(-2)),
    ],
)
def test_a_long_run_starts_with_noise_of_length_one_unless_it_was_chosen(options, steps, assigned, expected):
    class Env(Counter):
        action_space = options.get("action_space", Box(-1, 1, (1,)))

    policy = rp.PPO(**options | {"observation_space": Env.observation_space, "action_space": Env.action_space})
    if assigned is not None:
        policy.actor[-1].log_std.data.fill_(assigned)
    trainer = rp.Trainer(steps, max_epochs=1, callbacks=[first := FirstDeviations()], **SILENT)
    trainer.fit(policy, rp.RolloutDataModule(Env, 1, 8, epochs=1))
    assert first.values == pytest.approx([expected] * Env.action_space.shape[0])


class Rates(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        self.last = {group["name"]: group["lr"] for group in trainer.optimizers[0].param_groups}


@pytest.mark.parametrize(
    ("options", "actor", "critic"),
    [({}, 0.75e-3, 2.25e-3), ({"critic_lr": 1e-4}, 0.75e-3, 1e-4), ({"hidden_sizes": [256, 256]}, 2.25e-4, 2.25e-4)],
)
def test_the_critic_of_continuous_actions_has_a_rate_of_its_own_also_after_a_resume(options, actor, critic, tmp_path):
    for iterations, path in ((1, None), (2, tmp_path / "a.ckpt")):
        trainer = rp.Trainer(20_480, max_epochs=iterations, callbacks=[rates := Rates()], **SILENT)
        trainer.fit(policy := rp.PPO(**options), rp.RolloutDataModule(Joints, 40, epochs=1), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert rates.last == pytest.approx({"actor": actor, "critic": critic})  # a quarter of the way through
    assert (policy.critic_lr is None) == ("critic_lr" not in options)


def test_a_warm_start_keeps_the_deviations_that_it_loads(tmp_path):
    settings(source := rp.PPO(), 10**4, Joints, save=tmp_path / "a.ckpt")
    trainer = rp.Trainer(10**5, max_epochs=1, callbacks=[first := FirstDeviations()], **SILENT)
    trainer.fit(rp.PPO(), rp.RolloutDataModule(Joints, 1, 8, epochs=1), init_from=tmp_path / "a.ckpt")
    assert first.values == source.actor[-1].log_std.exp().tolist()


def test_a_value_that_was_assigned_later_stays():
    policy = rp.PPO()
    policy.lambda_ = 0.5
    assert settings(policy, 10**6, Joints)["lambda"] == policy.lambda_ == 0.5


class Repeats(L.Callback):
    def __init__(self):
        self.values = []

    def on_train_epoch_end(self, trainer, policy):
        self.values.append(policy.exploration.repeat.value)


class Blinking(Counter):
    """Never terminates, and pays only at an episode's second step."""

    def step(self, action):
        obs, _, ended, _, info = super().step(action)
        return obs, float(obs[0] == 2), False, ended, info


def repeats(policy, env, env_kwargs, iterations, ckpt_path=None, save=None, **data):
    """The `repeat` after each iteration of 64 steps. The first one also has 16 of warm-up."""
    trainer = rp.Trainer(10**5, max_epochs=iterations, callbacks=[watch := Repeats()], **SILENT)
    data |= {"warmup_steps": 16, "iteration_steps": 64, "updates_per_step": 1 / 16}
    trainer.fit(policy, rp.ReplayDataModule(env, env_kwargs=env_kwargs, **data), ckpt_path=ckpt_path)
    if save:
        trainer.save_checkpoint(save)
    return watch.values


@pytest.mark.parametrize(
    ("exploration", "env", "env_kwargs", "expected"),
    [
        ("epsilon_greedy", Counter, {"length": 8, "terminate": False}, [0.9, 0.9, 0.9]),
        ("epsilon_greedy", Counter, {"length": 8}, [0.9, 0.9, 0]),  # 10, 18 and 26 terminations
        ("epsilon_greedy", Blinking, {"length": 8}, [0.9, 0.9, 0]),  # as many rewards
        ({"epsilon": 0.1}, Counter, {"length": 8}, [0, 0, 0]),
        ({"repeat": 0.5}, Counter, {"length": 8}, [0.5, 0.5, 0.5]),
    ],
)
def test_dqn_holds_its_actions_until_it_has_met_twenty_outcomes(exploration, env, env_kwargs, expected):
    assert repeats(rp.DQN(exploration=exploration), env, env_kwargs, 3) == expected


def test_rewards_count_in_groups_of_one_step():
    assert repeats(rp.DQN(), Blinking, {"length": 8}, 2, num_envs=64, rollout_steps=1, buffer_size=10**4)[-1] == 0


def test_the_outcomes_in_demonstrations_count_once():
    pytest.importorskip("pyarrow")
    rp.record("random", Counter, "demos", episodes=7, seed=0)
    policy = rp.DQN()
    assert repeats(policy, Counter, {"length": 8, "terminate": False}, 3, demonstrations="demos") == [0.9] * 3
    assert policy.counters.outcomes == 7


def test_dqn_does_not_postprocess_recorded_steps_in_every_iteration():
    assert not rp.DQN().has_own_postprocessing


@pytest.mark.parametrize(("stop", "expected"), [(1, [0.9, 0, 0]), (3, [0])])
def test_a_resumed_dqn_remembers_its_outcomes_and_a_loaded_one_holds_nothing(stop, expected, tmp_path):
    repeats(rp.DQN(), Counter, {"length": 8}, stop, save=tmp_path / "a.ckpt")
    assert repeats(rp.DQN(), Counter, {"length": 8}, 4, tmp_path / "a.ckpt") == expected
    assert rp.load(tmp_path / "a.ckpt").exploration.repeat.value == 0


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        (102_400, 204_800, LONG_PPO | {"lr": 0.995e-3, "entropy": 0.00995}),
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


def test_a_run_that_is_refused_leaves_the_constants():
    policy = rp.DQN()
    with pytest.raises(rp.ConfigError, match="warmup_steps"):
        settings(policy, 10**5, warmup_steps=10**5)
    assert (policy.exploration.repeat.value, policy.lr.value, policy.target_update_every) == (0, 5e-4, 250)


def test_after_a_long_run_a_lone_update_has_the_constant_rate():
    policy = rp.PPO()
    settings(policy, 10**5)
    policy.apply_gradients([weight * 0 for weight in policy.parameters()])
    assert policy.current_optimizers()[0].param_groups[0]["lr"] == 3e-4
