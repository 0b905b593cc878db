"""PettingZoo's parallel and turn-based environments behind one interface."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.distributions.masks import MASK_METHOD, MASK_NAMES, find_mask
from rlpolicy.envs.attributes import MaskAttribute
from rlpolicy.envs.group import EnvBackend, EnvGroup, EnvHandle
from rlpolicy.envs.interface import BOOLEANS, episode_end, with_gradients
from rlpolicy.envs.vector import Narrow
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.spaces.agents import AgentSpaces, blank_member
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.choose import codec_for, widened

_MASK_NAMES = frozenset(MASK_NAMES)


@dataclass(slots=True)
class Turn:
    """The result of a reset or a step. Observations are the environment's own objects, valid until its next step.

    Attributes:
        due: The observation of each agent that must act now.
        rewards: Each agent's reward since it last got one.
        ends: `(last observation or None, terminated)` of each agent whose episode has ended.
        infos: By agent.
        is_over: Whether no agent is left.
    """

    due: dict[Any, Any]
    rewards: Mapping[Any, Any]
    ends: dict[Any, tuple[Any, bool]]
    infos: Mapping[Any, Any]
    is_over: bool


class AgentEnvHandle(EnvHandle):
    """One PettingZoo environment, whose `reset` and `step` give a `Turn` whichever API it has."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._is_turn_based = hasattr(env, "agent_iter")
        self._ended: set[Any] = set()  # some environments leave these in `agents`
        self._has_sought_masks = False
        self._blank_observations: dict[Any, Any] | None = None
        self._latest_observations: dict[Any, Any] | None = None

    def rebuild(self, make: Callable[[], Any]) -> None:
        super().rebuild(make)
        self._has_sought_masks = False

    def reset(self, **how: Any) -> Turn:
        """Start a new episode."""
        is_new = not self.is_resuming
        result = super().reset(**how)
        turn = self._next_mover() if self._is_turn_based else self._parallel_start(result)
        if turn.is_over:
            raise EnvError("after reset(), env.agents must list the agents that take part, but it is empty")
        if not self._has_sought_masks:
            attributes = (MaskAttribute(self.env, name) for name in MASK_NAMES)
            self._mask_attribute, self._has_sought_masks = next((a for a in attributes if a.exists), None), True
        self._add_masks(turn)
        if is_new:
            self._ended.clear()
        if self._blank_observations is not None and (is_new or self._latest_observations is None):
            self._latest_observations = self._blank_observations | copy.deepcopy(turn.due)
        return turn

    def step(self, action: dict[Any, Any]) -> Turn:
        """Send the actions of the agents that were due."""
        if self._is_turn_based:
            self._target.step(*action.values())
            turn = self._next_mover()
        else:
            turn = self._parallel_step(action)
        self._add_masks(turn)
        if self._latest_observations is not None:
            finals = {agent: obs for agent, (obs, _) in turn.ends.items() if obs is not None}
            self._latest_observations |= copy.deepcopy(turn.due | finals)
        return turn

    def _parallel_start(self, result: Any) -> Turn:
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(part, Mapping) for part in result)):
            raise EnvError(f"reset() must return (observations, infos), both by agent, but it returned {result!r:.80}")
        if not hasattr(self.env, "agents"):
            raise EnvError("reset() must set self.agents, to the agents that take part")
        (observations, infos), agents = result, self.env.agents
        return Turn({a: observations[a] for a in agents if a in observations}, {}, {}, infos, not agents)

    def _parallel_step(self, actions: dict[Any, Any]) -> Turn:
        result = self._target.step(actions)
        ends: dict[Any, tuple[Any, bool]] = {}
        try:
            observations, rewards, terminations, truncations, infos = result
            rewards, infos = dict(rewards.items()), infos or {}
            observations.keys(), infos.keys()  # anything but a mapping raises here
            for flags in (truncations, terminations):
                for agent in [agent for agent, flag in flags.items() if type(flag) not in BOOLEANS or flag]:
                    terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
                    terminated, truncated = episode_end(rewards.get(agent), terminated, truncated, infos.get(agent))
                    if terminated or truncated:
                        ends[agent] = observations.get(agent), terminated
        except EnvError:
            raise
        except (TypeError, ValueError, AttributeError):
            raise EnvError(
                "step() must return (observations, rewards, terminations, truncations, infos), each a dict by agent, "
                f"but it returned {result!r:.200}"
            ) from None
        agents, ended = self.env.agents, self._ended
        if "__all__" in ends:  # RLlib's way to end every agent's episode
            _, terminated = ends.pop("__all__")
            ends = {agent: (observations.get(agent), terminated) for agent in agents} | ends
        if ended:  # an agent that is observed again has come back
            ended -= {agent for agent in ended if observations.get(agent) is not None or agent not in agents}
        ended.update(ends)
        live = [agent for agent in agents if agent not in ended]
        # A live agent without an observation skips this step.
        due = {agent: observations[agent] for agent in live if observations.get(agent) is not None}
        return Turn(due, rewards, ends, infos, not live)

    def _next_mover(self) -> Turn:
        """Step a turn-based environment past the agents that have ended, each of which it selects one last time."""
        env, rewards, infos = self.env, {}, {}
        ends: dict[Any, tuple[Any, bool]] = {}
        while env.agents:
            agent = env.agent_selection
            if agent in ends:
                raise EnvError(f"step(None) must remove {agent}, whose episode has ended; call self._was_dead_step")
            obs, rewards[agent], terminated, truncated, infos[agent] = env.last()
            terminated, truncated = episode_end(rewards[agent], terminated, truncated, infos[agent])
            if not (terminated or truncated):
                return Turn({agent: obs}, rewards, ends, infos, False)
            ends[agent] = copy.deepcopy(obs), terminated  # the next agent's may come in the same buffer
            self._target.step(None)
        return Turn({}, rewards, ends, infos, True)

    def _add_masks(self, turn: Turn) -> None:
        """Put masks that are beside the agents' infos, or in an attribute of the environment, into each agent's."""
        mask_of: Callable[[Any], Any]
        found = None if _MASK_NAMES.isdisjoint(turn.infos) else find_mask(MASK_NAMES, None, turn.infos)
        if found is not None and isinstance(found[2], Mapping):
            mask_of = found[2].get
        elif self._mask_attribute is not None:
            mask_of = self._mask_attribute.read_for
        else:
            return
        turn.infos = infos = dict(turn.infos)
        for agent, obs in turn.due.items():
            info = infos[agent] if isinstance(infos.get(agent), Mapping) else {}
            if find_mask(MASK_NAMES, obs, info) is None and (mask := mask_of(agent)) is not None:
                infos[agent] = {**info, MASK_METHOD: mask}

    def state_space(self) -> spaces.Space[Any] | None:
        """The space of `env.state()`, if the environment has that method. Finding out resets it."""
        env = self.env
        self.reset(seed=0)
        try:
            # An environment may keep something else under the name of that method.
            state = env.state() if callable(env.unwrapped.state) else None
        except (NotImplementedError, AttributeError) as error:
            if getattr(error, "name", "metadata") != "metadata":  # PettingZoo's own refusal reads `metadata`
                raise
            return None
        if state is None:
            return None
        if (space := getattr(env, "state_space", None)) is not None:
            return space
        if isinstance(state, Mapping):
            raise ConfigError("state() returns a dict, so the environment must set self.state_space.")
        return spaces.Box(-np.inf, np.inf, np.shape(state))

    def use_observations_as_state(self, blank_observations: dict[Any, Any]) -> None:
        """From the next reset on, `state` gives every agent's latest observation, or its blank one."""
        self._blank_observations = blank_observations

    def state(self) -> Any:
        """The global state."""
        if self._blank_observations is None:
            return self.env.state()
        return tuple((self._latest_observations or self._blank_observations).values())

    def state_dict(self) -> tuple[dict[str, Any], Any]:
        return super().state_dict()[0], {"gone": self._ended, "view": self._latest_observations}

    def load_state_dict(self, saved: dict[str, Any], notes: Any) -> str | None:
        differing = super().load_state_dict(saved, notes)
        self._ended, self._latest_observations = set(notes["gone"]), notes["view"]
        return differing


