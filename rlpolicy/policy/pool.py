"""Acting with the past versions of a policy, one for each episode. A runner needs no torch for this."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlpolicy.columns import map_leaves
from rlpolicy.distributions.draws import Generator, uniform
from rlpolicy.policy.history import joined

Network = Callable[[dict[str, Any]], tuple[Any, Any]]
"""From one step's inputs to two arrays or tensors with the same rows. The second may be `None`."""


class Versions(NamedTuple):
    """The past versions of a policy, which are numbered in the order in which they were taken.

    Attributes:
        first: The number of the oldest that can be drawn.
        weights: The odds of that one, and of each later one.
        players: The policy that finishes the episodes of versions that have left, and then one for each weight.
    """

    first: int
    weights: np.ndarray
    players: Sequence[Any]

    def new_actor(self, explore: bool, agents: Sequence[int] | None = None) -> Any:
        """An `Actor` that plays these versions."""
        actor = self.players[0].new_actor(explore, agents)
        actor.play_versions(lambda: self)
        return actor

    def acting_exploration(self) -> Any:
        """How all of them explore."""
        return self.players[0].acting_exploration()


class VersionPool:
    """Stands in for an actor's network, and sends each row through the version that its episode has drawn.

    Args:
        source: Gives the present versions.
        network_of: Makes the network of one of their players.

    Attributes:
        versions: As of the last `sync`.
        drawn: By environment, the number of its episode's version. A stepper removes it when the episode ends.
    """

    def __init__(self, source: Callable[[], Versions], network_of: Callable[[Any], Network]) -> None:
        self._network_of = network_of
        self.drawn: dict[int, int] = {}
        self.follow(source)

    def follow(self, source: Callable[[], Versions]) -> None:
        """Go on with the same episodes for another copy of the versions."""
        self._source, self.versions = source, source()
        self._networks: dict[int, Network] = {}  # by the place among the players

    def sync(self) -> None:
        """Take up the present odds, and any new version."""
        before, self.versions = self.versions, self._source()
        if (before.first, len(before.weights)) != (self.versions.first, len(self.versions.weights)):
            self._networks = {}

    def assign(self, envs: list[int], generator: Generator) -> None:
        """Before a step, draw a version for each episode that has none. `envs` has each row's environment."""
        first, weights, _ = self.versions
        if new := sorted(set(envs) - self.drawn.keys()):
            limits = np.cumsum(weights)
            picks = np.searchsorted(limits[:-1], uniform((len(new),), generator) * limits[-1], "right")
            self.drawn.update(zip(new, (first + picks).tolist(), strict=True))
        self._places = (np.array([self.drawn[env] for env in envs]) - first + 1).clip(0, len(weights))

    def __call__(self, inputs: Mapping[str, Any]) -> tuple[Any, Any]:
        outputs, order = [], []
        for place in np.unique(self._places).tolist():
            if place not in self._networks:
                self._networks[place] = self._network_of(self.versions.players[place])
            order.append(rows := np.flatnonzero(self._places == place))
            outputs.append(self._networks[place](map_leaves(lambda leaf, rows=rows: leaf[rows], dict(inputs))))
        back = np.argsort(np.concatenate(order))
        first, second = (None if parts[0] is None else joined(parts, 0)[back] for parts in zip(*outputs, strict=True))
        return first, second
