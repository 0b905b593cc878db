import copy

import lightning as L
import numpy as np
import pytest
import torch

import rlpolicy as rp
from tests.games import Nim, Squad, Timetable, Unlike, follow_cue, gather, take_one
from tests.toys import SILENT, History, assert_same_state, fit, python

CHIEF = {"agent_0": "chief", "*": "crew"}


def test_each_policy_learns_as_it_would_alone():
    options = {"a": {"lr": 0.01, "grad_clip": 0.01}, "b": {"lr": 0.003, "grad_clip": None, "kl_stop": 1e-9}}
    team = rp.MultiAgent({name: rp.PPO(**own) for name, own in options.items()})
    [rollouts], _ = gather(Timetable, 5, team, num_envs=2)
    with team.acting():
        batches = {
            n: team.policies[n].postprocess_rollout(r).map(lambda x: x.flatten(0, 1)) for n, r in rollouts.items()
        }
    alone = copy.deepcopy(team.policies)
    for _ in range(3):
        together = team.learn_on_batch(batches)["learner_stats"]
        each = {name: policy.learn_on_batch(batches[name])["learner_stats"] for name, policy in alone.items()}
    assert_same_state(team.policies, alone, 1e-6)
    assert (together["a/updated_actor"], together["b/updated_actor"]) == (1, 0)
    assert together["loss"] == pytest.approx(each["a"]["loss"] + each["b"]["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("to_train", [["chief"], lambda name: name == "chief", lambda name, batch: name != "crew"])
def test_policies_outside_policies_to_train_stay_bit_identical(to_train):
    crew = rp.PPO(exploration="parameter_noise")
    fit(crew, Timetable)  # its normaliser has seen more than it has applied
    before = copy.deepcopy(crew)
    team = rp.MultiAgent({"chief": rp.PPO(), "crew": crew}, {"a": "chief", "b": "crew"}, to_train)
    fit(team, Timetable)
    chief = copy.deepcopy(team.policies["chief"])
    fit(team, Timetable)
    assert_same_state(crew, before)
    assert crew.counters == before.counters
    assert not torch.equal(chief.actor[0].weight, team.policies["chief"].actor[0].weight)


def test_a_function_can_change_who_learns():
    history = History()
    team = rp.MultiAgent({"a": "PPO", "b": "PPO"}, None, lambda name: (name == "a") == (len(history.rows) == 0))
    fit(team, Timetable, 1, {"callbacks": [history]})
    a, b = (copy.deepcopy(policy) for policy in team.policies.values())
    fit(team, Timetable, 1, {"callbacks": [history]})
    assert_same_state(team.policies["a"], a)
    assert not torch.equal(team.policies["b"].actor[0].weight, b.actor[0].weight)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["stock", "traced"])
def test_a_policy_with_no_data_does_not_move(strategy):
    history, weights = History(), []

    class Watch(L.Callback):
        def on_train_epoch_end(self, trainer, team):
            weights.append(team.policies["b"].actor[0].weight.clone())

    team = rp.MultiAgent({"a": "PPO", "b": {"entropy_coeff": 0.1}})
    trainer = {"strategy": strategy, "callbacks": [history, Watch()]}
    fit(
        team,
        Timetable,
        3,
        trainer,
        num_envs=1,
        rollout_steps=4,
        minibatch_size=2,
        env_kwargs={"turns": {"a": range(12), "b": [5]}},
    )
    assert not torch.equal(weights[0], weights[1])
    assert torch.equal(weights[1], weights[2])
    assert "train/b/entropy" not in history.rows[0]
    # Its one row is in one of two minibatches, and the empty one does not dilute its statistics.
    assert history.rows[1]["train/b/entropy"] == pytest.approx(np.log(2), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "mapping"),
    [
        (["chief", "crew"], {"agent_0": "chief", "agent_1": "crew", "agent_2": "crew"}),
        (["chief", "crew"], {"agent_*": "crew", "agent_0": "chief"}),
        (["chief", "crew"], lambda agent: "chief" if agent == "agent_0" else "crew"),
        (["agent_0", "agent"], None),
    ],
)
def test_the_forms_of_a_mapping_and_their_checkpoints(names, mapping):
    team = rp.MultiAgent(dict.fromkeys(names, "PPO"), mapping)
    fit(team, Squad).save_checkpoint("a.ckpt")
    for policy in (team, rp.load("a.ckpt")):
        assert [policy.policy_of(f"agent_{i}") for i in range(3)] == [policy.policies[names[i > 0]] for i in range(3)]


