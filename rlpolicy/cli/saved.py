"""The settings that a checkpoint supplies, to go under the user's.

A checkpoint may come from anyone, so it never chooses code to import or files to replace. The user must give such
settings again. Throughout, `saved` is what the checkpoint holds and `given` is what the user has set.
"""

import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlpolicy.arguments import option_names
from rlpolicy.callbacks.job import EXECUTION_OPTIONS
from rlpolicy.callbacks.run_folder import last_checkpoints, means_last
from rlpolicy.checkpoints.files import locate, read_checkpoint
from rlpolicy.checkpoints.format import section_of
from rlpolicy.cli.config import Settings, describes_a_job, merged, root_folder
from rlpolicy.cli.parser import OBJECT_OPTIONS, CommandLine
from rlpolicy.credentials import hidden
from rlpolicy.data.demonstrations import reading_options
from rlpolicy.envs.factory import are_known_wrappers, is_known_env
from rlpolicy.errors import CheckpointError, ConfigError, did_you_mean
from rlpolicy.imports import import_callable
from rlpolicy.loading import MODELS, members_of, saved_network_options
from rlpolicy.multiagent.specs import specs_from
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.saving import refuse_other_class, saved_class
from rlpolicy.storage import AnyPath, as_path, is_url

Checkpoint = dict[str, Any]

_LIGHTNING_CLASSES = {
    "lightning.pytorch.callbacks.EarlyStopping",
    "lightning.pytorch.callbacks.LearningRateMonitor",
    "lightning.pytorch.callbacks.ModelCheckpoint",
    "lightning.pytorch.callbacks.Timer",
    "lightning.pytorch.loggers.CSVLogger",
    "lightning.pytorch.loggers.TensorBoardLogger",
}
_NAMES_AND_FOLDERS = ("monitor", "filename", "dirpath", "save_dir", "name")  # arguments of those classes
# `fit` hands the next three groups on untyped, so jsonargparse never takes them for code.
_NAMING_OPTIONS = ("episode_metrics", "curriculum", "mapping", "policies_to_train", "per_policy")
_FILE_OPTIONS = ("path", "schema", "observation_space", "action_space", "prelearner", "demonstrations")
_EVAL_OPTIONS = ("eval_env", "eval_env_kwargs", "eval_wrappers", "eval_scenarios", "eval_opponents", "best_metric")
_KNOWN_OPPONENTS = (None, "random", "rlpolicy.envs.connect_four:win_or_block")
KNOWN_ENCODERS = (None, "rlpolicy.networks.connect_four:ColumnEncoder")
_REPEAT = "A file may not choose code to import or files to replace. If you trust it, give"


class RunStart(NamedTuple):
    """What `fit` starts from.

    Attributes:
        policy_class: The algorithm.
        class_path: Its name as the user wrote it, if they did.
        settings: The user's, over those that a checkpoint supplies.
        newest: The checkpoint that `--ckpt_path last` means, if the command describes no job of its own.
    """

    policy_class: type[Policy]
    class_path: str | None
    settings: Settings
    newest: AnyPath | None


def run_start(line: CommandLine) -> RunStart:
    """Work out whether `fit` starts afresh, resumes a run, or begins from a checkpoint's weights."""
    given = line.settings | {"model": dict(line.settings.get("model", {}))}
    class_path = given["model"].pop("class_path", None)
    cls = None if class_path is None else policy_class(class_path)
    resumed, newest, saved = given.get("ckpt_path"), None, {}
    if means_last(resumed):  # for a command that describes a whole job, the Trainer finds that job's checkpoint
        resumed = newest = None if describes_a_job(given) else _newest_checkpoint(given)
    if resumed is not None:
        path = locate(str(resumed))
        checkpoint = read_checkpoint(path)
        cls = cls or saved_class(checkpoint)
        refuse_other_class(checkpoint, cls)
        if line.flags.get("init_from") is not None:
            raise ConfigError("--ckpt_path resumes a run, and --init_from begins a new one. Give one of them.")
        given.pop("init_from", None)  # the run's own config tells how it began
        if newest is not None:
            _refuse_changes(checkpoint, given, newest.parents[1])
        try:
            saved = _resume_settings(checkpoint, path, given, line.rest)
        except ConfigError as error:
            if newest is None:
                raise
            # With --env added, the command would describe a job of its own.
            raise ConfigError(f"{error} Then write --ckpt_path {newest.parents[1]} in place of last.") from None
    elif given.get("init_from") is not None:
        checkpoint = read_checkpoint(str(given["init_from"]))
        cls = cls or _warm_start_class(checkpoint, given)
        saved = _warm_start_settings(checkpoint, cls, given)
    return RunStart(cls or policy_class("PPO"), class_path, merged(saved, given), newest)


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


