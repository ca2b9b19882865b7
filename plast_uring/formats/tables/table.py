"""What a format with rows and columns offers for each of its files."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..._gather import copy_ranges
from ...errors import ArgumentError, PlastError, damaged, storage_error
from ...files import File

ALL = 2**62  # a row past any file's last
_NEVER_TOKENS = ("token_type_ids", "position_ids", "segment_ids")  # nor is any mask
_MAX_LISTED = 20


class Column(NamedTuple):
    type: str  # as the format spells it
    holds: Literal["tokens", "bytes", "text", "other"]  # "tokens" is any array of integers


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


class Table(Protocol):
    """One file. It holds nothing open, so it may be shared by threads and pickled."""

    @property
    def file(self) -> File: ...

    @property
    def settings(self) -> Any:
        """What an index says about the file, as plain JSON, or None."""

    @property
    def hashes(self) -> Mapping[str, str]:
        """Stored checksums of the whole file, in hex, by algorithm."""

    def outlined(self) -> "Table | None":
        """If the file's head alone tells where the tokens lie: a table that reads only that, and has zeros for them."""

    def columns(self) -> dict[str, Column]: ...

    def count(self) -> int:
        """The rows."""

    def row(self, number: int) -> dict[str, Any]:
        """All columns of a row, as plain values and arrays. Pickles and images stay bytes."""

    def tokens(self, column: str, dtype: np.dtype[Any] | None, start: int, stop: int) -> Iterator[TokenRows]:
        """The rows from an entry up to another, or to `ALL`. `dtype` is for a column of bytes."""

    def texts(self, column: str, start: int, stop: int) -> Iterator[list[bytes | None]]:
        """Any rows of a column of text, undecoded."""


def token_column(table: Table, wanted: str | None, dtype: np.dtype[Any] | None) -> str:
    columns, path = table.columns(), table.file.path
    listing = list_columns(columns)
    if wanted is None:
        fitting = [name for name, column in columns.items() if column.holds == "tokens"]
        fitting = [name for name in fitting if name not in _NEVER_TOKENS and not name.endswith("mask")]
        fitting = fitting or [name for name, column in columns.items() if column.holds == "bytes"]
        if len(fitting) > 1:
            raise ArgumentError(f"several columns of {path} could hold the tokens. Pass column=. It has {listing}.")
        if not fitting:
            raise ArgumentError(
                f"{path} has no column of tokens. It has {listing}. Text must go through pretokenize first, and a "
                "pickle is never loaded."
            )
        wanted = fitting[0]
    if wanted not in columns or columns[wanted].holds not in ("tokens", "bytes"):
        problem = "does not hold arrays of integers" if wanted in columns else "is not there"
        raise ArgumentError(f"column {wanted!r} of {path} {problem}. Pass another column=. It has {listing}.")
    if columns[wanted].holds == "bytes" and dtype is None:
        raise ArgumentError(
            f"column {wanted!r} of {path} holds bytes, and their type is not recorded. If they are tokens, pass "
            "dtype=; older releases of llm-foundry wrote 'int64'."
        )
    return wanted


def list_columns(columns: Mapping[str, Column]) -> str:
    names = [f"{name!r} ({column.type})" for name, column in columns.items()]
    return ", ".join(names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "") or "no columns"


@contextlib.contextmanager
def decoding(path: str) -> Iterator[None]:
    """Report a failure to parse, a library's or our own ValueError, as damage to the file."""
    try:
        yield
    except PlastError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise storage_error(error.errno, f"read {path}") from error
        reason = str(error).strip().partition("\n")[0].rstrip(".")[:300] or type(error).__name__
        raise damaged(path, reason) from error
