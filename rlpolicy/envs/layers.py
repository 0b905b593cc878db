"""MOVED."""

from rlpolicy.envs.wrappers import changing_wrappers, layers, stacked_frames  # noqa: F401
