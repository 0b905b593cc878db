"""Recorded values and spaces: whether they fit, which spaces the values imply, and which units the actions are in."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import DataError
from rlpolicy.formats.episodes import Episodes, Origin, Tree, layout, leaves, map_tree

MAX_CHOICES = 1000
"""Whole-numbered actions that span more values than this are amounts, not choices."""
_MAX_SAMPLED_ROWS = 100_000
_MIN_ROWS_TO_SEE_A_BOUND = 200

Space = spaces.Space[Any]


def fits(tree: Tree, space: Space) -> bool:
    """Whether the rows of `tree` have the nesting and the shapes of `space`."""
    if isinstance(space, spaces.Dict):
        return isinstance(tree, dict) and all(key in tree and fits(tree[key], part) for key, part in space.items())
    if isinstance(space, spaces.Tuple):
        return isinstance(tree, tuple) and len(tree) == len(space) and all(map(fits, tree, space.spaces))
    return space.shape is None or (isinstance(tree, np.ndarray) and tree.shape[1:] == space.shape)


def leaves_with_spaces(tree: Tree, space: Space, path: str = "") -> Iterator[tuple[str, Any, Space]]:
    """Each array of a tree that fits `space`, with its name and its part of the space."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            yield from leaves_with_spaces(tree[key], part, f"{path}.{key}")
    else:
        yield path, tree, space


def reshape_to(tree: Tree, space: Space | None) -> Tree:
    """`tree` in the nesting and the shapes of `space`, wherever it holds the same numbers in another arrangement."""
    if isinstance(space, spaces.Dict) and isinstance(tree, dict):
        return {key: reshape_to(part, space.spaces.get(key)) for key, part in tree.items()}
    if isinstance(space, spaces.Tuple):
        parts = tuple(tree.swapaxes(0, 1)) if isinstance(tree, np.ndarray) and tree.ndim > 1 else tree
        if isinstance(parts, tuple) and len(parts) == len(space):
            return tuple(map(reshape_to, parts, space.spaces))
    elif isinstance(tree, np.ndarray) and space is not None and space.shape is not None:
        one_is_flat = min(tree.ndim - 1, len(space.shape)) <= 1
        if one_is_flat and math.prod(tree.shape[1:]) == math.prod(space.shape):
            return tree.reshape(len(tree), *space.shape)
    return tree


# Inferring spaces


@dataclass
class _ActionRange:
    """The least and greatest value of each entry of one action array, and whether all values are whole numbers."""

    low: np.ndarray
    high: np.ndarray
    is_whole: bool

    @classmethod
    def of(cls, values: np.ndarray) -> "_ActionRange":
        is_whole = values.dtype.kind != "f" or bool((values == np.round(values)).all())
        return cls(np.asarray(values.min(0)), np.asarray(values.max(0)), is_whole)

    def merge(self, other: "_ActionRange") -> "_ActionRange":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return _ActionRange(low, high, self.is_whole and other.is_whole)

    def space(self, entries: Any, units: str, mask_width: int | None) -> Space:
        """The space of the entries at this index."""
        low, high = self.low[entries].astype(np.float64), self.high[entries].astype(np.float64)
        shape = low.shape
        if units == "policy" and self.low.dtype.kind == "f" and (shape or not self.is_whole):
            return spaces.Box(-1, 1, shape, np.float32)
        if not shape and mask_width and self.is_whole and low >= 0 and high < mask_width:
            return spaces.Discrete(mask_width)
        start = np.minimum(low, 0) if units == "policy" else low
        if self.is_whole and (high - start).max() < MAX_CHOICES and np.abs(start).max() < 2**53:
            counts, start = (high - start + 1).astype(np.int64), start.astype(np.int64)
            if shape:
                return spaces.MultiDiscrete(counts, start=start)
            return spaces.Discrete(int(counts), start=int(start))
        return spaces.Box(low.astype(np.float32), high.astype(np.float32), shape, np.float32)


