"""The Lightning strategies that run all the updates of an iteration as a graph, inside one Lightning step."""

from collections.abc import Callable
from typing import Any, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor
from torch.optim import Optimizer

from rlpolicy.checkpoints.format import KEY
from rlpolicy.data.iteration import IterationLoader
from rlpolicy.errors import ConfigError
from rlpolicy.policy.logs import leave_hook
from rlpolicy.policy.policy import Policy
from rlpolicy.strategies.lightning_internals import (
    FillProgressBar,
    constructor_arguments,
    count_updates,
    finish_setup,
    write_logs,
)
from rlpolicy.strategies.paths import PathChoice, is_faster_on_the_cpu
from rlpolicy.strategies.runner import DistributedUpdateRunner, UpdateRunner
from rlpolicy.strategies.update import UpdateResults


class FastPathStrategy(Strategy):
    """Traces the policy's own `training_step`, and leaves all else to the Lightning strategy that it is mixed with.

    Lightning still sees a loader of every minibatch. At the first one, this strategy makes all the updates and moves
    the loop's counters to the epoch's end. All paths use the optimizer's own state, so a run can fall back to a slower
    path at any iteration.

    Args:
        requested: auto, or the path that the run must take: traced or fused.
    """

    _runner_class = UpdateRunner

    def __init__(self, requested: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.choice = PathChoice(requested)
        self._runner: UpdateRunner | None = None  # unless the path is stock
        self._results: list[UpdateResults] = []  # during the Lightning step that stands for them

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runner": None}

    @property
    def path(self) -> str:
        """The path that the run is on: fused, traced or stock."""
        return self.choice.path

    @property
    def reason(self) -> str | None:
        """Why the run is not on a faster path."""
        return self.choice.reason

    @property
    def _policy(self) -> Policy:
        return cast(Policy, self.lightning_module)

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, FillProgressBar) for callback in callbacks):
            callbacks.append(FillProgressBar())

    def on_train_start(self) -> None:
        trainer = self._policy.trainer
        self._close_runner()
        self.choice.choose(trainer)
        if self.path == "stock":
            trainer.print(self._describe_path())
        else:
            self._runner = self._runner_class(self._policy, self.choice)
            if self.is_global_zero and trainer.progress_bar_callback is not None:  # a silent run stays silent
                trainer.progress_bar_callback.print(self._describe_path())
        if is_faster_on_the_cpu(trainer, self.path):
            trainer.print(
                "These networks are too small to gain from a GPU. accelerator='cpu' (--trainer.accelerator cpu) "
                "is likely to be faster."
            )

    def _describe_path(self) -> str:
        if self.path == "fused":
            return "Fused path: compiling the update, which is slow only the first time."
        return f"{self.path.capitalize()} path: {self.reason}." if self.reason else "Traced path."

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self._runner is not None:
            self._results = self._run_iteration(self._runner)
        if not self._results:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        try:
            return closure()  # Lightning requires this call. It leads to `training_step` and `backward` below.
        finally:
            self._results = []
            if self._runner is not None:
                self._runner.publish_gradients()  # only now, because the closure clears them

    def _run_iteration(self, runner: UpdateRunner) -> list[UpdateResults]:
        """Make the iteration's updates, and tell the policy and Lightning of them."""
        policy, trainer, path_before = self._policy, self._policy.trainer, self.path
        loader = trainer.train_dataloader
        assert isinstance(loader, IterationLoader)
        assert loader.iteration is not None
        leave_hook(policy)  # a replay run collects between its bursts of updates
        with policy.lock:
            results = runner.run(loader.iteration)
        if self.path != path_before:
            trainer.print(self._describe_path())
        if self.path == "stock":
            self._close_runner()
        for result in results:
            policy.update_rule.add_finished_updates(result.statistics, result.rows)
        if results:
            count_updates(trainer, sum(len(result.rows) for result in results))
        return results

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._results:
            return super().training_step(*args, **kwargs)
        write_logs(self._policy.trainer, self._results)
        return self._results[-1].statistics["loss"][-1]

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return closure_loss if self._results else super().backward(closure_loss, *args, **kwargs)

    def teardown(self) -> None:
        self._close_runner()
        super().teardown()

    def _close_runner(self) -> None:
        if self._runner is not None:
            self._runner.close()
            self._runner = None


class FusedStrategy(FastPathStrategy, SingleDeviceStrategy):
    """Lightning's single-device strategy, with an iteration's updates run as one graph.

    `rp.Trainer` uses it by itself. Pass it as `strategy` to get the fast path under a plain `lightning.Trainer`.

    Args:
        device: The device to train on.
        insist: Take `path`, or raise an error that says why that is impossible. If false, choose a path as
            `rp.Trainer(strategy="auto")` does.
        path: The path to insist on: fused, which compiles the update, or traced, which needs no compiler.
        **kwargs: The other arguments of Lightning's `SingleDeviceStrategy`.
    """

    strategy_name = "fused"

    def __init__(
        self, device: torch.device | str = "cpu", insist: bool = True, *, path: str = "fused", **kwargs: Any
    ) -> None:
        if path not in ("fused", "traced"):
            raise ConfigError(f"path must be 'fused' or 'traced', but it is {path!r}.")
        super().__init__(path if insist else "auto", device=device, **kwargs)


class FusedDDPStrategy(FastPathStrategy, DDPStrategy):
    """Lightning's DDP strategy, with an iteration's updates run as graphs. All ranks take the same path."""

    _runner_class = DistributedUpdateRunner


def with_fast_path(chosen: Strategy, name: str) -> Strategy:
    """The strategy for `rp.Trainer(strategy=name)`: a fast one with the settings of the one that Lightning chose.

    Where there is no fast one, or `name` does not ask for it, this is `chosen` itself.
    """
    is_forced = name in ("traced", "fused")
    if not (is_forced or name.startswith(("auto", "ddp"))):
        return chosen
    if type(chosen) is SingleDeviceStrategy:
        return FusedStrategy(insist=is_forced, path=name if is_forced else "fused", **constructor_arguments(chosen))
    if type(chosen) is DDPStrategy:
        strategy = FusedDDPStrategy(name if is_forced else "auto", **constructor_arguments(chosen))
        finish_setup(strategy, like=chosen)
        return strategy
    if is_forced:
        raise ConfigError(f"strategy={name!r} cannot be used with {type(chosen).__name__}. Use strategy='auto'.")
    return chosen


class KeepPath(Callback):
    """Saves the run's path in its checkpoints, and keeps a resumed run of the same length on that path.

    The paths round differently, so this is part of an exact resume.
    """

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        strategy = trainer.strategy
        choice = strategy.choice if isinstance(strategy, FastPathStrategy) else PathChoice("auto")  # begins as stock
        checkpoint.setdefault(KEY, {})["path"] = choice.state_dict() | {"run_length": _run_length(trainer)}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get(KEY, {}).get("path")
        is_same_run = isinstance(saved, dict) and saved.get("run_length") == _run_length(trainer)
        if is_same_run and isinstance(trainer.strategy, FastPathStrategy):
            trainer.strategy.choice.load_state_dict(saved)


def _run_length(trainer: Trainer) -> list[int | None]:
    total_steps = getattr(trainer, "total_steps", None)
    return [trainer.max_epochs, trainer.max_steps] if total_steps is None else [total_steps]
