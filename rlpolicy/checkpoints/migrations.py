"""Every migration of stored data, as functions on plain data. The rest of the package knows only today's formats.

What an old format meant never changes, so its names and rules are written out here and not imported.
This module does not import torch, because reports use it too.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

Section = dict[str, Any]

# Gymnasium's wrappers that only observe, and all those that leave observations and actions as they are.
_OBSERVING_WRAPPERS = {"HumanRendering", "RecordEpisodeStatistics", "RecordVideo", "RenderCollection"}
_HARMLESS_WRAPPERS = _OBSERVING_WRAPPERS | {
    *("Autoreset", "DictInfoToList", "OrderEnforcing", "PassiveEnvChecker", "TimeLimit"),
    *("ClipReward", "NormalizeReward", "TransformReward"),
}


def upgrade_section(section: Section) -> Section:
    """rlpolicy's section of a checkpoint of any format, with the keys of today's. It changes nothing in place."""
    version = section["format_version"]
    if version == 1:  # it knew one agent, so it did not count agent steps
        steps = section["counters"]["env_steps"]
        section = section | {"counters": section["counters"] | {"agent_steps": steps, "agent_steps_trained": steps}}
    if version <= 3:
        section = _with_images(section)
    return _with_data_settings(section, section.get("data"))


def upgrade_weights(weights: dict[str, Any], version: int) -> None:
    """Bring a `state_dict` up to date, in place.

    Up to format 3, normalisers added 1e-8 to each standard deviation. Where that mattered it becomes part of the
    saved variance, so that a tiny feature keeps the size that the weights were trained on.
    """
    for name, state in weights.items():
        if version <= 3 and name.endswith("normalizer._extra_state"):
            numbers = state.clone()  # the count, the means and the variances
            variance = numbers[1 + len(numbers) // 2 :]
            is_small = (variance > 0) & (variance < 1e-8)
            variance[is_small] = (variance[is_small].sqrt() + 1e-8).square()
            weights[name] = numbers


def upgrade_job(job: Section) -> Section:
    """A checkpoint's `job`. Format 3 gave runs no id, and did not note SLURM's."""
    return {"run": None, "slurm_job": None} | job


def upgrade_actions(record: Section) -> tuple[str, Any]:
    """An unfinished episode's actions as columns. A record that has `arrays` holds them one by one."""
    if "arrays" not in record:
        return record["actions"]
    return "arrays" if record["arrays"] else "values", record["actions"]


def upgrade_optimizer_state(saved: Section, group_sizes: Mapping[str, int]) -> Section:
    """An optimizer's state with the `other` parameter groups, which were not trained up to format 3.

    Args:
        saved: The optimizer's `state_dict`. It is returned as it is unless `other` groups are all that it lacks.
        group_sizes: The number of parameters in each of today's groups, in order.
    """
    wanted = [name for name, size in group_sizes.items() if size]
    known = {group.get("name"): group for group in saved["param_groups"]}
    if list(known) == wanted or list(known) != [name for name in wanted if name.rpartition("/")[2] != "other"]:
        return saved
    state: dict[int, Any] = {}
    groups: list[Section] = []
    start = 0
    for name in wanted:
        # A new group has the settings of the one before it, and its parameters have taken no step.
        group = known.get(name) or groups[-1] | {"name": name, "params": [None] * group_sizes[name]}
        for new, old in enumerate(group["params"], start):
            if old in saved["state"]:
                state[new] = saved["state"][old]
        end = start + len(group["params"])
        groups.append(group | {"params": list(range(start, end))})
        start = end
    return saved | {"state": state, "param_groups": groups}


