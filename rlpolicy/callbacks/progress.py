"""What a run shows in the terminal."""
# mypy: disable-error-code="override"

import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from rlpolicy.errors import ConfigError, did_you_mean, printable
from rlpolicy.policy.policy import Policy
from rlpolicy.spaces.agents import listed

_LISTED_FIELDS = 40
# How the usual metrics are shown. Of two with one label, the later is used.
_OFFLINE = {"train/loss": ("loss", ",.5g"), "val/loss": ("held-out loss", ",.5g")}
_EPISODES = {
    "episode/return_mean": ("mean return", ",.5g"),
    "episode/learner_return_mean": ("mean return", ",.5g"),
    "episode/length_mean": ("length", ",.0f"),
    "episode/success_rate": ("success", ".0%"),
}
_EVALUATION = {
    "eval/return_mean": ("eval return", ",.5g"),
    "eval/learner_return_mean": ("eval return", ",.5g"),
    "eval/success_rate": ("eval success", ".0%"),
}


def print_notice(text: str) -> None:
    """Write a line to stderr. It never raises, even on a dead pipe, on a full disk, or within a signal handler."""
    with suppress(OSError, RuntimeError, ValueError):
        print(text, file=sys.stderr, flush=True)


class RunProgress(ProgressBar):
    """Steps, steps per second, time left, the episodes' figures, the latest evaluation, and `progress_bar_metrics`.

    It is a bar on a terminal, and plain lines elsewhere.

    Args:
        line_seconds: The time between plain lines.
    """

    def __init__(self, line_seconds: float = 5.0) -> None:
        super().__init__()
        self.line_seconds = line_seconds
        self._enabled = True
        self._lines: list[tqdm[Any]] = []
        self._total: int | None = None
        self._iterations = 0
        self._marks: list[tuple[float, int]] = []  # the time and steps at the start, and after iterations 1, 2, 4, 8…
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
        self._total = getattr(trainer, "total_steps", None)
        for name, learner in policy.possible_learners().items():
            fields = [field for each in learner.preprocessors().values() for field in each.describe()]
            title = f"Encoders of {name}" if name else "Encoders"
            self.print(printable(f"{title}: {listed(fields, _LISTED_FIELDS)}."))
        self._shown_at, self._shown_steps = time.monotonic(), policy.counters.steps
        self._iterations, self._marks = 0, [(self._shown_at, self._shown_steps)]

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        now, steps = time.monotonic(), policy.counters.steps
        self._iterations += 1
        if self._iterations.bit_count() == 1:
            self._marks.append((now, steps))
        # The rate covers the latest half to three quarters of the run, so it forgets warming up and compiling.
        then, steps_then = self._marks[-2]
        self._rate = (steps - steps_then) / max(now - then, 1e-9)
        if self._iterations > 1 and now - self._shown_at >= (0.1 if sys.stdout.isatty() else self.line_seconds):
            self._show(trainer, policy)

    def on_train_end(self, trainer: Trainer, policy: Policy) -> None:
        if policy.counters.steps != self._shown_steps:
            self._show(trainer, policy)
        self._close()

    def on_exception(self, trainer: Trainer, policy: Policy, exception: BaseException) -> None:
        self._close()

    def _rows(self, trainer: Trainer, policy: Policy) -> list[list[str]]:
        """The speed, the usual metrics and any others. A terminal would cut them off if they were on one line."""
        steps, unit = policy.counters.steps, "updates" if policy.counters.offline else "steps"
        parts = [f"{steps:,}/{self._total:,} {unit}" if self._total else f"{steps:,} {unit}"]
        parts.append(f"{self._rate:,.0f} {unit}/s")
        if self._total and self._rate:
            parts.append(f"{tqdm.format_interval(max(self._total - steps, 0) / self._rate)} left")
        metrics, offline = trainer.callback_metrics, policy.counters.offline
        tags = (_OFFLINE if offline else _EPISODES) | _EVALUATION
        usual = {label: format(float(metrics[tag]), form) for tag, (label, form) in tags.items() if tag in metrics}
        scores = [] if offline or "mean return" in usual else ["no episode has ended"]
        scores += [f"{label} {text}" for label, text in usual.items()]
        games = []
        for name in getattr(getattr(trainer, "evaluator", None), "opponents", None) or ():
            if f"eval/{name}/win_rate" in metrics:
                won, drawn, lost = (float(metrics[f"eval/{name}/{kind}_rate"]) for kind in ("win", "draw", "loss"))
                games.append(f"against {name} {won:.0%} won {drawn:.0%} drawn {lost:.0%} lost")
        others = [printable(f"{name} {value:,.5g}") for name, value in trainer.progress_bar_metrics.items()]
        return [row for row in (parts, scores, games, others) if row]

    def _show(self, trainer: Trainer, policy: Policy) -> None:
        steps = policy.counters.steps
        self._shown_at, self._shown_steps = time.monotonic(), steps
        if not self._enabled:
            return
        rows = self._rows(trainer, policy)
        if not sys.stdout.isatty():
            self.print(" | ".join(part for row in rows for part in row))
            return
        while (place := len(self._lines)) < len(rows):
            layout = "{percentage:3.0f}%|{bar}| {desc}" if self._total and not place else "{desc}"
            line = tqdm(total=self._total, bar_format=layout, file=sys.stdout, dynamic_ncols=True, position=place)
            self._lines.append(line)
        self._lines[0].n = min(steps, self._total or steps)
        for line, row in zip(self._lines, rows, strict=False):
            line.set_description_str(", ".join(row))

    def _close(self) -> None:
        while self._lines:
            self._lines.pop(0).close()


class ShowMetrics(Callback):
    """Hands the Trainer's `progress_metrics` to whichever progress bar it has, and warns of a name that is missing."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = [names] if isinstance(names, str) else names
        if not isinstance(self._names, list | tuple) or not all(isinstance(name, str) for name in self._names):
            raise ConfigError(f"progress_metrics must be a list such as [train/entropy], but it is {names!r}.")
        self._unseen: list[str] = []

    def on_train_start(self, trainer: Trainer, policy: Policy) -> None:
        self._unseen = list(self._names)

    def on_train_epoch_start(self, trainer: Trainer, policy: Policy) -> None:
        if self._unseen and "counters/iterations" in trainer.callback_metrics:
            # Episodes and evaluations come late, so a name is in doubt only once others of its section are there.
            sections = {"", *map(_section, trainer.callback_metrics)}
            self._warn(
                trainer, [name for name in self._unseen if _section(name) in sections], "has not been logged yet"
            )

    def on_train_epoch_end(self, trainer: Trainer, policy: Policy) -> None:
        metrics = trainer.callback_metrics
        trainer.progress_bar_metrics.update({name: float(metrics[name]) for name in self._names if name in metrics})

    def on_train_end(self, trainer: Trainer, policy: Policy) -> None:
        self.on_train_epoch_end(trainer, policy)
        self._warn(trainer, list(self._unseen), "was never logged")

    def _warn(self, trainer: Trainer, names: list[str], problem: str) -> None:
        known = trainer.callback_metrics
        for name in names:
            self._unseen.remove(name)
            if name not in known and trainer.is_global_zero:
                hint = did_you_mean(name, known) or f" There are: {listed(sorted(known), _LISTED_FIELDS)}."
                warnings.warn(f"progress_metrics names {name!r}, which {problem}.{hint}", stacklevel=1)


def _section(metric: str) -> str:
    return metric.rpartition("/")[0]
