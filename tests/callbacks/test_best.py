import csv
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
from pettingzoo import ParallelEnv

import rlpolicy as rp
from tests.games import Nim
from tests.toys import SILENT, Counter, data_for, fit, scalars

KEEPS = {"eval_every_steps": 1, "eval_episodes": 1, "enable_checkpointing": True, "logger": True}
SMALL = {"rollout_steps": 4, "epochs": 1}


def best_iteration(folder):
    return rp.load(Path(folder, "checkpoints", "best.ckpt")).counters.iterations


def test_periodic_evaluation_plays_none_of_the_episodes_of_a_test():
    trainer = fit(policy := rp.PPO(), Counter, 1, KEEPS | {"eval_episodes": 20, "eval_csv": True}, **SMALL)
    rows = csv.DictReader(Path(trainer.log_dir, "evaluations.csv").read_text().splitlines())
    chosen_on, tested_on = {int(row["seed"]) for row in rows}, rp.evaluate(policy, Counter, 200).as_dict()["seeds"]
    assert (len(chosen_on), chosen_on & set(tested_on)) == (20, set())


class Tag(ParallelEnv):
    """One step, in which the prey pays `loss` to each of two hunters."""

    metadata, possible_agents = {}, ("prey_0", "hunter_0", "hunter_1")

    def __init__(self, loss=1.0):
        self.loss = loss

    def observation_space(self, agent):
        return gym.spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.agents = []
        shown, paid, ended = (dict.fromkeys(self.possible_agents, value) for value in (0, self.loss, True))
        return shown, paid | {"prey_0": -self.loss}, ended, {}, {}


def chase(losses, policy=None, **options):
    """Its evaluations cost the prey each of `losses` in turn."""
    figures = iter([0, *losses])  # the first is that of the trial

    class Scripted(Tag):
        def __init__(self):
            super().__init__(next(figures))

    policy = policy or rp.MultiAgent({"prey": "PPO", "hunter": "random"})
    return fit(policy, Tag, len(losses), KEEPS | {"eval_env": Scripted} | options, **SMALL)


@pytest.mark.slow
def test_the_best_checkpoint_and_the_report_go_by_the_learners_return():
    trainer = chase([5, 2, 9])
    assert (best_iteration(trainer.log_dir), trainer.evaluation.best_return) == (2, -2)
    logged = scalars(trainer.log_dir)
    assert (logged["eval/return_mean"][-1][1], logged["episode/learner_return_mean"][-1][1]) == (9, -1)
    assert rp.write_report("runs").summaries[0].rows[0].scores == [-9]
    assert best_iteration(chase([5, 9, 2], best_metric="return_mean").log_dir) == 2


def test_the_target_is_the_learners_return():
    assert rp.load(chase([5, 2, 9], target_return=-3).log_dir).counters.iterations == 2


def test_policies_that_learn_in_turn_all_count():
    built = []

    def learns(name):
        return (name == "prey") == (not built or built[0].counters.iterations == 0)

    built.append(policy := rp.MultiAgent({"prey": "PPO", "hunter": "PPO"}, policies_to_train=learns))
    trainer = chase([-50, 3, 1], policy)
    assert [value for _, value in scalars(trainer.log_dir)["eval/learner_return_mean"]] == [50, 3, 1]
    assert best_iteration(trainer.log_dir) == 2


def test_against_past_versions_the_return_chooses_no_best():
    policy = rp.MultiAgent({"prey": "PPO", "hunter": rp.PastVersions("prey")})
    with pytest.warns(UserWarning, match="the opponent changes"):
        assert not Path(chase([1, 9], policy).log_dir, "checkpoints", "best.ckpt").exists()


def test_a_comparison_goes_by_the_learners_return():
    def team(rule):
        learner = rp.PPO(observation_space=Nim().observation_space(0), action_space=Nim().action_space(0))
        return rp.MultiAgent({"first": learner, "second": rule})

    result = rp.compare(team(lambda obs: 0), "random", Nim, 20)
    first, second = (side.agent_returns["first"] for side in (result.policy, result.baseline))
    assert result.differences == [a - b for a, b in zip(first, second, strict=True)] != [0] * 20


def test_a_misspelt_policy_is_refused_as_the_metric():
    with pytest.raises(rp.ConfigError, match="Did you mean 'policies/prey/return_mean'"):
        chase([1], best_metric="policies/pray/return_mean")