@pytest.mark.slow
def test_different_spaces_and_results_in_request_order():
    team = rp.MultiAgent({"odd": rp.PPO(memory="gru"), "rest": rp.MAPPO()}, {"agent_2": "odd", "*": "rest"})
    fit(team, Unlike).save_checkpoint("a.ckpt")
    agents, observations = ["agent_1", "agent_2", "agent_0", "agent_2"], [3, [1, 1], 2, [0, 1]]
    actions, states, extras = rp.load("a.ckpt").compute_actions(observations, agents=agents, explore=False)
    for row, (agent, obs) in enumerate(zip(agents, observations, strict=True)):
        action, state, own = team.compute_single_action(obs, agent=agent, explore=False)
        assert (action, len(state)) == (actions[row], len(states[row]))
        assert own["action_dist_inputs"] == pytest.approx(extras[row]["action_dist_inputs"], abs=1e-6)
    assert [len(own["action_dist_inputs"]) for own in extras] == [4, 5, 4, 5]
    assert sorted(path.parent.name for path in team.export_model("out").glob("*/model.pt2")) == ["odd", "rest"]


def test_random_opponents_are_uniform_over_legal_actions_whatever_their_spaces():
    team = rp.MultiAgent({"chief": "PPO", "crew": "random"}, CHIEF)
    fit(team, Unlike).save_checkpoint("a.ckpt")
    loaded = rp.load("a.ckpt")
    requests = {"agents": ["agent_1"] * 900, "info_batch": [{"action_mask": [1, 0, 1, 1]}] * 900, "explore": False}
    assert np.bincount(loaded.compute_actions([0] * 900, **requests)[0]) == pytest.approx([300, 0, 300, 300], abs=45)
    assert set(loaded.compute_actions([[0, 0]] * 99, agents=["agent_2"] * 99)[0]) == set(range(5))


def test_a_script_is_played_checked_and_never_taken_from_a_file():
    team = rp.MultiAgent({"chief": {"script": "tests.games:follow_cue"}, "crew": "PPO"}, CHIEF)
    fit(team, Squad).save_checkpoint("a.ckpt")
    assert rp.evaluate(team, Squad, 3).mean_policy_returns == {"chief": 2, "crew": 2}
    with pytest.raises(rp.ConfigError, match=r"cannot hold the function of the scripted policy 'chief'"):
        rp.evaluate(rp.load("a.ckpt"), Squad)
    assert rp.evaluate(rp.load("a.ckpt", policies={"chief": follow_cue}), Squad, 3).mean_return == 6
    legal = rp.load("a.ckpt", policies={"chief": lambda obs, info: (np.argmin(info["action_mask"]) - 1) % 4})
    assert rp.evaluate(legal, Squad, 3, env_kwargs={"masked": True}).mean_return == 6
    with pytest.raises(rp.ConfigError, match=r"agent agent_0, the script gave 4, which is not in Discrete\(4\)"):
        rp.evaluate(rp.load("a.ckpt", policies={"chief": lambda obs: 4}), Squad)


@pytest.mark.slow
def test_self_play_finds_the_winning_moves():
    policy = rp.PPO(lr=0.01, entropy_coeff=0.05)
    fit(policy, Nim, 15, num_envs=8, epochs=4, env_kwargs={"stones": 5})
    result = rp.evaluate(policy, Nim, 20, env_kwargs={"stones": 5}, opponent="random")
    assert result.policy_returns["policy"][::2] == [1] * 10  # whenever it moves first
    assert result.win_rate == result.policy_returns["policy"].count(1) / 20
    assert rp.evaluate(policy, Nim, 1, env_kwargs={"stones": 5}).agent_returns == {"first": [1], "second": [-1]}


@pytest.mark.slow
def test_a_pool_holds_past_versions_and_the_learner_takes_both_sides():
    lineups = [{"first": "me", "second": "past"}, {"first": "past", "second": "me"}]
    team = rp.MultiAgent({"me": rp.PPO(lr=0.01), "past": rp.PastVersions("me", size=2, every=2)}, lineups)
    fit(team, Nim, 5).save_checkpoint("a.ckpt")
    assert_same_state(rp.load("a.ckpt"), team)
    [rollouts], _ = gather(Nim, 20, team)
    assert (rollouts["me"]["valid"].sum(0) > 0).tolist() == [True, True]
    assert sum(int(rollout["valid"].sum()) for rollout in rollouts.values()) in (19, 20)


