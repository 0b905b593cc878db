import math

import gymnasium as gym
import pytest
import torch

import rlpolicy as rp
from rlpolicy.batch import for_training, select
from rlpolicy.functional.returns import lambda_returns, vtrace
from tests.games import Nim
from tests.toys import Wanderer, assert_same_state, collect, fit


def flags(*true):
    return torch.tensor([t in true for t in range(3)])


# With γ = 0.5, the one-step errors r + γ·V' − V are 1, 0.5 and 1. The ratios 2, 0.5 and 0.25 are capped at 1.
REWARDS, VALUES, NEXT_VALUES = torch.tensor([[1.0, 2, 3], [2, 4, 5], [4, 5, 6]])
RATIOS = torch.tensor([2, 0.5, 0.25])


@pytest.mark.parametrize(
    ("terminated", "truncated", "options", "corrections", "advantages"),
    [
        # 0.25·1;  0.5·0.5 + 0.5·0.5·0.25;  1·1 + 0.5·1·0.3125
        ((), (), {}, [1.15625, 0.3125, 0.25], [1.15625, 0.625, 1]),
        # The middle error is 2 − 4 = −2, and nothing comes back across the end.
        ((1,), (), {}, [0.5, -1, 0.25], [0.5, -2, 1]),
        ((), (1,), {}, [1.125, 0.25, 0.25], [1.125, 0.5, 1]),
        # 0.25;  0.25 + 0.25·0.5·0.25;  1 + 0.25·0.28125
        ((), (), {"lambda_": 0.5}, [1.0703125, 0.28125, 0.25], [1.0703125, 0.5625, 1]),
        # 0.25;  0.25 + 0.5·0.25·0.25;  1.5·1 + 0.5·0.25·0.28125
        ((), (), {"rho_clip": 1.5, "c_clip": 0.25}, [1.53515625, 0.28125, 0.25], [1.140625, 0.625, 1]),
    ],
)
def test_vtrace_matches_the_sums_on_paper(terminated, truncated, options, corrections, advantages):
    ends, options = (flags(*terminated), flags(*truncated)), {"gamma": 0.5, "lambda_": 1.0} | options
    targets, found = vtrace(REWARDS, VALUES, NEXT_VALUES, RATIOS, *ends, **options)
    assert (targets - VALUES).tolist() == corrections
    assert found.tolist() == advantages


def test_with_no_lag_vtrace_gives_the_lambda_returns():
    rewards, values = torch.randn(40, 3).double(), torch.randn(41, 3).double()
    ends = torch.rand(2, 40, 3) < 0.1
    next_values = torch.where(ends.any(0), torch.randn(40, 3), values[1:])
    targets, advantages = vtrace(rewards, values[:-1], next_values, torch.ones_like(rewards), *ends, 0.9, 0.8)
    torch.testing.assert_close(targets, lambda_returns(rewards, next_values, *ends, 0.9, 0.8))
    torch.testing.assert_close(advantages, targets - values[:-1])


def test_appo_weighs_stale_steps_and_clips_around_its_own_policy():
    spaces = {"observation_space": gym.spaces.Box(0, 9, (1,)), "action_space": gym.spaces.Discrete(2)}
    policy = rp.APPO(0.5, 1.0, importance_clip=1.5, normalize_advantages=False, normalize_rewards=False, **spaces)
    torch.nn.init.zeros_(policy.actor[-1].weight)  # each action has a probability of one half
    policy.value = lambda obs: obs[:, 0]
    columns = {"obs": VALUES[:, None], "new_obs": NEXT_VALUES[:, None], "rewards": REWARDS, "valid": ~flags()}
    columns |= {"actions": torch.tensor([0, 1, 0]), "action_logp": (0.5 / RATIOS).log()}
    rollout = rp.Batch(columns, terminateds=flags(), truncateds=flags()).map(lambda column: column.unsqueeze(1))
    with policy.acting():
        batch = policy.postprocess_rollout(rollout).map(lambda column: column[:, 0])
    assert batch["value_targets"].tolist() == pytest.approx([3.15625, 4.3125, 5.25])
    output = policy.training_step(batch, 0)
    assert output["policy_loss"].item() == pytest.approx(-(1.5 * 1.15625 + 0.5 * 0.625 + 0.25 * 1) / 3)
    assert output["clip_fraction"] == 0
    assert policy.statistics.take_means()["lag_kl"] == pytest.approx((2.75 - 3 - math.log(0.25)) / 3)


def test_the_clipped_ratio_starts_at_one_though_older_weights_made_the_recorded_memory():
    policy = rp.APPO(memory="lstm", memory_size=4, max_seq_len=4, use_prev_action=True)
    rollout, _ = collect("CartPole-v1", 30, policy=policy, rollouts=2, num_envs=2)
    with policy.acting():
        for weight in policy.parameters():
            weight += 0.3 * torch.randn_like(weight)
        sequences = for_training(policy.postprocess_rollout(rollout), 4)
        batch = select(sequences, torch.arange(len(sequences["valid"])))
        distribution, values = policy.distribution_and_value(batch)
    valid = batch["valid"]
    torch.testing.assert_close(distribution.logp(batch["actions"])[valid], batch["old_logp"][valid])
    torch.testing.assert_close(values[valid], batch["vf_preds"][valid])


def test_a_subclass_may_compute_its_own_advantages():
    class Myopic(rp.APPO):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            return batch | dict.fromkeys(("advantages", "value_targets", "vf_preds"), batch["rewards"])

    rollout, _ = collect("CartPole-v1", 4, policy=(policy := Myopic()), num_envs=2)
    rollout["action_logp"] += math.log(2)
    with policy.acting():
        torch.testing.assert_close(policy.postprocess_rollout(rollout)["importance"], torch.full((4, 2), 0.5))


@pytest.mark.parametrize(("memory", "env"), [(None, Wanderer), ("gru", Wanderer), ("gru", Nim)])
def test_with_no_lag_appo_is_ppo(memory, env):
    policies = []
    for algorithm in (rp.PPO, rp.APPO):
        torch.manual_seed(0)
        policies.append(algorithm(memory=memory, memory_size=4))
        fit(policies[-1], env, 2)
    assert_same_state(*policies, 1e-5)
