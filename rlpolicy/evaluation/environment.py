"""MOVED."""

from rlpolicy.evaluation.evaluate import training_wrappers  # noqa: F401