# Which saved values are safe


def _safe_options(section: str, saved: Settings, given: Settings, unsaved: Sequence[str] = ()) -> Settings:
    """The `saved` options of a section. An unsafe one, or one that the checkpoint could not hold, must be `given`."""
    for name in unsaved:
        if name not in given:
            raise ConfigError(f"The checkpoint could not hold {section}.{name}. Give --{section}.{name} again.")
    options = {name: value for name, value in saved.items() if name not in given or _is_safe(value)}
    for name, value in options.items():
        if not _is_safe_option(name, value):
            raise ConfigError(
                f"The checkpoint sets {section}.{name} to {value!r:.200}. {_REPEAT} --{section}.{name} again, "
                "or the run's config.yaml as --config."
            )
    return options


def _is_safe_option(name: Any, value: Any) -> bool:
    if name in _NAMING_OPTIONS or (name == "encoder" and value in KNOWN_ENCODERS):
        return True
    if name == "restart_on" and isinstance(value, list):  # these names are compared, and never imported
        return all(isinstance(kind, str) and re.fullmatch(r"[\w.]+", kind) for kind in value)
    if name == "model_registry":  # it uploads the checkpoints
        return value is None
    key = name if name == "observation_keys" else None
    return isinstance(name, str) and name.isidentifier() and _is_safe(value, key)


def _is_safe(value: Any, key: Any = None) -> bool:
    """Whether jsonargparse can take `value` neither for an import path nor for a file to read or replace."""
    if isinstance(value, dict):
        if key == "init_args" or "class_path" not in value:
            return all(name != "class_path" and _is_safe(item, name) for name, item in value.items())
        return (
            str(value["class_path"]) in _LIGHTNING_CLASSES
            and not _may_overwrite(value)
            and all(_is_safe(item, name) for name, item in value.items() if name != "class_path")
        )
    if isinstance(value, list | tuple):
        return all(isinstance(item, str) if key == "observation_keys" else _is_safe(item) for item in value)
    if isinstance(value, str) and key in _NAMES_AND_FOLDERS:  # a name, or a path below the current folder
        return re.fullmatch(r"(?!/|.*(\.\.|://|::|class_path))[\w\-/{}:=. ]*", value) is not None
    if isinstance(value, str):  # plain words, a duration or a percentage
        return re.fullmatch(r"[\w\-, ]*|[\d:.%]+", value) is not None
    return value is None or isinstance(value, int | float)


def _may_overwrite(call: Settings) -> bool:
    """Whether a callback or logger is told to use a name that may be taken, in place of finding a free one."""
    parts = [part for part in (call, call.get("init_args"), call.get("dict_kwargs")) if isinstance(part, dict)]
    return any(p.get("version") is not None or p.get("enable_version_counter", True) is not True for p in parts)


def eval_options_with_own_code(trainer: Settings) -> list[str]:
    """The Trainer's evaluation options that would open a file, or import anything but the known packages."""
    env, wrappers = trainer.get("eval_env"), trainer.get("eval_wrappers")
    is_known = {"eval_env": env is None or is_known_env(env), "eval_wrappers": are_known_wrappers(wrappers)}
    opponents = trainer.get("eval_opponents") or {}
    is_known["eval_opponents"] = isinstance(opponents, dict) and all(x in _KNOWN_OPPONENTS for x in opponents.values())
    return [name for name in is_known if not is_known[name]]


# The DataModule's options


def saved_data(checkpoint: Checkpoint, given: Settings) -> Settings:
    """The DataModule's options that say where to play the checkpoint's policy. None of them is about files."""
    saved, _, unsaved = _data_record(checkpoint)
    return _environment_options(saved, given, [name for name in unsaved if name not in _FILE_OPTIONS], needs_env=True)


