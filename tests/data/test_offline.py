import json
import pickle
from collections import Counter
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rlpolicy as rp
from rlpolicy.data.offline import dataset
from rlpolicy.policy.model import warmed_up
from tests.logs import Watcher, numbered, played, train, write
from tests.toys import SILENT, History, Masked, Strict, assert_same_state, python


def watch(rows, updates, options=None, without=(), **data):
    policy = Watcher(**options or {})
    train(policy, write(rows, without=without, row_group_size=7), updates, **data)
    return policy


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=8), st.integers(1, 5), st.booleans(), st.booleans())
def test_every_step_comes_once_in_each_pass(lengths, iteration_updates, stream, postprocesses):
    class Postprocessing(Watcher):
        def postprocess_rollout(self, rollout):
            return rollout

    rows, policy = numbered(lengths), Postprocessing() if postprocesses else Watcher()
    sizes = {"iteration_updates": iteration_updates, "buffer_megabytes": 5e-4, "stream": stream, "num_workers": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dataset, "MIN_POOL_STEPS", 1)
        train(policy, write(rows, row_group_size=5), len(rows), minibatch_size=3, **sizes)
    seen = policy.column("rewards")
    assert len(seen) == 3 * len(rows)
    for start in range(0, len(seen), len(rows)):
        assert sorted(seen[start : start + len(rows)]) == [row["rewards"] for row in rows]


def test_n_step_targets_stop_at_ends_and_bootstrap_at_time_limits():
    policy = watch(numbered([3, 3], terminated=[0]), 1, minibatch_size=6, n_step=2)
    found = zip(*(policy.column(name) for name in ("obs", "rewards", "discounts", "new_obs")), strict=True)
    assert sorted(found) == [
        (0, 0.5, 0.25, 2), (1, 2, 0, 3), (2, 2, 0, 3),
        (100, 150.5, 0.25, 102), (101, 152, 0.25, 103), (102, 102, 0.5, 103),
    ]  # fmt: skip


@pytest.mark.parametrize("how", [{"without": ["new_obs"]}, {"ignore_final_observation": True}])
def test_a_last_step_without_its_next_is_learned_from_only_if_none_is_needed(how, capsys):
    rows = numbered([2, 3, 1], terminated=[0])
    policy = watch(rows, 1, minibatch_size=4, **how)
    assert sorted(zip(policy.column("obs"), policy.column("discounts"), strict=True)) == [
        (0, 0.5),
        (1, 0),
        (100, 0.5),
        (101, 0.5),
    ]
    assert {101, 102} < set(policy.column("new_obs"))
    assert "2 episodes are cut off" in capsys.readouterr().out
    policy = Watcher()
    policy.reads_next_step = False
    train(policy, "log.parquet", 1, minibatch_size=6, ignore_final_observation=True)
    assert sorted(policy.column("obs")) == [0, 1, 100, 101, 102, 200]


def test_sequences_start_from_the_state_that_acting_would_have():
    options = {"memory": "lstm", "memory_size": 3, "max_seq_len": 2, "use_prev_action": True, "use_prev_reward": True}
    rows = numbered([5, 1, 4])
    policy = watch(rows, 4, options | {"frame_stack": 2, "lr": 0}, minibatch_size=8, burn_in=3)
    expected, state, reward = {}, None, None
    for row in rows:
        _, state, extras = policy.compute_single_action(
            row["obs"], state, 1 - row["actions"] if state else None, reward
        )
        expected[row["rewards"]] = extras["action_dist_inputs"]
        state, reward = (None, None) if row["truncateds"] else (state, row["rewards"])
    assert set(policy.column("rewards")) == set(expected)
    for batch in policy.seen:
        for steps in (batch, warmed_up(policy, batch, batch["burn_in"])):
            log_probs = policy.action_distribution(steps).log_probs[batch["valid"]].detach()
            wanted = np.stack([expected[reward] for reward in batch["rewards"][batch["valid"]].tolist()])
            torch.testing.assert_close(log_probs, torch.tensor(wanted).log_softmax(1), atol=1e-6, rtol=0)


