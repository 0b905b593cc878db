import contextlib
import os
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from hypothesis import given
from hypothesis import strategies as st

import rlpolicy as rp
from rlpolicy.data.buffer import STEP, Priorities, ReplayBuffer
from rlpolicy.policy.unroll import Unroll
from tests.data.buffers import CPU, everything, filled
from tests.games import Nim, Timetable
from tests.toys import SILENT, Counter, History, Strict, data_for, fit


@pytest.mark.parametrize(
    ("end", "discounts"), [("terminateds", [0.125, 0, 0, 0]), ("truncateds", [0.125, 0.125, 0.25, 0.5])]
)
def test_n_step_answers(end, discounts):
    buffer, never = ReplayBuffer(1, 20, 1, 0, CPU, None), torch.zeros(4, 1, dtype=torch.bool)
    obs = torch.arange(4.0)[:, None]
    rollout = rp.Batch(
        obs=obs, new_obs=obs + 1, rewards=obs + 1, valid=~never, actions=obs, terminateds=never, truncateds=never
    )
    for _ in range(2):  # the second episode must not leak into the first
        buffer.add(rp.Batch(rollout, **{end: obs == 3}))
    batch = everything(buffer, n_step=3)
    assert batch["rewards"].tolist() == [2.75, 4.5, 5, 4] * 2
    assert batch["discounts"].tolist() == discounts * 2
    assert batch["new_obs"].tolist() == [3, 4, 4, 4] * 2
    assert batch[end].tolist() == [False, True, True, True] * 2


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 4), st.integers(1, 3), st.integers(1, 5), st.booleans())
def test_every_drawn_step_equals_a_plain_list_of_steps(seed, rings, n_step, frames, chunk, reloads):
    rng, steps = np.random.default_rng(seed), 60
    valid, terminated, truncated = (rng.random((steps, rings)) < share for share in (0.8, 0.1, 0.1))
    obs, new_obs, truth = np.zeros((steps, rings, frames)), np.zeros((steps, rings, frames)), {}
    rewards = rng.integers(9, size=(steps, rings)).astype(np.float32)
    for ring in range(rings):
        stack, times = None, np.flatnonzero(valid[:, ring]).tolist()
        for t in times:
            obs[t, ring] = stack = stack or [1000 * ring + t + 0.5] * frames
            new_obs[t, ring] = stack = [*stack[1:], 1000 * ring + t + 1]
            stack = None if terminated[t, ring] or truncated[t, ring] else stack
        for index, t in enumerate(times):
            total, discount, windows = 0, 1, truth.setdefault(1000 * ring + t, [])
            for last in times[index : index + n_step]:
                total, discount = total + discount * rewards[last, ring], discount / 2
                bootstrap = discount * (not terminated[last, ring])
                windows.append((obs[t, ring].tolist(), total, bootstrap, new_obs[last, ring].tolist()))
                if terminated[last, ring] or truncated[last, ring]:
                    break
    columns = {"obs": obs, "new_obs": new_obs, "rewards": rewards, "valid": valid, "terminateds": terminated}
    columns |= {"truncateds": truncated, "actions": np.arange(steps)[:, None] + 1000 * np.arange(rings)}
    rollout = rp.Batch({name: torch.from_numpy(column) for name, column in columns.items()})
    buffer = ReplayBuffer(rings, 25, frames, frames - 1, CPU, Priorities(25 * rings, 1))
    for start in range(0, steps, chunk):
        buffer.add(rollout.map(lambda column, start=start: column[start : start + chunk]))
    if reloads:  # into one of another shape
        state, buffer = buffer.state_dict(), ReplayBuffer(2, 30, frames, frames - 1, CPU, Priorities(60, 1))
        buffer.load_state_dict(state)
    batch = everything(buffer, n_step=n_step)
    assert len(set(batch["actions"].tolist())) == buffer.steps >= 10
    assert batch["valid"].all()
    assert ((buffer.priorities.values > 0)[: buffer.size] == (buffer.columns["kind"] == STEP).numpy()).all()
    assert set(buffer.columns["kind"][buffer.draw(50, rng)].tolist()) == {STEP}
    for row, key in enumerate(batch["actions"].tolist()):
        drawn = tuple(batch[name][row].tolist() for name in ("obs", "rewards", "discounts", "new_obs"))
        assert drawn in truth[key][0 if reloads and rings != 2 else -1 :]  # dealing to other rings cuts some windows