def saved_reading(checkpoint: Checkpoint) -> Settings:
    """The options with which the checkpoint's run read its files, if it read any."""
    saved, files, unsaved = _data_record(checkpoint)
    _check_schema(saved | files)
    reading = {name: (saved | files).get(name) for name in ("schema", "action_units", "dones", "prelearner")}
    return reading | ({"prelearner": True} if "prelearner" in unsaved else {})


def _resumed_data(checkpoint: Checkpoint, given: Settings) -> Settings:
    saved, files, unsaved = _data_record(checkpoint)
    is_offline = "path" in files
    if not is_offline and given.get("path") is not None:
        raise ConfigError("The checkpoint's run was in an environment. To go on from recorded data, use --init_from.")
    if files.get("prelearner") is not None and "prelearner" not in given:
        raise ConfigError(f"The checkpoint's prelearner is {files['prelearner']!r:.200}. {_REPEAT} --data.prelearner.")
    for name, reading in (("path", files), ("demonstrations", reading_options(files.get("demonstrations")))):
        paths = reading.get("path")
        if name not in given and any(map(is_url, paths if isinstance(paths, list | tuple) else [paths])):
            raise ConfigError(
                f"The checkpoint's run read {paths!r:.200}, and a file may not choose a server to ask. If you trust "
                f"it, give --data.{name} again, or the run's config.yaml as --config."
            )
        _check_schema(reading)
    options = _environment_options(saved, given, unsaved, needs_env="env" in unsaved or not is_offline)
    return options | {name: value for name, value in files.items() if name not in given}


def _data_record(checkpoint: Checkpoint) -> tuple[Settings, Settings, list[str]]:
    """The DataModule's saved options, apart from them those about files, and the names that it could not save."""
    record = section_of(checkpoint).get("data", {"init_args": {}, "unsaved": []})
    if not (isinstance(record, dict) and isinstance(record.get("init_args"), dict) and "unsaved" in record):
        raise CheckpointError("The checkpoint's record of its environment is damaged. Use an earlier one.")
    saved = dict(record["init_args"])
    about_files = _FILE_OPTIONS if "path" in saved else ("demonstrations",)
    files = {name: saved.pop(name) for name in about_files if name in saved}
    return saved, files, record["unsaved"]


def _check_schema(options: Settings) -> None:
    if not isinstance(options.get("schema"), dict | None):  # a run saves the schema, never the name of a file
        raise CheckpointError("The checkpoint's schema is damaged. Use an earlier one.")


def _environment_options(saved: Settings, given: Settings, unsaved: list[str], needs_env: bool) -> Settings:
    if needs_env and given.get("env") is None and saved.get("env") is None:
        raise ConfigError("The checkpoint does not name its environment. Give it as --env.")
    environment = _saved_environment(saved, given)
    others = {name: value for name, value in saved.items() if name not in environment}
    return _safe_options("data", others, given, [] if _is_another_env(saved, given) else unsaved) | environment


def _is_another_env(saved: Settings, given: Settings) -> bool:
    """Whether the user names another environment. Only the last part counts, since a class may have moved."""
    old, new = saved.get("env"), given.get("env")
    return isinstance(old, str) and new is not None and re.split("[.:]", old)[-1] != re.split("[.:]", str(new))[-1]


def _saved_environment(saved: Settings, given: Settings) -> Settings:
    """`env`, `env_kwargs` and `wrappers`."""
    env, kwargs, wrappers = (saved.get(name) for name in ("env", "env_kwargs", "wrappers"))
    if given.get("env") is None and env is not None and not is_known_env(env):
        raise ConfigError(f"The checkpoint's environment is {env!r:.200}. {_REPEAT} it again as --env.")
    if _is_another_env(saved, given):
        if kwargs or wrappers:
            print(f"The env_kwargs and wrappers saved for {env!r:.200} are left out.", file=sys.stderr)
        kwargs = wrappers = None
    if "wrappers" not in given and not are_known_wrappers(wrappers):
        raise ConfigError(f"The checkpoint's wrappers are {wrappers!r:.200}. {_REPEAT} them again as --data.wrappers.")
    return {"env": env, "env_kwargs": kwargs, "wrappers": wrappers}


# Resuming a run


def _newest_checkpoint(given: Settings) -> AnyPath:
    root = as_path(root_folder(given))
    if not (files := last_checkpoints([root])):
        raise ConfigError(
            f"There is no checkpoint in {root} to resume. Give --trainer.default_root_dir, or to start afresh, --env."
        )
    return files[0]


