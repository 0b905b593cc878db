"""One actor's agents in all environments, acting as one batch."""

import heapq
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlpolicy.collect.collector import OTHER_LAYOUT, ActorGroup
from rlpolicy.distributions.draws import Generator
from rlpolicy.distributions.masks import TREE_KEY
from rlpolicy.envs.masks import NO_REPLAYED_TREES
from rlpolicy.envs.snapshot import NotRestored
from rlpolicy.errors import EnvError, MaskError, MaskOptionError, NonFiniteError
from rlpolicy.policy.actor import Step
from rlpolicy.policy.script import ScriptActor, ScriptInput
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.choose import widened
from rlpolicy.spaces.nested import as_tree


class RowStore:
    """The latest observation of each of many rows. Each is copied as it comes, and they are checked together.

    Attributes:
        values: Every row's value, as of the last `commit`.
    """

    def __init__(self, codec: Codec, size: int, row_name: Callable[[int], str]) -> None:
        self.values, self._pending = codec.allocate(size), codec.allocate(size)
        self._pending_rows: list[int] = []
        self._codec, self._size, self._row_name = codec, size, row_name
        self._shape, self._dtype = getattr(codec, "shape", None), getattr(codec, "dtype", None)

    def resize(self, size: int) -> None:
        """Have so many rows, and keep those that fit."""
        kept, before = min(size, self._size), (self.values, self._pending)
        self._size, self.values, self._pending = size, self._codec.allocate(size), self._codec.allocate(size)
        self.values[:kept], self._pending[:kept] = (rows[:kept] for rows in before)

    def put(self, row: int, raw: Any) -> None:
        """Take one row's value, as the environment gave it."""
        try:
            is_exact = type(raw) is np.ndarray and raw.shape == self._shape and raw.dtype == self._dtype
            self._pending[len(self._pending_rows)] = raw if is_exact else self._codec.check(raw)
        except EnvError as error:
            raise type(error)(f"in {self._row_name(row)}, {error}") from None
        self._pending_rows.append(row)

    def commit(self) -> np.ndarray:
        """Check what was `put` since the last call, move it into `values`, and return its rows."""
        rows, self._pending_rows = np.array(self._pending_rows, np.intp), []
        if len(rows):
            arrived = self._pending[: len(rows)]
            try:
                self._codec.admit(arrived)
            except (EnvError, NonFiniteError) as error:
                raise _with_row_name(error, lambda index: self._row_name(rows[index])) from None
            self.values[rows] = arrived
        return rows


def _with_row_name(error: Exception, row_name: Callable[[int], str]) -> Exception:
    """The checks of a batch call each row an environment. This gives the row its real name."""
    return type(error)(re.sub(r"environment (\d+)", lambda match: row_name(int(match[1])), str(error), count=1))


