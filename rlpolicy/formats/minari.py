"""Minari's datasets, in HDF5, Arrow or Parquet."""

import io
import json
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from gymnasium import spaces

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks
from rlpolicy.formats.array_files import hdf5_datasets, hdf5_member, open_hdf5
from rlpolicy.formats.arrow import ArrowColumn, open_arrow, open_parquet, pa, struct_fields
from rlpolicy.formats.blocks import check_space_size, describe_error, file_errors
from rlpolicy.formats.cells import decode_column
from rlpolicy.formats.episodes import Origin, Tree, layout, take
from rlpolicy.formats.rllib import BlockBuilder
from rlpolicy.formats.spaces import Space, fits, reshape_to
from rlpolicy.formats.whole_episodes import EpisodeReader
from rlpolicy.storage import as_path, is_file

_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")


def read_minari_metadata(folder: str) -> dict[str, Any] | None:
    """The `metadata.json` in `folder`, if it is that of a Minari dataset."""
    path = as_path(folder) / "metadata.json"
    if not is_file(path):
        return None
    with path.open("rb") as file:
        data = file.read(blocks.MAX_CELL_BYTES)
    if not re.search(rb'"(total_episodes|minari_version|data_format)"', data):
        return None
    with file_errors(str(path)):
        return dict(json.loads(data))


class MinariReader(EpisodeReader):
    """One dataset.

    Args:
        files: One HDF5 file, or the Arrow or Parquet files in each episode's folder.
        id_prefix: Put before each episode's number, to keep the episodes of several datasets apart.
    """

    def __init__(self, files: list[str], folder: str, metadata: dict[str, Any], id_prefix: str = "") -> None:
        with as_path(files[0]).open("rb") as file:
            container = {b"PAR1": "parquet", b"ARRO": "arrow"}.get(file.read(4), metadata.get("data_format"))
        self._container = container if container in ("parquet", "arrow") else "hdf5"
        name = files[0] if self._container == "hdf5" else folder
        super().__init__(files[0], name, Origin(f"minari-{self._container}"), unit="episode")
        self._id_prefix = id_prefix
        self._episode_files: dict[int, list[str]] = {}
        if self._container == "hdf5":
            with file_errors(self.path), self._open() as file:
                metadata = metadata or dict(file.attrs)  # where versions before 0.5 keep it
                self._episode_files = {int(group.removeprefix("episode_")): [] for group in file}
        else:
            for path in files:
                self._episode_files.setdefault(int(as_path(path).parent.name), []).append(path)
        self._episodes = sorted(self._episode_files)
        self.size = len(self._episodes)
        with file_errors(f"The metadata of {self.name}"):
            self._apply_metadata(metadata)

    def _apply_metadata(self, metadata: dict[str, Any]) -> None:
        origin = self.origin
        for name, column in (("observation_space", "obs"), ("action_space", "actions")):
            if metadata.get(name):
                space = _parse_space(metadata[name], column, origin.notes)
                if space is None:
                    raise DataError(f"{self.name}: its {name} holds text, which cannot be learned from.")
                setattr(origin, name, space)
        if isinstance(spec := metadata.get("env_spec"), str) and isinstance(spec := json.loads(spec), dict):
            origin.env_id = str(spec.get("id"))
        if (expected := int(metadata.get("total_episodes", self.size))) != self.size:
            origin.notes.append(f"The metadata of {self.name} counts {expected} episodes, but {self.size} are there.")

    def stored_bytes(self) -> int:
        paths = {self.path}.union(*self._episode_files.values())
        return sum(as_path(path).stat().st_size for path in paths)

    def _open(self) -> AbstractContextManager[Any]:
        """The open HDF5 file, or `None` for the other containers."""
        return open_hdf5(self.path) if self._container == "hdf5" else nullcontext()

    def _add(self, builder: BlockBuilder, file: Any, index: int) -> None:
        episode = self._episodes[index]
        try:
            columns = self._to_columns(self._read_fields(file, episode), episode)
        except ModuleNotFoundError:
            raise
        except Exception as error:  # for a damaged file, libraries raise errors of every class
            files = " and ".join(self._episode_files[episode]) or "it"
            builder.add_broken(episode, f"{files} cannot be read ({describe_error(error)})")
        else:
            builder.add_steps(episode, columns)

    def _read_fields(self, file: Any, episode: int) -> dict[str, Any]:
        if self._container == "hdf5":
            return hdf5_datasets(hdf5_member(file, f"episode_{episode}"))
        tables = []
        for path in self._episode_files[episode]:
            is_parquet = self._container == "parquet"
            with open_parquet(path) if is_parquet else open_arrow(path) as part:
                tables.append(part.read(use_threads=False) if is_parquet else part.read_all())
        table = pa.concat_tables(tables).select(_FIELDS)
        table.validate(full=True)
        fields = {name: table[name].combine_chunks() for name in _FIELDS}
        # The last row is padding, except for its observation.
        return {name: values if name == "observations" else values[:-1] for name, values in fields.items()}

    def _to_columns(self, fields: dict[str, Any], episode: int) -> dict[str, Any]:
        declared = {"observations": self.origin.observation_space, "actions": self.origin.action_space}
        arrays = {}
        for name in _FIELDS:
            space = declared.get(name)
            arrays[name] = reshape_to(_decode_field(fields[name], space), space)
            if space is not None and not fits(arrays[name], space):
                raise ValueError(f"its {name} have the shape {layout(arrays[name])}, unlike {space!r:.200}")
        return {
            "obs": take(arrays["observations"], slice(-1)),
            "new_obs": take(arrays["observations"], slice(1, None)),
            "actions": arrays["actions"],
            "rewards": arrays["rewards"],
            "terminateds": arrays["terminations"],
            "truncateds": arrays["truncations"],
            "t": np.arange(len(arrays["rewards"])),
            "eps_id": f"{self._id_prefix}{episode}",
        }


