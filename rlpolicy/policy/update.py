"""From a loss to new weights: parameter groups, clipping and optimizers, with a Trainer or without one."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.core.optimizer import _configure_optimizers
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from rlpolicy.arguments import default_of
from rlpolicy.batch import Batch, network_inputs
from rlpolicy.errors import ConfigError, NonFiniteError, did_you_mean
from rlpolicy.networks.custom import refuse_new_parameters
from rlpolicy.networks.normalizers import refusing_blind_clips
from rlpolicy.policy.model import ACTING_MODULES
from rlpolicy.policy.rates import RateControl, set_rate
from rlpolicy.policy.statistics import is_vital, step_statistics
from rlpolicy.ranks import add_up_over_ranks, summed_over_ranks

if TYPE_CHECKING:
    from rlpolicy.policy.policy import Policy

OTHER = "other"
"""The group of the parameters that `parameter_groups` does not name."""

_DECAYED = "_decayed"  # ends the name of an optimizer's group that holds a parameter group's weight matrices

Gradients = list[Tensor | None]
"""One for each parameter of each optimizer, in order; `None` where the parameter is not to move."""


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What gradients of this norm are multiplied by; the same as `torch.nn.utils.clip_grad_norm_`."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def should_update(active: Tensor, norm: Tensor, rows: Tensor) -> Tensor:
    """Whether a group moves. A zero gradient would still move Adam, and a NaN one would ruin the weights."""
    return active & (norm < float("inf")) & (rows > 0)


def gradient_statistics(names: Sequence[str], norms: Sequence[Tensor], updated: Sequence[Tensor]) -> dict[str, Tensor]:
    """Each group's gradient norm before clipping, and whether it moved. `policy/group` keeps its prefix in front."""
    parts = [name.rpartition("/") for name in names]
    return {
        f"{owner}{slash}{kind}_{group}": value
        for kind, values in (("grad_norm", norms), ("updated", updated))
        for (owner, slash, group), value in zip(parts, values, strict=True)
    }


