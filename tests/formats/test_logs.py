"""People's own logs, as they really save them."""

import bz2
import gzip
import json
import lzma
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from rlpolicy.errors import ConfigError, DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.reading import Recording, read_episodes

CLEAN = "episode,obs_0,obs_1,action,reward,done\n1,0.5,-2,1,1234.5,False\n1,1.25,3,0,-1,True\n2,4,5,1,0.25,True\n"
ANSWER = [([[0.5, -2], [1.25, 3]], [1, 0], [1234.5, -1], True), ([[4, 5]], [1], [0.25], True)]
HEADER, *LINES = CLEAN.splitlines(keepends=True)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
RECORDS = [
    {"episode": 1, "obs": [0.5, -2], "action": 1, "reward": 1234.5, "done": False},
    {"episode": 1, "obs": [1.25, 3], "action": 0, "reward": -1, "done": True},
    {"episode": 2, "obs": [4, 5], "action": 1, "reward": 0.25, "done": True},
]
JSON = "".join(json.dumps(record) + "\n" for record in RECORDS)
FRAME = pd.DataFrame(RECORDS)


def read(content, schema=None, **options):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_episodes("log", schema, **options)


def values(episodes):
    return [(e.obs.tolist(), e.actions.tolist(), e.rewards.tolist(), e.terminated) for e in episodes]


