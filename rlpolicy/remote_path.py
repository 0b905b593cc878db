"""The part of pathlib's interface that this package uses, for fsspec URLs."""

import errno
import io
import os
import posixpath
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, Literal

from rlpolicy.credentials import hidden_in_error, hidden_in_url
from rlpolicy.errors import ConfigError, StorageError, printable

_READ_BYTES = 2**20
_CLAIM = ".claimed"


@dataclass(frozen=True, repr=False)
class RemotePath:
    """A file or folder behind an fsspec URL. As text, it is that URL with any credential hidden.

    Every failure of the store is a `StorageError`. fsspec's own `exists` says no when the network is down, and a run
    would then start afresh beside its checkpoint.

    Attributes:
        scheme: As in `s3://` or `simplecache::s3://`.
        path: The bucket or host, and the names below it.
        rest: A web address's query, or the further links of a chained URL.
    """

    scheme: str
    path: str
    rest: str = ""

    def __str__(self) -> str:
        return hidden_in_url(self.scheme + self.path + self.rest)

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    # Names

    def __truediv__(self, name: str) -> "RemotePath":
        if "::" in name:  # fsspec would take what follows for another URL
            raise StorageError(f"Cannot use {name!r:.100} in {self}: a name in a URL cannot hold '::'. Rename it.")
        return replace(self, path=posixpath.join(self.path, name.strip("/")).rstrip("/"))

    def __rtruediv__(self, folder: object) -> "RemotePath":
        return self  # as for any absolute path

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        return replace(self, path=self.path.rpartition("/")[0])

    @property
    def parents(self) -> list["RemotePath"]:
        return [self.parent, *self.parent.parents] if self.path else []

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def absolute(self) -> "RemotePath":
        return self

    def resolve(self) -> "RemotePath":
        """Without `..`, which never leads to another bucket or host."""
        top, _, below = self.path.partition("/")
        return replace(self, path=top + posixpath.normpath(f"/{below.lstrip('/')}").rstrip("/"))

    # Reading

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def stat(self) -> SimpleNamespace:
        """It has only `st_size`."""
        with self.store() as (store, path):
            return SimpleNamespace(st_size=int(store.info(path)["size"]))

    def entries(self) -> dict[str, bool]:
        """The names in this folder, and whether each is a folder. A folder that does not exist has none."""
        with self.store() as (store, path), _unless_missing():
            found = {entry["name"].rstrip("/"): entry["type"] for entry in store.ls(path, detail=True)}
            found.pop(path.rstrip("/"), None)  # a file lists itself, and so may a folder
            return {posixpath.basename(name): kind == "directory" for name, kind in sorted(found.items())}
        return {}

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        first, slash, others = pattern.partition("/")
        if first == "**":
            yield from self.glob(others or "*")
            first, slash, others = "*", "/", pattern
        for name, is_folder in self.entries().items():
            is_hidden = name.startswith(".") and first.startswith(("*", "?"))
            if fnmatchcase(name, first) and not is_hidden and (is_folder or not slash):
                yield from (self / name).glob(others) if others else [self / name]

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        """Read the file in pieces."""
        return io.BufferedReader(_RangeReader(self), _READ_BYTES)

    def read_bytes(self) -> bytes:
        with self.store() as (store, path):
            return bytes(store.cat_file(path))

    @contextmanager
    def downloaded(self) -> Iterator[Path]:
        """A local copy that lasts for this block."""
        with scratch_file(self.suffix) as copy:
            with self.store() as (store, path):
                store.get_file(path, str(copy))
            yield copy

    # Writing

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """An object store has no folders, so a new one is claimed with a file that only one writer can create."""
        if not exist_ok and self.exists():
            raise FileExistsError(str(self))
        with self.store("write to") as (store, path):
            if _has_folders(store):  # another store would create a bucket whose name is mistyped
                store.makedirs(path, exist_ok=True)
        if not exist_ok:
            (self / _CLAIM).touch(exist_ok=False)

    def touch(self, exist_ok: Literal[False]) -> None:
        """Create an empty file. Of several writers that try at once, all but one get a `FileExistsError`."""
        try:
            with self.store("write") as (store, path):
                store.pipe_file(path, b"", mode="create")
        except StorageError:
            if self.is_file():  # s3fs calls that a failed precondition
                raise FileExistsError(str(self)) from None
            raise

    def write_bytes(self, content: bytes) -> None:
        with scratch_file(self.suffix) as file:
            file.write_bytes(content)
            self.upload(file)

    def upload(self, file: Path) -> None:
        """Replace this file with a local one. A reader finds the old content or the new, even if we are killed."""
        self.parent.mkdir(parents=True, exist_ok=True)
        with self.store("write") as (store, path):
            if not _has_folders(store):  # an object appears only once all of it has arrived
                store.put_file(str(file), path)
                return
            partial = posixpath.join(posixpath.dirname(path), f".{self.name}.{uuid.uuid4().hex[:8]}.tmp")
            try:
                store.put_file(str(file), partial)
                store.mv(partial, path)
            except BaseException:
                with suppress(Exception):
                    store.rm_file(partial)
                raise

    def unlink(self, missing_ok: bool = True) -> None:
        with self.store("write") as (store, path), _unless_missing():
            store.rm_file(path)

    def rename(self, target: "RemotePath") -> None:
        with self.downloaded() as file:
            target.upload(file)
        self.unlink()

    @contextmanager
    def store(self, verb: str = "read") -> Iterator[tuple[Any, str]]:
        """Yield fsspec's file system, and the path within it. `verb` says what for, in an error."""
        import fsspec

        url = self.scheme + self.path + self.rest
        if verb != "read" and "::" in url:  # a cache would go stale, and an archive would be replaced
            raise ConfigError(f"Cannot {verb} {self}: a chained URL can only be read. Give the store's own URL.")
        for protocol in re.findall(r"(?:^|::)([\w+]+)(?=://|::)", url):
            try:
                fsspec.get_filesystem_class(protocol)
            except (ImportError, ValueError) as error:
                raise ConfigError(f"There is no fsspec driver for {self}. {error}.") from None
        try:
            store, path = fsspec.url_to_fs(url)
            store.invalidate_cache()  # other processes write there too
            yield store, path
        except FileExistsError:
            raise
        except Exception as error:  # each driver has its own kinds, whose text may hold the URL
            reason = printable(hidden_in_error(f"{type(error).__name__}: {error}", url))[:300].rstrip(".: ")
            failure = StorageError(f"Cannot {verb} {self}: {reason}. Check the URL, the network and the credentials.")
            failure.strerror = reason
            raise failure from None

    def _kind(self) -> str | None:
        with self.store() as (store, path), _unless_missing():
            return str(store.info(path)["type"])
        return None


