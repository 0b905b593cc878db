"""Running networks over a replay minibatch, so that one loss serves single steps and sequences alike."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from rlpolicy.batch import CONTEXT, MASK, Batch, following, network_inputs
from rlpolicy.errors import ConfigError
from rlpolicy.policy.model import Networks, warmed_up


def _features(networks: Networks, steps: Mapping[str, Any], burn_in: Batch | None = None) -> Tensor:
    is_team = networks.history.agents > 0
    if is_team:
        steps, burn_in = _agent_rows(steps), burn_in and _agent_rows(burn_in)
    obs, context = network_inputs(warmed_up(networks, steps, burn_in))
    features = networks.features(obs, **context)[0]
    return features.unflatten(-2, (-1, networks.history.agents)) if is_team else features


def _agent_rows(steps: Mapping[str, Any]) -> Batch:
    """The networks' inputs in a team's steps, with a row or a sequence for each agent."""
    rows = Batch({name: steps[name] for name in ("obs", *CONTEXT) if name in steps})
    if "joins" in steps:
        rows["resets"] = steps["joins"] | steps["resets"].unsqueeze(-1)
    axis = steps["agent_ids"].dim() - 1
    return rows.map(lambda column: column.flatten(axis - 1, axis))


def _at_rows(column: Tensor, rows: Tensor) -> Tensor:
    """From `[time, sequence, ...]`, the entries at the times `rows`."""
    places = rows * column.shape[1] + torch.arange(column.shape[1], device=rows.device)
    return column.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, rows.shape)


def next_mask(batch: Batch) -> Tensor | None:
    """The action mask of the step that each row's target bootstraps from."""
    if "ahead" in batch and MASK in batch:
        return _at_rows(batch["ahead"][MASK], batch["new_rows"])
    return batch.get(f"new_{MASK}")


def next_inputs(batch: Batch) -> Batch:
    """What the agents had, and for a team the global state, at the step that each row's target bootstraps from."""
    if "ahead" in batch:
        return batch["ahead"].map(lambda column: _at_rows(column, batch["new_rows"]))
    return Batch({name: batch[f"new_{name}"] for name in batch if f"new_{name}" in batch})


class Unroll:
    """The features that some networks give for a minibatch, with the leading axes of `valid`, or a team's `alive`.

    Single steps are computed when they are asked for. Sequences go through the memory once, from their recorded
    state, through `burn_in`, and on past their end as far as their targets look.
    """

    def __init__(self, networks: Networks, batch: Batch) -> None:
        self._networks, self._batch = networks, batch
        self._ahead = _features(networks, batch["ahead"], batch.get("burn_in")) if "ahead" in batch else None

    def now(self) -> Tensor:
        """The features of each row's own step."""
        if self._ahead is None:
            return _features(self._networks, self._batch)
        return self._ahead[: len(self._batch["valid"])]

    def next(self) -> Tensor:
        """The features of the step that each row's target bootstraps from."""
        if self._ahead is None:
            return _features(self._networks, following(self._batch))
        return _at_rows(self._ahead, self._batch["new_rows"])

    def inner(self, gamma: float) -> tuple[Tensor, Tensor | None, Tensor] | None:
        """The features, masks and discounts of the steps inside each n-step window, along a new first axis.

        Step `k` has the discount `γ ** k`, or 0 past its window's end. One-step windows give `None`.
        """
        batch = self._batch
        if "inner_discounts" in batch:
            steps = Batch({name: batch[f"inner_{name}"] for name in ("obs", MASK, *CONTEXT) if name in batch})
            steps, discounts = steps.map(lambda column: column.transpose(0, 1)), batch["inner_discounts"].T
            features = _features(self._networks, steps.map(lambda column: column.flatten(0, 1)))
            return features.unflatten(0, discounts.shape), steps.get(MASK), discounts
        length, device = len(batch["valid"]), batch["valid"].device
        if self._ahead is None or len(self._ahead) == length + 1:
            return None
        offsets = torch.arange(1, len(self._ahead) - length, device=device).view(-1, 1, 1)
        rows = (offsets + torch.arange(length, device=device).unsqueeze(1)).expand(-1, *batch["valid"].shape)
        mask = _at_rows(batch["ahead"][MASK], rows) if MASK in batch else None
        return (
            _at_rows(self._ahead, rows),
            mask,
            gamma ** offsets.to(batch["rewards"].dtype) * (rows < batch["new_rows"]),
        )


def as_replayed_sequences(sequences: Batch) -> Batch:
    """`[time, sequence]` steps that have `new_` columns, with the `ahead` and `new_rows` that a buffer would give."""
    valid = sequences["valid"]
    if valid.dim() != 2:
        raise ConfigError("The critics' memory needs a batch's steps in the order in which they were played.")
    restarts = torch.cat([sequences["resets"][1:] & valid[1:], torch.zeros_like(valid[:1])])

    def joined(now: Tensor, then: Tensor) -> Tensor:
        flags = restarts.view(*restarts.shape, *[1] * (now.dim() - 2))
        return torch.cat([now[:1], torch.where(flags, now.roll(-1, 0), then)])

    names = [name for name in ("obs", MASK, *CONTEXT) if name in sequences and name != "state_in"]
    ahead = Batch({name: tree_map(joined, sequences[name], sequences[f"new_{name}"]) for name in names})
    ahead.update(state_in=sequences["state_in"], resets=torch.cat([sequences["resets"][:1], restarts]))
    # Where the next episode takes the place of a truncated one's last observation, that step has no target.
    valid = valid & ~(restarts & (sequences["discounts"] > 0))
    return Batch(sequences, ahead=ahead, new_rows=torch.ones_like(valid).cumsum(0), valid=valid)
