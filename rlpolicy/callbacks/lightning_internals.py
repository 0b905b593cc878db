"""The private Lightning calls of `rp.Trainer` and its callbacks. Check them at each upgrade of Lightning.

The only other one is the Trainer's override of `_fit_impl`.
"""

import atexit
import logging
import os
import signal
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lightning.fabric.plugins.environments import ClusterEnvironment, SLURMEnvironment, TorchElasticEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.trainer.call import _interrupt
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector

from rlpolicy.errors import ConfigError

_EXIT_SECONDS = 20.0  # for the other ranks to exit after a signal

_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.distributed",
    "lightning.fabric.utilities.seed",
    "lightning.pytorch.accelerators.cuda",
    "torch._subclasses.fake_tensor",
)
_NOTICES = (
    "GPU available",
    "TPU available",
    "HPU available",
    "LOCAL_RANK",
    "Seed set to",
    "💡 Tip",
    "Restoring states",
    "Restored all states",
    "Loaded model weights",
    "`Trainer.fit` stopped",
    "`weights_only` was not set",
    "The following callbacks returned in `LightningModule.configure_callbacks`",
    "Initializing distributed",
    "-" * 20,
)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Drop Lightning's routine notices and advertisements within this block. Warnings that matter still show."""

    def keep(record: logging.LogRecord) -> bool:  # a new function for each block, so that blocks can nest
        if record.name.startswith("torch."):  # a mistake in a loss, met while tracing; the stock path raises it plainly
            return not record.getMessage().startswith("failed while attempting to run meta")
        return record.levelno > logging.INFO or not any(notice in record.getMessage() for notice in _NOTICES)

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(keep)
    try:
        with warnings.catch_warnings():
            # Lightning's own use of a torch class that is deprecated; a user can do nothing about it.
            warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
            # Metrics are logged every iteration, however few updates it has.
            warnings.filterwarnings("ignore", r"The number of training batches \(\d+\) is smaller")
            # A DataModule of the user's own need not validate.
            warnings.filterwarnings("ignore", "You defined a `validation_step` but have no")
            # Target networks are in eval mode on purpose.
            warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")
            # The strategy says in one line why a loss could not be traced.
            warnings.filterwarnings("ignore", "Dynamo (does not know how to trace|detected a call to)")
            yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(keep)


# The Trainer's parts


class SignalConnector(_SignalConnector):
    """Keeps Lightning's handlers out of `fit`: they raise, save and broadcast in the middle of an iteration."""

    def register_signal_handlers(self) -> None:
        if self.trainer.state.fn != "fit":
            super().register_signal_handlers()


