"""The files that extents refer to by number, in a form that compiled code reads without the GIL."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

# The columns of `Known` in _descriptors.pxd.
_NAME, _SIZE, _MODIFIED, _CHANGED, _BLOCK, _CHECKED_SIZE, _SUMS_FILE, _SUMS_OFFSET, _SALT = range(9)
_NO_BLOCK = _UNWATCHED = -1


class Series(NamedTuple):
    """Blocks in the cache. In each one's file, the checksums follow the content."""

    stem: str  # to which a block's number is added
    file_sizes: NDArray[np.int64]
    content_sizes: NDArray[np.int64]
    salts: NDArray[np.uint64]


class Checks(NamedTuple):
    """Which files have checksums, with a sidecar for each of those; and what to do if a read does not match."""

    files: NDArray[np.intp]
    sidecars: Sequence[str]
    sidecar_sizes: NDArray[np.int64]
    offsets: NDArray[np.int64]
    salts: NDArray[np.uint64]
    read_again: Callable[[int, int, NDArray[np.uint8]], None]  # of file, offset and target: the right bytes, or raises


class Files:
    """Paths, each with the size and the times of modification and change (ns) it had when the dataset was opened.

    Blocks in the cache follow them, and then the sidecars. Without `checks`, no checksum is compared.
    """

    def __init__(self, files: Iterable[tuple[str, int, int, int]], checks: Checks | None = None) -> None:
        rows = list(files)
        self._set([row[0] for row in rows], np.array([row[1:] for row in rows], np.int64), (), checks)

    @classmethod
    def from_columns(
        cls, paths: Sequence[str], known: NDArray[np.int64], series: Iterable[Series] = (), checks: Checks | None = None
    ) -> Self:
        """`known` has a row of the three numbers for each path."""
        files = cls.__new__(cls)
        files._set(paths, known, series, checks)
        return files

    def _set(
        self, paths: Sequence[str], known: NDArray[np.int64], series: Iterable[Series], checks: Checks | None
    ) -> None:
        self.paths = paths
        names = bytearray()
        tables = [named := _rows(_add_names(names, paths), known[:, 0])]
        named[:, [_MODIFIED, _CHANGED]] = known[:, 1:]
        count = len(paths)
        for own in series:
            tables.append(table := _rows(_add_names(names, [own.stem]), own.file_sizes))
            table[:, _BLOCK] = np.arange(len(table))
            if checks:
                table[:, _CHECKED_SIZE] = table[:, _SUMS_OFFSET] = own.content_sizes
                table[:, _SUMS_FILE], table[:, _SALT] = count + table[:, _BLOCK], own.salts.view(np.int64)
            count += len(table)
        if checks:
            self.read_again, at = checks.read_again, checks.files
            tables.append(_rows(_add_names(names, checks.sidecars), checks.sidecar_sizes))
            named[at, _CHANGED], named[at, _CHECKED_SIZE] = _UNWATCHED, named[at, _SIZE]
            named[at, _SUMS_FILE], named[at, _SUMS_OFFSET] = count + np.arange(len(at)), checks.offsets
            named[at, _SALT] = checks.salts.view(np.int64)
        self.names = bytes(names)
        self.table = np.concatenate(tables)

    @property
    def total_bytes(self) -> int:
        return int(self.table[:, _SIZE].sum())

    @property
    def checked_bytes(self) -> int:
        return int(self.table[:, _CHECKED_SIZE].sum())

    def path(self, file: int) -> str:
        start, block = self.table[file, [_NAME, _BLOCK]].tolist()
        name = os.fsdecode(self.names[start : self.names.index(0, start)])
        return name if block == _NO_BLOCK else f"{name}{block}"


def _add_names(names: bytearray, paths: Sequence[str]) -> NDArray[np.intp]:
    """Returns where each begins."""
    added, first = os.fsencode("\0".join([*paths, ""])), len(names)
    names += added
    return np.append(first, first + np.flatnonzero(np.frombuffer(added, np.uint8) == 0) + 1)[:-1]


def _rows(name_offsets: Any, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    table = np.zeros((len(sizes), _SALT + 1), np.int64)
    table[:, _NAME], table[:, _SIZE], table[:, _CHANGED], table[:, _BLOCK] = name_offsets, sizes, _UNWATCHED, _NO_BLOCK
    return table
