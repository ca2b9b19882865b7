"""Locks between processes. The kernel frees those of a process that dies.

Where a filesystem has no `flock`, as Lustre without that option, every lock counts as taken. Others hold a lock only
within one machine. So a lock may save work or refuse a second job early, but no data may depend on it.
"""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator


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


def _still_has_name(fd: int, path: str | os.PathLike[str]) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # the second is how NFS says it
            return False
        raise