def saved_network_options(section: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Section:
    """A policy's saved `networks`. Up to format 2, all its arguments stand in, over its class's `defaults`."""
    if "networks" in section:
        return dict(section["networks"])
    return {**(defaults or {}), **section["policy"]["init_args"]}


def saved_former_settings(
    section: Mapping[str, Any], hparams: Mapping[str, Any], former_defaults: Mapping[str, Any]
) -> Section:
    """The values that a saved run must keep, of the options whose default has changed since it began.

    Args:
        section: The policy's section. Up to format 3 it has no `former_settings`.
        hparams: The checkpoint's `hyper_parameters`. The `init_args` of a subclass hold only its own arguments.
        former_defaults: Those options of the policy's class, each with the default that it used to have.
    """
    saved = section.get("former_settings")
    if saved is None:
        saved = {**former_defaults, **hparams, **section["policy"]["init_args"]}
    return {name: saved[name] for name in former_defaults if name in saved}


def _with_images(section: Section) -> Section:
    """Up to format 3, one rule chose the images, and a mask was read only under its standard names."""
    if "members" in section:
        members = {name: _with_images(member) for name, member in section["members"].items()}
        return section | {"members": members, "opponents": [_with_images(each) for each in section["opponents"]]}
    images = _image_paths(section["spaces"]["observation"], "obs")
    if "team" in section:
        images += _image_paths(section["team"]["state"], "obs: state()")
    return {"images": images, "mask_key": False} | section


def _image_paths(space: Section, path: str) -> list[str]:
    if space["type"] in ("Dict", "Tuple"):
        return [found for key, part in space["spaces"].items() for found in _image_paths(part, f"{path}.{key}")]
    if space["type"] == "Sequence":
        return _image_paths(space["item"], f"{path}[]")
    if space["type"] != "Box" or path.endswith(".action_mask"):
        return []
    if np.dtype(space["dtype"]).kind in "biu" and np.min(space["low"]) >= 0 and np.max(space["high"]) <= 1:
        return []  # flags
    has_pixel_bounds = space["low"] == 0 and space["high"] in (1, 255)
    is_bytes = space["dtype"] == "uint8"
    is_colour = len(space["shape"]) == 3 and (has_pixel_bounds or is_bytes)
    is_grey = len(space["shape"]) == 2 and has_pixel_bounds and is_bytes
    return [path] if is_colour or is_grey else []


def _with_data_settings(section: Section, data: Any) -> Section:
    """Fill in what a policy has not recorded of its data from `data`, the DataModule's saved arguments."""
    arguments = data.get("init_args") if isinstance(data, dict) else None
    section = dict(section)
    if "members" in section:
        section["members"] = {name: _with_data_settings(own, data) for name, own in section["members"].items()}
        section["opponents"] = [_with_data_settings(own, None) for own in section["opponents"]]
        section.setdefault("past_results", {})  # past versions were drawn evenly, so no results were kept
    elif isinstance(arguments, dict):
        if "reading" not in section and "path" in arguments:
            section["reading"] = _reading(arguments)
        if "outside_wrappers" not in section:
            names = [name for name, _ in _wrappers(arguments)]
            section["outside_wrappers"] = [
                name for name in names if name.removeprefix("gymnasium.wrappers.") not in _HARMLESS_WRAPPERS
            ]
        if section.get("training_wrappers") is None:
            section["training_wrappers"] = _training_wrappers(arguments, data.get("unsaved", ()))
    section.setdefault("keys", {"actor": None, "critic": None})  # every network saw the whole observation
    return {"limited_by": None, "reading": None, "outside_wrappers": [], "training_wrappers": None} | section


def _reading(arguments: Section) -> Section:
    """Up to format 3, `dones="auto"` took episodes that end at one length for a time limit."""
    reading = {name: arguments.get(name) for name in ("path", "schema", "dones", "action_units")}
    if reading["dones"] == "auto":
        reading["dones"] = "time_limit"
    return reading


def _wrappers(arguments: Section) -> list[tuple[str, Section | None]]:
    """The name and arguments of each saved wrapper. The arguments are `None` if they cannot be read."""
    found = []
    for entry in arguments.get("wrappers") or ():
        name, kwargs = entry, None
        if isinstance(entry, dict) and "class_path" in entry:
            name, kwargs = entry["class_path"], entry.get("init_args")
        elif isinstance(entry, dict) and len(entry) == 1:
            [(name, kwargs)] = entry.items()
        is_readable = isinstance(name, str) and isinstance(kwargs, dict | None)
        found.append((str(name), dict(kwargs or {}) if is_readable else None))
    return found


def _training_wrappers(arguments: Section, unsaved: Any) -> Section:
    env = _last_name(arguments["env"]) if isinstance(arguments.get("env"), str) else ""
    if "wrappers" in unsaved:
        return {"env": env, "wrappers": [("that its checkpoint could not hold", None)]}
    wrappers = [entry for entry in _wrappers(arguments) if _last_name(entry[0]) not in _OBSERVING_WRAPPERS]
    return {"env": env, "wrappers": wrappers}


def _last_name(path: str) -> str:
    return re.split("[.:]", path)[-1]


def derive_run_record(config: Section, hparams: Section, section: Section) -> Section:
    """What `run.json` would say of a run folder of 0.1.0, which has none.

    Args:
        config: The run's config. A run from Python has none.
        hparams: The content of `hparams.yaml`.
        section: rlpolicy's section of `last.ckpt`, as it was saved. Any of the three may be empty.
    """
    job = _mapping(section, "job")
    if model := _mapping(config, "model"):
        settings = {"algorithm": model.get("class_path")} | _mapping(model, "init_args") | _mapping(config, "data")
        settings |= {name: config.get(name) for name in ("total_steps", "init_from")}
        settings |= {f"trainer.{name}": value for name, value in _mapping(config, "trainer").items()}
        settings["path"] = hparams.get("path", settings.get("path"))  # there it is absolute
        seed = config.get("seed_everything")
    else:
        settings, seed = _python_run_settings(hparams, section), job.get("seed")
    return {"settings": settings, "seed": seed, "ended_early": job.get("ended_by"), "spaces": section.get("spaces")}


def _python_run_settings(hparams: Section, section: Section) -> Section:
    job = _mapping(section, "job")
    settings = {"algorithm": _mapping(section, "policy").get("class")} | hparams | {"init_from": job.get("init_from")}
    for name, value in _mapping(job, "settings").items():
        if "." in str(name):
            settings[str(name).removeprefix("model.").removeprefix("data.")] = value
    env = settings.get("env")
    if isinstance(env, dict) and "function" in env:  # a functools.partial
        given = {name: value for name, value in env.items() if name != "function" and value != []}
        settings |= {"env": env["function"], "env_kwargs": given | _mapping(settings, "env_kwargs")}
    elif isinstance(env, dict):  # a built environment
        spec = _mapping(env, "spec")
        settings |= {"env": spec.get("id") or env.get("class"), "env_kwargs": spec.get("kwargs"), "env_spec": spec}
    match _mapping(section, "path").get("run_length"):
        case [total_steps]:
            settings["total_steps"] = total_steps
        case [max_epochs, max_steps]:
            settings |= {"trainer.max_epochs": max_epochs, "trainer.max_steps": max_steps}
    settings["trainer.evaluation"] = str(_mapping(section, "best").get("yardstick", ""))[:6] or None
    return settings


def _mapping(whole: Section, name: str) -> Section:
    return whole[name] if isinstance(whole.get(name), dict) else {}
