"""Environments in the style of RLlib's `MultiAgentEnv`: how to know one, build it and read its spaces, without Ray."""

import inspect
from collections.abc import Callable, Mapping, Set
from typing import Any

import gymnasium as gym

from rlpolicy.envs.attributes import layer_attribute
from rlpolicy.envs.wrappers import layers
from rlpolicy.errors import ConfigError

ALL, COMMON = "__all__", "__common__"
"""The keys, beside the agents', of the flags that end the whole episode and of the info that is everyone's."""


class MultiAgentEnv(gym.Env[Any, Any]):
    """Takes the place of RLlib's base class. `reset` and `step` give dicts by agent, and whoever is observed acts.

    Attributes:
        possible_agents: Every agent that can appear.
        agents: Those that take part now. Only the environment itself reads this.
        observation_spaces: With `action_spaces`, each agent's space. Without them, `observation_space` and
            `action_space` serve every agent, or are a `Dict` by agent.
    """

    possible_agents: list[Any] = []  # noqa: RUF012
    agents: list[Any] = []  # noqa: RUF012
    observation_spaces: Mapping[Any, gym.Space[Any]] | None = None
    action_spaces: Mapping[Any, gym.Space[Any]] | None = None

    def __init__(self) -> None:
        self.agents = self.agents or list(getattr(self, "_agent_ids", ()))
        self.possible_agents = self.possible_agents or _in_order(getattr(self, "_agent_ids", None) or self.agents)

    @property
    def num_agents(self) -> int:
        """How many take part now."""
        return len(self.agents)

    def get_observation_space(self, agent_id: Any) -> gym.Space[Any]:
        """One agent's observation space."""
        return _declared_space(self, "observation", agent_id)

    def get_action_space(self, agent_id: Any) -> gym.Space[Any]:
        """One agent's action space."""
        return _declared_space(self, "action", agent_id)


def _derives_from_base(kind: type) -> bool:
    return any(base.__name__ == MultiAgentEnv.__name__ for base in kind.__mro__)


def _declaring_layer(env: Any) -> Any:
    """The outermost layer that has spaces of its own. A wrapper that has may well turn many agents into one."""
    own = ("_observation_space", "_action_space", "observation_spaces", "action_spaces")
    *wrappers, real = layers(env)
    return next((layer for layer in wrappers if any(vars(layer).get(name) is not None for name in own)), real)


def is_rllib_style(env: Any) -> bool:
    """Whether a built environment, which is not PettingZoo's, says that it is in this style.

    Agents beside one pair of spaces do not, because a single policy may be meant to steer them all.
    """
    if isinstance(env, type) or not (hasattr(env, "reset") and hasattr(env, "step")):
        return False
    layer = _declaring_layer(env)
    if _derives_from_base(type(layer)):
        return True
    if layer_attribute(env, "num_envs") is not None:  # a tensor simulator may have agents too
        return False
    by_agent = isinstance(getattr(layer, "observation_spaces", None), Mapping)
    has_ids = bool(getattr(layer, "_agent_ids", None)) or hasattr(layer, "get_agent_ids")
    if isinstance(getattr(layer, "action_space", None), gym.Space):
        return has_ids or (by_agent and isinstance(getattr(layer, "action_spaces", None), Mapping))
    return has_ids or by_agent or hasattr(layer, "get_action_space")


def config_arguments(make: Callable[..., Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`env_kwargs` for a constructor. RLlib's take them all as one dict, named `config` or `env_config`."""
    try:
        [only] = inspect.signature(make).parameters.values()
    except (TypeError, ValueError):
        return kwargs
    is_named = only.kind is only.POSITIONAL_OR_KEYWORD and only.name in ("config", "env_config")
    expects_dict = only.default is only.empty or (isinstance(make, type) and _derives_from_base(make))
    return {only.name: kwargs} if is_named and expects_dict and only.name not in kwargs else kwargs


def _in_order(agents: Any) -> list[Any]:
    """A set's order differs from process to process."""
    return sorted(agents, key=lambda agent: (len(str(agent)), str(agent))) if isinstance(agents, Set) else list(agents)


def possible_agents(env: Any) -> list[Any]:
    """Every agent, from the first of the ways in which RLlib has let an environment name them."""
    ids = layer_attribute(env, "_agent_ids")
    for name in ("possible_agents", "_agent_ids", "get_agent_ids", "observation_spaces", "agents"):
        found = layer_attribute(env, name)
        if agents := _in_order((found() if callable(found) else found) or ()):
            # RLlib's base class lists the ids in their set's order.
            return _in_order(ids) if isinstance(ids, Set) and ids == set(agents) else agents
    seen, acted = (getattr(env, f"{kind}_space", None) for kind in ("observation", "action"))
    are_dicts = isinstance(seen, gym.spaces.Dict) and isinstance(acted, gym.spaces.Dict)
    return list(seen) if are_dicts and set(seen) == set(acted) else []  # type: ignore[arg-type]


def space_of(env: Any, kind: str, agent: Any) -> gym.Space[Any]:
    """An agent's space, where `kind` is `"observation"` or `"action"`."""
    layer = _declaring_layer(env)
    method = getattr(layer, f"get_{kind}_space", None)
    try:
        space = _declared_space(layer, kind, agent) if method is None else method(agent)
    except KeyError:
        space = None
    if not isinstance(space, gym.Space):
        raise ConfigError(
            f"{type(layer).__name__} has no {kind} space for the agent {agent!r}. In its __init__, set "
            f"self.{kind}_spaces to a dict with a Gymnasium space for each of its possible_agents."
        )
    return space


def _declared_space(env: Any, kind: str, agent: Any) -> Any:
    if (by_agent := layer_attribute(env, f"{kind}_spaces")) is not None:
        return by_agent[agent]
    shared = getattr(env, f"{kind}_space", None)
    return shared[agent] if isinstance(shared, dict | gym.spaces.Dict) and agent in set(shared) else shared
