"""The files that extents refer to by number, in a form that compiled code reads without the GIL."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._memory import sparse_zeros

# The columns of `Known` in _descriptors.pxd.
_NAME, _SIZE, _MODIFIED, _CHANGED, _BLOCK, _CHECKED_SIZE, _SUMS_FILE, _SUMS_OFFSET, _SALT = range(9)
_NO_BLOCK = _UNWATCHED = -1
_MAX_PATH = 4096


class BlockRoom(NamedTuple):
    """Numbers set aside for blocks in the cache. There may be millions, so each is described when it is used."""

    blocks: int = 0
    series: int = 0
    stem_bytes: int = 0  # of each series
    total_bytes: int = 0


class Series(NamedTuple):
    """Some blocks of one shard. In each one's file, the checksums follow the content."""

    number: int
    stem: str  # to which a block's place is added
    blocks: NDArray[np.int64]  # among those of all series
    places: NDArray[np.int64]  # within this one
    file_sizes: NDArray[np.int64]
    content_sizes: NDArray[np.int64]
    salts: NDArray[np.uint64]


_NO_ROOM = BlockRoom()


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
        self._set([row[0] for row in rows], np.array([row[1:] for row in rows], np.int64), _NO_ROOM, checks)

    @classmethod
    def from_columns(
        cls, paths: Sequence[str], known: NDArray[np.int64], room: BlockRoom = _NO_ROOM, checks: Checks | None = None
    ) -> Self:
        """Like the constructor, but `known` has each path's size, mtime and ctime as a row."""
        files = cls.__new__(cls)
        files._set(paths, known, room, checks)
        return files

    def _set(self, paths: Sequence[str], known: NDArray[np.int64], room: BlockRoom, checks: Checks | None) -> None:
        self._arguments = paths, known, room, checks
        self.paths = paths
        names, first_sidecar = bytearray(), len(paths) + room.blocks
        self.table = sparse_zeros((first_sidecar + (len(checks.files) if checks else 0), _SALT + 1), np.int64)
        named, sidecars = self.table[: len(paths)], self.table[first_sidecar:]
        named[...] = _rows(_add_names(names, paths), known[:, 0])
        named[:, [_MODIFIED, _CHANGED]] = known[:, 1:]
        if checks:
            self.read_again, at = checks.read_again, checks.files
            sidecars[...] = _rows(_add_names(names, checks.sidecars), checks.sidecar_sizes)
            named[at, _CHANGED], named[at, _CHECKED_SIZE] = _UNWATCHED, named[at, _SIZE]
            named[at, _SUMS_FILE], named[at, _SUMS_OFFSET] = first_sidecar + np.arange(len(at)), checks.offsets
            named[at, _SALT] = checks.salts.view(np.int64)
        self._first_stem = len(names)
        self.names = sparse_zeros(len(names) + room.series * (room.stem_bytes + 1), np.uint8)
        self.names[: len(names)] = np.frombuffer(names, np.uint8)
        self._own_bytes = int(named[:, _SIZE].sum() + sidecars[:, _SIZE].sum())
        self.checked_bytes = int(named[:, _CHECKED_SIZE].sum()) + (room.total_bytes if checks else 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Files.from_columns, self._arguments

    @property
    def total_bytes(self) -> int:
        return self._own_bytes + self._arguments[2].total_bytes

    def undescribed(self, blocks: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.compress(self.table[len(self.paths) + blocks, _SIZE] == 0, blocks)

    def describe(self, series: Series) -> None:
        """Blocks may be read from then on. Several threads may describe the same ones at once."""
        _, _, room, checks = self._arguments
        name, files = self._first_stem + series.number * (room.stem_bytes + 1), len(self.paths) + series.blocks
        self.names[name : name + room.stem_bytes] = np.frombuffer(os.fsencode(series.stem), np.uint8)
        rows = _rows(name, series.file_sizes)
        rows[:, _BLOCK] = series.places
        if checks:
            rows[:, _CHECKED_SIZE] = rows[:, _SUMS_OFFSET] = series.content_sizes
            rows[:, _SUMS_FILE], rows[:, _SALT] = files, series.salts.view(np.int64)
        self.table[files, _SIZE + 1 :], self.table[files, _NAME] = rows[:, _SIZE + 1 :], name
        self.table[files, _SIZE] = series.file_sizes  # last, since it tells other threads that the row is whole

    def path(self, file: int) -> str:
        start, block = self.table[file, [_NAME, _BLOCK]].tolist()
        name = os.fsdecode(self.names[start : start + _MAX_PATH].tobytes().partition(b"\0")[0])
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
