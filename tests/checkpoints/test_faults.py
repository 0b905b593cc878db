"""A full disk, and a process that is killed while it saves."""

import os
import signal
from contextlib import nullcontext
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback

import rlpolicy as rp
from rlpolicy.callbacks import checkpoint
from rlpolicy.checkpoints.files import AtomicCheckpointIO
from rlpolicy.checkpoints.outputs import whole_file
from rlpolicy.report.events import EventLog
from tests.toys import SILENT, Counter, History, data_for, fit, scalars

resource = pytest.importorskip("resource")
FOLDER = Path("runs/version_0/checkpoints")


@pytest.fixture
def full_in(monkeypatch):
    """Options under which no file can grow past 3,000 bytes in some iterations."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # a late import would leave a truncated .pyc
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def options(iterations):
        def limit(trainer, _):
            size = 3000 if trainer.current_epoch in iterations else before[0]
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))

        def lift(*_, **__):
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

        callbacks = [LambdaCallback(on_train_epoch_start=limit, on_exception=lift, teardown=lift)]
        return {"enable_checkpointing": True, "checkpoint_every_seconds": 0, "callbacks": callbacks}

    return options


@pytest.mark.slow
def test_a_run_outlasts_a_full_disk_with_whole_curves(full_in, capsys):
    options = full_in(range(2, 15)) | {"logger": True, "eval_every_steps": 256, "eval_episodes": 1}
    with pytest.warns(UserWarning, match="Cannot write the curves"):
        fit(rp.DQN(), Counter, 17, options)
    printed = capsys.readouterr().err
    assert (printed.count("training goes on"), printed.count("passed over")) == (13, 1)
    assert "File too large" in printed
    assert [step for step, _ in scalars(FOLDER.parent)["counters/iterations"]] == list(range(48, 561, 32))
    assert sorted(file.suffix for file in FOLDER.iterdir()) == [".ckpt", ".ckpt", ".replay", ".replay"]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_gives_one_warning_and_spares_a_callback_that_writes_to_tensorboard(full_in):
    def write(trainer, _):
        trainer.logger.experiment.add_scalar("own", trainer.current_epoch, trainer.current_epoch)

    options = full_in(range(2, 5)) | {"logger": True}
    options["callbacks"].append(LambdaCallback(on_train_epoch_end=write))
    with pytest.warns(UserWarning, match="Cannot write the curves") as caught:
        fit(rp.PPO(), Counter, 6, options)
    assert sum("Cannot write the curves" in str(warning.message) for warning in caught) == 1
    assert scalars(FOLDER.parent)["own"] == [(epoch, epoch) for epoch in range(6)]
    assert not EventLog(FOLDER.parent).is_cut
    assert rp.load(FOLDER).counters.iterations == 6


@pytest.mark.parametrize(("first_full", "patience", "iterations"), [(0, 3600, 0), (2, 3600, 4), (2, 0, 3)])
def test_the_first_save_the_last_or_an_hour_of_failures_ends_the_run(
    first_full, patience, iterations, full_in, monkeypatch, capsys
):
    monkeypatch.setattr(checkpoint, "_PATIENCE_SECONDS", patience)
    with pytest.raises(rp.CheckpointError, match="free space"):
        fit(rp.PPO(), Counter, 4, full_in(range(first_full, 9)))
    assert capsys.readouterr().err.count("training goes on") == iterations - first_full
    assert [rp.load(file).counters.iterations for file in FOLDER.iterdir()] == [2] * bool(first_full)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_kills_at_each_step_of_a_save_leave_a_whole_pair_and_no_growing_litter():
    trainer = fit(rp.DQN(), Counter, 2)
    trainer.save_checkpoint("a.ckpt")
    for fatal in [0, 1, 2, 3] * 2 + [2] * 3:  # the side file and its folder, then the checkpoint and its folder
        if (child := os.fork()) == 0:
            calls = iter(range(9))
            os.fsync = lambda _, calls=calls, fatal=fatal: next(calls) == fatal and signal.raise_signal(signal.SIGKILL)
            try:
                trainer.save_checkpoint("a.ckpt")
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        assert "replay_buffers" in AtomicCheckpointIO().load_checkpoint("a.ckpt")["ReplayDataModule"]
        assert len(os.listdir()) <= 5
        assert list(Path().glob("*.ckpt")) == [Path("a.ckpt")]
    trainer.save_checkpoint("a.ckpt")
    assert len(os.listdir()) == 2


def test_a_live_writers_file_is_no_leftover():
    with whole_file(Path("a.txt")) as first:
        with whole_file(Path("a.txt")) as second:
            second.write_text("second")
        first.write_text("first")
        assert len(os.listdir()) == 2
    assert Path("a.txt").read_text() == "first"


class Wide(Counter):
    observation_space = gym.spaces.Box(0, 1, (1000,))

    def reset(self, **how):
        return np.ones(1000, np.float32), super().reset(**how)[1]

    def step(self, action):
        return np.ones(1000, np.float32), *super().step(action)[1:]


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "kept"), [(400_000, "without a"), (900_000, "with an earlier")])
def test_weights_are_saved_when_the_buffer_does_not_fit(limit, kept, capsys):
    before, sizes = resource.getrlimit(resource.RLIMIT_FSIZE), {"iteration_steps": 96, "updates_per_step": 1 / 32}
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.warns(UserWarning, match=f"saved {kept} replay buffer"):
            fit(rp.DQN(hidden_sizes=[2]), Wide, 4, {"enable_checkpointing": True}, **sizes)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert rp.load(FOLDER).counters.iterations == 4
    assert len(list(FOLDER.glob("*.replay"))) == (kept != "without a")
    policy, history = rp.DQN(hidden_sizes=[2]), History()
    with pytest.warns(UserWarning, match="empty buffer") if kept == "without a" else nullcontext():
        rp.Trainer(max_epochs=5, callbacks=[history], **SILENT).fit(
            policy, data_for(policy, Wide, **sizes), ckpt_path=FOLDER
        )
    [steps] = history.column("train/buffer_steps")
    assert steps == 112 if kept == "without a" else steps == 112 + 96
    assert "will differ" in capsys.readouterr().out
