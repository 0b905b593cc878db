"""MOVED."""

from rlpolicy.checkpoints.outputs import whole_file  # noqa: F401
