"""A schema on the command line. This imports nothing heavy."""

import os
from typing import Any

from rlpolicy.cli import yaml_text
from rlpolicy.cli.config_files import read_config
from rlpolicy.errors import ConfigError


def schema_from(value: Any) -> dict[str, Any] | None:
    """The schema in a YAML file, in YAML text, or in settings that are parsed already."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = yaml_text.parse(value, "the schema")
    elif isinstance(value, str) and os.path.isfile(os.path.expanduser(value)):
        value = read_config(value)
    if not isinstance(value, dict | None):
        raise ConfigError(f"The schema {value!r:.200} is neither a file nor like '{{obs: state, rewards: profit}}'.")
    return value
