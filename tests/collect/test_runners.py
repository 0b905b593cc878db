"""Runners, and the lag that they allow. Each process costs a third of a second, so most cases share a run."""

import io
import os
import pickle
import re
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlpolicy as rp
from rlpolicy.policy.portable import NumpyPolicy, pickle_policy, unpickle_policy
from tests.envs.observing import RolloutLog
from tests.envs.resuming import MEMORY, SMALL, assert_same_bits, run
from tests.envs.simulators import Crew, Drifter, Shop, Ticker, crew_in_turns
from tests.envs.test_worker_faults import fit_with, rows_of
from tests.toys import SILENT, data_for, fit

RUNNERS = {"vectorization": "runners", "num_workers": 1}
LAGGING = RUNNERS | {"policy_lag": 1}
BOX, CHOICE = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(3)
TWO_WAYS = [{"a": "me", "b": "old"}, {"a": "old", "b": "me"}]


def imports_of(data):
    modules = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Reader(io.BytesIO(data)).load()
    return modules


@pytest.mark.parametrize(
    ("make", "actions", "is_numpy"),
    [
        (lambda **s: rp.PPO(**MEMORY, layer_norm=True, **s), gym.spaces.Tuple([CHOICE, BOX]), True),
        (lambda **s: rp.PPO(exploration="soft_q", **s), gym.spaces.MultiDiscrete([2, 3]), True),
        (lambda **s: rp.DQN(exploration={"epsilon": 0.5, "per_env": True}, **s), CHOICE, True),
        (rp.QRDQN, CHOICE, True),
        (rp.SAC, BOX, True),
        (lambda **s: rp.SAC(exploration="random", **s), BOX, True),
        (lambda **s: rp.TD3(exploration="ornstein_uhlenbeck", **s), BOX, True),
        (lambda **s: rp.PPO(exploration="parameter_noise", **s), BOX, False),
        (lambda **s: rp.PPO(encoder=torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Dropout()), **s), BOX, False),
    ],
)
def test_the_copy_that_a_runner_gets_acts_as_the_policy_does(make, actions, is_numpy):
    policy = make(observation_space=BOX, action_space=actions)
    with policy.acting():
        data = pickle_policy(actor := policy.new_actor(True))
        copy = unpickle_policy(data)
        assert isinstance(copy, NumpyPolicy) == is_numpy
        assert any(re.search("torch|networks|numpy_backend", name) for name in imports_of(data)) != is_numpy
        actors, rng = (actor, copy.new_actor(True)), np.random.default_rng(0)
        for _ in range(3):
            obs, noise = rng.random((4, 2)), actor.noise((4,), rng)
            steps = [each.act(obs, None, None, noise) for each in actors]
            for each, step in zip(actors, steps, strict=True):
                each.score(step)
                each.observe(obs[:, 0], np.arange(4) == 0)
            np.testing.assert_equal(*steps)


