"""Workers give what the same environments give in-process, bit for bit."""

import atexit
import multiprocessing
import pickle
import threading
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import rlpolicy as rp
from rlpolicy.envs.worker_process import pickle_answer
from rlpolicy.envs.workers import WorkerOptions
from tests.envs import resuming
from tests.envs.observing import WORKERS, RolloutLog
from tests.envs.simulators import Crew, Drifter, Shop, Ticker, crew_in_turns
from tests.toys import assert_same_state, collect, fit, python

STACKED = {"env_kwargs": {"max_episode_steps": 7}, "wrappers": [{"FrameStackObservation": {"stack_size": 3}}]}
HALVED = [lambda env: gym.wrappers.TransformReward(env, lambda reward: reward / 2)]


def run(make, env, trainer=None, **data):
    L.seed_everything(0, verbose=False)
    policy, seen = make(), RolloutLog()
    fit(policy, env, 2, {"callbacks": [seen]} | (trainer or {}), num_envs=3, **data)
    return policy, seen


def shop(source, **more):
    schedule = {"shelves": [[0, 3], ["50%", 2]]}  # it changes action_masks() between two steps
    return Shop, {"env_kwargs": {"source": source}, "curriculum": schedule} | more


def crew(env, **options):
    more = {"curriculum": {"level": [[0, 1.0], ["50%", 2.0]]}, "episode_metrics": {"paid": "sum"}}
    return env, {"env_kwargs": {"random": True} | options} | more


CASES = {
    "info mask, metrics, reward wrapper": (rp.PPO, *shop("info", episode_metrics=["kpi.stock"], wrappers=HALVED)),
    "observed mask, memory": (lambda: rp.PPO(memory="lstm"), *shop("obs")),
    "trees": (rp.PPO, *shop("tree")),
    "replay, mask method": (rp.DQN, *shop("method")),
    "replay, stacked frames": (rp.DQN, "CartPole-v1", STACKED),
    "parallel, state": (rp.MAPPO, *crew(Crew)),
    "parallel, no state": (rp.COMA, *crew(Crew, has_state=False)),
    "turns, replay": (rp.DQN, *crew(crew_in_turns)),
}


@pytest.mark.slow
@pytest.mark.parametrize(("make", "env", "data"), CASES.values(), ids=list(CASES))
def test_a_run_has_the_same_bits(make, env, data):
    (here, seen_here), (there, seen_there) = run(make, env, **data), run(make, env, **data, **WORKERS)
    assert_same_state(here, there)
    torch.testing.assert_close(seen_here.batches, seen_there.batches, rtol=0, atol=0)
    assert len(seen_here.episodes) > 5
    np.testing.assert_equal(seen_here.episodes, seen_there.episodes)
    logs = [{k: v for k, v in s.rows[-1].items() if k.startswith("episode/")} for s in (seen_here, seen_there)]
    assert logs[0] == logs[1] != {}


@pytest.mark.parametrize(("env", "data"), [shop("info", wrappers=HALVED), crew(Crew)], ids=["one", "several"])
def test_a_recording_is_the_same(env, data):
    for folder, how in (("here", {}), ("there", WORKERS)):
        run(rp.PPO, env, {"record_dir": folder}, **data, **how)
    tables = pytest.importorskip("pyarrow.parquet")
    here, there = (tables.read_table(sorted(Path(name).rglob("*.parquet"))[0]) for name in ("here", "there"))
    assert here.num_rows >= 96
    assert here.drop_columns("eps_id").equals(there.drop_columns("eps_id"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "env", "data"),
    [(rp.DQN, Shop, {"env_kwargs": {"source": "method"}}), (rp.PPO, Drifter, {}), (rp.MAPPO, Crew, {})],
)
def test_a_resumed_run_has_the_same_bits(make, env, data):
    case = make, env, data | WORKERS
    resuming.assert_same_bits(resuming.run(case), resuming.run(case, "3.ckpt"))


def test_large_observations_arrive_whole():
    def camera():
        space = gym.spaces.Box(0, 1, (300_000,))
        return gym.wrappers.TransformObservation(Ticker(), lambda obs: np.repeat(obs, 150_000), space)

    here, there = (
        collect(camera, 6, policy=policy, num_envs=3, **how)[0]
        for policy in [rp.PPO(hidden_sizes=[2])]
        for how in ({}, WORKERS)
    )
    torch.testing.assert_close(dict(here), dict(there), rtol=0, atol=0)


def test_settings_reach_every_worker_and_no_worker_imports_torch():
    data = rp.RolloutDataModule("tests.envs.simulators:Shop", 5, wrappers=["OrderEnforcing"], **WORKERS)
    data.set_attr("shelves", 1)
    assert data.get_attr("shelves") == [1] * 5
    assert data.call("has_torch") == [False] * 5
    first, *_, last = pids = data.call("pid")
    assert pids == [first] * 2 + [last] * 3
    assert first != last
    with pytest.raises(rp.ConfigError, match="Did you mean 'shelves'"):
        data.set_attr("shelvs", 1)
    with pytest.raises(rp.ConfigError, match="cannot leave a worker"):
        data.call("lock")
    with pytest.raises(rp.ConfigError, match="cannot be sent to a worker"):
        data.set_attr("shelves", threading.Lock())
    assert data.envs.apply(lambda env, more: env.unwrapped.shelves + more, range(5)) == [1, 2, 3, 4, 5]
    data.teardown("fit")
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_of_the_run_gets_workers_of_its_own():
    data = rp.RolloutDataModule(Shop, 2, **WORKERS)
    data.set_attr("shelves", 1)
    pids = data.call("pid")

    def rank():
        assert not set(data.call("pid")) & set(pids)
        assert data.get_attr("shelves") == [1, 1]
        data.teardown("fit")

    child = multiprocessing.get_context("fork").Process(target=rank)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert data.call("pid") == pids


