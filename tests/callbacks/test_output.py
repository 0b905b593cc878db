import re
import sys
from types import SimpleNamespace

import lightning as L
import pytest
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlpolicy as rp
from rlpolicy.callbacks.progress import RunProgress
from tests.toys import ROOT, SILENT, Counter, fit, scalars


@pytest.mark.slow
@pytest.mark.parametrize("plain", [False, True])
def test_the_event_file_holds_the_documented_metrics_against_environment_steps(plain):
    data = rp.RolloutDataModule(Counter, 2, 15, env_kwargs={"reward": 1000.0})
    if plain:
        trainer = L.Trainer(max_epochs=3, **SILENT | {"logger": TensorBoardLogger("logs", default_hp_metric=False)})
    else:
        trainer = rp.Trainer(90, accelerator="cpu")
    trainer.fit(rp.PPO(kl_coeff=0.1, critic_lr=1e-3), datamodule=data)
    logged = scalars(trainer.log_dir)
    documented = re.findall(
        r"`((?:episode|train|counters|time)/\w+)`", (ROOT / "docs/reference/metrics.md").read_text()
    )
    assert set(logged) == set(documented) - {"episode/learner_return_mean", "episode/success_rate"}  # other tasks'
    assert all([step for step, _ in points] == [30, 60, 90] for points in logged.values())
    assert logged["episode/return_mean"][-1] == (90, 3000)
    assert logged["episode/length_mean"][-1] == (90, 3)


def test_hyperparameters_are_in_the_event_file():
    trainer = fit(rp.PPO(gamma=0.5), "CartPole-v1", 1, {"logger": True})
    recorded = EventAccumulator(trainer.log_dir).Reload().PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert b"gamma" in recorded
    assert b"CartPole-v1" in recorded


def test_episode_figures_cover_the_last_hundred():
    class Rising(Counter):
        def step(self, action):
            self.reward += 1
            return super().step(action)

    options = {"num_envs": 1, "rollout_steps": 75, "env_kwargs": {"length": 1, "reward": 0}}
    metrics = fit(rp.PPO(), Rising, 2, **options).callback_metrics
    assert [metrics[f"episode/return_{name}"] for name in ("min", "mean", "max")] == [51, 100.5, 150]


def test_counters_stay_exact_past_float32():
    policy = rp.PPO()
    policy.counters.env_steps = 2**30 + 1
    assert fit(policy, Counter).callback_metrics["counters/env_steps_sampled"].item() == 2**30 + 33


def test_each_run_gets_its_own_folder():
    folders = [fit(rp.PPO(), Counter, 1, {"logger": on, "enable_checkpointing": True}).log_dir for on in (True, False)]
    assert [rp.load(folder).counters.env_steps for folder in folders] == [32, 32]
    assert [folder[-9:] for folder in folders] == ["version_0", "version_1"]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_one_bar_on_a_terminal_and_plain_lines_elsewhere(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    options = {"total_steps": 128, "enable_progress_bar": True, "callbacks": [RunProgress(line_seconds=0)]}
    fit(rp.PPO(), Counter, None, options)
    output = capsys.readouterr().out
    assert re.search(r"128/128 steps.+ steps/s.+00:00 left.+mean return 3.+length 3", output, re.DOTALL)
    assert ("\r" in output) == terminal
    assert output.count("\n") - output.count("\x1b[A") == (3 if terminal else 4)  # the first names the encoders


@pytest.mark.parametrize("slow", [1, 2, 3, 4])
def test_the_speed_and_the_time_left_forget_a_slow_start(slow, capsys, monkeypatch):
    policy = rp.PPO()

    def clock():  # an iteration of 32 steps takes two seconds, and one of them a hundred more
        iterations = policy.counters.steps // 32
        return 2 * iterations + 100 * (iterations >= slow)

    monkeypatch.setattr("rlpolicy.callbacks.progress.time", SimpleNamespace(monotonic=clock))
    options = {"total_steps": 320, "enable_progress_bar": True, "callbacks": [RunProgress(line_seconds=0)]}
    fit(policy, Counter, None, options)
    assert "256/320 steps | 16 steps/s | 00:04 left" in capsys.readouterr().out


@pytest.mark.parametrize("bar", [RunProgress, TQDMProgressBar])
def test_progress_metrics_are_shown_by_any_bar(bar, capsys, recwarn):
    names = ["train/lr", "counters/episodes", "eval/length_mean"]
    options = {"enable_progress_bar": True, "callbacks": [bar()], "progress_metrics": names}
    fit(rp.PPO(lr=0.25), Counter, 3, options | {"eval_every_steps": 64, "eval_episodes": 1})
    assert re.search(r"train/lr.0.25.+counters/episodes.32.+eval/length_mean.3", capsys.readouterr().out)
    assert not [warning for warning in recwarn if "progress_metrics" in str(warning.message)]


def test_a_progress_metric_that_never_appears_is_named_once_and_as_early_as_is_known():
    with pytest.warns(UserWarning, match="progress_metrics") as caught:
        fit(rp.PPO(), Counter, 3, {"progress_metrics": ["eval/kpi", "entropy"]})
    first, second = (str(one.message) for one in caught if "progress_metrics" in str(one.message))
    assert first.endswith("'entropy', which has not been logged yet. Did you mean 'train/entropy'?")
    assert "'eval/kpi', which was never logged. There are: counters/" in second
    with pytest.raises(rp.ConfigError, match="progress_metrics must be a list"):
        rp.Trainer(progress_metrics=[1])
