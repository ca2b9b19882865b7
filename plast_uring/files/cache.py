"""The disk cache: a folder with a size limit, shared by the processes of a machine. Any entry can be made again.

An entry has a checksum, and is remade if that is wrong. So it need not be synced to the disk.

An entry is written as a draft, under a name that no other process uses, and then renamed. The lock on its name only
saves other processes from doing the same work. A draft that a killed process leaves is evicted like any entry.

Any entry may be evicted at any time. A reader keeps an open file or a mapping, and remakes an entry that has gone.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._checksum import BLOCK, crcs, masked
from .._memory import mapped_file
from ..errors import PlastError, StorageError
from . import _ledger, crc, lock

VERSION = 1
CHECKSUM_BYTES = 8
LEDGER_BYTES = 8
_LEDGER = "ledger"  # a file with an upper bound on the bytes in use. A write raises it, and an eviction recounts
_LOCKS = "locks"  # empty. Whoever makes an entry locks the byte that its name hashes to
_ENTRY = re.compile(r"[0-9a-f]{32}\.[a-z]+[0-9]*((\.[0-9a-f]{32})?\.part)?")
_PLAIN = ".whole"  # other libraries open these by name, so their checksums, one for each block, are an entry of its own
_COPIED = (".page", ".answer")  # these are read into memory, so what is used is what was checked
_SLACK = 16  # an eviction frees an extra 1/16 of the limit, so that the folder seldom has to be listed
_FULL = (errno.ENOSPC, errno.EDQUOT)
_TRIES = 8  # for an entry whose folder is deleted, or whose disk fills, while it is written
_SHRUNK_S = 600.0  # for so long a full disk lowers the limit. Its room may come back

Maker = Callable[[], tuple[int, Iterable[Any]]]  # gives the size of the content, and its parts
Content = NDArray[np.uint8]


def key(*parts: Any) -> str:
    """The stem of an entry's name, from plain values that decide its content."""
    return xxhash.xxh3_128_hexdigest(json.dumps([VERSION, *parts]).encode())


