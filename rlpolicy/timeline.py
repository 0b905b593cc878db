"""A record of where a run's time goes, as a Chrome trace."""

import itertools
import json
from contextlib import suppress

from rlpolicy.errors import ConfigError
from rlpolicy.storage import AnyPath

MAX_SPANS = 100_000


class Timeline:
    """Keeps the first `MAX_SPANS` spans, and writes them to `path`, or if that is taken, under a number."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path = path.absolute()
        self._spans: list[tuple[str, float, float]] = []
        with suppress(OSError):
            self._claim(path)
        self.write()  # a folder that cannot be written is found before training

    def _claim(self, wanted: AnyPath) -> None:
        wanted.parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            with suppress(FileExistsError):
                return self.path.touch(exist_ok=False)
            self.path = wanted.with_name(f"{wanted.stem}-{number}{wanted.suffix}")

    @property
    def is_full(self) -> bool:
        """Whether further spans are dropped."""
        return len(self._spans) >= MAX_SPANS

    def add(self, name: str, start: float, end: float) -> None:
        """Note a span between two readings of `time.perf_counter`."""
        if not self.is_full:
            self._spans.append((name, start, end))

    def write(self) -> None:
        """Write the file, which chrome://tracing and Perfetto open."""
        events = [
            {"name": name, "ph": "X", "ts": start * 1e6, "dur": (end - start) * 1e6, "pid": 0, "tid": 0}
            for name, start, end in self._spans
        ]
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(json.dumps({"traceEvents": events}).encode())
        except OSError as error:
            raise ConfigError(f"Cannot write the timeline {self.path}: {error}. Choose another folder.") from None
