"""Environments that raise, crash or hang, and runs that are killed."""

import itertools
import os
import signal
import subprocess
import sys
import time
import traceback
from multiprocessing import Pipe
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlpolicy as rp
from rlpolicy.data.buffer import STEP
from rlpolicy.envs import worker_process
from tests.envs.observing import WORKERS, RolloutLog
from tests.envs.simulators import Crew, Ticker, arm, crew_in_turns
from tests.toys import ROOT, SILENT, data_for


def fit_with(fault, policy, env, data_options, iterations=2, **trainer):
    """Environment 2 of three gets the fault. With two workers it shares one with environment 1."""
    data, seen = data_for(policy, env, num_envs=3, **data_options), RolloutLog()
    data.envs.apply(arm, [None, None, fault])
    options = SILENT | {"max_epochs": iterations, "strategy": "stock", "callbacks": [seen]} | trainer
    rp.Trainer(**options).fit(policy, datamodule=data)
    return data, seen


@pytest.mark.parametrize("env", [Ticker, Crew])
@pytest.mark.parametrize("how", [{}, WORKERS | {"worker_restarts": 1}], ids=["in-process", "workers"])
def test_an_exception_shows_its_traceback_and_its_index(env, how):
    with pytest.raises(KeyError, match="no such shelf") as caught:
        fit_with(("raise", 4), rp.PPO(), env, how)
    text = "".join(traceback.format_exception(caught.value))
    assert "self.count_step()" in text
    assert text.endswith("It was raised by environment 2.\n")


def test_an_exception_that_pickle_cannot_rebuild_keeps_its_text():
    with pytest.raises(RuntimeError, match="Picky: 1 and 2") as caught:
        fit_with(("picky", 1), rp.PPO(), Ticker, WORKERS)
    assert "self.count_step()" in str(caught.value.__cause__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "what"),
    [("segfault", r"crashed \(signal 11"), ("exit", r"crashed \(exit status 3"), ("hang", "gave no answer for 2 s")],
)
def test_a_lost_worker_stops_the_run(how, what, capfd):
    with pytest.raises(rp.EnvError, match=rf"At step 4: the worker of environments 1 to 2 {what}.* in environment 2;"):
        fit_with((how, 4), rp.PPO(), Ticker, WORKERS | {"worker_timeout": 2})
    assert ("in count_step" in capfd.readouterr().err) == (how != "exit")
    assert how != "hang" or time.time() - Path("hanging").stat().st_mtime < 6


RESTARTS = WORKERS | {"worker_restarts": 1, "curriculum": {"level": 2.0}, "episode_metrics": {"paid": "sum"}}


def rows_of(seen, row):
    """One agent row's valid transitions, across the rollouts."""
    names = ("obs", "new_obs", "rewards", "terminateds", "truncateds")
    batches = [each[""] for each in seen.batches]
    return [torch.cat([batch[name][:, row][batch["valid"][:, row]] for batch in batches]) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "env", "at"), [(rp.PPO, Ticker, 9), (rp.PPO, Ticker, 11), (rp.MAPPO, Crew, 9), (rp.PPO, crew_in_turns, 4)]
)
def test_a_restart_truncates_the_broken_episodes(make, env, at):
    with pytest.warns(UserWarning, match="Restart 1 of at most 1: the worker of environments 1 to 2 crashed"):
        _, seen = fit_with(("exit", at), make(), env, RESTARTS, record_dir="steps")
    agents, played = 1 if env is Ticker else 2, at - 1
    for row in range(3 * agents):
        obs, new_obs, rewards, terminateds, truncateds = rows_of(seen, row)
        times = np.arange(len(obs))
        is_hit = row >= agents
        expected = np.where(is_hit & (times >= played), times - played, times) % 5
        assert obs[:, 1].tolist() == expected.tolist()
        assert torch.equal(new_obs, obs + torch.tensor([0, 1]))
        assert (rewards == 2).all()  # the curriculum is in force in the new worker too
        assert terminateds.tolist() == (expected == 4).tolist()
        assert truncateds.nonzero().flatten().tolist() == ([played - 1] if is_hit and played % 5 else [])
        assert len(set(obs[expected == 0, 0].tolist())) == (expected == 0).sum()  # no episode is played again
    assert {episode["total_reward"] for episode in seen.episodes} == {10 * agents}
    assert set(seen.column("episode/paid")) == {10 if env is not crew_in_turns else 20}
    recorded = rp.read_episodes("steps")
    assert not any(episode.truncated for episode in recorded)  # an estimate would take it for a whole episode
    assert sum(len(episode) == played % 5 for episode in recorded) >= 2 * agents * bool(played % 5)
    for episode in (episode for episode in recorded if episode.terminated or len(episode) == played % 5):
        assert episode["rewards"].tolist() == [2] * len(episode)
        assert episode.final_obs.tolist() == [episode["obs"][0, 0], len(episode)]