def test_recorded_states_are_used_only_if_asked_for():
    rows, options = numbered([4], state_in_0=[7.0, 7.0]), {"memory": "gru", "memory_size": 2, "max_seq_len": 2}
    assert 7 not in watch(rows, 1, options, minibatch_size=4).column("state_in")
    assert set(watch(rows, 1, options, minibatch_size=4, recorded_states=True).column("state_in")) == {7}
    with pytest.raises(rp.DataError, match=r"with 3 numbers a step.*has 2"):
        watch(rows, 1, options | {"memory_size": 3}, recorded_states=True)


def test_postprocessing_sees_whole_episodes_with_the_current_weights_and_never_its_own_work():
    class Stamping(Watcher):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            stamp = self.actor[0].bias[:1].expand(len(batch["rewards"]))
            return batch | {"rewards": batch["rewards"].cumsum(0), "stamp": stamp}

    policy = Stamping(lr=1.0, grad_clip=None)
    train(policy, write(numbered([3, 2], weights=5.0, price=2.5)), 3, minibatch_size=5, iteration_updates=1)
    assert Counter(policy.column("rewards")) == dict.fromkeys([0, 1, 3, 100, 201], 3)
    assert policy.column("stamp")[::5] == pytest.approx([0, -1, -2], abs=1e-3)
    assert (policy.column("price")[0], policy.column("recorded_weights")[0], "weights" in policy.seen[0]) == (
        2.5,
        5,
        False,
    )
    assert policy.encoder.normalizer.moments.count == 5
    assert policy.encoder.normalizer.mean.item() == pytest.approx(40.8)


class Profit(rp.PreLearner):
    def to_episodes(self, rows):
        rows.columns["rewards"] = rows.columns["rewards"] - 1
        return [episode for episode in super().to_episodes(rows)[""] if len(episode) > 1]


def test_a_subclass_makes_its_own_episodes_in_workers_too():
    rows = numbered([2, 1, 3] * 4, income=4.0)
    sizes = {"stream": True, "buffer_megabytes": 5e-4, "num_workers": 2, "minibatch_size": 20}
    policy = watch(rows, 1, without=["rewards"], prelearner=Profit, schema={"rewards": "income"}, **sizes)
    assert set(policy.column("rewards")) == {3}
    assert sorted(policy.column("obs")) == [row["obs"][0] for row in rows if row["eps_id"] % 3 != 1]


