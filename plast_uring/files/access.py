"""The only way from a format's module to its files, be they local or remote."""

import os
import stat
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from .._memory import mapped_file
from ..errors import DataError, trying_to
from .remote import Object, Url, tree_of
from .remote import is_url as is_url
from .remote.stream import Stream


class Stat(NamedTuple):
    """The fields of `os.stat_result` that we use."""

    st_size: int
    st_ino: int
    st_mtime_ns: int
    st_ctime_ns: int


Status = os.stat_result | Stat | Object


class File(NamedTuple):
    """A file as it was when the dataset was opened. Reading it fails once it is another."""

    path: str
    status: Status

    @property
    def size(self) -> int:
        return self.status.st_size

    @property
    def stamp(self) -> list[int]:
        """Changes with the content, even if the time of modification is put back."""
        return [self.status.st_size, self.status.st_mtime_ns, self.status.st_ctime_ns]

    def read(self, offset: int, length: int) -> bytes:
        """Fewer bytes where the file ends sooner, so a length from an index cannot cause a huge allocation."""
        content = bytearray(max(0, min(length, self.size - offset)))
        if content:
            read_exactly(self.path, offset, memoryview(content), self.status)
        return bytes(content)

    def mapped(self) -> NDArray[np.uint8]:
        return mapped(self.path, self.status) if self.size else np.empty(0, np.uint8)

    def for_arrow(self) -> Any:
        """An open file for pyarrow, which reads it without the GIL."""
        import pyarrow as pa

        if isinstance(self.status, Object):
            return pa.PythonFile(Stream(self.status, read_ahead=False), "r")
        with trying_to(f"read {self.path}"):
            opened = pa.OSFile(os.fsencode(self.path))
        if not _is_same(os.fstat(opened.fileno()), self.status):
            opened.close()
            raise _changed(self.path)
        return opened

    def local_path(self) -> str:
        """For a library that opens the file itself."""
        if isinstance(self.status, Object):
            return self.status.local_path()
        if not _is_same(file_status(self.path), self.status):
            raise _changed(self.path)
        return self.path


def find(path: str) -> File:
    if is_url(path):
        url = path if isinstance(path, Url) else tree_of(path).find(path)
        return File(url, url.object)
    return File(path, file_status(path))


def find_listed(path: str, size: int) -> File:
    """A file to which the manifest beside it gives this size. The caller compares."""
    return find(tree_of(path).promised(path, size) if is_url(path) else path)


def return_to(path: str) -> None:
    """Have the names around a file that was found earlier lead to its server, whatever this thread opened since."""
    if isinstance(path, Url):
        tree_of(path)


def exists(path: str) -> bool:
    return tree_of(path).exists(path) if is_url(path) else os.path.lexists(path)


def is_folder(path: str) -> bool:
    return tree_of(path).is_folder(path) if is_url(path) else os.path.isdir(path)


def listing(folder: str) -> list[str]:
    prefix = os.path.join(folder, "")
    if is_url(folder):
        return [prefix + name for name in tree_of(folder).names(folder)]
    with trying_to(f"list {folder}"):
        return [prefix + name for name in os.listdir(folder)]


def head(path: str, length: int) -> bytes:
    return find(path).read(0, length)


def read_json(path: str) -> Any:
    file = find(path)
    try:
        return orjson.loads(file.read(0, file.size).removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise damaged(path, f"it is not JSON ({error})") from None


def inside(folder: str, name: Any) -> str:
    """The path of a file that an index names. Links are followed, as the Hub's cache consists of them."""
    if not isinstance(name, str) or not name.isprintable() or {"", ".."} & set(name.split("/")):
        raise ValueError(f"{name!r} is not the name of a file inside the dataset's folder")
    return os.path.join(folder, os.path.normpath(name))


def file_status(path: str) -> Status:
    if is_url(path):
        return find(path).status
    with trying_to(f"open {path}"):
        status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise DataError(f"{path} is not a regular file. Name a file on disk, not a folder, pipe or device.")
    return status


def read_exactly(path: str, offset: int, out: memoryview, known: Status) -> None:
    """Fill `out` from a file, which must still be the one that `known` describes."""
    if isinstance(known, Object):
        if offset + out.nbytes > known.st_size:
            raise _changed(f"{path} at byte {offset}")
        out.cast("B")[:] = known.read(offset, offset + out.nbytes)
        return
    with trying_to(f"read {path} at byte {offset}"), open(path, "rb", buffering=0) as file:
        same = _is_same(os.fstat(file.fileno()), known)
        file.seek(offset)
        while same and out.nbytes and (count := file.readinto(out)):
            out = out[count:]
    if out.nbytes:
        raise _changed(f"{path} at byte {offset}")


def mapped(path: str, known: Status) -> NDArray[np.uint8]:
    """A read-only mapping of a file that is not empty, which must still be the one that `known` describes."""
    if isinstance(known, Object):
        return known.mapped()
    with trying_to(f"read {path}"), open(path, "rb", buffering=0) as file:
        if not _is_same(os.fstat(file.fileno()), known):
            raise _changed(path)
        return mapped_file(file.fileno(), known.st_size)


def damaged(path: str, reason: str) -> DataError:
    return DataError(f"{path} is damaged: {reason}. Copy it again, or write it again.")


def _is_same(now: Status, known: Status) -> bool:
    return now.st_size == known.st_size and (now.st_ino == known.st_ino or now.st_mtime_ns == known.st_mtime_ns)


def _changed(place: str) -> DataError:
    return DataError(
        f"cannot read {place}: the file was truncated or replaced after the dataset was opened. "
        "Restore it, and open the dataset again."
    )
