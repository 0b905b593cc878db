"""The folder that a run writes to: choosing it, locking it, and keeping other runs' files safe."""
# mypy: disable-error-code="override"

import os
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from rlpolicy.callbacks.tensorboard import RunLogger, claim_run_number
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import section_of
from rlpolicy.checkpoints.outputs import locked, read_run_record, update_run_record
from rlpolicy.errors import CheckpointError, ConfigError, shown_path
from rlpolicy.policy.policy import Policy
from rlpolicy.ranks import from_all_ranks
from rlpolicy.storage import (
    AnyPath,
    as_path,
    as_public_path,
    check_writable,
    is_file,
    is_same_file,
    is_url,
    modified_at,
)

_PATIENCE_SECONDS = 10.0  # for the job's earlier process, which may still be on its way out


def means_last(ckpt_path: Any) -> bool:
    """Whether `ckpt_path` is the word "last", and not a file or a run's folder of that name."""
    names = ("last", "last/last.ckpt", "last/checkpoints/last.ckpt")
    return ckpt_path == "last" and not any(map(os.path.isfile, names))


def last_checkpoints(roots: Iterable[AnyPath]) -> list[AnyPath]:
    """The `last.ckpt` of each run whose folder is one of `roots` or directly in one, newest first."""
    found = {file for root in roots for runs in ("", "*/") for file in root.glob(f"{runs}checkpoints/last.ckpt")}
    # A store's clock may count whole seconds. Then version_10 is newer than version_9.
    return sorted(filter(is_file, found), key=lambda file: (modified_at(file), len(str(file)), str(file)), reverse=True)


def record_in(folder: AnyPath) -> dict[str, Any]:
    """The folder's `run.json`. It holds no results, so a damaged one counts as none."""
    try:
        return read_run_record(folder)
    except ValueError:
        return {}


