"""What an evaluation found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlpolicy.evaluation.scenarios import Scenario
from rlpolicy.evaluation.tables import flattened, write_csv


@dataclass(frozen=True)
class Played:
    """One episode. `metrics` has those that it gave; `agents` and `policies` have returns, if there are several."""

    scenario: Scenario
    total: float
    length: int
    capped: bool
    metrics: dict[str, float]
    agents: dict[str, float] = field(default_factory=dict)
    policies: dict[str, float] = field(default_factory=dict)

    def conditions(self) -> dict[str, Any]:
        """The cells of a table's row that say which episode it is."""
        name = {} if self.scenario.name is None else {"name": self.scenario.name}
        return name | {"seed": self.scenario.seed} | flattened({"options": self.scenario.options or {}})

    def figures(self) -> dict[str, Any]:
        """The cells that say how it went."""
        tables = {"metrics": self.metrics, "agents": self.agents, "policies": self.policies}
        return {"return": self.total, "length": self.length, "capped": self.capped} | flattened(tables)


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
        played: Each episode, with its seed and its own figures.
    """

    returns: list[float]
    lengths: list[int]
    capped: int
    agent_returns: dict[str, list[float]] = field(default_factory=dict)
    policy_returns: dict[str, list[float]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    win_rate: float | None = None
    played: list[Played] = field(default_factory=list, repr=False)

    @classmethod
    def of(cls, played: list[Played], win_rate: float | None = None) -> "Evaluation":
        """The figures of these episodes."""
        tables: list[dict[str, list[float]]] = [{}, {}, {}]
        for episode in played:
            for table, values in zip(tables, (episode.agents, episode.policies, episode.metrics), strict=True):
                for name, value in values.items():
                    table.setdefault(name, []).append(value)
        returns, lengths = [episode.total for episode in played], [episode.length for episode in played]
        capped, (agents, policies, metrics) = sum(episode.capped for episode in played), tables
        return cls(returns, lengths, capped, agents, policies, metrics, win_rate, played)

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
        figures["seeds"] = [episode.scenario.seed for episode in self.played]
        return figures | {name: value for name in others if (value := getattr(self, name)) not in (None, {})}

    def rows(self) -> list[dict[str, Any]]:
        """A table with one episode a row, as `pandas.DataFrame` takes it."""
        return [{"episode": number} | e.conditions() | e.figures() for number, e in enumerate(self.played, 1)]

    def write_csv(self, path: str | Path) -> None:
        """Write `rows`."""
        write_csv(self.rows(), path)
