"""`layer_norm`, `weight_decay`, `critic_lr` and `critic_hidden_sizes`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import rlpolicy as rp
from rlpolicy.networks.layers import ELU
from tests import toys

SPACES = {"observation_space": gym.spaces.Box(-1, 1, (3,)), "action_space": gym.spaces.Box(-1, 1, (1,))}
CRITICS = {rp.PPO: ["critic"], rp.MARWIL: ["critic"], rp.IQL: ["critic", "critics"]}
CRITICS |= {cls: ["critics"] for cls in (rp.SAC, rp.TD3, rp.CQL)}


def widths(module, kind):
    return {len(layer.weight) for layer in module.modules() if isinstance(layer, kind)}


def fit(policy, steps, ckpt_path=None):
    trainer = rp.Trainer(total_steps=steps, logger=False, enable_progress_bar=False, strategy="stock")
    data = rp.RolloutDataModule("Pendulum-v1", num_envs=1, rollout_steps=8, epochs=1, minibatch_size=8)
    trainer.fit(policy, datamodule=data, ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("cls", CRITICS)
def test_every_critic_has_its_own_sizes_and_rate(cls):
    policy = cls(hidden_sizes=[5], critic_hidden_sizes=[7, 6], layer_norm=True, lr=0.25, critic_lr=0.5, **SPACES)
    critics = nn.ModuleList(getattr(policy, name) for name in CRITICS[cls])
    assert widths(policy.actor, nn.LayerNorm) == {5}
    assert all(widths(critic, nn.LayerNorm) == widths(critic, nn.Linear) - {1} == {7, 6} for critic in critics)
    for group in policy.current_optimizers()[0].param_groups:
        assert {0.5 if p in set(critics.parameters()) else 0.25 for p in group["params"]} == {group["lr"]}


@pytest.mark.parametrize("option", [{"critic_lr": 0.1}, {"critic_hidden_sizes": [4]}])
def test_options_of_a_critic_are_refused_without_one(option):
    with pytest.raises(rp.ConfigError, match="BC has no critic"):
        rp.BC(**option, **SPACES).current_optimizers()


def test_an_actors_loss_does_not_train_a_critics_layer_norm():
    critics = rp.SAC(hidden_sizes=[4], layer_norm=True, **SPACES).critics
    features, actions = torch.randn(2, 3), torch.randn(2, 1, requires_grad=True)
    value = critics.frozen(features, actions, 1)
    assert torch.equal(value, critics(features, actions)[1])
    value.sum().backward()
    assert actions.grad.any()
    assert all(p.grad is None for p in critics.parameters())


def test_elu_of_a_large_batch_is_the_same_with_and_without_gradients():
    x = torch.cat([torch.tensor([-torch.inf, torch.inf, torch.nan]), torch.linspace(-30, 30, 100_001)])
    with torch.no_grad():
        fast = ELU()(x.clone())
    torch.testing.assert_close(fast, torch.nn.functional.elu(x), rtol=0, atol=2e-7, equal_nan=True)
    assert not torch.equal(fast[3:], ELU()(x.clone())[3:])


def test_numpy_runs_layer_norm_and_elu_as_torch_does():
    policy, obs = rp.PPO(layer_norm=True, activation="elu", **SPACES), torch.randn(5, 3)
    for parameter in policy.parameters():
        nn.init.normal_(parameter)
    outputs = policy.acting_backend().outputs(obs.numpy())
    assert outputs.dtype == np.float32
    np.testing.assert_allclose(outputs, policy(obs).detach(), atol=1e-4)


def test_only_weight_matrices_decay():
    policy = rp.SAC(hidden_sizes=[4], layer_norm=True, lr=0.1, critic_lr=0.2, weight_decay=0.5, alpha=2, **SPACES)
    before = {name: p.detach().clone() for name, p in policy.named_parameters() if p.requires_grad}
    policy.apply_gradients([p * 0 for group in policy.current_optimizers()[0].param_groups for p in group["params"]])
    for name, old in before.items():
        kept = 1 if old.dim() < 2 else 0.9 if name.startswith("critics") else 0.95
        torch.testing.assert_close(policy.get_parameter(name), old * kept)


@pytest.mark.parametrize(("first", "then"), [(0, 0.1), (0.1, 0), (0.1, 0.2)])
def test_a_resumed_run_takes_a_new_decay_and_keeps_its_moments(first, then, tmp_path):
    old = rp.PPO(hidden_sizes=[4], weight_decay=first)
    fit(old, 8).save_checkpoint(tmp_path / "a.ckpt")
    loaded = rp.load(tmp_path / "a.ckpt", weight_decay=then)
    for ours, theirs in zip(old.parameters(), loaded.parameters(), strict=True):
        assert torch.equal(*(x.current_optimizers()[0].state[p]["exp_avg"] for x, p in [(old, ours), (loaded, theirs)]))
    trainer = fit(rp.PPO(hidden_sizes=[4], weight_decay=then, critic_lr=[[0, 1e-3], [16, 0]]), 16, tmp_path / "a.ckpt")
    for group in trainer.optimizers[0].param_groups:
        assert group["weight_decay"] == (then if all(p.dim() == 2 for p in group["params"]) else 0)
        assert group["lr"] == pytest.approx(5e-4 if "critic" in group["name"] else 3e-4)


@pytest.mark.parametrize("cls", [rp.SAC, rp.TD3])
def test_action_bounds_bound_an_unbounded_space(cls):
    seen = []

    def env():
        space = gym.spaces.Box(-np.inf, np.inf, (1,))
        return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda a: seen.append(a[0]) or a, space)

    with pytest.raises(rp.ConfigError, match="Set action_bounds"):
        toys.fit(cls(), env)
    toys.fit(cls(action_bounds=[3, 7], hidden_sizes=[4]), env).save_checkpoint("a.ckpt")
    assert 3 <= min(seen) < 4 < 6 < max(seen) <= 7
    assert rp.load("a.ckpt").action_space == gym.spaces.Box(3, 7, (1,))
    assert len(rp.evaluate(rp.load("a.ckpt"), env, episodes=1).returns) == 1
    with pytest.raises(rp.ConfigError, match="action space is"):
        rp.load("a.ckpt", action_bounds=5)


@pytest.mark.parametrize("bounds", [0, -1, [1, 1], [1, 2, 3], "1", [2, 3]])
def test_bad_action_bounds_are_refused(bounds):
    with pytest.raises(rp.ConfigError, match="action_bounds"):
        rp.SAC(action_bounds=bounds, **SPACES)
