"""The commands' argument parsers. Their errors are one plain sentence, and they import neither torch nor Lightning."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import jsonargparse

from rlpolicy.cli.config import SECTIONS, Settings, canonical, merged, options_in, read_settings, with_option
from rlpolicy.errors import ConfigError, nearest
from rlpolicy.option_names import caveat, our_names
from rlpolicy.yaml_files import parse_yaml, scalar

OBJECT_OPTIONS = ("callbacks", "logger", "plugins", "profiler")
"""The Trainer's options that jsonargparse builds from several flags, in their order."""

_PATHS = ("config", "ckpt_path", "init_from")
_TOP_LEVEL = (*_PATHS, "total_steps", "seed_everything")
# These stay text although they look like numbers: a folder may be named 2024.
_TEXT = ("data.path", "data.env", "model.class_path", "trainer.default_root_dir")
_TEXT_OR_NULL = ("data.demonstrations", "trainer.record_dir", "trainer.eval_scenarios")


class Parser(argparse.ArgumentParser):
    """The parser of `rlpolicy COMMAND`. It raises `ConfigError` in place of printing the usage."""

    def __init__(self, command: str = "", **kwargs: Any) -> None:
        kwargs.setdefault("prog", f"rlpolicy {command}")  # jsonargparse names its inner parsers itself
        kwargs["allow_abbrev"] = False
        super().__init__(**kwargs)
        self._negative_number_matcher = re.compile(r"-[\d.]")  # argparse would take -1e-3 and -.inf for flags

    def option_names(self) -> list[str]:
        """Every option, without its dashes."""
        flags = [flag for action in self._actions for flag in action.option_strings if flag.startswith("--")]
        return [flag[2:] for flag in flags if not flag.endswith(("+", ".help"))]

    def refuse_unknown(self, settings: Settings) -> None:
        """Stop at the first of the `settings` that is no option."""
        names = [name for name in settings if name not in SECTIONS]
        names += [f"{section}.{name}" for section in SECTIONS for name in settings.get(section, {})]
        known = self.option_names()
        for name in names:
            if name not in known:
                self._no_such_option(name)

    def _no_such_option(self, name: str) -> NoReturn:
        # Compared without the section, so that an option in the wrong one is found too.
        by_last_part = {option.rpartition(".")[2]: option for option in reversed(self.option_names())}
        last = name.rpartition(".")[2].replace("-", "_")
        kind = "replay" if "buffer_size" in by_last_part else "rollout" if "epochs" in by_last_part else "offline"
        meant = [ours for _, ours in our_names(last, ("policy", kind, "trainer")) if ours in by_last_part]
        close = last if last in by_last_part else meant[0] if meant else nearest(last, by_last_part)
        hint = f" Did you mean {by_last_part[close]!r}?{caveat(last, close)}" if close else ""
        if last == "policy" and "hidden_sizes" in by_last_part:  # as in Stable-Baselines3's policy: MlpPolicy
            hint = " The networks are chosen by the spaces, and the algorithm by --model."
        raise ConfigError(f"There is no option {name!r}.{hint} `{self.prog} --help` lists them.")

    def error(self, message: str, ex: Any = None) -> NoReturn:
        if stray := re.match(r"[Uu]nrecognized arguments: (\S+)", message):
            if stray[1].startswith("-"):
                self._no_such_option(stray[1].lstrip("-").partition("=")[0])
            raise ConfigError(
                f"{stray[1]!r} belongs to no option. Give a file as --config or --ckpt_path, "
                "and a list as one word, such as [64,64]."
            )
        if bare := re.match(r"argument (?:-\w/)?([^/\s]+)\S*: expected one argument", message):
            raise ConfigError(f"{bare[1]} needs a value after it. If that begins with a dash, write {bare[1]}=-VALUE.")
        message = " ".join(message.split())[:600].removesuffix(".")
        raise ConfigError(f"{message[:1].upper()}{message[1:]}. `{self.prog} --help` lists the options.")


