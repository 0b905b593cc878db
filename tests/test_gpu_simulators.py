"""Tensor simulators on CUDA. docs/guide/gpu.md says how to run these."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import rlpolicy as rp
from rlpolicy.errors import NonFiniteError
from tests import simulators as sims
from tests.collect.test_tensor import (
    EXPLORERS,
    HISTORY,
    assert_same,
    collect,
    in_row_2,
    lively,
    steady,
    tensor_collector,
)
from tests.test_simulators import REPLAY, SMALL, Resumable, ResumablePair, train
from tests.toys import assert_same_state

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CUDA = {"accelerator": "cuda", "devices": 1}


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class CopiesToHost(TorchDispatchMode):
    """Counts the numbers that leave the GPU."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves(args)):
            self.count += sum(leaf.numel() for leaf in tree_leaves(result) if getattr(leaf, "is_cpu", False))
        return result


@pytest.mark.parametrize(
    ("make", "make_policy"), [*EXPLORERS, (sims.IsaacLab3, rp.PPO), (sims.RslRl, partial(rp.PPO, **HISTORY))]
)
def test_a_rollout_never_waits_for_the_gpu(make, make_policy):
    metrics = {"episode_metrics": {"log.level": "mean"}} if make is sims.IsaacLab3 else {}
    collector = tensor_collector(make(device="cuda"), make_policy(), **metrics)
    collect(collector, 2)
    with torch.no_grad(), never_waiting():
        collector.sync()
        collector.play(12, 12)
    assert all(leaf.is_cuda for leaf in tree_leaves(collector.take().batch))


@pytest.mark.parametrize("make", [sims.IsaacLab2, sims.Mjlab, sims.ManiSkillVector, sims.RslRlWithFinals, sims.Vmas])
def test_transitions_are_those_of_the_cpu(make):
    policy = steady(rp.MAPPO) if make is sims.Vmas else steady(memory="gru", use_prev_action=True, frame_stack=2)
    on_cpu = tensor_collector(make(), policy)
    lively(policy)
    theirs = collect(on_cpu)
    with torch.backends.cudnn.flags(allow_tf32=False):
        ours = collect(tensor_collector(make(device="cuda"), policy))
    assert_same(ours.batch.to("cpu"), theirs.batch)
    assert ours.stats.lengths == theirs.stats.lengths


def test_only_statistics_leave_the_gpu_in_an_iteration():
    policy, data = rp.PPO(), rp.RolloutDataModule(sims.IsaacLab3(4096, "cuda"), rollout_steps=24, epochs=1)
    begin, counts = data._begin_iteration, []

    def counted(*arguments):
        with CopiesToHost() as copies:
            iteration = begin(*arguments)
        counts.append(copies.count)
        return iteration

    data._begin_iteration = counted
    train(policy, data, max_epochs=2, **CUDA)
    assert counts[1] <= 8 * len(policy.rollout_stats.returns) + 200  # a row for each episode that ended


@pytest.mark.parametrize("strategy", ["stock", "auto"])
@pytest.mark.parametrize("gives_finals", [True, False])
def test_the_critic_learns_10(gives_finals, strategy):
    policy = rp.PPO(gamma=0.9, lambda_=1, hidden_sizes=[], lr=[[0, 0.1], ["100%", 0]], grad_clip=None)
    data = rp.RolloutDataModule(sims.Constant(gives_finals, 4, "cuda"), rollout_steps=10, epochs=3)
    train(policy, data, max_epochs=45, strategy=strategy, **CUDA)
    assert policy.value(torch.ones(1, 1, device=policy.device)).item() == pytest.approx(10, abs=0.3)


def test_dqn_learns_with_its_buffer_on_the_gpu():
    policy, make = rp.DQN(hidden_sizes=[], gamma=0, lr=0.1), partial(sims.Doors, device="cuda")
    data = rp.ReplayDataModule(make, **REPLAY | {"updates_per_step": 0.5})
    trainer = train(policy, data, total_steps=400, eval_every_steps=200, eval_episodes=1, strategy="auto", **CUDA)
    assert all(leaf.is_cuda for leaf in tree_leaves(data.buffers[""].columns))
    assert trainer.callback_metrics["eval/return_mean"] > 0
    assert rp.evaluate(policy, make, 1).returns == [2 + 2 + 1 + 2]


@pytest.mark.parametrize(
    ("make_policy", "make_data"),
    [
        (rp.PPO, partial(rp.RolloutDataModule, partial(Resumable, device="cuda"), **SMALL)),
        (rp.MAPPO, partial(rp.RolloutDataModule, partial(ResumablePair, device="cuda"), **SMALL)),
        (
            partial(rp.SAC, hidden_sizes=[4], action_bounds=[-1, 1]),
            partial(rp.ReplayDataModule, partial(Resumable, device="cuda"), **REPLAY),
        ),
    ],
)
def test_a_resumed_run_goes_on_as_the_whole_one(make_policy, make_data):
    whole, resumed = make_policy(), make_policy()
    train(whole, make_data(), max_epochs=3, **CUDA)
    train(make_policy(), make_data(), max_epochs=1, **CUDA).save_checkpoint("first.ckpt")
    train(resumed, make_data(), max_epochs=3, ckpt_path="first.ckpt", **CUDA)
    assert_same_state(whole, resumed, 1e-5)


@pytest.mark.parametrize(("simulator", "policy"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_the_simulator_and_the_policy_may_be_on_different_devices(simulator, policy):
    data = rp.RolloutDataModule(sims.Vmas(device=simulator), **SMALL)
    with pytest.warns(UserWarning, match="every step is copied"):
        trainer = train(rp.MAPPO(), data, max_epochs=2, eval_every_steps=1, accelerator=policy, devices=1)
    assert trainer.callback_metrics["eval/return_mean"].isfinite()


def test_check_record_and_a_nan():
    make = partial(sims.IsaacLab3, device="cuda")
    assert rp.check_env(make, 100).ok
    assert rp.record("random", make, "played", 4).steps >= 4
    collector = tensor_collector(sim := make())
    sim.position = in_row_2(torch.nan)(sim.position.cpu()).cuda()
    with pytest.raises(NonFiniteError, match=r"At step 1: .*\(obs.position\) of environment 2 holds nan"):
        collect(collector)


@pytest.mark.parametrize(("before", "after"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_resumes_on_the_other_device(before, after, capsys):
    def run(device, **options):
        policy, data = rp.PPO(memory="gru"), rp.RolloutDataModule(partial(Resumable, device=device), **SMALL)
        return train(policy, data, accelerator=device, devices=1, **options)

    run(before, max_epochs=1).save_checkpoint("first.ckpt")
    assert run(after, max_epochs=2, ckpt_path="first.ckpt").lightning_module.counters.env_steps == 32
    assert "another kind of device" in capsys.readouterr().out


def test_evaluation_seeds_the_gpus_generator_and_puts_it_back():
    class Lottery(sims.Constant):
        def step(self, actions):
            obs, rewards, *others = super().step(actions)
            return obs, torch.rand_like(rewards), *others

    sim, state = Lottery(False, device="cuda"), torch.cuda.get_rng_state()
    first = rp.evaluate("random", sim, 4).returns
    assert torch.equal(torch.cuda.get_rng_state(), state)
    torch.rand(1, device="cuda")
    assert rp.evaluate("random", sim, 4).returns == first
