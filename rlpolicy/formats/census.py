"""MOVED."""

from rlpolicy.formats.reading import final_rewards_stand_out as stand_out  # noqa: F401
