"""A network's outputs over a whole rollout."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rlpolicy.batch import CONTEXT, MASK, Batch, network_inputs

# Bounds the memory of one forward pass over a rollout of images.
_ELEMENTS_PER_PASS = 2**23
_ROWS_PER_PASS = 2048
_GPU_FACTOR = 4  # there a pass costs its launches, more than its size


def in_passes(function: Callable[[Batch], Tensor], rows: Batch) -> Tensor:
    """`function` of `[row]` columns, a bounded number of rows at a time."""
    leaves = [rows["obs"]] if isinstance(rows["obs"], Tensor) else tree_leaves(rows["obs"])
    count = len(leaves[0])
    size = min(max(_ELEMENTS_PER_PASS * count // sum(leaf.numel() for leaf in leaves), 1), _ROWS_PER_PASS)
    size *= _GPU_FACTOR if leaves[0].is_cuda else 1
    if count <= size:
        return function(rows)
    return torch.cat([function(rows.map(lambda x, i=i: x[i : i + size])) for i in range(0, count, size)])  # type: ignore[misc]


def with_present_memory(features: Callable[..., Any], rollout: Batch) -> Batch:
    """The rollout with the states that `features` gives now, going on from the first that each row has recorded."""
    inputs = Batch({name: rollout[name] for name in ("obs", *CONTEXT) if name in rollout})
    keeps_recorded = rollout["resets"] | ~rollout["valid"].roll(1, 0)
    before, after, state = [], [], rollout["state_in"][0]
    for time, keeps in enumerate(keeps_recorded):
        obs, context = network_inputs(inputs.map(itemgetter(time)))
        before.append(torch.where(keeps.unsqueeze(1), context["state_in"], state))
        after.append(state := features(obs, **context | {"state_in": before[-1]})[1].to(state.dtype))
    return Batch(rollout, state_in=torch.stack(before), new_state_in=torch.stack(after))


def as_rollout(function: Callable[[Batch], Batch], steps: Mapping[str, Any], dtype: Any) -> Batch:
    """A `function` of `[time, env]` columns, applied to one environment's `[time]` steps with rewards of this type."""
    piece = Batch(steps, rewards=steps["rewards"].to(dtype))
    return function(piece.map(lambda column: column.unsqueeze(1))).map(lambda column: column[:, 0])


def rollout_values(value: Callable[..., Tensor], rollout: Batch) -> tuple[Tensor, Tensor]:
    """`V(obs)` and `V(new_obs)`, both `[time, env]`, each with the memory that the policy had by then."""
    context = [name for name in CONTEXT if name in rollout]
    return now_and_next(lambda b: value(b["obs"], **{name: b[name] for name in context}), rollout, ["obs", *context])


def now_and_next(function: Callable[[Batch], Tensor], rollout: Batch, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """`function` of the `[time, env]` columns in `names`, and of their `new_` twins.

    Within an episode `new_obs[t]` is `obs[t + 1]`, so only the ends need a second look, and what a hook has changed.
    """
    edges = rollout["terminateds"] | rollout["truncateds"]
    edges[-1] = True
    for name in {"obs", "state", MASK}.intersection(names):
        for now, then in zip(tree_leaves(rollout[name]), tree_leaves(rollout[f"new_{name}"]), strict=True):
            if not torch.equal(now[1:], then[:-1]):
                edges[:-1] |= (now[1:] != then[:-1]).reshape(*edges[:-1].shape, -1).any(-1) & rollout["valid"][:-1]

    def join(now: Any, then: Any) -> Any:
        if isinstance(now, Tensor):
            return torch.cat([now.flatten(0, 1), then[edges]])
        return torch.utils._pytree.tree_map(join, now, then)

    rows = Batch({name: join(rollout[name], rollout[f"new_{name}"]) for name in names})
    outputs = in_passes(function, rows).to(rollout["rewards"].dtype)
    values = outputs[: edges.numel()].view_as(edges)
    next_values = values.roll(-1, 0)
    next_values[edges] = outputs[edges.numel() :]
    return values, next_values
