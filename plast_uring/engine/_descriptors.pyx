"""A bounded cache of open files, for datasets with more shards than a process may open."""

cimport cython
from libc.errno cimport EINTR, EINVAL, EMFILE, ENAMETOOLONG, ENFILE, errno
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport calloc, free
from posix cimport fcntl, unistd
from posix.mman cimport munmap
from posix.stat cimport fstat, stat, struct_stat
from posix.time cimport timespec

import resource

from ..errors import StorageError, storage_error


cdef extern from "<fcntl.h>" nogil:
    enum:
        POSIX_FADV_NORMAL
        POSIX_FADV_RANDOM
        POSIX_FADV_SEQUENTIAL
    int posix_fadvise(int fd, int64_t offset, int64_t length, int advice)

cdef extern from "direct_alignment.h" nogil:
    int direct_alignment(int fd)

cdef extern from * nogil:
    enum:
        __ATOMIC_RELAXED
    int __atomic_add_fetch(int *value, int change, int order)
    int __atomic_load_n(int *value, int order)

cdef enum:
    MAX_PATH = 4096

cdef int open_in_process = 0  # files that all readers of all loaders hold


cdef inline int64_t nanoseconds(timespec time) noexcept nogil:
    return <int64_t>(<uint64_t>time.tv_sec * 1000000000 + time.tv_nsec)


cdef inline bint was_written(const Known *known, const struct_stat *status) noexcept nogil:
    """The rule of `File._is_still`. An open file that has lost its name still has its content."""
    return known.changed_ns != UNWATCHED and (
        nanoseconds(status.st_mtim) != known.modified_ns
        or (nanoseconds(status.st_ctim) != known.changed_ns and status.st_nlink > 0)
    )


def alignment_of(int fd):
    """What O_DIRECT asks of addresses, offsets and lengths in this file."""
    return direct_alignment(fd)


