"""MOVED."""

from rlpolicy.envs.multi_agent import AgentEnvs, Turn, observation_spaces  # noqa: F401
