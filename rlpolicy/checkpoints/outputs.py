"""Writing files safely: whole or not at all, and never over an input or another kind of file. It needs no torch."""

import errno
import glob
import itertools
import json
import mmap
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlpolicy.errors import ConfigError, StorageError
from rlpolicy.remote_path import scratch_file
from rlpolicy.storage import AnyPath, PathOrUrl, RemotePath, as_path, is_same_file, local_copy, resolved

if sys.platform != "win32":
    import fcntl

RUN_RECORD = "run.json"
RUN_RECORD_VERSION = 1

_HEAD_BYTES = 2**20
_MAX_RECORD_BYTES = 2**22


@contextmanager
def locked(path: AnyPath, wait_seconds: float = 0.0) -> Iterator[bool | None]:
    """Lock a file or folder within this block. The system releases the lock if the process dies.

    Yields true if we have the lock, false if another still has it after the wait, and `None` where there are no locks.
    """
    deadline = time.monotonic() + wait_seconds
    while True:
        with ExitStack() as stack:
            is_ours = _try_lock(path, stack)
            if is_ours is not False or time.monotonic() >= deadline:
                yield is_ours
                return
        time.sleep(0.05)


def _try_lock(path: AnyPath, stack: ExitStack) -> bool | None:
    if sys.platform == "win32" or isinstance(path, RemotePath):
        return None
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError) else None
    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child would keep it otherwise
    return True


@contextmanager
def whole_file(path: AnyPath, keep_suffix: bool = True) -> Iterator[Path]:
    """Write atomically: yield a temporary local file, which replaces `path` if the block ends without an error.

    Args:
        path: The file to write.
        keep_suffix: Give the temporary file the same suffix, for writers that choose a format by it. Turn this off
            so that a search such as `*.ckpt` never finds half a file.
    """
    if isinstance(path, RemotePath):
        with scratch_file(path.suffix) as temporary:
            yield temporary
            path.upload(temporary)
        return
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    temporary = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.tmp{path.suffix * keep_suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_leftovers(path)
    temporary.touch()
    try:
        with locked(temporary):
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # where a folder can be synced, the new name then outlasts a power cut
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _remove_leftovers(path: Path) -> None:
    """Remove the temporary files that killed writers have left, of `path` and of files named after it."""
    for leftover in path.parent.glob(f".{glob.escape(path.stem)}*.{'[0-9a-f]' * 8}.tmp*"):
        with locked(leftover) as is_ours, suppress(OSError):
            if is_ours:
                leftover.unlink()


@dataclass(frozen=True)
class Kind:
    """A kind of output, recognised by its content and not by its file name.

    Attributes:
        name: What messages call it.
        start: A regular expression that such a file begins with.
        mark: Bytes that such a file contains.
    """

    name: str
    start: bytes
    mark: bytes = b""

    def matches(self, path: AnyPath) -> bool:
        """Whether the file, which is not empty, is of this kind."""
        with (
            local_copy(path) as copy,
            copy.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            return re.match(self.start, content[:_HEAD_BYTES]) is not None and content.rfind(self.mark) >= 0


TRACE = Kind("a trace", rb"(Policy\s+)?Episode \d+( \(.*\))?, seed \d")
TABLE = Kind("a table of episodes", rb"episode,(name,)?seed,.*return,length,capped")
EVALUATIONS = Kind("a table of evaluations", rb"steps,episode,(name,)?seed,")
PAGE = Kind("a report", rb"<!doctype html>", b"<title>rlpolicy report</title>")
PLOT = Kind("a report's chart", rb"\x89PNG", b"Software\0Matplotlib")
VIDEOS = {".gif": Kind("a GIF", rb"GIF8"), ".mp4": Kind("an MP4 video", rb"(?s)....ftyp")}
EXPORTS = {
    ".onnx": Kind("an exported policy", rb"\x08", b"\n\x08rlpolicy\x12"),
    ".pt2": Kind("an exported policy", rb"PK", b"/extra/rlpolicy"),
}


def checked_output(path: PathOrUrl, kind: Kind, in_use: Iterable[PathOrUrl] = ()) -> AnyPath:
    """The absolute path to write, which an environment's `chdir` cannot move. Call this before the work.

    Args:
        path: It must be free or empty, or hold an output of the same `kind`.
        kind: What will be written.
        in_use: The command's inputs and its other outputs, where they could be of this kind.
    """
    path = as_path(path)
    real = resolved(path)
    try:
        if any(is_same_file(real, other) for other in in_use):
            raise ConfigError(f"Cannot write {path}: this command uses that file for something else. Choose another.")
        if real.exists() and not real.is_file():
            raise ConfigError(f"Cannot write {path}: it is not a regular file. Choose another place.")
        if real.exists() and real.stat().st_size and not kind.matches(real):
            raise ConfigError(f"{path} exists and is not {kind.name}, so it is not replaced. Choose another name.")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    return real


@contextmanager
def output_file(path: PathOrUrl, kind: Kind) -> Iterator[Path]:
    """`whole_file` for a `checked_output`."""
    with whole_file(checked_output(path, kind)) as temporary:
        yield temporary


def copy_file(source: AnyPath, target: AnyPath) -> None:
    """Copy a file, whole or not at all."""
    with local_copy(source) as file, whole_file(target, keep_suffix=False) as temporary:
        shutil.copyfile(file, temporary)


def set_aside(files: Sequence[AnyPath]) -> AnyPath:
    """Move files of one folder into a new `earlier_N` in it, and return that. They keep their names."""
    for number in itertools.count():
        folder = files[0].with_name(f"earlier_{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    for file in files:
        file.rename(folder / file.name)  # type: ignore[arg-type]
    return folder


def read_run_record(folder: AnyPath) -> dict[str, Any]:
    """The content of a run's `run.json`; empty if it has none. Raises `ValueError` if the file cannot be used."""
    path = folder / RUN_RECORD
    try:
        if not path.is_file():
            return {}
        if path.stat().st_size > _MAX_RECORD_BYTES:
            raise ValueError(f"it is larger than {_MAX_RECORD_BYTES:,} bytes")
        record = json.loads(path.read_bytes())
    except StorageError:  # it says nothing of the file
        raise
    except (OSError, RecursionError) as error:
        raise ValueError(str(error)) from error
    if not isinstance(record, dict) or record.get("format_version") != RUN_RECORD_VERSION:
        raise ValueError(f"it is not a run's record of format version {RUN_RECORD_VERSION}")
    return record


def update_run_record(folder: AnyPath, **fields: Any) -> None:
    """Set some fields of a run's `run.json`. A full disk is ignored here, because checkpoints report it."""
    try:
        record = read_run_record(folder)
    except ValueError:  # it holds no results, so a damaged one is replaced
        record = {}
    except StorageError:
        return
    updated = {"format_version": RUN_RECORD_VERSION} | record | fields
    if updated != record:
        with suppress(OSError), whole_file(folder / RUN_RECORD, keep_suffix=False) as temporary:
            temporary.write_text(json.dumps(updated, indent=1))
