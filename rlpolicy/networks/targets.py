"""Target networks."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

Module = TypeVar("Module", bound=nn.Module)


def target_of(module: Module) -> Module:
    """A copy that no gradient reaches, and that its policy keeps in evaluation mode."""
    target = copy.deepcopy(module).requires_grad_(False).eval()
    target.__dict__["_is_target"] = True
    return target


def follow(target: nn.Module, source: nn.Module, tau: float = 1.0, when: Tensor | None = None) -> None:
    """Move the target's weights a share `tau` of the way to the source's, and copy its buffers; only `when`."""
    weights = zip(target.parameters(), source.parameters(), strict=True)
    pairs = [(old, new if tau == 1 else old + tau * (new - old)) for old, new in weights]
    for old, new in [*pairs, *zip(target.buffers(), source.buffers(), strict=True)]:
        old.copy_(new if when is None else torch.where(when, new, old))
