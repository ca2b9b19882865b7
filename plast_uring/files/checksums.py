"""Files that have a checksum for each block of 512 bytes, and reads that are compared with those.

The checksums lie in another file, the sidecar, as a little-endian uint32 for each block. Each is the block's CRC-32C,
XORed with a mask that is made from the block's number and a salt, the hash of the whole file. So an intact block fails
too if it comes from another file or place.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._checksum import BLOCK
from ..errors import DataError
from .crc import size_for, whole_blocks, wrong_blocks
from .file import File, Status
from .remote import Object
from .remote.objects import PAGE_BYTES
from .remote.store import Range

_MAX_HELD_BYTES = 2**16  # of a mapped file's checksums. More are mapped too
_STEP_BYTES = 2**22


class Checksums(NamedTuple):
    """Where one file's checksums lie: the sidecar, their offset in it, and the file's salt."""

    sidecar: File
    offset: int
    salt: int


class _AnyCopy(File):
    """A file whose time stamps are ignored, since checksums vouch for it. `touch` or a good copy does no harm."""

    def _is_still(self, now: Status) -> bool:
        return now.st_size == self.size


class CheckedFile(_AnyCopy):
    """`read`, `read_into` and `parts` give only bytes that match. A mismatch is read once more, past all caches.

    What `mapped` gives is not checked: use `checked_mapping`.
    """

    checksums: Checksums

    @staticmethod
    def of(file: File, checksums: Checksums) -> "CheckedFile":
        checked = CheckedFile(*file)
        checked.checksums = checksums._replace(sidecar=_AnyCopy(*checksums.sidecar))
        return checked

    def read_into(self, offset: int, out: memoryview) -> None:
        out, done = out.cast("B"), 0
        while done < len(out):
            count = min(len(out) - done, _STEP_BYTES - (offset + done) % _STEP_BYTES)
            start, stop = whole_blocks(offset + done, offset + done + count, max(self.size, offset + len(out)))
            content = np.empty(stop - start, np.uint8)
            super().read_into(start, content.data)
            content = self._mended(content, start, self._stored(start, stop))
            out[done : done + count] = content[offset + done - start :][:count].data
            done += count

    def parts(self, wanted: Range, page_bytes: int) -> Iterator[NDArray[np.uint8]]:
        """As `Object.parts`, for a remote file. The cache keeps the checksums, in pages of this size."""
        assert isinstance(self.status, Object)
        start, stop = whole_blocks(wanted.start, wanted.stop, self.size)
        stored = self._stored(start, stop, page_bytes)  # now, since taking the parts must need no room in the cache

        def checked(parts: Iterable[Any]) -> Iterator[NDArray[np.uint8]]:
            at, begun = start, b""
            for part in parts:
                content = np.frombuffer(begun + bytes(part) if begun else part, np.uint8)
                whole = len(content) if at + len(content) == stop else len(content) - len(content) % BLOCK
                begun, own = content[whole:].tobytes(), stored[size_for(at - start) : size_for(at - start + whole)]
                yield self._mended(content[:whole], at, own, page_bytes)[max(0, wanted.start - at) : wanted.stop - at]
                at += whole

        return checked(self.status.parts(wanted._replace(start=start, stop=stop)))

    def checked_mapping(self) -> "CheckedMapping":
        sidecar, offset, _ = self.checksums
        if isinstance(sidecar.status, Object) or size_for(self.size) <= _MAX_HELD_BYTES:
            stored = np.frombuffer(self._stored(0, self.size), np.uint8)
        else:
            stored = sidecar.mapped()[offset : offset + size_for(self.size)]
        return CheckedMapping(self, self.mapped(), stored)

    def check_afresh(self) -> None:
        """Raise if any block is wrong. If none is, the next mapping is free of whatever a cache had wrong."""
        _forget(self, 0, self.size)
        _forget(self.checksums.sidecar, *self._in_sidecar(0, self.size))
        for start in range(0, self.size, _STEP_BYTES):
            self.read(start, _STEP_BYTES)

    def _in_sidecar(self, start: int, stop: int) -> tuple[int, int]:
        return self.checksums.offset + size_for(start), self.checksums.offset + size_for(stop)

    def _stored(self, start: int, stop: int, page_bytes: int = PAGE_BYTES) -> bytes:
        sidecar, (first, end) = self.checksums.sidecar, self._in_sidecar(start, stop)
        if not isinstance(remote := sidecar.status, Object):
            return sidecar.read(first, end - first)
        pages = b"".join(remote.kept(*page) for page in _pages(sidecar, first, end, page_bytes))
        return pages[first % page_bytes :][: end - first]

    def _mended(
        self, content: NDArray[np.uint8], start: int, stored: Any, page_bytes: int = PAGE_BYTES
    ) -> NDArray[np.uint8]:
        """Whole blocks as they are, if they match. If not, those of a second reading, or an error."""
        sidecar, _, salt = self.checksums
        if not len(wrong_blocks(content, start, stored, salt)):
            return content
        stop = start + len(content)
        first, end = self._in_sidecar(start, stop)
        for page in _pages(sidecar, first, end, page_bytes):
            _forget(sidecar, *page)
        _forget(self, start, stop)
        content = np.frombuffer(_uncached(self, start, stop), np.uint8)
        if len(wrong := wrong_blocks(content, start, _uncached(sidecar, first, end), salt)):
            raise DataError(
                f"{self.path} is damaged: bytes {start + wrong[0] * BLOCK} to "
                f"{min(stop, start + (wrong[-1] + 1) * BLOCK)} do not match their checksums in {sidecar.path}, though "
                "they were read twice. Run `plast-uring verify` to see which of the two files is wrong, and restore it."
            )
        return content


class CheckedMapping(NamedTuple):
    """Whoever uses a part of `content` checks it: by `copy`, or in compiled code with checksum.h."""

    file: CheckedFile
    content: NDArray[np.uint8]
    stored: NDArray[np.uint8]

    @property
    def mappings(self) -> int:
        return 1 + (len(self.stored) > _MAX_HELD_BYTES)

    def copy(self, part: NDArray[Any]) -> NDArray[Any]:
        """`part` is a contiguous view of `content`."""
        offset = part.ctypes.data - self.content.ctypes.data
        start, stop = whole_blocks(offset, offset + part.nbytes, len(self.content))
        own = self.file._mended(self.content[start:stop].copy(), start, self.stored[size_for(start) : size_for(stop)])
        return own[offset - start :][: part.nbytes].view(part.dtype).copy()


def _pages(file: File, start: int, stop: int, page_bytes: int) -> list[tuple[int, int]]:
    return [(at, min(file.size, at + page_bytes)) for at in range(start - start % page_bytes, stop, page_bytes)]


def _forget(file: File, start: int, stop: int) -> None:
    """Drop the copies of these bytes that our cache or the kernel's has, as far as that is possible."""
    if isinstance(file.status, Object):
        file.status.forget(start, stop)
        return
    first = start - start % PAGE_BYTES  # the kernel drops only whole pages
    with contextlib.suppress(OSError), open(file.path, "rb", buffering=0) as opened:
        os.posix_fadvise(opened.fileno(), first, stop + -stop % PAGE_BYTES - first, os.POSIX_FADV_DONTNEED)


def _uncached(file: File, start: int, stop: int) -> Any:
    if isinstance(file.status, Object):
        return file.status.fetch(start, stop)
    content = bytearray(stop - start)
    File.read_into(file, start, memoryview(content))
    return content