class Cache:
    """Holds nothing open, so it may be shared by threads, pickled and forked."""

    def __init__(self, cache_dir: str, limit: int) -> None:
        self.folder = os.path.join(cache_dir, f"entries-v{VERSION}")
        self.limit = limit
        self.evicted_at = 0.0  # when this object last removed something, on the monotonic clock
        self._shrunk = 0.0, limit  # until when the disk holds less than the limit, and how much

    @property
    def room(self) -> int:
        """The limit, or less if the disk has turned out to hold less."""
        until, room = self._shrunk
        return room if time.monotonic() < until else self.limit

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def find(self, name: str, accept: Callable[[Content], bool] | None = None, verify: bool = True) -> Content | None:
        """A mapping of an entry's content, unless it is missing or damaged, or `accept` turns it down.

        Comparing the checksum reads all of the entry. `verify=False` is for one that was compared before, or whose
        parts have checksums of their own.
        """
        if (stored := self._map(name)) is None:
            return None
        if name.endswith(_PLAIN):
            content = stored
            if verify and not self._matches(name, crcs(content), 0, len(content)):
                return None
        else:
            content, checksum = stored[:-CHECKSUM_BYTES], stored[-CHECKSUM_BYTES:]
            if verify and checksum.tobytes() != xxhash.xxh3_64_digest(content.data):
                return None
        return content if accept is None or accept(content) else None

    def read_part(self, name: str, size: int, start: int, stop: int) -> bytes | None:
        """Bytes of a whole file, compared with their checksums. None if it is missing, or damaged and so removed."""
        first, end = crc.whole_blocks(start, stop, size)
        if (content := self._read(name, first, end)) is None:
            return None
        if len(content) != end - first or not self._matches(name, crcs(content), first, size):
            self.discard(name)
            return None
        return content[start - first : stop - first]

    def fetch(
        self, name: str, make: Maker, accept: Callable[[Content], bool] | None = None, verify: bool = True
    ) -> Content:
        """As `find`, but an entry that is not found is made, by one process where locks work."""
        tries = 0
        while True:
            try:
                if (content := self.find(name, accept, verify)) is not None:
                    return content
                if not os.path.isdir(self.folder):
                    os.makedirs(self.folder, exist_ok=True)
                with lock.held_byte(self.path(_LOCKS), xxhash.xxh3_64_intdigest(name.encode()) >> 2):
                    content = self.find(name, accept, verify)
                    return self._store(name, *make()) if content is None else content
            except PlastError:
                raise
            except OSError as error:
                if (tries := tries + 1) == _TRIES or error.errno not in (*lock.GONE, errno.EEXIST, *_FULL):
                    raise self._failure(error) from error
                if error.errno in _FULL:
                    self._shrink(counts_free_space=error.errno == errno.ENOSPC and tries == 1)
                time.sleep(0.001 * 2**tries)  # deleting a folder takes a while

    def touch(self, name: str) -> bool:
        """Mark an entry as just used. Returns whether it is there."""
        try:
            os.utime(self.path(name))
        except PermissionError:  # another user's, which can still be read
            return os.path.exists(self.path(name))
        except OSError:
            return False
        return True

    def discard(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.path(name))

    def _failure(self, error: OSError) -> "CacheError":
        failure = CacheError(
            f"cannot use the cache in {self.folder}: {error.strerror or error}. "
            "Set cache_dir (PLAST_URING_CACHE_DIR) to a writable folder with free space."
        )
        failure.errno = error.errno
        return failure

    def _matches(self, name: str, found: NDArray[np.uint32], start: int, size: int) -> bool:
        """Whether these are the CRCs of a whole file's blocks from byte `start` on."""
        at = crc.size_for(start)
        stored = self._read(_checksum_name(name), at, at + found.nbytes)
        return stored == masked(found, _salt(name, size), start // BLOCK).tobytes()

    def _read(self, name: str, start: int, stop: int) -> bytes | None:
        with contextlib.suppress(OSError), open(self.path(name), "rb") as file:
            self.touch(name)
            file.seek(start)
            return file.read(stop - start)
        return None

    def _map(self, name: str) -> Content | None:
        try:
            with open(self.path(name), "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                self.touch(name)
                if name.endswith(_COPIED):
                    return np.frombuffer(file.read(), np.uint8)
                return mapped_file(file.fileno(), size) if size else None
        except OSError as error:
            if error.errno not in lock.GONE:
                raise
            return None

    def _shrink(self, counts_free_space: bool) -> None:
        """Keep to three quarters of what the disk holds, which leaves room for others. A quota hides in free space."""
        with contextlib.suppress(OSError):
            held = sum(min(status.st_size, 512 * status.st_blocks) for _, status in self._listing())
            held += shutil.disk_usage(self.folder).free if counts_free_space else 0
            self._shrunk = time.monotonic() + _SHRUNK_S, min(self.limit, held * 3 // 4)

    def _store(self, name: str, size: int, parts: Iterable[Any]) -> Content:
        self.discard(name)  # not before `make` has returned: an old listing serves for work offline
        if not name.endswith(_PLAIN):
            return self._write(name, size + CHECKSUM_BYTES, _with_digest(parts))[:size]
        blocks, found = crc.BlockCrcs(), []

        def summed() -> Iterator[Any]:
            for part in parts:
                found.append(blocks.update(part))
                yield part

        content = self._write(name, size, summed())
        stored = masked(np.concatenate([*found, blocks.last()]), _salt(name, size), 0)
        self._write(_checksum_name(name), stored.nbytes, [stored.data])
        return content

    def _write(self, name: str, size: int, parts: Iterable[Any]) -> Content:
        draft = f"{name}.{uuid.uuid4().hex}.part"
        with lock.held(self.path(draft)) as fd:  # which tells an eviction that its writer is alive
            try:
                self._reserve(fd, size)
                with open(fd, "wb", closefd=False) as file:
                    file.writelines(parts)
                    if file.tell() != size:
                        raise AssertionError(f"{name} has {file.tell()} bytes in place of {size}")
                stored = mapped_file(fd, size)
            except BaseException:
                self.discard(draft)
                raise
            self._install(self.path(draft), self.path(name))
            return stored

    def _install(self, draft: str, path: str) -> None:
        """Under the ledger's lock, or a listing could miss both names."""
        if not _ledger.install(*map(os.fsencode, (self.path(_LEDGER), draft, path))):
            with contextlib.suppress(FileNotFoundError), lock.held(self.path(_LEDGER)):  # a user may clear the cache
                os.rename(draft, path)

    def _reserve(self, fd: int, size: int) -> None:
        """Give a draft its full size, once there is room. Whoever waits here holds no room, so all get their turn."""
        if size + LEDGER_BYTES > self.limit:
            raise CacheError(f"cache_size is {self.limit} bytes. Raise it to {size + LEDGER_BYTES} or more.")
        room = max(self.room, size + LEDGER_BYTES)
        while not _ledger.reserve(os.fsencode(self.path(_LEDGER)), fd, size, room):
            with lock.held(self.path(_LEDGER)) as ledger:
                used = int.from_bytes(os.pread(ledger, LEDGER_BYTES, 0), "little")
                if not used or used + size > room:
                    used = self._evict(size, room)
                if used + size <= room:
                    os.pwrite(ledger, (used + size).to_bytes(LEDGER_BYTES, "little"), 0)
                    os.ftruncate(fd, size)
                    return
            time.sleep(0.005)  # all the rest is being written

    def _listing(self) -> Iterator[tuple[str, os.stat_result]]:
        for entry in os.scandir(self.folder):
            if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    yield entry.path, entry.stat()

    def _evict(self, size: int, room: int) -> int:
        """Make room for `size` bytes if need be, from what was used longest ago. Returns the bytes in use."""
        found = [(status.st_mtime_ns, path, status.st_size) for path, status in self._listing()]
        used = LEDGER_BYTES + sum(taken for _, _, taken in found)
        goal = room - size - (room // _SLACK if used + size > room else 0)
        # Scans, listings and headers are evicted after all blocks, as long as they fit in half the cache. They look
        # unused, since a run reads them once. But a scan costs a pass over a dataset, and offline work needs the rest.
        entries, scans = [], 0
        for used_at, path, taken in sorted(found, reverse=True):
            kept = path.endswith((".scan", ".answer", ".page")) and (scans := scans + taken) <= room // 2
            entries.append((kept, used_at, path, taken))
        for _, _, path, taken in sorted(entries):
            if used <= goal:
                break
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                with lock.held(path, wait=False) if path.endswith(".part") else contextlib.nullcontext():
                    os.unlink(path)
                used -= taken
                self.evicted_at = time.monotonic()
        return used


class CacheError(StorageError):
    """The cache cannot take an entry."""


def _with_digest(parts: Iterable[Any]) -> Iterator[Any]:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
        yield part
    yield digest.digest()


def _salt(name: str, size: int) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(), size)


def _checksum_name(name: str) -> str:
    return f"{name.removesuffix(_PLAIN)}.checksum"
