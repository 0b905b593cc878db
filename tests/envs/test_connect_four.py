import copy

import numpy as np
import torch
from pettingzoo.classic import connect_four_v3

from rlpolicy.envs.connect_four import win_or_block
from rlpolicy.networks.connect_four import ColumnEncoder


def winning_columns(game, piece, columns):
    """By the game's own rules, with a stone of this piece dropped in each column."""
    found, board, mover = [], game.board, game.agent_selection
    game.agent_selection = game.agents[piece - 1]
    for column in columns:
        game.board = copy.copy(board)
        game.board[max(cell for cell in range(column, 42, 7) if not board[cell])] = piece
        found += [column] * game.check_for_winner()
    game.board, game.agent_selection = board, mover
    return found


def test_the_script_wins_or_else_blocks_or_else_plays_at_random():
    np.random.seed(0)
    game, kinds, free_moves = connect_four_v3.raw_env(), set(), set()
    for _ in range(15):
        game.reset()
        while not any(game.terminations.values()):
            obs, piece = game.observe(game.agent_selection), game.agents.index(game.agent_selection) + 1
            columns, action = np.flatnonzero(obs["action_mask"]).tolist(), win_or_block(obs)
            wins, blocks = (winning_columns(game, own, columns) for own in (piece, 3 - piece))
            assert action in (wins or blocks or columns)
            kinds.add((bool(wins), bool(blocks)))
            free_moves |= set() if wins or blocks else {action}
            game.step(np.random.choice(columns))
    assert (len(kinds), len(free_moves)) == (4, 7)


def test_the_encoder_sees_the_cells_around_each_landing_place():
    rng = np.random.default_rng(0)
    heights, owners = [0, 1, 2, 3, 4, 5, 6], rng.integers(2, size=(6, 7))
    cells = np.where(np.arange(6)[:, None] >= 6 - np.array(heights), owners, 2)  # 2 is empty
    seen = ColumnEncoder().surroundings(torch.eye(3)[cells][None, ..., :2]).view(7, 8, 7, 3)
    for column, down, right in np.ndindex(7, 8, 7):
        row, other = max(5 - heights[column], 0) + down - 4, column + right - 3
        is_on_board = 0 <= row < 6 and 0 <= other < 7
        assert seen[column, down, right].tolist() == [is_on_board and cells[row, other] == kind for kind in range(3)]
