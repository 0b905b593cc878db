"""From a space to its codec, and from a codec's description back to the space."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.arguments import count
from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.spaces.agents import listed
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.images import Images, field_name
from rlpolicy.spaces.leaves import BinaryCodec, BoxCodec, CategoryCodec
from rlpolicy.spaces.nested import NestedCodec, SequenceCodec

MAX_DEPTH = 16


def _children(space: spaces.Space[Any]) -> dict[Any, spaces.Space[Any]]:
    if isinstance(space, spaces.Dict):
        return {key: space[key] for key in sorted(space.spaces, key=str)}
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def codec_for(space: spaces.Space[Any], path: str, images: Images = None, depth: int = 0) -> Codec:
    """The codec of `space`. The `path` is `"obs"` or `"actions"`, and grows with each level."""
    is_observation = path.startswith("obs")
    if depth > MAX_DEPTH:
        raise ConfigError(f"The space of {path} is nested past the limit of {MAX_DEPTH} levels.")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return CategoryCodec(space, path)
    if isinstance(space, spaces.MultiBinary):
        return BinaryCodec(space, path)
    if isinstance(space, spaces.Box) and 0 not in space.shape:
        return BoxCodec(space, path, images)
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        children = {
            key: codec_for(child, f"{path}.{key}", images, depth + 1) for key, child in _children(space).items()
        }
        return NestedCodec(space, path, children)
    if isinstance(space, spaces.Sequence) and is_observation:
        if getattr(space, "max_length", None) is None:
            raise ConfigError(
                f"The space of {path} is a Sequence with no maximum length. Set max_entities on the DataModule "
                "(--data.max_entities), or give the space an attribute max_length."
            )
        item = codec_for(space.feature_space, f"{path}[]", images, depth + 1)
        return SequenceCodec(space, path, item, space.max_length)  # type: ignore[attr-defined]
    if any(kind.__module__.startswith("gym.") for kind in type(space).__mro__):
        raise ConfigError(
            f"The space of {path} is a {type(space).__name__} of the old gym package. Import it from gymnasium.spaces "
            "instead of gym.spaces."
        )
    fix = "Leave it out by listing the other keys in observation_keys (--data.observation_keys), or convert it"
    raise ConfigError(
        f"The space of {path} is {space!r:.200}, which is not supported. "
        f"{fix if is_observation and depth else 'Convert it'} with a wrapper."
    )


def leaves_of(codec: Codec) -> list[Any]:
    """The codecs of its arrays, in order."""
    if isinstance(codec, NestedCodec):
        return [leaf for child in codec.children.values() for leaf in leaves_of(child)]
    return leaves_of(codec.item) if isinstance(codec, SequenceCodec) else [codec]


def widened(codec: Codec, everything: bool = False) -> Codec:
    """A copy that stores float64 for the numbers whose declared type float32 cannot hold, or for `everything`."""
    codec = copy.copy(codec)
    if isinstance(codec, NestedCodec):
        codec.children = {key: widened(child, everything) for key, child in codec.children.items()}
    elif isinstance(codec, SequenceCodec):
        codec.item = widened(codec.item, everything)
    elif isinstance(codec, BoxCodec) and codec.kind != "mask" and codec.pixels is None:
        codec.dtype = np.float32 if np.can_cast(codec.space.dtype, np.float32) and not everything else np.float64
    return codec


def narrowed(space: spaces.Space[Any], keys: Collection[str] | None, max_entities: int | None) -> spaces.Space[Any]:
    """An observation space with only `keys` (`a.b` reaches inside), and a maximum length on each `Sequence`."""
    if keys is not None:
        if not isinstance(space, spaces.Dict):
            raise ConfigError(f"observation_keys selects from a Dict, but the space there is {space!r:.200}.")
        inner: dict[str, list[str] | None] = {}
        for key in keys:
            name, _, rest = (key, "", "") if key in space.spaces else key.partition(".")
            if name not in space.spaces:
                raise ConfigError(f"The observation has no key {name!r}.{did_you_mean(name, map(str, space.spaces))}")
            inner[name] = [*(inner.get(name) or []), rest] if rest and inner.get(name, []) is not None else None
        if "action_mask" in space.spaces:  # leaving it out would silently allow illegal actions
            inner["action_mask"] = None
        return spaces.Dict({name: narrowed(space[name], rest, max_entities) for name, rest in inner.items()})
    if max_entities is None:
        return space
    if isinstance(space, spaces.Sequence):
        item = narrowed(space.feature_space, None, max_entities)
        return _sequence(item, getattr(space, "max_length", max_entities), space.stack)
    return _rebuilt(space, {key: narrowed(child, None, max_entities) for key, child in _children(space).items()})


def narrowing(keys: Sequence[str] | None, max_entities: int | None) -> Callable[[spaces.Space[Any]], spaces.Space[Any]]:
    """`narrowed`, with a user's `observation_keys` and `max_entities`."""
    if keys is not None and not (isinstance(keys, list | tuple | set) and keys):
        raise ConfigError(f"observation_keys must be a list of keys, but it is {keys!r}.")
    most = None if max_entities is None else count("max_entities", max_entities, 1, 2**16)
    return partial(narrowed, keys=keys, max_entities=most)


