"""The figures that `rlpolicy inspect` shows for a recording."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import DataError
from rlpolicy.formats.episodes import Episodes, Origin, Tree, join, leaves, take
from rlpolicy.formats.spaces import Ranges, fits, infer_action_units, leaves_with_spaces

_SAMPLED_SHARDS, _SAMPLED_ACTIONS_PER_SHARD = 50, 20_000


def summarize(shards: Iterable[dict[str, Episodes]], origin: Origin, files: list[str]) -> dict[str, Any]:
    """The figures of a recording, as plain data. An episode is one `eps_id`, with all its agents and pieces."""
    groups: dict[str, _GroupSummary] = {}
    ends: Counter[str] = Counter()
    returns, lengths, has_rewards = [], [], False
    for shard in filter(None, shards):
        for name, episodes in shard.items():
            if name not in groups:
                agent = "" if episodes.agent_ids is None else str(episodes.agent_ids[0])
                groups[name] = _GroupSummary(agent, list(episodes.columns), Ranges.of(episodes))
            groups[name].add(episodes, origin)
            ends["terminated"] += int(episodes.terminated.sum())
            ends["truncated"] += int((episodes.truncated & ~episodes.terminated).sum())
            ends["unfinished"] += int((~episodes.truncated & ~episodes.terminated).sum())
            has_rewards |= bool(episodes.columns["rewards"].any())
        _, episode = np.unique(np.concatenate([episodes.eps_ids for episodes in shard.values()]), return_inverse=True)
        returns.append(np.bincount(episode, np.concatenate([episodes.returns for episodes in shard.values()])))
        lengths.append(np.bincount(episode, np.concatenate([episodes.lengths for episodes in shard.values()])))
    if not groups:
        raise DataError(f"No row of {files[0]} can be used. {' '.join(origin.notes)}")
    described = {name: group.describe(origin) for name, group in groups.items()}
    units = {group["action_units"] for group in described.values()}
    if not has_rewards:
        origin.notes.append("Every reward is 0.")
    return {
        "format": origin.format,
        "files": len(files),
        "env_id": origin.env_id,
        "action_units": units.pop() if len(units) == 1 else None,
        "steps": sum(group.steps for group in groups.values()),
        "episodes": sum(map(len, returns)),
        "reward_sum": None if origin.no_rewards else sum(group.reward_sum for group in groups.values()),
        "mean_return": None if origin.no_rewards else float(np.concatenate(returns).mean()),
        "returns": None if origin.no_rewards else _statistics(np.concatenate(returns)),
        "lengths": _statistics(np.concatenate(lengths)),
        "ends": dict(ends),
        "groups": described,
        "notes": origin.notes,
    }


def _statistics(values: np.ndarray) -> dict[str, float]:
    return {name: float(getattr(np, name)(values)) for name in ("mean", "std", "min", "median", "max")}


@dataclass
class _GroupSummary:
    """The running totals of one module or agent. `agent` is the one whose declared spaces apply."""

    agent: str
    columns: list[str]
    ranges: Ranges
    steps: int = 0
    trajectories: int = 0
    reward_sum: float = 0.0
    sampled_actions: list[Tree] = field(default_factory=list)

    def add(self, episodes: Episodes, origin: Origin) -> None:
        self.ranges = self.ranges.merge(Ranges.of(episodes))
        self.steps += episodes.steps
        self.trajectories += len(episodes)
        self.reward_sum += float(episodes.columns["rewards"].sum())
        if len(self.sampled_actions) < _SAMPLED_SHARDS:
            rows = np.arange(0, episodes.steps, episodes.steps // _SAMPLED_ACTIONS_PER_SHARD + 1)
            self.sampled_actions.append(take(episodes.columns["actions"], rows))
        self._note_suspicious_values(episodes.columns, origin)

    def _note_suspicious_values(self, columns: dict[str, Tree], origin: Origin) -> None:
        """Note what can be read, but is probably not what was meant."""
        observation_space, _ = origin.spaces_of(self.agent)
        if observation_space is not None and fits(columns["obs"], observation_space):
            for path, leaf, part in leaves_with_spaces(columns["obs"], observation_space, "obs"):
                if isinstance(part, spaces.Box):
                    outside = ((leaf < part.low - 1e-5) | (leaf > part.high + 1e-5)).reshape(len(leaf), -1).any(1)
                    origin.note(f"In {{count}} step<|s>, {path!r} is outside its space.", int(outside.sum()))
        actions, mask = columns["actions"], columns.get("invalid_action_mask")
        if not (isinstance(actions, np.ndarray) and actions.ndim == 1 and (actions == np.round(actions * 1.0)).all()):
            return
        if "action_logp" in columns:
            template = "{count} discrete action<|s> <has|have> a probability above 1. Are these percentages?"
            origin.note(template, int((columns["action_logp"] > 1e-4).sum()))
        if isinstance(mask, np.ndarray) and mask.ndim == 2 and 0 <= actions.min() <= actions.max() < mask.shape[1]:
            template = "In {count} step<|s>, the mask forbids the action taken. True means allowed."
            origin.note(template, int((~mask[np.arange(len(mask)), actions.astype(int)]).sum()))

    def describe(self, origin: Origin) -> dict[str, Any]:
        """Its figures. Doubts about its actions are added to `origin.notes`."""
        declared, units = origin.spaces_of(self.agent), None
        try:
            has_distribution = "action_dist_inputs" in self.columns
            units = infer_action_units(join(self.sampled_actions), declared[1], origin, has_distribution)
        except DataError as question:
            origin.notes.append(str(question))
        if units not in (None, origin.action_units):
            origin.notes.append(f"The actions' values show them to be in the {units}'s units (option action_units).")
        if self.steps > 1 and all((part.low == part.high).all() for _, part in leaves(self.ranges.actions)):
            origin.notes.append("Every action is the same.")
        inferred = self.ranges.spaces(units or origin.action_units, origin.categories)
        names = ("observation_space", "action_space")
        texts = {
            name: " ".join(str(guess if space is None else space).split())
            for name, space, guess in zip(names, declared, inferred, strict=True)
        }
        return texts | {
            "inferred": [name for name, space in zip(names, declared, strict=True) if space is None],
            "continuous": "Box(" in texts["action_space"],
            "action_units": units,
            "steps": self.steps,
            "trajectories": self.trajectories,
            "reward_sum": None if origin.no_rewards else self.reward_sum,
            "columns": self.columns,
        }
