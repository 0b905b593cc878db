"""Lightning's Trainer, with what a reinforcement learning run needs by default."""

from collections.abc import Mapping, Sequence
from contextlib import chdir, nullcontext
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy, StrategyRegistry

from rlpolicy.arguments import count, flag, number
from rlpolicy.callbacks.checkpoint import LastCheckpoint
from rlpolicy.callbacks.estimation import OffPolicyEstimation
from rlpolicy.callbacks.evaluation import PeriodicEvaluation
from rlpolicy.callbacks.progress import RunProgress, show_files
from rlpolicy.callbacks.quiet import quiet_lightning
from rlpolicy.callbacks.recording import RecordSteps
from rlpolicy.callbacks.resuming import ForgetForeignPaths, NoticeOtherRounding, past_the_end, resume, starting_afresh
from rlpolicy.callbacks.run_folder import RunFolder, means_last
from rlpolicy.callbacks.settings import KeepSettings
from rlpolicy.callbacks.signals import SignalConnector, StopOnSignal
from rlpolicy.callbacks.spawned import hear_from_ranks
from rlpolicy.callbacks.tensorboard import RunLogger
from rlpolicy.callbacks.threads import OneThreadWhenSmall
from rlpolicy.checkpoints.files import AtomicCheckpointIO, WriteError, locate
from rlpolicy.envs.factory import EnvSource
from rlpolicy.errors import ConfigError, did_you_mean
from rlpolicy.evaluation.scenarios import Scenarios
from rlpolicy.launchers import launched_ranks, refuse_lone_rank
from rlpolicy.policy.policy import Policy
from rlpolicy.ranks import from_all_ranks
from rlpolicy.strategies.fused import FastPath, FusedDDPStrategy, FusedStrategy
from rlpolicy.strategies.kept_path import KeepPath
from rlpolicy.warm_starts import warm_start


class _CountSteps(pl.Callback):
    def on_train_start(self, trainer: Any, policy: Any) -> None:
        if isinstance(trainer.logger, RunLogger):
            trainer.logger.counters = policy.counters

    def on_train_epoch_end(self, trainer: Any, policy: Any) -> None:
        is_done = trainer.total_steps is not None and policy.counters.steps >= trainer.total_steps
        trainer.should_stop = any(from_all_ranks(is_done or trainer.should_stop))  # a rank that left alone would hang


