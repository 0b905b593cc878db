import gymnasium as gym
import numpy as np
import pytest
import torch

import rlpolicy as rp

SPACES = {"observation_space": gym.spaces.Box(-1, 1, (3,)), "action_space": gym.spaces.Discrete(2)}


class Doubled(rp.PPO):
    def __init__(self, factor=2.0, **options):
        super().__init__(**options)
        self.factor = factor

    def forward(self, obs, **context):
        return self.factor * super().forward(obs, **context)


def episode(policy, steps, seed=0):
    rng = np.random.default_rng(seed)
    obs = rng.uniform(-1, 1, (steps + 1, 3)).astype(np.float32)
    columns = {"obs": obs[:-1], "new_obs": obs[1:], "actions": rng.integers(2, size=steps), "rewards": np.ones(steps)}
    ends = {"terminateds": np.arange(steps) == steps - 1, "truncateds": np.zeros(steps, bool)}
    return policy.postprocess_trajectory(columns | ends)


def test_a_policy_of_ones_own_loop_learns_on_as_if_it_had_not_been_saved():
    policy = rp.DQN(hidden_sizes=[4], **SPACES)
    policy.learn_on_batch(batch := episode(policy, 5))
    policy.save("new/policy.ckpt")
    loaded = rp.load("new/policy.ckpt")
    for own in (policy, loaded):
        own.learn_on_batch(batch)
    assert loaded.counters.updates == 2
    torch.testing.assert_close(loaded.state_dict(), policy.state_dict(), rtol=0, atol=0)


def test_a_saved_policy_knows_its_environment_but_is_no_run():
    def fit(policy, steps, **options):
        data = rp.RolloutDataModule("CartPole-v1", num_envs=1, rollout_steps=16, epochs=1)
        rp.Trainer(steps, strategy="stock", barebones=True).fit(policy, data, **options)

    fit(policy := rp.PPO(), 16)
    policy.save("policy.ckpt")
    assert torch.load("policy.ckpt")["rlpolicy"]["data"]["init_args"]["env"] == "CartPole-v1"
    assert rp.load("policy.ckpt").counters == policy.counters
    with pytest.raises(rp.CheckpointError, match="give it as init_from"):
        fit(rp.PPO(), 32, ckpt_path="policy.ckpt")


def test_a_policy_without_networks_is_not_saved():
    with pytest.raises(rp.ConfigError, match="spaces"):
        rp.PPO().save("policy.ckpt")


def test_several_policies_are_saved_together():
    policy = rp.MultiAgent({"a": rp.PPO(**SPACES), "b": "random"})
    policy.save("policy.ckpt")
    torch.testing.assert_close(rp.Policy.load_from_checkpoint("policy.ckpt").state_dict(), policy.state_dict())


@pytest.mark.parametrize("cls", [rp.Policy, rp.PPO, Doubled])
def test_load_from_checkpoint_builds_the_saved_subclass(cls):
    Doubled(3.0, **SPACES).save("policy.ckpt")
    loaded = cls.load_from_checkpoint("policy.ckpt", map_location=lambda storage, _: storage)
    assert (type(loaded), loaded.factor) == (Doubled, 3.0)


def test_batches_are_joined_row_by_row():
    def batch(*rows):
        return rp.Batch(obs={"x": torch.tensor([rows])}, valid=torch.tensor([rows]) > 1)

    joined = rp.Batch.concat([batch(1, 2), batch(3)], dim=1)
    assert (joined["obs"]["x"].tolist(), joined["valid"].tolist()) == ([[1, 2, 3]], [[False, True, True]])
    assert rp.Batch.concat(map(batch, (1, 2)))["obs"]["x"].tolist() == [[1], [2]]
    for batches, message in (
        ([], "one or more"),
        ([dict(batch(1))], "postprocess_trajectory"),
        ([batch(1), rp.Batch(batch(1), extra=torch.ones(1))], "Only some of the batches have extra"),
        ([batch(1), batch(1, 2)], "obs cannot be joined along axis 0"),
    ):
        with pytest.raises(rp.ConfigError, match=message):
            rp.Batch.concat(batches)


def test_joined_episodes_are_learned_from_together():
    policy = rp.DQN(hidden_sizes=[4], **SPACES)
    batch = rp.Batch.concat([episode(policy, 3), episode(policy, 4, seed=1)])
    assert policy.learn_on_batch(batch)["num_agent_steps_trained"] == 7
