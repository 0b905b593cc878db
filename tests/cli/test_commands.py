import json
import os
import shlex
import sys
from pathlib import Path

import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv

import rlpolicy as rp
from rlpolicy.cli.config import shipped_configs
from rlpolicy.cli.main import main
from rlpolicy.envs.factory import are_known_wrappers, is_known_env
from rlpolicy.yaml_files import parse_yaml
from tests.cli.commands import CKPT, SMALL
from tests.toys import assert_same_state, fit, python, scalars

OWN_CODE = """
import rlpolicy as rp
from rlpolicy.envs.factory import are_known_wrappers, is_known_env
from tests.toys import Counter

class Shop(Counter):
    def reset(self, **kwargs):
        print("chatter")
        return super().reset(**kwargs)

class Mine(rp.PPO):
    def __init__(self, bonus: float = 0.0, kind: type = int, **kwargs):
        kwargs.setdefault("lambda_", 0.25)
        super().__init__(**kwargs)
"""


@pytest.mark.slow
def test_a_run_on_ones_own_code_is_quiet_and_the_command_that_it_suggests_works():
    Path("mine.py").write_text(OWN_CODE)
    options = (
        "--model mine.Mine --model.bonus 1e-2 --model.kind builtins.float --env mine:Shop --data.env_kwargs.length 1e1"
    )
    result = python("-m", "rlpolicy", "fit", *shlex.split(f"{options} {SMALL}"))
    assert (result.returncode, result.stderr) == (0, "")
    lines = [line for line in result.stdout.splitlines() if line != "chatter"]
    assert [line.split()[0] for line in lines] == ["Encoders:", "Traced", "64/64", "Checkpoint:", "See", "Use", "Test"]
    assert "lambda_: 0.25" in Path("runs/version_0/config.yaml").read_text()
    tested = python("-m", *shlex.split(lines[-1].removeprefix("Test it: ")), "--json", "--episodes", "2")
    assert json.loads(tested.stdout)["returns"] == [10, 10]


def test_test_needs_only_the_checkpoint_even_one_from_python(cli):
    policy, wrappers = rp.PPO(), [{"TimeLimit": {"max_episode_steps": 9}}]
    fit(policy, "Pendulum-v1", env_kwargs={"g": 2.0}, wrappers=wrappers).save_checkpoint("a.ckpt")
    expected = rp.evaluate(policy, "Pendulum-v1", 3, 5, env_kwargs={"g": 2.0}, wrappers=wrappers)
    assert json.loads(cli("test --ckpt_path a.ckpt --episodes 3 --seed 5 --json")) == expected.as_dict()
    assert "Mean length 9." in cli("test --ckpt_path a.ckpt")


@pytest.mark.slow
def test_resume_needs_only_the_checkpoint_and_typed_flags_win(cli):
    stopper = "--trainer.max_epochs 2 --trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor train/kl"
    cli(f"fit --env CartPole-v1 --model.gamma 0.5 --model.lr 0.25 {SMALL} {stopper}")
    assert "Nothing to train" in cli(f"fit --ckpt_path {CKPT}")
    cli(f"fit --ckpt_path {CKPT} --total_steps 128 --model.lr 0.125")
    assert scalars("runs/version_1")["train/lr"] == [(96, 0.125), (128, 0.125)]
    assert rp.load("runs/version_1").gamma == 0.5
    assert "EarlyStopping" in Path("runs/version_1/config.yaml").read_text()


