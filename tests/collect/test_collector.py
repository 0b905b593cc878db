import pytest
import torch

import rlpolicy as rp
from rlpolicy.collect.collector import ActorGroup, ActorMapping, Collector, CollectorOptions
from rlpolicy.collect.multi_agent import MultiAgentCollector
from rlpolicy.collect.single_agent import SingleAgentCollector
from rlpolicy.envs.snapshot import NotRestored
from tests.games import Timetable
from tests.toys import Wanderer


def collector_for(policy, env, num_envs=2, seed=0, kind=None):
    data = rp.RolloutDataModule(env, num_envs)
    policy.take_spaces_of(data)
    data.envs.start_snapshots()
    if env is Timetable:
        actors = ActorMapping.of(policy.map_agents(data.envs.agent_spaces), num_envs, explore=True)
        return MultiAgentCollector(data.envs, actors, CollectorOptions(seed))
    actors = ActorMapping([ActorGroup("", policy.new_actor(explore=True))])
    return (kind or SingleAgentCollector)(data.envs, actors, CollectorOptions(seed))


@pytest.mark.parametrize(("env", "agents"), [(Wanderer, []), (Timetable, ["a", "b"])])
def test_playing_in_pieces_gives_the_rollout_of_collecting_at_once(env, agents):
    policy = rp.PPO()
    at_once, in_pieces = collector_for(policy, env), collector_for(policy, env)
    with policy.acting():
        expected = at_once.collect(5)
        in_pieces.play(2, capacity=5)
        assert "while a rollout" in in_pieces.state_dict()["problem"]
        in_pieces.play(3, capacity=5)
        rollout = in_pieces.take()
    assert (type(rollout), rollout.agents, rollout.env_steps) == (rp.Rollout, {"": agents}, 10)
    assert rollout.stats == expected.stats
    torch.testing.assert_close(rollout.batch, expected.batch, rtol=0, atol=0)


@pytest.mark.parametrize("env", [Wanderer, Timetable])
def test_a_new_collector_goes_on_from_a_state_dict(env):
    policy = rp.PPO(memory="gru", use_prev_reward=True)
    first, second = collector_for(policy, env), collector_for(policy, env, seed=1)
    with policy.acting():
        first.collect(4)
        state = first.state_dict()
        assert second.load_state_dict(state) is None
        expected, rollout = first.collect(6), second.collect(6)
    assert rollout.stats == expected.stats
    torch.testing.assert_close(rollout.batch, expected.batch, rtol=0, atol=0)
    with pytest.raises(NotRestored, match="number of environments"):
        collector_for(policy, env, num_envs=3).load_state_dict(state)


def test_a_collector_that_does_not_save_its_episodes_says_so():
    class Forgetful(Collector):
        def play(self, steps, capacity, timeline=None): ...

        def take(self): ...

    assert collector_for(rp.PPO(), Wanderer, kind=Forgetful).state_dict() == {
        "problem": "Forgetful does not save its episodes"
    }
