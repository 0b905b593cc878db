"""The spaces of recorded data, and which policy learns from which agent's episodes."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import gymnasium as gym
import numpy as np

from rlpolicy.data.offline.source import EpisodeSource, RecordedAgent, agent_name
from rlpolicy.errors import ConfigError, DataError
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.agents import AgentSpaces, listed
from rlpolicy.spaces.choose import space_from

Spaces = tuple[gym.Space[Any] | None, gym.Space[Any] | None]
"""An observation space and an action space, where they are known."""

_DEFAULTS: dict[str, dict[str, Any]] = {
    "Discrete": {"start": 0, "dtype": "int64"},
    "MultiDiscrete": {"start": None, "dtype": "int64"},
    "Box": {"low": -np.inf, "high": np.inf, "dtype": "float32"},
}


def _with_defaults(description: Mapping[str, Any]) -> dict[str, Any]:
    full = _DEFAULTS.get(description["type"], {}) | dict(description)
    if full["type"] == "Box":
        full.setdefault("shape", np.broadcast(full["low"], full["high"]).shape or (1,))
    if "spaces" in full:
        children = full["spaces"].items() if isinstance(full["spaces"], Mapping) else enumerate(full["spaces"])
        full["spaces"] = {key: _with_defaults(child) for key, child in children}
    return full


def given_space(name: str, value: Any) -> gym.Space[Any] | None:
    """A space that the user gave, as a `gym.Space` or as plain data."""
    if value is None or isinstance(value, gym.Space):
        return value
    try:
        if value["type"] not in (*_DEFAULTS, "MultiBinary", "Dict", "Tuple", "Sequence"):
            raise ValueError(value["type"])
        with warnings.catch_warnings(action="ignore"):
            return space_from(_with_defaults(value))
    except (KeyError, TypeError, ValueError, AssertionError, AttributeError):
        raise ConfigError(
            f"{name} must be a space, such as {{type: Discrete, n: 3}} or {{type: Box, low: -2, high: 2, shape: [1]}}, "
            f"but it is {value!r:.200}."
        ) from None


def first_known(*choices: Spaces) -> Spaces:
    """The first observation space and the first action space among `choices` that are not `None`."""
    observation, action = (next((s for s in spaces if s is not None), None) for spaces in zip(*choices, strict=True))
    return observation, action


def completed_spaces(known: Spaces, source: EpisodeSource, group: str) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The `known` spaces, with any that is missing inferred from the values in a group of episodes."""
    observation, action = known
    if observation is None or action is None:
        inferred = source.groups[group].ranges.spaces(source.origin.action_units, source.origin.categories)
        return inferred[0] if observation is None else observation, inferred[1] if action is None else action
    return observation, action


@dataclass
class DatasetAgents:
    """The agents of multi-agent data.

    Attributes:
        spaces: The environment's, if there is one, and otherwise made from the data.
        names: Each recorded agent's name in `spaces`.
    """

    spaces: AgentSpaces
    names: dict[RecordedAgent, Any]

    @classmethod
    def in_environment(cls, source: EpisodeSource, spaces: AgentSpaces) -> Self:
        """Match the recorded agents to an environment's, by name or else by number."""
        by_text, names = {str(name): name for name in spaces.agents}, {}
        for agent in _groups_by_agent(source):
            own = str(agent[0] or agent[1])
            if own in by_text:
                names[agent] = by_text[own]
            elif own.isdecimal() and int(own) < len(by_text):
                names[agent] = spaces.agents[int(own)]
            else:
                raise DataError(f"The data has the agent {own!r:.80}, but the environment has only: {listed(by_text)}.")
        return cls(spaces, names)

    @classmethod
    def from_data(cls, source: EpisodeSource, given: Spaces, of_policies: Mapping[str, Spaces]) -> Self:
        """Name the recorded agents, and find their spaces: the user's, the files', a built policy's, or inferred."""
        names, observations, actions = {}, {}, {}
        for agent, group in _groups_by_agent(source).items():
            name = names[agent] = agent_name(agent)
            known = first_known(given, source.origin.spaces_of(str(agent[0])), of_policies.get(name, (None, None)))
            observations[name], actions[name] = completed_spaces(known, source, group)
        return cls(AgentSpaces(observations, actions), names)

    def by_policy(self, policy: Policy) -> dict[str, set[RecordedAgent]]:
        """The recorded agents from which each policy learns, by its name."""
        groups = policy.map_agents(self.spaces).groups
        found: dict[str, set[RecordedAgent]] = {}
        for agent, name in self.names.items():
            players, recorded_player = [group.name for group in groups if name in group.agents], agent[1]
            # Where several policies take turns at an agent, the recording tells which one played an episode.
            for player in [recorded_player] if recorded_player in players else players:
                found.setdefault(str(player), set()).add(agent)
        if idle := [name for name in policy.current_learners() if name not in found]:
            raise DataError(
                f"The data has no episode for the policy {idle[0]!r}. Its agents are: {listed(self.names.values())}. "
                "Check mapping, or leave that policy out of policies_to_train."
            )
        return found


def _groups_by_agent(source: EpisodeSource) -> dict[RecordedAgent, str]:
    return {agent: group for group, totals in source.groups.items() for agent in totals.agents}
