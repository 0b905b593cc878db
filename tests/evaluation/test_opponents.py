import csv
import json
import random
from pathlib import Path

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from pettingzoo import ParallelEnv

import rlpolicy as rp
from rlpolicy.callbacks.checkpoint import BestCheckpoint
from rlpolicy.cli.main import main
from rlpolicy.evaluation.games import Game, GameRates
from rlpolicy.functional.games import game_points
from tests.toys import SILENT, fit

KEEPS = {"eval_every_steps": 1, "eval_episodes": 1, "enable_checkpointing": True, "logger": True}
SMALL = {"rollout_steps": 4, "epochs": 1}


class HighCard(ParallelEnv):
    """Both play a number, to which `left` adds its edge. The higher sum wins 1 from the other's stake."""

    metadata, possible_agents = {}, ("left", "right")

    def __init__(self, edge=1, stake=0):
        self.edge, self.stake = edge, stake

    def observation_space(self, agent):
        return gym.spaces.Discrete(3)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        won, agents, self.agents = float(np.sign(actions["left"] + self.edge - actions["right"])), self.agents, []
        rewards = {"left": self.stake + won, "right": self.stake - won}
        return dict.fromkeys(agents, 0), rewards, dict.fromkeys(agents, True), {}, {}


def low(obs):
    return 0


def high(obs):
    return 2


def playing(card, policy=None):
    space = gym.spaces.Discrete(3)
    policy = policy or rp.PPO(observation_space=space, action_space=space)
    policy.actor[-1].bias.data.copy_(torch.eye(3)[card])
    return policy


class Deal(L.Callback):
    """Has the policy play the next of these cards in each iteration's evaluation."""

    def __init__(self, cards):
        self.cards = cards

    def on_validation_start(self, trainer, policy):
        playing(self.cards[policy.counters.iterations - 1], policy)


def best_file(trainer):
    return Path(trainer.log_dir, "checkpoints", "best.ckpt")


def test_the_interval_is_wilsons():
    games = [Game("a", float(number < 8), number) for number in range(10)]
    assert GameRates.of(games).win_interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert GameRates.of(games * 50) == GameRates.of(games)
    assert GameRates.of(games[:8]).win_interval == pytest.approx((8 / (8 + 3.8415), 1), abs=1e-4)


def test_the_interval_covers_the_true_rate_with_unequal_seats():
    draw, covered = random.Random(0).random, 0
    for _ in range(200):
        games = [Game("ab"[n < 8], float(draw() < (0.5 if n < 8 else 0.9)), n) for n in range(50)]
        low, high = GameRates.of(games).win_interval
        covered += low <= 0.7 <= high
    assert covered >= 186


def test_rewards_that_cancel_are_a_draw():
    for kind in (float, np.float32):
        own = sum(float(kind(reward)) for reward in (0.1, 0.2, -0.3))
        assert own != 0
        assert game_points(own, -own) == game_points(-own, own) == 0.5
    assert (game_points(1e-4, -1e-4), game_points(0, 1e-4)) == (1, 0)


def test_one_episodes_games_from_every_seat_are_one_piece_of_evidence():
    rule = {"opponent": lambda obs: random.randrange(3), "env_kwargs": {"edge": 0}}
    both = rp.evaluate(lambda obs: 1, HighCard, 12, every_seat=True, **rule)
    assert both.seat_rates["left"] == both.seat_rates["right"]  # the script draws the same card against both
    assert both.rates.win_interval == pytest.approx(both.seat_rates["left"].win_interval)


def test_each_episode_is_played_from_every_seat():
    result = rp.evaluate(lambda obs: 1, HighCard, scenarios=[3], opponent=low, every_seat=True)
    assert [episode.scenario.seed for episode in result.played] == [3, 3]
    assert (result.wins, result.draws, result.losses) == (1, 1, 0)
    assert [(own.win_rate, own.draw_rate) for own in result.seat_rates.values()] == [(1, 0), (0, 1)]


def test_an_opponent_may_be_a_path_or_a_functions_name():
    playing(2).save("high.ckpt")
    for opponent in ("high.ckpt", Path("high.ckpt"), {"checkpoint": "high.ckpt"}, f"{__name__}:high"):
        result = rp.evaluate(playing(1), HighCard, 2, opponent=opponent)
        assert (result.wins, result.draws, result.losses) == (0, 1, 1)
    sampling = rp.evaluate(playing(1), HighCard, 20, opponent={"checkpoint": "high.ckpt", "explore": True})
    assert sampling.distinct_episodes == 20
    assert sampling.wins > 0


