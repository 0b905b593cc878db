"""rlpolicy's own section of a Lightning checkpoint. docs/reference/checkpoint-format.md describes it."""

import copy
import os
from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch

from rlpolicy.checkpoints.migrations import upgrade_section, upgrade_weights
from rlpolicy.errors import CheckpointError

FORMAT_VERSION = 4
KEY = "rlpolicy"

# Keys of a DataModule's state: its replay buffers, and a mark that those are older than the rest of the checkpoint.
BUFFERS = "replay_buffers"
IS_EARLIER = "replay_is_earlier"

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_FIELDS: dict[str, dict[str, type]] = {
    "policy": {"class": str, "init_args": dict, "unsaved": list},
    "spaces": {"observation": dict, "action": dict},
    "counters": {"env_steps": int, "episodes": int, "iterations": int},
}


def section_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Check a checkpoint, bring it up to today's format in place, and return a copy of rlpolicy's section."""
    section = checkpoint.get(KEY)
    if not isinstance(section, dict) or not isinstance(checkpoint.get("state_dict"), dict):
        raise CheckpointError("This is not an rlpolicy checkpoint. Use one that `rlpolicy fit` or a Trainer saved.")
    version: Any = section.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"The checkpoint has format version {version!r}, but this rlpolicy reads 1 to {FORMAT_VERSION}. "
            "Upgrade rlpolicy."
        )
    for part, fields in _FIELDS.items():
        for name, kind in fields.items():
            if not isinstance(section.get(part), dict) or not isinstance(section[part].get(name), kind):
                raise CheckpointError(f"The checkpoint is damaged: it lacks {part}.{name}. Use an earlier one.")
    try:
        section = upgrade_section(section) | {"format_version": FORMAT_VERSION}
        upgrade_weights(checkpoint["state_dict"], version)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"The checkpoint's spaces, settings or normalisers are damaged: {error!r}.") from error
    checkpoint[KEY] = section
    return dict(section)


def loadable(value: Any, where: str = "checkpoint") -> Any:
    """`value` with numpy scalars and paths as plain data. Raises for anything that `weights_only` cannot load."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in (list, tuple, set):
        return type(value)(loadable(item, where) for item in value)
    if isinstance(value, dict):
        result = copy.copy(value) if type(value) in (OrderedDict, Counter) else {}  # a state_dict has attributes
        for key, item in value.items():
            result[loadable(key, where)] = loadable(item, f"{where}[{key!r}]")
        return result
    if not (type(value) in _PLAIN or isinstance(value, torch.Tensor)):
        raise CheckpointError(
            f"{where} is a {type(value).__name__}, so the checkpoint could not be loaded again and was not "
            "written. Save tensors, numbers, text, lists and dicts only."
        )
    return value


def end_the_iteration(checkpoint: dict[str, Any]) -> None:
    """Make Lightning's saved loop resume at the start of an epoch.

    A checkpoint holds no rollout, so a half-finished epoch could not go on: Lightning would collect a
    new rollout and train on only the remaining number of minibatches.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop is None:
        return
    for tracker in loop["epoch_progress"].values():
        tracker.update(dict.fromkeys(tracker, tracker["started"]))
    batches = loop["epoch_loop.batch_progress"]
    batches["total"] = dict.fromkeys(batches["total"], batches["total"]["processed"])
    batches["current"] = dict.fromkeys(batches["current"], 0)
    batches["is_last_batch"] = False
