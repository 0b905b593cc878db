"""Members that learn from rollouts and from replay in one run, each with its own settings and optimizer."""

import copy

import lightning as L
import pytest
import torch

import rlpolicy as rp
from tests.envs.crowds import Shifts
from tests.envs.resuming import SMALL, assert_same_bits, run
from tests.toys import SILENT, History, fit

TWO = {"env_kwargs": {"shifts": {"p": (0, 2), "q": (0, 2)}}}
OWN = {"p": {"epochs": 3, "minibatch_size": 16}, "q": {"updates_per_step": 0.25, "minibatch_size": 5}}
PLAIN = {"hidden_sizes": [8], "normalize_observations": False}


class SlowQ(rp.DQN):
    def configure_optimizers(self):
        return torch.optim.RMSprop(self.parameter_groups()["q"], lr=0.01, momentum=0.5)


def pair(q=rp.DQN, **options):
    ppo = rp.PPO(lr=0.01, normalize_advantages=False, **PLAIN)  # a lone batch would be standardised by itself
    return rp.MultiAgent({"p": ppo, "q": q(lr=0.02, target_update_every=3, **PLAIN)}, **options)


def settings(**q):
    return TWO | {"per_policy": OWN | {"q": OWN["q"] | {"warmup_steps": 32, "buffer_size": 200} | q}}


class Twins(L.Callback):
    """Shows each minibatch to a lone copy of its member, with no Trainer."""

    def on_train_start(self, trainer, policy):
        self.twins, self.seen = {name: copy.deepcopy(own) for name, own in policy.policies.items()}, []

    def on_train_batch_start(self, trainer, policy, batch, batch_idx):
        [(name, own)] = batch["policies"].items()
        self.seen.append((name, int(own["valid"].sum())))
        self.twins[name].reward_scale.scale.copy_(policy.policies[name].reward_scale.scale)
        self.twins[name].learn_on_batch(own.map(torch.clone))


@pytest.mark.parametrize("q", [rp.DQN, SlowQ])
def test_each_member_learns_as_it_would_alone_from_its_own_minibatches(q):
    twins, history, policy = Twins(), History(), pair(q)
    fit(policy, Shifts, 3, {"callbacks": [twins, history]}, **settings())
    assert twins.seen == [("p", 16)] * 6 + ([("p", 16)] * 6 + [("q", 5)] * 8) * 2
    for name, twin in twins.twins.items():
        torch.testing.assert_close(dict(policy.policies[name].named_parameters()), dict(twin.named_parameters()))
    assert policy.policies["q"].updates_since_copy == 16 % 3
    assert (history.rows[-1]["train/q/buffer_steps"], history.rows[-1]["train/q/updated_q"]) == (96, 1)


def test_ppo_learns_the_same_bits_whether_or_not_dqn_learns_beside_it():
    weights = []
    for trained in (None, ["p"]):
        L.seed_everything(0, verbose=False)
        fit(policy := pair(policies_to_train=trained), Shifts, 3, **settings(prioritized=True))
        weights.append(policy.policies["p"].state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_both_find_the_known_answer_on_the_fast_path():
    L.seed_everything(0, verbose=False)
    policy = rp.MultiAgent({"p": rp.PPO(lr=0.01), "q": rp.DQN(lr=0.003, gamma=0.5, target_update_every=20)})
    data = rp.RolloutDataModule(Shifts, 2, 32, per_policy={"q": {"minibatch_size": 32, "buffer_size": 2000}}, **TWO)
    (trainer := rp.Trainer(640, strategy="traced", **SILENT)).fit(policy, datamodule=data)
    observations, q = torch.tensor([[0.0, 1], [1, 1], [2, 1]]), policy.policies["q"]
    values = q(observations).detach() * q.reward_scale.scale
    torch.testing.assert_close(values, torch.tensor([[0.75, 1.75], [0.5, 1.5], [0, 1]]), atol=0.05, rtol=0)
    assert rp.evaluate(policy, Shifts, episodes=1, **TWO).mean_agent_returns == {"p": 3, "q": 3}
    assert trainer.global_step == 10 * 10 + 9 * 64


@pytest.mark.slow
@pytest.mark.parametrize(
    ("q", "own", "checkpoint"),
    [(rp.DQN, {"warmup_steps": 64}, "1.ckpt"), (SlowQ, {"prioritized": True, "n_step": 2}, "3.ckpt")],
)
def test_a_run_resumes_exactly(q, own, checkpoint, capsys):
    case = lambda: pair(q), Shifts, settings(**own)
    assert_same_bits(run(case), run(case, checkpoint))
    assert "differ" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("per_policy", "message"),
    [
        ({"qq": {}}, "per_policy names 'qq', which is not one of: p, q"),
        ({"q": {"epochs": 2}}, r"q \(DQN\) has no setting 'epochs'"),
        ({"p": {"buffer_size": 20}}, r"p \(PPO\) has no setting 'buffer_size'. It takes: minibatch_size, epochs"),
        ({"q": {"buffer_size": 20}}, "For the policy 'q' .* buffer_size is 20, but these settings need at least"),
        ({"q": {"n_step": 0}}, "For the policy 'q' .* n_step"),
        ({"p": {"minibatch_size": 33}}, "For the policy 'p' .* more than the whole rollout"),
        ({"q": {"warmup_steps": 90}}, "leaves none of total_steps"),
        ({"q": 3}, "per_policy must be like"),
    ],
)
def test_bad_settings_are_refused_by_name(per_policy, message):
    with pytest.raises(rp.ConfigError, match=message):
        fit(pair(), Shifts, None, {"total_steps": 96}, per_policy=per_policy, **TWO)


@pytest.mark.slow
def test_a_buffer_grows_with_the_agents_and_keeps_every_episode_whole(capsys):
    case = lambda: rp.DQN(frame_stack=2, **SMALL), Shifts, {"prioritized": True, "n_step": 2}
    unbroken = run(case)
    data = unbroken[3].datamodule
    buffer = data.buffers[""]
    steps = buffer.gather((buffer.columns["kind"] == 1).nonzero()[:, 0], data._samplers[""].window)
    assert (buffer.num_rings, buffer.steps) == (32, unbroken[3].lightning_module.counters.agent_steps)
    assert (buffer.priorities.values > 0).sum() == buffer.steps
    now, then = steps["obs"][:, -1], steps["new_obs"][:, -1]
    assert torch.equal(now[:, 1], then[:, 1])
    assert (then[:, 0] - now[:, 0] != 2)[~steps["terminateds"]].sum() == 2  # the newest step of each live agent
    for checkpoint in ("1.ckpt", "3.ckpt"):
        assert_same_bits(unbroken, run(case, checkpoint))
    assert "differ" not in capsys.readouterr().out


def test_a_setting_that_is_null_is_left_out():
    data = rp.RolloutDataModule(Shifts, per_policy={"p": {"epochs": None, "minibatch_size": 8}, "q": {"n_step": None}})
    assert data.per_policy == {"p": {"minibatch_size": 8}, "q": {}}