class Trainer(pl.Trainer):
    """Adds `total_steps`, the fast path, one progress bar, TensorBoard logs and `last.ckpt`.

    It takes every `lightning.Trainer` argument. One epoch is one iteration: a rollout and its updates.
    Steps are environment steps; on recorded data, they are gradient updates.

    Args:
        total_steps: Stop once the policy has this many steps, over all ranks and earlier runs.
            The last iteration may overshoot by less than one rollout.
        checkpoint_every_seconds: The time between updates of checkpoints/last.ckpt.
        checkpoint_every_steps: Also update it every so many steps.
        eval_every_steps: Evaluate every so many steps and at the end, and keep checkpoints/best.ckpt.
        eval_episodes: The episodes of each evaluation, unless there are eval_scenarios.
        eval_env: Evaluate in this environment, in place of the training one and its env_kwargs.
        eval_env_kwargs: Arguments of eval_env; without one, changes to those of the training environment.
        eval_wrappers: Wrappers in place of the training environment's.
        eval_scenarios: The episodes of each evaluation: seeds, or mappings with seed, options (for reset) and name.
        eval_csv: Write evaluations.csv in the run's folder, with one episode a row.
        best_metric: What chooses best.ckpt: return, length or a key of episode_metrics. Null means return.
        best_mode: max or min.
        target_return: Stop once an evaluation's mean return reaches this; in a MultiAgent, that of the learners.
        estimate_every_steps: On recorded data, log off-policy estimates every so many updates and at the end.
        record_dir: Write every step of the environments here, with its action's probability, as `rlpolicy record` does.
        timeline_dir: Write a Chrome trace of the run here. RLPOLICY_TIMELINE_DIR does the same.
        strategy: auto traces the update where that is possible, and also compiles it where that repays the time.
            traced and fused insist on the one or the other; stock does neither. All use DDP on several devices.
            Lightning's own names work too; ddp chooses as auto does.
        default_root_dir: Each run gets a folder version_N in here. Null means runs.
        logger: Null or true logs to TensorBoard in the run's folder; false turns logging off.
        callbacks: Lightning callbacks. One with a per-step hook selects the stock path.
        max_epochs: Stop after this many iterations.
        enable_checkpointing: Keep checkpoints/last.ckpt in the run's folder. On unless false.
        enable_progress_bar: Show progress. On unless false.
        enable_model_summary: Print a table of the networks. Off unless true.
        log_every_n_steps: How often self.log writes, in updates. rlpolicy's metrics are written every iteration.
    """

    def __init__(
        self,
        total_steps: int | None = None,
        *,
        checkpoint_every_seconds: float = 60.0,
        checkpoint_every_steps: int | None = None,
        eval_every_steps: int | None = None,
        eval_episodes: int = 10,
        eval_env: EnvSource | None = None,
        eval_env_kwargs: Mapping[str, Any] | None = None,
        eval_wrappers: Sequence[Any] | None = None,
        eval_scenarios: Scenarios | None = None,
        eval_csv: bool = False,
        best_metric: str | None = None,
        best_mode: str = "max",
        target_return: float | None = None,
        estimate_every_steps: int | None = None,
        record_dir: str | Path | None = None,
        timeline_dir: str | Path | None = None,
        strategy: str | Strategy = "auto",
        default_root_dir: str | Path | None = None,
        logger: Logger | list[Logger] | bool | None = None,
        callbacks: list[pl.Callback] | pl.Callback | None = None,
        max_epochs: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        log_every_n_steps: int | None = None,
        barebones: bool = False,
        **kwargs: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__", "kwargs")}
        self.total_steps = None if total_steps is None else count("total_steps", total_steps)
        if isinstance(strategy, str):
            strategy = strategy.lower()
            names = ["auto", "traced", "fused", "stock", *StrategyRegistry.available_strategies()]
            if strategy not in names:
                raise ConfigError(f"There is no strategy {strategy!r}.{did_you_mean(strategy, names)} Try auto or ddp.")
        count("accumulate_grad_batches", kwargs.get("accumulate_grad_batches", 1))
        self._has_limit = total_steps is not None or max_epochs is not None
        self.run_folder, self.stop_on_signal = RunFolder(), StopOnSignal()
        # Paths are absolute, because an environment may change the current folder.
        root = Path("runs" if default_root_dir is None else default_root_dir).expanduser().absolute()
        if "://" in str(default_root_dir):
            raise ConfigError(f"default_root_dir must be a local folder, but it is {default_root_dir}.")
        callbacks = [callbacks] if isinstance(callbacks, pl.Callback) else list(callbacks or [])
        callbacks += [_CountSteps(), KeepPath(), OneThreadWhenSmall(), self.run_folder, self.stop_on_signal]
        callbacks += [ForgetForeignPaths(), NoticeOtherRounding(), KeepSettings(arguments | kwargs)]
        self.timeline_dir, self.evaluation = timeline_dir and Path(timeline_dir).expanduser().absolute(), None
        how: dict[str, Any] = {"env": eval_env, "env_kwargs": eval_env_kwargs, "wrappers": eval_wrappers}
        how |= {"scenarios": eval_scenarios, "csv": flag("eval_csv", eval_csv)}
        if eval_every_steps is not None:
            target = None if target_return is None else number("target_return", target_return)
            sizes = count("eval_every_steps", eval_every_steps), count("eval_episodes", eval_episodes)
            self.evaluation = PeriodicEvaluation(*sizes, target, **how, best_metric=best_metric, best_mode=best_mode)
            callbacks.insert(0, self.evaluation)  # before any callback that monitors its metrics
        else:
            given = {f"eval_{name}": value for name, value in how.items()}
            given |= {"target_return": target_return, "best_metric": best_metric, "best_mode": best_mode != "max"}
            if unused := [name for name, value in given.items() if value is not None and value is not False]:
                raise ConfigError(f"{unused[0]} is for periodic evaluations, so set eval_every_steps too.")
        if estimate_every_steps is not None:
            callbacks.insert(0, OffPolicyEstimation(count("estimate_every_steps", estimate_every_steps)))
        self.last_checkpoint = LastCheckpoint(
            number("checkpoint_every_seconds", checkpoint_every_seconds, 0),
            None if checkpoint_every_steps is None else count("checkpoint_every_steps", checkpoint_every_steps),
        )
        self.recording = None if record_dir is None else RecordSteps(record_dir, self.last_checkpoint.every_seconds)
        if self.recording is not None:
            callbacks.append(self.recording)
        if not barebones:
            if enable_checkpointing is not False:
                callbacks.append(self.last_checkpoint)
            if enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
                callbacks.append(RunProgress())
            logger = RunLogger(root) if logger is None or logger is True else logger
        kwargs.update(launched_ranks(kwargs))
        with quiet_lightning():
            super().__init__(
                strategy="auto" if strategy in ("traced", "fused", "stock") else strategy,
                default_root_dir=root,
                logger=logger,
                callbacks=callbacks,
                max_epochs=-1 if max_epochs is None else max_epochs,
                enable_checkpointing=enable_checkpointing,
                enable_progress_bar=enable_progress_bar,
                enable_model_summary=bool(enable_model_summary),
                log_every_n_steps=log_every_n_steps,
                barebones=barebones,
                **kwargs,
            )
        refuse_lone_rank(self)
        self._signal_connector = SignalConnector(self)
        hear_from_ranks(self.strategy.launcher)
        if isinstance(strategy, str) and strategy.startswith(("auto", "traced", "fused", "ddp")):
            self._add_fast_path(strategy if strategy in ("traced", "fused") else "auto")
        if self.strategy._checkpoint_io is None:
            self.strategy.checkpoint_io = AtomicCheckpointIO()

    def _add_fast_path(self, wanted: str) -> None:
        """Swap in our own strategy, now that Lightning has chosen the device, precision and plugins."""
        chosen = self.strategy
        if type(chosen) is SingleDeviceStrategy:
            self._accelerator_connector.strategy = FusedStrategy(
                chosen.root_device,
                accelerator=chosen.accelerator,
                checkpoint_io=chosen._checkpoint_io,
                precision_plugin=chosen.precision_plugin,
            )
        elif type(chosen) is DDPStrategy:
            FusedDDPStrategy.adopt(chosen)
        if isinstance(self.strategy, FastPath):
            self.strategy.wanted = wanted
        elif wanted != "auto":
            raise ConfigError(f"strategy={wanted!r} cannot be used with {type(chosen).__name__}. Use strategy='auto'.")

    @property
    def log_dir(self) -> str | None:
        """The run's folder: the logger's, or a new `version_N` if no logger has one."""
        return self.strategy.broadcast(self.run_folder.path(self) or self.default_root_dir)

    def fit(
        self,
        model: pl.LightningModule,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        weights_only: bool | None = True,
        init_from: str | Path | None = None,
    ) -> None:
        """Train `model` on `datamodule`.

        With `ckpt_path`, go on from that checkpoint; with "last", from this job's newest, if it has one. With
        `init_from`, begin a new run from that checkpoint's weights and normalisers.
        """
        is_last = means_last(ckpt_path)
        if ckpt_path is not None and init_from is not None and not is_last:
            raise ConfigError("ckpt_path resumes a run, and init_from begins a new one. Give one of them.")
        data = datamodule or train_dataloaders
        if not isinstance(model, Policy) or data is None:
            raise ConfigError("Call fit(policy, datamodule=data), with a policy such as rp.PPO().")
        timed = any(isinstance(callback, pl.callbacks.Timer) for callback in self.callbacks)  # type: ignore[attr-defined]
        if not (self._has_limit or timed or self.max_steps != -1):
            raise ConfigError("The run has no end. Set total_steps (or max_epochs, max_steps or max_time).")
        if isinstance(data, pl.LightningDataModule):
            data.trainer = self  # Lightning's turn comes too late for the workers' share of the cores
        # These checks come before Lightning creates the run's folder, so that bad input leaves none behind.
        self.run_folder.describe_job(self, model, data, init_from)
        if is_last:
            ckpt_path = self.run_folder.find_last(self)
        elif ckpt_path is None and self._checkpoint_connector._user_managed:  # `trainer.ckpt_path` was assigned
            ckpt_path, self.ckpt_path = self.ckpt_path, None
        elif ckpt_path is None and (ckpt_path := self.run_folder.find_requeued(self)):
            is_last = True
        ckpt_path = None if ckpt_path is None else str(locate(ckpt_path).absolute())
        with chdir(Path.cwd()):  # back from wherever an environment goes
            if not self._prepare(model, data, ckpt_path, is_last, init_from):
                return
            # Lightning would keep the last fit's loader, which may belong to another DataModule.
            self.fit_loop._combined_loader = None
            iterations = model.counters.iterations
            start = starting_afresh(self) if ckpt_path is None else nullcontext()
            with quiet_lightning(), start, self.stop_on_signal.guarding(self):
                super().fit(model, train_dataloaders, val_dataloaders, datamodule, ckpt_path, weights_only)
        if model.counters.iterations == iterations and self.strategy.launcher is None:
            self.print("Nothing to train: max_epochs, max_steps or max_time is already reached. Raise it to go on.")
        else:
            show_files(self)

    def _prepare(
        self, policy: Policy, data: Any, ckpt_path: str | None, is_last: bool, init_from: str | Path | None
    ) -> bool:
        """Load, build and check what the run needs. Returns whether there is anything to train."""
        ended = None
        if ckpt_path is not None:
            ended = resume(self, policy, ckpt_path, is_last)
        elif init_from is not None:
            self.print(warm_start(policy, init_from, data))
        is_continued = ckpt_path is None and init_from is None
        self.run_folder.spare_other_runs(self, policy, ckpt_path, is_continued)
        policy.meet_data(data, self)
        if ended := ended or past_the_end(self.total_steps, policy):
            self.print(f"Nothing to train: {ended}")
            if self.evaluation is not None and ckpt_path is not None:
                self.evaluation.best.look_beside(ckpt_path)
            self.strategy.connect(policy)  # so that save_checkpoint works
            policy.trainer = self
            data.teardown("fit")
            return False
        self.run_folder.refuse_moved_loggers(self)
        if self.evaluation is not None:
            self.evaluation.prepare(policy, data)
        if self.recording is not None:
            self.recording.prepare(data)
        return True

    def _fit_impl(self, *args: Any, **kwargs: Any) -> None:
        """What each rank runs, in whichever process Lightning has put it."""
        with quiet_lightning(), self.stop_on_signal.in_rank(self):
            super()._fit_impl(*args, **kwargs)

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
        """Save everything needed to act and to resume; with `weights_only`, only what `rp.load` needs."""
        failure = None
        try:
            super().save_checkpoint(filepath, bool(weights_only), storage_options)
        except WriteError as error:
            failure = error
            self.strategy.barrier()  # where the other ranks are waiting
        if reasons := [reason for reason in from_all_ranks(failure and str(failure)) if reason]:
            raise failure or WriteError(reasons[0])
