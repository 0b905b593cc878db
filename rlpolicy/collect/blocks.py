"""Acting for a runner's environments in one batch, with results that do not depend on which others it has.

A matrix product rounds a row differently in batches of different sizes. So the run's environments are divided into
blocks, whatever the number of runners. A runner always acts on a whole block, with each of its environments in its
own row, and blank rows for the rest.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from rlpolicy.columns import map_leaves
from rlpolicy.policy.actor import Actor, Step

_MAX_ROWS = 16


def block_size(actor: Actor, num_envs: int, has_agents: bool) -> int:
    """Blank rows cost little in numpy. A large network acts on one environment at a time, and so do several agents."""
    is_small = (actor.backend.outputs or actor.backend.step) is not None and actor.spec.history.frames == 1
    return min(num_envs, _MAX_ROWS) if is_small and not has_agents and not actor.spec.samples_by_itself else 1


def shares_of_blocks(indices: Sequence[int], size: int) -> list[range]:
    """Consecutive environments, cut where one block ends and the next begins."""
    shares = [list(share) for _, share in groupby(indices, lambda index: index // size)]
    return [range(share[0], share[-1] + 1) for share in shares]


class BlockActor:
    """Stands in for an `Actor` of some environments, by running one for their whole block."""

    def __init__(self, actor: Actor, share: range, size: int) -> None:
        self._actor, self._size = actor, size
        self._rows = slice(share.start % size, share.start % size + len(share))
        self._steps: list[Step] = []  # with all the block's rows

    def __getattr__(self, name: str) -> Any:
        return getattr(self._actor, name)

    def _padded(self, tree: Any, blank: Any = 0) -> Any:
        def pad(own: np.ndarray | None) -> np.ndarray | None:
            if own is None or len(own) == self._size:
                return own
            whole = np.empty((self._size, *own.shape[1:]), own.dtype)
            whole.fill(blank)
            whole[self._rows] = own
            return whole

        return map_leaves(pad, tree)

    def _own(self, tree: Any) -> Any:
        return map_leaves(lambda whole: None if whole is None else whole[self._rows], tree)

    def noise(self, shape: tuple[int, int], generators: Sequence[np.random.Generator]) -> np.ndarray:
        """`[time, row]` noise for the whole block, from a generator for each environment."""
        own = np.array([self._actor.noise(shape[:1], generator) for generator in generators])
        return np.ascontiguousarray(self._padded(own).swapaxes(0, 1))

    def act(self, obs: Any, mask: np.ndarray | None, trees: Sequence[Any] | None, noise: np.ndarray) -> Step:
        """As `Actor.act`, with a row of `noise`."""
        if trees is not None:
            trees = [None] * self._rows.start + [*trees] + [None] * (self._size - self._rows.stop)
        self._steps.append(step := self._actor.act(self._padded(obs), self._padded(mask, True), trees, noise))
        return {name: column[self._rows] for name, column in step.items()}

    def observe(self, rewards: np.ndarray, restarted: np.ndarray) -> None:
        """As `Actor.observe`."""
        self._actor.observe(self._padded(rewards), self._padded(restarted))

    def rollout(self, steps: list[Step], **columns: Any) -> dict[str, Any]:
        """As `Actor.rollout`. Scoring rounds by the batch's size too, so it is given the whole block's steps."""
        steps, self._steps = self._steps, []
        rewards = self._padded(columns["rewards"].T).T
        whole = self._actor.rollout(steps, rewards=rewards, valid=np.ones(rewards.shape, bool))
        return {name: column[:, self._rows] for name, column in whole.items()} | columns

    def state_dict(self) -> dict[str, Any]:
        """As `Actor.state_dict`."""
        state = self._actor.state_dict()
        return self._own(state | {"state": state["state"] and tuple(state["state"])})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._actor.load_state_dict(self._padded(state))


def split_episodes(saved: dict[str, Any]) -> list[dict[str, Any]]:
    """What a single-agent collector has saved, with its `metrics`, as an entry for each environment."""
    saved = _rows_first(saved)
    return [
        _rows_first(map_leaves(lambda x, row=row: x[row : row + 1] if isinstance(x, np.ndarray | list) else x, saved))
        for row in range(len(saved["metrics"]))
    ]


def join_episodes(each: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The inverse of `split_episodes`, for any consecutive entries."""

    def join(*values: Any) -> Any:
        if isinstance(values[0], list):
            return [item for own in values for item in own]
        return np.concatenate(values) if isinstance(values[0], np.ndarray) else values[0]

    return _rows_first(map_leaves(join, *map(_rows_first, each)))


def _rows_first(saved: dict[str, Any]) -> dict[str, Any]:
    """Transpose the one array that has a column for each environment, and make tuples of the lists of arrays."""
    parts, state = saved["parts"], saved["parts"]["actor"]["state"]
    actor = parts["actor"] | {"state": state and tuple(state)}
    parts = parts | {"tally": {"unfinished": parts["tally"]["unfinished"].T}, "actor": actor}
    return saved | {"observations": tuple(saved["observations"]), "parts": parts}