def test_the_command_leads_with_wins_draws_and_losses(capsys):
    command = f"test --env {__name__}:HighCard --data.env_kwargs.edge 9 --baseline random --opponent random".split()
    assert main(command) == 0
    assert capsys.readouterr().out.splitlines()[:2] == [
        "The baseline won 50.0% (95% interval 23.7% to 76.3%), drew 0.0% and lost 50.0% of 10 games.",
        "  As left it won 100.0% (95% interval 56.6% to 100.0%), drew 0.0% and lost 0.0%.",
    ]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["seat_rates"]["right"]["loss_rate"] == 1


def test_the_games_are_logged_and_shown_and_choose_the_best_checkpoint(capsys):
    options = {"eval_opponents": {"low": low, "high": high}, "callbacks": [Deal([0, 2, 1])], "eval_csv": True}
    trainer = fit(rp.PPO(), HighCard, 3, KEEPS | options | {"enable_progress_bar": True}, **SMALL)
    logged = {name.removeprefix("eval/"): float(value) for name, value in trainer.callback_metrics.items()}
    assert [logged[f"low/{kind}_rate"] for kind in ("win", "draw", "loss")] == [0.5, 0.5, 0]
    assert [logged[f"high/agents/{seat}/loss_rate"] for seat in ("left", "right")] == [0, 1]
    assert logged["opponent_score"] == (0.75 + 0.25) / 2
    assert (rp.load(best_file(trainer)).counters.iterations, trainer.evaluation.best.value) == (2, 0.75)
    assert "against high 0% won 50% drawn 50% lost" in capsys.readouterr().out
    rows = list(csv.DictReader(Path(trainer.log_dir, "evaluations.csv").read_text().splitlines()))
    assert [row["opponent"] for row in rows[:5]] == ["", "low", "low", "high", "high"]
    assert trainer.test(verbose=False)[0]["test/low/win_rate"] == 1


def test_a_plain_trainer_monitors_a_win_rate():
    saver = ModelCheckpoint(".", monitor="eval/low/win_rate", mode="max")
    callbacks = [rp.Evaluator(1, opponents={"low": low}), Deal([0, 2, 1]), saver]
    trainer = L.Trainer(max_epochs=3, callbacks=callbacks, num_sanity_val_steps=0, logger=False)
    trainer.fit(rp.PPO(), datamodule=rp.RolloutDataModule(HighCard, **SMALL))
    assert (saver.best_model_score, rp.load(saver.best_model_path).counters.iterations) == (1, 2)


def test_each_learner_plays_and_repeated_games_are_pointed_out():
    trainer = rp.Trainer(**SILENT, eval_opponents={"low": low})
    with pytest.warns(UserWarning, match="repeat one game for each seat"):
        [scores] = trainer.validate(
            rp.MultiAgent({"left": playing(2), "right": playing(0)}), rp.RolloutDataModule(HighCard), verbose=False
        )
    rates = [scores[f"eval/low/{part}win_rate"] for part in ("policies/left/", "policies/right/", "")]
    assert (rates, scores["eval/low/distinct_games"]) == ([1, 0.5, 0.75], 2)


