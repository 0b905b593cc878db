"""A policy beside a baseline, on the same episodes."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlpolicy.arguments import number
from rlpolicy.envs.recipe import EnvSource, Recipe
from rlpolicy.evaluation.baselines import Player, as_policy
from rlpolicy.evaluation.evaluate import evaluate
from rlpolicy.evaluation.result import Evaluation, Played
from rlpolicy.evaluation.tables import write_csv
from rlpolicy.functional.student import t_quantile


@dataclass(frozen=True)
class Difference:
    """The mean of the policy's figure minus the baseline's, over the `episodes` in which both have one.

    `low` and `high` are the ends of its confidence interval, or `None` with a single episode.
    """

    mean: float
    low: float | None
    high: float | None
    episodes: int

    @classmethod
    def of(cls, differences: Sequence[float], confidence: float) -> "Difference":
        """By Student's t."""
        mean, size = float(np.mean(differences)), len(differences)
        if size == 1:
            return cls(mean, None, None, size)
        reach = t_quantile(confidence, size - 1) * float(np.std(differences, ddof=1)) / math.sqrt(size)
        return cls(mean, mean - reach, mean + reach, size)


@dataclass(frozen=True)
class Comparison:
    """Two evaluations on the same seeds.

    Attributes:
        difference: That of the returns; against an `opponent`, of the two players' own returns.
        metrics: That of each of the `episode_metrics`.
        differences: What `difference` is the mean of, episode by episode.
    """

    policy: Evaluation
    baseline: Evaluation
    confidence: float
    difference: Difference
    metrics: dict[str, Difference]
    differences: list[float]

    def as_dict(self) -> dict[str, Any]:
        """The policy's figures as plain data, and beside them `baseline`, `difference` and `metric_differences`."""
        return self.policy.as_dict() | {
            "baseline": self.baseline.as_dict(),
            "confidence": self.confidence,
            "difference": asdict(self.difference),
            "metric_differences": {name: asdict(difference) for name, difference in self.metrics.items()},
        }

    def rows(self) -> list[dict[str, Any]]:
        """The policy's `rows`, with the baseline's figures and the difference."""
        return [
            row | {f"baseline.{name}": value for name, value in other.figures().items()} | {"difference": difference}
            for row, other, difference in zip(self.policy.rows(), self.baseline.played, self.differences, strict=True)
        ]

    def write_csv(self, path: str | Path) -> None:
        """Write `rows`."""
        write_csv(self.rows(), path)


def compare(
    policy: Player,
    baseline: Player,
    env: EnvSource | Recipe,
    episodes: int | None = None,
    seed: int = 0,
    *,
    confidence: float = 0.95,
    **options: Any,
) -> Comparison:
    """Evaluate two players on the same episodes. Pairing them takes the episodes' own luck out of the difference.

    Each may be a policy, a function or "random". The `options` are those of `evaluate`, and apply to both.
    """
    confidence = number("confidence", confidence, 0.5, 0.9999)
    players, results = {"Policy": as_policy(policy), "Baseline": as_policy(baseline)}, []
    for title, player in players.items():
        if options.get("trace") is not None:
            print(f"{title}\n", file=options["trace"])
        results.append(evaluate(player, env, episodes, seed, in_place_of=players["Policy"], **options))

    def own_return(episode: Played) -> float:  # in a game, the sum over the agents is often 0 whoever wins
        return episode.total if options.get("opponent") is None else episode.policies.get("policy", 0.0)

    own, other = results
    pairs = list(zip(own.played, other.played, strict=True))
    differences = [own_return(first) - own_return(second) for first, second in pairs]
    metrics = {}
    for name in own.metrics:
        if gaps := [a.metrics[name] - b.metrics[name] for a, b in pairs if name in a.metrics and name in b.metrics]:
            metrics[name] = Difference.of(gaps, confidence)
    return Comparison(own, other, confidence, Difference.of(differences, confidence), metrics, differences)
