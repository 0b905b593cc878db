"""Lightning's Trainer, with what a reinforcement learning run needs by default."""
# mypy: disable-error-code="override"

import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.strategies import Strategy, StrategyRegistry

from rlpolicy.arguments import count, number, refuse_unknown
from rlpolicy.callbacks import lightning_internals
from rlpolicy.callbacks.checkpoint import LastCheckpoint
from rlpolicy.callbacks.diagnosis import Diagnosis
from rlpolicy.callbacks.evaluation import OffPolicyEstimation, PeriodicEvaluation
from rlpolicy.callbacks.loggers import LoggerRuns
from rlpolicy.callbacks.monitors import CheckMonitors
from rlpolicy.callbacks.progress import RunProgress, ShowMetrics
from rlpolicy.callbacks.recording import RecordSteps
from rlpolicy.callbacks.resuming import ForgetForeignPaths, JobTracker, NoticeOtherRounding, RunOutcome
from rlpolicy.callbacks.run_folder import RunFolder
from rlpolicy.callbacks.settings import KeepSettings
from rlpolicy.callbacks.signals import StopOnSignal
from rlpolicy.callbacks.tensorboard import RunLogger
from rlpolicy.checkpoints.files import AtomicCheckpointIO, WriteError
from rlpolicy.envs.factory import EnvSource
from rlpolicy.errors import ConfigError, did_you_mean, shown_path
from rlpolicy.evaluation.evaluator import Evaluator
from rlpolicy.evaluation.scenarios import Scenarios
from rlpolicy.policy.policy import Policy
from rlpolicy.ranks import from_all_ranks
from rlpolicy.storage import as_path, as_public_path, is_dir
from rlpolicy.strategies.fused import KeepPath, with_fast_path

_OWN_STRATEGIES = ("traced", "fused", "stock")
_SMALL_UPDATE = 5e7  # weights times minibatch rows. Below this, threads cost more to start than they gain