@pytest.mark.slow
def test_resumes_with_every_optimizer_and_may_train_another_member():
    def make(names):
        return rp.MultiAgent({"a": "PPO", "b": "COMA"}, None, names)

    first = make(["a"])
    fit(first, Timetable, 2).save_checkpoint("a.ckpt")
    second, trainer = make(["b"]), rp.Trainer(96, **SILENT)
    trainer.fit(second, rp.RolloutDataModule(Timetable, 2, 16, epochs=2), ckpt_path="a.ckpt")
    assert_same_state(second.policies["a"], first.policies["a"])
    steps = {name: int(trainer.optimizers[0].state[p.actor[0].weight]["step"]) for name, p in second.policies.items()}
    assert steps == {"a": 4, "b": 2}
    assert (second.counters.env_steps, second.counters.agent_steps, second.counters.agent_steps_trained) == (
        96,
        192,
        96,
    )


def test_a_checkpoint_is_a_frozen_opponent_that_the_new_checkpoint_holds(tmp_path):
    old = rp.PPO(hidden_sizes=[5])
    fit(old, Nim).save_checkpoint("old.ckpt")
    team = rp.MultiAgent({"first": "PPO", "second": {"checkpoint": "old.ckpt"}}, policies_to_train=["first"])
    fit(team, Nim).save_checkpoint("new.ckpt")
    (tmp_path / "old.ckpt").unlink()
    assert_same_state(rp.load("new.ckpt").policies["second"], old)


def test_a_checkpoint_cannot_name_code_for_a_member(tmp_path):
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    fit(rp.MultiAgent({"a": "PPO", "b": "PPO"}), Timetable).save_checkpoint("a.ckpt")
    for change in ({"class": "planted.X"}, {"init_args": {"encoder": "planted:X"}}, {"script": "planted:x"}):
        checkpoint = torch.load("a.ckpt")
        checkpoint["rlpolicy"]["policy"]["init_args"]["policies"]["b"] |= change
        torch.save(checkpoint, "b.ckpt")
        with pytest.raises(rp.CheckpointError):
            rp.load("b.ckpt")
    assert not (tmp_path / "ran").exists()


class Hooked(rp.PPO):
    def on_train_epoch_end(self):
        raise AssertionError


class WithScheduler(rp.PPO):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rp.MultiAgent({"x": "PPO"}, {"agent_0": "x"}), "The agent 'agent_1' has no policy"),
        (lambda: rp.MultiAgent({"x": "PPO"}, lambda agent: {"agent_0": "x"}[agent]), "'agent_1' has no policy"),
        (lambda: rp.MultiAgent({"x": "PPO"}, {"*": "y"}), r"gives \* the policy 'y', which is not one of: x"),
        (lambda: rp.MultiAgent({"x": "PPO"}, {"agnet_0": "x", "*": "x"}), "'agnet_0' fits no agent. Did you mean"),
        (lambda: rp.MultiAgent({"x": "PPO"}, [lambda agent, episode: "x", {}]), "cannot be one of a list"),
        (rp.PPO, "agent_0 and agent_2 cannot share one PPO, because their action spaces differ.*MultiAgent"),
        (lambda: rp.MultiAgent({"all": "PPO"}), "In the policy 'all': agent_0 and agent_2 cannot share"),
        (lambda: rp.MultiAgent({"chief": "PPO"}, None, ["cheif"]), "names 'cheif'.*Did you mean 'chief'"),
        (lambda: rp.MultiAgent({"x": "random"}, None, ["x"]), "nothing to learn"),
        (lambda: rp.MultiAgent({"x": "random"}), "No policy would learn"),
        (lambda: rp.MultiAgent({"x": "PP0"}), "In the policy 'x': There is no model 'PP0'"),
        (lambda: rp.MultiAgent({"x": {"gama": 1}}), "PPO has no option 'gama'. Did you mean 'gamma'"),
        (lambda: rp.MultiAgent({"x": {"past": "y"}}), "past versions of 'y'"),
        (lambda: rp.MultiAgent({"x.y": "PPO"}), "may have letters"),
        (lambda: rp.MultiAgent(dict.fromkeys("xy", rp.PPO())), "x and y are one object"),
        (lambda: rp.MultiAgent({"chief": Hooked, "crew": "random"}, CHIEF), "overrides on_train_epoch_end"),
        (lambda: rp.MultiAgent({"agent": "PPO", "agent_2": WithScheduler}), "one optimizer and no scheduler"),
    ],
)
def test_bad_input_is_refused_by_name_before_any_step(make, message):
    class Untouched(Unlike):
        step = None

    with pytest.raises(rp.ConfigError, match=message):
        fit(make(), Untouched)


