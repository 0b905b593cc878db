"""The update: parameter groups, optimizers, clipping, and learning from a batch with no Trainer."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from lightning.pytorch.core.optimizer import _configure_optimizers
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from rlpolicy.batch import Batch
from rlpolicy.errors import ConfigError, NonFiniteError, did_you_mean
from rlpolicy.networks.custom import refuse_new_parameters
from rlpolicy.policy.acting import ActingModule
from rlpolicy.policy.gradients import clip_factor, gradient_statistics, is_vital, should_update
from rlpolicy.policy.statistics import Counters, Statistics, step_statistics
from rlpolicy.policy.user_batches import in_sequences, stored_batch
from rlpolicy.ranks import summed_over_ranks
from rlpolicy.schedules import Schedule

Gradients = list[Tensor | None]
"""One for each parameter of each optimizer, in order; `None` where the parameter is not to move."""


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """An optimizer's parameters, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class LearningModule(ActingModule):
    """Turns the loss in `training_step` into updates, in the same way with a Trainer and without one.

    Attributes:
        groups: The trained parameters of each group.
        active: Whether each group still learns in this iteration.
        group_rows: For a group that does not learn from the whole minibatch, the valid rows that it does.
    """

    lr: Schedule
    grad_clip: float | None
    statistics: Statistics
    step_rows: Tensor
    groups: dict[str, list[nn.Parameter]]
    active: dict[str, Tensor]
    group_rows: dict[str, Tensor]
    _own_optimizers: list[Optimizer]
    saved_optimizer_states: Sequence[dict[str, Any]] = ()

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
        # With a gradient scaler, fused Adam would leave the gradients scaled while they are clipped,
        # and in mixed precision Lightning refuses to clip for it.
        unfusable = self._scales_gradients() or (self._trainer is not None and self._trainer.gradient_clip_val)
        fused = not unfusable and self.device.type in ("cpu", "cuda")
        return torch.optim.Adam(groups, lr=self.lr.value, eps=1e-5, fused=fused)

    def _scales_gradients(self) -> bool:
        return self._trainer is not None and getattr(self._trainer.precision_plugin, "scaler", None) is not None

    def current_optimizers(self) -> list[Optimizer]:
        """Those of the Trainer that last fitted this policy; without one, the policy's own."""
        if self._trainer is not None and self._trainer.lightning_module is self and self._trainer.optimizers:
            return self._trainer.optimizers
        self.require_spaces()
        if not self._own_optimizers:
            self._own_optimizers = list(_configure_optimizers(self.configure_optimizers())[0])
        saved, self.saved_optimizer_states = self.saved_optimizer_states, ()
        for optimizer, state in zip(self._own_optimizers, saved, strict=False):  # the moments, but today's settings
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state["state"]})
        return self._own_optimizers

    def hand_over(self, optimizers: Sequence[Optimizer]) -> None:
        """Let a Trainer's new optimizers go on from what the policy's own have learned."""
        for own, new in zip(self._own_optimizers, optimizers, strict=False):
            if (
                own is not new
                and type(own) is type(new)
                and [*map(id, parameters_of(own))] == [*map(id, parameters_of(new))]
            ):
                new.load_state_dict(new.state_dict() | {"state": own.state_dict()["state"]})
        self._own_optimizers, self.saved_optimizer_states = [], ()

    def activate_groups(self) -> None:
        """Set `groups` to the parameters that are being trained, and make every group active."""
        trained = {id(p) for optimizer in self.current_optimizers() for p in parameters_of(optimizer)}
        self.groups = {name: [p for p in group if id(p) in trained] for name, group in self.parameter_groups().items()}
        if trained - {id(p) for group in self.groups.values() for p in group}:
            raise ConfigError("The optimizer has parameters that are in none of the policy's parameter_groups().")
        self.active = {name: torch.ones((), dtype=torch.bool, device=self.device) for name in self.groups}

    def deactivate(self, group: str, condition: Tensor) -> None:
        """Where `condition` holds, freeze a group's weights and moments for the rest of this iteration."""
        self._flag_of(group).copy_(self._flag_of(group) & ~condition)

    def set_group_active(self, group: str, condition: Tensor) -> None:
        """Let a group move in this update only where `condition` holds. Call it at every update."""
        self._flag_of(group).copy_(condition)

    def _flag_of(self, group: str) -> Tensor:
        if not self.active:
            self.activate_groups()
        if group not in self.active:
            raise ConfigError(f"parameter_groups() has no group {group!r}.{did_you_mean(group, self.active)}")
        return self.active[group]

    def clip_of(self, group: str) -> float | None:
        """The largest gradient norm of a group."""
        return self.grad_clip

    def row_counts(self) -> dict[str, Tensor]:
        """The weights of statistics that do not stand for the whole minibatch; see `Statistics`."""
        return {}

    def _limit(self, gradients: dict[int, Tensor], rows: Tensor, suffix: str = "") -> dict[str, Tensor]:
        """Clip gradients, keyed by parameter id, in place, and remove those of groups that must not move."""
        if not self.active:
            self.activate_groups()
        group_rows = self.group_rows
        if self._is_distributed():
            counts = summed_over_ranks([rows, *group_rows.values(), *(~flag for flag in self.active.values())])
            rows, group_rows = counts[0], dict(zip(group_rows, counts[1:], strict=False))
            for flag, stops in zip(self.active.values(), counts[1 + len(group_rows) :], strict=True):
                flag.copy_(stops == 0)
        names, norms, updated = [], [], []
        for name, parameters in self.groups.items():
            if not (own := [gradients[id(p)] for p in parameters if id(p) in gradients]):
                continue
            names.append(name + suffix)
            norms.append(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(own))))
            updated.append(should_update(self.active[name], norms[-1], group_rows.get(name, rows)))
            if not updated[-1]:
                for parameter in parameters:
                    gradients.pop(id(parameter), None)
            elif (limit := self.clip_of(name)) is not None:
                torch._foreach_mul_(own, clip_factor(norms[-1], limit))
        if self._scales_gradients():  # a scaler probes with overflowing gradients on purpose
            norms = [norm.nan_to_num(0, 0) for norm in norms]
        return gradient_statistics(names, norms, updated) | self.row_counts()

    def _is_distributed(self) -> bool:
        return self._trainer is not None and self._trainer.world_size > 1 and self._trainer.training

    def rank_weights(self, rows: Tensor) -> dict[Tensor, float]:
        """By parameter, the factor that makes a mean over ranks a mean over their valid rows, unless that is 1."""
        if not self._is_distributed():
            return {}
        if not self.active:
            self.activate_groups()
        own = [self.group_rows.get(name, rows) for name in self.groups]
        totals, ranks = summed_over_ranks(own).tolist(), self.trainer.world_size
        weights = [int(count) * ranks / total if total else 1 for count, total in zip(own, totals, strict=True)]
        pairs = zip(self.groups.values(), weights, strict=True)
        return {p: weight for group, weight in pairs for p in group if weight != 1 and p.requires_grad}

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Clip each group, and take the gradients from a group that must not move, so that Adam skips it."""
        parameters = parameters_of(optimizer)
        gradients = {id(p): p.grad for p in parameters if p.grad is not None}
        self.statistics.add_updates(self._limit(gradients, self.step_rows), self.step_rows)
        for parameter in parameters:
            if id(parameter) not in gradients:
                parameter.grad = None
        if gradient_clip_val:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def after_update(self) -> None:
        """Runs after each gradient update, without gradients. Keep it to tensor code, so that it fuses."""

    def on_learn_on_batch(self, batch: Batch, result: dict[str, Any]) -> None:
        """Runs at the start of `learn_on_batch`. What it puts into `result` is returned under `custom_metrics`."""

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
            parameters = dict(self.named_parameters())
            self.activate_groups()
            self.fit_to_batch(batch)
            gradients, statistics = self.gradients_of(batch)
            refuse_new_parameters(self, parameters)
            numbers = {name: value.item() for name, value in statistics.items()}
            if bad := [k for k, v in numbers.items() if is_vital(k) and not np.isfinite(v)]:
                raise NonFiniteError(f"{', '.join(bad)} is NaN or infinite on this batch. No weight has changed.")
            sampled_at = (
                batch["num_grad_updates"].double().mean().item()
                if "num_grad_updates" in batch
                else counters.updates_at_sampling
            )
            return gradients, {
                "learner_stats": numbers,
                "num_agent_steps_trained": int(batch["valid"].sum()),
                "num_grad_updates_lifetime": counters.updates,
                "diff_num_grad_updates_vs_sampler_policy": counters.updates - sampled_at,
            }

    def as_stored_batch(self, batch: Mapping[str, Any]) -> Batch:
        """A user's columns in the policy's units."""
        return stored_batch(self, batch)

    def as_minibatch(self, batch: Batch) -> Batch:
        """A lone batch in the layout of a minibatch."""
        return in_sequences(batch, self.max_seq_len)

    def fit_to_batch(self, batch: Batch) -> None:
        """Take from a lone batch any statistics that the loss otherwise gets from the whole rollout."""

    def losses_of(self, batch: Batch) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        """One loss for each optimizer, and the statistics."""
        output: Any = self.training_step(batch, 0)
        return [output if isinstance(output, Tensor) else output["loss"]], step_statistics(output)

    def differentiate(self, loss: Tensor, parameters: list[Tensor]) -> Sequence[Tensor | None]:
        """The gradients of one loss."""
        return torch.autograd.grad(loss, parameters, allow_unused=True, retain_graph=True)

    def gradients_of(self, batch: Batch) -> tuple[Gradients, dict[str, Tensor]]:
        """The work of `compute_gradients`, with its statistics as tensors."""
        optimizers, result = self.current_optimizers(), Gradients()
        with torch.enable_grad():
            losses, statistics = self.losses_of(batch)
            if len(losses) != len(optimizers):
                raise ConfigError(
                    f"There are {len(optimizers)} optimizers, so there must be as many losses, not {len(losses)}."
                )
            weights = self.rank_weights(batch["valid"].sum())
            for index, (loss, optimizer) in enumerate(zip(losses, optimizers, strict=True)):
                learning = [p for p in parameters_of(optimizer) if p.requires_grad]
                pairs = zip(learning, self.differentiate(loss, learning), strict=True)
                gradients = {
                    id(p): gradient.detach() * weights.get(p, 1) for p, gradient in pairs if gradient is not None
                }
                if self._is_distributed():  # DDP averages only what `backward` accumulates
                    gradients = {key: self.trainer.strategy.reduce(value) for key, value in gradients.items()}
                statistics |= self._limit(gradients, batch["valid"].sum(), f"_{index}" if len(optimizers) > 1 else "")
                result += [gradients.get(id(p)) for p in parameters_of(optimizer)]
        return result, statistics

    def apply_gradients(self, gradients: Sequence[Any]) -> None:
        """Step every optimizer with the gradients (tensors or arrays) that `compute_gradients` gave."""
        with self.lock, torch.no_grad():
            self.step_optimizers(gradients)
            self.after_update()
            self.counters.updates += 1

    def step_optimizers(self, gradients: Sequence[Any]) -> None:
        """The work of `apply_gradients`."""
        optimizers, queue = self.current_optimizers(), list(gradients)
        if len(queue) != (wanted := sum(len(parameters_of(optimizer)) for optimizer in optimizers)):
            raise ConfigError(
                f"apply_gradients needs {wanted} gradients, one for each parameter, but got {len(queue)}."
            )
        for optimizer in optimizers:
            for parameter in parameters_of(optimizer):
                gradient = queue.pop(0)
                parameter.grad = None if gradient is None else torch.as_tensor(gradient).to(parameter, copy=True)
            optimizer.step()
            optimizer.zero_grad()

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
        """Copies of the weights, every optimizer's state, the exploration's state and the counters."""
        with self.lock:
            optimizers = [optimizer.state_dict() for optimizer in self.current_optimizers()]
            return {
                "weights": self.get_weights(),
                "optimizers": tree_map(lambda x: x.cpu().clone() if isinstance(x, Tensor) else x, optimizers),
                "exploration": copy.deepcopy(self._exploration_state),
                "counters": asdict(self.counters),
                "global_timestep": self.global_timestep,
                "limited_by": self.limited_by,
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
