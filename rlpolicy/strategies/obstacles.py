"""What would lose its meaning if an iteration's updates ran as one Lightning step."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
    RichProgressBar,
    Timer,
    TQDMProgressBar,
)
from lightning.pytorch.plugins.precision import MixedPrecision, Precision

from rlpolicy.data.iteration import IterationLoader
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.update import UpdateHooks
from rlpolicy.strategies import adam
from rlpolicy.strategies.loop import FillProgressBar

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
_SERVED_ONCE = (UpdateHooks, FillProgressBar, Timer, LearningRateMonitor, TQDMProgressBar, RichProgressBar)


class _Costs(NamedTuple):
    """The seconds that compiling takes, and saves over tracing; and the steps of memory that double a saving."""

    compiling: float
    saved_per_update: float
    saved_per_row: float
    saved_per_weight: float
    doubling_steps: int


# As docs/speed.md and docs/gpu.md say. A rule from sizes, not from a clock, keeps runs reproducible.
_CPU_COSTS, _GPU_COSTS = _Costs(18.0, 1.5e-4, 2e-7, 5e-9, 4), _Costs(15.0, 5e-4, 0.0, 0.0, 8)
# Trained weights times minibatch rows, under which a GPU's launches and transfers outweigh its arithmetic.
_SMALL_AS_A_GRAPH, _SMALL_WHEN_STOCK = 5e6, 2e7


def _overrides(instance: Any, base: type, hook: str) -> bool:
    return hook in vars(instance) or getattr(type(instance), hook) is not getattr(base, hook)


def _harmless_base(callback: Callback) -> type:
    """A class whose per-step hooks, as this callback is set up, need to run only once an iteration."""
    if isinstance(callback, ModelCheckpoint) and not callback._every_n_train_steps:
        return ModelCheckpoint
    return next((base for base in _SERVED_ONCE if isinstance(callback, base)), Callback)


def autocast_type(trainer: Trainer) -> torch.dtype | None:
    """bfloat16, if the run mixes it in on CUDA. float16 needs a gradient scaler, which only the stock path has."""
    is_mixed = type(trainer.precision_plugin) is MixedPrecision and trainer.precision == "bf16-mixed"
    return torch.bfloat16 if is_mixed and trainer.strategy.root_device.type == "cuda" else None


def obstacles(trainer: Trainer) -> Iterator[str]:
    """Each reason for which this run must take the stock path."""
    policy: Any = trainer.lightning_module
    if not isinstance(policy, Policy) or not isinstance(trainer.train_dataloader, IterationLoader):
        yield "it needs an rlpolicy policy and DataModule"
        return
    if type(trainer.precision_plugin) is not Precision and autocast_type(trainer) is None:
        yield f"precision is {trainer.precision}"
    if not policy.automatic_optimization:
        yield "the policy optimizes manually"
    if len(trainer.optimizers) != 1:
        yield "it needs exactly one optimizer"
    yield from filter(None, map(adam.unsupported, trainer.optimizers))
    if any(config.interval == "step" for config in trainer.lr_scheduler_configs):
        yield "a learning-rate scheduler steps with every update"
    settings = {
        "accumulate_grad_batches": trainer.accumulate_grad_batches != 1,
        "max_steps": trainer.max_steps != -1,
        "limit_train_batches": trainer.num_training_batches != len(trainer.train_dataloader),
        "val_check_interval": trainer.enable_validation and trainer.val_check_batch != trainer.num_training_batches,
        "detect_anomaly": trainer._detect_anomaly,
    }
    yield from (f"{name} is set" for name, is_set in settings.items() if is_set)
    for hook in (*_CALLBACK_HOOKS, *_TRANSFER_HOOKS, *_MODULE_HOOKS):
        if _overrides(policy, Policy, hook):
            yield f"{type(policy).__name__}.{hook} runs with every update"
    data = getattr(trainer, "datamodule", None)
    for hook in _TRANSFER_HOOKS if data is not None else ():
        if _overrides(data, Policy, hook):
            yield f"{type(data).__name__}.{hook} runs with every update"
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        base = LambdaCallback if isinstance(callback, LambdaCallback) else _harmless_base(callback)
        for hook in _CALLBACK_HOOKS:
            if _overrides(callback, base, hook):
                yield f"{type(callback).__name__}.{hook} runs with every update"
    trained = [parameter for group in policy.groups.values() for parameter in group]
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in trained):
        yield "a parameter has a gradient hook"
    if len(set(map(id, trained))) < len(trained):
        yield "a parameter is in two of parameter_groups()"
    if policy.device.type not in ("cpu", "cuda"):
        yield f"the update is traced on the CPU and on CUDA only, and the device is {policy.device}"


def _trained_weights(policy: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in policy.parameters() if weight.requires_grad)


def repays_compiling(trainer: Trainer) -> bool:
    """Whether what is left of the run should save more time than a cold compile takes."""
    loader, policy = trainer.train_dataloader, trainer.lightning_module
    if not isinstance(policy, Policy) or not isinstance(loader, IterationLoader):
        return False
    iterations, costs = math.inf, _CPU_COSTS if policy.device.type == "cpu" else _GPU_COSTS
    if (total_steps := getattr(trainer, "total_steps", None)) is not None:
        ranks = 1 if policy.counters.offline else trainer.world_size  # an update counts once, whoever shares it
        iterations = (total_steps - policy.counters.steps) / (loader.steps * ranks)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        iterations = min(iterations, trainer.max_epochs - trainer.current_epoch)
    if trainer.max_steps != -1:
        iterations = min(iterations, (trainer.max_steps - trainer.global_step) / len(loader))
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]  # type: ignore[attr-defined]
    if any((timer._duration or math.inf) < 2 * costs.compiling for timer in timers):
        return False
    by_size = costs.saved_per_row * loader.minibatch_size + costs.saved_per_weight * _trained_weights(policy)
    saved = iterations * len(loader) * (costs.saved_per_update + by_size)
    # Unrolled memory multiplies both the time that an update saves and, by less, the time to compile it.
    unrolled = max(
        0 if learner.memory is None else learner.max_seq_len for learner in policy.current_learners().values()
    )
    return saved * (1 + unrolled / costs.doubling_steps) > costs.compiling * (1 + unrolled / 7)


def is_quicker_on_the_cpu(trainer: Trainer, is_graph: bool) -> bool:
    """Whether the run is on a GPU, with networks too small to gain from one."""
    loader, policy = trainer.train_dataloader, trainer.lightning_module
    if policy.device.type == "cpu" or not isinstance(loader, IterationLoader):
        return False
    if any(isinstance(module, torch.nn.modules.conv._ConvNd) for module in policy.modules()):
        return False  # it uses each weight many times a row
    return _trained_weights(policy) * loader.minibatch_size < (_SMALL_AS_A_GRAPH if is_graph else _SMALL_WHEN_STOCK)
