"""The two hooks that collecting adds to Lightning's callbacks, and what they are given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import lightning.pytorch as pl
import numpy as np
from torch.utils._pytree import tree_map_only

from rlpolicy.batch import Batch
from rlpolicy.errors import ConfigError
from rlpolicy.spaces.agents import listed


@dataclass(frozen=True)
class EpisodeResult:
    """One episode that has ended.

    Attributes:
        env_index: Which of this rank's environments played it.
        total_reward: Its return, beneath any reward wrappers; with several agents, the sum of theirs.
        length: Its steps.
        terminated: False if it was cut off, as by a time limit.
        info: What its last step returned. With several agents, each one's last, by agent.
        agent_returns: With several agents, the return of each that took part.
        policy_returns: For each policy of a `MultiAgent` that played, the mean of its agents' returns.
    """

    env_index: int
    total_reward: float
    length: int
    terminated: bool
    info: dict[Any, Any]
    agent_returns: dict[str, float] = field(default_factory=dict)
    policy_returns: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Rollout:
    """The steps that were just collected, before any postprocessing.

    Attributes:
        batches: `[time, env]` columns on the CPU, by policy name, which is empty for a lone policy. With several
            agents they are `[time, seat]`, and seat `env * len(agents) + i` is the policy's agent `i`.
        agents: Those agents, by policy name. The list is empty in a single-agent environment.
        episodes: Those that ended in these steps, oldest first.
        env_steps: The number of environment steps.
    """

    batches: dict[str, Batch]
    agents: dict[str, list[Any]]
    episodes: list[EpisodeResult]
    env_steps: int

    @property
    def batch(self) -> Batch:
        """The columns, where one policy plays."""
        if len(self.batches) > 1:
            raise ConfigError(f"Several policies play ({listed(self.batches)}), so use rollout.batches[NAME].")
        return next(iter(self.batches.values()))


class Callback(pl.Callback):
    """A Lightning callback with two more hooks, which keep the fast path. Each rank calls them for its own steps."""

    def on_episode_end(self, trainer: pl.Trainer, policy: Any, episode: EpisodeResult) -> None:
        """Called for each episode that has ended in a rollout, oldest first, once that rollout is collected."""

    def on_rollout_end(self, trainer: pl.Trainer, policy: Any, rollout: Rollout) -> None:
        """Called after that, before the policy postprocesses the rollout."""


class Listeners:
    """The hooks that a Trainer's callbacks define, whether or not they derive from `Callback`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._at_episodes, self._at_rollouts = self._defined("on_episode_end"), self._defined("on_rollout_end")

    def _defined(self, name: str) -> list[Callable[..., None]]:
        hooks = [getattr(callback, name) for callback in self._trainer.callbacks if hasattr(callback, name)]
        return [hook for hook in hooks if getattr(hook, "__func__", None) is not getattr(Callback, name)]

    def __bool__(self) -> bool:
        return bool(self._at_episodes or self._at_rollouts)

    def tell(self, rollout: Rollout) -> None:
        """Call the hooks."""
        for episode in rollout.episodes:
            for hook in self._at_episodes:
                hook(self._trainer, self._trainer.lightning_module, episode)
        for hook in self._at_rollouts:
            hook(self._trainer, self._trainer.lightning_module, rollout)


def kept(info: Any) -> Any:
    """An `info` with containers and arrays of its own, because an environment may reuse them at its reset."""
    return {} if info is None else tree_map_only(np.ndarray, np.copy, info)