@contextmanager
def scratch_file(suffix: str) -> Iterator[Path]:
    """An empty local file that lasts for this block."""
    with tempfile.TemporaryDirectory(prefix="rlpolicy-", ignore_cleanup_errors=True) as folder:
        file = Path(folder, f"file{suffix}")
        file.touch()
        yield file


def _has_folders(store: Any) -> bool:
    """Whether it is a real file system, such as SFTP. Only those have a rename of their own."""
    import fsspec

    return type(store).mv is not fsspec.AbstractFileSystem.mv


@contextmanager
def _unless_missing() -> Iterator[None]:
    """Pass over a file that does not exist. The driver for HTTP says that of a server that does not answer, too."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        cause: Any = error.__cause__
        if getattr(cause, "errno", None) not in (None, errno.ENOENT) or getattr(cause, "status", 404) != 404:
            raise cause from None


class _RangeReader(io.RawIOBase):
    """Asks the store for each range of bytes. fsspec's own files read up to 50 MB ahead, and fail in their own ways."""

    def __init__(self, file: RemotePath) -> None:
        self._file, self._size, self._position = file, file.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any, /) -> int:
        count = min(len(buffer), self._size - self._position)
        if count <= 0:
            return 0
        with self._file.store() as (store, path):
            data = store.cat_file(path, start=self._position, end=self._position + count)
        if len(data) != count:
            raise StorageError(
                f"{self._file} has changed, or its server cannot send part of a file. Put simplecache:: before the URL."
            )
        buffer[:count] = data
        self._position += count
        return count
