"""MOVED."""

from rlpolicy.cli.config import read_config, shipped_configs  # noqa: F401
