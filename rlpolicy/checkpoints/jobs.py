"""MOVED."""

from rlpolicy.checkpoints.describe import outline  # noqa: F401