class ClassParser(Parser, jsonargparse.ArgumentParser):
    """Has a typed option for each argument of a class, and builds the objects that the values name."""

    def error(self, message: str, ex: Any = None) -> NoReturn:
        key = re.search(r'Parser key "([\w.]+)"', message)
        value = re.search(r"(?:Got|Given) value: (.*)", message)
        action = next((action for action in self._actions if key and action.dest == key[1]), None)
        if action is None or value is None or "class_path" in message or "subclass" in message:
            super().error(message)
        kind = re.sub(r"(\w+\.)+|<class '|'>", "", str(getattr(action, "_typehint", "")))
        if kind.startswith("Sequence"):
            kind += ", a list written like [64,64]"
        meaning = " ".join((action.help or "").replace("%%", "%").split())
        raise ConfigError(f"{action.dest} cannot be {value[1]:.100}: it takes {kind}. {meaning}")


@dataclass
class CommandLine:
    """What the user asked for.

    Attributes:
        settings: Those of the config files, where a later file wins, and over them the `flags`.
        flags: The settings that were given as flags.
        rest: The arguments that are no settings, for the command's own parser.
    """

    settings: Settings
    flags: Settings
    rest: list[str]


def read_command_line(arguments: Sequence[str]) -> CommandLine:
    """Take the settings out of `arguments`, and read the config files that they name."""
    # A flag can name a key at any depth, as --data.env_kwargs.size does, so those that occur are declared.
    parser = Parser(add_help=False)
    for flag in {argument.partition("=")[0] for argument in arguments}:
        key = "config" if flag == "-c" else canonical(flag[2:])
        if flag == "-c" or (flag.startswith("--") and _is_setting(key)):
            parser.add_argument(flag, dest="given", action="append", type=partial(lambda *pair: pair, key))
    parsed, rest = parser.parse_known_args(arguments, argparse.Namespace(given=[]))
    files: Settings = {}
    flags: Settings = {}
    more_wrappers: list[Any] = []
    for key, text in parsed.given:
        value = _value(key, text)
        if key == "config":
            files = merged(files, read_settings(value))
        elif key == "data.wrappers+":
            more_wrappers += value if isinstance(value, list) else [value]
        else:  # --model takes a class's name, or the whole section
            for name, item in options_in("model" if key == "model.class_path" else key, value):
                flags = with_option(flags, name, item)
    if more_wrappers:
        wrappers = merged(files, flags).get("data", {}).get("wrappers") or []
        flags = with_option(flags, "data.wrappers", [*wrappers, *more_wrappers])
    return CommandLine(merged(files, flags), flags, rest)


def _is_setting(key: str) -> bool:
    """Whether a flag's value is merged into the settings. jsonargparse appends to lists and builds objects itself."""
    section, *names = key.split(".")
    if key.endswith("+"):
        return key == "data.wrappers+"
    if section == "trainer":
        return names[:1] in (["eval_env_kwargs"], ["eval_opponents"]) or (
            len(names) <= 1 and not set(names) & set(OBJECT_OPTIONS)
        )
    return (section in SECTIONS and names[-1:] != ["help"]) or key in _TOP_LEVEL


def _value(key: str, text: str) -> Any:
    """What a flag's text stands for, which is the same as in a config file."""
    if key in _PATHS or not text:
        return text
    if text[0] in "[{" or (text[0] in "'\"" and key not in _TEXT):
        return parse_yaml(text, f"the value of --{key}")
    if key in _TEXT or (key in _TEXT_OR_NULL and scalar(text) is not None):
        return text
    return scalar(text)


def parse_command(parser: Parser, arguments: Sequence[str]) -> tuple[argparse.Namespace, CommandLine]:
    """A command's own options, and its settings. A config may hold any setting, but a flag must be the `parser`'s."""
    line = read_command_line(arguments)
    options = parser.parse_args(line.rest)
    parser.refuse_unknown(line.flags)
    return options, line
