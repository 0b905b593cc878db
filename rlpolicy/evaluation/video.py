"""MOVED."""

from rlpolicy.evaluation.recording import Video  # noqa: F401
