"""No file holds a credential, and a run that needs one asks for it again."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

import rlpolicy as rp
from rlpolicy.cli.main import main
from rlpolicy.credentials import HIDDEN, hidden
from tests.toys import SILENT, Counter

SECRET = "dummy0value0123"


class Broker(Counter):
    """It saves all its attributes, as people do."""

    def __init__(self, api_key="", fails=False):
        super().__init__()
        if fails or not api_key.startswith("dummy"):
            raise PermissionError(f"{api_key} is refused")
        self.api_key = api_key

    def state_dict(self):
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state):
        assert state["api_key"] == self.api_key
        vars(self).update(state)


class Reporting(rp.PPO):
    def __init__(self, api_key, **options):
        super().__init__(**options)
        self.save_hyperparameters()


def leaks():
    return [f for f in Path().rglob("*") if SECRET in f.name or (f.is_file() and SECRET.encode() in f.read_bytes())]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "hunter2") for name in ("api_key", "apiKey", "X-API-Key", "db_password", "client_secret", "hf_token")),
        *((name, "abc") for name in ("Authorization", "passwd", "access_token", "aws_secret_access_key")),
        ("password", 123456),
        ("openai_key", "sk-0123456789ab"),
    ],
)
def test_a_credential_is_found_by_its_name_at_any_depth(name, value):
    assert hidden({"size": 3, "a": [{name: value}]}) == {"size": 3, "a": [{name: HIDDEN}]}


@pytest.mark.parametrize("text", ["postgresql://me:{}@db/shop_a", "https://db/a?apikey={}&b=1", "Server=a;Pwd={};Db=b"])
def test_only_the_secret_part_of_a_text_is_hidden(text):
    assert (
        hidden({"source": text.format("pw")})
        == hidden({"source": text.format(HIDDEN)})
        == {"source": text.format(HIDDEN)}
    )


def test_a_pair_for_logging_in_and_a_value_from_the_process_environment_are_hidden():
    os.environ["BROKER_TOKEN"] = SECRET
    assert hidden({"auth": ("me", "pw"), "login": SECRET}) == {"auth": (HIDDEN, HIDDEN), "login": HIDDEN}
    assert hidden({"headers": [("Authorization", "Token a")]}) == {"headers": [("Authorization", HIDDEN)]}


def test_a_variable_that_contains_another_is_hidden_whole():
    for number in range(8):
        os.environ[f"BROKER_{number}_TOKEN"] = SECRET + "-more" * number
    assert hidden({"login": SECRET + "-more" * 7}) == {"login": HIDDEN}


def test_ordinary_settings_stay():
    settings = {"obs_key": "image", "max_tokens": 4096, "token": "BTC", "pad_token": "<pad>", "secret": 4242}
    settings |= {"password_file": "a.txt", "observation_keys": ["camera_0123456789"], "url": "http://localhost:80/a"}
    settings |= {"allow_pass": True, "key": "close", "folder": os.getcwd(), "api_key": None}
    settings |= {
        "image_key": "robot0_eye_in_hand_image",
        "word": {"secret": "crane"},
        "columns": ["token", "prices_2024"],
    }
    assert hidden(settings) is settings


@pytest.mark.slow
def test_a_command_writes_none_asks_again_and_resumes_exactly_with_a_new_one(capsys):
    def fit(flags):
        return main(f"fit --env {__name__}:Broker --data.num_envs 1 --data.rollout_steps 16 --seed 0 {flags}".split())

    key, job = "--data.env_kwargs.api_key", "--trainer.strategy stock --ckpt_path last --total_steps"
    assert fit(f"{key} {SECRET} {job} 16") == main(["report", "runs"]) == 0
    printed = capsys.readouterr().out
    assert (leaks(), SECRET in printed, f"{key} '{HIDDEN}'" in printed) == ([], False, True)
    for source in ("--ckpt_path runs/version_0", "--config runs/version_0/config.yaml"):
        assert fit(f"{source} --total_steps 32") == 2
        assert f"as {key}." in capsys.readouterr().err
    test = f"test --ckpt_path runs/version_0 --env {__name__}:Broker --episodes 1"
    assert (main(test.split()), main(f"{test} {key} {SECRET}".split())) == (2, 0)
    assert fit(f"{key} dummy-rotated {job} 32") == 0
    assert (os.listdir("runs"), "differ" in capsys.readouterr().out) == (["version_0"], False)


@pytest.mark.parametrize("logger", [lambda: True, lambda: CSVLogger("logs")])
@pytest.mark.parametrize("source", [{"env": partial(Broker, api_key=SECRET)}, {"env_kwargs": {"api_key": SECRET}}])
def test_python_writes_none(logger, source):
    data = rp.RolloutDataModule(**{"env": Broker} | source, num_envs=1, rollout_steps=8, epochs=1)
    data.set_attr("api_key", SECRET)
    options = {"logger": logger(), "enable_checkpointing": True, "eval_every_steps": 8, "eval_csv": True}
    options["eval_scenarios"] = [{"seed": 1, "options": {"api_key": SECRET}}]
    trainer = rp.Trainer(8, **SILENT | options, strategy="stock")
    trainer.fit(Reporting(SECRET), data)
    assert rp.load(trainer.log_dir, api_key="again").counters.steps == 8
    assert leaks() == []


def test_a_new_credential_in_a_scenario_keeps_the_best_checkpoint(capsys):
    def fit(steps, key, level=1):
        torch.manual_seed(0)
        options = {"enable_checkpointing": True, "eval_every_steps": 8, "strategy": "stock"}
        scenarios = [{"seed": 1, "options": {"api_key": key, "level": level}}]
        trainer = rp.Trainer(steps, **SILENT | options, eval_scenarios=scenarios)
        trainer.fit(rp.PPO(), rp.RolloutDataModule(Counter, 1, 8, epochs=1), ckpt_path="last")
        return "chosen without" in capsys.readouterr().out

    assert [fit(8, SECRET), fit(16, "dummy-rotated"), fit(24, SECRET, level=2)] == [False, False, True]


def test_an_error_does_not_repeat_one():
    with pytest.raises(rp.ConfigError, match=f"{HIDDEN} is refused") as error:
        _ = rp.RolloutDataModule(Broker, env_kwargs={"api_key": SECRET, "fails": True}).envs
    assert SECRET not in str(error.value)


def test_one_that_an_earlier_checkpoint_holds_still_works_and_is_not_copied(capsys, monkeypatch):
    def fit(steps, root):
        torch.manual_seed(0)
        data = rp.RolloutDataModule(Broker, 1, 8, epochs=1, env_kwargs={"api_key": SECRET})
        options = SILENT | {"enable_checkpointing": True, "default_root_dir": root, "strategy": "stock"}
        rp.Trainer(steps, **options).fit(rp.PPO(), data, ckpt_path="last")

    with monkeypatch.context() as patch:
        patch.setattr("rlpolicy.credentials._credentials", lambda *_: ())
        fit(8, "runs")
    assert len(leaks()) == 1
    fit(16, "runs")
    assert (leaks(), os.listdir("runs"), "differ" in capsys.readouterr().out) == ([], ["version_0"], False)
