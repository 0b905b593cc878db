"""The spaces of recorded data, and which policy learns from which agent's episodes."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from rlpolicy.data.offline.source import Agent, Source, agents_of
from rlpolicy.errors import ConfigError, DataError
from rlpolicy.formats.episodes import Episodes, Origin
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.agents import AgentSpaces, listed
from rlpolicy.spaces.choose import space_from

Spaces = tuple[gym.Space[Any] | None, gym.Space[Any] | None]

_DEFAULTS: dict[str, dict[str, Any]] = {
    "Discrete": {"start": 0, "dtype": "int64"},
    "MultiDiscrete": {"start": None, "dtype": "int64"},
    "Box": {"low": -np.inf, "high": np.inf, "dtype": "float32"},
}


def _completed(description: Mapping[str, Any]) -> dict[str, Any]:
    full = _DEFAULTS.get(description["type"], {}) | dict(description)
    if full["type"] == "Box":
        full.setdefault("shape", np.broadcast(full["low"], full["high"]).shape or (1,))
    if "spaces" in full:
        children = full["spaces"].items() if isinstance(full["spaces"], Mapping) else enumerate(full["spaces"])
        full["spaces"] = {key: _completed(child) for key, child in children}
    return full


def given_space(name: str, value: Any) -> gym.Space[Any] | None:
    """A space that the user gave, as one or as plain data."""
    if value is None or isinstance(value, gym.Space):
        return value
    try:
        if value["type"] not in (*_DEFAULTS, "MultiBinary", "Dict", "Tuple", "Sequence"):
            raise ValueError(value["type"])
        with warnings.catch_warnings(action="ignore"):
            return space_from(_completed(value))
    except (KeyError, TypeError, ValueError, AssertionError, AttributeError):
        raise ConfigError(
            f"{name} must be a space, such as {{type: Discrete, n: 3}} or {{type: Box, low: -2, high: 2, shape: [1]}}, "
            f"but it is {value!r:.200}."
        ) from None


def spaces_of(source: Source, origin: Origin, group: str, known: Spaces) -> tuple[Any, Any, bool]:
    """A group's spaces: the `known` ones, else those that its files declare, else a guess; and whether one is."""
    if all(space is not None for space in known):
        return *known, False
    guessed = source.groups[group].ranges.spaces(origin.action_units, origin.categories)
    observation, action = (guess if space is None else space for space, guess in zip(known, guessed, strict=True))
    return observation, action, True


@dataclass
class DatasetAgents:
    """The agents of multi-agent data.

    Attributes:
        roster: The environment's, if there is one, and otherwise made from the data.
        names: For each recorded agent, the roster's.
    """

    roster: AgentSpaces
    names: dict[Agent, Any]

    @staticmethod
    def of(
        source: Source, origin: Origin, of_env: AgentSpaces | None, given: Spaces, built: Mapping[str, Spaces]
    ) -> "DatasetAgents":
        """Match the recorded agents to an environment's; or, with none, name them and find their spaces.

        Those that the user has `given` come first, then the files', and then those of policies that are `built`.
        """
        agents = {agent: group for group, totals in source.groups.items() for agent in totals.agents}
        if of_env is not None:
            return DatasetAgents(of_env, {agent: _in_roster(agent, of_env) for agent in agents})
        names, observations, actions = {agent: agent_name(agent) for agent in agents}, {}, {}
        for agent, group in agents.items():
            declared = origin.agent_spaces.get(str(agent[0]), (origin.observation_space, origin.action_space))
            choices = zip(given, declared, built.get(names[agent], (None, None)), strict=True)
            known = tuple(next((space for space in spaces if space is not None), None) for spaces in choices)
            observations[names[agent]], actions[names[agent]], _ = spaces_of(source, origin, group, known)  # type: ignore[arg-type]
        return DatasetAgents(AgentSpaces(observations, actions), names)

    def teachers(self, policy: Policy) -> dict[str, set[Agent]]:
        """The recorded agents from which each policy learns, by its name."""
        parts, found = policy.cast_agents(self.roster).parts, dict[str, set[Agent]]()
        for agent, name in self.names.items():
            players = [part.name for part in parts if name in part.agents]
            # Where line-ups take turns, the recording tells which one an episode had.
            for player in [agent[1]] if agent[1] in players else players:
                found.setdefault(str(player), set()).add(agent)
        if idle := [name for name in policy.current_learners() if name not in found]:
            raise DataError(
                f"The data has no episode for the policy {idle[0]!r}. Its agents are: {listed(self.names.values())}. "
                "Check mapping, or leave that policy out of policies_to_train."
            )
        return found


def agent_name(agent: Agent) -> str:
    """RLlib's sample batches only number the agents, so their policy's name comes first, as a default mapping wants."""
    own, module = agent
    return str(module if own is None else f"{module}_{own}" if module is not None and own.isdecimal() else own)


def _in_roster(agent: Agent, roster: AgentSpaces) -> Any:
    by_text, own = {str(name): name for name in roster.agents}, str(agent[0] or agent[1])
    if own in by_text:
        return by_text[own]
    if own.isdecimal() and int(own) < len(by_text):
        return roster.agents[int(own)]
    raise DataError(f"The data has the agent {own!r:.80}, but the environment has only: {listed(by_text)}.")


def played_by(episodes: Episodes, agents: set[Agent] | None) -> Episodes:
    """The episodes of these agents; for `None`, all."""
    if agents is None:
        return episodes
    chosen = np.array([agent in agents for agent in agents_of(episodes)], bool)
    return episodes if chosen.all() else episodes.select(chosen)
