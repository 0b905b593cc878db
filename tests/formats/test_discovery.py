"""Paths, folders with other files in them, and partitions."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

from rlpolicy.errors import DataError
from rlpolicy.formats.reading import Recording, read_episodes
from tests.formats.layouts import LAST, T, ends, frame, read, steps
from tests.formats.logs import ANSWER, CLEAN, FRAME, JSON, values


def test_unicode_text_from_a_spreadsheet_is_found_in_a_folder():
    Path("log.txt").write_bytes(CLEAN.replace(",", "\t").encode("utf-16"))
    assert values(read_episodes(".")) == ANSWER


def test_paths_are_files_folders_globs_or_lists():
    Path("logs/[x]").mkdir(parents=True)
    with pytest.raises(DataError, match="logs holds no data files: it is empty"):
        read_episodes("logs")
    with pytest.raises(DataError, match="no file or folder 'lgos'"):
        read_episodes("lgos")
    for number in (10, 2):
        Path(f"logs/[x]/{number}.csv").write_text(f"obs,action,reward\n0,0,{number}\n")
    for name, text in (("README.md", "Logs"), ("params.json", '{"lr": 1}'), ("._2.csv", "\0"), ("3.csv", "")):
        Path("logs", name).write_text(text)
    for path in ("logs", Path("logs/[x]"), "logs/**/[21]*.csv", ["logs/[x]/2.csv", "logs"]):
        assert read_episodes(path).groups[""].returns.tolist() == [2, 10]
    assert "without steps: logs/3.csv, logs/params.json, logs/README.md." in read_episodes("logs").origin.notes[0]


def test_a_folder_may_hold_a_runs_other_files_and_steps_under_any_name():
    Path("logs").mkdir()
    texts = {
        "1.csv": CLEAN,
        "2.txt": CLEAN,
        "3.jsonl.1": JSON,
        "1.csv.bak": CLEAN,
        "README": "Our logs",
        "e.json": "{}",
    }
    texts |= {"truth.json": '{"steps": 9, "episodes": 6}', "returns.csv": "episode,reward\n1,2\n", "last.ckpt": "PK"}
    for name, text in texts.items():
        Path("logs", name).write_text(text)
    np.savez("logs/evaluations.npz", results=np.ones(3))
    with zipfile.ZipFile("logs/model.zip", "w") as archive:
        archive.writestr("policy.pth", "weights")
    for path in ("logs", "logs/*"):
        found = read_episodes(path)
        assert (found.steps, len(found)) == (9, 6)
        assert "logs/returns.csv, logs/truth.json and 3 more" in found.origin.notes[0]
    with pytest.raises(DataError, match="no column for obs"):
        read_episodes("logs/evaluations.npz")
    for damaged in ("a,[0.5],1,2\n", "garbage\n", CLEAN.replace("action", "choice")):
        Path("logs/4.csv").write_text(damaged)
        with pytest.raises(DataError, match=r"4\.csv has no column"):
            read_episodes("logs")


def test_partitioned_parquet_has_its_ids_in_the_folders_names():
    FRAME.assign(t=[0, 1, 0]).iloc[::-1].to_parquet("step=7", partition_cols=["episode"])
    recording = Recording("step=7")
    assert [(e.eps_id, e.rewards.tolist()) for e in recording.read()] == [("1", [1234.5, -1]), ("2", [0.25])]
    assert [len(shard.rows()) for shard in recording.shards(1)] == [2, 1]


@pytest.mark.parametrize("columns", [["agent_id"], ["terminated", "agent_id"], ["action", "episode"], ["t"]])
def test_partitions_are_columns(columns):
    rows = np.arange(12)
    table = frame(episode=rows // 6, t=rows % 6 // 2, agent_id=["a b", "c"] * 6, obs=rows, reward=rows)
    table = table.assign(action=rows % 3, terminated=rows % 6 > 3)
    table.to_parquet("flat.parquet")
    table.to_parquet("done=7/logs", partition_cols=columns)
    flat, split = (
        sorted((e.eps_id, e.agent_id, e.terminated, e.rewards.tolist(), e.actions.tolist()) for e in read(path))
        for path in ("flat.parquet", "done=7/logs")
    )
    assert split == flat


def test_partitions_that_lose_the_order_of_steps_are_refused_and_those_of_text_files_are_read():
    table = frame(**steps(), episode=np.cumsum(T == 0), done=LAST)
    table.to_parquet("split", partition_cols=["actions"])
    with pytest.raises(DataError, match="partitioned by 'actions', so the order of its steps is lost"):
        read("split")
    for agent in "ab":
        Path(f"logs/agent_id={agent}/step=100").mkdir(parents=True)
        table.to_csv(f"logs/agent_id={agent}/step=100/part.csv")
    assert {name: ends(group) for name, group in read("logs").groups.items()} == dict.fromkeys("ab", "4T 2T 6T 3T")


def test_a_folder_named_after_a_setting_is_no_end_flag():
    Path("logs/timeout=30").mkdir(parents=True)
    Path("logs/timeout=30/log.csv").write_text("obs,action,reward,terminated\n1,0,1,0\n2,0,1,1\n")
    assert ends(read("logs")) == "2T"
