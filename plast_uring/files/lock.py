"""Locks between processes. The kernel frees those of a process that dies.

Where a filesystem has no `flock`, such as Lustre mounted without that option, taking a lock always succeeds. On some
others, a lock holds only within one machine. So a lock may save work, or refuse a second job early, but correctness
must never depend on one.
"""

import contextlib
import errno
import fcntl
import os
import struct
from collections.abc import Iterator

GONE = (errno.ENOENT, errno.ESTALE)  # the second is how NFS says it
_RANGE = struct.Struct("hhqqi4x")  # struct flock: kind, whence, start, length, process


def take(fd: int, *, shared: bool = False, wait: bool = True) -> bool:
    """Lock an open file until it is closed, or change its lock. Returns False if it would have had to wait."""
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextlib.contextmanager
def held(path: str | os.PathLike[str], *, shared: bool = False, wait: bool = True) -> Iterator[int]:
    """Lock the file of this name, which is made if need be, and give its descriptor. A holder may remove the file.

    Raises BlockingIOError if it would have had to wait.
    """
    while True:
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            if not take(fd, shared=shared, wait=wait):
                raise BlockingIOError(errno.EAGAIN, "another process holds its lock", os.fspath(path))
            if _still_has_name(fd, path):
                yield fd
                return
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(fd, fcntl.LOCK_UN)  # closing would not do: a mapping or a forked child shares the lock
            os.close(fd)


@contextlib.contextmanager
def held_byte(path: str, byte: int) -> Iterator[None]:
    """Lock one byte of a file, which may lie past its end. For many short locks that is cheaper than a file each."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        _set_byte(fd, byte, fcntl.F_WRLCK)
        yield
    finally:
        _set_byte(fd, byte, fcntl.F_UNLCK)
        os.close(fd)


def _set_byte(fd: int, byte: int, kind: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_OFD_SETLKW, _RANGE.pack(kind, os.SEEK_SET, byte, 1, 0))


def _still_has_name(fd: int, path: str | os.PathLike[str]) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except OSError as error:
        if error.errno in GONE:
            return False
        raise
