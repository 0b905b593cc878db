"""What Lightning's users do every day keeps the fast path, and means what it does in Lightning."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, LearningRateMonitor, TQDMProgressBar
from lightning.pytorch.loggers import Logger

import rlpolicy as rp
from tests.games import Nim
from tests.strategies.runs import assert_same_run, run
from tests.toys import fit, python

pytestmark = pytest.mark.slow


class Lines(Logger):
    name, version = "lines", 0

    def __init__(self):
        super().__init__()
        self.lines = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.lines += [(step, name, float(value)) for name, value in metrics.items() if not name.startswith("time/")]


def assert_same_lines(first, second):
    first, second = (sorted(logger.lines, key=lambda line: line[1]) for logger in (first, second))
    assert [line[:2] for line in first] == [line[:2] for line in second]
    assert [line[2] for line in first] == pytest.approx([line[2] for line in second], rel=1e-3, abs=1e-5)


class Logs(rp.PPO):
    def training_step(self, batch, batch_idx):
        output, index = super().training_step(batch, batch_idx), batch_idx * 1.0
        self.log("index", index, True)
        self.log("both", output["vf_loss"], on_epoch=True, batch_size=32)
        self.log_dict({"number": 2, "entropy": output["entropy"][None]}, logger=False)
        for name, how in {"mean": "mean", "sum": "sum", "largest": torch.max, "least": "min"}.items():
            self.log(name, index, on_step=False, on_epoch=True, reduce_fx=how, batch_size=32)
        for value, weight in ((index, 1), (10.0, 3)):
            self.log("twice", value, on_epoch=True, batch_size=weight)
        return output


@pytest.mark.parametrize("every", [1, 4, 50])
def test_logs_and_learning_rates_reach_a_logger_as_under_plain_lightning(every):
    runs = [
        run(
            lambda: Logs(lr=[[0, 0.01], [300, 0]]),
            "CartPole-v1",
            strategy,
            options={"logger": Lines(), "log_every_n_steps": every, "callbacks": [LearningRateMonitor()]},
        )
        for strategy in ("auto", None)
    ]
    trainer = runs[0][1]
    assert trainer.strategy.path == "traced"
    assert_same_run(*runs)
    assert_same_lines(trainer.logger, runs[1][1].logger)
    # Four iterations of six updates.
    written = [(step, value) for step, name, value in trainer.logger.lines if name == "index"]
    assert written == [(75 * (update // 6 + 1), update % 6) for update in range(every - 1, 24, every)]
    found = {name: float(trainer.callback_metrics[name]) for name in ("mean", "sum", "largest", "least", "twice_epoch")}
    assert found == {"mean": 2.5, "sum": 15, "largest": 5, "least": 0, "twice_epoch": (2.5 + 3 * 10) / 4}
    assert trainer.progress_bar_metrics == {"index": 5}


def test_the_policies_of_a_multi_agent_log_too():
    loggers = [Lines(), Lines()]
    for strategy, logger in zip(("traced", "stock"), loggers, strict=True):
        torch.manual_seed(0)
        team = rp.MultiAgent({name: Logs(hidden_sizes=[4]) for name in ("first", "second")})
        fit(team, Nim, 2, {"strategy": strategy, "logger": logger, "log_every_n_steps": 3}, minibatch_size=16)
    assert any(name == "both_step" for _, name, _ in loggers[0].lines)
    assert_same_lines(*loggers)


def test_a_subclass_that_renames_what_it_logs_does_so_once():
    class Prefixed(Logs):
        def log(self, name, *args, **kwargs):
            super().log(f"mine/{name}", *args, **kwargs)

    assert run(Prefixed, "CartPole-v1", "traced", 1)[1].callback_metrics["mine/index"] == 5


def test_prog_bar_shows_in_the_runs_own_progress(capsys):
    run(Logs, "CartPole-v1", "auto", 1, options={"enable_progress_bar": True})
    assert "| index 5" in capsys.readouterr().out


def test_lightnings_bar_fills_and_shows_what_is_logged(capsys):
    bar, ends = TQDMProgressBar(refresh_rate=4), []
    note = LambdaCallback(on_train_epoch_end=lambda *_: ends.append(bar.train_progress_bar.n))
    trainer = run(Logs, "CartPole-v1", "auto", 2, options={"enable_progress_bar": True, "callbacks": [bar, note]})[1]
    assert (trainer.strategy.path, ends) == ("traced", [6, 6])
    assert "index=5" in capsys.readouterr().out


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradient_clip_val_clips_as_on_the_stock_path(algorithm):
    options = {"gradient_clip_val": 0.7 if algorithm == "norm" else 0.01, "gradient_clip_algorithm": algorithm}

    def make():
        return rp.PPO(lr=0.01, kl_stop=0.002)  # a group that stands still adds nothing to the norm

    auto, plain = (run(make, "CartPole-v1", strategy, options=options) for strategy in ("auto", None))
    assert auto[1].strategy.path == "traced"
    assert 0 < min(auto[2].column("train/updated_actor")) < 1
    assert_same_run(auto, plain)


class Slope(rp.PPO):
    """Its gradient has the norm 30 for the actor, and 40 for the critic."""

    def training_step(self, batch, batch_idx):
        return 30 * self.actor[0].bias[0] + 40 * self.critic[0].bias[0]


@pytest.mark.parametrize("strategy", ["stock", "traced"])
@pytest.mark.parametrize(
    ("own", "of_trainer", "wanted"),
    [({}, None, [0.5, 0.5]), ({}, 10, [6, 8]), ({}, 100, [30, 40]), ({"grad_clip": 2}, 10, [2, 2])],
)
def test_gradient_clip_val_replaces_the_default_grad_clip_and_no_other(strategy, own, of_trainer, wanted):
    policy = Slope(**own)
    trainer = fit(policy, "CartPole-v1", 1, {"strategy": strategy, "gradient_clip_val": of_trainer}, epochs=1)
    means = [trainer.optimizers[0].state[part[0].bias]["exp_avg"][0].item() for part in (policy.actor, policy.critic)]
    assert means == pytest.approx([0.1 * gradient for gradient in wanted], rel=1e-5)  # 1 − β₁, after one step


def test_a_plain_trainer_takes_the_strategy_as_an_object():
    trainer = L.Trainer(strategy=rp.FusedStrategy(insist=False), max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Logs(), rp.RolloutDataModule("CartPole-v1", 2, 16, 8, 1))
    assert (trainer.strategy.path, trainer.global_step, trainer.callback_metrics["index"]) == ("traced", 4, 3)


def test_a_callback_finds_the_last_gradients_at_an_epochs_end():
    found = []
    note = LambdaCallback(
        on_train_epoch_end=lambda _, policy: found.append([p.grad.clone() for p in policy.parameters()])
    )
    for strategy in ("traced", None):
        run(rp.PPO, "CartPole-v1", strategy, 2, options={"callbacks": [note]})
    torch.testing.assert_close(found[:2], found[2:])


def test_a_traced_run_leaves_torchs_distributions_validating():
    script = """
import torch, rlpolicy as rp
from tests.toys import fit

class Sampling(rp.PPO):
    def training_step(self, batch, batch_idx):
        return torch.distributions.Normal(self(batch["obs"]), 1.0).log_prob(torch.ones(())).mean()

fit(Sampling(), "CartPole-v1", 2, {"strategy": "traced"})
torch.distributions.Normal(0.0, -1.0)
"""
    assert "ValueError: Expected parameter scale" in python("-c", script).stderr
