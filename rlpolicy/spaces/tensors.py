"""A codec's conversions in torch, for values that stay on a device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def _torch_dtype(dtype: Any) -> torch.dtype:
    return torch.from_numpy(np.zeros(0, dtype)).dtype


class TensorCodec:
    """Converts batches of one space. Its constants are on the device already, so no call waits for a copy.

    Attributes:
        is_number: For each column of an action, whether it is not a category.
        levels: For each column of an action, how many values it has if it is a whole number; else 0.
    """

    is_number: Tensor
    levels: Tensor

    def __init__(self, codec: Any, device: torch.device) -> None:
        self._codec = codec
        self._children = {key: TensorCodec(child, device) for key, child in getattr(codec, "children", {}).items()}
        if self._children:
            self.is_number = torch.cat([child.is_number for child in self._children.values()])
            self.levels = torch.cat([child.levels for child in self._children.values()])
            return

        def constant(values: Any, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.tensor(np.ravel(values)).to(dtype).to(device)

        self._stored_dtype, self._dtype = _torch_dtype(codec.dtype), _torch_dtype(codec.space.dtype)
        self._start = constant(getattr(codec, "start", 0), torch.int64)
        self._is_box = not any(codec.columns)
        self.is_number = constant(np.array(codec.columns) == 0, torch.bool)
        self.levels = torch.zeros(len(codec.columns), device=device)
        if self._is_box:
            exact = torch.float32 if self._dtype == torch.float32 else torch.float64
            bounds = codec.centre, codec.radius, codec.low, codec.high
            self._centre, self._radius, self._low, self._high = (constant(bound, exact) for bound in bounds)
            if codec.whole:
                self.levels = constant(codec.high - codec.low + 1)

    def stored(self, raw: Any) -> Any:
        """Observations as batches hold them and encoders take them. Keys that the space lacks are left out."""
        if self._children:
            return self._codec.build([child.stored(raw[key]) for key, child in self._children.items()])
        values = raw.to(self._stored_dtype)
        return values - self._start.view(self._codec.shape) if self._stored_dtype == torch.int64 else values

    def decode(self, actions: Tensor) -> Any:
        """`Codec.decode`. The result shares no memory with `actions`, so a simulator may change it."""
        columns = actions.reshape(len(actions), -1)
        if self._children:
            pieces = columns.split([len(child.levels) for child in self._children.values()], 1)
            return self._codec.build([c.decode(x) for c, x in zip(self._children.values(), pieces, strict=True)])
        if self._is_box:
            values = torch.addcmul(self._centre, columns, self._radius)
            values = (values.round() if self._codec.whole else values).clamp(self._low, self._high)
        else:
            values = columns.long() + self._start
        return values.to(self._dtype).view(-1, *self._codec.shape)

    def encode(self, batch: Any) -> Tensor:
        """The inverse of `decode`, as float32 `[row, column]`."""
        if self._children:
            return torch.cat([child.encode(batch[key]) for key, child in self._children.items()], 1)
        values = batch.reshape(len(batch), -1)
        if self._is_box:
            return ((values - self._centre) / torch.where(self._radius > 0, self._radius, 1)).float()
        return (values - self._start).float()
