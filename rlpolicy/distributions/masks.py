"""Reading the action masks that environments give."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from rlpolicy.errors import ConfigError, EnvError

MASK_KEY = "action_mask"
TREE_KEY = "valid_action_tree"


def checked_mask(rows: Any, columns: Sequence[int], live: np.ndarray | None = None) -> np.ndarray:
    """A boolean `[row, logit]` copy of raw masks, for an action codec's `columns`.

    A row is flat, or has one array for each choice. A row that is not `live` allows everything.
    """
    sizes = [size for size in columns if size]
    if not sizes:
        raise ConfigError("The environment gives an action mask, but its actions are continuous. Remove the mask.")
    *offsets, width = accumulate(sizes, initial=0)
    try:
        if isinstance(rows, tuple):  # a batched Tuple space
            rows = np.concatenate(rows, 1)
        elif live is None and isinstance(rows, list) and isinstance(rows[0], np.ndarray):
            rows = np.array(rows)
        elif not (isinstance(rows, np.ndarray) and rows.dtype != object):
            rows = [np.ones(width) if live is not None and not live[i] else row for i, row in enumerate(rows)]
            rows = [[row[key] for key in sorted(row)] if isinstance(row, dict) else row for row in rows]
            rows = np.array([np.hstack(row) if isinstance(row, tuple | list) else np.ravel(row) for row in rows])
        raw = rows.reshape(len(rows), -1)
        mask = raw.astype(bool)
        sound = raw.shape[1] == width and raw.dtype.kind in "biuf" and not np.count_nonzero(raw != mask)
    except (TypeError, ValueError):
        sound = False
    if not sound:
        raise EnvError(f"an action mask must be {width} zeros and ones, with 1 for legal, but they are {rows!r:.120}")
    if live is not None:
        mask[~live] = True
    possible = np.logical_or.reduceat(mask, offsets, 1)
    if np.count_nonzero(possible) < possible.size:  # quicker than `all`
        row, choice = np.argwhere(~possible)[0]
        part = f" for component {choice}" if len(sizes) > 1 else ""
        raise EnvError(f"the action mask of environment {row} allows nothing{part}, but its episode goes on")
    return mask


def last_mask(raw: Any, columns: Sequence[int]) -> np.ndarray | None:
    """The mask of an episode's last observation, if it has one that allows something, which it need not."""
    try:
        return None if raw is None else checked_mask([raw], columns)[0]
    except EnvError:
        return None
