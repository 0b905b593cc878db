"""Carrying a logger's run over a resume. Loggers have no public way to do that, so check this at each upgrade."""
# mypy: disable-error-code="override"

import csv
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.fabric.utilities.logger import _flatten_dict
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from rlpolicy.callbacks.run_folder import RunFolder, last_checkpoints
from rlpolicy.callbacks.tensorboard import RunLogger, claim_run_number
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import KEY, section_of
from rlpolicy.errors import CheckpointError
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import Counters
from rlpolicy.storage import as_path

_RUNS_KEY = "logger_runs"
_MLFLOW_PARAMETER_LENGTH = 250  # MLFlowLogger cuts off the rest

FolderLogger = CSVLogger | TensorBoardLogger


class LoggerRuns(Callback):
    """Logs the hyperparameters, and has a resumed run go on under each logger's id or in its folder.

    Args:
        logs_hyperparameters: Lightning's `enable_autolog_hparams`. Its own way fails when MLflow resumes a run.
    """

    def __init__(self, logs_hyperparameters: bool) -> None:
        self._unnumbered: list[Logger] = []
        self._logs_hyperparameters = logs_hyperparameters
        self._runs: dict[str, dict[str, Any]] = {}

    def begin_fit(self, trainer: Trainer) -> None:
        """Note which of the user's loggers have no folder yet, before anything asks them for one."""
        users = [own for own in trainer.loggers if isinstance(own, FolderLogger) and not isinstance(own, RunLogger)]
        self._unnumbered = [own for own in users if own._version is None]

    def go_on(self, trainer: Trainer, policy: Policy, path: str | None, in_place: bool, folder: RunFolder) -> None:
        """Give the loggers the runs that they had, unless the user has given them others. They must not have begun.

        Args:
            trainer: The Trainer.
            policy: With the counters that it begins with.
            path: The checkpoint that is resumed, if any.
            in_place: Whether the run goes on in its old folders.
            folder: Knows where other runs are.
        """
        if not (trainer.is_global_zero and trainer.loggers):
            return
        saved, counters = {} if path is None else _runs_in(read_checkpoint(path, mmap=True)), policy.counters
        for name, logger in _by_name(trainer.loggers).items():
            run = saved.get(name)
            if logger in self._unnumbered:
                if not (run and in_place and _takes_folder(logger, run, counters)):
                    logger._version = claim_run_number(as_path(logger.root_dir))  # another run may be starting too
            elif run and _awaits_id(logger):
                others = last_checkpoints({*folder.roots(trainer), as_path(str(path)).parent.parent})
                if any(_is_ahead(file, name, run, counters.steps) for file in others):
                    trainer.print(f"{name} begins a new run, because its run has gone past this checkpoint.")
                else:
                    _take_id(logger, str(run["id"]))
            if isinstance(logger, CSVLogger) and logger._experiment is None:  # its own writer would delete the file
                logger._experiment = AppendingWriter.if_reached(logger.log_dir, counters)
                if logger._experiment is None and logger in self._unnumbered:  # at a URL, it would warn of the claim
                    logger._experiment = AppendingWriter(logger.log_dir)

    def keep_tables(self, trainer: Trainer) -> None:
        """Before a validation or a test: a `CSVLogger` that was given a run's folder would delete that run's file."""
        for logger in trainer.loggers if trainer.is_global_zero else ():
            if isinstance(logger, CSVLogger) and logger._version is not None and logger._experiment is None:
                logger._experiment = AppendingWriter.if_reached(logger.log_dir, None)

    def on_fit_start(self, trainer: Trainer, policy: Policy) -> None:
        if trainer.is_global_zero:
            self._runs = {
                name: {"id": logger.version, "folder": logger.log_dir and str(logger.log_dir)}
                for name, logger in _by_name(trainer.loggers).items()
                if isinstance(logger.version, str | int)
            }
        self._log_hyperparameters(trainer, policy)

    def on_validation_start(self, trainer: Trainer, policy: Policy) -> None:
        if not self._runs and trainer.state.fn != "fit":  # those of a fit stay, whatever data it is tested on
            self._log_hyperparameters(trainer, policy)

    def on_test_start(self, trainer: Trainer, policy: Policy) -> None:
        self.on_validation_start(trainer, policy)

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        if trainer.is_global_zero and policy.counters.steps:
            for logger in trainer.loggers:
                _forget_after(logger, policy.counters.steps)

    def on_save_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})[_RUNS_KEY] = self._runs

    def _log_hyperparameters(self, trainer: Trainer, policy: Policy) -> None:
        if not (self._logs_hyperparameters and trainer.is_global_zero and trainer.loggers):
            return
        parts = [own for own in (policy, trainer.datamodule) if own is not None and own._log_hyperparams]  # type: ignore[attr-defined]
        values = {name: value for own in parts for name, value in own.hparams_initial.items() if name != "_class_path"}
        for logger in trainer.loggers:
            logger.log_hyperparams(_tag_changes(logger, values) if isinstance(logger, MLFlowLogger) else dict(values))
            logger.log_graph(policy)
            logger.save()


