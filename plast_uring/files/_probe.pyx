"""System calls on many files in a row, without the GIL. `names` has their paths, each ended by a zero byte.

Both functions stop at any failure and return False. The caller then finds the reason in Python.
"""

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport strlen
from posix cimport fcntl, unistd
from posix.stat cimport S_ISREG, fstat, stat, struct_stat
from posix.time cimport timespec


cdef inline int64_t nanoseconds(timespec time) noexcept nogil:
    return <int64_t>(<uint64_t>time.tv_sec * 1000000000 + time.tv_nsec)


def look(bytes names, int64_t[:, ::1] table):
    """Fill a row for each file, with the fields of `access.Stat`."""
    cdef const char *name = names
    cdef struct_stat status
    cdef Py_ssize_t i
    cdef bint fine = True
    if names.count(b"\0") != table.shape[0] or table.shape[1] != 4:
        return False
    with nogil:
        for i in range(table.shape[0]):
            fine = stat(name, &status) == 0 and S_ISREG(status.st_mode)
            if not fine:
                break
            table[i, 0] = status.st_size
            table[i, 1] = <int64_t>status.st_ino
            table[i, 2] = nanoseconds(status.st_mtim)
            table[i, 3] = nanoseconds(status.st_ctim)
            name += strlen(name) + 1
    return fine


def read(bytes names, const int64_t[:, ::1] table, const int64_t[:, :, ::1] ranges, uint8_t[::1] out):
    """`ranges` has rows of (offset, length, place in `out`) for each file, which must still be as `table` says."""
    cdef const char *name = names
    cdef struct_stat status
    cdef Py_ssize_t i, j
    cdef int64_t length, place
    cdef int fd
    cdef bint fine = True
    if not names.count(b"\0") == table.shape[0] == ranges.shape[0] or table.shape[1] != 4 or ranges.shape[2] != 3:
        return False
    with nogil:
        for i in range(table.shape[0]):
            fd = fcntl.open(name, fcntl.O_RDONLY | fcntl.O_CLOEXEC)
            fine = fd >= 0 and fstat(fd, &status) == 0 and status.st_size == table[i, 0]
            fine = fine and nanoseconds(status.st_mtim) == table[i, 2] and nanoseconds(status.st_ctim) == table[i, 3]
            for j in range(ranges.shape[1]):
                length, place = ranges[i, j, 1], ranges[i, j, 2]
                fine = fine and length >= 0 and 0 <= place <= out.shape[0] - length
                if fine and length:
                    fine = unistd.pread(fd, &out[place], length, ranges[i, j, 0]) == length
            if fd >= 0:
                unistd.close(fd)
            if not fine:
                break
            name += strlen(name) + 1
    return fine
