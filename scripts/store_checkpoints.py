"""Write a small checkpoint of each algorithm, and what it computes, for tests/checkpoints/test_migrations.py.

    python scripts/store_checkpoints.py tests/checkpoints/stored

Run it for each new format version or algorithm. It adds what is missing, and keeps the files that are there.
"""

import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rlpolicy as rp
from rlpolicy.checkpoints.format import FORMAT_VERSION
from rlpolicy.cli.main import main

ROLLOUTS = "--data.num_envs 2 --data.rollout_steps 16 --data.epochs 2 --total_steps 64"
REPLAY = "--data.buffer_size 128 --data.warmup_steps 16 --data.iteration_steps 16 --data.minibatch_size 8"
REPLAY += " --data.num_envs 1 --data.updates_per_step 0.25 --total_steps 64"
TEAM_Q = "--env rlpolicy/TwoStep-v0 --model.memory_size 4 --model.max_seq_len 2"
OFFLINE = "--data.minibatch_size 8 --data.iteration_updates 4 --total_steps 8"
RUNS = {
    "PPO": f"--env CartPole-v1 {ROLLOUTS}",
    "APPO": f"--env CartPole-v1 {ROLLOUTS}",
    "MAPPO": f"--env rlpolicy/TwoStep-v0 --model.critic_hidden_sizes [4] {ROLLOUTS}",
    "COMA": f"--env rlpolicy/TwoStep-v0 --model.critic_hidden_sizes [4] --model.memory_size 4 {ROLLOUTS}",
    "VDN": f"{TEAM_Q} {REPLAY}",
    "QMIX": f"--model.mixer_size 4 --model.hypernetwork_size 4 {TEAM_Q} {REPLAY}",
    "DQN": f"--env CartPole-v1 {REPLAY}",
    "SAC": f"--env Pendulum-v1 {REPLAY}",
    "TD3": f"--env Pendulum-v1 {REPLAY}",
    "TQC": f"--env Pendulum-v1 --model.quantiles 4 {REPLAY}",
    "QRDQN": f"--env CartPole-v1 --model.quantiles 4 {REPLAY}",
    "PQN": f"--env CartPole-v1 {ROLLOUTS}",
    "TD3BC": f"--data.path continuous.csv {OFFLINE}",
    **dict.fromkeys(("BC", "MARWIL", "IQL", "CQL"), f"--data.path log.csv {OFFLINE}"),
}
LOG = "eps_id,obs,actions,rewards,terminateds\n" + "".join(
    f'{step // 4},"[{step % 4}, {step / 8}]",{step % 3 % 2},{step % 5},{step % 4 == 3}\n' for step in range(24)
)
LOGS = {"log.csv": LOG, "continuous.csv": LOG.replace(']",0,', ']",-0.5,').replace(']",1,', ']",0.5,')}


def relative(value: Any) -> Any:
    if type(value) is dict:
        return {key: relative(item) for key, item in value.items()}
    if type(value) is list:
        return [relative(item) for item in value]
    return value.removeprefix(f"{Path.cwd()}/") if isinstance(value, str) else value


def store(name: str, folder: Path) -> dict[str, object]:
    """Train for a moment, move the checkpoint to `folder`, and return an observation and the policy's answer."""
    flags = f"--model {name} {RUNS[name]} --model.hidden_sizes [4] --model.lr 0.01 --seed 0 --trainer.accelerator cpu"
    if main(["fit", *flags.split(), "--trainer.default_root_dir", name]) != 0:
        sys.exit(1)
    for file in Path(name, "version_0/checkpoints").iterdir():  # the checkpoint names its replay file
        shutil.copy(file, folder / (f"{name.lower()}.ckpt" if file.suffix == ".ckpt" else file.name))
    if "--data.path" in flags:  # the checkpoint holds this machine's whole path of the log
        checkpoint = torch.load(folder / f"{name.lower()}.ckpt")
        torch.save(relative(checkpoint), folder / f"{name.lower()}.ckpt")
    policy = rp.load(folder / f"{name.lower()}.ckpt")
    policy.observation_space.seed(0)
    obs = np.clip(policy.observation_space.sample(), -1, 1).tolist()
    agent = {"agent": "agent_1"} if policy.team_agents else {}
    extras = policy.compute_single_action(obs, explore=False, **agent)[2]
    known = {key: np.asarray(extras[key]).tolist() for key in ("action_dist_inputs", "vf_preds") if key in extras}
    return {"steps": int(RUNS[name].split()[-1]), "obs": obs, "arguments": agent, "extras": known}


if __name__ == "__main__":
    target = Path(sys.argv[1], f"v{FORMAT_VERSION}").resolve()
    target.mkdir(parents=True, exist_ok=True)
    answers = json.loads((target / "known.json").read_text()) if (target / "known.json").exists() else {}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        for file, text in LOGS.items():
            Path(file).write_text(text)
            shutil.copy(file, target)
        answers |= {name.lower(): store(name, target) for name in RUNS if name.lower() not in answers}
    lines = [f"  {json.dumps(name)}: {json.dumps(answer)}" for name, answer in answers.items()]
    (target / "known.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
