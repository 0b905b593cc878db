"""The base class of every algorithm."""

import warnings
from dataclasses import asdict
from typing import Any, Self

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.optim import Optimizer

from rlpolicy.arguments import by_name, positive_or_none, record
from rlpolicy.batch import Batch
from rlpolicy.checkpoints.format import FORMAT_VERSION, KEY, end_the_iteration, loadable, section_of
from rlpolicy.errors import CheckpointError, ConfigError, NonFiniteError, did_you_mean
from rlpolicy.networks.encoders import Encoder
from rlpolicy.networks.normalizers import ObservationNormalizer
from rlpolicy.policy.acting import ActingModule
from rlpolicy.policy.gradients import clip_factor, gradient_statistics, should_update
from rlpolicy.policy.metrics import MetricsCallback
from rlpolicy.policy.statistics import Counters, Experience, Statistics
from rlpolicy.ranks import from_all_ranks
from rlpolicy.schedules import Schedule, Scheduled
from rlpolicy.spaces import space_from

SPACE_ARGUMENTS = ("observation_space", "action_space")


class Policy(ActingModule):
    """Acts, postprocesses rollouts, and holds a loss in `training_step`.

    A subclass defines `build` and `training_step`, and usually `postprocess_rollout`. Its networks are
    built when the spaces arrive: from the DataModule, from a checkpoint, or through `set_spaces`.

    Args:
        lr: Adam's learning rate, or a schedule of it.
        grad_clip: The largest gradient norm of each parameter group; `None` turns clipping off.
    """

    _init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Only here is the outermost call visible, which is the one that `rp.load` must repeat.
        policy = super().__new__(cls)
        arguments = by_name(cls, args, kwargs)
        policy.__dict__["_init_args"] = {k: v for k, v in arguments.items() if k not in SPACE_ARGUMENTS}
        return policy

    def __init__(self, lr: Scheduled = 3e-4, grad_clip: float | None = None) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=SPACE_ARGUMENTS)
        self.lr = Schedule("lr", lr)
        self.grad_clip = positive_or_none("grad_clip", grad_clip)
        self.counters = Counters()
        self.statistics = Statistics()
        self.experience: Experience | None = None
        self.step_rows = torch.ones(())
        self.groups: dict[str, list[nn.Parameter]] = {}
        self.active: dict[str, Tensor] = {}

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if data is not None and hasattr(data, "observation_space"):
            self.set_spaces(data.observation_space, data.action_space)
        self.require_spaces()
        # It goes first, so that every other callback sees this iteration's metrics.
        trainer: Any = self.trainer
        found = [callback for callback in trainer.callbacks if isinstance(callback, MetricsCallback)]
        trainer.callbacks = [*(found or [MetricsCallback()]), *(c for c in trainer.callbacks if c not in found)]

    # A DataModule calls the next four methods; the first three once an iteration, in this order.

    def begin_iteration(self, horizon: int | None) -> None:
        """Fix what must not change between acting and the loss: schedules and normalisers."""
        self._find_groups()
        for module in self.modules():
            if isinstance(module, Schedule):
                module.move_to(self.counters.env_steps, horizon)
            elif isinstance(module, ObservationNormalizer):
                module.refresh()
        for optimizer in self._trainer.optimizers if self._trainer else ():
            for group in optimizer.param_groups:
                # A rate that a scheduler or the user has changed is theirs from then on.
                if group["lr"] == group.get("scheduled_lr"):
                    group["lr"] = group["scheduled_lr"] = self.lr.value

    def postprocess_rollout(self, rollout: Batch) -> Batch:
        """Add what the loss needs to `[time, env]` columns. It runs in evaluation mode, without gradients."""
        if isinstance(self.encoder, Encoder):
            self.encoder.observe(rollout["obs"], rollout["valid"])
        return rollout

    def record_experience(self, experience: Experience) -> None:
        """Count an iteration's steps and episodes, on all ranks."""
        ranks = from_all_ranks(experience)
        self.experience = Experience(
            sum(rank.env_steps for rank in ranks),
            [value for rank in ranks for value in rank.returns],
            [value for rank in ranks for value in rank.lengths],
            experience.seconds,
        )
        self.counters.env_steps += self.experience.env_steps
        self.counters.episodes += len(self.experience.returns)
        self.counters.iterations += 1

    def forget_episodes(self) -> None:
        """The environments were reset, so the next rollout continues no episode."""
        self.reward_scale.forget_episodes()

    # The update.

    def parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """The groups that are clipped apart. Whatever is not the critic's goes with the actor."""
        critic = [] if self.critic is None else list(self.critic.parameters())
        owned = {id(parameter) for parameter in critic}
        return {"actor": [p for p in self.parameters() if id(p) not in owned], "critic": critic}

    def configure_optimizers(self) -> Any:
        groups = [
            {"name": name, "params": parameters, "scheduled_lr": self.lr.value}
            for name, parameters in self.parameter_groups().items()
            if parameters
        ]
        # With a gradient scaler, fused Adam would leave the gradients scaled while they are clipped.
        # Lightning refuses to clip for a fused optimizer in mixed precision.
        unfusable = self._scales_gradients() or (self._trainer is not None and self._trainer.gradient_clip_val)
        fused = not unfusable and self.device.type in ("cpu", "cuda")
        return torch.optim.Adam(groups, lr=self.lr.value, eps=1e-5, fused=fused)

    def _scales_gradients(self) -> bool:
        return self._trainer is not None and getattr(self._trainer.precision_plugin, "scaler", None) is not None

    def _find_groups(self) -> None:
        """Set `groups` to the parameters that are being trained, and make every group active."""
        self.groups = self.parameter_groups()
        if optimizers := self._trainer.optimizers if self._trainer else []:
            trained = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
            self.groups = {name: [p for p in group if id(p) in trained] for name, group in self.groups.items()}
            if trained - {id(p) for group in self.groups.values() for p in group}:
                raise ConfigError("The optimizer has parameters that are in none of the policy's parameter_groups().")
        self.active = {name: torch.ones((), dtype=torch.bool, device=self.device) for name in self.groups}

    def deactivate(self, group: str, condition: Tensor) -> None:
        """Where `condition` holds, freeze a group's weights and moments for the rest of this iteration."""
        if not self.active:
            self._find_groups()
        if group not in self.active:
            raise ConfigError(f"parameter_groups() has no group {group!r}.{did_you_mean(group, self.active)}")
        self.active[group].copy_(self.active[group] & ~condition)

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Clip each group, and take the gradients from a group that must not move, so that Adam skips it."""
        rows, strategy = self.step_rows, self.trainer.strategy
        if not self.active:
            self._find_groups()
        if self.trainer.world_size > 1:
            rows = strategy.reduce(rows.clone(), reduce_op="sum")
            for flag in self.active.values():
                flag.copy_(strategy.reduce((~flag).float(), reduce_op="sum") == 0)
        names, norms, updated = [], [], []
        for name, parameters in self.groups.items():
            gradients = [p.grad for p in parameters if p.grad is not None]
            if not gradients:
                continue
            names.append(name)
            norms.append(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))))
            updated.append(should_update(self.active[name], norms[-1], rows))
            if not updated[-1]:
                for parameter in parameters:
                    parameter.grad = None
            elif self.grad_clip is not None:
                torch._foreach_mul_(gradients, clip_factor(norms[-1], self.grad_clip))
        if self._scales_gradients():  # a scaler probes with overflowing gradients on purpose
            norms = [norm.nan_to_num(0, 0) for norm in norms]
        self.statistics.add_updates(gradient_statistics(names, norms, updated), self.step_rows)
        if gradient_clip_val:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def after_update(self) -> None:
        """Runs after each gradient update, without gradients. Keep it to tensor code, so that it fuses."""

    def end_iteration(self, statistics: dict[str, float]) -> None:
        """Receives the iteration's mean statistics over all ranks before they are logged, and may add to them."""

    def configure_callbacks(self) -> list[Callback]:
        return [MetricsCallback()]

    # Checkpoints.

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        weights = dict(self.named_parameters())
        for name, tensor in checkpoint["state_dict"].items():
            # A buffer may be infinite on purpose, as a best return so far is at first.
            if isinstance(tensor, Tensor) and (~tensor.isfinite() if name in weights else tensor.isnan()).any():
                raise NonFiniteError(
                    f"{name} is NaN or infinite at step {self.counters.env_steps:,}, so no checkpoint was "
                    "written. The last one stays. Try a lower lr."
                )
        if "hyper_parameters" in checkpoint:
            checkpoint["hyper_parameters"] = record(checkpoint["hyper_parameters"])["init_args"]
        checkpoint.setdefault(KEY, {}).update(
            format_version=FORMAT_VERSION,
            policy={"class": f"{type(self).__module__}.{type(self).__qualname__}", **record(self._init_args)},
            spaces={"observation": self.observation_codec.describe(), "action": self.action_codec.describe()},
            counters=asdict(self.counters),
        )
        if arguments := getattr(getattr(self._trainer, "datamodule", None), "arguments", None):
            checkpoint[KEY]["data"] = arguments
        checkpoint.update(loadable(checkpoint))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        section = section_of(checkpoint)
        try:
            with warnings.catch_warnings(action="ignore"):
                spaces = [space_from(section["spaces"][name]) for name in ("observation", "action")]
            self.counters = Counters(**section["counters"])
        except (KeyError, TypeError, ValueError, AssertionError) as error:
            raise CheckpointError(f"The checkpoint's spaces or counters are damaged: {error!r}.") from error
        self.set_spaces(spaces[0], spaces[1], "the checkpoint")
        own, saved = self.state_dict(), checkpoint["state_dict"]
        for name in [*own, *saved] if self.strict_loading else ():
            shapes = [list(state[name].shape) if hasattr(state.get(name), "shape") else None for state in (saved, own)]
            if shapes[0] != shapes[1]:
                raise CheckpointError(
                    f"The checkpoint is for other networks: {name} is {shapes[0] or 'missing'} there and "
                    f"{shapes[1] or 'missing'} here. Leave the class, hidden_sizes and normalize_* as they were."
                )
        end_the_iteration(checkpoint)
