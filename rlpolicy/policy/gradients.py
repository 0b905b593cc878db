"""The rule that turns a parameter group's gradients into an update, on every path."""

from collections.abc import Sequence

from torch import Tensor


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What gradients of this norm are multiplied by; the same as `torch.nn.utils.clip_grad_norm_`."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def should_update(active: Tensor, norm: Tensor, rows: Tensor) -> Tensor:
    """Whether a group moves. A zero gradient would still move Adam, and a NaN one would ruin the weights."""
    return active & (norm < float("inf")) & (rows > 0)


def gradient_statistics(names: Sequence[str], norms: Sequence[Tensor], updated: Sequence[Tensor]) -> dict[str, Tensor]:
    """Each group's gradient norm before clipping, and whether it moved. `policy/group` keeps its prefix in front."""
    parts = [name.rpartition("/") for name in names]
    return {
        f"{owner}{slash}{kind}_{group}": value
        for kind, values in (("grad_norm", norms), ("updated", updated))
        for (owner, slash, group), value in zip(parts, values, strict=True)
    }


def is_vital(statistic: str) -> bool:
    """Whether a NaN in this statistic means that an update was lost."""
    name = statistic.rpartition("/")[2]
    return name == "loss" or name.startswith("grad_norm")
