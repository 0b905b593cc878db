"""Drawing slots in proportion to their priorities (Schaul et al., 2016)."""

import numpy as np

_FAN = 64  # a wide tree has few levels, and each level costs a handful of numpy calls
_FLOOR = 1e-6


class Priorities:
    """A tree of sums over `(|error| + 1e-6) ** alpha`. A new step gets the largest value so far.

    Attributes:
        values: One for each slot; 0 for one that cannot be drawn.
    """

    def __init__(self, size: int, alpha: float) -> None:
        self.alpha, self._largest = alpha, 1.0
        self._levels = [np.zeros(size + -size % _FAN)]
        while len(self._levels[-1]) > _FAN:
            sums = len(self._levels[-1]) // _FAN
            self._levels.append(np.zeros(sums + -sums % _FAN))
        self.values = self._levels[0]
        self._changed: list[np.ndarray] = []

    @property
    def largest(self) -> float:
        """The value that a new step gets."""
        return self._largest

    def raise_largest(self, value: float) -> None:
        """A step that is gone once had this value."""
        self._largest = max(self._largest, value)

    def set(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Give slots these values."""
        self.values[slots] = values
        self._largest = float(np.max(values, initial=self._largest))
        self._changed.append(slots.ravel())

    def admit(self, slots: np.ndarray, are_steps: np.ndarray) -> None:
        """These slots have been written anew."""
        self.values[slots] = are_steps * self._largest
        self._changed.append(slots.ravel())

    def update(self, slots: np.ndarray, errors: np.ndarray) -> None:
        """Take the size of the errors that a loss found at these slots."""
        self.set(slots, (errors.astype(np.float64) + _FLOOR) ** self.alpha)

    def draw(self, count: int, beta: float, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Slots, and their importance weights `probability ** -beta`, over the largest among them."""
        nodes, self._changed = np.concatenate([np.zeros(0, np.int64), *self._changed]), []
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            nodes = np.unique(nodes // _FAN)
            above[nodes] = below.reshape(-1, _FAN)[nodes].sum(1)  # summed afresh, so that rounding never builds up
        slots = np.zeros(count, np.int64)
        # A fresh number at each level cannot land on an empty child, as a remainder with rounding errors could.
        for level, shares in zip(self._levels[::-1], generator.random((len(self._levels), count, 1)), strict=True):
            edges = level.reshape(-1, _FAN)[slots].cumsum(1)
            slots = slots * _FAN + (edges >= (1 - shares) * edges[:, -1:]).argmax(1)
        drawn = self.values[slots]
        return slots, (drawn.min() / drawn) ** beta
