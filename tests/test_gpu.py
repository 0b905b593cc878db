"""Every algorithm on CUDA. A new one joins with one line in `CASES`. docs/guide/gpu.md says how to run these."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.callbacks import LambdaCallback

import rlpolicy as rp
from rlpolicy.cli.main import main
from rlpolicy.data.iteration import Iteration
from rlpolicy.strategies import runner, torch_internals
from rlpolicy.strategies.adam import FlatAdam
from rlpolicy.strategies.cuda_graph import CudaGraphExecutor
from tests.games import Nim, Squad
from tests.policy.test_keys import Groups
from tests.toys import SILENT, History, Masked, assert_same_state, data_for

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

FALLING = [[0, 3e-3], [200, 3e-4]]
RUNNERS = {"vectorization": "runners", "num_workers": 1, "policy_lag": 1}
TEAM = {"rollout_steps": 15, "minibatch_size": 12}


class Noise(gym.Env):
    """Random pictures. It pays for naming the first pixel's parity."""

    observation_space, action_space = spaces.Box(0, 255, (40, 40, 1), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture = self.np_random.integers(256, size=(40, 40, 1), dtype=np.uint8)
        return self.picture, {}

    def step(self, action):
        reward = float(action == self.picture.flat[0] % 2)
        return self.reset()[0], reward, self.np_random.random() < 0.2, False, {}


def squad():
    return Squad(length=3, masked=True)


@dataclass
class Case:
    """A function that makes the policy, and the arguments of `data_for`."""

    policy: Callable
    env: object
    data: dict = field(default_factory=dict)


CASES = {
    "ppo": Case(
        lambda: rp.PPO(lr=FALLING, entropy_coeff=[[0, 0.1], [99, 0]], kl_stop=0.002),
        "CartPole-v1",
        {"minibatch_size": 12},
    ),
    "ppo continuous": Case(lambda: rp.PPO(lr=FALLING, kl_coeff=0.2, kl_target=0.01), "Pendulum-v1"),
    "ppo robot": Case(
        lambda: rp.PPO(lr_kl_target=1e-3, critic_lr=1e-3, weight_decay=0.1, layer_norm=True, activation="elu"), Groups
    ),
    "appo runners": Case(lambda: rp.APPO(lr=FALLING), "Pendulum-v1", RUNNERS),
    "sac privileged": Case(lambda: rp.SAC(lr=FALLING, hidden_sizes=[16], layer_norm=True, action_bounds=0.5), Groups),
    "sac hindsight": Case(lambda: rp.SAC(lr=FALLING, hidden_sizes=[16]), "rlpolicy/Reach-v0", {"hindsight": 0.8}),
    "ppo masked": Case(lambda: rp.PPO(lr=FALLING), lambda: Masked("obs")),
    "ppo recurrent": Case(lambda: rp.PPO(lr=FALLING, memory="lstm", max_seq_len=3, use_prev_action=True), Masked),
    "ppo images": Case(lambda: rp.PPO(lr=1e-4, frame_stack=2), Noise),
    "ppo trees": Case(lambda: rp.PPO(actions_per_step=2, lr=1e-3), "rlpolicy/Harvest-v0"),
    "dqn prioritized": Case(
        lambda: rp.DQN(lr=FALLING, target_update_every=3), lambda: Masked("obs"), {"prioritized": True, "n_step": 2}
    ),
    "dqn recurrent": Case(lambda: rp.DQN(lr=FALLING, memory="gru", max_seq_len=2), "CartPole-v1", {"burn_in": 1}),
    "dqn images": Case(lambda: rp.DQN(lr=1e-4, frame_stack=2, target_update_every=3), Noise),
    "sac": Case(lambda: rp.SAC(lr=FALLING, hidden_sizes=[16]), "Pendulum-v1"),
    "td3": Case(lambda: rp.TD3(lr=FALLING, hidden_sizes=[16]), "Pendulum-v1"),
    "sac discrete recurrent": Case(
        lambda: rp.SAC(lr=FALLING, hidden_sizes=[16], memory="gru", max_seq_len=2), Masked, {"burn_in": 1, "n_step": 2}
    ),
    "tqc": Case(lambda: rp.TQC(lr=FALLING, hidden_sizes=[16]), "Pendulum-v1"),
    "qrdqn": Case(lambda: rp.QRDQN(lr=FALLING, target_update_every=3), Masked),
    "pqn": Case(lambda: rp.PQN(lr=FALLING), Masked),
    "td3bc": Case(lambda: rp.TD3BC(lr=FALLING, hidden_sizes=[16]), "Pendulum-v1"),
    "bc": Case(lambda: rp.BC(lr=FALLING), "CartPole-v1"),
    "marwil": Case(lambda: rp.MARWIL(lr=FALLING), "Pendulum-v1"),
    "iql": Case(lambda: rp.IQL(lr=FALLING, hidden_sizes=[16]), "Pendulum-v1"),
    "cql": Case(lambda: rp.CQL(lr=FALLING, hidden_sizes=[16]), "CartPole-v1"),
    "cql continuous": Case(lambda: rp.CQL(lr=FALLING, hidden_sizes=[16]), "Pendulum-v1"),
    "coma": Case(lambda: rp.COMA(lr=FALLING, max_seq_len=2, target_update_every=4), squad, TEAM),
    "several replay": Case(lambda: rp.MultiAgent({"first": rp.DQN(), "second": rp.DQN(lr=FALLING)}), Nim),
    "self-play": Case(lambda: rp.MultiAgent({"first": rp.PPO(lr=FALLING), "second": {"past": "first"}}), Nim, TEAM),
    "ppo categories": Case(lambda: rp.PPO(lr=FALLING), "FrozenLake-v1"),
    "mappo": Case(lambda: rp.MAPPO(lr=FALLING), squad, TEAM),
    "qmix": Case(lambda: rp.QMIX(lr=FALLING, max_seq_len=2, target_update_every=3), squad),
    "several": Case(lambda: rp.MultiAgent({"first": rp.PPO(lr=FALLING), "second": rp.PPO(grad_clip=1e-3)}), Nim, TEAM),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture(autouse=True)
def _full_precision_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def steps(monkeypatch):
    """The `CudaGraphExecutor` of each graph."""
    made, make = [], runner.as_cuda_graph
    for module in (runner, torch_internals):
        monkeypatch.setattr(module, "as_cuda_graph", lambda *arguments: made.append(make(*arguments)) or made[-1])
    return made


@dataclass
class Run:
    policy: rp.Policy
    trainer: L.Trainer
    history: History


def run(case, strategy="stock", iterations=4, ckpt_path=None, callbacks=(), **options):
    torch.manual_seed(0)
    policy, history = case.policy(), History()
    options = SILENT | {"accelerator": "gpu", "devices": 1, "callbacks": [history, *callbacks]} | options
    trainer = rp.Trainer(max_epochs=iterations, strategy=strategy, **options)
    trainer.fit(policy, datamodule=data_for(policy, case.env, **case.data), ckpt_path=ckpt_path)
    return Run(policy, trainer, history)


def assert_same_run(first, second):
    assert_same_state(first.policy, second.policy, 1e-4)
    assert first.trainer.fit_loop.state_dict() == second.trainer.fit_loop.state_dict()
    for one, other in zip(first.history.rows, second.history.rows, strict=True):
        one, other = ({k: v for k, v in row.items() if not k.startswith("time/")} for row in (one, other))
        assert one == pytest.approx(other, rel=2e-3, abs=1e-4)


def forbid_waiting(patch):
    """From the second iteration on, a wait for the GPU within the updates is an error. Replay may collect."""
    load, store, refill, loads = FlatAdam.load, FlatAdam.store, Iteration.refill, []

    def in_mode(function, during, after):
        def wrapper(self, *arguments, **options):
            loads.extend([self] * (function is load))
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode(during if len(loads) > 1 else 0)
                result = function(self, *arguments, **options)
                torch.cuda.set_sync_debug_mode(after if len(loads) > 1 else 0)
            return result

        return wrapper

    patch.setattr(FlatAdam, "load", in_mode(load, 0, "error"))
    patch.setattr(FlatAdam, "store", in_mode(store, 0, 0))
    patch.setattr(Iteration, "refill", in_mode(refill, 0, "error"))


@pytest.mark.parametrize("path", ["traced", "fused"])
def test_fast_updates_never_wait_and_equal_the_stock_ones(case, path, steps, monkeypatch):
    stock = run(case)
    with monkeypatch.context() as patch:
        forbid_waiting(patch)
        fused = run(case, path)
    [step] = steps
    assert step.captures
    assert_same_run(fused, stock)

    fused.trainer.save_checkpoint("fused.ckpt")
    stock.trainer.save_checkpoint("stock.ckpt")
    assert_same_run(run(case, path, 6, "stock.ckpt"), run(case, "stock", 6, "fused.ckpt"))


def test_a_checkpoint_loads_acts_exports_and_resumes_on_either_device(case):
    trained = run(case, iterations=2)
    trained.trainer.save_checkpoint("a.ckpt")
    loaded, on_gpu = rp.load("a.ckpt"), trained.policy.cuda()
    assert loaded.device.type == "cpu"
    assert_same_state(loaded, copy.deepcopy(on_gpu).cpu())
    results = [rp.evaluate(policy, case.env, 2).returns for policy in (loaded, on_gpu)]
    assert results[0] == pytest.approx(results[1], rel=1e-3)
    assert on_gpu.action_tree or on_gpu.export_model("out").exists()
    assert on_gpu.device.type == "cuda"

    for accelerator in ("cpu", "gpu"):
        resumed = run(case, iterations=3, ckpt_path="a.ckpt", accelerator=accelerator)
        assert resumed.trainer.global_step > trained.trainer.global_step
        resumed.trainer.save_checkpoint(f"{accelerator}.ckpt")
    assert run(case, iterations=4, ckpt_path="cpu.ckpt").policy.counters.iterations == 4


# Left out: COMA draws on the device in its postprocessing, so its random numbers depend on the device.
@pytest.mark.parametrize("name", [name for name in CASES if name != "coma"])
def test_the_gpu_learns_what_the_cpu_does(name):
    assert_same_run(run(CASES[name]), run(CASES[name], accelerator="cpu"))


def test_bfloat16_is_traced_and_equals_the_stock_path(case, steps):
    fused, stock = (run(case, strategy, 2, precision="bf16-mixed") for strategy in ("traced", "stock"))
    assert steps[0].captures
    assert_same_state(fused.policy, stock.policy, 5e-3)
    assert fused.history.column("train/loss") == pytest.approx(stock.history.column("train/loss"), rel=0.02, abs=1e-3)


class Watched(rp.PPO):
    def training_step(self, batch, batch_idx):
        distribution = self.action_distribution(batch)
        tensors = {
            "product": self.critic[0](self.encoder(batch["obs"])),
            "logp": distribution.logp(batch["actions"]),
            "spread": distribution.entropy(),
        }
        sizes = {f"{name}_bytes": tensor.element_size() for name, tensor in tensors.items()}
        return super().training_step(batch, batch_idx) | sizes


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_in_bfloat16_probabilities_stay_float32(env, steps):
    last = run(Case(Watched, env), "fused", precision="bf16-mixed").history.rows[-1]
    assert [last[f"train/{name}_bytes"] for name in ("product", "logp", "spread")] == [2, 4, 4]
    assert steps[0].captures


def test_a_step_is_captured_again_when_a_tensor_moves_and_runs_as_often_as_asked():
    step = CudaGraphExecutor(lambda total, amount: total.add_(amount * 2), torch.device("cuda"))
    total, first, second = (torch.full((3,), value, device="cuda") for value in (0.0, 1.0, 100.0))
    step.bind([total, first])(5)
    first.fill_(10)
    step.bind([total, first])(2)
    assert (total[0].item(), step.captures) == (50, 1)
    step.bind([total, second])(1)
    assert (total[0].item(), step.captures) == (250, 2)


def test_a_step_that_waits_is_not_captured():
    step, total = CudaGraphExecutor(lambda x: x.add_(x.item()), torch.device("cuda")), torch.ones((), device="cuda")
    with pytest.warns(UserWarning, match="not captured"):
        step.bind([total])(5)
    assert (total.item(), step.captures) == (32, 0)


class OnTheHost(rp.PPO):
    def __init__(self):
        super().__init__()
        self.pull = torch.zeros(())

    def end_iteration(self, statistics):
        self.pull += 1

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] + self.pull * self.actor[0].bias.sum()


def test_a_tensor_on_the_cpu_is_not_frozen_into_a_graph():
    with pytest.warns(UserWarning, match="not captured"):
        fused = run(Case(OnTheHost, "CartPole-v1"), "fused")
    assert_same_run(fused, run(Case(OnTheHost, "CartPole-v1")))


def test_a_buffer_is_on_the_gpu_if_it_fits_and_gives_the_same_run_if_not(monkeypatch):
    case = CASES["dqn prioritized"]
    fits = run(case)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    with pytest.warns(UserWarning, match="not captured"):
        runs = [fits, run(case), run(case, "fused")]
    assert [each.trainer.datamodule.buffers[""].device.type for each in runs] == ["cuda", "cpu", "cpu"]
    assert_same_run(runs[1], fits)
    assert_same_run(runs[2], fits)


class PlainAdam(rp.PPO):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3, weight_decay=0.5, eps=1e-5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def test_an_adam_that_counts_on_the_cpu_is_traced():
    assert_same_run(*(run(Case(PlainAdam, "CartPole-v1"), strategy) for strategy in ("traced", "stock")))


class Draws(rp.PPO):
    def build(self):
        super().build()
        self.register_buffer("draws", torch.zeros(8))

    def training_step(self, batch, batch_idx):
        self.draws.copy_(torch.cat([self.draws[1:], torch.rand(1, device=self.draws.device)]))
        return super().training_step(batch, batch_idx)


def test_a_loss_draws_new_numbers_at_every_update_and_a_seed_gives_one_result(steps):
    first, second = (run(Case(Draws, "CartPole-v1", {"epochs": 8}), "fused").policy for _ in range(2))
    assert steps[0].captures
    assert len(first.draws.unique()) == 8
    assert_same_state(first, second)


@pytest.mark.parametrize(
    ("width", "updates", "path", "told"),
    [(64, 2000, "traced", True), (64, 10**6, "fused", True), (1024, 10**6, "fused", False)],
)
def test_auto_fuses_a_long_run_and_says_when_the_cpu_is_quicker(width, updates, path, told, capsys):
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    case = Case(lambda: rp.PPO(hidden_sizes=[width, width]), "CartPole-v1")
    assert run(case, "auto", updates // 2, callbacks=[stop]).trainer.strategy.path == path
    assert ("too small to gain from a GPU" in capsys.readouterr().out) == told


def test_evaluating_between_iterations_changes_nothing():
    runs = [run(CASES["sac"], "traced", **options) for options in ({"eval_every_steps": 32, "eval_episodes": 1}, {})]
    assert "eval/return_mean" in runs[0].history.rows[-1]
    assert_same_state(runs[0].policy, runs[1].policy)


def test_float16_takes_the_stock_path():
    with pytest.raises(rp.ConfigError, match="precision is 16-mixed"):
        run(CASES["ppo"], "fused", precision="16-mixed")
    assert np.isfinite(run(CASES["ppo"], precision="16-mixed").history.column("train/loss")).all()


def test_capturing_again_takes_no_more_memory(steps):
    reserved, kept = [], []

    def note(trainer, policy):
        kept.append(policy.update_rule.active)  # so that the next iteration's flags lie elsewhere
        reserved.append(torch.cuda.memory_reserved())

    run(CASES["ppo"], "traced", 40, callbacks=[LambdaCallback(on_train_epoch_end=note)])
    assert steps[0].captures == 40
    assert reserved[-1] <= reserved[9]


@pytest.mark.parametrize("rows", [1, 5000])
@pytest.mark.parametrize("memory", [None, "gru"])
def test_acting_takes_the_newest_weights_on_whichever_device_it_runs(rows, memory):
    policy = rp.PPO(memory=memory, observation_space=spaces.Box(-9, 9, (3,)), action_space=spaces.Discrete(4)).cuda()
    obs = np.random.default_rng(0).normal(size=(rows, 3)).astype(np.float32)
    for _ in range(2):
        with torch.no_grad():
            for parameter in policy.parameters():
                parameter.normal_(std=0.2)
        found, expected = (p.compute_actions(obs, explore=False)[2] for p in (policy, copy.deepcopy(policy).cpu()))
        for name in ("action_dist_inputs", "vf_preds"):
            np.testing.assert_allclose(found[name], expected[name], atol=1e-4)


def test_a_policy_that_is_on_the_gpu_already_can_be_fitted():
    for case in (CASES["ppo recurrent"], CASES["sac"]):
        policy = run(case, iterations=1).policy.cuda()
        assert run(Case(lambda policy=policy: policy, case.env), iterations=1).policy.counters.iterations == 2


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_command_learns_cartpole_on_the_gpu(precision):
    options = f"--trainer.strategy fused --trainer.devices 1 --trainer.precision {precision} --seed 0"
    main(f"fit --model PPO --env CartPole-v1 --total_steps 40000 {options}".split())
    assert rp.evaluate(rp.load("runs/version_0"), "CartPole-v1").mean_return > 150
