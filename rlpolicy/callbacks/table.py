"""A run's `evaluations.csv`."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlpolicy.callbacks.progress import print_notice
from rlpolicy.checkpoints.outputs import EVALUATIONS, output_file
from rlpolicy.errors import RLPolicyError
from rlpolicy.evaluation.result import cells_of
from rlpolicy.storage import AnyPath


class GrowingTable:
    """A CSV file to which rows are appended. It is written anew only at the start, and when a new column appears.

    Args:
        path: The file.
        rows: How many of its rows to keep. A resumed run drops those that were written after its checkpoint.
    """

    def __init__(self, path: AnyPath, rows: int) -> None:
        self.path, self.rows = path, rows
        self._columns: dict[str, None] = {}  # empty while the file may hold more than those rows
        self._waiting: list[dict[str, Any]] = []

    def add(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Write the rows. If that fails, as on a full disk, they are written with the next ones."""
        self._waiting += map(cells_of, rows)
        fits = all(row.keys() <= self._columns.keys() for row in self._waiting)
        try:
            if fits and isinstance(self.path, Path) and self.path.is_file():  # an object store cannot append
                with self.path.open("a", encoding="utf-8", newline="") as file:
                    csv.DictWriter(file, self._columns).writerows(self._waiting)
                self.rows += len(self._waiting)
            else:
                self._rewrite()
            self._waiting = []
        except (OSError, csv.Error, RLPolicyError) as error:
            self._columns = {}
            print_notice(f"Cannot add to {self.path} now: {error}")

    def _rewrite(self) -> None:
        earlier = self.path.read_bytes().decode(errors="replace") if self.rows and self.path.is_file() else ""
        rows = [*list(csv.DictReader(io.StringIO(earlier, newline="")))[: self.rows], *self._waiting]
        columns = dict.fromkeys(name for row in rows for name in row if name is not None)
        with output_file(self.path, EVALUATIONS) as new, new.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        self._columns, self.rows = columns, len(rows)