class AgentEnvs(EnvGroup):
    """Several copies of a PettingZoo environment. In a turn-based one, a step is one agent's move.

    Attributes:
        count: How many copies there are.
        agent_spaces: Every possible agent, with the spaces that a policy sees.
        turns: The latest of each copy, by its index.
    """

    def __init__(self, backend: EnvBackend, narrow: Narrow) -> None:
        super().__init__(backend)
        first, *others = (
            replace(own, observations={agent: narrow(space) for agent, space in own.observations.items()})
            for own in self.apply(_agent_spaces_of)
        )
        if any(other != first for other in others):
            raise ConfigError("Every copy of the environment must have the same possible_agents and spaces.")
        self.count, self.agent_spaces = len(backend.indices), first
        self._handles = backend.handles
        self.turns: dict[int, Turn] = {}
        self._codecs: dict[Any, Codec] = {}

    @with_gradients
    def find_state(self) -> None:
        """Set `agent_spaces.state`: the space of `env.state()`, or without one, of all the agents' observations."""
        if self.agent_spaces.state is not None:
            return
        [space] = self.backend.call("state_space", {0: ()})
        if space is None:
            observations = self.agent_spaces.observations
            blanks = {agent: blank_member(own) for agent, own in observations.items()}
            self.backend.configure("use_observations_as_state", blanks)
            space = spaces.Tuple(observations.values())
        self.agent_spaces = replace(self.agent_spaces, state=space)

    @with_gradients
    def reset(self, index: int, seed: int | None = None, **how: Any) -> Turn:
        """Start a new episode in one environment. `how` may hold `options`."""
        while True:
            self.backend.send_resets({index: seed}, how)
            try:
                turn = self.turns[index] = self._handles[index].reset(seed=seed, **how)
            except Exception as error:
                seed = self.rebuild_after(error, index)
            else:
                return turn

    def send(self, actions: Sequence[dict[Any, Any]], restart: bool) -> Collection[int]:
        """Announce a `step` of each environment, and with `restart` a `reset` at an end, so that workers can go ahead.

        Returns:
            The environments whose episode was lost with a worker. Call `reset` for those instead of `step`.
        """
        self._steps_taken += 1
        return self.backend.send_steps(actions, restart, None)

    @with_gradients
    def step(self, index: int, actions: dict[Any, Any]) -> Turn:
        """Send one environment the actions of the agents that were due."""
        if index in self._deferred:
            raise self._deferred.pop(index)
        turn = self.turns[index] = self._handles[index].step(actions)
        for agent, (obs, terminated) in turn.ends.items():
            # No target reads the observation after a termination, so a broken one counts as missing.
            if terminated and obs is not None and not self._accepts(agent, obs):
                turn.ends[agent] = None, True
        return turn

    def _accepts(self, agent: Any, obs: Any) -> bool:
        if agent not in self._codecs and agent in self.agent_spaces.observations:
            self._codecs[agent] = widened(codec_for(self.agent_spaces.observations[agent], "obs"))
        return agent in self._codecs and self._codecs[agent].accepts(obs)

    @with_gradients
    def state(self, index: int) -> Any:
        """One environment's global state, a member of `agent_spaces.state`."""
        self.backend.fetch_extras()
        return self._handles[index].state()


def observation_spaces(env: Any) -> dict[Any, spaces.Space[Any]]:
    """Each agent's whole observation space."""
    return {agent: env.observation_space(agent) for agent in env.possible_agents}


def _agent_spaces_of(env: Any) -> AgentSpaces:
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
    return AgentSpaces(observations, actions, hasattr(env, "agent_iter"))