@pytest.mark.parametrize("stream", [False, True])
def test_held_out_episodes_are_never_trained_on_and_their_loss_is_logged(stream):
    class Telling(Watcher):
        def training_step(self, batch, batch_idx):
            return {"loss": super().training_step(batch, 0), "reward": batch["rewards"].mean()}

    policy, history, rows = Telling(), History(), numbered([4] * 10)
    sizes = {"stream": stream, "buffer_megabytes": 1e-3, "num_workers": 0, "minibatch_size": 14}
    train(policy, write(rows, row_group_size=6), 4, {"callbacks": [history]}, validation_share=0.3, **sizes)
    held = {row["rewards"] for row in rows} - set(policy.column("rewards"))
    assert (len(held), len({reward // 100 for reward in held})) == (12, 3)
    assert history.column("val/reward") == pytest.approx([np.mean(list(held))])


def test_spaces_come_from_the_user_the_environment_or_the_values(capsys):
    path = write([row | {"actions": [row["actions"] * 4 - 1.5]} for row in numbered([4])])
    assert rp.OfflineDataModule(path).action_space == spaces.Box(-1.5, 2.5, (1,))
    train(rp.BC(), path, 1)
    assert "Actions: Box(-1.5, 2.5" in (printed := capsys.readouterr().out)
    assert "inferred" in printed
    assert "environment's units" in printed
    env = {"env": lambda: Strict(spaces.Box(0, 9, (1,)), spaces.Box(-2, 2, (1,)))}
    for data, units in (
        (env, {-0.75, 1}),
        (env | {"action_space": {"type": "Box", "low": -1.5, "high": 6.5}}, {-1, 0}),
        (env | {"action_units": "policy"}, {-1, 1}),
    ):
        policy = Watcher()
        train(policy, path, 1, **data)
        assert set(policy.column("actions")) == units


def test_flattened_observations_are_taken_apart_for_the_environments_space():
    space = spaces.Dict(
        side=spaces.Discrete(3, start=5), cart=spaces.Tuple([spaces.Box(0, 1, (2, 2)), spaces.MultiDiscrete([2, 3])])
    )
    space = spaces.Dict(dict(sorted(space.items())), seed=0)
    members = [space.sample() for _ in range(6)]
    rows = [
        {
            "eps_id": e,
            "obs": spaces.flatten(space, obs).tolist(),
            "actions": e % 2,
            "rewards": float(e),
            "terminateds": True,
        }
        for e, obs in enumerate(members)
    ]
    policy = watch(rows, 1, observation_space=space, minibatch_size=6)
    (batch,) = policy.seen
    for row, index in enumerate(batch["rewards"].long().tolist()):
        assert batch["obs"]["side"][row] + 5 == members[index]["side"]
        for found, wanted in zip(batch["obs"]["cart"], members[index]["cart"], strict=True):
            np.testing.assert_array_equal(found[row], wanted)


@pytest.mark.parametrize("source", ["info", "obs"])
def test_recorded_masks_limit_the_policy(source):
    policy = rp.CQL()
    train(policy, write(played(lambda: Masked(source), 5)), 2, env=lambda: Masked(source))
    assert policy.limited_by == "mask"
    assert rp.evaluate(policy, lambda: Masked(source), 5).mean_length == 3


@pytest.mark.parametrize(("key", "options"), [("action_mask", {}), ("allowed", {"mask_key": "allowed"})])
def test_a_cut_off_episode_takes_its_last_mask_from_its_last_observation(key, options):
    class Bootstrapping(Watcher):
        reads_next_step = True

    masks = [[1, 0], [1, 1], [0, 1]]
    rows = numbered([2])
    for t, row in enumerate(rows):
        row |= {name: {"time": row[name], key: masks[t + (name == "new_obs")]} for name in ("obs", "new_obs")}
    policy = Bootstrapping(**options)
    train(policy, write(rows), 1, minibatch_size=2)
    [batch] = policy.seen
    order = batch["rewards"].argsort()
    assert batch["rewards"][order].tolist() == [0, 1]
    assert batch["new_invalid_action_mask"][order].int().tolist() == masks[1:]


@pytest.mark.parametrize(
    ("change", "policy", "data", "message"),
    [
        ({"actions": 2}, rp.BC, {"action_space": spaces.Discrete(2)}, r"log\.parquet.*Discrete\(2\)"),
        ({"action_mask": [0, 1]}, rp.BC, {}, "step 0 of episode '0' is one that its own mask rules out"),
        ({"rewards": 1e39}, rp.BC, {}, "not a finite float32"),
        ({}, rp.BC, {"env": "CartPole-v1"}, r"obs has the shape \[1\], which does not fit Box"),
        ({}, rp.PPO, {}, "learns from its own rollouts"),
        ({}, lambda: rp.BC(memory="gru"), {"burn_in": 4}, "burn_in is 4, but the longest episode has 4"),
        ({}, rp.BC, {"burn_in": 1}, "the policy has none"),
        ({}, rp.BC, {"n_step": 2}, "n_step is for targets that bootstrap"),
        ({}, rp.BC, {"action_space": {"type": "Discret", "n": 2}}, "action_space must be a space"),
        ({}, rp.BC, {"env": "rlpolicy.envs.teams:TwoStepGame"}, "environment has several agents"),
        (
            {"truncateds": True, "terminateds": False},
            rp.IQL,
            {"ignore_final_observation": True},
            "mark it as terminated",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_folder_exists(change, policy, data, message):
    rows = [row | change | ({"eps_id": i} if "truncateds" in change else {}) for i, row in enumerate(numbered([4, 2]))]
    with pytest.raises(rp.RLPolicyError, match=message):
        rp.Trainer(1, accelerator="cpu").fit(policy(), datamodule=rp.OfflineDataModule(write(rows), **data))
    assert not Path("runs").exists()


def test_total_steps_counts_updates_exactly_through_a_resume_and_schedules_follow_them():
    path, history, policy = write(numbered([9])), History(), rp.BC(lr=[[0, 1e-2], [10, 0]])
    train(policy, path, 7, iteration_updates=4).save_checkpoint("a.ckpt")
    assert (policy.counters.updates, policy.counters.env_steps) == (7, 0)
    data = pickle.loads(pickle.dumps(rp.OfflineDataModule(path, iteration_updates=4)))
    rp.Trainer(13, callbacks=[history], **SILENT).fit(
        rp.BC(lr=[[0, 1e-2], [10, 0]]), datamodule=data, ckpt_path="a.ckpt"
    )
    assert history.column("counters/updates") == [11, 13]
    assert history.column("train/lr") == pytest.approx([3e-3, 0])


def test_a_policy_counts_environment_steps_again_when_it_goes_online():
    policy = rp.DQN(hidden_sizes=[4])
    train(policy, write(played("CartPole-v1", 2)), 30, env="CartPole-v1", minibatch_size=4)
    rp.Trainer(20, **SILENT).fit(policy, datamodule=rp.ReplayDataModule("CartPole-v1", minibatch_size=4))
    assert (policy.counters.env_steps, policy.counters.offline_updates) == (20, 30)


def test_one_seed_gives_one_run_under_a_plain_trainer_too():
    path, policies = write(played("CartPole-v1", 5)), []
    for trainer in (L.Trainer(max_steps=9, **SILENT), rp.Trainer(9, strategy="stock", **SILENT)):
        torch.manual_seed(1)
        policies.append(rp.MARWIL())
        trainer.fit(policies[-1], datamodule=rp.OfflineDataModule(path, iteration_updates=3))
    assert_same_state(*policies)


def test_each_policy_learns_from_its_own_agents_and_a_frozen_one_from_none():
    names = {"hunter_0": 1000, "hunter_1": 2000, "prey_0": 3000, "guard_0": 4000}
    rows = [
        row | {"agent_id": name, "rewards": row["rewards"] + base}
        for name, base in names.items()
        for row in numbered([2])
    ]
    team = rp.MultiAgent(
        {name: Watcher() for name in ("hunter", "prey", "guard")}, policies_to_train=["hunter", "prey"]
    )
    train(team, write(rows), 2, minibatch_size=4)
    assert Counter(team.policies["hunter"].column("rewards")) == {1000: 2, 1001: 2, 2000: 2, 2001: 2}
    assert Counter(team.policies["prey"].column("rewards")) == {3000: 4, 3001: 4}
    assert not team.policies["guard"].seen
    assert len(set(watch(rows, 1, minibatch_size=8).column("rewards"))) == 8


RANKS = """
import json, sys, torch, rlpolicy as rp
from tests.logs import Watcher
from tests.toys import SILENT
if __name__ == "__main__":
    found = {}
    for stream in (False, True):
        policy = Watcher()
        sizes = dict(minibatch_size=4, iteration_updates=2, stream=stream, buffer_megabytes=1e-4, num_workers=0)
        trainer = rp.Trainer(6, strategy="ddp", devices=2, **SILENT)
        trainer.fit(policy, datamodule=(data := rp.OfflineDataModule("log.parquet", **sizes)))
        found[stream] = policy.column("rewards"), policy.encoder.normalizer.mean.item(), len(data.source)
    json.dump(found, open(f"rank{trainer.global_rank}.json", "w"))
    trainer.strategy.barrier()
"""


@pytest.mark.slow
def test_two_ranks_share_the_rows_with_none_lost_or_repeated():
    rows = numbered([6] * 8)
    write(rows, row_group_size=6)
    Path("ranks.py").write_text(RANKS)
    result = python("ranks.py")
    assert result.returncode == 0, result.stderr
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    assert first["true"][2] == 8
    for stream in ("false", "true"):
        assert sorted(first[stream][0] + second[stream][0]) == [row["rewards"] for row in rows]
        assert first[stream][1] == second[stream][1]
