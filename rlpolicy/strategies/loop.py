"""Letting one step of Lightning's training loop stand for all the updates of an iteration.

Every private call to that loop is here.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import LearningRateMonitor
from torch import Tensor

from rlpolicy.strategies.runner import Outcome
from rlpolicy.strategies.step_log import log_updates


def count_updates(trainer: Any, updates: int) -> None:
    """Move the loop's counters, so that its current step is the last of `updates` and ends the epoch."""
    loop, others = trainer.fit_loop.epoch_loop, updates - 1
    optimizer = loop.automatic_optimization.optim_progress.optimizer
    for progress in (loop.batch_progress, optimizer.step, optimizer.zero_grad):
        progress.total.increment_by(others)
        progress.current.increment_by(others)
    loop.batch_progress.is_last_batch = True
    loop._batches_that_stepped += others
    trainer.optimizers[0]._opt_called = True  # learning-rate schedulers look for this


def write_logs(trainer: Any, outcomes: Sequence[Outcome]) -> None:
    """Log what the updates would have, at the steps at which they would have. Call it as the loop's `training_step`.

    The loop has shown `LearningRateMonitor` the first update, and goes on to write the logs of the last.
    """
    monitors = [callback for callback in trainer.callbacks if isinstance(callback, LearningRateMonitor)]
    if not monitors and not any(outcome.log_calls for outcome in outcomes):
        return
    loop, policy, every = trainer.fit_loop.epoch_loop, trainer.lightning_module, trainer.log_every_n_steps
    last = loop._batches_that_stepped
    step = first = last + 1 - sum(len(outcome.rows) for outcome in outcomes)
    for outcome in outcomes:
        start, end = step, step + len(outcome.rows)
        while step < end:
            due = min(step + -(step + 1) % every if every else end, end - 1)
            loop._batches_that_stepped = due
            for monitor in monitors if due != first else ():
                monitor.on_train_batch_start(trainer, policy)
            log_updates(partial(_log, trainer), outcome.log_calls, outcome.logged[step - start : due + 1 - start])
            if due != last:
                trainer._logger_connector.update_train_step_metrics()
            step = due + 1


def _log(trainer: Any, name: str, value: Tensor, batch_size: int, **options: Any) -> None:
    """`self.log`. Its checks cost as much as several updates, so a name goes through them once."""
    results, key = trainer._results, f"training_step.{name}"
    if key in results:
        results.update_metrics(key, value, batch_size)
    else:  # a subclass's own `log` has run already, in the graph
        LightningModule.log(trainer.lightning_module, name, value, batch_size=batch_size, **options)


class FillProgressBar(Callback):
    """Lightning tells its progress bar of the step by which an iteration began. This tells it of the last."""

    def on_train_batch_end(self, trainer: Any, policy: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        last, bar = trainer.fit_loop.epoch_loop.batch_idx, trainer.progress_bar_callback
        if bar is not None and last != batch_idx:
            bar.on_train_batch_end(trainer, policy, outputs, batch, last)
