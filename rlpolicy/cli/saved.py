"""The settings that a checkpoint may supply. A file never chooses code to import: the user must repeat those."""

import re
import sys
from pathlib import Path
from typing import Any

from rlpolicy.arguments import option_names
from rlpolicy.checkpoints.format import section_of
from rlpolicy.cli.evaluation_options import take_saved_evaluation
from rlpolicy.cli.settings import OBJECT_OPTIONS
from rlpolicy.envs.factory import are_known_wrappers, is_known_env
from rlpolicy.errors import CheckpointError, ConfigError, did_you_mean
from rlpolicy.imports import import_callable
from rlpolicy.loading import MODELS
from rlpolicy.multiagent.specs import specs_from
from rlpolicy.policy.policy import Policy
from rlpolicy.restoring import saved_class
from rlpolicy.warm_starts import members_of, network_options_of

_LIGHTNING_CLASSES = {
    "lightning.pytorch.callbacks.EarlyStopping",
    "lightning.pytorch.callbacks.LearningRateMonitor",
    "lightning.pytorch.callbacks.ModelCheckpoint",
    "lightning.pytorch.callbacks.Timer",
    "lightning.pytorch.loggers.CSVLogger",
    "lightning.pytorch.loggers.TensorBoardLogger",
}
_NAMES_AND_FOLDERS = ("monitor", "filename", "dirpath", "save_dir", "name")
# Names of keys, agents and policies, which are handed on untyped and so are never taken for code.
_NAMES = ("episode_metrics", "curriculum", "mapping", "policies_to_train")
_ABOUT_FILES = ("path", "schema", "observation_space", "action_space", "prelearner")  # likewise untyped
_REPEAT = "A file may not choose code to import or files to replace. If you trust it, give"


def policy_class(name: Any) -> type[Policy]:
    """The class that the user named."""
    if isinstance(name, str) and re.search("[.:]", name):
        cls = import_callable(name)
        if not (isinstance(cls, type) and issubclass(cls, Policy)):
            raise ConfigError(f"{name} is not a policy. Derive it from rlpolicy.PPO or rlpolicy.Policy.")
        return cls
    if not isinstance(name, str) or name not in MODELS:
        raise ConfigError(
            f"There is no model {name!r}.{did_you_mean(name, MODELS)} "
            f"Choose from {', '.join(MODELS)}, or give your own class as module:Name."
        )
    return MODELS[name]


def _may_overwrite(call: dict[str, Any]) -> bool:
    """Whether a callback or logger is told to use a name that may be taken, in place of finding a free one."""
    parts = [part for part in (call, call.get("init_args"), call.get("dict_kwargs")) if isinstance(part, dict)]
    return any(p.get("version") is not None or p.get("enable_version_counter", True) is not True for p in parts)


def _inert(value: Any, key: Any = None) -> bool:
    """Whether the config parser can take `value` neither for an import path nor for a file to read or replace."""
    if isinstance(value, dict):
        if key == "init_args" or "class_path" not in value:
            return all(name != "class_path" and _inert(item, name) for name, item in value.items())
        return (
            str(value["class_path"]) in _LIGHTNING_CLASSES
            and not _may_overwrite(value)
            and all(_inert(item, name) for name, item in value.items() if name != "class_path")
        )
    if isinstance(value, list | tuple):
        return all(isinstance(item, str) if key == "observation_keys" else _inert(item) for item in value)
    if isinstance(value, str) and key in _NAMES_AND_FOLDERS:
        return re.fullmatch(r"(?!/|.*(\.\.|://|::|class_path))[\w\-/{}:=. ]*", value) is not None
    if isinstance(value, str):
        return re.fullmatch(r"[\w\-, ]*|[\d:.%]+", value) is not None
    return value is None or isinstance(value, int | float)


def _options(section: str, saved: dict[str, Any], given: dict[str, Any], unsaved: list[str]) -> dict[str, Any]:
    for name in unsaved:
        if name not in given:
            raise ConfigError(f"The checkpoint could not hold {section}.{name}. Give --{section}.{name} again.")
    options = {name: value for name, value in saved.items() if name not in given or _inert(value)}
    for name, value in options.items():
        if name not in _NAMES and (
            not isinstance(name, str)
            or not name.isidentifier()
            or (name == "model_registry" and value is not None)  # it uploads the checkpoints
            or not _inert(value, name if name == "observation_keys" else None)
        ):
            raise ConfigError(
                f"The checkpoint sets {section}.{name} to {value!r:.200}. {_REPEAT} --{section}.{name} again, "
                "or the run's config.yaml as --config."
            )
    return options


