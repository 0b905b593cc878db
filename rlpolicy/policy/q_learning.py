"""MOVED."""

from rlpolicy.policy.off_policy import q_values_of  # noqa: F401
