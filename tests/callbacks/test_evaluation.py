import csv
import shutil
from pathlib import Path

import pytest
import torch

import rlpolicy as rp
from rlpolicy.cli.main import main
from tests.evaluation.shop import Shop
from tests.toys import SILENT, Counter, assert_same_state, data_for, fit, scalars


def run(pay, **options):
    """Train on an environment whose evaluation copies pay the next of `pay` for an episode."""
    rewards = iter([0, 0, *pay])
    options = {"eval_every_steps": 64, "eval_episodes": 1, "enable_checkpointing": True, "logger": True} | options
    return fit(rp.PPO(), lambda: Counter(1, reward=next(rewards)), 7, options)


def test_the_best_checkpoint_is_kept_and_the_end_is_evaluated_too():
    trainer = run([1, 5, 2, 3])
    assert scalars(trainer.log_dir)["eval/return_mean"] == [(64, 1), (128, 5), (192, 2), (224, 3)]
    assert rp.load(trainer.evaluation.best_model_path).counters.env_steps == 128


def test_a_target_return_stops_the_run():
    assert rp.load(run([1, 5], target_return=4).log_dir).counters.env_steps == 128
    with pytest.raises(rp.ConfigError, match="eval_every_steps"):
        rp.Trainer(target_return=1)


def test_evaluating_does_not_change_training():
    policies = [rp.PPO(memory="gru") for _ in range(2)]
    for policy, options in zip(policies, [{"eval_every_steps": 1, "eval_episodes": 1}, {}], strict=True):
        torch.manual_seed(0)
        fit(policy, "CartPole-v1", 3, options)
    assert_same_state(*policies)


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
def test_record_writes_a_frame_for_every_step(name):
    imageio = pytest.importorskip("imageio.v2")
    fit(rp.PPO(), "Pendulum-v1").save_checkpoint("a.ckpt")
    assert (
        main(f"record --ckpt_path a.ckpt --episodes 2 --max_episode_steps 4 --output out --video {name}".split()) == 0
    )
    frames = imageio.mimread(f"out/{name}")
    assert len(frames) == 10
    assert (frames[0][..., :3] != frames[-1][..., :3]).any()


def scripted(costs):
    """Options under which the evaluations pay 1, 2, 3, … and report the next of `costs` on their last step."""
    figures = enumerate([0, *costs])  # the first environment is that of the trial before training

    class Costly(Counter):
        def __init__(self):
            reward, self.cost = next(figures)
            super().__init__(1, reward=reward)

        def step(self, action):
            return *super().step(action)[:4], {} if self.cost is None else {"kpi": {"cost": self.cost}}

    options = {"eval_every_steps": 32, "eval_episodes": 1, "eval_env": Costly, "best_metric": "kpi.cost"}
    return options | {"enable_checkpointing": True, "logger": True}


def run_costs(costs, steps, ckpt_path=None, policy=rp.PPO, **options):
    sizes = {"warmup_steps": 0} if policy is rp.DQN else {}
    trainer, policy = rp.Trainer(steps, **SILENT | scripted(costs) | options), policy()
    trainer.fit(policy, data_for(policy, Counter, episode_metrics=["kpi.cost"], **sizes), ckpt_path=ckpt_path)
    return trainer


def best_steps(trainer):
    return rp.load(Path(trainer.log_dir, "checkpoints", "best.ckpt")).counters.env_steps


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:episode_metrics names")
@pytest.mark.parametrize(("mode", "best"), [("min", 3), ("max", 4)])
def test_a_metric_chooses_the_best_checkpoint(mode, best):
    with pytest.warns(UserWarning, match="No episode of an evaluation gave 'kpi.cost'"):
        trainer = run_costs([5, None, 2, 9, 4], 160, best_mode=mode, eval_csv=True)
    assert (best_steps(trainer), trainer.evaluation.best_return) == (32 * best, best)
    assert scalars(trainer.log_dir)["eval/kpi.cost"] == [(32, 5), (96, 2), (128, 9), (160, 4)]
    rows = csv.DictReader(Path(trainer.log_dir, "evaluations.csv").read_text().splitlines())
    assert [(row["steps"], row["metrics.kpi.cost"]) for row in rows][:3] == [("32", "5.0"), ("64", ""), ("96", "2.0")]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:episode_metrics names")