@pytest.mark.slow
@pytest.mark.parametrize("env", [Ticker, Crew])
@pytest.mark.parametrize("at", [3, 9])
def test_no_false_transition_enters_a_buffer(env, at):
    with pytest.warns(UserWarning, match="Restart 1"):
        data, _ = fit_with(("exit", at), rp.DQN(), env, RESTARTS | {"warmup_steps": 24})
    buffer = data.buffers[""]
    slots, obs = (buffer.columns["kind"] == STEP).nonzero().flatten(), buffer.columns["obs"]
    assert len(slots) > 60
    assert torch.equal(obs[slots + buffer.num_rings], obs[slots] + torch.tensor([0, 1]))
    assert (buffer.columns["rewards"][slots] == 2).all()
    assert torch.equal(buffer.columns["resets"][slots], obs[slots, 1] == 0)


class Killer(RolloutLog):
    def on_train_epoch_end(self, trainer, policy):
        os.kill(trainer.datamodule.envs.backend.workers[0].process.pid, signal.SIGKILL)


def test_restarts_are_bounded_and_an_idle_worker_is_replaced_too():
    killer, options = Killer(), RESTARTS | {"worker_restarts": 2}
    with pytest.warns(UserWarning, match="Restart 2 of"), pytest.raises(rp.EnvError, match="restarts=2 is used up"):
        fit_with(None, rp.PPO(), Ticker, options, iterations=9, callbacks=[killer])
    obs, new_obs, *_ = rows_of(killer, 0)
    assert obs[:, 1].tolist() == [step % 5 for steps in (16, 15, 15) for step in range(steps)]
    assert torch.equal(new_obs, obs + torch.tensor([0, 1]))


def test_a_checkpoint_knows_of_a_restart():
    """Just after one, the episodes cannot be saved. From the next step on they can."""

    class Saver(Killer):
        def on_train_epoch_end(self, trainer, policy):
            if not trainer.current_epoch:
                super().on_train_epoch_end(trainer, policy)
            saved = trainer.datamodule.state_dict()["progress"]["ranks"][0]["episodes"]
            self.rows.append([each.get("problem") for each in saved.get("environments", [saved])])

    with pytest.warns(UserWarning, match="Restart 1"):
        fit_with(None, rp.PPO(), Ticker, RESTARTS, callbacks=[saver := Saver()])
    assert saver.rows == [["a worker had just been replaced"], [None] * 3]


@pytest.mark.parametrize(("worked", "lingers"), [(0.0001, False), (0.004, True)])
def test_a_worker_stays_awake_only_after_long_work_and_not_for_long(worked, lingers, monkeypatch):
    yields, clock = [], itertools.count(step=0.0003)
    ours, theirs = Pipe()
    with ours, theirs:
        monkeypatch.setattr(worker_process, "time", SimpleNamespace(monotonic=lambda: next(clock)))
        monkeypatch.setattr(os, "sched_yield", lambda: yields.append(True))
        worker_process.linger(ours, worked)
    assert len(yields) == (6 if lingers else 0)  # 1.8 ms of the 2


