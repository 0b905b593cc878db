import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlpolicy.functional import estimators

# Two episodes, with γ = 1/2. The products of their ratios are [2, 1, 3] and [0.5, 2].
OFFSETS, REWARDS, LOGS = np.array([0, 3, 5]), np.array([1.0, 2, 4, 2, 6]), np.log([2, 0.5, 3, 0.5, 4])


def test_the_values_worked_out_on_paper():
    assert estimators.discounted_returns(REWARDS, OFFSETS, 0.5).tolist() == [3, 5]
    assert estimators.importance_sampling(REWARDS, LOGS, OFFSETS, 0.5) == pytest.approx([2 + 1 + 3, 1 + 6])
    # The products' means are 1.25, 1.5 and, over the one episode that reaches the third step, 3.
    weighted, influences = estimators.weighted_importance_sampling(REWARDS, LOGS, OFFSETS, 0.5)
    assert weighted == pytest.approx([2 / 1.25 + 1 / 1.5 + 1, 1 / 1.25 + 6 / 1.5])
    assert influences.mean() == pytest.approx(weighted.mean())
    # With Q = 1 and V = 2: D = 2 + 3·3 = 11, 2 + 0.5·6.5 = 5.25, 2 + 2·2.625; and 2 + 4·5 = 22, 2 + 0.5·12.
    robust = estimators.doubly_robust(REWARDS, LOGS, np.ones(5), np.full(5, 2.0), OFFSETS, 0.5)
    assert robust == pytest.approx([7.25, 8])
    assert estimators.effective_sample_size(LOGS, OFFSETS) == pytest.approx(25 / 13)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 99), st.sampled_from([0, 0.9, 1]))
def test_equal_to_loops_over_episodes_with_impossible_actions_too(lengths, seed, gamma):
    generator, offsets = np.random.default_rng(seed), np.cumsum([0, *lengths])
    rewards, q, values, logs = generator.normal(size=(4, offsets[-1]))
    logs[generator.random(len(logs)) < 0.15] = -np.inf
    episodes = [range(start, start + length) for start, length in zip(offsets, lengths, strict=False)]
    products = [np.exp(logs[rows]).cumprod() for rows in episodes]
    plain, weighted, robust = np.zeros((3, len(lengths)))
    for e, rows in enumerate(episodes):
        for t, row in enumerate(rows):
            mean = np.mean([p[t] for p in products if len(p) > t])
            plain[e] += gamma**t * products[e][t] * rewards[row]
            weighted[e] += gamma**t * products[e][t] / mean * rewards[row] if mean else 0
        for row in reversed(rows):
            robust[e] = values[row] + np.exp(logs[row]) * (rewards[row] + gamma * robust[e] - q[row])
    assert estimators.importance_sampling(rewards, logs, offsets, gamma) == pytest.approx(plain)
    assert estimators.weighted_importance_sampling(rewards, logs, offsets, gamma)[0] == pytest.approx(weighted)
    assert estimators.doubly_robust(rewards, logs, q, values, offsets, gamma) == pytest.approx(robust)


def test_weights_past_the_range_of_floats_still_give_the_weighted_estimate():
    offsets, logs = np.array([0, 500, 1000]), np.repeat([3.0, 2.0], 500)
    rewards = np.zeros(1000)
    rewards[[499, 999]] = 7, 1
    assert estimators.weighted_importance_sampling(rewards, logs, offsets, 1)[0].mean() == pytest.approx(7)
    assert estimators.effective_sample_size(logs, offsets) == pytest.approx(1)
