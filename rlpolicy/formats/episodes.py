"""Recorded episodes, held as columns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

import gymnasium as gym
import numpy as np

from rlpolicy.columns import map_leaves
from rlpolicy.errors import DataError

Tree = Any
"""An array, or dicts and tuples of arrays that share their first axis."""


map_tree = map_leaves
"""`function` of each array of a `Tree`, and of the arrays at the same place in others."""


def leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each array of `tree`, with a name such as `obs.cart` if `path` is `obs`. Keys come sorted."""
    if isinstance(tree, dict | tuple):
        for key in sorted(tree, key=str) if isinstance(tree, dict) else range(len(tree)):
            yield from leaves(tree[key], f"{path}.{key}")
    else:
        yield path, tree


def layout(tree: Tree) -> str:
    """The nesting of `tree` and the shape of one row of each array, as text. Trees of one layout can be joined."""
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key}: {layout(tree[key])}" for key in sorted(tree, key=str)) + "}"
    return "(" + ", ".join(map(layout, tree)) + ")" if isinstance(tree, tuple) else str(list(tree.shape[1:]))


def take(tree: Tree, rows: Any) -> Tree:
    """These rows of each array."""
    return map_tree(lambda leaf: leaf[rows], tree)


def nonzero_rows(tree: Tree) -> np.ndarray:
    """Which rows are not all zeros."""
    return np.asarray(np.any([leaf.reshape(len(leaf), -1).any(1) for _, leaf in leaves(tree)], 0))


def join(trees: Sequence[Tree]) -> Tree:
    """Trees of one layout, end to end. A lone tree is not copied."""
    return trees[0] if len(trees) == 1 else map_tree(lambda *parts: np.concatenate(parts), *trees)


