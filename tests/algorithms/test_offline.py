"""BC, MARWIL, IQL, CQL and TD3+BC: their losses on written-out numbers, and tiny problems with known answers."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from tests.logs import played, train, write
from tests.toys import fit

ONE_STATE = {"observation_space": spaces.Discrete(1), "action_space": spaces.Discrete(2), "hidden_sizes": []}


def zeroed(policy):
    for weight in policy.parameters():
        weight.detach().zero_()
    return policy


def batch_of(actions, **columns):
    """Rows in the one state, and then one that is not valid and must count for nothing."""
    columns = {name: torch.tensor([*values, 99.0]) for name, values in columns.items()}
    obs, valid = torch.zeros(len(actions) + 1, dtype=torch.int64), torch.arange(len(actions) + 1) < len(actions)
    return rp.Batch(columns, obs=obs, new_obs=obs, actions=torch.tensor([*actions, actions[0]]), valid=valid)


def test_the_loss_of_bc_and_of_marwil():
    bc, marwil = zeroed(rp.BC(**ONE_STATE)), zeroed(rp.MARWIL(beta=2, max_weight=5, vf_loss_coeff=0.5, **ONE_STATE))
    for policy in (bc, marwil):
        policy.actor[0].bias.detach()[1] = math.log(3)  # probabilities 1/4 and 3/4
    marwil.critic[0].bias.detach().fill_(1)
    batch = batch_of([0, 1], value_targets=[0.0, 8.0])
    assert bc.training_step(batch, 0)["loss"].item() == pytest.approx(-(math.log(0.25) + math.log(0.75)) / 2)
    # The advantages are -1 and 7, whose root mean square is 5. So the weights are exp(-0.4), and 5 for exp(2.8).
    policy_loss = -(math.exp(-0.4) * math.log(0.25) + 5 * math.log(0.75)) / 2
    loss = marwil.training_step(batch, 0)["loss"]
    assert loss.item() == pytest.approx(policy_loss + 0.5 * 25)
    assert torch.autograd.grad(loss, marwil.critic[0].bias)[0].item() == pytest.approx(-3)  # the weights add none


def test_marwil_bootstraps_at_a_time_limit_but_not_at_an_end():
    policy = zeroed(rp.MARWIL(gamma=0.5, **ONE_STATE))
    policy.critic[0].bias.detach().fill_(8)
    steps = {"obs": [0, 0], "new_obs": [0, 0], "actions": [0, 0], "rewards": [1.0, 2.0]}
    for end, other, targets in (("terminateds", "truncateds", [2, 2]), ("truncateds", "terminateds", [4, 6])):
        batch = policy.postprocess_trajectory(steps | {end: [False, True], other: [False, False]})
        assert batch["value_targets"].tolist() == targets


def test_the_loss_of_iql():
    policy = zeroed(rp.IQL(expectile=0.8, beta=0.5, max_weight=100, **ONE_STATE))
    policy.critic[0].bias.detach().fill_(1)
    for head, low in zip(policy.target_critics.heads, (-1, 5), strict=True):  # the lower values are -1 and 3
        head[0].weight[0, 2], head[-1].weight[0, 0], head[-1].bias[0] = 1, 4, low
    terms = policy.training_step(batch_of([0, 1], rewards=[1.0, 2.0], discounts=[0.0, 0.5]), 0)
    assert terms["q_loss"].item() == pytest.approx((1**2 + 2.5**2) / 2)
    assert terms["vf_loss"].item() == pytest.approx((0.2 * 4 + 0.8 * 4) / 2)
    assert terms["policy_loss"].item() == pytest.approx(math.log(2) * (math.exp(-1) + math.exp(1)) / 2)
    assert torch.autograd.grad(terms["q_loss"] + terms["policy_loss"], policy.critic[0].bias, allow_unused=True) == (
        None,
    )


def test_the_loss_of_discrete_cql_leaves_illegal_actions_out():
    policy = zeroed(rp.CQL(conservative_weight=2, **ONE_STATE))
    policy.actor[0].advantage[0].bias.detach()[1] = 2  # values -1 and 1
    policy.target.actor[0].advantage[0].bias[0] = 6  # values 3 and -3, of which the online network picks the second
    batch = batch_of([0, 0], rewards=[1.0, 1.0], discounts=[0.0, 1.0])
    batch["invalid_action_mask"] = torch.tensor([[True, True], [True, False], [True, True]])
    batch["new_invalid_action_mask"] = torch.ones(3, 2, dtype=torch.bool)
    penalty = (math.log(math.exp(-1) + math.exp(1)) + 1 + 0) / 2
    assert policy.training_step(batch, 0)["loss"].item() == pytest.approx((2**2 + 1**2) / 4 + 2 * penalty)


def test_the_penalty_of_continuous_cql_is_the_integral_and_trains_no_actor():
    policy = zeroed(rp.CQL(action_samples=1000, **ONE_STATE | {"action_space": spaces.Box(-2, 2, (1,))}))
    for head in policy.critics.heads:  # Q = 2a + 2
        head[0].weight.detach()[0, 1], head[0].bias.detach()[0], head[-1].weight.detach()[0, 0] = 1, 1, 2
    batch = batch_of([[0.5]] * 20, rewards=[0.0] * 20, discounts=[0.0] * 20)
    penalty = policy.training_step(rp.Batch(batch, noise=torch.randn(21, policy.replay_noise_size)), 0)[
        "conservative_loss"
    ]
    assert penalty.item() / 2 == pytest.approx(math.log((math.exp(4) - 1) / 2) - 3, abs=0.02)
    assert set(torch.autograd.grad(penalty, list(policy.actor.parameters()), allow_unused=True)) == {None}


def test_recurrent_cql_takes_a_lone_batch_in_any_order():
    policy = zeroed(rp.CQL(memory="gru", memory_size=3, **ONE_STATE))
    batch = batch_of([0, 1], rewards=[1.0, 3.0], discounts=[0.0, 0.0])
    batch = policy.as_minibatch(rp.Batch(batch, state_in=torch.rand(3, 3), new_state_in=torch.rand(3, 3)))
    assert policy.training_step(batch, 0)["critic_loss"].item() == pytest.approx((1 + 9) / 4)


@pytest.mark.parametrize("scale", [1, 1000])
def test_the_actors_loss_in_td3bc_does_not_depend_on_the_values_scale(scale):
    policy = zeroed(rp.TD3BC(**ONE_STATE | {"action_space": spaces.Box(-2, 2, (2,))}))
    head = policy.critics.heads[0]  # Q = −scale · (2 + the first number of the action), and the actor gives 0
    head[0].weight.detach()[0, 1], head[0].bias.detach()[0], head[-1].weight.detach()[0, 0] = 1, 2, -scale
    batch = batch_of([[0.5, 1.0], [0.5, 0.0]], rewards=[0.0, 0.0], discounts=[0.0, 0.0])
    terms = policy.training_step(rp.Batch(batch, noise=torch.zeros(3, 2)), 0)
    assert (terms["bc_loss"].item(), terms["actor_loss"].item()) == pytest.approx((0.375, 0.375 + 2.5))
    [gradient] = torch.autograd.grad(terms["loss"], policy.actor[0].mean[0].bias)
    assert gradient.tolist() == pytest.approx([-0.5 + 2.5 / 2, -0.5])


class Detour(gym.Env):
    """Left pays 1 and ends. Right pays nothing, and then right again pays 4 and left -4."""

    observation_space = spaces.Discrete(2)

    def __init__(self, continuous=False, scale=1.0):
        self.action_space, self.scale = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2), scale

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        right, before, self.state = bool(np.sum(action) > 0), self.state, 1
        return 1, self.scale * [[1, 0], [-4, 4]][before][right], before == 1 or not right, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "options", "continuous", "scale"),
    [
        (rp.MARWIL, {"beta": 3}, False, 1e4),
        (rp.IQL, {"expectile": 0.95, "tau": 0.1}, False, 1e4),
        (rp.IQL, {"expectile": 0.95, "tau": 0.1}, True, 1e-3),
        (rp.CQL, {"conservative_weight": 0.1, "tau": 0.1}, False, 1),
        (rp.CQL, {"conservative_weight": 0.1, "tau": 0.1, "action_samples": 2, "alpha": 0.1}, True, 1),
        (rp.DQN, {"target_update_every": 20}, False, 1),
    ],
)
def test_random_play_teaches_the_known_answer(cls, options, continuous, scale):
    def env():
        return Detour(continuous, scale)

    policy = cls(lr=0.01, hidden_sizes=[32], **options)
    train(policy, write(played(env, 1000)), 250, env=env, minibatch_size=64, iteration_updates=50)
    assert rp.evaluate(policy, env, 1).mean_return == pytest.approx(4 * scale)


@pytest.mark.slow
def test_cql_keeps_to_the_recorded_action_where_dqn_leaves_it():
    rows = [{"eps_id": e, "obs": 0, "actions": 1, "rewards": -5.0, "terminateds": True} for e in range(50)]
    chosen = []
    for policy in (rp.CQL(lr=0.05, conservative_weight=5, **ONE_STATE), rp.DQN(lr=0.05, dueling=False, **ONE_STATE)):
        train(policy, write(rows), 100, minibatch_size=16)
        chosen.append(policy.compute_single_action(0, explore=False)[0])
    assert chosen == [1, 0]


class Recall(gym.Env):
    """Shows a sign once, and pays for repeating it five steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.sign - 1]), {}

    def step(self, action):
        self.time += 1
        return np.zeros(1, np.float32), float(self.time == 6 and action == self.sign), self.time == 6, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("cls", "burn_in"), [(rp.BC, 0), (rp.MARWIL, 2)])
def test_a_memory_is_cloned_from_sequences_shorter_than_an_episode(cls, burn_in):
    seen = []

    def expert(obs, generator):
        seen.extend([int(obs[0] > 0)] if obs[0] else [])
        return seen[-1]

    policy = cls(lr=0.02, memory="gru", memory_size=8, max_seq_len=3, hidden_sizes=[])
    train(policy, write(played(Recall, 50, expert)), 100, burn_in=burn_in, minibatch_size=48, iteration_updates=10)
    assert rp.evaluate(policy, Recall, 20).mean_return == 1


def test_a_hook_cannot_add_a_column_that_the_sampler_would_overwrite():
    class Discounting(rp.IQL):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            return rp.Batch(batch, discounts=batch["rewards"] * 0)

    with pytest.raises(rp.ConfigError, match="'discounts'"):
        fit(Discounting(hidden_sizes=[4]), "Pendulum-v1")
