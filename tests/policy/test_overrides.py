"""What users change from outside must take effect, or be refused."""

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import rlpolicy as rp
from tests.toys import SILENT, Counter, History, fit, scalars


class OwnOptimizer(rp.PPO):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr.value)


def test_a_second_fit_stretches_a_relative_schedule_to_its_own_end():
    policy, history = rp.PPO(lr=[[0, 0.004], ["100%", 0]]), History()
    fit(policy, Counter, 2)
    fit(policy, Counter, 2, {"callbacks": [history]})
    assert history.column("train/lr") == pytest.approx([0.002, 0.001])


def test_a_rate_set_from_outside_stays():
    def lower(trainer, policy):
        trainer.optimizers[0].param_groups[0]["lr"] = 0.125

    history = History()
    trainer = fit(rp.PPO(lr=0.5), Counter, 3, {"callbacks": [history, LambdaCallback(on_train_epoch_end=lower)]})
    assert history.column("train/lr") == [0.5, 0.125, 0.125]
    assert trainer.optimizers[0].param_groups[1]["lr"] == 0.5


def test_an_own_optimizer_obeys_the_kl_stop_and_a_new_rate_on_resume():
    trainer = fit(OwnOptimizer(lr=0.01, kl_stop=1e-8), "CartPole-v1", epochs=4)
    assert trainer.callback_metrics["train/updated_actor"] == 0.25
    trainer.save_checkpoint("a.ckpt")
    resumed = rp.Trainer(max_epochs=2, **SILENT)
    resumed.fit(OwnOptimizer(lr=0.125), rp.RolloutDataModule("CartPole-v1", 2, 16), ckpt_path="a.ckpt")
    assert resumed.callback_metrics["train/lr"] == 0.125


def test_metrics_are_logged_without_super_and_self_log_shares_their_axis():
    class Mine(rp.PPO):
        def configure_callbacks(self):
            return []

        def on_train_epoch_end(self):
            self.log("mine", 1.0)

    logged = scalars(fit(Mine(), Counter, 2, {"logger": True}).log_dir)
    assert [step for step, _ in logged["mine"]] == [step for step, _ in logged["train/loss"]] == [32, 64]


def test_a_checkpoint_that_could_not_be_loaded_is_not_written():
    class Keeps(L.Callback):
        best = np.float64(1.5)

        def state_dict(self):
            return {"best": self.best}

    keeps = Keeps()
    trainer = fit(rp.PPO(), Counter, 1, {"callbacks": [keeps]})
    trainer.save_checkpoint("a.ckpt")
    keeps.best = np.zeros(2)
    with pytest.raises(rp.CheckpointError, match=r"\['best'\] is a ndarray"):
        trainer.save_checkpoint("a.ckpt")
    assert rp.load("a.ckpt").counters.env_steps == 32


def test_a_network_that_build_would_replace_is_refused():
    policy = rp.PPO()
    policy.actor = torch.nn.Linear(1, 2)
    with pytest.raises(rp.ConfigError, match=r"Set it in build\(\)"):
        fit(policy, Counter)


def test_arguments_passed_on_by_position_are_saved():
    class Relay(rp.PPO):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    fit(Relay(0.5, 0.25), Counter).save_checkpoint("a.ckpt")
    assert (rp.load("a.ckpt").gamma, rp.load("a.ckpt").lambda_) == (0.5, 0.25)


@pytest.mark.parametrize("options", [{"num_envs": 2}, {"num_envs": 2, "vectorization": "native"}])
def test_reported_returns_are_from_beneath_reward_wrappers(options):
    home = "gymnasium.wrappers.vector" if "vectorization" in options else "gymnasium.wrappers"
    wrappers, policy = [{f"{home}.ClipReward": {"max_reward": 0.125}}], rp.PPO()
    trainer = fit(policy, "CartPole-v1", rollout_steps=100, wrappers=wrappers, **options)
    assert trainer.train_dataloader.iteration.samplers[""].storage["rewards"].max() == 0.125
    assert trainer.callback_metrics["episode/return_mean"] == trainer.callback_metrics["episode/length_mean"]
    result = rp.evaluate(
        policy, "CartPole-v1", 3, wrappers=wrappers, vectorization=options.get("vectorization", "sync")
    )
    assert result.returns == result.lengths


def test_a_normaliser_outside_the_policy_is_refused():
    with pytest.raises(rp.ConfigError, match="NormalizeObservation"):
        fit(rp.PPO(), Counter, wrappers=["NormalizeObservation"])


def greedy_outputs_after_fit(policy):
    fit(policy, "CartPole-v1", 2)
    return policy.compute_single_action(np.ones(4, np.float32), explore=False)[2]["action_dist_inputs"]


@pytest.mark.parametrize("memory", [None, "gru"])
@pytest.mark.parametrize("name", ["step", "sequence_length", "output_width", "_data", "_backend"])
def test_a_subclass_may_use_a_common_name_for_its_own_attribute(name, memory):
    outputs = []
    for attributes in ({}, {name: 7}):
        torch.manual_seed(0)
        policy = rp.PPO(memory=memory)
        for key, value in attributes.items():
            setattr(policy, key, value)
        outputs.append(greedy_outputs_after_fit(policy))
    np.testing.assert_array_equal(*outputs)
    assert getattr(policy, name) == 7


class EmbedsActions(rp.PPO):
    def build(self):
        super().build()
        self.action_features = torch.nn.Embedding(2, 3)  # as for an auxiliary loss


def test_a_users_action_features_are_not_an_input_without_use_prev_action():
    assert greedy_outputs_after_fit(EmbedsActions(memory="gru")).shape == (2,)


class WithoutActor(rp.PPO):
    def build(self):
        self.encoder, self.logits, self.critic = torch.nn.Identity(), torch.nn.Linear(4, 2), torch.nn.Linear(4, 1)

    def forward(self, obs, **context):
        return self.logits(obs)


def test_a_policy_that_overrides_forward_needs_no_actor():
    policy = WithoutActor()
    outputs = greedy_outputs_after_fit(policy)
    np.testing.assert_allclose(outputs, policy.logits(torch.ones(4)).detach(), atol=1e-6)
