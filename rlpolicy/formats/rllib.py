"""RLlib's formats with many steps in a row or line: sample batches, and episodes in msgpack."""

import base64
import io
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rlpolicy.formats.arrow import EXTENSION_NAME, ArrowColumn, ParquetReader, is_list, pa, struct_fields, table_columns
from rlpolicy.formats.blocks import MAX_CELL_BYTES, Block, check_space_size, describe_error
from rlpolicy.formats.cells import (
    RAY_PICKLED_OBJECT,
    RAY_VARIABLE_TENSOR,
    UnreadableCell,
    declared_shape,
    decode_column,
)
from rlpolicy.formats.episodes import Origin, layout, leaves, map_tree
from rlpolicy.formats.pickles import COMPRESSED_PREFIX, SafeUnpickler, plain_dtype
from rlpolicy.formats.spaces import Space, fits, reshape_to

BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")
_RLLIB_ONLY_COLUMNS = {"agent_index", "unroll_id", "weights_seq_no", "action_dist_inputs", "prev_actions", "vf_preds"}
_MSGPACK_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, zlib.error)


def written_by_rllib(column_names: Sequence[str], has_ray_cells: bool) -> bool:
    """Whether RLlib wrote a table of steps. Its usual column names do not tell, since people's own logs use them."""
    names = set(column_names)
    has_sign = has_ray_cells or bool(names & _RLLIB_ONLY_COLUMNS) or {"agent_id", "module_id"} <= names
    return has_sign and {"obs", "actions", "rewards"} <= names


# Sample batches


class _StepBatch(NamedTuple):
    """One policy's steps from one row or line. Each column is a list, a tree of arrays, or a compressed cell."""

    row_number: int
    steps: int
    columns: dict[str, Any]


class BlockBuilder:
    """Joins batches of steps into blocks: one for each run of batches with the same policy and columns.

    Attributes:
        nbytes: Roughly the memory that the arrays of its batches take.
    """

    def __init__(self) -> None:
        self._unpickler, self.nbytes = SafeUnpickler(), 0
        self._runs: list[list[_StepBatch] | Block] = []
        self._open_runs: dict[str, list[_StepBatch]] = {}

    def add_broken(self, row_number: int, cause: str) -> None:
        """Add a row or line that could not be read."""
        self._runs.append(Block({}, np.array([row_number]), {0: cause}))

    def add_sample_batch(self, row_number: int, batch: dict[str, Any]) -> None:
        """Add a `SampleBatch` or a `MultiAgentBatch`."""
        if batch.get("type") != "MultiAgentBatch":
            columns = {name: value for name, value in batch.items() if name not in ("type", "policy_batches")}
            self.add_steps(row_number, columns)
        elif not isinstance(batch.get("policy_batches"), dict):
            self.add_broken(row_number, "it has no policy_batches")
        else:
            for module, columns in batch["policy_batches"].items():
                if isinstance(columns, dict):
                    self.add_steps(row_number, columns | {"module_id": module})
                elif columns is not None:  # in Parquet, a policy without steps in this batch is null
                    self.add_broken(row_number, f"the batch of {module!r:.60} is not an object")

    def add_steps(self, row_number: int, columns: dict[str, Any], steps: int | None = None) -> None:
        """Add one policy's columns. A column that is one string, such as an id, holds for every step."""
        per_sequence = ("seq_lens", "state_in_") if columns.get("seq_lens") is not None else ()
        columns = {name: v for name, v in columns.items() if v is not None and not name.startswith(per_sequence)}
        try:
            if "rewards" in columns:
                columns["rewards"] = self._unpickler.decompress_column(columns["rewards"])
            steps = _count_steps(columns) if steps is None else steps
        except ValueError as error:
            self.add_broken(row_number, describe_error(error))
            return
        if not steps:
            return
        module = str(columns.get("module_id"))[:300]
        run = self._open_runs.get(module)
        if run is None or run[0].columns.keys() != columns.keys():
            run = self._open_runs[module] = []
            self._runs.append(run)
        run.append(_StepBatch(row_number, steps, columns))
        self.nbytes += 1000 + sum(getattr(leaf, "nbytes", 0) for _, leaf in leaves(columns))

    def blocks(self) -> list[Block]:
        """The blocks. A column is decompressed only when it is used."""
        return [run if isinstance(run, Block) else self._to_block(run) for run in self._runs]

    def _to_block(self, run: list[_StepBatch]) -> Block:
        row_numbers = np.repeat([batch.row_number for batch in run], [batch.steps for batch in run])
        return Block({name: partial(self._join_column, name, run) for name in run[0].columns}, row_numbers)

    def _join_column(self, name: str, run: list[_StepBatch]) -> Any:
        sizes = [batch.steps for batch in run]
        values = [batch.columns[name] for batch in run]
        if all(isinstance(value, str) and not value.startswith(COMPRESSED_PREFIX) for value in values):
            return ArrowColumn(pa.array(values).take(np.repeat(np.arange(len(run)), sizes)))
        for index, size in enumerate(sizes):
            try:
                values[index] = self._unpickler.decompress_column(values[index])
            except ValueError as error:
                values[index] = [UnreadableCell(describe_error(error))] * size
        values = _restore_tuples(values, sizes)
        for index, size in enumerate(sizes):
            if (length := column_length(values[index])) != size:
                found = "no list of one entry a step" if length is None else f"{length} entries"
                values[index] = [UnreadableCell(f"it has {found}, but the batch has {size} steps")] * size
        are_arrays = all(isinstance(leaf, np.ndarray) for _, leaf in leaves(tuple(values)))
        if are_arrays and len(set(map(layout, values))) == 1:
            # Even one batch is copied, because its `obs` and `new_obs` may be views of the same array.
            return map_tree(lambda *parts: np.concatenate(parts), *values)
        return list(chain.from_iterable(map(_split_steps, values)))


