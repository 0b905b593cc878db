import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import rlpolicy as rp
from tests.toys import Counter, History, collect, fit

FOUR, LINE = Discrete(4), Box(-1, 1, (1,))


def fixed(exploration, action_space=FOUR):
    """A policy whose logits are 0, 1, 2, 3, or whose mean is 0."""
    policy = rp.PPO(exploration=exploration, observation_space=Counter.observation_space, action_space=action_space)
    if action_space is FOUR:
        policy.actor[-1].bias.data = torch.arange(4.0)
    return policy


def draw(policy, rows=20_000, **options):
    actions, _, extras = policy.compute_actions(np.zeros((rows, 1)), **options)
    return actions, extras


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exploration", "expected"),
    [
        ({"type": "epsilon_greedy", "epsilon": 0.2}, [0.05, 0.05, 0.05, 0.85]),
        ("random", [0.25] * 4),
        ({"type": "soft_q", "temperature": 1 / math.log(2)}, [1 / 15, 2 / 15, 4 / 15, 8 / 15]),
    ],
)
def test_reports_the_true_probability_and_is_greedy_when_not_exploring(exploration, expected):
    policy = fixed(exploration)
    actions, extras = draw(policy)
    assert extras["action_prob"] == pytest.approx(np.array(expected)[actions], abs=1e-6)
    assert np.bincount(actions) / len(actions) == pytest.approx(expected, abs=0.01)
    assert set(draw(policy, explore=False)[0]) == {3}
    assert policy.global_timestep == 20_000


def test_epsilon_falls_with_the_timestep_and_can_differ_between_environments():
    for timestep, epsilon in [(0, 1), (5000, 0.525), (10**6, 0.05)]:
        assert draw(fixed("epsilon_greedy"), timestep=timestep)[1]["action_prob"].min() == pytest.approx(epsilon / 4)
    actions, extras = draw(fixed({"type": "epsilon_greedy", "epsilon": 0.5, "per_env": True}), 2)
    epsilon = np.array([0.5, 0.5**8])
    assert extras["action_prob"] == pytest.approx(epsilon / 4 + (1 - epsilon) * (actions == 3))


def test_an_action_that_was_not_the_best_is_held():
    policy = fixed({"type": "epsilon_greedy", "epsilon": 0.8, "repeat": 0.5})
    fresh = np.array([0.2, 0.2, 0.2, 0.4])
    before, extras = draw(policy)
    assert extras["action_prob"] == pytest.approx(fresh[before])
    actions, extras = draw(policy)
    for last, expected in enumerate([[0.6, 0.1, 0.1, 0.2], [0.1, 0.6, 0.1, 0.2], [0.1, 0.1, 0.6, 0.2], fresh]):
        own = actions[before == last]
        assert extras["action_prob"][before == last] == pytest.approx(np.array(expected)[own])
        assert np.bincount(own) / len(own) == pytest.approx(expected, abs=0.03)


def test_a_held_action_ends_with_its_episode_and_obeys_the_mask():
    policy = fixed({"type": "epsilon_greedy", "epsilon": 1, "repeat": 1})
    actor, obs = policy.new_actor(explore=True), np.zeros((3, 1), np.float32)
    actor.load_state_dict({"noise": {"held": np.eye(4, dtype=bool)[[1, 1, 1]]}})
    actor.reset(np.array([False, True, False]))
    mask = np.array([[1, 1, 1, 1], [1, 1, 1, 1], [1, 0, 0, 1]], bool)
    step = actor.act(obs, mask, None, actor.noise((3,), None))
    actor.score(step)
    assert step["actions"][0] == 1
    assert np.exp(step["action_logp"]) == pytest.approx([1, 1 / 4, 1 / 2])


def test_random_numbers_are_uniform():
    actions, extras = draw(fixed("random", Dict(a=Box(2, 6, (1,)), b=Discrete(3))))
    assert np.histogram(actions["a"], 4, (2, 6))[0] / 20_000 == pytest.approx([0.25] * 4, abs=0.01)
    assert extras["action_prob"] == pytest.approx(1 / 2 / 3, rel=1e-5)


def test_gaussian_noise_has_its_deviation_and_density():
    actions, extras = draw(fixed({"type": "gaussian_noise", "std": 0.1}, LINE))
    assert actions.std() == pytest.approx(0.1, rel=0.02)
    assert extras["action_logp"] == pytest.approx(
        torch.distributions.Normal(0, 0.1).log_prob(torch.tensor(actions[:, 0])).numpy(), abs=1e-4
    )


def test_ornstein_uhlenbeck_noise_drifts_and_restarts_with_the_episode():
    class Pushed(Counter):
        action_space = LINE

    policy = fixed({"type": "ornstein_uhlenbeck", "std": 0.1, "theta": 0.25}, LINE)
    rollout, _ = collect(Pushed, 6, policy=policy, num_envs=2)
    noise = (rollout["actions"] - rollout["action_dist_inputs"][..., :1])[..., 0]
    expected = 0.75 * noise.roll(1, 0) * torch.tensor([0, 1, 1, 0, 1, 1])[:, None]
    torch.testing.assert_close(rollout["action_logp"], torch.distributions.Normal(expected, 0.1).log_prob(noise))


def test_parameter_noise_holds_until_it_is_reset_and_leaves_the_weights():
    policy = fixed({"type": "parameter_noise", "std": 1})
    first, again = (draw(policy, 1)[1]["action_dist_inputs"] for _ in range(2))
    policy.reset_exploration()
    assert (first == again).all()
    assert (first != draw(policy, 1)[1]["action_dist_inputs"]).all()
    assert draw(policy, 1, explore=False)[1]["action_dist_inputs"].tolist() == [[0, 1, 2, 3]]


def test_ppo_clips_against_its_own_policy_and_the_schedule_is_saved():
    history, exploration = History(), {"type": "epsilon_greedy", "epsilon": [[0, 1], [128, 0]]}
    fit(rp.PPO(exploration=exploration, lr=0), Counter, 3, {"callbacks": [history]}).save_checkpoint("a.ckpt")
    assert history.column("train/epsilon") == [1, 0.75, 0.5]
    assert max(history.column("train/kl")) < 1e-9
    assert draw(rp.load("a.ckpt"))[1]["action_prob"].min() == pytest.approx(0.125)


@pytest.mark.parametrize(
    ("exploration", "space", "message"),
    [
        ("epsilon_greedy", LINE, "needs a Discrete"),
        ("gaussian_noise", FOUR, "needs continuous"),
        ("random", Box(0, np.inf, (1,)), "needs bounded"),
        ("epsilon_gredy", FOUR, "Did you mean 'epsilon_greedy'"),
        ({"type": "soft_q", "temperatur": 1}, FOUR, "Did you mean 'temperature'"),
    ],
)
def test_what_cannot_work_is_refused_by_name(exploration, space, message):
    with pytest.raises(rp.ConfigError, match=message):
        fixed(exploration, space)
