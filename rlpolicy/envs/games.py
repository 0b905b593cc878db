"""PettingZoo's parallel and turn-based environments behind one interface."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.distributions.masks import MASK_METHOD, MASK_NAMES
from rlpolicy.envs.group import Group
from rlpolicy.envs.interface import BOOLEANS, episode_end
from rlpolicy.envs.mask_attributes import agent_mask, owner_of
from rlpolicy.envs.vector import Narrow
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.spaces.agents import AgentSpaces, blank_member

DIFFERENT_COPIES = "Every copy of the environment must have the same possible_agents and spaces."
_MASK_NAMES = frozenset(MASK_NAMES)


@dataclass(slots=True)
class Turn:
    """What a reset or a step brought. Observations are the environment's own objects, good until it next moves.

    Attributes:
        due: The observation of each agent that must act now.
        rewards: What each agent has been paid since it was last told.
        ends: `(last observation or None, terminated)` of each agent whose episode has ended.
        infos: By agent.
        is_over: Whether no agent is left.
    """

    due: dict[Any, Any]
    rewards: Mapping[Any, Any]
    ends: dict[Any, tuple[Any, bool]]
    infos: Mapping[Any, Any]
    is_over: bool


def _parallel_reset(env: Any, seed: int | None, **how: Any) -> Turn:
    result = env.reset(seed=seed, **how)
    if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(part, Mapping) for part in result)):
        raise EnvError(f"reset() must return (observations, infos), both by agent, but it returned {result!r:.80}")
    if not hasattr(env, "agents"):
        raise EnvError("reset() must set self.agents, to the agents that take part")
    observations, infos = result
    return Turn({a: observations[a] for a in env.agents if a in observations}, {}, {}, infos, not env.agents)


def _parallel_step(env: Any, actions: dict[Any, Any], gone: set[Any]) -> Turn:
    """`gone` keeps the agents that have ended, which some environments leave in `agents`."""
    result = env.step(actions)
    try:
        observations, rewards, terminations, truncations, infos = result
        rewards, infos, ends = dict(rewards.items()), infos or {}, dict[Any, tuple[Any, bool]]()
        for flags in (truncations, terminations):
            for a in [a for a, flag in flags.items() if type(flag) not in BOOLEANS or flag]:
                end = episode_end(rewards.get(a), terminations.get(a, False), truncations.get(a, False), infos.get(a))
                ends |= {a: (observations.get(a), end[0])} if any(end) else {}
    except EnvError:
        raise
    except (TypeError, ValueError, AttributeError):
        raise EnvError(
            "step() must return (observations, rewards, terminations, truncations, infos), each a dict by agent, "
            f"but it returned {result!r:.200}"
        ) from None
    if "__all__" in ends:  # as RLlib's environments say it
        ends = {a: (observations.get(a), ends["__all__"][1]) for a in env.agents} | ends
        del ends["__all__"]
    if gone:
        gone -= {agent for agent in gone if observations.get(agent) is not None or agent not in env.agents}
    gone.update(ends)
    live = [agent for agent in env.agents if agent not in gone]
    # A live agent that is shown nothing skips this step.
    return Turn({a: observations[a] for a in live if observations.get(a) is not None}, rewards, ends, infos, not live)


def _next_mover(env: Any) -> Turn:
    """Step a turn-based environment past the agents that have ended, each of which it shows one last time."""
    rewards, ends, infos = {}, dict[Any, tuple[Any, bool]](), {}
    while env.agents:
        agent = env.agent_selection
        if agent in ends:
            raise EnvError(f"step(None) must remove {agent}, whose episode has ended; call self._was_dead_step")
        obs, rewards[agent], terminated, truncated, infos[agent] = env.last()
        terminated, truncated = episode_end(rewards[agent], terminated, truncated, infos[agent])
        if not (terminated or truncated):
            return Turn({agent: obs}, rewards, ends, infos, False)
        ends[agent] = copy.deepcopy(obs), terminated  # the next agent's may come in the same buffer
        env.step(None)
    return Turn({}, rewards, ends, infos, True)


def _add_masks(turn: Turn, attribute: tuple[Any, str] | None) -> None:
    """Put masks that stand beside the agents' infos, or in an attribute of the environment, into each agent's info."""
    beside = None if _MASK_NAMES.isdisjoint(turn.infos) else next(turn.infos[n] for n in MASK_NAMES if n in turn.infos)
    if attribute is None and not isinstance(beside, Mapping):
        return
    turn.infos = infos = dict(turn.infos)
    for agent, obs in turn.due.items():
        info = infos[agent] if isinstance(infos.get(agent), Mapping) else {}
        if _MASK_NAMES.isdisjoint(info) and not (isinstance(obs, Mapping) and _MASK_NAMES & obs.keys()):
            mask = beside.get(agent) if isinstance(beside, Mapping) else attribute and agent_mask(*attribute, agent)
            infos[agent] = info if mask is None else {**info, MASK_METHOD: mask}


class AgentEnvs(Group):
    """Several copies of a PettingZoo environment. In a turn-based one, a step is one agent's move.

    Attributes:
        witness: If set, a `MultiAgentStepper` tells it what the seats `chose`, and what each `turn` brought.
    """

    witness: Any = None

    def __init__(self, envs: Sequence[Any], narrow: Narrow) -> None:
        if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
            raise ConfigError("The env callable returned the same environment twice. It must build a new one.")
        first, *others = (_roster_of(env, narrow) for env in envs)
        if any(other != first for other in others):
            raise ConfigError(DIFFERENT_COPIES)
        self.envs, self.count, self.roster = envs, len(envs), first
        self._views: list[dict[Any, Any]] = []
        self._gone: list[set[Any]] = [set() for _ in envs]
        self._mask_attributes: dict[int, tuple[Any, str] | None] = {}

    def find_state(self) -> None:
        """Set `roster.state`: the space of `env.state()`, or without one, of every agent's latest observation."""
        if self.roster.state is not None:
            return
        if (space := self.probe_state()) is None:
            self.keep_views()
            space = spaces.Tuple(self.roster.observations.values())
        self.roster = replace(self.roster, state=space)

    def probe_state(self) -> Any:
        """The space of `env.state()`, if the first environment has one."""
        env = self.envs[0]
        self.reset(0, 0)
        try:
            # An environment may keep something else under the name of that method.
            state = env.state() if callable(env.unwrapped.state) else None
        except (NotImplementedError, AttributeError) as error:
            if getattr(error, "name", "metadata") != "metadata":  # PettingZoo's own refusal reads `metadata`
                raise
            state = None
        space = getattr(env, "state_space", None)
        if state is not None and space is None:
            if isinstance(state, Mapping):
                raise ConfigError("state() returns a dict, so the environment must set self.state_space.")
            space = spaces.Box(-np.inf, np.inf, np.shape(state))
        return None if state is None else space

    def keep_views(self) -> None:
        """From the next reset on, the global state is every agent's latest observation."""
        self._blank = {agent: blank_member(space) for agent, space in self.roster.observations.items()}
        self._views = [{} for _ in self.envs]

    def reset(self, index: int, seed: int | None = None, **how: Any) -> Turn:
        """Start a new episode in one environment. `how` may hold `options`."""
        env = self.envs[index]
        self._gone[index].clear()
        if self.roster.turn_based:
            env.reset(seed=seed, **how)
        turn = _next_mover(env) if self.roster.turn_based else _parallel_reset(env, seed, **how)
        if turn.is_over:
            raise EnvError("after reset(), env.agents must list the agents that take part, but it is empty")
        if index not in self._mask_attributes:
            owners = ((owner_of(env, name), name) for name in MASK_NAMES)
            self._mask_attributes[index] = next((found for found in owners if found[0] is not None), None)
        _add_masks(turn, self._mask_attributes[index])
        if self._views:
            self._views[index] = self._blank | copy.deepcopy(turn.due)
        return turn

    def send(self, actions: Sequence[dict[Any, Any]], restart: bool) -> Collection[int]:
        """Announce a `step` of each environment, and with `restart` a `reset` at an end, so that workers can go ahead.

        Returns the environments whose episode was lost with a worker. They must be reset instead.
        """
        return ()

    def step(self, index: int, actions: dict[Any, Any]) -> Turn:
        """Send one environment the actions of the agents that were due."""
        env = self.envs[index]
        if self.roster.turn_based:
            env.step(*actions.values())
        turn = _next_mover(env) if self.roster.turn_based else _parallel_step(env, actions, self._gone[index])
        _add_masks(turn, self._mask_attributes[index])
        if self._views:
            finals = {agent: obs for agent, (obs, _) in turn.ends.items() if obs is not None}
            self._views[index] |= copy.deepcopy(turn.due | finals)
        return turn

    def state(self, index: int) -> Any:
        """One environment's global state, a member of `roster.state`."""
        return tuple(self._views[index].values()) if self._views else self.envs[index].state()

    def built(self) -> list[Any]:
        return list(self.envs)

    def notes(self) -> list[Any]:
        views = [self._views[index] if self._views else None for index in range(self.count)]
        return copy.deepcopy([{"gone": gone, "view": view} for gone, view in zip(self._gone, views, strict=True)])

    def take_notes(self, notes: Sequence[Any]) -> None:
        self._gone = [set(note["gone"]) for note in notes]
        self._views = [copy.deepcopy(note["view"]) for note in notes if note["view"] is not None]


def observation_spaces(env: Any) -> dict[Any, spaces.Space[Any]]:
    """Each agent's whole observation space."""
    return {agent: env.observation_space(agent) for agent in env.possible_agents}


def _roster_of(env: Any, narrow: Narrow) -> AgentSpaces:
    name, agents = type(getattr(env, "unwrapped", env)).__name__, list(getattr(env, "possible_agents", None) or ())
    if not agents or len({str(agent) for agent in agents}) < len(agents):
        raise ConfigError(f"{name} must set self.possible_agents in its __init__, to every agent's id, once each.")
    try:
        observations = observation_spaces(env)
        actions = {agent: env.action_space(agent) for agent in agents}
    except (AttributeError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{name} must have the methods observation_space(agent) and action_space(agent), for each of its "
            f"possible_agents: {error!r}."
        ) from error
    return AgentSpaces(
        {agent: narrow(space) for agent, space in observations.items()}, actions, hasattr(env, "agent_iter")
    )
