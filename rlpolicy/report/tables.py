"""The curves in the `metrics.csv` that Lightning's `CSVLogger` writes."""

import csv
import io
import zlib
from collections import defaultdict

import numpy as np

from rlpolicy.report.curves import Curve
from rlpolicy.report.events import ITERATIONS

TABLE = "metrics.csv"


class TableLog:
    """Every column of numbers, against the column `step`. Of two values at one step, the later counts.

    Args:
        content: The file's. If it is no such table, a `ValueError` says why.

    Attributes:
        curves: By tag. `time/first_seconds` is derived: the learning in the first iteration.
        fingerprint: That of the first row, which only a copy of the run shares.
        problems: What was not used, and why.
    """

    def __init__(self, content: bytes) -> None:
        self.problems: list[str] = []
        self._series: dict[str, dict[int, float]] = defaultdict(dict)
        self._unreadable: set[str] = set()
        text = content.decode("utf-8-sig")
        if text and not text.endswith(("\n", "\r")):
            text = text[: text.rfind("\n") + 1]
            self.problems.append(f"the last line of {TABLE} has no ending and may be cut short, so it is passed over")
        try:
            self._read(text)
        except csv.Error as error:
            raise ValueError(f"{TABLE} is damaged: {error}") from None
        self.fingerprint = zlib.crc32(repr([next(iter(own.items())) for own in self._series.values()]).encode())
        self.curves: dict[str, Curve] = {
            tag: (np.array(sorted(points)), np.array([points[step] for step in sorted(points)]))
            for tag, points in self._series.items()
            if tag not in self._unreadable
        }
        if learning := self.curves.get("time/learn_seconds"):
            self.curves["time/first_seconds"] = learning[0][:1], learning[1][:1]

    def _read(self, text: str) -> None:
        reader = csv.reader(io.StringIO(text, newline=""), strict=True)
        rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
        tags = next(rows, ["step"])
        names = list(filter(None, tags))
        if "step" not in names or len(set(names)) < len(names):
            raise ValueError(f"{TABLE} must begin with distinct names between commas, one of which is step")
        for row in rows:
            line = f"line {reader.line_num} of {TABLE}"
            if len(row) != len(tags):
                raise ValueError(f"{line} has {len(row)} cells, but there are {len(tags)} names")
            cells = {tag: cell for tag, cell in zip(tags, row, strict=True) if tag and cell}
            if not (step := cells.pop("step", "").removesuffix(".0")).isdecimal() or len(step) > 18:
                raise ValueError(f"{line} has the step {step!r:.40}, which is not a whole number")
            self._add(int(step), cells, line)

    def _add(self, step: int, cells: dict[str, str], line: str) -> None:
        if cells.get(ITERATIONS) in ("1", "1.0") and 1 in self._series.get(ITERATIONS, {}).values():
            self._series.clear()
            self.problems.append(f"another run begins at {line}. The latest is used, and may have had other settings")
        for tag, cell in cells.items():
            try:
                self._series[tag][step] = float(cell)
            except ValueError:
                self._series[tag][step] = np.nan
                if tag not in self._unreadable:
                    self._unreadable.add(tag)
                    self.problems.append(f"{tag} is passed over: {line} has {cell!r:.40}, not a number such as 1234.5")
