"""The interface of a codec."""

from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import EnvError, NonFiniteError


class Codec(ABC):
    """Converts between one space's raw values and the arrays that networks and storage use.

    Observations keep their nesting. Actions are flat: one column for each category or number, except
    that a lone `Discrete` action has no column axis.

    Attributes:
        kind: What an observation is to a network. `"values"` are normalised, and so is an image of unknown range.
        columns: For each column of an action, its number of categories; 0 for a continuous one.
        bounded: Whether every continuous column has both bounds.
    """

    kind: Literal["category", "categories", "image", "mask", "values", "nested", "sequence"]
    space: spaces.Space[Any]
    columns: list[int]
    bounded = True

    @abstractmethod
    def allocate(self, *leading: int) -> Any:
        """Storage for observations. Assign raw ones to it, then `admit` them."""

    @abstractmethod
    def check(self, raw: Any, *leading: int) -> Any:
        """`raw` in the space's own shape, refusing what assignment to storage would broadcast or truncate silently."""

    @abstractmethod
    def admit(self, observations: Any, first: int = 0) -> None:
        """Check the raw observations of environments `first`, `first + 1`, … and make them stored ones in place."""

    def encode(self, raw: Any, *leading: int) -> Any:
        """A checked copy of one raw observation, or of a batch of them, in stored form with one leading axis."""
        stored = self.allocate(*leading or (1,))
        stored[... if leading else 0] = self.check(raw, *leading)
        self.admit(stored)
        return stored

    def accepts(self, raw: Any) -> bool:
        """Whether `encode` takes this raw observation."""
        try:
            self.encode(raw)
        except (EnvError, NonFiniteError):
            return False
        return True

    @abstractmethod
    def decode(self, actions: np.ndarray) -> Any:
        """The policy's actions as a batch of members of the space, in the form that vector environments take."""

    @abstractmethod
    def encode_actions(self, batch: Any) -> np.ndarray:
        """The inverse of `decode`, as float32 `[row, column]`."""

    def split(self, batch: Any) -> list[Any]:
        """The members of a batch from `decode`."""
        return list(batch.flat) if self.kind == "category" else [batch[index, ...] for index in range(len(batch))]

    def length(self, batch: Any) -> int:
        """The number of members in a batch."""
        return len(batch)

    def join(self, members: Any) -> Any:
        """The inverse of `split`. What is already a batch passes through."""
        return members

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The space as plain data, which `space_from` reads."""

    def signature(self) -> Any:
        """What a network depends on. Observation spaces with equal signatures can share a policy."""
        return self.describe()