def narrowed_like(space: spaces.Space[Any], model: Any) -> spaces.Space[Any]:
    """`space` with the keys and maximum lengths of `model`, as far as the two have one structure."""
    if isinstance(space, spaces.Sequence) and isinstance(model, spaces.Sequence):
        return _sequence(narrowed_like(space.feature_space, model.feature_space), model.max_length, space.stack)  # type: ignore[attr-defined]
    own, wanted = _children(space), _children(model)
    if not wanted or not set(wanted) <= set(own) or (isinstance(space, spaces.Tuple) and len(own) != len(wanted)):
        return space
    return _rebuilt(space, {key: narrowed_like(own[key], child) for key, child in wanted.items()})


def within_bounds(space: spaces.Space[Any], bounds: Sequence[float] | None) -> spaces.Space[Any]:
    """An action space whose continuous numbers go no further than a low and a high bound."""
    if bounds is None:
        return space
    if not (isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"):
        return _rebuilt(space, {key: within_bounds(child, bounds) for key, child in _children(space).items()})
    low, high = np.maximum(space.low, space.dtype.type(bounds[0])), np.minimum(space.high, space.dtype.type(bounds[1]))
    if (low > high).any():
        raise ConfigError(f"action_bounds is {list(bounds)}, which leaves no action of {space}.")
    return spaces.Box(low, high, dtype=space.dtype.type)


def _rebuilt(space: spaces.Space[Any], children: dict[Any, spaces.Space[Any]]) -> spaces.Space[Any]:
    if not children:
        return space
    return spaces.Dict(children) if isinstance(space, spaces.Dict) else spaces.Tuple(children.values())


def _sequence(item: spaces.Space[Any], max_length: int, stack: bool) -> spaces.Space[Any]:
    space: Any = spaces.Sequence(copy.deepcopy(item), stack=stack)
    space.max_length = max_length
    return space


def space_from(description: dict[str, Any]) -> spaces.Space[Any]:
    """The space that `Codec.describe` wrote."""
    kind = description["type"]
    if kind in ("Dict", "Tuple"):
        children = {key: space_from(child) for key, child in description["spaces"].items()}
        return spaces.Dict(children) if kind == "Dict" else spaces.Tuple(children.values())
    if kind == "Sequence":
        return _sequence(space_from(description["item"]), description["max_length"], description["stack"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(description["n"])
    dtype = np.dtype(description["dtype"])
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(description["n"], dtype.type, start=description["start"])
    if kind == "Discrete":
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


def image_names(codec: Codec) -> list[str]:
    """The names of the fields that are taken for images."""
    return [field_name(leaf.path) for leaf in leaves_of(codec) if leaf.kind == "image"]


def check_images(images: Images, codec: Codec) -> None:
    """Refuse an `images` that asks for something which the space lacks."""
    found, fields = image_names(codec), [field_name(leaf.path) for leaf in leaves_of(codec)]
    if images is True and not found:
        raise ConfigError(f"images is true, but {codec.space!r:.200} has no Box of two to four axes.")
    for name in images if isinstance(images, list | tuple) else ():
        if name not in fields:
            raise ConfigError(
                f"images names {name!r}, but the fields are: {listed(fields)}.{did_you_mean(name, fields)}"
            )
        if name not in found:
            raise ConfigError(f"images names {name!r}, which is no Box of two to four axes.")
