"""The files that extents refer to by number, in a form that compiled code reads without the GIL."""

import os
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

_NO_BLOCK = 2**64 - 1
_Series = Iterable[tuple[str, NDArray[np.int64]]]


class Files:
    """Paths, each with the size, inode and modification time (ns) it had when the dataset was opened.

    Blocks in the cache follow them. Those come in series: a stem, to which the block's number is added, and the sizes.
    """

    def __init__(self, files: Iterable[tuple[str, int, int, int]], series: _Series = ()) -> None:
        rows = list(files)
        known = np.array([[value % 2**64 for value in row[1:]] for row in rows], np.uint64)
        self._set([row[0] for row in rows], known.view(np.int64), series)

    @classmethod
    def from_columns(cls, paths: Sequence[str], known: NDArray[np.int64], series: _Series = ()) -> Self:
        """`known` has a row of the three numbers for each path."""
        files = cls.__new__(cls)
        files._set(paths, known, series)
        return files

    def _set(self, paths: Sequence[str], known: NDArray[np.int64], series: _Series) -> None:
        self.paths = paths
        names = bytearray(os.fsencode("\0".join(paths)) + b"\0")
        table = np.zeros((len(paths), 5), np.uint64)
        table[1:, 0] = np.flatnonzero(np.frombuffer(names, np.uint8) == 0)[:-1] + 1
        table[:, 1:4], table[:, 4] = known.view(np.uint64), _NO_BLOCK
        tables = [table]
        for stem, sizes in series:
            table = np.zeros((len(sizes), 5), np.uint64)
            table[:, 0], table[:, 1], table[:, 4] = len(names), sizes, np.arange(len(sizes))
            tables.append(table)
            names += os.fsencode(stem) + b"\0"
        self.names = bytes(names)
        self.table = np.concatenate(tables)  # rows of `Known` in _descriptors.pxd

    @property
    def total_bytes(self) -> int:
        return int(self.table[:, 1].sum())

    def path(self, file: int) -> str:
        start, *_, block = self.table[file].tolist()
        name = os.fsdecode(self.names[start : self.names.index(0, start)])
        return name if block == _NO_BLOCK else f"{name}{block}"
