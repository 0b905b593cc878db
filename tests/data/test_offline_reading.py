"""Recorded data means to a policy what it meant to its writer, and to that policy's earlier runs; or it is refused."""

import json
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from gymnasium import spaces

import rlpolicy as rp
from rlpolicy.formats.reading import align_schema
from tests.logs import Watcher, numbered, train, write
from tests.toys import SILENT, Strict

LINE = spaces.Box(-np.inf, np.inf, (1,))
REGIONS, OFFERS = ["north", "south", "east"], ["wait", "push", "never"]
SCHEMA = {"obs": ["price", "stock", "region"], "actions": "offer", "categories": {"region": REGIONS, "offer": OFFERS}}
SORTED = SCHEMA | {"obs": ["price", "region", "stock"]}
SORTED["categories"] = {name: sorted(values) for name, values in SCHEMA["categories"].items()}


def shop():
    """The reward is the number of the offer, and the stock that of the region."""
    return write(
        [
            {"episode": row // 2, "price": 0.5, "stock": row % 3, "region": REGIONS[row % 3], "offer": OFFERS[row % 2]}
            | {"next_price": 0.5, "next_stock": (row + 1) % 3, "next_region": REGIONS[(row + 1) % 3]}
            | {"reward": row % 2, "terminated": row % 2, "propensity": 0.5}
            for row in range(12)
        ]
    )


@pytest.mark.parametrize(
    ("obs", "space"),
    [
        ("region", spaces.Discrete(3)),
        ({"where": "region", "price": ["price"]}, spaces.Dict(where=spaces.Discrete(3), price=LINE)),
        (["region", "offer"], spaces.MultiDiscrete([3, 3])),
        (["price", "region", "stock"], spaces.Tuple([LINE, spaces.Discrete(3), LINE])),
    ],
)
def test_declared_categories_are_categories_even_where_the_data_lacks_one(obs, space):
    data = rp.OfflineDataModule(shop(), schema=SCHEMA | {"obs": obs})
    assert (data.observation_space, data.action_space) == (space, spaces.Discrete(3))


@pytest.mark.parametrize("make", [rp.BC, lambda: rp.MultiAgent({"shop": rp.BC()})])
def test_agents_that_learned_categories_as_numbers_resume_with_them(make):
    path = write([row | {"agent_id": f"shop_{n}"} for row in pq.read_table(shop()).to_pylist() for n in range(2)])
    numbers = spaces.Box(-np.inf, np.inf, (3,))
    train(make(), path, 1, schema=SCHEMA, observation_space=numbers).save_checkpoint("a.ckpt")
    policy, data = make(), rp.OfflineDataModule(path, schema=SCHEMA, iteration_updates=1)
    rp.Trainer(2, strategy="stock", **SILENT).fit(policy, datamodule=data, ckpt_path="a.ckpt")
    assert (policy.counters.steps, policy.policy_of("shop_1").observation_space) == (2, numbers)


def test_an_action_may_hold_a_category_and_a_number():
    policy = rp.BC()
    train(policy, shop(), 1, schema=SCHEMA | {"obs": "stock", "actions": ["offer", "price"]})
    assert [type(part) for part in policy.action_space] == [spaces.Discrete, spaces.Box]


@pytest.mark.parametrize("how", ["resume", "plain trainer", "init_from", "load"])
def test_a_schema_in_another_order_means_what_the_policy_learned(how):
    path, numbers = shop(), spaces.Box(-9, 9, (3,))
    train(Watcher(), path, 1, schema=SCHEMA, observation_space=numbers).save_checkpoint("a.ckpt")
    data = rp.OfflineDataModule(path, schema=SORTED, observation_space=numbers, minibatch_size=12, iteration_updates=1)
    policy = rp.load("a.ckpt", Watcher) if how == "load" else Watcher()
    trainer = L.Trainer(max_steps=2, **SILENT) if how == "plain trainer" else rp.Trainer(2, strategy="stock", **SILENT)
    start = {} if how == "load" else {"init_from" if how == "init_from" else "ckpt_path": "a.ckpt"}
    trainer.fit(policy, datamodule=data, **start)
    batch = policy.seen[-1]
    assert batch["actions"].flatten().tolist() == batch["rewards"].tolist()
    assert batch["obs"][:, 1].tolist() == batch["obs"][:, 2].tolist()
    trainer.save_checkpoint("b.ckpt")
    first, second = (
        rp.estimate(rp.load("b.ckpt", Watcher), path, ["importance_sampling"], schema=schema)
        for schema in (SCHEMA, SORTED)
    )
    assert first.methods == second.methods


def test_labels_that_are_numbers_keep_their_meaning():
    def aligned(schema, trained):
        return align_schema(schema, {"obs": "size", "categories": {"size": trained}})["categories"]

    assert aligned({"obs": "size"}, [2, 1]) == {"size": [2, 1]}
    assert aligned({"categories": {"size": [1, 2]}}, ["2", "1"]) == {"size": [2, 1]}  # as older checkpoints hold them


def test_categories_are_matched_by_their_values_and_refused_where_they_clash():
    def ordered(**categories):
        return align_schema({"categories": categories}, SCHEMA)["categories"]

    assert ordered(choice=["push", "wait"]) == {"choice": OFFERS}
    assert ordered(offer=["a", *sorted(OFFERS)]) == {"offer": [*OFFERS, "a"]}
    assert ordered(offer=["WAIT", "PUSH"]) == {"offer": ["WAIT", "PUSH"]}
    for clashing in (["shove", "wait"], ["wait", "shove"]):  # shove would take another's number
        with pytest.raises(rp.ConfigError, match=r"categories of 'offer' are \[.*'shove'"):
            ordered(offer=clashing)
    with pytest.raises(rp.ConfigError, match="its old place"):
        align_schema({"obs": ["stock", "cost", "region"]}, SCHEMA)


def lone_dones():
    rows = [row | {"done": row["truncateds"]} for row in numbered([5] * 3)]
    return write(rows, without=["terminateds", "truncateds", "new_obs"])


def test_ends_of_an_unknown_kind_are_refused_only_where_they_matter():
    path = lone_dones()
    with pytest.raises(rp.DataError, match=r'dones="terminated".*dones="time_limit"'):
        train(rp.MARWIL(), path, 1)
    train(rp.BC(), path, 1)
    limited = {"env": lambda: gym.wrappers.TimeLimit(Strict(LINE, spaces.Discrete(2)), 5)}
    for told, steps in (({"dones": "terminated"}, 15), ({"dones": "time_limit"}, 12), (limited, 12)):
        train(policy := Watcher(), path, 1, minibatch_size=15, **told)
        assert len(set(policy.column("rewards"))) == steps


@pytest.mark.parametrize("without", [[], ["truncateds"]])
def test_a_tasks_only_reward_is_never_dropped_with_its_last_step(without):
    rows = [row | {"rewards": 7.0 * row["truncateds"]} for row in numbered([3, 4, 2])]
    path = write(rows, without=["new_obs", "terminateds", *without])
    with pytest.raises(rp.DataError, match="rewards that no other step has"):
        train(rp.MARWIL(), path, 1)
    told = {"dones": "terminated"} if without else {"schema": {"terminateds": "truncateds"}}
    train(policy := Watcher(), path, 1, minibatch_size=9, **told)
    assert sum(policy.column("rewards")) == 21


def test_rows_that_nothing_divides_into_episodes_are_refused_where_it_matters():
    path = write(numbered([6]), without=["eps_id", "terminateds", "truncateds", "new_obs"])
    with pytest.raises(rp.DataError, match="no episode ids, end flags"):
        train(rp.MARWIL(), path, 1)
    train(rp.MARWIL(), path, 1, dones="truncated")


TORQUE = {"observation_space": LINE, "action_space": spaces.Box(-2, 2, (1,))}


def sample_batch(actions):
    done = np.arange(len(actions)) % 5 == 4
    batch = {"obs": [[0.0]] * len(done), "actions": [[a] for a in actions], "rewards": np.arange(len(done)).tolist()}
    Path("out.json").write_text(json.dumps({"type": "SampleBatch", "dones": done.tolist()} | batch))
    return "out.json"


def test_rllibs_actions_are_read_in_the_units_that_they_show_or_refused():
    path = sample_batch(np.linspace(-2, 2, 200).tolist())
    assert rp.OfflineDataModule(path).action_space == TORQUE["action_space"]
    train(policy := Watcher(**TORQUE), path, 1, minibatch_size=200, dones="terminated")
    assert sorted(policy.column("actions")) == pytest.approx(np.linspace(-1, 1, 200), abs=1e-6)
    path = sample_batch([0.5] * 20)
    with pytest.raises(rp.DataError, match="action_units"):
        train(rp.BC(), path, 1, **TORQUE)
    with pytest.raises(rp.DataError, match="action_units"):
        rp.estimate(rp.BC(**TORQUE), path)


def test_a_checkpoint_that_noted_no_reading_resumes_with_the_one_that_it_had():
    path = sample_batch([0.5] * 20)
    train(Watcher(), path, 1, dones="time_limit", action_units="policy", **TORQUE).save_checkpoint("a.ckpt")
    checkpoint = torch.load("a.ckpt")
    del checkpoint["rlpolicy"]["reading"]
    checkpoint["rlpolicy"]["data"]["init_args"] |= {"dones": "auto", "action_units": None}
    torch.save(checkpoint, "a.ckpt")
    for total_steps in (2, 3):
        trainer, policy = rp.Trainer(total_steps, strategy="stock", **SILENT), Watcher()
        trainer.fit(policy, datamodule=rp.OfflineDataModule(path, iteration_updates=1, **TORQUE), ckpt_path="a.ckpt")
        assert (set(policy.column("actions")), len(set(policy.column("rewards")))) == ({0.5}, 16)
        trainer.save_checkpoint("a.ckpt")


@pytest.mark.parametrize("change", ["nothing", "a reward", "no progress"])
def test_a_resume_on_other_data_does_not_pass_for_exact(change, capsys):
    rows = numbered([3, 3])
    train(rp.BC(), write(rows), 1).save_checkpoint("a.ckpt")
    rows[2]["rewards"] += change == "a reward"
    if change == "no progress":
        torch.save({key: value for key, value in torch.load("a.ckpt").items() if key != "OfflineDataModule"}, "a.ckpt")
    data = rp.OfflineDataModule(write(rows), iteration_updates=1)
    rp.Trainer(2, strategy="stock", **SILENT).fit(rp.BC(), datamodule=data, ckpt_path="a.ckpt")
    assert ("A new pass begins" in capsys.readouterr().out) == (change != "nothing")


def test_only_cloning_takes_data_without_rewards():
    path = write([{"obs": [row], "action": row % 2, "profit": 1, "terminated": row % 2} for row in range(8)])
    train(cloned := rp.BC(), path, 2)
    assert all(weight.isfinite().all() for weight in cloned.parameters())
    for policy in (rp.MARWIL(), rp.DQN(), rp.BC(use_prev_reward=True)):
        with pytest.raises(rp.DataError, match=r"but the data has none.*'profit'.*schema"):
            train(policy, path, 2)
    with pytest.raises(rp.DataError, match="An estimate needs rewards"):
        rp.estimate(cloned, path)


def test_only_estimates_need_every_propensity():
    step = {"obs": [0.5], "reward": 1, "terminated": True}
    path = write([step | {"action": row % 2, "propensity": p} for row, p in enumerate([0.5, None, 0.0, 0.5])])
    np.testing.assert_array_equal(
        rp.read_episodes(path).groups[""].columns["action_logp"], np.log([0.5, np.nan, np.nan, 0.5])
    )
    train(policy := rp.BC(), path, 2)
    with pytest.raises(rp.DataError, match="column 'propensity': it is empty"):
        rp.estimate(policy, path)
