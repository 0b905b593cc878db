"""What holds for every format: exact reading, whole or in shards, and a clear error for a damaged file."""

import pickle
import time

import numpy as np
import pytest

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.reading import Recording, assemble, read_episodes
from tests.formats import writers
from tests.formats.samples import summary
from tests.formats.writers import FORMATS, mutated, sample, written

each_format = pytest.mark.parametrize("writer", FORMATS, ids=lambda writer: writer.__name__)
# These carry checksums, so any damage to the numbers is noticed.
CHECKED = (writers.npz, writers.npz_compressed, writers.rllib_zip, writers.csv_gz_without_ids)


def unordered(episodes, *fields):
    return sorted(map(repr, summary(episodes, *fields)))


@each_format
def test_episodes_come_back_in_order(writer):
    read = read_episodes(written(writer, sample()))
    assert read.origin.format == FORMATS[writer]
    assert read.origin.action_units == ("policy" if FORMATS[writer].startswith("rllib") else "environment")
    assert summary(read) == summary(sample())
    assert len({episode.eps_id for episode in read}) == 6


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("seed", range(2))
def test_shards_hold_exactly_the_episodes_of_a_whole_read(writer, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", int(rng.integers(300, 900)))
    episodes = sample(seed, rng.integers(1, 7, 8))
    recording = Recording(written(writer, episodes, rng=rng))
    whole, origin = recording.read(), recording.origin.copy()
    assert unordered(whole) == unordered(episodes)
    shards = pickle.loads(pickle.dumps(recording.shards(700)))
    parts = [episode for shard in shards for episode in assemble(shard.rows(), origin)[""]]
    assert len(shards) > 1
    assert unordered(parts, "eps_id", "start") == unordered(whole, "eps_id", "start")
    assert sorted(origin.notes) == sorted(whole.origin.notes)


@pytest.mark.slow
@each_format
def test_a_damaged_file_gives_a_clear_error_or_sound_episodes(writer):
    folder, rng, refused = written(writer, sample()), np.random.default_rng(0), 0
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for number in range(24):
        path = files[rng.integers(len(files))]
        original, began = path.read_bytes(), time.process_time()
        path.write_bytes(mutated(original, rng))
        try:
            read = read_episodes(folder, skip_bad_rows=number % 3 == 0)
        except DataError as error:
            refused += 1
            assert str(folder) in str(error)  # noqa: PT017 (either outcome is right)
        else:
            # Without a checksum, a changed digit is another number, and a file cut between lines is a shorter one.
            for group in read.groups.values():
                assert np.isfinite(group.columns["obs"]).all()
                assert len(group.columns["obs"]) == len(group.columns["actions"]) == group.steps
            assert writer not in CHECKED or summary(read) == summary(sample())
        assert time.process_time() - began < 5
        path.write_bytes(original)
    assert refused > 2


@pytest.mark.slow
@each_format
@pytest.mark.parametrize("column", ["obs", "rewards"])
def test_a_nan_is_named_or_skipped_and_counted(writer, column):
    episodes = sample()
    episodes[2][column][3] = np.nan
    folder = written(writer, episodes)
    with pytest.raises(DataError, match=rf"data.*, (row|line|episode) \d+.*column '{column}"):
        read_episodes(folder)
    read = read_episodes(folder, skip_bad_rows=True)
    assert [len(episode) for episode in read] == [3, 1, 3, 2, 4, 2, 5]
    assert read[3].rewards.tolist() == episodes[2].rewards[4:].tolist()
    assert read[2].eps_id == read[3].eps_id
    assert not read[2].terminated
    assert any(note.startswith("Skipped") and "data" in note for note in read.origin.notes)


@pytest.mark.parametrize("writer", [writers.rlpolicy, writers.minari_arrow, writers.rllib_episodes])
def test_an_action_outside_the_declared_space_is_named(writer):
    episodes = sample()
    episodes[2].actions[4] = 3
    with pytest.raises(DataError, match=r"\d+ \(step 4\), column 'actions': 3 is outside Discrete\(3\)"):
        read_episodes(written(writer, episodes))


@pytest.mark.slow
@pytest.mark.parametrize("writer", [writers.csv, writers.parquet, writers.npz, writers.rllib_zip])
def test_the_size_is_estimated_from_a_part(writer, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 20_000)
    recording = Recording(written(writer, sample(lengths=[20] * (4 if writer is writers.csv else 40))))
    assert recording.size == pytest.approx(recording.rows().parts[0].nbytes, rel=0.4)


def test_a_parquet_footer_that_contradicts_itself_does_not_abort_the_process():
    (path,) = written(writers.parquet, sample()).iterdir()
    optional, required = b"%\x02\x18\x07rewards", b"%\x00\x18\x07rewards"
    path.write_bytes(path.read_bytes().replace(optional, required))
    with pytest.raises(DataError, match=r"log.parquet, in rows 1 to 8, is cut off or corrupt"):
        read_episodes(path)


def test_a_file_that_changes_after_the_scan_is_noticed():
    folder = written(writers.jsonl, sample())
    shards = Recording(folder).shards(10**6)
    writers.jsonl(sample()[:3], folder)
    with pytest.raises(DataError, match="changed after it was scanned"):
        shards[0].rows()