@dataclass
class Ranges:
    """A summary of episodes from which their spaces follow. Summaries of parts of the data can be merged.

    Attributes:
        obs: Arrays with no rows, but with the shapes and dtypes of the observations.
        actions: The least and greatest value of each part of the action.
        mask_width: The width of the action mask, which also counts actions that were never taken.
    """

    obs: Tree
    actions: Tree
    mask_width: int | None = None

    @classmethod
    def of(cls, episodes: Episodes) -> "Ranges":
        """The summary of `episodes`."""
        obs, actions = episodes.columns["obs"], episodes.columns["actions"]
        mask = episodes.columns.get("invalid_action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)
        mask_width = mask.shape[1] if isinstance(mask, np.ndarray) and mask.ndim == 2 else None
        return cls(map_tree(lambda leaf: leaf[:0].copy(), obs), map_tree(_ActionRange.of, actions), mask_width)

    @property
    def _example_action(self) -> Tree:
        return map_tree(lambda part: part.low[None], self.actions)

    def merge(self, other: "Ranges") -> "Ranges":
        """The summary of both."""
        ours, theirs = layout((self.obs, self._example_action)), layout((other.obs, other._example_action))
        if ours != theirs:
            raise DataError(f"Some observations and actions have the shapes {ours}, but others have {theirs}.")
        obs = map_tree(lambda a, b: np.concatenate([a, b]), self.obs, other.obs)  # promotes the dtypes
        actions = map_tree(_ActionRange.merge, self.actions, other.actions)
        return Ranges(obs, actions, self.mask_width or other.mask_width)

    def spaces(
        self, action_units: str = "environment", categories: Mapping[tuple[str, str], Tree] | None = None
    ) -> tuple[Space, Space]:
        """The observation space and the action space. `categories` are as in `Origin`."""
        mask_width = self.mask_width if isinstance(self.actions, _ActionRange) else None

        def category_counts(name: str, tree: Tree) -> Tree:
            labels = (categories or {}).get((name, layout(tree)), map_tree(lambda _: np.full(1, None), tree))
            return map_tree(lambda leaf: np.vectorize(lambda own: len(own or ()))(leaf)[0, ...], labels)

        def observation_space(leaf: np.ndarray, counts: np.ndarray) -> Space:
            if not counts.all() and counts.max() <= 2:  # two categories imply no order, so they can stay numbers
                return _observation_box(leaf)
            return _with_categories(counts, lambda entries: _observation_box(leaf[:, entries]))

        def action_space(values: _ActionRange, counts: np.ndarray) -> Space:
            return _with_categories(counts, lambda entries: values.space(entries, action_units, mask_width))

        obs = map_tree(observation_space, self.obs, category_counts("obs", self.obs))
        actions = map_tree(action_space, self.actions, category_counts("actions", self._example_action))
        return _nested_space(obs), _nested_space(actions)


def _nested_space(tree: Tree) -> Space:
    if isinstance(tree, dict):
        return spaces.Dict({key: _nested_space(part) for key, part in tree.items()})
    return spaces.Tuple(map(_nested_space, tree)) if isinstance(tree, tuple) else tree


def _observation_box(leaf: np.ndarray) -> Space:
    if leaf.dtype == np.uint8 and leaf.ndim > 2:
        return spaces.Box(0, 255, leaf.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, leaf.shape[1:], np.float32)


def _with_categories(counts: np.ndarray, numeric_space: Callable[[Any], Space]) -> Space:
    """The space of entries with these counts of categories. `numeric_space` gives that of entries whose count is 0."""
    if not counts.any():
        return numeric_space(...)
    if counts.all():
        return spaces.MultiDiscrete(counts) if counts.ndim else spaces.Discrete(int(counts))
    runs = np.split(np.arange(len(counts)), np.flatnonzero(counts[1:] + counts[:-1]) + 1)
    return spaces.Tuple(spaces.Discrete(int(counts[run[0]])) if counts[run[0]] else numeric_space(run) for run in runs)


# Inferring the units of continuous actions


class _BoundedEntry(NamedTuple):
    """The recorded values of one entry of an action, and the space's bounds for it."""

    values: np.ndarray
    low: float
    high: float


def infer_action_units(actions: Tree, space: Space | None, origin: Origin, has_distribution: bool = False) -> str:
    """Whether continuous actions are in the `environment`'s units or the `policy`'s, which are about -1 to 1.

    What the files or the user state comes first. Otherwise the values must settle it, or this raises `DataError`.

    Args:
        actions: The recorded actions, or a sample of them.
        space: The action space, or `None` if it is to be inferred from the values.
        origin: Gives the stated units, or the format's usual ones.
        has_distribution: Whether the files hold the distribution from which a policy drew each action.
    """
    usual = origin.action_units
    if origin.states_units or (space is None and (usual == "environment" or has_distribution)):
        return usual
    if space is None:
        continuous = [leaf for _, leaf in leaves(actions) if _may_be_continuous(leaf)]
        columns = [values for leaf in continuous for values in _sample_entries(leaf)]
        if all(np.abs(values).max() <= 1 for values in columns):
            return usual
        units = "environment" if any(map(_too_large_for_a_policy, columns)) else None
    else:
        entries = list(_rescaled_entries(actions, space))
        if not entries:
            return usual
        columns = [entry.values for entry in entries]
        units = _units_within_bounds(entries, usual)
    if units is None:
        for_space = "" if space is None else f" for the space {space!r:.200}"
        raise DataError(
            f"The recorded actions run from {np.min(columns):.4g} to {np.max(columns):.4g}{for_space}, which does not "
            'tell their units. Set action_units="environment" if the environment got these numbers, or '
            'action_units="policy" if -1 and 1 stand for its bounds.'
        )
    return units


def _may_be_continuous(leaf: np.ndarray) -> bool:
    return leaf.dtype.kind == "f" and bool(leaf.ndim > 1 or (leaf != np.round(leaf)).any())


def _sample_entries(leaf: np.ndarray) -> np.ndarray:
    """Evenly spaced rows of an array, as `[entry, row]`."""
    rows = leaf[:: len(leaf) // _MAX_SAMPLED_ROWS + 1]
    return rows.reshape(len(rows), -1).astype(np.float64).T


def _rescaled_entries(actions: Tree, space: Space) -> Iterator[_BoundedEntry]:
    """The entries whose meaning depends on the units: continuous ones with finite bounds other than -1 and 1."""
    actions = reshape_to(actions, space)
    if not fits(actions, space):
        return
    for _, leaf, part in leaves_with_spaces(actions, space):
        if isinstance(part, spaces.Box) and part.low.dtype.kind == "f":
            for values, low, high in zip(_sample_entries(leaf), part.low.flat, part.high.flat, strict=True):
                if np.isfinite([low, high]).all() and (low, high) != (-1, 1) and low < high:
                    yield _BoundedEntry(values, float(low), float(high))


def _units_within_bounds(entries: list[_BoundedEntry], usual: str) -> str | None:
    outside = max(_fraction_outside(*entry) for entry in entries)
    columns = [entry.values for entry in entries]
    if usual == "environment":
        # A log may hold actions from before they were clipped, so some may lie outside. But Stable-Baselines3's
        # buffers hold actions that are scaled to -1 to 1.
        fits_policy_better = outside > max(0.01, *(_fraction_outside(values, -1, 1) for values in columns))
        return None if fits_policy_better or outside > 0.5 or all(map(_looks_squashed, columns)) else usual
    if any(map(_too_large_for_a_policy, columns)):
        return "environment" if outside <= 0.005 else None
    are_unclipped_samples = outside > 0.005 and all(np.median(np.abs(values)) <= 1.25 for values in columns)
    return "policy" if are_unclipped_samples or any(map(_looks_squashed, columns)) else None


def _fraction_outside(values: np.ndarray, low: float, high: float) -> float:
    margin = 0.02 * (high - low)
    return float(((values < low - margin) | (values > high + margin)).mean())


def _too_large_for_a_policy(values: np.ndarray) -> bool:
    """A Gaussian's samples leave -1 to 1 too, but they thin out, whereas an environment's bound is a hard edge."""
    sizes = np.abs(values)
    has_edge = len(sizes) >= _MIN_ROWS_TO_SEE_A_BOUND and np.quantile(sizes, 0.99) > max(1.05, 0.97 * sizes.max())
    return bool(has_edge or np.median(sizes) > 3)


def _looks_squashed(values: np.ndarray) -> bool:
    """Whether the values come up to both -1 and 1 and never pass them, as those of a tanh policy do."""
    low, high = np.quantile(values, [0.01, 0.99])
    return bool(len(values) >= _MIN_ROWS_TO_SEE_A_BOUND and np.abs(values).max() <= 1 and min(-low, high) > 0.97)
