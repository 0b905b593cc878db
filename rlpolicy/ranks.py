"""Sharing small values between the processes of a distributed run, through `torch.distributed`."""

import atexit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rlpolicy.errors import summarize

T = TypeVar("T")

_is_alone = ContextVar("is_alone", default=False)


@contextmanager
def on_this_rank() -> Iterator[None]:
    """Within this, `from_all_ranks` gives only this rank's value, so the other ranks need not take part."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


@contextmanager
def _explaining_failure() -> Iterator[None]:
    """The backend's own message speaks only of sockets."""
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "An exchange between the ranks failed. Usually another rank has ended or hangs, and its own output says "
            f"why. The backend reported: {summarize(error)}"
        ) from error


def close_group_at_exit() -> None:
    """Have gloo's threads end before Python does. One that frees a tensor later aborts the process.

    Lightning does this only for NCCL.
    """
    if dist.is_available() and dist.is_initialized() and dist.get_backend() != "nccl":
        atexit.register(_close_group)


def _close_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def from_all_ranks(value: T) -> list[T]:
    """Every rank's `value`, in rank order. All ranks must call this at the same point, or they deadlock."""
    if not (dist.is_available() and dist.is_initialized()) or _is_alone.get():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    with _explaining_failure():
        dist.all_gather_object(values, value)
    return values


def add_up_over_ranks(vector: Tensor) -> None:
    """Replace a vector, in place, with its sum over the ranks."""
    with _explaining_failure():
        dist.all_reduce(vector)


def summed_over_ranks(counts: Sequence[Tensor]) -> Tensor:
    """The sums over the ranks of some scalar counts or flags, as a vector, in one exchange."""
    sums = torch.stack([count.long() for count in counts])
    add_up_over_ranks(sums)
    return sums


def copy_from_first_rank(tensors: Sequence[Tensor]) -> None:
    """Give tensors of any types the values that they have on rank 0, in one exchange."""
    tensors = [tensor.detach() for tensor in tensors if tensor.numel()]
    if not tensors:
        return
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors]
    message = torch.cat(parts)
    with _explaining_failure():
        dist.broadcast(message, 0)
    for tensor, part in zip(tensors, message.split([len(part) for part in parts]), strict=True):
        tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))  # the clone is aligned for its type