def _refuse_changes(checkpoint: Checkpoint, given: Settings, folder: AnyPath) -> None:
    """A run that goes on in its own folder keeps its settings."""
    section = section_of(checkpoint)
    for part, record in (("model", section["policy"]), ("data", section.get("data", {}))):
        saved = hidden(record.get("init_args", {}))
        may_be_given = ("policies", "encoder", "wrappers", *EXECUTION_OPTIONS, *record.get("unsaved", ()))
        for name, value in merged(saved, hidden(given.get(part, {}))).items():
            if name in given.get(part, {}) and name not in may_be_given and value != saved.get(name):
                raise ConfigError(
                    f"--ckpt_path last goes on in the run's own folder, so {part}.{name} cannot change. To resume "
                    f"with another value in a new folder, write --ckpt_path {folder}."
                )


def _resume_settings(checkpoint: Checkpoint, path: AnyPath, given: Settings, rest: list[str]) -> Settings:
    """The settings of the run that wrote `checkpoint`, to go under the `given` ones and the flags in `rest`."""
    section = section_of(checkpoint)
    config = section.get("config", {})
    if not isinstance(config, dict) or not isinstance(config.get("trainer", {}), dict):
        raise CheckpointError("The checkpoint's config is damaged. Use an earlier one.")
    objects = [name for name in OBJECT_OPTIONS if any(flag.startswith(f"--trainer.{name}") for flag in rest)]
    trainer = _saved_trainer(config.get("trainer", {}), given.get("trainer", {}) | dict.fromkeys(objects))
    if given.get("total_steps") is not None:  # the user's new end replaces every old one
        trainer = {name: x for name, x in trainer.items() if name not in ("max_epochs", "max_steps", "max_time")}
    if (root := _root_of(path)) is not None:  # the new run goes beside the old one
        trainer["default_root_dir"] = str(root)
    top_level = {name: config.get(name) for name in ("total_steps", "seed_everything")}
    return _safe_options("config", top_level, given) | {
        "model": _saved_model(section["policy"], given["model"]),
        "data": _resumed_data(checkpoint, given.get("data", {})),
        "trainer": trainer,
    }


def _root_of(checkpoint: AnyPath) -> AnyPath | None:
    """The folder that holds the checkpoint's `version_N`, unless that is a place where policies are published."""
    real = checkpoint.resolve()
    is_in_a_run = real.parent.name == "checkpoints" and real.parent.parent.name.startswith("version_")
    if not is_in_a_run or re.match(r"(hf|https?)://|.*::.*://|.*://.*::", str(real)):
        return None
    return (checkpoint if checkpoint.parent.parent.name.startswith("version_") else real).parents[2]


def _saved_trainer(saved: Settings, given: Settings) -> Settings:
    if saved.get("record_dir") is not None and "record_dir" not in given:
        raise ConfigError(
            f"The run recorded its steps in {saved['record_dir']!r:.200}, and a file may not choose where to write. "
            "Give --trainer.record_dir again, or to stop recording, --trainer.record_dir null."
        )
    evaluation = _saved_evaluation({name: saved[name] for name in _EVAL_OPTIONS if name in saved}, given)
    left_out = ("default_root_dir", "timeline_dir", "record_dir", *_EVAL_OPTIONS)
    return _safe_options("trainer", {name: x for name, x in saved.items() if name not in left_out}, given) | evaluation


def _saved_evaluation(saved: Settings, given: Settings) -> Settings:
    if isinstance(saved.get("eval_scenarios"), str):  # a run saves the list, never the name of a file to read
        raise CheckpointError("The checkpoint's eval_scenarios are damaged. Use an earlier one.")
    options = {name: value for name, value in saved.items() if name not in given or name == "eval_env_kwargs"}
    if given.get("eval_env", saved.get("eval_env")) != saved.get("eval_env"):
        options.pop("eval_env_kwargs", None)  # they were another environment's
    if isinstance(added := given.get("eval_opponents"), dict) and isinstance(old := saved.get("eval_opponents"), dict):
        options["eval_opponents"] = {name: spec for name, spec in old.items() if str(name) not in map(str, added)}
    for name in eval_options_with_own_code(options):
        raise ConfigError(
            f"The checkpoint sets trainer.{name} to {options[name]!r:.200}. A file may not choose what to load. "
            f"If you trust it, give --trainer.{name} again, or the run's config.yaml as --config."
        )
    return options


