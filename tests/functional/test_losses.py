import pytest
import torch

from rlpolicy.functional.losses import clipped_surrogate, masked_mean, sampled_kl, value_error


def test_the_surrogate_clips_gains_and_keeps_losses():
    ratio, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([2.0, -2, 2, -2])
    assert clipped_surrogate(ratio, advantages, 0.2).tolist() == pytest.approx([2.4, -3, 1, -1.6])


def test_the_clipped_value_error_is_the_larger_one():
    values, old, targets = torch.tensor([3.0, 3]), torch.tensor([1.0, 1]), torch.tensor([4.0, 0])
    assert value_error(values, old, targets, None).tolist() == [1, 9]
    assert value_error(values, old, targets, 0.5).tolist() == [6.25, 9]


def test_the_sampled_kl_averages_to_the_exact_one():
    old, new = torch.tensor([0.2, 0.3, 0.5]), torch.tensor([0.6, 0.3, 0.1])
    assert (old * sampled_kl((new / old).log())).sum() == pytest.approx((old * (old / new).log()).sum())


def test_a_masked_mean_ignores_even_nan_and_is_zero_over_nothing():
    values = torch.tensor([1.0, torch.nan, 5])
    assert masked_mean(values, torch.tensor([True, False, True])) == 3
    assert masked_mean(values, torch.zeros(3, dtype=torch.bool)) == 0


def test_broadcasting_is_refused():
    with pytest.raises(ValueError, match=r"values \(3, 1\), old_values \(3,\)"):
        value_error(torch.zeros(3, 1), torch.zeros(3), torch.zeros(3), None)
