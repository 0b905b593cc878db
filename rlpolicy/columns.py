"""Columns of nested arrays, for code that a runner process imports without torch."""

from collections.abc import Callable
from typing import Any

MASK = "invalid_action_mask"
"""The column of action masks. Despite the name, which is RLlib's and Griddly's, true means allowed."""


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`function` of each leaf of nested dicts and tuples, and of the same leaf of the `others`."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, part, *(other[key] for other in others)) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves(tree: Any) -> list[Any]:
    """The leaves of nested dicts and tuples, in the order that `map_leaves` visits them."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found
