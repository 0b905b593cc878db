import json
import math

import numpy as np
import pytest

import rlpolicy as rp
from rlpolicy.cli.main import main
from tests.evaluation.shop import Shop, one, two
from tests.games import Nim, take_one
from tests.toys import Counter, Wanderer


def perfect(obs):
    return max(obs["observation"] % 3 - 1, 0)


class Coin(Counter):
    """One step, which pays the action or nothing."""

    def step(self, action):
        return self.buffer, float(action * self.np_random.integers(2)), True, False, {}


def test_two_games_played_over_and_over_give_no_win_rate(capsys):
    result = rp.evaluate(perfect, Nim, 100, opponent=perfect)
    assert (result.distinct_episodes, result.wins, result.win_rate) == (2, 1, None)
    assert rp.evaluate(perfect, Nim, 2, opponent=perfect).win_rate == 0.5
    command = f"test --env tests.games:Nim --baseline {__name__}:perfect --opponent tests.games:take_one".split()
    assert main(command) == 0
    assert "won 2, drew 0 and lost 0 of 2 games. There is no win rate" in capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["win_rate"] is None


def test_each_place_counts_equally_and_a_random_player_repeats_nothing():
    result = rp.evaluate(take_one, Nim, 5, env_kwargs={"stones": 1}, opponent="random")  # the first mover wins
    assert (result.distinct_episodes, result.wins, result.win_rate) == (5, 3, 0.5)


def test_repeats_give_no_interval():
    found = rp.compare(two, one, Shop, 50).difference
    assert (found.mean, found.low, found.high, found.episodes) == (3, None, None, 1)


def test_repeats_do_not_narrow_an_interval():
    few, many = (
        rp.compare(two, one, Shop, scenarios=[{"options": {"price": price}} for price in (1, 2, 3)] * times).difference
        for times in (1, 20)
    )
    assert (many.mean, many.low, many.episodes) == pytest.approx((6, 6 - 4.30265 * 3 / math.sqrt(3), 3), abs=1e-4)
    assert few.low == pytest.approx(many.low)
    assert rp.compare(two, one, Wanderer, scenarios=[1, 2, 1, 2]).difference.episodes == 2


def test_episodes_that_chance_has_made_equal_all_count():
    result = rp.compare(one, lambda obs: 0, Coin, 30)
    assert (result.difference.episodes, result.policy.distinct_episodes) == (30, 30)
    error = np.std(result.differences, ddof=1) / math.sqrt(30)
    assert result.difference.high - result.difference.mean == pytest.approx(2.0452 * error, rel=1e-4)


def test_equal_returns_from_different_starts_are_no_repeats():
    assert rp.evaluate(one, "MountainCar-v0", 3, max_episode_steps=5).distinct_episodes == 3


def test_recordings_differ_unless_they_are_given_one_seed(capsys):
    first, second = (rp.record(one, Wanderer, "out", 3) for _ in range(2))
    assert len({*first.evaluation.returns, *second.evaluation.returns, *rp.evaluate(one, Wanderer, 3).returns}) == 9
    assert rp.record(one, Wanderer, "again", 3, first.seed).evaluation.returns == first.evaluation.returns
    command = f"record --baseline {one.__module__}:one --env tests.toys:Wanderer --output logs".split()
    lines = [(main(command + seed), capsys.readouterr().out.splitlines()[0]) for seed in [[], []] + [["--seed=0"]] * 2]
    assert lines[0] != lines[1] != lines[2] == lines[3]
