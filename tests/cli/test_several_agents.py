import json
from pathlib import Path

import pytest

import rlpolicy as rp
from rlpolicy.envs.factory import is_known_env
from tests.cli.commands import CKPT, SMALL
from tests.toys import assert_same_state, scalars


@pytest.mark.slow
def test_coma_on_simple_spread_trains_tests_resumes_records_and_exports(cli):
    assert "--config" not in cli(f"fit --model COMA --data.env mpe2:mpe/simple_spread-v4 {SMALL}")
    assert "agents/agent_2/return_mean" in scalars("runs/version_0")
    result = json.loads(cli(f"test --ckpt_path {CKPT} --episodes 2 --json"))
    assert result["lengths"] == [25, 25]
    assert result["mean_return"] == pytest.approx(sum(result["mean_agent_returns"].values()))
    cli(f"fit --ckpt_path {CKPT} --total_steps 96")
    assert rp.load("runs/version_1").counters.agent_steps == 3 * 96
    assert "4 frames" in cli(f"record --ckpt_path {CKPT} --video a.gif --max_episode_steps 3")
    assert "Inputs: obs, agent_id, state_in_0" in cli(f"export --ckpt_path {CKPT} --output a.pt2")
    cli("fit --config runs/version_0/config.yaml")
    assert_same_state(rp.load("runs/version_0"), rp.load("runs/version_2"))


MIXED = """
model: {class_path: MultiAgent, init_args: {policies: {agent_0: DQN, agent_1: PPO}}}
data:
  env: rlpolicy/TwoStep-v0
  per_policy:
    agent_0: {buffer_size: 1e3, minibatch_size: 4}
"""


@pytest.mark.slow
def test_ppo_and_dqn_from_yaml_resume_with_the_buffer(cli):
    Path("mixed.yaml").write_text(MIXED)
    cli(f"fit -c mixed.yaml --data.per_policy.agent_0.updates_per_step 0.125 --trainer.strategy stock {SMALL}")
    assert "differ" not in cli(f"fit --ckpt_path {CKPT} --total_steps 96")
    assert rp.load("runs/version_1").counters.updates == 3 * (1 + 4)
    assert "agent_1" in cli("test --ckpt_path runs/version_1 --episodes 1")


TAG = """
model:
  class_path: MultiAgent
  init_args:
    policies:
      hunter: {class_path: MAPPO, init_args: {lr: 1e-3}}
      prey: PPO
      idle: random
    mapping: {adversary_0: idle, "adversary_*": hunter, "agent_*": prey}
data:
  env: mpe/simple_tag-v4
"""


@pytest.mark.slow
def test_several_policies_from_yaml_with_flags_over_them(cli):
    Path("tag.yaml").write_text(TAG)
    assert "--config" not in cli(f"fit -c tag.yaml --model.policies.prey.init_args.gamma 0.5 {SMALL}")
    first = rp.load(CKPT).policies
    assert (first["hunter"].team_agents, first["prey"].gamma) == (["adversary_1", "adversary_2"], 0.5)
    changes = "--model.policies.hunter.init_args.lr 0.25 --model.policies_to_train [hunter]"
    cli(f"fit --ckpt_path {CKPT} --total_steps 96 {changes} --trainer.eval_every_steps 96 --trainer.eval_episodes 1")
    resumed = rp.load("runs/version_1")
    assert_same_state(resumed.policies["prey"], first["prey"])
    assert [group["lr"] for group in resumed.update_rule.saved_states[0]["param_groups"]][:2] == [0.25, 0.25]
    assert "eval/policies/hunter/return_mean" in scalars("runs/version_1")
    assert "By policy, for one agent: idle" in cli("test --ckpt_path runs/version_1 --episodes 1")
    assert "The policy won" in cli(f"test --ckpt_path {CKPT} --episodes 1 --policy prey --opponent random")
    assert "Name one as policy, from: hunter, prey" in cli(f"test --ckpt_path {CKPT} --opponent random", 2)
    cli(f"export --ckpt_path {CKPT} --output all.pt2")
    cli(f"export --ckpt_path {CKPT} --output one.pt2 --policy prey")
    assert sorted(map(str, Path().glob("*.pt2"))) == ["all.hunter.pt2", "all.prey.pt2", "one.pt2"]


@pytest.mark.slow
def test_a_script_must_be_named_again(cli):
    model = "--model MultiAgent --model.policies.first PPO --model.policies.second.script tests.games:take_one"
    suggestion = cli(f"fit {model} --env tests.games:Nim {SMALL}").splitlines()[-1].partition("rlpolicy ")[2]
    assert "second" in cli(suggestion)
    assert "--model.policies.second.script" in cli(f"test --ckpt_path {CKPT} --env tests.games:Nim", 2)
    assert "--model.policies.second.script" in cli(f"fit --ckpt_path {CKPT} --env tests.games:Nim --total_steps 99", 2)
    cli(f"fit --ckpt_path {CKPT} -c runs/version_0/config.yaml --total_steps 96")
    for opponent in ("tests.games:take_one", "runs/version_1"):
        command = f"test --ckpt_path {CKPT} --env tests.games:Nim --policy first --opponent {opponent} --json"
        assert len(json.loads(cli(command))["policy_returns"]["opponent"]) == 10


def test_named_info_keys_reach_the_logs_and_the_test(cli):
    cli(f"fit --env tests.games:Squad --data.env_kwargs.choices 1 --data.episode_metrics '{{battle_won: sum}}' {SMALL}")
    assert scalars("runs/version_0")["episode/battle_won"][-1] == (64, 2)
    result = json.loads(cli(f"test --ckpt_path {CKPT} --env tests.games:Squad --json"))
    assert result["mean_metrics"] == {"battle_won": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model MultiAgent --env mpe/simple_tag-v4", "Which policies?"),
        ("--env mpe/simple_tag-v4", "adversary_0 and agent_0 cannot share one PPO, because their observation spaces"),
        ("--model COMA --env mpe/simple_spread-v4 --data.env_kwargs.continuous_actions true", "needs a Discrete"),
        ("--env mpe/simple_sprad-v4", "Did you mean 'mpe/simple_spread-v4'"),
        ("--env mpe/simple_spread-v4 --data.env_kwargs.max_cycle 3", "takes no argument 'max_cycle'"),
    ],
)
def test_bad_input_leaves_no_run(cli, options, message):
    assert message in cli(f"fit {options} {SMALL}", 2)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "is_known", "turn_based"),
    [
        ("mpe/simple_spread_v4", True, False),
        ("mpe2.simple_spread_v4", False, False),
        ("mpe2.simple_spread_v4:env", False, True),
        ("connect_four_v3", True, True),
        ("pettingzoo:classic/connect_four-v3", True, True),
        ("pettingzoo.classic.connect_four_v3", False, True),
        ("rlpolicy/TwoStep-v0", True, False),
    ],
)
def test_the_ways_to_name_a_pettingzoo_environment(name, is_known, turn_based):
    assert is_known_env(name) == is_known
    assert rp.RolloutDataModule(name, 1).agent_spaces().turn_based == turn_based
