"""PettingZoo's parallel and turn-based environments, and RLlib's `MultiAgentEnv`, behind one interface."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.distributions.masks import MASK_METHOD, MASK_NAMES, find_mask
from rlpolicy.envs import rllib
from rlpolicy.envs.attributes import MaskAttribute, layer_attribute
from rlpolicy.envs.factory import is_pettingzoo
from rlpolicy.envs.group import EnvBackend, EnvGroup, EnvHandle
from rlpolicy.envs.interface import BOOLEANS, episode_end, with_gradients
from rlpolicy.envs.vector import Narrow
from rlpolicy.envs.wrappers import layers
from rlpolicy.errors import ConfigError, EnvError
from rlpolicy.spaces.agents import AgentSpaces, blank_member
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.choose import codec_for, widened

_MASK_NAMES = frozenset(MASK_NAMES)
_MAX_EMPTY_STEPS = 10_000  # in a row, with no agent alive


@dataclass(slots=True)
class Turn:
    """The result of a reset or a step. Observations are the environment's own objects, valid until its next step.

    Attributes:
        due: The observation of each agent that must act now.
        rewards: Each agent's reward since it last got one.
        ends: `(last observation or None, terminated)` of each agent whose episode has ended.
        infos: By agent.
        is_over: Whether no agent is left.
        raw_rewards: The step's rewards beneath any reward wrappers; `None` if `rewards` are the ones to report.
    """

    due: dict[Any, Any]
    rewards: Mapping[Any, Any]
    ends: dict[Any, tuple[Any, bool]]
    infos: Mapping[Any, Any]
    is_over: bool
    raw_rewards: Mapping[Any, float] | None = None


class AgentEnvHandle(EnvHandle):
    """One multi-agent environment, whose `reset` and `step` give a `Turn` whichever API it has."""

    _has_agents = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._is_rllib_style = not is_pettingzoo(env)
        self._is_turn_based = not self._is_rllib_style and hasattr(env, "agent_iter")
        self._roster = set(rllib.possible_agents(env)) if self._is_rllib_style else set()
        self._alive: dict[Any, None] = {}  # in RLlib's style, those that have been observed and have not ended
        self._empty_steps = 0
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
            self._alive, self._empty_steps = dict.fromkeys(turn.due), 0
        if self._blank_observations is not None and (is_new or self._latest_observations is None):
            self._latest_observations = self._blank_observations | copy.deepcopy(turn.due)
        return turn

    def step(self, action: dict[Any, Any]) -> Turn:
        """Send the actions of the agents that were due."""
        if self._is_turn_based:
            self._target.step(*action.values())
            raw_rewards, turn = self.raw_reward, self._next_mover()  # in this order, since that steps on
        else:
            turn = self._rllib_step(action) if self._is_rllib_style else self._parallel_step(action)
            raw_rewards = self.raw_reward
        turn.raw_rewards = raw_rewards and _of_agents(raw_rewards)
        self._add_masks(turn)
        if self._latest_observations is not None:
            finals = {agent: obs for agent, (obs, _) in turn.ends.items() if obs is not None}
            self._latest_observations |= copy.deepcopy(turn.due | finals)
        return turn

    def _parallel_start(self, result: Any) -> Turn:
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(part, Mapping) for part in result)):
            raise EnvError(f"reset() must return (observations, infos), both by agent, but it returned {result!r:.80}")
        if self._is_rllib_style:
            return Turn(_of_agents(result[0]), {}, {}, _with_common(result[1]), False)
        if not hasattr(self.env, "agents"):
            raise EnvError("reset() must set self.agents, to the agents that take part")
        (observations, infos), agents = result, self.env.agents
        return Turn({a: observations[a] for a in agents if a in observations}, {}, {}, infos, not agents)

    def _rllib_step(self, actions: dict[Any, Any]) -> Turn:
        """Whoever is observed and has not ended acts next. The environment's `agents` mean nothing."""
        result = self._target.step(actions)
        if isinstance(result, tuple) and len(result) == 5 and result[3] is True:  # from Gymnasium's TimeLimit
            result = (*result[:3], {rllib.ALL: True}, result[4])
        observations, rewards, ends, infos = _read_step(result)
        observations, whole = _of_agents(observations), ends.pop(rllib.ALL, None)
        if whole is not None:  # an agent's own flag wins, for many say terminated once all are done in either way
            ends = {agent: (observations.get(agent), whole[1]) for agent in self._alive | observations} | ends
        due = {agent: obs for agent, obs in observations.items() if agent not in ends}
        self._alive = {agent: None for agent in self._alive | due if agent not in ends}
        self._ended.update(ends)
        awaits_others = rllib.ALL in result[2] and not self._ended >= self._roster
        self._empty_steps = 0 if self._alive else self._empty_steps + 1
        if self._empty_steps > _MAX_EMPTY_STEPS:
            raise EnvError(f"no agent has been alive for {_MAX_EMPTY_STEPS:,} steps; end an episode with '__all__'")
        is_over = whole is not None or not (self._alive or awaits_others)
        return Turn(due, _of_agents(rewards), ends, _with_common(infos), is_over)

    def _parallel_step(self, actions: dict[Any, Any]) -> Turn:
        observations, rewards, ends, infos = _read_step(self._target.step(actions))
        agents, ended = self.env.agents, self._ended
        if rllib.ALL in ends:
            _, terminated = ends.pop(rllib.ALL)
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
            state = self.state() if callable(getattr(layers(env)[-1], "state", None)) else None
        except (NotImplementedError, AttributeError) as error:
            if getattr(error, "name", "metadata") != "metadata":  # PettingZoo's own refusal reads `metadata`
                raise
            return None
        if state is None:
            return None
        if (space := layer_attribute(env, "state_space")) is not None:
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
            return (layer_attribute(self.env, "state") if self._is_rllib_style else self.env.state)()
        return tuple((self._latest_observations or self._blank_observations).values())

    def state_dict(self) -> tuple[dict[str, Any], Any]:
        notes = {"gone": self._ended, "alive": list(self._alive), "view": self._latest_observations}
        return super().state_dict()[0], notes

    def load_state_dict(self, saved: dict[str, Any], notes: Any) -> str | None:
        differing = super().load_state_dict(saved, notes)
        self._ended, self._latest_observations = set(notes["gone"]), notes["view"]
        self._alive = dict.fromkeys(notes.get("alive", ()))
        return differing


