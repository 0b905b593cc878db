from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import rlpolicy as rp
from rlpolicy.cli.main import main
from rlpolicy.envs.reach import expert
from rlpolicy.yaml_files import parse_yaml
from tests.games import Squad
from tests.logs import played, train, write
from tests.toys import SILENT, data_for, fit


def trained(policy, env):
    train(policy, write(played(env, 2)), 5, env=env, minibatch_size=20).save_checkpoint("start.ckpt")
    return policy


def outputs(policy, env):
    return policy.compute_single_action(gym.make(env).reset(seed=5)[0], explore=False)[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "env", "options", "same"),
    [
        (rp.BC, rp.PPO, "CartPole-v1", {"memory": "gru"}, ["actor", "encoder", "memory"]),
        (rp.MARWIL, rp.PPO, "Pendulum-v1", {}, ["actor", "critic", "encoder", "reward_scale"]),
        (rp.IQL, rp.PPO, "Pendulum-v1", {"hidden_sizes": [8], "activation": "elu"}, ["actor", "encoder"]),
        (rp.CQL, rp.DQN, "CartPole-v1", {}, ["actor", "encoder", "target"]),
        (
            rp.CQL,
            rp.SAC,
            "Pendulum-v1",
            {"hidden_sizes": [8]},
            ["actor", "critics", "encoder", "log_alpha", "target_critics"],
        ),
    ],
)
def test_an_offline_policy_starts_an_online_one_that_acts_alike_and_trains_on(first, second, env, options, same):
    old, new = trained(first(lr=0.01, **options), env), second(**options)
    rp.warm_start(new, "start.ckpt")
    np.testing.assert_allclose(outputs(new, env)["action_dist_inputs"], outputs(old, env)["action_dist_inputs"])
    for name in same:
        ours, theirs = ({k: x for k, x in p.state_dict().items() if k.partition(".")[0] == name} for p in (new, old))
        assert ours
        torch.testing.assert_close(ours, theirs)
    if second is rp.PPO and "critic" not in same:
        assert new.reward_scale.moments.count == 0

    new = second(lr=1e-5, **options)
    rp.Trainer(max_epochs=1, **SILENT).fit(new, datamodule=data_for(new, env), init_from="start.ckpt")
    assert (new.counters.iterations, new.counters.offline_updates) == (1, 0)
    torch.testing.assert_close(new.actor.state_dict(), old.actor.state_dict(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("second", [rp.SAC, rp.TD3, rp.TQC])
@pytest.mark.parametrize("first", [rp.BC, rp.IQL, rp.TD3BC])
def test_a_cloned_actor_starts_one_that_squashes_its_actions(first, second):
    options, env = {"hidden_sizes": [8], "activation": "elu"}, "Pendulum-v1"
    old, new = trained(first(lr=0.1, **options), env), second(**options)
    rp.warm_start(new, "start.ckpt")
    obs = torch.randn(5, 3)
    (mean, log_std), (_, own_log_std) = old(obs).chunk(2, -1), new(obs).chunk(2, -1)
    torch.testing.assert_close(new.distribution.greedy(new(obs)), mean if first is rp.TD3BC else mean.tanh())
    is_kept = first is not rp.TD3BC and second is not rp.TD3
    torch.testing.assert_close(own_log_std, log_std if is_kept else torch.full_like(log_std, -0.5))
    if second is rp.TD3 and first is not rp.TD3BC:
        torch.testing.assert_close(new.target.step({"obs": obs})[0], new(obs))
    if first is not rp.BC and second is not rp.TQC:
        unit = old.reward_scale.scale
        assert (unit != 1) == (first is rp.IQL)
        for name in ("critics", "target_critics"):
            ours, theirs = (c(c.encoder(obs), mean.tanh()) for c in (getattr(new, name), getattr(old, name)))
            torch.testing.assert_close(ours, [value * unit for value in theirs])


@pytest.mark.slow
def test_a_clone_goes_on_beside_its_demonstrations_on_the_command_line(capsys, monkeypatch):
    def run(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    rp.record(expert, "rlpolicy/Reach-v0", "2024", episodes=2, seed=0)
    run("fit --model BC --data.path 2024 --env rlpolicy/Reach-v0 --model.hidden_sizes [4] --total_steps 2")
    data = "--data.demonstrations 2024 --data.hindsight 0.8 --data.warmup_steps 4 --data.minibatch_size 8"
    said = run(f"fit --model SAC --init_from runs/version_0 {data} --total_steps 8 --trainer.strategy stock")
    assert "actor, normalisers" in said
    assert said.count("Demonstrations.") == 1
    assert "Mean return" in run("test --ckpt_path runs/version_1 --episodes 1")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "Demonstrations." in run("fit --ckpt_path ../runs/version_1 --total_steps 12")

    checkpoint = torch.load("../runs/version_1/checkpoints/last.ckpt")
    checkpoint["rlpolicy"]["data"]["init_args"]["demonstrations"] = {"path": ["memory://demos"]}
    torch.save(checkpoint, "other.ckpt")
    assert main(["fit", "--ckpt_path", "other.ckpt"]) == 2
    assert "give --data.demonstrations again" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("policy", "env", "message"),
    [
        (lambda: rp.PPO(activation="relu"), "CartPole-v1", "activation='tanh', but this PPO has 'relu'"),
        (lambda: rp.PPO(hidden_sizes=[64]), "CartPole-v1", "another actor.*hidden_sizes"),
        (lambda: rp.DQN(activation="tanh"), "CartPole-v1", "another actor.*CQL can start"),
        (rp.PPO, "Acrobot-v1", "observation space"),
    ],
)
def test_weights_that_would_mean_something_else_are_refused(policy, env, message):
    trained(rp.BC(), "CartPole-v1")
    policy = policy()
    with pytest.raises(rp.RLPolicyError, match=message):
        rp.Trainer(1, **SILENT).fit(policy, datamodule=data_for(policy, env), init_from="start.ckpt")


def test_members_start_from_their_namesakes():
    def team(other):
        agents = Squad().possible_agents
        return rp.MultiAgent({"kept": rp.PPO(), other: rp.PPO()}, {agents[0]: "kept", "*": other})

    old, new = team("old"), team("new")
    fit(old, Squad).save_checkpoint("start.ckpt")
    assert "kept: actor, critic" in rp.warm_start(new, "start.ckpt", data_for(new, Squad))
    torch.testing.assert_close(new.policies["kept"].state_dict(), old.policies["kept"].state_dict())
    assert not torch.equal(new.policies["new"].actor[0].weight, old.policies["old"].actor[0].weight)


@pytest.mark.slow
def test_from_logs_to_a_fine_tuned_policy_on_the_command_line(capsys, monkeypatch):
    def run(command):
        assert main(command.split()) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    Path("my.logs").mkdir()
    write(
        [{key.replace("rewards", "profit"): x for key, x in row.items()} for row in played("CartPole-v1", 3)],
        "my.logs/a.parquet",
    )
    Path("schema.yaml").write_text("rewards: profit\n")
    cpu, network = "--trainer.accelerator cpu", "--model.hidden_sizes [5] --model.activation elu"
    assert "rlpolicy estimate" in run(
        f"fit --model BC --data.path my.logs --data.schema schema.yaml {network} --total_steps 4 {cpu}"
    )
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    run("fit --ckpt_path ../runs/version_0 --total_steps 9")
    monkeypatch.chdir("..")
    assert rp.load("runs/version_1").counters.updates == 9
    assert main(["test", "--ckpt_path", "runs/version_1"]) == 2
    assert "Give it as --env" in capsys.readouterr().err
    assert "Mean return" in run("test --ckpt_path runs/version_1 --env CartPole-v1 --episodes 1")

    small = f"--data.num_envs 1 --data.rollout_steps 16 {cpu} --total_steps 16"
    assert "actor, normalisers (new: critic)" in run(f"fit --init_from runs/version_1 --env CartPole-v1 {small}")
    config = parse_yaml(Path("runs/version_2/config.yaml").read_text(), "")
    assert (config["model"]["class_path"], config["model"]["init_args"]["activation"]) == ("PPO", "elu")
    assert "Starting from" not in run(
        "fit --config runs/version_2/config.yaml --ckpt_path runs/version_2 --total_steps 32"
    )
    run(f"fit --init_from runs/version_3 {small}")
    assert rp.load("runs/version_4").counters.env_steps == 16
    for command, message in (
        ("fit --model BC --env CartPole-v1 --total_steps 1", "Which data?"),
        ("fit --data.path my.logs --total_steps 1", "Choose --model BC"),
        ("fit --ckpt_path runs/version_1 --init_from runs/version_1", "Give one of them"),
    ):
        assert main(command.split()) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_new_run_keeps_the_environments_settings_and_each_members_layout():
    def run(command):
        assert main(f"fit {command} --data.num_envs 1 --data.rollout_steps 8 --total_steps 8".split()) == 0
        newest = max(Path("runs").iterdir())
        return parse_yaml((newest / "config.yaml").read_text(), "")

    run("--env tests.toys:Counter --data.env_kwargs.reward 5")
    assert run("--init_from runs/version_0 --env tests.toys:Counter")["data"]["env_kwargs"] == {"reward": 5}
    team = "--model MultiAgent --env tests.games:Squad --model.policies.all"
    run(f"{team}.activation elu")
    assert (
        run(f"{team} PPO --init_from runs/version_2")["model"]["init_args"]["policies"]["all"]["init_args"][
            "activation"
        ]
        == "elu"
    )


def test_other_data_leaves_the_normalisers_alone_and_a_changed_first_value_wins():
    old, new = trained(rp.MARWIL(), "Pendulum-v1"), rp.MARWIL(lr=0, log_std_init=-3)
    rp.warm_start(new, "start.ckpt")
    train(
        new,
        write([row | {"obs": [9.0] * 3, "rewards": 1e4} for row in played("Pendulum-v1", 1)], without=["new_obs"]),
        1,
    )
    before, after = outputs(old, "Pendulum-v1"), outputs(new, "Pendulum-v1")
    assert after["vf_preds"] == before["vf_preds"]
    assert after["action_dist_inputs"].tolist() == [before["action_dist_inputs"][0], -3]


def test_a_new_target_network_follows_the_normaliser_and_never_goes_back_to_the_checkpoints():
    trained(rp.BC(activation="relu"), "CartPole-v1")
    policy = rp.DQN(dueling=False, target_update_every=1)
    rp.warm_start(policy, "start.ckpt")
    fit(policy, "CartPole-v1", iterations=2)
    copied = policy.encoder.normalizer.mean.clone()
    policy.begin_iteration(None)
    assert torch.equal(policy.target.encoder.normalizer.mean, copied)