def test_a_worker_that_stops_within_an_answer_counts_as_hung():
    data = rp.RolloutDataModule(Ticker, 1, worker_timeout=0.5, **WORKERS)
    [worker] = data.envs.backend.workers
    worker.send(worker_process.pickle_order(("call", "apply", {0: (lambda env: bytes(2**24),)})))
    assert worker.connection.poll(60)
    os.kill(worker.process.pid, signal.SIGSTOP)
    assert "gave no answer for 0.5 s" in str(worker.receive(0.5))
    assert worker.process.returncode == -signal.SIGKILL


def test_an_idle_worker_sleeps():
    data = rp.RolloutDataModule(Ticker, 2, **WORKERS)
    before = data.envs.apply(lambda env: time.process_time(), None)
    time.sleep(0.5)
    after = data.envs.apply(lambda env: time.process_time(), None)
    assert max(after[0] - before[0], after[1] - before[1]) < 0.05


def test_workers_ignore_the_signals_that_stop_a_run():
    data = rp.RolloutDataModule(Ticker, 2, **WORKERS)
    for worker in data.envs.backend.workers:
        for number in (signal.SIGINT, signal.SIGTERM):
            os.kill(worker.process.pid, number)
    assert data.call("nap", 0.1) == [0.1, 0.1]


def test_an_answer_that_an_interrupt_left_unread_is_not_taken_for_the_next():
    data = rp.RolloutDataModule(Ticker, 2, **WORKERS)
    run = os.getpid()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            data.envs.apply(lambda env, interrupts: (interrupts and os.kill(run, 2), env.nap(0.3)), [False, True])
    finally:
        signal.signal(signal.SIGINT, before)
    assert data.get_attr("length") == [5, 5]


@pytest.mark.parametrize("is_sent", [False, True], ids=["before the write", "after the write"])
def test_an_interrupt_while_an_order_is_being_sent_does_not_cost_the_worker(monkeypatch, is_sent):
    envs = rp.RolloutDataModule(Ticker, 1, **WORKERS).envs
    [worker] = envs.backend.workers

    def interrupted(message):
        monkeypatch.undo()
        if is_sent:
            worker.connection.send_bytes(message)
        raise KeyboardInterrupt

    monkeypatch.setattr(worker.connection, "send_bytes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        envs.apply(lambda env: ["stale"])
    assert envs.get_attr("length") == [5]


@pytest.mark.parametrize("read", [0, 4, 1000, None], ids=["none", "its length", "part", "all"])
def test_the_rest_of_an_answer_that_was_being_read_is_skipped(read):
    envs = rp.RolloutDataModule(Ticker, 1, **WORKERS).envs
    [worker] = envs.backend.workers
    worker.send(worker_process.pickle_order(("echo", bytes(2**20))))
    assert worker.connection.poll(60)
    if read is None:
        worker.connection.recv_bytes()
    else:
        os.read(worker.connection.fileno(), read)
    assert envs.get_attr("length") == [5]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_nothing_outlives_a_run_that_is_killed():
    """One worker is idle, one hangs while it holds the GIL, and each has started a process."""
    program = """
import os, subprocess
from rlpolicy.envs.factory import EnvFactory
from rlpolicy.envs.group import EnvGroup
from rlpolicy.envs.workers import WorkerBackend, WorkerOptions
from tests.envs.simulators import Ticker, fail
envs = EnvGroup(WorkerBackend(EnvFactory(Ticker, None, None), 2, WorkerOptions(2)))
print(*envs.apply(lambda env: f"{os.getpid()} {subprocess.Popen(['sleep', '99']).pid}", None), flush=True)
envs.apply(lambda env, how: how and fail(how), [None, "hang"])
"""
    environ = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, env=environ) as run:
        pids = run.stdout.readline().decode().split()
        wait_for(Path("hanging").exists)
        assert list(map(is_running, pids)) == [True] * 4
        shared = [line for line in Path(f"/proc/{run.pid}/maps").read_text().splitlines() if " rw-s " in line]
        run.kill()
    wait_for(lambda: not any(map(is_running, pids)))
    assert [line.endswith("(deleted)") for line in shared] == [True] * 2  # the memory has no name to leave behind
