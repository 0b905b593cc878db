"""Spaces for data that declares none, and whether data fits those that it declares."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import DataError
from rlpolicy.formats.episodes import Episodes, Tree, layout, map_tree

MAX_CHOICES = 1000
"""Whole-numbered actions that span more values than this are amounts, not choices."""

Space = spaces.Space[Any]


def paired(tree: Tree, space: Space, path: str = "") -> Iterator[tuple[str, Any, Space]]:
    """Each array of a tree that fits `space`, with its name and its part of the space."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key in space.spaces if isinstance(space, spaces.Dict) else range(len(space)):
            yield from paired(tree[key], space[key], f"{path}.{key}")  # type: ignore[index]
    else:
        yield path, tree, space


def fits(tree: Tree, space: Space) -> bool:
    """Whether the rows of `tree` have the nesting and the shapes of `space`."""
    if isinstance(space, spaces.Dict):
        return isinstance(tree, dict) and all(key in tree and fits(tree[key], part) for key, part in space.items())
    if isinstance(space, spaces.Tuple):
        return isinstance(tree, tuple) and len(tree) == len(space) and all(map(fits, tree, space.spaces))
    return space.shape is None or (isinstance(tree, np.ndarray) and tree.shape[1:] == space.shape)


def conformed(tree: Tree, space: Space | None) -> Tree:
    """`tree` in the nesting and the shapes of `space`, as far as it holds the same numbers in another arrangement."""
    if isinstance(space, spaces.Dict) and isinstance(tree, dict):
        return {key: conformed(part, space.spaces.get(key)) for key, part in tree.items()}
    if isinstance(space, spaces.Tuple):
        parts = tuple(tree.swapaxes(0, 1)) if isinstance(tree, np.ndarray) and tree.ndim > 1 else tree
        if isinstance(parts, tuple) and len(parts) == len(space):
            return tuple(map(conformed, parts, space.spaces))
    elif isinstance(tree, np.ndarray) and space is not None and space.shape is not None:
        is_flat = min(tree.ndim - 1, len(space.shape)) <= 1
        if is_flat and math.prod(tree.shape[1:]) == math.prod(space.shape):
            return tree.reshape(len(tree), *space.shape)
    return tree


@dataclass
class _Range:
    low: np.ndarray
    high: np.ndarray
    whole: bool

    @classmethod
    def of(cls, leaf: np.ndarray) -> "_Range":
        whole = leaf.dtype.kind != "f" or bool((leaf == np.round(leaf)).all())
        return cls(np.asarray(leaf.min(0)), np.asarray(leaf.max(0)), whole)

    def merge(self, other: "_Range") -> "_Range":
        return _Range(np.minimum(self.low, other.low), np.maximum(self.high, other.high), self.whole and other.whole)

    def space(self, units: str, choices: int | None) -> Space:
        low, high, shape = self.low.astype(np.float64), self.high.astype(np.float64), self.low.shape
        in_policy_units = units == "policy" and self.low.dtype.kind == "f" and (shape or not self.whole)
        if in_policy_units:
            return spaces.Box(-1, 1, shape, np.float32)
        start = np.minimum(low, 0) if units == "policy" else low
        if not shape and choices and self.whole and low >= 0 and high < choices:
            return spaces.Discrete(choices)
        if self.whole and (high - start).max() < MAX_CHOICES and np.abs(start).max() < 2**53:
            counts, start = (high - start + 1).astype(np.int64), start.astype(np.int64)
            return (
                spaces.MultiDiscrete(counts, start=start) if shape else spaces.Discrete(int(counts), start=int(start))
            )
        return spaces.Box(low.astype(np.float32), high.astype(np.float32), shape, np.float32)


def _nest(tree: Tree) -> Space:
    if isinstance(tree, dict):
        return spaces.Dict({key: _nest(part) for key, part in tree.items()})
    return spaces.Tuple(map(_nest, tree)) if isinstance(tree, tuple) else tree


def _observed(leaf: np.ndarray) -> Space:
    if leaf.dtype == np.uint8 and leaf.ndim > 2:
        return spaces.Box(0, 255, leaf.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, leaf.shape[1:], np.float32)


@dataclass
class Ranges:
    """A summary of episodes from which their spaces follow. Summaries of parts of the data can be merged.

    Attributes:
        obs: No rows, but the shapes and types of the observations.
        actions: The least and greatest value of each part of the action.
        choices: The width of the action mask, which tells of actions that were never taken.
    """

    obs: Tree
    actions: Tree
    choices: int | None = None

    @classmethod
    def of(cls, episodes: Episodes) -> "Ranges":
        """The summary of `episodes`."""
        obs = episodes.columns["obs"]
        mask = episodes.columns.get("invalid_action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)
        choices = mask.shape[1] if isinstance(mask, np.ndarray) and mask.ndim == 2 else None
        return cls(
            map_tree(lambda leaf: leaf[:0].copy(), obs), map_tree(_Range.of, episodes.columns["actions"]), choices
        )

    def merge(self, other: "Ranges") -> "Ranges":
        """The summary of both."""
        own, others = (layout((r.obs, map_tree(lambda part: part.low[None], r.actions))) for r in (self, other))
        if own != others:
            raise DataError(f"Some observations and actions have the shapes {own}, but others have {others}.")
        obs = map_tree(lambda a, b: np.concatenate([a, b]), self.obs, other.obs)
        return Ranges(obs, map_tree(_Range.merge, self.actions, other.actions), self.choices or other.choices)

    def spaces(self, action_units: str = "environment") -> tuple[Space, Space]:
        """The observation space and the action space."""
        choices = self.choices if isinstance(self.actions, _Range) else None
        actions = map_tree(lambda part: part.space(action_units, choices), self.actions)
        return _nest(map_tree(_observed, self.obs)), _nest(actions)


def action_units_warning(actions: Tree, space: Space, units: str) -> str | None:
    """A sentence if continuous `actions`, as the files hold them, do not look as if they are in these units."""
    for path, leaf, part in paired(actions, space, "actions") if fits(actions, space) else ():
        if not isinstance(part, spaces.Box) or not len(leaf):
            continue
        values = leaf[:: len(leaf) // 100_000 + 1].astype(np.float64)
        if units == "policy":
            # A Gaussian policy's draws leave [-1, 1] too, but thin out; an environment's bound is a hard edge.
            bounded = np.broadcast_to(part.bounded_below & part.bounded_above, values.shape)
            sizes = np.abs(values[bounded]) if bounded.any() else np.zeros(1)
            edge = len(sizes) >= 200 and np.quantile(sizes, 0.99) > max(1.05, 0.97 * sizes.max())
            suspect, expected, other = edge or (sizes > 3).mean() > 0.2, "about -1 to 1", "environment"
        else:
            margin = 0.05 * np.nan_to_num(part.high.astype(np.float64) - part.low, posinf=0)
            suspect = ((values < part.low - margin) | (values > part.high + margin)).mean() > 0.01
            expected, other = f"{part.low.min():g} to {part.high.max():g}", "policy"
        if suspect:
            return (
                f"The {path} run from {leaf.min():.4g} to {leaf.max():.4g}, but are read in the {units}'s units "
                f'({expected}). If they are in the {other}\'s, set action_units="{other}".'
            )
    return None
