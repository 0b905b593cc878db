"""MOVED."""

from rlpolicy.callbacks.lightning_internals import quiet_lightning  # noqa: F401
