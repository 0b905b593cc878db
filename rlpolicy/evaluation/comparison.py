"""A policy beside a baseline, on the same episodes."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlpolicy.arguments import number
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.training_wrappers import time_limits
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.baselines import Player, as_policy
from rlpolicy.evaluation.evaluate import evaluate, training_wrappers, wrappers_for
from rlpolicy.evaluation.result import Evaluation, first_occurrences, write_csv
from rlpolicy.functional.student import t_quantile
from rlpolicy.multiagent.opponents import Opponent
from rlpolicy.policy.policy import Policy


@dataclass(frozen=True)
class Difference:
    """The mean of the policy's figure minus the baseline's, over the episodes in which both have one.

    `episodes` counts them without repeats. `low` and `high` are the ends of the confidence interval, or `None` with a
    single episode.
    """

    mean: float
    low: float | None
    high: float | None
    episodes: int

    @classmethod
    def of(cls, differences: Sequence[float], confidence: float, repeated: Sequence[int] | None = None) -> "Difference":
        """By Student's t. Differences with the same number in `repeated` are one draw, as in a cluster-robust error."""
        mean = float(np.mean(differences))
        draws = np.unique(range(len(differences)) if repeated is None else repeated, return_inverse=True)[1]
        deviations = np.bincount(draws, np.subtract(differences, mean)) / len(differences)
        if (size := len(deviations)) == 1:
            return cls(mean, None, None, size)
        reach = t_quantile(confidence, size - 1) * math.sqrt(np.square(deviations).sum() * size / (size - 1))
        return cls(mean, mean - reach, mean + reach, size)


@dataclass(frozen=True)
class Comparison:
    """Two evaluations on the same seeds.

    Attributes:
        difference: That of the returns, without those of an `opponent` or of policies that do not learn.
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
    env: EnvSource | EnvFactory,
    episodes: int | None = None,
    seed: int = 0,
    *,
    confidence: float = 0.95,
    **options: Any,
) -> Comparison:
    """Evaluate two players on the same episodes. Pairing them takes the episodes' own luck out of the difference.

    Each may be a policy, a function or "random". The `options` are those of `evaluate`, and apply to both.
    Without `wrappers`, a trained policy plays behind those of its training, and so does a baseline beside it.
    """
    confidence = number("confidence", confidence, 0.5, 0.9999)
    players, results = {"Policy": as_policy(policy), "Baseline": as_policy(baseline)}, []
    _share_mask_key(list(players.values()))
    wrappers = options.pop("wrappers", None)
    trained = [player for player in players.values() if training_wrappers(player) is not None]
    infers_wrappers = wrappers is None and not isinstance(env, EnvFactory) and bool(trained)
    if infers_wrappers:
        wrappers = _shared_wrappers(trained, EnvFactory(env, options.get("env_kwargs"), None))  # type: ignore[arg-type]
    for title, player in players.items():
        if options.get("trace") is not None:
            print(f"{title}\n", file=options["trace"])
        options["wrappers"] = None if infers_wrappers and player in trained else wrappers
        results.append(evaluate(player, env, episodes, seed, in_place_of=players["Policy"], **options))
    own, other = results
    pairs, repeated = list(zip(own.played, other.played, strict=True)), first_occurrences(own.played, other.played)
    # In a game, the sum over all agents is often 0 whoever wins.
    differences = [first.return_of(first.own_agents) - second.return_of(first.own_agents) for first, second in pairs]
    metrics = {}
    for name in own.metrics:
        if both := [index for index, (a, b) in enumerate(pairs) if name in a.metrics and name in b.metrics]:
            gaps = [own.played[index].metrics[name] - other.played[index].metrics[name] for index in both]
            metrics[name] = Difference.of(gaps, confidence, [repeated[index] for index in both])
    return Comparison(own, other, confidence, Difference.of(differences, confidence, repeated), metrics, differences)


def _share_mask_key(players: list[Policy]) -> None:
    """A baseline reads the mask that the policy does, or it would be judged on illegal actions."""
    trained = [player for player in players if not isinstance(player, Opponent)]
    keys = {policy.mask_key for player in trained for policy in player.current_learners().values()}
    if len(keys) == 1 and isinstance(key := keys.pop(), str):
        for baseline in (player for player in players if isinstance(player, Opponent)):
            baseline.mask_key = key


def _shared_wrappers(trained: list[Policy], bare: EnvFactory) -> list[dict[str, Any]]:
    """The wrappers for a baseline that has none of its own. A trained policy keeps its own, if that is fair."""
    first, *others = (wrappers_for(player, bare) for player in trained)
    if others and time_limits(first) != time_limits(others[0]):
        raise ConfigError(
            "The two policies were trained with different time limits. Give the wrappers for both, as wrappers= "
            "(--data.wrappers)."
        )
    return first
