"""Evaluating during training."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from lightning.pytorch.utilities.seed import isolate_rng

from rlpolicy.callbacks.checkpoint import LEARNER_RETURN, BestCheckpoint
from rlpolicy.callbacks.periodic import Periodic
from rlpolicy.callbacks.progress import print_notice
from rlpolicy.checkpoints.describe import outline
from rlpolicy.checkpoints.format import KEY
from rlpolicy.checkpoints.outputs import EVALUATIONS, set_aside
from rlpolicy.credentials import hidden
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.training_wrappers import refuse_missing_wrappers
from rlpolicy.envs.wrappers import changing_wrappers
from rlpolicy.errors import ConfigError, RLPolicyError
from rlpolicy.evaluation.evaluate import envs_in_training, evaluate, refuse_training_env, vectorization_like
from rlpolicy.evaluation.result import write_csv
from rlpolicy.evaluation.scenarios import Scenarios, planned
from rlpolicy.ranks import from_all_ranks

SEED = derive_seed(0, Stream.PERIODIC_EVALUATION)
"""The `seed` of these evaluations. The best of many scores is partly luck, so `test` must play other episodes."""

_ADVICE = "Give eval_wrappers, or [] to evaluate in eval_env as it is."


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
        self._planned = planned(scenarios, episodes if scenarios is None else None, SEED)
        self.episodes, self.best = len(self._planned), BestCheckpoint(best_metric, best_mode)
        self._settings: dict[str, Any] = {}
        self._rows: list[dict[str, Any]] = []
        self.reached_target = False

    @property
    def best_return(self) -> float:
        """The mean return of the best evaluation; in a `MultiAgent`, that of the policies that learn."""
        return self.best.mean_return

    @property
    def best_model_path(self) -> str:
        """Its checkpoint, once there is one."""
        return self.best.path

    def _recipe(self, training: EnvFactory | None) -> EnvFactory:
        if self.env is not None and (training is None or self.env not in (training.name, training.source)):
            recipe = EnvFactory(self.env, self.env_kwargs, None)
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
            recipe.wrappers = EnvFactory(recipe.make, None, self.wrappers).wrappers
        else:  # a second RecordVideo would overwrite the videos of training
            recipe.wrappers = [entry for entry in recipe.wrappers if entry[0] is not gym.wrappers.RecordVideo]
        return recipe

    def _refuse_shared_env(self, recipe: EnvFactory, data: Any) -> None:
        """A callable may hand out one environment again and again. With several copies, training has found that."""
        in_training = envs_in_training(data)
        may_repeat = not (isinstance(recipe.source, EnvSpec | type) or recipe.is_envpool)
        if may_repeat and in_training and (self.env is not None or len(in_training) == 1):
            with isolate_rng(include_cuda=False):
                env = recipe.source if recipe.is_instance else recipe.make()
            refuse_training_env([env], data)
            if not recipe.is_instance:
                env.close()

    def _try_out(self, policy: Any, data: Any) -> None:
        """Take one step, or one of each scenario."""
        is_elsewhere = self.env is not None and self.wrappers is None and hasattr(data, "envs")
        needed = data.envs.apply(changing_wrappers)[0] if is_elsewhere else []

        def watch(episode: int, envs: Any) -> None:
            refuse_missing_wrappers(needed, envs.built()[0], advice=_ADVICE)

        trial: dict[str, Any] = self._settings | ({"episodes": 1} if self.scenarios is None else {})
        try:
            evaluate(policy, **trial, max_episode_steps=1, watch=watch)
        except RLPolicyError as error:
            raise type(error)(f"The periodic evaluation cannot run. {error}") from error

    def begin_run(self) -> None:
        """Forget the evaluations of the previous fit, which was another run."""
        self._rows = []
        self.best.begin_run()

    def prepare(self, policy: Any, data: Any) -> None:
        """Settle what to play with this DataModule, and refuse what cannot work, before any training."""
        training, metrics = getattr(data, "recipe", None), getattr(data, "episode_metrics", {})
        recipe, roster = self._recipe(training), data.roster() if hasattr(data, "roster") else None
        self._refuse_shared_env(recipe, data)
        self._settings = {
            "env": recipe,
            "episodes": self.episodes,
            "seed": SEED,
            "scenarios": self.scenarios,
            "vectorization": vectorization_like(getattr(data, "vectorization", None) if self.env is None else None),
        }
        wrappers = [(getattr(wrapper, "__name__", ""), outline(kwargs)) for wrapper, kwargs in recipe.wrappers]
        scenarios = [replace(scenario, options=hidden(scenario.options)) for scenario in self._planned]
        conditions = recipe.name, hidden(outline(recipe.kwargs)), hidden(wrappers), scenarios
        self.best.prepare(policy, [] if roster is None else list(roster.agents), metrics, conditions)
        if any(given is not None for given in (self.env, self.env_kwargs, self.wrappers, self.scenarios)):
            self._try_out(policy, data)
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
        if self.csv and not self._rows:
            table = Path(trainer.log_dir) / "evaluations.csv"
            if trainer.is_global_zero and table.exists():
                trainer.print(f"{table} is moved to {set_aside([table])}.")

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
        metrics |= {LEARNER_RETURN: result.mean_learner_return} if result.policy_returns else {}
        metrics |= result.mean_metrics
        self.publish(trainer, {f"eval/{name}": value for name, value in metrics.items()})
        self.best.consider(trainer, metrics)
        if self.csv:
            self._rows += [{"steps": self._last_steps} | row for row in result.rows()]
            path = Path(trainer.log_dir) / "evaluations.csv"  # every rank takes part in finding the folder
            if trainer.is_global_zero:
                try:
                    write_csv(self._rows, path, EVALUATIONS)
                except RLPolicyError as error:  # a full disk; the next evaluation writes these rows too
                    print_notice(str(error))
        if self.target_return is not None and result.mean_learner_return >= self.target_return:
            trainer.should_stop = self.reached_target = True
