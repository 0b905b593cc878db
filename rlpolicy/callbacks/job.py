"""What tells one job from another, so that `ckpt_path="last"` resumes only its own checkpoints."""

import hashlib
import os
import pprint
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from lightning.pytorch import Trainer

from rlpolicy.arguments import SPACE_ARGUMENTS, record
from rlpolicy.checkpoints.describe import describe, digest, outline
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import KEY
from rlpolicy.checkpoints.migrations import upgrade_job
from rlpolicy.credentials import hidden
from rlpolicy.data.base import DataModule
from rlpolicy.errors import CheckpointError, ConfigError, printable, shown_path
from rlpolicy.policy.logs import seed_of
from rlpolicy.policy.policy import Policy
from rlpolicy.storage import AnyPath, PathOrUrl, normalized

EXECUTION_OPTIONS = ("vectorization", "num_workers", "save_buffer", "worker_restarts", "worker_timeout", "restart_on")
"""A DataModule's options that change how a run is carried out, and not which job it is."""

_TRAINER_OPTIONS = ("gradient_clip_val", "accumulate_grad_batches", "precision")
_INSIDE = "something inside "  # the prefix of a setting that is a hash of what a function or an object holds
# Settings that say where a run began. One that is resumed by its path has them in another form, or not at all.
_STARTING_POINT = ("model.policies", f"{_INSIDE}model.policies", "first weights")
_STORED = ("settings", "seed", "drawn", "init_from", "ended_by", "run", "slurm_job")


@dataclass
class Job:
    """A run's settings, apart from its length and its hardware.

    Attributes:
        settings: Plain values under the names of their flags.
        seed: The run's seed, if it is known.
        drawn: Nobody chose the seed, so the same command comes with another each time.
        init_from: The checkpoint that it began from.
        ended_by: The rule that ended it early, such as `target_return=475`.
        run: An id that is drawn when a run begins, and kept when it is resumed.
        slurm_job: The id under which SLURM ran it.
        former_defaults: The defaults of an earlier release: those that a saved run has kept, or that a new job
            would keep if it resumed one.
        unset: The options that a new job has left to the run's length, with the constants of a short run.
        has_constants: To a saved run, an unset option means its constant whatever the length.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    drawn: bool = True
    init_from: str | None = None
    ended_by: str | None = None
    run: str | None = field(default_factory=lambda: uuid.uuid4().hex)
    slurm_job: str | None = None
    former_defaults: dict[str, Any] = field(default_factory=dict)
    unset: dict[str, Any] = field(default_factory=dict)
    has_constants: bool = False

    @classmethod
    def from_fit(cls, trainer: Trainer, policy: Policy, data: Any, init_from: PathOrUrl | None, drawn: bool) -> Self:
        """The job of a `fit` call. The policy must not have met the data yet, as in a job that is submitted again."""
        seed = seed_of(trainer)
        unset = {name: value for name, value in policy.former_defaults.items() if getattr(policy, name) is None}
        return cls(
            settings=_settings(trainer, policy, data),
            seed=seed,
            drawn=drawn or seed is None,
            init_from=None if init_from is None else normalized(init_from),
            slurm_job=os.environ.get("SLURM_JOB_ID"),
            former_defaults=_prefixed("model", unset),
            unset=_prefixed("model", policy.unset) | _prefixed("data", getattr(data, "unset", {})),
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> Self | None:
        """The job that wrote `checkpoint`, or `None` if it has no sound record of one."""
        try:
            saved = upgrade_job(checkpoint[KEY]["job"])
            job = cls(**{name: saved[name] for name in _STORED})
            job.settings = hidden(job.settings)
            job.former_defaults = _prefixed("model", checkpoint[KEY].get("former_settings", {}))
            job.has_constants = checkpoint[KEY].get("is_long_run") is None
        except (KeyError, TypeError, IndexError, AttributeError):
            return None
        has_valid_seed = job.seed is None or (type(job.seed) is int and 0 <= job.seed < 2**32)
        return job if has_valid_seed and isinstance(job.settings, dict) else None

    @classmethod
    def from_file(cls, path: PathOrUrl) -> Self | None:
        """`from_checkpoint`, without reading the file's tensors into memory."""
        return cls.from_checkpoint(read_checkpoint(path, mmap=True))

    def save_in(self, checkpoint: dict[str, Any]) -> None:
        """The inverse of `from_checkpoint`."""
        checkpoint.setdefault(KEY, {})["job"] = {name: getattr(self, name) for name in _STORED}

    def resume(self, saved: "Job") -> None:
        """Take over how the `saved` run began, and its seed unless this job has chosen another."""
        self.run, self.init_from = saved.run or self.run, saved.init_from
        self.settings |= {name: saved.settings[name] for name in _STARTING_POINT if name in saved.settings}
        if self.drawn or self.seed == saved.seed:
            self.seed, self.drawn = saved.seed, saved.drawn

    def hashes(self) -> dict[str, str]:
        """One for each thing that `difference` compares."""
        values = self.settings | {"init_from": self.init_from, "seed": None if self.drawn else self.seed}
        texts = {name: pprint.pformat(value) for name, value in values.items()}  # it sorts the keys of mappings
        return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}

    def difference(self, saved: "Job | None") -> str | None:
        """The first thing that makes `saved` another job, in words. A setting that only one has is not compared."""
        if saved is None:
            return "it does not record its job"
        used = saved.settings | saved.former_defaults
        pairs = {name: (used[name], own) for name, own in self.settings.items() if name in used}
        for name, former in self.former_defaults.items():
            if used.get(name) == former and (saved.run is None or name in saved.former_defaults):
                pairs.pop(name, None)  # this job would keep that default
        for name, constant in self.unset.items():
            if used.get(name) == constant and saved.has_constants:
                pairs.pop(name, None)
        pairs["init_from"] = saved.init_from, self.init_from
        if not (saved.drawn and self.drawn):
            pairs["seed"] = saved.seed, None if self.drawn else self.seed
        # The texts are compared too, because NaN equals nothing.
        names = [name for name, (theirs, own) in pairs.items() if theirs != own and repr(theirs) != repr(own)]
        for name in names:
            if not name.startswith(_INSIDE):
                return printable(f"its {name} is {pairs[name][0]!r:.80}, not {pairs[name][1]!r:.80}")
        return printable(f"{names[0]} differs") if names else None

    def newest_checkpoint(self, files: Iterable[AnyPath]) -> tuple[AnyPath | None, str]:
        """The first of `files` that this job wrote, if any, and what the user should know of the others."""
        reasons, damage, doubt = [], None, None
        for file in files:
            try:
                difference = self.difference(Job.from_file(file))
            except CheckpointError as error:
                damage = damage or error
                continue
            if difference is None:
                return file, "" if damage is None else f"A newer checkpoint is passed over: {damage}"
            folder = shown_path(file.parents[1])
            reasons.append(f"{folder} is another run: {difference}.")
            if doubt is None and difference.startswith(_INSIDE):  # it may be a sweep's setting, or only a timestamp
                doubt = ConfigError(
                    f"{folder} has this job's settings, but {difference}. To go on from it, give that folder as "
                    "ckpt_path. If this is another job, give it a default_root_dir of its own."
                )
        if doubt is not None:
            raise doubt
        if damage is not None:  # it may be this job's, and days of work
            raise CheckpointError(f"{damage} To start afresh instead, move it away.") from damage
        return None, reasons[0] if reasons else ""


