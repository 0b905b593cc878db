"""Measuring a policy during training: by playing episodes, or by off-policy estimates."""

# mypy: disable-error-code=override

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, Trainer

from rlpolicy.arguments import count, flag, number
from rlpolicy.callbacks.checkpoint import BestCheckpoint
from rlpolicy.callbacks.table import GrowingTable
from rlpolicy.checkpoints.format import KEY
from rlpolicy.checkpoints.outputs import set_aside
from rlpolicy.data.base import DataModule
from rlpolicy.data.offline.module import OfflineDataModule
from rlpolicy.errors import ConfigError
from rlpolicy.evaluation.estimation import FIT_UPDATES, checked_methods, estimate_on, whole_episodes
from rlpolicy.evaluation.evaluator import Evaluator, score_loader
from rlpolicy.formats.episodes import Episodes
from rlpolicy.policy.logs import publish
from rlpolicy.policy.policy import Policy
from rlpolicy.policy.validation import validation_loop
from rlpolicy.storage import AnyPath, as_path


class PeriodicCallback(Callback):
    """Calls `measure` whenever the run's steps pass a multiple of `every_steps`, and at the end."""

    def __init__(self, every_steps: int) -> None:
        self.every_steps = every_steps
        self._measured_at = 0

    def measure(self, trainer: Trainer, policy: Policy) -> None:
        """Take one measurement."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        self._measured_at = policy.counters.steps

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        steps, total_steps = policy.counters.steps, getattr(trainer, "total_steps", None)
        # The last measurement cannot wait for `on_train_end`: a signal skips that, and a finished job is not resumed.
        is_last = (total_steps is not None and steps >= total_steps) or trainer.current_epoch + 1 == trainer.max_epochs
        if is_last or steps // self.every_steps > self._measured_at // self.every_steps:
            self._measured_at = steps
            self.measure(trainer, policy)

    def on_train_end(self, trainer: Trainer, policy: Policy) -> None:
        if policy.counters.steps != self._measured_at:
            self._measured_at = policy.counters.steps
            self.measure(trainer, policy)


class PeriodicEvaluation(PeriodicCallback):
    """Runs Lightning's validation loop every so many steps and at the end, and keeps `checkpoints/best.ckpt`.

    The arguments but `evaluator` are the Trainer's.

    Attributes:
        best: Knows the best evaluation so far, and saves its checkpoint.
        reached_target: Whether an evaluation has reached `target_return`, and so stopped the run.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        eval_every_steps: int,
        eval_csv: bool,
        target_return: float | None,
        best_metric: str | None,
        best_mode: str,
    ) -> None:
        super().__init__(count("eval_every_steps", eval_every_steps))
        self.evaluator, self.csv = evaluator, flag("eval_csv", eval_csv)
        self.target_return = None if target_return is None else number("target_return", target_return)
        self.best = BestCheckpoint(best_metric, best_mode)
        self.reached_target = False
        self._needs_episodes = self.csv or target_return is not None or best_metric is not None
        self._table: GrowingTable | None = None

    @property
    def best_return(self) -> float:
        """The mean return of the best evaluation; in a `MultiAgent`, that of the policies that learn."""
        return self.best.mean_return

    @property
    def best_model_path(self) -> str:
        """The checkpoint of the best evaluation, once there is one."""
        return self.best.path

    def begin_run(self) -> None:
        """Forget the evaluations of the previous fit, which was another run."""
        self._table = None
        self.best.begin_run()

    def prepare(self, policy: Policy, data: LightningDataModule) -> None:
        """Decide what to play with this DataModule, and refuse what cannot work."""
        if self.evaluator.has_env(data) or self._needs_episodes or not getattr(data, "validation_share", 0):
            self.evaluator.prepare(policy, data, "fit")
            self.best.prepare(policy, data, self.evaluator)

    def on_fit_start(self, trainer: Trainer, policy: Policy) -> None:
        if not isinstance(getattr(trainer, "datamodule", None), DataModule):
            validation_loop(trainer).use_unless_given(score_loader(trainer, None))

    def on_save_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        self.best.save_in(checkpoint)
        if self._table is not None:
            checkpoint[KEY]["evaluation_rows"] = self._table.rows

    def on_load_checkpoint(self, trainer: Trainer, policy: Policy, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self.best.resume_from(checkpoint)
        path, section = _table_path(trainer), checkpoint[KEY]
        rows = section.get("evaluation_rows") or len(section.get("evaluations", ()))  # older files hold the rows
        if path.parent.resolve() == as_path(str(trainer.ckpt_path)).resolve().parent.parent and isinstance(rows, int):
            self._table = GrowingTable(path, rows)

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        super().on_train_start(trainer, policy)
        self.reached_target = False
        if self.evaluator.is_prepared:
            self.best.inherit(trainer)
        if self.csv and (path := _table_path(trainer)) and not (self._table and self._table.rows):
            self._table = GrowingTable(path, 0)
            if trainer.is_global_zero and path.exists():
                trainer.print(f"{path} is moved to {set_aside([path])}.")

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        if (stats := policy.rollout_stats) is not None:  # greedy players may only ever draw, so training tells more
            sums = [*stats.returns, *stats.series.get("episode/learner_return_mean", ())]
            self.best.note_returns(sums, [own for tag, own in stats.series.items() if tag.startswith("agents/")])
        super().on_train_epoch_end(trainer, policy)

    def measure(self, trainer: Trainer, policy: Policy) -> None:
        validation_loop(trainer).run_now()

    def on_validation_start(self, trainer: Trainer, policy: Policy) -> None:
        self.evaluator.result = None

    def on_validation_end(self, trainer: Trainer, policy: Policy) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking or not self.evaluator.is_prepared:
            return
        if (result := self.evaluator.result) is None:
            raise ConfigError(
                "eval_every_steps has played no episodes, because validation has a loader of your own. Add that of "
                "super().val_dataloader(), or schedule yours with check_val_every_n_epoch."
            )
        if self.csv and self._table is not None and trainer.is_global_zero:
            rows = result.rows()
            for (opponent, learner), games in self.evaluator.matches.items():
                names = {"opponent": opponent} | ({"policy": learner} if learner else {})
                rows += [row | names for row in games.rows()]
            self._table.add({"steps": policy.counters.steps} | row for row in rows)
        self.best.note_returns([*result.returns, *result.learner_returns], result.agent_returns.values())
        self.best.consider(trainer, self.evaluator.scores)
        if self.target_return is not None and result.mean_learner_return >= self.target_return:
            trainer.should_stop = self.reached_target = True


def _table_path(trainer: Trainer) -> AnyPath:
    """Every rank must call this, because Lightning broadcasts `log_dir`."""
    return as_path(str(trainer.log_dir)) / "evaluations.csv"


class OffPolicyEstimation(PeriodicCallback):
    """Logs estimates of the policy's return under `off_policy_estimation/`, every so many updates and at the end.

    It uses the held-out episodes of an `OfflineDataModule`, or if there are none, the training episodes. Of streamed
    data, it uses as many as the shuffle buffer holds.

    Args:
        every_steps: The updates between estimates.
        methods: The estimators, as for `estimate`. `None` means all that the data allows.
        greedy: Estimate the policy that always takes its most likely action.
        fit_updates: The gradient updates of each fitted Q-function.
    """

    def __init__(
        self,
        every_steps: int,
        methods: Sequence[str] | None = None,
        greedy: bool = False,
        fit_updates: int = FIT_UPDATES,
    ) -> None:
        super().__init__(count("every_steps", every_steps))
        self.methods = checked_methods(methods)
        self.greedy, self.fit_updates = flag("greedy", greedy), count("fit_updates", fit_updates)
        self._printed_notes: set[str] = set()

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        super().on_train_start(trainer, policy)
        data = getattr(trainer, "datamodule", None)
        if not isinstance(data, OfflineDataModule) or data.agent_spaces() is not None:
            raise ConfigError("Estimates during training need an OfflineDataModule with one agent's episodes.")
        monitors = [str(getattr(callback, "monitor", "")) for callback in trainer.callbacks]  # type: ignore[attr-defined]
        is_monitored = any(name.startswith("off_policy_estimation/") for name in monitors)
        if is_monitored and self.every_steps > (updates := trainer.train_dataloader.steps):  # type: ignore[union-attr]
            raise ConfigError(
                f"A callback monitors an estimate every {updates:,} updates, but there is a new one only every "
                f"{self.every_steps:,}. Estimate as often, or raise the DataModule's iteration_updates."
            )
        blocks = data.source.blocks(data.source.fixed_order, held_out=bool(data.source.held_out))
        self._episodes = next(Episodes.concatenate(block) for block in blocks if any(map(len, block)))
        self._units = data.prelearner.origin.action_units
        # A quick estimate now refuses data without whole episodes, or a method that the data rules out.
        whole, _, _ = whole_episodes(self._episodes)
        estimate_on(policy, whole[:1], self._units, self.methods, greedy=self.greedy, fit_updates=1)

    def measure(self, trainer: Trainer, policy: Policy) -> None:
        # Every rank works out the same numbers, so that callbacks which watch them decide alike.
        result = estimate_on(policy, self._episodes, self._units, self.methods, None, self.greedy, self.fit_updates)
        for note in result.notes:
            if (kind := "".join(filter(str.isalpha, note))) not in self._printed_notes:  # once, whatever its numbers
                self._printed_notes.add(kind)
                trainer.print(f"Off-policy estimation: {note}")
        metrics = {
            f"off_policy_estimation/{method}/{name}": value
            for method, estimate in result.items()
            for name, value in asdict(estimate).items()
            if value is not None
        }
        publish(trainer, metrics)
