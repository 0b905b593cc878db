"""Many small files are converted together, and give what they would one by one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from rlpolicy.errors import DataError
from rlpolicy.formats import conversion, progress, reading
from rlpolicy.formats.reading import read_episodes
from tests.formats.layouts import LAST, T, frame, read, steps

WRITERS = {
    "csv": lambda columns, path: frame(**columns).to_csv(path, index=False),
    "jsonl": lambda columns, path: frame(**columns).to_json(path, orient="records", lines=True),
    "parquet": lambda columns, path: frame(**columns).to_parquet(path),
    "npz": lambda columns, path: np.savez(path, **columns, infos=np.array([{}] * len(columns["obs"]))),
}


def described(found):
    facts = [(e.eps_id, e.start, e.terminated, e.truncated, e.obs.tolist(), e.final_obs is None) for e in found]
    return facts, sorted(found.origin.notes)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("seed", range(5))
def test_joined_files_give_the_episodes_and_notes_of_separate_ones(kind, seed, monkeypatch):
    generator = np.random.default_rng(seed)
    optional = ("episode", "t", "terminated", "is_first", "next_obs")
    names = [name for name in optional if generator.random() < 0.5]
    Path("logs").mkdir()
    for run in range(2):
        columns = steps(seed=run)
        marks = np.cumsum(T == 0), T, LAST & (T < 4), T == 0, np.roll(columns["obs"], -1, 0)
        columns |= {name: mark for name, mark in zip(optional, marks, strict=True) if name in names}
        for part, rows in enumerate(np.split(np.arange(15), np.unique(generator.integers(1, 15, 2)))):
            WRITERS[kind]({name: column[rows] for name, column in columns.items()}, f"logs/{run}-{part}.{kind}")
    shutil.copy(f"logs/0-0.{kind}", f"logs/2.{kind}")
    joined = described(read("logs"))
    monkeypatch.setattr(reading, "with_small_files_joined", list)
    assert joined == described(read_episodes("logs"))


@pytest.mark.parametrize("kind", WRITERS)
def test_files_are_converted_at_once_and_an_error_names_its_own(kind, monkeypatch):
    Path("logs").mkdir()
    for number in range(5):
        WRITERS[kind](steps(seed=number) | {"done": LAST}, f"logs/{number}.{kind}")
    calls, convert = [], conversion.BlockConverter.convert_ids
    monkeypatch.setattr(conversion.BlockConverter, "convert_ids", lambda self: calls.append(len(self)) or convert(self))
    assert (len(read_episodes("logs")), calls) == (20, [75])
    WRITERS[kind](steps() | {"done": LAST * 1 + 7 * (T == 4)}, f"logs/3.{kind}")
    with pytest.raises(DataError, match=rf"logs/3.{kind}, (line|row) {12 if kind == 'csv' else 11}, column 'done'"):
        read_episodes("logs")


def test_a_row_without_an_id_does_not_cut_the_episode_of_the_file_before():
    Path("1.csv").write_text("episode,obs,action,reward\na,1,0,1\na,2,0,1")
    Path("2.csv").write_text("episode,obs,action,reward\n,3,0,1\nb,4,0,1\n")
    found = read(".", skip_bad_rows=True, dones="terminated")
    assert [(e.eps_id, e.start, e.terminated) for e in found] == [("a", 0, True), ("b", 1, True)]


def test_only_a_long_read_shows_progress(monkeypatch, capsys):
    WRITERS["csv"](steps(), "log.csv")
    read_episodes("log.csv")
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    read_episodes("log.csv")
    out, err = capsys.readouterr()
    assert not out
    assert "Reading: 100%" in err


def test_a_key_of_one_json_file_does_not_change_what_anothers_flag_means():
    Path("logs").mkdir()
    for name in ("done", "terminated"):
        Path(f"logs/{name}.jsonl").write_text(f'{{"obs": 1, "action": 0}}\n{{"obs": 2, "action": 0, "{name}": true}}\n')
    assert [episode.terminated for episode in read("logs")] == [True, True]
