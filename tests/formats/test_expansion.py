"""A file that expands past the limit is refused, whatever compresses it."""

import bz2
import gzip
import lzma
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.episodes import Episode, Episodes
from rlpolicy.formats.reading import Recording, read_episodes
from rlpolicy.formats.recording import RecordingWriter

TEXT = b"obs,action,reward\n" + b"1,0,1\n" * 400_000
ARRAYS = {"obs": np.zeros((40, 25_000)), "actions": np.zeros(40), "rewards": np.ones(40)}


def table():
    return pa.table(ARRAYS | {"obs": pa.FixedSizeListArray.from_arrays(ARRAYS["obs"].ravel(), 25_000)})


def zipped(name, data):
    with zipfile.ZipFile("log", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)


def npz():
    with zipfile.ZipFile("log", "w", zipfile.ZIP_LZMA) as archive:
        for name, array in ARRAYS.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)


def hdf5():
    with h5py.File("log", "w") as file:
        for name, array in ARRAYS.items():
            file.create_dataset(f"demo_0/{name}", array.shape, "f8", fillvalue=1)


WRITERS = {
    "gzip": lambda: Path("log").write_bytes(gzip.compress(TEXT)),
    "bzip2": lambda: Path("log").write_bytes(bz2.compress(TEXT[:18] + b"\n" * 2_000_000)),
    "xz": lambda: Path("log").write_bytes(lzma.compress(b"[" + b'{"obs": 1, "action": 0},' * 100_000, preset=1)),
    "zip": lambda: zipped("log.csv", TEXT),
    "gzip_in_zip": lambda: zipped("log", gzip.compress(TEXT)),
    "npz": npz,
    "hdf5": hdf5,
    "parquet": lambda: pq.write_table(table(), "log", compression="zstd"),
    "plain_parquet": lambda: pq.write_table(table(), "log", compression="zstd", use_dictionary=False),
    "arrow": lambda: pyarrow.feather.write_feather(table(), "log", compression="zstd"),
}


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(blocks, "FREE_EXPANSION_BYTES", 1 << 20)


@pytest.mark.parametrize("container", WRITERS)
def test_a_file_that_expands_too_far_is_refused(container):
    WRITERS[container]()
    with pytest.raises(DataError, match=r"expands past the limit of (250|1,000) times"):
        read_episodes("log", skip_bad_rows=True)


@pytest.mark.parametrize("container", ["parquet", "arrow", "npz"])
def test_the_variable_that_the_message_names_lets_it_be_read(container, monkeypatch):
    WRITERS[container]()
    with pytest.raises(DataError, match="RLPOLICY_ALLOW_EXPANSION=1"):
        read_episodes("log")
    monkeypatch.setenv("RLPOLICY_ALLOW_EXPANSION", "1")
    assert read_episodes("log", {"dones": True}).steps == 40


@pytest.mark.parametrize("container", ["plain_parquet", "arrow"])
def test_declared_sizes_are_refused_before_anything_is_decompressed(container):
    WRITERS[container]()
    with pytest.raises(DataError, match="expands past"):
        Recording("log")


def test_real_data_and_our_own_recordings_are_read():
    generator = np.random.default_rng(0)
    Path("log").write_bytes(
        gzip.compress(TEXT[:18] + b"".join(b"%d,0,1\n" % n for n in generator.integers(4, size=200_000)), 1)
    )
    assert read_episodes("log").steps == 200_000
    with RecordingWriter("own") as writer:
        writer.write(Episodes.from_list([Episode(ARRAYS)]))
    assert read_episodes("own").steps == 40
