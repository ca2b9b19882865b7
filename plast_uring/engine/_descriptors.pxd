from libc.stdint cimport int32_t, int64_t, uint64_t

cdef enum:
    # Failures are positive errno values, or one of these.
    RESIZED = -1
    REPLACED = -2
    ALL_PINNED = -3  # no failure: finish some reads, then ask again

cdef enum:
    UNWATCHED = -1  # checksums tell whether the file is right, so its times do not matter
    MAX_ALIGNMENT = 4096
    MAX_GAP = 1024  # passing over this many bytes costs less than another read

cdef struct Known:
    uint64_t name_offset
    int64_t size
    int64_t modified_ns
    int64_t changed_ns  # or UNWATCHED
    int64_t block  # -1, or the number that follows the name: a block in the cache, which may come and go
    int64_t checked_size  # so many bytes from its start have checksums. The next three matter only if there are any
    int64_t sums_file
    int64_t sums_offset
    uint64_t salt

cdef struct OpenFile:
    int fd  # -1 in an unused entry
    int alignment  # 1 for buffered reads, else what O_DIRECT needs
    int pins  # reads that still need the descriptor
    int64_t file
    int64_t size
    char *mapping  # the whole file, or NULL


cdef class Descriptors:
    cdef object files
    cdef const char *names
    cdef const Known *known
    cdef int64_t count
    cdef bint direct
    cdef int advice
    cdef OpenFile *entries
    cdef int32_t *entry_of
    cdef int capacity
    cdef int allowance
    cdef int used  # entries
    cdef int opened  # files in those
    cdef int hand
    cdef int pid

    cdef int pin(self, int64_t file, OpenFile **entry_out) noexcept nogil
    cdef int share(self) noexcept nogil
    cdef int _open(self, int64_t file, OpenFile *entry) noexcept nogil
    cdef OpenFile *_evict(self) noexcept nogil
    cdef int check_size(self, OpenFile *entry) noexcept nogil
    cdef int check_unchanged(self, int64_t file) noexcept nogil
    cdef int make_buffered(self, OpenFile *entry) noexcept nogil
    cdef void unmap(self, OpenFile *entry) noexcept nogil
    cdef void _free(self, OpenFile *entry) noexcept nogil
    cdef void close_evicted(self) noexcept nogil
    cdef void close(self) noexcept nogil
    cdef object error(self, int code, int64_t file, int64_t offset)
