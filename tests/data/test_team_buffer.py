"""A team's replayed steps, in a game whose every number is known."""

from functools import partial

import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.data.buffer import STEP
from rlpolicy.data.sampler import window_for
from tests.games import Nim, Squad, Timetable
from tests.simulators import Groups, Vmas
from tests.toys import SILENT

# a is there throughout and meets the time limit, b terminates after two steps, and c joins at the third.
COMES_AND_GOES = {"a": [0, 1, 2, 3], "b": [0, 1], "c": [2, 3]}
MAPPING = {"a": "team", "b": "team", "c": "other"}
RUNNERS = {"vectorization": "runners", "num_workers": 1}


def replayed(policy, env=lambda: Timetable(COMES_AND_GOES, with_state=True), **options):
    """Every step in the first environment's ring, as a row of one minibatch; and the buffer."""
    sizes = {"warmup_steps": 6, "iteration_steps": 18, "buffer_size": 200} | options
    data = rp.ReplayDataModule(env, 2, 1, 4, 0.5, **sizes)
    rp.Trainer(max_epochs=1, strategy="stock", **SILENT).fit(policy, datamodule=data)
    [(name, buffer)] = data.buffers.items()
    slots = (buffer.columns["kind"] == STEP).nonzero()[:, 0]
    window = window_for(policy.only_policy(name or None), data.n_step, data.burn_in)
    return buffer.gather(slots[slots % 2 == 0], window), buffer


def test_a_slot_holds_the_agents_of_one_step():
    batch, buffer = replayed(rp.QMIX(gamma=0.5, memory=None))
    assert buffer.steps == 24
    expected = {
        "alive": [[1, 1, 0], [1, 1, 0], [1, 0, 1], [1, 0, 1]],
        "new_alive": [[1, 1, 0], [1, 0, 1], [1, 0, 1], [1, 0, 1]],
        "agent_rewards": [[1, 1, 0], [10, 10, 0], [100, 0, 100], [1000, 0, 1000]],
        "rewards": [2, 20, 200, 2000],
        "discounts": [0.5] * 4,  # neither an agent's end nor the time limit ends the team's return
        "truncateds": [0, 0, 0, 1],
    }
    for name, rows in expected.items():
        assert batch[name].tolist() == rows * 3, name
    assert batch["obs"][:4, :, 0].tolist() == [[0, 0, 0], [1, 1, 0], [2, 0, 2], [3, 0, 3]]
    assert batch["new_obs"][:4, :, 0].tolist() == [[1, 1, 0], [2, 0, 2], [3, 0, 3], [4, 0, 4]]
    assert (batch["state"][:, 0].tolist(), batch["new_state"][:, 0].tolist()) == ([0, 1, 2, 3] * 3, [1, 2, 3, 4] * 3)


@pytest.mark.slow
def test_runners_fill_the_buffer_with_the_same_steps():
    env = partial(Timetable, COMES_AND_GOES, with_state=True)
    ours, theirs = (replayed(rp.QMIX(memory=None), env, **options)[0] for options in ({}, RUNNERS))
    for name in ("obs", "new_obs", "state", "new_state", "alive", "new_alive", "rewards", "discounts"):
        assert torch.equal(ours[name], theirs[name]), name


def test_a_tensor_simulators_state_is_that_of_its_step():
    class Pushing(Vmas):
        def __init__(self):
            super().__init__(2)
            self.action_space = Groups([spaces.Discrete(2)] * 2)

        def step(self, actions):
            return super().step([action.float().view(2, 1) for action in actions])

    batch, _ = replayed(rp.QMIX(memory=None, normalize_observations=False), Pushing)
    assert len(batch["obs"].unique()) > 4
    for prefix, rows in (("", batch["valid"]), ("new_", batch["discounts"] > 0)):
        assert torch.equal(torch.stack(batch[f"{prefix}state"], 1)[rows], batch[f"{prefix}obs"][rows])


