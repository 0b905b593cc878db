"""Rebuilding a policy from what a checkpoint says of it."""

from collections.abc import Iterator
from typing import Any

import torch

from rlpolicy.checkpoints.format import section_of
from rlpolicy.errors import CheckpointError
from rlpolicy.policy.policy import Policy


def _descendants(cls: type[Policy]) -> Iterator[type[Policy]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def saved_class(checkpoint: dict[str, Any]) -> type[Policy]:
    """The checkpoint's policy class, among those already imported: a file never chooses code to import."""
    return class_at(section_of(checkpoint)["policy"]["class"])


def class_at(path: str) -> type[Policy]:
    """The already imported policy class that was saved as `path`."""
    loaded = list(_descendants(Policy))
    exact = [cls for cls in loaded if f"{cls.__module__}.{cls.__qualname__}" == path]
    # A class in a script is `__main__.Name` while the script runs, and `script.Name` when it is imported.
    moved = [
        cls
        for cls in loaded
        if path == f"__main__.{cls.__qualname__}"
        or (cls.__module__ == "__main__" and path.endswith(f".{cls.__qualname__}"))
    ]
    if not exact and len(moved) != 1:
        raise CheckpointError(
            f"The checkpoint holds a {path!r}, and loading a file never imports code. If you trust that class, "
            "import it before rp.load, or name it on the command line with --model."
        )
    return (exact or moved)[-1]


def restore(checkpoint: dict[str, Any], cls: type[Policy], overrides: dict[str, Any]) -> Policy:
    """A policy of class `cls` with the checkpoint's arguments, weights and counters."""
    saved = section_of(checkpoint)["policy"]
    arguments = cls.arguments_from(saved, overrides)
    with torch.random.fork_rng(devices=[]):  # first weights are drawn, only to be overwritten
        try:
            policy = cls(**arguments)
        except TypeError as error:
            raise CheckpointError(f"{cls.__name__} does not take the checkpoint's arguments: {error}.") from error
        policy.restore_from(checkpoint)
    return policy
