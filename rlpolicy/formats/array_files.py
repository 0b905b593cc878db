"""Opening named arrays in HDF5, `.npz` and `.npy` files, so that they can be read a few rows at a time."""

import io
import math
import os
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import IO, Any

import numpy as np

from rlpolicy.errors import DataError
from rlpolicy.formats.blocks import MAX_DEPTH, check_expansion, file_errors
from rlpolicy.storage import RemotePath, as_path

Arrays = dict[str, Any]
"""By name, things with a `shape` and a `dtype`. A slice gives their rows, and `()` all their values."""


@contextmanager
def open_hdf5(path: str) -> Iterator[Any]:
    """An HDF5 file, for reading. h5py reads a local one faster by its name."""
    import h5py

    file = as_path(path)
    with file.open("rb") if isinstance(file, RemotePath) else nullcontext(file) as source, h5py.File(source) as root:
        yield root


def hdf5_member(group: Any, name: str) -> Any:
    """One group or dataset. It must be stored in the file itself."""
    import h5py

    if group.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
        raise ValueError(f"{name!r} is a link, and links are not followed")
    item = group[name]
    if isinstance(item, h5py.Dataset):
        if item.external or item.is_virtual:
            raise ValueError(f"{name!r} is stored in another file")
        check_expansion(f"The HDF5 dataset {item.name!r:.80}", item.nbytes, lambda: group.file.id.get_filesize())
    return item


def hdf5_datasets(root: Any) -> dict[str, Any]:
    """The datasets of a group in nested dicts, without those of its `infos` and `metadata`."""
    import h5py

    seen = set()

    def walk(group: Any, depth: int) -> dict[str, Any]:
        if depth > MAX_DEPTH or group.id in seen:
            raise ValueError(f"its groups contain each other, or are nested past the limit of {MAX_DEPTH} levels")
        seen.add(group.id)
        items = {name: hdf5_member(group, name) for name in group if depth or name not in ("infos", "metadata")}
        return {name: walk(item, depth + 1) if isinstance(item, h5py.Group) else item for name, item in items.items()}

    return walk(root, 0)


def flattened(tree: dict[str, Any], prefix: str = "") -> Arrays:
    """The datasets in nested dicts, under names such as `obs/image`."""
    flat: Arrays = {}
    for name, item in tree.items():
        flat |= flattened(item, f"{prefix}{name}/") if isinstance(item, dict) else {prefix + name: item}
    return {name: item for name, item in flat.items() if getattr(item, "shape", None) is not None}


@lru_cache(256)
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream = io.BytesIO(header)
    major, _ = np.lib.format.read_magic(stream)
    return (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(stream)


class _NpyArray:
    """An array in numpy's format. In an `.npz` file, `numpy.load` cannot read some rows without all the others."""

    def __init__(self, open_stream: Callable[[], AbstractContextManager[IO[bytes]]], stored_bytes: int) -> None:
        with open_stream() as stream:
            header = stream.read(8)
            length = stream.read(2 if header[6:7] == b"\x01" else 4)
            header += length + stream.read(min(int.from_bytes(length, "little"), 1 << 16))
            self._open_stream, self._data_start = open_stream, stream.tell()
        self.shape, self._is_fortran, self.dtype = _parse_npy_header(header)
        self._last_read: tuple[Any, np.ndarray] | None = None
        data_bytes = stored_bytes - len(header)
        if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize != data_bytes:
            raise ValueError(f"it claims the shape {self.shape}, but holds {data_bytes} bytes")

    def __getitem__(self, rows: Any) -> np.ndarray:
        wanted: Any = () if self._is_fortran else rows
        if self._last_read is None or self._last_read[0] != wanted:
            start, shape = (0, self.shape) if wanted == () else (rows.start, (rows.stop - rows.start, *self.shape[1:]))
            position = self._data_start + start * math.prod(shape[1:]) * self.dtype.itemsize
            with self._open_stream() as stream:
                if stream.tell() != position:
                    stream.seek(position)
                data = stream.read(math.prod(shape) * self.dtype.itemsize)
            values = np.frombuffer(data, self.dtype).reshape(shape, order="F" if self._is_fortran else "C")
            if not (self._is_fortran or self.dtype.names):
                return values
            self._last_read = wanted, values
        return self._last_read[1][rows if self._is_fortran else ()]


class _Field:
    """One field of a structured array, such as `DataFrame.to_records` gives."""

    def __init__(self, records: Any, name: str) -> None:
        self._records, self._name = records, name
        self.shape, self.dtype = records.shape + records.dtype[name].shape, records.dtype[name].base

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.asarray(self._records[rows][self._name])


@dataclass
class ArrayFile:
    """An HDF5 or `.npz` file, or the `.npy` files that are its `members`, by the names of their arrays."""

    path: str
    format: str
    members: Mapping[str, str] = field(default_factory=dict)

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[Arrays]:
        """Its arrays. `seekable` gives fast seeks, but skips a zip file's checksums."""
        with ExitStack() as stack:
            arrays: Arrays = {}
            if self.format == "hdf5":
                arrays = flattened(hdf5_datasets(stack.enter_context(open_hdf5(self.path))))
            elif self.format == "npz":
                arrays = self._open_npz(stack, seekable)
            for name, path in self.members.items():
                with file_errors(path):
                    arrays[name] = _NpyArray(partial(as_path(path).open, "rb"), as_path(path).stat().st_size)
            for name, array in list(arrays.items()):
                if array.dtype.names and array.shape and not array.dtype.hasobject:
                    prefix = f"{name}/" if len(arrays) > 1 else ""
                    arrays |= {prefix + part: _Field(array, part) for part in arrays.pop(name).dtype.names}
            yield arrays

    def _open_npz(self, stack: ExitStack, seekable: bool) -> Arrays:
        file, arrays = as_path(self.path), {}
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(file.open("rb"))))
        stream: Any
        for info in archive.infolist():
            with file_errors(f"{self.path}, array {info.filename!r:.60},"):
                if seekable and info.compress_type == zipfile.ZIP_STORED:  # `zipfile` seeks by reading
                    stream = stack.enter_context(file.open("rb"))
                    stream.seek(info.header_offset + 26)  # to the lengths of the name and the extra field
                    stream.seek(sum(struct.unpack("<HH", stream.read(4))), os.SEEK_CUR)
                else:
                    stream = stack.enter_context(archive.open(info))
                keep_open: Any = partial(nullcontext, stream)
                arrays[info.filename.removesuffix(".npy")] = _NpyArray(keep_open, info.file_size)
        return arrays


def is_pickled(array: Any) -> bool:
    """Whether one of `Arrays` holds Python objects, which are never loaded."""
    return isinstance(array, _NpyArray) and array.dtype.hasobject


def read_array(arrays: Arrays, name: str, rows: Any, file_name: str) -> np.ndarray:
    """Some rows of an array, or all for `()`."""
    if is_pickled(arrays[name]):
        raise DataError(
            f"{file_name}: {name!r} is an array of pickled objects, which is not loaded. Save it as numbers; if it "
            "holds episodes of different lengths, save each in a file of its own."
        )
    values = np.asarray(arrays[name][rows])
    is_text = values.dtype.hasobject and all(isinstance(value, bytes) for value in values.flat[:1])
    return values.astype(bytes) if is_text else values
