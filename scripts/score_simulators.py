"""Train in real tensor simulators, and print the return before and after. Install them yourself.

python scripts/score_simulators.py vmas-ppo vmas-mappo mjlab --seeds 0 1 2
"""

import argparse
import time

import lightning
import torch

import rlpolicy as rp


def vmas_navigation(device):
    import vmas

    return vmas.make_env("navigation", 200, device, max_steps=100, n_agents=3)


def mjlab_cartpole(device):
    import mjlab.tasks  # noqa: F401 (it registers the tasks)
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg("Mjlab-Cartpole-Balance")
    # With the usual 50 seconds, a short run would spend nearly all its steps with the pole down.
    config.scene.num_envs, config.episode_length_s = 256, 5.0
    return ManagerBasedRlEnv(config, device)


TASKS = {
    "vmas-ppo": (vmas_navigation, rp.PPO, 200_000),
    "vmas-mappo": (vmas_navigation, rp.MAPPO, 200_000),
    "mjlab": (mjlab_cartpole, rp.PPO, 400_000),
}


def run(task, seed, device):
    make, algorithm, steps = TASKS[task]
    lightning.seed_everything(seed, verbose=False)
    simulator, policy = make(device), algorithm(lr=1e-3)
    before = rp.evaluate("random", simulator, simulator.num_envs)
    started = time.process_time()
    data = rp.RolloutDataModule(simulator, rollout_steps=25, epochs=4, minibatch_size=simulator.num_envs * 25 // 5)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = rp.Trainer(total_steps=steps, accelerator=torch.device(device).type, devices=1, **quiet)
    trainer.fit(policy, datamodule=data)
    seconds, after = time.process_time() - started, rp.evaluate(policy, simulator, simulator.num_envs)
    print(
        f"{task}, seed {seed}: random {before.mean_return:.2f}, trained {after.mean_return:.2f} in episodes of "
        f"{after.mean_length:.0f} steps, after {steps:,} steps and {seconds:.0f} CPU seconds"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    for task in options.tasks:
        for seed in options.seeds:
            run(task, seed, options.device)
