"""Recording the steps that a run collects."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from rlpolicy.data.online import OnlineDataModule
from rlpolicy.errors import ConfigError, DataError, RLPolicyError
from rlpolicy.evaluation.recording import Recorder
from rlpolicy.evaluation.trajectories import TrajectoryBuilder

_PIECE_STEPS = 2048  # an episode may never end


class RecordSteps(Callback):
    """Writes every step of this rank's environments to `folder`, before each checkpoint and `every_seconds`."""

    def __init__(self, folder: str | Path, every_seconds: float) -> None:
        self.folder, self.every_seconds = Path(folder).expanduser().absolute(), every_seconds
        self._running: tuple[TrajectoryBuilder, Recorder] | None = None
        self._flushed = 0.0
        self._failure: DataError | None = None

    def prepare(self, data: Any, rank: int = 0) -> Recorder:
        """Refuse data that has no environment, or a folder that cannot be written."""
        if not isinstance(data, OnlineDataModule):
            raise ConfigError("record_dir records the steps of an environment, but this run takes none. Leave it out.")
        return Recorder(self.folder, data.recipe.name, f"rank{rank}-")

    def setup(self, trainer: Any, policy: Any, stage: str) -> None:
        if stage == "fit":
            recorder = self.prepare(trainer.datamodule, trainer.global_rank)
            self._running = TrajectoryBuilder(trainer.datamodule.envs, [recorder]), recorder
            trainer.datamodule.add_observer(self._running[0])
            self._flushed, self._failure = time.monotonic(), None

    def on_save_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        """A resumed run never takes the checkpoint's steps again, so they must be on the disk first."""
        if self._running is not None:
            tracker, recorder = self._running
            try:
                tracker.cut(0)
                recorder.flush()
            except DataError as error:  # the weights are saved all the same, and the run stops after that
                self._failure = error
            self._flushed = time.monotonic()

    def on_train_epoch_start(self, trainer: Any, policy: Any) -> None:
        if self._failure is not None:
            raise self._failure

    def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
        if self._running is not None:
            tracker, recorder = self._running
            tracker.cut(_PIECE_STEPS)
            if time.monotonic() - self._flushed >= self.every_seconds:
                recorder.flush()
                self._flushed = time.monotonic()

    def on_train_end(self, trainer: Any, policy: Any) -> None:
        running, self._running = self._running, None
        if running is not None:
            tracker, recorder = running
            try:
                tracker.stop()
            finally:
                recorder.flush()

    def on_exception(self, trainer: Any, policy: Any, exception: BaseException) -> None:
        with suppress(RLPolicyError):  # it must not hide the first error
            self.on_train_end(trainer, policy)
