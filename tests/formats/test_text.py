"""CSV and JSON logs, as people really save them."""

import bz2
import csv
import gzip
import json
import lzma
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.reading import read_episodes
from tests.formats.logs import ANSWER, CLEAN, EUROPEAN, FRAME, HEADER, JSON, LINES, RECORDS, read, values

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
    "quick bzip2": bz2.compress(CLEAN.encode(), 1),
    "json": JSON,
    "json from windows": ("\n" + JSON).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "json with quoted numbers": JSON.replace("0.25", '"0.25"').replace("false", "0").replace('e": 2', 'e": "b"'),
    "json list": json.dumps(RECORDS, indent=2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("block_bytes", [2, 10**6])
def test_a_file_as_people_save_it_reads_as_the_clean_one(name, block_bytes, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    assert values(read(SAVED[name])) == ANSWER


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("GZ", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compression_is_found_from_the_bytes_whatever_the_name_says(suffix, module):
    compressed = module.compress(CLEAN.encode("utf-16"))
    Path(f"log.csv.{suffix}").write_bytes(compressed)
    Path(f"empty.{suffix}").touch()
    assert values(read_episodes(".")) == ANSWER
    assert values(read(compressed)) == ANSWER
    Path(f"log.csv.{suffix}").write_text(CLEAN)  # as a browser leaves a download that it has unpacked
    assert values(read_episodes(f"log.csv.{suffix}")) == ANSWER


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
        (CLEAN.replace("action", "choice"), r"no column for actions. Its columns are 'episode', .*'choice'"),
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


def test_a_long_cell_is_read_without_changing_the_limit_of_the_csv_module():
    limit = csv.field_size_limit()
    [episode] = read(f"obs,action,reward,done,note\n# a comment\n7,0,1,1,{'x' * 2 * limit}\n")
    assert episode.obs.tolist() == [7]
    assert csv.field_size_limit() == limit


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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "dates",
    [
        ("2/1/2024", "13/01/2024"),
        ("1/2/24 9:30 PM", "1/13/24 9:05 AM"),
        ("02.01.2024 10:00:01", "13.01.2024 09:00:00"),
        ("2024/01/02", "2024/01/13"),
        ("2 Jan 2024", "1-Feb-2024"),
    ],
)
def test_dates_as_spreadsheets_save_them_order_the_steps(dates):
    found = read(f"episode,t,obs,action,reward\n1,{dates[1]},0,0,2\n1,{dates[0]},0,0,1\n")
    assert found[0].rewards.tolist() == [1, 2]


@pytest.mark.parametrize("dates", [("2/1/2024", "1/2/2024"), ("24/01/31", "24/02/01")])
def test_dates_whose_parts_may_be_in_another_order_are_refused(dates):
    with pytest.raises(DataError, match="column 't': its dates could begin with the day, the month or the year"):
        read(f"episode,t,obs,action,reward\n1,{dates[0]},0,0,2\n1,{dates[1]},0,0,1\n")


@pytest.mark.parametrize("rewards", [("987", "1.234"), ("1.500 €", "1.234 €"), ("12,50 €", "1.234")])
def test_a_point_that_may_separate_thousands_is_refused(rewards):
    with pytest.raises(DataError, match="could be a fraction or a number of thousands"):
        read(f"obs;action;reward\n1;0;{rewards[0]}\n2;0;{rewards[1]}\n")
    assert read("obs;action;reward\n1;0;1.500\n2;0;1.234\n")[0].rewards.tolist() == [1.5, 1.234]


def test_cells_that_are_formatted_as_money_or_percentages():
    found = read('obs,action,reward,propensity\n1,0,"$1,234.50",25%\n1,0,($2.00),12.5%\n1,0,-$3,1\n1,0,4.5-,100%\n')
    assert (found[0].rewards.tolist(), found[0].action_prob.tolist()) == ([1234.5, -2, -3, -4.5], [0.25, 0.125, 1, 1])
    assert read("obs;action;reward\n1;0;1.234,50 €\n1;0;0,5 €\n")[0].rewards.tolist() == [1234.5, 0.5]
    with pytest.raises(DataError, match="could be a fraction"):
        read("obs;action;reward\n0,5;0;1.234 €\n")


def test_no_sign_or_currency_hides_a_doubt():
    assert read('obs,action,reward\n0.5,0,"($1,234)"\n1,0,"($2,000)"\n')[0].rewards.tolist() == [-1234, -2000]
    for cell in ("1,234-", "\u22121,234", "($1,234)"):
        with pytest.raises(DataError, match="could be a fraction"):
            read(f'obs,action,reward\n1,0,"{cell}"\n')
    with pytest.raises(DataError, match="line 3, column 'reward': '¥500' is not an amount in the currency"):
        read("obs,action,reward\n1,0,$5\n1,0,¥500\n")


def test_a_json_document_may_have_comment_lines():
    assert values(read(f"// exported\n```json\n{json.dumps(RECORDS, indent=1)}\n```\n")) == ANSWER


def test_an_id_is_the_same_however_its_accent_is_encoded():
    assert [e.eps_id for e in read("episode,obs,action,reward\nZo\xeb,0,0,1\nZoe\u0308,0,0,1\n")] == ["Zo\xeb"]