def rows_of(offsets: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the episodes at the indices `chosen`, and the offsets of those episodes once laid end to end."""
    lengths = np.diff(offsets)[chosen]
    new_offsets = np.concatenate([[0], np.cumsum(lengths)])
    return np.arange(new_offsets[-1]) + np.repeat(offsets[chosen] - new_offsets[:-1], lengths), new_offsets


def shared_columns(tables: Sequence[dict[str, Tree]]) -> list[str]:
    """The columns that all `tables` have, in one layout."""
    layouts = [{name: layout(column) for name, column in table.items()} for table in tables]
    return [name for name, own in layouts[0].items() if all(other.get(name) == own for other in layouts)]


@dataclass
class Origin:
    """What the files say about their episodes, and what reading them found.

    Attributes:
        format: The name of the format, such as `rllib-rows` or `csv`.
        action_units: The units of continuous actions: `policy` (about -1 to 1) or `environment`.
        observation_space: The observation space, if the files declare it.
        action_space: The action space, if the files declare it.
        agent_spaces: The observation and action space of each agent id, if the files declare them.
        env_id: The environment's name, as text only.
        notes: One sentence for each thing that was dropped, cut or assumed, or that looks suspicious.
        states_units: Whether the files or the user gave `action_units`. If not, they are only the format's usual ones.
        categories: For `obs` and `actions`, by name and layout, a row of each entry's categories, or `None`.
        max_episode_steps: The environment's time limit, if that is known.
        open_question: What the data leaves open about how its episodes end, with the options that settle it.
        no_rewards: If the data has no rewards, which file lacks them and how to name their column. They are NaN then.
    """

    format: str
    action_units: str = "environment"
    observation_space: gym.Space[Any] | None = None
    action_space: gym.Space[Any] | None = None
    agent_spaces: dict[str, tuple[gym.Space[Any], gym.Space[Any]]] = field(default_factory=dict)
    env_id: str | None = None
    notes: list[str] = field(default_factory=list)
    states_units: bool = False
    categories: dict[tuple[str, str], Tree] = field(default_factory=dict, repr=False, compare=False)
    max_episode_steps: int | None = None
    open_question: str = ""
    no_rewards: str = ""
    _note_counts: dict[str, tuple[int, str, str]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def stores_episodes(self) -> bool:
        """Whether the format stores episodes: `t` counts each agent's steps, and final observations are real."""
        return self.format.startswith(("rlpolicy", "minari", "rllib-episodes"))

    def spaces_of(self, agent_id: str) -> tuple[gym.Space[Any] | None, gym.Space[Any] | None]:
        """The observation and action space that the files declare for an agent, or else for all agents."""
        return self.agent_spaces.get(agent_id, (self.observation_space, self.action_space))

    def add_categories(self, categories: dict[tuple[str, str], Tree]) -> None:
        """Add to `categories`. Copies of this origin keep what they had."""
        self.categories = self.categories | categories

    def note(self, template: str, count: int = 1, first: str = "") -> None:
        """Add `count` cases to a note. A note appears in `notes` once, as soon as it has any cases.

        Args:
            template: The sentence. `{count}` becomes the total, and `<is|are>` the singular or the plural for it.
            count: The number of new cases.
            first: An example. The earliest one that is given is shown.
        """
        total, earlier, old_text = self._note_counts.get(template, (0, "", ""))
        total, first = total + count, earlier or first
        text = re.sub(r"<(\w*)\|(\w*)>", r"\1" if total == 1 else r"\2", template).replace("{count}", f"{total:,}")
        if first:
            text += f" The first: {first}."
        self._note_counts[template] = total, first, text
        if total and old_text in self.notes:
            self.notes[self.notes.index(old_text)] = text
        elif total:
            self.notes.append(text)

    def ask(self, question: str) -> None:
        """Leave a question open. Whatever depends on the answer must refuse the data."""
        self.open_question = question
        self.note(question)

    def copy(self) -> "Origin":
        """A copy with notes of its own."""
        return replace(self, notes=list(self.notes), _note_counts=dict(self._note_counts))


@dataclass
class Episode:
    """One agent's unbroken run of steps. Columns are read as `episode["obs"]` or `episode.obs`.

    Attributes:
        columns: `obs`, `actions`, `rewards` and any others, each with one entry a step.
        final_obs: The observation after the last step, or `None` if the data has none that can be trusted.
        terminated: Whether it reached a terminal state.
        truncated: Whether a limit ended it. If neither flag is set, the recording just stops.
        eps_id: Shared by the agents of one episode, and by the pieces of one that has gaps.
        agent_id: The agent's name, or `None` in single-agent data.
        module_id: The name of the agent's policy, or `None` in single-agent data.
        start: The number of its first step, which is above 0 if there is a sign that its beginning is missing.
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
    """Episodes of one layout, end to end in shared columns. Indexing gives an `Episode`.

    Attributes:
        columns: `obs`, `actions` and `rewards` (float64) as the files hold them, and any others, such as
            `action_logp` or `invalid_action_mask`. Each has one entry a step.
        offsets: Episode `i` is the rows `offsets[i]` to `offsets[i + 1]`.
        final_obs: The observation after each episode's last step, or zeros where `has_final_obs` is false.
        has_final_obs: Whether each episode has a final observation that can be trusted.
        terminated: Whether each reached a terminal state.
        truncated: Whether a limit ended each.
        eps_ids: The ids, as text.
        starts: The number of each one's first step, as in `Episode.start`.
        agent_ids: The agents' names, or `None` in single-agent data.
        module_ids: The names of their policies, or `None` in single-agent data.
        locations: Numbers that sort episodes as the files do, if they were read from files.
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
    locations: np.ndarray | None = None

    @classmethod
    def from_list(cls, episodes: Iterable[Episode]) -> "Episodes":
        """`episodes` in shared columns. One without an `eps_id` is given its index."""
        return cls.concatenate([_as_episodes(episode, index) for index, episode in enumerate(episodes)])

    @classmethod
    def concatenate(cls, parts: Sequence["Episodes"]) -> "Episodes":
        """The episodes of all `parts`, with the columns that they all have."""
        if not parts:
            raise DataError("There are no episodes to join.")
        names = shared_columns([part.columns for part in parts])
        for name in {"obs", "actions", "rewards"}.difference(names):
            found = sorted({layout(part.columns[name]) if name in part.columns else "none" for part in parts})
            raise DataError(f"Episodes need {name} of one shape to be joined, but they have {' and '.join(found)}.")
        columns = join([{name: part.columns[name] for name in names} for part in parts])
        offsets = np.concatenate([[0], *(part.lengths for part in parts)]).cumsum()
        joined: dict[str, Any] = {}
        for name in parts[0]._per_episode():
            values = [getattr(part, name) for part in parts]
            joined[name] = None if any(value is None for value in values) else join(values)
        return cls(columns, offsets, **joined)

    def _per_episode(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("columns", "offsets")}

    @property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards."""
        return np.bincount(np.repeat(np.arange(len(self)), self.lengths), self.columns["rewards"], len(self))

    @property
    def has_rewards(self) -> bool:
        """Whether rewards were recorded. If not, all are NaN."""
        return not np.isnan(self.columns["rewards"]).all()

    @property
    def are_whole(self) -> np.ndarray:
        """Which episodes have both their first step and an end flag."""
        return np.asarray((self.starts == 0) & (self.terminated | self.truncated))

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
        return Episode(
            columns=take(self.columns, slice(self.offsets[index], self.offsets[index + 1])),
            final_obs=take(self.final_obs, index) if self.has_final_obs[index] else None,
            terminated=bool(self.terminated[index]),
            truncated=bool(self.truncated[index]),
            eps_id=str(self.eps_ids[index]),
            agent_id=None if self.agent_ids is None else str(self.agent_ids[index]),
            module_id=None if self.module_ids is None else str(self.module_ids[index]),
            start=int(self.starts[index]),
        )

    def select(self, chosen: np.ndarray) -> "Episodes":
        """The episodes at these indices, or where this mask is true."""
        chosen = np.arange(len(self))[chosen]
        rows, offsets = rows_of(self.offsets, chosen)
        picked = map_tree(lambda leaf: None if leaf is None else leaf[chosen], self._per_episode())
        return Episodes(take(self.columns, rows), offsets, **picked)


def _as_episodes(episode: Episode, index: int) -> Episodes:
    """One episode of a list, checked, as `Episodes`."""
    if missing := [name for name in ("obs", "actions", "rewards") if name not in episode.columns]:
        raise DataError(f"Episode {index} has no column {missing[0]!r}.")
    columns = map_tree(np.asarray, episode.columns) | {"rewards": np.asarray(episode["rewards"], np.float64)}
    for path, leaf in leaves(columns):
        if leaf.shape[:1] != (len(episode),) or not len(episode):
            raise DataError(f"Episode {index} has {len(episode)} rewards, but {path[1:]} has the shape {leaf.shape}.")
    final_obs = map_tree(lambda leaf: np.zeros_like(leaf[:1]), columns["obs"])
    if episode.final_obs is not None:
        final_obs = map_tree(lambda leaf, value: np.reshape(value, leaf.shape), final_obs, episode.final_obs)
    return Episodes(
        columns=columns,
        offsets=np.array([0, len(episode)]),
        final_obs=final_obs,
        has_final_obs=np.array([episode.final_obs is not None]),
        terminated=np.array([episode.terminated]),
        truncated=np.array([episode.truncated]),
        eps_ids=np.array([str(episode.eps_id) or str(index)]),
        starts=np.array([episode.start]),
        agent_ids=None if episode.agent_id is None else np.array([episode.agent_id]),
        module_ids=None if episode.module_id is None else np.array([episode.module_id]),
    )


def grouped(episodes: Iterable[Episode]) -> dict[str, Episodes]:
    """`episodes` by module, or by agent where there is no module or its agents differ in shape; `""` for one agent."""
    pairs = [(episode, _as_episodes(episode, index)) for index, episode in enumerate(episodes)]
    layouts: dict[str | None, set[str]] = {}
    for episode, single in pairs:
        layouts.setdefault(episode.module_id, set()).add(layout((single.columns["obs"], single.columns["actions"])))
    groups: dict[str, list[Episodes]] = {}
    for episode, single in pairs:
        by_module = episode.module_id and len(layouts[episode.module_id]) == 1
        groups.setdefault((episode.module_id if by_module else episode.agent_id) or "", []).append(single)
    return {name: Episodes.concatenate(parts) for name, parts in groups.items()}
