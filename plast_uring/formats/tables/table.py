"""What a format with rows and columns offers for each of its files."""

import abc
import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._gather import copy_ranges
from ...errors import PlastError, RangeError, damaged, storage_error
from ...files import File
from .columns import Column, Way

ALL = 2**62  # a row past any file's last
BATCH_ROWS = 512  # where we may choose how many to decode at once: documents may be long


class TokenRows(NamedTuple):
    """The tokens of consecutive rows, where they lie in some bytes."""

    content: NDArray[np.uint8]
    offsets: NDArray[np.int64]  # in bytes, and rising
    lengths: NDArray[np.int64]  # in tokens
    dtype: np.dtype[Any]
    base: int | None  # where `content` lies in the file, unless it had to be decoded
    entry: bool = True  # whether reading can begin with these rows

    def joined(self) -> NDArray[np.uint8]:
        sizes = self.lengths * self.dtype.itemsize
        places, total = np.cumsum(sizes) - sizes, int(sizes.sum())
        if len(sizes) and np.array_equal(places + self.offsets[0], self.offsets):
            return self.content[self.offsets[0] : self.offsets[0] + total]
        tokens = np.empty(total, np.uint8)
        copy_ranges(self.content, self.offsets, sizes, tokens, places)
        return tokens


class Texts(NamedTuple):
    """The undecoded texts of consecutive rows, where they lie in some bytes."""

    content: memoryview
    starts: NDArray[np.integer[Any]]
    ends: NDArray[np.integer[Any]]
    first_row: int
    nulls: Container[int] = ()  # counted from the first row


class Section(NamedTuple):
    """Rows at whose first one reading can begin."""

    first_row: int
    rows: int
    size: int  # about how many bytes they have, unpacked


LazyRows = tuple[int, Callable[[], list[dict[str, Any]]]]  # how many there are, and what decodes them


@dataclass(frozen=True)
class Table(abc.ABC):
    """One file. It holds nothing open, so it may be shared by threads and pickled."""

    file: File
    settings: Any = None  # what an index says about the file, as plain JSON

    @abc.abstractmethod
    def all_columns(self) -> list[Column]:
        """A column that holds columns is followed by those."""

    @abc.abstractmethod
    def count(self) -> int:
        """The rows."""

    @abc.abstractmethod
    def tokens(self, column: str, dtype: np.dtype[Any] | None, start: int, stop: int) -> Iterator[TokenRows]:
        """The rows from an entry up to another, or to `ALL`. `dtype` is for a column of bytes."""

    @abc.abstractmethod
    def texts(self, way: Way, start: int, stop: int) -> Iterator[Texts]:
        """Any rows of a column of text."""

    @abc.abstractmethod
    def rows(self, names: Sequence[str], start: int) -> Iterator[LazyRows]:
        """These columns as plain values, from the start of a section on. The parts do not depend on which."""

    @abc.abstractmethod
    def _row(self, number: int) -> dict[str, Any]: ...

    @property
    def hashes(self) -> Mapping[str, str]:
        """Stored checksums of the whole file, in hex, by algorithm."""
        return {}

    def sections(self) -> list[Section]:
        return [Section(0, self.count(), self.file.size)]

    def outlined(self) -> "Table | None":
        """A table that reads only the file's head and gives zeros for tokens, if the head shows where rows lie.

        A scan uses it to avoid downloading a remote file.
        """
        return None

    def columns(self) -> dict[str, Column]:
        """The columns by name, without those that only hold nested columns."""
        columns = [column for column in self.all_columns() if column.holds != "columns"]
        if len(by_name := {column.name: column for column in columns}) < len(columns):
            raise damaged(self.file.path, "two columns have the same name")
        return by_name

    def row(self, number: int) -> dict[str, Any]:
        """All columns of a row, as plain values and arrays. Pickles and images stay bytes."""
        if not 0 <= number < self.count():
            raise RangeError(f"{self.file.path} has no row {number}")
        with decoding(self.file.path):
            return self._row(number)

    def _lazily(self, count: int, decode: Callable[[int, int], list[dict[str, Any]]]) -> Iterator[LazyRows]:
        """Split `count` rows into batches that are decoded on demand. `decode` gets a batch's start and stop."""

        def part(start: int, stop: int) -> list[dict[str, Any]]:
            with decoding(self.file.path, MemoryError):
                return decode(start, stop)

        for start, stop in itertools.pairwise([*range(0, count, BATCH_ROWS), count]):
            yield stop - start, functools.partial(part, start, stop)

    def check(self, columns: list[Column]) -> None:
        """Read these columns, as far as that would show damage."""
        for column in columns:
            if column.holds == "text":
                collections.deque(self.texts(column.way, 0, ALL), 0)


@contextlib.contextmanager
def decoding(path: str, *unrelated: type[Exception]) -> Iterator[None]:
    """Report a failure to parse, a library's or our own ValueError, as damage to the file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (PlastError, *unrelated)):
            raise
        if isinstance(error, OSError) and error.errno:
            raise storage_error(error.errno, f"read {path}") from error
        reason = str(error).strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__
        raise damaged(path, reason) from error
