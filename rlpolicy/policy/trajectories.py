"""Running a hook on each episode's piece of a rollout."""

from collections.abc import Callable, Mapping, Sequence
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
        agent: Whose piece it is, in a multi-agent environment.
    """

    env_index: int
    is_done: bool
    agent: Any = None


Others = dict[Any, Batch]


@dataclass(frozen=True)
class Company:
    """The `[time, seat]` rollouts of every policy in a multi-agent environment, each with its agents."""

    rollouts: Sequence[tuple[Sequence[Any], Batch]]
    own: int

    def around(self, seat: int, t: int, is_done: bool) -> tuple[Others, Episode]:
        """The other agents' pieces of the episode that holds this step of the policy's own rollout."""
        agents, rollout = self.rollouts[self.own]
        (env, index), episode, others = divmod(seat, len(agents)), rollout["eps_id"][t, seat], {}
        for members, steps in self.rollouts:
            for column, agent in enumerate(members, env * len(members)):
                rows = (steps["valid"][:, column] & (steps["eps_id"][:, column] == episode)).nonzero()[:, 0]
                if agent != agents[index] and len(rows):
                    others[agent] = steps.map(lambda x, place=(rows, column): x[place])  # type: ignore[misc]
        return others, Episode(env, is_done, agents[index])


def by_trajectory(
    rollout: Batch, hook: Callable[[Batch, Others, Episode], Mapping[str, Any]], company: Company | None = None
) -> Batch:
    """`rollout` with what `hook` makes of each run of valid steps within one episode."""
    result, valid = rollout.map(torch.clone), rollout["valid"].T.tolist()
    for env, ends in enumerate((rollout["terminateds"] | rollout["truncateds"]).T.tolist()):
        start = 0
        for t, ended in enumerate(ends):
            if not valid[env][t]:
                start = t + 1
            elif ended or t == len(ends) - 1:
                place, start = (slice(start, t + 1), env), t + 1
                context = ({}, Episode(env, ended)) if company is None else company.around(env, t, ended)
                piece = hook(rollout.map(lambda column, place=place: column[place].clone()), *context)  # type: ignore[misc]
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
