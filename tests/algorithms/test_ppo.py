import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import rlpolicy as rp
from rlpolicy.policy.values import rollout_values
from tests.toys import Counter, History, Wanderer, collect, fit


def paper_loss(**options):
    """Uniform logits and a value of 1, on two real rows and one that must not count."""
    policy = rp.PPO(observation_space=Box(0, 1, (1,)), action_space=Discrete(2), hidden_sizes=[], **options)
    torch.nn.init.ones_(policy.critic[0].bias)
    batch = rp.Batch(
        obs=torch.zeros(3, 1),
        actions=torch.tensor([0, 1, 1]),
        action_logp=torch.tensor([math.log(0.25), math.log(0.5), -500]),
        advantages=torch.tensor([1.0, -2, 1e9]),
        vf_preds=torch.zeros(3),
        value_targets=torch.tensor([3.0, 1, 1e9]),
        valid=torch.tensor([True, True, False]),
    )
    output = policy.training_step(batch, 0)
    output["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in policy.parameters())
    return {name: value.item() for name, value in output.items()}


def test_the_loss_matches_the_sums_on_paper():
    # The ratios are 2 (clipped to 1.2) and 1.
    kl, log2 = (1 - math.log(2)) / 2, math.log(2)
    expected = {
        "policy_loss": 0.4,
        "vf_loss": 2,
        "entropy": log2,
        "kl": kl,
        "clip_fraction": 0.5,
        "loss": 1.4,
    }
    assert paper_loss() == pytest.approx(expected)
    assert paper_loss(entropy_coeff=0.1, kl_coeff=3)["loss"] == pytest.approx(1.4 - 0.1 * log2 + 3 * kl)
    assert paper_loss(vf_clip_param=0.5)["vf_loss"] == pytest.approx((2.5**2 + 0.5**2) / 2)


def test_postprocessing_matches_a_plain_loop_and_leaves_rewards_alone():
    policy = rp.PPO(gamma=0.9, lambda_=0.7)
    rollout, _ = collect(Wanderer, 40, policy=policy, num_envs=3)
    rewards = rollout["rewards"].clone()
    with policy.acting():
        rollout = policy.postprocess_rollout(rollout)
        for env in range(3):
            values, next_values = (policy.value(rollout[name][:, env]) for name in ("obs", "new_obs"))
            target = next_values[-1]
            for t in reversed(range(40)):
                later = next_values[t] if rollout["truncateds"][t, env] else target
                future = 0 if rollout["terminateds"][t, env] else 0.3 * next_values[t] + 0.7 * later
                target = rewards[t, env] + 0.9 * future
                assert rollout["value_targets"][t, env] == pytest.approx(target.item(), abs=1e-5)
                assert rollout["advantages"][t, env] == pytest.approx((target - values[t]).item(), abs=1e-5)
    assert torch.equal(rollout["rewards"], rewards)
    assert policy.advantage_mean == pytest.approx(rollout["advantages"].mean().item(), abs=1e-6)
    assert policy.advantage_std == pytest.approx(rollout["advantages"].std(correction=0).item(), rel=1e-5)
    explained = 1 - rollout["advantages"].var() / rollout["value_targets"].var()
    assert policy.statistics.take_means()["explained_variance"] == pytest.approx(explained.item(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
@pytest.mark.parametrize(("terminate", "value"), [(False, 10), (True, 4.0951)])
def test_the_learned_value_tells_a_time_limit_from_an_end(terminate, value, mode):
    class Steady(Counter):
        def step(self, action):
            obs, *rest = super().step(action)
            return obs * terminate, *rest  # a time limit is not part of the state

    def make():
        return Steady(length=5, terminate=terminate)

    env = make if mode is None else lambda: gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)
    policy = rp.PPO(gamma=0.9, lr=[[0, 0.02], ["100%", 0]], hidden_sizes=[16])
    fit(policy, env, 80, rollout_steps=30, epochs=4)
    assert policy.compute_single_action([0])[2]["vf_preds"] == pytest.approx(value, rel=0.02)


class Guess(gym.Env):
    """One step: the best action is the side, -1 or 1, that the observation shows in its own units."""

    def __init__(self, action_space, obs_scale=1.0, offset=0.0, reward_scale=1.0):
        self.observation_space, self.action_space = Box(-np.inf, np.inf, (1,)), action_space
        self.obs_scale, self.offset, self.reward_scale = obs_scale, offset, reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        return [self.offset + self.obs_scale * self.side], {}

    def step(self, action):
        return [self.offset], -self.reward_scale * abs(np.sum(action) - self.side), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize("action_space", [Discrete(3, start=-1), Box(-4, 5, (1,))], ids=str)
@pytest.mark.parametrize("scales", [(1, 0, 1), (1e3, 1e5, 1e6), (1e-4, 0, 1e-6)])
def test_learns_the_optimum_at_any_scale(action_space, scales):
    policy = rp.PPO(lr=[[0, 0.002], ["100%", 0]], log_std_init=-1.5)
    fit(policy, lambda: Guess(action_space, *scales), 40, rollout_steps=64, epochs=4)
    assert rp.evaluate(policy, lambda: Guess(action_space, *scales), 20).mean_return / scales[2] > -0.15


@pytest.mark.slow
def test_learns_from_images():
    def make():
        space, side = Box(0, 255, (7, 7, 3), np.uint8), np.zeros((7, 7, 3), np.uint8)
        side[2:5, :3] = 255
        env = Guess(Discrete(3, start=-1))
        return gym.wrappers.TransformObservation(env, lambda obs: side[:, :: 1 if obs[0] > 0 else -1], space)

    policy = rp.PPO()
    fit(policy, make, 10, rollout_steps=32, epochs=4)
    assert rp.evaluate(policy, make).mean_return == 0


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 4, 1), (1, 9, 4)])
def test_a_minibatch_of_one_row_gives_no_nan(sizes):
    policy, names = rp.PPO(), ("num_envs", "rollout_steps", "minibatch_size")
    trainer = fit(policy, "Pendulum-v1", 3, **dict(zip(names, sizes, strict=True)))
    assert all(value.isfinite().all() for value in [*policy.state_dict().values(), *trainer.callback_metrics.values()])


