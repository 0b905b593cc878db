"""Replay draws what postprocessing and callbacks have made of the steps."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rlpolicy as rp
from rlpolicy.data.buffer import ReplayBuffer
from tests.data.buffers import CPU, everything, filled
from tests.logs import played, train, write
from tests.toys import Counter


def numbered(steps, rings, rng):
    """Each step's action and observation are its number, and an episode's last observation is a half more."""
    numbers = torch.arange(float(steps * rings)).view(steps, rings)
    ends, never = torch.from_numpy(rng.random((steps, rings)) < 0.15), numbers < 0
    new_obs = torch.where(ends, numbers + 0.5, numbers + rings)
    flags = {"valid": ~never, "terminateds": ends, "truncateds": never}
    return rp.Batch(obs=numbers, new_obs=new_obs, actions=numbers, rewards=torch.ones(steps, rings), **flags)


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 3), st.integers(1, 5), st.sampled_from([20, 99]))
def test_every_drawn_step_has_the_columns_that_the_hook_gave(seed, rings, n_step, chunk, length):
    rng, steps = np.random.default_rng(seed), 30
    raw = numbered(steps, rings, rng)
    changed = rp.Batch(raw, valid=torch.from_numpy(rng.random((steps, rings)) > 0.1))
    for name in ("obs", "new_obs"):
        changed[name] = torch.where(torch.from_numpy(rng.random((steps, rings)) < 0.03), -raw[name], raw[name])
    buffer = ReplayBuffer(rings, length, 1, 0, CPU, None)
    for start in range(0, steps, chunk):
        buffer.add(*(b.map(lambda column, start=start: column[start : start + chunk]) for b in (changed, raw)))
    other = ReplayBuffer(2, 200, 1, 0, CPU, None)
    other.load_state_dict(buffer.state_dict())
    assert other.steps == buffer.steps
    assert length == 20 or buffer.steps == changed["valid"].sum()
    for batch, n in ((everything(buffer, n_step=n_step), n_step), (everything(other), 1)):
        for row, number in enumerate(batch["actions"].int().tolist()):
            first, ring = divmod(number, rings)
            last = first
            while (
                last + 1 < min(first + n, steps) and changed["valid"][last + 1, ring] > raw["terminateds"][last, ring]
            ):
                last += 1
            assert changed["valid"][first, ring]
            assert batch["obs"][row] == changed["obs"][first, ring]
            assert batch["new_obs"][row] == changed["new_obs"][last, ring]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_saved_buffers_merge_when_only_one_keeps_new_obs_apart(order):
    raw, states = numbered(8, 1, np.random.default_rng(0)), []
    for rollout in (raw, rp.Batch(raw, new_obs=-raw["new_obs"])):
        (buffer := ReplayBuffer(1, 50, 1, 0, CPU, None)).add(rollout, raw)
        states.append(buffer.state_dict())
    merged = ReplayBuffer(1, 50, 1, 0, CPU, None)
    for index in order:
        merged.load_state_dict(states[index])
    expected = torch.cat([(1, -1)[index] * raw["new_obs"][:, 0] for index in order])
    assert torch.equal(everything(merged)["new_obs"], expected)


class Shifted(rp.DQN):
    shifts = ("new_obs",)

    def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
        return rp.Batch(batch, **{name: batch[name] + 10 for name in self.shifts})


@pytest.mark.slow
def test_a_traced_loss_reads_a_new_obs_that_a_callback_begins_to_change_within_an_iteration(fast):
    class Late(rp.Callback):
        steps = 0

        def on_rollout_end(self, trainer, policy, rollout):
            self.steps += rollout.env_steps
            rollout.batch["new_obs"] += 10 * (self.steps > 24)

    class Watched(rp.DQN):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) | {"gap": (batch["new_obs"] - batch["obs"]).max()}

    gaps = []
    for strategy in ("stock", fast):
        torch.manual_seed(0)
        policy = Watched(hidden_sizes=[4])
        filled(policy, Counter, trainer={"callbacks": [Late()], "strategy": strategy})
        gaps.append(policy.trainer.callback_metrics["train/gap"].item())
    assert gaps[0] == pytest.approx(gaps[1])
    assert 1 < gaps[0] < 11


def test_postprocessing_that_changes_both_alike_takes_no_more_memory():
    policy = Shifted(hidden_sizes=[4], memory="gru", max_seq_len=2)
    policy.shifts = ("obs", "new_obs")
    buffer = filled(policy, Counter)
    assert "new_obs" not in buffer.columns
    assert everything(buffer, policy)["obs"][0].min() == 10


def test_a_new_obs_that_sequences_could_not_read_is_refused():
    with pytest.raises(rp.ConfigError, match="new_obs differ"):
        filled(Shifted(hidden_sizes=[4], memory="gru", max_seq_len=2), Counter)


def test_a_column_that_replay_would_overwrite_is_refused():
    class Discounting(rp.DQN):
        def postprocess_rollout(self, rollout):
            return rp.Batch(super().postprocess_rollout(rollout), discounts=rollout["rewards"])

    with pytest.raises(rp.ConfigError, match="'discounts'"):
        filled(Discounting(hidden_sizes=[4]), Counter)


@pytest.mark.parametrize("base", [rp.SAC, rp.CQL])
def test_recorded_steps_have_a_changed_new_obs_and_for_sac_their_windows(base):
    batches = []

    class Relabel(base):
        def postprocess_rollout(self, rollout):
            return rp.Batch(super().postprocess_rollout(rollout), new_obs=torch.full_like(rollout["new_obs"], 0.125))

        def training_step(self, batch, batch_idx):
            batches.append(batch)
            return super().training_step(batch, batch_idx)

    train(Relabel(hidden_sizes=[4]), write(played("Pendulum-v1", 1)), 2, env="Pendulum-v1", minibatch_size=8, n_step=3)
    assert (batches[0]["new_obs"] == 0.125).all()
    assert ("inner_obs" in batches[0]) == (base is rp.SAC)
