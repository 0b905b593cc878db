"""Which policy plays which agent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlpolicy.errors import ConfigError
from rlpolicy.policy.pool import Versions
from rlpolicy.spaces.agents import AgentSpaces
from rlpolicy.spaces.choose import codec_for, narrowed_like

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy

_MOST_FIXED_ROWS = 8  # up to so many agents, a row for each costs little


@dataclass(frozen=True)
class PolicyGroup:
    """A policy and the agents that it may play, all with the same spaces. `name` is empty for a lone policy.

    With `versions`, each episode draws one of those to play in the policy's place.
    """

    name: str
    policy: "Policy"
    agents: list[Any]
    versions: Callable[[], Versions] | None = None


class EpisodeNumber(int):
    """What a mapping function is given: a number that no other episode of the rank has. RLlib's names for it work."""

    @property
    def id_(self) -> int:
        """The number."""
        return int(self)

    episode_id = id_


@dataclass(frozen=True)
class EpisodeMapping:
    """Chooses an agent's group anew for each episode.

    Attributes:
        name_of: Gives the name of a policy, for an agent and an episode.
        groups: The index of the group, for each policy's name and each agent that it can play.
    """

    name_of: Callable[[Any, EpisodeNumber], str]
    groups: dict[tuple[str, Any], int]

    def __call__(self, agent: Any, episode: int) -> int:
        name = self.name_of(agent, EpisodeNumber(episode))
        if (name, agent) not in self.groups:
            raise ConfigError(
                f"In episode {episode}, mapping gives {agent} the policy {name!r}, which cannot play it. A policy "
                "plays agents with the spaces of those that it got in the first episodes, and a team only those."
            )
        return self.groups[name, agent]


@dataclass(frozen=True)
class PolicyMapping:
    """The groups, and the line-ups that episodes take in turn: for each agent, the index of its group.

    With `per_episode`, that chooses, and the one line-up is only an example.
    """

    groups: list[PolicyGroup]
    lineups: list[dict[Any, int]]
    per_episode: EpisodeMapping | None = None

    def grows(self, group: PolicyGroup) -> bool:
        """Whether a group's rollouts have rows only for the agents that are alive. A team's agents keep their own."""
        is_sparse = len(group.agents) > _MOST_FIXED_ROWS or self.per_episode is not None
        return is_sparse and not (group.policy.team_agents or group.policy.reads_state)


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
