"""Which boxes are images, and where their sides are. docs/reference/spaces.md has the rule as a table."""

from collections.abc import Collection
from typing import TypeAlias

import numpy as np
from gymnasium import spaces

Images: TypeAlias = bool | Collection[str] | None
"""Which fields are images: all that can be, none, those with these paths or keys, or those that look like one."""

_SMALLEST_GRID = 5
_SMALLEST_PICTURE = 24


def can_be_image(space: spaces.Box) -> bool:
    """Whether it has two sides, and at most two more axes for channels and frames."""
    return 2 <= len(space.shape) <= 4


def height_axis(shape: tuple[int, ...]) -> int:
    """The first of an image's two sides. All other axes hold channels or frames."""
    if len(shape) == 3:
        return 0 if shape[2] <= shape[0] else 1
    return max(range(len(shape) - 1), key=lambda axis: (min(shape[axis : axis + 2]), shape[axis] == shape[axis + 1]))


def pixel_range(space: spaces.Box) -> tuple[float, float] | None:
    """The darkest and the brightest value, if the type or the bounds are those of pixels."""
    if space.dtype == np.uint8:
        return 0.0, max(float(space.high.max()), 1.0)
    for low, high in ((0.0, 1.0), (0.0, 255.0), (-1.0, 1.0)):
        if (space.low == low).all() and (space.high == high).all():
            return low, high
    return None


def holds_flags(space: spaces.Box) -> bool:
    """Whether it declares only zeros and ones."""
    return bool(space.dtype.kind in "biu" and space.low.min() >= 0 and space.high.max() <= 1)


def looks_like_image(space: spaces.Box) -> bool | None:
    """The answer of its shape, type and bounds; `None` where a grey picture and a table would look alike."""
    if not can_be_image(space):
        return False
    axis, pixels = height_axis(space.shape), pixel_range(space)
    height, width = space.shape[axis : axis + 2]
    is_square, is_bytes, has_channels = height == width, space.dtype == np.uint8, len(space.shape) > 2
    if min(height, width) >= _SMALLEST_PICTURE:
        if has_channels:
            is_coloured = any(size in (1, 3) for size in space.shape)
            return pixels is not None or is_square or is_coloured
        return pixels is not None and (is_square or is_bytes or None)
    is_grid = min(height, width) >= _SMALLEST_GRID
    if holds_flags(space):
        return False
    if is_bytes and has_channels:
        return is_grid or is_square
    return is_grid and is_square and (is_bytes or has_channels) and pixels in ((0, 1), (0, 255))


def field_name(path: str) -> str:
    """A field as a user names it: `obs` for a lone box, and else its keys, as in `goal.camera`."""
    return path.removeprefix("obs.").removeprefix("obs: ").replace("[]", "")


def is_image(space: spaces.Box, path: str, images: Images) -> bool:
    """Whether the field at `path` is taken for an image."""
    if images is None:
        return bool(looks_like_image(space))
    is_chosen = images if isinstance(images, bool) else path in images or field_name(path) in images
    return is_chosen and can_be_image(space)
