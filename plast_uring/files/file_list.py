"""Many files as columns. A Python object and a Python system call for each of 100,000 would take seconds."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._gather import copy_ranges
from . import _probe, parallel
from .checksums import CheckedFile, Checksums
from .file import File, Stat, Status
from .paths import any_remote
from .remote import Url

_PARTS = 32  # into which the files are cut for the threads
_MIN_PART = 16


class Sidecars(NamedTuple):
    """The `Checksums` of each file in a list, as columns."""

    files: "FileList"
    offsets: NDArray[np.int64]  # -1 for a file without checksums, whose other columns mean nothing
    salts: NDArray[np.uint64]


class FileList:
    """Files as they were when the dataset was opened."""

    def __init__(self, paths: Sequence[str], table: NDArray[np.int64], sidecars: Sidecars | None = None) -> None:
        self.paths = paths  # those of remote files are `Url`s, which know their objects
        self.table = table  # a row of `Stat` for each
        self.sidecars = sidecars

    @staticmethod
    def of(files: Sequence[File]) -> "FileList":
        found = FileList([f.path for f in files], np.array([row(f.status) for f in files], np.int64).reshape(-1, 4))
        if any(isinstance(file, CheckedFile) for file in files):
            own = [f.checksums if isinstance(f, CheckedFile) else Checksums(f, -1, 0) for f in files]
            sidecars, offsets, salts = zip(*own, strict=True)
            found.sidecars = Sidecars(FileList.of(sidecars), np.array(offsets, np.int64), np.array(salts, np.uint64))
        return found

    @staticmethod
    def joined(parts: "Sequence[FileList]") -> "FileList":
        whole = FileList([path for part in parts for path in part.paths], np.concatenate([p.table for p in parts]))
        if any(part.sidecars for part in parts):
            own = [p.sidecars or Sidecars(p, np.full(len(p), -1), np.zeros(len(p), np.uint64)) for p in parts]
            files, offsets, salts = zip(*own, strict=True)
            whole.sidecars = Sidecars(FileList.joined(files), np.concatenate(offsets), np.concatenate(salts))
        return whole

    def first(self, count: int) -> "FileList":
        own = self.sidecars and Sidecars(
            self.sidecars.files.first(count), self.sidecars.offsets[:count], self.sidecars.salts[:count]
        )
        return FileList(self.paths[:count], self.table[:count], own)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> File:
        """A `CheckedFile`, if it has checksums."""
        path, (size, inode, *times) = self.paths[number], self.table[number].tolist()
        file = File.at(path) if isinstance(path, Url) else File(path, Stat(size, inode % 2**64, *times))
        if self.sidecars is None or self.sidecars.offsets[number] < 0:
            return file
        files, offsets, salts = self.sidecars
        return CheckedFile.of(file, Checksums(files[number], int(offsets[number]), int(salts[number])))

    @property
    def are_checked(self) -> NDArray[np.bool_]:
        return np.zeros(len(self), np.bool_) if self.sidecars is None else self.sidecars.offsets >= 0

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self.table[:, 0]

    @functools.cached_property
    def is_remote(self) -> bool:
        return any_remote(self.paths)

    def read(self, offsets: Any, lengths: Any) -> NDArray[np.uint8]:
        """Ranges that lie within their files, joined. Both arguments broadcast to a row of them for each file."""
        offsets, lengths, _ = np.broadcast_arrays(offsets, lengths, self.table[:, :1])
        places = np.cumsum(lengths).reshape(lengths.shape) - lengths
        out = np.empty(int(lengths.sum()), np.uint8)
        self._fill(np.stack([offsets, lengths, places], axis=2).astype(np.int64, copy=False), out)
        return out

    def heads(self, length: int) -> NDArray[np.uint8]:
        """A row with each file's first bytes, and zeros past its end."""
        out = np.zeros((len(self), length), np.uint8)
        out[np.arange(length) < self.table[:, :1]] = self.read(0, np.minimum(self.table[:, :1], length))
        return out

    def _fill(self, ranges: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        def read_part(part: slice) -> None:
            if (
                remote
                or self.sidecars
                or not _probe.read(_names(self.paths[part]), self.table[part], ranges[part], out)
            ):
                for number in range(len(self))[part]:
                    file = self[number]
                    for offset, length, place in ranges[number].tolist():
                        file.read_into(offset, out[place : place + length].data)

        remote = self.is_remote
        _in_parts(read_part, len(self), remote)


class Loaded(FileList):
    """The same files, read whole and once."""

    def __init__(self, files: FileList) -> None:
        super().__init__(files.paths, files.table)
        self._content = files.read(0, files.table[:, :1])

    def _fill(self, ranges: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        offsets = ranges[:, :, 0] + (np.cumsum(self.sizes) - self.sizes)[:, None]
        copy_ranges(self._content, offsets.ravel(), ranges[:, :, 1].ravel(), out, ranges[:, :, 2].ravel())


def find(paths: Sequence[str], listed_sizes: NDArray[np.int64] | None = None) -> FileList:
    """Like `File.at` for each; or `File.promised`, given the sizes from a manifest. The caller compares those."""
    found = FileList(own := list(paths), np.empty((len(paths), 4), np.int64))

    def look(part: slice) -> None:
        if remote or not _probe.look(_names(own[part]), found.table[part]):
            for number in range(len(own))[part]:
                path = own[number]
                file = File.at(path) if listed_sizes is None else File.promised(path, int(listed_sizes[number]))
                own[number], found.table[number] = file.path, row(file.status)

    remote = found.is_remote
    if remote and listed_sizes is not None:  # nothing is asked of the server
        look(slice(None))
    else:
        _in_parts(look, len(own), remote)
    return found


def row(status: Status) -> list[int]:
    fields = status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
    return [(value + 2**63) % 2**64 - 2**63 for value in fields]


def _in_parts(function: Callable[[slice], None], count: int, remote: bool) -> None:
    size = 1 if remote else max(_MIN_PART, -(-count // _PARTS))
    list(parallel.in_order(function, [slice(first, first + size) for first in range(0, count, size)], remote))


def _names(paths: Sequence[str]) -> bytes:
    return os.fsencode("\0".join(paths)) + b"\0"
