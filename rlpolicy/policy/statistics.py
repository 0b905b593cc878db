"""What a policy has done, kept until the metrics callback logs it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlpolicy.policy.rollout_stats import RolloutStats as RolloutStats
from rlpolicy.ranks import from_all_ranks


@dataclass
class Counters:
    """Totals over the policy's whole life, on all ranks.

    Attributes:
        timestep: `env_steps`, and the rows that `compute_actions` has explored on.
        updates_at_sampling: What `updates` was when the policy last explored.
        horizon: The length of the latest run, which is 100% in a schedule; 0 if unknown.
        agent_steps_trained: The `agent_steps` of the policies that were learning.
        offline_updates: The `updates` that were made on recorded data.
        offline: Whether the latest run was on recorded data.
        outcomes: While DQN searched for some, the steps that terminated an episode or did not pay `first_reward`.
    """

    env_steps: int = 0
    episodes: int = 0
    iterations: int = 0
    updates: int = 0
    timestep: int = 0
    updates_at_sampling: int = 0
    horizon: int = 0
    agent_steps: int = 0
    agent_steps_trained: int = 0
    offline_updates: int = 0
    offline: bool = False
    outcomes: int = 0
    first_reward: float | None = None

    @property
    def steps(self) -> int:
        """What `total_steps`, schedules and curves count: environment steps, or on recorded data, updates."""
        return self.offline_updates if self.offline else self.env_steps

    def add(self, stats: RolloutStats) -> None:
        """Count the steps and episodes that `RolloutStats.add` has summed."""
        self.env_steps += stats.env_steps
        self.timestep += stats.env_steps
        self.agent_steps += stats.agent_steps or 0
        self.agent_steps_trained += stats.agent_steps_trained or 0
        self.episodes += len(stats.returns)


class IterationReport(NamedTuple):
    """What the end of an iteration gives to be logged: the loss's mean statistics, and the DataModule's metrics."""

    statistics: dict[str, float]
    data_metrics: dict[str, float]


def is_vital(statistic: str) -> bool:
    """Whether a NaN in this statistic means that an update was lost."""
    name = statistic.rpartition("/")[2]
    return name == "loss" or name.startswith("grad_norm")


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
    """Weighted means over one iteration. Values stay on their device until `take_means`.

    With `by_policy`, a statistic named `policy/name` is weighted by `policy/rows`, which is not reported itself.
    """

    def __init__(self, by_policy: bool = False) -> None:
        self.by_policy = by_policy
        self._entries: list[tuple[Mapping[str, Tensor], Tensor]] = []
        self._reported: dict[str, float] = {}

    def add_updates(self, statistics: Mapping[str, Tensor], rows: Tensor) -> None:
        """Statistics of one update (scalars) or of several (vectors), with their numbers of valid rows."""
        self._entries.append((statistics, rows))

    def report(self, name: str, value: float) -> None:
        """A figure that stands for the whole iteration."""
        self._reported[name] = value

    def take_means(self, of_all_ranks: bool = False) -> dict[str, float]:
        """Return the means, and start afresh. Over ranks too, each valid row counts the same."""
        own = {name: (value, 1.0) for name, value in self._reported.items()} | self._totals()
        self._entries, self._reported = [], {}
        by_name = defaultdict(list)
        for rank in from_all_ranks(own) if of_all_ranks else [own]:
            for name, pair in rank.items():
                by_name[name].append(pair)
        return {name: sum(x for x, _ in pairs) / sum(rows for _, rows in pairs) for name, pairs in by_name.items()}

    def _totals(self) -> dict[str, tuple[float, float]]:
        """Each statistic's weighted sum, and its weight."""
        by_names = defaultdict(list)
        for statistics, rows in self._entries:
            line = [rows, *(x if x.device == rows.device else x.to(rows.device) for x in statistics.values())]
            by_names[tuple(statistics), rows.shape].append(line)
        sums: dict[str, float] = defaultdict(float)
        weights: dict[str, float] = defaultdict(float)
        for (names, _), entries in by_names.items():
            table = torch.stack([value for entry in entries for value in entry]).cpu().double().numpy()
            table = table.reshape(len(entries), 1 + len(names), -1)
            places = {name: place for place, name in enumerate(names, 1)}
            counts = table[:, [places.get(f"{name.partition('/')[0]}/rows", 0) * self.by_policy for name in names]]
            totals = (table[:, 1:] * counts).sum((0, 2))
            for name, total, weight in zip(names, totals.tolist(), counts.sum((0, 2)).tolist(), strict=True):
                if not (self.by_policy and name.partition("/")[2] == "rows"):
                    sums[name] += total
                    weights[name] += weight
        return {name: (sums[name], weights[name]) for name in sums if weights[name]}
