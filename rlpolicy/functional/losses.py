"""Per-row loss terms, and `masked_mean`, which reduces them over the valid rows."""

import math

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


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: Tensor | float) -> Tensor:
    """PPO's objective, to maximise: `min(ρ·A, clamp(ρ, 1 − ε, 1 + ε)·A)`."""
    same_shape(ratio=ratio, advantages=advantages)
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)  # type: ignore[arg-type]


def value_error(values: Tensor, old_values: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    """`(V − G)²`; with `clip`, the larger of that and the error of `V` held within `clip` of `V_old`."""
    same_shape(values=values, old_values=old_values, targets=targets)
    error = (values - targets).square()
    if clip is None:
        return error
    held = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum(error, (held - targets).square())


def huber(errors: Tensor, delta: float | None) -> Tensor:
    """`e² / 2` up to `|e| = delta`, and linear from there; with no `delta`, everywhere."""
    sizes = errors.abs()
    inner = sizes if delta is None else sizes.clamp(max=delta)
    return inner * (sizes - inner / 2)


def quantile_huber(quantiles: Tensor, targets: Tensor, delta: float = 1.0) -> Tensor:
    """The mean of `|τ − [e < 0]|·huber(e) / delta`, over every pair's `e = target − quantile`.

    Args:
        quantiles: `[N, ...]` estimates, of the levels `τ = (i + ½) / N`. Only they get a gradient.
        targets: `[M, ...]` samples of the return.
    """
    same_shape(quantiles=quantiles[0], targets=targets[0])
    size = len(quantiles)
    levels = (torch.arange(size, dtype=targets.dtype, device=targets.device) + 0.5) / size
    levels = levels.view(size, *[1] * (quantiles.dim() - 1))
    # The pairs are many, so their slopes are summed here, and autograd never goes through them.
    with torch.no_grad():
        errors = targets.contiguous().unsqueeze(1) - quantiles.contiguous()
        inner = errors.clamp(-delta, delta)
        slopes = inner / 2 + (levels - 0.5) * inner.abs()
        losses = (slopes * (errors - inner / 2)).sum(0)
        pulls = slopes.sum(0)
    return (losses - pulls * (quantiles - quantiles.detach())).sum(0) / (size * len(targets) * delta)


def expectile_error(errors: Tensor, expectile: float) -> Tensor:
    """`|τ − [e < 0]|·e²` for `e = target − prediction`. It is least where the prediction is the τ-expectile."""
    return torch.where(errors < 0, 1 - expectile, expectile) * errors.square()


def advantage_weights(advantages: Tensor, beta: float, limit: float) -> Tensor:
    """`min(exp(β·A), limit)`."""
    return (beta * advantages).clamp(max=math.log(limit)).exp()


def gather_actions(values: Tensor, actions: Tensor) -> Tensor:
    """From `[..., action]` values, that of each row's action."""
    same_shape(rows=values[..., 0], actions=actions)
    return values.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


def counterfactual_advantage(q_values: Tensor, probabilities: Tensor, actions: Tensor) -> Tensor:
    """`Q(u) − Σ π(a)·Q(a)`, over the last axis, which holds one agent's own actions."""
    same_shape(q_values=q_values, probabilities=probabilities)
    return gather_actions(q_values, actions) - (probabilities * q_values).sum(-1)


def gaussian_kl(old_mean: Tensor, old_log_std: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """The exact `KL(old ‖ new)` of two diagonal normal distributions, whose dimensions are the last axis."""
    log_ratio, shift = 2 * (old_log_std - log_std), (old_mean - mean) / log_std.exp()
    return (log_ratio.expm1() - log_ratio + shift * shift).sum(-1) / 2


def sampled_kl(log_ratio: Tensor) -> Tensor:
    """`ρ − 1 − log ρ`: never negative, and its mean under the old policy is KL(old ‖ new)."""
    return log_ratio.expm1() - log_ratio
