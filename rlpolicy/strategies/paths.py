"""Which path a run takes: what rules a graph out, and when compiling one repays its time."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import (
    LearningRateMonitor,
    ModelCheckpoint,
    RichProgressBar,
    Timer,
    TQDMProgressBar,
)
from lightning.pytorch.plugins.precision import MixedPrecision, Precision
from torch import nn

from rlpolicy.data.iteration import IterationLoader
from rlpolicy.errors import ConfigError
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.update import UpdateHooks
from rlpolicy.ranks import from_all_ranks
from rlpolicy.strategies.adam import unsupported_optimizer_reason
from rlpolicy.strategies.lightning_internals import FillProgressBar, detects_anomalies, saves_by_steps, time_limit
from rlpolicy.strategies.torch_internals import has_gradient_hooks, missing_compiler_reason
from rlpolicy.version import __version__

# A graph's text changes with the code that it is traced from, so only a fingerprint from this code can be compared.
_TRACED_BY = f"rlpolicy {__version__}, torch {torch.__version__}"


class PathChoice:
    """The path that a run is on. During a run it only ever moves to a slower one.

    Args:
        requested: auto, or the path that the run must take: traced or fused.

    Attributes:
        path: fused, traced or stock.
        reason: Why the run is not on a faster path, unless the user asked for this one.
    """

    def __init__(self, requested: str) -> None:
        self.requested = requested
        self.path = "stock"
        self.reason: str | None = None
        self._fingerprint: str | None = None  # of the first graph on the fused path
        self._resumed_path: str | None = None

    @property
    def is_forced(self) -> bool:
        """Whether leaving the requested path is an error."""
        return self.requested != "auto"

    def choose(self, trainer: Trainer) -> None:
        """Take the fastest path that is possible and worthwhile on all ranks, or the path of the resumed run."""
        resumed, self._resumed_path = self._resumed_path, None
        if resumed is None:
            self._fingerprint = None
        target = resumed or self.requested
        self.path = "fused" if target == "auto" else target
        self.reason = "the run began on it" if resumed in ("traced", "stock") else None

        if self.path != "stock" and (reason := reason_of_any_rank(unsupported_reason(trainer))):
            self.fall_back("stock", reason)
        elif target == "auto" and not repays_tracing(trainer):
            self.fall_back("stock", "tracing so many policies would not repay its time")
        if self.path == "fused":
            if target == "auto" and not repays_compiling(trainer):
                reason = "compiling would not repay its time"
            else:
                reason = missing_compiler_reason(trainer.strategy.root_device)
            if reason := reason_of_any_rank(reason):
                self.fall_back("traced", reason)

    def fall_back(self, path: str, reason: str) -> None:
        """Move to a slower path, or raise `ConfigError` if the user asked for this one."""
        self.path, self.reason = path, reason
        if self.is_forced:
            raise ConfigError(
                f"strategy={self.requested!r} cannot be used: {reason}. With strategy='auto' the run goes on more "
                "slowly."
            ) from None

    def check_graph(self, fingerprint: str) -> None:
        """Leave the fused path if the update's graph has changed, because compiling again would not repay its time."""
        self._fingerprint = self._fingerprint or fingerprint
        if fingerprint != self._fingerprint and not self.is_forced:
            self.fall_back("traced", "the update changes during the run")

    def state_dict(self) -> dict[str, Any]:
        """The path, and on the fused one the fingerprint of its graph."""
        return {
            "fused": self.path == "fused",
            "traced": self.path == "traced",
            "graph": self._fingerprint,
            "traced_by": _TRACED_BY,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next `choose` keep the saved path, unless the user asked for one."""
        if not self.is_forced:
            self._resumed_path = next((path for path in ("fused", "traced") if state.get(path) is True), "stock")
            self._fingerprint = state.get("graph") if state.get("traced_by") == _TRACED_BY else None


def reason_of_any_rank(reason: str | None) -> str | None:
    """The first reason that a rank has, if any has one. All ranks must call this."""
    return next(filter(None, from_all_ranks(reason)), None)


# What rules a graph out: whatever would lose its meaning if an iteration's updates ran as one Lightning step.

_CALLBACK_HOOKS = (
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_MODULE_HOOKS = ("backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping")
# These have per-step hooks, but one call of them in each iteration is enough.
_SUPPORTED_CALLBACKS = (UpdateHooks, FillProgressBar, Timer, LearningRateMonitor, TQDMProgressBar, RichProgressBar)


def unsupported_reason(trainer: Trainer) -> str | None:
    """Why this run must take the stock path, or `None` if its updates can be a graph."""
    return next(_unsupported_reasons(trainer), None)


def autocast_dtype(trainer: Trainer) -> torch.dtype | None:
    """bfloat16, if the run mixes it in on CUDA. float16 needs a gradient scaler, which only the stock path has."""
    is_mixed = type(trainer.precision_plugin) is MixedPrecision and trainer.precision == "bf16-mixed"
    return torch.bfloat16 if is_mixed and trainer.strategy.root_device.type == "cuda" else None


def _unsupported_reasons(trainer: Trainer) -> Iterator[str]:
    policy, device = trainer.lightning_module, trainer.strategy.root_device
    if not isinstance(policy, Policy) or not isinstance(trainer.train_dataloader, IterationLoader):
        yield "it needs an rlpolicy policy and DataModule"
        return
    if type(trainer.precision_plugin) is not Precision and autocast_dtype(trainer) is None:
        yield f"precision is {trainer.precision}"
    if not policy.automatic_optimization:
        yield "the policy optimizes manually"
    if len(trainer.optimizers) != 1:
        yield "it needs exactly one optimizer"
    yield from filter(None, map(unsupported_optimizer_reason, trainer.optimizers))
    if any(config.interval == "step" for config in trainer.lr_scheduler_configs):
        yield "a learning-rate scheduler steps with every update"
    settings = {
        "accumulate_grad_batches": trainer.accumulate_grad_batches != 1,
        "max_steps": trainer.max_steps != -1,
        "limit_train_batches": trainer.num_training_batches != len(trainer.train_dataloader),
        "val_check_interval": trainer.enable_validation and trainer.val_check_batch != trainer.num_training_batches,
        "detect_anomaly": detects_anomalies(trainer),
    }
    yield from (f"{name} is set" for name, is_set in settings.items() if is_set)
    yield from (f"{hook} runs with every update" for hook in _per_step_hooks(trainer))
    trained = [parameter for group in policy.update_rule.groups.values() for parameter in group]
    if any(map(has_gradient_hooks, trained)):
        yield "a parameter has a gradient hook"
    if len(set(map(id, trained))) < len(trained):
        yield "a parameter is in two of parameter_groups()"
    if device.type not in ("cpu", "cuda"):
        yield f"the update is traced on the CPU and on CUDA only, and the device is {device}"


def _per_step_hooks(trainer: Trainer) -> Iterator[str]:
    """The user's hooks that Lightning would call for each minibatch, as `Class.hook`."""
    yield from _overridden(trainer.lightning_module, Policy, _CALLBACK_HOOKS + _TRANSFER_HOOKS + _MODULE_HOOKS)
    if (data := getattr(trainer, "datamodule", None)) is not None:
        yield from _overridden(data, LightningDataModule, _TRANSFER_HOOKS)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        yield from _overridden(callback, _supported_base(callback), _CALLBACK_HOOKS)


def _overridden(instance: object, base: type, hooks: tuple[str, ...]) -> Iterator[str]:
    for hook in hooks:
        if hook in vars(instance) or getattr(type(instance), hook) is not getattr(base, hook):
            yield f"{type(instance).__name__}.{hook}"


def _supported_base(callback: Callback) -> type:
    """The base class of `callback` whose per-step hooks, as it is set up, need to run only once an iteration."""
    if isinstance(callback, ModelCheckpoint) and not saves_by_steps(callback):
        return ModelCheckpoint
    return next((base for base in _SUPPORTED_CALLBACKS if isinstance(callback, base)), Callback)


# What is worthwhile. The rules go by sizes and never by a clock, so that a seed gives one result.


class _CompileCosts(NamedTuple):
    """The seconds that compiling takes, and that it then saves in each update over the traced path."""

    compiling: float
    saved_per_update: float
    saved_per_row: float
    saved_per_weight: float
    doubling_steps: int  # the steps of an unrolled recurrent network that double the saving


_CPU_COSTS = _CompileCosts(18.0, 1.5e-4, 2e-7, 5e-9, 4)
_GPU_COSTS = _CompileCosts(15.0, 5e-4, 0.0, 0.0, 8)
_COMPILE_DOUBLING_STEPS = 7  # likewise, for the time to compile
# Trained weights times minibatch rows, under which a GPU's launches and transfers outweigh its arithmetic.
_SMALL_AS_A_GRAPH, _SMALL_WHEN_STOCK = 5e6, 2e7
# Tracing takes about a second for each learner, and saves each about 2 ms an update. A few seconds do not matter.
_FEW_LEARNERS, _UPDATES_TO_REPAY_TRACING = 4, 500


def repays_tracing(trainer: Trainer) -> bool:
    """Whether tracing takes only a few seconds, or the rest of the run should save more."""
    loader, policy = trainer.train_dataloader, trainer.lightning_module
    if not isinstance(policy, Policy) or not isinstance(loader, IterationLoader):
        return False
    is_quick = len(policy.current_learners()) <= _FEW_LEARNERS
    return is_quick or _updates_left(trainer, policy, loader) >= _UPDATES_TO_REPAY_TRACING


def _updates_left(trainer: Trainer, policy: Policy, loader: IterationLoader) -> float:
    iterations = math.inf
    if (total_steps := getattr(trainer, "total_steps", None)) is not None:
        ranks = 1 if policy.counters.offline else trainer.world_size  # an update counts once, whoever shares it
        iterations = (total_steps - policy.counters.steps) / (loader.steps * ranks)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        iterations = min(iterations, trainer.max_epochs - trainer.current_epoch)
    return iterations * len(loader)


def repays_compiling(trainer: Trainer) -> bool:
    """Whether the rest of the run should save more time than compiling takes with an empty cache."""
    loader, policy = trainer.train_dataloader, trainer.lightning_module
    if not isinstance(policy, Policy) or not isinstance(loader, IterationLoader):
        return False
    costs = _CPU_COSTS if policy.device.type == "cpu" else _GPU_COSTS
    if time_limit(trainer) < 2 * costs.compiling:
        return False
    by_size = costs.saved_per_row * loader.minibatch_size + costs.saved_per_weight * _trained_weights(policy)
    learners = policy.current_learners().values()
    # For each learner, because the graph, and so the time to compile it, grows with their number.
    saved = _updates_left(trainer, policy, loader) * (costs.saved_per_update + by_size / len(learners))
    unrolled = max(0 if learner.memory is None else learner.max_seq_len for learner in learners)
    return saved * (1 + unrolled / costs.doubling_steps) > costs.compiling * (1 + unrolled / _COMPILE_DOUBLING_STEPS)


def is_faster_on_the_cpu(trainer: Trainer, path: str) -> bool:
    """Whether the run is on a GPU, with networks too small to gain from one on this path."""
    loader, policy = trainer.train_dataloader, trainer.lightning_module
    if policy.device.type == "cpu" or not isinstance(loader, IterationLoader):
        return False
    if any(isinstance(module, nn.modules.conv._ConvNd) for module in policy.modules()):
        return False  # a convolution uses each weight many times for one row
    threshold = _SMALL_WHEN_STOCK if path == "stock" else _SMALL_AS_A_GRAPH
    return _trained_weights(policy) * loader.minibatch_size < threshold


def _trained_weights(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
