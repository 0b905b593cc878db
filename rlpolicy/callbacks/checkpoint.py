"""Keeping a run's `checkpoints/last.ckpt` and `checkpoints/best.ckpt`."""
# mypy: disable-error-code="override"

import hashlib
import math
import pprint
import time
import uuid
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from rlpolicy.arguments import choice
from rlpolicy.callbacks.progress import print_notice
from rlpolicy.callbacks.signals import StopOnSignal
from rlpolicy.checkpoints.files import WriteError, read_checkpoint, replay_files
from rlpolicy.checkpoints.format import KEY
from rlpolicy.checkpoints.outputs import copy_file, set_aside
from rlpolicy.errors import CheckpointError, ConfigError, RLPolicyError, did_you_mean
from rlpolicy.evaluation.evaluator import LEARNER_RETURN, Evaluator
from rlpolicy.evaluation.opponents import OPPONENT_SCORE
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.multiagent.opponents import PastVersions
from rlpolicy.policy.policy import Policy
from rlpolicy.ranks import from_all_ranks
from rlpolicy.storage import AnyPath, as_path

_PATIENCE_SECONDS = 3600.0  # for a disk that refuses checkpoints


@dataclass
class SavedFiles:
    """A run's checkpoints, under the names that loggers read of a `ModelCheckpoint` to upload them.

    MLflow's remembers only the latest callback that it was shown. So this is one object, and has the user's files too.
    """

    last_model_path: str = ""
    best_model_path: str = ""
    best_model_score: float | None = None
    best_k_models: dict[str, Any] = field(default_factory=dict)
    current_score: None = None
    save_top_k: int = 1

    def tell_loggers(self, trainer: Trainer) -> None:
        """Call their `after_save_checkpoint`."""
        self.best_k_models = {}
        for own in trainer.checkpoint_callbacks:
            if isinstance(own, ModelCheckpoint):
                self.best_k_models |= {own.best_model_path: own.best_model_score} | own.best_k_models
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(self)  # type: ignore[arg-type]


class LastCheckpoint(Checkpoint):
    """Saves after the first iteration, then every so often, at the end, and on Ctrl-C or SIGTERM.

    The early save finds a folder or a policy that cannot be saved before hours are spent. After it, training goes on
    for an hour while writes fail: space often comes back, and stopping would lose the same steps for certain.

    Args:
        every_seconds: The time between checkpoints.
        every_steps: Also save whenever the environment steps pass a multiple of this.
        signals: Tells when the run is about to stop.

    Attributes:
        last_model_path: The file, once this run has written it or goes on from it.
        saved: What the loggers are shown.
    """

    def __init__(self, every_seconds: float, every_steps: int | None, signals: StopOnSignal) -> None:
        self.every_seconds, self.every_steps, self._signals = every_seconds, every_steps, signals
        self.last_model_path = ""
        self.saved = SavedFiles()
        self._file: AnyPath = Path()
        self._tried_at: float | None = None
        self._tried_steps = 0
        self._failing_since: float | None = None

    def set_path(self, path: str) -> None:
        """Take `path` for the run's last checkpoint. Empty text means that it has none."""
        self.last_model_path = path

    def setup(self, trainer: Trainer, policy: Policy, stage: str) -> None:
        if stage == "fit":
            self._file, self.saved = _checkpoint_path(trainer, "last.ckpt"), SavedFiles()
        self._tried_at = self._failing_since = None

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        now = time.monotonic()
        is_patience_over = self._failing_since is not None and now - self._failing_since >= _PATIENCE_SECONDS
        decision = self._is_due(now, policy.counters.steps), self._tried_at is None or is_patience_over
        is_due, must_succeed = from_all_ranks(decision)[0]  # clocks differ, and every rank must take part in a save
        if not is_due:
            return
        try:
            self._save(trainer, policy)
        except WriteError as error:
            if must_succeed:
                raise
            self._failing_since = self._failing_since or now
            if trainer.is_global_zero:
                ending = "" if self._signals.stopping else ", and training goes on"
                print_notice(f"{error} The previous one stays{ending}.")

    def on_train_end(self, trainer: Trainer, policy: Policy) -> None:
        self._save(trainer, policy)

    def on_exception(self, trainer: Trainer, policy: Policy, exception: BaseException) -> None:
        # After a signal that we have handled, the file is up to date. This is for the user's own code or handler.
        is_unhandled = isinstance(exception, KeyboardInterrupt) and self._signals.received is None
        if is_unhandled and self._tried_at is not None and trainer.world_size == 1:
            with suppress(RLPolicyError):  # the previous checkpoint stays
                self._save(trainer, policy)

    def _is_due(self, now: float, steps: int) -> bool:
        if self._tried_at is None or self._signals.stopping or self._signals.requeueing:
            return True
        if self.every_steps and steps // self.every_steps > self._tried_steps // self.every_steps:
            return True
        return now - self._tried_at >= self.every_seconds

    def _save(self, trainer: Trainer, policy: Policy) -> None:
        try:
            if not trainer.fast_dev_run:  # type: ignore[attr-defined]
                trainer.save_checkpoint(str(self._file), weights_only=False)
                self.last_model_path, self._failing_since = str(self._file), None
                self.saved.last_model_path = self.last_model_path
                self.saved.tell_loggers(trainer)
        finally:
            self._tried_at, self._tried_steps = time.monotonic(), policy.counters.steps