class Trainer(pl.Trainer):
    """Adds `total_steps`, the fast path, one progress bar, TensorBoard logs and `last.ckpt`.

    It takes every `lightning.Trainer` argument. One epoch is one iteration: a rollout and its updates.
    Steps are environment steps; on recorded data, they are gradient updates.

    Args:
        total_steps: Stop once the policy has this many steps, over all ranks and earlier runs.
            The last iteration may overshoot by less than one rollout.
        checkpoint_every_seconds: The time between updates of checkpoints/last.ckpt.
        checkpoint_every_steps: Also update it every so many steps.
        eval_every_steps: Validate every so many steps and at the end, and keep checkpoints/best.ckpt.
        eval_episodes: The episodes of each evaluation, unless there are eval_scenarios.
        eval_env: Evaluate in this environment, in place of the training one and its env_kwargs.
        eval_env_kwargs: Arguments of eval_env; without one, changes to those of the training environment.
        eval_wrappers: Wrappers in place of the training environment's.
        eval_scenarios: The episodes of each evaluation: seeds, or mappings with seed, options (for reset) and name.
        eval_opponents: In a game, also play each evaluation's episodes from every seat against these, and log wins,
            draws and losses. Names, each with random, a function, module:function, a policy or a checkpoint.
        eval_csv: Write evaluations.csv in the run's folder, with one episode a row.
        eval_video: Film each evaluation's first episode, for the loggers and the run's folder videos.
        best_metric: What chooses best.ckpt: return, length or a key of episode_metrics. Null means return; with
            eval_opponents, the share of those games that are won, with a draw as half a win.
        best_mode: max or min.
        target_return: Stop once an evaluation's mean return reaches this; in a MultiAgent, that of the learners.
        estimate_every_steps: On recorded data, log off-policy estimates every so many updates and at the end.
        progress_metrics: More logged metrics for the progress bar to show, such as [train/entropy].
        record_dir: Write every step of the environments here, with its action's probability, as `rlpolicy record` does.
        timeline_dir: Write a Chrome trace of the run here. RLPOLICY_TIMELINE_DIR does the same.
        strategy: auto traces the update where that is possible, and also compiles it where that repays the time.
            traced and fused insist on the one or the other; stock does neither. All use DDP on several devices.
            Lightning's own names work too; ddp chooses as auto does.
        default_root_dir: Each run gets a folder version_N in this folder or URL. Null means runs.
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
        eval_opponents: Mapping[str, Any] | None = None,
        eval_csv: bool = False,
        eval_video: bool = False,
        best_metric: str | None = None,
        best_mode: str = "max",
        target_return: float | None = None,
        estimate_every_steps: int | None = None,
        progress_metrics: Sequence[str] | None = None,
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
        refuse_unknown(Trainer, kwargs, "trainer")
        strategy = _checked_strategy(strategy)
        count("accumulate_grad_batches", kwargs.get("accumulate_grad_batches", 1))
        # Paths are absolute, because an environment may change the current folder.
        root = as_public_path("runs" if default_root_dir is None else default_root_dir)
        is_dir(root)  # a URL that cannot be reached gets our error here, and not its driver's in the logger
        self.timeline_dir = timeline_dir and as_path(timeline_dir).absolute()
        self.total_steps = None if total_steps is None else count("total_steps", total_steps)
        self._has_limit = total_steps is not None or max_epochs is not None

        saves = enable_checkpointing is not False and not barebones
        seconds = number("checkpoint_every_seconds", checkpoint_every_seconds, 0)
        steps = None if checkpoint_every_steps is None else count("checkpoint_every_steps", checkpoint_every_steps)
        users = [callbacks] if isinstance(callbacks, pl.Callback) else list(callbacks or [])
        self.evaluator = _evaluator(arguments, users)
        self.evaluation = _periodic_evaluation(arguments, self.evaluator)
        self._monitors = CheckMonitors()
        self._fitted_data: pl.LightningDataModule | None = None  # where ranks are spawned, only they set `datamodule`
        self.recording = None if record_dir is None else RecordSteps(record_dir, seconds)
        self.stop_on_signal = StopOnSignal(saves)
        self.last_checkpoint = LastCheckpoint(seconds, steps, self.stop_on_signal)
        self.run_folder = RunFolder(saves)
        outcome = RunOutcome(self.run_folder, self.stop_on_signal, self.evaluation)
        self.job_tracker = JobTracker(self.run_folder, self.last_checkpoint, self.stop_on_signal, outcome)
        self.logger_runs = LoggerRuns(kwargs.get("enable_autolog_hparams", True))
        estimation = None
        if estimate_every_steps is not None:
            estimation = OffPolicyEstimation(count("estimate_every_steps", estimate_every_steps))

        schedule = _validation_schedule(kwargs, eval_every_steps)
        has_bar = any(isinstance(callback, ProgressBar) for callback in users)
        in_order = [
            estimation,
            self.evaluator if schedule and self.evaluator not in users else None,  # there, it plays during a fit
            self.evaluation,  # before any callback that monitors its metrics
            self._monitors,
            None if progress_metrics is None else ShowMetrics(progress_metrics),
            *users,
            StopAtTotalSteps(),
            KeepPath(),
            OneThreadWhenSmall(),
            outcome,  # it writes to the folder before that is unlocked
            self.run_folder,
            self.job_tracker,  # it notices a requeue before that is carried out
            self.stop_on_signal,
            ForgetForeignPaths(),
            NoticeOtherRounding(),
            KeepSettings(arguments | kwargs, self.run_folder, self.job_tracker),
            self.logger_runs,
            self.recording,
            self.last_checkpoint if saves else None,
            None if has_bar or barebones or enable_progress_bar is False else RunProgress(),
            Diagnosis(),
        ]
        if (logger is None or logger is True) and not barebones:
            logger = RunLogger(root)
        kwargs.update(lightning_internals.launched_ranks(kwargs), enable_autolog_hparams=False)
        kwargs.update(schedule, num_sanity_val_steps=kwargs.get("num_sanity_val_steps") or 0)  # `fit` has its checks
        with lightning_internals.quiet_lightning():
            super().__init__(
                strategy="auto" if strategy in _OWN_STRATEGIES else strategy,
                default_root_dir=str(root),
                logger=logger,
                callbacks=[callback for callback in in_order if callback is not None],
                max_epochs=-1 if max_epochs is None else max_epochs,
                enable_checkpointing=enable_checkpointing,
                enable_progress_bar=enable_progress_bar,
                enable_model_summary=bool(enable_model_summary),
                log_every_n_steps=log_every_n_steps,
                barebones=barebones,
                **kwargs,
            )

        lightning_internals.refuse_lone_rank(self)
        lightning_internals.use_connectors(self, on_save=self.job_tracker.save_in)
        if isinstance(strategy, str):  # only now has Lightning chosen the device, precision and plugins
            lightning_internals.use_strategy(self, with_fast_path(self.strategy, strategy))
        lightning_internals.use_default_checkpoint_io(self.strategy, AtomicCheckpointIO())
        lightning_internals.use_spawn_launcher(self.strategy, self._rank_results, self._take_rank_results)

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
        """Train a policy.

        Args:
            model: The policy.
            train_dataloaders: The DataModule, if it is not given by name.
            val_dataloaders: As in Lightning.
            datamodule: Where the experience comes from.
            ckpt_path: Resume from this checkpoint or run folder. "last" means this job's newest, if it has one.
            weights_only: As in Lightning. Checkpoints are always read as tensors and plain data.
            init_from: Begin a new run from this checkpoint's weights and normalisers.
        """
        data = datamodule or train_dataloaders
        if not isinstance(model, Policy) or data is None:
            raise ConfigError("Call fit(policy, datamodule=data), with a policy such as rp.PPO().")
        is_timed = any(isinstance(callback, Timer) for callback in self.callbacks)  # type: ignore[attr-defined]
        if not (self._has_limit or is_timed or self.max_steps != -1):
            raise ConfigError("The run has no end. Set total_steps (or max_epochs, max_steps or max_time).")
        if isinstance(data, pl.LightningDataModule):
            data.trainer = self  # Lightning does this later, but the workers need their share of the cores now
            self._fitted_data = data
        self.run_folder.check_urls(self)
        self.logger_runs.begin_fit(self)
        ckpt_path = self.job_tracker.find_checkpoint(self, model, data, ckpt_path, init_from)
        with chdir(Path.cwd()), ExitStack() as afterwards:  # come back from wherever an environment goes
            afterwards.callback(model.use_defaults, {})  # also if the ranks train copies, or the run never starts
            if not self._prepare(model, data, ckpt_path, init_from):
                return
            iterations = model.counters.iterations
            lightning_internals.forget_train_dataloader(self)
            with lightning_internals.quiet_lightning(), self.stop_on_signal.around_fit(self):
                super().fit(model, train_dataloaders, val_dataloaders, datamodule, ckpt_path, weights_only)
        if model.counters.iterations == iterations and self.strategy.launcher is None:
            self.print("Nothing to train: max_epochs, max_steps or max_time is already reached. Raise it to go on.")
        else:
            self._print_outputs()

    def validate(
        self,
        model: pl.LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: Any = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = True,
    ) -> Any:
        """Play the episodes that `eval_every_steps` plays, and score any held-out data. The arguments are `test`'s."""
        return self._evaluate(super().validate, model, datamodule or dataloaders, ckpt_path, verbose)

    def test(
        self,
        model: pl.LightningModule | None = None,
        dataloaders: Any = None,
        ckpt_path: Any = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = True,
    ) -> Any:
        """Play `eval_episodes` new episodes in the DataModule's environment, and score any held-out data.

        Args:
            model: The policy. `None` means that of the latest fit, with its best weights unless `ckpt_path` says.
            dataloaders: The DataModule, if it is not given by name.
            ckpt_path: Load this checkpoint or run folder first; or "best" or "last" of the latest fit.
            verbose: Print the scores.
            datamodule: Where to play. `None` means that of the latest fit.
            weights_only: As in Lightning. Checkpoints are always read as tensors and plain data.

        Returns:
            A list of one dict, which has the scores under `test/`.
        """
        return self._evaluate(super().test, model, datamodule or dataloaders, ckpt_path, verbose)

    def _evaluate(self, run: Callable[..., Any], model: Any, data: Any, ckpt_path: Any, verbose: bool) -> Any:
        if model is None and (model := self.lightning_module) is not None:
            ckpt_path = ckpt_path or "best"
        data = data or self._fitted_data
        if model is None or data is None:
            raise ConfigError("Give a policy and its data, as in test(policy, datamodule=data).")
        if ckpt_path in ("best", "last"):
            ckpt_path = self._named_checkpoint(ckpt_path)
        if ckpt_path is not None:
            ckpt_path = str(as_public_path(ckpt_path))  # Lightning prints it
            self.job_tracker.note_loading(model)
        self.logger_runs.keep_tables(self)
        with chdir(Path.cwd()), lightning_internals.quiet_lightning():
            return run(model, data, ckpt_path, verbose, weights_only=True)

    def _named_checkpoint(self, name: str) -> str:
        """The latest fit's "last" or "best" checkpoint. A `ModelCheckpoint` with a monitor comes before best.ckpt."""
        paths = [self.last_checkpoint.last_model_path]
        if name == "best":
            paths = [
                c.best_model_path for c in self.checkpoint_callbacks if isinstance(c, ModelCheckpoint) and c.monitor
            ]
            paths += [] if self.evaluation is None else [self.evaluation.best.path]
        if not any(paths):
            how = (
                "with eval_every_steps (in self-play, with eval_opponents too)"
                if name == "best"
                else "with checkpointing on"
            )
            raise ConfigError(
                f"This Trainer has saved no {name} checkpoint. Fit {how} first, give ckpt_path a file, or pass the "
                "policy to use its present weights."
            )
        return next(filter(None, paths))

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
        """Save everything needed to act and to resume; with `weights_only`, only what `rp.load` needs."""
        failure = None
        try:
            super().save_checkpoint(filepath, bool(weights_only), storage_options)
        except WriteError as error:
            failure = error
            self.strategy.barrier()  # the other ranks are waiting at this one
        if reasons := [reason for reason in from_all_ranks(failure and str(failure)) if reason]:
            raise failure or WriteError(reasons[0])

    def _prepare(self, policy: Policy, data: Any, ckpt_path: str | None, init_from: str | Path | None) -> bool:
        """Load, build and check what the run needs, before it has a folder. Returns whether there is work to do."""
        is_a_rank = not isinstance(self.strategy.launcher, lightning_internals.SpawnLauncher)
        if isinstance(self.accelerator, CUDAAccelerator) and is_a_rank:
            # Lightning does this later, but a simulator that is now built on "cuda" must get this rank's GPU.
            torch.cuda.set_device(self.strategy.root_device)
        ended = self.job_tracker.load(self, policy, data, ckpt_path, init_from)
        if self.evaluation is not None and not (self.job_tracker.continues and policy.counters.steps):
            self.evaluation.begin_run()
        policy.prepare_for(data, self)
        if not ended and self.total_steps is not None and policy.counters.steps >= self.total_steps:
            ended = (
                f"the policy has {policy.counters.steps:,} steps already, and total_steps ({self.total_steps:,}) "
                "counts from its first. Raise total_steps to go on."
            )
        if ended:
            self.print(f"Nothing to train: {ended}")
            if self.evaluation is not None and ckpt_path is not None:
                self.evaluation.best.look_beside(ckpt_path)
            self.strategy.connect(policy)  # so that save_checkpoint works
            policy.trainer = self
            data.teardown("fit")
            return False
        self.run_folder.refuse_relative_loggers(self)
        self.logger_runs.go_on(self, policy, ckpt_path, self.job_tracker.is_last, self.run_folder)
        if self.evaluation is not None:
            self.evaluation.prepare(policy, data)
        elif self.evaluator not in self.callbacks and (given := self.evaluator.given_options()):  # type: ignore[attr-defined]
            raise ConfigError(f"eval_{given[0]} is for periodic evaluations, so set eval_every_steps too.")
        self._monitors.prepare(self, policy, data)
        if self.recording is not None:
            self.recording.prepare(data)
        return True

    def _fit_impl(self, *args: Any, **kwargs: Any) -> None:
        """Lightning's method that each rank runs, in whichever process it is."""
        with lightning_internals.quiet_lightning(), self.stop_on_signal.around_rank(self):
            super()._fit_impl(*args, **kwargs)

    def _rank_results(self) -> dict[str, Any]:
        """What a spawned rank sends back beside the weights."""
        assert isinstance(self.lightning_module, Policy)
        return {
            "policy": self.lightning_module.checkpoint_section(),
            "last": self.last_checkpoint.last_model_path,
            "best": self.evaluation and self.evaluation.best.state_dict(),
        }

    def _take_rank_results(self, results: dict[str, Any]) -> None:
        assert isinstance(self.lightning_module, Policy)
        self.lightning_module.take_description(results["policy"])  # self-play may have added networks
        self.last_checkpoint.set_path(results["last"])
        if self.evaluation is not None:
            self.evaluation.best.load_state_dict(results["best"])

    def _print_outputs(self) -> None:
        """Tell what a finished run has written, and how to open it."""
        bar, path = self.progress_bar_callback, shown_path(self.last_checkpoint.last_model_path)
        if bar is None or not path:
            return
        bar.print(f"Checkpoint: {path}")
        if self.evaluation is not None and (best := self.evaluation.best).path:
            bar.print(f"Best checkpoint: {shown_path(best.path)} ({best.describe()})")
        if self.recording is not None:
            bar.print(f"Recorded steps: {shown_path(self.recording.folder)}")
        if isinstance(self.logger, RunLogger):
            bar.print(f"See the curves: {shlex.join(['tensorboard', '--logdir', shown_path(self.default_root_dir)])}")
        bar.print(f"Use it in Python: rlpolicy.load({path!r})")


