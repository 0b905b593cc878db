"""MOVED."""

from rlpolicy.data.offline.source import agent_name  # noqa: F401
