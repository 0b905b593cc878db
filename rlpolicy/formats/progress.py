"""Showing how far a long read has come."""

import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

DELAY_SECONDS = 3.0


class ReadProgress(tqdm):
    """A bar on standard error that appears after a few seconds. Where that is a log, it is renewed only seldom."""

    monitor_interval = 0  # no thread, because data loaders fork
    _lock = threading.RLock()  # tqdm's own is a semaphore, which a process that is killed leaves behind

    def __init__(self, label: str, total: float) -> None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        options: dict[str, Any] = {"mininterval": 0.5 if is_terminal else 3 * DELAY_SECONDS, "leave": not is_terminal}
        layout = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}, {remaining} left"
        super().__init__(desc=label, total=total, delay=DELAY_SECONDS, miniters=0, bar_format=layout, **options)


def with_progress(items: Sequence[T], label: str) -> Iterator[T]:
    """`items`, with a bar if going through them takes long."""
    with ReadProgress(label, len(items)) as bar:
        for item in items:
            yield item
            bar.update()