def refuse_half_precision(cause: str) -> NoReturn:
    """Weights of 16 bits cannot be trained."""
    raise ConfigError(
        f"{cause} keeps the weights in 16 bits, where small steps of Adam and of target networks round to nothing. "
        "Keep them in 32 bits, with precision=bf16-mixed or 32-true."
    )


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """An optimizer's parameters, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class UpdateRule:
    """How one policy's gradients become an update. The stock path, the fast path and `learn_on_batch` all obey it.

    Each parameter group is clipped apart. A group does not move if it is not active, if its gradient is not finite,
    or if its minibatch has no valid row.

    Attributes:
        groups: The trained parameters of each group.
        active: Whether each group still learns in this iteration.
        group_rows: For a group that does not learn from the whole minibatch, the valid rows that it does.
        rate_controls: Those of the policies that learn, by the name of the statistic that reports the rate.
        step_rows: The valid rows of the minibatch that Lightning is now learning from.
        saved_states: A checkpoint's optimizer states, until the policy's own optimizers are made.
        rate: The first optimizer's learning rate at the latest minibatch.
    """

    def __init__(self, policy: "Policy") -> None:
        self.policy = policy
        self.groups: dict[str, list[nn.Parameter]] = {}
        self.active: dict[str, Tensor] = {}
        self.group_rows: dict[str, Tensor] = {}
        self.rate_controls: dict[str, RateControl] = {}
        self.step_rows = torch.ones(())
        self.rate = float("nan")
        self._own_optimizers: list[Optimizer] = []
        self._fitted_optimizers: list[Optimizer] = []  # a test under another Trainer takes the policy from the fit's
        self.saved_states: Sequence[dict[str, Any]] = ()
        self._configured: list[dict[str, Any]] = []
        self._default_grad_clip = default_of(type(policy), "grad_clip")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fitted_optimizers": []}  # a copy of the policy has no Trainer either

    @property
    def _trainer(self) -> Trainer | None:
        return self.policy._trainer

    @property
    def is_distributed(self) -> bool:
        """Whether several ranks are training together now."""
        return self._trainer is not None and self._trainer.world_size > 1 and self._trainer.training

    @property
    def _scales_gradients(self) -> bool:
        return self._trainer is not None and getattr(self._trainer.precision_plugin, "scaler", None) is not None

    # Parameter groups.

    def trained_groups(self) -> dict[str, list[nn.Parameter]]:
        """`parameter_groups`, and as `other`, the trainable parameters that a subclass has added and not named."""
        groups = self.policy.parameter_groups()
        named = {id(parameter) for group in groups.values() for parameter in group}
        others = [
            parameter
            for name, parameter in self.policy.named_parameters()
            if parameter.requires_grad and id(parameter) not in named and name.partition(".")[0] not in ACTING_MODULES
        ]
        return groups | {OTHER: [*groups.get(OTHER, ()), *others]} if others else groups

    def activate_groups(self) -> None:
        """Set `groups` to the parameters that are being trained, and make every group active."""
        trained = {id(p) for optimizer in self.optimizers() for p in parameters_of(optimizer)}
        self.groups = {name: [p for p in group if id(p) in trained] for name, group in self.trained_groups().items()}
        if trained - {id(p) for group in self.groups.values() for p in group}:
            raise ConfigError("The optimizer has parameters that are in none of the policy's parameter_groups().")
        types = {p.dtype for group in self.groups.values() for p in group if p.requires_grad}
        if halves := types & {torch.float16, torch.bfloat16}:
            refuse_half_precision(f"A network of {halves.pop()}")
        self.active = {name: torch.ones((), dtype=torch.bool, device=self.policy.device) for name in self.groups}
        self.rate_controls = {} if (control := self.policy.rate_control()) is None else {"lr": control}
        self.policy.require_clear_views()

    @property
    def has_critic(self) -> bool:
        """Whether any of the policy's `critic_groups` has parameters."""
        groups = self.trained_groups()
        return any(groups.get(name) for name in self.policy.critic_groups)

    def flag_of(self, group: str) -> Tensor:
        """The tensor that says whether a group is active."""
        if not self.active:
            self.activate_groups()
        if group not in self.active:
            raise ConfigError(f"parameter_groups() has no group {group!r}.{did_you_mean(group, self.active)}")
        return self.active[group]

    def begin_turn(self, names: Sequence[str]) -> None:
        """From now on, the minibatches are only those of the learners with these names."""

    def row_counts(self) -> dict[str, Tensor]:
        """The weights of statistics that do not stand for the whole minibatch; see `Statistics`."""
        return {}

    # Optimizers and their learning rates.

    def default_optimizer(self) -> Optimizer:
        """Adam, with one of its groups for each parameter group, or two if its weight matrices decay."""
        self._refuse_unused_options()
        groups: list[dict[str, Any]] = []
        for name, parameters in _split_off_decayed(self.trained_groups(), self.decays).items():
            rate = self.scheduled_rate({"name": name})
            groups.append({"name": name, "params": parameters, "lr": rate, "scheduled_lr": rate})
            if name.endswith(_DECAYED):
                groups[-1].update(weight_decay=self.policy.weight_decay, decoupled_weight_decay=True)
        # With a gradient scaler, fused Adam would leave the gradients scaled while they are clipped,
        # and in mixed precision Lightning refuses to clip for it.
        unfusable = self._scales_gradients or (self._trainer is not None and self._trainer.gradient_clip_val)
        fused = not unfusable and self.policy.device.type in ("cpu", "cuda")
        return torch.optim.Adam(groups, lr=self.policy.lr.value, eps=1e-5, fused=fused)

    def _refuse_unused_options(self) -> None:
        policy = self.policy
        given = [
            name for name in ("critic_keys", "critic_hidden_sizes", "critic_lr") if getattr(policy, name) is not None
        ]
        if given and not self.has_critic:
            raise ConfigError(f"This {type(policy).__name__} has no critic, so {given[0]} would do nothing.")

    def decays(self, group: str) -> bool:
        """Whether the weight matrices of a parameter group decay."""
        return self.policy.weight_decay > 0

    def regrouped(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A saved optimizer's state in today's groups, which are others if `weight_decay` was turned on or off."""
        known = {group.get("name"): group for group in saved["param_groups"]}
        before = _split_off_decayed(self.trained_groups(), lambda name: name + _DECAYED in known)
        now = _split_off_decayed(self.trained_groups(), self.decays)
        if list(before) != list(known) or list(before) == list(now):
            return saved
        saved_index = {p: index for name in known for p, index in zip(before[name], known[name]["params"], strict=True)}
        settings = {name.removesuffix(_DECAYED): group for name, group in known.items()}
        index = {p: place for place, p in enumerate(p for parameters in now.values() for p in parameters)}
        return {
            "state": {index[p]: saved["state"][old] for p, old in saved_index.items() if old in saved["state"]},
            "param_groups": [
                settings[name.removesuffix(_DECAYED)] | {"name": name, "params": [index[p] for p in parameters]}
                for name, parameters in now.items()
            ],
        }

    def optimizers(self) -> list[Optimizer]:
        """Those of the Trainer that last fitted the policy; without one, the policy's own."""
        trainer = self._trainer
        if trainer is not None and trainer.lightning_module is self.policy and trainer.optimizers:
            return trainer.optimizers
        if self._fitted_optimizers:
            return self._fitted_optimizers
        self.policy.require_spaces()
        if not self._own_optimizers:
            self._own_optimizers = list(_configure_optimizers(self.policy.configure_optimizers())[0])
        saved, self.saved_states = self.saved_states, ()
        for optimizer, state in zip(self._own_optimizers, saved, strict=False):
            _load_moments(optimizer, state)
        return self._own_optimizers

    def load_optimizer_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Keep a checkpoint's moments for the policy's own optimizers, which are made when they are first needed."""
        self.saved_states = states

    def hand_over(self, optimizers: Sequence[Optimizer]) -> None:
        """Let a Trainer's new optimizers go on from what the policy's own have learned."""
        for own, new in zip(self._own_optimizers, optimizers, strict=False):
            has_same_parameters = [*map(id, parameters_of(own))] == [*map(id, parameters_of(new))]
            if own is not new and type(own) is type(new) and has_same_parameters:
                _load_moments(new, own.state_dict())
        self._own_optimizers, self._fitted_optimizers, self.saved_states = [], list(optimizers), ()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        for group in groups:
            group.setdefault("configured_lr", float(group["lr"]))
        self._configured = [dict(group) for group in groups]

    def restore_changed_rates(self, optimizers: Sequence[Optimizer]) -> None:
        """A checkpoint brings its old rates and decay back. What the user has changed since then must win."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        for group, configured in zip(groups, self._configured, strict=True):
            if "scheduled_lr" in configured:  # it is the default optimizer's
                group.update({name: configured[name] for name in ("weight_decay", "decoupled_weight_decay")})
            rate = configured["configured_lr"]
            if group.get("configured_lr", rate) != rate:
                group.update({name: rate for name in ("lr", "configured_lr", "scheduled_lr") if name in group})

    def scheduled_rate(self, group: Mapping[str, Any]) -> float:
        """The learning rate that one of the optimizer's groups should have now."""
        policy, name = self.policy, group.get("name", "").rpartition("/")[2].removesuffix(_DECAYED)
        if policy.critic_lr is not None and name in policy.critic_groups:
            return policy.critic_lr.value
        return policy.lr.value

    def move_rates(self) -> None:
        """Give the optimizers the scheduled learning rates."""
        controlled = {id(group) for control in self.rate_controls.values() for group in self._groups_under(control)}
        for optimizer in self.optimizers():
            for group in optimizer.param_groups:
                # A rate that a scheduler or the user has changed is theirs from then on.
                if group["lr"] == group.get("scheduled_lr") and id(group) not in controlled:
                    set_rate(group, self.scheduled_rate(group))

    def _groups_under(self, control: RateControl) -> list[dict[str, Any]]:
        """The optimizers' groups whose rate a control sets."""
        parameters = {p for name in control.groups for p in self.groups[name]}
        groups = [group for optimizer in self.optimizers() for group in optimizer.param_groups]
        return [group for group in groups if not parameters.isdisjoint(group["params"])]

    def _adapt_rate(self, control: RateControl, rows: Tensor, updated: Tensor) -> Tensor:
        """Move a control's rates by the divergence on all ranks, and return the first. `rows` are this rank's."""
        kl = control.kl
        if self.is_distributed:
            add_up_over_ranks(sums := torch.stack([kl * rows, rows.to(kl)]))
            kl = sums[0] / sums[1]
        rates = []
        for group in self._groups_under(control):
            rates.append(
                control.adapted(torch.tensor(float(group["lr"]), dtype=torch.float64), kl.cpu(), updated.cpu())
            )
            set_rate(group, rates[-1].item())
        return rates[0].float()

    # Clipping.

    def clip_limits(self, gradient_clip_val: float | None = None) -> dict[str, float | None]:
        """The largest gradient norm of each group. A Trainer's `gradient_clip_val` replaces the default `grad_clip`."""
        own = self.policy.grad_clip
        is_replaced = gradient_clip_val and own == self._default_grad_clip
        return dict.fromkeys(self.groups, None if is_replaced else own)

    def clip(self, optimizer: Optimizer, gradient_clip_val: float | None) -> None:
        """Clip each group's `.grad`, and take it from a group that must not move, so that Adam skips that group."""
        parameters = parameters_of(optimizer)
        gradients = {id(p): p.grad for p in parameters if p.grad is not None}
        statistics = self._clip(gradients, self.step_rows, gradient_clip_val=gradient_clip_val)
        self.policy.statistics.add_updates(statistics, self.step_rows)
        for parameter in parameters:
            if id(parameter) not in gradients:
                parameter.grad = None

    def _clip(
        self, gradients: dict[int, Tensor], rows: Tensor, suffix: str = "", gradient_clip_val: float | None = None
    ) -> dict[str, Tensor]:
        """Clip gradients, keyed by parameter id, in place, and remove those of groups that must not move."""
        if not self.active:
            self.activate_groups()
        own_rows, group_rows = rows, self.group_rows
        if self.is_distributed:  # rows count on all ranks, and a group that one rank stops is stopped on all
            counts = summed_over_ranks([rows, *group_rows.values(), *(~flag for flag in self.active.values())])
            rows, group_rows = counts[0], dict(zip(group_rows, counts[1:], strict=False))
            for flag, stops in zip(self.active.values(), counts[1 + len(group_rows) :], strict=True):
                flag.copy_(stops == 0)
        names, norms, updated, limits = [], [], [], self.clip_limits(gradient_clip_val)
        for name, parameters in self.groups.items():
            if not (own := [gradients[id(p)] for p in parameters if id(p) in gradients]):
                continue
            names.append(name + suffix)
            norms.append(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(own))))
            updated.append(should_update(self.active[name], norms[-1], group_rows.get(name, rows)))
            if not updated[-1]:
                for parameter in parameters:
                    gradients.pop(id(parameter), None)
            elif (limit := limits.get(name)) is not None:
                torch._foreach_mul_(own, clip_factor(norms[-1], limit))
        if self._scales_gradients:  # a scaler probes with overflowing gradients on purpose
            norms = [norm.nan_to_num(0, 0) for norm in norms]
        statistics = gradient_statistics(names, norms, updated) | self.row_counts()
        for name, control in self.rate_controls.items():
            if (actor := control.groups[0]) in names:
                actor_rows = self.group_rows.get(actor, own_rows)
                statistics[name] = self._adapt_rate(control, actor_rows, updated[names.index(actor)])
        return statistics

    def rank_weights(self, rows: Tensor) -> dict[Tensor, float]:
        """By parameter, the factor that makes a mean over ranks a mean over their valid rows, unless that is 1."""
        if not self.is_distributed:
            return {}
        if not self.active:
            self.activate_groups()
        own = [self.group_rows.get(name, rows) for name in self.groups]
        totals, ranks = summed_over_ranks(own).tolist(), self.policy.trainer.world_size
        weights = [int(count) * ranks / total if total else 1 for count, total in zip(own, totals, strict=True)]
        pairs = zip(self.groups.values(), weights, strict=True)
        return {p: weight for group, weight in pairs for p in group if weight != 1 and p.requires_grad}

    def begin_step(self, batch: Batch) -> None:
        """Lightning is about to learn from this minibatch."""
        self.step_rows = batch["valid"].sum()
        if optimizers := self.policy.trainer.optimizers:  # read now, because a scheduler steps before the epoch's end
            self.rate = float(optimizers[0].param_groups[0]["lr"])

    def add_finished_updates(self, statistics: Mapping[str, Tensor], rows: Tensor) -> None:
        """Count updates that the fast path made. Lightning's own step, which stands for them, then adds nothing."""
        self.policy.statistics.add_updates(statistics, rows)
        self.step_rows.zero_()

    # One update with no Trainer.

    def losses_of(self, batch: Batch) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        """One loss for each optimizer, and the statistics."""
        output: Any = self.policy.training_step(batch, 0)
        return [output if isinstance(output, Tensor) else output["loss"]], step_statistics(output)

    def differentiate(self, loss: Tensor, parameters: list[Tensor]) -> Sequence[Tensor | None]:
        """The gradients of one loss."""
        return torch.autograd.grad(loss, parameters, allow_unused=True, retain_graph=True)

    def gradients_of(self, batch: Batch) -> tuple[Gradients, dict[str, Tensor]]:
        """The clipped gradients of a minibatch's losses, and their statistics."""
        optimizers, result, rows = self.optimizers(), Gradients(), batch["valid"].sum()
        with torch.enable_grad():
            losses, statistics = self.losses_of(batch)
            if len(losses) != len(optimizers):
                raise ConfigError(
                    f"There are {len(optimizers)} optimizers, so there must be as many losses, not {len(losses)}."
                )
            weights = self.rank_weights(rows)
            for index, (loss, optimizer) in enumerate(zip(losses, optimizers, strict=True)):
                learning = [p for p in parameters_of(optimizer) if p.requires_grad]
                pairs = zip(learning, self.differentiate(loss, learning), strict=True)
                gradients = {
                    id(p): gradient.detach() * weights.get(p, 1) for p, gradient in pairs if gradient is not None
                }
                if self.is_distributed:  # DDP averages only what `backward` accumulates
                    gradients = {key: self.policy.trainer.strategy.reduce(value) for key, value in gradients.items()}
                statistics |= self._clip(gradients, rows, f"_{index}" if len(optimizers) > 1 else "")
                result += [gradients.get(id(p)) for p in parameters_of(optimizer)]
        return result, statistics

    def checked_gradients(self, batch: Batch) -> tuple[Gradients, dict[str, float]]:
        """`gradients_of` for a lone batch, with the checks that a run makes once an iteration."""
        policy = self.policy
        parameters = dict(policy.named_parameters())
        self.activate_groups()
        policy.fit_to_batch(batch)
        with loss_modes(policy), refusing_blind_clips(policy):
            gradients, statistics = self.gradients_of(batch)
        refuse_new_parameters(policy, parameters)
        numbers = {name: value.item() for name, value in statistics.items()}
        if bad := [name for name, value in numbers.items() if is_vital(name) and not np.isfinite(value)]:
            raise NonFiniteError(f"{', '.join(bad)} is NaN or infinite on this batch. No weight has changed.")
        return gradients, numbers

    def step_optimizers(self, gradients: Sequence[Any]) -> None:
        """Step every optimizer with what `gradients_of` gave."""
        optimizers, queue = self.optimizers(), list(gradients)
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


