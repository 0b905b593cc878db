import numpy as np
import pytest
import torch
from torch import distributions

from rlpolicy.distributions.categorical import Categorical
from rlpolicy.distributions.gaussian import DiagGaussian


@pytest.mark.parametrize(
    ("kind", "size", "reference"),
    [
        (Categorical, 6, lambda x: distributions.Categorical(logits=x)),
        (
            DiagGaussian,
            3,
            lambda x: distributions.Independent(distributions.Normal(x[:, :3], x[:, 3:].exp()), 1),
        ),
    ],
)
def test_agrees_with_torch(kind, size, reference):
    inputs = torch.randn(7, 6)
    actions, logp = kind.act(inputs.numpy(), kind.noise((7, size), None))
    actions = torch.from_numpy(actions)
    torch.testing.assert_close(kind(inputs).logp(actions), reference(inputs).log_prob(actions))
    torch.testing.assert_close(torch.from_numpy(logp), reference(inputs).log_prob(actions))
    torch.testing.assert_close(kind(inputs).entropy(), reference(inputs).entropy())
    mode, logp = kind.act(inputs.numpy(), None)
    np.testing.assert_array_equal(mode, reference(inputs).mode)
    torch.testing.assert_close(torch.from_numpy(logp), reference(inputs).log_prob(reference(inputs).mode))


def test_categories_are_drawn_as_often_as_their_probability():
    logits = torch.tensor([0.1, 0.0, 0.3, 0.6]).log()
    drawn = Categorical.draw(logits.numpy(), Categorical.noise((100_000, 4), None))
    assert np.bincount(drawn) / len(drawn) == pytest.approx([0.1, 0, 0.3, 0.6], rel=0.03)
    assert Categorical(logits).entropy() == pytest.approx(0.897946)


def test_gaussian_draws_have_the_stated_mean_and_spread():
    drawn = DiagGaussian.draw(np.array([1, -2, np.log(0.5), np.log(3)]), DiagGaussian.noise((100_000, 2), None))
    assert drawn.mean(0) == pytest.approx([1, -2], abs=0.03)
    assert drawn.std(0) == pytest.approx([0.5, 3], rel=0.01)
