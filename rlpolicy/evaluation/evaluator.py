"""What Lightning's validation and test loops measure: episodes, and the loss on held-out recorded data."""

# mypy: disable-error-code=override

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs.registration import EnvSpec
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from rlpolicy.arguments import count, flag
from rlpolicy.checkpoints.describe import outline
from rlpolicy.credentials import hidden
from rlpolicy.data.base import DataModule
from rlpolicy.data.offline.module import OfflineDataModule
from rlpolicy.data.online import OnlineDataModule
from rlpolicy.envs.episode_metrics import SUCCESS_RATE
from rlpolicy.envs.factory import EnvFactory, EnvSource
from rlpolicy.envs.group import EnvGroup
from rlpolicy.envs.seeding import Stream, derive_seed
from rlpolicy.envs.training_wrappers import refuse_missing_wrappers
from rlpolicy.envs.wrappers import changing_wrappers
from rlpolicy.errors import ConfigError, RLPolicyError
from rlpolicy.evaluation.clips import Clip
from rlpolicy.evaluation.evaluate import (
    envs_in_training,
    evaluate,
    refuse_training_env,
    training_simulator,
    vectorization_like,
)
from rlpolicy.evaluation.opponents import (
    Matches,
    checked_opponents,
    identities,
    load_opponents,
    match_metric_names,
    match_metrics,
    play_opponents,
)
from rlpolicy.evaluation.result import Evaluation
from rlpolicy.evaluation.scenarios import Scenarios, planned
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.policy.policy import Policy

SEED = derive_seed(0, Stream.PERIODIC_EVALUATION)
"""The `seed` of validation. The best of many scores is partly luck, so a test must play other episodes."""

LEARNER_RETURN = "learner_return_mean"

Scores = dict[str, float]