class BestCheckpoint:
    """Knows which evaluation has been the best so far, across resumes too, and keeps its checkpoint.

    Two values are comparable only within one run and under one yardstick: a hash of all that they depend on
    beside the weights, such as the metric, the environment and the episodes' seeds.

    Attributes:
        metric: What decides, as it is logged under `eval/`.
        value: Its best value, or `None` before the first.
        mean_return: That evaluation's; in a `MultiAgent`, that of the policies that learn.
        path: Its checkpoint, once there is one.
    """

    def __init__(self, metric: str | None, mode: str) -> None:
        if not isinstance(metric, str | None):
            raise ConfigError(f"best_metric must be a name such as kpi.fill_rate, but it is {metric!r}.")
        self._given_metric = (metric or "").removeprefix("eval/")
        self.metric = self._given_metric or "return"
        self._sign = 1 if choice("best_mode", mode, ("max", "min")) == "max" else -1
        self.value: float | None = None
        self.mean_return, self.path = -math.inf, ""
        self._yardstick = ""
        self._conditions: tuple[Any, ...] = ()
        self._is_return = self._faces_past_versions = False
        self.begin_run()

    def begin_run(self) -> None:
        """From now on, compare with no value of an earlier run."""
        self._run = uuid.uuid4().hex
        self._first_sum: float | None = None
        self._is_constant_sum: bool | None = None  # `None` until an episode shows it

    def prepare(self, policy: Policy, data: object, evaluator: Evaluator) -> None:
        """Check that the evaluator gives the metric, and forget the best value."""
        name = self._given_metric or (OPPONENT_SCORE if evaluator.opponents else "return")
        known, episode_metrics = evaluator.metric_names(policy, data), evaluator.episode_metrics
        members = dict(policy.policies) if isinstance(policy, MultiAgent) else {}
        aliases = {"return": LEARNER_RETURN if members else "return_mean", "length": "length_mean"}
        self.metric = name if name in episode_metrics else aliases.get(name, name)
        if self.metric not in known:
            raise ConfigError(
                f"best_metric is {name!r}, which episode_metrics does not name.{did_you_mean(name, known)} "
                f"Add it there, as in episode_metrics={{{name}: last}}, or choose return or length."
            )
        self._is_return = name == "return" and name not in episode_metrics
        self._faces_past_versions = any(isinstance(own, PastVersions) for own in members.values())
        self._conditions = self.metric, episode_metrics.get(name), self._sign, evaluator.conditions()
        self._yardstick = self._yardstick_for(policy)
        self.value, self.mean_return, self.path = None, -math.inf, ""

    def note_returns(self, sums: Sequence[float], agent_returns: Collection[Sequence[float]]) -> None:
        """Learn whether the game is constant-sum from some episodes: each agent's returns, and the sums of those.

        A team that always fails has one sum too. So one agent's gain must have been seen to be another's loss.
        """
        if not (sums and agent_returns) or self._is_constant_sum is False:
            return
        first = self._first_sum = float(sums[0]) if self._first_sum is None else self._first_sum
        rounding = 1e-6 * max(1, *(abs(value) for own in agent_returns for value in own))
        if any(abs(value - first) > rounding for value in sums):
            self._is_constant_sum = False
            return
        known = [0.0] if abs(first) <= rounding else []  # where the sum is 0, any gain is another's loss
        if any(max([*own, *known]) - min([*own, *known]) > rounding for own in agent_returns):
            self._is_constant_sum = True

    def consider(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        """Save the policy if this evaluation is the best. On a tie, the policy with more training wins."""
        if self._is_return and (self._faces_past_versions or self._is_constant_sum):
            return self._keep_none(trainer)
        if (yardstick := self._yardstick_for(trainer.lightning_module)) != self._yardstick:  # one more policy learns
            self._yardstick, self.value = yardstick, None
        value = metrics.get(self.metric)
        if value is None or math.isnan(value):
            hint = did_you_mean(self.metric, metrics)
            warnings.warn(
                f"No episode of an evaluation gave {self.metric!r}, so it cannot be the best.{hint}", stacklevel=1
            )
            return
        if self.value is not None and self._sign * value < self._sign * self.value:
            return
        previous = self.state_dict()
        self.value, self.mean_return = value, metrics.get(LEARNER_RETURN, metrics["return_mean"])
        if trainer.checkpoint_callbacks:
            self.path = str(_checkpoint_path(trainer, "best.ckpt"))
            try:
                trainer.save_checkpoint(self.path, weights_only=False)
                self._tell_loggers(trainer)
            except WriteError as error:
                self.load_state_dict(previous)  # that of the file which stays
                if trainer.is_global_zero:
                    print_notice(f"{error} This evaluation is passed over.")

    def _keep_none(self, trainer: Trainer) -> None:
        """The return cannot tell a better policy from a worse one. A file from before that was known is moved aside."""
        if trainer.is_global_zero:
            reason = "against past versions the opponent changes" if self._faces_past_versions else "it never changes"
            warnings.warn(
                f"No best.ckpt is kept: the return does not show progress in this self-play, because {reason}. Name "
                "opponents to measure against, as in eval_opponents={'random': 'random'}.",
                stacklevel=1,
            )
            if self.path and (file := as_path(self.path)).exists():
                trainer.print(f"{file} is moved to {set_aside([file, *replay_files(file)])}.")
        self.value, self.mean_return, self.path = None, -math.inf, ""
        self._tell_loggers(trainer)

    def describe(self) -> str:
        """The best value, in words."""
        words = {
            "return_mean": "return",
            LEARNER_RETURN: "return of the learners",
            OPPONENT_SCORE: "score against the opponents",
        }
        return f"evaluation {words.get(self.metric, self.metric)} {self.value:,.6g}"

    def state_dict(self) -> dict[str, Any]:
        """The best value so far, the run and yardstick that it belongs to, and its file."""
        scores = {"value": self.value, "mean_return": self.mean_return}
        return {"run": self._run, "yardstick": self._yardstick, **scores, "path": self.path}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""
        self._run, self._yardstick = state["run"], state["yardstick"]
        self.value, self.mean_return, self.path = state["value"], state["mean_return"], state["path"]

    def save_in(self, checkpoint: dict[str, Any]) -> None:
        """Put the state in a checkpoint, without the path: a run's folder may be moved."""
        state = {key: x for key, x in self.state_dict().items() if key != "path"}
        sums = {"first_sum": self._first_sum, "is_constant_sum": self._is_constant_sum}
        checkpoint.setdefault(KEY, {})["best"] = state | sums

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        """Go on with the run of `checkpoint`. `inherit` reads the value from best.ckpt, which may be newer."""
        state = _best_in(checkpoint)
        self._run, self._is_constant_sum = str(state.get("run", self._run)), state.get("is_constant_sum")
        self._first_sum = first if isinstance(first := state.get("first_sum"), float) else None

    def inherit(self, trainer: Trainer) -> None:
        """Take over the best.ckpt beside the checkpoint that is resumed, which this run then has to beat.

        Any other best.ckpt in this run's folder is moved aside.
        """
        self._yardstick = self._yardstick_for(trainer.lightning_module)
        if trainer.checkpoint_callbacks:
            new = _checkpoint_path(trainer, "best.ckpt")
            if state := from_all_ranks(self._take_over(trainer, new) if trainer.is_global_zero else None)[0]:
                self.load_state_dict(state | {"path": str(new)})
                self._tell_loggers(trainer)

    def look_beside(self, path: str) -> None:
        """Report the best.ckpt of a run that has nothing left to train, whose checkpoint is at `path`."""
        file = as_path(path).with_name("best.ckpt")
        with suppress(CheckpointError):
            state = _best_in(read_checkpoint(file))
            if _has_value(state) and state.get("run") == _best_in(read_checkpoint(path)).get("run"):
                self.value, self.mean_return, self.path = state["value"], state["mean_return"], str(file)

    def _tell_loggers(self, trainer: Trainer) -> None:
        for last in trainer.checkpoint_callbacks:
            if isinstance(last, LastCheckpoint):
                last.saved.best_model_path, last.saved.best_model_score = self.path, self.value
                last.saved.tell_loggers(trainer)

    def _yardstick_for(self, policy: object) -> str:
        conditions = self._conditions
        if isinstance(policy, MultiAgent):
            learners = policy.learner_names() if self.metric == LEARNER_RETURN else None
            conditions += policy.mapping.as_plain(), learners
        return hashlib.sha256(pprint.pformat(conditions).encode()).hexdigest()

    def _take_over(self, trainer: Trainer, new: AnyPath) -> dict[str, Any] | None:
        """Bring the earlier best.ckpt to `new`, and return its state; or `None` if it cannot be compared."""
        old = as_path(trainer.ckpt_path or new).with_name("best.ckpt")
        state = self._comparable_state(trainer, old) if old.is_file() else None
        if state is not None and old.resolve() == new.resolve():
            return state
        if new.exists():
            trainer.print(f"{new} is moved to {set_aside([new, *replay_files(new)])}.")
        if state is None:
            return None
        try:
            for file in (*replay_files(old), old):
                copy_file(file, new.with_name(file.name))
        except OSError as error:
            trainer.print(f"This run's best checkpoint is chosen without {old}: {error}.")
            return None
        return state

    def _comparable_state(self, trainer: Trainer, file: AnyPath) -> dict[str, Any] | None:
        try:
            state = _best_in(read_checkpoint(file))
            if _has_value(state) and (state.get("run"), state.get("yardstick")) == (self._run, self._yardstick):
                return state
            reason = "it was chosen in another run, or by another evaluation"
        except CheckpointError as error:
            reason = str(error).rstrip(".")
        trainer.print(f"This run's best checkpoint is chosen without {file}: {reason}.")
        return None


def _checkpoint_path(trainer: Trainer, name: str) -> AnyPath:
    """All ranks must call this together."""
    return as_path(trainer.log_dir or "") / "checkpoints" / name


def _best_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    section = checkpoint.get(KEY)
    state = section.get("best") if isinstance(section, dict) else None
    return state if isinstance(state, dict) else {}


def _has_value(state: dict[str, Any]) -> bool:
    return all(isinstance(state.get(name), float) for name in ("value", "mean_return"))
