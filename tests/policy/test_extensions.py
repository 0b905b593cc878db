"""A user's encoder, trajectory hook and mistakes."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from torch import nn

import rlpolicy as rp
from rlpolicy.cli.main import main
from tests.toys import Counter, assert_same_state, fit

NET = """
from torch import nn
class Tower(nn.Sequential):
    def __init__(self, observation_space, width):
        super().__init__(nn.Linear(observation_space.shape[0], width), nn.LazyLinear(7))
"""


@pytest.mark.slow
def test_an_encoder_from_yaml_trains_and_is_imported_again_only_when_named(capsys):
    Path("own_net.py").write_text(NET)
    Path("a.yaml").write_text(
        "env: CartPole-v1\ntotal_steps: 9\nmodel.encoder: {class_path: own_net.Tower, init_args: {width: 5}}"
    )
    assert main(["fit", "-c", "a.yaml", "--model.exploration", "soft_q", "--model.exploration.temperature", "2"]) == 0
    policy = rp.load("runs/version_0")
    assert (policy.encoder[0].out_features, policy.actor[0].in_features, policy.exploration.temperature.value) == (
        5,
        7,
        2,
    )
    del sys.modules["own_net"]
    assert main(["test", "--ckpt_path", "runs/version_0"]) == 1
    assert main(["fit", "--ckpt_path", "runs/version_0", "--total_steps", "2000"]) == 2
    assert "own_net" not in sys.modules
    assert main(["test", "--ckpt_path", "runs/version_0", "--model.encoder", "own_net.Tower"]) == 0
    assert main(["fit", "--ckpt_path", "runs/version_0", "-c", "a.yaml", "--total_steps", "2000"]) == 0


def test_an_encoder_that_is_already_built_must_be_passed_again():
    policy = rp.PPO(encoder=nn.Linear(1, 3))
    fit(policy, Counter).save_checkpoint("a.ckpt")
    assert_same_state(rp.load("a.ckpt", encoder=nn.Linear(1, 3)), policy)
    with pytest.raises(rp.ConfigError, match=r"encoder failed on a batch.*float32\[2, 1\]"):
        fit(rp.PPO(encoder=nn.Linear(2, 3)), Counter)


@pytest.mark.parametrize("late", [False, True])
def test_a_parameter_made_in_a_forward_pass_is_named(late):
    class Grows(nn.Module):
        def forward(self, obs):
            if torch.is_grad_enabled() or not late:
                self.gain = nn.Parameter(torch.ones(1))
            return obs

    with pytest.raises(rp.ConfigError, match="gain was created in a forward pass"):
        fit(rp.PPO(encoder=Grows), Counter)


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_trajectory_hook_sees_each_episodes_piece_and_its_rewards_count(calls_super):
    pieces = []

    class Shaped(rp.PPO):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            pieces.append((batch["obs"].flatten().tolist(), episode.is_done, torch.is_grad_enabled()))
            batch["rewards"] *= 2
            return super().postprocess_trajectory(batch) if calls_super else batch

    trainer = fit(
        Shaped(gamma=0.5, lambda_=1), lambda: gym.vector.SyncVectorEnv([Counter]), num_envs=1, rollout_steps=6
    )
    assert pieces == [([0, 1, 2], True, False), ([0, 1], False, False)]
    assert trainer.train_dataloader.iteration.samplers[""].storage["value_targets"][:3].tolist() == [3.5, 3, 2]
    assert trainer.callback_metrics["episode/return_mean"] == 3


def test_the_timeline_is_a_bounded_chrome_trace(monkeypatch):
    monkeypatch.setenv("RLPOLICY_TIMELINE_DIR", "trace")
    monkeypatch.setattr("rlpolicy.timeline.MAX_SPANS", 50)
    fit(rp.PPO(), Counter, 3)
    events = json.loads(next(Path("trace").iterdir()).read_text())["traceEvents"]
    assert len(events) == 50
    assert {event["name"] for event in events} == {"act: PPO", "step environments", "postprocess", "load", "learn"}
    assert all(event["dur"] >= 0 for event in events)
