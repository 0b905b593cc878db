"""The base class of every algorithm."""

import copy
import inspect
import math
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import gymnasium as gym
import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from rlpolicy.arguments import (
    SPACE_ARGUMENTS,
    KeepsArguments,
    choice,
    count,
    flag,
    layer_sizes,
    number,
    positive_or_none,
    record,
)
from rlpolicy.batch import MASK, Batch, network_inputs
from rlpolicy.checkpoints.files import read_checkpoint, write_checkpoint
from rlpolicy.checkpoints.format import FORMAT_VERSION, KEY, end_the_iteration, loadable, section_of
from rlpolicy.checkpoints.migrations import saved_former_settings, upgrade_optimizer_state
from rlpolicy.distributions.base import Distribution, Family
from rlpolicy.distributions.masks import MASK_KEY, MaskFinder, MaskKey, find_mask
from rlpolicy.distributions.mixed import family_for
from rlpolicy.distributions.trees import TREE_MODES, tree_family
from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.training_wrappers import TrainingWrappers
from rlpolicy.errors import CheckpointError, ConfigError, NonFiniteError, RLPolicyError, printable, summarize
from rlpolicy.functional.losses import masked_mean
from rlpolicy.networks.custom import KeyFilter, custom_encoder, refuse_new_parameters, storable
from rlpolicy.networks.encoders import Encoder, ImageEncoder, NestedEncoder, encoder_for
from rlpolicy.networks.layers import ACTIVATIONS, LayerStyle, action_head, hidden_layers, value_layers
from rlpolicy.networks.memory import ColumnFeatures, Memory
from rlpolicy.networks.normalizers import ObservationNormalizer, RewardScale
from rlpolicy.networks.preprocessor import Preprocessor
from rlpolicy.policy import saving, serving
from rlpolicy.policy.actor import Actor, SamplerActor
from rlpolicy.policy.batches import EpisodePiece, OtherAgents, by_trajectory, in_sequences, stored_batch
from rlpolicy.policy.defaults import LONG_RUN, RunDefaults
from rlpolicy.policy.exploration import Exploration, Random, exploration_from
from rlpolicy.policy.export import DEFAULT_OPSET, export
from rlpolicy.policy.logs import log_from_any_hook, prepare_logging
from rlpolicy.policy.mapping import PolicyGroup, PolicyMapping, refuse_unequal
from rlpolicy.policy.metrics import MetricsCallback
from rlpolicy.policy.model import Head, History, Model, OverriddenModel, compute_features, encoded
from rlpolicy.policy.numpy_backend import Backend, fingerprint, is_altered
from rlpolicy.policy.rates import RateControl
from rlpolicy.policy.serving import Request, Result
from rlpolicy.policy.sizing import build_within_limits
from rlpolicy.policy.spec import ActingSpec
from rlpolicy.policy.statistics import Counters, IterationReport, RolloutStats, Statistics, is_vital
from rlpolicy.policy.update import (
    Gradients,
    UpdateHooks,
    UpdateRule,
    move_running_statistics,
    refuse_half_precision,
    running_layers,
)
from rlpolicy.policy.validation import ValidateAfterIteration, log_scores
from rlpolicy.ranks import close_group_at_exit, copy_from_first_rank, from_all_ranks
from rlpolicy.schedules import Schedule, Scheduled
from rlpolicy.spaces.agents import AgentSpaces
from rlpolicy.spaces.base import Codec
from rlpolicy.spaces.choose import check_images, codec_for, leaves_of, narrowed_like, space_from, within_bounds
from rlpolicy.spaces.images import Images
from rlpolicy.spaces.keys import Keys, View, checked_keys, default_actor_keys, default_critic_keys, doubt_about, view_of
from rlpolicy.spaces.labels import Labels
from rlpolicy.spaces.nested import as_tree
from rlpolicy.storage import AnyPath, PathOrUrl, as_path
from rlpolicy.timeline import Timeline

_LOG_OPTIONS = tuple(inspect.signature(LightningModule.log).parameters)[3:]


@runtime_checkable
class TrainingData(Protocol):
    """What a policy asks of its DataModule. `data.base.DataModule` describes each name."""

    if TYPE_CHECKING:  # `isinstance` looks for the methods alone, because reading an attribute may read files
        kind: str
        arguments: dict[str, Any]
        env_factory: EnvFactory | None
        infers_spaces: bool
        is_training: bool
        unset: Mapping[str, Any]
        uncounted: RolloutStats | None

    def agent_spaces(self, with_state: bool = False) -> AgentSpaces | None: ...
    def prefer_spaces_of(self, policy: "Policy") -> None: ...
    def use_defaults(self, defaults: Mapping[str, Any]) -> None: ...
    def check_policy(self, policy: "Policy", total_steps: int | None) -> None: ...


