"""The settings in a run's `run.json`, by which a report tells which runs are seeds of one configuration."""
# mypy: disable-error-code="override"

import inspect
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
from gymnasium.envs.registration import EnvSpec, registry
from lightning.pytorch import callbacks as stock

from rlpolicy.arguments import SPACE_ARGUMENTS
from rlpolicy.callbacks.resuming import JobTracker
from rlpolicy.callbacks.run_folder import RunFolder, record_in
from rlpolicy.checkpoints.describe import describe, digest, import_name, is_importable
from rlpolicy.checkpoints.format import KEY
from rlpolicy.credentials import hidden
from rlpolicy.envs.factory import EnvFactory, pettingzoo_id
from rlpolicy.envs.wrappers import layers
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.policy.policy import Policy
from rlpolicy.storage import AnyPath, relative_text, resolved

_OUTPUTS = ("default_root_dir", "logger", "record_dir", "timeline_dir", "profiler")
# These only save or display, so they do not make another configuration.
_PASSIVE_CALLBACKS = (
    *(stock.Checkpoint, stock.ProgressBar, stock.ModelSummary),
    *(stock.LearningRateMonitor, stock.DeviceStatsMonitor),
)
_INITIAL_WEIGHTS_KEY = "beginning"


class KeepSettings(pl.Callback):
    """Describes the objects that a run is given, so that Python and the command line record them alike.

    Args:
        arguments: Those of the Trainer.
        folder: Where the record goes.
        jobs: Knows the seed, and the checkpoint that the run began from.
    """

    def __init__(self, arguments: Mapping[str, Any], folder: RunFolder, jobs: JobTracker) -> None:
        self._folder, self._jobs = folder, jobs
        defaults = {name: own.default for name, own in inspect.signature(pl.Trainer).parameters.items()}
        given = {name: value for name, value in (defaults | dict(arguments)).items() if name not in _OUTPUTS}
        callbacks = [given["callbacks"]] if isinstance(given["callbacks"], pl.Callback) else given["callbacks"]
        given["callbacks"] = [own for own in callbacks or () if not isinstance(own, _PASSIVE_CALLBACKS)] or None
        self._trainer = describe(given)
        self._data: dict[str, Any] = {}
        self._initial_weights: dict[str, Any] | None = None

    def setup(self, trainer: pl.Trainer, policy: Policy, stage: str) -> None:
        if stage == "fit":  # before the first reset, which changes an environment that was given built
            self._data = _data_settings(trainer.datamodule)  # type: ignore[attr-defined]
            self._initial_weights = self._initial_weights if policy.counters.iterations else None

    def on_save_checkpoint(self, trainer: pl.Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {})[_INITIAL_WEIGHTS_KEY] = self._initial_weights

    def on_load_checkpoint(self, trainer: pl.Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(KEY, {}).get(_INITIAL_WEIGHTS_KEY)
        self._initial_weights = describe(saved) if isinstance(saved, dict) else None

    def on_train_start(self, trainer: pl.Trainer, policy: Policy) -> None:
        job, total_steps = self._jobs.job, getattr(trainer, "total_steps", None)
        if self._initial_weights is None:
            self._initial_weights = _initial_weights(policy, job.init_from, is_resumed=trainer.ckpt_path is not None)
        if not (trainer.is_global_zero and getattr(trainer.logger, "log_dir", None) and self._folder.current):
            return
        used = self._trainer | _hardware(trainer)
        settings = _policy_settings(policy) | self._data | self._initial_weights | {"total_steps": total_steps}
        settings |= {f"trainer.{name}": value for name, value in used.items() if name != "total_steps"}
        resumes = _resumed_folder(trainer, self._folder.current)
        self._folder.update_record(seed=job.seed, settings=hidden(settings), resumes=resumes, ended_early=False)


def _hardware(trainer: pl.Trainer) -> dict[str, Any]:
    """What `auto` and the launcher have chosen."""
    hardware = {"accelerator": trainer.strategy.root_device.type, "devices": trainer.num_devices}
    return hardware | {"num_nodes": trainer.num_nodes, "precision": str(trainer.precision)}


def _resumed_folder(trainer: pl.Trainer, folder: AnyPath) -> str | None:
    """The folder in which the run was before this one, relative to this one."""
    if trainer.ckpt_path is None:
        return None
    source = resolved(trainer.ckpt_path).parent.parent
    if source != folder.resolve():
        return relative_text(source, folder.resolve())
    return record_in(folder).get("resumes")


def _dotted(value: Any) -> Any:
    """An import path such as `nets.py:Cnn` as `nets.Cnn`, which is how the class itself would be described."""
    if isinstance(value, dict) and "class_path" in value:
        return value | {"class_path": _dotted(value["class_path"])}
    return value.replace(".py:", ":").replace(":", ".").replace("/", ".") if isinstance(value, str) else value


def _policy_settings(policy: Policy) -> dict[str, Any]:
    kind = type(policy)
    name = kind.__name__ if kind.__module__.startswith("rlpolicy.") else import_name(kind)
    options = {**policy.hparams, **policy.init_args}
    if isinstance(policy, MultiAgent):
        saved = policy.describe_call()["init_args"]
        options |= {"mapping": saved["mapping"], "policies_to_train": policy.policies_to_train}
        options["policies"] = {
            name: _policy_settings(member) if isinstance(member, Policy) else saved["policies"][name]
            for name, member in policy.policies.items()
        }
    options["encoder"] = _dotted(options.get("encoder"))
    return {"algorithm": name} | {key: describe(value) for key, value in options.items() if key not in SPACE_ARGUMENTS}


def _initial_weights(policy: Policy, init_from: str | None, is_resumed: bool) -> dict[str, Any]:
    """The weights that the run began with, unless they were random. Those of a frozen opponent are part of the task."""
    found = {"init_from": init_from}
    members = policy.built() if isinstance(policy, MultiAgent) else {"": policy}
    for name, member in members.items():
        key, is_trained = f"policies.{name}.weights" if name else "weights", member.counters.updates > 0
        if name not in policy.possible_learners():
            if is_trained:
                found[key] = digest([describe(weight) for weight in member.parameters()])
        elif not is_resumed and init_from is None and (is_trained or member.is_warm_started):
            found[key] = "trained"
    return found


def _data_settings(data: Any) -> dict[str, Any]:
    saved = getattr(data, "arguments", {})
    options = {**getattr(data, "hparams", {}), **saved.get("init_args", {})}
    options |= {name: getattr(data, name, "an object") for name in saved.get("unsaved", ())}
    if (prelearner := getattr(data, "prelearner", None)) is not None and options.get("prelearner") is not None:
        options["prelearner"] = type(prelearner)
    if (factory := getattr(data, "env_factory", None)) is not None:
        options |= _environment(factory)
        options["wrappers"] = [[wrapper, kwargs] if kwargs else wrapper for wrapper, kwargs in factory.wrappers] or None
    return {name: describe(value) for name, value in options.items()}


def _environment(factory: EnvFactory) -> dict[str, Any]:
    """`env` and `env_kwargs`, which make a report's section, and the wrappers that a built environment came with."""
    source = factory.source
    if isinstance(source, EnvSpec) or is_importable(source):
        return {"env": source.id if isinstance(source, EnvSpec) else source, "env_kwargs": factory.kwargs or None}
    if factory.copies is not None:
        return {"env": describe(source), "env_kwargs": factory.kwargs or None}
    if factory.is_instance:
        *wrappers, real = layers(source)
        spec = getattr(real, "spec", None)
        if isinstance(spec, EnvSpec):
            usual = registry[spec.id].kwargs if spec.id in registry else {}
            own = describe(spec.kwargs, is_inside=True)
            kwargs = {name: value for name, value in own.items() if value != describe(usual.get(name), is_inside=True)}
            name = spec.id
        else:
            kwargs = describe(real)
            name = kwargs.pop("class")
        around = [{key: part for key, part in describe(wrapper).items() if key != "env"} for wrapper in wrappers]
        return {"env": name, "env_kwargs": kwargs or None, "env_wrappers": around or None}
    if factory.name not in (getattr(source, "__name__", None), type(source).__name__):  # a PettingZoo or EnvPool id
        short = factory.name.rpartition(":")[2]
        known = None if factory.is_envpool else pettingzoo_id(short) or pettingzoo_id(short.rpartition(".")[2])
        return {"env": known or factory.name, "env_kwargs": factory.kwargs or None}
    parts = describe(source)
    return {"env": parts.pop("function" if "function" in parts else "class"), "env_kwargs": parts | factory.kwargs}
