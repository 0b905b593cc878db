"""What a policy remembers within an episode."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rlpolicy.distributions.categorical import MAX_CATEGORIES
from rlpolicy.errors import ConfigError
from rlpolicy.networks.layers import linear


class Memory(nn.Module):
    """An LSTM or a GRU, written out step by step: `nn.LSTM` neither compiles nor resets within a sequence.

    Its state is one `[row, state_size]` tensor, which for an LSTM holds `h` and then `c`.
    """

    def __init__(self, kind: str, in_features: int, size: int) -> None:
        super().__init__()
        self.is_lstm, self.size = kind == "lstm", size
        gates, self.state_size = (4, 2 * size) if self.is_lstm else (3, size)
        self.input = linear(in_features, gates * size, gain=gates**0.5)
        self.hidden = linear(size, gates * size, gain=1, bias=not self.is_lstm)

    def _cell(self, driven: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        if self.is_lstm:
            admit, keep, new, show = (driven + self.hidden(state[0])).chunk(4, -1)
            cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
            return [show.sigmoid() * cell.tanh(), cell]
        outer, inner = driven.chunk(3, -1), self.hidden(state[0]).chunk(3, -1)
        reset, keep = (outer[0] + inner[0]).sigmoid(), (outer[1] + inner[1]).sigmoid()
        new = (outer[2] + reset * inner[2]).tanh()
        return [new + keep * (state[0] - new)]

    def forward(self, features: Tensor, state: Tensor, resets: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The outputs and the last state, of one step of `[row, features]`.

        With `resets`, which is true where an episode starts, of `[time, sequence, features]` from `state[0]`.
        """
        if resets is None:
            parts = self._cell(self.input(features), state.split(self.size, -1))
            return parts[0], torch.cat(parts, -1)
        parts, outputs = list(state[0].split(self.size, -1)), []
        # Unbound at once: a traced loop over a tensor would give each step a gradient as large as the whole.
        steps = self.input(features).unbind(), (~resets).unsqueeze(-1).to(state.dtype).unbind()
        for driven, goes_on in zip(*steps, strict=True):
            parts = self._cell(driven, [part * goes_on for part in parts])
            outputs.append(parts[0])
        return torch.stack(outputs), torch.cat(parts, -1)


class ColumnFeatures(nn.Module):
    """`[..., column]` as features: one-hot for a category, and itself for a number (a size of 0)."""

    source: Tensor
    category: Tensor

    def __init__(self, columns: Sequence[int]) -> None:
        super().__init__()
        widths = np.maximum(columns, 1).astype(np.int64)
        self.out_features, self._lone_category = sum(widths.tolist()), len(columns) == 1 and columns[0] > 0
        if any(columns) and self.out_features > MAX_CATEGORIES:
            raise ConfigError(
                f"A discrete space has {self.out_features:,} values, past the limit of {MAX_CATEGORIES:,} for one-hot "
                "inputs. Use fewer, or give the policy an encoder of your own, such as an embedding."
            )
        values = [np.arange(size, dtype=np.float32) if size else np.full(1, -1, np.float32) for size in columns]
        source = np.repeat(np.arange(len(columns), dtype=np.int64), widths)
        self.register_buffer("source", torch.from_numpy(source), persistent=False)
        self.register_buffer("category", torch.from_numpy(np.concatenate(values)), persistent=False)

    def forward(self, columns: Tensor) -> Tensor:
        if self._lone_category:  # the common case, and often hundreds wide
            return (columns == self.category).to(self.category.dtype)
        values = columns.index_select(-1, self.source).to(self.category.dtype)
        return torch.where(self.category < 0, values, (values == self.category).to(values.dtype))
