"""What both backends share: a queue of jobs, each a list of extents and the slot they fill."""

from libc.stdint cimport int64_t, uint8_t, uint32_t
from posix.unistd cimport getpid

from ._descriptors cimport MAX_ALIGNMENT, Known
from .._checksum cimport CHECKED_BLOCK, blocks_touched, place_mask

import numpy as np


cdef inline Extent extent_in(const int64_t *row) noexcept:
    return Extent(row[0], row[1], row[2], row[3], NULL)


cdef class Engine:
    """Carries out jobs in the order they were submitted.

    Create, use and close an engine in one thread; only `interrupt` may come from another. It holds a reference to
    each slot until the kernel is done with it.

    A job counts as finished only once its bytes are known to be right. For a file with checksums, the backend takes
    the CRCs of the blocks that it reads, and `wait` compares them. For any other, `wait` looks at the file's times.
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

    def read_checksums_with(self, Engine reader not None):
        """Needed if any file has checksums. `reader` has descriptors of its own, and is closed with this engine."""
        self.sums_reader = reader
        reader.reads_sums = True

    def submit(self, const int64_t[:, ::1] extents, uint8_t[::1] slot):
        """Queue a job. Extents are rows of (file, offset, length, place in the slot), in bytes."""
        self.ensure_usable()
        if extents.shape[1] != 4 or self.submitted - self.oldest == MAX_JOBS:
            raise ValueError("extents have the wrong shape, or too many jobs are queued")
        cdef Extent extent
        cdef Py_ssize_t i, count = 0
        for i in range(extents.shape[0]):
            extent = extent_in(&extents[i, 0])
            if not (
                0 <= extent.file < self.descriptors.count
                and extent.length > 0
                and 0 <= extent.offset <= self.descriptors.known[extent.file].size - extent.length
                and 0 <= extent.place <= slot.shape[0] - extent.length
            ):
                raise ValueError(f"extent {i} lies outside its file or the slot: {list(extents[i])}")
            count += 1 if extent.length <= self.max_read else extent.length // self.max_read + 2

        # Our own copy, in which no extent is longer than one read. A long one is cut on pages of the file, so that
        # O_DIRECT needs no padding for its inner pieces.
        cdef int64_t[::1] storage = np.empty(sizeof(Extent) // 8 * count + 1, np.int64)
        cdef Extent *piece = <Extent *>&storage[0]
        for i in range(extents.shape[0]):
            extent = extent_in(&extents[i, 0])
            while extent.length > 0:
                piece[0] = extent
                if extent.length > self.max_read:
                    piece.length = (-extent.offset & (MAX_ALIGNMENT - 1)) or self.max_read
                extent.offset += piece.length
                extent.place += piece.length
                extent.length -= piece.length
                piece += 1
        count = piece - <Extent *>&storage[0]
        self.held.append((storage, slot, self.with_room_for_crcs(<Extent *>&storage[0], count)))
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
            if not (self.interrupted or job.failure):
                self.check_unchanged(job)
        if self.interrupted:
            return False
        _extents, slot, crcs = self.held[0]  # the first keeps `job.extents` alive
        if job.pending == 0:
            self.oldest += 1
            del self.held[0]
        if job.failure:
            raise self.descriptors.error(job.failure, job.failed_file, job.failed_offset)
        if crcs is not None:
            for file, offset, length, place in self.mismatches(job.extents, job.count):
                self.descriptors.files.read_again(file, offset, np.asarray(slot)[place : place + length])
        return not self.interrupted

    def close_evicted(self):
        """Let go of blocks that have left the cache. The disk gets their room back only then."""
        self.ensure_usable()
        with nogil:
            self.descriptors.close_evicted()
        if self.sums_reader is not None:
            self.sums_reader.close_evicted()

    def interrupt(self):
        """Make `wait` return soon. Only `close` is of use after that."""
        self.interrupted = True
        if self.sums_reader is not None:
            self.sums_reader.interrupt()

    def close(self):
        """Release the files. Safe to repeat."""
        if not self.closed and self.pid == getpid():
            self.closed = True
            with nogil:
                self.descriptors.close()
            self.held.clear()
            if self.sums_reader is not None:
                self.sums_reader.close()

    cdef object with_room_for_crcs(self, Extent *extents, Py_ssize_t count):
        """Set the extents' `crcs`. Returns the array that they point into, or None if no extent needs any."""
        cdef Py_ssize_t i, total = 0
        for i in range(0 if self.reads_sums else count):
            if self.descriptors.known[extents[i].file].checked_size:
                if extents[i].offset + extents[i].length > self.descriptors.known[extents[i].file].checked_size:
                    raise ValueError(f"extent {i} lies outside the part of its file that has checksums")
                total += blocks_touched(extents[i].offset, extents[i].length)
        if total == 0:
            return None
        if self.sums_reader is None:
            raise RuntimeError("nothing reads the checksums")
        cdef uint32_t[::1] crcs = np.empty(total, np.uint32)
        total = 0
        for i in range(count):
            if self.descriptors.known[extents[i].file].checked_size:
                extents[i].crcs = &crcs[total]
                total += blocks_touched(extents[i].offset, extents[i].length)
        return crcs

    cdef list mismatches(self, const Extent *extents, Py_ssize_t count):
        """Read the checksums of extents whose CRCs are there. Gives each that differs, from its first bad block on."""
        cdef int64_t[:, ::1] wanted = np.empty((count, 4), np.int64)
        cdef const Known *known
        cdef const Extent *extent
        cdef Py_ssize_t i, j, rows = 0, total = 0
        cdef int64_t first, skipped
        for i in range(count):
            extent, known = &extents[i], &self.descriptors.known[extents[i].file]
            if extent.crcs != NULL:
                wanted[rows, 0] = known.sums_file
                wanted[rows, 1] = known.sums_offset + 4 * (extent.offset // CHECKED_BLOCK)
                wanted[rows, 2] = 4 * blocks_touched(extent.offset, extent.length)
                wanted[rows, 3] = total
                total += wanted[rows, 2]
                rows += 1
        cdef uint8_t[::1] content = np.empty(total, np.uint8)
        cdef const uint32_t *stored = <const uint32_t *>&content[0]
        cdef list wrong = []
        self.sums_reader.submit(wanted[:rows], content)
        if not self.sums_reader.wait():
            return wrong
        for i in range(count):
            extent, known = &extents[i], &self.descriptors.known[extents[i].file]
            if extent.crcs != NULL:
                first, total = extent.offset // CHECKED_BLOCK, blocks_touched(extent.offset, extent.length)
                for j in range(total):
                    if extent.crcs[j] ^ place_mask(known.salt, first + j) != stored[j]:
                        skipped = max(0, (first + j) * CHECKED_BLOCK - extent.offset)
                        wrong.append(
                            (extent.file, extent.offset + skipped, extent.length - skipped, extent.place + skipped)
                        )
                        break
                stored += total
        return wrong

    cdef void check_unchanged(self, Job *job) noexcept nogil:
        cdef Py_ssize_t i
        cdef int code
        for i in range(job.count):
            if i == 0 or job.extents[i].file != job.extents[i - 1].file:
                code = self.descriptors.check_unchanged(job.extents[i].file)
                if code:
                    fail(job, code, job.extents[i].file, job.extents[i].offset)
                    return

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
