"""`lr_kl_target`: a learning rate that follows the KL divergence."""

import lightning as L
import pytest
import torch
from torch.distributions import Normal, kl_divergence

import rlpolicy as rp
from rlpolicy.policy.rates import RateControl
from tests.envs.resuming import assert_same_bits, run
from tests.games import Nim
from tests.toys import fit

ADAPTIVE = {"lr": 2e-3, "lr_kl_target": 0.002, "hidden_sizes": [8]}
DATA = {"minibatch_size": 8}


@pytest.mark.parametrize(
    ("rate", "kl", "wanted"),
    [
        (3e-3, 0.021, 2e-3),
        (3e-3, 0.019, 3e-3),
        (3e-3, 0.006, 3e-3),
        (3e-3, 0.004, 4.5e-3),
        (1.2e-5, 1, 1e-5),
        (9e-3, 1e-4, 1e-2),
        (3e-3, 0, 3e-3),
        (3e-3, float("nan"), 3e-3),
    ],
)
def test_the_rule(rate, kl, wanted):
    control, rate, kl = RateControl(0.01, None, []), torch.tensor(rate), torch.tensor(kl)
    assert control.adapted(rate, kl, torch.tensor(True)) == pytest.approx(wanted)
    assert control.adapted(rate, kl, torch.tensor(False)) == rate


class ByHand(L.Callback):
    """Follows the rule with torch's own divergence, and compares before every step."""

    rates = (ADAPTIVE["lr"],)

    def on_train_batch_start(self, trainer, policy, batch, index):
        inputs = (x.double().chunk(2, -1) for x in (batch["action_dist_inputs"], policy(batch["obs"])))
        kl = kl_divergence(*(Normal(mean, log_std.exp()) for mean, log_std in inputs)).sum(-1).mean()
        factor = 1 / 1.5 if kl > 0.004 else 1.5 if kl < 0.001 and index else 1
        self.rates += (min(max(self.rates[-1] * factor, 1e-5), 1e-2),)

    def on_train_batch_end(self, trainer, policy, *_):
        rates = {group["name"]: group["lr"] for group in trainer.optimizers[0].param_groups}
        assert rates == pytest.approx({"actor": self.rates[-1], "critic": 0.125})


def test_the_rate_follows_the_exact_divergence_and_the_critic_keeps_its_own():
    hand = ByHand()
    trainer = fit(rp.PPO(critic_lr=0.125, **ADAPTIVE), "Pendulum-v1", 3, {"callbacks": [hand]}, **DATA)
    assert {round(b / a, 2) for a, b in zip(hand.rates, hand.rates[1:], strict=False)} >= {0.67, 1, 1.5}
    assert trainer.callback_metrics["train/lr"] == pytest.approx(sum(hand.rates[-8:]) / 8)


@pytest.mark.slow
def test_the_fast_path_adapts_alike_and_resumes_exactly(fast):
    case = (lambda: rp.PPO(layer_norm=True, weight_decay=0.1, activation="elu", **ADAPTIVE), "Pendulum-v1", DATA)
    stock, whole = run(case, max_epochs=3), run(case, max_epochs=3, strategy=fast)
    assert whole[3].strategy.path == fast
    assert [row["train/lr"] for row in whole[2]] == pytest.approx([row["train/lr"] for row in stock[2]])
    torch.testing.assert_close(whole[0], stock[0], rtol=1e-3, atol=1e-4)
    assert_same_bits(whole, run(case, "1.ckpt", max_epochs=3, strategy=fast))


def test_turning_it_off_brings_lr_back():
    run((lambda: rp.PPO(**ADAPTIVE), "CartPole-v1", DATA), max_epochs=1)
    fixed = (lambda: rp.PPO(**ADAPTIVE | {"lr_kl_target": None}), "CartPole-v1", DATA)
    assert run(fixed, "1.ckpt", max_epochs=2)[2][-1]["train/lr"] == ADAPTIVE["lr"]


def test_each_member_of_a_team_has_its_own_rate():
    policy = rp.MultiAgent({"first": rp.PPO(**ADAPTIVE | {"lr_kl_target": 100}), "second": rp.PPO(lr=0.004)})
    trainer = fit(policy, Nim, 2, **DATA)
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [0.01, 0.01, 0.004, 0.004]
    assert trainer.callback_metrics["train/first/lr"] == pytest.approx(0.01)


def test_a_schedule_is_refused():
    with pytest.raises(rp.ConfigError, match="only its first value"):
        rp.PPO(lr=[[0, 1e-3], [100, 0]], lr_kl_target=0.01)
