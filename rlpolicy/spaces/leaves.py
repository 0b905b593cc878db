"""The codecs of spaces whose values are one array."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import NonFiniteError, ObservationError
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.images import Images, holds_flags, is_image, pixel_range

# Many environments write "no bound" as the largest float32.
_UNBOUNDED = 1e30
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_numbers(raw: Any) -> np.ndarray:
    """The numbers in any container, such as a tensor or a row of a table. Anything else gives another dtype."""
    if hasattr(raw, "detach"):
        raw = raw.detach().cpu()
    with suppress(TypeError, ValueError, RuntimeError):
        if (array := np.asarray(raw)).dtype != object:
            return array
    with suppress(TypeError, ValueError, RuntimeError):
        # Each item is a Python object, or holds one number, as `speed` may in `[x, speed]`.
        items = np.array(raw, object)
        numbers = np.array([item.item() if hasattr(item, "item") else item for item in items.flat])
        return numbers.reshape(items.shape)
    return np.asarray(None)


def _is_same_layout(given: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether they differ only in axes of length 1. Any other difference could be a transposition."""
    return [size for size in given if size != 1] == [size for size in wanted if size != 1]


class LeafCodec(Codec):
    """One array.

    Attributes:
    path: Where in the observation it is, as in `obs.position`.
    shape: The shape of one stored observation.
    dtype: Its stored type.
    """

    path: str
    shape: tuple[int, ...]
    dtype: type

    def allocate(self, *leading: int) -> np.ndarray:
        return np.zeros((*leading, *self.shape), self.dtype)

    def check(self, raw: Any, *leading: int) -> np.ndarray:
        array, wanted = as_numbers(raw), (*leading, *self.shape)
        if array.dtype.kind not in "biuf":
            hint = "; if that is by agent, derive from rp.MultiAgentEnv" if isinstance(raw, dict) else ""
            raise ObservationError(f"{self._name} must be numbers in {self.space}, but it is {raw!r:.80}{hint}")
        if array.shape != wanted:
            if array.shape[: len(leading)] != leading or not _is_same_layout(array.shape[len(leading) :], self.shape):
                raise ObservationError(f"{self._name} has shape {array.shape}, but {self.space} needs {wanted}")
            array = array.reshape(wanted)
        if self.dtype not in (np.float32, np.float64) and array.dtype != self.dtype:
            with np.errstate(invalid="ignore"):
                if not (array.astype(self.dtype) == array).all():
                    raise ObservationError(f"{self._name} holds values that {self.space} cannot")
        return array

    @property
    def _name(self) -> str:
        return f"the observation ({self.path})"


class CategoryCodec(LeafCodec):
    """`Discrete`, and `MultiDiscrete` of any shape.

    Attributes:
        start: The first value of each category; stored ones count from 0.
    """

    def __init__(self, space: spaces.Discrete | spaces.MultiDiscrete, path: str) -> None:
        self.space, self.path, self.dtype = space, path, np.int64
        self._counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec, np.uint64)
        self.kind = "category" if isinstance(space, spaces.Discrete) else "categories"
        self.shape, self.columns = self._counts.shape, self._counts.ravel().tolist()
        self.start = np.asarray(space.start, np.int64)
        self._shifted = bool(self.start.any())

    def admit(self, observations: np.ndarray, first: int = 0) -> None:
        if self._shifted:
            observations -= self.start
        outside = observations.view(np.uint64) >= self._counts  # negative numbers wrap to huge ones
        if np.count_nonzero(outside):  # quicker than `any`
            value, index = (observations + self.start)[outside][0], first + np.argwhere(outside)[0][0]
            raise ObservationError(f"{self._name} of environment {index} is {value}, outside {self.space}")

    def decode(self, actions: np.ndarray) -> np.ndarray:
        actions = actions.reshape(len(actions), *self.shape)
        return (actions.astype(np.int64) + self.start if self._shifted else actions).astype(self.space.dtype)

    def encode_actions(self, batch: Any) -> np.ndarray:
        return (np.asarray(batch) - self.start).reshape(-1, len(self.columns)).astype(np.float32)

    def describe(self) -> dict[str, Any]:
        name = "Discrete" if self.kind == "category" else "MultiDiscrete"
        return {"type": name, "n": self._counts.tolist(), "start": self.start.tolist(), "dtype": str(self.space.dtype)}


