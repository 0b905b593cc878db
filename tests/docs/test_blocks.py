"""Every page's code runs, for a few steps. A new block runs too, unless it is listed here with a reason."""

import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pytest

import rlpolicy as rp
from rlpolicy.cli import seeds
from rlpolicy.cli.main import main
from rlpolicy.evaluation import fitted_q
from tests.docs.pages import PAGES
from tests.docs.reader import Reader, Step, command, steps_of
from tests.toys import fit

STEPS, EPISODES = 16, 10

OWN_TESTS = {
    "docs/guide/own-algorithm.md": "tests/docs/test_own_algorithm.py",
    "docs/guide/own-environment.md": "tests/test_own_environment.py",
}

# By page, a piece of each step that never runs here.
NOT_RUN = {
    "docs/migrating/from-rllib.md": {"from ray": "RLlib needs an older Gymnasium"},
    "docs/guide/gpu.md": {"ppo/pong": "it needs a GPU"},
    "docs/guide/remote-storage.md": dict.fromkeys(["s3://", "hf://"], "tests/storage has servers of its own for these"),
    "docs/guide/scaling.md": {
        "--trainer.devices 2": "a second rank would start pytest again; tests/strategies/test_ranks.py has the like",
        "devices=2": "the same",
    },
    "docs/guide/tuning.md": {"import optuna": "tests/report/test_page.py runs it"},
}

# A piece of a step, and the module that it needs beyond the dev extra. Where that is installed, the step runs.
NEEDS = {
    "stable_baselines3": "stable_baselines3",
    "MiniGrid-": "minigrid",
    "fetch_reach": "gymnasium_robotics",
    "halfcheetah": "mujoco",
    "envpool:": "envpool",
    "envs.griddly": "griddly",
}


def a_run():
    fit(rp.PPO(), "CartPole-v1", trainer={"enable_checkpointing": True})


def a_run_of_fit():
    command("fit --env CartPole-v1 --total_steps 1000")


def logs(path="logs", env="CartPole-v1"):
    return lambda: rp.record("random", env, path, episodes=EPISODES if env == "CartPole-v1" else 2, seed=0)


def file(name, text):
    return lambda: Path(name).write_text(text)


MY_ENVS = file(
    "my_envs.py",
    "from examples import warehouse\n\n\n"
    "def Warehouse(size=None, **options):\n    return warehouse.Warehouse(**options)\n",
)

# What a page takes its reader to have already.
GIVEN = {
    "docs/algorithms/bc.md": [logs()],
    "docs/guide/checkpoints.md": [a_run_of_fit],
    "docs/algorithms/cql.md": [logs(env="Pendulum-v1")],
    "docs/guide/environments.md": [MY_ENVS],
    "docs/guide/estimation.md": [a_run, logs("logs/test")],
    "docs/guide/export.md": [a_run_of_fit],
    "docs/reference/formats.md": [logs(), file("shop.csv", "price,stock,order,profit\n2.5,7,1,3\n2.5,6,0,4\n")],
    "docs/algorithms/iql.md": [logs(env="Pendulum-v1")],
    "docs/algorithms/marwil.md": [logs()],
    "docs/guide/offline.md": [logs("games", "mpe/simple_adversary-v3")],
    "docs/algorithms/td3bc.md": [logs(env="Pendulum-v1")],
    "docs/guide/workers.md": [MY_ENVS],
    "docs/migrating/from-rsl-rl.md": [
        file("my_robot.py", "from tests import simulators\n\nenv = simulators.RslRl()\n")
    ],
}


def shortened(text):
    """Fewer episodes and iterations. `short_runs` limits the steps, which a shipped config may have set."""
    text = re.sub(r"(episodes(?:: |=| ))(\d+)", lambda found: f"{found[1]}{min(int(found[2]), EPISODES)}", text)
    return re.sub(r"(max_epochs|total_timesteps)=[\d_]+", r"\1=2", text)


@pytest.fixture
def short_runs(monkeypatch, unbuilt):
    """Each fit takes a few more steps than its policy has, in this process, and builds no C++."""
    prepare_for, fitted = rp.Policy.prepare_for, fitted_q.FittedQ

    def meet_less_data(policy, data, trainer):
        assert trainer.world_size == 1, "Several ranks cannot run here. List the step in NOT_RUN."
        if isinstance(data, rp.RolloutDataModule):
            data.epochs = 1
        if getattr(trainer, "total_steps", None):
            trainer.total_steps = min(trainer.total_steps, policy.counters.steps + STEPS)
        prepare_for(policy, data, trainer)

    def train_here(jobs, seed, title):
        assert main(["fit", *jobs._arguments, "--seed", str(seed)]) == 0
        jobs.scores[seed] = {}

    monkeypatch.setattr(seeds, "ThreadPoolExecutor", lambda jobs: ThreadPoolExecutor(1))
    monkeypatch.setattr(rp.Policy, "prepare_for", meet_less_data)
    monkeypatch.setattr(fitted_q, "FittedQ", lambda *arguments: fitted(*arguments[:-1], 1))
    monkeypatch.setattr(seeds._Jobs, "train", train_here)


def runs_here(page, step):
    missing = [piece for piece, module in NEEDS.items() if not find_spec(module)]
    return not any(piece in step.text for piece in (*NOT_RUN.get(page, ()), *missing))


TRACED = ("README.md", "docs/concepts.md", "docs/guide/fast-path.md", "docs/guide/hindsight.md", "docs/guide/robots.md")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.default_path] * (page in TRACED))
        for page in PAGES
        if steps_of(page) and page not in OWN_TESTS
    ],
)
@pytest.mark.slow
def test_a_page(page, short_runs):
    for provide in GIVEN.get(page, ()):
        provide()
    steps = [step for step in steps_of(page) if runs_here(page, step)]
    reader = Reader(shortened).follow(steps)
    assert len(reader.printed) == sum(step.language == "bash" for step in steps)
    assert not any("Nothing to train" in printed for printed in reader.printed)


def test_every_exception_still_applies():
    assert {*OWN_TESTS, *NOT_RUN, *GIVEN} <= set(PAGES)
    for page, pieces in NOT_RUN.items():
        assert [piece for piece in pieces if not any(piece in step.text for step in steps_of(page))] == [], page


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("bash", "test --ckpt_path nowhere", AssertionError),
        ("python", "import rlpolicy as rp\nrp.Nothing", AttributeError),
        ("yaml", "model: {learning_rate: 0.1}", AssertionError),
    ],
)
def test_a_broken_step_fails_and_names_its_place(language, text, error):
    with pytest.raises(error, match=r"page\.md:7"):
        Reader().follow([Step(language, text, "page.md:7")])
