"""Each test that compiles costs many seconds, so each checks several things."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

import rlpolicy as rp
from rlpolicy.strategies import compiled
from rlpolicy.strategies.inductor import has_compiler
from tests.toys import SILENT, History, assert_same_state, fit

pytestmark = pytest.mark.skipif(not has_compiler(), reason="the fused path needs a C++ compiler")


def run(make_policy, env, strategy, iterations=4, ckpt_path=None, **data):
    torch.manual_seed(0)
    policy, history = make_policy(), History()
    options = SILENT | {"max_epochs": iterations, "callbacks": [history]}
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


def test_discrete_ppo_equals_plain_lightning_and_its_checkpoints_move_between_paths(monkeypatch):
    graphs, compile_graph = [], compiled.compile_graph
    monkeypatch.setattr(compiled, "compile_graph", lambda *graph: graphs.append(compile_graph(*graph)) or graphs[-1])

    def make():
        return rp.PPO(lr=[[0, 3e-3], [600, 0]], entropy_coeff=[[0, 0.1], [300, 0]], kl_stop=0.002)

    fused, plain = (run(make, "CartPole-v1", strategy, vectorization="native") for strategy in ("fused", None))
    assert fused[1].strategy.fused
    assert [graph.is_direct for graph in graphs] == [True]
    assert_same_run(fused, plain)
    assert 0 < min(fused[2].column("train/updated_actor")) < 1

    fused[1].save_checkpoint("fused.ckpt")
    plain[1].save_checkpoint("plain.ckpt", weights_only=False)
    assert_same_run(run(make, "CartPole-v1", "fused", 6, "plain.ckpt"), run(make, "CartPole-v1", None, 6, "fused.ckpt"))


class Custom(rp.PPO):
    """A changed loss that reads `batch_idx`, with an unused parameter, a target network and AdamW."""

    def build(self):
        super().build()
        self.unused = torch.nn.Parameter(torch.ones(2))
        self.register_buffer("target", torch.zeros_like(self.critic[0].bias))

    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        penalty = rp.masked_mean((self(batch["obs"])[:, 0] - 1).square(), batch["valid"]) / (1 + batch_idx)
        return output | {"loss": output["loss"] + penalty, "penalty": penalty}

    def after_update(self):
        self.target.lerp_(self.critic[0].bias, 0.1)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3, weight_decay=0.5, betas=(0.8, 0.9), eps=1e-5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def test_a_subclass_with_a_changed_loss_is_fused_too():
    options = {"vf_clip_param": 0.1, "kl_coeff": 0.2, "kl_target": 0.01}
    sizes = {"rollout_steps": 200, "minibatch_size": 512}  # large enough for the other matrix products
    fused, plain = (run(lambda: Custom(**options), "Pendulum-v1", strategy, **sizes) for strategy in ("fused", None))
    assert fused[1].strategy.fused
    assert_same_run(fused, plain)
    assert fused[2].column("train/penalty")[0] > 0.1
    assert fused[0].target.abs().max() > 0
    assert fused[0].unused.tolist() == [1, 1]


@pytest.mark.parametrize("strategy", ["fused", "stock"])
def test_a_nan_loss_stops_the_run_and_spoils_no_weight(strategy, traced_only):
    class Exploding(rp.PPO):
        def training_step(self, batch, batch_idx):
            output = super().training_step(batch, batch_idx)
            return output | {"loss": output["loss"] * (0.5 - self.entropy_coeff()).sqrt()}

    policy = Exploding(entropy_coeff=[[32, 0], [64, 1]])
    with pytest.raises(rp.NonFiniteError, match=r"iteration 3, at step 96, in: .*loss"):
        fit(policy, "CartPole-v1", 5, {"strategy": strategy, "enable_checkpointing": True})
    assert all(parameter.isfinite().all() for parameter in policy.parameters())
    assert rp.load("runs/version_0").counters.env_steps == 32


class Logs(rp.PPO):
    def training_step(self, batch, batch_idx):
        self.log("mine", 1.0)
        return super().training_step(batch, batch_idx)


class ReadsTheStep(rp.PPO):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] * (1 + self.global_step)


class Counts(rp.PPO):
    calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return super().training_step(batch, batch_idx)["loss"] * self.calls


class Branches(rp.PPO):
    def training_step(self, batch, batch_idx):
        output = super().training_step(batch, batch_idx)
        return output if output["kl"].item() < 1 else output["vf_loss"]


class Drifts(rp.PPO):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] + self.counters.iterations * self.actor[0].bias.sum()


@pytest.mark.parametrize(
    ("cls", "reason"),
    [
        (Logs, "self.log"),
        (ReadsTheStep, "Trainer"),
        (Counts, "Python object"),
        (Branches, "one graph"),
    ],
)
def test_a_step_that_cannot_fuse_says_so_once_and_gives_the_stock_result(cls, reason, traced_only, monkeypatch, capsys):
    monkeypatch.setattr("rlpolicy.strategies.fused.repays_compiling", lambda trainer: True)
    auto = run(cls, "CartPole-v1", "auto", 5)
    [line] = capsys.readouterr().out.splitlines()
    assert reason in line
    assert not auto[1].strategy.fused
    assert_same_run(auto, run(cls, "CartPole-v1", None, 5))


@pytest.mark.parametrize(
    ("fault", "named"),
    [(lambda batch: batch["obs"] * torch.ones(1001), "RuntimeError.*1001"), (lambda batch: batch.typo, "typo")],
)
def test_an_error_that_tracing_meets_is_named(fault, named, traced_only):
    class Faulty(rp.PPO):
        def training_step(self, batch, batch_idx):
            return fault(batch) if torch.compiler.is_compiling() else super().training_step(batch, batch_idx)

    with pytest.raises(rp.ConfigError, match=f"one graph: .*{named}"):
        run(Faulty, "CartPole-v1", "fused", 1)


def test_compiling_again_and_again_is_an_error_that_names_the_cause(traced_only):
    with pytest.raises(rp.ConfigError, match=r"max_retraces=1 .*counters\.iterations"):
        run(lambda: Drifts(max_retraces=1), "CartPole-v1", "fused", 3)
    assert_same_run(*(run(lambda: Drifts(max_retraces=None), "CartPole-v1", path, 3) for path in ("fused", None)))


def test_trees_with_several_draws_and_memory_fuse(traced_only):
    def make():
        return rp.PPO(actions_per_step=3, autoregressive_actions=True, memory="gru", max_seq_len=3, lr=0.001)

    assert_same_run(*(run(make, "rlpolicy/Harvest-v0", strategy, 2) for strategy in ("fused", None)))
    assert (
        run(lambda: rp.PPO(**make().hparams | {"lr": 0}), "rlpolicy/Harvest-v0", None, 1)[2].column("train/kl")[0]
        < 1e-10
    )


class Sgd(rp.PPO):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Hooked(rp.PPO):
    def on_after_backward(self):
        pass


@pytest.mark.parametrize(
    ("cls", "options", "reason"),
    [
        (Sgd, {}, "SGD"),
        (Hooked, {}, "Hooked.on_after_backward"),
        (rp.PPO, {"accumulate_grad_batches": 2}, "accumulate_grad_batches"),
        (rp.PPO, {"gradient_clip_val": 1}, "gradient_clip_val"),
        (rp.PPO, {"max_steps": 3}, "max_steps"),
        (rp.PPO, {"limit_train_batches": 1}, "limit_train_batches"),
        (rp.PPO, {"precision": "bf16-mixed"}, "precision"),
        (rp.PPO, {"precision": "64-true"}, "precision"),
        (rp.PPO, {"callbacks": [LambdaCallback(on_train_batch_end=lambda *_: None)]}, "on_train_batch_end"),
        (
            rp.PPO,
            {"callbacks": [ModelCheckpoint(every_n_train_steps=1)], "enable_checkpointing": True},
            "ModelCheckpoint",
        ),
    ],
)
def test_a_setting_that_fusing_would_ignore_selects_the_stock_path(cls, options, reason, monkeypatch):
    with pytest.raises(rp.ConfigError, match=reason):
        fit(cls(), "CartPole-v1", 2, {"strategy": "fused"} | options)
    monkeypatch.setattr("rlpolicy.strategies.fused.repays_compiling", lambda trainer: True)
    trainer = fit(cls(), "CartPole-v1", 2, {"strategy": "auto"} | options)
    assert reason in trainer.strategy.reason
    assert trainer.global_step == {
        "max_steps": 3,
        "limit_train_batches": 2,
        "accumulate_grad_batches": 2,
    }.get(reason, 4)


def test_without_a_compiler_the_run_goes_on(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    trainer = fit(rp.PPO(), "CartPole-v1", 10**6, {"strategy": "auto", "callbacks": [stop]})
    assert "no C++ compiler" in trainer.strategy.reason
    assert trainer.global_step == 2


@pytest.mark.parametrize(("total_steps", "fused"), [(1000, False), (10**7, True)])
def test_auto_fuses_a_long_run_even_with_callbacks_that_watch_metrics(total_steps, fused, traced_only):
    best = ModelCheckpoint(monitor="episode/return_mean", mode="max")
    enough = EarlyStopping("counters/iterations", mode="max", stopping_threshold=1.5)
    options = {
        "strategy": "auto",
        "total_steps": total_steps,
        "max_time": "00:01:00:00",
        "enable_checkpointing": True,
    }
    trainer = fit(rp.PPO(), "CartPole-v1", None, options | {"callbacks": [best, enough]}, rollout_steps=64)
    assert trainer.strategy.fused == fused
    assert trainer.current_epoch == 2
    assert rp.load(best.best_model_path).counters.iterations in (1, 2)