def test_the_kl_stop_freezes_the_actor_for_the_rest_of_one_iteration():
    trainer = fit(rp.PPO(lr=0.01, kl_stop=1e-8), "CartPole-v1", 3, epochs=5)
    optimizer = trainer.optimizers[0]
    steps = {group["name"]: optimizer.state[group["params"][0]]["step"] for group in optimizer.param_groups}
    assert steps == {"actor": 3, "critic": 15}
    assert trainer.callback_metrics["train/updated_actor"] == pytest.approx(0.2)


@pytest.mark.parametrize(("target", "expected"), [(1e-9, [0.2, 0.4, 0.8]), (10, [0.2, 0.1, 0.05])])
def test_the_kl_penalty_adapts(target, expected):
    history = History()
    fit(rp.PPO(lr=0.01, kl_coeff=0.2, kl_target=target), "CartPole-v1", 3, {"callbacks": [history]})
    assert history.column("train/kl_coeff") == pytest.approx(expected)


def test_each_group_is_clipped_to_its_own_norm():
    policy = rp.PPO(grad_clip=0.001)
    trainer = fit(policy, "CartPole-v1", epochs=1)
    for name, parameters in policy.parameter_groups().items():
        assert torch.cat([p.grad.flatten() for p in parameters]).norm() == pytest.approx(0.001, rel=1e-3)
        assert trainer.callback_metrics[f"train/grad_norm_{name}"] > 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 1.1},
        {"hidden_sizes": 64},
        {"hidden_sizes": [0]},
        {"activation": "tan"},
        {"kl_target": 0.01},
        {"grad_clip": 0},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(rp.ConfigError, match=next(iter(options))):
        rp.PPO(**options)


def test_the_next_value_is_that_of_a_new_obs_that_a_hook_has_changed():
    rollout = collect(Counter, 6, num_envs=2)[0]
    rollout["new_obs"][1, 0] = 77
    next_values = rollout_values(lambda obs: obs[:, 0], rollout)[1]
    assert torch.equal(next_values, rollout["new_obs"][..., 0])