class CheckpointConnector(_CheckpointConnector):
    """Calls `on_save` with every checkpoint. Callbacks are not called for one of weights alone."""

    def __init__(self, trainer: Trainer, on_save: Callable[[dict[str, Any]], None]) -> None:
        super().__init__(trainer)
        self._on_save = on_save

    def dump_checkpoint(self, weights_only: bool | None = None) -> dict[str, Any]:
        checkpoint = super().dump_checkpoint(weights_only)
        self._on_save(checkpoint)
        return checkpoint

    def _select_ckpt_path(self, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        if ckpt_path is not None or (state_fn != "fit" and self._user_managed):
            return super()._select_ckpt_path(state_fn, ckpt_path, model_provided, model_connected)
        # Nothing is to be loaded. Under SLURM, Lightning would load any job's hpc_ckpt_N.ckpt in the folder.
        self._ckpt_path, self._user_managed = None, False
        return None


class SpawnLauncher(_MultiProcessingLauncher):
    """Under `ddp_spawn` and `ddp_fork`, brings more than the weights back to the process that started the ranks.

    Args:
        strategy: The strategy whose ranks it starts.
        start_method: spawn or fork.
        send: Called on rank 0 when it has finished.
        receive: Called in the parent with what `send` has returned, before the weights are loaded.
    """

    def __init__(self, strategy: Any, start_method: Any, send: Callable[[], Any], receive: Callable[[Any], None]):
        super().__init__(strategy, start_method)
        self._send, self._receive = send, receive

    def get_extra_results(self, trainer: Trainer) -> dict[str, Any]:
        return super().get_extra_results(trainer) | {"rlpolicy": self._send()}

    def _recover_results_in_main_process(self, worker_output: Any, trainer: Trainer) -> None:
        self._receive(worker_output.extra["rlpolicy"])
        super()._recover_results_in_main_process(worker_output, trainer)


def use_connectors(trainer: Trainer, on_save: Callable[[dict[str, Any]], None]) -> None:
    """Give a new Trainer a `SignalConnector` and a `CheckpointConnector`."""
    trainer._signal_connector = SignalConnector(trainer)
    trainer._checkpoint_connector = CheckpointConnector(trainer, on_save)


def use_strategy(trainer: Trainer, strategy: Strategy) -> None:
    """Replace the strategy that Lightning has chosen for a new Trainer."""
    trainer._accelerator_connector.strategy = strategy


def use_default_checkpoint_io(strategy: Strategy, checkpoint_io: CheckpointIO) -> None:
    """Use this writer, unless the user has given one."""
    if strategy._checkpoint_io is None:
        strategy.checkpoint_io = checkpoint_io


def use_spawn_launcher(strategy: Strategy, send: Callable[[], Any], receive: Callable[[Any], None]) -> None:
    """Give a strategy that spawns or forks its ranks a `SpawnLauncher`."""
    if type(launcher := strategy.launcher) is _MultiProcessingLauncher:
        strategy._launcher = SpawnLauncher(strategy, launcher._start_method, send, receive)


def pop_assigned_ckpt_path(trainer: Trainer) -> Any:
    """The path that the user has assigned to `trainer.ckpt_path`, if any. It counts for one fit."""
    path = trainer.ckpt_path if trainer._checkpoint_connector._user_managed else None
    trainer.ckpt_path = None
    return path


def forget_train_dataloader(trainer: Trainer) -> None:
    """Lightning would keep the previous fit's loader, which may belong to another DataModule."""
    trainer.fit_loop._combined_loader = None


def check_at_epoch_end(callback: Callback) -> None:
    """Have Lightning's monitor act after every iteration, unless the user has chosen. Call it before `setup`."""
    if isinstance(callback, EarlyStopping) and callback._check_on_train_epoch_end is None:
        callback._check_on_train_epoch_end = True
    elif isinstance(callback, ModelCheckpoint) and callback._save_on_train_epoch_end is None:
        callback._save_on_train_epoch_end = True


# Ranks that torchrun or srun has started


def launched_ranks(options: dict[str, Any]) -> dict[str, Any]:
    """The `devices` and `num_nodes` that torchrun or srun has started, where a Trainer's `options` do not say."""
    plugins = options.get("plugins")
    if any(isinstance(one, ClusterEnvironment) for one in (plugins if isinstance(plugins, list) else [plugins])):
        return {}
    ranks, nodes = _launched()
    if ranks == 1:
        return {}
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and int(os.environ["TORCHELASTIC_MAX_RESTARTS"]):
        warnings.warn(
            "After a restart, these ranks would get the old ranks' addresses from torchrun, and fail to connect. "
            "Start torchrun with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 in its environment, and --rdzv-backend c10d.",
            stacklevel=1,
        )
    nodes = nodes if options.get("num_nodes", 1) == 1 else options["num_nodes"]
    devices = options.get("devices", "auto")
    return {"num_nodes": nodes, "devices": ranks // nodes if devices == "auto" else devices}


def refuse_lone_rank(trainer: Trainer) -> None:
    """Refuse a process that is one of several but has one device. It would train alone, and might log nothing."""
    cluster = trainer._accelerator_connector.cluster_environment
    is_alone = trainer.world_size == 1 and cluster.creates_processes_externally
    if is_alone and (_launched()[0] > 1 or cluster.global_rank()):
        raise ConfigError(
            f"This is one of {cluster.world_size()} processes, but its Trainer has one device. Set devices to the "
            "number of processes on each node. For runs that are independent, start each as a job of its own."
        )


def _launched() -> tuple[int, int]:
    """How many processes there are, and on how many nodes."""
    if TorchElasticEnvironment.detect():
        ranks = int(os.environ["WORLD_SIZE"])
        return ranks, max(ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks)), 1)
    # A batch script has the job's sizes too, but starts one process. Only srun sets those of a step.
    if "SLURM_STEP_NUM_TASKS" in os.environ and SLURMEnvironment.detect():
        return int(os.environ["SLURM_STEP_NUM_TASKS"]), int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    return 1, 1


# Stopping on a signal


def set_stop_after_epoch(trainer: Trainer, stop: bool) -> None:
    """If true, Lightning raises `SIGTERMException` after this epoch's last hook."""
    trainer._signal_connector.received_sigterm = stop


def end_as_interrupted(trainer: Trainer, exception: BaseException) -> None:
    """Call `on_exception` and tear down, as Lightning does after an exception, without raising it."""
    _interrupt(trainer, exception)
    trainer._teardown()
    trainer.state.stage = None


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal by which SLURM asks for the job to be queued again, if it does."""
    cluster = trainer._accelerator_connector.cluster_environment
    return cluster.requeue_signal if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else None


def requeue(trainer: Trainer) -> None:
    """Save Lightning's `hpc_ckpt_N.ckpt`, and call `scontrol requeue`."""
    trainer._signal_connector._slurm_sigusr_handler_fn(requeue_signal(trainer), None)  # type: ignore[arg-type]


def terminate_spawned_ranks(trainer: Trainer) -> bool:
    """Send SIGTERM to the ranks that this process has spawned or forked. Returns whether the strategy does that."""
    if isinstance(launcher := trainer.strategy.launcher, _MultiProcessingLauncher):
        launcher.kill(signal.SIGTERM)
    return isinstance(launcher, _MultiProcessingLauncher)


def let_ranks_exit(trainer: Trainer) -> None:
    """Lightning kills this process when a rank that it started exits with a status. Wait for them instead."""
    launcher = trainer.strategy.launcher
    if isinstance(launcher, _SubprocessScriptLauncher) and launcher.procs:
        atexit.register(_wait_for, list(launcher.procs))
        launcher.procs.clear()  # in place, because Lightning's watcher thread holds this list


def _wait_for(processes: list[subprocess.Popen[Any]]) -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in processes:
        with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            process.wait(max(deadline - time.monotonic(), 0))
        process.kill()
        process.wait()
