"""Settings: the nested dict that config files, flags and checkpoints each supply a layer of.

Layers are merged here, and not by jsonargparse, for three reasons. The merged settings choose the classes that its
parser is built from. It replaces a dict such as `env_kwargs` whole, where a flag must change one key. And it would
import any `class_path` inside a value.
"""

import os
import re
from pathlib import Path
from typing import Any

from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.storage import AnyPath, RemotePath, as_path, is_file
from rlpolicy.yaml_files import MAX_DEPTH, parse_yaml, read_yaml

Settings = dict[str, Any]
"""Such as `{"total_steps": 1000, "model": {"class_path": "PPO", "lr": 3e-4}, "data": {"env": "CartPole-v1"}}`."""

SECTIONS = ("model", "data", "trainer")

_ALIASES = {
    "env": "data.env",
    "seed": "seed_everything",
    "trainer.total_steps": "total_steps",
    "model": "model.class_path",
}


def shipped_configs() -> dict[str, Path]:
    """The configs that come with rlpolicy, by names such as `ppo/cartpole`."""
    package = Path(__file__).resolve().parents[1]
    root = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.glob("*/*.yaml"))}


def _locate(name: str) -> AnyPath:
    path = as_path(name)
    if isinstance(path, RemotePath) or (os.path.exists(path) and not path.is_dir()):
        return path
    shipped = shipped_configs()
    short = path.as_posix().removeprefix("configs/").removesuffix(".yaml")
    if short not in shipped:
        raise ConfigError(
            f"There is no config file {name!r}.{did_you_mean(short, shipped)} "
            f"These come with rlpolicy: {', '.join(shipped)}."
        )
    return shipped[short]


def read_config(name: str) -> dict[str, Any]:
    """The content of a YAML or JSON file, or of the shipped config of that name, as it is written."""
    path = _locate(name)
    config = read_yaml(path)
    if not isinstance(config, dict):
        found = "is empty" if config is None else f"holds {config!r:.60}"
        raise ConfigError(f"{path} {found}. A config has lines such as `total_steps: 100000`.")
    return config["fit"] if list(config) == ["fit"] and isinstance(config["fit"], dict) else config


def read_settings(name: str) -> Settings:
    """The settings in a config, whichever way it spells them."""
    settings: Settings = {}
    seen: dict[str, Any] = {}
    for written_key, written_value in read_config(name).items():
        for key, value in options_in(str(written_key), written_value):
            if seen.setdefault(key, value) != value:
                raise ConfigError(f"{name} sets {key} twice, under different names. Keep one.")
            settings = with_option(settings, key, value)
    return settings


def read_schema(given: Any) -> dict[str, Any] | None:
    """The schema of recorded data, from a YAML file, from YAML text, or from settings that are parsed already."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = parse_yaml(given, "the schema")
    elif isinstance(given, str) and is_file(as_path(given)):
        given = read_config(given)
    if not isinstance(given, dict | None):
        raise ConfigError(f"The schema {given!r:.200} is neither a file nor like '{{obs: state, rewards: profit}}'.")
    return given


def canonical(key: str) -> str:
    """The one name of an option: `model.lr` for `model.init_args.lr`, and `data.env` for `env`."""
    key = re.sub(r"^(model|data)\.init_args\.", r"\1.", key)
    return _ALIASES.get(key, key)


def options_in(key: str, value: Any) -> list[tuple[str, Any]]:
    """The canonical names and the values that `key: value` sets. That is one option, unless `key` is a section."""
    if key.removesuffix(".init_args") in SECTIONS and isinstance(value, dict | None):
        return [option for name, item in (value or {}).items() for option in options_in(f"{key}.{name}", item)]
    if key in ("data", "trainer"):
        raise ConfigError(f"{key} must hold options, such as data.env or trainer.devices, but it is {value!r}.")
    return [(canonical(key), value)]


def with_option(settings: Settings, key: str, value: Any) -> Settings:
    """`settings` with `value` merged in at the dotted `key`."""
    if key.count(".") >= MAX_DEPTH:
        raise ConfigError(f"The option {key:.40}… is past the limit of {MAX_DEPTH} levels.")
    for name in reversed(key.split(".")):
        value = {name: value}
    return merged(settings, value)


def merged(base: Settings, over: Settings) -> Settings:
    """`base` with the values of `over`. Dicts merge key by key, unless the new one names a class of its own."""
    result = dict(base)
    for key, new in over.items():
        old = base.get(key)
        if isinstance(new, dict):
            if key == "exploration" and isinstance(old, str):  # a name, and now options for it
                old = {"type": old}
            if key == "policies" and isinstance(old, dict):
                old = {name: _kept_of_member(member, new.get(name)) for name, member in old.items()}
            if isinstance(old, dict) and (key == "model" or "class_path" not in new):
                new = merged(old, new)
        result[key] = new
    return result


def _kept_of_member(member: Any, change: Any) -> Any:
    """What stays of a `MultiAgent`'s member under a change: nothing if it is replaced, its class if it gets options."""
    if not isinstance(change, dict):
        return member
    old_keys = set(member) if isinstance(member, dict) else set()
    if {"checkpoint", "script", "past"} & (set(change) - old_keys):
        return None
    return {"class_path": member} if isinstance(member, str) else member


def describes_a_job(settings: Settings) -> bool:
    """Whether a run can start from these alone, without the settings in a checkpoint that it resumes."""
    data = settings.get("data", {})
    return any(source is not None for source in (data.get("env"), data.get("path"), settings.get("init_from")))


def root_folder(settings: Settings) -> str:
    """The folder that holds the runs."""
    return str(settings.get("trainer", {}).get("default_root_dir") or "runs")