def test_opponents_leave_training_as_it_was():
    playing(2).save("high.ckpt")
    weights = []
    for options in ({}, {"eval_opponents": {"old": "high.ckpt", "random": "random"}}):
        torch.manual_seed(0)
        fit(policy := rp.PPO(), HighCard, 2, {"eval_every_steps": 1, "best_metric": "length"} | options, **SMALL)
        weights.append(policy.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("is_decided_in", ["training", "second evaluation"])
def test_zero_sum_self_play_without_opponents_keeps_no_best_checkpoint(is_decided_in):
    edge, policy = [0], playing(0)  # greedy players draw unless there is an edge
    if is_decided_in != "training":
        policy.actor[-1].bias.data *= 50

    def change(trainer, policy):
        edge[0] = int(is_decided_in != "training" and policy.counters.iterations == 2)

    options = KEEPS | {"callbacks": [LambdaCallback(on_validation_start=change)]}
    with pytest.warns(UserWarning, match="No best.ckpt is kept.*eval_opponents"):
        trainer = fit(policy, lambda: HighCard(edge[0]), 3, options, **SMALL)
    assert not best_file(trainer).exists()
    assert trainer.evaluation.best_model_path == ""


def test_constant_sum_self_play_keeps_no_best_checkpoint():
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="No best.ckpt is kept"):
        trainer = fit(rp.PPO(), lambda: HighCard(stake=1), 2, KEEPS, **SMALL)
    assert not best_file(trainer).exists()


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([[(1, -1)]], True),
        ([[(0.5, 0.5)], [(1, 0), (0, 1)]], True),
        ([[(0, 0), (1e-17, -1e-17)]], None),
        ([[(-200, -400), (-200, -400)]], None),  # a team that has not yet reached its goal
        ([[(0, 0)], [(1, 0), (0, 1)]], False),  # and one that has learned to, where either may score
        ([[(2, 2)], [(1, -1)]], False),
    ],
)
def test_a_constant_sum_is_told_from_a_teams_steady_return_across_resumes(batches, expected):
    checkpoint = {}
    for episodes in batches:
        best = BestCheckpoint(None, "max")
        best.resume_from(checkpoint)
        best.note_returns(list(map(sum, episodes)), list(zip(*episodes, strict=True)))
        best.save_in(checkpoint)
    assert checkpoint["rlpolicy"]["best"]["is_constant_sum"] is expected


@pytest.mark.slow
def test_the_shipped_game_resumes_exactly_from_its_checkpoint_alone(capsys):
    small = "--data.num_envs 1 --data.rollout_steps 5 --data.minibatch_size 5 --trainer.eval_episodes 1"
    assert main(f"fit --config ppo/connect_four_strong --total_steps 5 {small} --trainer.strategy stock".split()) == 0
    assert main(["fit", "--ckpt_path", "runs/version_0", "--total_steps", "10"]) == 0
    output = capsys.readouterr().out
    assert ("10/10 steps" in output, "unbroken" in output, "--config" in output) == (True, False, False)


@pytest.mark.parametrize(
    ("opponents", "env", "message"),
    [
        (["random"], HighCard, "give each opponent a name"),
        ({"a/b": "random"}, HighCard, "may have letters"),
        ({"old": "nowhere.ckpt"}, HighCard, "'old'.*nowhere.ckpt"),
        ({"old": {"past": "me"}}, HighCard, "'old' must be random"),
        ({"wild": lambda obs: 7}, HighCard, "Against 'wild'.*gave 7"),
        ({"random": "random"}, "CartPole-v1", "needs a multi-agent environment"),
    ],
)
def test_bad_opponents_are_refused_before_training(opponents, env, message):
    policy = rp.PPO()
    with pytest.raises(rp.RLPolicyError, match=message):
        fit(policy, env, 1, {"eval_every_steps": 1, "eval_opponents": opponents}, **SMALL)
    assert policy.counters.env_steps == 0


def test_an_opponent_needs_the_wrappers_of_its_training():
    (opponent := playing(0)).outside_wrappers = ("Mirror",)
    with pytest.raises(rp.ConfigError, match="opponent 'old' was trained behind the wrappers 'Mirror'"):
        fit(rp.PPO(), HighCard, 1, {"eval_every_steps": 1, "eval_opponents": {"old": opponent}}, **SMALL)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_best_only_against_the_same_opponents(capsys):
    env = f"fit --env {__name__}:HighCard --total_steps"
    small = "--data.num_envs 1 --data.rollout_steps 4 --trainer.eval_every_steps 4 --trainer.strategy stock"
    rule = f"--trainer.eval_opponents.rule {__name__}:"
    assert (
        main(f"{env} 4 {small} --trainer.eval_episodes 1 --trainer.eval_opponents.random random {rule}low".split()) == 0
    )
    resume = f"{env} 8 --ckpt_path runs/version_0"
    assert main(resume.split()) == 2
    assert "give --trainer.eval_opponents again" in capsys.readouterr().err
    for script, is_kept in (("low", True), ("high", False)):
        assert main(f"{resume} {rule}{script}".split()) == 0
        output = capsys.readouterr().out
        assert ("against random" in output, "chosen without" not in output) == (True, is_kept)