def test_uniform_draws_are_even_over_the_steps():
    buffer = filled(rp.DQN(), Counter)
    counts = np.bincount(buffer.draw(480_000, np.random.default_rng(0)))
    assert counts[counts > 0] == pytest.approx([10_000] * 48, abs=450)


def test_priorities_give_their_shares_and_the_weights_that_undo_them():
    priorities, slots = Priorities(10_000, alpha=0.5), np.array([3, 70, 9999])
    priorities.update(slots, np.array([1.0, 4, 25]))
    drawn, weights = priorities.draw(40_000, 1.0, np.random.default_rng(0))
    assert [np.mean(drawn == slot) for slot in slots] == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)
    assert [weights[drawn == slot][0] for slot in slots] == pytest.approx([1, 1 / 2, 1 / 5], abs=1e-5)
    priorities.admit(np.array([3, 5]), np.array([False, True]))
    assert priorities.values[[3, 5]] == pytest.approx([0, 5])


def test_priorities_follow_the_errors_of_the_loss():
    policy = rp.DQN(lr=0.0, gamma=0.0, normalize_observations=False)
    buffer = filled(policy, Counter, prioritized=True, priority_alpha=1, updates_per_step=1, env_kwargs={"reward": 0.3})
    batch, values = everything(buffer), buffer.priorities.values
    errors = (policy(batch["obs"]).gather(1, batch["actions"][:, None])[:, 0] - 0.3).abs().detach().numpy()
    is_seen = values[values > 0] != 1
    assert is_seen.sum() > 40
    assert values[values > 0][is_seen] == pytest.approx(errors[is_seen], abs=1e-5)


class Shifting(Counter):
    """At step t only action t is legal, at the last observation too."""

    action_space = spaces.Discrete(4)

    def __init__(self, source):
        super().__init__(terminate=False)
        self.source = source
        if source == "method":
            self.action_masks = lambda: np.arange(4) == self.buffer[0]
        if source == "obs":
            self.observation_space = spaces.Dict(t=self.observation_space, action_mask=spaces.MultiBinary(4))

    def show(self):
        mask, time = np.int8(np.arange(4) == self.buffer[0]), self.buffer.copy()
        obs = {"t": time, "action_mask": mask} if self.source == "obs" else time
        return obs, {"action_mask": mask} if self.source == "info" else {}

    def reset(self, **kwargs):
        super().reset(**kwargs)
        return self.show()

    def step(self, action):
        middle = super().step(action)[1:4]
        return self.show()[0], *middle, self.show()[1]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("source", ["obs", "info", "method"])
def test_the_next_mask_is_that_of_the_true_next_observation(source, mode):
    def env():
        return (
            gym.vector.SyncVectorEnv([lambda: Shifting(source)] * 2, autoreset_mode=mode) if mode else Shifting(source)
        )

    batch = everything(filled(rp.DQN(), env), n_step=2)
    now, then = (batch[name]["t"] if source == "obs" else batch[name] for name in ("obs", "new_obs"))
    expected = torch.arange(4) == then
    if (source, mode) == ("method", AutoresetMode.SAME_STEP):  # it has been reset by the time that it can be asked
        expected |= then == 3
    assert then.max() == 3
    assert torch.equal(batch["invalid_action_mask"], torch.arange(4) == now)
    assert torch.equal(batch["new_invalid_action_mask"], expected)


