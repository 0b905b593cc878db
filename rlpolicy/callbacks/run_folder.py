"""The folder of a run: a new one, or with `ckpt_path="last"` the one that the same job has left."""

import os
import re
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import Callback, EarlyStopping

from rlpolicy.callbacks.job_settings import job_of
from rlpolicy.callbacks.signals import say
from rlpolicy.callbacks.tensorboard import RunLogger, claim_run_number
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import section_of
from rlpolicy.checkpoints.job_file import JobFile
from rlpolicy.checkpoints.jobs import INSIDE, Job, job_in, last_checkpoints, newest_of
from rlpolicy.checkpoints.outputs import locked
from rlpolicy.errors import CheckpointError, ConfigError, shown_path
from rlpolicy.ranks import from_all_ranks

_PATIENCE_SECONDS = 10.0  # for the job's earlier process, which may still be on its way out
# Settings that say where a run began. One that is resumed by its path has them in another form, or not at all.
_BEGINNINGS = ("model.policies", f"{INSIDE}model.policies", "first weights")
# A script may fit the same settings several times over, and each fit is then a run of its own.
_RUNS_OF_THIS_PROCESS: set[str | None] = set()


def means_last(ckpt_path: Any) -> bool:
    """Whether this is the word, and not a file or a run's folder of that name."""
    names = ("last", "last/last.ckpt", "last/checkpoints/last.ckpt")
    return ckpt_path == "last" and not any(map(os.path.isfile, names))


