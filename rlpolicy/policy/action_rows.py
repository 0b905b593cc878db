"""MOVED."""

from typing import Any


def are_possible(policy: Any, flat: Any) -> Any:
    return policy.acting_spec.are_possible(flat)


def as_batch_actions(policy: Any, flat: Any) -> Any:
    return policy.acting_spec.as_batch_actions(flat)
