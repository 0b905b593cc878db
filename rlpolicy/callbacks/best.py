"""Keeping a run's `checkpoints/best.ckpt`, across resumes too."""

import hashlib
import math
import pprint
import shutil
import uuid
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlpolicy.arguments import choice
from rlpolicy.callbacks.signals import say
from rlpolicy.checkpoints.files import WriteError, read_checkpoint, replay_files
from rlpolicy.checkpoints.format import KEY
from rlpolicy.checkpoints.outputs import set_aside, whole_file
from rlpolicy.errors import CheckpointError, ConfigError, did_you_mean
from rlpolicy.multiagent.container import MultiAgent
from rlpolicy.multiagent.opponents import PastVersions
from rlpolicy.policy.policy import Policy
from rlpolicy.ranks import from_all_ranks

LEARNER_RETURN = "learner_return_mean"
_SECTION = "best"


class Best:
    """Which evaluation has been the best so far.

    Attributes:
        metric: What decides, as it is logged under `eval/`.
        value: Its best value, or `None` before the first.
        mean_return: That evaluation's; in a `MultiAgent`, that of the policies that learn.
        path: Its checkpoint, once there is one.
    """

    def __init__(self, metric: str | None, mode: str) -> None:
        if not isinstance(metric, str | None):
            raise ConfigError(f"best_metric must be a name such as kpi.fill_rate, but it is {metric!r}.")
        self._name = (metric or "return").removeprefix("eval/")
        self._sign = 1 if choice("best_mode", mode, ("max", "min")) == "max" else -1
        self.metric, self._yardstick, self._run = self._name, "", ""
        self._conditions: tuple[Any, ...] = ()
        self._keeps_latest, self._policy_id = False, 0
        self.value: float | None = None
        self.mean_return, self.path = -math.inf, ""

    def prepare(self, policy: Policy, agents: list[Any], episode_metrics: dict[str, str], conditions: Any) -> None:
        """Start afresh. Values are comparable only between runs whose evaluations have equal `conditions`."""
        name, members = self._name, dict(policy.policies) if isinstance(policy, MultiAgent) else {}
        short = {"return": LEARNER_RETURN if members else "return_mean", "length": "length_mean"}
        self.metric = name if name in episode_metrics else short.get(name, name)
        known = [*episode_metrics, "return_mean", *short.values()]
        known += [f"agents/{agent}/return_mean" for agent in agents]
        known += [f"policies/{member}/return_mean" for member in members]
        if self.metric not in known:
            raise ConfigError(
                f"best_metric is {name!r}, which episode_metrics does not name.{did_you_mean(name, known)} "
                f"Add it there, as in episode_metrics={{{name}: last}}, or choose return or length."
            )
        # Returns against an opponent that changes cannot be compared.
        self._keeps_latest = name == "return" and any(isinstance(own, PastVersions) for own in members.values())
        self._conditions = self.metric, episode_metrics.get(name), self._sign, conditions
        self._run = self._run if self.goes_on_with(policy) else uuid.uuid4().hex
        self._yardstick, self._policy_id = self._measured_by(policy), id(policy)
        self.value, self.mean_return, self.path = None, -math.inf, ""

    def goes_on_with(self, policy: Policy) -> bool:
        """Whether this is the policy of the Trainer's last `fit`, so that the same run goes on."""
        return id(policy) == self._policy_id and policy.counters.steps > 0

    def _measured_by(self, policy: Policy) -> str:
        """A digest of all that the value depends on beside the weights."""
        conditions = self._conditions
        if isinstance(policy, MultiAgent):
            conditions += policy.mapping.as_plain(), policy.learner_names() if self.metric == LEARNER_RETURN else None
        return hashlib.sha256(pprint.pformat(conditions).encode()).hexdigest()

    def consider(self, trainer: Any, metrics: dict[str, float]) -> None:
        """Save the policy if this evaluation is the best; on a tie, the policy with more training is."""
        if (yardstick := self._measured_by(trainer.lightning_module)) != self._yardstick:  # one more policy learns
            self._yardstick, self.value = yardstick, None
        if (value := metrics.get(self.metric)) is None or math.isnan(value):
            hint = did_you_mean(self.metric, metrics)
            warnings.warn(
                f"No episode of an evaluation gave {self.metric!r}, so it cannot be the best.{hint}", stacklevel=1
            )
        elif self.value is None or self._keeps_latest or self._sign * value >= self._sign * self.value:
            before = self.value, self.mean_return, self.path
            self.value, self.mean_return = value, metrics.get(LEARNER_RETURN, metrics["return_mean"])
            if trainer.checkpoint_callbacks:
                self.path = str(Path(trainer.log_dir) / "checkpoints" / "best.ckpt")
                try:
                    trainer.save_checkpoint(self.path, weights_only=False)
                except WriteError as error:
                    self.value, self.mean_return, self.path = before  # those of the file that stays
                    if trainer.is_global_zero:
                        say(f"{error} This evaluation is passed over.")

    def describe(self) -> str:
        """The best value, for people."""
        words = {"return_mean": "return", LEARNER_RETURN: "return of the learners"}
        return f"evaluation {words.get(self.metric, self.metric)} {self.value:,.6g}"

    def save_in(self, checkpoint: dict[str, Any]) -> None:
        """Note the best value so far, and what it was measured by."""
        state = {"run": self._run, "yardstick": self._yardstick, "value": self.value, "mean_return": self.mean_return}
        checkpoint.setdefault(KEY, {})[_SECTION] = state

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        """This run goes on from that of `checkpoint`."""
        self._run = str(_state(checkpoint).get("run", self._run))

    def inherit(self, trainer: Any) -> None:
        """Take over the best.ckpt beside the checkpoint that is resumed, which this run then has to beat.

        Any other best.ckpt in this run's folder is moved out of the way.
        """
        self._yardstick = self._measured_by(trainer.lightning_module)
        if not trainer.checkpoint_callbacks:
            return
        new = Path(trainer.log_dir) / "checkpoints" / "best.ckpt"
        if state := from_all_ranks(self._take_over(trainer, new) if trainer.is_global_zero else None)[0]:
            self.value, self.mean_return, self.path = state["value"], state["mean_return"], str(new)

    def look_beside(self, path: str) -> None:
        """Report the best.ckpt of a run that has nothing left to train, whose checkpoint is at `path`."""
        file = Path(path).with_name("best.ckpt")
        with suppress(CheckpointError):
            state = _state(read_checkpoint(file))
            if _is_sound(state) and state.get("run") == _state(read_checkpoint(path)).get("run"):
                self.value, self.mean_return, self.path = state["value"], state["mean_return"], str(file)

    def _take_over(self, trainer: Any, new: Path) -> dict[str, Any] | None:
        old = Path(trainer.ckpt_path or new).with_name("best.ckpt")
        state = self._comparable(trainer, old) if old.is_file() else None
        if state is not None and old.resolve() == new.resolve():
            return state
        if new.exists():
            trainer.print(f"{new} is moved to {set_aside([new, *replay_files(new)])}.")
        if state is None:
            return None
        try:
            for file in (*replay_files(old), old):
                with whole_file(new.with_name(file.name), keep_suffix=False) as temporary:
                    shutil.copyfile(file, temporary)
        except OSError as error:
            trainer.print(f"This run's best checkpoint is chosen without {old}: {error}.")
            return None
        return state

    def _comparable(self, trainer: Any, old: Path) -> dict[str, Any] | None:
        try:
            # Its value is read from the file itself, which may be newer than the checkpoint that is resumed.
            state = _state(read_checkpoint(old))
            if _is_sound(state) and (state.get("run"), state.get("yardstick")) == (self._run, self._yardstick):
                return state
            reason = "it was chosen in another run, or by another evaluation"
        except CheckpointError as error:
            reason = str(error).rstrip(".")
        trainer.print(f"This run's best checkpoint is chosen without {old}: {reason}.")
        return None


def _is_sound(state: dict[str, Any]) -> bool:
    return all(isinstance(state.get(name), float) for name in ("value", "mean_return"))


def _state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    section = checkpoint.get(KEY)
    state = section.get(_SECTION) if isinstance(section, dict) else None
    return state if isinstance(state, dict) else {}
