"""Sharing small values between the processes of a distributed run."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def from_all_ranks(value: T) -> list[T]:
    """Every rank's `value`, in rank order. All ranks must call this at the same point, or they deadlock."""
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def summed_over_ranks(counts: Sequence[Tensor]) -> Tensor:
    """The sums of some whole numbers or flags, as a vector, in one exchange."""
    sums = torch.stack([count.long() for count in counts])
    dist.all_reduce(sums)
    return sums


def copy_from_first_rank(tensors: Sequence[Tensor]) -> None:
    """Give tensors of any types the values that they have on rank 0, in one exchange."""
    if not (tensors := [tensor.detach() for tensor in tensors if tensor.numel()]):
        return
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors]
    dist.broadcast(message := torch.cat(parts), 0)
    for tensor, part in zip(tensors, message.split([len(part) for part in parts]), strict=True):
        tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))  # the clone is aligned for its type
