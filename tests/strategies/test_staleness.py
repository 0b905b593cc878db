"""A graph never goes stale in silence: a run gives the stock path's result, or says why it has left the graph."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from torch.nn.functional import one_hot
from torch.utils.checkpoint import checkpoint

import rlpolicy as rp
from tests.strategies.runs import assert_same_run, run
from tests.toys import assert_same_state, fit

pytestmark = pytest.mark.slow

SETTINGS = {}


def with_term(term, base=rp.PPO):
    """A policy whose loss pulls on a bias as strongly as `term(policy, batch, output)` says."""

    class Changed(base):
        def __init__(self, **options):
            super().__init__(hidden_sizes=[8], lr=0.01, grad_clip=None, **options)
            self.weight, self.calls, self.mode = 0.5, 0, "plain"
            self.register_buffer("offset", torch.zeros(()))
            self.table = np.ones(3, np.float32)
            SETTINGS["weight"] = 0.5
            random.seed(0)
            np.random.seed(0)

        def training_step(self, batch, batch_idx):
            output = super().training_step(batch, batch_idx)
            size = term(self, batch, output)
            return output | {"loss": output["loss"] + size * next(self.actor.parameters()).sum(), "size": size}

    return Changed


def change_everything(trainer, policy):
    policy.weight = SETTINGS["weight"] = -1.5 * policy.weight
    policy.offset = policy.offset + 1
    policy.calls += 1
    policy.mode += "er"
    policy.table[0] -= 1


def both_paths(cls, iterations=5, hooks=None, **options):
    hooks = hooks or {"on_train_epoch_end": change_everything}
    return [
        run(cls, "CartPole-v1", strategy, iterations, options=options | {"callbacks": [LambdaCallback(**hooks)]})
        for strategy in ("auto", None)
    ]


FOLLOWED = {
    "a float": lambda policy, *_: policy.weight,
    "an int, a global and the epoch": lambda policy, *_: policy.calls * SETTINGS["weight"] + policy.current_epoch,
    "a branch on a number": lambda policy, *_: 1.0 if policy.counters.iterations > 3 else -1.0,
    "one_hot": lambda _, batch, __: one_hot(batch["actions"].long(), num_classes=2)[:, 0].float().mean(),
    "a numpy array": lambda policy, *_: torch.from_numpy(policy.table).sum(),
    "a new tensor": lambda policy, *_: policy.offset,
    "torch's random numbers": lambda policy, batch, _: torch.randn(()) + torch.dropout(batch["obs"], 0.5, True).mean(),
}


@pytest.mark.filterwarnings("error:The traced update")
@pytest.mark.parametrize("name", FOLLOWED)
def test_the_graph_follows(name):
    auto, plain = both_paths(with_term(FOLLOWED[name]))
    assert auto[1].strategy.path == "traced"
    assert len(set(auto[2].column("train/size"))) > 1
    assert_same_run(auto, plain)


def test_a_number_that_changes_at_every_iteration_is_traced_twice_and_never_compiled(long_run, capsys):
    auto, plain = both_paths(lambda: with_term(FOLLOWED["a float"])(max_retraces=1))
    assert capsys.readouterr().out == "Traced path: the update changes during the run.\n"
    assert not long_run
    assert_same_run(auto, plain)


def counts(policy, *_):
    policy.calls += 1
    return policy.calls


def tries_the_step(policy, *_):
    try:
        return policy.global_step
    except Exception:
        return 1


def assigns(policy, *_):
    policy.offset.data = policy.offset + 1
    return policy.offset


def recomputes(policy, batch, _):
    return checkpoint(lambda obs: torch.dropout(policy(obs), 0.5, True), batch["obs"], use_reentrant=False).mean()


def item_without_gradients(_, batch, output):
    with torch.no_grad():
        return output["entropy"].item()


LEFT = {
    "the step, with a fallback": (tries_the_step, "global_step"),
    "an assignment to data": (assigns, ".data"),
    "a checkpoint around dropout": (recomputes, "torch.utils.checkpoint"),
    "a branch on a tensor": (
        lambda _, batch, output: 1.0 if output["entropy"] > 0.69 else -1.0,
        "test_staleness.py, line",
    ),
    "a Python side effect": (counts, "changes a Python object (self)"),
    "the step": (lambda policy, *_: policy.global_step, "global_step"),
    "the step of a script's Trainer": (lambda *_: SETTINGS["trainer"].global_step, "global_step"),
    "Python's random numbers": (lambda *_: random.uniform(0, 1), "random module"),
    "Python's plain random numbers": (lambda *_: random.random(), ""),
    "Python's normal numbers": (lambda *_: random.gauss(0, 1), ""),
    "Python's random choice": (lambda *_: random.choice([-1.0, 1.0]), ""),
    "numpy's random numbers": (lambda *_: np.random.rand(), "not one graph"),
}


@pytest.mark.parametrize("name", LEFT)
def test_the_run_leaves_the_graph_and_says_why_once(name, capsys):
    term, reason = LEFT[name]
    auto, plain = both_paths(with_term(term), 2, {"on_fit_start": lambda trainer, _: SETTINGS.update(trainer=trainer)})
    [line] = capsys.readouterr().out.splitlines()
    assert line.startswith("Stock path: ")
    assert reason in line
    assert_same_run(auto, plain)


@pytest.mark.parametrize(
    "term",
    [
        item_without_gradients,
        lambda policy, *_: policy.offset.add_(1).item(),
        lambda _, batch, output: batch["obs"][batch["obs"] > 0].sum(),
        lambda _, batch, output: batch["obs"].tensor_split(batch["actions"].long().sum()[None])[0].sum(),
    ],
    ids=["item", "item of a buffer", "mask", "split"],
)
def test_values_and_shapes_that_depend_on_the_data_are_not_frozen(term):
    with pytest.warns(UserWarning, match="runs through autograd"):
        assert_same_run(*both_paths(with_term(term), 2))


def test_tracing_again_and_again_ends_and_names_the_cause():
    cls = with_term(lambda policy, *_: len(policy.mode))
    auto, plain = both_paths(lambda: cls(max_retraces=1), 4)
    assert auto[1].strategy.path == "stock"
    assert_same_run(auto, plain)
    change = LambdaCallback(on_train_epoch_end=change_everything)
    with pytest.raises(rp.ConfigError, match=r"max_retraces=1 .*mode"):
        run(lambda: cls(max_retraces=1), "CartPole-v1", "traced", 3, options={"callbacks": [change]})


def at_epoch_one(change):
    return LambdaCallback(
        on_train_epoch_start=lambda trainer, policy: trainer.current_epoch == 1 and change(trainer, policy)
    )


def replace_optimizer(trainer, policy):
    trainer.optimizers = [torch.optim.Adam(policy.parameters(), lr=0.01, eps=1e-5)]


LATE = {
    "accumulation": (GradientAccumulationScheduler({1: 3}), "stock"),
    "another optimizer": (at_epoch_one(replace_optimizer), "traced"),
    "maximize": (at_epoch_one(lambda trainer, _: trainer.optimizers[0].param_groups[0].update(maximize=True)), "stock"),
    "a gradient hook": (at_epoch_one(lambda _, policy: policy.actor[0].weight.register_hook(torch.neg)), "stock"),
    "a forward hook": (at_epoch_one(lambda _, p: p.critic[0].register_forward_hook(lambda m, x, y: -y)), "traced"),
}


@pytest.mark.parametrize("name", LATE)
def test_what_a_callback_sets_up_during_the_run_takes_effect(name):
    callback, path = LATE[name]
    auto, plain = (run(rp.PPO, "CartPole-v1", each, 3, options={"callbacks": [callback]}) for each in ("auto", None))
    assert auto[1].strategy.path == path
    assert_same_run(auto, plain)


def test_a_parameter_in_two_groups_takes_one_step():
    class Overlapping(rp.PPO):
        def parameter_groups(self):
            return super().parameter_groups() | {"all": list(self.parameters())}

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), eps=1e-5)

    assert_same_run(*(run(Overlapping, "CartPole-v1", strategy, 1) for strategy in ("auto", None)))


def test_a_parameter_that_the_loss_never_reaches_leaves_the_graph_fit_to_compile(long_run):
    class Spare(rp.PPO):
        def build(self):
            super().build()
            self.spare = torch.nn.Parameter(torch.ones(2))

    assert run(Spare, "CartPole-v1", "auto", 3)[1].strategy.path == "fused"
    [graph] = long_run
    assert all(
        isinstance(node.meta["example_value"], torch.Tensor) for node in graph.graph.find_nodes(op="placeholder")
    )


class BetweenBursts(rp.Callback):
    """Replay calls this hook within an iteration."""

    def __init__(self, change):
        self.change, self.adam_steps = change, []

    def on_rollout_end(self, trainer, policy, rollout):
        self.adam_steps.append(max((int(s["step"]) for s in trainer.optimizers[0].state.values()), default=0))
        self.change(trainer, policy)


def with_replay(cls, change):
    torch.manual_seed(0)
    policies, trainers, hooks = [], [], [BetweenBursts(change), BetweenBursts(change)]
    for strategy, hook in zip(("auto", "stock"), hooks, strict=True):
        torch.manual_seed(0)
        policies.append(cls())
        trainers.append(fit(policies[-1], "CartPole-v1", 2, {"strategy": strategy, "callbacks": [hook]}))
    return policies, trainers, hooks


def test_what_a_hook_changes_within_an_iteration_holds_from_the_next_update():
    def change(trainer, policy):
        policy.weight *= -1.1
        trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    policies, trainers, hooks = with_replay(with_term(FOLLOWED["a float"], rp.DQN), change)
    assert trainers[0].strategy.path == "traced"
    assert hooks[0].adam_steps == hooks[1].adam_steps
    assert len(set(hooks[0].adam_steps)) > 4
    assert_same_state(*policies, 1e-5)
    assert trainers[0].callback_metrics["train/size"] == pytest.approx(trainers[1].callback_metrics["train/size"])


def test_a_loss_that_stops_being_a_graph_within_an_iteration_goes_on_as_stock(capsys):
    cls = with_term(lambda policy, _, output: 1.0 if policy.calls > 4 and output["loss"] > 0 else 0.0, rp.DQN)
    policies, trainers, _ = with_replay(cls, lambda _, policy: setattr(policy, "calls", policy.calls + 1))
    assert "Stock path: training_step is not one graph" in capsys.readouterr().out
    steps = {int(state["step"]) for state in trainers[0].optimizers[0].state.values()}
    assert steps == {trainers[0].global_step} == {policies[0].counters.updates}
    assert trainers[0].callback_metrics["train/size"] == 1


class Unfreezes(rp.PPO):
    """One layer begins to learn later, so Adam has taken fewer steps with it than with the rest of its group."""

    def on_train_epoch_start(self):
        self.actor[0].requires_grad_(self.current_epoch >= 2)


def test_a_layer_that_is_unfrozen_has_its_own_bias_correction():
    auto, plain = (run(lambda: Unfreezes(lr=0.01), "CartPole-v1", strategy) for strategy in ("traced", None))
    assert {int(state["step"]) for state in auto[1].optimizers[0].state.values()} == {12, 24}
    assert_same_run(auto, plain)


@pytest.mark.parametrize(
    ("fault", "named"),
    [(lambda batch: batch["obs"] * torch.ones(1001), "RuntimeError.*1001"), (lambda batch: batch.typo, "typo")],
)
def test_an_error_that_tracing_meets_is_named(fault, named):
    with pytest.raises(rp.ConfigError, match=f"one graph: .*{named}"):
        run(with_term(lambda _, batch, output: fault(batch)), "CartPole-v1", "traced", 1)