class RunFolder(Callback):
    """Knows the run's folder, and locks it while the run lives.

    Args:
        saves: Whether the run keeps `last.ckpt`. Only then is the folder locked.

    Attributes:
        current: The folder of this Trainer's latest fit, or the one that the next will go on in.
        has_record: Whether a fit is under way that has a `run.json`. One with neither checkpoints nor logs has none.
    """

    def __init__(self, saves: bool) -> None:
        self.current: AnyPath | None = None
        self._saves = saves
        self._cwd = Path.cwd()  # an environment may change the current folder
        self._folder_without_logger: AnyPath | None = None
        self._lock = ExitStack()
        self._job_hashes: dict[str, str] = {}
        self._must_be_unique = self.has_record = False

    def begin_fit(self, job_hashes: dict[str, str], must_be_unique: bool) -> None:
        """Note which job the folder is for, and whether to refuse it while another process is running that job."""
        self._cwd, self._job_hashes, self._must_be_unique = Path.cwd(), job_hashes, must_be_unique

    def path(self, trainer: Trainer) -> str | None:
        """The logger's folder, or a `version_N` if no logger has one and checkpoints need one."""
        folder = getattr(trainer.logger, "log_dir", None)
        if folder is None and trainer.checkpoint_callbacks and trainer.is_global_zero:
            root = as_path(trainer.default_root_dir)
            self._folder_without_logger = self._folder_without_logger or root / f"version_{claim_run_number(root)}"
            return str(self._folder_without_logger)
        return None if folder is None else str(self._cwd / as_path(folder))

    def roots(self, trainer: Trainer) -> set[AnyPath]:
        """The folders in which this Trainer's settings may have put runs before."""
        root, logger = as_path(trainer.default_root_dir), trainer.logger
        loggers_root = self._cwd / as_path(getattr(logger, "root_dir", None) or root)
        roots = {root, loggers_root, self._fixed_folder(trainer) or self.current or root}
        if sub_dir := getattr(logger, "sub_dir", None):
            roots |= {run / sub_dir for run in loggers_root.glob("*")}
        return roots

    def go_on_in(self, trainer: Trainer, folder: AnyPath) -> None:
        """Write to the folder of an earlier run, if it is one of this Trainer's `version_N`."""
        if trainer.is_global_zero:
            _refuse_if_locked(folder, _PATIENCE_SECONDS)
        if folder.parent == as_path(trainer.default_root_dir) and re.fullmatch(r"version_(0|[1-9][0-9]*)", folder.name):
            self._folder_without_logger = self.current = folder
            if isinstance(trainer.logger, RunLogger):
                trainer.logger.go_on_in(folder)

    def leave_other_run(self, trainer: Trainer, policy: Policy, ckpt_path: str | None, continues: bool) -> bool:
        """Move to a new folder if the present one has a checkpoint that this run does not go on from.

        Args:
            trainer: The Trainer.
            policy: With the weights and counters that it will begin with.
            ckpt_path: The checkpoint that is resumed.
            continues: Whether this fit trains the policy of the previous one further.

        Returns:
            Whether the run has moved.
        """
        fixed = self._fixed_folder(trainer)
        if (folder := fixed or self.current) is None or not trainer.checkpoint_callbacks:
            return False
        candidates = (folder / "checkpoints" / name for name in ("last.ckpt", "best.ckpt"))
        if (file := next(filter(is_file, candidates), None)) is None or (continues and folder == self.current):
            return False
        if (ckpt_path is not None and is_same_file(file, ckpt_path)) or _is_checkpoint_of(file, policy):
            return False
        # A used ModelCheckpoint keeps its folder, and would delete the other run's files.
        if fixed or any(getattr(callback, "best_model_path", "") for callback in trainer.checkpoint_callbacks):
            raise ConfigError(
                f"This run would overwrite {shown_path(file)}, which is another's. Use a new Trainer, with new "
                "callbacks and a logger that has a folder of its own; or to go on from that file, give it as ckpt_path."
            )
        self._folder_without_logger = self.current = None
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.begin_new_run()
        return True

    def refuse_running_job(self, trainer: Trainer, wait: bool = True) -> None:
        """Stop if another process is running this job, whether or not it has a checkpoint yet."""
        folders = {folder for root in self.roots(trainer) for folder in (root, *root.glob("*/"))}
        for folder in folders - {self.current}:
            if not isinstance(theirs := record_in(folder).get("job"), dict):
                continue
            shared = self._job_hashes.keys() & theirs.keys()  # as in `Job.difference`
            if shared and all(self._job_hashes[name] == theirs[name] for name in shared):
                _refuse_if_locked(folder, _PATIENCE_SECONDS if wait else 0.0)

    def check_urls(self, trainer: Trainer) -> None:
        """Stop unless each URL that a logger or a checkpoint callback writes to can be written."""
        folders = [logger.save_dir for logger in trainer.loggers]
        folders += [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
        for url in {str(folder) for folder in folders if is_url(folder)}:
            check_writable(as_public_path(url))

    def refuse_relative_loggers(self, trainer: Trainer) -> None:
        """Call this once the environments are built. A user's logger resolves its folder at each write."""
        if Path.cwd() == self._cwd:
            return
        for logger in trainer.loggers:
            folder = str(getattr(logger, "save_dir", None) or self._cwd)
            if not is_url(folder) and not os.path.isabs(folder):
                raise ConfigError(
                    f"The environment changes the current folder, and would take {type(logger).__name__}'s files "
                    f"with it. Give the logger an absolute folder, such as {self._cwd / folder}."
                )

    def update_record(self, **fields: Any) -> None:
        """Set fields of the run's `run.json`, if it has one."""
        if self.has_record and self.current is not None:
            update_run_record(self.current, **fields)

    def setup(self, trainer: Trainer, policy: Policy, stage: str) -> None:
        if stage != "fit":
            return
        folder = self.current = as_path(str(trainer.log_dir))
        if not trainer.is_global_zero or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if self._saves:
            # Runs that start together take turns here, so the second of two submissions finds the first.
            with locked(folder.parent, _PATIENCE_SECONDS):
                if self._lock.enter_context(locked(folder, 1.0)) is False:
                    raise ConfigError(f"Another run is writing to {shown_path(folder)}. Give this one its own folder.")
                if self._must_be_unique:
                    self.refuse_running_job(trainer, wait=False)
                update_run_record(folder, job=self._job_hashes)
        self.has_record = self._saves or bool(getattr(trainer.logger, "log_dir", None))

    def on_fit_start(self, trainer: Trainer, policy: Policy) -> None:
        self.has_record = from_all_ranks(self.has_record)[0]  # an error may leave only one rank able to record it

    def on_save_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        if isinstance(trainer.logger, RunLogger):  # a resumed run does not log these steps again
            trainer.logger.flush()

    def teardown(self, trainer: Trainer, policy: Policy, stage: str) -> None:
        self.has_record = False
        self._lock.close()

    def on_exception(self, trainer: Trainer, policy: Policy, exception: BaseException) -> None:
        self.teardown(trainer, policy, "fit")

    def _fixed_folder(self, trainer: Trainer) -> AnyPath | None:
        """The folder of a user's logger, which the run cannot change."""
        folder = None if isinstance(trainer.logger, RunLogger) else getattr(trainer.logger, "log_dir", None)
        return None if folder is None else self._cwd / as_path(folder)


def _is_checkpoint_of(file: AnyPath, policy: Policy) -> bool:
    """Whether the file has this policy's iterations and weights."""
    try:
        checkpoint = read_checkpoint(file, mmap=True)
        if section_of(checkpoint)["counters"]["iterations"] != policy.counters.iterations:
            return False
    except CheckpointError:
        return False
    saved = checkpoint["state_dict"]
    return all(name in saved and torch.equal(saved[name], own.cpu()) for name, own in policy.named_parameters())


def _refuse_if_locked(folder: AnyPath, wait_seconds: float) -> None:
    with locked(folder, wait_seconds) as is_ours:
        if is_ours is False:
            raise ConfigError(
                f"The same job is still running in {shown_path(folder)}. Stop it first, or give this one another "
                "seed or default_root_dir."
            )
