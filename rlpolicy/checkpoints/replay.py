"""MOVED."""

from rlpolicy.checkpoints.format import BUFFERS, IS_EARLIER  # noqa: F401
