"""MOVED."""

from rlpolicy.cli.scenarios import read_scenarios  # noqa: F401