class AppendingWriter(ExperimentWriter):
    """A `CSVLogger`'s writer that adds to the file in its folder."""

    @classmethod
    def if_reached(cls, folder: str, counters: Counters | None) -> "AppendingWriter | None":
        """A writer, if the folder's file has the iteration that these counters have reached; without them, any row."""
        if not get_filesystem(folder).isdir(folder):  # a writer would create it
            return None
        writer, reached = cls(folder), counters and (str(counters.steps), str(counters.iterations))
        with suppress(OSError, UnicodeError, csv.Error), writer._open(writer.metrics_file_path, "r") as file:
            rows = csv.DictReader(file)
            if any(reached in (None, (row.get("step"), row.get("counters/iterations"))) for row in rows):
                writer.metrics_keys = list(rows.fieldnames or ())
                return writer
        return None

    def forget_after(self, step: int) -> None:
        """Drop the rows after this step, and one that was cut short."""
        if not self.metrics_keys:  # there is no file yet
            return
        path, column = self.metrics_file_path, self.metrics_keys.index("step")
        with self._open(path, "r") as old, self._open(f"{path}.tmp", "w") as new:
            new.write(next(old))
            for line in old:
                if line.endswith("\n") and len(row := line.split(",")) > column and float(row[column]) <= step:
                    new.write(line)
        self._fs.mv(f"{path}.tmp", path)

    def _open(self, path: str, mode: str) -> Any:
        return self._fs.open(path, mode, newline="")

    def _check_log_dir_exists(self) -> None:
        """The parent's deletes the file."""


def _by_name(loggers: Sequence[Logger]) -> dict[str, Any]:
    """By class name, with a number for a second one of a class."""
    names = [type(logger).__name__ for logger in loggers]
    repeats = [names[:place].count(name) for place, name in enumerate(names)]
    return {f"{name} {n + 1}" if n else name: own for name, n, own in zip(names, repeats, loggers, strict=True)}


def _runs_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    runs = section_of(checkpoint).get(_RUNS_KEY)
    given = runs.items() if isinstance(runs, dict) else ()
    return {name: run for name, run in given if isinstance(run, dict) and isinstance(run.get("id"), str | int)}


def _is_ahead(file: Any, name: str, run: dict[str, Any], steps: int) -> bool:
    """Whether the checkpoint is of this logger's run, and has more steps."""
    try:
        checkpoint = read_checkpoint(file, mmap=True)
        return _runs_in(checkpoint).get(name) == run and Counters(**section_of(checkpoint)["counters"]).steps > steps
    except CheckpointError:
        return False


def _takes_folder(logger: FolderLogger, run: dict[str, Any], counters: Counters) -> bool:
    """Give the logger its old version. Returns whether that leads to the folder in which it was."""
    if not isinstance(run["id"], int):
        return False
    logger._version = run["id"]
    if logger.log_dir != run.get("folder") or not logger._fs.isdir(logger.log_dir):
        return False
    return not isinstance(logger, CSVLogger) or AppendingWriter.if_reached(logger.log_dir, counters) is not None


def _awaits_id(logger: Logger) -> bool:
    """Whether it is a tracker that has neither begun a run nor been told which to go on with."""
    if isinstance(logger, WandbLogger):
        return logger.version is None and "WANDB_RUN_ID" not in os.environ
    return isinstance(logger, MLFlowLogger) and logger._run_id is None


def _take_id(logger: WandbLogger | MLFlowLogger, run_id: str) -> None:
    if isinstance(logger, WandbLogger):
        logger._id = logger._wandb_init["id"] = run_id
        return
    from mlflow.exceptions import MlflowException

    client = logger._mlflow_client
    with suppress(MlflowException):  # this store does not have the run
        run = client.get_run(run_id).info
        if run.lifecycle_stage == "active" and client.get_experiment(run.experiment_id).name == logger._experiment_name:
            client.update_run(run_id, status="RUNNING")
            logger._run_id = run_id


def _tag_changes(logger: MLFlowLogger, values: dict[str, Any]) -> dict[str, Any]:
    """MLflow refuses to change a parameter, so a new value becomes a tag. Returns the values that the run lacks."""
    flat, logged = _flatten_dict(values), logger.experiment.get_run(logger.run_id).data
    for name in flat.keys() & logged.params.keys():
        if (text := str(flat[name])[:_MLFLOW_PARAMETER_LENGTH]) != logged.tags.get(name, logged.params[name]):
            logger.experiment.set_tag(logger.run_id, name, text)
    return {name: value for name, value in flat.items() if name not in logged.params}


def _forget_after(logger: Logger, step: int) -> None:
    """Drop what an earlier process logged here after its checkpoint."""
    if isinstance(logger, TensorBoardLogger):
        for _ in range(2):  # SummaryWriter's purge_step writes one mark, which one reader takes for the run's start
            mark = Event(session_log=SessionLog(status=SessionLog.START))
            logger.experiment._get_file_writer().add_event(mark, step + 1)
    elif isinstance(logger, CSVLogger) and isinstance(logger.experiment, AppendingWriter):
        logger.experiment.forget_after(step)
