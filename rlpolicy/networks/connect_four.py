"""An encoder for connect four, in which what matters about a move lies around the cell where the stone lands."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_ROWS, _COLUMNS = 6, 7
_REACH = 3  # of a line of four, from any of its cells
_ABOVE = _REACH + 1  # the lines of the cell that the move opens for the other player
_WIDTH = _COLUMNS + 2 * _REACH


class ColumnEncoder(nn.Module):
    """One small network for all columns, which sees the 8 by 7 cells around the place where a stone would land.

    What it learns of one column so holds for all. It knows that stones fall, but not what wins.

    Args:
        hidden_size: The width of that network.
        column_size: The features that it gives for each column.
    """

    window: Tensor

    def __init__(self, hidden_size: int = 64, column_size: int = 16) -> None:
        super().__init__()
        cells = torch.arange(_ABOVE + 1 + _REACH).unsqueeze(1) * _WIDTH + torch.arange(2 * _REACH + 1)
        self.register_buffer("window", cells.flatten() + torch.arange(_COLUMNS).unsqueeze(1), persistent=False)
        first = nn.Linear(3 * cells.numel(), hidden_size)
        self.layers = nn.Sequential(first, nn.ReLU(), nn.Linear(hidden_size, column_size), nn.ReLU())

    def surroundings(self, board: Tensor) -> Tensor:
        """`[row, column, cell, 3]` flags: own stone, other's stone, empty. A cell off the board has none."""
        landing_rows = (_ROWS - 1 - board.sum((1, 3))).clamp(min=0).long()  # row 0 is the top
        planes = torch.cat([board, 1 - board.sum(3, keepdim=True)], 3)
        cells = pad(planes, (0, 0, _REACH, _REACH, _ABOVE, _REACH)).flatten(1, 2)
        places = (landing_rows.unsqueeze(2) * _WIDTH + self.window).flatten(1)
        return cells.gather(1, places.unsqueeze(2).expand(-1, -1, 3)).unflatten(1, (_COLUMNS, -1))

    def forward(self, observations: Mapping[str, Tensor]) -> Tensor:
        board = observations["observation"].to(next(self.parameters()).dtype)
        return self.layers(self.surroundings(board).flatten(2)).flatten(1)
