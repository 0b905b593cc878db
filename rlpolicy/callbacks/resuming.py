"""Resuming a run: finding its checkpoint, loading it, and knowing how the run ended before."""
# mypy: disable-error-code="override"

import os
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import EarlyStopping

from rlpolicy.callbacks.checkpoint import LastCheckpoint
from rlpolicy.callbacks.evaluation import PeriodicEvaluation
from rlpolicy.callbacks.job import Job
from rlpolicy.callbacks.lightning_internals import pop_assigned_ckpt_path
from rlpolicy.callbacks.progress import print_notice
from rlpolicy.callbacks.run_folder import RunFolder, last_checkpoints, means_last, record_in
from rlpolicy.callbacks.signals import StopOnSignal
from rlpolicy.checkpoints.files import locate, read_checkpoint
from rlpolicy.checkpoints.format import KEY
from rlpolicy.data.base import DataModule, say_in_doubt
from rlpolicy.errors import CheckpointError, ConfigError, NonFiniteError, shown_path
from rlpolicy.loading import warm_start
from rlpolicy.policy.policy import Policy
from rlpolicy.ranks import from_all_ranks
from rlpolicy.storage import AnyPath, PathOrUrl, as_path, as_public_path, is_file, is_url, modified_at, resolved
from rlpolicy.version import __version__

# A script may fit the same settings several times under SLURM. Each fit is then a new run, and not a requeued one.
_RUNS_OF_THIS_PROCESS: set[str | None] = set()


