from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlpolicy as rp
from rlpolicy.errors import ConfigError, DataError
from tests.data.buffers import Listening
from tests.data.goals import Line
from tests.envs.resuming import MEMORY, assert_same_bits, run
from tests.games import Nim
from tests.simulators import IsaacLab2, Walk
from tests.toys import Counter, Masked, fit

pytest.importorskip("pyarrow")


def recorded(env, episodes=3):
    rp.record("random", env, "demos", episodes=episodes, seed=0)
    return "demos"


def minibatches(env, policy=None, iterations=1, **data):
    policy, batches = policy or Listening(gamma=0.5, hidden_sizes=[4]), []
    policy.listen = lambda batch: batches.append(batch.map(torch.clone))
    fit(policy, env, iterations, **data)
    return batches


@pytest.mark.parametrize("prioritized", [False, True])
def test_they_fill_their_share_of_every_minibatch_with_their_own_n_step_returns(prioritized):
    demos = recorded(partial(Counter, reward=8.0))
    options = {"n_step": 2, "warmup_steps": 0, "prioritized": prioritized, "minibatch_size": 40}
    batches = minibatches(Counter, demonstrations=demos, demonstration_share=0.25, **options)
    assert len(batches) == 8
    for batch in batches:
        assert batch["valid"].all()
        assert (batch["rewards"] >= 8).tolist() == [False] * 30 + [True] * 10
        times = batch["obs"][30:, 0].long()
        assert torch.equal(batch["rewards"][30:], torch.tensor([12.0, 12, 8])[times])
        assert torch.equal(batch["discounts"][30:], torch.tensor([0.25, 0, 0])[times])
    assert {time for batch in batches for time in batch["obs"][30:, 0].tolist()} == {0, 1, 2}


def test_priorities_come_from_the_played_rows_alone():
    policy = Listening(hidden_sizes=[4])
    minibatches(Counter, policy, demonstrations=recorded(partial(Counter, reward=8.0)), prioritized=True)
    assert policy.trainer.datamodule.buffers[""].priorities.largest == pytest.approx(1, abs=1e-5)


def test_they_keep_their_share_of_the_importance_weights():
    options = {"prioritized": True, "priority_beta": 1, "demonstration_share": 0.25}
    batches = minibatches(partial(Counter, reward=0.01), demonstrations=recorded(Counter), **options)
    assert batches[-1]["weights"][:9].mean() < 0.9
    for batch in batches:
        assert (batch["weights"][9:].sum() / batch["weights"].sum()).item() == pytest.approx(0.25)


def test_the_normalisers_know_what_only_the_demonstrations_reach():
    policy = rp.DQN()
    fit(policy, partial(Counter, length=1), demonstrations=recorded(partial(Counter, length=5)))
    assert policy.encoder(torch.tensor([[2.0], [4.0]])).unique().numel() == 2


def test_a_table_is_read_with_options_and_actions_come_in_the_policys_units(tmp_path, capsys):
    (tmp_path / "log.csv").write_text(
        "eps_id,x,y,z,push,pay,done\n" + "".join(f"{n // 2},1,0,0,1.5,7,{n % 2}\n" for n in range(20))
    )
    demos = {"path": "log.csv", "schema": {"obs": ["x", "y", "z"], "actions": "push", "rewards": "pay"}}
    with pytest.raises(DataError, match=r"(?s)schema.*beside their path"):
        fit(rp.TD3(), "Pendulum-v1", demonstrations="log.csv")
    data = fit(rp.TD3(hidden_sizes=[4]), "Pendulum-v1", demonstrations=demos | {"dones": "truncated"}).datamodule
    batch = data._samplers[""].minibatch(0)
    assert (batch["actions"][6:] == 0.75).all()
    assert (batch["rewards"][6:] == 7).all()
    assert not batch["terminateds"].any()
    said = capsys.readouterr().out
    assert "read in the environment's units" in said
    assert "10 episodes are cut off" in said


class Doubling(Listening):
    def postprocess_rollout(self, rollout):
        return rp.Batch(super().postprocess_rollout(rollout), rewards=2 * rollout["rewards"])


def test_the_policys_postprocessing_reaches_them_once():
    policy = Doubling(hidden_sizes=[4])
    batches = minibatches(Counter, policy, 2, demonstrations=recorded(partial(Counter, reward=8.0)))
    assert batches[-1]["rewards"].tolist() == [2] * 6 + [16] * 6
    assert policy.encoder.normalizer.moments.count == policy.counters.env_steps + 9