def test_a_team_replays_beside_a_policy_that_learns_from_rollouts():
    policy = rp.MultiAgent({"team": rp.QMIX(memory=None), "other": rp.MAPPO()}, MAPPING)
    sizes = {"team": {"minibatch_size": 4, "updates_per_step": 0.25, "warmup_steps": 0, "buffer_size": 100}}
    data = rp.RolloutDataModule(lambda: Timetable(COMES_AND_GOES, with_state=True), 1, 8, 8, 1, per_policy=sizes)
    rp.Trainer(max_epochs=1, strategy="stock", **SILENT).fit(policy, datamodule=data)
    columns = data._replays.members["team"].replay.buffer.columns
    assert (columns["state"][:5, 0].tolist(), columns["rewards"][:4].tolist()) == ([0, 1, 2, 3, 4], [2, 20, 100, 1000])


def test_a_team_terminates_with_its_last_agent_and_the_mean_is_over_those_that_acted():
    policy = rp.MultiAgent({"team": rp.VDN(gamma=0.5, memory=None, team_reward="mean"), "other": "random"}, MAPPING)
    batch, _ = replayed(policy, lambda: Timetable({"a": [0], "b": [0, 1, 2], "c": [0, 1, 2, 3]}), n_step=2)
    assert batch["rewards"].tolist() == [1 + 5, 10 + 50, 100] * 3
    assert batch["discounts"].tolist() == [0.25, 0, 0] * 3


@pytest.mark.parametrize("burn_in", [0, 2])
def test_sequences_give_the_values_that_each_agent_acted_on(burn_in):
    """So each agent's memory and stack of frames start when it joins, wherever in a sequence that is."""

    class Keeping(rp.VDN):
        def postprocess_rollout(self, rollout):
            return rp.Batch(rollout, acted_on=rollout["action_dist_inputs"])

    policy = Keeping(lr=0, max_seq_len=3, frame_stack=2, use_prev_reward=True, normalize_observations=False)
    batch, _ = replayed(policy, burn_in=burn_in)
    now, following = policy.agent_outputs(batch)
    real = batch["alive"] & batch["valid"].unsqueeze(-1)
    torch.testing.assert_close(now[real], batch["acted_on"][real])
    goes_on = real[1:] & batch["valid"][:-1, :, None]
    torch.testing.assert_close(following[:-1][goes_on], batch["acted_on"][1:][goes_on])


def test_a_step_is_dropped_whole_if_a_hook_drops_an_agent_of_it():
    class Drop(rp.VDN):
        def postprocess_rollout(self, rollout):
            is_chosen = (rollout["t"] == 1) & (rollout["agent_ids"] == 1)
            return rp.Batch(rollout, valid=rollout["valid"] & ~is_chosen)

    batch, _ = replayed(Drop(memory=None))
    assert batch["rewards"].tolist() == [2, 200, 2000] * 3
    assert batch["new_obs"][:, 0, 0].tolist() == [1, 3, 4] * 3


def test_without_a_state_the_mixer_sees_every_latest_observation():
    batch, _ = replayed(rp.QMIX(memory=None), lambda: Timetable(COMES_AND_GOES))
    assert [part[:4, 0].tolist() for part in batch["state"]] == [[0, 1, 2, 3], [0, 1, 2, 2], [0, 0, 2, 3]]


@pytest.mark.parametrize(
    ("options", "env", "data", "message"),
    [
        ({}, Nim, {}, "turn-based"),
        ({}, lambda: Timetable({"a": [0, 1, 2], "b": [0, 2]}), {}, "skipped a step"),
        ({}, lambda: Timetable({"a": [0], "b": [0, 2]}), {}, "skipped a step"),
        ({}, Squad, {"hindsight": 0.5}, "without hindsight"),
        ({"lambda_": 0.5}, Squad, {"n_step": 2}, "n_step of 1"),
        ({"lambda_": 0.5, "memory": None}, Squad, {}, "a memory's sequences"),
        ({"team_reward": "max"}, Squad, {}, "team_reward"),
    ],
)
def test_refusals(options, env, data, message):
    with pytest.raises(rp.RLPolicyError, match=message):
        replayed(rp.VDN(max_seq_len=2, **options), env, **data)
