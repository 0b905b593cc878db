"""Checkpoints that earlier releases wrote."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import rlpolicy as rp
from rlpolicy.algorithms import ALGORITHMS
from rlpolicy.checkpoints.format import FORMAT_VERSION
from rlpolicy.checkpoints.migrations import upgrade_optimizer_state, upgrade_section
from rlpolicy.cli.main import main
from tests.checkpoints import fields

STORED = Path(__file__).parent / "stored"


@pytest.mark.slow
def test_version_1_acts_as_it_did_and_resumes():
    shutil.copy(STORED / "ppo_v1.ckpt", "old.ckpt")
    extras = rp.load("old.ckpt").compute_single_action([0, 0.1, 0, -0.1], explore=False)[2]
    assert (extras["action_logp"], extras["vf_preds"]) == pytest.approx((-0.68760383, 6.4380355))
    assert main(["fit", "--ckpt_path", "old.ckpt", "--total_steps", "3000", "--trainer.accelerator", "cpu"]) == 0
    counters = rp.load("runs/version_0").counters
    assert (counters.env_steps, counters.agent_steps, counters.agent_steps_trained) == (3072, 3072, 3072)


@pytest.mark.slow
def test_version_2_acts_as_it_did_resumes_and_starts_a_new_run():
    shutil.copy(STORED / "dqn_v2.ckpt", "old.ckpt")
    extras = rp.load("old.ckpt").compute_single_action([0, 0.1, 0, -0.1], explore=False)[2]
    assert extras["action_dist_inputs"] == pytest.approx([2.6187572, 2.9981124])
    with pytest.warns(UserWarning, match="empty buffer"):
        assert main(["fit", "--ckpt_path", "old.ckpt", "--total_steps", "1020", "--trainer.accelerator", "cpu"]) == 0
    assert main(["fit", "--init_from", "old.ckpt", "--total_steps", "20", "--trainer.accelerator", "cpu"]) == 0
    assert [rp.load(f"runs/version_{run}").counters.steps for run in range(2)] == [1020, 20]


FIELDS = json.loads((STORED / "v3_fields/known.json").read_text())


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*empty buffer")
@pytest.mark.parametrize("name", FIELDS)
def test_version_3_keeps_its_reading_of_each_field(name):
    shutil.copytree(STORED / "v3_fields", ".", dirs_exist_ok=True)
    policy, space = rp.load(f"{name}.ckpt"), fields.Fields(name).observation_space
    assert fields.answers(policy, name) == pytest.approx(FIELDS[name], rel=1e-4, abs=1e-6)
    resumed, started = fields.policy_for(name, lr=0), fields.policy_for(name, mask_key=False)
    resumed.set_spaces(space, policy.action_space)
    fields.fit(resumed, name, 3, f"{name}.ckpt").save_checkpoint("new.ckpt")
    rp.warm_start(started, f"{name}.ckpt", fields.data_for(started, name))
    assert fields.answers(started, name) == fields.answers(policy, name)
    assert fields.answers(rp.load("new.ckpt"), name) == fields.answers(resumed, name)
    assert resumed.counters.iterations == 3
    assert resumed.image_paths() == policy.image_paths()
    if name == "tiny":  # its feature is a thousandth of the old epsilon
        assert resumed.encoder.normalizer.inverse_std[0] == pytest.approx(1e8, rel=0.3)


KNOWN = {
    f"{file.parent.name}/{name}": answer
    for file in sorted(STORED.glob("v?/known.json"))
    for name, answer in json.loads(file.read_text()).items()
}


def test_every_algorithm_has_a_checkpoint_of_the_current_version():
    assert {f"v{FORMAT_VERSION}/{name.lower()}" for name in ALGORITHMS} <= set(KNOWN)


@pytest.mark.filterwarnings("error:.*empty buffer")
@pytest.mark.parametrize(
    "stored", [pytest.param(name, marks=[pytest.mark.default_path] * name.endswith(("/ppo", "/sac"))) for name in KNOWN]
)
@pytest.mark.slow
def test_each_algorithms_checkpoint_acts_as_it_did_and_resumes(stored, capsys):
    (version, name), known = stored.split("/"), KNOWN[stored]
    shutil.copytree(STORED / version, ".", dirs_exist_ok=True)
    before = torch.load(f"{name}.ckpt")
    assert f"v{before['rlpolicy']['format_version']}" == version
    extras = rp.load(f"{name}.ckpt").compute_single_action(known["obs"], explore=False, **known["arguments"])[2]
    for key, value in known["extras"].items():
        assert extras[key] == pytest.approx(value, abs=1e-5)
    assert main(["fit", "--ckpt_path", f"{name}.ckpt", "--total_steps", str(2 * known["steps"])]) == 0
    printed = capsys.readouterr().out  # another machine may not replay an episode to the bit, but it reads it
    assert ("holds no progress" in printed, "do not fit" in printed) == (version == "v2", False)
    after = torch.load("runs/version_0/checkpoints/last.ckpt")
    assert rp.load("runs/version_0").counters.steps == 2 * known["steps"]
    # Adam has counted on from the saved state.
    counts = [int(state["step"]) for state in after["optimizer_states"][0]["state"].values()]
    assert max(counts) == after["global_step"] > before["global_step"] > 0


def test_a_member_without_a_record_of_its_data_gets_one_from_the_datamodules_arguments():
    wrappers = ["RecordEpisodeStatistics", {"TimeLimit": {"max_episode_steps": 5}}, {"class_path": "mine:Scale"}]
    arguments = {"env": "mine:Shop", "wrappers": wrappers, "path": "log.csv", "dones": "auto"}
    section = {"format_version": 4, "members": {"a": {}}, "opponents": [{}], "data": {"init_args": arguments}}
    upgraded = upgrade_section(section)
    assert upgraded["members"]["a"] == {
        "keys": {"actor": None, "critic": None},
        "limited_by": None,
        "reading": {"path": "log.csv", "schema": None, "dones": "time_limit", "action_units": None},
        "outside_wrappers": ["mine:Scale"],
        "training_wrappers": {"env": "Shop", "wrappers": [("TimeLimit", {"max_episode_steps": 5}), ("mine:Scale", {})]},
    }
    assert upgraded["opponents"][0]["outside_wrappers"] == []
    assert (upgrade_section(upgraded), section["members"]) == (upgraded, {"a": {}})


def test_a_new_other_group_shifts_the_optimizers_later_parameters():
    groups = [{"name": "a/actor", "lr": 1, "params": [0]}, {"name": "b/actor", "lr": 2, "params": [1]}]
    saved = {"state": {0: "first", 1: "second"}, "param_groups": groups}
    upgraded = upgrade_optimizer_state(saved, {"a/actor": 1, "a/other": 2, "b/actor": 1, "b/other": 0})
    assert upgraded["state"] == {0: "first", 3: "second"}
    assert [(group["lr"], group["params"]) for group in upgraded["param_groups"]] == [(1, [0]), (1, [1, 2]), (2, [3])]
    assert upgrade_optimizer_state(saved, {"a/actor": 1, "a/critic": 2, "b/actor": 1}) is saved
