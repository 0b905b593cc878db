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
from rlpolicy.checkpoints.format import FORMAT_VERSION, KEY, end_the_iteration, section_of
from rlpolicy.errors import CheckpointError, NonFiniteError
from rlpolicy.networks.encoders import Encoder
from rlpolicy.networks.normalizers import ObservationNormalizer
from rlpolicy.policy.acting import ActingModule
from rlpolicy.policy.gradients import clip_factor, gradient_statistics, group_name, should_update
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
    _active: Tensor
    parameter_group_names: tuple[str, ...] = ("actor", "critic")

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
        self.register_buffer("_active", torch.ones(len(self.parameter_group_names), dtype=torch.bool), False)

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if data is not None and hasattr(data, "observation_space"):
            self.set_spaces(data.observation_space, data.action_space)
        self.require_spaces()

    # A DataModule calls the next four methods; the first three once an iteration, in this order.

    def begin_iteration(self, horizon: int | None) -> None:
        """Fix what must not change between acting and the loss: schedules and normalisers."""
        self._active.fill_(True)
        for module in self.modules():
            if isinstance(module, Schedule):
                module.move_to(self.counters.env_steps, horizon)
            elif isinstance(module, ObservationNormalizer):
                module.refresh()
        for optimizer in self._trainer.optimizers if self._trainer else ():
            for group in optimizer.param_groups:
                # A Lightning scheduler leaves `initial_lr` in the groups that it manages.
                if group.get("scheduled") and "initial_lr" not in group:
                    group["lr"] = self.lr.value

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
            {"name": name, "params": parameters, "scheduled": True}
            for name, parameters in self.parameter_groups().items()
            if parameters
        ]
        # With a gradient scaler, fused Adam would leave the gradients scaled while they are clipped.
        fused = not self._scales_gradients() and self.device.type in ("cpu", "cuda")
        return torch.optim.Adam(groups, lr=self.lr.value, eps=1e-5, fused=fused)

    def _scales_gradients(self) -> bool:
        return self._trainer is not None and getattr(self._trainer.precision_plugin, "scaler", None) is not None

    def deactivate(self, group: str, condition: Tensor) -> None:
        """Where `condition` holds, freeze a group's weights and moments for the rest of this iteration."""
        flag = self._active[self.parameter_group_names.index(group)]
        flag.copy_(flag & ~condition)

    def is_active(self, group: str) -> Tensor:
        """Whether a parameter group still learns in this iteration."""
        if group in self.parameter_group_names:
            return self._active[self.parameter_group_names.index(group)]
        return self._active.new_ones(())

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Clip each group, and take the gradients from a group that must not move, so that Adam skips it."""
        rows, strategy = self.step_rows, self.trainer.strategy
        if self.trainer.world_size > 1:
            rows = strategy.reduce(rows.clone(), reduce_op="sum")
            self._active.copy_(strategy.reduce((~self._active).float(), reduce_op="sum") == 0)
        names, norms, updated = [], [], []
        for index, group in enumerate(optimizer.param_groups):
            gradients = [p.grad for p in group["params"] if p.grad is not None]
            if not gradients:
                continue
            names.append(group_name(group, index))
            norms.append(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))))
            updated.append(should_update(self, names[-1], norms[-1], rows))
            if not updated[-1]:
                for parameter in group["params"]:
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
        for name, tensor in checkpoint["state_dict"].items():
            if isinstance(tensor, Tensor) and not tensor.isfinite().all():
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
        end_the_iteration(checkpoint, self.counters.iterations)