class StopAtTotalSteps(pl.Callback):
    """Ends the run at the Trainer's `total_steps`. All ranks stop together, because one that went on would hang."""

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        is_done = trainer.total_steps is not None and policy.counters.steps >= trainer.total_steps
        trainer.should_stop = any(from_all_ranks(is_done or trainer.should_stop))


class OneThreadWhenSmall(pl.Callback):
    """Trains a small network on one thread: more gain nothing, and on a busy machine they slow it tenfold.

    `OMP_NUM_THREADS` overrides this. torch's own setting is back when the run ends.
    """

    def __init__(self) -> None:
        self._threads_before: int | None = None

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        rows = getattr(trainer.train_dataloader, "minibatch_size", _SMALL_UPDATE)
        weights = sum(weight.numel() for weight in policy.parameters())
        if weights * rows < _SMALL_UPDATE and "OMP_NUM_THREADS" not in os.environ:
            self._threads_before = torch.get_num_threads()
            torch.set_num_threads(1)

    def on_train_end(self, trainer: Trainer, policy: Policy) -> None:
        if self._threads_before is not None:
            torch.set_num_threads(self._threads_before)
            self._threads_before = None

    def on_exception(self, trainer: Trainer, policy: Policy, exception: BaseException) -> None:
        self.on_train_end(trainer, policy)


