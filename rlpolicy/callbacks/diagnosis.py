"""One line at a run's end, if its episodes show that it has gone wrong."""
# mypy: disable-error-code="override"

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from lightning.pytorch import Callback, Trainer

from rlpolicy.callbacks.progress import print_notice
from rlpolicy.policy.metrics import EPISODE_WINDOW
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.statistics import RolloutStats

_FEWEST_STEPS, _FEWEST_EPISODES = 10_000, 20  # a shorter run is only a trial
_LONG_EPISODE = 2_000
# A peak is the largest of thousands of noisy means, so it must stand out by more standard errors than usual.
_CLEAR_CHANGE = 6


class _Mean(NamedTuple):
    """The mean return of some episodes, and its standard error."""

    value: float
    error: float
    steps: int

    def exceeds(self, other: "_Mean", errors: float) -> bool:
        return self.value - other.value > errors * math.hypot(self.error, other.error)


class RunHistory:
    """What the episodes and the entropy have done during one `fit`.

    Args:
        envs: The environments of all ranks.
        is_fresh: It began with random weights. Otherwise a return that never moves may be the best already.
        continuous_actions: How many numbers of an action are continuous.
    """

    def __init__(self, envs: int, is_fresh: bool, continuous_actions: int) -> None:
        self._envs, self._is_fresh, self._continuous = envs, is_fresh, continuous_actions
        self._steps = self._last_end = self._longest = 0
        self._returns: deque[float] = deque(maxlen=EPISODE_WINDOW)
        self._outcomes: set[float] = set()  # these two stop growing once they show a difference
        self._lengths: set[int] = set()
        self._worst, self._best = math.inf, -math.inf
        self._means: dict[str, _Mean] = {}  # the first, the peak and the last
        self._entropies: list[float] = []  # the first and the last

    def add(self, stats: RolloutStats, total_steps: int, entropy: float | None) -> None:
        """Take in an iteration, after which the policy has `total_steps`."""
        self._steps += stats.env_steps
        if entropy is not None:
            self._entropies = [*self._entropies[:1], entropy]
        if not stats.returns:
            return
        self._last_end, self._longest = self._steps, max(self._longest, *stats.lengths)
        self._returns.extend(stats.returns)
        self._worst, self._best = min(self._worst, *stats.returns), max(self._best, *stats.returns)
        if len(self._outcomes) < 2:  # in a zero-sum game, only the agents' own returns differ
            of_agents = [values for tag, values in stats.series.items() if tag.startswith("agents/")]
            self._outcomes.update(*of_agents or [stats.returns])
        if len(self._lengths) < 2:
            self._lengths.update(stats.lengths)
        if (count := len(self._returns)) >= _FEWEST_EPISODES:
            returns = np.array(self._returns)
            last = _Mean(returns.mean(), returns.std(ddof=1) / math.sqrt(count), total_steps)
            first, peak = self._means.get("first", last), max(self._means.get("peak", last), last)
            self._means = {"first": first, "peak": peak, "last": last}

    def problem(self, more_exploration: str, is_same_task: bool) -> str | None:
        """The first thing that is wrong, with what to try.

        Args:
            more_exploration: The option that makes this algorithm explore more.
            is_same_task: Returns can be compared over time, because no curriculum or opponent has changed the task.
        """
        if self._steps < _FEWEST_STEPS:
            return None
        if (quiet := (self._steps - self._last_end) // self._envs) >= max(_LONG_EPISODE, 10 * self._longest):
            return (
                f"no episode has ended in the last {quiet:,} steps of each environment. Add a time limit: "
                "wrappers=[{TimeLimit: {max_episode_steps: 1000}}]."
            )
        if not self._means:
            return None
        first, peak, last = self._means.values()
        # A sure reward for reaching a goal is no fault, because the discount favours the quicker way.
        if self._is_fresh and len(self._outcomes) == 1 and (last.value <= 0 or len(self._lengths) == 1):
            what = "no reward was ever seen" if last.value == 0 else f"every episode has returned {last.value:,.5g}"
            return f"{what}, so there was nothing to learn from. Try {more_exploration}, or a reward for progress."
        if not is_same_task:
            return None
        has_lost_a_quarter = peak.value - last.value > (peak.value - first.value) / 4
        if has_lost_a_quarter and peak.exceeds(first, _CLEAR_CHANGE) and peak.exceeds(last, _CLEAR_CHANGE):
            return (
                f"the mean return fell from {peak.value:,.5g} at step {peak.steps:,} to {last.value:,.5g}. Try a lower "
                "lr. With eval_every_steps, best.ckpt keeps the peak."
            )
        if len(self._returns) == EPISODE_WINDOW and max(self._returns) == self._worst < self._best:
            return (
                f"an episode once returned {self._best:,.5g}, but the last {EPISODE_WINDOW} have all returned "
                f"{self._worst:,.5g}. Try {more_exploration}, or a reward for progress."
            )
        if self._is_fresh and self._has_lost_entropy() and not last.exceeds(first, 1):
            start, end = self._entropies
            return f"the entropy fell from {start:.2g} to {end:.2g}, and the return has not risen. Raise entropy_coeff."
        return None

    def _has_lost_entropy(self) -> bool:
        """Whether a twentieth of it is left; with continuous actions, a tenth of the standard deviations."""
        if len(self._entropies) < 2:
            return False
        first, last = self._entropies
        return first - last > self._continuous * math.log(10) if self._continuous else last < first / 20


class Diagnosis(Callback):
    """Keeps a `RunHistory` of a run in an environment, and prints its problem at the end."""

    _history: RunHistory | None = None

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        self._history, learners = None, list(policy.possible_learners().values())
        if (envs := getattr(trainer.datamodule, "opened_envs", None)) is not None and learners:  # type: ignore[attr-defined]
            is_fresh = not (policy.counters.steps or any(learner.is_warm_started for learner in learners))
            self._history = RunHistory(envs.count * trainer.world_size, is_fresh, learners[0].action_columns.count(0))

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        if self._history is not None and policy.rollout_stats is not None and policy.last_iteration is not None:
            entropy = policy.last_iteration.statistics.get("entropy") if hasattr(policy, "entropy_coeff") else None
            self._history.add(policy.rollout_stats, policy.counters.steps, entropy)

    def on_train_end(self, trainer: Trainer, policy: Policy) -> None:
        if self._history is None or not trainer.is_global_zero:
            return
        data = trainer.datamodule  # type: ignore[attr-defined]
        has_curriculum = data.arguments["init_args"].get("curriculum") or data.curriculum_changes()
        is_same_task = not has_curriculum and data.agent_spaces() is None
        learner = next(iter(policy.possible_learners().values()))
        if problem := self._history.problem(_more_exploration(learner), is_same_task):
            print_notice(f"This run may have gone wrong: {problem}")


def _more_exploration(policy: Policy) -> str:
    if policy.usual_exploration == "epsilon_greedy":
        return 'exploration={epsilon: [[0, 1], ["50%", 0.1]], repeat: 0.9}'
    if policy.learns_from == "replay":
        return "more warmup_steps, demonstrations"
    if 0 in policy.action_columns:
        return "a higher log_std_init"
    return "a higher entropy_coeff" if hasattr(policy, "entropy_coeff") else "more total_steps"
