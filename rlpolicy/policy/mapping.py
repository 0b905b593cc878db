"""Which policy plays which agent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlpolicy.errors import ConfigError
from rlpolicy.spaces.agents import AgentSpaces
from rlpolicy.spaces.choose import codec_for, narrowed_like

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy


@dataclass(frozen=True)
class PolicyGroup:
    """A policy and the agents that it may play, all with the same spaces. `name` is empty for a lone policy."""

    name: str
    policy: "Policy"
    agents: list[Any]


@dataclass(frozen=True)
class PolicyMapping:
    """The groups, and the line-ups that episodes take in turn: for each agent, the index of its group."""

    groups: list[PolicyGroup]
    lineups: list[dict[Any, int]]


def alike(spaces: AgentSpaces, agents: Sequence[Any], model: Any = None) -> list[list[Any]]:
    """`agents` in groups that one network can serve. With a `model` space, only its keys are compared."""
    groups: list[tuple[Any, list[Any]]] = []
    for agent in agents:
        seen = narrowed_like(spaces.observations[agent], model)
        try:
            form = codec_for(seen, "obs").signature(), codec_for(spaces.actions[agent], "actions").describe()
        except ConfigError as error:
            raise ConfigError(f"For {agent}: {error}") from None
        if (group := next((members for other, members in groups if other == form), None)) is None:
            groups.append((form, group := []))
        group.append(agent)
    return [members for _, members in groups]


def refuse_unequal(spaces: AgentSpaces, agents: Sequence[Any], model: Any, who: str) -> None:
    """Stop unless `agents` can share the policy that `who` names."""
    first, *others = (group[0] for group in alike(spaces, agents, model))
    if others:
        kind, table = "action", spaces.actions
        if table[first] == table[others[0]]:
            kind, table = "observation", spaces.observations
        raise ConfigError(
            f"{first} and {others[0]} cannot share {who}, because their {kind} spaces differ: {table[first]} and "
            f"{table[others[0]]}. Map them to separate policies of a MultiAgent; to test one alone, give an opponent."
        )


def fits(policy: "Policy", spaces: AgentSpaces, agent: Any) -> bool:
    """Whether a built policy can play `agent`."""
    try:
        policy.set_agents(spaces, [agent], "the policy")
    except ConfigError:
        return False
    return True
