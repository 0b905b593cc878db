"""Measuring a policy during training: by playing episodes, or by off-policy estimates."""

# mypy: disable-error-code=override

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from rlpolicy.arguments import count, flag
from rlpolicy.callbacks.checkpoint import LEARNER_RETURN, BestCheckpoint
from rlpolicy.callbacks.progress import print_notice
from rlpolicy.checkpoints.describe import outline
from rlpolicy.checkpoints.format import KEY
from rlpolicy.checkpoints.outputs import EVALUATIONS, set_aside
from rlpolicy.credentials import hidden
from rlpolicy.data.base import DataModule
from rlpolicy.data.offline.module import OfflineDataModule
from rlpolicy.data.online import OnlineDataModule
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.group import EnvGroup
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.training_wrappers import refuse_missing_wrappers
from rlpolicy.envs.wrappers import changing_wrappers
from rlpolicy.errors import ConfigError, RLPolicyError
from rlpolicy.evaluation.estimation import FIT_UPDATES, checked_methods, estimate_on, whole_episodes
from rlpolicy.evaluation.evaluate import envs_in_training, evaluate, refuse_training_env, vectorization_like
from rlpolicy.evaluation.result import Evaluation, write_csv
from rlpolicy.evaluation.scenarios import Scenarios, planned
from rlpolicy.formats.episodes import Episodes
from rlpolicy.policy.policy import Policy
from rlpolicy.ranks import from_all_ranks

SEED = derive_seed(0, Stream.PERIODIC_EVALUATION)
"""The `seed` of periodic evaluations. The best of many scores is partly luck, so `test` must play other episodes."""


class PeriodicCallback(Callback):
    """Calls `measure` whenever the run's steps pass a multiple of `every_steps`, and at the end."""

    def __init__(self, every_steps: int) -> None:
        self.every_steps = every_steps
        self._measured_at = 0

    def measure(self, trainer: Trainer, policy: Policy) -> None:
        """Take one measurement."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        self._measured_at = policy.counters.steps

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        steps, total_steps = policy.counters.steps, getattr(trainer, "total_steps", None)
        # The last measurement cannot wait for `on_train_end`: a signal skips that, and a finished job is not resumed.
        is_last = (total_steps is not None and steps >= total_steps) or trainer.current_epoch + 1 == trainer.max_epochs
        if is_last or steps // self.every_steps > self._measured_at // self.every_steps:
            self._measured_at = steps
            self.measure(trainer, policy)

    def on_train_end(self, trainer: Trainer, policy: Policy) -> None:
        if policy.counters.steps != self._measured_at:
            self._measured_at = policy.counters.steps
            self.measure(trainer, policy)

    def publish(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Give a measurement to the other callbacks and to the loggers."""
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=self._measured_at)


