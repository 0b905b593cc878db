import csv
import sys
from pathlib import Path

import pytest
import torch

from rlpolicy.cli.main import main

SHOP = "tests.evaluation.shop:Shop"
SMALL = "--data.num_envs 1 --data.rollout_steps 8 --data.epochs 1 --trainer.eval_every_steps 8 --total_steps 8"


def table(version):
    return list(csv.DictReader(Path(f"runs/version_{version}/evaluations.csv").read_text().splitlines()))


@pytest.mark.slow
def test_the_options_work_as_flags_and_a_resume_needs_no_file_of_scenarios(capsys):
    Path("cases.csv").write_text("name,price,path\nfree,0,data/a.csv\n")
    flags = (
        "eval_scenarios cases.csv",
        "eval_env_kwargs.luck 9",
        "best_metric kpi.total",
        "eval_csv true",
        "record_dir 7",
    )
    command = f"fit --env {SHOP} {SMALL} --data.episode_metrics [kpi.total] --trainer.{' --trainer.'.join(flags)}"
    assert main(command.split()) == 0
    Path("cases.csv").unlink()
    resume, recorded = f"fit --ckpt_path runs/version_0 --env {SHOP} --total_steps 16", list(Path("7").iterdir())
    assert (main(resume.split()), main(f"{resume} --trainer.record_dir null".split())) == (2, 0)
    [first], [second] = table(0), table(1)
    assert (second["steps"], second["name"], second["options.path"]) == ("16", "free", "data/a.csv")
    assert first["return"] == second["return"] != "0.0"  # only luck pays
    output = capsys.readouterr()
    assert output.out.count("(evaluation kpi.total ") == 2
    assert "chosen without" not in output.out
    assert "Give --trainer.record_dir again" in output.err
    assert list(Path("7").iterdir()) == recorded != []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eval_env": "planted:Env"}, "give --trainer.eval_env again"),
        ({"eval_env": "GymV26Environment-v0", "eval_env_kwargs": {"env_id": "planted:x"}}, "eval_env again"),
        ({"eval_wrappers": ["planted:Wrapper"]}, "give --trainer.eval_wrappers again"),
        ({"eval_env_kwargs": {"class_path": "planted.Env"}}, "takes no argument 'class_path'"),
        ({"best_metric": {"class_path": "planted.Env"}}, "best_metric must be a name"),
        ({"eval_opponents": {"rule": "planted:Env"}}, "give --trainer.eval_opponents again"),
        ({"eval_scenarios": "cases.csv"}, "damaged"),
    ],
)
def test_a_checkpoint_chooses_no_code_and_no_file(change, message, capsys):
    Path("planted.py").write_text("Env = Wrapper = print")
    assert main(f"fit --env CartPole-v1 {SMALL} --trainer.eval_episodes 1".split()) == 0
    checkpoint = torch.load("runs/version_0/checkpoints/last.ckpt")
    checkpoint["rlpolicy"]["config"]["trainer"] |= change
    torch.save(checkpoint, "changed.ckpt")
    assert main(["fit", "--ckpt_path", "changed.ckpt", "--total_steps", "16"]) != 0
    assert message in capsys.readouterr().err
    assert "planted" not in sys.modules


@pytest.mark.parametrize("others", [{}, {"path": "logs"}])
def test_a_checkpoint_chooses_no_schema_file_for_an_estimate(others, capsys):
    Path("private.yaml").write_text("rewards: profit\n")
    assert main(f"fit --env CartPole-v1 {SMALL} --trainer.eval_episodes 1".split()) == 0
    checkpoint = torch.load("runs/version_0/checkpoints/last.ckpt")
    checkpoint["rlpolicy"]["data"]["init_args"] |= {"schema": "private.yaml"} | others
    torch.save(checkpoint, "changed.ckpt")
    assert main(["estimate", "--ckpt_path", "changed.ckpt", "--path", "logs"]) == 1
    assert "schema is damaged" in capsys.readouterr().err
