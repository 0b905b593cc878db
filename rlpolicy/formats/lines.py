"""MOVED."""

from json import detect_encoding as encoding_of  # noqa: F401
