"""What the algorithms that learn the values of discrete actions share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rlpolicy.batch import MASK, Batch, following, network_inputs
from rlpolicy.distributions.categorical import masked
from rlpolicy.functional.losses import taken
from rlpolicy.networks.layers import hidden_layers, value_layers
from rlpolicy.networks.q_functions import DuelingHead
from rlpolicy.policy.burn_in import warmed_up


def q_network(in_features: int, sizes: Sequence[int], activation: str, actions: int, dueling: bool) -> nn.Module:
    """From features to one value for each action."""
    if not dueling:
        return value_layers(in_features, sizes, activation, actions)
    head = DuelingHead([in_features, *sizes[:-1]][-1], sizes[-1:], activation, actions)
    return nn.Sequential(*hidden_layers(in_features, sizes[:-1], activation), head)


def q_values_of(network: Any, steps: Mapping[str, Any], burn_in: Batch | None = None) -> Tensor:
    """The Q-values of `steps`. A memory starts from its recorded state, before `burn_in` if there is one."""
    obs, context = network_inputs(warmed_up(network, steps, burn_in))
    return network.actor(network.features(obs, **context)[0])


def values_and_targets(policy: Any, batch: Batch, double_q: bool) -> tuple[Tensor, Tensor]:
    """The policy's Q-values of every action, and from its `target`, what that of the action taken should be."""
    # A sequence runs on past its end, as far as its targets look. Single steps have `new_` columns.
    after, burn_in, rows = batch.get("ahead") or following(batch), batch.get("burn_in"), batch.get("new_rows")
    q_values = q_values_of(policy, batch if rows is None else after, burn_in)
    with torch.no_grad():
        choosing = valuing = q_values_of(policy.target, after, burn_in)
        if double_q:
            choosing = q_values_of(policy, after) if rows is None else q_values
        next_values = taken(valuing, masked(choosing, after.get(MASK)).argmax(-1))
        targets = batch["rewards"] + batch["discounts"] * (next_values if rows is None else next_values.gather(0, rows))
    return q_values[: len(targets)], targets
