"""Checking what a tensor simulator returns, without waiting for its device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlpolicy.errors import ConfigError, EnvError, NonFiniteError


class TensorChecks:
    """Shapes, types and devices are checked at once. Faults in the values wait on the device for `raise_first`.

    Every method returns a copy, because simulators overwrite their tensors in place.

    Attributes:
        step: The number of the step that is being read, for messages.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        self._count, self._device, self.step = count, device, 0
        # For each look at a field: the step, its name, the fault unless that is a NaN, and a number for each
        # environment that is not finite where the fault is.
        self._pending: list[tuple[int, str, str | None, Tensor]] = []
        self._constants: dict[Any, Tensor] = {}

    def shaped(self, name: str, raw: Any, *shapes: tuple[int, ...]) -> Tensor:
        """`raw` itself, if it is a real tensor on the device with one of these shapes after the environments' axis."""
        if not isinstance(raw, Tensor) or raw.is_complex():
            raise EnvError(f"{name} must be a tensor of real numbers, but it is {raw!r:.80}")
        if raw.device != self._device:
            raise EnvError(f"{name} is on {raw.device}, but the simulator's first observation was on {self._device}")
        if raw.shape[:1] != (self._count,) or raw.shape[1:] not in shapes:
            raise EnvError(f"{name} has shape {tuple(raw.shape)}, but it must have {(self._count, *shapes[0])}")
        return raw

    def observation(self, codec: Any, raw: Any, whose: str = "the", rows: Tensor | None = None) -> Any:
        """The part of an observation that `codec` describes. With `rows`, the values of the others do not matter."""
        if codec.kind == "nested":
            parts = codec.children.items()
            return codec.build([self.observation(child, codec.part(raw, key), whose, rows) for key, child in parts])
        if codec.kind == "sequence":
            raise ConfigError(f"A tensor cannot hold the Sequence {codec.path}. Pad it to a Box, and add a mask.")
        name = f"{whose} observation ({codec.path})"
        value = self.shaped(name, raw, tuple(codec.shape))
        is_real = np.dtype(codec.space.dtype).kind == "f"
        is_misfit = value.is_floating_point() != is_real or (codec.dtype is np.uint8 and value.element_size() > 1)
        if is_misfit and codec.kind != "mask":
            raise EnvError(f"{name} has the dtype {value.dtype}, but its space is {codec.space}")
        flat = value.reshape(self._count, -1)
        if value.is_floating_point():
            self._watch(name, None, flat.sum(1, dtype=torch.float32), rows)
        elif codec.dtype is np.int64:
            places = flat - self._constant(np.ravel(codec.start).tolist())
            outside = ((places < 0) | (places >= self._constant(codec.columns))).any(1)
            self.refuse(name, f"is outside {codec.space}", outside, rows)
        return value.clone()

    def number(self, name: str, raw: Any, rows: Tensor | None = None) -> Tensor:
        """One finite number for each environment."""
        value = self.shaped(name, raw, (), (1,)).reshape(-1).to(torch.float32, copy=True)
        self._watch(name, None, value, rows)
        return value

    def flags(self, name: str, raw: Any) -> Tensor:
        """One boolean for each environment, from any type of zeros and ones."""
        value = self.shaped(name, raw, (), (1,)).reshape(-1)
        if value.dtype != torch.bool:
            self.refuse(name, "is neither 0 nor 1", (value != 0) & (value != 1))
        return value.to(torch.bool, copy=True)

    def mask(self, name: str, raw: Any, columns: Sequence[int], rows: Tensor | None) -> Tensor:
        """`[env, logit]` flags. A choice with no legal value is a fault in the `rows` that act, and else is free."""
        sizes = [size for size in columns if size]
        if not sizes:
            raise ConfigError("The simulator gives an action mask, but its actions are continuous. Remove the mask.")
        if isinstance(raw, tuple) and all(isinstance(part, Tensor) for part in raw):
            raw = torch.cat(raw, 1)
        value = self.shaped(name, raw.flatten(1) if isinstance(raw, Tensor) and raw.dim() > 2 else raw, (sum(sizes),))
        if value.dtype != torch.bool:
            self.refuse(name, "is not zeros and ones", ((value != 0) & (value != 1)).any(1), rows)
        parts = value.bool().split(sizes, 1)
        empty = [~part.any(1, keepdim=True) for part in parts]
        self.refuse(name, "allows nothing, but its episode goes on", torch.cat(empty, 1).any(1), rows)
        return torch.cat([part | is_empty for part, is_empty in zip(parts, empty, strict=True)], 1)

    def refuse(self, name: str, fault: str, where: Tensor, rows: Tensor | None = None) -> None:
        """Have `raise_first` say that `name` has this `fault`, if `where` marks an environment."""
        self._watch(name, fault, torch.zeros_like(where, dtype=torch.float32).masked_fill_(where, math.nan), rows)

    def _watch(self, name: str, fault: str | None, numbers: Tensor, rows: Tensor | None) -> None:
        self._pending.append((self.step, name, fault, numbers if rows is None else numbers.masked_fill(~rows, 0)))

    def _constant(self, values: Sequence[int]) -> Tensor:
        if (key := tuple(values)) not in self._constants:
            self._constants[key] = torch.tensor(key, device=self._device)
        return self._constants[key]

    def raise_first(self) -> None:
        """Wait for the device, and raise for the earliest fault since the last call. `step` is then the fault's."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        numbers = torch.stack([entry[-1] for entry in pending])
        if not math.isfinite(numbers.sum()) and len(places := (~numbers.isfinite()).nonzero()):
            look, env = places[0].tolist()
            self.step, name, fault, _ = pending[look]
            if fault is None:
                raise NonFiniteError(f"{name} of environment {env} holds {numbers[look, env].item()}")
            raise EnvError(f"{name} of environment {env} {fault}")
