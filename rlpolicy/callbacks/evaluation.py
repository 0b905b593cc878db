"""Evaluating during training."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlpolicy.callbacks.best import Best
from rlpolicy.callbacks.periodic import Periodic
from rlpolicy.callbacks.signals import say
from rlpolicy.checkpoints.format import KEY
from rlpolicy.envs.recipe import EnvSource, Recipe
from rlpolicy.errors import ConfigError, RLPolicyError
from rlpolicy.evaluation.evaluate import evaluate, vectorization_like
from rlpolicy.evaluation.scenarios import Scenarios, planned
from rlpolicy.evaluation.tables import write_csv
from rlpolicy.ranks import from_all_ranks


def _changed(kwargs: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested arguments change key by key, as they do in `test`."""
    nested = [key for key in changes if type(changes[key]) is type(kwargs.get(key)) is dict]
    return {**kwargs, **changes} | {key: _changed(kwargs[key], changes[key]) for key in nested}


class PeriodicEvaluation(Periodic):
    """Plays the same episodes every so many steps and at the end, and keeps `checkpoints/best.ckpt`.

    The arguments are the Trainer's, without their `eval_`.
    """

    def __init__(
        self,
        every_steps: int,
        episodes: int,
        target_return: float | None,
        *,
        env: EnvSource | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] | None = None,
        scenarios: Scenarios | None = None,
        csv: bool = False,
        best_metric: str | None = None,
        best_mode: str = "max",
    ) -> None:
        if not isinstance(env_kwargs, Mapping | None):
            raise ConfigError(f"eval_env_kwargs must be a mapping of names to values, but it is {env_kwargs!r}.")
        self.every_steps, self.target_return = every_steps, target_return
        self.env, self.env_kwargs, self.wrappers = env, env_kwargs, wrappers
        self.scenarios, self.csv = scenarios, csv
        self._planned = planned(scenarios, episodes if scenarios is None else None, 0)
        self.episodes, self.best = len(self._planned), Best(best_metric, best_mode)
        self._settings: dict[str, Any] = {}
        self._rows: list[dict[str, Any]] = []
        self.reached_target = False

    @property
    def best_return(self) -> float:
        """The mean return of the best evaluation."""
        return self.best.mean_return

    @property
    def best_model_path(self) -> str:
        """Its checkpoint, once there is one."""
        return self.best.path

    def _recipe(self, training: Recipe | None) -> Recipe:
        if self.env is not None and (training is None or self.env not in (training.name, training.source)):
            recipe = Recipe(self.env, self.env_kwargs, None)
            recipe.wrappers = [] if training is None else training.wrappers
        elif training is None:
            raise ConfigError("eval_every_steps needs an environment to play in, and the data has none. Set eval_env.")
        else:
            recipe = copy.copy(training)
            recipe.kwargs = _changed(training.kwargs, self.env_kwargs or {})
        if training is not None and training.is_instance and recipe.source is training.source:
            raise ConfigError(
                "eval_every_steps needs a second environment. Pass its id or class, not a built one, or set eval_env."
            )
        if self.wrappers is not None:
            recipe.wrappers = Recipe(recipe.make, None, self.wrappers).wrappers
        return recipe

    def prepare(self, policy: Any, data: Any) -> None:
        """Settle what to play with this DataModule, and refuse what cannot work, before any training."""
        training, metrics = getattr(data, "recipe", None), getattr(data, "episode_metrics", {})
        recipe = self._recipe(training)
        self._settings = {
            "env": recipe,
            "episodes": self.episodes,
            "scenarios": self.scenarios,
            "vectorization": vectorization_like(getattr(data, "vectorization", None) if self.env is None else None),
        }
        wrappers = [(getattr(wrapper, "__name__", ""), kwargs) for wrapper, kwargs in recipe.wrappers]
        self.best.prepare(metrics, (recipe.name, recipe.kwargs, wrappers, self._planned))
        if any(given is not None for given in (self.env, self.env_kwargs, self.wrappers, self.scenarios)):
            try:
                trial: dict[str, Any] = self._settings | ({"episodes": 1} if self.scenarios is None else {})
                evaluate(policy, **trial, max_episode_steps=1)
            except RLPolicyError as error:
                raise type(error)(f"The periodic evaluation cannot run. {error}") from error
        self._settings["episode_metrics"] = metrics

    def setup(self, trainer: Any, policy: Any, stage: str) -> None:
        if not self._settings:  # under a plain Lightning Trainer
            policy.meet_data(trainer.datamodule, trainer)
            self.prepare(policy, trainer.datamodule)

    def on_save_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        self.best.save_in(checkpoint)
        if self._rows:
            checkpoint[KEY]["evaluations"] = list(self._rows)

    def on_load_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        self.best.resume_from(checkpoint)
        rows = checkpoint[KEY].get("evaluations")
        is_in_place = Path(trainer.log_dir).resolve() == Path(trainer.ckpt_path).resolve().parent.parent
        if is_in_place and isinstance(rows, list):  # evaluations.csv is written whole each time
            self._rows = [row for row in rows if isinstance(row, dict)]

    def on_train_start(self, trainer: Any, policy: Any) -> None:
        super().on_train_start(trainer, policy)
        self.reached_target = False
        self.best.inherit(trainer)

    def measure(self, trainer: Any, policy: Any) -> None:
        result = from_all_ranks(evaluate(policy, **self._settings) if trainer.is_global_zero else None)[0]
        assert result is not None
        metrics = {
            "return_mean": result.mean_return,
            "return_std": result.std_return,
            "length_mean": result.mean_length,
        }
        metrics |= {f"agents/{name}/return_mean": mean for name, mean in result.mean_agent_returns.items()}
        metrics |= {f"policies/{name}/return_mean": mean for name, mean in result.mean_policy_returns.items()}
        metrics |= result.mean_metrics
        self.publish(trainer, {f"eval/{name}": value for name, value in metrics.items()})
        self.best.consider(trainer, metrics)
        if self.csv:
            self._rows += [{"steps": self._last_steps} | row for row in result.rows()]
            path = Path(trainer.log_dir) / "evaluations.csv"  # every rank takes part in finding the folder
            if trainer.is_global_zero:
                try:
                    write_csv(self._rows, path)
                except RLPolicyError as error:  # a full disk; the next evaluation writes these rows too
                    say(str(error))
        if self.target_return is not None and result.mean_return >= self.target_return:
            trainer.should_stop = self.reached_target = True
