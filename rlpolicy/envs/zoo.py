"""MOVED."""

from rlpolicy.envs.factory import is_multi_agent  # noqa: F401
from rlpolicy.envs.factory import pettingzoo_id as registered_id  # noqa: F401
