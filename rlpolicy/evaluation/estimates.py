"""MOVED."""

from rlpolicy.evaluation.estimation import Estimate, Estimates  # noqa: F401