def _parse_space(description: Any, path: str, notes: list[str]) -> Space | None:
    """The space without its parts that are text, which are named in `notes`; `None` if it cannot do without them."""
    if isinstance(description, str):
        description = json.loads(description)
    kind = description["type"]
    if kind == "Dict":
        parts = {key: _parse_space(part, f"{path}.{key}", notes) for key, part in description["subspaces"].items()}
        return spaces.Dict({key: part for key, part in parts.items() if part is not None})
    if kind == "Tuple":
        items: Any = [_parse_space(part, f"{path}.{i}", notes) for i, part in enumerate(description["subspaces"])]
        return None if any(item is None for item in items) else spaces.Tuple(items)
    if kind == "Box":
        check_space_size(description["shape"])
        dtype: Any = np.dtype(description["dtype"]).type
        low, high = np.array(description["low"], dtype), np.array(description["high"], dtype)
        return spaces.Box(low, high, tuple(description["shape"]), dtype)
    if kind == "Discrete":
        return spaces.Discrete(description["n"], start=description.get("start", 0))
    if kind == "MultiDiscrete":
        dtype = np.dtype(description["dtype"]).type
        return spaces.MultiDiscrete(description["nvec"], dtype, start=description.get("start"))
    if kind == "MultiBinary":
        return spaces.MultiBinary(description["n"])
    notes.append(f"Left out {path!r:.80}, a {kind!r:.20} space.")
    return None


def _decode_field(stored: Any, space: Any) -> Tree:
    """An HDF5 dataset, an Arrow array, or a dict of them, as arrays. Images that are stored as bytes are JPEG."""
    if isinstance(stored, pa.StructArray):
        stored = {name: column.array for name, column in struct_fields(stored).items()}
    if isinstance(space, spaces.Dict):
        return {key: _decode_field(stored[key], part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        prefix = "" if "0" in stored else "_index_"
        return tuple(_decode_field(stored[f"{prefix}{index}"], part) for index, part in enumerate(space))
    if isinstance(stored, dict):
        return {key: _decode_field(part, None) for key, part in stored.items()}
    is_image = isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) in (2, 3)
    if not isinstance(stored, pa.Array):
        return _decode_jpegs(stored[()], space.shape) if is_image and stored.ndim <= 2 else stored[()]
    if is_image and pa.types.is_binary(stored.type):
        return _decode_jpegs(stored.to_pylist(), space.shape)
    return decode_column(ArrowColumn(stored), _raise_for_bad_step)


def _raise_for_bad_step(bad: np.ndarray, why: Callable[[int], str]) -> None:
    if bad.any():
        raise ValueError(f"at step {bad.argmax()}, {why(int(bad.argmax()))}")


def _decode_jpegs(cells: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    from PIL import Image

    frames = np.empty((len(cells), *shape), np.uint8)
    for index, cell in enumerate(cells):
        with Image.open(io.BytesIO(bytes(cell)), formats=["JPEG"]) as image:
            if image.size != (shape[1], shape[0]):
                raise ValueError(f"frame {index} has the size {image.size}, unlike its space")
            frames[index] = np.asarray(image).reshape(shape)
    return frames
