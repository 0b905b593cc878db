import os
import signal
import sys
import threading
import time
from pathlib import Path

import lightning as L
import pytest
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.utilities.exceptions import SIGTERMException

import rlpolicy as rp
from rlpolicy.cli.main import main
from tests.toys import SILENT, Counter, fit, python

SAVING = {"enable_checkpointing": True}


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Signalling(Counter):
    """Its 70th step, which is in the third rollout of 32, gets the signals."""

    def __init__(self, numbers=(), pause=0.0):
        super().__init__()
        self.numbers, self.pause, self.steps = numbers, pause, 0

    def step(self, action):
        self.steps += 1
        for number in self.numbers if self.steps == 70 else ():
            signal.raise_signal(number)
            time.sleep(self.pause)
        return super().step(action)


def signalled(*numbers, pause=0.0, iterations=9, **options):
    kwargs = {"numbers": [int(number) for number in numbers], "pause": pause}
    return fit(rp.PPO(), Signalling, iterations, SAVING | options, num_envs=1, rollout_steps=32, env_kwargs=kwargs)


def saved():
    counters = rp.load("runs/version_0").counters
    return counters.env_steps, counters.updates


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 1), (signal.SIGTERM, 143)])
def test_a_signal_ends_the_command_after_a_whole_iteration_with_no_last_evaluation(number, status, capsys):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    data = f"--env {__name__}:Signalling --data.env_kwargs.numbers [{number}] --data.num_envs 1 --data.rollout_steps 32"
    trainer = "--trainer.eval_every_steps 1000 --trainer.accelerator cpu --total_steps 999"
    with pytest.raises(SystemExit) as stop:
        main(f"fit {data} --data.epochs 2 {trainer}".split())
    printed = capsys.readouterr()
    assert (stop.value.code, saved()) == (status, (96, 6))
    assert os.listdir("runs/version_0/checkpoints") == ["last.ckpt"]
    assert printed.err.count("Stopping at the end of this iteration") == 1
    assert "Resume it: rlpolicy fit --ckpt_path" in printed.out
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers


