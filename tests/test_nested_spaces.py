import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rlpolicy as rp
from rlpolicy.spaces.choose import narrowed
from tests.toys import Strict, collect, fit

LEAVES = st.sampled_from(
    [
        lambda: Discrete(3, start=-1),
        lambda: Box(-1, 3, (2,), np.float64),
        lambda: Box(0, 5, (), np.int32),
        lambda: Box(0, 255, (3, 3, 1), np.uint8),
        lambda: MultiBinary([2, 2]),
        lambda: MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-1, 0]]),
        lambda: MultiDiscrete([2, 3]),
    ]
).map(lambda make: make())


def nest(inner):
    return st.lists(inner, min_size=1, max_size=3).map(Tuple) | st.dictionaries(
        st.sampled_from("zab"), inner, min_size=1
    ).map(Dict)


ACTIONS = st.recursive(LEAVES, nest, max_leaves=4)
SEQUENCES = st.tuples(st.recursive(LEAVES, nest, max_leaves=2), st.booleans()).map(lambda x: Sequence(x[0], stack=x[1]))
OBSERVATIONS = st.recursive(LEAVES | SEQUENCES, nest, max_leaves=4)
OPTIONS = st.sampled_from([{}, {"memory": "gru", "use_prev_action": True}, {"frame_stack": 2}])


@pytest.mark.slow
@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(OBSERVATIONS, ACTIONS, OPTIONS)
def test_any_nesting_trains_acts_saves_and_loads(observation_space, action_space, options):
    policy = rp.PPO(hidden_sizes=[8], **options)
    fit(policy, lambda: Strict(observation_space, action_space), rollout_steps=4, max_entities=40).save_checkpoint(
        "a.ckpt"
    )
    obs, loaded = observation_space.sample(), rp.load("a.ckpt")
    assert loaded.compute_single_action(obs)[0] in action_space
    np.testing.assert_equal(*(each.compute_single_action(obs, explore=False) for each in (loaded, policy)))
    assert len(rp.evaluate(loaded, lambda: Strict(observation_space, action_space), 1).returns) == 1


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_a_vector_environment_gives_the_nested_transitions_of_plain_ones(mode):
    def make():
        space = Dict(b=Tuple([Discrete(3, start=4), Box(0, 1, (2,))]), a=Sequence(Box(0, 1, (1,))))
        return Strict(space, Dict(x=Box(0, 1, (1,)), y=Discrete(2)))

    plain, _ = collect(make, 20, num_envs=1, max_entities=40)
    rollout, _ = collect(lambda: gym.vector.SyncVectorEnv([make], autoreset_mode=mode), 20, max_entities=40)
    real = rollout["valid"][:, 0]
    for name in ("obs", "new_obs"):
        torch.testing.assert_close(rollout.map(lambda x: x[real])[name], plain.map(lambda x: x[: real.sum()])[name])


def test_keys_match_by_name_whatever_their_order():
    space = Dict([("b", Box(0, 9, (1,))), ("a", Box(0, 9, (1,)))])
    policy = rp.PPO(observation_space=space, action_space=Discrete(2))
    policy.set_spaces(Dict([("a", space["a"]), ("b", space["b"])]), Discrete(2))
    orders = [{"a": [1], "b": [2]}, {"b": [2], "a": [1], "more": "text"}, {"a": [2], "b": [1]}]
    first, second, other = policy.compute_actions(orders)[2]["vf_preds"]
    assert first == pytest.approx(second)
    assert first != pytest.approx(other)


def test_neither_padding_nor_order_changes_what_entities_mean():
    short, long = (
        rp.PPO(observation_space=narrowed(Sequence(Box(0, 9, (2,))), None, n), action_space=Discrete(2)) for n in (2, 9)
    )
    long.set_weights(short.get_weights())
    value = short.compute_single_action(([1, 2], [3, 4]))[2]["vf_preds"]
    assert long.compute_single_action(([3, 4], [1, 2]))[2]["vf_preds"] == pytest.approx(value, abs=1e-6)
    assert np.isfinite(long.compute_single_action(())[2]["vf_preds"])
    with pytest.raises(rp.EnvError, match="3 entities"):
        short.compute_single_action([[1, 2]] * 3)


def test_an_unsupported_part_is_named_and_can_be_left_out():
    def make():
        return Strict(Dict(inner=Dict(mission=Text(5), x=Discrete(2)), y=Discrete(2)), Discrete(2))

    with pytest.raises(rp.ConfigError, match=r"obs\.inner\.mission.*observation_keys"):
        fit(rp.PPO(), make)
    policy = rp.PPO()
    fit(policy, make, observation_keys=["inner.x"])
    assert policy.observation_space == Dict(inner=Dict(x=Discrete(2)))
    assert rp.evaluate(policy, make).mean_return >= 1
    with pytest.raises(rp.ConfigError, match="max_entities"):
        fit(rp.PPO(), lambda: Strict(Sequence(Discrete(2)), Discrete(2)))
