"""The named opponents that validation and tests play."""

import re
from collections.abc import Mapping
from typing import Any

from rlpolicy.checkpoints.describe import describe, digest
from rlpolicy.errors import ConfigError, RLPolicyError
from rlpolicy.evaluation.evaluate import evaluate
from rlpolicy.evaluation.result import Evaluation
from rlpolicy.multiagent.specs import opponent_from
from rlpolicy.policy.policy import Policy

OPPONENT_SCORE = "opponent_score"
"""The share of the games that were won, with a draw as half a win, as a mean over the opponents."""

RATES = ("win_rate", "draw_rate", "loss_rate")

Matches = dict[tuple[str, str], Evaluation]
"""The games of each opponent and learner, by their names."""


def checked_opponents(specs: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The option `eval_opponents`, with names that can be part of a metric's; `None` if there are none."""
    if not isinstance(specs, Mapping | None):
        raise ConfigError(
            f"eval_opponents must give each opponent a name, as in {{random: random, rule: module:function}}, but it "
            f"is {specs!r:.100}."
        )
    named = {str(name): spec for name, spec in (specs or {}).items() if spec is not None}
    for name in named:
        if not re.fullmatch(r"[\w-]+", name) or name in ("agents", "policies"):
            raise ConfigError(
                f"An opponent's name may have letters, digits, _ and - only, and is neither agents nor policies, but "
                f"one is {name!r:.100}."
            )
    return named or None


def load_opponents(specs: Mapping[str, Any]) -> dict[str, Policy]:
    """Import the scripts, and open the checkpoints."""
    return {name: opponent_from(name, spec) for name, spec in specs.items()}


def identities(opponents: Mapping[str, Policy]) -> dict[str, str]:
    """A hash of each opponent, which differs if it is another function, or has other weights."""
    return {
        name: digest([describe(own.scripted_by), own.always_explores, *map(describe, own.parameters())])
        for name, own in opponents.items()
    }


def play_opponents(policy: Policy, opponents: Mapping[str, Policy], **arguments: Any) -> Matches:
    """Each policy that learns plays each opponent from every seat. The `arguments` are those of `evaluate`."""
    matches = {}
    for name, opponent in opponents.items():
        for learner_name, learner in policy.possible_learners().items():
            try:
                matches[name, learner_name] = evaluate(learner, opponent=opponent, every_seat=True, **arguments)
            except RLPolicyError as error:
                raise type(error)(f"Against {name!r} of eval_opponents: {error}") from error
    return matches


def match_metrics(matches: Matches) -> dict[str, float]:
    """The figures that are logged. Where several policies learn, each has its own, and an opponent's are their mean."""
    has_learners = len({learner for _, learner in matches}) > 1
    values: dict[str, list[float]] = {}
    for (name, learner), result in matches.items():
        assert result.rates is not None
        tables = {name: result.rates} | {f"{name}/agents/{seat}": own for seat, own in result.seat_rates.items()}
        if has_learners:
            tables[f"{name}/policies/{learner}"] = result.rates
        own = {f"{prefix}/{rate}": getattr(rates, rate) for prefix, rates in tables.items() for rate in RATES}
        own[f"{name}/distinct_games"] = result.rates.distinct_games
        own[OPPONENT_SCORE] = result.rates.win_rate + result.rates.draw_rate / 2
        for metric, value in own.items():
            values.setdefault(metric, []).append(value)
    return {metric: sum(each) / len(each) for metric, each in values.items()}


def match_metric_names(opponents: Mapping[str, Any], agents: list[Any], learners: list[str]) -> list[str]:
    """The names that `match_metrics` may give."""
    parts = ["", *(f"/agents/{agent}" for agent in agents)]
    if len(learners) > 1:
        parts += [f"/policies/{learner}" for learner in learners]
    rates = [f"{name}{part}/{rate}" for name in opponents for part in parts for rate in RATES]
    return [OPPONENT_SCORE, *rates, *(f"{name}/distinct_games" for name in opponents)]