@pytest.mark.slow
def test_a_runs_config_repeats_it(cli):
    cli(f"fit --model PPO --data.env Pendulum-v1 {SMALL}")
    del os.environ["PL_GLOBAL_SEED"]
    cli("fit --config runs/version_0/config.yaml")
    assert_same_state(rp.load("runs/version_0"), rp.load("runs/version_1"))


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_prints_as_one_that_reads_the_same(cli, name):
    printed = cli(f"fit --config configs/{name}.yaml --trainer.max_steps 1e3 --print_config")
    Path("printed.yaml").write_text(printed)
    assert cli("fit --config printed.yaml --print_config") == printed
    config = parse_yaml(printed, "")
    assert config["trainer"]["max_steps"] == 1000
    getattr(rp, config["model"]["class_path"])(**config["model"]["init_args"])
    assert name == "ppo/legged_robot" or is_known_env(config["data"]["env"])  # that recipe is for any simulator
    assert are_known_wrappers(config["data"]["wrappers"])


@pytest.mark.slow
def test_a_callback_with_an_enum_among_its_defaults_is_saved_and_resumed(cli):
    cli(f"fit --env CartPole-v1 {SMALL} --trainer.callbacks+=Timer --trainer.callbacks.duration 00:01:00:00")
    cli(f"fit --ckpt_path {CKPT} --total_steps 96")
    [timer] = parse_yaml(Path("runs/version_1/config.yaml").read_text(), "")["trainer"]["callbacks"]
    assert (timer["init_args"]["duration"], timer["init_args"]["interval"]) == ("00:01:00:00", "step")


def test_render_draws_every_step_in_the_window_or_says_that_there_is_none(cli, capsys, monkeypatch):
    frames = []
    monkeypatch.setattr(CartPoleEnv, "render", lambda env: frames.append(env.render_mode))
    played = json.loads(cli("test --baseline random --env CartPole-v1 --episodes 2 --render --json"))
    assert frames == ["human"] * (sum(played["lengths"]) + 2)
    monkeypatch.setattr(CartPoleEnv, "metadata", {"render_modes": ["rgb_array"]})
    own = "gymnasium.envs.classic_control:CartPoleEnv"
    assert main(["test", "--baseline", "random", "--env", own, "--render"]) == 2
    assert "record --video" in capsys.readouterr().err