class BoxCodec(LeafCodec):
    """`Box` of any shape and type.

    Attributes:
        low, high: Flat float64 bounds.
        centre, radius: An action of `a` units is `centre + radius * a`.
        whole: Whether its values are integers.
        pixels: An image's darkest and brightest value, if its type or its bounds tell them.
    """

    space: spaces.Box

    def __init__(self, space: spaces.Box, path: str, images: Images = None) -> None:
        self.space, self.path, self.shape = space, path, space.shape
        self.columns = [0] * math.prod(space.shape)
        self.whole = np.dtype(space.dtype).kind in "biu"
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        if path.endswith(".action_mask"):
            self.kind = "mask"
        elif is_image(space, path, images):
            self.kind = "image"
        else:
            self.kind = "mask" if holds_flags(space) else "values"
        self.pixels = pixel_range(space) if self.kind == "image" else None
        self.dtype = np.uint8 if self.kind == "image" and space.dtype == np.uint8 else np.float32

        # An integer box keeps an infinite bound as its type's extreme, and past 2**53 floats skip integers.
        limit = 2.0**53 if self.whole else _UNBOUNDED
        bounded = (space.bounded_below & space.bounded_above).ravel() & (low > -limit) & (high < limit)
        if self.whole:
            low, high = low.clip(-limit, limit), high.clip(-limit, limit)
        self.low, self.high, self.bounded = low, high, bool(bounded.all())
        low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
        self.centre, self.radius = (high + low) / 2, (high - low) / 2
        self._rescales = bool(self.centre.any() or (self.radius != 1).any())
        # As one row, and if possible in the actions' own type, so that one action needs no broadcast and no cast.
        is_single = space.dtype == np.float32 and not self._rescales
        self._limits = [bound[None].astype(np.float32 if is_single else np.float64) for bound in (self.low, self.high)]

    def admit(self, observations: np.ndarray, first: int = 0) -> None:
        # One dot product finds any NaN or infinity; only when it is huge is the slow test needed.
        if self.dtype is not np.uint8 and not np.vdot(observations, observations) < _FLOAT32_MAX:
            bad = ~(np.abs(observations) <= _FLOAT32_MAX)
            if bad.any():
                index, value = first + np.argwhere(bad)[0][0], observations[bad][0]
                size = ", which is too large for a float32" if math.isfinite(value) else ""
                raise NonFiniteError(f"{self._name} of environment {index} holds {value}{size}")

    def decode(self, actions: np.ndarray) -> np.ndarray:
        if self._rescales:
            actions = actions * self.radius + self.centre
        if self.whole:
            actions = np.rint(actions)
        # The bounds are exact in the space's own type, so the cast cannot round past them.
        actions = np.minimum(np.maximum(actions, self._limits[0]), self._limits[1])
        return actions.astype(self.space.dtype, copy=False).reshape(-1, *self.shape)

    def encode_actions(self, batch: Any) -> np.ndarray:
        offsets = np.asarray(batch, np.float64).reshape(-1, len(self.columns)) - self.centre
        return (offsets / np.where(self.radius > 0, self.radius, 1)).astype(np.float32)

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

    def signature(self) -> Any:
        return self.kind, self.shape, self.dtype, self.pixels


class BinaryCodec(LeafCodec):
    """`MultiBinary`. As an action, each bit is a choice of two."""

    space: spaces.MultiBinary

    def __init__(self, space: spaces.MultiBinary, path: str) -> None:
        self.space, self.path, self.kind, self.shape, self.dtype = space, path, "mask", space.shape, np.float32
        self.columns = [2] * math.prod(space.shape)

    def admit(self, observations: np.ndarray, first: int = 0) -> None:
        outside = (observations != 0) & (observations != 1)
        if outside.any():
            index = first + np.argwhere(outside)[0][0]
            raise ObservationError(
                f"{self._name} of environment {index} is {observations[outside][0]}, outside {self.space}"
            )

    def decode(self, actions: np.ndarray) -> np.ndarray:
        return actions.astype(self.space.dtype).reshape(-1, *self.shape)

    def encode_actions(self, batch: Any) -> np.ndarray:
        return np.asarray(batch, np.float32).reshape(-1, len(self.columns))

    def describe(self) -> dict[str, Any]:
        return {"type": "MultiBinary", "n": self.space.n if isinstance(self.space.n, int) else list(self.shape)}