class Evaluator(Callback):
    """The episodes that validation and tests play. `rp.Trainer` makes one from its `eval_` options.

    Among the callbacks of a plain Lightning Trainer, it also has `fit` play them whenever that Trainer validates.

    Args:
        episodes: How many to play, unless there are scenarios.
        env: Validate in this environment, in place of the DataModule's and its env_kwargs.
        env_kwargs: Arguments of env; without one, changes to those of the DataModule's environment.
        wrappers: Wrappers in place of the DataModule's.
        scenarios: The episodes of a validation: seeds, or mappings with seed, options (for reset) and name.
        video: Film the first episode, for the loggers and the folder videos.
        opponents: Names, each with "random", a function or its `module:name`, a policy or a checkpoint's path. The
            episodes are also played against each of these, from every seat.

    Attributes:
        result: The episodes of the latest validation or test.
        matches: Its games against the opponents.
        scores: Its metrics, by their names under `eval/` or `test/`.
        episode_metrics: The DataModule's.
    """

    def __init__(
        self,
        episodes: int = 10,
        *,
        env: EnvSource | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] | None = None,
        scenarios: Scenarios | None = None,
        video: bool = False,
        opponents: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(env_kwargs, Mapping | None):
            raise ConfigError(f"eval_env_kwargs must be a mapping of names to values, but it is {env_kwargs!r}.")
        self.episodes, self.video = count("eval_episodes", episodes), flag("eval_video", video)
        self.env, self.env_kwargs, self.wrappers, self.scenarios = env, env_kwargs, wrappers, scenarios
        self._planned = planned(scenarios, self.episodes if scenarios is None else None, SEED)
        self.opponents = checked_opponents(opponents)
        self._opponents: dict[str, Policy] = {}  # as `prepare` has loaded them
        self.result: Evaluation | None = None
        self.matches: Matches = {}
        self.scores: Scores = {}
        self.episode_metrics: dict[str, str] = {}
        self._arguments: dict[str, Any] = {}  # of `evaluate`, from `prepare` until the Trainer's call ends

    def given_options(self) -> list[str]:
        """The names of the options that are set, apart from `episodes`."""
        names = ("env", "env_kwargs", "wrappers", "scenarios", "video", "opponents")
        return [name for name in names if getattr(self, name) is not None and getattr(self, name) is not False]

    def has_env(self, data: object) -> bool:
        """Whether there is an environment to play in. A DataModule of the user's own has none to offer."""
        return self.env is not None or (isinstance(data, DataModule) and data.env_factory is not None)

    # Before the episodes.

    def prepare(self, policy: Policy, data: object, stage: str) -> None:
        """Decide what to play for a Trainer's fit, validate or test. Before a fit, refuse what cannot work."""
        data = data if isinstance(data, DataModule) else None
        training = None if data is None else data.env_factory
        self.episode_metrics = {} if data is None else data.episode_metrics
        # A test plays in the DataModule's environment as it is, wherever there is one.
        place = Evaluator() if stage == "test" and training is not None else self
        factory = place._env_factory(training)
        vectorization = vectorization_like(data.vectorization if data is not None and place.env is None else None)
        arguments = {"env": factory, "vectorization": vectorization}
        with isolate_rng(include_cuda=False):  # building a checkpoint's networks draws random numbers
            self._opponents = load_opponents(self.opponents or {})
        if stage == "test":
            self._arguments = arguments | {"episodes": self.episodes, "seed": 0, "scenarios": None}
        else:
            self._arguments = arguments | {"episodes": len(self._planned), "seed": SEED, "scenarios": self.scenarios}
        if stage == "fit":
            self._refuse_shared_env(factory, training, data)
            if self.given_options():
                self._dry_run(policy, data)

    @property
    def is_prepared(self) -> bool:
        """Whether `prepare` has been called for the Trainer's present call."""
        return bool(self._arguments)

    def conditions(self) -> tuple[Any, ...]:
        """What a validation's scores depend on. best.ckpt stores a hash of this, so its form must not change."""
        factory = self._arguments["env"]
        wrappers = [(getattr(wrapper, "__name__", ""), outline(kwargs)) for wrapper, kwargs in factory.wrappers]
        scenarios = [replace(scenario, options=hidden(scenario.options)) for scenario in self._planned]
        conditions = factory.name, hidden(outline(factory.kwargs)), hidden(wrappers), scenarios
        return (*conditions, identities(self._opponents)) if self._opponents else conditions

    def metric_names(self, policy: Policy, data: object) -> list[str]:
        """The names that `scores` may have for this policy in this data's environment."""
        names, agents = ["return_mean", "return_std", "length_mean", SUCCESS_RATE], []
        if isinstance(data, DataModule):
            agents = [] if (spaces := data.agent_spaces()) is None else list(spaces.agents)
            names += [*data.episode_metrics, *(f"agents/{agent}/return_mean" for agent in agents)]
        if isinstance(policy, MultiAgent):
            names += [LEARNER_RETURN, *(f"policies/{member}/return_mean" for member in policy.policies)]
        if self.opponents:
            names += match_metric_names(self.opponents, agents, list(policy.possible_learners()))
        return names

    def _env_factory(self, training: EnvFactory | None) -> EnvFactory:
        if self.env is not None and (training is None or self.env not in (training.name, training.source)):
            factory = EnvFactory(self.env, self.env_kwargs, None)
            factory.wrappers = [] if training is None else training.wrappers
        elif training is None:
            raise ConfigError(
                "Evaluation needs an environment to play in, and the data has none. Set eval_env, or to score "
                "held-out episodes, validation_share."
            )
        else:
            factory = copy.copy(training)
            factory.kwargs = _merged(training.kwargs, self.env_kwargs or {})
        if self.wrappers is not None:
            factory.wrappers = EnvFactory(factory.make, None, self.wrappers).wrappers
        else:  # a second RecordVideo would overwrite the videos of training
            factory.wrappers = [entry for entry in factory.wrappers if entry[0] is not gym.wrappers.RecordVideo]
        return factory

    def _refuse_shared_env(self, factory: EnvFactory, training: EnvFactory | None, data: DataModule | None) -> None:
        if training_simulator(factory, data) is not None:
            return
        if training is not None and training.is_instance and factory.source is training.source:
            raise ConfigError(
                "Evaluation during training needs a second environment. Pass its id or class, not a built one, or set "
                "eval_env."
            )
        # A callable may return the same environment every time. If training made several copies, it has checked.
        in_training = envs_in_training(data)
        may_repeat = not (isinstance(factory.source, EnvSpec | type) or factory.is_envpool)
        if may_repeat and in_training and (self.env is not None or len(in_training) == 1):
            with isolate_rng(include_cuda=False):
                env = factory.source if factory.is_instance else factory.make()
            refuse_training_env([env], data)
            if not factory.is_instance and hasattr(env, "close"):
                env.close()

    def _dry_run(self, policy: Policy, data: DataModule | None) -> None:
        """Take one step, or one step of each scenario."""
        needed = []  # the wrappers of training that another environment must have too
        if self.env is not None and self.wrappers is None and isinstance(data, OnlineDataModule):
            needed = data.envs.apply(changing_wrappers)[0]

        def check_wrappers(episode: int, envs: EnvGroup) -> None:
            advice = "Give eval_wrappers, or [] to evaluate in the environment as it is."
            refuse_missing_wrappers(needed, envs.built()[0], advice=advice)
            for name, opponent in self._opponents.items() if self.wrappers is None else ():
                for own in opponent.current_learners().values():
                    refuse_missing_wrappers(own.outside_wrappers, envs.built()[0], f"opponent {name!r}", advice)

        arguments: dict[str, Any] = self._arguments | ({"episodes": 1} if self.scenarios is None else {})
        try:
            evaluate(policy, **arguments, max_episode_steps=1, watch=check_wrappers)
            play_opponents(policy, self._opponents, **arguments, max_episode_steps=2)  # both sides move
            if self.video:
                self._film(policy, steps=1)
        except RLPolicyError as error:
            raise type(error)(f"The periodic evaluation cannot run. {error}") from error

    def teardown(self, trainer: Trainer, policy: Policy, stage: str) -> None:
        self._arguments = {}

    def on_exception(self, trainer: Trainer, policy: Policy, exception: BaseException) -> None:
        self._arguments = {}

    # The episodes.

    def play(self, trainer: Trainer, policy: Policy) -> Scores:
        """Play the episodes, shared out among the ranks, and return the metrics. All ranks call this together."""
        group, share = "test" if trainer.testing else "eval", (trainer.global_rank, trainer.world_size)
        self.result = evaluate(policy, **self._arguments, episode_metrics=self.episode_metrics, rank_share=share)
        self.matches = play_opponents(policy, self._opponents, **self._arguments, rank_share=share)
        self.scores = metrics_of(self.result) | match_metrics(self.matches)
        for (name, _), games in self.matches.items():
            if games.win_rate is None and trainer.is_global_zero:
                warnings.warn(
                    f"The games against {name!r} repeat one game for each seat, so its rates say little. For games "
                    "that differ, give a checkpoint as {checkpoint: PATH, explore: true}, or a script that draws.",
                    stacklevel=1,
                )
        if self.video:
            folder = trainer.log_dir or trainer.default_root_dir  # every rank must ask for it
            if trainer.is_global_zero:
                self._film(policy, Clip.MAX_STEPS).log(trainer.loggers, folder, group, policy.counters.steps)
        for name in self.episode_metrics:  # these episodes may not give it, and an older score must not stand in
            trainer.callback_metrics.pop(f"{group}/{name}", None)
        # Some environments report only their successes, so after a first one, silence means none.
        scores = {SUCCESS_RATE: 0.0} if f"{group}/{SUCCESS_RATE}" in trainer.callback_metrics else {}
        return {f"{group}/{name}": value for name, value in (scores | self.scores).items()}

    def _film(self, policy: Policy, steps: int) -> Clip:
        """Play the first episode again, in an environment that renders. The scores so never depend on rendering."""
        arguments, clip = self._arguments, Clip()
        factory = copy.copy(arguments["env"])
        if not factory.is_instance:
            factory.kwargs = {**factory.kwargs, "render_mode": "rgb_array"}
        first = None if arguments["scenarios"] is None else arguments["scenarios"][:1]
        evaluate(policy, factory, 1, arguments["seed"], scenarios=first, max_episode_steps=steps, watch=clip)
        return clip


