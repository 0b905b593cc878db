"""What an evaluation found."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


def _means(table: dict[str, list[float]]) -> dict[str, float]:
    return {name: float(np.mean(values)) for name, values in table.items()}


@dataclass(frozen=True)
class Evaluation:
    """The environment's raw returns, episode by episode. With several agents, a return is their sum.

    Attributes:
        capped: How many of the episodes were cut off at `max_episode_steps`.
        agent_returns: Each agent's, in the episodes that it took part in.
        policy_returns: For each named policy, the mean over its agents, in the episodes that it played.
        metrics: The values of the `episode_metrics`, in the episodes that gave them.
        win_rate: With an `opponent`, the share of episodes in which the policy's return was the higher.
    """

    returns: list[float]
    lengths: list[int]
    capped: int
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    policy_returns: dict[str, list[float]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    win_rate: float | None = None

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        """The standard deviation of `returns` (not the error of their mean)."""
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        """The mean of `lengths`."""
        return float(np.mean(self.lengths))

    @property
    def mean_agent_returns(self) -> dict[str, float]:
        """The means of `agent_returns`."""
        return _means(self.agent_returns)

    @property
    def mean_policy_returns(self) -> dict[str, float]:
        """The means of `policy_returns`."""
        return _means(self.policy_returns)

    @property
    def mean_metrics(self) -> dict[str, float]:
        """The means of `metrics`."""
        return _means(self.metrics)

    def as_dict(self) -> dict[str, Any]:
        """Every figure, as plain data. Those that do not apply are left out."""
        always = ("mean_return", "std_return", "mean_length", "capped", "returns", "lengths")
        tables = ("agent_returns", "policy_returns", "metrics")
        others = ("win_rate", *(f"mean_{name}" for name in tables), *tables)
        figures = {"episodes": len(self.returns)} | {name: getattr(self, name) for name in always}
        return figures | {name: value for name in others if (value := getattr(self, name)) not in (None, {})}
