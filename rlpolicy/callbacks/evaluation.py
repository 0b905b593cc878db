"""Evaluating during training."""

import math
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.evaluate import evaluate
from rlpolicy.ranks import from_all_ranks


class PeriodicEvaluation(Callback):
    """Plays the same episodes every so many steps and at the end, and keeps `checkpoints/best.ckpt`.

    Attributes:
        best_return: The best mean return of this run.
        best_model_path: Its checkpoint, once there is one.
    """

    def __init__(self, every_steps: int, episodes: int, target_return: float | None) -> None:
        self.every_steps, self.episodes, self.target_return = every_steps, episodes, target_return
        self.best_return, self.best_model_path = -math.inf, ""
        self._last_steps = 0

    def on_train_start(self, trainer: Any, policy: Any) -> None:
        if trainer.datamodule.recipe.is_instance:
            raise ConfigError("eval_every_steps needs a second environment. Pass its id or class, not a built one.")
        self.best_return, self.best_model_path, self._last_steps = -math.inf, "", policy.counters.steps

    def on_train_epoch_end(self, trainer: Trainer, policy: Any) -> None:
        if policy.counters.steps // self.every_steps > self._last_steps // self.every_steps:
            self._evaluate(trainer, policy)

    def on_train_end(self, trainer: Trainer, policy: Any) -> None:
        if policy.counters.steps != self._last_steps:
            self._evaluate(trainer, policy)

    def _evaluate(self, trainer: Any, policy: Any) -> None:
        self._last_steps, data = policy.counters.steps, trainer.datamodule
        vectorization = "native" if data.vectorization == "native" else "sync"
        own = (
            evaluate(
                policy, data.recipe, self.episodes, vectorization=vectorization, episode_metrics=data.episode_metrics
            )
            if trainer.is_global_zero
            else None
        )
        result = from_all_ranks(own)[0]
        assert result is not None
        metrics = {
            "eval/return_mean": result.mean_return,
            "eval/return_std": result.std_return,
            "eval/length_mean": result.mean_length,
        }
        metrics |= {f"eval/agents/{name}/return_mean": mean for name, mean in result.mean_agent_returns.items()}
        metrics |= {f"eval/policies/{name}/return_mean": mean for name, mean in result.mean_policy_returns.items()}
        metrics |= {f"eval/{name}": mean for name, mean in result.mean_metrics.items()}
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=self._last_steps)
        if result.mean_return >= self.best_return:  # on a tie, the policy with more training
            self.best_return = result.mean_return
            if trainer.checkpoint_callbacks:
                self.best_model_path = str(Path(trainer.log_dir) / "checkpoints" / "best.ckpt")
                trainer.save_checkpoint(self.best_model_path, weights_only=False)
        if self.target_return is not None and result.mean_return >= self.target_return:
            trainer.should_stop = True
