"""What both ranks run for test_ranks.py, as two nodes in one launch. Each check that passes prints its name.

The arguments, if there are any, name the checks to run.
"""

import copy
import os
import sys
from collections import defaultdict

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import rlpolicy as rp
from rlpolicy.data.buffer import Priorities
from rlpolicy.data.iteration import IndexSampler
from rlpolicy.data.sampler import ReplaySampler
from rlpolicy.evaluation.evaluator import SEED
from rlpolicy.ranks import from_all_ranks
from rlpolicy.strategies import paths, runner
from tests.envs.resuming import CASES, SMALL, SPREAD, assert_same_bits, run
from tests.games import Squad, Timetable
from tests.toys import SILENT, Counter, assert_same_state

RANK, ACCELERATOR = int(os.environ["RANK"]), os.environ.get("ACCELERATOR", "cpu")


def late_on_one_rank():
    return Timetable({"a": range(31), "b": range(4) if RANK else [30], "c": range(31)})


def team():
    return rp.MultiAgent({name: rp.PPO(**SMALL) for name in "abc"}, None, ["a", "b"])


ALGORITHMS = {
    "ppo": CASES["ppo"],
    "appo": CASES["appo"],
    "adaptive": (lambda: rp.PPO(hidden_sizes=[8], lr=0.005, lr_kl_target=0.001), "Pendulum-v1", {"epochs": 4}),
    "mappo": (lambda: rp.MAPPO(**SMALL), Squad, {}),
    "coma": (lambda: rp.COMA(max_seq_len=2, hidden_sizes=[8], critic_hidden_sizes=[8]), SPREAD, {}),
    "qmix": (lambda: rp.QMIX(memory_size=4, max_seq_len=2, **SMALL), Squad, {}),
    "vdn": CASES["vdn"],
    "team": (team, late_on_one_rank, {"num_envs": 1, "rollout_steps": 4}),
    "dqn": CASES["dqn prioritized"],
    "sac": (lambda: rp.SAC(**SMALL), "Pendulum-v1", {"updates_per_step": 1, "iteration_steps": 4}),
    "td3": CASES["td3"],
    "tqc": (lambda: rp.TQC(quantiles=4, **SMALL), "Pendulum-v1", {"updates_per_step": 1, "iteration_steps": 4}),
    "qrdqn": CASES["qrdqn"],
    "pqn": CASES["pqn"],
    # With a q_weight above 0, each rank scales values by the size of its own minibatch's.
    "td3bc": (lambda: rp.TD3BC(q_weight=0, **SMALL), "Pendulum-v1", {}),
    "bc": (lambda: rp.BC(**SMALL), "CartPole-v1", {}),
    # With β above 0, each rank scales advantages by the size of its own minibatch's.
    "marwil": (lambda: rp.MARWIL(beta=0, **SMALL), "CartPole-v1", {}),
    "iql": (lambda: rp.IQL(**SMALL), "Pendulum-v1", {}),
    "cql": (lambda: rp.CQL(**SMALL), "CartPole-v1", {}),
}
RESUMED = ("ppo", "dqn")
TRACED = ALGORITHMS if "EVERY_FAST_PATH" in os.environ else ("ppo", "adaptive", "coma", "team", "dqn", "sac", "td3")


def thin_out(patch):
    """Leave rank 1 two thirds of its valid rows, so that a plain mean over the ranks is wrong."""
    for kind in (IndexSampler, ReplaySampler) if RANK else ():

        def minibatch(self, update, whole=kind.minibatch):
            batch = whole(self, update)
            valid = batch["valid"]
            batch["valid"] = valid & (torch.arange(valid.shape[-1], device=valid.device) % 3 > 0)
            return batch

        patch.setattr(kind, "minibatch", minibatch)
    update = Priorities.update  # a row that was taken out reports an error of -1
    patch.setattr(Priorities, "update", lambda self, slots, errors: update(self, slots, abs(errors)))


def together(batches):
    if "policies" in batches[0]:
        names = batches[0]["policies"]
        return rp.batch.joined({name: together([batch["policies"][name] for batch in batches]) for name in names})
    return tree_map(lambda *columns: torch.cat(columns, batches[0]["valid"].dim() - 1), *batches)


