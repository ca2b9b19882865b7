"""A file and a folder, local or remote. Each knows its server, and leads to its neighbours on that same server."""

import json
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._memory import mapped_file
from ..errors import DataError, damaged, trying_to
from . import paths
from .remote import Object, ObjectReader, Tree, Url


class Stat(NamedTuple):
    """The fields of `os.stat_result` that we use."""

    st_size: int
    st_ino: int
    st_mtime_ns: int
    st_ctime_ns: int


Status = os.stat_result | Stat | Object


class File(NamedTuple):
    """A file as it was when the dataset was opened. Reading fails if the file has changed since."""

    path: str
    status: Status

    @staticmethod
    def at(path: str) -> "File":
        if tree := paths.server_of(path):
            found = (isinstance(path, Url) and path.object) or tree.find(str(path))
            return File(Url(path, tree, found), found)
        with trying_to(f"open {path}"):
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{path} is not a regular file. Name a file on disk, not a folder, pipe or device.")
        return File(path, status)

    @staticmethod
    def promised(path: str, size: int) -> "File":
        """Like `at`, for a file whose size a manifest gives. At a URL that saves a request. The caller checks it."""
        tree = paths.server_of(path)
        return File.at(Url(path, tree, tree.promised(str(path), size)) if tree else path)

    @property
    def size(self) -> int:
        return self.status.st_size

    @property
    def stamp(self) -> list[int]:
        """Changes with the content, even if the time of modification is put back."""
        return [self.status.st_size, self.status.st_mtime_ns, self.status.st_ctime_ns]

    @property
    def folder(self) -> "Folder":
        return Folder.around(self.path)

    def sidecar(self, suffix: str) -> "File | None":
        """The file beside this one whose name has this added, if there is one."""
        path = paths.swap_suffix(self.path, "", suffix)
        return File.at(path) if paths.exists(path) else None

    def read(self, offset: int = 0, length: int = 2**62) -> bytes:
        """Fewer bytes where the file ends sooner, so a length from an index cannot cause a huge allocation."""
        content = bytearray(max(0, min(length, self.size - offset)))
        if content:
            self.read_into(offset, memoryview(content))
        return bytes(content)

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill all of `out`."""
        if isinstance(self.status, Object):
            if offset + out.nbytes > self.size:
                raise _changed(f"{self.path} at byte {offset}")
            out.cast("B")[:] = self.status.read(offset, offset + out.nbytes)
            return
        with trying_to(f"read {self.path} at byte {offset}"), open(self.path, "rb", buffering=0) as file:
            file.seek(offset)
            while out.nbytes and (count := file.readinto(out)):
                out = out[count:]
            same = self._is_still(os.fstat(file.fileno()))  # afterwards: a write moves the times before any byte
        if out.nbytes or not same:
            raise _changed(f"{self.path} at byte {offset}")

    def read_json(self) -> Any:
        content = self.read()
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as error:
            raise damaged(self.path, f"it is not valid JSON ({error})") from None

    def mapped(self) -> NDArray[np.uint8]:
        """The whole file, mapped read-only."""
        if not self.size:
            return np.empty(0, np.uint8)
        if isinstance(self.status, Object):
            return self.status.mapped()
        with trying_to(f"read {self.path}"), open(self.path, "rb", buffering=0) as file:
            if not self._is_still(os.fstat(file.fileno())):
                raise _changed(self.path)
            return mapped_file(file.fileno(), self.size)

    def for_arrow(self) -> Any:
        """An open file for pyarrow, which reads it without the GIL."""
        import pyarrow as pa

        if isinstance(self.status, Object):
            return pa.PythonFile(ObjectReader(self.status, read_ahead=False), "r")
        with trying_to(f"read {self.path}"):
            opened = pa.OSFile(os.fsencode(self.path))
        if not self._is_still(os.fstat(opened.fileno())):
            opened.close()
            raise _changed(self.path)
        return opened

    def local_path(self) -> str:
        """A path on the local disk, for a library that opens the file itself. A remote file is downloaded."""
        if isinstance(self.status, Object):
            return self.status.local_path()
        if not self._is_still(File.at(self.path).status):
            raise _changed(self.path)
        return self.path

    def _is_still(self, now: Status) -> bool:
        """The inode's number tells nothing: ext4 reuses it for a new file, and some mounts renumber an old one."""
        return [now.st_size, now.st_mtime_ns, now.st_ctime_ns] == self.stamp


@dataclass(frozen=True)
class Folder:
    """A local or remote folder, which need not exist. `folder / name` gives a path on the same server."""

    path: str
    server: Tree | None = None

    def __post_init__(self) -> None:
        if self.server:
            object.__setattr__(self, "path", Url(self.path, self.server))

    @staticmethod
    def at(path: str) -> "Folder":
        return Folder(path, paths.server_of(path))

    @staticmethod
    def around(path: str) -> "Folder":
        return Folder(os.path.dirname(path), paths.server_of(path))

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> str:
        return self.paths_of([name])[0]

    @property
    def parent(self) -> "Folder":
        return Folder(os.path.dirname(self.path), self.server)

    def has(self, name: str) -> bool:
        return paths.exists(self / name)

    def file(self, name: str) -> File:
        return File.at(self / name)

    def names(self) -> list[str]:
        if self.server:
            return self.server.names(str(self))
        with trying_to(f"list {self}"):
            return os.listdir(self.path)

    def subfolders(self) -> set[str]:
        """The names of the folders in it, without a system call for each file."""
        if self.server:
            return {name for name in self.names() if paths.is_folder(self / name)}
        with trying_to(f"list {self}"), os.scandir(self.path) as entries:
            return {entry.name for entry in entries if entry.is_dir()}

    def paths_of(self, names: Iterable[str]) -> list[str]:
        prefix = os.path.join(self.path, "")
        joined = [prefix + name for name in names]
        return [Url(path, self.server) for path in joined] if self.server else joined

    def inside(self, name: Any) -> str:
        """The path of a file that an index names. Links are followed, as the Hub's cache consists of them."""
        if not isinstance(name, str) or not name.isprintable() or {"", ".."} & set(name.split("/")):
            raise ValueError(f"{name!r} is not the name of a file inside the dataset's folder")
        return self / os.path.normpath(name)


def _changed(place: str) -> DataError:
    return DataError(
        f"cannot read {place}: the file was truncated, replaced, written to or touched after the dataset was opened. "
        "Check that it is the right file, and open the dataset again."
    )
