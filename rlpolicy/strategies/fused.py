"""The strategies that run a whole iteration's updates as compiled code inside one Lightning step."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor
from torch.optim import Optimizer

from rlpolicy.errors import ConfigError
from rlpolicy.ranks import from_all_ranks, link_ranks, unlink_ranks
from rlpolicy.strategies.compiled import CompiledUpdates, NotCompiled
from rlpolicy.strategies.obstacles import autocast_type, is_quicker_on_the_cpu, obstacles, repays_compiling
from rlpolicy.strategies.shared import SharedUpdates


class FusedPath(Strategy):
    """Compiles the policy's own `training_step`, and otherwise leaves all to the strategy that it is mixed with.

    Lightning still sees a loader of every minibatch. On the first, this strategy does them all and moves
    the loop's counters to the epoch's end. Both paths use the same optimizer state, so it can give way
    to the stock path at any iteration.

    Attributes:
        fused: Whether updates run on the fused path.
        reason: Why they do not, if so.
        was_fused: The path of the run that is being resumed, if this one is to keep it.
    """

    insist = False
    fused = False
    reason: str | None = None
    was_fused: bool | None = None
    _updates: CompiledUpdates | None = None
    _loss: Tensor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_updates": None}

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def _say(self, text: str) -> None:
        if self.is_global_zero and self._trainer.progress_bar_callback is not None:
            self._trainer.progress_bar_callback.print(text)

    def _obstacle(self) -> str | None:
        return next(obstacles(self._trainer), None)

    def _make_updates(self) -> CompiledUpdates:
        return CompiledUpdates(self._trainer.lightning_module, self.optimizers[0], autocast_type(self._trainer))

    def _reluctance(self) -> str | None:
        """Why not to compile, even if that is possible."""
        was_fused, self.was_fused = self.was_fused, None
        if self.insist or was_fused:
            return None
        if was_fused is not None:
            return "the run began on it"
        return None if repays_compiling(self._trainer) else "the run is too short to repay compiling"

    def _of_any_rank(self, reason: str | None) -> str | None:
        return reason

    def on_train_start(self) -> None:
        self.fused, self.reason, self._updates = False, self._of_any_rank(self._reluctance()), None
        if self.reason:
            self._say(f"Stock path: {self.reason}.")
        elif obstacle := self._of_any_rank(self._obstacle()):
            self._give_way(obstacle)
        else:
            self._say("Fused path: compiling the update, which is slow only the first time.")
            self._updates, self.fused = self._make_updates(), True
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

    def _starts_unfused(self) -> bool:
        """Recorded data is ready at once, so its first losses and checkpoint do not wait for the compiler."""
        counters = self._trainer.lightning_module.counters
        is_one_cpu = self.root_device.type == "cpu" and self._trainer.world_size == 1
        return counters.offline and not counters.iterations and is_one_cpu and not self.insist

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self._updates is not None and not self._starts_unfused():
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


class FusedStrategy(FusedPath, SingleDeviceStrategy):
    """Lightning's single-device strategy, with an iteration's updates compiled.

    Args:
        device: The device.
        insist: Raise an error where fusing is impossible. Otherwise say so in one line and take the stock
            path, as also for a run too short to repay compiling.
        **kwargs: Those of `SingleDeviceStrategy`.
    """

    strategy_name = "fused"

    def __init__(self, device: torch.device | str = "cpu", insist: bool = True, **kwargs: Any) -> None:
        super().__init__(device, **kwargs)
        self.insist = insist


class FusedDDPStrategy(FusedPath, DDPStrategy):
    """Lightning's DDP strategy, with an iteration's updates compiled. All ranks take the same path."""

    @classmethod
    def adopt(cls, strategy: DDPStrategy, insist: bool) -> None:
        """Make `strategy` one of these, in place, because its launcher and the Trainer already hold it."""
        strategy.__class__ = cls
        strategy.insist = insist  # type: ignore[attr-defined]

    def on_train_start(self) -> None:
        if self.root_device.type == "cpu" and self.num_nodes == 1 and self.world_size > 1:
            link_ranks(self._timeout.total_seconds() if self._timeout else None)
        super().on_train_start()

    def teardown(self) -> None:
        unlink_ranks()
        super().teardown()

    def _obstacle(self) -> str | None:
        if self.root_device.type != "cpu":
            return f"under DDP it runs on the CPU only, and the device is {self.root_device}"
        return super()._obstacle()

    def _make_updates(self) -> CompiledUpdates:
        return SharedUpdates(self._trainer.lightning_module, self.optimizers[0])

    def _of_any_rank(self, reason: str | None) -> str | None:
        return next(filter(None, from_all_ranks(reason)), None)