class PeriodicEvaluation(PeriodicCallback):
    """Plays the same episodes every so many steps and at the end, and keeps `checkpoints/best.ckpt`.

    The arguments are the Trainer's, without their `eval_`.

    Attributes:
        best: Knows the best evaluation so far, and saves its checkpoint.
        reached_target: Whether an evaluation has reached `target_return`, and so stopped the run.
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
        super().__init__(every_steps)
        self.env, self.env_kwargs, self.wrappers = env, env_kwargs, wrappers
        self.scenarios, self.csv, self.target_return = scenarios, csv, target_return
        self._planned = planned(scenarios, episodes if scenarios is None else None, SEED)
        self.episodes = len(self._planned)
        self.best = BestCheckpoint(best_metric, best_mode)
        self.reached_target = False
        self._arguments: dict[str, Any] = {}  # of `evaluate`
        self._rows: list[dict[str, Any]] = []  # of evaluations.csv

    @property
    def best_return(self) -> float:
        """The mean return of the best evaluation; in a `MultiAgent`, that of the policies that learn."""
        return self.best.mean_return

    @property
    def best_model_path(self) -> str:
        """The checkpoint of the best evaluation, once there is one."""
        return self.best.path

    # Before training.

    def begin_run(self) -> None:
        """Forget the evaluations of the previous fit, which was another run."""
        self._rows = []
        self.best.begin_run()

    def prepare(self, policy: Policy, data: LightningDataModule | None) -> None:
        """Decide what to play with this DataModule, and refuse what cannot work."""
        data = data if isinstance(data, DataModule) else None  # a user's own has no environment to offer
        factory = self._env_factory(None if data is None else data.env_factory)
        agent_spaces = None if data is None else data.agent_spaces()
        metrics = {} if data is None else data.episode_metrics
        self._refuse_shared_env(factory, data)
        self._arguments = {
            "env": factory,
            "episodes": self.episodes,
            "seed": SEED,
            "scenarios": self.scenarios,
            "vectorization": vectorization_like(data.vectorization if data is not None and self.env is None else None),
        }
        # best.ckpt stores a hash of these conditions, so their form must not change.
        wrappers = [(getattr(wrapper, "__name__", ""), outline(kwargs)) for wrapper, kwargs in factory.wrappers]
        scenarios = [replace(scenario, options=hidden(scenario.options)) for scenario in self._planned]
        conditions = factory.name, hidden(outline(factory.kwargs)), hidden(wrappers), scenarios
        self.best.prepare(policy, [] if agent_spaces is None else agent_spaces.agents, metrics, conditions)
        if any(given is not None for given in (self.env, self.env_kwargs, self.wrappers, self.scenarios)):
            self._dry_run(policy, data)
        self._arguments["episode_metrics"] = metrics  # a dry run is too short to have them, and would warn

    def setup(self, trainer: Trainer, policy: Policy, stage: str) -> None:
        if not self._arguments:  # under a plain Lightning Trainer, which does not call `prepare`
            data = getattr(trainer, "datamodule", None)
            policy.prepare_for(data, trainer)
            self.prepare(policy, data)

    def _env_factory(self, training: EnvFactory | None) -> EnvFactory:
        if self.env is not None and (training is None or self.env not in (training.name, training.source)):
            factory = EnvFactory(self.env, self.env_kwargs, None)
            factory.wrappers = [] if training is None else training.wrappers
        elif training is None:
            raise ConfigError("eval_every_steps needs an environment to play in, and the data has none. Set eval_env.")
        else:
            factory = copy.copy(training)
            factory.kwargs = _merged(training.kwargs, self.env_kwargs or {})
        if training is not None and training.is_instance and factory.source is training.source:
            raise ConfigError(
                "eval_every_steps needs a second environment. Pass its id or class, not a built one, or set eval_env."
            )
        if self.wrappers is not None:
            factory.wrappers = EnvFactory(factory.make, None, self.wrappers).wrappers
        else:  # a second RecordVideo would overwrite the videos of training
            factory.wrappers = [entry for entry in factory.wrappers if entry[0] is not gym.wrappers.RecordVideo]
        return factory

    def _refuse_shared_env(self, factory: EnvFactory, data: DataModule | None) -> None:
        """A callable may return the same environment every time. If training made several copies, it has checked."""
        in_training = envs_in_training(data)
        may_repeat = not (isinstance(factory.source, EnvSpec | type) or factory.is_envpool)
        if may_repeat and in_training and (self.env is not None or len(in_training) == 1):
            with isolate_rng(include_cuda=False):
                env = factory.source if factory.is_instance else factory.make()
            refuse_training_env([env], data)
            if not factory.is_instance:
                env.close()

    def _dry_run(self, policy: Policy, data: DataModule | None) -> None:
        """Take one step, or one step of each scenario."""
        needed = []  # the wrappers of training that another environment must have too
        if self.env is not None and self.wrappers is None and isinstance(data, OnlineDataModule):
            needed = data.envs.apply(changing_wrappers)[0]

        def check_wrappers(episode: int, envs: EnvGroup) -> None:
            advice = "Give eval_wrappers, or [] to evaluate in eval_env as it is."
            refuse_missing_wrappers(needed, envs.built()[0], advice=advice)

        arguments: dict[str, Any] = self._arguments | {"episodes": 1 if self.scenarios is None else self.episodes}
        try:
            evaluate(policy, **arguments, max_episode_steps=1, watch=check_wrappers)
        except RLPolicyError as error:
            raise type(error)(f"The periodic evaluation cannot run. {error}") from error

    # During training.

    def on_save_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        self.best.save_in(checkpoint)
        if self._rows:
            checkpoint[KEY]["evaluations"] = list(self._rows)

    def on_load_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        self.best.resume_from(checkpoint)
        rows = checkpoint[KEY].get("evaluations")
        is_same_folder = _table_path(trainer).parent.resolve() == Path(str(trainer.ckpt_path)).resolve().parent.parent
        if is_same_folder and isinstance(rows, list):  # the table is written whole each time, so it needs its old rows
            self._rows = [row for row in rows if isinstance(row, dict)]

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        super().on_train_start(trainer, policy)
        self.reached_target = False
        self.best.inherit(trainer)
        if self.csv and not self._rows:
            table = _table_path(trainer)
            if trainer.is_global_zero and table.exists():
                trainer.print(f"{table} is moved to {set_aside([table])}.")

    def measure(self, trainer: Trainer, policy: Policy) -> None:
        result = from_all_ranks(evaluate(policy, **self._arguments) if trainer.is_global_zero else None)[0]
        assert result is not None
        metrics = _metrics_of(result)
        self.publish(trainer, {f"eval/{name}": value for name, value in metrics.items()})
        self.best.consider(trainer, metrics)
        if self.csv:
            self._add_to_table(trainer, result)
        if self.target_return is not None and result.mean_learner_return >= self.target_return:
            trainer.should_stop = self.reached_target = True

    def _add_to_table(self, trainer: Trainer, result: Evaluation) -> None:
        self._rows += [{"steps": self._measured_at} | row for row in result.rows()]
        path = _table_path(trainer)
        if trainer.is_global_zero:
            try:
                write_csv(self._rows, path, EVALUATIONS)
            except RLPolicyError as error:  # as on a full disk; the next evaluation writes these rows too
                print_notice(str(error))


def _table_path(trainer: Trainer) -> Path:
    """Every rank must call this, because Lightning broadcasts `log_dir`."""
    return Path(str(trainer.log_dir)) / "evaluations.csv"


def _metrics_of(result: Evaluation) -> dict[str, float]:
    metrics = {"return_mean": result.mean_return, "return_std": result.std_return, "length_mean": result.mean_length}
    metrics |= {f"agents/{name}/return_mean": mean for name, mean in result.mean_agent_returns.items()}
    metrics |= {f"policies/{name}/return_mean": mean for name, mean in result.mean_policy_returns.items()}
    if result.policy_returns:
        metrics[LEARNER_RETURN] = result.mean_learner_return
    return metrics | result.mean_metrics


def _merged(kwargs: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Nested arguments change key by key, as they do in `test`."""
    nested = [key for key in changes if type(changes[key]) is type(kwargs.get(key)) is dict]
    return {**kwargs, **changes} | {key: _merged(kwargs[key], changes[key]) for key in nested}


