"""Who has won a game."""

import math


def game_points(own_return: float, other_return: float) -> float:
    """1 for the higher return, 0 for the lower, and 0.5 if they differ only as float32 rewards round."""
    is_draw = math.isclose(own_return, other_return, rel_tol=1e-6, abs_tol=1e-6)  # rewards that cancel miss 0
    return 0.5 if is_draw else float(own_return > other_return)