CASES = {
    "recurrent, masked": (lambda: rp.APPO(**MEMORY, **SMALL), Shop, {"curriculum": {"shelves": [[0, 1], [200, 4]]}}),
    "replay": (
        lambda: rp.DQN(exploration={"per_env": True, "epsilon": 0.5, "repeat": 0.5}, **SMALL),
        lambda: Shop("method"),
        {"n_step": 2, "rollout_steps": 4, "episode_metrics": {"kpi.stock": "sum"}},
    ),
    "self-play in turns": (
        lambda: rp.MultiAgent({"me": rp.APPO(**SMALL), "old": rp.PastVersions("me", 3, 1, "pfsp")}, TWO_WAYS),
        crew_in_turns,
        {"env_kwargs": {"random": True}},
    ),
    "two blocks": (lambda: rp.PPO(**SMALL), "Pendulum-v1", {"policy_lag": 0, "num_envs": 19, "rollout_steps": 4}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_seed_gives_one_result_with_any_number_of_runners_and_after_resuming(case, capsys):
    data = LAGGING | {"num_envs": 3} | CASES[case][2]
    unbroken = run(CASES[case], data=data, max_epochs=4)
    assert_same_bits(run(CASES[case], "2.ckpt", data=data | {"num_workers": 2}, max_epochs=4), unbroken)
    assert "New episodes" not in capsys.readouterr().out


class Witness(RolloutLog):
    """Notes the weights and the runners' modules as each rollout arrives."""

    def __init__(self):
        super().__init__()
        self.policies, self.pids = [], set()

    def on_rollout_end(self, trainer, policy, rollout):
        super().on_rollout_end(trainer, policy, rollout)
        self.policies.append(pickle.loads(pickle.dumps(policy)))
        assert not any(trainer.datamodule.call("has_torch"))
        self.pids.update(trainer.datamodule.call("pid"))


@pytest.mark.slow
@pytest.mark.parametrize(("lag", "source"), [(0, "tree"), (1, "obs")])
def test_each_rollout_comes_from_the_weights_of_exactly_so_many_iterations_ago(lag, source):
    seen, options = Witness(), RUNNERS | {"policy_lag": lag, "env_kwargs": {"source": source}}
    fit(rp.APPO(lr=0.01), Shop, 4, {"callbacks": [seen], "record_dir": "steps"}, **options)
    for index, batches in enumerate(seen.batches):
        rows = rp.Batch(batches[""]).map(lambda column: column.flatten(0, 1))
        logps = [policy.action_distribution(rows).logp(rows["actions"]) for policy in seen.policies]
        matches = [torch.allclose(logp, rows["action_logp"], atol=1e-5) for logp in logps]
        assert matches == [place == max(index - lag, 0) for place in range(4)]
    assert [kl < 1e-9 for kl in seen.column("train/lag_kl")] == [True] + [not lag] * 3

    # The hooks and the recording agree with the columns, oldest first. The rollout that was under way is recorded too.
    ends = torch.cat([each[""]["terminateds"] | each[""]["truncateds"] for each in seen.batches]).nonzero()
    assert [episode["env_index"] for episode in seen.episodes] == ends[:, 1].tolist()
    recorded = rp.read_episodes("steps")
    assert sum(map(len, recorded)) == (4 + lag) * 32
    returns = [episode["rewards"].sum() for episode in recorded]
    assert all(np.isclose(returns, episode["total_reward"]).any() for episode in seen.episodes)
    for pid in seen.pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.slow
def test_a_team_has_the_columns_that_it_has_in_one_process():
    columns = []
    for options in ({}, RUNNERS):
        players = {"team": rp.MAPPO(memory="gru"), "first": lambda obs, mask: int(mask.argmax())}
        policy = rp.MultiAgent(players, [{"*": "team"}, {"*": "first"}])
        _, seen = fit_with(None, policy, Crew, options, iterations=1)
        columns.append({(name, key): x for name, batch in seen.batches[0].items() for key, x in batch.items()})
    layouts = [{key: (column.shape, column.dtype) for key, column in own.items()} for own in columns]
    assert layouts[0] == layouts[1]
    for (name, key), column in columns[0].items():
        if key in ("valid", "eps_id", "t", "arrival", "terminateds", "rewards", "agent_ids"):
            valid = columns[0][name, "valid"]
            assert torch.equal(column[valid], columns[1][name, key][valid]), key


def test_an_exception_in_a_runner_names_its_environment():
    with pytest.raises(KeyError, match="no such shelf") as caught:
        fit_with(("raise", 20), rp.PPO(), Ticker, LAGGING)
    assert caught.value.__notes__[-1] == "It was raised by environment 2."


@pytest.mark.slow
def test_an_environment_that_uses_the_global_generators_resumes_exactly():
    case = lambda: rp.PPO(**SMALL), Drifter, LAGGING
    unbroken = run(case, max_epochs=3)
    assert_same_bits(run(case, "1.ckpt", max_epochs=3), unbroken)


@pytest.mark.slow
def test_a_runner_hangs_only_if_one_step_takes_too_long():
    def dawdler():
        import time

        return Ticker(info=lambda: time.sleep(0.02) or {})

    with pytest.raises(rp.EnvError, match=r"gave no answer for 0.3 s \(worker_timeout\) in environment 2"):
        fit_with(("hang", 16), rp.PPO(), dawdler, RUNNERS | {"worker_timeout": 0.3})


@pytest.mark.slow
def test_a_runner_that_dies_is_replaced_and_plays_its_rollout_again():
    options = LAGGING | {"num_workers": 2, "worker_restarts": 1, "curriculum": {"level": 2.0}}
    with pytest.warns(UserWarning, match="Restart 1 of at most 1: the worker of environments 1 to 2 crashed"):
        _, seen = fit_with(("exit", 20), rp.PPO(), Ticker, options, record_dir="steps")
    for row, times in enumerate([range(32), [*range(16)] * 2, [*range(16)] * 2]):
        obs, _, rewards, *_ = rows_of(seen, row)
        assert obs[:, 1].tolist() == [time % 5 for time in times]
        assert (rewards == 2).all()
    assert {episode["total_reward"] for episode in seen.episodes} == {10}
    assert sum(map(len, rp.read_episodes("steps"))) == 3 * 48


@pytest.mark.slow
def test_no_false_transition_enters_a_buffer_when_a_runner_is_killed():
    class Killer(RolloutLog):
        def on_train_epoch_end(self, trainer, policy):
            if not trainer.current_epoch:
                os.kill(trainer.datamodule.envs.backend.workers[0].process.pid, signal.SIGKILL)
                trainer.save_checkpoint("a.ckpt")

    options = LAGGING | {"worker_restarts": 1, "env_kwargs": {"length": 99}}
    with pytest.warns(UserWarning, match="Restart 1"):
        data, _ = fit_with(None, rp.DQN(), Ticker, options, callbacks=[Killer()])
    buffer = data.buffers[""]
    slots, obs = buffer.draw(2000, np.random.default_rng(0)), buffer.columns["obs"]
    assert torch.equal(obs[slots + buffer.num_rings], obs[slots] + torch.tensor([0, 1]))
    assert len(obs[slots, 0].unique()) == 6


@pytest.mark.slow
def test_a_runner_that_dies_after_its_rollout_leaves_a_true_recording():
    class Killer(RolloutLog):
        def on_train_epoch_end(self, trainer, policy):
            if not trainer.current_epoch:
                os.kill(trainer.datamodule.call("pid")[0], signal.SIGKILL)
                trainer.datamodule.call("pid")  # which replaces it

    class Known(Ticker):
        pid = Shop.pid

    with pytest.warns(UserWarning, match="Restart 1"):
        fit(rp.APPO(), Known, 2, {"callbacks": [Killer()], "record_dir": "steps"}, **LAGGING, worker_restarts=1)
    recorded = rp.read_episodes("steps")
    assert sum(map(len, recorded)) == 3 * 32
    for episode in recorded:
        assert len(set(episode["obs"][:, 0].tolist())) == 1


@pytest.mark.slow
def test_a_run_that_ends_within_an_iteration_closes_its_environments():
    class Tidy(Ticker):
        def close(self):
            os.mkdir(f"closed {id(self)}")

    fit(rp.APPO(), Tidy, trainer={"max_steps": 1}, **LAGGING)
    assert sum(name.startswith("closed") for name in os.listdir()) == 2


def test_a_lag_needs_runners():
    with pytest.raises(rp.ConfigError, match="policy_lag needs runners"):
        rp.RolloutDataModule(Ticker, policy_lag=1)
    with pytest.raises(rp.ConfigError, match="policy_lag"):
        rp.RolloutDataModule(Ticker, **RUNNERS, policy_lag=2)


@pytest.mark.parametrize(("seconds", "num_envs", "is_said"), [(0.003, 2, True), (0.003, 1, False), (0, 2, False)])
def test_a_run_says_when_more_runners_would_gain(seconds, num_envs, is_said, capsys):
    def make():
        return Ticker(info=lambda: {"nap": Ticker.nap(None, seconds) if seconds else 0})

    policy = rp.PPO()
    data = data_for(policy, make, num_envs=num_envs, rollout_steps=4)
    rp.Trainer(max_epochs=3, strategy="stock", **SILENT).fit(policy, datamodule=data)
    assert capsys.readouterr().out.count("--data.vectorization runners --data.num_workers 2") == is_said
