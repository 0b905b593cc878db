"""Recorded episodes, held as columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import gymnasium as gym
import numpy as np

Tree = Any
"""An array, or dicts and tuples of arrays that share their first axis."""


def map_tree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`function` of each array of `tree`, and of the arrays at the same place in `others`."""
    if isinstance(tree, dict):
        return {key: map_tree(function, part, *(other[key] for other in others)) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_tree(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


@dataclass
class Origin:
    """What the files say about their episodes, and what reading them found.

    Attributes:
        format: Such as `rllib-rows` or `csv`.
        action_units: Those of continuous actions: `policy` (about -1 to 1) or `environment`.
        observation_space: If the files declare it; likewise `action_space`.
        agent_spaces: The observation and action space of each agent id, if the files declare them.
        env_id: The environment's name, as text only.
        notes: One sentence for each thing that was dropped, cut or assumed, or that looks suspicious.
    """

    format: str
    action_units: str = "environment"
    observation_space: gym.Space[Any] | None = None
    action_space: gym.Space[Any] | None = None
    agent_spaces: dict[str, tuple[gym.Space[Any], gym.Space[Any]]] = field(default_factory=dict)
    env_id: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Episode:
    """One agent's unbroken run of steps. Columns are read as `episode["obs"]` or `episode.obs`.

    Attributes:
        columns: `obs`, `actions`, `rewards` and any others, each with one entry a step.
        final_obs: The observation after the last step, or `None` if the data has none that can be trusted.
        terminated: It reached a terminal state; `truncated` means that a limit ended it. With neither it just stops.
        eps_id: Shared by the agents of one episode, and by the pieces of one that has gaps.
        agent_id: `None` in single-agent data; likewise `module_id`, the name of the agent's policy.
        start: The number of its first step, which is above 0 if its beginning is known to be missing.
    """

    columns: dict[str, Tree]
    final_obs: Tree | None = None
    terminated: bool = False
    truncated: bool = False
    eps_id: str = ""
    agent_id: str | None = None
    module_id: str | None = None
    start: int = 0

    def __len__(self) -> int:
        return len(self.columns["rewards"])

    def __getitem__(self, name: str) -> Tree:
        return self.columns[name]

    def __getattr__(self, name: str) -> Tree:
        if name not in vars(self).get("columns", ()):
            raise AttributeError(f"The episode has no column {name!r}.")
        return self.columns[name]


@dataclass
class Episodes(Sequence[Episode]):
    """Episodes of one layout, end to end in shared columns. Each array below has one entry an episode.

    Attributes:
        columns: `obs`, `actions` and `rewards` (float64) as the files hold them, and any others, such as
            `action_logp` or `invalid_action_mask`. Each has one entry a step.
        offsets: Episode `i` is the rows `offsets[i]` to `offsets[i + 1]`.
        final_obs: Zeros where `has_final_obs` is false.
        eps_ids: Text, like `agent_ids` and `module_ids`, which are `None` in single-agent data.
    """

    columns: dict[str, Tree]
    offsets: np.ndarray
    final_obs: Tree
    has_final_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    eps_ids: np.ndarray
    starts: np.ndarray
    agent_ids: np.ndarray | None = None
    module_ids: np.ndarray | None = None

    @property
    def lengths(self) -> np.ndarray:
        """The steps of each episode."""
        return np.diff(self.offsets)

    @property
    def steps(self) -> int:
        """The steps of all episodes."""
        return int(self.offsets[-1])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> "Episodes": ...
    def __getitem__(self, index: int | slice) -> "Episode | Episodes":
        if isinstance(index, slice):
            return self.select(np.arange(len(self))[index])
        index = range(len(self))[index]
        rows = slice(self.offsets[index], self.offsets[index + 1])
        final = map_tree(lambda leaf: leaf[index], self.final_obs) if self.has_final_obs[index] else None
        agent, module = (None if ids is None else str(ids[index]) for ids in (self.agent_ids, self.module_ids))
        ends = bool(self.terminated[index]), bool(self.truncated[index])
        columns = map_tree(lambda leaf: leaf[rows], self.columns)
        return Episode(columns, final, *ends, str(self.eps_ids[index]), agent, module, int(self.starts[index]))

    def select(self, chosen: np.ndarray) -> "Episodes":
        """The episodes at these indices, or where this mask is true."""
        chosen = np.arange(len(self))[chosen]
        lengths = self.lengths[chosen]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        rows = np.arange(offsets[-1]) + np.repeat(self.offsets[chosen] - offsets[:-1], lengths)
        own = {name: value for name, value in vars(self).items() if name not in ("columns", "offsets")}
        picked = map_tree(lambda leaf: None if leaf is None else leaf[chosen], own)
        return Episodes(map_tree(lambda leaf: leaf[rows], self.columns), offsets, **picked)
