import numpy as np
import pytest
import torch
from torch import distributions

from rlpolicy.distributions.categorical import Categorical
from rlpolicy.distributions.gaussian import DiagGaussian
from rlpolicy.distributions.mixed import family_for


@pytest.mark.parametrize("columns", [[6], [0, 0, 0], [2, 5, 3], [0, 3, 0, 2]])
def test_agrees_with_torch_column_by_column(columns):
    family = family_for(columns, len(columns) == 1)
    inputs = torch.randn(7, family.input_size)
    logits = iter(inputs[:, : family.logits].split([size for size in columns if size], 1) if any(columns) else [])
    means, log_stds = (iter(half.T) for half in inputs[:, family.logits :].tensor_split(2, 1))
    parts = [
        distributions.Categorical(logits=next(logits))
        if size
        else distributions.Normal(next(means), next(log_stds).exp())
        for size in columns
    ]
    drawn = family.draw(inputs.numpy(), family.noise((7,), None))
    actions = torch.from_numpy(drawn)
    logp = sum(part.log_prob(column) for part, column in zip(parts, actions.reshape(7, -1).T, strict=True))
    torch.testing.assert_close(family(inputs).logp(actions), logp)
    torch.testing.assert_close(torch.from_numpy(family.score(inputs.numpy(), drawn)), logp)
    torch.testing.assert_close(family(inputs).entropy(), sum(part.entropy() for part in parts))
    modes = np.stack([part.mode for part in parts], 1)
    np.testing.assert_array_equal(family.draw(inputs.numpy(), None).reshape(7, -1), modes)
    np.testing.assert_array_equal(family.greedy(inputs).reshape(7, -1), modes)


def test_categories_are_drawn_as_often_as_their_probability():
    logits, family = torch.tensor([0.1, 0.0, 0.3, 0.6]).log(), Categorical(4)
    drawn = family.draw(logits.numpy(), family.noise((100_000,), None))
    assert np.bincount(drawn) / len(drawn) == pytest.approx([0.1, 0, 0.3, 0.6], rel=0.03)
    assert family(logits).entropy() == pytest.approx(0.897946)


def test_gaussian_draws_have_the_stated_mean_and_spread():
    family = DiagGaussian(2)
    drawn = family.draw(np.array([[1, -2, np.log(0.5), np.log(3)]]), family.noise((100_000,), None))
    assert drawn.mean(0) == pytest.approx([1, -2], abs=0.03)
    assert drawn.std(0) == pytest.approx([0.5, 3], rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_masked_action_has_probability_zero_and_no_gradient(dtype):
    logits = torch.full((1, 5000), 6e4, dtype=dtype)
    logits[0, 7] = -6e4
    distribution = Categorical(5000)(logits.requires_grad_(), torch.arange(5000)[None] == 7)
    assert distribution.log_probs.exp().tolist() == [[0] * 7 + [1] + [0] * 4992]
    assert distribution.entropy() == 0
    (100 * distribution.entropy() + distribution.logp(torch.tensor([7]))).backward()
    assert not logits.grad.any()