SAVED = {
    "clean": CLEAN,
    "excel": ("sep=;\n" + EUROPEAN).replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "windows-1252": ("Café, März\n" + CLEAN.replace("\n1,", "\né,").replace("\n2,", "\nè,")).encode("cp1252"),
    "title and empty rows": "Reward report,,,,,\n\n" + HEADER + ",,,,,\n" + "\n".join(LINES) + "  \n",
    "joined files": HEADER + LINES[0] + "\ufeff" + HEADER + "".join(LINES[1:]),
    "interleaved": HEADER + LINES[0] + LINES[2] + LINES[1],
    "spaces": CLEAN.replace(",", " , "),
    "trailing commas": CLEAN.replace("\n", ",\n").replace("done,", "done"),
    "other names": CLEAN.replace(HEADER, "Episode ID,State[0],State[1],ACTION,Reward,Terminated\n"),
    "other flags": CLEAN.replace("False", "").replace("True", "TRUE"),
    "float flags": CLEAN.replace("False", "0.0").replace("True", "1.0"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("-1,", "(1),").replace("-2", "\u22122"),
    "european thousands": EUROPEAN.replace("1234", "1.234"),
    "index and lists": FRAME.to_csv(),
    "printed arrays": FRAME.assign(obs=FRAME.obs.map(lambda obs: str(np.array(obs)).replace("5 ", "5\n "))).to_csv(),
    "numpy scalars": CLEAN.replace("False", "np.False_")
    .replace("True", "np.True_")
    .replace("0.25", "np.float32(0.25)"),
    "tensors": FRAME.assign(obs=FRAME.obs.map("tensor({}, device='cuda:0', dtype=torch.float64)".format)).to_csv(),
    "title of names": "Logged: episode, state, action, reward\n" + CLEAN,
    "utf-32": CLEAN.encode("utf-32"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "json": JSON,
    "json from windows": ("\n" + JSON).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "json with quoted numbers": JSON.replace("0.25", '"0.25"').replace("false", "0").replace('e": 2', 'e": "b"'),
    "json list": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("block_bytes", [2, 10**6])
def test_a_file_as_people_save_it_reads_as_the_clean_one(name, block_bytes, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    assert values(read(SAVED[name])) == ANSWER


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_the_name_tells_how_text_is_compressed(suffix, module):
    compressed = module.compress(CLEAN.encode("utf-16"))
    Path(f"log.csv.{suffix}").write_bytes(compressed)
    Path(f"empty.{suffix}").touch()
    assert values(read_episodes(".")) == ANSWER
    with pytest.raises(DataError, match=r"If it is compressed, end its name with \.gz"):
        read(compressed)


def test_unicode_text_from_a_spreadsheet_is_found_in_a_folder():
    Path("log.txt").write_bytes(SAVED["unicode text"])
    assert values(read_episodes(".")) == ANSWER


BROKEN = [
    (CLEAN.replace("1.25", ""), r"log, line 3, column 'obs_0': it is empty"),
    ("Title\n\n" + CLEAN.replace("0.25", "#DIV/0!"), r"line 6, column 'reward': '#DIV/0!' is not a number"),
    (CLEAN.replace("3,0,", "3,"), r"line 3: it has 5 cells, but the header has 6"),
    (CLEAN[:-13], r"line 4: it has 3 cells.*column 'action'"),
    (CLEAN.replace("False", "2"), r"line 2, column 'done': 2 is neither true nor false"),
    (CLEAN + "Total,5.75,6,2,1233.75,\n", r"line 5: it is a row of totals"),
    (EUROPEAN.replace(";3;", ";3.000;"), r"line 3, column 'obs_1': '3.000' could be a fraction or"),
    (CLEAN.replace("\n2,", "\n6.56E+17,"), r"line 4, column 'episode': the id 6.56E\+17 was rounded"),
    (CLEAN.replace("\n2,", "\n1E+17,"), r"line 4, column 'episode': the id 1E\+17 was rounded"),
    (CLEAN.replace("\n2,", "\n9007199254740992.0,"), r"line 4, column 'episode': the id .* was rounded"),
    (CLEAN.replace("\n2,4,", "\n#2,"), r"line 4: it has 5 cells"),
    (FRAME.to_csv().replace("[4, 5]", "[4, 5, 6]"), r"line 4, column 'obs': it has the shape \[3\].* have \[2\]"),
    (JSON.replace("[1.25, 3]", "[1.25]"), r"line 2, column 'obs': it has the shape \[1\]"),
    (JSON.replace('"reward": -1, ', ""), r"line 2, column 'reward': it is empty"),
    (JSON[:-20], r"line 3: it is cut off"),
    (JSON.replace("[4, 5]", "[" * 10**5 + "]" * 10**5), r"line 3: it is nested past the limit of 32 levels"),
]


@pytest.mark.parametrize(("content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_row_is_named_or_skipped_and_counted(content, message):
    with pytest.raises(DataError, match=message + ".*skip_bad_rows"):
        read(content)
    found = read(content, skip_bad_rows=True)
    assert found.steps == (3 if "Total" in content else 2)
    assert any(note.startswith("Skipped 1 bad row,") for note in found.origin.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "log is empty"),
        (HEADER, "log holds no steps"),
        ("".join(LINES), "has no header"),
        (CLEAN.replace("obs_1", "obs_2"), "'obs_2' where number 1 should come"),
        (CLEAN.replace("obs_1", "reward"), "two columns called 'reward'"),
        (CLEAN.replace("\n1,0.5", '\n"1,0.5'), "line 2: a quote opens here"),
        (CLEAN.replace("reward", "profit"), r"no column for rewards. Its columns are 'episode', .*'profit'"),
        (CLEAN.replace("obs_0,obs_1", "price,stock"), r'such as \{"obs": \["price", "stock"\]\}'),
        (LINES[0] + CLEAN, "line 1, looks like a step, but the header comes after it"),
        ("obs,action,reward,step\n2,0,1,2\n1,0,1,1\n0,0,1,0\n", "run backwards in time"),
        (bytes(200), "is not text"),
        (b"\x80\x05N.", "is a pickle"),
    ],
    ids=range(12),
)
def test_an_unusable_file_says_why(content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_CELL_BYTES", 1 << 20)
    with pytest.raises(DataError, match="line 4, is past the limit of 1 MB"):
        read(JSON + "1" * (2 << 20))


def test_numbered_columns_are_in_numeric_order():
    names = sorted(f"obs_{index}" for index in range(12))
    found = read(
        f"{','.join(names)},action,reward,action_mask_0,action_mask_1\n{','.join(n[4:] for n in names)},0,0,1,0"
    )
    assert found[0].obs.tolist() == [list(range(12))]
    assert found[0].invalid_action_mask.tolist() == [[True, False]]


SHOP = "shop,day,Price,stock,next_price,next_stock,choice,profit,note\na,1,2.5,9,3,8,buy,1,x\na,2,3,8,4,7,hold,2,y\n"
SCHEMA = {"obs": ["price", "stock"], "action": "choice", "rewards": "profit", "eps_id": "shop", "t": "day"}


def test_a_schema_makes_vectors_dicts_and_categories():
    with pytest.raises(DataError, match=r'line 2, column .choice.*\{"categories": \{"choice": \["buy", "hold"\]\}\}'):
        read(SHOP, SCHEMA)
    schema = SCHEMA | {"categories": {"choice": ["sell", "hold", "buy"]}}
    (episode,) = read(SHOP, schema)
    assert (episode.obs.tolist(), episode.final_obs.tolist()) == ([[2.5, 9], [3, 8]], [4, 7])
    assert (episode.actions.tolist(), set(episode.columns)) == ([2, 1], {"obs", "actions", "rewards"})
    episode, *_ = read(SHOP, schema | {"obs": {"p": "price", "s": ["stock"]}, "eps_id": ["shop", "note"]})
    assert (episode.obs["p"].tolist(), episode.obs["s"].tolist(), episode.eps_id) == ([2.5], [[9]], "a/x")
    with pytest.raises(DataError, match="line 3, column 'choice': 'hold' is not among its categories"):
        read(SHOP, SCHEMA | {"categories": {"choice": ["buy"]}})


def test_a_wrong_schema_offers_the_fix():
    with pytest.raises(
        DataError, match=r"no column 'proft', which the schema gives for rewards. Did you mean 'profit'"
    ):
        read(SHOP, SCHEMA | {"rewards": "proft"})
    with pytest.raises(ConfigError, match="Our name comes first"):
        read(SHOP, {"profit": "rewards"})


def test_json_keeps_huge_ids_nested_keys_and_other_numbers():
    step = {"state": {"x": [1, 2], "on": True}, "action": 0, "info": {"gain": 2.5, "why": "text"}}
    lines = [step | {"episode": 2**64 + number} | extra for number, extra in enumerate(({"value": 1.5}, {}))]
    found = read("\n".join(map(json.dumps, lines)), {"rewards": "info.gain"})
    assert [e.eps_id for e in found] == [str(2**64), str(2**64 + 1)]
    assert (found[0].obs["x"].tolist(), found[0].obs["on"].tolist(), found[0].rewards[0]) == ([[1, 2]], [True], 2.5)
    np.testing.assert_equal(found.groups[""].columns["value"], [1.5, np.nan])


def test_keys_that_differ_in_every_line_take_no_quadratic_time():
    lines = ({"obs": 1, "action": 0, "reward": 1, f"key{number}": 1, "extra": {number: 1}} for number in range(3000))
    began = time.process_time()
    assert read("\n".join(map(json.dumps, lines))).steps == 3000
    assert time.process_time() - began < 5


def test_arrays_of_objects_or_of_another_length_are_refused():
    arrays = {"observations": np.arange(6.0).reshape(2, 3).T, "actions": np.zeros(3), "rewards": np.ones((3, 1))}
    np.savez("log.npz", **arrays, infos=np.array([{}] * 3))
    assert read_episodes("log.npz")[0].obs.tolist() == [[0, 3], [1, 4], [2, 5]]
    for obs, message in ((np.array([{}] * 3), "pickled objects, which is not loaded"), (np.ones(4), "has 4 rows")):
        np.savez("log.npz", **arrays | {"observations": obs})
        with pytest.raises(DataError, match=message):
            read_episodes("log.npz")


@pytest.mark.parametrize("message", ["is a link", "far more than the file holds"])
def test_hdf5_may_not_reach_into_other_files_or_claim_terabytes(message):
    with h5py.File("log.h5", "w") as file:
        file.update(actions=[0], rewards=[0])
        if "link" in message:
            file["observations"] = h5py.ExternalLink("other.h5", "/secret")
        else:
            file.create_dataset("observations", (1, 10**12), "f4", chunks=(1, 10))
    with pytest.raises(DataError, match=message):
        read_episodes("log.h5")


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


def test_inspect_needs_no_torch_and_names_a_missing_extra():
    Path("log.csv").write_text(CLEAN)
    program = (
        "import sys; sys.modules.update(torch=None, lightning=None, pyarrow=None)\n"
        "from rlpolicy.cli.main import main\n"
        "assert main(['inspect', 'log.csv']) == 1\n"
        "del sys.modules['pyarrow']\n"
        "assert main(['inspect', 'log.csv']) == 0"
    )
    program = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); {program}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pip install 'rlpolicy[offline]'" in done.stderr