def _count_steps(columns: dict[str, Any]) -> int:
    """The number of rewards or, if there are none, the most common length of a list."""
    if "rewards" in columns:
        lengths = Counter([column_length(columns["rewards"])])
    else:
        lengths = Counter(len(value) for value in columns.values() if isinstance(value, list))
    if not lengths or (steps := lengths.most_common(1)[0][0]) is None:
        raise ValueError("it has no list of rewards")
    return steps


def column_length(column: Any) -> int | None:
    """The steps in a column, or `None` if it is no sequence or its parts disagree."""
    if isinstance(column, dict | tuple):
        lengths = set(map(column_length, column.values() if isinstance(column, dict) else column))
        return lengths.pop() if len(lengths) == 1 else None
    return len(column) if isinstance(column, list) or (isinstance(column, np.ndarray) and column.ndim) else None


def _split_steps(column: Any) -> list[Any]:
    """A column as a list with one value a step."""
    if isinstance(column, dict):
        steps = zip(*map(_split_steps, column.values()), strict=True)
        return [dict(zip(column, step, strict=True)) for step in steps]
    if isinstance(column, tuple):
        return list(zip(*map(_split_steps, column), strict=True))
    return list(column)


def _restore_tuples(columns: list[Any], sizes: list[int]) -> list[Any]:
    """One column of several batches, with the tuples that JSON turned into lists.

    A list of lists that is not as long as its batch is taken for the parts of a tuple. The first such batch is the
    template for all, since another batch may have as many steps as the tuple has parts.
    """

    def with_tuples(value: Any, size: int) -> Any:
        if isinstance(value, dict):
            return {key: with_tuples(part, size) for key, part in value.items()}
        if isinstance(value, list) and len(value) != size and all(isinstance(part, list | dict) for part in value):
            return tuple(with_tuples(part, size) for part in value)
        return value

    def nested_like(value: Any, template: Any) -> Any:
        if isinstance(template, dict) and isinstance(value, dict):
            return {key: nested_like(part, template.get(key)) for key, part in value.items()}
        if isinstance(template, tuple) and isinstance(value, list) and len(value) == len(template):
            return tuple(map(nested_like, value, template))
        return value

    misfit = next((index for index, size in enumerate(sizes) if column_length(columns[index]) != size), None)
    if misfit is None:
        return columns
    template = with_tuples(columns[misfit], sizes[misfit])
    if column_length(template) != sizes[misfit]:
        return columns
    restored = [nested_like(column, template) for column in columns]
    changed = sum(new is not old for new, old in zip(restored, columns, strict=True))
    return restored if 2 * changed > len(columns) else columns


