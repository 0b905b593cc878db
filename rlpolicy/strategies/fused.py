"""The strategies that run a whole iteration's updates as a graph, inside one Lightning step."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor
from torch.optim import Optimizer

from rlpolicy.checkpoints.format import KEY
from rlpolicy.errors import ConfigError
from rlpolicy.ranks import from_all_ranks
from rlpolicy.strategies.inductor import NotCompiled, missing_tool
from rlpolicy.strategies.loop import FillProgressBar, count_updates, write_logs
from rlpolicy.strategies.obstacles import autocast_type, is_quicker_on_the_cpu, obstacles, repays_compiling
from rlpolicy.strategies.runner import Outcome, UpdateRunner
from rlpolicy.strategies.shared import SharedRunner


class FastPath(Strategy):
    """Traces the policy's own `training_step`, and otherwise leaves all to the strategy that it is mixed with.

    Lightning still sees a loader of every minibatch. On the first, this strategy does them all and moves
    the loop's counters to the epoch's end. All paths use the same optimizer state, so one can give way
    to a slower one at any iteration.

    Attributes:
        wanted: auto, or the path that the user insists on.
        path: fused, traced or stock.
        reason: Why it is no quicker one.
        fingerprint: Identifies the graph of the fused path.
        resumed_path: The path of the run that is being resumed, if this one is to keep it.
    """

    wanted = "auto"
    path = "stock"
    reason: str | None = None
    fingerprint: str | None = None
    resumed_path: str | None = None
    _runner_class = UpdateRunner
    _runner: UpdateRunner | None = None
    _outcomes: list[Outcome] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runner": None}

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if not any(isinstance(callback, FillProgressBar) for callback in trainer.callbacks):
            trainer.callbacks.append(FillProgressBar())

    def _obstacle(self) -> str | None:
        return next(obstacles(self._trainer), None)

    def _choose(self) -> tuple[str, str | None]:
        """The quickest path that is possible and worth taking, and why it is no quicker one."""
        kept, self.resumed_path = self.resumed_path if self.wanted == "auto" else None, None
        self.fingerprint = self.fingerprint if kept else None
        if kept == "stock":
            return "stock", "the run began on it"
        if obstacle := _of_any_rank(self._obstacle()):
            return "stock", obstacle
        if (kept or self.wanted) == "traced":
            return "traced", kept and "the run began on it"
        is_short = (kept or self.wanted) == "auto" and not repays_compiling(self._trainer)
        reason = _of_any_rank("compiling would not repay its time" if is_short else missing_tool(self.root_device))
        return ("traced", reason) if reason else ("fused", None)

    def on_train_start(self) -> None:
        trainer, self._runner = self._trainer, None
        self._take(*self._choose(), is_news=False)
        if self.path != "stock":
            policy, insist = trainer.lightning_module, self.wanted != "auto"
            self._runner = self._runner_class(policy, self.path, insist, self._obstacle, autocast_type(trainer))
            self._runner.fingerprint = self.fingerprint
        if is_quicker_on_the_cpu(trainer, self.path != "stock"):
            trainer.print(
                "These networks are too small to gain from a GPU. accelerator='cpu' (--trainer.accelerator cpu) "
                "is likely to be faster."
            )

    def _take(self, path: str, reason: str | None, is_news: bool = True) -> None:
        """Go on along `path`, and say so. News, and the stock path, are told even without a progress bar."""
        self.path, self.reason = path, reason
        if self.wanted not in ("auto", path):
            self._refuse(reason)
        if path == "fused":
            text = "Fused path: compiling the update, which is slow only the first time."
        else:
            text = f"{path.capitalize()} path: {reason}." if reason else "Traced path."
        if is_news or path == "stock":
            self._trainer.print(text)
        elif self.is_global_zero and self._trainer.progress_bar_callback is not None:
            self._trainer.progress_bar_callback.print(text)

    def _refuse(self, reason: str | None) -> NoReturn:
        raise ConfigError(
            f"strategy={self.wanted!r} cannot be used: {reason}. With strategy='auto' the run goes on more slowly."
        )

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        if self._runner is not None:
            self._outcomes = self._run_iteration(self._runner)
        if not self._outcomes:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        try:
            return closure()  # Lightning insists on it; it finds the work done
        finally:
            self._outcomes = None
            for cohort in self._runner.update.adam.cohorts if self._runner else ():
                cohort.show_gradients()  # only now, because the closure has cleared them

    def _run_iteration(self, runner: UpdateRunner) -> list[Outcome]:
        trainer, policy = self._trainer, runner.policy
        try:
            with policy.lock:
                outcomes = runner.run(trainer.train_dataloader.iteration)
        except NotCompiled as error:
            self._refuse(str(error))
        self.fingerprint = runner.fingerprint
        if runner.path == "stock":
            self._close_runner()
        if runner.path != self.path:
            self._take(runner.path, runner.reason)
        for outcome in outcomes:
            policy.statistics.add_updates(outcome.statistics, outcome.rows)
        if outcomes:
            policy.step_rows.zero_()  # Lightning's own step then adds nothing to the statistics
            count_updates(trainer, sum(len(outcome.rows) for outcome in outcomes))
        return outcomes

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._outcomes:
            return super().training_step(*args, **kwargs)
        write_logs(self._trainer, self._outcomes)
        return self._outcomes[-1].statistics["loss"][-1]

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return closure_loss if self._outcomes else super().backward(closure_loss, *args, **kwargs)

    def _close_runner(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = None

    def teardown(self) -> None:
        self._close_runner()
        super().teardown()


def _of_any_rank(reason: str | None) -> str | None:
    return next(filter(None, from_all_ranks(reason)), None)


class FusedStrategy(FastPath, SingleDeviceStrategy):
    """Lightning's single-device strategy, with an iteration's updates run as one graph.

    Args:
        device: The device.
        insist: Compile the update, or raise an error. Otherwise choose a path as strategy="auto" does.
        **kwargs: Those of `SingleDeviceStrategy`.
    """

    strategy_name = "fused"

    def __init__(self, device: torch.device | str = "cpu", insist: bool = True, **kwargs: Any) -> None:
        super().__init__(device, **kwargs)
        self.wanted = "fused" if insist else "auto"


class FusedDDPStrategy(FastPath, DDPStrategy):
    """Lightning's DDP strategy, with an iteration's updates run as graphs. All ranks take the same path."""

    _runner_class = SharedRunner

    @classmethod
    def adopt(cls, strategy: DDPStrategy) -> None:
        """Make `strategy` one of these, in place, because its launcher and the Trainer already hold it."""
        strategy.__class__ = cls

    def _obstacle(self) -> str | None:
        if self.root_device.type != "cpu":
            return f"under DDP the update is traced on the CPU only, and the device is {self.root_device}"
        return super()._obstacle()


def with_fast_path(chosen: Strategy, name: str) -> Strategy:
    """The strategy for `rp.Trainer(strategy=name)`: a fast one with the settings of the one that Lightning chose."""
    if not name.startswith(("auto", "traced", "fused", "ddp")):
        return chosen
    wanted = name if name in ("traced", "fused") else "auto"
    shared: dict[str, Any] = {
        "accelerator": chosen.accelerator,
        "checkpoint_io": chosen._checkpoint_io,
        "precision_plugin": chosen.precision_plugin,
    }
    strategy: FastPath
    if type(chosen) is SingleDeviceStrategy:
        strategy = FusedStrategy(chosen.root_device, **shared)
    elif type(chosen) is DDPStrategy:
        strategy = FusedDDPStrategy(
            parallel_devices=chosen.parallel_devices,
            cluster_environment=chosen.cluster_environment,
            start_method=chosen._start_method,
            **chosen._ddp_kwargs,
            **shared,
        )
        strategy.num_nodes, strategy._layer_sync = chosen.num_nodes, chosen._layer_sync
        strategy._configure_launcher()
    elif wanted == "auto":
        return chosen
    else:
        raise ConfigError(f"strategy={wanted!r} cannot be used with {type(chosen).__name__}. Use strategy='auto'.")
    strategy.wanted = wanted
    return strategy


class KeepPath(Callback):
    """Keeps a resumed run of unchanged length on its path, because the paths round differently."""

    @staticmethod
    def _length(trainer: Any) -> list[int | None]:
        return [trainer.max_epochs, trainer.max_steps] if trainer.total_steps is None else [trainer.total_steps]

    def on_save_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        path = getattr(trainer.strategy, "path", "stock")
        checkpoint.setdefault(KEY, {})["path"] = {
            "fused": path == "fused",
            "traced": path == "traced",
            "graph": getattr(trainer.strategy, "fingerprint", None),
            "run_length": self._length(trainer),
        }

    def on_load_checkpoint(self, trainer: Any, policy: Any, checkpoint: dict[str, Any]) -> None:
        saved, strategy = checkpoint.get(KEY, {}).get("path"), trainer.strategy
        if isinstance(strategy, FastPath) and isinstance(saved, dict):
            path = next((name for name in ("fused", "traced") if saved.get(name) is True), "stock")
            strategy.resumed_path = path if saved.get("run_length") == self._length(trainer) else None
            strategy.fingerprint = saved.get("graph")
