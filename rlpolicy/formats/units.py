"""Whether continuous actions are in the environment's units or in the policy's, which are about -1 to 1."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import DataError
from rlpolicy.formats.episodes import Origin, Tree, leaves
from rlpolicy.formats.spaces import Space, conformed, fits, paired

_MAX_ROWS, _MIN_ROWS_FOR_AN_EDGE = 100_000, 200


def _sample(leaf: np.ndarray) -> np.ndarray:
    some = leaf[:: len(leaf) // _MAX_ROWS + 1]
    return some.reshape(len(some), -1).astype(np.float64)


def _rescaled(actions: Tree, space: Space) -> Iterator[tuple[np.ndarray, float, float]]:
    """Each entry whose meaning depends on the units: its values, and its bounds."""
    actions = conformed(actions, space)
    for _, leaf, part in paired(actions, space) if fits(actions, space) else ():
        if isinstance(part, spaces.Box) and part.low.dtype.kind == "f":
            for values, low, high in zip(_sample(leaf).T, part.low.flat, part.high.flat, strict=True):
                if np.isfinite([low, high]).all() and (low, high) != (-1, 1) and low < high:
                    yield values, float(low), float(high)


def _too_large(values: np.ndarray) -> bool:
    """Whether no policy drew these. A Gaussian's draws leave [-1, 1] too, but thin out; a bound is a hard edge."""
    sizes = np.abs(values)
    has_edge = len(sizes) >= _MIN_ROWS_FOR_AN_EDGE and np.quantile(sizes, 0.99) > max(1.05, 0.97 * sizes.max())
    return bool(has_edge or np.median(sizes) > 3)


def _squashed(values: np.ndarray) -> bool:
    """Whether they come up to both -1 and 1 and never pass them, as a squashed policy's do."""
    low, high = np.quantile(values, [0.01, 0.99])
    return bool(len(values) >= _MIN_ROWS_FOR_AN_EDGE and np.abs(values).max() <= 1 and min(-low, high) > 0.97)


def _outside(values: np.ndarray, low: float, high: float) -> float:
    margin = 0.02 * (high - low)
    return float(((values < low - margin) | (values > high + margin)).mean())


def _in_space(entries: list[tuple[np.ndarray, float, float]], usual: str) -> str | None:
    outside = max(_outside(*entry) for entry in entries)
    columns = [values for values, _, _ in entries]
    if usual == "environment":  # a log may hold actions from before they were clipped
        fits_policy_better = outside > max(0.01, *(_outside(values, -1, 1) for values in columns))
        # Stable-Baselines3's buffers hold actions that are scaled to -1 to 1.
        return None if fits_policy_better or outside > 0.5 or all(map(_squashed, columns)) else usual
    if any(map(_too_large, columns)):
        return "environment" if outside <= 0.005 else None
    are_draws = outside > 0.005 and all(np.median(np.abs(values)) <= 1.25 for values in columns)
    return "policy" if are_draws or any(map(_squashed, columns)) else None


def infer_action_units(actions: Tree, space: Space | None, origin: Origin, has_distribution: bool = False) -> str:
    """The units that the files or the user state, or that the values and the space leave; else it raises `DataError`.

    Args:
        space: The action space, or `None` if it is to be inferred from the values.
        has_distribution: Whether the files hold the distribution from which a policy drew each action.
    """
    usual = origin.action_units
    if origin.states_units or (space is None and (usual == "environment" or has_distribution)):
        return usual
    if space is None:
        real = [leaf for _, leaf in leaves(actions) if leaf.ndim > 1 or (leaf != np.round(leaf * 1.0)).any()]
        columns = [values for leaf in real if leaf.dtype.kind == "f" for values in _sample(leaf).T]
        within = all(np.abs(values).max() <= 1 for values in columns)
        found = usual if within else "environment" if any(map(_too_large, columns)) else None
    else:
        entries = list(_rescaled(actions, space))
        columns, found = [values for values, _, _ in entries], _in_space(entries, usual) if entries else usual
    if found is None:
        raise DataError(
            f"The recorded actions run from {np.min(columns):.4g} to {np.max(columns):.4g}"
            f"{'' if space is None else f' for the space {space!r:.200}'}, which does not tell their units. Set "
            'action_units="environment" if the environment got these numbers, or action_units="policy" if -1 and 1 '
            "stand for its bounds."
        )
    return found


settled_units = infer_action_units  # MOVED
