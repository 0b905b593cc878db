"""Running a hook on each episode's piece of a rollout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from rlpolicy.batch import Batch, as_batch
from rlpolicy.errors import ConfigError


@dataclass(frozen=True)
class Episode:
    """Which episode a piece belongs to.

    Attributes:
        env_index: Its environment.
        is_done: Whether it ends with this piece; if not, the rollout cut it.
    """

    env_index: int
    is_done: bool


def by_trajectory(rollout: Batch, hook: Callable[[Batch, dict[str, Batch], Episode], Mapping[str, Any]]) -> Batch:
    """`rollout` with what `hook` makes of each run of valid steps within one episode."""
    result, valid = rollout.map(torch.clone), rollout["valid"].T.tolist()
    for env, ends in enumerate((rollout["terminateds"] | rollout["truncateds"]).T.tolist()):
        start = 0
        for t, ended in enumerate(ends):
            if not valid[env][t]:
                start = t + 1
            elif ended or t == len(ends) - 1:
                place, start = (slice(start, t + 1), env), t + 1
                piece = hook(rollout.map(lambda column, place=place: column[place].clone()), {}, Episode(env, ended))  # type: ignore[misc]
                _write(result, place, piece)
    return result


def _write(rollout: Batch, place: tuple[slice, int], piece: Mapping[str, Any]) -> None:
    if not isinstance(piece, Mapping):
        raise ConfigError(f"postprocess_trajectory must return the batch, but it returned {piece!r:.80}.")
    steps, valid = place[0].stop - place[0].start, rollout["valid"]
    for name, column in as_batch(piece).items():
        if any(leaf.shape[:1] != (steps,) for leaf in tree_leaves(column)):
            raise ConfigError(
                f"postprocess_trajectory must keep one row for each of {steps} steps, but {name} has not."
            )
        if name not in rollout:
            rollout[name] = tree_map(lambda x: x.new_zeros(*valid.shape, *x.shape[1:], device=valid.device), column)
        for whole, part in zip(tree_leaves(rollout[name]), tree_leaves(column), strict=True):
            whole[place] = part.to(whole.device)