class RunFolder(Callback):
    """Finds the folder, holds it while the run lives, and says in each checkpoint which job it belongs to.

    Attributes:
        seed_is_drawn: The command line has drawn the seed, so it does not tell jobs apart.
        chosen: What "last" means, where the command line describes no job and has taken its settings from this.
        repeated_error: The error that the job has met twice at one step, so that it must not play the same again.
    """

    def __init__(self) -> None:
        self.seed_is_drawn = False
        self.chosen: Path | None = None
        self.repeated_error: str | None = None
        self.job, self._file = Job(), JobFile()
        self._home = Path.cwd()  # an environment may change the current folder
        self._unlogged: Path | None = None
        self._held = ExitStack()
        self._policy: Callable[[], Any] = type(None)
        self._used: Path | None = None
        self._is_last = self._is_holding = self._is_same_policy = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_policy": type(None)}

    def path(self, trainer: Any) -> str | None:
        """The logger's folder, or a `version_N` if no logger has one and checkpoints need one."""
        folder = getattr(trainer.logger, "log_dir", None)
        if folder is None and trainer.checkpoint_callbacks and trainer.is_global_zero:
            root = Path(trainer.default_root_dir)
            self._unlogged = self._unlogged or root / f"version_{claim_run_number(root)}"
            return str(self._unlogged)
        return folder if folder is None or "://" in str(folder) else str(self._home / folder)

    def _target(self, trainer: Any) -> Path | None:
        """Where the run would write, unless that is a new folder."""
        own = None if isinstance(trainer.logger, RunLogger) else getattr(trainer.logger, "log_dir", None)
        return self._used if own is None else self._home / own

    def describe_job(self, trainer: Any, policy: Any, data: Any, init_from: str | Path | None) -> None:
        """Call this first in each `fit`."""
        job = job_of(trainer, policy, data, init_from, self.seed_is_drawn)
        # For a Trainer that has run before, "last" is its own checkpoint, unless that is of another job.
        if self._policy() is not policy and replace(job, seed=self.job.seed, drawn=self.job.drawn).difference(self.job):
            trainer.last_checkpoint.last_model_path = ""
        self._is_same_policy = self._policy() is policy
        if self._is_same_policy:
            job.run = self.job.run
        self.job, self._file, self._policy = job, JobFile(job.hashes()), weakref.ref(policy)
        self._home, self._is_last, self.repeated_error = Path.cwd(), False, None

    def _runs(self, trainer: Any) -> set[Path]:
        """The folders that are runs of this Trainer's kind, or hold them."""
        root, logger = Path(trainer.default_root_dir), trainer.logger
        roots = {root, self._home / (getattr(logger, "root_dir", None) or root), self._target(trainer) or root}
        if sub_dir := getattr(logger, "sub_dir", None):
            roots |= {run / sub_dir for run in (self._home / logger.root_dir).glob("*")}
        return roots

    def find_last(self, trainer: Any) -> Path | None:
        """This job's newest checkpoint, whose folder the run then takes; or none. It says which."""
        self._is_last = True
        if own := trainer.last_checkpoint.last_model_path:
            return Path(own)
        if trainer.is_global_zero:
            self._refuse_twin(trainer, _PATIENCE_SECONDS)
        file, reason = (self.chosen, "") if self.chosen else newest_of(self.job, last_checkpoints(self._runs(trainer)))
        if file is None:
            root = shown_path(trainer.default_root_dir)
            trainer.print(f"Starting afresh: {root} has no checkpoint of this job. {reason}".strip())
            return None
        if reason:
            trainer.print(reason)
        return self._go_on_in(trainer, file.absolute())

    def find_requeued(self, trainer: Any) -> Path | None:
        """The newest checkpoint of this job from before SLURM queued it again. Lightning would take any job's."""
        requeue_files = sorted(Path(trainer.default_root_dir).glob("hpc_ckpt_*.ckpt"), key=os.path.getmtime)
        if self.job.slurm_job is None or self._used:
            return None
        requeue_files = [file for file in reversed(requeue_files) if self._is_of_this_slurm_job(file)]
        if not (requeue_files or "SLURM_RESTART_COUNT" in os.environ):
            return None
        files = filter(self._is_of_this_slurm_job, last_checkpoints(self._runs(trainer)))
        file = newest_of(self.job, [*files, *requeue_files])[0]
        return file if file is None or file in requeue_files else self._go_on_in(trainer, file)

    def _is_of_this_slurm_job(self, file: Path) -> bool:
        with suppress(CheckpointError):
            saved = job_in(read_checkpoint(file, mmap=True))
            return (
                saved is not None and saved.slurm_job == self.job.slurm_job and saved.run not in _RUNS_OF_THIS_PROCESS
            )
        return False

    def _go_on_in(self, trainer: Any, file: Path) -> Path:
        folder = file.parents[1]
        if trainer.is_global_zero:
            _refuse_if_held(folder, _PATIENCE_SECONDS)
        if folder.parent == Path(trainer.default_root_dir) and re.fullmatch(r"version_(0|[1-9][0-9]*)", folder.name):
            self._unlogged = self._used = folder
            if isinstance(trainer.logger, RunLogger):
                trainer.logger.go_on_in(folder)
        return file

    def _refuse_twin(self, trainer: Any, seconds: float) -> None:
        """Stop if another process is running this job, whether or not it has a checkpoint yet."""
        for folder in {run for root in self._runs(trainer) for run in (root, *root.glob("*/"))} - {self._used}:
            if JobFile.read(folder).is_same_job(self._file):
                _refuse_if_held(folder, seconds)

    def spare_other_runs(self, trainer: Any, policy: Any, ckpt_path: str | None, is_continued: bool) -> None:
        """Leave a folder whose checkpoint this run does not go on from. The policy must be as it will begin."""
        _RUNS_OF_THIS_PROCESS.add(self.job.run)
        if (folder := self._target(trainer)) is None or not trainer.checkpoint_callbacks:
            return
        files = [file for name in ("last", "best") if (file := folder / "checkpoints" / f"{name}.ckpt").is_file()]
        if not files or (is_continued and self._is_same_policy and folder == self._used):
            return
        if (ckpt_path is not None and files[0].samefile(ckpt_path)) or _holds(files[0], policy):
            return
        is_fixed = not isinstance(trainer.logger, RunLogger) and getattr(trainer.logger, "log_dir", None) is not None
        # A used ModelCheckpoint keeps its folder, and would delete the other run's files.
        if is_fixed or any(getattr(callback, "best_model_path", "") for callback in trainer.checkpoint_callbacks):
            raise ConfigError(
                f"This run would overwrite {shown_path(files[0])}, which is another's. Use a new Trainer, with new "
                "callbacks and a logger that has a folder of its own; or to go on from that file, give it as ckpt_path."
            )
        self._unlogged = self._used = None
        trainer.last_checkpoint.last_model_path = ""
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.begin_new_run()

    def refuse_moved_loggers(self, trainer: Any) -> None:
        """Call this once the environments are built. A logger of the user's resolves its folder at each write."""
        for logger in trainer.loggers if Path.cwd() != self._home else ():
            folder = str(getattr(logger, "save_dir", None) or self._home)
            if "://" not in folder and not os.path.isabs(folder):
                raise ConfigError(
                    f"The environment changes the current folder, and would take {type(logger).__name__}'s files "
                    f"with it. Give the logger an absolute folder, such as {self._home / folder}."
                )

    def resume_job(self, checkpoint: dict[str, Any], path: str) -> None:
        """A resumed run began as the saved one did, unless it has chosen another seed."""
        saved = job_in(checkpoint)
        if saved is not None and self.chosen:  # so that the job's whole command still finds it
            self.job = replace(saved, run=self.job.run, slurm_job=self.job.slurm_job, former_defaults={})
        elif saved is not None:
            self.job.init_from = saved.init_from
            self.job.settings |= {name: saved.settings[name] for name in _BEGINNINGS if name in saved.settings}
            if self.job.drawn or self.job.seed == saved.seed:
                self.job.seed, self.job.drawn = saved.seed, saved.drawn
            if self.seed_is_drawn and saved.seed is not None:  # another seed would ask for new episodes
                seed_everything(saved.seed, workers=True, verbose=False)
        self.job.run = (saved and saved.run) or self.job.run
        self._file = replace(JobFile.read(Path(path).parent.parent), job=self._file.job)
        if self._is_last and self._file.failures > 1:
            self.repeated_error = f"an error has ended it twice after step {self._file.failed_at:,}"

    def has_ended(self, trainer: Any, checkpoint: dict[str, Any]) -> str | None:
        """What ended the saved run early, if it would end this one too."""
        saved = job_in(checkpoint)
        return saved.ended_by if saved is not None and saved.ended_by in list(_early_ends(trainer)) else None

    def setup(self, trainer: Any, policy: Any, stage: str) -> None:
        if stage != "fit":
            return
        folder = self._used = Path(trainer.log_dir)
        self._is_holding = False
        if trainer.is_global_zero and trainer.last_checkpoint in trainer.callbacks and not trainer.fast_dev_run:
            # Runs that start together take turns here, so the second of two submissions finds the first.
            with locked(folder.parent, _PATIENCE_SECONDS):
                if self._held.enter_context(locked(folder, 1.0)) is False:
                    raise ConfigError(f"Another run is writing to {shown_path(folder)}. Give this one its own folder.")
                if self._is_last:
                    self._refuse_twin(trainer, 0.0)
                self._file.write(folder)
            self._is_holding = True

    def on_fit_start(self, trainer: Any, policy: Any) -> None:
        if len(set(from_all_ranks(trainer.ckpt_path is None))) > 1:
            raise CheckpointError(
                "Only some ranks have found a checkpoint. Put default_root_dir on a disk that all nodes share."
            )
        self._is_holding = from_all_ranks(self._is_holding)[0]  # an error may end only one rank in good order

    def on_train_start(self, trainer: Any, policy: Any) -> None:
        if trainer.ckpt_path is not None and isinstance(trainer.logger, RunLogger):
            trainer.logger.forget_after(policy.counters.steps)
        if self.repeated_error:  # the new episodes' seeds come from this generator, and must differ at each try
            torch.rand(self._file.failures)

    def on_train_epoch_start(self, trainer: Any, policy: Any) -> None:
        if trainer.stop_on_signal.requeueing:  # from here on, the run is the next submission's
            _RUNS_OF_THIS_PROCESS.discard(self.job.run)

    def on_save_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        reached = [name for name, is_reached in _early_ends(trainer).items() if is_reached and trainer.should_stop]
        self.job.ended_by = reached[0] if reached else None
        is_past_the_error = self.repeated_error or policy.counters.steps > self._file.failed_at
        if self._file.failures and is_past_the_error:
            self._file, self.repeated_error = JobFile(self._file.job), None
            if self._is_holding and self._used and trainer.is_global_zero:
                self._file.write(self._used)

    def teardown(self, trainer: Any, policy: Any, stage: str) -> None:
        self._is_holding = False
        self._held.close()

    def on_exception(self, trainer: Any, policy: Any, exception: BaseException) -> None:
        is_an_error = isinstance(exception, Exception) and trainer.stop_on_signal.received is None
        if is_an_error and self._is_holding and self._used:
            steps = policy.counters.steps
            failures = 1 + (self._file.failures if steps == self._file.failed_at else 0)
            JobFile(self._file.job, steps, failures).write(self._used)
            if failures > 1 and trainer.is_global_zero:
                say(
                    f"An error has ended this run twice after step {steps:,}. If it is a rare one, resume with "
                    "ckpt_path last, or under another seed: the run then goes on with new episodes."
                )
        self.teardown(trainer, policy, "fit")


