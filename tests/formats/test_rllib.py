"""RLlib's compressed cells, sample batches and extension types."""

import os
import pickle
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlpolicy.errors import DataError
from rlpolicy.formats import pickles
from rlpolicy.formats.pickles import SafeUnpickler
from rlpolicy.formats.reading import read_episodes
from tests.formats.writers import json_lines, mutated, pack

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
VALUES = [
    CUBE,
    CUBE.T,
    CUBE.transpose(1, 0, 2),
    CUBE[:, ::2].astype(">i4"),
    {"a": (CUBE, np.int64(3), 2.5), "b": [True, None, "text"]},
]


def batches(*changes, **options):
    steps = {"type": "SampleBatch", "obs": [[1, 2], [3, 4]], "actions": [0, 1], "rewards": [1, 2], "dones": [0, 1]}
    Path("output.json").write_text(json_lines(steps | change for change in changes))
    return read_episodes("output.json", **options)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_unpickle_as_numpy_would(protocol):
    unpickler = SafeUnpickler()
    for value in [*VALUES, CUBE + 1, CUBE.astype(np.int32), CUBE.reshape(4, 3, 2)]:
        np.testing.assert_equal(unpickler.load(pickle.dumps(value, protocol)), value)


def test_older_names_are_accepted():
    raw = pickle.dumps(CUBE, 5)
    module, name = b"\x8c\x13numpy._core.numeric", b"\x8c\x0b_frombuffer"
    for old, called in (
        ("numpy.core.numeric", "_frombuffer"),
        ("ray.cloudpickle.cloudpickle_fast", "_numpy_frombuffer"),
    ):
        renamed = raw.replace(module, bytes([0x8C, len(old)]) + old.encode())
        renamed = renamed.replace(name, bytes([0x8C, len(called)]) + called.encode())
        np.testing.assert_equal(SafeUnpickler().load(renamed), CUBE)


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (pack(Calls(os.mkdir, ("ran",))), r"names '\w+.mkdir', which is not allowed"),
        (pack(b"cos\nmkdir\n(S'ran'\ntR."), "names 'os.mkdir'"),
        (pack(Calls(np.ndarray, ((1,), "O", b"\x01" * 8))), "calls numpy.ndarray"),
        (pack(np.zeros(2, [("a", "O")])), "neither numbers nor text"),
        (pack(doubled(25)), "past the limits of 32 levels"),
        (pack(doubled(40)), "past the limits of 32 levels"),
        (pack(np.zeros(1 << 18)), "past the limit of 1 MB"),
        (pack(b"\0\0\0\0\1\0\0\0arrow"), "pyarrow.serialize before February 2020"),
        (pack(CUBE)[:-12], "cut off|corrupt"),
    ],
    ids=range(9),
)
def test_a_bad_cell_is_refused_unrun_with_its_place(cell, message, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_CELL_BYTES", 1 << 20)
    monkeypatch.setattr(pickles, "MAX_VALUES", 1000)
    with pytest.raises(DataError, match=f"output.json, line 2, column 'obs': .*({message})"):
        batches({}, {"obs": cell})
    assert not Path("ran").exists()
    assert batches({}, {"obs": cell}, skip_bad_rows=True).steps == 2


@pytest.mark.parametrize("column", ["actions", "rewards", "new_obs", "eps_id", "t", "vf_preds"])
def test_a_foreign_pickle_is_refused_in_any_column(column):
    with pytest.raises(DataError, match=r"line 1.*names 'builtins.print', which is not allowed"):
        batches({column: pack(Calls(print, ("ran",)))})


def test_damaged_pickles_give_a_value_or_a_cause():
    rng, began, refused = np.random.default_rng(0), time.process_time(), 0
    for number in range(2000):
        try:
            SafeUnpickler().load(mutated(pickle.dumps(VALUES[number % 5], 4 + number % 2), rng))
        except ValueError:
            refused += 1
    assert refused > 1000
    assert time.process_time() - began < 5


def test_any_column_may_be_compressed_once_or_twice():
    twice = pack(np.array([pack(np.array([1, 2])), pack(np.array([3, 4]))]))
    (episode,) = batches({"obs": twice, "rewards": pack(np.array([1.0, 2])), "eps_id": pack(np.full(2, 2**60 + 1))})
    assert (episode.obs.tolist(), episode.rewards.tolist(), episode.eps_id) == (
        [[1, 2], [3, 4]],
        [1, 2],
        str(2**60 + 1),
    )


def test_dicts_and_tuples_hold_a_list_for_each_part():
    for obs in (
        {"a": [[[1], [2]], [3, 4], [5, 6]]},
        pack({"a": (np.array([[1], [2]]), np.array([3, 4]), np.array([5, 6]))}),
    ):
        assert [part.tolist() for part in batches({"obs": obs})[0].obs["a"]] == [[[1], [2]], [3, 4], [5, 6]]


def test_states_of_sequences_are_left_and_those_of_steps_carried():
    assert "state_in_0" not in batches({"seq_lens": [1, 1], "state_in_0": [[0], [0]]})[0].columns
    assert batches({"state_in_0": [[7], [8]]})[0].state_in_0.tolist() == [[7], [8]]


def test_a_column_of_another_length_or_none_is_named():
    with pytest.raises(DataError, match="line 2, column 'actions': it has 3 entries, but the batch has 2 steps"):
        batches({}, {"actions": [0, 1, 0]})
    assert "line 2, has no column for rewards" in batches({}, {"rewards": None}).origin.no_rewards


def test_a_trajectory_is_a_policy_an_episode_and_an_agent_index():
    def line(start):
        good = {
            "obs": [0, 0],
            "actions": [0, 0],
            "rewards": [start, start + 10],
            "eps_id": [5, 5],
            "agent_index": [1, 2],
        }
        bad = {"obs": [[0, 0]], "actions": [1], "rewards": [-start], "eps_id": [5], "agent_index": [0]}
        return {"type": "MultiAgentBatch", "count": 1, "policy_batches": {"good": good, "bad": bad}}

    Path("output.json").write_text(json_lines([line(1), line(2)]))
    found = [(e.module_id, e.agent_id, e.rewards.tolist()) for e in read_episodes("output.json")]
    assert found == [("good", "1", [1, 2]), ("good", "2", [11, 12]), ("bad", "0", [-1, -2])]


@pytest.mark.parametrize(
    ("kind", "parameters", "cell"),
    [
        ("arrow_tensor", b"[3, 4]", lambda value: value.ravel()),
        ("arrow_tensor_v2", pickle.dumps((3, 4)), lambda value: value.ravel()),
        ("arrow_variable_shaped_tensor", b"2", lambda value: {"data": value.ravel(), "shape": [3, 4]}),
        ("arrow_pickled_object", b"", pickle.dumps),
    ],
)
def test_rays_extension_types(kind, parameters, cell):
    table = pa.table({"obs": [cell(value) for value in CUBE], "actions": [0, 1], "rewards": [0, 1]})
    metadata = {"ARROW:extension:name": f"ray.data.{kind}", "ARROW:extension:metadata": parameters}
    schema = table.schema.set(0, table.field(0).with_metadata(metadata))
    pq.write_table(pa.Table.from_arrays(table.columns, schema=schema), "rows.parquet")
    read = read_episodes("rows.parquet")
    assert (read[0].obs.tolist(), read.origin.format) == (CUBE.tolist(), "rllib-rows")
