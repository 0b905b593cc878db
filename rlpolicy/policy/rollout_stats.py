"""The counts and returns of what was collected."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class RolloutStats:
    """What one rank has collected in an iteration.

    Attributes:
        agent_steps: With `agent_steps_trained`; `None` where each environment step is one agent's.
        series: More values of the episodes that ended, by the tag under which their mean is logged.
        games: For each episode against a past version: its policy's name, its number, and the learners' `game_points`.
    """

    env_steps: int
    returns: list[float]
    lengths: list[int]
    seconds: dict[str, float] = field(default_factory=dict)
    agent_steps: int | None = None
    agent_steps_trained: int | None = None
    series: dict[str, list[float]] = field(default_factory=dict)
    games: list[tuple[str, int, float]] = field(default_factory=list)

    def add_metrics(self, metrics: Mapping[str, list[float]]) -> None:
        """Take the values of the user's `episode_metrics`."""
        self.series |= {f"episode/{name}": values for name, values in metrics.items()}

    def add_agent_returns(self, episodes: Iterable[Any]) -> None:
        """Take each agent's and each policy's return in these `EpisodeResult`s."""
        for episode in episodes:
            for kind, returns in (("agents", episode.agent_returns), ("policies", episode.policy_returns)):
                for name, value in returns.items():
                    self.series.setdefault(f"{kind}/{name}/return_mean", []).append(value)

    def add(self, other: "RolloutStats") -> None:
        """Take in the steps and episodes of another rank, or of a later rollout."""
        self.env_steps += other.env_steps
        self.agent_steps = (self.agent_steps or 0) + (
            other.env_steps if other.agent_steps is None else other.agent_steps
        )
        trained = other.env_steps if other.agent_steps_trained is None else other.agent_steps_trained
        self.agent_steps_trained = (self.agent_steps_trained or 0) + trained
        self.returns += other.returns
        self.lengths += other.lengths
        self.games += other.games
        for tag, values in other.series.items():
            self.series.setdefault(tag, []).extend(values)
