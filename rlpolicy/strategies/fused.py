"""The strategy that runs a whole iteration's updates as compiled code inside one Lightning step."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.optim import Optimizer

from rlpolicy.errors import ConfigError
from rlpolicy.strategies.compiled import CompiledUpdates, NotCompiled
from rlpolicy.strategies.obstacles import autocast_type, is_quicker_on_the_cpu, obstacles, repays_compiling


class FusedStrategy(SingleDeviceStrategy):
    """Compiles the policy's own `training_step`, and otherwise is Lightning's single-device strategy.

    Lightning still sees a loader of every minibatch. On the first, this strategy does them all and moves
    the loop's counters to the epoch's end. Both paths use the same optimizer state, so it can give way
    to the stock path at any iteration.

    Args:
        device: The device.
        insist: Raise an error where fusing is impossible. Otherwise say so in one line and take the stock
            path, as also for a run too short to repay compiling.
        **kwargs: Those of `SingleDeviceStrategy`.

    Attributes:
        fused: Whether updates run on the fused path.
        reason: Why they do not, if so.
    """

    strategy_name = "fused"

    def __init__(self, device: torch.device | str = "cpu", insist: bool = True, **kwargs: Any) -> None:
        super().__init__(device, **kwargs)
        self.insist = insist
        self.fused = False
        self.reason: str | None = None
        self._updates: CompiledUpdates | None = None
        self._loss: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_updates": None}

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def _say(self, text: str) -> None:
        if self._trainer.progress_bar_callback is not None:
            self._trainer.progress_bar_callback.print(text)

    def on_train_start(self) -> None:
        self.fused, self.reason, self._updates = False, None, None
        if not (self.insist or repays_compiling(self._trainer)):
            self.reason = "the run is too short to repay compiling"
            self._say(f"Stock path: {self.reason}.")
        elif obstacle := next(obstacles(self._trainer), None):
            self._give_way(obstacle)
        else:
            self._say("Fused path: compiling the update, which is slow only the first time.")
            policy, autocast = self._trainer.lightning_module, autocast_type(self._trainer)
            self._updates = CompiledUpdates(policy, self.optimizers[0], autocast)
            self.fused = True
        if is_quicker_on_the_cpu(self._trainer, self.fused):
            self._trainer.print(
                "These networks are too small to gain from a GPU. accelerator='cpu' (--trainer.accelerator cpu) "
                "is likely to be faster."
            )

    def _give_way(self, reason: str) -> None:
        self.fused, self.reason, self._updates = False, reason, None
        if self.insist:
            raise ConfigError(
                f"strategy='fused' cannot be used: {reason}. With strategy='auto' the run goes on unfused."
            )
        self._trainer.print(f"Stock path, because the fused one cannot be used: {reason}.")

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self._updates is not None:
            try:
                self._loss = self._run_iteration(self._updates)
            except NotCompiled as error:
                self._give_way(str(error))
        if self._loss is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        try:
            return closure()  # Lightning insists on it; it finds the work done
        finally:
            self._loss = None

    def _run_iteration(self, updates: CompiledUpdates) -> Tensor:
        trainer, policy = self._trainer, updates.policy
        iteration = trainer.train_dataloader.iteration
        with policy.lock:
            statistics, rows = updates.run(iteration)
        policy.statistics.add_updates(statistics, rows)
        policy.step_rows.zero_()  # Lightning's own step then adds nothing to the statistics
        self.optimizers[0]._opt_called = True  # type: ignore[attr-defined]  # LR schedulers look for this

        loop, others = trainer.fit_loop.epoch_loop, len(rows) - 1
        optimizer = loop.automatic_optimization.optim_progress.optimizer
        for progress in (loop.batch_progress, optimizer.step, optimizer.zero_grad):
            progress.total.increment_by(others)
            progress.current.increment_by(others)
        loop.batch_progress.is_last_batch = True
        loop._batches_that_stepped += others
        return statistics["loss"][-1]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return super().training_step(*args, **kwargs) if self._loss is None else self._loss

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().backward(closure_loss, *args, **kwargs) if self._loss is None else closure_loss

    def teardown(self) -> None:
        self._updates = None
        super().teardown()
