import numpy as np
import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from tests.games import Squad, Timetable, gather
from tests.toys import fit


class Secret(Squad):
    """Only the global state tells what a step will pay: the cue times the agent's number."""

    state_space = spaces.Discrete(4)

    def state(self):
        return self.cue

    def show(self, won):
        return dict.fromkeys(self.agents, 0), super().show(won)[1]

    def step(self, actions):
        rewards = {agent: self.cue * index for index, agent in enumerate(self.agents)}
        observations, _, *rest = super().step(actions)
        return observations, rewards, *rest


@pytest.mark.slow
def test_the_critic_learns_each_agents_value_from_the_global_state():
    policy = rp.MAPPO(lr=[[0, 0.01], ["100%", 0]], critic_hidden_sizes=[32])
    fit(policy, Secret, 30, epochs=8, env_kwargs={"length": 1})
    state, ids = torch.arange(4).repeat(3), torch.arange(3).repeat_interleave(4)
    values = policy.central_value({"state": state, "obs": torch.zeros_like(state), "agent_ids": ids})
    assert values.tolist() == pytest.approx((state * ids).tolist(), abs=0.15)


def test_a_truncation_bootstraps_from_the_final_state():
    policy = rp.MAPPO(gamma=0.5, lambda_=0)
    policy.central_value = lambda batch: batch["state"][:, 0] * 1000 + batch["agent_ids"] * 0.5
    [rollout], _ = gather(Timetable, 4, policy, with_state=True)
    with policy.acting():
        targets = policy.postprocess_rollout(rollout[""])["value_targets"]
    assert targets.T.tolist() == [[501, 1010, 1600, 501], [501.25, 1010.25, 1600.25, 501.25]]


@pytest.mark.slow
def test_learns_continuous_actions_and_tells_agents_apart():
    policy = rp.MAPPO(lr=0.01, log_std_init=-0.7)
    fit(policy, Squad, 20, num_envs=8, epochs=4, env_kwargs={"continuous": True, "choices": 3})
    assert [np.rint(policy.compute_single_action(cue, explore=False, agent="agent_0")[0]) for cue in range(3)] == [
        0,
        1,
        2,
    ]
    inputs = policy.compute_agent_actions({"agent_0": 1, "agent_2": 1})[2]
    assert (inputs["agent_0"]["action_dist_inputs"] != inputs["agent_2"]["action_dist_inputs"]).any()
    with pytest.raises(rp.ConfigError, match=r"Pass agent=.*agent_0, agent_1, agent_2"):
        policy.compute_single_action(0)
    with pytest.raises(rp.ConfigError, match=r"built for the agents agent_0, agent_1, agent_2, not for agent_3"):
        fit(policy, Squad, env_kwargs={"continuous": True, "choices": 3, "agents": 4})
