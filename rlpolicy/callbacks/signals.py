"""Ending a run between two iterations on Ctrl-C, SIGTERM and the like."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from rlpolicy.callbacks import lightning_internals
from rlpolicy.callbacks.progress import print_notice
from rlpolicy.errors import summarize
from rlpolicy.ranks import from_all_ranks
from rlpolicy.stop_signals import STOP_SIGNALS, exit_status

_SAME_PRESS_SECONDS = 0.1  # wrappers such as `timeout` pass on a signal that the whole group has had already


class StopOnSignal(Callback):
    """The handler only notes its signal. At the iteration's end the ranks agree on it, save and stop.

    Args:
        saves: Whether the run keeps checkpoints, which the message about stopping mentions.

    Attributes:
        received: The first of the `STOP_SIGNALS` in this fit; once the ranks have agreed, that of any rank.
        stopping: The ranks have agreed that this iteration is the last.
        requeueing: They have agreed that SLURM asks for a checkpoint, and for the job to be queued again.
    """

    def __init__(self, saves: bool) -> None:
        self._saves = saves
        self._reset()

    def _reset(self) -> None:
        self.received: int | None = None
        self.stopping = self.requeueing = self._asked_to_requeue = self._is_training = False
        self._first_ctrl_c: float | None = None

    @contextmanager
    def around_fit(self, trainer: Trainer) -> Iterator[None]:
        """Wrap a whole fit. After a signal this raises, so that no later code takes the policy for trained."""
        self._reset()
        lightning_internals.set_stop_after_epoch(trainer, False)
        try:
            with self._handlers(trainer):
                yield
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            if self.received is None or (self.received != signal.SIGINT and isinstance(error, SystemExit)):
                raise  # the program's own handler may have chosen a status
            if isinstance(error, Exception):  # the signal may have ended a simulator's process, or another rank
                print_notice(f"While stopping: {summarize(error)} The previous checkpoint stays.")
        if self.received is not None or trainer.interrupted:  # of spawned ranks, only the Trainer's state is known
            lightning_internals.let_ranks_exit(trainer)
            is_interactive = hasattr(sys, "ps1") or sys.flags.interactive  # IPython and Jupyter set ps1 too
            raise SystemExit(1) if self.received == signal.SIGINT and not is_interactive else self._as_exception()

    @contextmanager
    def around_rank(self, trainer: Trainer) -> Iterator[None]:
        """Wrap one rank's part of a fit. After an agreed stop this returns, since Lightning kills ranks that raise."""
        with self._handlers(trainer):
            try:
                yield
            except SIGTERMException:
                if not self.stopping:
                    raise
                self._requeue_if_asked(trainer)
                lightning_internals.end_as_interrupted(trainer, self._as_exception())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_training = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._requeue_if_asked(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks = from_all_ranks((self.received, self._asked_to_requeue))
        if any(asked for _, asked in ranks):
            self.requeueing, self._asked_to_requeue = True, False
        if numbers := [number for number, _ in ranks if number is not None]:
            is_announced = self.received is not None
            self.received, self.stopping = numbers[0], True
            if not is_announced:
                self._announce(trainer)
            lightning_internals.let_ranks_exit(trainer)
            lightning_internals.set_stop_after_epoch(trainer, True)

    @contextmanager
    def _handlers(self, trainer: Trainer) -> Iterator[None]:
        """Install our handler within this block, and put the earlier ones back. Only the main thread can."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # Apart from SIGTERM, a signal that the program ignores or handles stays its own.
        candidates = {*STOP_SIGNALS, lightning_internals.requeue_signal(trainer) or signal.SIGTERM}
        defaults = (signal.SIG_DFL, signal.default_int_handler)
        ours = [number for number in candidates if number == signal.SIGTERM or _programs_handler(number) in defaults]
        # SIGINT is put back even if it is not ours, because Lightning turns it off after a KeyboardInterrupt.
        before = {number: signal.getsignal(number) for number in (*ours, signal.SIGINT)}
        process, programs_sigterm = os.getpid(), _programs_handler(signal.SIGTERM)

        def handle(number: int, frame: Any) -> None:
            if os.getpid() == process:
                self._on_signal(trainer, number)
                if number == signal.SIGTERM and callable(programs_sigterm):
                    programs_sigterm(number, frame)
            elif number == signal.SIGTERM:  # a forked child has inherited this, and its parent must be able to end it
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        handle.replaces = {number: _programs_handler(number) for number in before}  # type: ignore[attr-defined]
        try:
            for number in ours:
                signal.signal(number, handle)
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, trainer: Trainer, number: int) -> None:
        if number == lightning_internals.requeue_signal(trainer):
            self._asked_to_requeue = True
            if number not in (signal.SIGINT, signal.SIGTERM):
                return
        is_first = self.received is None
        self.received = self.received or number
        if number == signal.SIGINT:
            if self._first_ctrl_c is None:
                self._first_ctrl_c = time.monotonic()
            elif time.monotonic() - self._first_ctrl_c > _SAME_PRESS_SECONDS:
                raise KeyboardInterrupt
        if trainer.strategy.launcher is None and not self._is_training:  # nothing to save, and no ranks to agree with
            raise self._as_exception()
        # A process that has spawned its ranks only waits for them, so it passes the signal on.
        if is_first and (self._is_training or not lightning_internals.terminate_spawned_ranks(trainer)):
            self._announce(trainer)

    def _announce(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            saving = ", with a checkpoint" if self._saves else ""
            again = " Press Ctrl-C again to leave at once." if self.received == signal.SIGINT else ""
            print_notice(f"\nStopping at the end of this iteration{saving}.{again}")

    def _requeue_if_asked(self, trainer: Trainer) -> None:
        if self.requeueing:  # last.ckpt is written by now. SLURM answers with SIGTERM
            self.requeueing = False
            lightning_internals.requeue(trainer)

    def _as_exception(self) -> BaseException:
        if self.received == signal.SIGINT:
            return KeyboardInterrupt()
        return SIGTERMException(exit_status(self.received or signal.SIGTERM))


def _programs_handler(number: int) -> Any:
    """The program's own handler. Ours may be installed over it already, by `around_fit` or before a fork."""
    handler = signal.getsignal(number)
    return getattr(handler, "replaces", {}).get(number, handler)
