"""From observations as environments give them to the float32 and uint8 that batches hold and encoders take."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn
from torch.utils._pytree import tree_leaves

from rlpolicy.errors import ConfigError
from rlpolicy.networks.custom import KeyFilter
from rlpolicy.networks.encoders import Encoder, FlatEncoder, ImageEncoder
from rlpolicy.ranks import from_all_ranks
from rlpolicy.spaces.choose import leaves_of, widened
from rlpolicy.spaces.images import field_name, holds_flags, looks_like_image
from rlpolicy.spaces.leaves import BoxCodec
from rlpolicy.spaces.nested import as_tree


class Preprocessor:
    """Converts one policy's raw observations, and holds the first ones against what their space declared.

    Raw observations are trees of arrays from a `widened` codec. Converting is a plain cast, except for a feature
    that float32 cannot hold: that is measured from an origin, which its normaliser keeps.

    Args:
        codec: The policy's own.
        encoder: What reads the result. A user's own module gets plain casts.
        asks: Refuse a field that could be an image or a table.
        critic_encoder: What reads the fields that `encoder` does not.
    """

    def __init__(
        self, codec: Any, encoder: nn.Module | None, asks: bool = False, critic_encoder: nn.Module | None = None
    ) -> None:
        self.codec, self._exact_codec, self._asks = codec, widened(codec, everything=True), asks
        own = encoder.module if isinstance(encoder, KeyFilter) else encoder
        self._custom_name = None if isinstance(own, Encoder) else type(own).__name__
        modules = [m for each in (critic_encoder, own) if isinstance(each, Encoder) for m in each.modules()]
        self._encoders = {m.path: m for m in modules if isinstance(m, FlatEncoder | ImageEncoder)}
        self.normalizers = {path: m.normalizer for path, m in self._encoders.items() if m.normalizer is not None}
        self._unseen = {
            leaf.path: leaf for leaf in leaves_of(codec) if isinstance(leaf, BoxCodec) and leaf.path in self._encoders
        }
        self._extremes: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def is_centred(self) -> bool:
        """Whether any feature is measured from an origin."""
        return any(normalizer.origin is not None for normalizer in self.normalizers.values())

    @property
    def is_settled(self) -> bool:
        """Whether `observe` and `settle` have nothing left to do."""
        return not self._unseen

    def __call__(self, raw: Any, codec: Any = None) -> Any:
        """The stored form of raw observations, with any leading axes. Keys that the policy lacks are left out."""
        codec = codec or self.codec
        if codec.kind == "nested":
            return codec.build([self(raw[key], child) for key, child in codec.children.items()])
        if codec.kind == "sequence":
            return {"items": self(raw["items"], codec.item), "mask": raw["mask"]}
        normalizer = self.normalizers.get(codec.path)
        if normalizer is not None and normalizer.origin is not None:
            raw = normalizer.centred(raw)
        return raw.astype(codec.dtype, copy=False)

    def encode(self, members: Any, *leading: int, observe: bool = False) -> Any:
        """As `Codec.encode`, but as a tree in stored form. With `observe`, they count for `settle`."""
        observe = observe and bool(self._unseen)
        is_exact = self.is_centred or (observe and any(map(_is_wide, tree_leaves(members))))
        raw = as_tree((self._exact_codec if is_exact else self.codec).encode(members, *leading))
        if observe:
            self.observe(raw, np.ones(leading, bool))
        return self(raw) if is_exact else raw

    def observe(self, raw: Any, valid: np.ndarray) -> None:
        """Note the range of each feature in the fields that are not yet settled."""
        for codec, array, real in _fields(self.codec, raw, valid) if self._unseen else ():
            if codec.path in self._unseen and real.any():
                rows = (array if real.all() else array[real]).reshape(-1, len(codec.columns))
                if codec.path in self._extremes:
                    rows = np.concatenate([rows, self._extremes[codec.path]])
                self._extremes[codec.path] = rows.min(0), rows.max(0)

    def settle(self, only_if_lost: bool = False) -> None:
        """Check each field that has been observed, and choose its origin, once. All ranks call this together."""
        if not self._unseen:
            return
        ranks, self._extremes = from_all_ranks(self._extremes), {}
        for path, codec in list(self._unseen.items()):
            if found := [extremes[path] for extremes in ranks if path in extremes]:
                low, high = np.min(found, (0, 1)), np.max(found, (0, 1))
                self._check(codec, float(low.min()), float(high.max()))
                if path in self.normalizers and low.dtype == np.float64:
                    self.normalizers[path].choose_origin(low, high, only_if_lost)
                del self._unseen[path]

    def keep_as_trained(self) -> None:
        """The encoder has weights that were trained on these fields as they are, so `settle` must change nothing."""
        self._unseen, self._extremes = {}, {}

    def _check(self, codec: BoxCodec, low: float, high: float) -> None:
        """Pixels and flags are scaled by their bounds alone, so those must be about true."""
        name, space = field_name(codec.path), codec.space
        if self._asks and looks_like_image(space) is None:
            raise ConfigError(
                f"The observation ({codec.path}) is {space}, which could be a grey picture or a table. List the "
                f"pictures in the policy's images (--model.images [{name}]), or set images to false."
            )
        bounds = codec.pixels or ((0, 1) if codec.kind == "mask" and holds_flags(space) else None)
        if bounds is None:
            return
        width = bounds[1] - bounds[0]
        is_rescaled = width == 255 and space.dtype.kind == "f" and 0 < high <= 1
        if is_rescaled or low < bounds[0] - width or high > bounds[1] + width:
            kind = "pixels" if codec.pixels else "flags"
            fix = ", or for a table, leave it out of the policy's images (--model.images false)" if codec.pixels else ""
            raise ConfigError(
                f"The observation ({codec.path}) is taken for {kind} from {bounds[0]:g} to {bounds[1]:g}, as its space "
                f"declares, but its values run from {low:g} to {high:g}. Correct the space's bounds{fix}."
            )

    def describe(self) -> list[str]:
        """Each field, with what encodes it."""
        if self._custom_name is not None:
            return [f"all through {self._custom_name}"]
        return [
            f"{field_name(leaf.path)} {list(leaf.shape) or ''}".rstrip() + f" {self._treatment(leaf)}"
            for leaf in leaves_of(self.codec)
        ]

    def _treatment(self, leaf: Any) -> str:
        if (path := leaf.path) not in self._encoders:
            return "one-hot" if leaf.kind in ("category", "categories") else "unused"
        if isinstance(self._encoders[path], ImageEncoder):
            return "as an image (CNN)" if path not in self.normalizers else "as an image (normalised, CNN)"
        return "normalised" if path in self.normalizers else "as it is"


def _is_wide(leaf: Any) -> bool:
    return not (isinstance(leaf, np.ndarray) and np.can_cast(leaf.dtype, np.float32))


def _fields(codec: Any, raw: Any, valid: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Each leaf's codec and array, and which entries of its leading axes are real."""
    if codec.kind == "nested":
        for key, child in codec.children.items():
            yield from _fields(child, raw[key], valid)
    elif codec.kind == "sequence":
        real = raw["mask"] & valid.reshape(valid.shape + (1,) * (raw["mask"].ndim - valid.ndim))
        yield from _fields(codec.item, raw["items"], real)
    else:
        yield codec, raw, valid
