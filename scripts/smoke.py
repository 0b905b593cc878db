"""Uses each core dependency once, in the current folder, to show that an installation works."""

from importlib import import_module
from pathlib import Path

import gymnasium as gym
from lightning.pytorch.callbacks import EarlyStopping

import rlpolicy as rp
from rlpolicy.cli.main import main

COMMANDS = [
    "check --env CartPole-v1",
    "fit --config ppo/cartpole --total_steps 1024 --trainer.eval_every_steps 512 --trainer.eval_episodes 2 "
    "--trainer.callbacks+=LearningRateMonitor",
    "fit --ckpt_path runs/version_0 --total_steps 2048",
    "test --ckpt_path runs/version_1 --episodes 2",
    "fit --model SAC --env Pendulum-v1 --total_steps 300 --data.warmup_steps 200 --data.iteration_steps 100 "
    "--model.hidden_sizes [8] --data.wrappers [FlattenObservation] "
    "--trainer.logger CSVLogger --trainer.logger.save_dir csv",
    "fit --help",
]

if __name__ == "__main__":
    for command in COMMANDS:
        print(f"$ rlpolicy {command}", flush=True)
        try:
            status = main(command.split())
        except SystemExit as stop:
            status = stop.code
        assert not status, f"It ended with status {status}."
    assert list(Path("runs/version_1").glob("events.*"))
    import_module("tensorboard.main")  # the viewer

    data = rp.RolloutDataModule(lambda: gym.make("CartPole-v1"), 2, 32, vectorization="workers", num_workers=1)
    stopping = EarlyStopping("eval/return_mean", mode="max")
    policy = rp.PPO()
    rp.Trainer(128, eval_every_steps=64, eval_episodes=1, callbacks=[stopping], strategy="stock").fit(policy, data)
    assert policy.counters.steps == 128
