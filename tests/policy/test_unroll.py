"""The targets and values of the twin-critic algorithms, against playing each row's steps one at a time."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.batch import CONTEXT, MASK
from rlpolicy.policy.unroll import Unroll
from tests.data.buffers import everything, filled
from tests.toys import Masked, collect, fit

MEMORY = {"memory": "lstm", "memory_size": 3, "max_seq_len": 3}


def scrambled(policy):
    for weight in policy.parameters():
        weight.detach().normal_(0, 0.5)
    return policy


def played(networks, buffer, slots, state):
    """The features at each slot, from one step at a time."""
    features = []
    for slot in slots:
        context = {name: buffer.read(name, slot[None]) for name in CONTEXT if name in buffer.columns}
        if state is not None:
            context["state_in"] = state * ~buffer.columns["resets"][slot]
        step, state = networks.features(buffer.read("obs", slot[None]), **context)
        features.append(step[0])
    return features


@pytest.mark.parametrize(("memory", "burn_in"), [({}, 0), (MEMORY, 0), (MEMORY, 2)])
@torch.no_grad()
def test_n_step_soft_targets_under_masks(memory, burn_in):
    policy = rp.SAC(gamma=0.5, hidden_sizes=[4], use_prev_action=True, use_prev_reward=True, **memory)
    with torch.enable_grad():
        buffer = filled(policy, Masked, num_envs=1, iteration_steps=4, warmup_steps=12, burn_in=burn_in)
    batch, critics = everything(buffer, scrambled(policy), 3, burn_in), policy.target_critics
    targets = policy.critic_targets(batch, Unroll(policy, batch), 0.3, batch["noise"]).view(policy.steps_per_row, -1)
    values = critics.unroll(batch).now().view(*targets.shape, -1)
    is_step = buffer.columns["kind"] == 1
    starts = is_step.nonzero()[:, 0]
    for time, row in batch["valid"].view_as(targets).nonzero().tolist():
        slots = buffer.shifted(starts[row], torch.arange(-burn_in, 6))
        state = buffer.read("state_in", slots[:1]) if memory else None
        actors = played(policy, buffer, slots, state)
        own = played(critics, buffer, slots, None if state is None else 0 * state)
        expected, first = 0, burn_in + time
        for k, t in enumerate(range(first, first + 3)):
            expected += 0.5**k * buffer.columns["rewards"][slots[t]]
            if buffer.columns["terminateds"][slots[t]]:
                break
            logits = policy.actor(actors[t + 1]).masked_fill(~buffer.columns[MASK][slots[t + 1]], -torch.inf)
            choice = torch.distributions.Categorical(logits=logits)
            expected += 0.5 ** (k + 1) * 0.3 * choice.entropy()
            if k == 2 or not is_step[slots[t + 1]]:
                expected += 0.5 ** (k + 1) * choice.probs @ torch.minimum(*(head(own[t + 1]) for head in critics.heads))
                break
        torch.testing.assert_close((targets[time, row], values[time, row]), (expected, own[first]))


@torch.no_grad()
def test_a_lone_batch_runs_through_the_critics_memory_and_must_be_in_order():
    policy = rp.TD3(hidden_sizes=[4], use_prev_action=True, **MEMORY | {"max_seq_len": 4})
    rollout = collect("Pendulum-v1", 7, policy=policy, num_envs=1, env_kwargs={"max_episode_steps": 3})[0]
    steps = rollout.map(lambda column: column[:, 0])
    batch = policy.as_minibatch(steps)
    # A truncated step has no target where the next episode follows it in a sequence.
    assert batch["valid"].T.flatten().tolist() == [True, True, False, True, True, False, True, False]
    expected = policy.features(steps["new_obs"], state_in=steps["new_state_in"], prev_actions=steps["new_prev_actions"])
    kept = [0, 1, 3, 4, 6]
    torch.testing.assert_close(Unroll(policy, batch).next().transpose(0, 1).flatten(0, 1)[kept], expected[0][kept])
    with pytest.raises(rp.ConfigError, match="in the order in which they were played"):
        policy.as_minibatch(steps.map(lambda column: column.flip(0)))


class Recall(gym.Env):
    """Shows a sign, then nothing twice, and then pays for an action of half that sign."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.time = self.np_random.choice([-1, 1]), 0
        return np.float32([self.sign, 0]), {}

    def step(self, action):
        self.time += 1
        reward = -((action[0] - self.sign / 2) ** 2) * (self.time == 3)
        return np.float32([0, self.time == 2]), reward, self.time == 3, False, {}


@pytest.mark.slow
def test_td3_remembers_a_sign():
    policy = rp.TD3(lr=0.01, hidden_sizes=[16], memory="gru", memory_size=8, max_seq_len=3, exploration={"std": 0.5})
    fit(policy, Recall, 20, minibatch_size=96, warmup_steps=300)
    assert rp.evaluate(policy, Recall, 10).mean_return > -0.1  # without memory, -0.25 is the best
