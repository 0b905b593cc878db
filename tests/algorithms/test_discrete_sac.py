import math

import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.batch import MASK
from tests.algorithms.test_offline import ONE_STATE, batch_of, zeroed


@pytest.mark.parametrize(("target_entropy", "wanted"), [(None, 0.89 * math.log(2) / 2), (0.5, 0.25)])
def test_the_loss_on_paper_sums_over_the_legal_actions(target_entropy, wanted):
    policy = zeroed(rp.SAC(target_entropy=target_entropy, **ONE_STATE))  # α is 1
    policy.actor[0].bias.detach()[1] = math.log(3)  # probabilities 1/4 and 3/4
    for critics, values in ((policy.critics, [[1, 4], [2, 0]]), (policy.target_critics, [[8, 4], [12, 0]])):
        for head, bias in zip(critics.heads, values, strict=True):
            head[-1].bias.detach()[:] = torch.tensor(bias)
    batch = rp.Batch(batch_of([1, 0], rewards=[1.0, 1.0], discounts=[0.5, 0.5]), noise=torch.zeros(3, 0))
    batch[MASK] = batch[f"new_{MASK}"] = torch.tensor([[True, True], [True, False], [False, False]])
    entropy = math.log(4) / 4 + 3 * math.log(4 / 3) / 4
    free, forced = 1 + (8 / 4 + entropy) / 2, 1 + 8 / 2
    terms = policy.training_step(batch, 0)
    squares = (4 - free) ** 2 + free**2 + (1 - forced) ** 2 + (2 - forced) ** 2
    assert terms["critic_loss"].item() == pytest.approx(squares / 4)
    assert terms["actor_loss"].item() == pytest.approx(-(1 / 4 + entropy + 1) / 2)
    terms["loss"].backward()
    assert policy.log_alpha.grad.item() == pytest.approx(entropy / 2 - wanted, abs=1e-6)
    assert policy.actor[0].bias.grad.isfinite().all()


def test_the_temperature_does_not_chase_an_entropy_that_the_masks_rule_out():
    policy = zeroed(rp.SAC(target_entropy=0.9, **ONE_STATE | {"action_space": spaces.Discrete(3)}))
    batch = rp.Batch(batch_of([0], rewards=[0.0], discounts=[0.0]), noise=torch.zeros(2, 0))
    batch[MASK] = batch[f"new_{MASK}"] = torch.tensor([[True, True, False]] * 2)
    policy.training_step(batch, 0)["loss"].backward()
    assert policy.log_alpha.grad.item() == pytest.approx(0.11 * math.log(2))  # so an even policy cools


def test_the_policy_becomes_the_softmax_of_the_rewards_over_the_temperature():
    policy = rp.SAC(alpha=0.5, learn_alpha=False, lr=0.05, critic_hidden_sizes=[], **ONE_STATE)
    for _ in range(120):
        policy.learn_on_batch(batch_of([0, 1], rewards=[0.0, 1.0], discounts=[0.0, 0.0]))
    probability = policy.compute_single_action(0, explore=False)[2]["action_prob"]
    assert probability == pytest.approx(1 / (1 + math.exp(-2)), abs=0.01)
