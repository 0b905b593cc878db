"""What `rlpolicy inspect` says about a recording. Large data is gone through shard by shard."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import DataError
from rlpolicy.formats.episodes import Episodes, Origin, Tree, join, leaves, take
from rlpolicy.formats.spaces import Ranges, fits, paired
from rlpolicy.formats.units import infer_action_units

_ACTIONS_KEPT = 20_000


@dataclass
class _Group:
    """The running totals of one module or agent."""

    ranges: Ranges
    columns: list[str]
    agent: str
    steps: int = 0
    pieces: int = 0
    reward_sum: float = 0.0
    actions: list[Tree] = field(default_factory=list)


def _declared(origin: Origin, agent: str) -> tuple[Any, Any]:
    return origin.agent_spaces.get(agent, (origin.observation_space, origin.action_space))


def _look_closer(episodes: Episodes, observation_space: Any, origin: Origin) -> None:
    """Note what can be read, but is probably not what was meant."""
    columns = episodes.columns
    actions, mask = columns["actions"], columns.get("invalid_action_mask")
    if observation_space is not None and fits(columns["obs"], observation_space):
        for path, leaf, part in paired(columns["obs"], observation_space, "obs"):
            if isinstance(part, spaces.Box):
                outside = ((leaf < part.low - 1e-5) | (leaf > part.high + 1e-5)).reshape(len(leaf), -1).any(1)
                origin.note(f"In {{count}} step<|s>, {path!r} is outside its space.", int(outside.sum()))
    if isinstance(actions, np.ndarray) and actions.ndim == 1 and (actions == np.round(actions * 1.0)).all():
        if "action_logp" in columns:
            sentence = "{count} discrete action<|s> <has|have> a probability above 1. Are these percentages?"
            origin.note(sentence, int((columns["action_logp"] > 1e-4).sum()))
        if isinstance(mask, np.ndarray) and mask.ndim == 2 and 0 <= actions.min() <= actions.max() < mask.shape[1]:
            forbidden = ~mask[np.arange(len(mask)), actions.astype(int)]
            origin.note(
                "In {count} step<|s>, the mask forbids the action taken. True means allowed.", int(forbidden.sum())
            )


def _spread(values: np.ndarray) -> dict[str, float]:
    return {name: float(getattr(np, name)(values)) for name in ("mean", "std", "min", "median", "max")}


def summarize(parts: Iterable[dict[str, Episodes]], origin: Origin, files: list[str]) -> dict[str, Any]:
    """The figures of a recording, as plain data. An episode is one `eps_id`, with all its agents and pieces."""
    returns, lengths = [], []
    groups: dict[str, _Group] = {}
    ends = np.zeros(3, int)
    rewards: list[float] = []
    for part in filter(None, parts):
        for name, episodes in part.items():
            ranges, agent = Ranges.of(episodes), "" if episodes.agent_ids is None else str(episodes.agent_ids[0])
            group = groups.setdefault(name, _Group(ranges, list(episodes.columns), agent))
            group.ranges = group.ranges.merge(ranges)
            group.steps += episodes.steps
            group.pieces += len(episodes)
            group.reward_sum += float(episodes.columns["rewards"].sum())
            if len(group.actions) < 50:
                group.actions.append(
                    take(episodes.columns["actions"], np.arange(0, episodes.steps, episodes.steps // _ACTIONS_KEPT + 1))
                )
            over = episodes.terminated, episodes.truncated & ~episodes.terminated
            ends += [over[0].sum(), over[1].sum(), (~over[0] & ~over[1]).sum()]
            rewards += [episodes.columns["rewards"].min(), episodes.columns["rewards"].max()]
            _look_closer(episodes, _declared(origin, agent)[0], origin)
        _, which = np.unique(np.concatenate([episodes.eps_ids for episodes in part.values()]), return_inverse=True)
        returns.append(np.bincount(which, np.concatenate([episodes.returns for episodes in part.values()])))
        lengths.append(np.bincount(which, np.concatenate([episodes.lengths for episodes in part.values()])))
    if not groups:
        raise DataError(f"No row of {files[0]} can be used. {' '.join(origin.notes)}")
    described = {name: _described(group, origin) for name, group in groups.items()}
    units = {group["action_units"] for group in described.values()}
    if min(rewards) == max(rewards) == 0:
        origin.notes.append("Every reward is 0.")
    return {
        "format": origin.format,
        "files": len(files),
        "env_id": origin.env_id,
        "action_units": units.pop() if len(units) == 1 else None,
        "steps": sum(group.steps for group in groups.values()),
        "episodes": sum(map(len, returns)),
        "reward_sum": sum(group.reward_sum for group in groups.values()),
        "mean_return": float(np.concatenate(returns).mean()),
        "returns": _spread(np.concatenate(returns)),
        "lengths": _spread(np.concatenate(lengths)),
        "ends": dict(zip(("terminated", "truncated", "unfinished"), ends.tolist(), strict=True)),
        "groups": described,
        "notes": origin.notes,
    }


def _described(group: _Group, origin: Origin) -> dict[str, Any]:
    declared, units = _declared(origin, group.agent), None
    try:
        units = infer_action_units(join(group.actions), declared[1], origin, "action_dist_inputs" in group.columns)
    except DataError as question:
        origin.notes.append(str(question))
    if units not in (None, origin.action_units):
        origin.notes.append(f"The actions' values show them to be in the {units}'s units (option action_units).")
    inferred = group.ranges.spaces(units or origin.action_units, origin.categories)
    observation_space, action_space = (b if a is None else a for a, b in zip(declared, inferred, strict=True))
    if group.steps > 1 and all((part.low == part.high).all() for _, part in leaves(group.ranges.actions)):
        origin.notes.append("Every action is the same.")
    return {
        "observation_space": " ".join(str(observation_space).split()),
        "action_space": " ".join(str(action_space).split()),
        "inferred": [
            name for name, own in zip(("observation_space", "action_space"), declared, strict=True) if own is None
        ],
        "continuous": "Box(" in str(action_space),
        "action_units": units,
        "steps": group.steps,
        "trajectories": group.pieces,
        "reward_sum": group.reward_sum,
        "columns": group.columns,
    }
