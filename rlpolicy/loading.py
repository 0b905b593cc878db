"""A policy from a checkpoint, with no environment and no class name."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rlpolicy.algorithms import ALGORITHMS
from rlpolicy.checkpoints.files import read_checkpoint
from rlpolicy.checkpoints.format import section_of
from rlpolicy.errors import CheckpointError
from rlpolicy.networks.custom import already_imported
from rlpolicy.policy.base import Policy


def _descendants(cls: type[Policy]) -> Iterator[type[Policy]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def class_name(cls: type[Policy]) -> str:
    """The short name of a built-in algorithm, or the import path of any other."""
    return cls.__name__ if cls in ALGORITHMS.values() else f"{cls.__module__}.{cls.__qualname__}"


def saved_class(checkpoint: dict[str, Any]) -> type[Policy]:
    """The checkpoint's policy class, among those already imported: a file never chooses code to import."""
    path = section_of(checkpoint)["policy"]["class"]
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
    if missing := [name for name in saved["unsaved"] if name not in overrides]:
        raise CheckpointError(
            f"The policy's arguments {missing} are not plain data, so the checkpoint does not hold them. "
            "Pass them to rp.load as keyword arguments."
        )
    if saved["init_args"].get("encoder") is not None and "encoder" not in overrides:
        overrides = overrides | {"encoder": already_imported(saved["init_args"]["encoder"])}
    with torch.random.fork_rng(devices=[]):  # first weights are drawn, only to be overwritten
        try:
            policy = cls(**saved["init_args"] | overrides)
        except TypeError as error:
            raise CheckpointError(f"{cls.__name__} does not take the checkpoint's arguments: {error}.") from error
        policy.on_load_checkpoint(checkpoint)
    policy.load_state_dict(checkpoint["state_dict"], strict=policy.strict_loading)
    policy.saved_optimizer_states = checkpoint.get("optimizer_states", ())
    return policy


def load(path: str | Path, cls: type[Policy] | None = None, **overrides: Any) -> Policy:
    """Load a policy onto the CPU, ready to act or to train further. No code in the file is run.

    Args:
        path: A checkpoint, or a run's folder.
        cls: The class to build. By default the saved one, which must be built in or already imported.
        **overrides: Constructor arguments that replace the saved ones.
    """
    checkpoint = read_checkpoint(path)
    return restore(checkpoint, cls or saved_class(checkpoint), overrides)
