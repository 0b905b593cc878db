"""MOVED."""

from rlpolicy.formats.reading import infer_action_units as settled_units  # noqa: F401
