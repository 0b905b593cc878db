"""Codecs: the one place that knows what kind of Gymnasium space an environment has.

Past a codec, categories count from 0, floats are float32, and bounded actions are in [-1, 1] units.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import ConfigError, EnvError, NonFiniteError

# Many environments write "no bound" as the largest float32.
_UNBOUNDED = 1e30


class Codec(ABC):
    """Converts between one space's raw values and the arrays that networks and storage use.

    Attributes:
        kind: What an observation is to a network. Only `"values"` are normalised.
        shape: The shape of one stored observation.
        dtype: Its stored type.
        size: The number of categories, or of elements.
        largest: The largest stored value that the space allows.
    """

    kind: Literal["category", "image", "mask", "values"]
    shape: tuple[int, ...]
    dtype: type
    size: int
    largest: float
    space: spaces.Space[Any]

    def allocate(self, *leading: int) -> np.ndarray:
        """Storage for observations. Assign raw ones to it, then `admit` them."""
        return np.zeros((*leading, *self.shape), self.dtype)

    def check(self, raw: Any, *leading: int) -> np.ndarray:
        """`raw` as an array, refusing what assignment to storage would broadcast or truncate silently."""
        try:
            array = np.asarray(raw)
        except (TypeError, ValueError):
            array = np.asarray(None)
        if array.dtype.kind not in "biuf":
            raise EnvError(f"an observation must be numbers in {self.space}, but it is {raw!r:.80}")
        if array.shape != (*leading, *self.shape):
            raise EnvError(f"an observation has shape {array.shape}, but {self.space} needs {(*leading, *self.shape)}")
        if self.dtype is not np.float32 and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                if not (array.astype(self.dtype) == array).all():
                    raise EnvError(f"an observation holds values that {self.space} cannot")
        return array

    def encode(self, raw: Any, *leading: int) -> np.ndarray:
        """A checked copy of raw observations in their stored form, with one leading axis."""
        stored: np.ndarray = self.check(raw, *leading).astype(self.dtype).reshape(-1, *self.shape)
        self.admit(stored)
        return stored

    def fits(self, other: "Codec", bounds: bool) -> bool:
        """Whether a policy for this space serves `other`. Only actions depend on a box's `bounds`."""
        if bounds or self.kind == "category":
            return self.describe() == other.describe()
        scale_fits = self.kind != "image" or self.largest == other.largest
        return (self.kind, self.shape, self.dtype) == (other.kind, other.shape, other.dtype) and scale_fits

    @abstractmethod
    def admit(self, observations: np.ndarray, first: int = 0) -> None:
        """Check the raw observations of environments `first`, `first + 1`, … and make them stored ones in place."""

    @abstractmethod
    def decode(self, actions: np.ndarray) -> np.ndarray:
        """A batch of the policy's actions as members of the space."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The space as plain data, which `space_from` reads."""


def _which(bad: np.ndarray) -> int:
    return int(np.argwhere(bad)[0][0])


class DiscreteCodec(Codec):
    """`Discrete(n, start)`."""

    def __init__(self, space: spaces.Discrete) -> None:
        self.space, self.kind, self.shape, self.dtype = space, "category", (), np.int64
        self.size, self.start = int(space.n), int(space.start)
        self.largest = self.size - 1

    def admit(self, observations: np.ndarray, first: int = 0) -> None:
        observations -= self.start
        outside = observations.view(np.uint64) >= self.size  # negative numbers wrap to huge ones
        if outside.any():
            index = _which(outside)
            value = observations[index] + self.start
            raise EnvError(f"the observation (obs) of environment {first + index} is {value}, outside {self.space}")

    def decode(self, actions: np.ndarray) -> np.ndarray:
        return (actions + self.start if self.start else actions).astype(self.space.dtype)

    def describe(self) -> dict[str, Any]:
        return {"type": "Discrete", "n": self.size, "start": self.start, "dtype": str(self.space.dtype)}


