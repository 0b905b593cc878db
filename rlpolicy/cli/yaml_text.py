"""MOVED."""

from rlpolicy.yaml_files import parse_yaml as parse  # noqa: F401
