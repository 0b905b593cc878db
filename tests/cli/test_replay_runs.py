import json
from pathlib import Path

import pytest

import rlpolicy as rp
from tests.cli.commands import CKPT
from tests.toys import assert_same_state, scalars

SMALL = "--data.minibatch_size 8 --data.updates_per_step 0.25 --trainer.accelerator cpu --total_steps 80"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--model DQN --env CartPole-v1 --data.prioritized true --data.n_step 2",
        "--model SAC --env Pendulum-v1 --model.hidden_sizes [8] --model.target_entropy -2",
        "--model TD3 --env Pendulum-v1 --model.hidden_sizes [8] --model.exploration.std 0.3",
        "--model MultiAgent --model.policies '{player_1: DQN, player_2: random}' --env tictactoe_v3",
    ],
)
def test_fit_picks_replay_and_resumes_with_the_buffer(cli, options):
    assert "--config" not in cli(f"fit {options} {SMALL}")
    assert json.loads(cli(f"test --ckpt_path {CKPT} --episodes 1 --json"))["episodes"] == 1
    cli(f"fit --ckpt_path {CKPT} --total_steps 120 --data.buffer_size 500")
    sizes = [
        next(points for tag, points in scalars(f"runs/version_{run}").items() if tag.endswith("buffer_steps"))[-1][1]
        for run in (0, 1)
    ]
    assert sizes[1] == pytest.approx(1.5 * sizes[0], rel=0.1)
    assert rp.load("runs/version_1").counters.updates == (120 - 8) / 4
    assert len(list(Path("runs/version_1/checkpoints").iterdir())) == 2
    cli("fit --config runs/version_0/config.yaml")
    assert_same_state(rp.load("runs/version_0"), rp.load("runs/version_2"))


def test_options_of_the_buffer_are_pointed_to(cli):
    assert "Did you mean 'data.n_step'" in cli(f"fit --model DQN --env CartPole-v1 --model.n_step 3 {SMALL}", 2)