def _settings(trainer: Trainer, policy: Policy, data: Any) -> dict[str, Any]:
    settings = _arguments("model", policy, policy.describe_call())
    given = record(policy.init_args)
    settings |= _prefixed("model", given["init_args"])  # as given, a MultiAgent's policies name their checkpoints
    settings |= _arguments("data", data, getattr(data, "arguments", {}))
    settings |= record({f"trainer.{name}": getattr(trainer, name) for name in _TRAINER_OPTIONS})["init_args"]

    objects = {f"model.{name}": policy.init_args[name] for name in given["unsaved"]}
    if isinstance(data, DataModule) and (factory := data.env_factory) is not None:
        live = {"env": factory.source, "env_kwargs": factory.kwargs, "wrappers": factory.wrappers}
        objects |= {f"data.{name}": live[name] for name in data.arguments["unsaved"] if name in live}
    for name, value in objects.items():
        settings[name] = hidden(outline(value))
        settings[_INSIDE + name] = _hash(value)

    settings["first weights"] = _loaded_weights(policy)
    if isinstance(data, DataModule):
        settings["data.set_attr"] = _hash(data.curriculum_changes())
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if not type(callback).__module__.startswith(("lightning.", "rlpolicy.")):
            settings[_INSIDE + type(callback).__qualname__] = _hash(callback)
    return settings


def _arguments(section: str, owner: Any, call: Mapping[str, Any]) -> dict[str, Any]:
    """The class and arguments of a policy or DataModule. An argument that is not plain data is just "an object"."""
    hparams = record(getattr(owner, "hparams", {}))
    arguments = dict.fromkeys([*hparams["unsaved"], *call.get("unsaved", ())], "an object")
    arguments |= hparams["init_args"] | call.get("init_args", {})
    compared = {name: value for name, value in arguments.items() if name not in (*SPACE_ARGUMENTS, *EXECUTION_OPTIONS)}
    return {section: type(owner).__qualname__} | _prefixed(section, compared)


def _loaded_weights(policy: Policy) -> str | None:
    """A hash of the weights that were trained or loaded before, unless the policy's arguments name their source."""
    weights = []
    for member in policy.modules():
        has_weights = isinstance(member, Policy) and (member.counters.updates or member.is_warm_started)
        if has_weights and not getattr(member, "loaded_from", None):
            weights += [weight.flatten() for weight in member.parameters()]
    return outline(torch.cat(weights)) if weights else None


def _prefixed(section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{section}.{name}": value for name, value in values.items()}


def _hash(value: Any) -> str:
    return digest(hidden(describe(value)))
