"""The two hooks that collecting adds to Lightning's callbacks."""

from collections.abc import Callable

import lightning.pytorch as pl

from rlpolicy.collect.rollout import EpisodeResult, Rollout
from rlpolicy.errors import ConfigError
from rlpolicy.policy.policy import Policy


class Callback(pl.Callback):
    """A Lightning callback with two more hooks, which keep the fast path. Each rank calls them for its own steps."""

    def on_episode_end(self, trainer: pl.Trainer, policy: Policy, episode: EpisodeResult) -> None:
        """Called for each episode that has ended in a rollout, oldest first, once that rollout is collected."""

    def on_rollout_end(self, trainer: pl.Trainer, policy: Policy, rollout: Rollout) -> None:
        """Called after `on_episode_end`, and before the policy postprocesses the rollout."""


class CallbackHooks:
    """The hooks that a Trainer's callbacks define, whether or not they derive from `Callback`. False if none do."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._episode_hooks = self._defined("on_episode_end")
        self._rollout_hooks = self._defined("on_rollout_end")

    def _defined(self, name: str) -> list[Callable[..., None]]:
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        hooks = [getattr(callback, name) for callback in callbacks if hasattr(callback, name)]
        return [hook for hook in hooks if getattr(hook, "__func__", None) is not getattr(Callback, name)]

    def __bool__(self) -> bool:
        return bool(self._episode_hooks or self._rollout_hooks)

    def call(self, rollout: Rollout) -> None:
        """Call the hooks for each of the rollout's episodes, and then for the rollout."""
        if self._episode_hooks and len(rollout.episodes) != len(rollout.stats.returns):
            raise ConfigError(
                "A callback has on_episode_end, but the collector does not report its episodes. "
                "Have it fill Rollout.episodes when options.report_episodes is set."
            )
        policy = self._trainer.lightning_module
        for episode in rollout.episodes:
            for hook in self._episode_hooks:
                hook(self._trainer, policy, episode)
        for hook in self._rollout_hooks:
            hook(self._trainer, policy, rollout)
