import copy

import numpy as np
import pytest
import torch

import rlpolicy as rp
from rlpolicy.functional.losses import counterfactual_advantage
from tests.games import Nim, Squad, Timetable, gather
from tests.toys import fit


def rows_of(policy, env, steps, **kwargs):
    [rollout], _ = gather(env, steps, policy, **kwargs)
    with policy.acting():
        return policy.postprocess_rollout(rollout[""]).map(lambda column: column.flatten(0, 1))


def test_the_advantage_is_over_the_agents_own_actions():
    q, pi = torch.tensor([1.0, 2, 3]), torch.tensor([0.2, 0.3, 0.5])
    actions = torch.tensor([2, 0]).expand(5, 2)
    advantages = counterfactual_advantage(q.expand(5, 2, 3), pi.expand(5, 2, 3), actions)
    torch.testing.assert_close(advantages, torch.tensor([0.7, -1.3]).expand(5, 2))


def test_the_critic_sees_the_others_actions_but_not_the_agents_own():
    policy = rp.COMA()
    rows = rows_of(policy, Squad, 5, agents=3, choices=4)
    for agent in range(3):
        changed = rp.Batch(rows, joint_actions=rows["joint_actions"].clone())
        changed["joint_actions"][:, agent] = (rows["joint_actions"][:, agent] + 1) % 4
        moved = (policy.q_values(changed) != policy.q_values(rows)).any(-1)
        assert moved.tolist() == (rows["agent_ids"] != agent).tolist()


def test_the_loss_has_the_sampled_distribution_and_the_papers_gradient():
    policy = rp.COMA(epsilon=0.3, entropy_coeff=0.0, grad_clip=None, memory=None)
    policy.take_spaces_of(rp.RolloutDataModule(Squad, env_kwargs={"masked": True}))
    torch.nn.init.normal_(policy.actor[-1].weight)
    rows = rows_of(policy, Squad, 5, masked=True)
    mask, logits = (
        rows["invalid_action_mask"],
        policy(rows["obs"], **{k: rows[k] for k in ("prev_actions", "agent_ids")}),
    )
    pi = 0.7 * logits.masked_fill(~mask, -torch.inf).softmax(-1) + 0.3 * mask / 3
    q, loss = policy.q_values(rows) / policy.reward_scale.scale, 0
    for row, u in enumerate(rows["actions"].tolist()):
        assert pi[row, u].log().item() == pytest.approx(rows["action_logp"][row].item(), abs=1e-5)
        advantage = (q[row, u] - pi[row] @ q[row]).item()
        loss += (
            -advantage * pi[row, u].log() + (q[row, u] - rows["value_targets"][row] / policy.reward_scale.scale) ** 2
        )
    weights = [p for group in policy.parameter_groups().values() for p in group]
    torch.testing.assert_close(policy.compute_gradients(rows)[0], list(torch.autograd.grad(loss / 15, weights)))