def test_needs_a_multi_agent_environment():
    with pytest.raises(rp.ConfigError, match="needs a PettingZoo environment"):
        fit(rp.MultiAgent({"x": "PPO", "y": take_one}), "CartPole-v1")


@pytest.mark.slow
def test_two_ranks_stay_equal_when_only_one_has_data_for_a_policy(tmp_path):
    (tmp_path / "run.py").write_text(
        "import os, torch, rlpolicy as rp\n"
        "from tests.games import Timetable\n"
        "from tests.toys import SILENT\n"
        "def env():\n"
        "    late = 1 if os.environ.get('LOCAL_RANK') == '1' else 30\n"
        "    return Timetable({'a': range(31), 'b': [late], 'c': range(31), 'd': range(31)})\n"
        "team = rp.MultiAgent({'a': 'COMA', 'b': 'PPO', 'c': 'PPO', 'd': {'past': 'c'}}, None, ['a', 'b'])\n"
        "trainer = rp.Trainer(max_epochs=2, strategy='ddp', devices=2, **SILENT)\n"
        "trainer.fit(team, rp.RolloutDataModule(env, 1, 4, epochs=2))\n"
        "steps = int(trainer.optimizers[0].state[team.policies['b'].actor[0].weight]['step'])\n"
        "torch.save([team.state_dict(), steps, team.counters.agent_steps], f'{trainer.global_rank}.pt')\n"
    )
    result = python("run.py")
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[1:] == [2, 49]


def test_no_way_of_loading_imports_what_only_the_file_names(tmp_path):
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    team = rp.MultiAgent({"a": "PPO", "b": "PPO"})
    fit(team, Timetable).save_checkpoint("a.ckpt")
    checkpoint = torch.load("a.ckpt")
    checkpoint["hyper_parameters"]["policies"] = {"a": {"script": "planted:x"}}
    torch.save(checkpoint, "b.ckpt")
    assert_same_state(rp.MultiAgent.load_from_checkpoint("b.ckpt"), team)
    script = {"class": "rlpolicy.multiagent.opponents.Scripted", "init_args": {"script": "planted:x"}}
    checkpoint["rlpolicy"]["policy"] |= script
    torch.save(checkpoint, "c.ckpt")
    with pytest.raises(rp.RLPolicyError):
        rp.load("c.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("saved", ["PPO", "random", {"past": "a"}, {"checkpoint": "other.ckpt"}])
def test_a_member_that_is_put_in_at_loading_keeps_its_own_weights(saved):
    other, rival = rp.PPO(), rp.PPO(hidden_sizes=[3])
    fit(other, Timetable).save_checkpoint("other.ckpt")
    fit(rival, Timetable).save_checkpoint("rival.ckpt")
    team = rp.MultiAgent({"a": "PPO", "b": saved})
    fit(team, Timetable).save_checkpoint("a.ckpt")
    for given in ({"checkpoint": "rival.ckpt"}, rp.load("rival.ckpt")):
        loaded = rp.load("a.ckpt", policies={"b": given})
        assert_same_state(loaded.policies["b"], rival)
        assert_same_state(loaded.policies["a"], team.policies["a"])
    assert rp.evaluate(rp.load("a.ckpt", policies={"b": "random"}), Timetable, 1).mean_return == 222
    assert_same_state(rp.load("a.ckpt", policies={"b": saved}), team)  # as the run's own config gives it


def test_evaluating_with_other_agents_does_not_change_who_learns():
    team = rp.MultiAgent({"a": "PPO", "b": "PPO"})
    fit(team, Timetable)
    before = team.checkpoint_section()
    rp.evaluate(team, Timetable, 1, env_kwargs={"turns": {"a": [0]}})
    assert (team.learning, team.checkpoint_section()) == (["a", "b"], before)


def test_timestep_sets_the_exploration_of_requests_by_agent():
    team = rp.MultiAgent({"agent": rp.DQN(exploration={"epsilon": [[0, 1.0], [10_000, 0.0]]})})
    fit(team, Squad)
    chances = [team.compute_actions({"agent_0": 1}, timestep=step)[2]["agent_0"]["action_prob"] for step in (0, 10_000)]
    assert chances == pytest.approx([0.25, 1])
