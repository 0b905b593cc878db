"""`self.log` inside a traced update: the values go into a tensor, and reach Lightning after the updates."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlpolicy.strategies.graph import refuse

MAX_VALUES = 256
"""The statistics and logged values of one policy's update."""


class LogCall(NamedTuple):
    """A call of `self.log`, without its value."""

    name: str
    options: dict[str, Any]


class StepLog:
    """Takes the place of `LightningModule.log` while an update is traced.

    A graph may change no Python object. So the methods that note calls run while it is traced, and are no part of it.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self._line = torch.zeros(width, dtype=torch.float32, device=device)
        self._calls: list[LogCall] = []
        self.by_trace: list[list[LogCall]] = []

    @torch.compiler.assume_constant_result
    def begin(self) -> int:
        """Start a trace. Returns the place of its calls in `by_trace`."""
        self._calls = []
        self.by_trace.append(self._calls)
        return len(self.by_trace) - 1

    @torch.compiler.assume_constant_result
    def _note(self, name: str, **options: Any) -> int:
        self._calls.append(LogCall(name, options))
        return len(self._calls) - 1

    @torch.compiler.assume_constant_result
    def _count(self) -> int:
        return len(self._calls)

    def __call__(self, name: str, value: Any, **options: Any) -> None:
        is_number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
        if not is_number or isinstance(options.get("batch_size"), Tensor):
            refuse("training_step gives self.log something other than one number and plain options")
        if (index := self._note(name, **options)) >= len(self._line):
            refuse("training_step logs too many values")
        place = self._line[index]
        if isinstance(value, Tensor):
            place.copy_(value.detach().reshape(()))
        else:
            place.fill_(value)

    def values(self) -> Tensor:
        """What the update has logged."""
        return self._line[: self._count()]


def log_updates(log: Callable[..., None], calls: Sequence[LogCall], values: Tensor) -> None:
    """Leave Lightning's metrics as the calls of every update would, from their `[update, call]` values.

    Only the last value of a step metric is seen, and an epoch metric takes the others as one. So each call is
    repeated at most twice, however many updates there are.
    """
    for (name, options), column in zip(calls, values[:-1].T, strict=True):
        if options.get("on_epoch") and len(column):
            how = options.get("reduce_fx", "mean")
            reduce = getattr(torch, how.lower().replace("avg", "mean"), torch.mean) if isinstance(how, str) else how
            log(name, reduce(column), **options | {"batch_size": (options.get("batch_size") or 1) * len(column)})
    for (name, options), value in zip(calls, values[-1], strict=True):
        log(name, value, **options | {"batch_size": options.get("batch_size") or 1})
