"""MOVED."""

from rlpolicy.policy.batches import OtherAgents as Company  # noqa: F401
