import numpy as np
import pytest
import torch
from torch import nn

import rlpolicy as rp
from rlpolicy.distributions.categorical import Categorical
from tests.toys import Counter, assert_same_state, fit

SPACES = {"observation_space": Counter.observation_space, "action_space": Counter.action_space}


def entropy_loss(policy, batch):
    return rp.masked_mean(policy.action_distribution(batch).entropy(), batch["valid"])


def linear(policy, observation_space, action_space):
    return nn.Linear(1, 2)


def test_hooks_run_in_order_and_the_dry_run_leaves_no_trace():
    calls, seen = [], {}

    def noting(name, make=lambda *_: None):
        return lambda *arguments: calls.append(name) or make(*arguments)

    def snapshot(policy):
        seen.setdefault("streams", []).append(torch.get_rng_state().tolist())
        seen.setdefault("states", []).append(policy.get_weights() | vars(policy.counters))

    def noisy_loss(policy, batch):
        seen["rows"] = len(batch["valid"])
        return entropy_loss(policy, batch) * torch.rand(()) + batch["rewards"].sum()

    hooks = {
        "get_batch_divisibility_req": lambda policy: 1,
        "validate_spaces": lambda *_: None,
        "before_init": lambda policy: None,
        "make_model": lambda *_: nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2)),
        "before_loss_init": snapshot,
        "optimizer_fn": lambda policy: torch.optim.SGD(policy.parameters(), 0.1),
        "loss_fn": noisy_loss,
        "after_init": snapshot,
    }
    policy = rp.build_policy("Noted", **{name: noting(name, hook) for name, hook in hooks.items()})(**SPACES)
    assert (calls, seen["rows"]) == (list(hooks), 32)
    np.testing.assert_equal(*seen["states"])
    assert seen["streams"][0] == seen["streams"][1]
    assert set(fit(policy, Counter).train_dataloader.iteration.samplers[""].storage) == {
        "obs",
        "actions",
        "rewards",
        "valid",
    }


def test_each_loss_trains_only_its_own_optimizer():
    def losses(policy, batch):
        weight, bias = policy.model.weight.sum(), policy.model.bias.sum()
        return [weight + 100 * bias, bias + 100 * weight]

    def optimizers(policy):
        return [torch.optim.SGD([policy.model.weight], 1), torch.optim.SGD([policy.model.bias], 0.5)]

    policy = rp.build_policy("Two", losses, make_model=linear, optimizer_fn=optimizers)(grad_clip=None, **SPACES)
    before = policy.get_weights()
    trainer = fit(policy, Counter, 2)
    assert trainer.global_step == policy.counters.updates == 4
    assert policy.get_weights()["actor.weight"] == pytest.approx(before["actor.weight"] - 4)
    assert policy.get_weights()["actor.bias"] == pytest.approx(before["actor.bias"] - 2)
    assert len(policy.get_state()["optimizers"]) == 2
    assert {"train/loss_0", "train/loss_1"} <= set(trainer.callback_metrics)


def test_run_time_hooks_take_effect():
    def apply(policy, gradients):
        policy.model.bias.sub_(gradients[1])

    cls = rp.build_policy(
        "Hooked",
        lambda policy, batch: entropy_loss(policy, batch) + batch["doubled"].sum(),
        make_model_and_action_dist=lambda policy, *spaces: (linear(policy, *spaces), Categorical(2)),
        action_distribution_fn=lambda policy, obs: policy.model(obs) * 0 + torch.tensor([0.0, 50.0]),
        extra_action_out_fn=lambda policy, batch: {"doubled": 2.0 * batch["actions"]},
        compute_gradients_fn=lambda policy, loss, parameters: [torch.ones_like(p) for p in parameters],
        apply_gradients_fn=apply,
        stats_fn=lambda policy, batch: {"mean_doubled": batch["doubled"].mean()},
        grad_stats_fn=lambda policy, batch, gradients: {"gradient_sum": sum(g.sum() for g in gradients)},
        extra_learn_fetches_fn=lambda policy: {"seven": 7},
    )
    policy = cls(grad_clip=None, **SPACES)
    before, metrics = policy.get_weights(), fit(policy, Counter).callback_metrics
    assert [metrics[f"train/{name}"] for name in ("mean_doubled", "gradient_sum", "seven")] == [2, 4, 7]
    assert policy.get_weights()["actor.bias"] == pytest.approx(before["actor.bias"] - 2)
    assert policy.compute_single_action([0])[2]["doubled"] == 2


def test_a_sampler_acts_but_has_no_likelihoods():
    def sampler(policy, batch, explore):
        return torch.full((len(batch["obs"]),), int(explore))

    cls = rp.build_policy("Own", lambda p, b: p.model(b["obs"]).mean(), make_model=linear, action_sampler_fn=sampler)
    policy = cls()
    fit(policy, Counter)
    assert [policy.compute_single_action([0], explore=explore)[0] for explore in (False, True)] == [0, 1]
    with pytest.raises(rp.ConfigError, match="no log-likelihoods"):
        policy.compute_log_likelihoods([0], [[0]])


class Greets:
    def greeting(self):
        return f"hello {self.word}"


First = rp.build_policy("First", entropy_loss, defaults={"word": "you", "gamma": 0.5}, mixins=[Greets])
Second = First.with_updates("Second", defaults={"word": "there"}, stats_fn=lambda policy, batch: {"one": 1})


def test_a_derived_class_keeps_the_rest_and_loads_from_its_checkpoint():
    policy = Second(memory="gru")
    trainer = fit(policy, Counter)
    trainer.save_checkpoint("a.ckpt")
    loaded = rp.load("a.ckpt")
    assert (type(loaded), loaded.greeting(), loaded.gamma, First().word) == (Second, "hello there", 0.5, "you")
    assert trainer.callback_metrics["train/one"] == 1
    assert_same_state(loaded, policy)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"action_sampler_fn": print}, "needs make_model"),
        ({"action_distribution_fn": print}, "needs make_model"),
        ({"postproces_fn": print}, "Did you mean 'postprocess_fn'"),
        ({"make_model": lambda *_: nn.Linear(1, 5)}, "5 outputs"),
        ({"make_model": linear, "defaults": {"memory": "gru"}}, "memory cannot be set"),
        ({"loss_fn": lambda policy, batch: batch["returns"].mean()}, "reads the column 'returns'"),
        ({"loss_fn": lambda policy, batch: batch["rewards"]}, "scalar"),
        ({"get_batch_divisibility_req": lambda policy: 5}, "5 divides"),
    ],
)
def test_a_mistake_is_refused_before_training(hooks, message):
    with pytest.raises(rp.ConfigError, match=message):
        fit(rp.build_policy("Bad", **{"loss_fn": entropy_loss} | hooks)(), Counter)
