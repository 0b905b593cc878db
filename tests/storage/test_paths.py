import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import rlpolicy as rp
from rlpolicy.callbacks.tensorboard import claim_run_number
from rlpolicy.checkpoints.outputs import TABLE, checked_output, set_aside, whole_file
from rlpolicy.errors import StorageError
from rlpolicy.formats.reading import read_episodes
from rlpolicy.storage import as_path, expand_glob, relative_text
from tests.formats.samples import summary
from tests.formats.writers import FORMATS, csv, hdf5, npz, parquet, rlpolicy, sample, written


def put(url, content=b"x"):
    with whole_file(as_path(url)) as temporary:
        temporary.write_bytes(content)


@pytest.mark.parametrize(
    ("url", "beside"),
    [
        ("s3://bucket/runs/a.ckpt", "s3://bucket/runs/b"),
        ("https://host/runs/a.ckpt?x=1/2", "https://host/runs/b?x=1/2"),
        ("simplecache::s3://bucket/a.ckpt", "simplecache::s3://bucket/b"),
        ("zip://in/a.ckpt::s3://bucket/x.zip", "zip://in/b::s3://bucket/x.zip"),
        ("hf://user/repo@v1/a.ckpt", "hf://user/repo@v1/b"),
        ("abfs://a-rather-long-container@account.dfs.core.windows.net/a.ckpt", None),
    ],
)
def test_a_url_keeps_its_text(url, beside):
    path = as_path(url)
    assert (str(path), path.name, path.suffix) == (url, "a.ckpt", ".ckpt")
    assert str(path.with_name("b")) == (beside or url.replace("a.ckpt", "b"))


def test_local_names_stay_local():
    assert as_path("file:///runs/a") == Path("/runs/a")
    assert as_path("runs/a::b") == Path("runs/a::b")
    with pytest.raises(rp.ConfigError, match="s3://bucket/runs has lost a slash"):
        as_path(Path("s3://bucket/runs"))


def test_a_name_cannot_lead_to_another_store():
    folder = as_path("sftp://host/runs")
    assert str((folder / "../../other/x").resolve()) == "sftp://host/other/x"
    with pytest.raises(StorageError, match="cannot hold '::'"):
        folder / "a::memory"


def test_the_way_between_folders_is_relative_only_within_a_bucket():
    here = as_path("s3://bucket/runs/version_1")
    assert relative_text(as_path("s3://bucket/runs/version_0"), here) == "../version_0"
    assert relative_text(as_path("s3://other/version_0"), here) == "s3://other/version_0"
    assert relative_text(Path("/runs/version_0"), here) == "/runs/version_0"


def test_globs_match_as_on_a_disk(root):
    for name in ("a.csv", ".hidden.csv", "x/b.csv", "x/y/c.csv", "x/y/d.txt"):
        put(f"{root}/{name}")
    wanted = {"*.csv": "a", "*/*.csv": "b", "**/*.csv": "abc", "x/?/[cd].*": "cd", "x/b.csv": "b", "z/*": ""}
    for pattern, stems in wanted.items():
        assert "".join(sorted(path.stem for path in expand_glob(as_path(f"{root}/{pattern}")))) == stems


def test_an_output_replaces_only_its_own_kind(root):
    put(f"{root}/notes.csv", b"my notes")
    put(f"{root}/table.csv", b"episode,seed,return,length,capped")
    with pytest.raises(rp.ConfigError, match="is not a table of episodes"):
        checked_output(f"{root}/notes.csv", TABLE)
    table = checked_output(f"{root}/table.csv", TABLE)
    assert (set_aside([table]) / "table.csv").read_bytes().startswith(b"episode")
    assert not table.exists()


def test_runs_that_start_together_get_different_folders(s3):
    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(claim_run_number, [as_path(f"{s3}/runs")] * 6)) == list(range(6))


def test_a_store_with_folders_gives_each_to_one_run(memory, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "mv", lambda *arguments: fsspec.AbstractFileSystem.mv(*arguments))
    as_path(f"{memory}/version_0").mkdir()
    with pytest.raises(FileExistsError):
        as_path(f"{memory}/version_0").mkdir()


def test_a_store_that_writes_in_place_gets_a_temporary_name(memory, monkeypatch):
    def put_half(self, local, remote):
        self.pipe_file(remote, b"ne")
        raise ConnectionResetError

    monkeypatch.setattr(MemoryFileSystem, "mv", lambda *arguments: fsspec.AbstractFileSystem.mv(*arguments))
    put(f"{memory}/a", b"old")
    monkeypatch.setattr(MemoryFileSystem, "put_file", put_half)
    with pytest.raises(StorageError, match=f"Cannot write {memory}/a: ConnectionResetError"):
        put(f"{memory}/a", b"new")
    assert as_path(memory).entries() == {"a": False}
    assert as_path(f"{memory}/a").read_bytes() == b"old"


WRITER = """
import itertools, sys
from rlpolicy.checkpoints.outputs import whole_file
from rlpolicy.storage import as_path
for number in itertools.count():
    with whole_file(as_path(sys.argv[1])) as temporary:
        temporary.write_bytes(bytes([number % 256]) * int(sys.argv[2]))
        print(flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("size", [2**24, 2**27], ids=["one request", "several parts"])
def test_a_kill_during_an_upload_leaves_a_whole_file(s3, size, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with subprocess.Popen([sys.executable, "-c", WRITER, f"{s3}/a", str(size)], stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() + writer.stdout.readline() == b"\n\n"  # the second upload begins
        time.sleep(size / 2**29)
        writer.kill()
    content = as_path(f"{s3}/a").read_bytes()
    assert content.count(content[:1]) == len(content) == size


@pytest.mark.parametrize("writer", FORMATS, ids=lambda writer: writer.__name__)
def test_each_format_is_read_at_a_url(writer, memory):
    fsspec.filesystem("memory").put(str(written(writer, sample())), f"{memory}/data", recursive=True)
    assert summary(read_episodes(f"{memory}/data")) == summary(sample())


@pytest.mark.parametrize("writer", [csv, hdf5, npz, parquet, rlpolicy])
def test_data_is_read_from_s3(writer, s3):
    fsspec.filesystem("s3").put(str(written(writer, sample())), f"{s3}/data", recursive=True)
    assert summary(read_episodes(f"{s3}/da*")) == summary(sample())


def test_a_server_without_ranges_gives_no_wrong_bytes(web):
    web.files["/a.parquet"] = next(written(parquet, sample()).iterdir()).read_bytes()
    with as_path(f"{web.url}/a.parquet").open("rb") as file:
        file.seek(4)
        with pytest.raises(StorageError, match="simplecache::"):
            file.read(4)
    assert summary(read_episodes(f"simplecache::{web.url}/a.parquet")) == summary(sample())