def _split_off_decayed(
    groups: Mapping[str, list[nn.Parameter]], decays: Callable[[str], bool]
) -> dict[str, list[nn.Parameter]]:
    """The default optimizer's groups, none of them empty."""
    split = {}
    for name, parameters in groups.items():
        if decays(name):
            split[name + _DECAYED] = [p for p in parameters if p.dim() > 1]
            parameters = [p for p in parameters if p.dim() <= 1]
        split[name] = parameters
    return {name: parameters for name, parameters in split.items() if parameters}


def _load_moments(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """Take a saved optimizer's moments, but keep today's settings."""
    optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})


# Dropout and batch normalisation. An on-policy loss must see the very function that acted.


def _acting_layers(policy: "Policy") -> list[nn.Module]:
    """The modules that acting may run, but for those that the user keeps in evaluation mode."""
    is_known = policy.acts_through_model() and not policy.samples_by_itself
    networks = [child for name, child in policy.named_children() if name in ACTING_MODULES or not is_known]
    return [module for network in networks for module in network.modules() if module.training]


@contextmanager
def _in_mode(modules: Iterable[nn.Module], training: bool) -> Iterator[None]:
    changed = [module for module in modules if module.training != training]
    for module in changed:
        module.training = training
    try:
        yield
    finally:
        for module in changed:
            module.training = not training


