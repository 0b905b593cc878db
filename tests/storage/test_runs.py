import json
import sys
import traceback
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import rlpolicy as rp
from rlpolicy.callbacks import events
from rlpolicy.checkpoints.files import read_checkpoint, write_checkpoint
from rlpolicy.report.runs import read_runs
from rlpolicy.storage import as_path, walk
from tests.cli.commands import SMALL
from tests.storage.conftest import KEY, SECRET

LAST = "version_0/checkpoints/last.ckpt"


def fit(root, steps=32, *, policy=None, data=None, ckpt_path=None, init_from=None, **options):
    torch.manual_seed(1)
    policy = policy or rp.PPO(hidden_sizes=[4])
    data = data or rp.RolloutDataModule("CartPole-v1", num_envs=1, rollout_steps=16, epochs=1)
    options = {"strategy": "stock", "accelerator": "cpu", "enable_progress_bar": False} | options
    rp.Trainer(steps, default_root_dir=root, **options).fit(policy, data, ckpt_path=ckpt_path, init_from=init_from)
    return policy


def is_same(one, other):
    return all(torch.equal(*pair) for pair in zip(one.parameters(), other.parameters(), strict=True))


def files_in(root):
    return [folder / name for folder, _, names in walk(as_path(root)) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("root", ["memory", "s3"], indirect=True)
def test_a_run_with_a_replay_buffer_resumes_as_on_a_disk(root):
    def run(root, steps):
        seed_everything(1, verbose=False)
        data = rp.ReplayDataModule(
            "CartPole-v1", minibatch_size=8, updates_per_step=0.25, warmup_steps=16, iteration_steps=32
        )
        policy = rp.SAC(hidden_sizes=[4])
        return fit(root, steps, policy=policy, data=data, ckpt_path="last", eval_every_steps=32, eval_episodes=1)

    run(f"{root}/runs", 64)
    resumed = run(f"{root}/runs", 128)
    assert not list(Path().glob("*:"))
    run("local", 64)
    assert is_same(resumed, run("local", 128))
    assert is_same(resumed, rp.load(f"{root}/runs/version_0"))
    assert len(list(as_path(root).glob(f"runs/{LAST}.*.replay"))) == 1
    [found] = read_runs([root], [])
    assert found.curves["counters/iterations"][0].tolist() == [48, 64, 96, 128]  # the first has the warm-up too


@pytest.mark.slow
def test_the_commands_take_urls(root, cli):
    run = f"{root}/runs/version_0"
    evaluation = "--trainer.eval_every_steps 64 --trainer.eval_episodes 1 --trainer.eval_csv true"
    cli(f"fit --env CartPole-v1 {SMALL} {evaluation} --trainer.strategy stock --trainer.default_root_dir {root}/runs")
    cli(f"fit --ckpt_path {run} --config {run}/config.yaml --total_steps 96")
    assert as_path(f"{root}/runs/version_1/checkpoints/best.ckpt").is_file()
    cli(f"test --ckpt_path {run} --baseline {run} --episodes 2")
    cli(f"test --ckpt_path {run} --episodes 2 --csv {root}/a.csv --trace {root}/a.txt")
    assert len(as_path(f"{root}/a.csv").read_bytes().splitlines()) == 3
    assert as_path(f"{root}/a.txt").read_bytes().startswith(b"Episode 1")
    cli(f"record --ckpt_path {run} --episodes 3 --output {root}/steps")
    assert json.loads(cli(f"inspect {root}/steps --json"))["files"] == 1
    cli(f"fit --model BC --init_from {run} --data.path {root}/steps --total_steps 2 --trainer.strategy stock")
    assert rp.load("runs/version_0").counters.offline_updates == 2
    assert [len(run.folders) for run in read_runs([f"{root}/runs", "runs"], [])] == [2, 1]
    assert not list(Path().glob("*:"))


@pytest.mark.slow
def test_exports_videos_and_reports_go_to_a_url(memory, cli):
    policy = fit(memory)
    with policy.export_model(f"{memory}/out").open("rb") as file:
        assert torch.export.load(file).module()(torch.zeros(2, 4))[0].shape == (2,)
    cli(f"record --ckpt_path {memory}/version_0 --max_episode_steps 2 --video {memory}/out/a.gif")
    assert as_path(f"{memory}/out/a.gif").read_bytes().startswith(b"GIF8")
    report = rp.write_report(memory, f"{memory}/out/report.html")
    assert b"CartPole-v1" in report.page.read_bytes()
    assert report.images[0].read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("root", ["memory", "s3"], indirect=True)  # ModelCheckpoint misreads file://
def test_lightnings_logger_and_checkpoints_may_be_at_a_url(root):
    for steps in (32, 64):
        keep = ModelCheckpoint(f"{root}/top", monitor="step", mode="max", save_top_k=2, every_n_epochs=1)
        fit("runs", steps, ckpt_path="last", logger=CSVLogger(root, name="csv"), callbacks=[keep])
    assert rp.load(f"{root}/csv/{LAST}").counters.steps == 64
    assert sorted(rp.load(file).counters.steps for file in files_in(f"{root}/top")) == [48, 64]
    assert read_runs([f"{root}/csv"], [])[0].curves["counters/iterations"][0].tolist() == [16, 32, 48, 64]


def test_large_curves_go_on_in_further_files(memory, monkeypatch):
    monkeypatch.setattr(events, "_MAX_UPLOAD_BYTES", 1)
    monkeypatch.setattr(events, "_UPLOAD_SECONDS", 0)
    fit(memory, 64)
    assert len(list(as_path(memory).glob("*/events.*"))) > 4
    assert read_runs([memory], notes := [])[0].curves["counters/iterations"][0].tolist() == [16, 32, 48, 64]
    assert not notes


def test_training_outlasts_a_store_that_is_down(memory, monkeypatch, capsys):
    def down(*_, **__):
        raise RuntimeError("no route")

    def switch(trainer, policy):
        monkeypatch.undo()
        if policy.counters.steps == 32:
            assert rp.load(f"{memory}/{LAST}").counters.steps == 16
            for name in ("ls", "info", "put_file", "pipe_file"):
                monkeypatch.setattr(MemoryFileSystem, name, down)

    with pytest.warns(UserWarning, match="Cannot write the curves"):
        fit(memory, 64, checkpoint_every_steps=16, callbacks=[LambdaCallback(on_train_epoch_end=switch)])
    assert "no route" in "".join(capsys.readouterr())
    assert rp.load(f"{memory}/{LAST}").counters.steps == 64
    assert read_runs([memory], [])[0].curves["counters/iterations"][0].tolist() == [16, 32, 48, 64]


@pytest.mark.parametrize("method", ["ls", "info", "get_file"])
def test_a_store_that_fails_is_not_taken_for_an_empty_one(memory, monkeypatch, method):
    fit(memory, 16)
    monkeypatch.setattr(MemoryFileSystem, method, lambda *_, **__: 1 / 0)
    with pytest.raises(rp.StorageError, match="Cannot read"):
        fit(memory, ckpt_path="last")


def refused(root, match, **options):
    policy = rp.PPO()
    with pytest.raises(rp.RLPolicyError, match=match) as caught:
        fit(root, policy=policy, **options)
    assert policy.counters.steps == 0
    return "".join(traceback.format_exception(caught.value))


def test_bad_urls_are_refused_before_training(web, closed_port, memory):
    fsspec.register_implementation("absent", "absent_driver.FileSystem", errtxt="Install absent-driver", clobber=True)
    refused("absent://bucket/runs", "no fsspec driver for absent://bucket/runs. Install absent-driver")
    refused("nosuch://bucket/runs", "Protocol not known: nosuch")
    refused(f"http://127.0.0.1:{closed_port}/runs", "Cannot read .* Cannot connect")
    refused("runs", "Cannot connect", init_from=f"http://127.0.0.1:{closed_port}/a.ckpt")
    refused(f"{web.url}/runs", "Cannot write")
    refused("runs", "Cannot record", record_dir=f"{web.url}/steps")
    refused("runs", "Cannot write", callbacks=[ModelCheckpoint(f"{web.url}/top")])
    refused(f"simplecache::{memory}", "a chained URL can only be read")


@pytest.mark.slow
def test_bad_s3_urls_are_refused_before_training(s3, s3_as, minio, closed_port):
    from botocore.session import Session

    fit(s3, 16)
    refused("s3://mistyped/runs", "bucket does not exist")
    assert not as_path("s3://mistyped").exists()
    reading = {"Effect": "Allow", "Action": ["s3:Get*", "s3:List*"], "Resource": ["arn:aws:s3:::*"]}
    tokens = Session().create_client(
        "sts", "us-east-1", endpoint_url=minio, aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )
    policy = json.dumps({"Version": "2012-10-17", "Statement": [reading]})
    reader = tokens.assume_role(RoleArn="arn:x:x:x:x:role/any", RoleSessionName="reader", Policy=policy)["Credentials"]
    s3_as(key=reader["AccessKeyId"], secret=reader["SecretAccessKey"], token=reader["SessionToken"])
    assert rp.load(f"{s3}/{LAST}").counters.steps == 16
    refused(s3, "Cannot write .* Access Denied", ckpt_path="last")
    s3_as(secret="wrong-dummy")
    refused(s3, "Cannot read .*PermissionError")
    s3_as(endpoint_url=f"http://127.0.0.1:{closed_port}")
    refused(s3, "Cannot read .* Could not connect")


@pytest.mark.slow
def test_credentials_in_a_url_reach_no_message_and_no_file(web, closed_port, cli, capsys):
    secret = "hunter2" + "hunter2"  # a traceback quotes this file's lines
    policy = fit("first", 16)
    web.files["/a.ckpt"] = Path("first", LAST).read_bytes()
    signed, with_password = f"{web.url}/a.ckpt?X-Amz-Signature={secret}", web.url.replace("//", f"//me:{secret}@")
    assert is_same(rp.load(signed), policy)
    assert web.asked[-1].endswith(secret)
    said = [cli(f"fit --init_from {signed} {SMALL} --trainer.strategy stock")]
    assert "Starting from" in said[0]
    rp.MultiAgent({"a": {"checkpoint": signed}}).save("runs/members.ckpt")
    said += [
        refused(f"{with_password}/runs", "holds a credential"),
        refused("runs", "holds a credential", ckpt_path=signed),
        refused("runs", "holds a credential", callbacks=[ModelCheckpoint(f"{with_password}/top")]),
        refused("runs", "no checkpoint at", init_from=f"{with_password}/b.ckpt"),
        refused("runs", "Cannot connect", init_from=f"http://me:{secret}@127.0.0.1:{closed_port}/a.ckpt"),
        cli(f"inspect {signed}", 2),
        cli(f"report {with_password}/runs", 2),
        *capsys.readouterr(),
    ]
    assert not [text for text in said if secret in text]
    assert not [file for file in files_in("runs") if secret.encode() in file.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["{}/a", "simplecache::{}/a", "zip://a::{}/a.zip", "memory://top/a::{}/a"])
def test_a_url_in_a_file_is_never_opened(form, web, memory, cli):
    url, path = form.format(web.url), f"{memory}/{LAST}"
    fit(memory, 16, callbacks=[ModelCheckpoint()])
    checkpoint = read_checkpoint(path)
    [state] = [state for state in checkpoint["callbacks"].values() if "best_model_path" in state]
    state.update(best_model_path=url, last_model_path=url, best_k_models={url: torch.zeros(())})
    write_checkpoint(checkpoint, path)
    fit(memory, 32, ckpt_path=path, callbacks=[ModelCheckpoint()])

    record = as_path(f"{memory}/version_1/run.json")
    record.write_bytes(json.dumps(json.loads(record.read_bytes()) | {"resumes": url}).encode())
    assert len(read_runs([memory], [])) == 2

    checkpoint["rlpolicy"]["data"]["init_args"]["path"] = [url]
    write_checkpoint(checkpoint, "a.ckpt")
    assert "may not choose a server" in cli("fit --ckpt_path a.ckpt --total_steps 64", 2)

    write_checkpoint(checkpoint | {"data": {"replay_file": f"{url}.replay"}}, path)
    with pytest.raises(rp.CheckpointError, match="as its replay file"):
        fit(memory, 32, ckpt_path=path)
    assert not web.asked


class Runs:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


@pytest.mark.slow
def test_a_policy_from_the_hub_loads_and_runs_no_code(web, monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.startswith("huggingface_hub")]:
        monkeypatch.delitem(sys.modules, name)  # it reads these variables when it is imported
    for name in ("TELEMETRY", "XET", "IMPLICIT_TOKEN", "PROGRESS_BARS"):
        monkeypatch.setenv(f"HF_HUB_DISABLE_{name}", "1")
    monkeypatch.setenv("HF_ENDPOINT", web.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert web.url == pytest.importorskip("huggingface_hub.constants").ENDPOINT

    (policy := fit("runs", 16)).save("good.ckpt")
    torch.save(read_checkpoint("good.ckpt") | {"extra": Runs()}, "bad.ckpt")
    files = {name: Path(name).read_bytes() for name in ("good.ckpt", "bad.ckpt")}
    tree = [{"type": "file", "path": name, "size": len(content), "oid": "0"} for name, content in files.items()]
    web.files |= {f"/me/pole/resolve/main/{name}": content for name, content in files.items()}
    web.files |= {
        "/api/models/me/pole": b'{"id": "me/pole"}',
        "/api/models/me/pole/tree/main": json.dumps(tree).encode(),
    }

    assert is_same(rp.load("hf://me/pole/good.ckpt"), policy)
    with pytest.raises(rp.CheckpointError, match=r"hf://me/pole/bad.ckpt holds objects"):
        rp.load("hf://me/pole/bad.ckpt")
    assert not Path("ran").exists()
