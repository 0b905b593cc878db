"""A policy beside a baseline, on the same episodes."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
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
from rlpolicy.storage import PathOrUrl


@dataclass(frozen=True)
class Difference:
    """The mean of the policy's figure minus the baseline's, over the episodes in which both have one.

    Attributes:
        mean: The mean difference.
        low: The lower end of its confidence interval; `None` with a single episode.
        high: The upper end.
        episodes: The number of episodes, without repeats.
    """

    mean: float
    low: float | None
    high: float | None
    episodes: int

    @classmethod
    def of(cls, differences: Sequence[float], confidence: float, repeated: Sequence[int] | None = None) -> "Difference":
        """With an interval by Student's t.

        Differences with the same number in `repeated` count as one draw, as in a cluster-robust standard error.
        """
        mean = float(np.mean(differences))
        _, draws = np.unique(range(len(differences)) if repeated is None else repeated, return_inverse=True)
        deviations = np.bincount(draws, np.subtract(differences, mean)) / len(differences)
        if (size := len(deviations)) == 1:
            return cls(mean, None, None, size)
        margin = t_quantile(confidence, size - 1) * math.sqrt(np.square(deviations).sum() * size / (size - 1))
        return cls(mean, mean - margin, mean + margin, size)


@dataclass(frozen=True)
class Comparison:
    """Two evaluations on the same seeds.

    Attributes:
        policy: The policy's evaluation.
        baseline: The baseline's evaluation.
        confidence: The confidence of the intervals.
        difference: The difference of the returns, without those of an `opponent` or of policies that do not learn.
        metrics: The difference of each of the `episode_metrics`.
        differences: The difference of the returns in each episode.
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

    def write_csv(self, path: PathOrUrl) -> None:
        """Write `rows` as a CSV file."""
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

    Without `wrappers`, a trained policy plays with those of its training, and so does a baseline beside it.

    Args:
        policy: A policy, "random" or a function, as for `evaluate`.
        baseline: The player to compare it with, of any of those kinds.
        env: The environment, as for `evaluate`.
        episodes: How many each plays. `None` means 10, or one for each scenario.
        seed: The same seed gives the same episodes.
        confidence: The confidence of the intervals.
        options: Any other arguments of `evaluate`. They apply to both players.
    """
    confidence = number("confidence", confidence, 0.5, 0.9999)
    players = as_policy(policy), as_policy(baseline)
    _share_mask_key(players)
    wrappers = options.pop("wrappers", None)
    trained: list[Policy] = []  # the players that keep their own wrappers
    if wrappers is None and not isinstance(env, EnvFactory):
        trained = [player for player in players if training_wrappers(player) is not None]
        if trained:
            wrappers = _baseline_wrappers(trained, EnvFactory(env, options.get("env_kwargs"), None))

    results = []
    for title, player in zip(("Policy", "Baseline"), players, strict=True):
        if options.get("trace") is not None:
            print(f"{title}\n", file=options["trace"])
        own_wrappers = None if player in trained else wrappers
        results.append(evaluate(player, env, episodes, seed, wrappers=own_wrappers, in_place_of=players[0], **options))
    return _paired(results[0], results[1], confidence)


def _paired(policy: Evaluation, baseline: Evaluation, confidence: float) -> Comparison:
    pairs = list(zip(policy.played, baseline.played, strict=True))
    repeated = first_occurrences(policy.played, baseline.played)
    # Only the policy's own agents count, because in a game the sum over all agents is often 0 whoever wins.
    differences = [own.return_of(own.own_agents) - other.return_of(own.own_agents) for own, other in pairs]
    metrics = {}
    for name in policy.metrics:
        gaps = {
            index: own.metrics[name] - other.metrics[name]
            for index, (own, other) in enumerate(pairs)
            if name in own.metrics and name in other.metrics
        }
        if gaps:
            metrics[name] = Difference.of(list(gaps.values()), confidence, [repeated[index] for index in gaps])
    difference = Difference.of(differences, confidence, repeated)
    return Comparison(policy, baseline, confidence, difference, metrics, differences)


def _share_mask_key(players: Sequence[Policy]) -> None:
    """A baseline reads the mask that the policy does, or it would be judged on illegal actions."""
    trained = [player for player in players if not isinstance(player, Opponent)]
    keys = {policy.mask_key for player in trained for policy in player.current_learners().values()}
    if len(keys) == 1 and isinstance(key := keys.pop(), str):
        for baseline in (player for player in players if isinstance(player, Opponent)):
            baseline.mask_key = key


def _baseline_wrappers(trained: list[Policy], unwrapped: EnvFactory) -> list[dict[str, Any]]:
    """The wrappers for a player that has none of its own. Two trained policies must have the same time limit."""
    first, *others = (wrappers_for(player, unwrapped) for player in trained)
    if others and time_limits(first) != time_limits(others[0]):
        raise ConfigError(
            "The two policies were trained with different time limits. Give the wrappers for both, as wrappers= "
            "(--data.wrappers)."
        )
    return first