class Policy(KeepsArguments, RunDefaults, LightningModule):
    """Acts, postprocesses rollouts, and holds a loss in `training_step`.

    A subclass defines `training_step`, and usually `postprocess_rollout` or `postprocess_trajectory`. Its
    networks are built when the spaces arrive: from the DataModule, from a checkpoint, or as arguments.
    Observations go through `encoder` and then `memory`; `actor` and `critic` read the result.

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
        hidden_sizes: The hidden layers of the actor and of the critic, which are separate networks. Null means
            [64, 64], or none after an image encoder.
        actor_keys: The keys of a Dict observation that the actor sees; a.b reaches inside. Null means the group named
            policy or actor, or else all but the privileged ones, such as critic and privileged_state.
        critic_keys: The keys that the critics see. Null means the group named critic or privileged_state, or else all.
        critic_hidden_sizes: The hidden layers of each critic. Null means the same as the actor's.
        activation: tanh, relu, elu or silu.
        layer_norm: Normalise each hidden layer of the actor and the critics, before its activation.
        critic_lr: The critics' own learning rate, or a schedule. Null means lr; for PPO with continuous actions in a
            long run, a rate that falls from 3e-3 to 0.
        weight_decay: AdamW's decoupled decay, of weight matrices only: not of biases, gains or deviations.
        action_bounds: Keep continuous actions within [low, high], or with one number, within that distance of 0.
            SAC and TD3 need it where the action space is unbounded.
        log_std_init: The first log standard deviation of continuous actions, in units of half their range.
        normalize_observations: Standardise observations with running statistics; never categories, masks
            or pixels.
        encoder: Your own nn.Module in place of the default encoder, as module:Name or as
            {class_path: module:Name, init_args: {...}}. From Python, also a class or a module.
        memory: lstm or gru. Null means none.
        memory_size: Its number of units.
        max_seq_len: The steps that a gradient flows back through memory.
        use_prev_action: Give the networks the previous action.
        use_prev_reward: Give the networks the previous reward.
        frame_stack: Give the networks this many of the latest observations.
        action_tree: How info["valid_action_tree"] limits a MultiDiscrete action: conditional, collapsed or
            none. Null means conditional, if the environment's reset gives a tree.
        allow_nop: If false, id 0 is left out of a tree's last level, unless it is the only choice.
        actions_per_step: How many actions to draw from a tree at each step.
        autoregressive_actions: Let each of those draws depend on the one before it.
        images: Which fields of the observation are images, and get a CNN: a list of keys, true for every box of two
            to four axes, or false for none. Null decides by each one's shape and type.
        mask_key: The name of the environment's action mask, in the observation, in info or as an attribute; a.b
            reaches inside. Null looks under the usual names, and false only under action_mask and action_masks().
    """

    # What an algorithm says of itself.

    learns_from: str | None = None  # "rollout", "replay" or "offline", if only one will do
    has_critic = True
    critic_groups: tuple[str, ...] = ("critic",)  # the `parameter_groups` that learn at `critic_lr`
    has_own_distribution = True  # else only its exploration gives actions probabilities
    usual_exploration: str | None = None  # the type that options alone, such as {std: 0.3}, are for
    always_explores = False  # in evaluation too
    samples_by_itself = False  # `sample_actions` draws the actions
    batch_divisibility = 1  # it must divide the minibatch size
    unused_columns: set[str] | tuple[()] = ()  # they are not kept for training
    reads_state = False  # its rollouts need the global state of a multi-agent environment
    most_one_hot_ids: float = math.inf  # a larger team's ids are binary, so that an agent's cost does not grow with it
    reads_next_step = True  # else recorded steps that lack a next observation serve as well as any
    reads_next_mask = False  # its rollouts bring the next step's action mask, as replay always does
    reads_inner_steps = False  # a replay minibatch brings the observations inside each n-step window
    replay_noise_size = 0  # the standard normal numbers that a replay minibatch brings for each row, as `noise`
    former_defaults: Mapping[str, Any] = MappingProxyType({})  # options whose default is now None, with the old one
    update_rule_class: type[UpdateRule] = UpdateRule

    # What it gets when it is built.

    observation_codec: Codec
    action_codec: Codec
    preprocessor: Preprocessor
    distribution: Family
    history: History
    encoder: nn.Module
    action_features: ColumnFeatures | None
    memory: Memory | None
    actor: nn.Module
    critic: nn.Module | None
    critic_encoder: Encoder | None  # `critic` has one of its own if it sees other keys than the actor
    actor_view: View
    critic_view: View
    team_agents: Sequence[str] = ()  # the agents that the networks tell apart, if they do
    scripted_by: Callable[..., Any] | None = None  # the function of a scripted opponent

    _hparams_initial: dict[str, Any]  # Lightning's record of the arguments, which it hands to the loggers

    # What it was last trained on.

    is_long_run: bool | None = None  # whether its run began with `long_run_defaults`; `None` if there were none to take
    limited_by: str | None = None  # "mask" or "tree"; it then refuses to act without one
    outside_wrappers: tuple[str, ...] = ()  # those that changed observations or actions, or may have
    training_wrappers: TrainingWrappers | None = None  # the DataModule's `wrappers`, which `rp.evaluate` puts on again
    reading: dict[str, Any] | None = None  # the `path`, `schema`, `dones`, `action_units` and `labels` of its data
    serves_labels = False  # whether it takes and returns its `labels`; a run sets it, unless it has an environment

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
        *,
        hidden_sizes: Sequence[int] | None = None,
        actor_keys: list[str] | None = None,
        critic_keys: list[str] | None = None,
        critic_hidden_sizes: Sequence[int] | None = None,
        activation: str = "tanh",
        layer_norm: bool = False,
        critic_lr: Scheduled | None = None,
        weight_decay: float = 0.0,
        action_bounds: float | Sequence[float] | None = None,
        log_std_init: float = -0.5,
        normalize_observations: bool = True,
        encoder: Any = None,
        memory: str | None = None,
        memory_size: int = 64,
        max_seq_len: int = 20,
        use_prev_action: bool = False,
        use_prev_reward: bool = False,
        frame_stack: int = 1,
        action_tree: str | None = None,
        allow_nop: bool = True,
        actions_per_step: int = 1,
        autoregressive_actions: bool = False,
        images: bool | list[str] | None = None,
        mask_key: bool | str | None = None,
    ) -> None:
        super().__init__()
        objects = [
            name for name, value in [("encoder", encoder), ("exploration", exploration)] if isinstance(value, nn.Module)
        ]
        unset = [] if "encoder" in self.given_options or encoder is not None else ["encoder"]
        self.save_hyperparameters(ignore=[*SPACE_ARGUMENTS, *objects, *unset])
        if "encoder" in self.init_args:
            self.init_args["encoder"] = storable(self.init_args["encoder"])

        self.hidden_sizes = None if hidden_sizes is None else layer_sizes("hidden_sizes", hidden_sizes)
        self.critic_hidden_sizes = (
            None if critic_hidden_sizes is None else layer_sizes("critic_hidden_sizes", critic_hidden_sizes)
        )
        self.activation = choice("activation", activation, ACTIVATIONS)
        self.layer_norm = flag("layer_norm", layer_norm)
        self.layer_style = LayerStyle(self.activation, self.layer_norm)
        self.actor_keys = checked_keys("actor_keys", actor_keys)
        self.critic_keys = checked_keys("critic_keys", critic_keys)
        self.action_bounds = _checked_bounds(action_bounds)
        self.log_std_init = number("log_std_init", log_std_init, -20, 20)
        self.normalize_observations = flag("normalize_observations", normalize_observations)
        self.__dict__["encoder_setting"] = encoder  # a module must be registered only once, as `encoder`
        self.memory_kind = None if memory is None else choice("memory", memory, ("lstm", "gru"))
        self.memory_size = count("memory_size", memory_size, 1, 2**13)
        self.max_seq_len = count("max_seq_len", max_seq_len)
        self.use_prev_action = flag("use_prev_action", use_prev_action)
        self.use_prev_reward = flag("use_prev_reward", use_prev_reward)
        self.frame_stack = count("frame_stack", frame_stack, 1, 2**10)
        self.allow_nop = flag("allow_nop", allow_nop)
        self.actions_per_step = count("actions_per_step", actions_per_step, 1, 2**10)
        self.autoregressive_actions = flag("autoregressive_actions", autoregressive_actions)
        self.action_tree = _checked_tree_mode(action_tree, allow_nop, actions_per_step, autoregressive_actions)
        is_list = isinstance(images, list | tuple) and all(isinstance(key, str) for key in images)
        if not (is_list or isinstance(images, bool | None)):
            raise ConfigError(f"images must be true, false or a list of keys such as [camera], but it is {images!r}.")
        if not (mask_key is None or mask_key is False or (isinstance(mask_key, str) and mask_key)):
            raise ConfigError(f"mask_key must be a name, false or null, but it is {mask_key!r}.")
        self.images: Images = images
        self.mask_key: MaskKey = mask_key
        self.observation_space: gym.Space[Any] | None = None
        self.action_space: gym.Space[Any] | None = None
        self.action_features = self.memory = self.critic = self.critic_encoder = None
        self.reward_scale = RewardScale()

        self.gamma = number("gamma", gamma, 0, 1)
        self.lambda_ = number("lambda_", lambda_, 0, 1)
        self.lr = Schedule("lr", lr)
        self.critic_lr = None if critic_lr is None else Schedule("critic_lr", critic_lr)
        self.weight_decay = number("weight_decay", weight_decay, 0)
        self.grad_clip = positive_or_none("grad_clip", grad_clip)
        self.exploration = exploration_from(exploration, self.usual_exploration)
        self.max_retraces = None if max_retraces is None else count("max_retraces", max_retraces, 0)

        self.former_settings: dict[str, Any] = {}  # the `former_defaults` that a resumed run has kept
        self.counters, self.statistics = Counters(), Statistics()
        self.update_rule = self.update_rule_class(self)
        self.rollout_stats: RolloutStats | None = None
        self.last_iteration: IterationReport | None = None
        self.timeline: Timeline | None = None
        self.lock = threading.RLock()
        self._cached_backend: tuple[list[Any], Backend] | None = None
        self._saved_images: list[str] | None = None  # the paths of a checkpoint's images, which no rule may overturn
        self._saved_keys: Mapping[str, Keys] | None = None  # a checkpoint's views, which no default may overturn
        self._keys_doubt: str | None = None
        self._exploration_state: dict[str, np.ndarray] = {}
        self._warm_up_exploration: Exploration | None = None
        self._other_agents: OtherAgents | None = None
        self._traced_log: Callable[..., None] | None = None
        self._counted_step: int | None = None  # during a run, the `global_step` that the counters have reached
        self._parameters_at_start: dict[str, nn.Parameter] = {}
        self._take_spaces(observation_space, action_space)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"lock": None, "timeline": None, "_cached_backend": None, "_counted_step": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.lock = threading.RLock()

    # Hooks for an algorithm. The loss is Lightning's `training_step`.

    def build(self) -> None:
        """Create `encoder`, `memory`, `actor` and `critic`, once the spaces and `distribution` are known."""
        self._choose_views()
        keys, codec = self.actor_view
        if self.encoder_setting is None:
            self.encoder = encoder_for(codec, self.normalize_observations, self.frame_stack)
        else:
            own = custom_encoder(self.encoder_setting, codec.space)
            self.encoder = own if keys is None else KeyFilter(codec.space, own)
        self._encoder_width = self.measure_width(self.encoder, "encoder")
        width = self._encoder_width + self.use_prev_reward + (self.history.id_digits or self.history.agents)
        if self.use_prev_action:
            self.action_features = ColumnFeatures(self.action_columns)
            width += self.action_features.out_features
        if self.memory_kind is not None:
            self.memory = Memory(self.memory_kind, width, self.memory_size)
            width += self.memory_size
        sizes = self.hidden_sizes
        if sizes is None:  # an image encoder is already a deep network, which the actor and the critic share
            sizes = [] if isinstance(self.encoder, ImageEncoder) else [64, 64]
        self.actor = self.default_actor(width, sizes)
        if self.has_critic:
            if self.has_split_views:
                self.critic_encoder = encoder_for(self.critic_view.codec, self.normalize_observations, self.frame_stack)
                width += self.critic_encoder.out_features - self._encoder_width
            self.critic = value_layers(width, self.critic_sizes(sizes), self.layer_style, outputs=1, gain=1)

    def make_critic_encoder(self) -> nn.Module:
        """An encoder for critics that share none with the actor. It takes whole observations, and reads their keys."""
        if not self.has_split_views:
            return copy.deepcopy(self.encoder)
        return encoder_for(self.critic_view.codec, self.normalize_observations, self.frame_stack)

    def critic_sizes(self, default: Sequence[int]) -> Sequence[int]:
        """The hidden layers of a critic: `critic_hidden_sizes`, or else `default`."""
        return default if self.critic_hidden_sizes is None else self.critic_hidden_sizes

    def default_actor(self, in_features: int, sizes: Sequence[int]) -> nn.Module:
        """The network from features to the distribution's inputs."""
        head = action_head([in_features, *sizes][-1], self.distribution, self.log_std_init)
        return nn.Sequential(*hidden_layers(in_features, sizes, self.layer_style), head)

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """The groups that are clipped apart. Whatever is not the critic's goes with the actor."""
        critic = [p for module in (self.critic_encoder, self.critic) if module is not None for p in module.parameters()]
        owned = {id(parameter) for parameter in critic}
        return {"actor": [p for p in self.parameters() if id(p) not in owned], "critic": critic}

    def feed_normalizers(self, rollout: Batch) -> None:
        """Show a rollout to the normalisers."""
        for encoder in (self._modules["encoder"], self.critic_encoder):
            if isinstance(encoder, Encoder):
                encoder.observe(rollout["obs"], rollout["valid"])

    def survey_recording(self, rollout: Batch) -> None:
        """Fit normalisers and scales to recorded episodes, end to end as `[time, 1]`, once before training on them."""
        self.feed_normalizers(rollout)

    def postprocess_rollout(self, rollout: Batch) -> Batch:
        """Add what the loss needs to `[time, env]` columns. It runs in evaluation mode, without gradients."""
        if not self.counters.offline:  # recorded steps come round again and again
            self.feed_normalizers(rollout)
        # A built-in algorithm does the work of its own hook for all episodes at once.
        if type(self).postprocess_trajectory.__module__.startswith((__name__, "rlpolicy.algorithms.")):
            return rollout
        return by_trajectory(rollout, self.postprocess_trajectory, self._other_agents)

    def postprocess_trajectory(
        self, batch: Mapping[str, Any], other_agent_batches: Any = None, episode: EpisodePiece | None = None
    ) -> Mapping[str, Any]:
        """Add to, or change, the `[time]` columns of one episode's piece. Override it, or `postprocess_rollout`."""
        return stored_batch(self, batch)

    def as_stored_batch(self, batch: Mapping[str, Any]) -> Batch:
        """A user's columns in the policy's units."""
        return stored_batch(self, batch)

    def as_minibatch(self, batch: Batch) -> Batch:
        """A lone batch in the layout of a minibatch."""
        return in_sequences(batch, self.max_seq_len)

    def fit_to_batch(self, batch: Batch) -> None:
        """Take from a lone batch any statistics that the loss otherwise gets from the whole rollout."""

    def on_learn_on_batch(self, batch: Batch, result: dict[str, Any]) -> None:
        """Runs at the start of `learn_on_batch`. What it puts into `result` is returned under `custom_metrics`."""

    def sample_actions(self, batch: Batch, explore: bool) -> tuple[Tensor, Tensor | None]:
        """Where `samples_by_itself` is set: the actions and, if known, their log-probabilities."""
        raise NotImplementedError

    def long_run_defaults(self, total_steps: int) -> dict[str, Any]:
        """What suits this built policy in a long run: for its `unset` options, and for the data's as `data.NAME`."""
        return {}

    def rate_control(self) -> RateControl | None:
        """How the learning rate follows a divergence that the loss measures, if it does."""
        return None

    def after_update(self) -> None:
        """Runs after each gradient update, without gradients. Keep it to tensor code, so that it can be traced."""

    def end_iteration(self, statistics: dict[str, float]) -> None:
        """Receives the iteration's mean statistics over all ranks before they are logged, and may add to them."""

    # What a loss calls.

    def features(self, obs: Any, **context: Any) -> tuple[Tensor, Tensor | None]:
        """What the actor and the critic read, and the memory's new state. `context` is as for `compute_features`."""
        return compute_features(self, obs, **context)

    def forward(self, obs: Any, **context: Any) -> Tensor:
        """The distribution's inputs for stored observations. `context` is as for `features`."""
        return self.actor(self.features(obs, **context)[0])

    def value(self, obs: Any, **context: Any) -> Tensor:
        """The critic's value of each row, in the reward's own units."""
        needs_features = self.critic_encoder is None or not self.history.is_empty
        return self._value_of(obs, self.features(obs, **context)[0] if needs_features else None, context.get("resets"))

    def _value_of(self, obs: Any, features: Tensor | None, resets: Tensor | None) -> Tensor:
        if self.critic is None:
            raise ConfigError(f"{type(self).__name__} has no critic.")
        if self.critic_encoder is not None:  # its features replace the encoder's, and the memory's output stays
            own = encoded(self.critic_encoder, obs, resets)
            features = own if self.history.is_empty else torch.cat([own, features[..., self._encoder_width :]], -1)  # type: ignore[index]
        return self.reward_scale(self.critic(features)).squeeze(-1)

    def action_distribution(self, batch: Mapping[str, Any]) -> Distribution:
        """The current distribution of a batch's actions, under its masks and with its memory."""
        obs, context = network_inputs(batch)
        return self.distribution(self(obs, **context), batch.get(MASK), batch.get("actions"))

    def distribution_and_value(self, batch: Mapping[str, Any]) -> tuple[Distribution, Tensor]:
        """`action_distribution` and `value`, in one pass through the encoder unless one is overridden."""
        obs, context = network_inputs(batch)
        if not self.is_plain():
            return self.action_distribution(batch), self.value(obs, **context)
        features = self.features(obs, **context)[0]
        distribution = self.distribution(self.actor(features), batch.get(MASK), batch.get("actions"))
        return distribution, self._value_of(obs, features, context.get("resets"))

    def report_td_errors(self, batch: Batch, errors: Tensor) -> Tensor:
        """Hand each row's error to prioritised replay, if that is where the batch is from. Returns their mean size."""
        sizes = errors.detach().abs()
        if "errors" in batch:
            batch["errors"].copy_(torch.where(batch["valid"], sizes, -1))
        return masked_mean(sizes, batch["valid"])

    def deactivate(self, group: str, condition: Tensor) -> None:
        """Where `condition` holds, freeze a group's weights and moments for the rest of this iteration."""
        active = self.update_rule.flag_of(group)
        active.copy_(active & ~condition)

    def set_group_active(self, group: str, condition: Tensor) -> None:
        """Let a group move in this update only where `condition` holds. Call it at every update."""
        self.update_rule.flag_of(group).copy_(condition)

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """`LightningModule.log`, which works in any hook, and in a traced update."""
        options = dict(zip(_LOG_OPTIONS, args, strict=False), **kwargs)
        if self._traced_log is None:
            log_from_any_hook(self, name, value, **options)
        else:
            self._traced_log(name, value, **options)

    def send_logs_to(self, traced_log: Callable[..., None] | None) -> None:
        """While an update is traced, this function takes the calls of `log`. `None` gives them back to Lightning."""
        self._traced_log = traced_log

    # Building the networks.

    def _take_spaces(self, observation_space: gym.Space[Any] | None, action_space: gym.Space[Any] | None) -> None:
        if observation_space is not None and action_space is not None:
            self.set_spaces(observation_space, action_space)
        elif observation_space is not None or action_space is not None:
            raise ConfigError("Pass both observation_space and action_space, or neither.")

    def set_spaces(
        self, observation_space: gym.Space[Any], action_space: gym.Space[Any], source: str = "the environment"
    ) -> None:
        """Build the policy for these spaces, or, if it is built, refuse any that it does not fit."""
        action_space = within_bounds(action_space, self.action_bounds)
        if self.observation_space is None:
            return self._build_for(observation_space, action_space)
        seen = codec_for(narrowed_like(observation_space, self.observation_space), "obs", self.image_paths())
        acted = codec_for(action_space, "actions")
        if seen.signature() != self.observation_codec.signature():
            raise _misfit("observation", self.observation_space, source, observation_space)
        if acted.describe() != self.action_codec.describe():
            raise _misfit("action", self.action_space, source, action_space)

    def require_spaces(self) -> None:
        """Refuse to go on with a policy that has no networks yet."""
        if self.observation_space is None:
            raise ConfigError(
                "This policy has no networks yet, because it knows no spaces. Fit it, load it "
                "from a checkpoint, or pass observation_space and action_space."
            )

    def _build_for(self, observation_space: gym.Space[Any], action_space: gym.Space[Any]) -> None:
        if early := [name for name in ("encoder", "actor", "critic") if getattr(self, name, None) is not None]:
            raise ConfigError(
                f"{type(self).__name__} sets self.{early[0]} before the spaces are known, and build() would "
                "replace it. Set it in build(), after super().build()."
            )
        images = self.images if self._saved_images is None else self._saved_images
        self.observation_codec = codec_for(observation_space, "obs", images)
        if self._saved_images is None:
            check_images(self.images, self.observation_codec)
        self.action_codec = codec_for(action_space, "actions")
        self.observation_space, self.action_space = observation_space, action_space
        try:
            self._build_all()
        except Exception:
            self._forget_networks()
            raise

    def _build_all(self) -> None:
        codec = self.action_codec
        trees = tree_family(
            codec.space, self.action_tree, self.allow_nop, self.actions_per_step, self.autoregressive_actions
        )
        self.distribution = family_for(codec.columns, codec.kind == "category") if trees is None else trees
        # An environment may declare one action or a whole step's; the policy draws a whole step's either way.
        declares_one = len(getattr(codec, "shape", ())) == 1
        self.action_columns = codec.columns * self.actions_per_step if declares_one else codec.columns
        self.masks = MaskFinder(self.mask_key, codec, self.action_columns)
        memory_tensors = {None: 0, "gru": 1, "lstm": 2}[self.memory_kind]
        self.history = History(
            memory=(self.memory_size,) * memory_tensors,
            action_columns=len(self.action_columns) if self.use_prev_action else 0,
            uses_reward=self.use_prev_reward,
            frames=self.frame_stack,
            agents=(agents := len(self.team_agents)),
            id_digits=(agents - 1).bit_length() if agents > self.most_one_hot_ids else 0,
        )
        self.actor_view = self.critic_view = whole = View(None, self.observation_codec)
        build_within_limits(self, may_only_act=self._saved_keys is not None)
        if self.actor_view is whole and (self.actor_keys or self.critic_keys):
            raise ConfigError(
                f"{type(self).__name__} builds its own networks, so actor_keys and critic_keys would do nothing. "
                "Leave them out, and pick the keys in those networks."
            )
        if self.actor_view.keys is not None and not isinstance(self.encoder, NestedEncoder | KeyFilter):
            self.encoder = KeyFilter(self.actor_view.codec.space, self.encoder)  # a subclass has replaced it
            self._encoder_width = self.measure_width(self.encoder, "encoder")
        asks, critic_encoder = self.images is None, self.privileged_encoder() if self.has_split_views else None
        self.preprocessor = Preprocessor(self.observation_codec, self.encoder, asks, critic_encoder)
        self.actor_preprocessor = Preprocessor(self.actor_view.codec, self.encoder, critic_encoder=critic_encoder)
        if self.samples_by_itself and not self.is_on_policy:
            raise ConfigError("A policy with its own action sampler explores by itself. Leave exploration out.")
        self.exploration.bind(self)
        if isinstance(actor := self._modules.get("actor"), nn.Module):
            actor.register_load_state_dict_pre_hook(_note_loaded_weights)

    def _choose_views(self) -> None:
        """Each network sees the keys that were given for it, or else a checkpoint's, or else those named for it."""
        codec, space = self.observation_codec, self.observation_codec.space
        usual = self._saved_keys or {"actor": default_actor_keys(space), "critic": default_critic_keys(space)}
        keys, mask = self.actor_keys or usual["actor"], find_mask(self.masks.keys, self.blank_observations(1), None)
        if keys is not None and mask is not None and mask[1] not in keys:  # acting needs it
            keys = [*keys, mask[1]]
        self.actor_view = view_of(codec, keys, "actor_keys")
        self.critic_view = view_of(codec, self.critic_keys or usual["critic"], "critic_keys")
        is_chosen = self.actor_keys or self._saved_keys
        self._keys_doubt = None if is_chosen else doubt_about(space, self.actor_view, self.critic_keys)

    def require_clear_views(self) -> None:
        """Refuse to train an actor whose keys are a guess. Until training, a checkpoint may still settle them."""
        if self._keys_doubt is not None:
            raise ConfigError(self._keys_doubt)

    @property
    def has_split_views(self) -> bool:
        """Whether the actor and the critics see different keys."""
        return self.actor_view.paths != self.critic_view.paths

    def privileged_encoder(self) -> nn.Module | None:
        """The encoder of `critic_view`, where that is not the actor's view."""
        return self.critic_encoder or getattr(getattr(self, "critics", None), "encoder", None)

    def _forget_networks(self) -> None:
        self.observation_space = self.action_space = self.critic_encoder = None
        for name in ("encoder", "actor", "critic"):
            setattr(self, name, None)

    def blank_observations(self, rows: int) -> Any:
        """Stored observations of zeros, as tensors."""
        return tree_map(torch.from_numpy, as_tree(self.observation_codec.allocate(rows)))

    def measure_width(self, module: nn.Module, name: str) -> int:
        """The number of features that a module gives. It runs on blank observations, which sizes any lazy layers."""
        if isinstance(module, Encoder):
            return module.out_features
        blank = self.blank_observations(2)
        obs = self.history.recall(blank, self.history.initial(blank), None)["obs"]
        before = dict(module.named_parameters())
        try:
            with self.acting():
                output = module(obs)
        except Exception as error:
            shapes = tree_map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", obs)
            raise ConfigError(
                f"The {name} failed on a batch of two observations, {shapes}: {summarize(error)}"
            ) from error
        refuse_new_parameters(module, before)
        if not isinstance(output, Tensor) or output.dim() != 2 or len(output) != 2:
            raise ConfigError(
                f"The {name} must return a [row, features] tensor, but for two rows it gave {output!r:.80}."
            )
        return output.shape[1]

    def preprocessors(self) -> dict[str, Preprocessor]:
        """By the column of a rollout that each converts."""
        return {"obs": self.preprocessor}

    def image_paths(self) -> list[str]:
        """The fields that are taken for images."""
        return [leaf.path for leaf in self._observed_fields() if leaf.kind == "image"]

    def _observed_fields(self) -> list[Any]:
        return [leaf for each in self.preprocessors().values() for leaf in leaves_of(each.codec)]

    def network_options(self) -> dict[str, Any]:
        """The values of `NETWORK_OPTIONS`, wherever in the chain of constructors they were chosen."""
        own = vars(self) | {"memory": self.memory_kind}
        return {name: own[name] for name in saving.NETWORK_OPTIONS if name in own}

    # Acting.

    @property
    def acting_spec(self) -> ActingSpec:
        """The spaces and options that acting depends on."""
        return ActingSpec(
            name=type(self).__name__,
            observation_codec=self.observation_codec,
            action_codec=self.action_codec,
            action_columns=self.action_columns,
            preprocessor=self.preprocessor,
            history=self.history,
            distribution=self.distribution,
            masks=self.masks,
            mask_key=self.mask_key,
            action_tree=self.action_tree,
            limited_by=self.limited_by,
            team_agents=self.team_agents,
            samples_by_itself=self.samples_by_itself,
            device=self.device,
            dtype=self.dtype,  # type: ignore[arg-type]
        )

    def new_actor(self, explore: bool, agents: Sequence[int] | None = None, **options: Any) -> Actor:
        """An `Actor` that plays for this policy. The arguments are that class's."""
        explore = explore or self.always_explores
        if self.samples_by_itself:
            return SamplerActor(self, explore, agents, sampler=self.sample_actions, **options)
        return Actor(self, explore, agents, **options)

    def as_model(self) -> Model:
        """A view of the networks that act. An overridden `forward` or `features` still runs."""
        if not self.acts_through_model():
            return OverriddenModel(self, self.acting_step)
        reads_features = self.critic is not None and self.critic_encoder is None
        return Model(self, nn.Sequential(self.critic, self.reward_scale) if reads_features else None)  # type: ignore[arg-type]

    def acting_backend(self) -> Backend:
        """The fastest ways to run `as_model`, with the newest weights. It is made again if a module has changed."""
        marks = [self.device, self.acts_through_model(), *fingerprint(self)]
        if self._cached_backend is None or self._cached_backend[0] != marks:
            self._cached_backend = marks, Backend(self.as_model(), self.device)
        elif (cpu_copy := self._cached_backend[1].cpu_copy) is not None:
            cpu_copy.pull()
        return self._cached_backend[1]

    def acting_step(self, inputs: Mapping[str, Any], head: Head | None = None) -> tuple[Tensor, Tensor | None]:
        """`Model.step`, through whatever a subclass overrides."""
        obs, context = network_inputs(inputs)
        if not self.is_plain():
            return self(obs, **context), None if self.memory is None else self.features(obs, **context)[1]
        features, state_out = self.features(obs, **context)
        return (self.actor if head is None else head)(features), state_out

    def is_plain(self) -> bool:
        """Whether `forward` and `value` are just the modules, one after another."""
        cls = type(self)
        return cls.forward is Policy.forward and cls.value is Policy.value and not is_altered(self)

    def acts_through_model(self) -> bool:
        """Whether acting runs the model's modules and nothing else."""
        return type(self).features is Policy.features and "features" not in self.__dict__ and self.is_plain()

    @property
    def acting_codec(self) -> Codec:
        """The codec of what acting needs: the actor's keys, unless a subclass's own code may read others."""
        return self.actor_view.codec if self.acts_through_model() else self.observation_codec

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Evaluation mode without gradients; afterwards each module has the mode that it had."""
        training = [module for module in self.modules() if module.training]
        for module in training:
            module.__dict__["training"] = False  # Module.__setattr__ is slow enough to show in a rollout
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.__dict__["training"] = True

    @property
    def is_on_policy(self) -> bool:
        """Whether actions are drawn from the policy's own distribution."""
        return type(self.exploration) is Exploration

    def acting_exploration(self) -> Exploration:
        """How actors explore now."""
        return self._warm_up_exploration or self.exploration

    def act_at_random(self, is_on: bool) -> None:
        """Have actors explore evenly over the legal actions, where that can be done, or stop that."""
        exploration = None
        if is_on and self.action_codec.bounded and not (self.samples_by_itself or self.autoregressive_actions):
            exploration = Random()
            exploration.bind(self)
        self.__dict__["_warm_up_exploration"] = exploration  # it is no part of the policy, so it is not registered

    def move_exploration(self, timestep: int | None = None) -> None:
        """Set the exploration's schedules for `timestep`; by default, for `global_timestep`."""
        if timestep is None:
            # Recorded data moves no timestep, and a schedule's first value is meant for a policy that knows nothing.
            timestep = sys.maxsize if self.counters.offline else self.counters.timestep
        for module in self.exploration.children():
            if isinstance(module, Schedule):
                module.move_to(timestep, self.counters.horizon or None)

    # Serving: raw observations in, env-ready actions out. The names are RLlib's, and several threads may call at once.

    @property
    def global_timestep(self) -> int:
        """The observations that the policy has explored on, in training and in `compute_actions`."""
        return self.counters.timestep

    @property
    def labels(self) -> Labels:
        """By field, the categories that its numbers stand for, if it has learned from a log that had some."""
        return (self.reading or {}).get("labels", {})

    def is_recurrent(self) -> bool:
        """Whether the policy has a state, which a caller must hand back at the next step."""
        return self.num_state_tensors() > 0

    def num_state_tensors(self) -> int:
        """The length of a state."""
        return len(self.get_initial_state())

    def get_initial_state(self) -> list[np.ndarray]:
        """The state at the start of one episode."""
        self.require_spaces()
        return [part[0, ...] for part in map(Tensor.numpy, self.history.initial(self.blank_observations(1)))]

    def reset_exploration(self) -> None:
        """Start a new episode for the exploration of `compute_actions`, and draw new parameter noise."""
        self._exploration_state = {}
        self.exploration.begin_rollout()

    def compute_single_action(
        self,
        obs: Any,
        state: Sequence[Any] | None = None,
        prev_action: Any = None,
        prev_reward: float | None = None,
        info: Mapping[str, Any] | None = None,
        *,
        explore: bool = True,
        timestep: int | None = None,
        action_mask: Any = None,
        agent: Any = None,
    ) -> Result:
        """Act on one raw observation.

        Args:
            obs: What the environment returned, or the same as JSON's lists and dicts. The policy normalises it.
            state: What the last call returned; `None` at the start of an episode.
            prev_action: The action that was really taken, if it is not the one that the last call returned.
            prev_reward: The last reward, for a policy with `use_prev_reward`.
            info: The environment's, for its `action_mask` or `valid_action_tree`.
            explore: Use the policy's exploration, with torch's global generator; else take the likeliest action.
            timestep: The point in the exploration's schedule; by default `global_timestep`.
            action_mask: True for each legal action, if it is not in `obs` or `info`.
            agent: Whose observation it is. COMA, MAPPO and MultiAgent need to know.

        Returns:
            `(action, state, extras)`. The action is a member of the action space, or with `serves_labels` what the log
            had for it. `extras` has `action_logp`, `action_prob`, `action_dist_inputs`, `vf_preds` with a critic,
            and `invalid_action_mask` with a mask.
        """
        request = Request.of_one(obs, state, prev_action, prev_reward, info, action_mask, agent)
        actions, state_out, extras = self._serve(request, explore, timestep)
        extras = {name: column[0] for name, column in extras.items()}
        return self.action_codec.split(actions)[0], [part[0, ...] for part in state_out], extras

    def compute_actions(
        self,
        obs_batch: Any,
        state_batches: Sequence[Any] | None = None,
        prev_action_batch: Any = None,
        prev_reward_batch: Any = None,
        info_batch: Sequence[Mapping[str, Any]] | None = None,
        *,
        explore: bool = True,
        timestep: int | None = None,
        agents: Sequence[Any] | None = None,
    ) -> Result:
        """`compute_single_action` for many at once, in one forward pass.

        Observations and actions are a list, or batched as a Gymnasium vector environment batches them.
        The results are batched in that way, in the order of the requests.
        """
        request = Request(obs_batch, state_batches, prev_action_batch, prev_reward_batch, info_batch, None, agents)
        return self._serve(request, explore, timestep)

    def compute_actions_from_input_dict(
        self, input_dict: Mapping[str, Any], *, explore: bool = True, timestep: int | None = None
    ) -> Result:
        """`compute_actions` on a dict.

        It reads `obs`, `state_in_0`, …, `prev_actions`, `prev_rewards`, `infos`, `action_mask` and `agents`.
        """
        states = [input_dict[name] for index in range(len(input_dict)) if (name := f"state_in_{index}") in input_dict]
        others: Any = map(input_dict.get, ("prev_actions", "prev_rewards", "infos", MASK_KEY, "agents"))
        return self._serve(Request(input_dict["obs"], states, *others), explore, timestep)

    def _serve(self, request: Request, explore: bool, timestep: int | None) -> Result:
        self.require_spaces()
        explore = explore or self.always_explores
        with self.lock:
            if explore:
                self.move_exploration(timestep)
            actions, state, extras = serving.act(self, request, explore, self._exploration_state)
            if explore:
                self.counters.timestep += len(extras["normalized_actions"])
                self.counters.updates_at_sampling = self.counters.updates
        return actions, state, extras

    def compute_log_likelihoods(
        self,
        actions: Any,
        obs_batch: Any,
        state_batches: Sequence[Any] | None = None,
        prev_action_batch: Any = None,
        prev_reward_batch: Any = None,
        actions_normalized: bool = False,
        *,
        info_batch: Sequence[Mapping[str, Any]] | None = None,
        invalid_action_mask: Any = None,
        agents: Sequence[Any] | None = None,
    ) -> np.ndarray:
        """The log-probability of each action under the policy's own distribution; for DQN and TD3, its exploration's.

        Actions are in the environment's units, as `compute_actions` returns them, or with `actions_normalized`
        in the policy's, as a rollout and `extras["normalized_actions"]` hold them. Only those can tell what a
        clipped sample was. For a tree, pass the `invalid_action_mask` from `extras`.
        """
        self.require_spaces()
        context = state_batches, prev_action_batch, prev_reward_batch, info_batch, invalid_action_mask, agents
        with self.lock, self.acting():
            request, state = Request(obs_batch, *context), dict(self._exploration_state)
            return serving.log_likelihoods(self, request, actions, actions_normalized, state)

    def compute_agent_actions(
        self,
        observations: Mapping[Any, Any],
        states: Mapping[Any, Any] | None = None,
        prev_rewards: Mapping[Any, float] | None = None,
        infos: Mapping[Any, Any] | None = None,
        *,
        explore: bool = True,
        timestep: int | None = None,
    ) -> tuple[dict[Any, Any], dict[Any, Any], dict[Any, Any]]:
        """`compute_single_action` for each agent in `observations`, in one forward pass for each policy.

        Everything is keyed by agent, as PettingZoo has it. An agent with no entry in `states` starts an episode.
        The states that come back include those of the agents that did not act.
        """
        agents, states = list(observations), states or {}
        given = [[(table or {}).get(agent) for agent in agents] for table in (states, prev_rewards, infos)]
        results = serving.act_by_agent(
            self, agents, list(observations.values()), *given, explore=explore, timestep=timestep
        )
        actions, new_states, extras = (dict(zip(agents, column, strict=True)) for column in results)
        return actions, {**states, **new_states}, extras

    def save(self, path: PathOrUrl) -> None:
        """Write the policy and its optimizers' state to a file that `rp.load` reads. It needs no Trainer."""
        with self.lock:
            write_checkpoint(saving.checkpoint_of(self), path)

    def export_model(self, export_dir: PathOrUrl, onnx: int | bool | None = None) -> AnyPath:
        """Write `model.pt2` for `torch.export.load`, or with an opset as `onnx`, `model.onnx`. Returns the file."""
        path = as_path(export_dir) / ("model.onnx" if onnx else "model.pt2")
        with self.lock:
            export(self, path, DEFAULT_OPSET if onnx is True else count("onnx", onnx) if onnx else None)
        return path

    # Learning in a loop of the user's own. These names are RLlib's too.

    def learn_on_batch(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """One gradient update on what `postprocess_trajectory` gave. Returns what `compute_gradients` does."""
        with self.lock:
            batch, custom = self.as_stored_batch(batch), dict[str, Any]()
            self.on_learn_on_batch(batch, custom)
            gradients, info = self.compute_gradients(batch)
            self.apply_gradients(gradients)
            return info | {"custom_metrics": custom, "num_grad_updates_lifetime": self.counters.updates}

    def compute_gradients(self, batch: Mapping[str, Any]) -> tuple[Gradients, dict[str, Any]]:
        """The clipped gradients of the loss, and a report. No weight changes.

        The report has `learner_stats`, `num_agent_steps_trained`, `num_grad_updates_lifetime`, and
        `diff_num_grad_updates_vs_sampler_policy`: the updates since the policy last explored, or since
        the batch's own `num_grad_updates` column, if it has one.
        """
        with self.lock:
            batch, counters = self.as_minibatch(self.as_stored_batch(batch)), self.counters
            gradients, statistics = self.update_rule.checked_gradients(batch)
            sampled_at: float = counters.updates_at_sampling
            if "num_grad_updates" in batch:
                sampled_at = batch["num_grad_updates"].double().mean().item()
            return gradients, {
                "learner_stats": statistics,
                "num_agent_steps_trained": int(batch["valid"].sum()),
                "num_grad_updates_lifetime": counters.updates,
                "diff_num_grad_updates_vs_sampler_policy": counters.updates - sampled_at,
            }

    def apply_gradients(self, gradients: Sequence[Any]) -> None:
        """Step every optimizer with the gradients (tensors or arrays) that `compute_gradients` gave."""
        with self.lock, torch.no_grad():
            if self.is_long_run and "lr" in self.unset:  # the run has left the optimizer with a rate near 0
                self.update_rule.move_rates()
            self.update_rule.step_optimizers(gradients)
            self.after_update()
            self.counters.updates += 1

    def current_optimizers(self) -> list[Optimizer]:
        """Those of the Trainer that last fitted this policy; without one, the policy's own."""
        return self.update_rule.optimizers()

    def get_weights(self) -> dict[str, np.ndarray]:
        """Copies of the weights and the normalisers' statistics."""
        with self.lock:
            return {name: tensor.cpu().numpy().copy() for name, tensor in self.state_dict().items()}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Copy in what `get_weights` gave."""
        self.require_spaces()
        with self.lock:
            self.load_state_dict({name: torch.as_tensor(array) for name, array in weights.items()})

    def get_state(self) -> dict[str, Any]:
        """Copies of the weights, every optimizer's state, the exploration's state, the counters and any labels."""
        with self.lock:
            optimizers = [optimizer.state_dict() for optimizer in self.current_optimizers()]
            return {
                "weights": self.get_weights(),
                "optimizers": tree_map(lambda x: x.cpu().clone() if isinstance(x, Tensor) else x, optimizers),
                "exploration": copy.deepcopy(self._exploration_state),
                "counters": asdict(self.counters),
                "global_timestep": self.global_timestep,
                "limited_by": self.limited_by,
                "reading": copy.deepcopy(self.reading),
                "serves_labels": self.serves_labels,
            }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Copy in what `get_state` gave."""
        with self.lock:
            self.set_weights(state["weights"])
            for optimizer, saved in zip(self.current_optimizers(), state["optimizers"], strict=True):
                optimizer.load_state_dict(copy.deepcopy(saved))
            self._exploration_state = copy.deepcopy(state["exploration"])
            steps = dict.fromkeys(("agent_steps", "agent_steps_trained"), state["counters"]["env_steps"])
            self.counters = Counters(**steps | state["counters"] | {"timestep": state["global_timestep"]})
            self.limited_by = state["limited_by"]
            self.reading, self.serves_labels = copy.deepcopy(state.get("reading")), bool(state.get("serves_labels"))

    # Agents. In a multi-agent environment a lone policy plays them all; `MultiAgent` overrides that.

    def map_agents(self, spaces: AgentSpaces) -> PolicyMapping:
        """Who plays which agent. It builds the networks, or refuses agents that they do not fit."""
        agents = self.set_agents(spaces, spaces.agents, f"one {type(self).__name__}")
        return PolicyMapping([PolicyGroup("", self, agents)], [dict.fromkeys(spaces.agents, 0)])

    def adopt_mapping(self, mapping: PolicyMapping, spaces: AgentSpaces) -> None:
        """Tell each learner which agents it will train on. Evaluation does not call this."""
        for group in mapping.groups:
            if group.policy in self.possible_learners().values():
                group.policy.train_with(spaces, group.agents, group.name or type(self).__name__)

    def set_agents(self, spaces: AgentSpaces, agents: Sequence[Any], who: str) -> list[Any]:
        """`set_spaces`, for agents that share the policy that `who` names. Returns them in the policy's order."""
        refuse_unequal(spaces, agents, self.observation_space, who)
        self.set_spaces(spaces.observations[agents[0]], spaces.actions[agents[0]], str(agents[0]))
        return list(agents)

    def train_with(self, spaces: AgentSpaces, agents: Sequence[Any], who: str) -> None:
        """The policy is to learn from these agents. It may refuse some that it could play."""

    def current_learners(self) -> dict[str, "Policy"]:
        """The policies that learn in this iteration, by name."""
        return {"": self}

    def possible_learners(self) -> dict[str, "Policy"]:
        """The policies that may learn at some point of this run."""
        return self.current_learners()

    def learner_names(self) -> list[str]:
        """The policies whose return is the score: those that learn, or have learned in this run."""
        return list(self.current_learners())

    def policy_of(self, agent: Any) -> "Policy":
        """The policy that plays `agent`."""
        return self

    def only_policy(self, name: str | None = None) -> "Policy":
        """The member of this name; without a name, the one policy that was trained."""
        if name is not None:
            raise ConfigError(
                f"policy={name} picks a member of a MultiAgent, but this is a lone {type(self).__name__}."
            )
        return self

    def on_policy_learners(self) -> dict[str, "Policy"]:
        """The policies, by name, whose loss now reads the actions that they have just drawn."""
        kind = "rollout" if (data := self._rl_datamodule) is None else data.kind
        learners = self.current_learners().items()
        return {name: learner for name, learner in learners if (learner.learns_from or kind) == "rollout"}

    # A run, in order. The DataModule and `UpdateHooks` call these.

    def take_spaces_of(self, data: LightningDataModule | None) -> None:
        """Build the policy for a DataModule, or refuse one that it does not fit. A user's own may just have spaces."""
        if isinstance(data, TrainingData):
            data.prefer_spaces_of(self)
            if (spaces := data.agent_spaces(self.reads_state)) is not None:
                return self.adopt_mapping(self.map_agents(spaces), spaces)
            if data.infers_spaces and self.observation_space is not None:
                return  # a built policy's spaces are better than a guess, and the data is checked against them
        if hasattr(data, "observation_space"):
            self.set_spaces(data.observation_space, data.action_space)  # type: ignore[union-attr]

    def prepare_for(self, data: LightningDataModule | None, trainer: Trainer) -> None:
        """`take_spaces_of`, and then let the DataModule refuse the policy."""
        if trainer.precision in ("16-true", "bf16-true"):
            refuse_half_precision(f"precision={trainer.precision}")
        self.counters.offline = isinstance(data, TrainingData) and data.kind == "offline"
        self.take_spaces_of(data)
        if not isinstance(data, TrainingData):
            return
        self._choose_defaults(data, None if self.counters.offline else getattr(trainer, "total_steps", None))
        data.check_policy(self, getattr(trainer, "total_steps", None))
        if data.env_factory is not None:
            learners = self.possible_learners().values()
            wrappers = TrainingWrappers.of(data.env_factory, any(learner.use_prev_reward for learner in learners))
            for learner in learners:
                learner.training_wrappers = wrappers

    def _choose_defaults(self, data: TrainingData, total_steps: int | None) -> None:
        """A run chooses when it begins. A rate and a minibatch size suit each other, so both must be left to us."""
        table = self.long_run_defaults(total_steps or LONG_RUN)
        if table and not self.counters.env_steps:
            self.is_long_run = (total_steps or 0) > LONG_RUN and "lr" in self.unset and "minibatch_size" in data.unset
        defaults = table if self.is_long_run and total_steps else {}
        self.use_defaults(defaults)
        data.use_defaults({name.removeprefix("data."): defaults[name] for name in defaults if name.startswith("data.")})

    @property
    def _rl_datamodule(self) -> "TrainingData | None":
        """The Trainer's DataModule, if it is one of ours."""
        data = getattr(self._trainer, "datamodule", None)
        return data if isinstance(data, TrainingData) else None

    def note_masks(self, limited_by: str | None) -> None:
        """The environment gives a `"mask"`, a `"tree"` or neither."""
        self.limited_by = limited_by

    def note_wrappers(self, outside_wrappers: Sequence[str]) -> None:
        """These wrappers change what the policy sees or does."""
        self.outside_wrappers = tuple(outside_wrappers)

    def note_reading(self, reading: dict[str, Any] | None) -> None:
        """This is how its recorded data was read."""
        self.reading = reading

    def note_steps(self, rollout: Batch) -> None:
        """These steps, played or demonstrated, enter the run's replay for the first time. All ranks call this."""

    def note_data_kind(self) -> None:
        """Measure the run's progress in updates if the data is offline, and otherwise in environment steps."""
        self.counters.offline = (data := self._rl_datamodule) is not None and data.kind == "offline"

    def begin_run(self) -> None:
        """Training starts, with any checkpoint restored."""
        trainer = self.trainer
        self._parameters_at_start, self._counted_step = dict(self.named_parameters()), trainer.global_step
        if folder := getattr(trainer, "timeline_dir", None) or os.environ.get("RLPOLICY_TIMELINE_DIR"):
            self.timeline = Timeline(as_path(folder) / f"timeline-{os.getpid()}-rank{trainer.global_rank}.json")
        self.statistics.take_means()  # whatever an interrupted run left
        for name, learner in self.possible_learners().items():
            learner.require_clear_views()
            if (data := self._rl_datamodule) is not None:
                learner.serves_labels = bool(learner.labels) and self.counters.offline and data.env_factory is None
            if (
                learner.has_split_views
                or learner.actor_view.keys
                or default_critic_keys(learner.observation_codec.space)
            ):
                critic = f", and the critic sees {learner.critic_view}" if learner.update_rule.has_critic else ""
                trainer.print(printable(f"The actor{f' of {name}' if name else ''} sees {learner.actor_view}{critic}."))

    def forget_episodes(self) -> None:
        """The environments were reset, so the next rollout continues no episode."""
        self.reward_scale.forget_episodes()

    def reward_sums(self) -> dict[str, Tensor | None]:
        """Each reward scale's sums over this rank's unfinished episodes, by module name."""
        return {name: m.unfinished_sums for name, m in self.named_modules() if isinstance(m, RewardScale)}

    def load_reward_sums(self, sums: Mapping[str, Tensor | None]) -> None:
        """Go on with the episodes that `reward_sums` was taken in."""
        for name, module in self.named_modules():
            if isinstance(module, RewardScale):
                module.unfinished_sums = sums.get(name)

    def begin_iteration(self, horizon: int | None) -> None:
        """Fix what must not change between acting and the loss: schedules and normalisers."""
        self.update_rule.activate_groups()
        counters = self.counters
        counters.horizon, counters.updates_at_sampling = horizon or 0, counters.updates
        for module in self.modules():
            if isinstance(module, Schedule):
                module.move_to(counters.steps, horizon)
            elif isinstance(module, ObservationNormalizer):
                module.refresh()
        self.move_exploration()
        self.exploration.begin_rollout()
        self.update_rule.move_rates()

    def store_observations(self, rollout: Batch, learns: bool = True) -> Batch:
        """A collector's rollout, with its raw observations in stored form. All ranks call this together."""
        for name, preprocessor in self.preprocessors().items():
            keys, as_array = [key for key in (name, f"new_{name}") if key in rollout], partial(Tensor.numpy, force=True)
            if learns and not preprocessor.is_settled:
                for key in keys:
                    preprocessor.observe(_each_leaf(as_array, rollout[key]), as_array(rollout["valid"]))
                self.settle(preprocessor)
            if rollout["valid"].is_cpu:  # elsewhere it is a tensor simulator's, which is in stored form already
                for key in keys:
                    rollout[key] = _each_leaf(torch.from_numpy, preprocessor(_each_leaf(Tensor.numpy, rollout[key])))
        return rollout

    def settle(self, preprocessor: Preprocessor) -> None:
        """Call `Preprocessor.settle`.

        A user's subclass may read a batch's observations, so for it they are shifted only if float32 would lose them.
        """
        was_centred = preprocessor.is_centred
        preprocessor.settle(only_if_lost=not type(self).__module__.startswith("rlpolicy.algorithms."))
        if preprocessor.is_centred and not was_centred and self._trainer is not None:
            paths = ", ".join(path for path, own in preprocessor.normalizers.items() if own.origin is not None)
            self.trainer.print(
                f"In batches, {paths} is measured from its normaliser's origin, as float32 would blur it."
            )

    def postprocess_among(self, rollout: Batch, other_agents: OtherAgents | None) -> Batch:
        """`postprocess_rollout`, with the other agents' steps at hand for `postprocess_trajectory`."""
        self._other_agents = other_agents
        try:
            return self.postprocess_rollout(rollout)
        finally:
            self._other_agents = None

    @property
    def has_own_postprocessing(self) -> bool:
        """Whether its class overrides either of the postprocessing hooks."""
        hooks = ("postprocess_rollout", "postprocess_trajectory")
        return any(getattr(type(self), hook) is not getattr(Policy, hook) for hook in hooks)

    @property
    def steps_per_row(self) -> int:
        """The steps in one row of a minibatch."""
        return 1 if self.memory is None else self.max_seq_len

    def count_steps(self, stats: RolloutStats) -> None:
        """Count an iteration's steps and episodes, on all ranks."""
        self.rollout_stats = RolloutStats(0, [], [], stats.seconds)
        for rank in from_all_ranks(stats):
            self.rollout_stats.add(rank)
        self.counters.add(self.rollout_stats)
        self.counters.iterations += 1

    def finish_iteration(self) -> None:
        """The iteration's updates are done. Check them, call `end_iteration`, and set `last_iteration`."""
        trainer, counters = self.trainer, self.counters
        loader = trainer.train_dataloader
        # Like the normalisers, a user's BatchNorm changes only between an iteration's updates and the next rollout.
        iteration = getattr(loader, "iteration", None)
        for name, learner in self.on_policy_learners().items():
            if iteration is not None and (layers := running_layers(learner)):
                move_running_statistics(learner, layers, iteration.samplers[name].minibatch(0))
        if getattr(trainer.strategy.model, "broadcast_buffers", False):  # DDP does so only before each loss
            copy_from_first_rank(list(self.buffers()))
        data_metrics = loader.end_iteration() if hasattr(loader, "end_iteration") else None  # type: ignore[union-attr]
        self._count_updates()
        refuse_new_parameters(self, self._parameters_at_start)
        means = self.statistics.take_means(of_all_ranks=True)
        bad = [name for name, value in means.items() if not math.isfinite(value)]
        if any(map(is_vital, bad)):
            raise NonFiniteError(
                f"The loss or its gradient is NaN or infinite in iteration {counters.iterations:,}, at step "
                f"{counters.steps:,}, in: {', '.join(bad)}. No such gradient was applied, and the last "
                "checkpoint stays. Try a lower lr, or check the terms named."
            )
        self.end_iteration(means)
        self.last_iteration = IterationReport(means, data_metrics or {})

    def _count_updates(self) -> None:
        if self._counted_step is not None:
            updates, self._counted_step = self.trainer.global_step - self._counted_step, self.trainer.global_step
            self.counters.updates += updates
            self.counters.offline_updates += updates if self.counters.offline else 0

    def logged_schedules(self) -> dict[str, Schedule]:
        """The scheduled settings, by the name under which they are logged."""
        return {module.name: module for module in self.modules() if isinstance(module, Schedule)}

    def end_run(self) -> None:
        """Training has ended, or has failed."""
        self._count_updates()
        self._counted_step, self._parameters_at_start = None, {}
        timeline, self.timeline = self.timeline, None
        if timeline is not None:
            timeline.write()

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        close_group_at_exit()
        data = getattr(self.trainer, "datamodule", None)
        if stage == "fit":
            self.prepare_for(data, self.trainer)
        elif self._counted_step is not None or (isinstance(data, TrainingData) and data.is_training):
            raise ConfigError(
                f"trainer.{stage} cannot use a policy or a DataModule that is in the middle of a fit. Set "
                "eval_every_steps, or call rp.evaluate(policy, env) in your callback."
            )
        elif self.observation_space is None:  # any built policy can be evaluated, whatever it learns from
            self.take_spaces_of(data)
        self.require_spaces()
        prepare_logging(self)
        # Ours go first, so that every other callback sees this iteration's weights and metrics.
        trainer: Any = self.trainer
        ours = [
            next((callback for callback in trainer.callbacks if isinstance(callback, kind)), None) or kind()
            for kind in (UpdateHooks, MetricsCallback, ValidateAfterIteration)
        ]
        trainer.callbacks = [*ours, *(callback for callback in trainer.callbacks if callback not in ours)]

    def configure_callbacks(self) -> list[Callback]:
        return [UpdateHooks(), MetricsCallback()]

    def validation_step(self, batch: Mapping[str, float], batch_idx: int) -> None:
        """Log the scores that the DataModule's loader has measured."""
        log_scores(self, batch)

    def test_step(self, batch: Mapping[str, float], batch_idx: int) -> None:
        """Log the scores that the DataModule's loader has measured."""
        log_scores(self, batch)

    def on_validation_model_zero_grad(self) -> None:
        """The last update's `.grad` stays, for callbacks to read at the iteration's end."""

    def configure_optimizers(self) -> Any:
        return self.update_rule.default_optimizer()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        self.update_rule.clip(optimizer, gradient_clip_val)
        if gradient_clip_val:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def train(self, mode: bool = True) -> Self:
        """Target networks stay in evaluation mode, so that dropout and batch statistics leave targets alone."""
        super().train(mode)
        for module in self.modules():
            if "_is_target" in vars(module):
                module.eval()
        return self

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._count_updates()  # an iteration may be under way
        saving.refuse_non_finite(self, checkpoint["state_dict"])
        if "hyper_parameters" in checkpoint:
            checkpoint["hyper_parameters"] = record(checkpoint["hyper_parameters"])["init_args"]
        checkpoint.setdefault(KEY, {}).update(self.checkpoint_section(), format_version=FORMAT_VERSION)
        if (data := self._rl_datamodule) is not None:
            counters = replace(self.counters)
            if data.uncounted is not None:
                for _ in range(self.trainer.world_size):  # every rank has as many, or near enough
                    counters.add(data.uncounted)
            checkpoint[KEY].update(counters=asdict(counters), data=data.arguments)
        checkpoint.update(loadable(checkpoint))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        section = section_of(checkpoint)
        try:
            self.take_description(section)
        except RLPolicyError:
            raise
        except (KeyError, TypeError, ValueError, AssertionError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"The checkpoint's spaces or counters are damaged: {error!r}.") from error
        if self.strict_loading:
            saving.refuse_other_shapes(checkpoint["state_dict"], self.state_dict())
        end_the_iteration(checkpoint)
        if self._trainer is not None and self._trainer.evaluating:  # or the data's next fit would go on from there
            checkpoint.pop(type(self._rl_datamodule).__qualname__, None)
        for name, description in section.get("members", {"": section}).items():
            member = self.only_policy(name) if name else self
            member.take_former_settings(description, checkpoint.get("hyper_parameters", {}))
        if len(states := checkpoint.get("optimizer_states", ())) == 1:
            sizes = {name: len(group) for name, group in self.update_rule.trained_groups().items()}
            checkpoint["optimizer_states"] = [self.update_rule.regrouped(upgrade_optimizer_state(states[0], sizes))]

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Any, map_location: Any = None, strict: bool | None = None, **overrides: Any
    ) -> Self:
        """`rp.load`. Lightning's own would pass the file's words to the constructor, which imports what they name."""
        if overrides.pop("hparams_file", None) is not None:
            raise ConfigError("load_from_checkpoint takes no hparams_file. Pass the options as keyword arguments.")
        overrides.pop("weights_only", None)  # a checkpoint is never read in any other way
        checkpoint = read_checkpoint(checkpoint_path)
        policy = saving.restore(checkpoint, saving.class_to_load(checkpoint, cls), overrides, strict)
        return policy.to(map_location) if isinstance(map_location, str | int | torch.device) else policy

    # The policy's section of a checkpoint.

    def describe_call(self) -> dict[str, Any]:
        """The class and the arguments that would build this policy again."""
        return {"class": f"{type(self).__module__}.{type(self).__qualname__}", **record(self.init_args)}

    def checkpoint_section(self) -> dict[str, Any]:
        """All that a checkpoint holds of the policy beside its tensors, as plain data."""
        return {
            "policy": self.describe_call(),
            "spaces": {"observation": self.observation_codec.describe(), "action": self.action_codec.describe()},
            "counters": asdict(self.counters),
            "limited_by": self.limited_by,
            "reading": self.reading,
            "serves_labels": self.serves_labels,
            "outside_wrappers": list(self.outside_wrappers),
            "training_wrappers": None if self.training_wrappers is None else asdict(self.training_wrappers),
            "networks": record(self.network_options())["init_args"],
            "images": self.image_paths(),
            "keys": {"actor": self.actor_view.keys, "critic": self.critic_view.keys},
            "mask_key": self.mask_key,
            "former_settings": self.former_settings,
            "is_long_run": self.is_long_run,
        }

    @classmethod
    def arguments_from(cls, saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        """A checkpoint's `describe_call` under a user's `overrides`."""
        return saving.saved_arguments(saved, overrides)

    def restore_from(self, checkpoint: dict[str, Any], strict: bool | None = None) -> None:
        """Take a checkpoint's networks, weights and optimizer state, with no Trainer."""
        if strict is not None:
            self.strict_loading = strict
        self.on_load_checkpoint(checkpoint)
        self.load_state_dict(checkpoint["state_dict"], strict=self.strict_loading)
        self.update_rule.load_optimizer_states(checkpoint.get("optimizer_states", ()))

    def take_description(self, section: Mapping[str, Any]) -> None:
        """Build the networks that `checkpoint_section` wrote of, and take its counters."""
        if "members" in section:
            raise CheckpointError("The checkpoint holds a MultiAgent. Leave the model's class as it was.")
        counters = Counters(**section["counters"])
        self.take_networks(section)
        saving.refuse_other_keys(self, section, "critic")
        if counters.updates or counters.iterations:
            for preprocessor in self.preprocessors().values():
                preprocessor.keep_as_trained()
        if self.mask_key is None and (mask_key := section["mask_key"]) is not None:
            self.mask_key = str(mask_key) if mask_key else False
            self.masks = MaskFinder(self.mask_key, self.action_codec, self.action_columns)
        self.counters, self.limited_by = counters, section["limited_by"]
        self.is_long_run = None if (is_long := section.get("is_long_run")) is None else bool(is_long)
        self.reading = section["reading"] and dict(section["reading"])
        self.serves_labels = bool(section.get("serves_labels"))
        self.outside_wrappers = tuple(section["outside_wrappers"])
        self.training_wrappers = TrainingWrappers.from_checkpoint(section)
        with suppress(ConfigError):  # a share of a run that has not begun
            self.move_exploration()  # log-likelihoods may depend on it

    def take_networks(self, section: Mapping[str, Any]) -> None:
        """Build the networks that a `checkpoint_section` describes, or check that the existing ones match it."""
        with warnings.catch_warnings(action="ignore"):
            spaces = [space_from(section["spaces"][name]) for name in ("observation", "action")]
        self._take_fields(section["images"], section["keys"])
        self.set_spaces(spaces[0], spaces[1], "the checkpoint")
        if self.action_codec.describe() != codec_for(spaces[1], "actions").describe():  # action_bounds has cut it
            raise _misfit("action", self.action_space, "the checkpoint", spaces[1])
        saving.refuse_other_options(self, section)
        saving.refuse_other_keys(self, section, "actor")

    def _take_fields(self, images: Sequence[str], keys: Mapping[str, Keys]) -> None:
        """Take a checkpoint's choice of images and of each network's keys. Networks that differ are built again."""
        self._saved_keys, self._keys_doubt = keys, None
        if self.observation_space is None or self.action_space is None:
            self._saved_images = list(images)
            return
        views = [
            (self.actor_keys, self.actor_view, keys["actor"]),
            (self.critic_keys, self.critic_view, keys["critic"]),
        ]
        has_other_keys = any(given is None and view.keys != saved for given, view, saved in views)
        if has_other_keys or any((leaf.kind == "image") != (leaf.path in images) for leaf in self._observed_fields()):
            spaces, self._saved_images = (self.observation_space, self.action_space), list(images)
            self._forget_networks()
            self._build_for(*spaces)

    def take_former_settings(self, description: Mapping[str, Any], hparams: Mapping[str, Any]) -> None:
        """Keep a saved run from getting a new default halfway: options that nobody has chosen stay as they were."""
        for name, value in saved_former_settings(description, hparams, self.former_defaults).items():
            if name not in self.given_options and getattr(self, name) is None:
                setattr(self, name, value)
            if getattr(self, name) == value:
                self.former_settings[name] = value
        for arguments in (self.init_args, self.hparams, self._hparams_initial):
            arguments.update({name: value for name, value in self.former_settings.items() if name in arguments})

    def take_first_weights(self, weights: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
        """Start from some of another policy's weights. `description` is that policy's `checkpoint_section`."""
        self.load_state_dict(self.state_dict() | dict(weights))
        self.preprocessor.keep_as_trained()
        self.limited_by = description.get("limited_by") or self.limited_by
        if reading := description.get("reading"):  # it says what the observations and actions stand for
            self.reading = {name: reading[name] for name in ("schema", "labels") if name in reading}

    @property
    def is_warm_started(self) -> bool:
        """Whether weights have been loaded into its actor, alone or with the rest."""
        return getattr(self._modules.get("actor"), "_has_loaded_weights", False)


def _checked_tree_mode(mode: str | None, allow_nop: bool, draws: int, is_autoregressive: bool) -> str | None:
    if mode is None and (draws > 1 or not allow_nop):
        mode = "conditional"
    if is_autoregressive and draws == 1:
        raise ConfigError("autoregressive_actions links the draws of one step, so actions_per_step must be above 1.")
    if mode == "none" and not allow_nop:
        raise ConfigError("allow_nop=False is a mask, and action_tree='none' masks nothing. Change one of them.")
    return None if mode is None else choice("action_tree", mode, TREE_MODES)


def _checked_bounds(bounds: Any) -> list[float] | None:
    if bounds is None:
        return None
    pair = bounds if isinstance(bounds, list | tuple) else [-number("action_bounds", bounds), bounds]
    pair = [number("Each of action_bounds", bound, -1e29, 1e29) for bound in pair]
    if len(pair) != 2 or pair[0] >= pair[1]:
        raise ConfigError(f"action_bounds must be a positive number or [low, high], but it is {bounds!r}.")
    return pair


def _note_loaded_weights(actor: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    if any(key.startswith(prefix) for key in state_dict):
        vars(actor)["_has_loaded_weights"] = True


def _each_leaf(function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(function, tree) if isinstance(tree, dict | tuple) else function(tree)


def _misfit(kind: str, own: Any, source: str, other: Any) -> ConfigError:
    fix = "Use the environment, env_kwargs and wrappers that the policy was trained with."
    have_keys = isinstance(own, gym.spaces.Dict) and isinstance(other, gym.spaces.Dict)
    if kind == "observation" and have_keys and set(own) != set(other):
        fix = (
            "Their keys differ. Give both runs the same observation_keys; on recorded data too, where every "
            "recorded key is used unless that is set."
        )
    return ConfigError(f"The policy's {kind} space is {own}, but that of {source} is {other}. {fix}")
