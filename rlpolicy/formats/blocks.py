"""What the readers of all formats share: their interface, the blocks of rows that they return, and the size limits."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rlpolicy.errors import DataError, RLPolicyError
from rlpolicy.formats.episodes import Origin
from rlpolicy.storage import as_path

BLOCK_BYTES = 8 << 20
"""Roughly how much of a file is in memory at once."""
MAX_CELL_BYTES = 256 << 20
"""The limit for one line of text, and for one cell or row after decompression."""
ROW_BITS = 40
"""A location is a file's number shifted left by this many bits, plus the number of a row in that file."""
MAX_DEPTH = 32
TOO_DEEP = f"it is nested past the limit of {MAX_DEPTH} levels"
EPISODE_ARRAYS = (
    "Arrays of [episode, time] need an end flag in each last step and nowhere else; or save each episode, without "
    "padding, in a file of its own."
)
ONE_STEP_A_ROW = (
    "If a row holds a whole episode, give it an episode id and one reward for each action. If it holds several "
    f"environments, save the data with one step a row. {EPISODE_ARRAYS}"
)
MAX_EXPANSION = 1000
"""How many times larger than its file the data may be. For text, which shrinks less, it is a quarter of that."""
FREE_EXPANSION_BYTES = 256 << 20
"""Data up to this size may come from a file of any size. For text, which takes longer to read, it is an eighth."""

ColumnFilter = Callable[[list[str]], list[str]]
"""Takes the names of a file's columns, and returns those that will be used."""


class NoStepsError(DataError):
    """A file holds something other than steps. It is ignored if it lies among files that do hold steps."""


@dataclass
class Block:
    """Consecutive rows of a file, with the file's own column names.

    Attributes:
        columns: Each is an `ArrowColumn`, a list with one value a row, or a tree of arrays. It may also be a function
            that returns one of these, so that a column that nobody uses is never loaded.
        row_numbers: Where each row is in the file, counted in the reader's `unit`.
        broken_rows: The cause for each row that could not be split into cells. Its cells are empty.
        env: Which environment the rows come from, if the file holds several side by side.
    """

    columns: dict[str, Any]
    row_numbers: np.ndarray
    broken_rows: dict[int, str] = field(default_factory=dict)
    env: str = ""


class Chunk(NamedTuple):
    """As much of a file as is read at once. `key` finds it again, and `fraction` is its share of the file."""

    key: Any
    blocks: list[Block]
    fraction: float


@dataclass(eq=False)
class FileReader(ABC):
    """Reads one file, or one Minari dataset. It keeps nothing open, so it can be sent to a worker process.

    Attributes:
        name: What messages call the file.
        origin: What the file says about its episodes.
        size: Its rows, bytes or episodes. It is only compared between readers of one class.
        column_names: Its columns, if it is a table with one step a row.
        unit: What messages call the things that `Block.row_numbers` count.
        decimal_mark: That of numbers written as text, or `""` if the file does not show it.
        list_columns: Those of `column_names` that hold lists, so that each row might be an episode.
        has_nested_steps: Whether each row is known to be one, because it was stored as a list of steps.
        whole_bytes: About what all its rows take in memory, or 0 if that is not known.
    """

    path: str
    name: str
    origin: Origin
    size: int = 0
    column_names: Sequence[str] = ()
    unit: str = "row"
    decimal_mark: str = ""
    list_columns: Sequence[str] = ()
    has_nested_steps: bool = False
    whole_bytes: int = 0

    @property
    def members(self) -> Sequence["FileReader"]:
        """The readers of the files that it reads."""
        return [self]

    @property
    def dialect(self) -> tuple[Any, ...]:
        """What is equal for files whose rows can be converted together."""
        origin = self.origin
        return type(self), origin.format, self.column_names, self.decimal_mark, origin.observation_space is None

    def stored_bytes(self) -> int:
        """The size of its files."""
        return sum(as_path(path).stat().st_size for path in {member.path for member in self.members})

    @abstractmethod
    def chunks(self, keys: Sequence[Any] | None = None, needed: ColumnFilter = list) -> Iterator[Chunk]:
        """Yield all chunks, or those with these keys. Columns that are not `needed` may be `None`."""


class DataFile(NamedTuple):
    """One file of a dataset.

    Attributes:
        number: Its position in the order of reading.
        partition: The columns that its folders' names give, as `episode=3` does in partitioned Parquet.
    """

    number: int
    reader: FileReader
    partition: Mapping[str, str | None]


@contextmanager
def file_errors(location: str) -> Iterator[None]:
    """Turn any error into a `DataError` that names `location`. For a damaged file, libraries raise every class."""
    try:
        yield
    except RLPolicyError:
        raise
    except ModuleNotFoundError as error:
        raise DataError(f"Reading {location} needs {error.name}: pip install 'rlpolicy[offline]'") from None
    except (PermissionError, FileNotFoundError) as error:
        raise DataError(f"Cannot read {location}: {error.strerror or error}.") from None
    except Exception as error:
        raise DataError(f"{location} is cut off or corrupt: {describe_error(error)}.") from error


def describe_error(error: Exception) -> str:
    """An error's text on one line, without the control characters that a file may have put there."""
    text = " ".join(str(error).split())
    if isinstance(error, KeyError) and " " not in text:
        text += " is missing"
    text = "".join(letter if letter.isprintable() else "?" for letter in text[:300])
    return text.rstrip(".") or type(error).__name__


def check_expansion(name: str, expanded: float, stored: Callable[[], float], is_text: bool = False) -> None:
    """Refuse data whose `expanded` bytes are far more than the `stored` ones that they come from."""
    free, limit = (FREE_EXPANSION_BYTES // 8, MAX_EXPANSION // 4) if is_text else (FREE_EXPANSION_BYTES, MAX_EXPANSION)
    if expanded > free and os.environ.get("RLPOLICY_ALLOW_EXPANSION") != "1" and expanded > limit * stored():
        raise DataError(
            f"{name} expands past the limit of {limit:,} times its stored size. If it is real data, such as nearly "
            "blank images, set the environment variable RLPOLICY_ALLOW_EXPANSION=1."
        )


def check_space_size(shape: Sequence[int]) -> None:
    """Refuse a declared space whose bounds alone would fill the memory."""
    if math.prod(int(size) for size in shape) > MAX_CELL_BYTES // 16:
        raise ValueError(f"it declares a space past the limit of {MAX_CELL_BYTES // 16:,} numbers")