def _saved_model(record: Settings, given: Settings) -> Settings:
    """The policy's options. A `MultiAgent`'s `policies` are taken out of `given`, and merged into the result."""
    saved, members = dict(record["init_args"]), {}
    if "policies" in saved:
        members["policies"] = specs_from(saved.pop("policies"), given.pop("policies", None))
    for name, spec in members.get("policies", {}).items():
        if isinstance(spec, dict) and "checkpoint" in spec:
            raise ConfigError(
                f"A resumed run keeps the weights that it has for {name!r}. To change that policy, start a new run "
                "and give each of the others as {checkpoint: THIS_RUN, policy: NAME}."
            )
    return _safe_options("model", saved, given, record["unsaved"]) | members


# Beginning a new run from a checkpoint's weights


def _warm_start_class(checkpoint: Checkpoint, given: Settings) -> type[Policy]:
    """The checkpoint's algorithm. If that needs files and none are given, the online one that can go on from it."""
    cls = saved_class(checkpoint)
    if cls.learns_from != "offline" or given.get("data", {}).get("path") is not None:
        return cls
    if issubclass(cls, MODELS["TD3"]):
        return MODELS["TD3"]
    if not issubclass(cls, MODELS["CQL"]):
        return MODELS["PPO"]
    return MODELS["DQN" if section_of(checkpoint)["spaces"]["action"].get("type") == "Discrete" else "SAC"]


def _warm_start_settings(checkpoint: Checkpoint, cls: type[Policy], given: Settings) -> Settings:
    """What a new run of `cls` takes from the checkpoint: the layout of its networks, and its environment."""
    given_data = given.get("data", {})
    is_offline = given_data.get("path") is not None
    model = _warm_start_model(section_of(checkpoint), cls, given["model"], is_offline)
    saved = _data_record(checkpoint)[0]
    names = ["observation_keys"] if is_offline else ["observation_keys", "max_entities"]
    data = _safe_options("data", {name: saved[name] for name in names if saved.get(name) is not None}, given_data)
    env = saved.get("env")
    # On recorded data an environment is optional, so one that the user would have to name again is left out.
    if env is not None and (not is_offline or given_data.get("env") is not None or is_known_env(env)):
        data |= _saved_environment(saved, given_data)
    return {"model": model, "data": data}


def _warm_start_model(section: Settings, cls: type[Policy], given: Settings, is_offline: bool) -> Settings:
    """The policy's options. The `policies` in `given` get their layouts in place."""
    members, saved = members_of(section), section["policy"]["init_args"]
    is_lone = "" in members
    if not issubclass(cls, MODELS["MultiAgent"]):
        return _network_options(next(iter(members.values())), cls, given) if len(members) == 1 else {}
    if isinstance(specs := given.get("policies"), dict):
        given["policies"] = {k: _with_networks(spec, members.get(k, members.get(""))) for k, spec in specs.items()}
        return {"mapping": saved.get("mapping")} if not is_lone and set(specs) == set(saved.get("policies", ())) else {}
    if is_lone:
        return {}
    if section["counters"].get("offline") and not is_offline:
        raise ConfigError(
            "The checkpoint's policies learned from recorded data. Give --data.path, or name the algorithms "
            f"that go on from them, as in --model.policies '{{{next(iter(members))}: PPO, …}}'."
        )
    return _saved_model(section["policy"], dict(given))


def _network_options(description: Settings, cls: type[Policy], given: Settings) -> Settings:
    """The saved network options that `cls` takes."""
    takes = option_names(cls)
    return _safe_options("model", {k: v for k, v in saved_network_options(description).items() if k in takes}, given)


def _with_networks(spec: Any, description: Settings | None) -> Any:
    """A member that the user named, with the network options of the saved policy that it begins from."""
    spec = {"class_path": spec} if isinstance(spec, str) and spec != "random" else spec
    if description is None or not isinstance(spec, dict) or {"checkpoint", "script", "past"} & set(spec):
        return spec
    own = {**(spec.get("init_args") or {}), **{k: v for k, v in spec.items() if k not in ("class_path", "init_args")}}
    name = spec.get("class_path", "PPO")
    return {"class_path": name, "init_args": _network_options(description, policy_class(name), own) | own}
