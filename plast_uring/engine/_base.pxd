from libc.stdint cimport int64_t, uint32_t

from ._descriptors cimport Descriptors

cdef enum:
    MAX_JOBS = 64

cdef struct Extent:
    int64_t file
    int64_t offset
    int64_t length
    int64_t place
    uint32_t *crcs  # where the backend puts the CRC of each block that it touches; NULL in a file without checksums

cdef struct Job:
    const Extent *extents
    Py_ssize_t count
    Py_ssize_t issued  # extents that have been given to a read
    Py_ssize_t pending  # reads that have not finished
    char *slot
    int failure
    int64_t failed_file
    int64_t failed_offset

cdef struct Tally:
    int64_t reads
    int64_t direct_reads
    int64_t bytes
    int64_t submit_calls


cdef inline void fail(Job *job, int code, int64_t file, int64_t offset) noexcept nogil:
    """Keep the first failure, and issue no more of this job."""
    if not job.failure:
        job.failure = code
        job.failed_file = file
        job.failed_offset = offset
    job.issued = job.count


cdef class Engine:
    cdef Descriptors descriptors
    cdef Job[MAX_JOBS] jobs
    cdef int64_t oldest  # jobs are numbered as they come, and job n is at n % MAX_JOBS
    cdef int64_t submitted
    cdef int64_t max_read
    cdef Tally *tally
    cdef readonly bint interrupted
    cdef bint closed
    cdef int pid
    cdef list held
    cdef object counters
    cdef Engine sums_reader  # or None, if no file has checksums
    cdef bint reads_sums  # this is the `sums_reader` of another

    cdef int attach(self, Descriptors descriptors, counters, int64_t max_read) except -1
    cdef int ensure_usable(self) except -1
    cdef object with_room_for_crcs(self, Extent *extents, Py_ssize_t count)
    cdef list mismatches(self, const Extent *extents, Py_ssize_t count)
    cdef void check_unchanged(self, Job *job) noexcept nogil
    cdef void run(self, Job *job) noexcept nogil
    cdef Py_ssize_t neighbours(self, const Job *job, Py_ssize_t first, int64_t gap, int64_t *end_out) noexcept nogil
