"""The base of callbacks that measure a policy now and then."""

from typing import Any

import torch
from lightning.pytorch import Callback


class Periodic(Callback):
    """Calls `measure` whenever the steps pass a multiple of `every_steps`, and at the end."""

    every_steps: int
    _last_steps = 0

    def measure(self, trainer: Any, policy: Any) -> None:
        """Take one measurement."""
        raise NotImplementedError

    def on_train_start(self, trainer: Any, policy: Any) -> None:
        self._last_steps = policy.counters.steps

    def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
        steps, total_steps = policy.counters.steps, getattr(trainer, "total_steps", None)
        # After a signal there is no `on_train_end`, and a job that has its length is not run again.
        is_last = (total_steps is not None and steps >= total_steps) or trainer.current_epoch + 1 == trainer.max_epochs
        if is_last or steps // self.every_steps > self._last_steps // self.every_steps:
            self._measure_now(trainer, policy)

    def on_train_end(self, trainer: Any, policy: Any) -> None:
        if policy.counters.steps != self._last_steps:
            self._measure_now(trainer, policy)

    def _measure_now(self, trainer: Any, policy: Any) -> None:
        self._last_steps = policy.counters.steps
        self.measure(trainer, policy)

    def publish(self, trainer: Any, metrics: dict[str, float]) -> None:
        """Give a measurement to the other callbacks and to the loggers."""
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=self._last_steps)
