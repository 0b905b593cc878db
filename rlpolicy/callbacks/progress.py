"""One progress display for the whole run."""

import shlex
import sys
import time
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from rlpolicy.callbacks.tensorboard import RunLogger
from rlpolicy.errors import printable, shown_path
from rlpolicy.spaces.agents import listed

_LISTED_FIELDS = 40
_OFFLINE_TAGS = {"train/loss": "loss", "val/loss": "held-out loss", "eval/return_mean": "evaluation return"}


def show_files(trainer: Any) -> None:
    """Tell what a finished run has written, and how to open it."""
    if (path := trainer.last_checkpoint.last_model_path) and (bar := trainer.progress_bar_callback):
        path = shown_path(path)
        bar.print(f"Checkpoint: {path}")
        if trainer.evaluation is not None and (best := trainer.evaluation.best_model_path):
            bar.print(f"Best checkpoint: {shown_path(best)} ({trainer.evaluation.best.describe()})")
        if trainer.recording is not None:
            bar.print(f"Recorded steps: {shown_path(trainer.recording.folder)}")
        if isinstance(trainer.logger, RunLogger):
            bar.print(
                f"See the curves: {shlex.join(['tensorboard', '--logdir', shown_path(trainer.default_root_dir)])}"
            )
        bar.print(f"Use it in Python: rlpolicy.load({path!r})")


class RunProgress(ProgressBar):
    """Steps, steps per second, time left, mean return and what is logged with `prog_bar=True`.

    It is a bar on a terminal, and plain lines elsewhere.

    Args:
        line_seconds: The time between plain lines.
    """

    def __init__(self, line_seconds: float = 5.0) -> None:
        super().__init__()
        self.line_seconds = line_seconds
        self._enabled = True
        self._bar: tqdm[Any] | None = None
        self._total: int | None = None
        self._since: tuple[float, int] | None = None
        self._shown = (0.0, 0)
        self._rate = 0.0

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        if self._enabled:
            with suppress(OSError):  # a log file on a full disk, or a pipe whose reader Ctrl-C has ended
                tqdm.write(sep.join(map(str, args)), file=kwargs.get("file", sys.stdout), end=kwargs.get("end", "\n"))
                sys.stdout.flush()

    def on_train_start(self, trainer: Trainer, policy: Any) -> None:
        self._total, self._since = getattr(trainer, "total_steps", None), None
        for name, learner in policy.possible_learners().items():
            fields = [field for each in learner.preprocessors().values() for field in each.describe()]
            title = f"Encoders of {name}" if name else "Encoders"
            self.print(printable(f"{title}: {listed(fields, _LISTED_FIELDS)}."))
        self._shown = (time.monotonic(), policy.counters.steps)

    def on_train_epoch_end(self, trainer: Trainer, policy: Any) -> None:
        now, steps = time.monotonic(), policy.counters.steps
        # The rate leaves out the first iteration, which may include compiling, once there is another.
        then, steps_then = self._since or self._shown
        self._rate = (steps - steps_then) / max(now - then, 1e-9)
        interactive = sys.stdout.isatty()
        if self._since is None:
            self._since = (now, steps)
        elif now - self._shown[0] >= (0.1 if interactive else self.line_seconds):
            self._show(trainer, steps)

    def on_train_end(self, trainer: Trainer, policy: Any) -> None:
        if policy.counters.steps != self._shown[1]:
            self._show(trainer, policy.counters.steps)
        self._close()

    def on_exception(self, trainer: Trainer, policy: Any, exception: BaseException) -> None:
        self._close()

    def _show(self, trainer: Trainer, steps: int) -> None:
        self._shown = (time.monotonic(), steps)
        if not self._enabled:
            return
        is_offline = trainer.lightning_module.counters.offline  # type: ignore[union-attr]
        unit = "updates" if is_offline else "steps"
        parts = [f"{steps:,}/{self._total:,} {unit}" if self._total else f"{steps:,} {unit}"]
        parts.append(f"{self._rate:,.0f} {unit}/s")
        if self._total and self._rate:
            parts.append(f"{tqdm.format_interval(max(self._total - steps, 0) / self._rate)} left")
        metrics = trainer.callback_metrics
        if is_offline:
            parts += [f"{label} {float(metrics[tag]):,.5g}" for tag, label in _OFFLINE_TAGS.items() if tag in metrics]
        else:
            mean = metrics.get("episode/learner_return_mean", metrics.get("episode/return_mean"))
            parts.append("no episode has ended" if mean is None else f"mean return {float(mean):,.5g}")
        parts += [f"{name} {value:,.5g}" for name, value in trainer.progress_bar_metrics.items()]
        if not sys.stdout.isatty():
            self.print(" | ".join(parts))
            return
        if self._bar is None:
            layout = "{percentage:3.0f}%|{bar}| {desc}" if self._total else "{desc}"
            self._bar = tqdm(total=self._total, bar_format=layout, file=sys.stdout, dynamic_ncols=True)
        self._bar.n = min(steps, self._total or steps)
        self._bar.set_description_str(", ".join(parts))

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
