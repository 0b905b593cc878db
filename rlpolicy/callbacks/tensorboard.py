"""The default logger, which writes TensorBoard's files to a new `version_N` folder."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.fabric.loggers.logger import rank_zero_experiment
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from rlpolicy.credentials import hidden
from rlpolicy.errors import ConfigError
from rlpolicy.storage import AnyPath, PathOrUrl, as_path


def claim_run_number(root: AnyPath) -> int:
    """Create the next `version_N` under `root`. Runs that start together never get the same one."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        suffixes = [path.name.removeprefix("version_") for path in root.glob("version_*")]
        for number in itertools.count(max((int(text) for text in suffixes if text.isdecimal()), default=-1) + 1):
            try:
                (root / f"version_{number}").mkdir()
                break
            except FileExistsError:
                continue
    except OSError as error:
        reason = error.strerror or error
        raise ConfigError(f"Cannot create a run folder in {root}: {reason}. Choose another default_root_dir.") from None
    return number


class RunLogger(TensorBoardLogger):
    """Lightning's TensorBoard logger, made fit for long runs that may be killed and resumed.

    An iteration's metrics are one event, which is far cheaper than one for each. It is on the disk before the
    iteration's checkpoint is. A full disk does not end the run: events wait in memory until there is room.
    """

    def __init__(self, root: PathOrUrl) -> None:
        super().__init__(str(root), name="", default_hp_metric=False)
        self._has_new_hparams = True

    def go_on_in(self, folder: AnyPath) -> None:
        """Write to this `root/version_N`, which an earlier process has begun."""
        self._version, self._experiment = int(folder.name.removeprefix("version_")), None

    def begin_new_run(self) -> None:
        """Leave the folder and its hyperparameters to the run that had them."""
        self._version, self._experiment, self.hparams = None, None, {}

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        """A `SummaryWriter`."""
        if self._experiment is None:
            from rlpolicy.callbacks.events import DirectSummaryWriter  # slow to import

            self._experiment = DirectSummaryWriter(self.log_dir)
        return self._experiment

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if not all(isinstance(value, int | float) for value in metrics.values()):
            super().log_metrics(metrics, step)
            return
        summary = Summary()
        for name, value in metrics.items():
            summary.value.add(tag=name, simple_value=value)
        self._write(Event(summary=summary), step)

    @rank_zero_only
    def log_hyperparams(self, params: Any, metrics: Any = None, step: int | None = None) -> None:
        # Lightning writes hyperparameters to the event file only together with a made-up first metric.
        from torch.utils.tensorboard.summary import hparams  # slow to import

        super().log_hyperparams(hidden(params), metrics, step)
        self._has_new_hparams = True
        if not metrics:
            flat = {k: v if isinstance(v, bool | int | float | str) else str(v) for k, v in self.hparams.items()}
            for summary in hparams(flat, {"episode/return_mean": None}):
                self._write(Event(summary=summary), None)

    @rank_zero_only
    def save(self) -> None:
        """Write hparams.yaml. It is called in each iteration, so it must not ask a remote store each time."""
        if self._has_new_hparams:
            self._has_new_hparams = False
            with suppress(Exception):  # a store's errors have any class, and the checkpoints report them
                super().save()

    def flush(self) -> None:
        """Write the events that are waiting."""
        if self._experiment is not None:
            self._experiment.flush()

    def _write(self, event: Event, step: int | None) -> None:
        self.experiment._get_file_writer().add_event(event, step)

    def _get_next_version(self) -> int:
        if getattr(rank_zero_only, "rank", 0) != 0:
            return 0  # other ranks write nothing, and learn the folder from `trainer.log_dir`
        return claim_run_number(as_path(self.root_dir))