def has_sample_batches(file: Any) -> bool:
    """Whether the rows of an open Parquet file are sample batches."""
    if "type" not in file.schema_arrow.names:
        return False
    first = next(file.iter_batches(1, columns=["type"], use_threads=False), None)
    return first is not None and first.column(0)[0].as_py() in BATCH_TYPES


def to_objects(column: ArrowColumn) -> list[Any]:
    """The value in each row as a Python object, with Ray's extension types decoded."""
    array, metadata = column.plain(), column.metadata or {}
    if metadata.get(EXTENSION_NAME) == RAY_PICKLED_OBJECT:
        return [None if cell is None else SafeUnpickler().load(cell) for cell in array.to_pylist()]
    if metadata.get(EXTENSION_NAME) == RAY_VARIABLE_TENSOR:
        return [cell and np.reshape(cell["data"], cell["shape"]) for cell in array.to_pylist()]
    if pa.types.is_struct(array.type) and array.type.num_fields:
        fields = {name: to_objects(inner) for name, inner in struct_fields(array).items()}
        rows = zip(array.is_valid().to_pylist(), _split_steps(fields), strict=True)
        return [row if is_valid else None for is_valid, row in rows]
    shape = declared_shape(metadata) if is_list(array.type) else None
    return [cell if cell is None or shape is None else np.reshape(cell, shape) for cell in array.to_pylist()]


class SampleBatchReader(ParquetReader):
    """What RLlib's `DatasetWriter` writes: Parquet with one sample batch a row."""

    def __init__(self, path: str, file: Any) -> None:
        super().__init__(path, Origin("rllib-batches", "policy"), file.metadata.num_rows)

    def _to_blocks(self, batch: Any, names: list[str], row_numbers: np.ndarray) -> list[Block]:
        builder = BlockBuilder()
        columns = {name: to_objects(column) for name, column in table_columns(batch, names, self.name).items()}
        for row_number, row in zip(row_numbers.tolist(), _split_steps(columns), strict=True):
            builder.add_sample_batch(row_number, row)
        return builder.blocks()


# Episodes


class EpisodeChunkReader(ParquetReader):
    """Parquet whose only column, `item`, holds a chunk of an episode in msgpack."""

    def __init__(self, path: str, file: Any) -> None:
        super().__init__(path, Origin("rllib-episodes", "policy"), file.metadata.num_rows)
        first = next(file.iter_batches(1, columns=["item"], use_threads=False), None)
        try:
            if first is not None:
                self._read_spaces(_unpack_episodes(first.column(0)[0].as_py())[0])
        except _MSGPACK_ERRORS:
            self.origin.notes.append("The spaces in the files cannot be read, and are inferred instead.")

    def _read_spaces(self, episode: dict[str, Any]) -> None:
        """Take the spaces of single-agent data. Behind a connector, observations are not in the environment's space."""
        if episode.get("agent_id") is not None:
            return
        for name in ("observation", "action"):
            buffer = episode[f"{name}s"]
            data = _buffer_data(buffer)
            is_empty = isinstance(data, list) and not data
            if isinstance(data, list) and data:
                data = decode_column(data[:1], lambda bad, why: None)
            for description in filter(None, (episode.get(f"_{name}_space"), buffer.get("space"))):
                space = _parse_space(description)
                if is_empty or fits(reshape_to(data, space), space):
                    setattr(self.origin, f"{name}_space", space)
                    break
            else:
                self.origin.notes.append(f"The {name}s were stored preprocessed, and are not in the declared space.")

    def _to_blocks(self, batch: Any, names: list[str], row_numbers: np.ndarray) -> list[Block]:
        builder = BlockBuilder()
        batch.validate(full=True)
        for row_number, item in zip(row_numbers.tolist(), batch.column("item").to_pylist(), strict=True):
            try:
                for columns in [_episode_columns(episode) for episode in _unpack_episodes(item)]:
                    builder.add_steps(row_number, columns)
            except _MSGPACK_ERRORS as error:
                builder.add_broken(row_number, f"its episode cannot be read ({describe_error(error)})")
        return builder.blocks()


