"""A scripted opponent for PettingZoo's connect four."""

from collections.abc import Mapping

import numpy as np

_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


def win_or_block(obs: Mapping[str, np.ndarray]) -> int:
    """Take a column that wins at once; else one in which the other player would; else any open one, at random."""
    board, columns = obs["observation"], np.flatnonzero(obs["action_mask"]).tolist()
    free_rows = len(board) - 1 - board.sum((0, 2))  # row 0 is the top
    for player in (0, 1):  # the plane of the player to move comes first
        stones = {(row, column) for row, column in np.argwhere(board[..., player]).tolist()}
        if urgent := [column for column in columns if _makes_four(stones, int(free_rows[column]), column)]:
            return int(np.random.choice(urgent))
    return int(np.random.choice(columns))


def _makes_four(stones: set[tuple[int, int]], row: int, column: int) -> bool:
    for down, right in _DIRECTIONS:
        length = 1
        for sign in (1, -1):
            distance = sign
            while (row + distance * down, column + distance * right) in stones:
                length, distance = length + 1, distance + sign
        if length >= 4:
            return True
    return False
