import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import rlpolicy as rp
from rlpolicy.batch import for_training, select
from rlpolicy.networks.memory import Memory
from rlpolicy.policy.values import rollout_values
from tests.toys import Counter, Wanderer, collect, fit

EVERYTHING = {"memory": "lstm", "use_prev_action": True, "use_prev_reward": True, "frame_stack": 2}


@pytest.mark.parametrize(("kind", "reference"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_the_cells_equal_torchs_and_restart_at_a_reset(kind, reference):
    memory, theirs = Memory(kind, 3, 5), reference(3, 5)
    memory.input.weight, memory.hidden.weight = theirs.weight_ih_l0, theirs.weight_hh_l0
    memory.input.bias, memory.hidden.bias = theirs.bias_ih_l0, theirs.bias_hh_l0
    features, resets = torch.randn(6, 2, 3), (torch.arange(6) == 4)[:, None].expand(6, 2)
    outputs, _ = memory(features, torch.zeros(1, 2, memory.state_size), resets)
    torch.testing.assert_close(outputs, torch.cat([theirs(features[:4])[0], theirs(features[4:])[0]]))


@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_replaying_stored_sequences_gives_the_recorded_probabilities_and_values(mode):
    policy = rp.PPO(**EVERYTHING, max_seq_len=4)
    env = Wanderer if mode is None else lambda: gym.vector.SyncVectorEnv([Wanderer] * 3, autoreset_mode=mode)
    policy.set_spaces(Wanderer.observation_space, Wanderer.action_space)
    nn.init.normal_(policy.actor[-1].weight)
    rollout, _ = collect(env, 11, policy=policy, rollouts=2, num_envs=3)
    with policy.acting():
        rollout = policy.postprocess_rollout(rollout)
        batch = select(for_training(rollout, 4), torch.arange(9), torch.ones(9, dtype=torch.bool))
        distribution, values = policy.distribution_and_value(batch)
        after = policy.value(
            **{k: rollout[f"new_{k}"].flatten(0, 1) for k in ("obs", "state_in", "prev_actions", "prev_rewards")}
        )
        next_values = rollout_values(policy.value, rollout)[1]
    valid = batch["valid"]
    assert (valid.shape, valid.sum()) == ((4, 9), rollout["valid"].sum())
    torch.testing.assert_close(distribution.logp(batch["actions"])[valid], batch["action_logp"][valid])
    torch.testing.assert_close(values[valid], batch["vf_preds"][valid])
    torch.testing.assert_close(next_values[rollout["valid"]], after.view(11, 3)[rollout["valid"]])


def test_acting_step_by_step_sees_what_the_collector_saw():
    policy, state, reward = rp.PPO(**EVERYTHING), None, None
    rollout = collect(Wanderer, 30, policy=policy, num_envs=1)[0].map(lambda column: column[:, 0].numpy())
    for t in range(30):
        action = None if state is None else rollout["actions"][t - 1]
        _, state, extras = policy.compute_single_action(rollout["obs"][t, -1], state, action, reward)
        np.testing.assert_allclose(extras["action_dist_inputs"], rollout["action_dist_inputs"][t], atol=1e-6)
        ended = rollout["terminateds"][t] or rollout["truncateds"][t]
        state, reward = (None, None) if ended else (state, rollout["rewards"][t])
    assert (policy.is_recurrent(), policy.num_state_tensors()) == (True, 5)
    with pytest.raises(rp.ConfigError, match="prev_reward"):
        policy.compute_single_action([0, 0], policy.compute_single_action([1, 1])[1])


def test_frames_stack_within_an_episode():
    rollout, _ = collect(Counter, 5, policy=rp.PPO(frame_stack=3), num_envs=1)
    assert rollout["obs"].view(5, 3).tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0], [0, 0, 1]]
    assert rollout["new_obs"].view(5, 3).tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 1], [0, 1, 2]]


class Recall(Counter):
    """Shows a bit, then two blanks, and pays for repeating the bit."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = self.np_random.integers(2)
        return [1.0 + self.bit], {}

    def step(self, action):
        ended = super().step(action)[2]
        return [0.0], float(ended and action == self.bit), ended, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "learns"),
    [({"memory": "lstm"}, True), ({"memory": "gru"}, True), ({"frame_stack": 3}, True), ({}, False)],
)
def test_only_a_policy_that_remembers_can_recall(options, learns):
    policy = rp.PPO(lr=0.005, max_seq_len=6, **options)
    fit(policy, Recall, 15, num_envs=8, rollout_steps=24, epochs=4)
    assert (rp.evaluate(policy, Recall, 30).mean_return == 1) == learns


@pytest.mark.parametrize("memory", ["lstm", "gru", None])
@pytest.mark.parametrize("actions", [gym.spaces.MultiDiscrete([2, 3]), gym.spaces.Box(-1, 1, (2,))], ids=str)
def test_the_numpy_step_equals_the_torch_one_until_a_part_is_changed(memory, actions):
    spaces = {"observation_space": gym.spaces.Box(-9, 9, (3,)), "action_space": actions}
    policy = rp.PPO(memory=memory, use_prev_action=True, use_prev_reward=True, **spaces)
    step = policy.acting_backend().step
    for weight in policy.parameters():
        nn.init.normal_(weight, std=0.3)
    obs = torch.randn(5, 3)
    state = [torch.randn_like(part) for part in policy.history.initial(obs)[:-1]] + [torch.randint(2, (5, 2)).float()]
    inputs = policy.history.recall(obs, state, 100 * torch.randn(5))
    with policy.acting():
        expected = policy.acting_step(inputs)
    found = [
        None if array is None else torch.from_numpy(array) for array in step({k: v.numpy() for k, v in inputs.items()})
    ]
    torch.testing.assert_close(found, list(expected), atol=1e-4, rtol=1e-4)
    policy.features = lambda *_, **__: None
    assert policy.acting_backend().step is None