class BesideOneProcess(L.Callback):
    """Makes every update again, in a copy that has no Trainer, on both ranks' minibatches as one."""

    def __init__(self):
        self.statistics, self.unequal = defaultdict(list), 0

    def on_train_batch_start(self, trainer, policy, batch, index):
        batches, self.twin = from_all_ranks(batch), copy.deepcopy(policy)
        self.unequal += batches[0]["valid"].sum() != batches[1]["valid"].sum()
        self.twin.current_optimizers()[0].load_state_dict(copy.deepcopy(trainer.optimizers[0].state_dict()))
        gradients, statistics = self.twin.update_rule.gradients_of(both := together(batches))
        self.twin.apply_gradients(gradients)
        for name, value in statistics.items():
            owner, _, kind = name.rpartition("/")
            rows = int((both["policies"][owner] if owner else both)["valid"].sum()) if "policies" in both else None
            if kind.startswith(("grad_norm", "entropy")) or (kind == "loss" and rows is None):
                self.statistics[name].append((float(value), int(both["valid"].sum()) if rows is None else rows))

    def on_train_batch_end(self, trainer, policy, *_):
        torch.testing.assert_close(policy.state_dict(), self.twin.state_dict(), rtol=1e-4, atol=1e-4)
        states = (owner.current_optimizers()[0].state_dict()["state"] for owner in (policy, self.twin))
        torch.testing.assert_close(*states, rtol=1e-3, atol=1e-6)

    def on_train_epoch_end(self, trainer, policy):
        assert self.statistics
        for name, pairs in self.statistics.items():
            values, rows = zip(*pairs, strict=True)
            if sum(rows):
                wanted = pytest.approx(np.average(values, weights=rows), rel=1e-3, abs=1e-5)
                assert float(trainer.callback_metrics[f"train/{name}"]) == wanted, name
        self.statistics.clear()


def on_two(case, strategy, ckpt_path=None, callbacks=None, **options):
    """`run`, which must leave the same bits on both ranks."""
    options |= {"accelerator": ACCELERATOR} | ({} if callbacks is None else {"callbacks": callbacks})
    result = run(case, ckpt_path, strategy=strategy, devices=1, num_nodes=2, **{"max_epochs": 3} | options)
    assert_same_bits(*from_all_ranks(result[:3]))
    return result


def assert_near(first, second):
    # Only a fast path makes Adam's state for weights that never move.
    states = [(own[0], {key: state for key, state in own[1].items() if state["step"]}) for own in (first, second)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=2e-4)
    for ours, theirs in zip(first[2], second[2], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-4), (ours, theirs)


def check_algorithm(name, patch):
    thin_out(patch)
    case, reference = ALGORITHMS[name], BesideOneProcess()
    on_two(case, "ddp", callbacks=[reference], trainer=L.Trainer if name == "ppo" else rp.Trainer)
    assert reference.unequal
    if name not in TRACED:
        return
    stock, fast = on_two(case, "stock"), on_two(case, "traced")
    assert not hasattr(stock[3].strategy, "path")
    assert fast[3].strategy.path == "traced"
    assert_near(fast, stock)
    if ACCELERATOR == "gpu" and name in RESUMED:
        assert_near(on_two(case, "fused", callbacks=[]), stock)
    if name == "team":  # only rank 1 has data for b
        assert fast[3].optimizers[0].state[fast[3].lightning_module.policies["b"].actor[0].weight]["step"] > 0
    if name in RESUMED:
        assert_same_bits(fast, resumed := on_two(case, "ddp", "1.ckpt"))
        assert resumed[3].strategy.path == "traced"


class Uneven(rp.BC):
    """Only rank 1 asks to stop, at the third update of each iteration. Its buffer follows the rank's own data."""

    def build(self):
        super().build()
        self.register_buffer("seen", torch.zeros(4))

    def training_step(self, batch, batch_idx):
        self.deactivate("actor", torch.as_tensor(batch_idx == 2) & (RANK == 1))
        loss = super().training_step(batch, batch_idx)["loss"] * (1 + self.seen.square().sum())
        self.seen.add_(batch["obs"].mean(0))
        return loss


def steps_of(result):
    return {int(state["step"]) for state in result[1].values()}


def check_a_stop_and_a_buffer(patch):
    case = (lambda: Uneven(**SMALL), "CartPole-v1", {})
    stock, fast = on_two(case, "stock"), on_two(case, "traced")
    assert steps_of(fast) == {2 * 3}
    assert fast[0]["seen"].any()
    assert_near(fast, stock)


def check_one_rank_ends_episodes_and_passes_the_kl(patch):
    case = (lambda: rp.PPO(kl_stop=1e-5, **SMALL), lambda: Counter(5 if RANK else 500), {})
    stock, fast = on_two(case, "stock"), on_two(case, "traced")
    assert_near(fast, stock)
    last = fast[2][-1]
    assert 0 < last["train/updated_actor"] < 1
    assert (last["counters/env_steps_sampled"], last["counters/episodes"], last["episode/return_mean"]) == (192, 18, 5)


class Counting(rp.BC):
    """One graph reads a buffer as a Python number, and the other changes it."""

    def build(self):
        super().build()
        self.register_buffer("count", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.log("both", batch_idx + RANK + 0.0, on_epoch=True, sync_dist=True, batch_size=1)
        return super().training_step(batch, batch_idx) | {"count": self.count.item()}

    def after_update(self):
        self.count.add_(1)


def check_a_counter_and_a_synchronised_log(patch):
    case = (lambda: Counting(**SMALL), "CartPole-v1", {})
    assert_near(fast := on_two(case, "traced"), on_two(case, "stock"))
    assert (fast[2][-1]["train/count"], fast[2][-1]["both_epoch"]) == (9.5, 2)  # updates 8 to 11; 0 to 3 and 1 to 4


class Poisoned(rp.BC):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] * (float("nan") if RANK else 1)


