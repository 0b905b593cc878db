import pytest
import torch

from rlpolicy.functional.losses import clipped_surrogate, masked_mean, quantile_huber, sampled_kl, value_error


def test_the_surrogate_clips_gains_and_keeps_losses():
    ratio, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([2.0, -2, 2, -2])
    assert clipped_surrogate(ratio, advantages, 0.2).tolist() == pytest.approx([2.4, -3, 1, -1.6])


def test_the_quantile_loss_on_paper():
    # At the levels 1/4 and 3/4, the errors are 0.5 and 3 for the first quantile, and -1.5 and 1 for the second.
    loss = quantile_huber(torch.tensor([0.0, 2.0]), torch.tensor([0.5, 3.0]))
    assert loss.item() == pytest.approx((0.125 / 4 + 2.5 / 4 + 1 / 4 + 0.5 * 3 / 4) / 4)


@pytest.mark.parametrize("delta", [0.01, 1, 3])
def test_the_quantile_loss_and_its_gradient_equal_those_of_the_plain_formula(delta):
    quantiles, targets, weights = torch.randn(5, 2, 3, requires_grad=True), 3 * torch.randn(7, 2, 3), torch.rand(2, 3)
    plain = sum(
        ((i + 0.5) / 5 - (target < quantile).float()).abs()
        * torch.nn.functional.huber_loss(quantile, target, reduction="none", delta=delta)
        for i, quantile in enumerate(quantiles)
        for target in targets
    ) / (35 * delta)
    ours = quantile_huber(quantiles, targets, delta)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss, quantiles, weights) for loss in (ours, plain)))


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
