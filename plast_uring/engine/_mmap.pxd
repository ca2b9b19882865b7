from libc.stdint cimport int64_t
from posix.resource cimport getrusage, rusage

from ._base cimport Engine, Job
from ._descriptors cimport OpenFile
from .._memory cimport Mapping


cdef extern from "<sys/resource.h>":
    enum:
        RUSAGE_THREAD

cdef enum:
    FAULT_PAGES = 256  # waiting for one page from the disk undoes what mappings gain over io_uring on so many


cdef inline rusage thread_usage() noexcept nogil:
    """Its major faults and its blocks from the disk tell cold data from cached, whoever owns the files."""
    cdef rusage usage
    usage.ru_majflt = usage.ru_inblock = 0
    getrusage(RUSAGE_THREAD, &usage)
    return usage


cdef class MmapEngine(Engine):
    cdef int depth
    cdef int advice
    cdef int64_t page_size
    cdef bint limit_tables
    cdef int64_t tables  # at most this many page tables were made since the mappings were last dropped
    cdef int64_t credit  # pages that `copy_cached` has copied, less those that its faults have cost
    cdef Mapping viewed
    cdef int64_t viewed_file

    cdef bint copy_cached(self, Job *job, const bint *interrupted) noexcept nogil
    cdef list mismatches_in_view(self, int64_t offset, int64_t piece, int64_t stride, int64_t count)
    cdef int map(self, int64_t file, OpenFile **source_out) noexcept nogil
    cdef Py_ssize_t announce(self, const Job *job, Py_ssize_t index) noexcept nogil
    cdef void will_need(self, char *mapping, int64_t start, int64_t end) noexcept nogil
    cdef int copy(self, OpenFile *source, Job *job, Py_ssize_t count) noexcept nogil
    cdef void count_read(self, int64_t length) noexcept nogil
