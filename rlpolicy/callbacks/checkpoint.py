"""Keeping a run's `checkpoints/last.ckpt` up to date."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from rlpolicy.callbacks.signals import say
from rlpolicy.checkpoints.files import WriteError
from rlpolicy.errors import RLPolicyError
from rlpolicy.ranks import from_all_ranks

_PATIENCE_SECONDS = 3600.0


class LastCheckpoint(Checkpoint):
    """Saves after the first iteration, then every so often, at the end, and on Ctrl-C or SIGTERM.

    The early save finds a folder or a policy that cannot be saved before hours are spent. After it, the run
    outlasts a disk that refuses: space often comes back, and ending would lose the same steps for certain.

    Args:
        every_seconds: The time between checkpoints.
        every_steps: Also save whenever the environment steps pass a multiple of this.

    Attributes:
        last_model_path: The file, once this run has written it or goes on from it.
    """

    def __init__(self, every_seconds: float, every_steps: int | None) -> None:
        self.every_seconds = every_seconds
        self.every_steps = every_steps
        self.last_model_path = ""
        self._path = Path()
        self._tried: tuple[float, int] | None = None
        self._failing_since: float | None = None

    def setup(self, trainer: Trainer, policy: Any, stage: str) -> None:
        self._path = Path(trainer.log_dir or "") / "checkpoints" / "last.ckpt"
        self._tried = self._failing_since = None

    def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
        now, tried, signals = time.monotonic(), self._tried, trainer.stop_on_signal
        due = tried is None or now - tried[0] >= self.every_seconds or signals.stopping or signals.requeueing
        if tried is not None and self.every_steps:
            due = due or policy.counters.steps // self.every_steps > tried[1] // self.every_steps
        must = tried is None or (self._failing_since is not None and now - self._failing_since >= _PATIENCE_SECONDS)
        due, must = from_all_ranks((due, must))[0]  # clocks differ, and every rank must take part in a save
        try:
            if due:
                self._save(trainer, policy)
        except WriteError as error:
            if must:
                raise
            self._failing_since = self._failing_since or now
            if trainer.is_global_zero:
                say(f"{error} The previous one stays{'' if signals.stopping else ', and training goes on'}.")

    def on_train_end(self, trainer: Trainer, policy: Any) -> None:
        self._save(trainer, policy)

    def on_exception(self, trainer: Any, policy: Any, exception: BaseException) -> None:
        # Raised by the user's code or signal handler. After a signal of ours, the file is as it should be.
        is_foreign = isinstance(exception, KeyboardInterrupt) and trainer.stop_on_signal.received is None
        if is_foreign and self._tried is not None and trainer.world_size == 1:
            with suppress(RLPolicyError):  # the previous checkpoint stays
                self._save(trainer, policy)

    def _save(self, trainer: Trainer, policy: Any) -> None:
        try:
            if not trainer.fast_dev_run:  # type: ignore[attr-defined]
                trainer.save_checkpoint(self._path, weights_only=False)
                self.last_model_path, self._failing_since = str(self._path), None
        finally:
            self._tried = (time.monotonic(), policy.counters.steps)