def _data_record(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    state = section_of(checkpoint).get("data", {"init_args": {}, "unsaved": []})
    if not (isinstance(state, dict) and isinstance(state.get("init_args"), dict) and "unsaved" in state):
        raise CheckpointError("The checkpoint's record of its environment is damaged. Use an earlier one.")
    return dict(state["init_args"]), state["unsaved"]


def saved_data(checkpoint: dict[str, Any], given: dict[str, Any], to_resume: bool = False) -> dict[str, Any]:
    """The DataModule's arguments, to go under the `given` ones. Those about files come only `to_resume`."""
    saved, unsaved = _data_record(checkpoint)
    files = {name: saved.pop(name) for name in _ABOUT_FILES if name in saved} if "path" in saved else {}
    if not to_resume:
        files, unsaved = {}, [name for name in unsaved if name not in _ABOUT_FILES]
    elif not files and given.get("path") is not None:
        raise ConfigError("The checkpoint's run was in an environment. To go on from recorded data, use --init_from.")
    elif files.get("prelearner") is not None and "prelearner" not in given:
        raise ConfigError(f"The checkpoint's prelearner is {files['prelearner']!r:.200}. {_REPEAT} --data.prelearner.")
    elif not isinstance(files.get("schema"), dict | None):
        raise CheckpointError("The checkpoint's schema is damaged. Use an earlier one.")
    files = {name: value for name, value in files.items() if name not in given}
    needs_none = to_resume and "env" not in unsaved and (files or given.get("path"))
    if given.get("env") is None and saved.get("env") is None and not needs_none:
        raise ConfigError("The checkpoint does not name its environment. Give it as --env.")
    environment, is_same = _saved_environment(saved, given)
    others = {name: value for name, value in saved.items() if name not in environment}
    return _options("data", others, given, unsaved if is_same else []) | files | environment


def _saved_environment(saved: dict[str, Any], given: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """`env`, `env_kwargs` and `wrappers`, and whether the user's environment is the saved one."""
    env, kwargs, wrappers = (saved.get(name) for name in ("env", "env_kwargs", "wrappers"))
    is_same = True
    if given.get("env") is None:
        if env is not None and not is_known_env(env):
            raise ConfigError(f"The checkpoint's environment is {env!r:.200}. {_REPEAT} it again as --env.")
    elif isinstance(env, str) and re.split("[.:]", env)[-1] != re.split("[.:]", str(given["env"]))[-1]:
        if kwargs or wrappers:
            print(f"The env_kwargs and wrappers saved for {env!r:.200} are left out.", file=sys.stderr)
        kwargs, wrappers, is_same = None, None, False
    if "wrappers" not in given and not are_known_wrappers(wrappers):
        raise ConfigError(f"The checkpoint's wrappers are {wrappers!r:.200}. {_REPEAT} them again as --data.wrappers.")
    return {"env": env, "env_kwargs": kwargs, "wrappers": wrappers}, is_same


def _saved_model(policy: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The policy's arguments. Those of a `MultiAgent`'s members come merged with the `given` ones."""
    saved = dict(policy["init_args"])
    members = (
        {"policies": specs_from(saved.pop("policies"), given.pop("policies", None))} if "policies" in saved else {}
    )
    for name, spec in members.get("policies", {}).items():
        if isinstance(spec, dict) and "checkpoint" in spec:
            raise ConfigError(
                f"A resumed run keeps the weights that it has for {name!r}. To change that policy, start a new run "
                "and give each of the others as {checkpoint: THIS_RUN, policy: NAME}."
            )
    return _options("model", saved, given, policy["unsaved"]) | members


def saved_settings(checkpoint: dict[str, Any], path: Path, given: dict[str, Any], rest: list[str]) -> dict[str, Any]:
    """The settings of the run that wrote `checkpoint`, to go under the `given` ones and the flags in `rest`."""
    section = section_of(checkpoint)
    config = section.get("config", {})
    if not isinstance(config, dict) or not isinstance(config.get("trainer", {}), dict):
        raise CheckpointError("The checkpoint's config is damaged. Use an earlier one.")
    policy, trainer = section["policy"], dict(config.get("trainer", {}))
    if trainer.get("record_dir") is not None and "record_dir" not in given.get("trainer", {}):
        raise ConfigError(
            f"The run recorded its steps in {trainer['record_dir']!r:.200}, and a file may not choose where to write. "
            "Give --trainer.record_dir again, or to stop recording, --trainer.record_dir null."
        )
    for folder in ("default_root_dir", "timeline_dir", "record_dir"):  # a file does not choose where to write
        trainer.pop(folder, None)
    if given.get("total_steps") is not None:  # the user's new end replaces every old one
        trainer = {
            name: value for name, value in trainer.items() if name not in ("max_epochs", "max_steps", "max_time")
        }
    typed = [name for name in OBJECT_OPTIONS if any(flag.startswith(f"--trainer.{name}") for flag in rest)]
    evaluation = take_saved_evaluation(trainer, given.get("trainer", {}))
    trainer = _options("trainer", trainer, given.get("trainer", {}) | dict.fromkeys(typed), []) | evaluation
    if path.resolve().match("version_*/checkpoints/*"):  # the new run goes beside the old one
        trainer["default_root_dir"] = str(path.parents[2] if path.match("version_*/*/*") else path.resolve().parents[2])
    own = {name: config.get(name) for name in ("total_steps", "seed_everything")}
    return _options("config", own, given, []) | {
        "model": _saved_model(policy, given.get("model", {})),
        "data": saved_data(checkpoint, given.get("data", {}), to_resume=True),
        "trainer": trainer,
    }


def saved_reading(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The options with which the checkpoint's run read its files, if it read any."""
    saved, unsaved = _data_record(checkpoint)
    if not isinstance(saved.get("schema"), dict | None):
        raise CheckpointError("The checkpoint's schema is damaged. Use an earlier one.")
    own = {name: saved.get(name) for name in ("schema", "action_units", "dones", "prelearner")}
    return own | dict.fromkeys(set(unsaved) & {"prelearner"}, True)


def starting_class(checkpoint: dict[str, Any], given: dict[str, Any]) -> type[Policy]:
    """The algorithm of a run that begins from a checkpoint: the same, or with no files, the one that it can start."""
    cls = saved_class(checkpoint)
    if cls.learns_from != "offline" or given.get("data", {}).get("path") is not None:
        return cls
    if not issubclass(cls, MODELS["CQL"]):
        return MODELS["PPO"]
    return MODELS["DQN" if section_of(checkpoint)["spaces"]["action"].get("type") == "Discrete" else "SAC"]


def _layout(description: dict[str, Any], cls: type[Policy], given: dict[str, Any]) -> dict[str, Any]:
    """The saved network options that `cls` takes."""
    takes = option_names(cls)
    return _options("model", {k: v for k, v in network_options_of(description).items() if k in takes}, given, [])


def _with_layout(spec: Any, description: dict[str, Any] | None) -> Any:
    """A member that the user named, with the network options of the saved policy that it begins from."""
    spec = {"class_path": spec} if isinstance(spec, str) and spec != "random" else spec
    if description is None or not isinstance(spec, dict) or {"checkpoint", "script", "past"} & set(spec):
        return spec
    own = {**(spec.get("init_args") or {}), **{k: v for k, v in spec.items() if k not in ("class_path", "init_args")}}
    name = spec.get("class_path", "PPO")
    return {"class_path": name, "init_args": _layout(description, policy_class(name), own) | own}


def starting_settings(checkpoint: dict[str, Any], cls: type[Policy], given: dict[str, Any]) -> dict[str, Any]:
    """What a new run of `cls` takes from the checkpoint that it begins from: its networks' layout and environment.

    A `MultiAgent`'s members in `given` get their layouts in place.
    """
    section, model, data = section_of(checkpoint), given.get("model", {}), given.get("data", {})
    members, is_offline, layout = members_of(section), data.get("path") is not None, {}
    if not issubclass(cls, MODELS["MultiAgent"]):
        layout = _layout(next(iter(members.values())), cls, model) if len(members) == 1 else {}
    elif isinstance(specs := model.get("policies"), dict):
        model["policies"] = {k: _with_layout(spec, members.get(k, members.get(""))) for k, spec in specs.items()}
        if "" not in members and set(specs) == set(section["policy"]["init_args"].get("policies", ())):
            layout = {"mapping": section["policy"]["init_args"].get("mapping")}
    elif "" not in members:
        if section["counters"].get("offline") and not is_offline:
            raise ConfigError(
                "The checkpoint's policies learned from recorded data. Give --data.path, or name the algorithms "
                f"that go on from them, as in --model.policies '{{{next(iter(members))}: PPO, …}}'."
            )
        layout = _saved_model(section["policy"], dict(model))
    saved = _data_record(checkpoint)[0]
    names = ["observation_keys"] if is_offline else ["observation_keys", "max_entities"]
    seen = _options("data", {name: saved[name] for name in names if saved.get(name) is not None}, data, [])
    if saved.get("env") is None or (is_offline and data.get("env") is None and not is_known_env(saved["env"])):
        return {"model": layout, "data": seen}
    return {"model": layout, "data": seen | _saved_environment(saved, data)[0]}