@pytest.mark.parametrize("burn_in", [0, 3])
def test_sequences_replay_the_q_values_that_acting_saw(burn_in):
    class Noting(rp.DQN):
        def postprocess_rollout(self, rollout):
            return rp.Batch(rollout, seen=rollout["action_dist_inputs"])

    options = {"use_prev_action": True, "use_prev_reward": True, "frame_stack": 2}
    policy = Noting(lr=0.0, memory="lstm", max_seq_len=4, **options)
    buffer = filled(policy, Counter, 3, buffer_size=60, burn_in=burn_in, n_step=2, env_kwargs={"length": 7})
    batch = everything(buffer, policy, 2, burn_in)
    if burn_in:  # what was recorded at the sequence's own start is not what it starts from
        batch["ahead"]["state_in"] += 1
    q, valid = policy.actor(Unroll(policy, batch).now()), batch["valid"]
    torch.testing.assert_close(q[valid], batch["seen"][valid])
    reached = batch["ahead"]["obs"][..., -1, 0].gather(0, batch["new_rows"]) - batch["obs"][..., -1, 0]
    assert set(reached[valid].tolist()) == {1, 2}
    assert valid[0].all()
    assert not valid.all()


@pytest.mark.parametrize("by_wrapper", [False, True])
def test_a_million_stacked_frames_take_under_eight_gigabytes(by_wrapper):
    def env():
        return Strict(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(2))

    policy = rp.DQN(frame_stack=1 if by_wrapper else 4)
    wrappers = [{"FrameStackObservation": {"stack_size": 4}}] * by_wrapper
    buffer = filled(policy, env, wrappers=wrappers, buffer_size=100, minibatch_size=2, updates_per_step=1 / 32)
    batch = everything(buffer)
    assert batch["obs"].shape[1:] == (4, 84, 84)
    assert torch.equal(batch["obs"][:, 1:], batch["new_obs"][:, :-1])
    real = sum(leaf.nbytes for leaf in buffer.columns.values()) * 10**4
    assert 7e9 < real <= rp.ReplayDataModule(env, wrappers=wrappers).needed_bytes(policy) < 7.2e9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "updates"),
    [
        ({"updates_per_step": 1}, 180),
        ({"updates_per_step": 0.3}, 54),
        ({"updates_per_step": 2, "rollout_steps": 5}, 360),
    ],
)
def test_the_ratio_of_updates_the_warm_up_and_the_runs_end(data, updates):
    policy, history = rp.DQN(exploration={"type": "epsilon_greedy", "epsilon": 0.0}, lr=0.0), History()
    trainer = rp.Trainer(300, callbacks=[history], **SILENT)
    trainer.fit(policy, data_for(policy, Counter, warmup_steps=120, iteration_steps=100, **data))
    assert history.column("counters/env_steps_sampled") == [220, 300]
    assert trainer.global_step == policy.counters.updates == updates
    batch = everything(trainer.datamodule.buffers[""])
    assert batch["action_logp"].exp().tolist() == pytest.approx([0.5] * 120 + [1] * 180)


def test_steps_are_counted_when_the_trainer_stops_within_an_iteration():
    policy = rp.DQN()
    L.Trainer(max_steps=3, **SILENT).fit(policy, data_for(policy, Counter))
    assert policy.counters.env_steps == 16 + 3 * 4


@pytest.mark.slow
def test_resumes_with_its_buffer_from_a_side_file_that_loading_never_reads():
    def resume(**data):
        policy = rp.DQN()
        trainer = rp.Trainer(80, **SILENT)
        trainer.fit(policy, data_for(policy, "CartPole-v1", prioritized=True, **data), ckpt_path="a.ckpt")
        return trainer

    first = fit(rp.DQN(), "CartPole-v1", prioritized=True, buffer_size=10**6)
    first.save_checkpoint("a.ckpt")
    first.save_checkpoint("a.ckpt")
    [side] = Path().glob("a.ckpt.*.replay")
    assert side.stat().st_size < 10_000
    old = {tuple(row) for row in everything(first.datamodule.buffers[""])["obs"].tolist()}
    second = resume(num_envs=1)
    new = {tuple(row) for row in everything(second.datamodule.buffers[""])["obs"].tolist()}
    assert (len(old), len(new), old < new, second.global_step) == (48, 80, True, 16)

    side.write_bytes(side.read_bytes()[:-100])
    assert rp.load("a.ckpt").counters.env_steps == 48
    with pytest.raises(rp.CheckpointError, match=r"\.replay is cut short"):
        resume()
    side.unlink()
    with pytest.warns(UserWarning, match="empty buffer"):
        assert resume().datamodule.buffers[""].steps == 32


