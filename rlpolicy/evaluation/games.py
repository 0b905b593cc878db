"""Wins, draws and losses against an opponent."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import NormalDist
from typing import NamedTuple

CONFIDENCE = 0.95


class Game(NamedTuple):
    """One episode against an opponent.

    Attributes:
        seat: The agent that the policy played.
        points: 1 for a win, 0.5 for a draw and 0 for a loss.
        identity: It is equal for episodes that only repeat one another.
    """

    seat: str
    points: float
    identity: Hashable


@dataclass(frozen=True)
class GameRates:
    """The shares of the games that were won, drawn and lost. Each seat counts equally.

    Attributes:
        distinct_games: How many games there are without the repeats.
        win_interval: Wilson's 95% confidence interval of `win_rate`. It is `None` if each seat only repeats one game.
    """

    win_rate: float
    draw_rate: float
    loss_rate: float
    distinct_games: int
    win_interval: tuple[float, float] | None

    @classmethod
    def of(cls, games: Sequence[Game], every_seat: bool = False) -> "GameRates":
        """The rates of these games. With `every_seat`, those of one seed may all go alike, and so count as one."""
        seats = Counter(game.seat for game in games)
        weights = {game: Fraction(times, seats[game.seat] * len(seats)) for game, times in Counter(games).items()}
        wins, draws, losses = (float(sum(w for g, w in weights.items() if g.points == x)) for x in (1, 0.5, 0))
        if len(weights) == len(seats) < len(games):
            return cls(wins, draws, losses, len(weights), None)
        effective_games = float(1 / sum(weight**2 for weight in weights.values()))  # Kish's effective sample size
        if every_seat:
            effective_games /= len(seats)
        return cls(wins, draws, losses, len(weights), _wilson_interval(wins, effective_games))


def _wilson_interval(rate: float, games: float) -> tuple[float, float]:
    spread = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2 / games
    middle, margin = rate + spread / 2, math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max((middle - margin) / (1 + spread), 0.0), min((middle + margin) / (1 + spread), 1.0)
