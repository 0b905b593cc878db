"""Two processes over gloo on loopback, launched in each way that users launch them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

import rlpolicy as rp
from rlpolicy.checkpoints.files import read_checkpoint
from tests.toys import ROOT, python, scalars

pytestmark = pytest.mark.slow

FIT = "-m rlpolicy fit --model PPO --env CartPole-v1 --data.num_envs 2 --data.rollout_steps 16 --total_steps 192"
FIT += " --seed 0 --trainer.accelerator cpu --model.hidden_sizes [8]"


def torchrun(rank):
    places = {"RANK": rank, "GROUP_RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}
    return places | {"TORCHELASTIC_RUN_ID": "test"}


def slurm(rank):
    places = {"PROCID": rank, "NODEID": rank, "LOCALID": 0, "NTASKS": 2, "NNODES": 2, "NTASKS_PER_NODE": 1}
    return {f"SLURM_{name}": value for name, value in (places | {"JOB_ID": 7, "JOB_NAME": "test"}).items()}


def on_two_nodes(variables, *arguments):
    """What each of two processes printed, started with the variables that a launcher would set."""
    common = {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, "MASTER_ADDR": "127.0.0.1"}
    common |= {"MASTER_PORT": find_free_network_port()}
    logs, processes = [Path(f"rank{rank}.log") for rank in range(2)], []
    try:
        for rank, log in enumerate(logs):
            environ = os.environ | {name: str(value) for name, value in (common | variables(rank)).items()}
            with log.open("w") as file:
                processes.append(subprocess.Popen([sys.executable, *arguments], env=environ, stdout=file, stderr=file))
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    printed = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(printed)
    return printed


def weights_of_the_one_run(root, path_taken):
    (folder,) = Path(root).iterdir()
    assert len(list(folder.glob("events.*"))) == 1
    assert scalars(folder)["counters/env_steps_sampled"] == [(64, 64), (128, 128), (192, 192)]
    (path,) = (folder / "checkpoints").iterdir()
    assert read_checkpoint(path)["rlpolicy"]["path"][path_taken]
    return rp.load(path).state_dict()


def test_the_algorithms_on_both_paths_as_two_nodes_under_torchrun(fast):
    """Only with --build-all does every algorithm take the fast path too. Tracing is most of the time."""
    variables = {"EVERY_FAST_PATH": 1} if fast == "fused" else {}
    for printed in on_two_nodes(lambda rank: torchrun(rank) | variables, str(Path(__file__).with_name("two_ranks.py"))):
        assert len(re.findall("^passed: ", printed, re.MULTILINE)) == 28
        assert "will differ" not in printed


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "checks",
    ["ppo a_stop_and_a_buffer nan_on_one_rank", "dqn bc", "sac td3 iql", "mappo team a_callback_stops_one_rank"],
)
def test_cuda_graphs_around_nccl(checks):
    def with_a_gpu(rank):
        # NCCL lets ranks share a GPU if it takes them for different hosts. They then talk over loopback.
        nccl = {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
        return (
            torchrun(rank)
            | nccl
            | {"ACCELERATOR": "gpu", "EVERY_FAST_PATH": 1, "CUDA_VISIBLE_DEVICES": rank % torch.cuda.device_count()}
        )

    for printed in on_two_nodes(with_a_gpu, str(Path(__file__).with_name("two_ranks.py")), *checks.split()):
        assert re.findall(r"^passed: (\w+)", printed, re.MULTILINE) == checks.split()
        assert "not captured" not in printed


def test_the_command_line_on_two_nodes_under_slurm_and_on_two_devices(fast):
    on_two_nodes(slurm, *FIT.split(), "--trainer.num_nodes", "2", "--trainer.default_root_dir", "nodes")
    nodes = weights_of_the_one_run("nodes", "traced")
    result = python(*FIT.split(), "--trainer.strategy", fast, "--trainer.devices", "2")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"{fast.capitalize()} path") == 1
    torch.testing.assert_close(weights_of_the_one_run("runs", fast), nodes, rtol=1e-3, atol=1e-5)


LAUNCHED = """
import sys, torch, rlpolicy as rp
from rlpolicy.evaluation.evaluator import SEED

if __name__ == "__main__":
    policy, data = rp.PPO(), rp.RolloutDataModule("CartPole-v1", 2, 16)
    trainer = rp.Trainer(128, strategy=sys.argv[1], devices=2, accelerator="cpu", eval_every_steps=64, eval_episodes=2)
    trainer.fit(policy, data)
    saved = rp.load(trainer.last_checkpoint.last_model_path)
    torch.testing.assert_close(list(policy.parameters()), list(saved.parameters()), rtol=0, atol=0)
    assert policy.counters.steps == saved.counters.steps == 128
    best = rp.evaluate(rp.load(trainer.evaluation.best_model_path), "CartPole-v1", episodes=2, seed=SEED)
    assert best.mean_return == trainer.evaluation.best_return
"""


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_the_process_that_launches_the_ranks_learns_what_they_wrote(strategy):
    Path("train.py").write_text(LAUNCHED)
    result = python("train.py", strategy)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Checkpoint: ") == result.stdout.count("Best checkpoint: ") == 1
    assert "deprecated" not in result.stderr


ENDS_AT_ONCE = """
import atexit, sys, time, torch, lightning, rlpolicy as rp

atexit.register(lambda: print("open at the exit:", torch.distributed.is_initialized()))
options = dict(strategy="ddp", num_nodes=2, accelerator="cpu", logger=False, enable_checkpointing=False)
data = rp.RolloutDataModule("CartPole-v1", 2, 16, epochs=1)
lightning.Trainer(max_epochs=1, **options).fit(rp.PPO(hidden_sizes=[4]), datamodule=data)

# A thread of gloo is left to free this tensor, and gets no turn to do so before the script ends.
sys.setswitchinterval(100)
torch.distributed.all_reduce(torch.ones(4), async_op=True)
deadline = time.monotonic() + 0.5
while time.monotonic() < deadline:
    pass
"""


def test_ranks_that_end_just_after_an_exchange_exit_cleanly():
    Path("train.py").write_text(ENDS_AT_ONCE)
    for printed in on_two_nodes(torchrun, "train.py"):
        assert "open at the exit: False" in printed
