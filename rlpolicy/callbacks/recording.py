"""Recording the steps that a run collects."""

# mypy: disable-error-code=override

import time
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, Trainer

from rlpolicy.data.online import OnlineDataModule
from rlpolicy.errors import ConfigError, DataError, RLPolicyError
from rlpolicy.evaluation.recording import Recorder
from rlpolicy.evaluation.trajectories import TrajectoryBuilder
from rlpolicy.policy.policy import Policy
from rlpolicy.storage import PathOrUrl, as_path

_PIECE_STEPS = 2048  # a longer episode is written in pieces, because it may never end


class RecordSteps(Callback):
    """Writes every step of this rank's environments to `folder`, before each checkpoint and `every_seconds`."""

    def __init__(self, folder: PathOrUrl, every_seconds: float) -> None:
        self.folder, self.every_seconds = as_path(folder).absolute(), every_seconds
        self._running: tuple[TrajectoryBuilder, Recorder] | None = None
        self._flushed_at = 0.0
        self._failure: DataError | None = None

    def prepare(self, data: LightningDataModule | None) -> None:
        """Refuse data that has no environment, or a folder that cannot be written."""
        self._new_recorder(_online(data), rank=0)

    def _new_recorder(self, data: OnlineDataModule, rank: int) -> Recorder:
        return Recorder(self.folder, data.env_factory.name, f"rank{rank}-")

    def setup(self, trainer: Trainer, policy: Policy, stage: str) -> None:
        if stage == "fit":
            data = _online(getattr(trainer, "datamodule", None))
            recorder = self._new_recorder(data, trainer.global_rank)
            trajectories = TrajectoryBuilder(data.envs, [recorder])
            data.add_observer(trajectories)
            self._running = trajectories, recorder
            self._flushed_at, self._failure = time.monotonic(), None

    def on_save_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        """A resumed run never takes the checkpoint's steps again, so they must be on the disk first."""
        if self._running is not None:
            trajectories, recorder = self._running
            try:
                trajectories.cut(0)
                recorder.flush()
            except DataError as error:  # the weights are saved all the same, and the run stops after that
                self._failure = error
            self._flushed_at = time.monotonic()

    def on_train_epoch_start(self, trainer: Trainer, policy: Policy) -> None:
        if self._failure is not None:
            raise self._failure

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        if self._running is not None:
            trajectories, recorder = self._running
            trajectories.cut(_PIECE_STEPS)
            if time.monotonic() - self._flushed_at >= self.every_seconds:
                recorder.flush()
                self._flushed_at = time.monotonic()

    def on_train_end(self, trainer: Trainer, policy: Policy) -> None:
        if self._running is not None:  # the last checkpoint holds the rollout that is under way, so it is recorded too
            _online(getattr(trainer, "datamodule", None)).wait_for_runners()
        self._stop()

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            trajectories, recorder = running
            try:
                trajectories.stop()
            finally:
                recorder.flush()

    def on_exception(self, trainer: Trainer, policy: Policy, exception: BaseException) -> None:
        with suppress(RLPolicyError):  # it must not hide the first error
            self._stop()


def _online(data: LightningDataModule | None) -> OnlineDataModule:
    if not isinstance(data, OnlineDataModule):
        raise ConfigError("record_dir records the steps of an environment, but this run takes none. Leave it out.")
    return data
