"""Finding and reading config files."""

import os
import re
from pathlib import Path
from typing import Any

from rlpolicy.arguments import to_plain
from rlpolicy.cli import yaml_text
from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.formats.lines import encoding_of

MAX_BYTES = 256 * 1024


def shipped_configs() -> dict[str, Path]:
    """The configs that come with rlpolicy, by names such as `ppo/cartpole`."""
    package = Path(__file__).resolve().parents[1]
    root = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.glob("*/*.yaml"))}


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if os.path.exists(path) and not path.is_dir():
        return path
    shipped = shipped_configs()
    short = path.as_posix().removeprefix("configs/").removesuffix(".yaml")
    if short not in shipped:
        raise ConfigError(
            f"There is no config file {name!r}.{did_you_mean(short, shipped)} "
            f"These come with rlpolicy: {', '.join(shipped)}."
        )
    return shipped[short]


def decoded(raw: bytes) -> str:
    """The text of a file that a person has edited."""
    # A byte that is not UTF-8 does no harm in a comment; `read_config` refuses it anywhere else.
    text = raw.decode(encoding_of(raw), errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    # Text copied from a web page has non-breaking spaces. Only after a quote could one be meant.
    text = re.sub(r"""(?m)^[^'"\n]+""", lambda unquoted: unquoted[0].replace("\xa0", " "), text)
    return text.replace("\t", " ") if text.lstrip().startswith("{") else text  # JSON may be indented by tabs


def read_config(name: str) -> dict[str, Any]:
    """The settings in a YAML or JSON file, or in the shipped config of that name."""
    path = _locate(name)
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if raw.startswith(b"PK\x03\x04"):
        raise ConfigError(f"{path} is not a text file. If it is a checkpoint, pass it as --ckpt_path.")
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path} is past the limit of {MAX_BYTES // 1024} KB for a config file.")
    text = decoded(raw)
    if "\0" in text:
        raise ConfigError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    config = yaml_text.parse(text, str(path))
    if not isinstance(config, dict):
        found = "is empty" if config is None else f"holds {config!r:.60}"
        raise ConfigError(f"{path} {found}. A config has lines such as `total_steps: 100000`.")
    try:
        config = to_plain(config)
    except TypeError as error:
        raise ConfigError(f"Cannot read {path}: {error}. Remove the !!tag.") from None
    if "\ufffd" in repr(config):
        raise ConfigError(f"{path} has a setting with characters that are not UTF-8. Save it as UTF-8.")
    return config["fit"] if list(config) == ["fit"] and isinstance(config["fit"], dict) else config
