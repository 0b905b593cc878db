"""MOVED."""

from rlpolicy.policy.update import clip_factor, gradient_statistics, should_update  # noqa: F401
