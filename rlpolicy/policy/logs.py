"""How values reach the loggers: against the policy's steps, from any hook, and under any Trainer.

This is private to Lightning, so check it at each upgrade.
"""

import math
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.connectors.logger_connector.fx_validator import _FxValidator
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from torchmetrics import Metric

from rlpolicy.credentials import hidden

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy
    from rlpolicy.policy.statistics import Counters

_ITERATION_HOOK = "on_train_epoch_end"  # what is logged while collecting is averaged with what this hook logs


class StepAxis(_LoggerConnector):
    """Lightning's link to the loggers, with `Counters.steps` as the axis.

    Lightning and its monitors log against the loop's `_batches_that_stepped`, so that is where the steps are put.
    `log_every_n_steps` still counts updates.
    """

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._iteration_start: tuple[int, int] | None = None  # the steps and the batches before this iteration

    @property
    def _batches(self) -> int:
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.ready

    @property
    def _counters(self) -> "Counters | None":
        return getattr(self.trainer.lightning_module, "counters", None)  # the Trainer may go on to another module

    @property
    def should_update_logs(self) -> bool:
        trainer: Any = self.trainer
        if not (trainer.training and trainer.log_every_n_steps):
            return super().should_update_logs
        updates = math.ceil(self._batches / trainer.accumulate_grad_batches)
        return updates % trainer.log_every_n_steps == 0 or trainer.should_stop

    def begin_iteration(self, steps: int) -> None:
        """An iteration begins after so many steps."""
        self._iteration_start = steps, self._batches
        self.move()

    def on_batch_start(self, batch: Any, dataloader_idx: int | None = None) -> None:
        super().on_batch_start(batch, dataloader_idx)
        self.move()

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        self.move()
        super().log_metrics(metrics, step if self._counters is None else None)  # validation would count its batches

    def should_reset_tensors(self, fx: str) -> bool:
        return fx != _ITERATION_HOOK and super().should_reset_tensors(fx)  # the epoch's end resets those

    def reset_results(self) -> None:
        super().reset_results()
        if not (self.trainer.state.fn == "fit" and self.trainer.validating):  # the iteration may go on afterwards
            self._iteration_start = None

    def move(self) -> int | None:
        """Bring the axis up to date, and return its step."""
        if (counters := self._counters) is None:
            return None
        steps = counters.steps
        # A replay run counts its steps at the iteration's end. Until then, only this rank's are known.
        if (uncounted := getattr(self.trainer.datamodule, "uncounted", None)) is not None:  # type: ignore[attr-defined]
            steps += uncounted.env_steps
        if counters.offline and self._iteration_start is not None:  # the counters take in updates only at its end
            before, batches = self._iteration_start
            steps = max(steps, before + (self._batches - batches) // self.trainer.accumulate_grad_batches)
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = steps
        return steps


def step_axis(trainer: Trainer) -> StepAxis:
    """The Trainer's `StepAxis`, which it gets at the first call."""
    if not isinstance(trainer._logger_connector, StepAxis):
        trainer._logger_connector = StepAxis(trainer)
    return trainer._logger_connector


def publish(trainer: Trainer, metrics: Mapping[str, float], to_loggers: bool = True) -> None:
    """Give numbers to `trainer.callback_metrics` and the loggers at once. It is exact, and cheaper than `self.log`."""
    values = torch.tensor(list(metrics.values()), dtype=torch.float64).unbind()
    trainer.callback_metrics.update(zip(metrics, values, strict=True))
    for logger in trainer.loggers if to_loggers else ():
        logger.log_metrics(dict(metrics), step=step_axis(trainer).move())
        logger.save()


def log_from_any_hook(policy: "Policy", name: str, value: Any, **options: Any) -> None:
    """`LightningModule.log`, also where Lightning refuses it. A `MultiAgent` logs for its members."""
    trainer = policy._trainer
    if trainer is None or trainer.barebones:
        return LightningModule.log(policy, name, value, **options)
    if trainer.state.stage is None:
        return warnings.warn(f"self.log({name!r}) does nothing here, because no Trainer is running.", stacklevel=3)
    module = trainer.lightning_module
    hook = module._current_fx_name
    if hook is None:  # between Lightning's hooks, where the DataModule collects and postprocesses
        options |= {"on_step": False, "on_epoch": True, "batch_size": options.get("batch_size") or 1}
    elif _FxValidator.functions.get(hook) is None:  # no loop will reduce it, as in on_train_end
        number = float(value.compute() if isinstance(value, Metric) else value)
        return publish(trainer, {name: number}, options.get("logger") is not False and not trainer.sanity_checking)
    module._current_fx_name = hook or _ITERATION_HOOK
    try:
        LightningModule.log(module, name, value, **options)
    finally:
        module._current_fx_name = hook


def leave_hook(policy: "Policy") -> None:
    """Take the rest of Lightning's current hook for collecting. Lightning forgets this when the hook returns."""
    policy._current_fx_name = None


def seed_of(trainer: Trainer) -> int | None:
    """The seed that the program has set, if any."""
    # A script may seed each rank's torch differently. Unseeded, torch draws 64 bits.
    text = os.environ.get("PL_GLOBAL_SEED", "") if trainer.strategy.launcher else str(torch.initial_seed())
    return int(text) if text.isdecimal() and int(text) < 2**32 else None


def prepare_logging(policy: "Policy") -> None:
    """Set the axis, and add to the hyperparameters what tells runs apart. Credentials among them are hidden."""
    trainer: Any = policy.trainer
    step_axis(trainer)
    run: dict[str, Any] = {"algorithm": type(policy).__name__, "seed": seed_of(trainer)}
    if hasattr(trainer, "total_steps"):  # a plain Trainer has none
        run["total_steps"] = trainer.total_steps
    taken = {*policy.hparams, *getattr(trainer.datamodule, "hparams", ())}
    policy._hparams_initial.update(hidden(dict(policy._hparams_initial)))
    policy._hparams_initial.update({name: value for name, value in run.items() if name not in taken})