@contextmanager
def loss_modes(policy: "Policy") -> Iterator[None]:
    """On-policy learners' acting networks in evaluation mode, with gradients. So the ratio starts at 1."""
    layers = [layer for learner in policy.on_policy_learners().values() for layer in _acting_layers(learner)]
    if any(isinstance(layer, _BatchNorm) and not layer.track_running_stats for layer in layers):
        raise ConfigError(
            "A BatchNorm with track_running_stats=False makes each action's probability depend on the other rows of "
            "its batch, so an on-policy loss cannot find it again. Set track_running_stats=True, or use LayerNorm."
        )
    # cuDNN differentiates a recurrent layer only in training mode, which without dropout is the same function.
    with _in_mode((m for m in layers if not (isinstance(m, nn.RNNBase) and not m.dropout)), training=False):
        yield


def running_layers(policy: "Policy") -> list[nn.Module]:
    """The user's layers that have buffers, such as BatchNorm's statistics, which move only in training mode."""
    with_buffers = [layer for layer in _acting_layers(policy) if list(layer.buffers(recurse=False))]
    return [layer for layer in with_buffers if not type(layer).__module__.startswith("rlpolicy.")]


def move_running_statistics(policy: "Policy", layers: list[nn.Module], batch: Batch) -> None:
    """Pass one minibatch through the acting networks, with only these layers in training mode."""
    if (valid := batch["valid"]).dim() == 1 and valid.sum() > 1:  # padding would bias the statistics
        batch = batch.map(lambda column: column[valid])
    with policy.acting(), _in_mode(layers, training=True):
        if policy.samples_by_itself:
            policy.sample_actions(batch, True)
        else:
            obs, context = network_inputs(batch)
            policy(obs, **context)