def _read_step(result: Any) -> tuple[Any, dict[Any, Any], dict[Any, tuple[Any, bool]], Any]:
    """The observations, rewards, `Turn.ends` and infos of a step that has five dicts by agent."""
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
    return observations, rewards, ends, infos


def _of_agents(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Observations or rewards, without the entries that RLlib passes over."""
    return {agent: value for agent, value in values.items() if value is not None and agent != rllib.ALL}


def _with_common(infos: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Infos with the keys that are everyone's beside the agents', where PettingZoo's environments put them."""
    if not isinstance(infos.get(rllib.COMMON), Mapping):
        return infos
    return {**infos[rllib.COMMON], **{key: info for key, info in infos.items() if key != rllib.COMMON}}


class AgentEnvs(EnvGroup):
    """Several copies of a multi-agent environment. In a turn-based one, a step is one agent's move.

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
            raise self._deferred[index]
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
    return _agent_spaces_of(env).observations


def _agent_spaces_of(env: Any) -> AgentSpaces:
    name, is_zoo = type(getattr(env, "unwrapped", env)).__name__, is_pettingzoo(env)
    agents = list(getattr(env, "possible_agents", None) or ()) if is_zoo else rllib.possible_agents(env)
    if not agents or len({str(agent) for agent in agents}) < len(agents):
        raise ConfigError(f"{name} must set self.possible_agents in its __init__, to every agent's id, once each.")
    if not is_zoo:
        seen, acted = ({one: rllib.space_of(env, kind, one) for one in agents} for kind in ("observation", "action"))
        return AgentSpaces(seen, acted)
    try:
        observations = {agent: env.observation_space(agent) for agent in agents}
        actions = {agent: env.action_space(agent) for agent in agents}
    except (AttributeError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{name} must have the methods observation_space(agent) and action_space(agent), for each of its "
            f"possible_agents: {error!r}."
        ) from error
    return AgentSpaces(observations, actions, hasattr(env, "agent_iter"))
