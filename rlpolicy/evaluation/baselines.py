"""Players that need no training: a function of the raw observation, and random play."""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from rlpolicy.errors import ConfigError
from rlpolicy.multiagent.opponents import RandomPlayer, Scripted
from rlpolicy.policy.base import Policy
from rlpolicy.spaces.choose import codec_for, narrowed

Player = Policy | Callable[..., Any] | str
"""A policy, a function of the raw observation, or "random"."""

_MAX_ENTITIES = 1024


def as_policy(player: Player) -> Policy:
    """The policy itself, or a new one that plays as the baseline does."""
    if isinstance(player, Policy):
        return player
    if isinstance(player, str) and player == "random":
        return RandomPlayer()
    if not callable(player) or isinstance(player, type):
        raise ConfigError(
            f'The player must be a policy, a function of the observation or "random", but it is {player!r:.80}. '
            "Open a checkpoint with rp.load first, and make an instance of a class."
        )
    return Scripted(player)


def storable(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """An observation space without the keys that no array can hold, such as text."""
    if not isinstance(space, spaces.Dict):
        return narrowed(space, None, _MAX_ENTITIES)
    kept = {}
    for key, child in space.items():
        try:
            kept[key] = codec_for(storable(child), "obs").space
        except ConfigError:
            continue
    return spaces.Dict(kept) if kept else space