class AgentBatch:
    """A row holds one agent of one environment, from its first observation to its end.

    Every row goes through the forward pass, so that shapes are steady. Only the rows that are due act, and only
    their recurrent state moves on. In a group that `grows`, an agent takes any free row of its environment, and if
    there is none, every environment gets twice as many. Otherwise row `env * len(agents) + i` is always agent `i`'s.

    Attributes:
        rows: `[env, slot]`, the rows of each environment. New rows come last, so that the others keep their numbers.
        envs: Each row's environment.
        occupants: The place in `agents` of each row's latest agent.
        obs: Each row's latest observation.
        finals: The last observation of each row's latest episode.
        mask: Each row's latest action mask, once the agents have given one.
        due: The rows that must act at the coming step.
        is_open: The rows that have acted, and have not yet seen the outcome.
        rewards: What each row has earned since it last acted.
        ends: `(row, terminated, last mask)` for each episode that has ended in this step.
    """

    def __init__(self, group: ActorGroup, num_envs: int, for_replay: bool = False) -> None:
        self.name, self.agents, self.actor, self.spec = group.name, group.agents, group.actor, group.actor.spec
        self._places, self._grows = {agent: place for place, agent in enumerate(group.agents)}, group.grows
        width = 1 if self._grows else len(group.agents)
        self._set_rows(np.arange(num_envs * width).reshape(num_envs, width))
        self.occupants = np.arange(self.size) % width
        self._free: list[list[int]] = self.rows.tolist()  # a heap for each environment
        self._learns, self._for_replay = group.learns, for_replay and group.learns
        codec = widened(self.spec.observation_codec, everything=self.spec.preprocessor.is_centred)
        self.obs = RowStore(codec, self.size, self.row_name)
        self.finals = RowStore(codec, self.size, self.row_name)
        self.mask: np.ndarray | None = None
        self.due = np.zeros(self.size, bool)
        self.rewards = [0.0] * self.size
        self.ends: list[tuple[int, bool, Any]] = []
        self.is_open = np.zeros(self.size, bool)
        self._is_new = np.ones(self.size, bool)  # its next action is the first of an episode
        self._prev_rewards = np.zeros(self.size)
        self._raw_obs: list[Any] = [None] * self.size
        self._infos: list[Any] = [{}] * self.size
        self._mask_kind: str | None = "unknown"

    @property
    def mask_kind(self) -> str | None:
        """`"mask"`, `"tree"`, or `None` if the agents have given neither so far."""
        return None if self._mask_kind == "unknown" else self._mask_kind

    def row_name(self, row: int) -> str:
        """A row, for a message."""
        return f"environment {self.envs[row]}, agent {self.agents[self.occupants[row]]}"

    def players(self, rows: np.ndarray) -> list[tuple[int, int, Any]]:
        """`(row, environment, agent)` for each of the rows that are marked true."""
        marked = np.flatnonzero(rows)
        agents = [self.agents[place] for place in self.occupants[marked].tolist()]
        return list(zip(marked.tolist(), self.envs[marked].tolist(), agents, strict=True))

    # Agents come and go.

    def take_row(self, env: int, agent: Any) -> int:
        """A row for an agent that has just appeared."""
        if not self._grows:
            return env * len(self.agents) + self._places[agent]
        if not self._free[env]:
            self._grow()
        row = heapq.heappop(self._free[env])
        self.occupants[row] = self._places[agent]
        return row

    def free_row(self, env: int, row: int) -> None:
        """The row's agent has left. Another may take the row in the same step."""
        if self._grows:
            heapq.heappush(self._free[env], row)

    def _set_rows(self, rows: np.ndarray) -> None:
        self.rows, self.size = rows, rows.size
        places = np.argsort(rows.ravel())
        self.envs = places // rows.shape[1]
        if self._grows:
            self.actor.row_places = places

    def _grow(self) -> None:
        num_envs, width = self.rows.shape
        added = num_envs * min(width, len(self.agents) - width)
        new_rows = self.size + np.arange(added).reshape(num_envs, -1)
        for free, rows in zip(self._free, new_rows.tolist(), strict=True):
            free += rows
        self._resize(np.hstack([self.rows, new_rows]))
        self.rewards = self.rewards + [0.0] * added
        self.occupants, self.due, self.is_open, self._prev_rewards = _with_more_rows(
            [self.occupants, self.due, self.is_open, self._prev_rewards], added
        )
        self.mask, self._is_new = _with_more_rows([self.mask, self._is_new], added, blank=True)
        self.actor.load_state_dict(_with_more_rows(self.actor.state_dict(), added))

    def _resize(self, rows: np.ndarray) -> None:
        self._set_rows(rows)
        self.obs.resize(self.size)
        self.finals.resize(self.size)
        self._raw_obs = (self._raw_obs + [None] * self.size)[: self.size]
        self._infos = (self._infos + [{}] * self.size)[: self.size]

    # What the environments report.

    def add_observation(self, row: int, obs: Any, info: Any) -> None:
        """It is this row's turn."""
        self.obs.put(row, obs)
        self._raw_obs[row], self._infos[row] = obs, info if isinstance(info, Mapping) else {}

    def add_reward(self, row: int, reward: float) -> None:
        """Credit a reward to the row's latest action."""
        self.rewards[row] += reward

    def add_end(self, row: int, obs: Any, terminated: bool, info: Any) -> None:
        """This open row's episode is over. Without a last observation, the one that it acted on stands in."""
        if obs is None:
            self.finals.values[row] = self.obs.values[row]
        else:
            self.finals.put(row, obs)
        mask = None if self.mask is None else self.spec.masks.find(obs, info)
        self.ends.append((row, terminated, self.spec.masks.last(mask)))

    def commit(self) -> None:
        """Check what the environments have reported in this step, and find who is due."""
        self.finals.commit()
        rows = self.obs.commit()
        self.due = np.zeros(self.size, bool)
        self.due[rows] = True
        if len(rows):
            self._read_masks(rows.tolist())

    def _read_masks(self, rows: list[int]) -> None:
        if self._mask_kind == "unknown":
            self._mask_kind = self._find_mask_kind(rows[0])
        if self._mask_kind == "tree":
            return
        has_masks, find = self._mask_kind == "mask", self.spec.masks.find
        masks = [find(self._raw_obs[row], self._infos[row]) for row in rows]
        if odd := [row for row, mask in zip(rows, masks, strict=True) if (mask is None) == has_masks]:
            raise MaskError(
                f"{self.row_name(odd[0])} has {'no' if has_masks else 'an'} action mask, unlike the first agent that "
                "its policy played; give one with every observation, those of reset() too"
            )
        if has_masks:
            if self.mask is None:
                self.mask = np.ones((self.size, self.spec.distribution.logits), bool)
            try:
                self.mask[rows] = self.spec.masks.checked(masks)
            except EnvError as error:
                raise _with_row_name(error, lambda index: self.row_name(rows[index])) from None

    def _find_mask_kind(self, row: int) -> str | None:
        spec, obs, info = self.spec, self._raw_obs[row], self._infos[row]
        if spec.action_tree or spec.limited_by == "tree" or TREE_KEY in info:
            if not spec.distribution.walks or spec.samples_by_itself:
                raise MaskOptionError(
                    f"{TREE_KEY} needs a MultiDiscrete action space, and a policy that draws from it."
                )
            if self._for_replay:
                raise MaskOptionError(NO_REPLAYED_TREES)
            return "tree"
        if spec.masks.find(obs, info) is not None:
            return "mask"
        if spec.limited_by == "mask":
            raise MaskOptionError(f"The policy was trained with action masks, but {self.row_name(row)} has none.")
        if spec.mask_key:
            raise MaskOptionError(
                f"mask_key is {spec.mask_key!r}, but {self.row_name(row)} has none in its obs or info."
            )
        if self._learns:
            spec.masks.refuse_doubtful(obs=obs, info=info)
        return None

    # Acting, which opens a transition for each row that is due.

    def act(self, generator: Generator, actions: list[dict[Any, Any]]) -> Step:
        """Put the action of each row that is due into its environment's dict, and return the actor's columns."""
        due = self.players(self.due)
        chosen: Any
        if isinstance(self.actor, ScriptActor):
            chosen, step = self.actor.ask({row: self._script_input(row, agent) for row, _, agent in due}, self.size)
        else:
            step = self._run_actor(generator)
            chosen = self.spec.action_codec.split(self.spec.decode_actions(step["actions"]))
        for row, env, agent in due:
            actions[env][agent] = chosen[row]
            self.rewards[row] = 0.0
        self.is_open |= self.due
        self._is_new &= ~self.due
        return step

    def _script_input(self, row: int, agent: Any) -> ScriptInput:
        mask = None if self.mask is None else self.mask[row].copy()
        return ScriptInput(self._raw_obs[row], self._infos[row], mask, agent, self.row_name(row))

    def _run_actor(self, generator: Generator) -> Step:
        actor, trees = self.actor, None
        if actor.pool is not None:
            actor.pool.assign(self.envs.tolist(), generator)
        noise = actor.noise((self.size,), generator)
        if self._mask_kind == "tree" or self.spec.action_tree:
            trees = [info.get(TREE_KEY) if due else None for info, due in zip(self._infos, self.due, strict=True)]
        if actor.remembers:
            actor.observe(self._prev_rewards, self._is_new.copy())
        mask = None if self.mask is None else self.mask.copy()
        with actor.only(self.due):
            return actor.act(as_tree(self.obs.values.copy()), mask, trees, noise)

    def close_transitions(self) -> np.ndarray:
        """Close the transitions of the rows that are due again or have ended. Returns a mask of those rows."""
        closed = self.is_open & self.due
        for row, _, _ in self.ends:
            closed[row] = self._is_new[row] = True
        self.ends = []
        self.is_open &= ~closed
        if self.actor.remembers:
            self._prev_rewards[closed] = np.array(self.rewards)[closed]
        return closed

    def abandon(self, env: int) -> list[int]:
        """Forget one environment's episode. Returns the rows that had an open transition in it."""
        in_env = self.envs == env
        dropped = np.flatnonzero(self.is_open & in_env).tolist()
        self.is_open &= ~in_env
        self._is_new |= in_env
        return dropped

    def state_dict(self) -> dict[str, Any]:
        """Each row's place in its episode. The collector saves the observations and the actor."""
        return {
            "agents": self._agent_names(),
            "rows": self.rows,
            "occupants": self.occupants,
            "due": self.due,
            "open": self.is_open,
            "paid": self.rewards,
            "mask": self.mask,
            "new": self._is_new,
            "last_paid": self._prev_rewards,
            "limit": self._mask_kind,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`. A state without `rows` has a row for every agent."""
        num_envs, most = len(self.rows), len(self.agents)
        rows = state.get("rows", np.arange(num_envs * most).reshape(num_envs, most))
        self.occupants = state.get("occupants", np.arange(rows.size) % most)
        fits = self._grows or np.array_equal(self.occupants, np.arange(self.size) % most)
        is_same_group = state.get("agents", names := self._agent_names()) == names
        if not (fits and is_same_group and len(rows) == num_envs and rows.size == len(state["due"])):
            raise NotRestored(OTHER_LAYOUT)
        self._resize(rows)
        self.due, self.is_open, self._is_new = state["due"], state["open"], state["new"]
        self._free = [own[~(self.due | self.is_open)[own]].tolist() for own in rows]
        self.rewards, self._prev_rewards = state["paid"], state["last_paid"]
        self.mask, self._mask_kind = state["mask"], state["limit"]

    def _agent_names(self) -> str:
        return " ".join(map(str, self.agents))  # as one string, because a long list is slow to save


def _with_more_rows(value: Any, added: int, blank: Any = 0) -> Any:
    """Nested lists and dicts, with `blank` rows at the end of each array."""
    if isinstance(value, dict):
        return {key: _with_more_rows(part, added, blank) for key, part in value.items()}
    if isinstance(value, list):
        return [_with_more_rows(part, added, blank) for part in value]
    if isinstance(value, np.ndarray):
        return np.concatenate([value, np.full((added, *value.shape[1:]), blank, value.dtype)])
    return value