class OffPolicyEstimation(PeriodicCallback):
    """Logs estimates of the policy's return under `off_policy_estimation/`, every so many updates and at the end.

    It uses the held-out episodes of an `OfflineDataModule`, or if there are none, the training episodes. Of streamed
    data, it uses as many as the shuffle buffer holds.

    Args:
        every_steps: The updates between estimates.
        methods: The estimators, as for `estimate`. `None` means all that the data allows.
        greedy: Estimate the policy that always takes its most likely action.
        fit_updates: The gradient updates of each fitted Q-function.
    """

    def __init__(
        self,
        every_steps: int,
        methods: Sequence[str] | None = None,
        greedy: bool = False,
        fit_updates: int = FIT_UPDATES,
    ) -> None:
        super().__init__(count("every_steps", every_steps))
        self.methods = checked_methods(methods)
        self.greedy, self.fit_updates = flag("greedy", greedy), count("fit_updates", fit_updates)
        self._printed_notes: set[str] = set()

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        super().on_train_start(trainer, policy)
        data = getattr(trainer, "datamodule", None)
        if not isinstance(data, OfflineDataModule) or data.agent_spaces() is not None:
            raise ConfigError("Estimates during training need an OfflineDataModule with one agent's episodes.")
        blocks = data.source.blocks(data.source.fixed_order, held_out=bool(data.source.held_out))
        self._episodes = next(Episodes.concatenate(block) for block in blocks if any(map(len, block)))
        self._units = data.prelearner.origin.action_units
        # A quick estimate now refuses data without whole episodes, or a method that the data rules out.
        whole, _, _ = whole_episodes(self._episodes)
        estimate_on(policy, whole[:1], self._units, self.methods, greedy=self.greedy, fit_updates=1)

    def measure(self, trainer: Trainer, policy: Policy) -> None:
        # Every rank works out the same numbers, so that callbacks which watch them decide alike.
        result = estimate_on(policy, self._episodes, self._units, self.methods, None, self.greedy, self.fit_updates)
        for note in result.notes:
            if (kind := "".join(filter(str.isalpha, note))) not in self._printed_notes:  # once, whatever its numbers
                self._printed_notes.add(kind)
                trainer.print(f"Off-policy estimation: {note}")
        metrics = {
            f"off_policy_estimation/{method}/{name}": value
            for method, estimate in result.items()
            for name, value in asdict(estimate).items()
            if value is not None
        }
        self.publish(trainer, metrics)