def test_a_plain_trainer_keeps_the_buffer_in_the_checkpoint():
    for epochs, path in ((1, None), (2, "a.ckpt")):
        policy, trainer = rp.DQN(), L.Trainer(max_epochs=epochs, **SILENT)
        trainer.fit(policy, data_for(policy, Counter), ckpt_path=path, weights_only=True)
        trainer.save_checkpoint("a.ckpt", weights_only=False)
    assert trainer.datamodule.buffers[""].steps == 80


def test_each_policy_of_several_has_a_buffer_of_its_own_turns():
    team = rp.MultiAgent({"a": rp.DQN(gamma=0.5), "b": "DQN"})
    buffers = fit(team, Timetable, env_kwargs={"turns": {"a": [0, 3], "b": [1]}}).datamodule.buffers
    a, b = everything(buffers["a"], n_step=2), everything(buffers["b"])
    assert set(zip(a["rewards"].tolist(), a["discounts"].tolist(), strict=True)) == {(611, 0.25), (1000, 0.5)}
    assert (b["rewards"].tolist(), b["discounts"].tolist()) == ([10] * 12, [0] * 12)


@pytest.mark.parametrize(
    ("make", "env", "data", "message"),
    [
        (
            rp.DQN,
            "CartPole-v1",
            {"buffer_size": 10**12},
            r"1,000,000,000,000 steps needs [\d,]+\.\d GB.*Lower buffer_size",
        ),
        (rp.DQN, "CartPole-v1", {"buffer_size": 4}, "need at least 8"),
        (rp.DQN, "CartPole-v1", {"burn_in": 2}, "burn_in warms up a memory"),
        (rp.DQN, "CartPole-v1", {"warmup_steps": 100}, "leaves none of total_steps"),
        (rp.DQN, "Pendulum-v1", {}, "DQN needs a Discrete action space"),
        (rp.TD3, "CartPole-v1", {}, "TD3 needs continuous actions"),
        (lambda: rp.SAC(target_entropy=-1), "CartPole-v1", {}, "lies between 0 and 0.693"),
        (rp.SAC, lambda: Strict(spaces.Discrete(2), spaces.Box(0, np.inf)), {}, "has an infinite one"),
        (rp.PPO, "CartPole-v1", {}, "PPO learns from a RolloutDataModule"),
        (lambda: rp.MultiAgent({"first": "DQN", "second": "PPO"}), Nim, {}, r"PPO \(second\) learns from a Rollout"),
    ],
)
def test_bad_settings_are_refused_before_a_run_exists(make, env, data, message):
    with pytest.raises(rp.ConfigError, match=message):
        rp.Trainer(100, accelerator="cpu").fit(make(), rp.ReplayDataModule(env, **data))
    assert not os.path.exists("runs")


