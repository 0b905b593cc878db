"""Keeping a run's `checkpoints/last.ckpt` up to date."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from rlpolicy.errors import RLPolicyError
from rlpolicy.ranks import from_all_ranks


class LastCheckpoint(Checkpoint):
    """Saves after the first iteration, then every so often, at the end, and on Ctrl-C or SIGTERM.

    The early save finds a folder or a policy that cannot be saved before hours are spent.

    Args:
        every_seconds: The time between checkpoints.
        every_steps: Also save whenever the environment steps pass a multiple of this.

    Attributes:
        last_model_path: The file, once this run has written it.
    """

    def __init__(self, every_seconds: float, every_steps: int | None) -> None:
        self.every_seconds = every_seconds
        self.every_steps = every_steps
        self.last_model_path = ""
        self._path = Path()
        self._saved: tuple[float, int] | None = None

    def setup(self, trainer: Trainer, policy: Any, stage: str) -> None:
        self._path, self._saved = Path(trainer.log_dir or "") / "checkpoints" / "last.ckpt", None

    def on_train_epoch_end(self, trainer: Trainer, policy: Any) -> None:
        due = self._saved is None or time.monotonic() - self._saved[0] >= self.every_seconds
        if self._saved is not None and self.every_steps:
            due = due or policy.counters.steps // self.every_steps > self._saved[1] // self.every_steps
        if from_all_ranks(due)[0]:  # clocks differ, and every rank must take part in a save
            self._save(trainer, policy)

    def on_train_end(self, trainer: Trainer, policy: Any) -> None:
        self._save(trainer, policy)

    def on_exception(self, trainer: Trainer, policy: Any, exception: BaseException) -> None:
        signalled = isinstance(exception, KeyboardInterrupt | SIGTERMException)
        if signalled and self._saved is not None and trainer.world_size == 1:
            with suppress(RLPolicyError):  # the previous checkpoint stays
                self._save(trainer, policy)

    def _save(self, trainer: Trainer, policy: Any) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(self._path, weights_only=False)
            self.last_model_path = str(self._path)
        self._saved = (time.monotonic(), policy.counters.steps)
