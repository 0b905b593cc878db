"""What would not fit in memory is refused before it is allocated, with its cause."""

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import rlpolicy as rp
from rlpolicy import memory_limit
from rlpolicy.policy.sizing import network_need
from tests.toys import SILENT

SMALL, TWO = Box(-1, 1, (4,)), Discrete(2)


@pytest.fixture
def gigabyte(monkeypatch):
    monkeypatch.setattr(memory_limit, "_machine", lambda: memory_limit.Limit(1e9, "this machine has"))


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": "1000"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_a_containers_limit_counts(line, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": f"1:cpu:/\n{line}\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory_limit, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory_limit, "_OWN_GROUPS", tmp_path / "own")
    assert memory_limit.memory_limit() == (1000, "this container or job may use")


def test_ranks_share_the_memory(gigabyte):
    needs = [memory_limit.Need(int(1e8), "Small", ""), memory_limit.Need(int(3e8), "Large", "Lower it.")]
    memory_limit.refuse_past_memory(needs, ranks=2)
    with pytest.raises(rp.ConfigError, match=r"^Large needs 0.3 GB of memory, and the run 1.2 GB on its 3 ranks"):
        memory_limit.refuse_past_memory(needs, ranks=3)


def test_each_rank_has_its_own_address_space(monkeypatch):
    monkeypatch.setattr(memory_limit.resource, "getrlimit", lambda _: (10**9, 10**9))
    memory_limit.refuse_past_memory([memory_limit.Need(int(6e8), "It", "")], ranks=2)
    with pytest.raises(rp.ConfigError, match=r"It needs 1\.2 GB of memory, but ulimit -v allows 1\.0 GB"):
        memory_limit.refuse_past_memory([memory_limit.Need(int(6e8), "It", "", spare=int(6e8))])


def test_a_policy_that_is_too_large_to_train_still_loads(monkeypatch):
    monkeypatch.setattr("rlpolicy.networks.layers._WEIGHTS_BEFORE_COUNTING", 40)
    rp.PPO(observation_space=SMALL, action_space=TWO).save("a.ckpt")  # 37 kB of weights
    monkeypatch.setattr(memory_limit, "memory_limit", lambda: memory_limit.Limit(1e5, "this container has"))
    assert TWO.contains(rp.load("a.ckpt").compute_single_action(SMALL.low)[0])
    with pytest.raises(rp.ConfigError, match="Training networks of"):
        rp.PPO(observation_space=SMALL, action_space=TWO)


def test_only_hidden_layers_have_a_limit_of_their_own(monkeypatch):
    monkeypatch.setattr("rlpolicy.networks.layers.MAX_LAYER_WEIGHTS", 100)
    monkeypatch.setattr("rlpolicy.networks.layers._WEIGHTS_BEFORE_COUNTING", 40)
    rp.PPO(hidden_sizes=[8], observation_space=SMALL, action_space=Discrete(50))
    with pytest.raises(rp.ConfigError, match="A layer of 4 by 30 is past the limit"):
        rp.PPO(hidden_sizes=[30], observation_space=SMALL, action_space=TWO)


def test_a_weight_counts_four_times_and_a_target_once():
    policy = rp.DQN(hidden_sizes=[3], dueling=False, observation_space=SMALL, action_space=TWO)
    assert network_need(policy).size == (4 * 3 + 3 + 3 * 2 + 2) * 4 * (4 + 1)


@pytest.mark.parametrize(
    ("cls", "options", "observed", "acted", "message"),
    [
        (rp.PPO, {"hidden_sizes": [4000] * 3}, SMALL, TWO, "64,068,003 weights needs 1.0 GB.*smaller hidden_sizes"),
        (rp.SAC, {"critic_hidden_sizes": [6000] * 2}, SMALL, SMALL, "needs 1.4 GB.*smaller critic_hidden_sizes"),
        (rp.PPO, {"memory": "lstm", "memory_size": 8000}, SMALL, TWO, "Lower memory_size"),
        (rp.PPO, {}, Dict(id=Discrete(10**6)), TWO, r"Discrete\(1000000\)\) gives 1,000,000 features"),
        (rp.PPO, {}, Discrete(2**31), TWO, "2,147,483,648 values, past the limit"),
        (rp.DQN, {}, SMALL, Discrete(2**31), "action space Discrete.* needs 2,147,483,648 outputs"),
        (rp.PPO, {}, SMALL, MultiDiscrete([2**31, 2]), "action space has 2 choices"),
        (rp.PPO, {}, Box(0, 255, (600, 600, 3), "uint8"), TWO, "observation space Box.* gives 322,624 features"),
    ],
)
def test_networks_that_do_not_fit_are_refused_with_their_cause(cls, options, observed, acted, message, gigabyte):
    with pytest.raises(rp.ConfigError, match=message):
        cls(observation_space=observed, action_space=acted, **options)


@pytest.mark.parametrize("cls", [rp.PPO, rp.SAC, rp.DQN])
def test_networks_that_were_counted_first_get_the_same_weights(cls, monkeypatch):
    states = []
    for weights in (10**9, 40):
        monkeypatch.setattr("rlpolicy.networks.layers._WEIGHTS_BEFORE_COUNTING", weights)
        torch.manual_seed(0)
        policy = cls(hidden_sizes=[8, 8], observation_space=SMALL, action_space=SMALL if cls is rp.SAC else TWO)
        states.append(policy.state_dict())
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*states, rtol=0, atol=0)


def environment(observed, acted):
    class Unplayed(gym.Env):
        observation_space, action_space = observed, acted

    return Unplayed


@pytest.mark.parametrize(
    ("observed", "acted", "options", "message"),
    [
        (SMALL, Discrete(10_000), {}, r"8 × 2,048 = 16,384 steps needs 2.0 GB.*action space Discrete\(10000\)"),
        (Box(0, 1, (10_000,)), TWO, {}, r"needs 2.0 GB.*Each observation of Box.* takes 40 kB"),
        (SMALL, TWO, {"epochs": 10_000}, "needs 2.8 GB.*Lower epochs"),
    ],
)
def test_a_rollout_that_does_not_fit_is_refused_with_its_cause(observed, acted, options, message, gigabyte):
    data = rp.RolloutDataModule(environment(observed, acted), rollout_steps=2048, **options)
    with pytest.raises(rp.ConfigError, match=message):
        rp.Trainer(10, **SILENT).fit(rp.PPO(hidden_sizes=[2]), datamodule=data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"1,000,000 steps needs 4.0 GB.*Lower buffer_size"),
        ({"buffer_size": 100, "minibatch_size": 2**20}, "A minibatch of 1,048,576 steps needs .*Lower minibatch_size"),
    ],
)
def test_a_buffer_or_a_minibatch_that_does_not_fit_is_refused(options, message, gigabyte):
    data = rp.ReplayDataModule(environment(Box(0, 1, (1000,)), TWO), **options)
    with pytest.raises(rp.ConfigError, match=message):
        rp.Trainer(10, **SILENT).fit(rp.DQN(), datamodule=data)


def test_a_container_counts_only_what_the_run_can_fill(monkeypatch):
    monkeypatch.setattr(memory_limit, "memory_limit", lambda: memory_limit.Limit(1e8, "this container has"))

    def fit(steps):
        data = rp.ReplayDataModule("CartPole-v1", buffer_size=10**7)
        rp.Trainer(steps, strategy="stock", **SILENT).fit(rp.DQN(), datamodule=data)

    fit(10)
    with pytest.raises(rp.ConfigError, match=r"10,000,000 steps needs 0\.2 GB.*this container has 0\.1 GB"):
        fit(5 * 10**6)
