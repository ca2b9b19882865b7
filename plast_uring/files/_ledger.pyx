"""The two steps that each entry takes under the ledger's lock, without the GIL.

A thread that waited for the GIL while it held the lock would hold up all other threads and processes. Each function
returns False, having changed nothing that matters, where the caller must look closer. That includes any failure to
lock, so lock.py alone decides what one means.
"""

from libc.stdint cimport int64_t
from libc.stdio cimport rename
from posix.fcntl cimport O_RDWR
from posix.fcntl cimport open as open_file
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close, ftruncate, pread, pwrite


cdef extern from "<sys/file.h>" nogil:
    enum:
        LOCK_EX, LOCK_UN
    int flock(int fd, int operation)

cdef extern from "<fcntl.h>" nogil:
    enum:
        O_CLOEXEC, O_NOFOLLOW


cdef int lock(const char *path) noexcept nogil:
    cdef struct_stat status
    cdef int fd = open_file(path, O_RDWR | O_NOFOLLOW | O_CLOEXEC)
    if fd >= 0 and (flock(fd, LOCK_EX) or fstat(fd, &status) or status.st_nlink == 0):
        unlock(fd)
        return -1
    return fd


cdef void unlock(int fd) noexcept nogil:
    flock(fd, LOCK_UN)  # closing would not do: a forked child shares the lock
    close(fd)


def reserve(const char *ledger, int draft, int64_t size, int64_t limit):
    """Count `size` bytes and give them to a draft, if the ledger shows room."""
    cdef int fd
    cdef int64_t used = 0
    cdef bint done = False
    with nogil:
        fd = lock(ledger)
        if fd >= 0:
            if pread(fd, &used, 8, 0) == 8 and 0 < used <= limit - size:
                used += size
                done = pwrite(fd, &used, 8, 0) == 8 and ftruncate(draft, size) == 0
            unlock(fd)
    return done


def install(const char *ledger, const char *draft, const char *path):
    cdef int fd
    cdef bint done = False
    with nogil:
        fd = lock(ledger)
        if fd >= 0:
            done = rename(draft, path) == 0
            unlock(fd)
    return done
