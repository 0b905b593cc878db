"""The fast paths against plain Lightning."""

import lightning as L
import pytest
import torch

import rlpolicy as rp
from rlpolicy.strategies import runner
from rlpolicy.strategies.fused import FusedDDPStrategy
from rlpolicy.strategies.torch_internals import has_compiler
from tests.strategies.runs import assert_same_run, run
from tests.toys import SILENT, fit

needs_compiler = pytest.mark.skipif(not has_compiler(), reason="the fused path needs a C++ compiler")
FAST_PATHS = ["traced", pytest.param("fused", marks=[needs_compiler, pytest.mark.slow])]


@pytest.mark.slow
@pytest.mark.parametrize("path", FAST_PATHS)
def test_discrete_ppo_equals_plain_lightning_and_its_checkpoints_move_between_paths(path, monkeypatch):
    graphs, compile_graph = [], runner.compile_graph
    monkeypatch.setattr(runner, "compile_graph", lambda *graph: graphs.append(compile_graph(*graph)) or graphs[-1])

    def make():
        return rp.PPO(lr=[[0, 3e-3], [600, 0]], entropy_coeff=[[0, 0.1], [300, 0]], kl_stop=0.002)

    fused, plain = (run(make, "CartPole-v1", strategy, vectorization="native") for strategy in (path, None))
    assert fused[1].strategy.path == path
    assert [graph.skips_wrappers for graph in graphs] == [True] * (path == "fused")
    assert_same_run(fused, plain)
    assert 0 < min(fused[2].column("train/updated_actor")) < 1

    fused[1].save_checkpoint("fused.ckpt")
    plain[1].save_checkpoint("plain.ckpt", weights_only=False)
    assert_same_run(run(make, "CartPole-v1", path, 6, "plain.ckpt"), run(make, "CartPole-v1", None, 6, "fused.ckpt"))


class Custom(rp.PPO):
    """A changed loss that reads `batch_idx`, with an unused parameter, a target network and AdamW."""

    def build(self):
        super().build()
        self.unused = torch.nn.Parameter(torch.ones(2))
        self.register_buffer("target", torch.zeros_like(self.critic[0].bias))

    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        penalty = rp.masked_mean((self(batch["obs"])[:, 0] - 1).square(), batch["valid"]) / (1 + batch_idx)
        self.log("penalty", penalty, on_epoch=True)
        return output | {"loss": output["loss"] + penalty, "penalty": penalty}

    def after_update(self):
        self.target.lerp_(self.critic[0].bias, 0.1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3, weight_decay=0.5, betas=(0.8, 0.9), eps=1e-5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


@pytest.mark.parametrize("path", FAST_PATHS)
@pytest.mark.slow
def test_a_subclass_with_a_changed_loss_is_fast_too(path):
    options = {"vf_clip_param": 0.1, "kl_coeff": 0.2, "kl_target": 0.01}
    sizes = {"rollout_steps": 200, "minibatch_size": 512}  # large enough for the other matrix products
    fused, plain = (run(lambda: Custom(**options), "Pendulum-v1", strategy, **sizes) for strategy in (path, None))
    assert fused[1].strategy.path == path
    assert_same_run(fused, plain)
    assert fused[2].column("train/penalty")[0] > 0.1
    assert fused[0].target.abs().max() > 0
    assert fused[0].unused.tolist() == [1, 1]


@pytest.mark.parametrize("strategy", ["traced", "stock"])
@pytest.mark.slow
def test_a_nan_loss_stops_the_run_and_spoils_no_weight(strategy):
    class Exploding(rp.PPO):
        def training_step(self, batch, batch_idx):
            output = super().training_step(batch, batch_idx)
            return output | {"loss": output["loss"] * (0.5 - self.entropy_coeff()).sqrt()}

    policy = Exploding(entropy_coeff=[[32, 0], [64, 1]])
    with pytest.raises(rp.NonFiniteError, match=r"iteration 3, at step 96, in: .*loss"):
        fit(policy, "CartPole-v1", 5, {"strategy": strategy, "enable_checkpointing": True})
    assert all(parameter.isfinite().all() for parameter in policy.parameters())
    assert rp.load("runs/version_0").counters.env_steps == 32


@pytest.mark.slow
def test_trees_with_several_draws_and_memory_are_traced():
    def make():
        return rp.PPO(actions_per_step=3, autoregressive_actions=True, memory="gru", max_seq_len=3, lr=0.001)

    assert_same_run(*(run(make, "rlpolicy/Harvest-v0", strategy, 2) for strategy in ("traced", None)))
    assert (
        run(lambda: rp.PPO(**make().hparams | {"lr": 0}), "rlpolicy/Harvest-v0", None, 1)[2].column("train/kl")[0]
        < 1e-10
    )


def test_the_ddp_strategy_keeps_the_settings_that_lightning_gave_its_own():
    options = SILENT | {"devices": 2, "num_nodes": 3, "sync_batchnorm": True, "precision": "64-true"}
    name = "ddp_spawn_find_unused_parameters_true"
    ours, theirs = (trainer(strategy=name, **options).strategy for trainer in (rp.Trainer, L.Trainer))
    assert type(ours) is FusedDDPStrategy
    assert ours.launcher._strategy is ours
    assert (ours.world_size, ours._start_method, ours._ddp_kwargs) == (6, "spawn", {"find_unused_parameters": True})
    for setting in vars(theirs).keys() - {"_launcher", "_checkpoint_io"}:  # rp.Trainer has its own of these
        assert type(vars(ours)[setting]) is type(vars(theirs)[setting]), setting
