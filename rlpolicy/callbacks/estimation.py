"""MOVED."""

from rlpolicy.callbacks.evaluation import OffPolicyEstimation  # noqa: F401
