"""A critic's values over a whole rollout."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlpolicy.batch import Batch

# Bounds the memory of one forward pass over a rollout of images.
_ELEMENTS_PER_PASS = 2**23
_ROWS_PER_PASS = 2048


def rollout_values(value: Callable[[Tensor], Tensor], rollout: Batch) -> tuple[Tensor, Tensor]:
    """`V(obs)` and `V(new_obs)`, both `[time, env]`.

    Within an episode `new_obs[t]` is `obs[t + 1]`, so only the ends need a second look from the critic.
    """
    edges = rollout["terminateds"] | rollout["truncateds"]
    edges[-1] = True
    observations = torch.cat([rollout["obs"].flatten(0, 1), rollout["new_obs"][edges]])
    rows = min(max(_ELEMENTS_PER_PASS // observations[0].numel(), 1), _ROWS_PER_PASS)
    outputs = torch.cat([value(chunk) for chunk in observations.split(rows)]).to(rollout["rewards"].dtype)
    values = outputs[: edges.numel()].view_as(edges)
    next_values = values.roll(-1, 0)
    next_values[edges] = outputs[edges.numel() :]
    return values, next_values
