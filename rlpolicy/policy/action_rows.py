"""Actions that a policy did not draw itself: a user's, a script's or a recording's, as `[row, column]`."""

from typing import Any

import numpy as np


def are_possible(policy: Any, flat: np.ndarray) -> np.ndarray:
    """For each row, whether its numbers are finite and its categories exist."""
    sizes = np.array(policy.action_columns)
    return (np.isfinite(flat) & ((sizes == 0) | ((flat >= 0) & (flat < sizes) & (flat % 1 == 0)))).all(1)


def as_batch_actions(policy: Any, flat: np.ndarray) -> np.ndarray:
    """The rows as a batch holds them."""
    flat = flat.astype(np.int64) if all(policy.action_columns) else flat
    return flat[:, 0] if policy.action_codec.kind == "category" else flat
