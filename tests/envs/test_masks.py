import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete

import rlpolicy as rp
from tests.toys import Masked, collect, fit


@pytest.mark.parametrize("source", ["obs", "info", "method"])
@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_masks_are_found_and_obeyed_wherever_they_come_from(source, mode):
    def make():
        return Masked(source)

    env = make if mode is None else lambda: gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode)
    policy = rp.PPO(lr=0)
    trainer = fit(policy, env, 2, rollout_steps=40)
    assert policy.limited_by == "mask"
    assert trainer.callback_metrics["train/entropy"] == pytest.approx(np.log(2), abs=1e-3)
    assert rp.evaluate(policy, env, 4).lengths == [3] * 4


@pytest.mark.parametrize("exploration", ["random", "epsilon_greedy", "soft_q", "parameter_noise"])
def test_every_exploration_obeys_masks(exploration):
    rollout, _ = collect(Masked, 100, policy=rp.PPO(exploration=exploration), num_envs=2)
    assert rollout["action_logp"].exp().flatten().tolist() == pytest.approx([0.5] * 200, abs=0.4)


def test_each_choice_of_a_multi_discrete_action_has_its_own_mask():
    class Pair(Masked):
        action_space = MultiDiscrete([2, 3])

        def action_masks(self):
            return np.int8([0, 1]), np.int8([1, 0, 1])

        def step(self, action):
            return np.zeros(1), 0, False, False, {}

    actions = collect(lambda: Pair("method"), 50, num_envs=1)[0]["actions"]
    assert set(map(tuple, actions[:, 0].tolist())) == {(1, 0), (1, 2)}


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([[1, 1, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]], "step 3: the action mask of environment 0 allows nothing"),
        ([[1, 1]], "must be 4 zeros and ones"),
        ([[0, -1e9, 0, 0]], "must be 4 zeros and ones"),
        ([None, [1, 1, 1, 1]], r"reset\(\) does not"),
        ([[1, 1, 1, 1], None], "info has no 'action_mask'"),
    ],
)
def test_a_bad_mask_stops_the_run_with_its_cause(masks, message):
    class Scripted(Masked):
        def reset(self, **kwargs):
            return self.step(0)[::4]

        def step(self, action):
            mask = masks.pop(0)
            return np.zeros(1), 0, False, False, {} if mask is None else {"action_mask": mask}

    with pytest.raises(rp.EnvError, match=message):
        collect(Scripted, 5, num_envs=1)


def test_a_mask_for_continuous_actions_is_refused():
    class Continuous(Masked):
        action_space = Box(-1, 1, (4,))

    with pytest.raises(rp.ConfigError, match="continuous"):
        collect(Continuous, 1)


def test_a_policy_trained_with_masks_will_not_act_without_one():
    fit(rp.PPO(), Masked).save_checkpoint("a.ckpt")
    policy = rp.load("a.ckpt")
    assert policy.compute_single_action([0], action_mask=[0, 0, 1, 0])[0] == 2
    with pytest.raises(rp.ConfigError, match="trained with action masks"):
        policy.compute_single_action([0])
