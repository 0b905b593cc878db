"""What `check_env` reports."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from rlpolicy.errors import (
    MaskError,
    MaskOptionError,
    NonFiniteError,
    ObservationError,
    RLPolicyError,
    printable,
    summarize,
)
from rlpolicy.spaces.choose import MAX_DEPTH

_KINDS = {NonFiniteError: "not_finite", ObservationError: "outside_space", MaskError: "mask", MaskOptionError: "mask"}


@dataclass
class Fault:
    """One kind of fault in one field.

    Attributes:
        kind: `outside_space`, `not_finite`, `interface`, `mask`, `exception`, `time_limit`, `seed`, `shared_state`,
            `rewards` or `state`.
        message: Where it first came, what it is, and the fix.
        count: How often it came.
    """

    kind: str
    message: str
    count: int = 1

    @classmethod
    def of(cls, error: Exception, place: str) -> "Fault":
        """The fault behind an error that would stop training."""
        if not isinstance(error, RLPolicyError):
            notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
            return cls("exception", f"{place}: the environment raised {summarize(error):.500}.{notes}")
        kind = next((kind for base, kind in _KINDS.items() if isinstance(error, base)), "interface")
        return cls(kind, f"{place}: {(error.problem or str(error)).removesuffix('.')}.")


@dataclass
class Range:
    """A field's space, and the least and the greatest finite number that it held, if any."""

    space: str
    min: float | None = None
    max: float | None = None

    def include(self, low: float, high: float) -> None:
        """Widen the range to hold these values."""
        self.min = low if self.min is None else min(self.min, low)
        self.max = high if self.max is None else max(self.max, high)


@dataclass
class EnvReport:
    """What `check_env` found. Printing it gives what `rlpolicy check` prints.

    Attributes:
        env: The environment's name.
        agents: The possible agents of a PettingZoo environment.
        action_spaces: Under `actions`, or where agents differ, under the first agent that has each.
        ranges: For each field of the observation, and for `reward`.
        masks: Where the legal actions are given, if anywhere.
        legal_share: The mean share of the actions that masks allow.
        info_keys: The numbers in `info`, by the names that `episode_metrics` takes.
        steps: The steps that were taken.
        seconds: The time that those steps took, when made as training makes them.
        returns, lengths: Of the episodes that ended; with several agents, the sum of their returns.
        faults: What would stop or spoil training.
        notes: What may be a mistake, but need not be.
    """

    env: str
    agents: list[str] = field(default_factory=list)
    action_spaces: dict[str, str] = field(default_factory=dict)
    ranges: dict[str, Range] = field(default_factory=dict)
    masks: str | None = None
    legal_share: float | None = None
    info_keys: list[str] = field(default_factory=list)
    steps: int = 0
    seconds: float = 0.0
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no fault was found."""
        return not self.faults

    @property
    def steps_per_second(self) -> float:
        """The speed of one environment alone, or of all those of a list, a vector environment or a simulator."""
        return self.steps / self.seconds if self.seconds else 0.0

    @property
    def mean_return(self) -> float | None:
        """The mean return of the random actions; `None` if no episode ended."""
        return math.fsum(self.returns) / len(self.returns) if self.returns else None

    def as_dict(self) -> dict[str, Any]:
        """Plain data for JSON."""
        return {name: getattr(self, name) for name in ("ok", "mean_return", "steps_per_second")} | asdict(self)

    def __str__(self) -> str:
        table = [("field", "least", "greatest", "space")]
        for name, seen in self.ranges.items():
            low, high = ("-" if value is None else f"{value:,.6g}" for value in (seen.min, seen.max))
            table.append((name, low, high, seen.space))
        table += [(name, "", "", space) for name, space in self.action_spaces.items()]
        widths = [max(len(row[column]) for row in table) for column in range(3)]
        lines = [f"{self.env}, with {len(self.agents):,} agents" if self.agents else self.env, ""]
        lines += [f"{a:<{widths[0]}}  {b:>{widths[1]}}  {c:>{widths[2]}}  {d}".rstrip() for a, b, c, d in table]
        share = "" if self.legal_share is None else f"; {self.legal_share:.0%} of the actions are legal"
        lines += ["", f"Masks: {self.masks or 'none'}{share}."]
        if self.info_keys:
            lines.append(f"Numbers in info: {', '.join(self.info_keys)}.")
        lines.append(f"Speed: {self.steps_per_second:,.0f} steps a second, over {self.steps:,} steps.")
        if self.returns:
            lines.append(
                f"Random return: {self.mean_return:,.6g} ± {statistics.pstdev(self.returns):,.6g} (standard deviation) "
                f"over {len(self.returns):,} episodes of {min(self.lengths):,} to {max(self.lengths):,} steps."
            )
        lines += [f"Note: {note}" for note in self.notes]
        for fault in self.faults:
            times = f", {fault.count:,} times" if fault.count > 1 else ""
            lines.append(f"FAULT ({fault.kind}{times}): {fault.message}")
        if self.ok:
            lines.append("No faults.")
        return "\n".join(map(printable, lines))


def numbers_in(info: Any, prefix: str = "", depth: int = 0) -> Iterator[str]:
    """The dotted keys under which an info holds a number."""
    for key, value in info.items() if isinstance(info, Mapping) and depth < MAX_DEPTH else ():
        if isinstance(value, int | float | np.number | np.bool_):
            yield f"{prefix}{key}"
        else:
            yield from numbers_in(value, f"{prefix}{key}.", depth + 1)


def short(space: Any) -> str:
    """A space in at most 100 characters."""
    text = " ".join(str(space).split())
    return text if len(text) <= 100 else f"{text[:70]} … {text[-27:]}"