class BoxCodec(Codec):
    """`Box` of any shape and type."""

    space: spaces.Box

    def __init__(self, space: spaces.Box) -> None:
        self.space, self.shape, self.size = space, space.shape, math.prod(space.shape)
        self._whole = np.dtype(space.dtype).kind in "biu"
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        pixels = not low.any() and high.min() == high.max() and high[0] in (1, 255)
        if self._whole and low.min() >= 0 and high.max() <= 1:
            self.kind = "mask"
        elif len(self.shape) == 3 and (pixels or space.dtype == np.uint8):
            self.kind = "image"
        else:
            self.kind = "image" if len(self.shape) == 2 and pixels and space.dtype == np.uint8 else "values"
        self.dtype = np.uint8 if self.kind == "image" and space.dtype == np.uint8 else np.float32
        self.largest = float(high.max())

        # An integer box keeps an infinite bound as its type's extreme, and past 2**53 floats skip integers.
        limit = 2.0**53 if self._whole else _UNBOUNDED
        bounded = (space.bounded_below & space.bounded_above).ravel() & (low > -limit) & (high < limit)
        if self._whole:
            low, high = low.clip(-limit, limit), high.clip(-limit, limit)
        self._low, self._high = low, high
        low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        self._centre, self._radius = (high + low) / 2, (high - low) / 2
        self._rescales = bool(self._centre.any() or (self._radius != 1).any())

    def admit(self, observations: np.ndarray, first: int = 0) -> None:
        # One dot product finds any NaN or infinity; only when it overflows is the slow test needed.
        if self.dtype is np.float32 and not math.isfinite(np.vdot(observations, observations)):
            bad = ~np.isfinite(observations)
            if bad.any():
                raise NonFiniteError(
                    f"the observation (obs) of environment {first + _which(bad)} holds {observations[bad][0]}"
                )

    def decode(self, actions: np.ndarray) -> np.ndarray:
        if self._rescales:
            actions = actions * self._radius + self._centre
        if self._whole:
            actions = np.rint(actions)
        # The float64 bounds are exact in the space's own type, so the cast cannot round past them.
        actions = np.minimum(np.maximum(actions, self._low), self._high)
        return actions.astype(self.space.dtype).reshape(-1, *self.shape)

    def describe(self) -> dict[str, Any]:
        def bound(values: np.ndarray, finite: np.ndarray, infinity: float) -> Any:
            items = np.where(finite, values.astype(object), infinity).ravel().tolist()
            return items[0] if items.count(items[0]) == len(items) else items

        return {
            "type": "Box",
            "shape": list(self.shape),
            "dtype": str(self.space.dtype),
            "low": bound(self.space.low, self.space.bounded_below, -math.inf),
            "high": bound(self.space.high, self.space.bounded_above, math.inf),
        }


def codec_for(space: spaces.Space[Any], name: str) -> Codec:
    """The codec of `space`; `name` says in an error which space it is."""
    if isinstance(space, spaces.Discrete):
        return DiscreteCodec(space)
    if isinstance(space, spaces.Box) and 0 not in space.shape:
        return BoxCodec(space)
    fix = "FlattenObservation" if name == "observation_space" else "TransformAction"
    raise ConfigError(
        f"The {name} is {space!r:.200}, but only Discrete and non-empty Box spaces are supported. "
        f"Convert it in `wrappers`, for example with Gymnasium's {fix}."
    )


def space_from(description: dict[str, Any]) -> spaces.Space[Any]:
    """The space that `Codec.describe` wrote."""
    dtype = np.dtype(description["dtype"])
    if description["type"] == "Discrete":
        space: spaces.Space[Any] = spaces.Discrete(description["n"], start=description["start"])
        space.dtype = dtype  # older Gymnasium has no argument for it
        return space
    shape = tuple(description["shape"])
    low, high = (np.array(description[name], object) for name in ("low", "high"))
    low, high = (bound.reshape(shape) if bound.ndim else np.full(shape, bound) for bound in (low, high))
    below, above = np.array(low != -math.inf), np.array(high != math.inf)
    if dtype.kind == "i":
        low, high = np.where(below, low, np.iinfo(dtype).min), np.where(above, high, np.iinfo(dtype).max)
    box = spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype.type)
    box.bounded_below, box.bounded_above = below, above
    return box
