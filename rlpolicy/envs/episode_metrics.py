"""The numbers in `info` or in an observation that a user wants logged for each episode."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rlpolicy.arguments import choice
from rlpolicy.distributions.masks import value_at
from rlpolicy.errors import ConfigError, EnvError, did_you_mean

MetricNames = Sequence[str] | Mapping[str, str]
"""Keys whose last value in an episode counts, or keys with `last`, `sum` or `mean`. `a.b` reaches inside."""

SUCCESS_KEYS = ("is_success", "success")
"""Where an episode's last info may say whether it has succeeded. These are followed without being named."""

SUCCESS_RATE = "success_rate"

_BUILT_IN = ("return_mean", "return_min", "return_max", "length_mean")


def reductions(names: MetricNames | None) -> dict[str, str]:
    """Each key with its checked reduction."""
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, list | tuple | Mapping | None) or not all(isinstance(key, str) for key in names or ()):
        raise ConfigError(f"episode_metrics must be like [battle_won] or {{cost: sum}}, but it is {names!r}.")
    table = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names or (), "last")
    if clash := [key for key in table if key in _BUILT_IN]:
        raise ConfigError(f"episode/{clash[0]} is one of rlpolicy's own metrics. Rename that key in the environment.")
    return {key: choice(f"episode_metrics.{key}", how, ("last", "sum", "mean")) for key, how in table.items()}


def _names(source: Any, depth: int = 4) -> list[str]:
    """The keys that `value_at` would find, down to a few levels."""
    inner = source.items() if isinstance(source, Mapping) and depth else ()
    return [name for key, part in inner for name in (str(key), *(f"{key}.{n}" for n in _names(part, depth - 1)))]


class EpisodeMetrics:
    """Follows the named keys through the episodes of several environments."""

    def __init__(self, names: MetricNames | None, num_envs: int) -> None:
        self.reductions = reductions(names)
        self._running: list[dict[str, list[float]]] = [{} for _ in range(num_envs)]
        self._finished: dict[str, list[float]] = defaultdict(list)
        self._latest: list[dict[str, float]] = [{} for _ in range(num_envs)]
        self._reports: list[Sequence[Any]] = []
        self._unseen = set(self.reductions)
        self._outcomes: dict[int, list[float]] = {}
        self.reports_success = False

    def note(self, env: int, reports: Iterable[Sequence[Any]]) -> None:
        """Read one step. Each agent's report lists the dicts to look in; the mean over the agents is taken."""
        self._reports = list(reports)
        for key in self.reductions:
            found = []
            for sources in self._reports:
                values = (value_at(source, key) for source in sources)
                if (value := next((value for value in values if value is not None), None)) is not None:
                    found.append(_as_number(key, value))
            if found:
                self._unseen.discard(key)
                last, (_, total, steps) = sum(found) / len(found), self._running[env].get(key, (0, 0, 0))
                self._running[env][key] = [last, total + last, steps + 1]

    def note_last(self, env: int, *infos: Any) -> None:
        """Read whether an agent whose episode has ended has succeeded. The first info that says so counts."""
        outcome = _success_in(infos)
        self.reports_success |= outcome is not None
        self._outcomes.setdefault(env, []).append(outcome or 0.0)

    def end(self, env: int) -> None:
        """The environment's episode is over. One that never gave a key is left out of that key's figures.

        Success is the exception: once an episode has reported it, one that is silent has failed.
        """
        outcomes = self._outcomes.pop(env, [0.0])
        if self.reports_success and SUCCESS_RATE not in self.reductions:
            self._latest[env][SUCCESS_RATE] = rate = sum(outcomes) / len(outcomes)
            self._finished[SUCCESS_RATE].append(rate)
        for key, (last, total, steps) in self._running[env].items():
            value = {"last": last, "sum": total, "mean": total / steps}[self.reductions[key]]
            self._finished[key].append(value)
            self._latest[env][key] = value
        self._running[env] = {}
        while self._unseen:
            key = self._unseen.pop()
            known = {name for report in self._reports for source in report for name in _names(source)}
            warnings.warn(
                f"episode_metrics names {key!r}, but the first episode had it in no info or observation."
                f"{did_you_mean(key, known)} It is logged if it turns up.",
                stacklevel=1,
            )

    def forget(self, env: int) -> None:
        """The environment's episode was lost, and does not count."""
        self._outcomes.pop(env, None)
        self._running[env] = {}

    def take(self) -> dict[str, list[float]]:
        """Each key's values in the episodes that have ended since the last call."""
        finished, self._finished = dict(self._finished), defaultdict(list)
        return finished

    def take_latest(self) -> list[dict[str, float]]:
        """Each environment's values in the episode that it has ended since the last call, if any."""
        latest, self._latest = self._latest, [{} for _ in self._latest]
        return latest

    def state_dict(self) -> list[dict[str, list[float]]]:
        """For each environment's unfinished episode, each key's last value, sum and number of steps."""
        return self._running

    def load_state_dict(self, state: list[dict[str, list[float]]]) -> None:
        """The inverse of `state_dict`. Keys that are no longer followed are dropped."""
        self._running = [{key: sums for key, sums in own.items() if key in self.reductions} for own in state]


def _success_in(infos: Iterable[Any]) -> float | None:
    """True, false or a share, under one of `SUCCESS_KEYS`. Anything else there is the environment's own business."""
    for info in infos:
        for key in SUCCESS_KEYS:
            if isinstance(info, Mapping) and key in info:
                with suppress(EnvError):
                    if 0 <= (share := _as_number(key, info[key])) <= 1:
                        return share
    return None


def _as_number(key: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(np.asarray(value).item())
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise EnvError(f"{key!r}, which episode_metrics names, must be one finite number, but it is {value!r:.80}")
    return number