class RunOutcome(Callback):
    """Records whether a rule or an error has ended the run, and takes a resubmitted job past an error that repeats.

    A resumed run plays the same episodes again, so it would meet a rare error again. After two failures at one step,
    `ckpt_path="last"` goes on with new episodes.
    """

    def __init__(self, folder: RunFolder, signals: StopOnSignal, evaluation: PeriodicEvaluation | None) -> None:
        self._folder, self._signals, self._evaluation = folder, signals, evaluation
        self.reset()

    def reset(self) -> None:
        """Forget all failures."""
        self._failed_at, self._failures, self._needs_new_episodes = -1, 0, False

    def resume(self, folder: AnyPath, is_last: bool) -> None:
        """Count on from the failures of the run in `folder`."""
        record = record_in(folder)
        if type(record.get("failed_at")) is type(record.get("failures")) is int:
            self._failed_at, self._failures = record["failed_at"], min(record["failures"], 10**6)
        self._needs_new_episodes = is_last and self._failures > 1

    def stopping_rules(self, trainer: Trainer) -> dict[str, bool]:
        """The rules that may end the run before its length, by name, and whether each is met."""
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        rules = {f"EarlyStopping({c.monitor})": c.stopped_epoch > 0 for c in callbacks if isinstance(c, EarlyStopping)}
        if self._evaluation is not None and self._evaluation.target_return is not None:
            rules[f"target_return={self._evaluation.target_return:g}"] = self._evaluation.reached_target
        return rules

    def on_load_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        data = trainer.datamodule  # type: ignore[attr-defined]
        if self._needs_new_episodes and isinstance(data, DataModule):
            data.discard_progress(f"an error has ended it twice after step {self._failed_at:,}")

    def on_fit_start(self, trainer: Trainer, policy: Policy) -> None:
        self._record_failures(trainer)  # a run that is resumed by its path has a new folder

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        if self._needs_new_episodes:  # their seeds come from this generator, and must differ at each attempt
            torch.rand(self._failures)

    def on_save_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        if self._failures and (self._needs_new_episodes or policy.counters.steps > self._failed_at):
            self.reset()
            self._record_failures(trainer)

    def on_train_end(self, trainer: Trainer, policy: Policy) -> None:
        if trainer.is_global_zero and any(self.stopping_rules(trainer).values()):
            self._folder.update_record(ended_early=True)

    def on_exception(self, trainer: Trainer, policy: Policy, exception: BaseException) -> None:
        if not self._folder.has_record:
            return
        fields: dict[str, Any] = {}
        # To diverge is a result. A report that took the run for unfinished would average only the lucky seeds.
        if isinstance(exception, NonFiniteError) or any(self.stopping_rules(trainer).values()):
            fields["ended_early"] = True
        if isinstance(exception, Exception) and self._signals.received is None:
            steps = policy.counters.steps
            fields |= {"failed_at": steps, "failures": self._failures + 1 if steps == self._failed_at else 1}
            if fields["failures"] > 1 and trainer.is_global_zero:
                print_notice(
                    f"An error has ended this run twice after step {steps:,}. If it is a rare one, resume with "
                    "ckpt_path last, or under another seed: the run then goes on with new episodes."
                )
        if fields:  # in one write, because several ranks may do this at once
            self._folder.update_record(**fields)

    def _record_failures(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            self._folder.update_record(failed_at=self._failed_at, failures=self._failures)


class JobTracker(Callback):
    """Knows which job a `fit` call is, finds the checkpoint to resume, and loads it.

    `find_checkpoint` and `load` run before Lightning creates the run's folder, so that bad input leaves none behind.

    Attributes:
        job: That of the latest `fit`.
        continues: Whether that `fit` has the same policy object as the one before.
        is_last: Whether it looks for the job's own newest checkpoint, and goes on in its folder.
    """

    def __init__(self, folder: RunFolder, last: LastCheckpoint, signals: StopOnSignal, outcome: RunOutcome) -> None:
        self.job, self.continues = Job(), False
        self._folder, self._last, self._signals, self._outcome = folder, last, signals, outcome
        self._policy: Policy | None = None
        self._newest: AnyPath | None = None
        self._seed_is_drawn = self.is_last = False

    def use_command_line(self, seed_is_drawn: bool, newest: AnyPath | None) -> None:
        """Take what only the command line knows.

        Args:
            seed_is_drawn: It has drawn the seed, which then does not tell jobs apart.
            newest: What "last" means, if the command describes no job and has taken its settings from this file.
        """
        self._seed_is_drawn, self._newest = seed_is_drawn, newest

    def find_checkpoint(
        self, trainer: Trainer, policy: Policy, data: Any, ckpt_path: Any, init_from: PathOrUrl | None
    ) -> str | None:
        """Begin a `fit` with these arguments. Returns the absolute path of the checkpoint to resume, if any."""
        self.is_last = means_last(ckpt_path)
        if ckpt_path is not None and init_from is not None and not self.is_last:
            raise ConfigError("ckpt_path resumes a run, and init_from begins a new one. Give one of them.")
        self._begin(Job.from_fit(trainer, policy, data, init_from, self._seed_is_drawn), policy)
        if self.is_last:
            ckpt_path = self._find_last(trainer)
        elif ckpt_path is None and (ckpt_path := pop_assigned_ckpt_path(trainer)) is None:
            ckpt_path = self._find_requeued(trainer)
            self.is_last = ckpt_path is not None
        return None if ckpt_path is None else str(as_public_path(locate(ckpt_path)))

    def load(
        self, trainer: Trainer, policy: Policy, data: Any, ckpt_path: str | None, init_from: PathOrUrl | None
    ) -> str | None:
        """Give the policy the weights that it begins with. If the job has ended early before, returns a sentence."""
        ended = None
        if ckpt_path is not None:
            ended = self._resume(trainer, policy, ckpt_path)
        elif init_from is not None:
            trainer.print(warm_start(policy, init_from, data))
        _RUNS_OF_THIS_PROCESS.add(self.job.run)
        continues = self.continues and ckpt_path is None and init_from is None
        if self._folder.leave_other_run(trainer, policy, ckpt_path, continues):
            self._last.set_path("")
        return ended

    def note_loading(self, policy: object) -> None:
        """A test loads a checkpoint into this policy. To fit it again is then no longer to go on with the same run."""
        if policy is self._policy:
            self._policy = None

    def save_in(self, checkpoint: dict[str, Any]) -> None:
        """Record the job in a checkpoint."""
        self.job.save_in(checkpoint)

    def on_save_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        met = [name for name, is_met in self._outcome.stopping_rules(trainer).items() if is_met]
        self.job.ended_by = met[0] if met and trainer.should_stop else None

    def on_fit_start(self, trainer: Trainer, policy: Policy) -> None:
        if len(set(from_all_ranks(trainer.ckpt_path is None))) > 1:
            raise CheckpointError(
                "Only some ranks have found a checkpoint. Put default_root_dir on a disk that all nodes share."
            )

    def on_train_epoch_start(self, trainer: Trainer, policy: Policy) -> None:
        if self._signals.requeueing:  # from here on, the run belongs to the next submission
            _RUNS_OF_THIS_PROCESS.discard(self.job.run)

    def _begin(self, job: Job, policy: Policy) -> None:
        self.continues = policy is self._policy
        if self.continues:
            job.run = self.job.run
        elif replace(job, seed=self.job.seed, drawn=self.job.drawn).difference(self.job):
            self._last.set_path("")  # the previous fit was another job, so its checkpoint is not "last"
        self.job, self._policy = job, policy
        self._folder.begin_fit(job.hashes(), must_be_unique=self.is_last)
        self._outcome.reset()

    def _find_last(self, trainer: Trainer) -> AnyPath | None:
        """This job's newest checkpoint, in whose folder the run then goes on."""
        if self._last.last_model_path:
            return as_path(self._last.last_model_path)
        if trainer.is_global_zero:
            self._folder.refuse_running_job(trainer)
        file, remark = self._newest, ""
        if file is None:
            file, remark = self.job.newest_checkpoint(last_checkpoints(self._folder.roots(trainer)))
        if file is None:
            root = shown_path(trainer.default_root_dir)
            trainer.print(f"Starting afresh: {root} has no checkpoint of this job. {remark}".strip())
            return None
        if remark:
            trainer.print(remark)
        self._folder.go_on_in(trainer, file.absolute().parents[1])
        return file

    def _find_requeued(self, trainer: Trainer) -> AnyPath | None:
        """This job's newest checkpoint from before SLURM queued it again."""
        if self.job.slurm_job is None or self._folder.current is not None:
            return None
        hpc_files: list[AnyPath] = [*as_path(trainer.default_root_dir).glob("hpc_ckpt_*.ckpt")]
        hpc_files = sorted(filter(self._is_of_this_slurm_job, hpc_files), key=modified_at, reverse=True)
        if not hpc_files and "SLURM_RESTART_COUNT" not in os.environ:
            return None
        last_files = filter(self._is_of_this_slurm_job, last_checkpoints(self._folder.roots(trainer)))
        file, _ = self.job.newest_checkpoint([*last_files, *hpc_files])
        if file is not None and file not in hpc_files:
            self._folder.go_on_in(trainer, file.parents[1])
        return file

    def _is_of_this_slurm_job(self, file: AnyPath) -> bool:
        try:
            saved = Job.from_file(file)
        except CheckpointError:
            return False
        return saved is not None and saved.slurm_job == self.job.slurm_job and saved.run not in _RUNS_OF_THIS_PROCESS

    def _resume(self, trainer: Trainer, policy: Policy, path: str) -> str | None:
        checkpoint = read_checkpoint(path)
        policy.on_load_checkpoint(checkpoint)
        policy.load_state_dict(checkpoint["state_dict"], strict=policy.strict_loading)
        if not checkpoint.get("optimizer_states") or "loops" not in checkpoint:
            raise CheckpointError(
                f"{shown_path(path)} holds weights only, so its run cannot resume. To train them further, give "
                "it as init_from, or fit the policy that rp.load returns."
            )
        saved = Job.from_checkpoint(checkpoint)
        if saved is not None and self._newest:  # keep the saved job whole, so that its full command still finds it
            self.job = replace(saved, run=saved.run or self.job.run, slurm_job=self.job.slurm_job, former_defaults={})
        elif saved is not None:
            self.job.resume(saved)
            if self._seed_is_drawn and saved.seed is not None:  # another seed would begin new episodes
                seed_everything(saved.seed, workers=True, verbose=False)
        self._outcome.resume(as_path(path).parent.parent, self.is_last)
        if not self.is_last:
            return None
        trainer.print(f"Resuming {shown_path(path)} at step {policy.counters.steps:,}.")
        self._last.set_path(path)
        if saved is not None and saved.ended_by in list(self._outcome.stopping_rules(trainer)):
            return f"{saved.ended_by} has ended this run. To go on, give its folder as ckpt_path."
        return None


class ForgetForeignPaths(Callback):
    """`ModelCheckpoint` deletes or replaces the files that its saved state names. This leaves it only the run's own."""

    def on_load_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        job, source = Job.from_checkpoint(checkpoint), as_path(str(trainer.ckpt_path))
        folders = [source.parent, *(getattr(own, "dirpath", None) for own in trainer.checkpoint_callbacks)]
        urls = {str(folder).rstrip("/") for folder in folders}

        @cache
        def is_own(path: str) -> bool:
            if is_url(path) and ("::" in path or path.rpartition("/")[0] not in urls):
                return False  # a file may not choose a server to ask
            return _is_of_the_same_run(path, job, source)

        for state in checkpoint["callbacks"].values():
            if not (isinstance(state, dict) and "best_model_path" in state):
                continue
            for name in ("best_model_path", "last_model_path", "kth_best_model_path"):
                if not (isinstance(state.get(name), str) and is_own(state[name])):
                    state[name] = ""
            # While it has fewer files than it may keep, the callback does not look at kth_best_model_path.
            scores = state.get("best_k_models", {}).items()
            state["best_k_models"] = {path: score for path, score in scores if isinstance(path, str) and is_own(path)}


def _is_of_the_same_run(path: str, job: Job | None, source: AnyPath) -> bool:
    """Whether the file at `path` is a checkpoint of the run that wrote `source`, whose job is `job`."""
    try:
        if not is_file(as_path(path)):
            return False
        theirs = Job.from_file(path)
    except (CheckpointError, ConfigError):
        return False
    if job is None or theirs is None:  # as under a plain Trainer; then only the folder can tell
        return source.parent.name == "checkpoints" and resolved(path).parent == resolved(source).parent
    return job.difference(theirs) is None if theirs.run is None else job.run == theirs.run


class NoticeOtherRounding(Callback):
    """Says so when a run is resumed under conditions that round differently, such as another version of torch."""

    def __init__(self) -> None:
        self._conditions: dict[str, Any] = {}
        self._saved: Any = None

    def on_load_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint[KEY].get("conditions") or {"rlpolicy version": "an earlier one"}

    def on_train_epoch_start(self, trainer: Trainer, policy: Policy) -> None:
        self._conditions = {
            "rlpolicy version": __version__,
            "torch version": str(torch.__version__),
            "device": policy.device.type,
            "instruction set": torch.backends.cpu.get_cpu_capability(),
            "number of threads": torch.get_num_threads(),
            "path": getattr(trainer.strategy, "path", "stock"),
        }
        saved, self._saved = self._saved, None
        if isinstance(saved, dict) and trainer.is_global_zero:
            for name, own in self._conditions.items():
                if saved.get(name, own) != own:
                    say_in_doubt(trainer, f"the {name} was {saved[name]}, and is {own}")
                    break

    def on_save_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})["conditions"] = self._conditions or self._saved