def metrics_of(result: Evaluation) -> Scores:
    """The figures that are logged of an evaluation."""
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


class ScoreLoader:
    """A validation or test loader. Each batch is the scores of one measurement, which is taken as it is fetched.

    Args:
        trainer: The Trainer.
        measurements: Each returns its scores, by the names under which they are logged.
    """

    def __init__(self, trainer: Trainer, measurements: Sequence[Callable[[], Scores]]) -> None:
        self._trainer, self._measurements = trainer, measurements

    def __len__(self) -> int:
        return len(self._measurements)

    def __iter__(self) -> Iterator[Scores]:
        for measure in self._measurements:
            # The policy keeps some of the tensors that are made here, and may train with them later.
            with torch.inference_mode(False), torch.no_grad():
                scores = {} if self._trainer.sanity_checking else measure()  # `prepare` has made those checks
            yield scores


@torch.inference_mode(False)
def score_loader(trainer: Trainer, data: DataModule | None) -> ScoreLoader:
    """The loader for what the Trainer is doing now. It is empty in a fit that has nothing to validate."""
    policy, stage = trainer.lightning_module, trainer.state.fn
    assert isinstance(policy, Policy)
    assert stage is not None
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    evaluator = next((callback for callback in callbacks if isinstance(callback, Evaluator)), None)
    plays = stage != "fit" or evaluator is not None or _fit_asks_for_episodes(trainer, callbacks)
    evaluator = evaluator or getattr(trainer, "evaluator", None) or Evaluator()

    measurements: list[Callable[[], Scores]] = []
    if stage != "fit" and data is not None:
        data.teardown(stage)  # the training environments, if they were opened for their spaces
    if isinstance(data, OfflineDataModule):
        is_all_there_is = stage != "fit" and not evaluator.has_env(data)
        if data.validation_share or is_all_there_is:
            measurements.append(data.held_out_scores)
            plays = plays and evaluator.has_env(data)
    if plays:
        if stage != "fit" or not evaluator.is_prepared:
            evaluator.prepare(policy, data, stage)
        measurements.insert(0, partial(evaluator.play, trainer, policy))
    return ScoreLoader(trainer, measurements)


def _fit_asks_for_episodes(trainer: Trainer, callbacks: list[Callback]) -> bool:
    """Episodes after every iteration can cost more than training, so Lightning's defaults alone play none."""
    if hasattr(trainer, "evaluator"):  # rp.Trainer puts it among the callbacks when it is wanted
        return False
    is_monitored = any(str(getattr(callback, "monitor", "")).startswith("eval/") for callback in callbacks)
    return is_monitored or trainer.check_val_every_n_epoch != 1 or trainer.val_check_interval != 1.0