def _holds(file: Path, policy: Any) -> bool:
    """Whether the checkpoint is this very policy, with its steps and weights."""
    try:
        checkpoint = read_checkpoint(file, mmap=True)
        counters = section_of(checkpoint)["counters"]
    except CheckpointError:
        return False
    saved, weights = checkpoint["state_dict"], dict(policy.named_parameters())
    is_as_far = counters["iterations"] == policy.counters.iterations
    return is_as_far and all(name in saved and torch.equal(saved[name], own.cpu()) for name, own in weights.items())


def _refuse_if_held(folder: Path, seconds: float) -> None:
    with locked(folder, seconds) as is_ours:
        if is_ours is False:
            raise ConfigError(
                f"The same job is still running in {shown_path(folder)}. Stop it first, or give this one another "
                "seed or default_root_dir."
            )


def _early_ends(trainer: Any) -> dict[str, bool]:
    """The rules that may find a run complete before its length, and whether each has."""
    ends = {
        f"EarlyStopping({c.monitor})": c.stopped_epoch > 0 for c in trainer.callbacks if isinstance(c, EarlyStopping)
    }
    if (evaluation := trainer.evaluation) is not None and evaluation.target_return is not None:
        ends[f"target_return={evaluation.target_return:g}"] = evaluation.reached_target
    return ends
