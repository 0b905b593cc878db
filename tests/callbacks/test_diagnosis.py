"""The line at a run's end names what went wrong, and a healthy run has none."""

import numpy as np
import pytest

import rlpolicy as rp
from rlpolicy.callbacks.diagnosis import RunHistory
from rlpolicy.policy.statistics import RolloutStats
from tests.toys import Counter


def problem(returns, entropies=None, lengths=None, is_fresh=True, is_same_task=True, continuous=0, series=None):
    """`returns` has a list for each iteration of 1,000 steps, in one environment."""
    history = RunHistory(1, is_fresh, continuous)
    for index, own in enumerate(returns):
        stats = RolloutStats(1000, list(own), (lengths or [10] * len(own))[: len(own)], series=series or {})
        history.add(stats, 1000 * (index + 1), entropies and entropies[index])
    return history.problem("more noise", is_same_task)


def noisy(means, std=1.0, seed=0, episodes=100):
    return np.random.default_rng(seed).normal(np.array(means)[:, None], std, (len(means), episodes)).tolist()


def test_a_run_without_rewards():
    assert problem([[0] * 5] * 10).startswith("no reward was ever seen, so there was nothing to learn from. Try more n")
    assert problem([[-200] * 5] * 10).startswith("every episode has returned -200,")
    assert problem([[0] * 5] * 9) is None  # only a trial
    assert problem([[0, 0, 0, 0, 1]] + [[0] * 5] * 9) is None


def test_a_reward_that_was_seen_and_never_learned():
    lucky = [[0] * 19 + [0.5]] + [[0] * 20] * 9
    assert problem(lucky).startswith("an episode once returned 0.5, but the last 100 have all returned 0. Try more n")
    assert problem([[-1, 0.5], *lucky[1:]]) is None  # the sure return may be the best on average
    assert problem([*lucky, [0.5]]) is None


def test_a_constant_return_can_be_healthy():
    assert problem([[500] * 5] * 10, is_fresh=False) is None
    assert problem([[1] * 2] * 10, lengths=[4, 9]) is None
    zero_sum = {"agents/a/return_mean": [1, 1], "agents/b/return_mean": [-1, -1]}
    assert problem([[0] * 2] * 10, series=zero_sum) is None


def test_a_collapse_names_its_peak():
    returns = [[mean - 1, mean + 1] * 50 for mean in (20, 100, 500, 480, 450, 400, 400, 400, 400, 350)]
    assert problem(returns).startswith("the mean return fell from 500 at step 3,000 to 350. Try a lower lr.")
    assert problem(returns, is_same_task=False) is None
    assert problem([*returns, [390] * 100]) is None  # 110 is under a quarter of the gain of 480


def test_short_first_episodes_are_no_peak():
    assert problem(noisy([-5, -50, -100, -90, -80, -70, -60, -50, -40, -30])) is None


@pytest.mark.parametrize("seed", range(10))
def test_noise_is_no_collapse(seed):
    rng = np.random.default_rng(seed)
    rising = np.minimum(np.linspace(0, 3, 300), 1)
    assert problem(noisy(rising, std=rng.choice([0.1, 1, 3]), seed=seed, episodes=10)) is None
    assert problem((rng.random((300, 10)) < 0.1 * rising[:, None]).astype(float).tolist()) is None


def test_lost_entropy_is_a_problem_only_without_progress():
    flat, falling = [[0, 1] * 50] * 10, [0.69] + [0.01] * 9
    assert problem(flat, falling).startswith("the entropy fell from 0.69 to 0.01, and the return has not risen.")
    assert problem(noisy(range(10)), falling) is None
    assert problem(flat, [0.69] + [0.1] * 9) is None
    assert problem(flat, [1.8] + [-2.7] * 9, continuous=2) is None  # a tenth of two deviations is 4.61 less
    assert "entropy fell" in problem(flat, [1.8] + [-2.9] * 9, continuous=2)


def test_episodes_that_never_end_or_stop_ending():
    assert problem([[]] * 10).startswith("no episode has ended in the last 10,000 steps of each environment.")
    assert "the last 8,000 steps" in problem([[1, 2]] * 2 + [[]] * 8)
    assert problem([[1]] * 2 + [[]] * 8, lengths=[900]) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"reward": 0.0}, "no reward was ever seen, so there was nothing to learn from. Try a higher entropy_coeff"),
        ({"length": 10**6}, "no episode has ended in the last 5,000 steps"),
    ],
)
def test_the_trainer_prints_it(options, line, capsys):
    data = rp.RolloutDataModule(Counter, 2, 5000, minibatch_size=10_000, epochs=1, env_kwargs=options)
    rp.Trainer(10_000, strategy="stock", logger=False, enable_checkpointing=False).fit(rp.PPO(), data)
    assert f"This run may have gone wrong: {line}" in capsys.readouterr().err
