"""What a policy has done, kept until the metrics callback logs it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor


@dataclass
class Counters:
    """Totals over the policy's whole life, on all ranks.

    Attributes:
        timestep: `env_steps`, and the rows that `compute_actions` has explored on.
        updates_at_sampling: What `updates` was when the policy last explored.
        horizon: The length of the latest run, which is 100% in a schedule; 0 if unknown.
    """

    env_steps: int = 0
    episodes: int = 0
    iterations: int = 0
    updates: int = 0
    timestep: int = 0
    updates_at_sampling: int = 0
    horizon: int = 0


@dataclass
class Experience:
    """A DataModule's account of one iteration on one rank."""

    env_steps: int
    returns: list[float]
    lengths: list[int]
    seconds: dict[str, float] = field(default_factory=dict)


def step_statistics(output: Any) -> dict[str, Tensor]:
    """The numbers in what `training_step` returned, each as a scalar tensor without a gradient."""
    named = output if isinstance(output, Mapping) else {"loss": output}
    statistics = {}
    for name, value in named.items():
        if isinstance(value, Tensor):
            statistics[name] = value.detach().float().mean() if value.dim() else value.detach()
        elif isinstance(value, Real):
            statistics[name] = torch.tensor(float(value))
    return statistics


class Statistics:
    """Weighted means over one iteration. Values stay on their device until `take_means`."""

    def __init__(self) -> None:
        self._entries: list[tuple[Mapping[str, Tensor], Tensor]] = []
        self._reported: dict[str, float] = {}

    def add_updates(self, statistics: Mapping[str, Tensor], rows: Tensor) -> None:
        """Statistics of one update (scalars) or of several (vectors), with their numbers of valid rows."""
        self._entries.append((statistics, rows))

    def report(self, name: str, value: float) -> None:
        """A figure that stands for the whole iteration."""
        self._reported[name] = value

    def take_means(self) -> dict[str, float]:
        """Return the means, and start afresh."""
        by_names = defaultdict(list)
        for statistics, rows in self._entries:
            by_names[tuple(statistics)].append([rows, *(value.to(rows.device) for value in statistics.values())])
        sums: dict[str, float] = defaultdict(float)
        weights: dict[str, float] = defaultdict(float)
        for names, entries in by_names.items():
            table = torch.stack([value for entry in entries for value in entry]).cpu().double().numpy()
            table = table.reshape(len(entries), 1 + len(names), -1)
            totals = (table[:, 1:] * table[:, :1]).sum((0, 2))
            weight = table[:, 0].sum().item()
            for name, total in zip(names, totals.tolist(), strict=True):
                sums[name] += total
                weights[name] += weight
        means = self._reported | {name: sums[name] / weights[name] for name in sums if weights[name]}
        self._entries, self._reported = [], {}
        return means
