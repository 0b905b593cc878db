"""One nested dict of settings from config files and flags, in all the spellings that they may have."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlpolicy.cli import yaml_text
from rlpolicy.cli.config_files import read_config
from rlpolicy.errors import ConfigError

SECTIONS = ("model", "data", "trainer")
OBJECT_OPTIONS = ("callbacks", "logger", "plugins", "profiler")

_ALIASES = {
    "env": "data.env",
    "seed": "seed_everything",
    "trainer.total_steps": "total_steps",
    "model": "model.class_path",
}
_TEXT = ("config", "ckpt_path", "init_from", "data.path", "data.env", "model.class_path", "trainer.default_root_dir")
_TEXT_OR_NULL = ("trainer.record_dir", "trainer.eval_scenarios")
_OWN = ("config", "ckpt_path", "init_from", "total_steps", "seed_everything")


@dataclass
class CommandLine:
    """What the user asked for.

    Attributes:
        files: The settings of the config files; a later file wins.
        flags: The settings of the flags, which win over every file.
        rest: The arguments left for the command's own parser.
    """

    files: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, Any] = field(default_factory=dict)
    rest: list[str] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, Any]:
        """Files and flags together."""
        return merged(self.files, self.flags)


def describes_a_job(settings: dict[str, Any]) -> bool:
    """Whether a run can start from these alone, without the settings in a checkpoint that it resumes."""
    data = settings.get("data", {})
    return any(source is not None for source in (data.get("env"), data.get("path"), settings.get("init_from")))


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`base` with the values of `over`. Dicts merge key by key, unless one names a class of its own."""
    result = dict(base)
    for key, value in over.items():
        if key == "exploration" and isinstance(value, dict) and isinstance(base.get(key), str):
            base = base | {key: {"type": base[key]}}  # a name, and then options for it
        if key == "policies" and isinstance(value, dict) and isinstance(base.get(key), dict):
            base = base | {key: {name: _under(spec, value.get(name)) for name, spec in base[key].items()}}
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both and (key == "model" or "class_path" not in value) else value
    return result


def _under(member: Any, change: Any) -> Any:
    """What stays of a `MultiAgent`'s member under a change: nothing if it is replaced, its class if it gets options."""
    if not isinstance(change, dict):
        return member
    if {"checkpoint", "script", "past"} & set(change) - set(member if isinstance(member, dict) else ()):
        return None
    return {"class_path": member} if isinstance(member, str) else member


def _canonical(key: str) -> str:
    key = re.sub(r"^(model|data)\.init_args\.", r"\1.", key)
    return _ALIASES.get(key, key)


def _nested(key: str, value: Any) -> dict[str, Any]:
    if key.count(".") >= yaml_text.MAX_DEPTH:
        raise ConfigError(f"The option {key:.40}… is past the limit of {yaml_text.MAX_DEPTH} levels.")
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def _entries(key: str, value: Any) -> list[tuple[str, Any]]:
    """A section's options, with dotted names; their values are left whole."""
    if key.removesuffix(".init_args") in SECTIONS and isinstance(value, dict | None):
        return [entry for name, item in (value or {}).items() for entry in _entries(f"{key}.{name}", item)]
    if key in ("data", "trainer"):
        raise ConfigError(f"{key} must hold options, such as data.env or trainer.devices, but it is {value!r}.")
    return [(_canonical(key), value)]


def _from_file(name: str) -> dict[str, Any]:
    entries = [entry for key, value in read_config(name).items() for entry in _entries(str(key), value)]
    settings: dict[str, Any] = {}
    seen: dict[str, Any] = {}
    for key, value in entries:
        if seen.setdefault(key, value) != value:
            raise ConfigError(f"{name} sets {key} twice, under different names. Keep one.")
        settings = merged(settings, _nested(key, value))
    return settings


def _is_ours(key: str) -> bool:
    """The others go to jsonargparse, which appends to lists and builds objects from several flags."""
    section, *names = key.split(".")
    if key.endswith("+"):
        return key == "data.wrappers+"
    if section == "trainer":
        return names[:1] == ["eval_env_kwargs"] or (len(names) <= 1 and not set(names) & set(OBJECT_OPTIONS))
    return (section in SECTIONS and names[-1:] != ["help"]) or key in _OWN


def _value(key: str, text: str) -> Any:
    if text[:1] in ("[", "{") or (text[:1] in ("'", '"') and key not in _TEXT):
        return yaml_text.parse(text, f"the value of --{key}")
    if key in _TEXT_OR_NULL and yaml_text.scalar(text) is not None:  # a folder may be named 2024
        return text
    return text if key in _TEXT or not text else yaml_text.scalar(text)


def read_command_line(arguments: Sequence[str]) -> CommandLine:
    """Take the settings out of `arguments`, and read the config files that they name."""
    line, queue = CommandLine(), list(arguments)
    appended: list[Any] = []
    while queue:
        argument = queue.pop(0)
        flag, equals, text = argument.partition("=")
        key = "config" if flag == "-c" else _canonical(flag[2:]) if flag.startswith("--") else ""
        if not _is_ours(key):
            line.rest.append(argument)
            continue
        if not equals:
            if not queue or queue[0].startswith("--"):
                raise ConfigError(f"{flag} needs a value after it.")
            text = queue.pop(0)
        value = text if key in ("config", "ckpt_path", "init_from") else _value(key, text)
        if key == "config":
            line.files = merged(line.files, _from_file(text))
        elif key == "data.wrappers+":
            appended += value if isinstance(value, list) else [value]
        else:
            for name, item in _entries("model" if key == "model.class_path" else key, value):
                line.flags = merged(line.flags, _nested(name, item))
    if appended:
        before = line.settings.get("data", {}).get("wrappers") or []
        line.flags = merged(line.flags, {"data": {"wrappers": [*before, *appended]}})
    return line
