"""The folder of a run: a new one, or with `ckpt_path="last"` the one that the same job has left."""

import os
import re
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import Callback, EarlyStopping

from rlpolicy.arguments import record
from rlpolicy.callbacks.tensorboard import RunLogger, claim_run_number
from rlpolicy.checkpoints.jobs import Job, job_in, last_checkpoints, newest_of, outline, settings_of
from rlpolicy.checkpoints.locks import locked
from rlpolicy.errors import CheckpointError, ConfigError
from rlpolicy.ranks import from_all_ranks

_PATIENCE_SECONDS = 10.0  # for the job's earlier process, which may still be on its way out
_STILL_RUNNING = (
    "The same job is still running in {}. Stop it first, or give this one another seed or default_root_dir."
)
# Settings that say where a run began. One that is resumed by its path has them in another form, or not at all.
_BEGINNINGS = ("model.policies", "first weights")


def means_last(ckpt_path: Any) -> bool:
    """Whether this is the word, and not a file or a run's folder of that name."""
    names = ("last", "last/last.ckpt", "last/checkpoints/last.ckpt")
    return ckpt_path == "last" and not any(map(os.path.isfile, names))


class RunFolder(Callback):
    """Finds the folder, holds it while the run lives, and says in each checkpoint which job it belongs to.

    Attributes:
        seed_is_drawn: The command line has drawn the seed, so it does not tell jobs apart.
        chosen: What "last" means, where the command line describes no job and has taken its settings from this.
    """

    def __init__(self) -> None:
        self.seed_is_drawn = False
        self.chosen: Path | None = None
        self.job = Job()
        self._unlogged: Path | None = None
        self._held = ExitStack()
        self._policy: Callable[[], Any] = type(None)
        self._used: Path | None = None
        self._is_found = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_policy": type(None)}

    def path(self, trainer: Any) -> str | None:
        """The logger's folder, or a `version_N` if no logger has one and checkpoints need one."""
        folder = getattr(trainer.logger, "log_dir", None)
        if folder is None and trainer.checkpoint_callbacks and trainer.is_global_zero:
            root = Path(trainer.default_root_dir)
            self._unlogged = self._unlogged or root / f"version_{claim_run_number(root)}"
            return str(self._unlogged)
        return folder

    def describe_job(self, trainer: Any, policy: Any, data: Any, init_from: str | Path | None) -> None:
        """Call this before the policy meets the data, which is how a resubmitted job has them."""
        settings = settings_of("model", policy, policy.describe_call())
        # As they were given, a MultiAgent's policies also name the checkpoints that they come from.
        settings |= {f"model.{name}": value for name, value in record(policy._init_args)["init_args"].items()}
        settings |= settings_of("data", data, getattr(data, "arguments", {}))
        settings |= _objects(policy, data)
        own = {f"trainer.{name}": getattr(trainer, name) for name in ("gradient_clip_val", "accumulate_grad_batches")}
        # A script may seed each rank's torch differently. Unseeded, torch draws 64 bits.
        seed = os.environ.get("PL_GLOBAL_SEED", "") if trainer.strategy.launcher else str(torch.initial_seed())
        number = int(seed) if seed.isdecimal() and int(seed) < 2**32 else None
        source = None if init_from is None else os.path.normpath(init_from)
        job = Job(settings | record(own)["init_args"], number, self.seed_is_drawn or number is None, source)
        # For a Trainer that has run before, "last" is its own checkpoint, unless that is of another kind of policy.
        before = {name: value for name, value in self.job.settings.items() if name.startswith("model")}
        if self._policy() is not policy and any(repr(job.settings.get(k)) != repr(v) for k, v in before.items()):
            trainer.last_checkpoint.last_model_path = ""
        self.job, self._policy, self._is_found = job, weakref.ref(policy), False

    def find_last(self, trainer: Any) -> Path | None:
        """This job's newest checkpoint, whose folder the run then takes; or none. It says which."""
        root = Path(trainer.default_root_dir)
        logger, roots = trainer.logger, {root, Path(getattr(trainer.logger, "root_dir", None) or root)}
        # Where a new run would write. rlpolicy's own logger finds a new folder, unless this Trainer has had one.
        target = self._used if isinstance(logger, RunLogger) else getattr(logger, "log_dir", None) or self._used
        if sub_dir := getattr(logger, "sub_dir", None):
            roots |= {run / sub_dir for run in Path(logger.root_dir).glob("*")}
        files = last_checkpoints(roots | ({Path(target)} if target else set()))
        file, reason = (self.chosen, "") if self.chosen else newest_of(self.job, files)
        occupant = Path(target or "", "checkpoints", "last.ckpt")
        if target and occupant.is_file() and (file is None or not file.samefile(occupant)):
            raise ConfigError(
                f"This job would overwrite {occupant}, which is another's. {reason} Use a new Trainer, and a logger "
                "with a folder of its own."
            )
        if file is None:
            trainer.print(f"Starting afresh: {root} has no checkpoint of this job. {reason}".strip())
            return None
        folder, self._is_found = file.parents[1], True
        if reason:
            trainer.print(reason)
        if trainer.is_global_zero:
            _wait_until_free(folder)
        if folder.parent == root and re.fullmatch(r"version_(0|[1-9][0-9]*)", folder.name):
            self._unlogged = folder
            if isinstance(trainer.logger, RunLogger):
                trainer.logger.go_on_in(folder)
        return file

    def resume_job(self, checkpoint: dict[str, Any]) -> None:
        """A resumed run began as the saved one did, unless it has chosen another seed."""
        saved = job_in(checkpoint)
        if saved is not None and self.chosen:  # so that the job's whole command still finds it
            self.job = saved
        elif saved is not None:
            self.job.init_from = saved.init_from
            self.job.settings |= {name: saved.settings[name] for name in _BEGINNINGS if name in saved.settings}
            if self.job.drawn or self.job.seed == saved.seed:
                self.job.seed, self.job.drawn = saved.seed, saved.drawn
            if self.seed_is_drawn and saved.seed is not None:  # another seed would ask for new episodes
                seed_everything(saved.seed, workers=True, verbose=False)

    def has_ended(self, trainer: Any, checkpoint: dict[str, Any]) -> str | None:
        """What ended the saved run early, if it would end this one too."""
        saved = job_in(checkpoint)
        return saved.ended_by if saved is not None and saved.ended_by in list(_early_ends(trainer)) else None

    def setup(self, trainer: Any, policy: Any, stage: str) -> None:
        if stage != "fit":
            return
        folder = self._used = Path(trainer.log_dir)
        if trainer.is_global_zero and trainer.last_checkpoint in trainer.callbacks:
            is_ours = self._held.enter_context(locked(folder))
            if is_ours is False and self._is_found:  # another submission has come in between
                raise ConfigError(_STILL_RUNNING.format(folder))

    def on_fit_start(self, trainer: Any, policy: Any) -> None:
        if len(set(from_all_ranks(trainer.ckpt_path is None))) > 1:
            raise CheckpointError(
                "Only some ranks have found a checkpoint. Put default_root_dir on a disk that all nodes share."
            )

    def on_train_start(self, trainer: Any, policy: Any) -> None:
        if trainer.ckpt_path is not None and isinstance(trainer.logger, RunLogger):
            trainer.logger.forget_after(policy.counters.steps)

    def on_save_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        reached = [name for name, is_reached in _early_ends(trainer).items() if is_reached and trainer.should_stop]
        self.job.ended_by = reached[0] if reached else None
        self.job.save_in(checkpoint)

    def teardown(self, trainer: Any, policy: Any, stage: str) -> None:
        self._held.close()

    def on_exception(self, trainer: Any, policy: Any, exception: BaseException) -> None:
        self._held.close()


