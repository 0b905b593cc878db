from types import SimpleNamespace

import lightning as L
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlpolicy as rp
from rlpolicy.data.rollout import shuffled_passes
from tests.toys import SILENT, Counter, History, assert_same_state, fit


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 3))
def test_every_epoch_holds_every_valid_row_once(rows, size, epochs):
    size = min(size, rows)
    storage = rp.Batch(row=torch.arange(rows), valid=torch.arange(rows) % 5 != 4)
    iteration = shuffled_passes(storage, size, epochs, torch.Generator())
    batches = [iteration.minibatch(update) for update in range(len(iteration.rows))]
    assert {len(batch["row"]) for batch in batches} == {size}
    for epoch in torch.cat([batch["row"][batch["valid"]] for batch in batches]).view(epochs, -1):
        assert sorted(epoch.tolist()) == storage["row"][storage["valid"]].tolist()


def test_each_epoch_is_shuffled_afresh():
    first, second = shuffled_passes(rp.Batch(valid=torch.ones(50, dtype=torch.bool)), 50, 2, torch.Generator()).rows
    assert not torch.equal(first, second)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_first_ratio_of_every_iteration_is_one(env):
    class Watched(rp.PPO):
        def training_step(self, batch, batch_idx):
            logp = self.distribution(self(batch["obs"])).logp(batch["actions"])
            gaps[batch_idx > 0].append((logp - batch["action_logp"]).abs().max().item())
            return super().training_step(batch, batch_idx)

    gaps = {False: [], True: []}
    data = rp.RolloutDataModule(env, num_envs=2, rollout_steps=16, epochs=2)
    L.Trainer(max_epochs=4, **SILENT).fit(Watched(lr=0.01), datamodule=data)
    assert len(gaps[False]) == 4
    assert max(gaps[False]) < 1e-5 < min(gaps[True])


def test_counters_rise_once_an_iteration_and_the_run_overshoots_by_less_than_one():
    history = History()
    options = {"total_steps": 70, "callbacks": [history]}
    fit(rp.PPO(), Counter, None, options, rollout_steps=15, minibatch_size=8, epochs=3)
    assert history.column("counters/env_steps_sampled") == history.column("counters/env_steps_trained") == [30, 60, 90]
    assert history.column("counters/updates") == [12, 24, 36]
    assert history.column("counters/episodes") == [10, 20, 30]


def test_one_seed_gives_one_result():
    policies = [rp.PPO() for _ in range(3)]
    for seed, policy in zip([1, 1, 2], policies, strict=True):
        torch.manual_seed(seed)
        fit(policy, "Pendulum-v1", 2)
    assert_same_state(policies[0], policies[1])
    assert not torch.equal(policies[0].encoder.normalizer.mean, policies[2].encoder.normalizer.mean)


def test_environments_are_closed_after_an_error_too():
    closed = []

    class Closing(Counter):
        def close(self):
            closed.append(self)

    fit(rp.PPO(), Closing)
    with pytest.raises(rp.NonFiniteError):
        fit(rp.PPO(), Closing, env_kwargs={"reward": float("nan")})
    assert len(closed) == 4


class InThirds(rp.PPO):
    batch_divisibility = 3


@pytest.mark.parametrize(
    ("policy", "env", "rollout_steps", "rows"),
    [
        (rp.PPO, "CartPole-v1", 20, 40),
        (rp.PPO, "CartPole-v1", 100, 64),
        (rp.PPO, "CartPole-v1", 800, 100),
        (rp.PPO, "CartPole-v1", 4096, 256),
        (InThirds, "CartPole-v1", 60, 120),
        (lambda: rp.PPO(memory="gru", max_seq_len=128), "CartPole-v1", 512, 256),
        (rp.PPO, "rlpolicy/TwoStep-v0", 512, 2 * 256),
    ],
)
def test_the_size_of_a_minibatch_that_is_left_out(policy, env, rollout_steps, rows):
    policy, data = policy(), rp.RolloutDataModule(env, 2, rollout_steps)
    policy.take_spaces_of(data)
    data.trainer = SimpleNamespace(lightning_module=policy)
    assert data.train_dataloader().minibatch_size == rows


def test_a_subclass_may_name_its_own_attribute_like_an_argument():
    class Data(rp.RolloutDataModule):
        def __init__(self):
            self.env_kwargs = {"length": 3}
            super().__init__(Counter, env_kwargs={"length": 5})

    assert Data().env_factory.kwargs == {"length": 5}
