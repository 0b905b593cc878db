"""The agents of a multi-agent environment, and their spaces."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

STATE_PATH = "obs: state()"
"""What the codec of the global state calls it."""


@dataclass(frozen=True)
class AgentSpaces:
    """Every agent that may ever take part.

    Attributes:
        observations: Each agent's observation space, in the order of `possible_agents`.
        actions: Each agent's action space.
        turn_based: Whether one agent moves at a time.
        state: The space of the global state, if a policy has asked for it.
    """

    observations: dict[Any, spaces.Space[Any]]
    actions: dict[Any, spaces.Space[Any]]
    turn_based: bool = False
    state: spaces.Space[Any] | None = None

    @property
    def agents(self) -> list[Any]:
        """The agents' ids, as the environment has them."""
        return list(self.observations)


def blank_member(space: Any) -> Any:
    """A raw observation of zeros and first categories, which stands for an absent agent's."""
    if isinstance(space, spaces.Dict):
        return {key: blank_member(child) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(blank_member, space))
    if isinstance(space, spaces.Sequence):
        return []
    if space.shape is None:  # its codec refuses it, with the reason, unless the policy leaves it out
        return None
    return np.zeros(space.shape, space.dtype) + getattr(space, "start", 0)


def listed(names: Any, limit: int = 8) -> str:
    """Names for a message, the first few only."""
    names = [str(name) for name in names]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
