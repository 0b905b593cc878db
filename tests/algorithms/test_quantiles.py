"""QR-DQN and TQC."""

import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.batch import MASK
from rlpolicy.functional.losses import quantile_huber
from rlpolicy.policy.unroll import Unroll
from tests.algorithms.test_offline import ONE_STATE, batch_of, zeroed


@pytest.mark.parametrize(
    ("double_q", "legal", "next_quantiles"),
    [(True, [True, True], [0, 4]), (False, [True, True], [6, 8]), (True, [True, False], [6, 8])],
)
def test_qrdqn_learns_towards_the_quantiles_of_the_best_legal_action(double_q, legal, next_quantiles):
    policy = zeroed(rp.QRDQN(quantiles=2, double_q=double_q, **ONE_STATE))
    policy.actor.layers[0].bias.detach()[:] = torch.tensor([-1, 3, 2, 2])  # the second action has the higher mean
    policy.target.actor.layers[0].bias[:] = torch.tensor([6, 8, 0, 4])
    batch = batch_of([0], rewards=[1.0], discounts=[0.5])
    terms = policy.training_step(rp.Batch(batch, **{f"new_{MASK}": torch.tensor([legal] * 2)}), 0)
    targets = 1 + torch.tensor(next_quantiles) / 2
    assert terms["loss"].item() == pytest.approx(2 * quantile_huber(torch.tensor([-1.0, 3.0]), targets).item())
    assert (terms["q_mean"].item(), terms["td_error"].item()) == pytest.approx((1, targets.mean().item() - 1))
    assert policy.compute_single_action(0, explore=False)[2]["action_dist_inputs"].tolist() == [1, 2]
    assert policy.new_actor(False).uses_numpy


def test_qrdqn_finds_the_quantiles_of_a_gamble_and_prefers_its_mean_to_a_higher_median():
    policy = rp.QRDQN(quantiles=4, huber_delta=0.01, lr=0.05, **ONE_STATE)
    batch = batch_of([0] * 4 + [1], rewards=[0.0, 0.0, 1.0, 7.0, 1.5], discounts=[0.0] * 5)
    for _ in range(150):
        policy.learn_on_batch(batch)
    quantiles = policy.actor.quantiles(torch.ones(1))
    torch.testing.assert_close(quantiles, torch.tensor([[0, 0, 1, 7], [1.5] * 4]), rtol=0, atol=0.15)
    assert policy.compute_single_action(0, explore=False)[0] == 0


def test_tqc_drops_the_highest_of_the_pooled_targets_and_its_actor_sees_all_quantiles():
    space = {"action_space": spaces.Box(-1, 1, (1,))}
    policy = zeroed(rp.TQC(quantiles=3, drop_quantiles=1, alpha=0.5, learn_alpha=False, **ONE_STATE | space))
    own = torch.tensor([[0.0, 1, 2], [3, 4, 14]])
    for critics, values in ((policy.critics, own), (policy.target_critics, torch.tensor([[2, 0, 4], [10, 6, 8]]))):
        for head, bias in zip(critics.heads, values, strict=True):
            head[-1].bias.detach()[:] = bias
    batch = rp.Batch(batch_of([[0.0]], rewards=[1.0], discounts=[0.5]), noise=torch.zeros(2, 2))
    entropy = 0.918939  # minus the log-density of a standard normal at 0, where tanh has a slope of 1
    targets = 1 + 0.5 * (torch.tensor([0, 2, 4, 6]) + 0.5 * entropy)
    found = policy.critic_targets(batch, Unroll(policy, batch), 0.5, torch.zeros(2, 1))
    torch.testing.assert_close(found[:, 0].sort().values, targets)
    terms = policy.training_step(batch, 0)
    assert terms["critic_loss"].item() == pytest.approx(sum(quantile_huber(q, targets) for q in own).item() / 2)
    assert terms["actor_loss"].item() == pytest.approx(-4 - 0.5 * entropy)
    critic_weights = list(policy.critics.parameters())
    assert set(torch.autograd.grad(terms["actor_loss"], critic_weights, allow_unused=True)) == {None}


def test_tqc_must_keep_a_quantile():
    with pytest.raises(rp.ConfigError, match="drop_quantiles must be between 0 and 4"):
        rp.TQC(quantiles=5, drop_quantiles=5)