@pytest.mark.parametrize("kind", ["callable", "eval_env", "vector"])
def test_the_training_environment_is_never_played_in(kind):
    env = Counter()
    env.close = lambda: pytest.fail("closed")
    training = (lambda: gym.vector.SyncVectorEnv([lambda: env])) if kind == "vector" else (lambda: env)
    options = KEEPS | ({"eval_env": gym.wrappers.TimeLimit(env, 5)} if kind == "eval_env" else {})
    with pytest.raises(rp.ConfigError, match="needs a second environment"):
        fit(rp.PPO(), training, 1, options, num_envs=1)
    del env.close
    assert not Path("runs").exists()


def test_nor_can_a_callback_evaluate_in_it():
    class Peek(rp.Callback):
        def on_train_epoch_end(self, trainer, policy):
            rp.evaluate(policy, env)

    with pytest.raises(rp.ConfigError, match="needs a second environment"):
        fit(rp.PPO(), env := Counter(), 1, {"callbacks": [Peek()]}, num_envs=1)


def test_an_eval_env_without_the_wrappers_inside_the_training_one_is_refused():
    def doubled():
        return gym.wrappers.TransformObservation(Counter(), lambda obs: 2 * obs, None)

    with pytest.raises(rp.ConfigError, match=r"TransformObservation.*eval_wrappers"):
        fit(rp.PPO(), doubled, 1, KEEPS | {"eval_env": Counter})


def test_a_second_fit_has_to_beat_the_first():
    rewards = iter([0, 9, 0, 1])

    class Paying(Counter):
        def __init__(self):
            super().__init__(1, reward=next(rewards))

    trainer, policy = rp.Trainer(8, **SILENT | KEEPS, eval_env=Paying, eval_csv=True, strategy="stock"), rp.PPO()
    trainer.fit(policy, data_for(policy, Counter, **SMALL))
    trainer.total_steps, trainer.should_stop = 16, False
    trainer.fit(policy, data_for(policy, Counter, **SMALL))
    assert (best_iteration(trainer.log_dir), trainer.evaluation.best_return) == (1, 9)
    assert len(Path(trainer.log_dir, "evaluations.csv").read_text().splitlines()) == 3


def test_results_that_cannot_be_taken_over_are_kept_aside():
    def go(steps, **options):
        policy, trainer = rp.PPO(), rp.Trainer(steps, **SILENT | KEEPS | options, strategy="stock")
        trainer.fit(policy, data_for(policy, Counter, **SMALL), ckpt_path="last")
        return Path(trainer.log_dir)

    folder = go(8)
    shutil.copy(go(8, default_root_dir="other") / "checkpoints/best.ckpt", folder / "checkpoints")
    (folder / "evaluations.csv").write_text("another run's")
    before = (folder / "checkpoints/best.ckpt").read_bytes()
    assert best_iteration(go(16, eval_csv=True)) == 2
    assert (folder / "checkpoints/earlier_0/best.ckpt").read_bytes() == before
    assert (folder / "earlier_0/evaluations.csv").read_text() == "another run's"


def test_a_used_trainer_does_not_measure_another_policy_against_the_first():
    rewards = iter([0, 9, 0, 1])

    class Paying(Counter):
        def __init__(self):
            super().__init__(1, reward=next(rewards))

    trainer = rp.Trainer(8, **SILENT | KEEPS, eval_env=Paying, eval_csv=True, strategy="stock")
    for policy in (rp.PPO(), rp.PPO()):
        trainer.fit(policy, data_for(policy, Counter, **SMALL))
    assert trainer.evaluation.best_return == 1
    assert len(Path("runs/version_1/evaluations.csv").read_text().splitlines()) == 2


SCENARIOS = [3, {"seed": 4, "options": {"low": -0.1}, "name": "wide"}]


@pytest.mark.parametrize(
    ("members", "env", "scenarios", "stored"),
    [
        (None, "CartPole-v1", SCENARIOS, "d0e24f285ac75fef"),
        ({"agent_0": "PPO", "agent_1": "random"}, "rlpolicy/TwoStep-v0", None, "1a60431df16197dc"),
    ],
)
def test_the_yardstick_is_the_one_that_stored_runs_have(members, env, scenarios, stored):
    """If it changed, a resumed run would set its best.ckpt aside."""
    options = KEEPS | {"eval_episodes": 10, "eval_scenarios": scenarios}
    trainer = fit(rp.MultiAgent(members) if members else rp.PPO(), env, 1, options, **SMALL)
    assert trainer.evaluation.best.state_dict()["yardstick"].startswith(stored)
