"""One policy's agents in all environments, acting as one batch."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from rlpolicy.distributions.masks import TREE_KEY
from rlpolicy.envs.masks import NO_REPLAYED_TREES
from rlpolicy.errors import ConfigError, EnvError, NonFiniteError
from rlpolicy.policy.actor import Actor, Step
from rlpolicy.policy.mapping import PolicyGroup
from rlpolicy.policy.script import ScriptInput
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.choose import widened
from rlpolicy.spaces.nested import as_tree


class Inbox:
    """Raw values for some of many rows. Each is copied as it comes, and they are checked together.

    Attributes:
        values: The latest stored value of every row.
    """

    def __init__(self, codec: Codec, size: int, name: Callable[[int], str]) -> None:
        self.values, self._waiting = codec.allocate(size), codec.allocate(size)
        self._codec, self._name, self._shape = codec, name, getattr(codec, "shape", None)
        self._dtype = getattr(codec, "dtype", None)
        self._rows: list[int] = []

    def put(self, row: int, raw: Any) -> None:
        """Take the raw value of one row."""
        try:
            is_exact = type(raw) is np.ndarray and raw.shape == self._shape and raw.dtype == self._dtype
            self._waiting[len(self._rows)] = raw if is_exact else self._codec.check(raw)
        except EnvError as error:
            raise EnvError(f"in {self._name(row)}, {error}") from None
        self._rows.append(row)

    def settle(self) -> np.ndarray:
        """Move what has come into `values`, and return its rows."""
        rows, self._rows = np.array(self._rows, np.intp), []
        if len(rows):
            arrived = self._waiting[: len(rows)]
            try:
                self._codec.admit(arrived)
            except (EnvError, NonFiniteError) as error:
                raise renamed(error, lambda index: self._name(rows[index])) from None
            self.values[rows] = arrived
        return rows


def renamed(error: Exception, name: Callable[[int], str]) -> Exception:
    """A codec takes each row of a batch for an environment. This gives the row its real name."""
    return type(error)(re.sub(r"environment (\d+)", lambda match: name(int(match[1])), str(error), count=1))


class AgentBatch:
    """A seat is one agent in one environment: seat `env * len(agents) + agent`.

    Every seat goes through the forward pass, so that shapes are fixed, but only those that are due move on.

    Attributes:
        obs: Each seat's latest observation.
        finals: The last observation of its latest episode.
        mask: Each seat's latest action mask, once the agents have given one.
        due: Who must act at the coming step.
        is_open: Who has acted, and has not yet seen the outcome.
        paid: What each seat has earned since it last acted.
        ends: `(seat, terminated, last mask)` for each episode that has ended in this step.
        is_replayed: Whether their steps go into a replay buffer.
        learns: Whether the policy learns from them.
    """

    def __init__(self, part: PolicyGroup, num_envs: int, explore: bool) -> None:
        self.part, self.policy, self.size = part, part.policy, num_envs * len(part.agents)
        codec = widened(part.policy.observation_codec, everything=part.policy.preprocessor.is_centred)
        self.obs, self.finals = (Inbox(codec, self.size, self.name) for _ in range(2))
        self.actor = Actor(part.policy, explore or part.policy.always_explores)
        if part.policy.team_agents:
            self.actor.agent_ids = torch.tensor(part.policy.ids_of(part.agents)).repeat(num_envs)
        self.due, self.is_open = np.zeros((2, self.size), bool)
        self.paid = [0.0] * self.size
        self.mask: np.ndarray | None = None
        self.ends: list[tuple[int, bool, Any]] = []
        self.infos: list[Any] = [{}] * self.size
        self._raw: list[Any] = [None] * self.size
        self._is_new, self._last_paid = np.ones(self.size, bool), np.zeros(self.size)
        self._limit: str | None = "unknown"
        self.is_replayed = self.learns = False

    def name(self, seat: int) -> str:
        """A seat, for a message."""
        env, index = divmod(int(seat), len(self.part.agents))
        return f"environment {env}, agent {self.part.agents[index]}"

    def show(self, seat: int, obs: Any, info: Any) -> None:
        """It is this seat's turn."""
        self.obs.put(seat, obs)
        self._raw[seat], self.infos[seat] = obs, info if isinstance(info, Mapping) else {}

    def end(self, seat: int, obs: Any, terminated: bool, info: Any) -> None:
        """This seat's episode is over. Without a last observation, the one that it acted on stands in."""
        if self.is_open[seat]:
            if obs is None:
                self.finals.values[seat] = self.obs.values[seat]
            else:
                self.finals.put(seat, obs)
            mask = None if self.mask is None else self.policy.masks.find(obs, info)
            self.ends.append((seat, terminated, self.policy.masks.last(mask)))

    def settle(self) -> None:
        """Check what the environments have shown in this step, and find who is due."""
        self.finals.settle()
        rows = self.obs.settle()
        self.due = np.zeros(self.size, bool)
        self.due[rows] = True
        if len(rows):
            self._read_limits(rows.tolist())

    def _read_limits(self, rows: list[int]) -> None:
        if self._limit == "unknown":
            self._limit = self._find_limit(rows[0])
        if self._limit == "tree":
            return
        find = self.policy.masks.find
        masks = [find(self._raw[row], self.infos[row]) for row in rows]
        if odd := [row for row, mask in zip(rows, masks, strict=True) if (mask is None) != (self._limit is None)]:
            raise EnvError(
                f"{self.name(odd[0])} has {'no' if self._limit else 'an'} action mask, unlike the first agent that "
                "its policy played; give one with every observation, those of reset() too"
            )
        if self._limit == "mask":
            if self.mask is None:
                self.mask = np.ones((self.size, self.policy.distribution.logits), bool)
            try:
                self.mask[rows] = self.policy.masks.checked(masks)
            except EnvError as error:
                raise renamed(error, lambda index: self.name(rows[index])) from None

    def _find_limit(self, row: int) -> str | None:
        policy = self.policy
        if policy.action_tree or policy.limited_by == "tree" or TREE_KEY in self.infos[row]:
            if not policy.distribution.walks or policy.samples_by_itself:
                raise ConfigError(f"{TREE_KEY} needs a MultiDiscrete action space, and a policy that draws from it.")
            if self.is_replayed:
                raise ConfigError(NO_REPLAYED_TREES)
            return "tree"
        if policy.masks.find(self._raw[row], self.infos[row]) is not None:
            return "mask"
        if policy.limited_by == "mask":
            raise ConfigError(f"The policy was trained with action masks, but {self.name(row)} has none.")
        if policy.mask_key:
            raise ConfigError(f"mask_key is {policy.mask_key!r}, but {self.name(row)} has none in its obs or info.")
        if self.learns:
            policy.masks.refuse_doubtful(obs=self._raw[row], info=self.infos[row])
        return None

    @property
    def limit(self) -> str | None:
        """`"mask"`, `"tree"`, or `None` if the agents have given neither so far."""
        return None if self._limit == "unknown" else self._limit

    def close(self) -> np.ndarray:
        """End the transitions whose outcome has come. Returns their seats."""
        closed = self.is_open & self.due
        for seat, _, _ in self.ends:
            closed[seat] = self._is_new[seat] = True
        self.ends = []
        self.is_open &= ~closed
        if self.actor.remembers:
            self._last_paid[closed] = np.array(self.paid)[closed]
        return closed

    def abandon(self, env: int) -> list[int]:
        """Forget one environment's episode, and its open transitions. Returns their seats."""
        own = np.arange(self.size) // len(self.part.agents) == env
        dropped = np.flatnonzero(self.is_open & own).tolist()
        self.is_open &= ~own
        self._is_new |= own
        return dropped

    def act(self, generator: torch.Generator | None, actions: list[dict[Any, Any]]) -> Step:
        """Put the action of each seat that is due into its environment's dict."""
        due, agents = np.flatnonzero(self.due).tolist(), self.part.agents
        if self.policy.scripted_by is None:
            step = self._choose(generator)
            each = self.policy.action_codec.split(self.policy.decode_actions(step["actions"]))
        else:
            each, step = self.policy.scripted_moves({seat: self._question(seat) for seat in due}, self.size)
        for seat in due:
            env, index = divmod(seat, len(agents))
            actions[env][agents[index]], self.paid[seat] = each[seat], 0.0
        self.is_open |= self.due
        self._is_new &= ~self.due
        return step

    def _question(self, seat: int) -> ScriptInput:
        agents, mask = self.part.agents, None if self.mask is None else self.mask[seat].copy()
        return ScriptInput(self._raw[seat], self.infos[seat], mask, agents[seat % len(agents)], self.name(seat))

    def _choose(self, generator: torch.Generator | None) -> Step:
        actor, trees = self.actor, None
        noise = self.policy.distribution.noise((self.size,), generator) if actor.explore else None
        if self._limit == "tree" or self.policy.action_tree:
            trees = [info.get(TREE_KEY) if due else None for info, due in zip(self.infos, self.due, strict=True)]
        if actor.remembers:
            actor.observe(self._last_paid, self._is_new.copy())
        with actor.only(self.due):
            return actor.act(
                as_tree(self.obs.values.copy()), None if self.mask is None else self.mask.copy(), trees, noise
            )
