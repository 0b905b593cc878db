import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlpolicy.functional.returns import lambda_returns, n_step_returns, rewards_so_far


def flags(length, *true):
    return torch.tensor([t in true for t in range(length)])


@pytest.mark.parametrize(("terminated", "truncated", "expected"), [((), (0,), 10), ((0,), (), 1), ((0,), (0,), 1)])
def test_only_truncation_bootstraps(terminated, truncated, expected):
    returns = lambda_returns(torch.ones(1), torch.tensor([10.0]), flags(1, *terminated), flags(1, *truncated), 0.9, 0.5)
    assert returns.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [((), (), [3.1875, 4.75, 6]), ((1,), (), [2.5, 2, 6]), ((), (1,), [3.125, 4.5, 6])],
)
def test_lambda_returns_match_the_sums_on_paper(terminated, truncated, expected):
    rewards, values = torch.tensor([1.0, 2, 3]), torch.tensor([4.0, 5, 6])
    assert lambda_returns(rewards, values, flags(3, *terminated), flags(3, *truncated), 0.5, 0.5).tolist() == expected
    assert rewards.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("terminated", "truncated", "discounts"),
    [((3,), (), [0.125, 0, 0, 0]), ((), (3,), [0.125, 0.125, 0.25, 0.5])],
)
def test_n_step_returns_match_the_sums_on_paper(terminated, truncated, discounts):
    result = n_step_returns(torch.tensor([1.0, 2, 3, 4]), flags(4, *terminated), flags(4, *truncated), 0.5, 3)
    assert [part.tolist() for part in result] == [[2.75, 4.5, 5, 4], discounts, [2, 3, 3, 3]]


def random_steps(seed, steps):
    generator = torch.Generator().manual_seed(seed)
    rewards, values = torch.randn(2, steps, 3, generator=generator, dtype=torch.float64)
    return rewards, values, *(torch.rand(2, steps, 3, generator=generator) < 0.15)


@given(st.integers(0, 999), st.integers(1, 70), st.floats(0, 1), st.floats(0, 1))
def test_lambda_returns_minus_values_are_gae(seed, steps, gamma, lambda_):
    rewards, next_values, terminated, truncated = random_steps(seed, steps)
    values = next_values.roll(1, 0)
    advantages, later = torch.zeros_like(rewards), 0
    for t in reversed(range(steps)):
        delta = rewards[t] + next_values[t] * ~terminated[t] * gamma - values[t]
        advantages[t] = later = delta + (~(terminated[t] | truncated[t])).double() * gamma * lambda_ * later
    returns = lambda_returns(rewards, next_values, terminated, truncated, gamma, lambda_)
    torch.testing.assert_close(returns - values, advantages)


@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 15))
def test_n_step_windows_match_a_plain_loop(seed, steps, n):
    rewards, _, terminated, truncated = random_steps(seed, steps)
    sums, discounts, last = n_step_returns(rewards, terminated, truncated, 0.9, n)
    for t in range(steps):
        for env in range(3):
            end = t
            while end < min(t + n, steps) - 1 and not (terminated[end, env] or truncated[end, env]):
                end += 1
            assert last[t, env] == end
            assert sums[t, env] == pytest.approx(sum(0.9 ** (k - t) * rewards[k, env] for k in range(t, end + 1)))
            assert discounts[t, env] == pytest.approx(0 if terminated[end, env] else 0.9 ** (end - t + 1))


@given(st.integers(0, 999), st.integers(1, 19))
def test_reward_sums_go_on_across_rollouts(seed, cut):
    rewards, _, ends, _ = random_steps(seed, 20)
    expected, running = torch.zeros_like(rewards), 0
    for t in range(20):
        expected[t] = 0.9 * running + rewards[t]
        running = expected[t] * ~ends[t]
    first, carry = rewards_so_far(rewards[:cut], ends[:cut], 0.9, torch.zeros(3))
    second, _ = rewards_so_far(rewards[cut:], ends[cut:], 0.9, carry)
    torch.testing.assert_close(torch.cat([first, second]), expected)
