"""Sharing small values between the processes of a distributed run."""

from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def from_all_ranks(value: T) -> list[T]:
    """Every rank's `value`, in rank order. All ranks must call this at the same point, or they deadlock."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
