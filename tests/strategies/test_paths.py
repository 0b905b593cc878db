"""The choice of a path, and falling back to a slower one."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint

import rlpolicy as rp
from tests.envs.crowds import Shifts
from tests.strategies.runs import assert_same_run, run
from tests.toys import SILENT, fit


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
def test_a_setting_that_a_graph_would_ignore_selects_the_stock_path(cls, options, reason):
    with pytest.raises(rp.ConfigError, match=reason):
        fit(cls(), "CartPole-v1", 2, {"strategy": "traced"} | options)
    trainer = fit(cls(), "CartPole-v1", 2, {"strategy": "auto"} | options)
    assert reason in trainer.strategy.reason
    assert trainer.global_step == {
        "max_steps": 3,
        "limit_train_batches": 2,
        "accumulate_grad_batches": 2,
    }.get(reason, 4)


@pytest.mark.parametrize(
    ("policies", "iterations", "strategy", "path"),
    [(5, 249, "auto", "stock"), (5, 250, "auto", "traced"), (4, 1, "auto", "traced"), (5, 1, "traced", "traced")],
)
def test_many_policies_are_traced_only_in_a_run_that_repays_it(policies, iterations, strategy, path):
    def stop(trainer, policy):
        raise LookupError(trainer.strategy.path)

    shifts = {f"p{index}": (0, 1) for index in range(policies)}
    policy = rp.MultiAgent({name: rp.PPO(hidden_sizes=[2]) for name in shifts})
    options = {"strategy": strategy, "callbacks": [LambdaCallback(on_train_epoch_start=stop)]}
    with pytest.raises(LookupError, match=path):
        fit(policy, Shifts, iterations, options, env_kwargs={"shifts": shifts})  # two updates in each


@pytest.mark.slow
def test_without_a_compiler_a_long_run_is_traced(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    trainer = fit(rp.PPO(), "CartPole-v1", 10**6, {"strategy": "auto", "callbacks": [stop]})
    assert (trainer.strategy.path, trainer.global_step) == ("traced", 2)
    assert "no C++ compiler" in trainer.strategy.reason
    with pytest.raises(rp.ConfigError, match=r"'fused' cannot be used: there is no C.. compiler"):
        fit(rp.PPO(), "CartPole-v1", 1, {"strategy": "fused"})


@pytest.mark.slow
def test_a_torch_whose_inductor_differs_leaves_the_run_traced(monkeypatch, capsys):
    monkeypatch.setattr("rlpolicy.strategies.paths.repays_compiling", lambda trainer: True)
    monkeypatch.setattr("rlpolicy.strategies.paths.missing_compiler_reason", lambda device: None)
    monkeypatch.delattr("torch._inductor.compile_fx.compile_fx_inner")
    auto = run(rp.PPO, "CartPole-v1", "auto")
    [line] = capsys.readouterr().out.splitlines()
    assert line.startswith(f"Traced path: torch {torch.__version__} could not compile the update")
    assert_same_run(auto, run(rp.PPO, "CartPole-v1", None))
    with pytest.raises(rp.ConfigError, match=r"'fused' cannot be used: torch .* could not compile"):
        run(rp.PPO, "CartPole-v1", "fused")


def test_with_torchs_tracer_turned_off_the_run_is_stock(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    auto = run(rp.PPO, "CartPole-v1", "auto")
    assert auto[1].strategy.reason == "torch's tracer is turned off"
    assert_same_run(auto, run(rp.PPO, "CartPole-v1", None))


@pytest.mark.slow
def test_the_first_iteration_of_auto_does_not_wait_for_the_compiler(long_run):
    built = []
    note = LambdaCallback(on_train_epoch_end=lambda *_: built.append(len(long_run)))
    assert run(rp.PPO, "CartPole-v1", "auto", 3, options={"callbacks": [note]})[1].strategy.path == "fused"
    assert built == [0, 1, 1]


@pytest.mark.parametrize(("total_steps", "path"), [(1000, "traced"), (10**8, "fused")])
@pytest.mark.slow
def test_auto_fuses_a_long_run_even_with_callbacks_that_watch_metrics(total_steps, path, unbuilt):
    best = ModelCheckpoint(monitor="episode/return_mean", mode="max")
    enough = EarlyStopping("counters/iterations", mode="max", stopping_threshold=1.5)
    options = {
        "strategy": "auto",
        "total_steps": total_steps,
        "max_time": "00:01:00:00",
        "enable_checkpointing": True,
    }
    trainer = fit(rp.PPO(), "CartPole-v1", None, options | {"callbacks": [best, enough]}, rollout_steps=64)
    assert trainer.strategy.path == path
    assert trainer.current_epoch == 2
    assert rp.load(best.best_model_path).counters.iterations in (1, 2)


@pytest.mark.slow
def test_a_plain_trainer_can_insist_on_the_traced_path():
    def train(policy):
        trainer = L.Trainer(strategy=rp.FusedStrategy(path="traced"), max_epochs=1, **SILENT)
        trainer.fit(policy, rp.RolloutDataModule("CartPole-v1", 2, 16, 8, 1))
        return trainer.strategy.path

    assert train(rp.PPO()) == "traced"
    with pytest.raises(rp.ConfigError, match=r"'traced' cannot be used: .*SGD"):
        train(Sgd())
    with pytest.raises(rp.ConfigError, match="path must be 'fused' or 'traced'"):
        rp.FusedStrategy(path="stock")