def test_environments_are_closed_and_their_exit_handlers_run():
    def leave_traces(env):
        env.close = Path("closed").touch
        atexit.register(Path("exited").touch)

    data = rp.RolloutDataModule(Ticker, 1, **WORKERS)
    data.envs.apply(leave_traces)
    data.teardown("fit")
    assert sorted(path.name for path in Path().iterdir()) == ["closed", "exited"]


def test_notes_go_to_and_from_workers():
    envs = rp.RolloutDataModule(Crew, 3, env_kwargs={"has_state": False}, **WORKERS).envs
    envs.find_state()
    envs.start_snapshots()
    for index in range(3):
        envs.reset(index, seed=index)
    notes = [{"gone": {"a"}, "view": {"a": index, "b": -index}} for index in range(3)]
    envs.load_state_dict(envs.state_dict() | {"notes": notes})
    for index in range(3):
        envs.reset(index)
    assert [{"gone": note["gone"], "view": note["view"]} for note in envs.state_dict()["notes"]] == notes
    assert envs.state(2) == (2, -2)


def test_what_pickle_refuses_in_an_info_comes_as_text():
    _, seen = run(rp.PPO, lambda: Ticker(info=lambda: {"lock": threading.Lock()}), **WORKERS)
    assert seen.episodes[0]["info"]["paid"] == 1
    assert "_thread.lock" in seen.episodes[0]["info"]["lock"]


@given(hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0)), st.booleans())
def test_arrays_and_numbers_keep_their_type_and_their_bits(array, is_transposed):
    array = array.T if is_transposed else array
    for value in (array, *array.flat):
        back = pickle.loads(pickle_answer(value))
        assert (type(back), back.shape) == (type(value), value.shape)
        assert np.asarray(back, value.dtype).tobytes() == value.tobytes() or np.isnan(value)
        assert back.dtype.str[1:] == value.dtype.str[1:]
    assert pickle.loads(pickle_answer(array)).flags.writeable


def test_global_random_streams_repeat_but_differ_between_workers():
    draws = []
    for _ in range(2):
        L.seed_everything(3, verbose=False)
        draws.append(rp.RolloutDataModule(Ticker, 2, **WORKERS).call("draw"))
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]


def test_a_script_needs_no_main_guard():
    Path("my_env.py").write_text("from tests.envs.simulators import Ticker\nclass Mine(Ticker):\n    level = 7.0\n")
    Path("script.py").write_text("""
import enum, gymnasium as gym
from rlpolicy.envs.opening import open_envs, EnvFactory
from tests.envs.simulators import Ticker

print("once")
Mood = enum.Enum("Mood", "CALM")
class Local(Ticker):
    level = Mood.CALM
gym.register("Local-v0", Local)

for env in ("my_env.py:Mine", Local, "Local-v0", lambda: gym.make("Local-v0")):
    [level] = open_envs(EnvFactory(env, None, None), 1, 1, "workers", lambda space: space).get_attr("level")
    print(level is Mood.CALM or level)
""")
    done = python("script.py")
    assert done.stdout.split() == ["once", "7.0", "True", "True", "True"], done.stderr


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Ticker(), WORKERS, "Workers build their own"),
        (lambda: gym.make_vec("CartPole-v1", 2), WORKERS, "workers need ordinary ones"),
        (Ticker, WORKERS | {"env_kwargs": {"lenght": 2}}, "Did you mean 'length'"),
        (Ticker, WORKERS | {"wrappers": ["NormalizeObservation"]}, "keeps statistics"),
        (Ticker, WORKERS | {"env_kwargs": {"info": threading.Lock()}}, "cannot be sent to a worker"),
        (Ticker, WORKERS | {"num_workers": 0}, "num_workers must be between"),
        (Ticker, WORKERS | {"worker_timeout": 0}, "worker_timeout must be above 0"),
        (Ticker, {"worker_restarts": 1}, "need vectorization 'workers'"),
    ],
)
def test_what_cannot_work_is_refused(env, options, message):
    with pytest.raises(rp.ConfigError, match=message):
        _ = rp.RolloutDataModule(env, 1, **options).envs


@pytest.mark.parametrize(
    ("cores", "ranks", "envs", "sizes"),
    [(2, 1, 8, [4, 4]), (2, 2, 8, [8]), (2, 4, 1, [1]), (6, 1, 8, [2] * 4), (64, 4, 3, [1] * 3), (2, 1, 5, [2, 3])],
)
def test_the_default_number_of_workers(monkeypatch, cores, ranks, envs, sizes):
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr("rlpolicy.envs.workers._CPU_QUOTA", Path("absent"))
    assert list(map(len, WorkerOptions(ranks=ranks).shares(envs))) == sizes
