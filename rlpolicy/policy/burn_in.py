"""Bringing a stored memory state up to date."""

from collections.abc import Mapping
from typing import Any

import torch

from rlpolicy.batch import Batch, network_inputs


def warmed_up(network: Any, steps: Mapping[str, Any], burn_in: Batch | None) -> Mapping[str, Any]:
    """`steps`, starting from the state that the network's memory has after `burn_in`, if there is one."""
    if burn_in is None:
        return steps
    with torch.no_grad():
        obs, context = network_inputs(burn_in)
        return {**steps, "state_in": network.features(obs, **context)[1].unsqueeze(0)}
