"""MOVED."""

from rlpolicy.policy.saving import restore, saved_class  # noqa: F401