def test_help_explains_the_options(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    short = cli("fit --help")
    assert len(short.splitlines()) < 160
    short, whole = " ".join(short.split()), " ".join(cli("fit --help_all").split())
    assert all(part in short for part in ("--model.gamma 0.99 The discount.", "ppo/cartpole", "--trainer.devices"))
    assert "--trainer.sync_batchnorm" in whole
    assert "--trainer.sync_batchnorm" not in short
    assert "--data.buffer_size" not in short
    assert "--data.buffer_size" in cli("fit --model DQN --help")
    assert "--episodes" in cli("test --help")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fitt", "Did you mean 'fit'"),
        ("fit --total_steps 9", "Which environment"),
        ("fit --env CartPole-v1", "Set total_steps"),
        ("fit --env CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("fit --env", "needs a value"),
        ("fit --model PP0", "Did you mean 'PPO'"),
        ("fit --model pathlib.Path", "not a policy"),
        ("fit --config ppo/cartpol", "Did you mean 'ppo/cartpole'"),
        ("fit ppo/cartpole", "--config"),
        ("fit -c ppo/cartpole --model.gama 1", "Did you mean 'model.gamma'"),
        ("fit -c ppo/cartpole --data.gamma 1", "Did you mean 'model.gamma'"),
        ("fit -c ppo/cartpole --learning_rate 1", "Did you mean 'model.lr'"),
        ("fit -c ppo/cartpole --total 5", "no option 'total'"),
        ("fit -c ppo/cartpole --model.lr fast", "model.lr cannot be fast"),
        ("fit -c ppo/cartpole --model.gamma 2", "between 0 and 1"),
        ("fit -c ppo/cartpole --total_steps 1.5", "total_steps cannot be 1.5"),
        ("fit -c ppo/cartpole --data.minibatch_size 1e6", "more than the whole rollout"),
        ("fit -c ppo/cartpole --model.hidden_sizes [1e5,1e5]", "smaller hidden_sizes"),
        ("fit -c ppo/cartpole --trainer.strategy fusd", "Did you mean 'fused'"),
        ("fit -c ppo/cartpole --trainer.accelerator abacus", "abacus"),
        ("test", "--ckpt_path"),
        ("test --ckpt_path a --episode 3", "Did you mean 'episodes'"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(cli, command, message):
    [line] = cli(command, status=2).splitlines()
    assert message in line
    assert os.listdir() == []


def data_of(checkpoint):
    return checkpoint["rlpolicy"]["data"]["init_args"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda c: data_of(c).update(env="planted:Thing"),
        lambda c: data_of(c).update(env="planted.Thing"),
        lambda c: data_of(c).update(env="planted:ALE/Pong-v5"),
        lambda c: data_of(c).update(wrappers=["planted.Thing"]),
        lambda c: data_of(c).update(wrappers=[{"class_path": "planted.Thing"}]),
        lambda c: data_of(c).update(env_kwargs={"x": {"class_path": "planted.Thing"}}),
        lambda c: c["rlpolicy"]["policy"].update({"class": "planted.Thing"}),
        lambda c: c["rlpolicy"]["policy"]["init_args"].update(class_path="planted.Thing"),
        lambda c: c["rlpolicy"]["config"]["trainer"].update(logger="planted.Thing"),
        lambda c: c["rlpolicy"]["config"]["trainer"].update(callbacks=[{"class_path": "planted.Thing"}]),
        lambda c: c["rlpolicy"]["config"]["trainer"].update(plugins='{"class_path": "planted.Thing"}'),
    ],
)
def test_a_checkpoint_cannot_choose_code_to_import(cli, change, monkeypatch):
    cli(f"fit --env CartPole-v1 {SMALL}")
    Path("planted.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(Path.cwd())
    checkpoint = torch.load(CKPT)
    change(checkpoint)
    torch.save(checkpoint, CKPT)
    main(["test", "--ckpt_path", CKPT, "--episodes", "1"])
    assert main(["fit", "--ckpt_path", CKPT, "--total_steps", "99"]) != 0
    assert "planted" not in sys.modules


def trainer_of(checkpoint):
    return checkpoint["rlpolicy"]["config"]["trainer"]


def lightnings(kind, **arguments):
    return {"class_path": f"lightning.pytorch.{kind}", "init_args": arguments}


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda c: data_of(c).update(wrappers=[{"RecordVideo": {"video_folder": "."}}]),
        lambda c: data_of(c).update(env="ale_py:mpe/x"),
        lambda c: trainer_of(c).update(record_dir="elsewhere"),
        lambda c: trainer_of(c).update(model_registry="theirs"),
        lambda c: trainer_of(c).update(logger=lightnings("loggers.CSVLogger", save_dir="runs", name="", version=0)),
        lambda c: trainer_of(c).update(
            callbacks=[lightnings("callbacks.ModelCheckpoint", enable_version_counter=False)]
        ),
    ],
)
def test_a_checkpoint_cannot_choose_what_to_write_over(cli, change):
    cli(f"fit --env CartPole-v1 {SMALL} --trainer.strategy stock")
    checkpoint = torch.load(CKPT)
    change(checkpoint)
    torch.save(checkpoint, CKPT)
    assert "may not choose" in cli(f"fit --ckpt_path {CKPT} --total_steps 99", status=2)
    assert os.listdir("runs") == ["version_0"]


def test_an_installed_module_does_not_put_the_current_folder_on_the_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    rp.RolloutDataModule("rlpolicy/TwoStep-v0", wrappers=["ClipAction"])
    assert os.getcwd() not in sys.path


def test_a_file_with_the_name_of_its_folder_is_found(monkeypatch):
    Path("kiosk").mkdir()
    Path("kiosk/kiosk.py").write_text("from tests.toys import Counter as Kiosk")
    monkeypatch.syspath_prepend(Path.cwd())
    assert rp.evaluate("random", "kiosk/kiosk.py:Kiosk", episodes=1).mean_return == 3
