"""What both backends share: a queue of jobs, each a list of extents and the slot they fill."""

from libc.stdint cimport int64_t, uint8_t
from posix.unistd cimport getpid

from ._descriptors cimport MAX_ALIGNMENT

import numpy as np


cdef class Engine:
    """Carries out jobs in the order they were submitted.

    Create, use and close an engine in one thread; only `interrupt` may come from another. It holds a reference to
    each slot until the kernel is done with it.
    """

    cdef int attach(self, Descriptors descriptors, counters, int64_t max_read) except -1:
        cdef int64_t[::1] values = counters
        if values.nbytes != sizeof(Tally):
            raise ValueError("counters have the wrong length")
        self.descriptors = descriptors
        self.counters = counters
        self.tally = <Tally *>&values[0]
        self.max_read = max_read - max_read % MAX_ALIGNMENT
        self.held = []
        self.pid = getpid()
        return 0

    cdef int ensure_usable(self) except -1:
        if self.closed or self.pid != getpid():
            raise RuntimeError("this engine is closed, or belongs to the parent process")
        return 0

    def submit(self, const int64_t[:, ::1] extents, uint8_t[::1] slot):
        """Queue a job. Extents are rows of (file, offset, length, place in the slot), in bytes."""
        self.ensure_usable()
        if extents.shape[1] != 4 or self.submitted - self.oldest == MAX_JOBS:
            raise ValueError("extents have the wrong shape, or too many jobs are queued")
        cdef const Extent *given = <const Extent *>&extents[0, 0]
        cdef Extent extent
        cdef Py_ssize_t i, count = 0
        for i in range(extents.shape[0]):
            extent = given[i]
            if not (
                0 <= extent.file < self.descriptors.count
                and extent.length > 0
                and 0 <= extent.offset <= self.descriptors.known[extent.file].size - extent.length
                and 0 <= extent.place <= slot.shape[0] - extent.length
            ):
                raise ValueError(f"extent {i} lies outside its file or the slot: {extent}")
            count += 1 if extent.length <= self.max_read else extent.length // self.max_read + 2

        # Our own copy, in which no extent is longer than one read. A long one is cut on pages of the file, so that
        # O_DIRECT needs no padding for its inner pieces.
        cdef int64_t[::1] storage = np.empty(4 * count + 1, np.int64)
        cdef Extent *piece = <Extent *>&storage[0]
        for i in range(extents.shape[0]):
            extent = given[i]
            while extent.length > 0:
                piece[0] = extent
                if extent.length > self.max_read:
                    piece.length = (-extent.offset & (MAX_ALIGNMENT - 1)) or self.max_read
                extent.offset += piece.length
                extent.place += piece.length
                extent.length -= piece.length
                piece += 1
        count = piece - <Extent *>&storage[0]
        self.held.append((storage, slot))
        self.jobs[self.submitted % MAX_JOBS] = Job(<Extent *>&storage[0], count, 0, 0, <char *>&slot[0], 0, 0, 0)
        self.submitted += 1

    def wait(self):
        """Finish the oldest job, or raise its failure. Returns False, with the slot unfinished, if interrupted."""
        self.ensure_usable()
        if self.oldest == self.submitted:
            raise RuntimeError("no job is queued")
        cdef Job *job = &self.jobs[self.oldest % MAX_JOBS]
        with nogil:
            self.run(job)
        if self.interrupted:
            return False
        if job.pending == 0:
            self.oldest += 1
            del self.held[0]
        if job.failure:
            raise self.descriptors.error(job.failure, job.failed_file, job.failed_offset)
        return True

    def close_evicted(self):
        """Let go of blocks that have left the cache. The disk gets their room back only then."""
        self.ensure_usable()
        with nogil:
            self.descriptors.close_evicted()

    def interrupt(self):
        """Make `wait` return soon. Only `close` is of use after that."""
        self.interrupted = True

    def close(self):
        """Release the files. Safe to repeat."""
        if not self.closed and self.pid == getpid():
            self.closed = True
            with nogil:
                self.descriptors.close()
            self.held.clear()

    cdef void run(self, Job *job) noexcept nogil:
        """The backend's part: return once the job has finished or failed, or `interrupted` is set."""

    cdef Py_ssize_t neighbours(self, const Job *job, Py_ssize_t first, int64_t gap, int64_t *end_out) noexcept nogil:
        """How many extents from `first` make one read: they overlap, touch, or lie at most `gap` bytes apart."""
        cdef const Extent *head = &job.extents[first]
        cdef const Extent *extent = head + 1
        cdef int64_t end = head.offset + head.length
        while (
            extent < job.extents + job.count
            and extent.file == head.file
            and head.offset <= extent.offset <= end + gap
            and extent.offset + extent.length - head.offset <= self.max_read
        ):
            end = max(end, extent.offset + extent.length)
            extent += 1
        end_out[0] = end
        return extent - head
