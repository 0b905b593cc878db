"""Callbacks that monitor a metric, such as `EarlyStopping`: whether it will be logged, and when they look at it."""
# mypy: disable-error-code="override"

import warnings
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import DeviceStatsMonitor, LambdaCallback, LearningRateMonitor

from rlpolicy.callbacks.lightning_internals import check_at_epoch_end
from rlpolicy.data.base import DataModule
from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.evaluation.evaluator import Evaluator
from rlpolicy.policy.policy import Policy

# The groups of metrics that an iteration logs, and the two counters that `ModelCheckpoint` adds by itself.
_OF_TRAINING = (
    *("train", "episode", "agents", "policies", "counters", "time", "data", "curriculum", "off_policy_estimation"),
    *("epoch", "step"),
)


class CheckMonitors(Callback):
    """Refuses a `monitor` that names nothing. `ModelCheckpoint` would only warn, and a pruner might never prune.

    A program's own classes may log anything, so with those it is left to Lightning to find a name missing.
    """

    def __init__(self) -> None:
        self._unseen: list[Any] = []

    def prepare(self, trainer: Trainer, policy: Policy, data: Any) -> None:
        """Refuse what is known to be wrong before training."""
        callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
        monitors = [callback for callback in callbacks if isinstance(getattr(callback, "monitor", None), str)]
        others = [*policy.modules(), data, *(callback for callback in callbacks if callback not in monitors)]
        may_log = any(map(_may_log, others))
        self._unseen = [] if may_log else [callback for callback in monitors if getattr(callback, "strict", True)]
        for callback in monitors if isinstance(data, DataModule) else ():
            if (advice := _why_missing(callback.monitor, callbacks, policy, data)) is None:
                continue
            if not may_log:
                raise ConfigError(f"{_title(callback)}, which this run does not log.{advice}")
            if callback.monitor.startswith("eval/"):
                warnings.warn(f"{_title(callback)}, which rlpolicy does not log in this run.{advice}", stacklevel=1)

    def setup(self, trainer: Trainer, policy: Policy, stage: str) -> None:
        """Where validation is rare, Lightning has all monitors wait for it. Those of training's metrics need not."""
        if getattr(trainer, "evaluation", None) is not None:
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if (name := getattr(callback, "monitor", None)) is None or _group(str(name)) in _OF_TRAINING:
                    check_at_epoch_end(callback)

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        """A group's names are known once it has been logged. Single agents and episode metrics may turn up later."""
        if not self._unseen:
            return
        logged = trainer.callback_metrics
        self._unseen = [callback for callback in self._unseen if callback.monitor not in logged]
        may_come = ["success_rate", "explained_variance", *trainer.datamodule.episode_metrics]  # type: ignore[attr-defined]
        for callback in self._unseen:
            group, _, name = callback.monitor.partition("/")
            known = [other for other in logged if _group(other) == group]
            if known and "/" not in name and name not in may_come:
                hint = did_you_mean(callback.monitor, known) or f" It logs {', '.join(known)}."
                raise ConfigError(f"{_title(callback)}, which this run does not log.{hint}")


def _why_missing(name: str, callbacks: list[Callback], policy: Policy, data: DataModule) -> str | None:
    """Advice, if rlpolicy is sure not to log this name."""
    group = _group(name)
    evaluator = next((callback for callback in callbacks if isinstance(callback, Evaluator)), None)
    evaluated = [f"eval/{metric}" for metric in (evaluator or Evaluator()).metric_names(policy, data)]
    if group == "eval" and evaluator is None:
        return " Set eval_every_steps."
    if group == "eval" and evaluator is not None and not evaluator.has_env(data):
        return " Set eval_env."
    if group == "val":
        return None if getattr(data, "validation_share", 0) else " val/ needs recorded data with a validation_share."
    if group == "episode" and data.kind == "offline":
        return " Recorded data plays no training episodes. Monitor val/loss or eval/return_mean."
    if name in evaluated or group in _OF_TRAINING:
        return None
    known = [*evaluated, "episode/return_mean", "train/loss", "val/loss"]
    return did_you_mean(name, known) or " Try eval/return_mean, episode/return_mean or train/loss."


def _may_log(owner: object) -> bool:
    """Whether this part of a run may log names that rlpolicy does not know."""
    if isinstance(owner, LambdaCallback | LearningRateMonitor | DeviceStatsMonitor):
        return True
    is_foreign = not type(owner).__module__.startswith(("rlpolicy.", "lightning."))
    return is_foreign and isinstance(owner, Policy | DataModule | Callback)


def _group(name: str) -> str:
    return name.partition("/")[0]


def _title(callback: Any) -> str:
    return f"{type(callback).__name__} monitors {callback.monitor!r}"
