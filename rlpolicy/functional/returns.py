"""Returns over `[time, ...]` tensors. Nothing crosses an episode's end."""

import torch
from torch import Tensor

from rlpolicy.functional.losses import same_shape


def discounted_scan(values: Tensor, decay: Tensor) -> Tensor:
    """Solve `x[t] = values[t] + decay[t] * x[t + 1]`, with `x = 0` after the last step.

    Each pass doubles the span that every entry has summed, so T steps take log2(T) passes, not T.
    """
    same_shape(values=values, decay=decay)
    total, decay = values.clone(), decay.clone()
    span = 1
    while span < len(total):
        near = decay[:-span]
        total[:-span].add_(near * total[span:])
        near.copy_(near * decay[span:])
        span *= 2
    return total


def lambda_returns(
    rewards: Tensor,
    next_values: Tensor,
    terminateds: Tensor,
    truncateds: Tensor,
    gamma: float,
    lambda_: float,
) -> Tensor:
    """`G[t] = r[t] + γ·(1 − terminated[t])·((1 − λ)·V'[t] + λ·G[t + 1])`.

    `V'` is the value of the step's true next observation. It also stands in for `G[t + 1]` at a
    truncation and at the last step. `G − V` is the generalised advantage estimate.
    """
    same_shape(rewards=rewards, next_values=next_values, terminateds=terminateds, truncateds=truncateds)
    discount = (~terminateds).to(rewards.dtype) * gamma
    trace = (~truncateds).to(rewards.dtype) * lambda_
    trace[-1] = 0
    return discounted_scan(rewards + discount * (1 - trace) * next_values, discount * trace)


def vtrace(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    ratios: Tensor,
    terminateds: Tensor,
    truncateds: Tensor,
    gamma: float,
    lambda_: float,
    rho_clip: float = 1.0,
    c_clip: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace: `v[t] = V[t] + ρ[t]·δ[t] + γ·λ·c[t]·(v[t + 1] − V[t + 1])`, where `δ` is the one-step error.

    `ρ` and `c` are the `ratios` of the target policy's probabilities to those of acting, each under its cap. Episodes
    end as in `lambda_returns`, which `v` equals where all ratios are 1.

    Returns:
        `v`, and the advantages `δ[t] + γ·λ·(v[t + 1] − V[t + 1])`. Each is that of the action that was taken, so it
        has no weight for its own step.
    """
    same_shape(rewards=rewards, values=values, next_values=next_values, ratios=ratios, terminateds=terminateds)
    errors = rewards + (~terminateds).to(rewards.dtype) * gamma * next_values - values
    trace = (~(terminateds | truncateds)).to(rewards.dtype) * (gamma * lambda_)
    trace[-1] = 0
    corrections = discounted_scan(ratios.clamp(max=rho_clip) * errors, trace * ratios.clamp(max=c_clip))
    return values + corrections, errors + trace * corrections.roll(-1, 0)


def n_step_returns(
    rewards: Tensor, terminateds: Tensor, truncateds: Tensor, gamma: float, n: int, rows: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sum up to `n` rewards from each step (of the first `rows`), stopping at an episode's end and at the last step.

    Returns:
        `(sums, discounts, last)`: the target is `sums[t] + discounts[t] * V'[last[t]]`.
    """
    same_shape(rewards=rewards, terminateds=terminateds, truncateds=truncateds)
    steps = len(rewards)
    ends = terminateds | truncateds
    ends[-1] = True
    last = torch.arange(steps, device=rewards.device).view(-1, *[1] * (rewards.dim() - 1)).expand_as(rewards)
    last, sums, discounts = last[:rows], rewards[:rows].clone(), torch.full_like(rewards[:rows], gamma)
    for _ in range(min(n, steps) - 1):
        grows = ~ends.gather(0, last)
        last = last + grows
        sums = torch.where(grows, sums + discounts * rewards.gather(0, last), sums)
        discounts = torch.where(grows, discounts * gamma, discounts)
    return sums, discounts * ~terminateds.gather(0, last), last


def rewards_so_far(rewards: Tensor, ends: Tensor, gamma: float, carry: Tensor) -> tuple[Tensor, Tensor]:
    """`R[t] = r[t] + γ·R[t − 1]` within each episode, starting from `R[−1] = carry`.

    Returns:
        `R`, and the carry for the steps that follow.
    """
    decay = (~ends).to(rewards.dtype) * gamma
    first = rewards[:1] + gamma * carry
    sums = discounted_scan(torch.cat([first, rewards[1:]]).flip(0), decay.roll(1, 0).flip(0)).flip(0)
    return sums, sums[-1] * ~ends[-1]