def _checked_strategy(strategy: str | Strategy) -> str | Strategy:
    if not isinstance(strategy, str):
        return strategy
    name, known = strategy.lower(), ["auto", *_OWN_STRATEGIES, *StrategyRegistry.available_strategies()]
    if name not in known:
        raise ConfigError(f"There is no strategy {name!r}.{did_you_mean(name, known)} Try auto or ddp.")
    return name


def _evaluator(arguments: dict[str, Any], callbacks: list[pl.Callback]) -> Evaluator:
    """The one among the user's callbacks, or the one that the Trainer's `arguments` describe."""
    names = ("episodes", "env", "env_kwargs", "wrappers", "scenarios", "video", "opponents")
    described = Evaluator(**{name: arguments[f"eval_{name}"] for name in names})
    own = next((callback for callback in callbacks if isinstance(callback, Evaluator)), None)
    if own is not None and (described.given_options() or described.episodes != Evaluator().episodes):
        raise ConfigError("An Evaluator among the callbacks takes the place of the eval_ options. Give them to it.")
    return own or described


def _periodic_evaluation(arguments: dict[str, Any], evaluator: Evaluator) -> PeriodicEvaluation | None:
    """The callback that the Trainer's `arguments` ask for, if any."""
    options = {name: arguments[name] for name in ("eval_csv", "target_return", "best_metric", "best_mode")}
    if arguments["eval_every_steps"] is not None:
        return PeriodicEvaluation(evaluator, arguments["eval_every_steps"], **options)
    if unused := [name for name, value in options.items() if not (value is None or value is False or value == "max")]:
        raise ConfigError(f"{unused[0]} is for periodic evaluations, so set eval_every_steps too.")
    return None


def _validation_schedule(options: dict[str, Any], eval_every_steps: int | None) -> dict[str, Any]:
    """The Lightning options that say when a fit plays episodes. If it plays none, there are none."""
    defaults = {"check_val_every_n_epoch": 1, "val_check_interval": None}
    given = {name: options[name] for name, default in defaults.items() if options.get(name, default) != default}
    if eval_every_steps is None:
        return given
    if given:
        raise ConfigError(f"eval_every_steps and {next(iter(given))} both say when to evaluate. Give one of them.")
    return {"check_val_every_n_epoch": sys.maxsize}  # Lightning never starts one, and its monitors wait for ours