def open_files_allowed():
    """For a reader that is alone in its process. All readers together stay below twice as many."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(4096, max(1, limit // 4)) if limit > 0 else 4096


@cython.final
cdef class Descriptors:
    """Opens files on first use, and closes only those that no read has pinned. For one thread at a time."""

    def __cinit__(self, files, bint direct, str advice):
        cdef const int64_t[:, ::1] table = files.table
        cdef const unsigned char[::1] names = files.names
        self.files = files  # owns what the two pointers point to
        self.names = <const char *>&names[0]
        self.known = <const Known *>&table[0, 0]
        self.count = table.shape[0]
        self.direct = direct
        self.advice = {
            "none": POSIX_FADV_NORMAL, "random": POSIX_FADV_RANDOM, "sequential": POSIX_FADV_SEQUENTIAL
        }[advice]
        self.pid = unistd.getpid()
        self.allowance = open_files_allowed()
        self.capacity = min(self.count, self.allowance)
        self.entries = <OpenFile *>calloc(self.capacity, sizeof(OpenFile))
        self.entry_of = <int32_t *>calloc(self.count, sizeof(int32_t))  # the entry's number plus one, or 0
        if self.entries == NULL or self.entry_of == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.pid == unistd.getpid():  # a forked child may have reused the numbers
            self.close()
        free(self.entries)
        free(self.entry_of)

    cdef int pin(self, int64_t file, OpenFile **entry_out) noexcept nogil:
        """Open the file if need be, and keep it open until the caller takes one off its `pins`."""
        cdef OpenFile *entry
        cdef int code, share = self.share()
        while self.used > share and self.entries[self.used - 1].pins == 0:  # other readers have opened files
            self.used -= 1
            self._free(&self.entries[self.used])
        if self.entry_of[file]:
            entry = &self.entries[self.entry_of[file] - 1]
        else:
            if self.used < share:
                entry = &self.entries[self.used]
                entry.fd = -1
                self.used += 1
            else:
                entry = self._evict()
                if entry == NULL:
                    return ALL_PINNED
            code = self._open(file, entry)
            if (code == EMFILE or code == ENFILE) and entry == &self.entries[self.used - 1] and self.used > 1:
                self.used -= 1  # others have taken the allowance: make do with the entries we have
                self.capacity = self.used
                return self.pin(file, entry_out)
            if code:
                return code
            self.entry_of[file] = entry - self.entries + 1
            self.opened += 1
            __atomic_add_fetch(&open_in_process, 1, __ATOMIC_RELAXED)
        entry.pins += 1
        entry_out[0] = entry
        return 0

    cdef int share(self) noexcept nogil:
        """How many files this reader may have open now: half of what the others leave of the process's limit.

        So busy readers settle on equal shares, and a new one finds room even if the others are idle.
        """
        cdef int others = __atomic_load_n(&open_in_process, __ATOMIC_RELAXED) - self.opened
        return min(self.capacity, max(1, self.allowance - (others + 1) // 2))

    cdef int _open(self, int64_t file, OpenFile *entry) noexcept nogil:
        cdef const Known *known = &self.known[file]
        cdef bint direct = self.direct and known.block < 0  # a block was just written, so it is in memory
        cdef const char *name = self.names + known.name_offset
        cdef char[MAX_PATH] numbered
        cdef struct_stat status
        cdef int fd = -1, code = 0
        if known.block >= 0:
            if snprintf(numbered, MAX_PATH, "%s%lld", name, <long long>known.block) >= MAX_PATH:
                return ENAMETOOLONG
            name = numbered
        while fd < 0:
            fd = fcntl.open(name, fcntl.O_RDONLY | fcntl.O_CLOEXEC | (fcntl.O_DIRECT if direct else 0))
            if fd < 0 and errno == EINVAL and direct:
                direct = False
            elif fd < 0 and errno != EINTR:
                return errno
        entry.fd = fd
        entry.file = file
        entry.size = known.size
        entry.alignment = direct_alignment(fd) if direct else 1
        if fstat(fd, &status) != 0:
            code = errno
        elif status.st_size != known.size:
            code = RESIZED
        elif was_written(known, &status):
            code = REPLACED
        elif entry.alignment > MAX_ALIGNMENT:
            code = self.make_buffered(entry)
        if code:
            unistd.close(fd)
            entry.fd = -1
        elif self.advice != POSIX_FADV_NORMAL:
            posix_fadvise(fd, 0, 0, self.advice)
        return code

    cdef OpenFile *_evict(self) noexcept nogil:
        """Free the next entry that is not pinned, going round."""
        cdef OpenFile *entry
        for _ in range(self.used):
            self.hand = (self.hand + 1) % self.used
            entry = &self.entries[self.hand]
            if entry.pins == 0:
                self._free(entry)
                return entry
        return NULL

    cdef void _free(self, OpenFile *entry) noexcept nogil:
        if entry.fd >= 0:
            self.unmap(entry)
            unistd.close(entry.fd)
            entry.fd = -1
            self.entry_of[entry.file] = 0
            self.opened -= 1
            __atomic_add_fetch(&open_in_process, -1, __ATOMIC_RELAXED)

    cdef void close_evicted(self) noexcept nogil:
        cdef struct_stat status
        cdef OpenFile *entry
        cdef int i
        for i in range(self.used):
            entry = &self.entries[i]
            if entry.fd >= 0 and entry.pins == 0 and self.known[entry.file].block >= 0:
                if fstat(entry.fd, &status) != 0 or status.st_nlink == 0:
                    self._free(entry)

    cdef int check_size(self, OpenFile *entry) noexcept nogil:
        cdef struct_stat status
        if fstat(entry.fd, &status) != 0:
            return errno
        return RESIZED if status.st_size < entry.size else 0

    cdef int check_unchanged(self, int64_t file) noexcept nogil:
        """After reads of a file without checksums. A write moves the times before it changes any byte."""
        cdef const Known *known = &self.known[file]
        cdef struct_stat status
        if known.changed_ns == UNWATCHED:
            return 0
        if self.entry_of[file]:
            if fstat(self.entries[self.entry_of[file] - 1].fd, &status) != 0:
                return errno
        elif stat(self.names + known.name_offset, &status) != 0:
            return errno
        if status.st_size != known.size:
            return RESIZED
        return REPLACED if was_written(known, &status) else 0

    cdef int make_buffered(self, OpenFile *entry) noexcept nogil:
        if fcntl.fcntl(entry.fd, fcntl.F_SETFL, fcntl.fcntl(entry.fd, fcntl.F_GETFL) & ~fcntl.O_DIRECT) != 0:
            return errno
        entry.alignment = 1
        return 0

    cdef void unmap(self, OpenFile *entry) noexcept nogil:
        if entry.mapping != NULL:
            munmap(entry.mapping, entry.size)
            entry.mapping = NULL

    cdef void close(self) noexcept nogil:
        cdef int i
        for i in range(self.used):
            self.entries[i].pins = 0
        for _ in range(self.used):
            self._evict()

    cdef object error(self, int code, int64_t file, int64_t offset):
        path = self.files.path(file)
        if code > 0:
            return storage_error(code, f"read {path} at byte {offset}")
        change = "was replaced, written to or touched"
        if code == RESIZED:
            change = f"was truncated or changed size (it had {self.known[file].size} bytes)"
        return StorageError(
            f"cannot read {path} at byte {offset}: the file {change} after the dataset was opened. "
            "Shards must not change during a run. Check the file, open the dataset again, and load your last state."
        )
