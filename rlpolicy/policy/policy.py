"""The base class of every algorithm."""

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from lightning.pytorch import Callback
from torch import Tensor

from rlpolicy.arguments import SPACE_ARGUMENTS, count, number, positive_or_none
from rlpolicy.batch import Batch
from rlpolicy.checkpoints.format import section_of
from rlpolicy.credentials import hidden
from rlpolicy.errors import ConfigError
from rlpolicy.functional.masked import masked_mean
from rlpolicy.networks.custom import storable
from rlpolicy.networks.encoders import Encoder
from rlpolicy.networks.normalizers import ObservationNormalizer
from rlpolicy.policy.exploration import Exploration, exploration_from
from rlpolicy.policy.export import DEFAULT_OPSET, export
from rlpolicy.policy.learning import refuse_half_precision
from rlpolicy.policy.metrics import MetricsCallback
from rlpolicy.policy.networks import NetworkModule
from rlpolicy.policy.older_runs import KeepsFormerSettings, with_other_groups
from rlpolicy.policy.saving import SavingModule
from rlpolicy.policy.statistics import Counters, RolloutStats, Statistics
from rlpolicy.policy.trajectories import Company, Episode, by_trajectory
from rlpolicy.policy.user_batches import stored_batch
from rlpolicy.ranks import from_all_ranks
from rlpolicy.schedules import Schedule, Scheduled
from rlpolicy.timeline import Timeline


