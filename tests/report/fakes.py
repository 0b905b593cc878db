"""Run folders with known numbers, written without training."""

import itertools
from pathlib import Path

import torch
import yaml
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

RETURN = "episode/return_mean"
_CLOCK = itertools.count(1_000_000, 1000)


def log(folder, values, first=1, tag=RETURN, offline=False, restart=False, more=None):
    """An event file with one iteration of 100 steps for each value. Each takes 4 s, of which the timers know 3."""
    started = next(_CLOCK)
    path = Path(folder, f"events.out.tfevents.{started}.host")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = RecordWriter(file)
        if restart:
            mark = Event(wall_time=started, step=100 * (first - 1) + 1, session_log=SessionLog(status=SessionLog.START))
            writer.write(mark.SerializeToString())
        for iteration, value in enumerate(values, first):
            scalars = {tag: value, "counters/iterations": iteration, "time/sample_seconds": 1, "time/learn_seconds": 2}
            scalars |= ({} if offline else {"counters/env_steps_sampled": 100 * iteration}) | (more or {})
            event = Event(wall_time=started + 4 * iteration, step=100 * iteration)
            for name, number in scalars.items():
                event.summary.value.add(tag=name, simple_value=number)
            writer.write(event.SerializeToString())
    return path


def checkpoint(folder, **section):
    """A `last.ckpt` with only rlpolicy's section."""
    Path(folder, "checkpoints").mkdir()
    torch.save({"rlpolicy": section}, Path(folder, "checkpoints", "last.ckpt"))


def run(folder, values, seed=0, env="CartPole-v1", total_steps=None, model=None, data=None, **how):
    """A folder as `rlpolicy fit` of 0.1.0 left it, without a checkpoint. Returns the event file."""
    path = log(folder, values, **how)
    config = {
        "seed_everything": seed,
        "total_steps": total_steps,
        "model": {"class_path": "PPO", "init_args": {"lr": 0.001} | (model or {})},
        "data": {"env": env} | (data or {}),
        "trainer": {"default_root_dir": str(Path(folder).parent)},
    }
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
    return path
