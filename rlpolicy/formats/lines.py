"""Text files, plain or compressed, read in runs of whole lines."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from rlpolicy.errors import DataError
from rlpolicy.formats import blocks

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}
_OPENERS |= {b"BZh%d" % level: bz2.open for level in range(1, 10)}
_WIDE = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MAX_QUOTED_LINES = 10_000


def encoding_of(head: bytes) -> str:
    """The encoding of a text that begins with these bytes."""
    return next((name for mark, name in _WIDE.items() if head.startswith(mark)), "utf-8-sig")


@dataclass
class TextFile:
    """A file, or a member of a zip file. Any line ends and any encoding with a byte-order mark become `\\n` and UTF-8.

    Attributes:
        size: Its bytes on disk, or those of the member once unpacked.
    """

    path: str
    member: str | None
    size: int

    @classmethod
    def at(cls, path: str) -> "TextFile":
        """The file at `path`."""
        return cls(path, None, os.path.getsize(path))

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.path if self.member is None else f"{self.path} ({self.member!r:.200})"

    @contextmanager
    def _open(self) -> Iterator[tuple[io.TextIOWrapper, Any]]:
        """The text, and the bytes whose position tells how much of `size` has been read."""
        with ExitStack() as stack:
            raw: Any = stack.enter_context(open(self.path, "rb"))
            if self.member is not None:
                raw = stack.enter_context(stack.enter_context(zipfile.ZipFile(raw)).open(self.member))
            opener = next((opener for mark, opener in _OPENERS.items() if raw.peek(8).startswith(mark)), None)
            data = stack.enter_context(opener(raw)) if opener else raw
            # Bytes of another encoding stay apart from each other, so ids do not merge; numbers have none.
            yield stack.enter_context(io.TextIOWrapper(data, encoding_of(data.peek(4)), "backslashreplace")), raw

    def _rest_of_line(self, text: io.TextIOWrapper, number: int) -> str:
        line = text.readline(blocks.MAX_CELL_BYTES + 1)
        if len(line) > blocks.MAX_CELL_BYTES:
            raise DataError(f"{self.name}, line {number}, is past the limit of {blocks.MAX_CELL_BYTES >> 20} MB.")
        return line

    def head(self, size: int = 1 << 16) -> str:
        """About `size` characters from the beginning, in whole lines."""
        with self._open() as (text, _):
            start = text.read(size)
            if start[:1000].count("\0") > 2:
                raise DataError(
                    f"{self.name} is not text, Parquet, Arrow, HDF5 or .npz. If it is text, save it as UTF-8."
                )
            return start + self._rest_of_line(text, start.count("\n") + 1)

    def runs(self, keys: Sequence[Any] | None, skip: int = 0, quoted: bool = False) -> Iterator[tuple[Any, str, float]]:
        """The key, text and share of each run after the first `skip` lines. A key ends with the first line's number.

        With `quoted`, a run does not end between double quotes.
        """
        with self._open() as (text, raw):
            for number in range(skip):
                self._rest_of_line(text, number + 1)
            line, pending = skip + 1, None if keys is None else list(keys)[::-1]
            while pending is None or pending:
                if pending is not None and (key := pending.pop())[1] != line:
                    text.seek(key[0])
                    line = key[1]
                position, before = text.tell() if pending is None else key[0], raw.tell()
                if not (run := text.read(blocks.BLOCK_BYTES // 2)):
                    return
                parts = [run, self._rest_of_line(text, line + run.count("\n"))]
                is_open = quoted and (run.count('"') + parts[1].count('"')) % 2
                while is_open and parts[-1] and len(parts) < _MAX_QUOTED_LINES:
                    parts.append(self._rest_of_line(text, line + len(parts)))
                    is_open ^= parts[-1].count('"') % 2
                run = "".join(parts)
                used = len(run) if text.buffer is raw else raw.tell() - (0 if line == skip + 1 else before)
                yield (position, line), run, max(used, 1) / max(self.size, 1)
                line += run.count("\n")
