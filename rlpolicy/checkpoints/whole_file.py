"""Writing a file whole or not at all."""

import errno
import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlpolicy.checkpoints.locks import locked


@contextmanager
def whole_file(path: Path, keep_suffix: bool = True) -> Iterator[Path]:
    """An empty file beside `path`. It replaces `path` if the context ends without an error.

    Args:
        path: The file to write.
        keep_suffix: For writers that choose a format by it. Without it, `*.ckpt` never finds half a file.
    """
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    temporary = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.tmp{path.suffix * keep_suffix}")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(path)
    temporary.touch()
    try:
        with locked(temporary):
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can; where it can, the new name outlasts a power cut
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_leftovers(path: Path) -> None:
    """Remove what killed writers left of `path`, and of the files that are named after it."""
    for leftover in path.parent.glob(f".{glob.escape(path.stem)}*.{'[0-9a-f]' * 8}.tmp*"):
        with locked(leftover) as is_ours, suppress(OSError):
            if is_ours:
                leftover.unlink()
