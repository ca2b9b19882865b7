"""A remote file that is read like a local one."""

import collections
import io
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .objects import PAGE_BYTES, Object
from .store import CHUNK_BYTES

_MIN_CHUNK_BYTES = 2**20
_MAX_AHEAD = 4


class ObjectReader(io.RawIOBase):
    """With `read_ahead`, requests grow and overlap while reads follow one another. The cache keeps only both ends."""

    def __init__(self, file: Object, read_ahead: bool) -> None:
        self._file = file
        self._read_ahead = read_ahead
        self._place = self._held_at = self._run = 0
        self._held = memoryview(b"")
        self._ahead: collections.deque[tuple[int, Future[Any]]] = collections.deque()  # with the end of each
        self._threads: ThreadPoolExecutor | None = None
        self._pid = os.getpid()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._place

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._file.st_size)[whence])
        return self._place

    def readinto(self, out: Any) -> int:
        out = memoryview(out).cast("B")
        wanted, filled = max(0, min(len(out), self._file.st_size - self._place)), 0
        while filled < wanted:
            if not 0 <= self._place - self._held_at < len(self._held):
                self._hold(wanted - filled)
            part = self._held[self._place - self._held_at :][: wanted - filled]
            out[filled : filled + len(part)] = part
            filled, self._place = filled + len(part), self._place + len(part)
        return filled

    def close(self) -> None:
        if self._threads is not None and self._pid == os.getpid():
            self._threads.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _hold(self, wanted: int) -> None:
        start, size = self._place, self._file.st_size
        if self._pid != os.getpid():
            self._pid, self._threads, self._ahead = os.getpid(), None, collections.deque()
        self._run = self._run + len(self._held) if start == self._held_at + len(self._held) else 0
        while self._ahead and not self._run:
            self._ahead.pop()[1].cancel()
        try:
            if self._ahead:
                content = self._ahead.popleft()[1].result()
            elif start + wanted <= PAGE_BYTES or start >= size - PAGE_BYTES or size <= 4 * PAGE_BYTES:
                content = self._file.read(start, PAGE_BYTES if start + wanted <= PAGE_BYTES < size else size)
            else:  # a buffered reader follows a long read with a page
                length = self._chunk() if self._read_ahead and self._run else 0
                length = max(length, wanted + (PAGE_BYTES if wanted > PAGE_BYTES else 0))
                content = self._file.fetch(start, min(size, start + length))
        except BaseException:
            self._ahead.clear()
            self._held = memoryview(b"")
            raise
        self._held_at, self._held = start, memoryview(content)
        end = self._ahead[-1][0] if self._ahead else start + len(content)
        # A reader may stop at any time, so what is ahead stays a small part of what it has taken.
        while self._read_ahead and end < size and len(self._ahead) < min(_MAX_AHEAD, self._run // (4 * self._chunk())):
            self._threads = self._threads or ThreadPoolExecutor(_MAX_AHEAD, "plast_uring read-ahead")
            first, end = end, min(size, end + self._chunk())
            self._ahead.append((end, self._threads.submit(self._file.fetch, first, end)))

    def _chunk(self) -> int:
        return min(max(self._run // 16, _MIN_CHUNK_BYTES), CHUNK_BYTES)
