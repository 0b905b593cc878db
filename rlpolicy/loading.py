"""A policy from a checkpoint, with no environment and no class name."""

from pathlib import Path
from typing import Any

from rlpolicy.algorithms import ALGORITHMS
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.saving import restore, saved_class

MODELS = ALGORITHMS | {"MultiAgent": MultiAgent}
"""The classes that have short names."""


def class_name(cls: type[Policy]) -> str:
    """The short name of a built-in class, or the import path of any other."""
    return cls.__name__ if cls in MODELS.values() else f"{cls.__module__}.{cls.__qualname__}"


def load(path: str | Path, cls: type[Policy] | None = None, **overrides: Any) -> Policy:
    """Load a policy onto the CPU, ready to act or to train further. No code in the file is run.

    Args:
        path: A checkpoint, or a run's folder.
        cls: The class to build. By default the saved one, which must be built in or already imported.
        **overrides: Constructor arguments that replace the saved ones.
    """
    checkpoint = read_checkpoint(path)
    return restore(checkpoint, cls or saved_class(checkpoint), overrides)
