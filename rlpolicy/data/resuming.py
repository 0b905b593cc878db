"""MOVED."""

from rlpolicy.data.base import say_in_doubt  # noqa: F401
