"""The short form of `rlpolicy fit --help`: an entry for each option, with its default and its first sentence."""

import argparse
import json
import re
import shutil
import textwrap
from collections.abc import Mapping

_COMMON_TRAINER_OPTIONS = (
    "accelerator",
    "callbacks",
    "default_root_dir",
    "devices",
    "eval_episodes",
    "eval_every_steps",
    "logger",
    "max_time",
    "precision",
    "progress_metrics",
    "strategy",
    "target_return",
)
_INDENT = 40


def short_help(parser: argparse.ArgumentParser, headings: Mapping[str, str]) -> str:
    """The options under the heading of their section, which is "" for the command's own."""
    width = min(max(shutil.get_terminal_size((120, 0)).columns, 80), 120)
    entries: dict[str, list[str]] = {section: [] for section in headings}
    for action in parser._actions:
        section, _, name = action.dest.rpartition(".")
        is_common = section != "trainer" or name in _COMMON_TRAINER_OPTIONS
        if section in entries and is_common and name != "help" and action.help != argparse.SUPPRESS:
            entries[section].append(_entry(action, width))
    sections = ["\n".join([textwrap.fill(headings[name], width), *lines]) for name, lines in entries.items()]
    closing = "--help_all adds the types, the full descriptions and the Trainer's other options."
    return "\n\n".join([f"usage: {parser.usage}", *sections, textwrap.fill(closing, width)])


def _entry(action: argparse.Action, width: int) -> str:
    flag, default = f"  --{action.dest}", action.default
    if default is not None and action.nargs != 0:
        flag += f" {default if isinstance(default, str) else json.dumps(default, default=str, separators=(',', ':'))}"
    sentence = re.split(r"(?<=\.) (?=[A-Z])", " ".join((action.help or "").replace("%%", "%").split()))[0]
    first = f"{flag}  ".ljust(_INDENT)
    return textwrap.fill(sentence, width, initial_indent=first, subsequent_indent=" " * _INDENT) or flag
