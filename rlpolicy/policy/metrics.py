"""The callback that logs a run's metrics, once an iteration."""

import time
from collections import deque
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torchmetrics import Metric

from rlpolicy.envs.episode_metrics import SUCCESS_RATE
from rlpolicy.policy.logs import publish, step_axis
from rlpolicy.policy.statistics import Counters, RolloutStats
from rlpolicy.schedules import Schedule

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy

EPISODE_WINDOW = 100

_SUCCESS = f"episode/{SUCCESS_RATE}"


class RecentEpisodes(Metric):
    """The returns and lengths of the last episodes. It is given every rank's, so it never syncs."""

    full_state_update = True
    episodes: Tensor

    def __init__(self) -> None:
        super().__init__(sync_on_compute=False)
        self.add_state("episodes", torch.zeros(2, 0, dtype=torch.float64), persistent=True)

    def update(self, returns: list[float], lengths: list[int]) -> None:
        new = torch.tensor([returns, lengths], dtype=torch.float64)
        self.episodes = torch.cat([self.episodes, new], 1)[:, -EPISODE_WINDOW:]

    def compute(self) -> dict[str, float]:
        returns, lengths = self.episodes.tolist()
        return {
            "episode/return_mean": sum(returns) / len(returns),
            "episode/return_min": min(returns),
            "episode/return_max": max(returns),
            "episode/length_mean": sum(lengths) / len(lengths),
        }


class MetricsCallback(Callback):
    """Logs against environment steps, to every logger and to `trainer.callback_metrics`.

    `self.log` is not used: a few calls cost more than a whole update, and it rounds large counters.
    """

    def __init__(self) -> None:
        self.recent = RecentEpisodes()
        self._episode_metrics: dict[str, float] = {}
        self._series: dict[str, deque[float]] = {}
        self._silent_episodes = 0
        self._schedules: dict[str, Schedule] = {}
        self._started, self._global_step = 0.0, 0

    def on_train_start(self, trainer: Trainer, policy: "Policy") -> None:  # type: ignore[override]
        self._schedules, self._global_step = policy.logged_schedules(), trainer.global_step

    def on_train_epoch_start(self, trainer: Trainer, policy: "Policy") -> None:  # type: ignore[override]
        step_axis(trainer).begin_iteration(policy.counters.steps)
        self._started = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, policy: "Policy") -> None:  # type: ignore[override]
        seconds = time.perf_counter() - self._started
        updates, self._global_step = trainer.global_step - self._global_step, trainer.global_step
        counters, stats, report = policy.counters, policy.rollout_stats, policy.last_iteration
        assert report is not None
        metrics = {f"train/{name}": value for name, value in report.statistics.items()}
        metrics |= {f"train/{name}": schedule.value for name, schedule in self._schedules.items()}
        if "lr" in self._schedules:
            metrics["train/lr"] = policy.update_rule.rate
        if stats is not None:
            collecting = sum(stats.seconds.values())
            metrics |= self._add_episodes(stats)
            metrics |= {f"time/{name}_seconds": value for name, value in stats.seconds.items()}
            metrics["time/learn_seconds"] = seconds - collecting
            metrics["time/steps_per_second"] = (updates if counters.offline else stats.env_steps) / seconds
            if policy.timeline is not None:
                policy.timeline.add("learn", self._started + collecting, self._started + seconds)
        if not counters.offline:
            metrics |= _step_counters(counters)
        metrics |= report.data_metrics
        metrics |= {"counters/iterations": counters.iterations, "counters/updates": trainer.global_step}
        publish(trainer, metrics)

    def _add_episodes(self, stats: RolloutStats) -> dict[str, float]:
        """Take in the episodes that have ended, and return the metrics of the latest ones."""
        if stats.returns:
            self.recent.update(stats.returns, stats.lengths)
            self._episode_metrics = self.recent.compute()
        self._extend(stats.series | self._outcomes(stats))
        return self._episode_metrics | {tag: sum(last) / len(last) for tag, last in self._series.items()}

    def _outcomes(self, stats: RolloutStats) -> dict[str, list[float]]:
        """Each episode's success. Some environments report only successes, so the episodes before the first failed."""
        reported = stats.series.get(_SUCCESS, [])
        self._silent_episodes += len(stats.returns) - len(reported)
        if not (reported or _SUCCESS in self._series):
            return {}
        failures, self._silent_episodes = min(self._silent_episodes, EPISODE_WINDOW), 0
        return {_SUCCESS: [0.0] * failures + reported}

    def _extend(self, series: dict[str, list[float]]) -> None:
        for tag, values in series.items():
            self._series.setdefault(tag, deque(maxlen=EPISODE_WINDOW)).extend(values)

    def state_dict(self) -> dict[str, Any]:
        series = {tag: list(last) for tag, last in self._series.items()}
        return {"episodes": self.recent.episodes.clone(), "series": series, "silent_episodes": self._silent_episodes}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._extend(state_dict.get("series", {}))
        self._silent_episodes = state_dict.get("silent_episodes", 0)
        if state_dict["episodes"].numel():
            self.recent.update(*state_dict["episodes"].tolist())
            self._episode_metrics = self.recent.compute()


def _step_counters(counters: Counters) -> dict[str, int]:
    return {
        "counters/env_steps_sampled": counters.env_steps,
        "counters/env_steps_trained": counters.env_steps,
        "counters/agent_steps_sampled": counters.agent_steps,
        "counters/agent_steps_trained": counters.agent_steps_trained,
        "counters/episodes": counters.episodes,
    }
