"""A folder of files that can be made again, within a limit, shared by the processes of a machine.

An entry is written as `NAME.part`, whose lock says who is making it, and then renamed. The kernel frees the locks of a
process that dies, and its part is then taken over or evicted. Nothing is pinned: a reader keeps an open file or a
mapping, and makes an entry again if it has gone.
"""

import contextlib
import fcntl
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from .._memory import mapped_file
from ..errors import PlastError, StorageError
from . import _ledger

VERSION = 1
LEDGER_BYTES = 8
_LEDGER = "ledger"  # at least the bytes in use: it is raised before a write, and set right by each eviction
_ENTRY = re.compile(r"[0-9a-f]{32}\.[a-z]+[0-9]*(\.part)?")
_SLACK = 16  # an eviction frees one part in so many beyond the need, so that the folder is seldom listed

Maker = Callable[[], tuple[int, Iterable[Any]]]


def key(*parts: Any) -> str:
    """The stem of an entry's name, from plain values that decide its content."""
    return xxhash.xxh3_128_hexdigest(json.dumps([VERSION, *parts]).encode())


class Cache:
    """Holds nothing open, so it may be shared by threads, pickled and forked."""

    def __init__(self, cache_dir: str, limit: int) -> None:
        self.folder = os.path.join(cache_dir, f"entries-v{VERSION}")
        self.limit = limit
        self.evicted_at = 0.0  # when this object last removed something, on the monotonic clock

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def fetch(
        self, name: str, make: Maker, is_sound: Callable[[NDArray[np.uint8]], bool], sync: bool = False
    ) -> NDArray[np.uint8]:
        """A mapping of an entry. If it is missing or unsound, `make` gives its size and its parts, in one process.

        `sync` is for an entry with no checksum, which a power cut must not leave half written.
        """
        path = self.path(name)
        try:
            if (content := self._load(path)) is not None and is_sound(content):
                return content
            if not os.path.isdir(self.folder):
                os.makedirs(self.folder, exist_ok=True)
            with _locked(f"{path}.part") as fd:
                try:
                    if (content := self._load(path)) is not None and is_sound(content):
                        os.unlink(f"{path}.part")
                        return content
                    if os.fstat(fd).st_size:  # not always: ext4 writes a file out at once if it was truncated to 0
                        os.ftruncate(fd, 0)
                    size, parts = make()  # if this is interrupted, an old listing is still there for work offline
                    if content is not None:
                        with contextlib.suppress(FileNotFoundError):
                            os.unlink(path)
                    self._reserve(fd, size)
                    with open(fd, "wb", closefd=False) as file:
                        file.writelines(parts)
                        if file.tell() != size:
                            raise AssertionError(f"{name} has {file.tell()} bytes in place of {size}")
                    if sync:
                        os.fdatasync(fd)
                    content = mapped_file(fd, size)
                except BaseException:
                    with contextlib.suppress(OSError):
                        os.unlink(f"{path}.part")
                    raise
                self._install(path)
                return content
        except PlastError:
            raise
        except OSError as error:
            failure = CacheError(
                f"cannot use the cache in {self.folder}: {error.strerror or error}. "
                "Set cache_dir (PLAST_URING_CACHE_DIR) to a folder with room that can be written, or lower cache_size."
            )
            failure.errno = error.errno
            raise failure from error

    def touch(self, name: str) -> bool:
        """Mark an entry as just used. Returns whether it is there."""
        try:
            os.utime(self.path(name))
        except PermissionError:  # another user's, which can still be read
            return os.path.exists(self.path(name))
        except OSError:
            return False
        return True

    def _load(self, path: str) -> NDArray[np.uint8] | None:
        try:
            with open(path, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                self.touch(os.path.basename(path))
                return mapped_file(file.fileno(), size) if size else None
        except FileNotFoundError:
            return None

    def _install(self, path: str) -> None:
        """Under the ledger's lock, or a listing could miss both names."""
        if not _ledger.install(*map(os.fsencode, (self.path(_LEDGER), f"{path}.part", path))):
            with contextlib.suppress(FileNotFoundError), _locked(self.path(_LEDGER)):  # a user may clear the cache
                os.rename(f"{path}.part", path)

    def _reserve(self, fd: int, size: int) -> None:
        """Give a part its full size, once there is room. Whoever waits here holds no room, so all get their turn."""
        if size + LEDGER_BYTES > self.limit:
            raise CacheError(f"cache_size is {self.limit} bytes. Raise it to {size + LEDGER_BYTES} or more.")
        while not _ledger.reserve(os.fsencode(self.path(_LEDGER)), fd, size, self.limit):
            with _locked(self.path(_LEDGER)) as ledger:
                used = int.from_bytes(os.pread(ledger, LEDGER_BYTES, 0), "little")
                if not used or used + size > self.limit:
                    used = self._evict(size)
                if used + size <= self.limit:
                    os.pwrite(ledger, (used + size).to_bytes(LEDGER_BYTES, "little"), 0)
                    os.ftruncate(fd, size)
                    return
            time.sleep(0.005)  # all the rest is being written

    def _evict(self, size: int) -> int:
        """Make room for `size` bytes if need be, from what was used longest ago. Returns the bytes in use."""
        found = []
        for entry in os.scandir(self.folder):
            if _ENTRY.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    found.append((entry.stat().st_mtime_ns, entry.path, entry.stat().st_size))
        used = LEDGER_BYTES + sum(taken for _, _, taken in found)
        goal = self.limit - size - (self.limit // _SLACK if used + size > self.limit else 0)
        # A scan is used once in a run, and costs a pass over a dataset; without listings and headers nothing opens
        # offline. The latest of these go last, after all blocks.
        entries, scans = [], 0
        for used_at, path, taken in sorted(found, reverse=True):
            kept = path.endswith((".scan", ".answer", ".page")) and (scans := scans + taken) <= self.limit // 2
            entries.append((not path.endswith(".part"), kept, used_at, path, taken))
        for finished, _, _, path, taken in sorted(entries):
            if finished and used <= goal:
                break
            with contextlib.suppress(BlockingIOError, FileNotFoundError):
                with contextlib.nullcontext() if finished else _locked(path, wait=False):
                    os.unlink(path)
                used -= taken
                self.evicted_at = time.monotonic()
        return used


class CacheError(StorageError):
    """The cache cannot take an entry."""


@contextlib.contextmanager
def _locked(path: str, wait: bool = True) -> Iterator[int]:
    """Lock the file of this name, which its last holder may have renamed or removed meanwhile."""
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            try:
                current = os.path.samestat(os.fstat(fd), os.stat(path))
            except FileNotFoundError:
                current = False
            if current:
                yield fd
                return
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_UN)  # closing would not do: a mapping or a forked child shares the lock
            os.close(fd)
