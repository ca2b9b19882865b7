"""One version of a remote file. Whatever is read from it is of that version, or is an error."""

import collections
import contextlib
import functools
import itertools
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ...errors import DataError, MissingError
from .. import cache
from ..cache import CacheError
from .retrying import ChangedError, Failure, changed
from .store import CHUNK_BYTES, PROGRESS_BYTES, Entry, Range, RangeIgnored

if TYPE_CHECKING:
    from .tree import Tree

PAGE_BYTES = 2**16
_CHUNKS_AHEAD = 8
_TRUST_S_PER_BYTE = 1e-7  # a second for 10 MB, which is some thousand times what checking takes
_RANGE_TRIES = 3  # a CDN may ignore one range, and heed the next


class Object:
    """A remote file, with the fields of `os.stat_result` that we use.

    If we know the file only from a manifest, that manifest is its `witness`. The first read then checks that the
    manifest is unchanged, and that the file has the promised size.
    """

    st_ino = 0

    def __init__(self, tree: "Tree", url: str, entry: Entry, witness: "Object | None" = None) -> None:
        self.tree = tree
        tree.store.is_known = True
        self.url = url
        self.entry = entry
        self._witness = witness
        self._seen = None if witness else entry
        self._trusted_until = 0.0  # its copy in the cache, on the monotonic clock

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trusted_until": 0.0}

    @property
    def st_size(self) -> int:
        return self.entry.size

    @property
    def st_mtime_ns(self) -> int:
        """Servers tell whole seconds at best, so the fraction stands for the version."""
        return max(0, int(self.entry.modified_s) - 1) * 10**9 + self.st_ctime_ns % 10**9

    @property
    def st_ctime_ns(self) -> int:
        return int(self.key[:15], 16)

    @functools.cached_property
    def key(self) -> str:
        size, version, _, nonce = self.entry
        return cache.key(self.tree.store.identity(self.url), size, version, nonce, self._witness is None)

    def fetch(self, start: int, stop: int) -> Any:
        """A buffer with these bytes, which the cache does not keep."""
        parts = list(self.parts(Range(start, stop)))
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def parts(self, wanted: Range) -> Iterable[Any]:
        """As `fetch`, in buffers that come as they arrive. Taking them needs no room in the cache."""
        start, stop = wanted[:2]
        if start >= stop:
            return []
        if (part := self._from_whole(start, stop)) is not None:
            return [part]
        with contextlib.suppress(RangeIgnored):
            parts = self._requested(wanted)
            return itertools.chain([next(parts)], parts)
        if self.st_size <= self.tree.cache.limit // 2:
            self.mapped()
            if (part := self._from_whole(start, stop)) is not None:
                return [part]
        return self._requested(wanted._replace(skip=True))

    def read(self, start: int, stop: int) -> bytes:
        """Read a header or a bit of an index. The cache keeps the pages around these bytes."""
        if start >= stop:
            return b""
        first, end = self._pages_around(start, stop)
        return self.kept(first, end)[start - first : stop - first]

    def kept(self, start: int, stop: int) -> bytes:
        """These bytes, or all of a small file, become an entry of the cache."""
        name, first, end = self._entry_for(start, stop)
        fetched: list[Any] = []

        def make() -> tuple[int, list[Any]]:
            fetched.append(self.fetch(first, end))
            return end - first, fetched[-1:]

        try:
            content = self.tree.cache.fetch(name, make)
        except CacheError:  # text can be read with no cache
            content = fetched[-1] if fetched else self.fetch(first, end)
        return bytes((fetched[-1] if fetched else content)[start - first : stop - first])

    def forget(self, start: int, stop: int) -> None:
        """Remove what `read`, `kept` or `mapped` may have left of these bytes in the cache."""
        self.tree.cache.discard(self._whole)
        for span in ((start, stop), self._pages_around(start, stop)):
            self.tree.cache.discard(self._entry_for(*span)[0])

    def mapped(self) -> NDArray[np.uint8]:
        """All of a file that is not empty, by way of the cache.

        All of it is checked, unless that was done so recently that a large file would be checked all the time.
        """
        verify = time.monotonic() >= self._trusted_until
        whole = self.tree.cache.fetch(self._whole, lambda: (self.st_size, self._all()), self._has_size, verify)
        if verify:
            self._trusted_until = time.monotonic() + self.st_size * _TRUST_S_PER_BYTE
        return whole

    def local_path(self) -> str:
        self.mapped()
        return self.tree.cache.path(self._whole)

    def _from_whole(self, start: int, stop: int) -> bytes | None:
        return self.tree.cache.read_part(self._whole, self.st_size, start, stop)

    def _pages_around(self, start: int, stop: int) -> tuple[int, int]:
        return start - start % PAGE_BYTES, min(self.st_size, stop + -stop % PAGE_BYTES)

    def _entry_for(self, start: int, stop: int) -> tuple[str, int, int]:
        first, end = (0, self.st_size) if self.st_size <= 4 * PAGE_BYTES else (start, stop)
        return f"{cache.key(self.key, first, end)}.page", first, end

    @property
    def _whole(self) -> str:
        return f"{self.key}.whole"

    def _has_size(self, content: cache.Content) -> bool:
        return len(content) == self.st_size

    def _all(self) -> Iterator[bytes]:
        size, done = self.st_size, 0
        pending: collections.deque[Future[bytes]] = collections.deque()
        with contextlib.suppress(RangeIgnored), ThreadPoolExecutor(_CHUNKS_AHEAD) as threads:
            starts = iter(range(0, size, CHUNK_BYTES))
            while (start := next(starts, None)) is not None or pending:
                if start is not None:
                    chunk = self._requested(Range(start, min(size, start + CHUNK_BYTES)))
                    pending.append(threads.submit(copy_context().run, b"".join, chunk))
                if start is None or len(pending) == _CHUNKS_AHEAD:
                    yield (part := pending.popleft().result())
                    done += len(part)
        yield from self._requested(Range(done, size, skip=True))

    def _requested(self, wanted: Range) -> Iterator[bytes]:
        """After a failure, the next request is for the rest. Only parts that are given renew the tries."""
        store, start, part_bytes = self.tree.store, wanted.start, wanted.part_bytes
        parts: Iterator[bytes] | None = None

        def request() -> bytes:
            nonlocal parts, part_bytes
            try:
                if parts is None:
                    parts = self._ask(wanted._replace(start=start, part_bytes=part_bytes), start > wanted.start)
                return next(parts)
            except Failure as failure:
                parts = None
                if not failure.status:  # a connection that stalls or breaks takes the part that was begun with it
                    part_bytes = min(part_bytes, PROGRESS_BYTES)
                if failure.status == 416:
                    self._check(Entry(-1, ""))
                raise

        try:
            while start < wanted.stop:
                yield (part := store.attempt(f"read {self.url}", request))
                start += len(part)
        except (ChangedError, MissingError):
            self.tree.answers.discard()
            raise

    def _ask(self, wanted: Range, is_begun: bool) -> Iterator[bytes]:
        """Raises RangeIgnored if the server insists on the whole file, unless a part has already been given."""
        for tries in range(1, _RANGE_TRIES + 1):
            with contextlib.suppress(RangeIgnored):
                rest = wanted._replace(skip=wanted.skip or (is_begun and tries == _RANGE_TRIES))
                parts, seen = self.tree.store.read(self.url, self._seen or self.entry, rest)
                self._check(seen)
                return parts
        raise RangeIgnored

    def _check(self, seen: Entry) -> None:
        if self._seen is None and self._witness is not None:
            self.tree.confirm(self._witness)
            if seen.size != self.st_size:
                raise DataError(
                    f"{self.url} does not have the {self.st_size} bytes that its manifest calls for. Copy it again."
                )
            if seen.modified_s > self.tree.answers.opened_at:
                raise changed(self.url)
            self._seen = self._seen or seen
        if self._seen is None or seen[:2] != self._seen[:2]:
            raise changed(self.url)