@pytest.mark.parametrize("policy", [rp.PPO, rp.DQN])
def test_the_best_checkpoint_survives_resumes(policy):
    first = run_costs([9, 2], 64, policy=policy)
    second = run_costs([5], 96, first.log_dir, policy)
    third = run_costs([8], 128, second.log_dir, policy)
    assert (best_steps(third), third.evaluation.best.value) == (32, 9)
    assert len(list(Path(third.log_dir).glob("*/best.ckpt.*.replay"))) == (policy is rp.DQN)
    assert best_steps(run_costs([10], 160, third.log_dir, policy)) == 160
    assert best_steps(first) == 32


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:episode_metrics names")
def test_a_best_checkpoint_of_another_evaluation_or_run_is_not_taken_over(capsys):
    first, other = run_costs([9], 32), run_costs([9], 32)
    assert best_steps(run_costs([5], 64, first.log_dir, eval_episodes=2)) == 64
    shutil.copy(other.evaluation.best_model_path, first.evaluation.best_model_path)
    assert best_steps(run_costs([5], 64, first.log_dir)) == 64
    assert capsys.readouterr().out.count("chosen in another run, or by another evaluation") == 2


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({}, 2 * 4),
        ({"eval_env_kwargs": {"reward": 10}}, 10 * 4),
        ({"eval_env_kwargs": {"reward": 10}, "eval_wrappers": []}, 10 * 5),
        ({"eval_env": Counter}, 2 * 4),
        ({"eval_env": lambda: Counter(9)}, 1 * 4),
    ],
)
def test_evaluation_elsewhere(options, total):
    data = {"env_kwargs": {"length": 5, "reward": 2}, "wrappers": [{"TimeLimit": {"max_episode_steps": 4}}]}
    metrics = fit(rp.PPO(), Counter, 1, {"eval_every_steps": 1} | options, **data).callback_metrics
    assert (metrics["eval/return_mean"], metrics["episode/return_mean"]) == (total, 2 * 4)


def test_periodic_evaluation_plays_the_scenarios():
    policy, scenarios = rp.PPO(), [{"seed": 3, "options": {"price": 0}}, 8]
    options = {"eval_every_steps": 1, "eval_scenarios": scenarios, "eval_env_kwargs": {"luck": 5}}
    logged = fit(policy, Shop, 1, options).callback_metrics["eval/return_mean"]
    assert logged == pytest.approx(rp.evaluate(policy, lambda: Shop(luck=5), scenarios=scenarios).mean_return)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"best_metric": "cots"}, "Did you mean 'cost'"),
        ({"best_mode": "lowest"}, "best_mode must be one of max, min"),
        ({"eval_env": "CartPole-v1"}, "periodic evaluation cannot run. The policy's observation space"),
        ({"eval_env_kwargs": {"lenght": 3}}, "Did you mean 'length'"),
        ({"eval_scenarios": [{"day": 1}]}, "goes under options"),
        ({"eval_every_steps": None, "eval_env": Counter}, "eval_env is for periodic evaluations"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_begins(options, message):
    with pytest.raises(rp.ConfigError, match=message):
        fit(rp.PPO(), Counter, 1, {"eval_every_steps": 1e6, "logger": True} | options, episode_metrics=["cost"])
    assert not list(Path().iterdir())


def test_a_misspelt_nested_metric_is_pointed_out():
    with pytest.warns(UserWarning, match="'kpi.totl'.*Did you mean 'kpi.total'"):
        rp.evaluate("random", Shop, 1, episode_metrics=["kpi.totl"])