def _objects(policy: Any, data: Any) -> dict[str, Any]:
    """What tells jobs from Python apart beside their plain arguments: other objects, and weights that were loaded."""
    found = {f"model.{name}": outline(policy._init_args[name]) for name in record(policy._init_args)["unsaved"]}
    if (recipe := getattr(data, "recipe", None)) is not None:
        live = {"env": recipe.source, "env_kwargs": recipe.kwargs, "wrappers": recipe.wrappers}
        found |= {f"data.{name}": outline(live[name]) for name in data.arguments["unsaved"] if name in live}
    members = [module for module in policy.modules() if hasattr(module, "counters")]
    loaded = [m for m in members if (m.counters.updates or m.is_warm_started) and not getattr(m, "loaded_from", None)]
    weights = [weight.flatten() for member in loaded for weight in member.parameters()]
    return found | {"first weights": outline(torch.cat(weights)) if weights else None}


def _early_ends(trainer: Any) -> dict[str, bool]:
    """The rules that may find a run complete before its length, and whether each has."""
    ends = {
        f"EarlyStopping({c.monitor})": c.stopped_epoch > 0 for c in trainer.callbacks if isinstance(c, EarlyStopping)
    }
    if (evaluation := trainer.evaluation) is not None and evaluation.target_return is not None:
        ends[f"target_return={evaluation.target_return:g}"] = evaluation.reached_target
    return ends


def _wait_until_free(folder: Path) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with locked(folder) as is_ours:
            if is_ours is not False:
                return
        if time.monotonic() >= deadline:
            raise ConfigError(_STILL_RUNNING.format(folder))
        time.sleep(0.1)
