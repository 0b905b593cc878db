"""MOVED."""

from rlpolicy.strategies.fused import KeepPath  # noqa: F401