def test_a_replay_policy_refuses_rollouts():
    with pytest.raises(rp.ConfigError, match="DQN learns from a ReplayDataModule"):
        rp.Trainer(100, **SILENT).fit(rp.DQN(), rp.RolloutDataModule("CartPole-v1"))


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1)])
def test_a_resumed_buffer_with_other_rings_keeps_every_step_that_fits(before, after):
    policy = rp.DQN(memory="gru", max_seq_len=3, lr=0.0, normalize_observations=False)
    old = filled(policy, Counter, 2, num_envs=before, burn_in=2, env_kwargs={"length": 50})
    new = ReplayBuffer(after, 160 // after, 1, 2, CPU, None)
    new.load_state_dict(old.state_dict())
    assert new.steps == old.steps == 80
    batch = everything(new, policy, burn_in=2)
    follows = (batch["obs"][1:] == batch["obs"][:-1] + 1)[..., 0] | batch["resets"][1:]
    assert follows[batch["valid"][1:]].all()  # no sequence runs on into another ring's steps


@pytest.mark.parametrize("write", range(2, 9))
def test_a_signal_within_add_leaves_only_sound_steps(write, monkeypatch):
    def rollout(start):
        stacks = (torch.arange(start, start + 6.0)[:, None, None] + torch.tensor([-1, 0])).clamp(min=0)
        never = torch.zeros(5, 1, dtype=torch.bool)
        columns = {"actions": stacks[:5, :, 1], "rewards": stacks[:5, :, 1], "terminateds": never, "truncateds": never}
        return rp.Batch(obs=stacks[:5], new_obs=stacks[1:], valid=~never, **columns)

    buffer, calls = ReplayBuffer(1, 16, 2, 1, CPU, None), iter(range(write - 1))
    for start in range(0, 30, 5):
        buffer.add(rollout(start))
    monkeypatch.setattr(buffer, "_write", lambda *args, real=buffer._write: (next(calls), real(*args)))
    with contextlib.suppress(StopIteration):
        buffer.add(rollout(30))
    loaded = ReplayBuffer(1, 32, 2, 1, CPU, None)
    loaded.load_state_dict(buffer.state_dict())
    batch = everything(loaded)
    assert len(batch["obs"]) >= 9
    assert torch.equal(batch["obs"], batch["actions"][:, None] + torch.tensor([-1, 0]))
    assert torch.equal(batch["new_obs"], batch["obs"] + 1)


def test_a_checkpoint_within_an_iteration_counts_what_its_buffer_holds():
    class Save(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 11:
                trainer.save_checkpoint("a.ckpt")

    policy = rp.DQN()
    fit(policy, Counter, 2, {"callbacks": [Save()]})
    saved = rp.load("a.ckpt").counters
    assert (saved.env_steps, saved.updates) == (torch.load("a.ckpt")["ReplayDataModule"]["steps"], 11)
    assert (policy.counters.env_steps, policy.counters.updates) == (80, 16)


def test_a_built_policy_can_learn_from_replay():
    class Replayed:
        learns_from, replay_noise_size = "replay", 2

    def loss(policy, batch):
        q = policy(batch["obs"]).gather(-1, batch["actions"][:, None])[:, 0] + 0 * batch["noise"][:, 1]
        target = batch["rewards"] + batch["discounts"] * policy(batch["new_obs"]).amax(-1).detach()
        policy.report_td_errors(batch, q - target)
        return rp.masked_mean(batch["weights"] * (q - target) ** 2, batch["valid"])

    policy = rp.build_policy("Q", loss, mixins=[Replayed])(gamma=0.5, lr=[[0, 0.01], ["100%", 0]])
    fit(policy, Counter, 6, prioritized=True, updates_per_step=1, env_kwargs={"length": 2})
    assert policy(torch.tensor([[0.0], [1]])).flatten().tolist() == pytest.approx([1.5, 1.5, 1, 1], abs=0.03)


def test_a_ratio_that_was_typed_to_three_places_makes_short_rounds():
    trainer = rp.Trainer(46, **SILENT)
    trainer.fit(policy := rp.DQN(), data_for(policy, Counter, num_envs=1, updates_per_step=0.333))
    assert (policy.counters.env_steps, trainer.global_step) == (46, 10)


def test_targets_stay_in_evaluation_mode():
    policy = rp.TD3(encoder=torch.nn.Dropout(), hidden_sizes=[4])
    fit(policy, "Pendulum-v1")
    policy.train()
    assert [part.encoder.training for part in (policy.critics, policy.target, policy.target_critics)] == [1, 0, 0]