def test_targets_bootstrap_from_the_target_critic_at_the_next_joint_action():
    """Agent i takes action `(step + i) % 5`, so the draw at each true next observation is known."""

    class Known(rp.COMA):
        def forward(self, obs, **context):
            return 100.0 * (obs.sum(-1, keepdim=True) % 5 == torch.arange(5))

    policy = Known(gamma=0.5, lambda_=0.8, epsilon=0.0, normalize_observations=False)
    turns = {"a": [0, 1, 2], "b": [0, 1, 2], "dies": [0, 1]}
    policy.take_spaces_of(
        rp.RolloutDataModule(Timetable, env_kwargs={"turns": turns, "choices": 5, "with_state": True})
    )
    torch.nn.init.normal_(policy.target_critic.layers[-1].weight)
    rows = rows_of(policy, Timetable, 4, num_envs=2, turns=turns, choices=5, with_state=True)

    def value(agent, t):
        joint, before = [t, t + 1, t + 2 if t < 2 else -1], [t - 1, t, min(t - 1, 1) + 2]
        row = {"obs": [[t, agent]], "state": [[t, -1, -1]], "joint_actions": [[[u] for u in joint]]}
        row = {k: torch.tensor(v).float() for k, v in (row | {"prev_joint_actions": [[[u] for u in before]]}).items()}
        return policy.q_values(row | {"agent_ids": torch.tensor([agent])}, policy.target_critic)[0, t + agent].item()

    targets = rows["value_targets"].view(4, 2, 3)[:, 1]
    for agent in (0, 1):
        last = 100 + 0.5 * value(agent, 3)  # truncated
        middle = 10 + 0.5 * (0.2 * value(agent, 2) + 0.8 * last)
        first = 1 + 0.5 * (0.2 * value(agent, 1) + 0.8 * middle)
        edge = 1 + 0.5 * value(agent, 1)
        assert targets[:, agent].tolist() == pytest.approx([first, middle, last, edge], abs=1e-3)
    expected = [1 + 0.5 * (0.2 * value(2, 1) + 0.8 * 10), 10, 1 + 0.5 * value(2, 1)]
    assert targets[1:, 2].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_target_critic_is_copied_every_200_updates():
    policy = rp.COMA(memory=None, critic_hidden_sizes=[4])
    rows = rows_of(policy, Timetable, 3)
    policy.begin_iteration(None)  # which moves the critic's normalisers, so buffers must be copied too
    first = copy.deepcopy(policy.target_critic.layers.state_dict())
    for _ in range(199):
        policy.learn_on_batch(rows)
    torch.testing.assert_close(policy.target_critic.layers.state_dict(), first, rtol=0, atol=0)
    policy.learn_on_batch(rows)
    target, critic = ([*net.parameters(), *net.buffers()] for net in (policy.target_critic, policy.central_critic))
    torch.testing.assert_close(target, critic, rtol=0, atol=0)


@pytest.mark.slow
def test_only_the_agent_that_matters_gets_an_advantage():
    policy = rp.COMA(lr=[[0, 5e-3], ["100%", 0]], epsilon=0.5, memory=None, critic_hidden_sizes=[64], activation="relu")
    fit(policy, Squad, 40, num_envs=8, minibatch_size=32, env_kwargs={"length": 1})
    rows = rows_of(policy, Squad, 100, length=1)
    pi = policy.action_distribution(rows).log_probs.exp()
    sizes = counterfactual_advantage(policy.q_values(rows), pi, rows["actions"]).abs().view(100, 3).mean(0).tolist()
    assert sizes[0] == pytest.approx(2 * 0.625 * 0.375, abs=0.08)  # it is right with probability 0.5 + 0.5 / 4
    assert max(sizes[1:]) < 0.05
    assert rp.evaluate(policy, Squad, 20, env_kwargs={"length": 1}).mean_return == 3


@pytest.mark.slow
def test_log_likelihoods_include_the_floor_after_loading():
    policy = rp.COMA(epsilon=[[0, 0.9], [64, 0.2]], lr=0.05)
    fit(policy, Nim, 3).save_checkpoint("a.ckpt")
    observations, agents = [{"observation": 4, "action_mask": [1, 1]}] * 6, ["first", "second"] * 3
    actions, _, extras = policy.compute_actions(observations, agents=agents)
    loaded = rp.load("a.ckpt").compute_log_likelihoods(actions, observations, agents=agents)
    np.testing.assert_allclose(loaded, extras["action_logp"], atol=1e-6)


@pytest.mark.parametrize(
    ("make", "env", "message"),
    [
        (rp.COMA, lambda: Squad(continuous=True), "COMA.* needs a Discrete action space.*continuous.*MAPPO"),
        (rp.COMA, "CartPole-v1", "COMA trains a team.*PettingZoo"),
        (lambda: rp.COMA(exploration="soft_q"), Squad, "its own epsilon"),
    ],
)
def test_refuses_what_it_cannot_train(make, env, message):
    with pytest.raises(rp.ConfigError, match=message):
        fit(make(), env)