@pytest.mark.parametrize(("pause", "expected"), [(0.15, (32, 2)), (0.0, (96, 6))])
def test_a_second_ctrl_c_leaves_at_once_but_an_echo_of_the_first_does_not(pause, expected):
    with pytest.raises(SystemExit, match="1"):
        signalled(signal.SIGINT, signal.SIGINT, pause=pause)
    assert saved() == expected
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_a_notebook_gets_a_keyboard_interrupt_and_can_go_on(monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    policy, trainer = rp.PPO(), rp.Trainer(160, min_epochs=5, **SILENT)
    data = rp.RolloutDataModule(Signalling, 1, 32, env_kwargs={"numbers": [2]})
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(policy, data)
    assert (policy.counters.env_steps, trainer.interrupted) == (96, True)
    trainer.fit(policy, data)
    assert (policy.counters.env_steps, trainer.current_epoch, trainer.interrupted) == (160, 5, False)


def test_a_programs_own_handlers_still_run():
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append("int"))
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append("term"))
    try:
        with pytest.raises(SIGTERMException):
            signalled(signal.SIGINT, signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (seen, saved()) == (["int", "term"], (96, 6))


def test_a_programs_own_ctrl_c_handler_is_back_after_it_has_raised():
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    with pytest.raises(SystemExit):
        signalled(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is interrupt


def test_an_error_that_the_signal_causes_is_still_a_stop(capsys):
    def fail(trainer, *_):
        if trainer.stop_on_signal.received:
            raise BrokenPipeError("the simulator is gone")

    with pytest.raises(SIGTERMException):
        signalled(signal.SIGTERM, callbacks=[LambdaCallback(on_train_batch_end=fail)])
    assert saved() == (32, 2)
    assert "the simulator is gone" in capsys.readouterr().err


def test_fit_works_outside_the_main_thread():
    thread = threading.Thread(target=signalled, kwargs={"iterations": 2})
    thread.start()
    thread.join()
    assert saved() == (64, 4)


def test_a_plain_trainer_keeps_lightnings_handler():
    seen = []
    watch = LambdaCallback(on_train_start=lambda *_: seen.append(signal.getsignal(signal.SIGTERM)))
    L.Trainer(max_epochs=1, callbacks=[watch], **SILENT).fit(rp.PPO(), rp.RolloutDataModule(Counter, 1, 8))
    assert isinstance(seen[0], signal_connector._HandlersCompose)


@pytest.mark.slow
def test_slurms_requeue_signal_saves_between_iterations_and_asks_once(monkeypatch):
    calls = []
    monkeypatch.setattr(signal_connector, "call", lambda command: calls.append((command, saved())) or 0)
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="1", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
    signalled(signal.SIGUSR1, iterations=5, plugins=[SLURMEnvironment()])
    assert calls == [(["scontrol", "requeue", "7"], (96, 6))]
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
    other = rp.PPO(gamma=0.5)  # Lightning's own file of the first job is not this one's "last"
    assert Path("runs/hpc_ckpt_1.ckpt").exists()
    rp.Trainer(8, **SILENT).fit(other, rp.RolloutDataModule(Counter, 1, 8), ckpt_path="last")
    assert other.counters.env_steps == 8


TWO_RANKS = """
import os, signal, sys, lightning as L, rlpolicy as rp

class Send(L.Callback):
    def on_train_batch_end(self, trainer, policy, *_):
        open(f"rank{trainer.global_rank}.pid", "w").write(str(os.getpid()))
        if trainer.current_epoch == 2 and trainer.global_rank == 1:
            os.kill(os.getppid() if sys.argv[1] == "ddp_fork" else os.getpid(), signal.SIGTERM)

trainer = rp.Trainer(10**6, strategy=sys.argv[1], devices=2, accelerator="cpu", callbacks=[Send()])
trainer.fit(rp.PPO(), rp.RolloutDataModule("CartPole-v1", 2, 16, epochs=2), ckpt_path="last")
print("trained")
"""


@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
@pytest.mark.slow
def test_a_signal_to_one_process_stops_all_ranks(strategy):
    Path("train.py").write_text(TWO_RANKS)
    result = python("train.py", strategy)
    assert (result.returncode, "trained" in result.stdout) == (143, False), result.stderr
    assert result.stderr.count("Stopping") == 1
    steps, updates = saved()
    assert steps == 32 * updates
    assert steps == 192 or (strategy == "ddp_fork" and steps > 192)  # passing the signal on takes a moment
    for rank in (0, 1):
        with pytest.raises(ProcessLookupError):
            os.kill(int(Path(f"rank{rank}.pid").read_text()), 0)


def test_a_signal_in_the_last_iteration_keeps_the_final_evaluation_and_a_resubmitted_job_finds_it():
    def submit():
        L.seed_everything(0)
        evaluation = {"eval_every_steps": 1000, "eval_episodes": 1, "eval_env_kwargs": {"numbers": []}}
        trainer = rp.Trainer(96, **SILENT | SAVING, **evaluation)
        data = rp.RolloutDataModule(Signalling, 1, 32, env_kwargs={"numbers": [int(signal.SIGTERM)]})
        trainer.fit(rp.PPO(), datamodule=data, ckpt_path="last")
        return trainer

    with pytest.raises(SIGTERMException):
        submit()
    best = submit().evaluation
    assert rp.load(best.best_model_path).counters.env_steps == 96
    assert best.best_return == rp.evaluate(rp.load(best.best_model_path), Counter, episodes=1, seed=0).mean_return


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU])
def test_a_hangup_or_a_schedulers_warning_saves_and_stops_unless_it_is_ignored(number):
    before = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(SIGTERMException) as stop:
            signalled(number)
        assert (stop.value.code, saved(), signal.getsignal(number)) == (128 + number, (96, 6), signal.SIG_DFL)
        signal.signal(number, signal.SIG_IGN)  # as under nohup
        assert signalled(number, iterations=4).current_epoch == 4
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("saving", [True, False])
def test_under_slurm_only_the_job_that_was_queued_again_resumes(saving, monkeypatch):
    def first_step(job_id, numbers=(int(signal.SIGUSR1),)):
        os.environ.update(SLURM_JOB_ID=job_id, SLURM_NTASKS="1", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
        steps = []
        start = LambdaCallback(on_train_start=lambda _, policy: steps.append(policy.counters.steps))
        signalled(*numbers, iterations=len(ids) + 4, callbacks=[start], enable_checkpointing=saving)
        ids.append(job_id)
        return steps[0]

    ids = []
    monkeypatch.setattr(signal_connector, "call", lambda command: 0)
    assert [first_step(job_id) for job_id in ("7", "8", "7")] == [0, 0, 128 if saving else 96]
