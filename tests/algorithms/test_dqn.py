import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from tests.games import Nim
from tests.toys import fit

GAMMA = 0.8


class Chain(gym.Env):
    """Three states in a row. Going right from the last pays 1, and ends the episode or starts it over."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, terminates):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = int(self.np_random.integers(3)), 0
        return self.place, {}

    def step(self, action):
        self.place, reward = move(self.place, action)
        self.time += 1
        return self.place, reward, self.terminates and reward == 1, self.time == 4, {}


def move(place, action):
    return ((place + 1) % 3, float(place == 2)) if action else (max(place - 1, 0), 0.0)


def value_iteration(terminates):
    q = np.zeros((3, 2))
    for _ in range(200):
        for place, action in np.ndindex(3, 2):
            then, reward = move(place, action)
            q[place, action] = reward + GAMMA * (not (terminates and reward)) * q[then].max()
    return q


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terminates", "options", "data"),
    [
        (True, {"double_q": False, "dueling": False}, {}),
        (False, {}, {"prioritized": True}),
        (False, {"memory": "gru", "memory_size": 4, "max_seq_len": 2}, {"burn_in": 1}),
    ],
)
def test_q_values_match_value_iteration_under_termination_and_under_a_time_limit(terminates, options, data):
    rate = [[0, 0.02], ["100%", 0]]
    options = options | {"hidden_sizes": [16], "activation": "tanh"}  # at this rate a few ReLUs can all die
    policy = rp.DQN(GAMMA, lr=rate, target_update_every=10, exploration="random", **options)
    fit(policy, Chain, 25, minibatch_size=48, updates_per_step=1, env_kwargs={"terminates": terminates}, **data)
    q = policy.compute_actions([0, 1, 2], explore=False)[2]["action_dist_inputs"]
    assert q == pytest.approx(value_iteration(terminates), abs=0.02)


@pytest.mark.parametrize("double_q", [False, True])
def test_the_gradient_is_that_of_a_plain_version_whose_maximum_obeys_the_mask(double_q):
    policy = rp.DQN(
        double_q=double_q, huber_delta=1, observation_space=spaces.Box(-9, 9, (3,)), action_space=spaces.Discrete(4)
    )
    for weight in policy.target.parameters():
        weight.normal_(0, 0.3)
    mask = (torch.rand(16, 4) < 0.4) | (torch.arange(4) == 3)
    batch = rp.Batch(obs=torch.randn(16, 3), new_obs=torch.randn(16, 3), actions=torch.randint(4, (16,)))
    batch |= {"rewards": 2 * torch.randn(16), "discounts": torch.rand(16), "weights": torch.rand(16)}
    batch |= {"invalid_action_mask": mask | True, "new_invalid_action_mask": mask}
    online, loss = copy.deepcopy(policy.actor), 0
    for row in range(16):
        ahead, legal = policy.target.actor(batch["new_obs"][row]), mask[row].nonzero()[:, 0].tolist()
        best = max(legal, key=(online(batch["new_obs"][row]) if double_q else ahead).tolist().__getitem__)
        target = batch["rewards"][row] + batch["discounts"][row] * ahead[best]
        error = (online(batch["obs"][row])[batch["actions"][row]] - target).abs()
        loss += batch["weights"][row] * (error**2 / 2 if error < 1 else error - 0.5) / 16
    torch.testing.assert_close(policy.compute_gradients(batch)[0], list(torch.autograd.grad(loss, online.parameters())))


def test_the_target_copies_weights_and_buffers_when_it_is_due():
    policy = rp.DQN(target_update_every=16)
    fit(policy, "CartPole-v1")  # eight updates
    assert not policy.target.encoder.normalizer.mean.any()
    fit(policy, "CartPole-v1")
    assert torch.equal(policy.target.encoder.normalizer.mean, policy.encoder.normalizer.mean)
    torch.testing.assert_close(policy.target.actor.state_dict(), policy.actor.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_learns_a_masked_turn_based_game_inside_a_multi_agent():
    learner = rp.DQN(gamma=1, lr=[[0, 0.01], ["100%", 0]], target_update_every=10, exploration="random")
    team = rp.MultiAgent({"first": learner, "second": lambda obs: 0})
    fit(team, Nim, 6, minibatch_size=32, updates_per_step=1, env_kwargs={"stones": 5})
    # Against an opponent who always takes one: from 5, two leaves 2 (a win), and one leaves 3 (also a win).
    seen = [{"observation": stones, "action_mask": [1, stones > 1]} for stones in (5, 3, 2, 1)]
    q = learner.compute_actions(seen, explore=False)[2]["action_dist_inputs"]
    assert q == pytest.approx(np.array([[1, 1], [1, -1], [-1, 1], [1, -np.inf]]), abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("huber_delta", "expected"), [(None, 2.5), (1.0, 1 / 3)])
def test_the_squared_loss_finds_the_mean_of_a_rare_reward_and_huber_does_not(huber_delta, expected):
    policy = rp.DQN(lr=0.02, huber_delta=huber_delta, hidden_sizes=[])
    policy.set_spaces(spaces.Discrete(1), spaces.Discrete(1))
    columns = {name: [0] * 4 for name in ("obs", "new_obs", "actions")}
    for _ in range(250):
        result = policy.learn_on_batch(columns | {"rewards": [0, 0, 0, 10], "terminateds": [True] * 4})
    assert result["learner_stats"]["q_mean"] == pytest.approx(expected, abs=0.01)


def test_by_default_a_disaster_that_few_minibatches_hold_counts_in_full():
    policy = rp.DQN(dueling=False, hidden_sizes=[])
    policy.set_spaces(spaces.Discrete(1), spaces.Discrete(1))
    for weight in policy.parameters():
        weight.detach().zero_()
    columns = {"obs": [0], "new_obs": [0], "actions": [0], "terminateds": [True]}
    gradients = [policy.compute_gradients(columns | {"rewards": [reward]})[0][-1] for reward in (1, 1, 1, -1000)]
    assert torch.cat(gradients).mean().item() == pytest.approx(997 / 4)  # Q less the mean reward
