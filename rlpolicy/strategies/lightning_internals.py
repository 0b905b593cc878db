"""Every private call to Lightning that the fast path makes.

Most of them let one step of the training loop stand for all the updates of an iteration.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, Timer
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import Tensor

from rlpolicy.policy.logs import step_axis
from rlpolicy.strategies.update import LogCall, UpdateResults

# Settings that Lightning does not make public.


def detects_anomalies(trainer: Trainer) -> bool:
    """Whether the Trainer was given `detect_anomaly=True`."""
    return trainer._detect_anomaly


def saves_by_steps(callback: ModelCheckpoint) -> bool:
    """Whether the callback was given `every_n_train_steps`."""
    return bool(callback._every_n_train_steps)


def time_limit(trainer: Trainer) -> float:
    """The run's `max_time` in seconds, or infinity."""
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
    return min((timer._duration or math.inf for timer in timers), default=math.inf)


def constructor_arguments(strategy: Strategy) -> dict[str, Any]:
    """The arguments for another single-device or DDP strategy like one that Lightning has made from a name."""
    arguments = {
        "accelerator": strategy.accelerator,
        "checkpoint_io": strategy._checkpoint_io,
        "precision_plugin": strategy.precision_plugin,
    }
    if not isinstance(strategy, DDPStrategy):
        return arguments | {"device": strategy.root_device}
    return arguments | {
        "parallel_devices": strategy.parallel_devices,
        "cluster_environment": strategy.cluster_environment,
        "start_method": strategy._start_method,
        **strategy._ddp_kwargs,
    }


def finish_setup(strategy: DDPStrategy, like: DDPStrategy) -> None:
    """Give a new DDP strategy what the Trainer gave `like` after making it: nodes, `sync_batchnorm` and a launcher."""
    strategy.num_nodes = like.num_nodes
    strategy._layer_sync = like._layer_sync
    strategy._configure_launcher()


# The training loop.


def count_updates(trainer: Trainer, updates: int) -> None:
    """Move the loop's counters, so that its current step is the last of `updates` and ends the epoch."""
    loop, skipped = trainer.fit_loop.epoch_loop, updates - 1
    optimizer = loop.automatic_optimization.optim_progress.optimizer
    for progress in (loop.batch_progress, optimizer.step, optimizer.zero_grad):
        progress.total.increment_by(skipped)
        progress.current.increment_by(skipped)
    loop.batch_progress.is_last_batch = True
    trainer.optimizers[0]._opt_called = True  # type: ignore[attr-defined]  # learning-rate schedulers look for this


def write_logs(trainer: Trainer, results: Sequence[UpdateResults]) -> None:
    """Send loggers what the updates logged, at the steps at which the stock path would have.

    Call it as the loop's `training_step`, after `count_updates`. By then the loop has shown the first update to
    `LearningRateMonitor`, and afterwards it writes the logs of the last update itself.
    """
    monitors = [each for each in trainer.callbacks if isinstance(each, LearningRateMonitor)]  # type: ignore[attr-defined]
    if not monitors and not any(result.log_calls for result in results):
        return
    batches, every = trainer.fit_loop.epoch_loop.batch_progress.total, trainer.log_every_n_steps  # type: ignore[attr-defined]
    last = batches.ready - 1
    first = last + 1 - sum(len(result.rows) for result in results)
    step = first
    for result in results:
        start, end = step, step + len(result.rows)
        while step < end:
            # Jump to the next step at which loggers are written to, or to the last step of these results.
            due = min((step // every + 1) * every, end) - 1 if every else end - 1
            batches.ready = due + 1
            step_axis(trainer).move()
            if due != first:
                for monitor in monitors:
                    monitor.on_train_batch_start(trainer, trainer.lightning_module)
            _log_updates(trainer, result.log_calls, result.logged[step - start : due + 1 - start])
            if due != last:
                trainer._logger_connector.update_train_step_metrics()
            step = due + 1


def _log_updates(trainer: Trainer, calls: Sequence[LogCall], values: Tensor) -> None:
    """Leave Lightning's metrics as they would be after these calls in several updates, with `[update, call]` values.

    A step metric shows only its last value, and an epoch metric can take all earlier values as one. So each call is
    made at most twice, however many updates there are.
    """
    for (name, options), earlier in zip(calls, values[:-1].T, strict=True):
        if options.get("on_epoch") and len(earlier):
            reduce = options.get("reduce_fx", "mean")
            if isinstance(reduce, str):
                reduce = getattr(torch, reduce.lower().replace("avg", "mean"), torch.mean)
            _log(trainer, name, reduce(earlier), options, updates=len(earlier))
    for (name, options), value in zip(calls, values[-1], strict=True):
        _log(trainer, name, value, options, updates=1)


def _log(trainer: Trainer, name: str, value: Tensor, options: dict[str, Any], updates: int) -> None:
    """`self.log`, for some updates. Its checks cost as much as several updates, so a name goes through them once."""
    metrics, key = trainer._results, f"training_step.{name}"
    batch_size = (options.get("batch_size") or 1) * updates
    if metrics is not None and key in metrics:
        metrics.update_metrics(key, value, batch_size)
    else:  # a subclass's own `log` has run already, in the graph
        options = options | {"batch_size": batch_size}
        LightningModule.log(trainer.lightning_module, name, value, **options)


class FillProgressBar(Callback):
    """Lightning tells its progress bar only of an iteration's first update. This tells it of the last."""

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        last, bar = trainer.fit_loop.epoch_loop.batch_idx, trainer.progress_bar_callback
        if bar is not None and last != batch_idx:
            bar.on_train_batch_end(trainer, pl_module, outputs, batch, last)
