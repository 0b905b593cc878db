"""Arrow's extension types: their metadata is read, and their code is never run."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rlpolicy.formats.reading import Recording, read_episodes
from tests.formats import writers
from tests.formats.samples import summary

CUBES = np.arange(48.0).reshape(2, 2, 3, 4)
each_container = pytest.mark.parametrize("container", ["parquet", "arrow"])


def save(table, path):
    if str(path).endswith("parquet"):
        pq.write_table(table, path)
    else:
        with pa.ipc.new_file(path, table.schema) as file:
            file.write_table(table)
    return path


def steps(obs):
    return pa.table({"obs": obs, "actions": [0] * len(obs), "rewards": [1] * len(obs)})


def marked(table, column, name, parameters):
    index = table.schema.get_field_index(column)
    field = table.field(index).with_metadata({"ARROW:extension:name": name, "ARROW:extension:metadata": parameters})
    return pa.Table.from_arrays(table.columns, schema=table.schema.set(index, field))


class StandIn(pa.ExtensionType):
    """Registered as Ray's types are. Where theirs unpickle, it leaves a file."""

    def __init__(self, storage):
        super().__init__(storage, "ray.data.arrow_tensor_v2")

    def __arrow_ext_serialize__(self):
        return b"[3]"

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, serialized):
        Path("ran").touch()
        return cls(storage)


@pytest.fixture
def registered():
    pa.register_extension_type(StandIn(pa.list_(pa.float64())))
    yield
    pa.unregister_extension_type("ray.data.arrow_tensor_v2")


@each_container
@pytest.mark.parametrize("others", [0, 1, 2, 3, 1000])  # they move the key within base64's groups, and grow the footer
def test_a_registered_type_never_sees_a_files_metadata(container, others, registered):
    table = marked(steps([[1.0, 2, 3]]), "obs", "ray.data.arrow_tensor_v2", "[3, 1]")
    table = pa.Table.from_arrays(
        [*table.columns, *[pa.array([0])] * others],
        schema=pa.schema([*table.schema, *(pa.field(f"_{'x' * n}"[:40] + str(n), pa.int64()) for n in range(others))]),
    )
    path = save(table, f"log.{container}")
    Path("ran").unlink(missing_ok=True)
    assert read_episodes(path)[0].obs.tolist() == [[[1], [2], [3]]]
    assert len(Recording(path).shards(1)[0].rows()) == 1
    assert not Path("ran").exists()
    pq.read_schema(path) if container == "parquet" else pa.ipc.open_file(path).schema
    assert Path("ran").exists()  # the type is still registered for everybody else


def test_nor_in_a_stream(registered):
    table = marked(steps([[1.0, 2, 3]]), "obs", "ray.data.arrow_tensor_v2", "[3, 1]")
    with pa.ipc.new_stream("log", table.schema) as writer:
        writer.write_table(table)
    Path("ran").unlink(missing_ok=True)
    assert read_episodes("log")[0].obs.tolist() == [[[1], [2], [3]]]
    assert not Path("ran").exists()


def test_nor_in_minaris_files(registered):
    folder = writers.written(writers.minari_arrow, writers.sample())
    for path in folder.rglob("*.arrow"):
        table = pa.ipc.open_file(path.read_bytes()).read_all()
        save(marked(table, "observations", "ray.data.arrow_tensor_v2", "[3]"), path)
    Path("ran").unlink(missing_ok=True)
    assert summary(read_episodes(folder)) == summary(writers.sample())
    assert not Path("ran").exists()


@each_container
@pytest.mark.parametrize("permutation", [None, [0, 2, 1], [2, 0, 1]])
def test_tensors_have_their_stated_shape_and_order(container, permutation):
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=permutation)
    tensors = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(CUBES.ravel(), 24))
    wanted = np.stack([cube.transpose(permutation or [0, 1, 2]) for cube in CUBES]).tolist()

    def read(table):
        return read_episodes(save(table, f"log.{container}"))[0].obs

    assert read(steps(tensors)).tolist() == wanted
    assert read(steps(pa.StructArray.from_arrays([tensors], ["frame"])))["frame"].tolist() == wanted
    assert read(steps(pa.ListArray.from_arrays([0, 2], tensors))).tolist() == [wanted]
    variable = steps([{"data": cube.ravel(), "shape": [2, 3, 4]} for cube in CUBES])
    parameters = json.dumps({"permutation": permutation} if permutation else {})
    assert read(marked(variable, "obs", "arrow.variable_shape_tensor", parameters)).tolist() == wanted