def _note_loading(actor: torch.nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    if any(key.startswith(prefix) for key in state_dict):
        vars(actor)["_has_loaded_weights"] = True


class Policy(KeepsFormerSettings, SavingModule):
    """Acts, postprocesses rollouts, and holds a loss in `training_step`.

    A subclass defines `training_step`, and usually `postprocess_rollout` or `postprocess_trajectory`. Its
    networks are built when the spaces arrive: from the DataModule, from a checkpoint, or as arguments.

    Args:
        gamma: The discount.
        lambda_: The λ of the λ-returns (and so of the advantages): 0 trusts the critic, 1 the rewards.
        lr: Adam's learning rate, or a schedule: [step, value] points, such as [[0, 3e-4], ["100%", 0]].
        grad_clip: The largest gradient norm of the actor and of the critic. Null turns it off.
        exploration: stochastic, random, epsilon_greedy, soft_q, gaussian_noise, ornstein_uhlenbeck or
            parameter_noise; with options, as {type: epsilon_greedy, epsilon: 0.2}.
        max_retraces: Leave the fast path after tracing the update again so often. Null allows any number.
        observation_space: Builds the networks at once, together with action_space.
        action_space: See observation_space.
    """

    batch_divisibility = 1
    unused_columns: set[str] | tuple[()] = ()
    timeline: Timeline | None = None
    postprocessing_company: Company | None = None  # set while a multi-agent rollout is postprocessed
    usual_exploration: str | None = None  # the type that options alone, such as {std: 0.3}, are for
    learns_from: str | None = None  # "rollout", "replay" or "offline", if only one will do
    reads_next_step = True  # else recorded steps that lack a next observation serve as well as any
    replay_noise_size = 0  # the standard normal numbers that a replay minibatch brings for each row, as `noise`
    reads_inner_steps = False  # a replay minibatch brings the observations inside each n-step window

    def __init__(
        self,
        gamma: float = 0.99,
        lambda_: float = 0.95,
        lr: Scheduled = 3e-4,
        grad_clip: float | None = 0.5,
        exploration: str | dict = "stochastic",
        max_retraces: int | None = 20,
        observation_space: gym.Space[Any] | None = None,
        action_space: gym.Space[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        objects = {"encoder": self.encoder_setting, "exploration": exploration}
        modules = [name for name, value in objects.items() if isinstance(value, torch.nn.Module)]
        self.save_hyperparameters(ignore=[*SPACE_ARGUMENTS, *modules])
        self._note_defaults()
        if "encoder" in self._init_args:
            self._init_args["encoder"] = storable(self._init_args["encoder"])
        self.gamma = number("gamma", gamma, 0, 1)
        self.lambda_ = number("lambda_", lambda_, 0, 1)
        self.lr = Schedule("lr", lr)
        self.grad_clip = positive_or_none("grad_clip", grad_clip)
        self.exploration = exploration_from(exploration, self.usual_exploration)
        self.max_retraces = None if max_retraces is None else count("max_retraces", max_retraces, 0)
        self.counters = Counters()
        self.statistics = Statistics()
        self.experience: RolloutStats | None = None
        self.step_rows = torch.ones(())
        self.groups, self.active, self._own_optimizers, self._exploration_state = {}, {}, [], {}
        self.group_rows = {}
        self._start_acting()
        self._take_spaces(observation_space, action_space)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"timeline": None}

    def _note_defaults(self) -> None:
        """Lightning records only the arguments that pass through this constructor, not the networks' defaults."""
        parameters = list(inspect.signature(NetworkModule.__init__).parameters.values())[1:]
        self.hparams.update({p.name: p.default for p in parameters if p.name not in (*self.hparams, "encoder")})
        self._hparams_initial = copy.deepcopy(self._hparams)

    def _take_spaces(self, observation_space: gym.Space[Any] | None, action_space: gym.Space[Any] | None) -> None:
        if observation_space is not None and action_space is not None:
            self.set_spaces(observation_space, action_space)
        elif observation_space is not None or action_space is not None:
            raise ConfigError("Pass both observation_space and action_space, or neither.")

    def _build_all(self) -> None:
        super()._build_all()
        if self.samples_by_itself and not self.is_on_policy:
            raise ConfigError("A policy with its own action sampler explores by itself. Leave exploration out.")
        self.exploration.bind(self)
        if isinstance(actor := self._modules.get("actor"), torch.nn.Module):
            actor.register_load_state_dict_pre_hook(_note_loading)

    @property
    def is_warm_started(self) -> bool:
        """Whether weights have been loaded into its actor, alone or with the rest."""
        return getattr(self._modules.get("actor"), "_has_loaded_weights", False)

    @is_warm_started.setter
    def is_warm_started(self, value: bool) -> None:
        vars(self.actor)["_has_loaded_weights"] = value

    def checkpoint_section(self) -> dict[str, Any]:
        return super().checkpoint_section() | {"former_settings": self.former_settings}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        section = section_of(checkpoint)
        for name, description in section.get("members", {"": section}).items():
            member: Any = self.policies[name] if name else self  # type: ignore[index]
            member.take_former_settings(description, checkpoint.get("hyper_parameters", {}))
        if len(states := checkpoint.get("optimizer_states", ())) == 1:
            checkpoint["optimizer_states"] = [with_other_groups(states[0], self.trained_groups())]

    def on_policy_learners(self) -> dict[str, Any]:
        kind = getattr(getattr(self._trainer, "datamodule", None), "kind", "rollout")
        learners = self.current_learners().items()
        return {name: learner for name, learner in learners if (learner.learns_from or kind) == "rollout"}

    @property
    def is_on_policy(self) -> bool:
        """Whether actions are drawn from the policy's own distribution."""
        return type(self.exploration) is Exploration

    def logged_schedules(self) -> dict[str, Schedule]:
        """The scheduled settings, by the name under which they are logged."""
        return {module.name: module for module in self.modules() if isinstance(module, Schedule)}

    def meet_data(self, data: Any, trainer: Any) -> None:
        if trainer.precision in ("16-true", "bf16-true"):
            refuse_half_precision(f"precision={trainer.precision}")
        super().meet_data(data, trainer)

    def setup(self, stage: str) -> None:
        self.meet_data(getattr(self.trainer, "datamodule", None), self.trainer)
        self.require_spaces()
        self._hparams_initial.update(hidden(dict(self._hparams_initial)))  # which Lightning hands to the loggers
        # It goes first, so that every other callback sees this iteration's metrics.
        trainer: Any = self.trainer
        found = [callback for callback in trainer.callbacks if isinstance(callback, MetricsCallback)]
        trainer.callbacks = [*(found or [MetricsCallback()]), *(c for c in trainer.callbacks if c not in found)]

    # A DataModule calls the next four methods; the first three once an iteration, in this order.

    def begin_iteration(self, horizon: int | None) -> None:
        """Fix what must not change between acting and the loss: schedules and normalisers."""
        self.activate_groups()
        counters = self.counters
        counters.horizon, counters.updates_at_sampling = horizon or 0, counters.updates
        for module in self.modules():
            if isinstance(module, Schedule):
                module.move_to(counters.steps, horizon)
            elif isinstance(module, ObservationNormalizer):
                module.refresh()
        self.move_exploration()
        self.exploration.begin_rollout()
        self.move_rates()

    def scheduled_rate(self, group: Mapping[str, Any]) -> float:
        """The learning rate that one of the optimizer's groups should have now."""
        return self.lr.value

    def move_rates(self) -> None:
        """Give the optimizers the scheduled learning rates."""
        for optimizer in self.current_optimizers():
            for group in optimizer.param_groups:
                # A rate that a scheduler or the user has changed is theirs from then on.
                if group["lr"] == group.get("scheduled_lr"):
                    group["lr"] = group["scheduled_lr"] = self.scheduled_rate(group)

    def feed_normalizers(self, rollout: Batch) -> None:
        """Show a rollout to the normalisers."""
        if isinstance(encoder := self._modules["encoder"], Encoder):
            encoder.observe(rollout["obs"], rollout["valid"])

    def survey_recording(self, rollout: Batch) -> None:
        """Fit normalisers and scales to recorded episodes, end to end as `[time, 1]`, once before training on them."""
        self.feed_normalizers(rollout)

    def report_td_errors(self, batch: Batch, errors: Tensor) -> Tensor:
        """Hand each row's error to prioritised replay, if that is where the batch is from. Returns their mean size."""
        sizes = errors.detach().abs()
        if "errors" in batch:
            batch["errors"].copy_(torch.where(batch["valid"], sizes, -1))
        return masked_mean(sizes, batch["valid"])

    def postprocess_rollout(self, rollout: Batch) -> Batch:
        """Add what the loss needs to `[time, env]` columns. It runs in evaluation mode, without gradients."""
        if not self.counters.offline:  # recorded steps come round again and again
            self.feed_normalizers(rollout)
        # A built-in algorithm does the work of its own hook for all episodes at once.
        is_built_in = type(self).postprocess_trajectory.__module__.startswith((__name__, "rlpolicy.algorithms."))
        return (
            rollout if is_built_in else by_trajectory(rollout, self.postprocess_trajectory, self.postprocessing_company)
        )

    def postprocess_trajectory(
        self, batch: Mapping[str, Any], other_agent_batches: Any = None, episode: Episode | None = None
    ) -> Mapping[str, Any]:
        """Add to, or change, the `[time]` columns of one episode's piece. Override it, or `postprocess_rollout`."""
        return stored_batch(self, batch)

    def record_experience(self, experience: RolloutStats) -> None:
        """Count an iteration's steps and episodes, on all ranks."""
        self.experience = RolloutStats(0, [], [], experience.seconds)
        for rank in from_all_ranks(experience):
            self.experience.add(rank)
        self.counters.add(self.experience)
        self.counters.iterations += 1

    def forget_episodes(self) -> None:
        """The environments were reset, so the next rollout continues no episode."""
        self.reward_scale.forget_episodes()

    def export_model(self, export_dir: str | Path, onnx: int | bool | None = None) -> Path:
        """Write `model.pt2` for `torch.export.load`, or with an opset as `onnx`, `model.onnx`. Returns the file."""
        path = Path(export_dir) / ("model.onnx" if onnx else "model.pt2")
        with self.lock:
            export(self, path, DEFAULT_OPSET if onnx is True else count("onnx", onnx) if onnx else None)
        return path

    def end_iteration(self, statistics: dict[str, float]) -> None:
        """Receives the iteration's mean statistics over all ranks before they are logged, and may add to them."""

    def configure_callbacks(self) -> list[Callback]:
        return [MetricsCallback()]
