"""Statistics over the valid rows of a batch."""

import torch
from torch import Tensor


def same_shape(**tensors: Tensor) -> None:
    """Refuse tensors that would broadcast: `[B]` against `[B, 1]` gives a wrong loss that looks right."""
    shapes = [tensor.shape for tensor in tensors.values()]
    if shapes[1:] != shapes[:-1]:
        found = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())
        raise ValueError(f"These must have the same shape: {found}.")


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of `values` where `valid` is true; 0 where it never is."""
    same_shape(values=values, valid=valid)
    return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)