def _unpack_episodes(item: bytes) -> list[dict[str, Any]]:
    """The state of each agent's episode chunk in one row."""
    import msgpack

    state = msgpack.unpackb(item, object_hook=_unpack_array, strict_map_key=False)
    return [episode for _, episode in state["agent_episodes"]] if "agent_episodes" in state else [state]


def _unpack_array(item: dict[Any, Any]) -> Any:
    """The array or number that a map of msgpack-numpy stands for. Other maps stay as they are."""
    if b"nd" not in item:
        return item
    if item.get(b"kind") == b"O":
        return SafeUnpickler().load(item[b"data"])
    values = np.frombuffer(item[b"data"], plain_dtype(item[b"type"]))
    return values.reshape(item[b"shape"]) if item[b"nd"] else values[0]


def _episode_columns(episode: dict[str, Any]) -> dict[str, Any]:
    rewards = _buffer_data(episode["rewards"])
    is_last = np.arange(len(rewards)) == len(rewards) - 1
    extras = {str(name): _buffer_data(buffer) for name, buffer in (episode.get("extra_model_outputs") or {}).items()}
    return extras | {
        "obs": _buffer_data(episode["observations"], 0, -1),
        "new_obs": _buffer_data(episode["observations"], 1),
        "actions": _buffer_data(episode["actions"]),
        "rewards": rewards,
        "terminateds": is_last & bool(episode["is_terminated"]),
        "truncateds": is_last & bool(episode["is_truncated"]),
        "t": np.arange(len(rewards)) + int(episode["t_started"]),
        "eps_id": str(episode.get("multi_agent_episode_id") or episode["id_"]),
        **{name: str(episode[name]) for name in ("agent_id", "module_id") if episode.get(name) is not None},
    }


def _buffer_data(buffer: dict[str, Any], start: int = 0, stop: int | None = None) -> Any:
    """A slice of a buffer after its lookback. A `finalized` buffer holds arrays, so a list in it is a tuple's parts."""

    def with_tuples(data: Any) -> Any:
        if isinstance(data, dict):
            return {key: with_tuples(part) for key, part in data.items()}
        if isinstance(data, list) and data and all(isinstance(part, list | dict | np.ndarray) for part in data):
            return tuple(map(with_tuples, data))
        return data

    data = with_tuples(buffer["data"]) if buffer["finalized"] else buffer["data"]
    return map_tree(lambda leaf: leaf[int(buffer["lookback"]) + start : stop], data)


def _parse_space(description: dict[str, Any]) -> Space:
    def array(key: str) -> np.ndarray:
        npy = zlib.decompressobj().decompress(base64.b64decode(description[key]), MAX_CELL_BYTES)
        return np.lib.format.read_array(io.BytesIO(npy), allow_pickle=False)

    kind = description["space"]
    if kind == "box":
        check_space_size(description["shape"])
        dtype = plain_dtype(description["dtype"]).type
        return spaces.Box(array("low"), array("high"), tuple(description["shape"]), dtype)
    if kind == "discrete":
        return spaces.Discrete(description["n"], start=description.get("start", 0))
    if kind == "multi-discrete":
        return spaces.MultiDiscrete(array("nvec"), plain_dtype(description["dtype"]).type)
    if kind == "multi-binary":
        return spaces.MultiBinary(description["n"])
    if kind == "tuple":
        return spaces.Tuple(map(_parse_space, description["spaces"]))
    if kind == "dict":
        return spaces.Dict({key: _parse_space(part) for key, part in description["spaces"].items()})
    raise LookupError(kind)
