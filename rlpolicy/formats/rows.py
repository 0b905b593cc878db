"""MOVED."""

from rlpolicy.formats.reading import Rows  # noqa: F401