def check_nan_on_one_rank(patch):
    for strategy in ("stock", "traced"):
        policy = Poisoned(**SMALL)
        with pytest.raises(rp.errors.NonFiniteError, match="No such gradient was applied"):
            on_two((lambda policy=policy: policy, "CartPole-v1", {}), strategy)
        assert all(parameter.isfinite().all() for parameter in policy.parameters())


class Untraceable(rp.BC):
    """Only its second graph fails, only on rank 1, and only from the second iteration."""

    is_late = False

    def end_iteration(self, statistics):
        self.is_late = bool(RANK)

    def after_update(self):
        if self.is_late:
            torch._dynamo.graph_break()


def check_one_rank_cannot_trace(patch):
    case = (lambda: Untraceable(**SMALL), "CartPole-v1", {})
    result = on_two(case, "auto")
    assert "is not one graph" in result[3].strategy.reason
    assert_near(result, on_two(case, "stock"))


def check_one_rank_cannot_compile(patch):
    def compile_graph(graph, inputs):
        if RANK:
            raise runner.CompileError("another torch")
        return runner.StaticExecutor(graph)

    case = ALGORITHMS["bc"]
    patch.setattr(paths, "repays_compiling", lambda trainer: True)
    patch.setattr(paths, "missing_compiler_reason", lambda device: None)
    patch.setattr(runner, "compile_graph", compile_graph)
    strategy = on_two(case, "auto")[3].strategy
    assert (strategy.path, strategy.reason) == ("traced", "another torch")

    patch.setattr(paths, "missing_compiler_reason", lambda device: "no compiler" if RANK else None)
    with pytest.raises(rp.ConfigError, match="'fused' cannot be used: no compiler"):
        on_two(case, "fused")


class Differentiate(L.Callback):
    def on_train_batch_start(self, trainer, policy, batch, index):
        wanted = copy.deepcopy(policy).update_rule.gradients_of(together(from_all_ranks(batch)))[0]
        torch.testing.assert_close(list(policy.update_rule.gradients_of(batch)[0]), list(wanted))


def check_gradients_taken_by_hand(patch):
    """Built policies with several optimizers take theirs so."""
    thin_out(patch)
    on_two((lambda: rp.PPO(grad_clip=None), "CartPole-v1", {}), "ddp", callbacks=[Differentiate()], max_epochs=1)


class StopRankOne(L.Callback):
    def on_train_epoch_end(self, trainer, policy):
        trainer.should_stop = RANK == 1


def check_a_callback_stops_one_rank(patch):
    assert on_two("ppo", "ddp", callbacks=[StopRankOne()])[3].current_epoch == 1


class Tallied(gym.Wrapper):
    episodes = 0

    def reset(self, **arguments):
        Tallied.episodes += 1
        return super().reset(**arguments)


def check_ranks_share_an_evaluation(patch):
    def train(**options):
        L.seed_everything(0, verbose=False)
        policy, settings = rp.PPO(**SMALL), SILENT | {"accelerator": ACCELERATOR, "strategy": "ddp"} | options
        trainer = rp.Trainer(48, devices=1, num_nodes=2, **settings)
        trainer.fit(policy, rp.RolloutDataModule("CartPole-v1", 2, 4, epochs=2))
        return policy, trainer

    policy, trainer = train(eval_every_steps=1, eval_episodes=5, eval_wrappers=[Tallied])
    assert Tallied.episodes == 1 + 3 * (2 if RANK else 3)  # the trial, and then a share of each evaluation
    alone = rp.evaluate(policy, "CartPole-v1", 5, SEED)
    assert (trainer.evaluator.result, trainer.callback_metrics["eval/return_mean"]) == (alone, alone.mean_return)
    assert_same_state(policy, train()[0])
    assert (
        trainer.test(policy, verbose=False)[0]["test/return_mean"] == rp.evaluate(policy, "CartPole-v1", 5).mean_return
    )
    assert rp.evaluate("random", "CartPole-v1", 3, rank_share=(RANK, 2)) == rp.evaluate("random", "CartPole-v1", 3)


CHECKS = {name: lambda patch, name=name: check_algorithm(name, patch) for name in ALGORITHMS} | {
    check.__name__.removeprefix("check_"): check
    for check in (
        check_a_stop_and_a_buffer,
        check_one_rank_ends_episodes_and_passes_the_kl,
        check_a_counter_and_a_synchronised_log,
        check_nan_on_one_rank,
        check_one_rank_cannot_trace,
        check_one_rank_cannot_compile,
        check_gradients_taken_by_hand,
        check_a_callback_stops_one_rank,
        check_ranks_share_an_evaluation,
    )
}

if __name__ == "__main__":
    for chosen in sys.argv[1:] or CHECKS:
        with pytest.MonkeyPatch.context() as own_patch:
            CHECKS[chosen](own_patch)
        print(f"passed: {chosen}.", flush=True)
