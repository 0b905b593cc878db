"""What a run shows in the terminal."""
# mypy: disable-error-code="override"

import sys
import time
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from rlpolicy.errors import printable
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.agents import listed

_LISTED_FIELDS = 40
_OFFLINE_TAGS = {"train/loss": "loss", "val/loss": "held-out loss", "eval/return_mean": "evaluation return"}


def print_notice(text: str) -> None:
    """Write a line to stderr. It never raises, even on a dead pipe, on a full disk, or within a signal handler."""
    with suppress(OSError, RuntimeError, ValueError):
        print(text, file=sys.stderr, flush=True)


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
        self._rate_start: tuple[float, int] | None = None  # the time and steps after the first iteration
        self._shown_at, self._shown_steps = 0.0, 0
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

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        self._total, self._rate_start = getattr(trainer, "total_steps", None), None
        for name, learner in policy.possible_learners().items():
            fields = [field for each in learner.preprocessors().values() for field in each.describe()]
            title = f"Encoders of {name}" if name else "Encoders"
            self.print(printable(f"{title}: {listed(fields, _LISTED_FIELDS)}."))
        self._shown_at, self._shown_steps = time.monotonic(), policy.counters.steps

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        now, steps = time.monotonic(), policy.counters.steps
        # The rate leaves out the first iteration, which may include compiling, once there is another.
        then, steps_then = self._rate_start or (self._shown_at, self._shown_steps)
        self._rate = (steps - steps_then) / max(now - then, 1e-9)
        interactive = sys.stdout.isatty()
        if self._rate_start is None:
            self._rate_start = (now, steps)
        elif now - self._shown_at >= (0.1 if interactive else self.line_seconds):
            self._show(trainer, policy)

    def on_train_end(self, trainer: Trainer, policy: Policy) -> None:
        if policy.counters.steps != self._shown_steps:
            self._show(trainer, policy)
        self._close()

    def on_exception(self, trainer: Trainer, policy: Policy, exception: BaseException) -> None:
        self._close()

    def _columns(self, trainer: Trainer, policy: Policy) -> list[str]:
        steps, unit = policy.counters.steps, "updates" if policy.counters.offline else "steps"
        parts = [f"{steps:,}/{self._total:,} {unit}" if self._total else f"{steps:,} {unit}"]
        parts.append(f"{self._rate:,.0f} {unit}/s")
        if self._total and self._rate:
            parts.append(f"{tqdm.format_interval(max(self._total - steps, 0) / self._rate)} left")
        metrics = trainer.callback_metrics
        if policy.counters.offline:
            parts += [f"{label} {float(metrics[tag]):,.5g}" for tag, label in _OFFLINE_TAGS.items() if tag in metrics]
        else:
            mean = metrics.get("episode/learner_return_mean", metrics.get("episode/return_mean"))
            parts.append("no episode has ended" if mean is None else f"mean return {float(mean):,.5g}")
        return parts + [f"{name} {value:,.5g}" for name, value in trainer.progress_bar_metrics.items()]

    def _show(self, trainer: Trainer, policy: Policy) -> None:
        steps = policy.counters.steps
        self._shown_at, self._shown_steps = time.monotonic(), steps
        if not self._enabled:
            return
        parts = self._columns(trainer, policy)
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