def test_sequences_start_from_the_memorys_own_states():
    policy, demos = Listening(memory="gru", memory_size=3, max_seq_len=2), recorded(partial(Counter, reward=8.0))
    batch = minibatches(Counter, policy, demonstrations=demos, minibatch_size=80, burn_in=1)[0]
    assert (batch["rewards"][0] == 8).tolist() == [False] * 20 + [True] * 20
    second = batch["obs"][0, 20:, 0] == 1
    after_first = policy.features(torch.zeros(1, 1), state_in=torch.zeros(1, 3))[1]
    torch.testing.assert_close(batch["state_in"][0, 20:][second], after_first.expand(int(second.sum()), 3))
    assert after_first.any()


def test_a_tensor_simulator_with_unbounded_actions_takes_them_too():
    rp.record(lambda obs: np.float32([0.5]), partial(Walk, 0), "demos", episodes=2, seed=0)
    data = fit(
        rp.TD3(hidden_sizes=[4], action_bounds=(-2, 2)), IsaacLab2, demonstrations="demos", num_envs=None
    ).datamodule
    assert (data._samplers[""].minibatch(0)["actions"][6:] == 0.25).all()


def test_agents_learn_from_their_own():
    policy = rp.MultiAgent({agent: rp.DQN(hidden_sizes=[4]) for agent in Nim().possible_agents})
    samplers = fit(policy, Nim, demonstrations=recorded(Nim, 5)).datamodule._samplers
    episodes = rp.read_episodes("demos")
    for agent, sampler in samplers.items():
        own = sum(len(episode) for episode in episodes if episode.agent_id == agent)
        assert len(sampler._demonstrations.table.steps) == own
        assert sampler.minibatch(0)["invalid_action_mask"].shape[0] == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "env", "data"),
    [
        (lambda: rp.TD3(hidden_sizes=[8]), partial(Line, is_continuous=True, offset=1e9), {"hindsight": 0.5}),
        (lambda: rp.DQN(hidden_sizes=[8], **MEMORY), partial(Masked, "obs"), {"prioritized": True, "burn_in": 1}),
    ],
)
def test_resuming_changes_no_bit(make, env, data):
    case = make, env, data | {"demonstrations": recorded(env)}
    assert_same_bits(run(case), run(case, "3.ckpt"))


def weaker_pendulum():
    return gym.wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=5), np.float32(-1), np.float32(1))


@pytest.mark.parametrize(
    ("source", "env", "message"),
    [
        (Counter, "CartPole-v1", r"Their observations are Box.*\(1,\).* but the environment's are Box"),
        (weaker_pendulum, "Pendulum-v1", r"Their actions are Box\(-1.0.* but the environment's are Box\(-2.0"),
        (Nim, "CartPole-v1", "The demonstrations cannot be used"),
    ],
)
def test_other_spaces_are_refused_before_any_step(source, env, message):
    policy = rp.SAC() if env == "Pendulum-v1" else rp.DQN()
    with pytest.raises(DataError, match=message):
        fit(policy, env, demonstrations=recorded(source))
    assert policy.counters.timestep == 0


def test_a_reward_wrapper_is_refused():
    with pytest.raises(ConfigError, match="not those of the demonstrations"):
        fit(rp.DQN(), Counter, demonstrations=recorded(Counter), wrappers=[{"ClipReward": {"max_reward": 0.5}}])


def test_files_that_declare_no_spaces_are_judged_by_their_values_and_need_the_masks():
    width = Masked().observation_space.shape[0]
    steps = {"actions": np.zeros(2, int), "rewards": np.ones(2), "terminateds": np.array([False, True])}
    np.savez("log.npz", obs=np.zeros((2, width)), **steps)
    with pytest.raises(DataError, match="does not fit"):
        fit(rp.DQN(), "CartPole-v1", demonstrations="log.npz")
    with pytest.raises(DataError, match="have no masks"):
        fit(rp.DQN(), Masked, demonstrations="log.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"demonstrations": {"path": "demos", "done": "truncated"}}, "Did you mean 'dones'"),
        ({"demonstrations": {"dones": "truncated"}}, "needs a path"),
        ({"demonstration_share": 1}, "demonstration_share must be between"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        rp.ReplayDataModule("CartPole-v1", **options)
