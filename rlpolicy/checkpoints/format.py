"""rlpolicy's own section of a Lightning checkpoint. docs/checkpoints.md describes it."""

import copy
import os
from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch

from rlpolicy.errors import CheckpointError
from rlpolicy.spaces.agents import STATE_PATH

FORMAT_VERSION = 4
KEY = "rlpolicy"

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_FIELDS: dict[str, dict[str, type]] = {
    "policy": {"class": str, "init_args": dict, "unsaved": list},
    "spaces": {"observation": dict, "action": dict},
    "counters": {"env_steps": int, "episodes": int, "iterations": int},
}


def section_of(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The checked section. A checkpoint of an earlier format is first brought up to date, in place."""
    section = checkpoint.get(KEY)
    if not isinstance(section, dict) or not isinstance(checkpoint.get("state_dict"), dict):
        raise CheckpointError("This is not an rlpolicy checkpoint. Use one that `rlpolicy fit` or a Trainer saved.")
    version = section.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise CheckpointError(
            f"The checkpoint has format version {version!r}, but this rlpolicy reads 1 to {FORMAT_VERSION}. "
            "Upgrade rlpolicy."
        )
    for part, fields in _FIELDS.items():
        for name, kind in fields.items():
            if not isinstance(section.get(part), dict) or not isinstance(section[part].get(name), kind):
                raise CheckpointError(f"The checkpoint is damaged: it lacks {part}.{name}. Use an earlier one.")
    section = section if "reading" in section else _with_reading(section)
    if version != FORMAT_VERSION:
        # What version 3 adds to 2 has defaults: the counters of recorded data, and `networks`.
        try:
            section = _from_version_3(_from_version_1(section) if version == 1 else section)
            _absorb_epsilon(checkpoint["state_dict"])
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"The checkpoint's spaces or normalisers are damaged: {error!r}.") from error
        checkpoint[KEY] = section = section | {"format_version": FORMAT_VERSION}
    return dict(section)


def _from_version_3(section: dict[str, Any]) -> dict[str, Any]:
    """Up to version 3, one rule chose the images, and a mask was read only under its standard names."""
    if "members" in section:
        members = {name: _from_version_3(member) for name, member in section["members"].items()}
        return section | {"members": members, "opponents": [_from_version_3(each) for each in section["opponents"]]}
    images = _version_3_images(section["spaces"]["observation"], "obs")
    if "team" in section:
        images += _version_3_images(section["team"]["state"], STATE_PATH)
    return {"images": images, "mask_key": False} | section


def _version_3_images(space: dict[str, Any], path: str) -> list[str]:
    if space["type"] in ("Dict", "Tuple"):
        return [found for key, part in space["spaces"].items() for found in _version_3_images(part, f"{path}.{key}")]
    if space["type"] == "Sequence":
        return _version_3_images(space["item"], f"{path}[]")
    if space["type"] != "Box" or path.endswith(".action_mask"):
        return []
    if np.dtype(space["dtype"]).kind in "biu" and np.min(space["low"]) >= 0 and np.max(space["high"]) <= 1:
        return []
    has_pixel_bounds, is_bytes = space["low"] == 0 and space["high"] in (1, 255), space["dtype"] == "uint8"
    is_image = {3: has_pixel_bounds or is_bytes, 2: has_pixel_bounds and is_bytes}.get(len(space["shape"]))
    return [path] if is_image else []


def _absorb_epsilon(weights: dict[str, Any]) -> None:
    """Up to version 3, 1e-8 was added to each standard deviation. Where that mattered, it becomes part of it.

    The next update of the statistics then leaves a tiny feature at the size that the weights were trained on.
    """
    for name, state in weights.items():
        if name.endswith("normalizer._extra_state"):
            numbers = state.clone()
            variance = numbers[1 + len(numbers) // 2 :]
            is_small = (variance > 0) & (variance < 1e-8)
            variance[is_small] = (variance[is_small].sqrt() + 1e-8).square()
            weights[name] = numbers


def _with_reading(section: dict[str, Any]) -> dict[str, Any]:
    """A run that noted no `reading` took ends that pile up for a time limit, and actions in their format's units."""
    data = section["data"].get("init_args") if isinstance(section.get("data"), dict) else None
    if not isinstance(data, dict) or "path" not in data:
        return section
    reading = {name: data.get(name) for name in ("path", "schema", "dones", "action_units")}
    if reading["dones"] == "auto":
        reading["dones"] = "time_limit"
    if isinstance(members := section.get("members"), dict):
        section = section | {"members": {name: {"reading": reading} | own for name, own in members.items()}}
    return section | {"reading": reading}


def _from_version_1(section: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew one agent, so it did not count agent steps."""
    steps = dict.fromkeys(("agent_steps", "agent_steps_trained"), section["counters"]["env_steps"])
    return section | {"counters": section["counters"] | steps}


def loadable(value: Any, where: str = "checkpoint") -> Any:
    """`value` with numpy scalars and paths as plain data. It refuses whatever else could not be loaded."""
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