class UpdateHooks(Callback):
    """Tells a policy and its `UpdateRule` where Lightning's loop is. It decides nothing itself.

    It is a callback so that a subclass can override the module's own hooks without calling `super()`.
    """

    def __init__(self) -> None:
        self._has_stepped = False
        self._gradient_hooks: list[Any] = []
        self._modes: ExitStack | None = None

    def on_fit_start(self, trainer: Trainer, policy: "Policy") -> None:  # type: ignore[override]
        policy.update_rule.hand_over(trainer.optimizers)
        policy.note_data_kind()  # once more, because a checkpoint has brought its own counters since `setup`

    def on_train_start(self, trainer: Trainer, policy: "Policy") -> None:  # type: ignore[override]
        policy.update_rule.restore_changed_rates(trainer.optimizers)
        policy.begin_run()

    def on_train_batch_start(self, trainer: Trainer, policy: "Policy", batch: Batch, batch_idx: int) -> None:  # type: ignore[override]
        if self._modes is None:  # only now is it known which policies learn in this iteration
            self._modes = ExitStack()
            self._modes.enter_context(loss_modes(policy))
        policy.update_rule.begin_step(batch)

    def on_before_backward(self, trainer: Trainer, policy: "Policy", loss: Tensor) -> None:  # type: ignore[override]
        # DDP takes a plain mean over the ranks, so their gradients are weighted before it sees them.
        rule = policy.update_rule
        weights = rule.rank_weights(rule.step_rows).items()
        self._gradient_hooks = [p.register_hook(functools.partial(torch.mul, other=weight)) for p, weight in weights]

    def on_after_backward(self, trainer: Trainer, policy: "Policy") -> None:  # type: ignore[override]
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    def on_before_optimizer_step(self, trainer: Trainer, policy: "Policy", optimizer: Optimizer) -> None:  # type: ignore[override]
        self._has_stepped = True

    def on_train_batch_end(self, trainer: Trainer, policy: "Policy", outputs: Any, batch: Any, batch_idx: int) -> None:  # type: ignore[override]
        if outputs:
            policy.statistics.add_updates(step_statistics(outputs), policy.update_rule.step_rows)
        if self._has_stepped:
            self._has_stepped = False
            with torch.no_grad():
                policy.after_update()

    def on_train_epoch_end(self, trainer: Trainer, policy: "Policy") -> None:  # type: ignore[override]
        self._restore_modes()
        policy.finish_iteration()

    def on_train_end(self, trainer: Trainer, policy: "Policy") -> None:  # type: ignore[override]
        self._restore_modes()
        policy.end_run()

    def on_exception(self, trainer: Trainer, policy: "Policy", exception: BaseException) -> None:  # type: ignore[override]
        self.on_after_backward(trainer, policy)
        self.on_train_end(trainer, policy)

    def _restore_modes(self) -> None:
        if self._modes is not None:
            self._modes.close()
            self._modes = None
