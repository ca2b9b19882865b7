"""The io_uring backend."""

cimport cython
from cpython.ref cimport Py_INCREF
from libc.errno cimport EAGAIN, EBUSY, EFAULT, EINTR, EINVAL, EIO, ENOMEM
from libc.stdint cimport INT64_MAX, int64_t, uint8_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy
from posix.uio cimport iovec
from posix.unistd cimport getpid, usleep

from . cimport liburing as uring
from ._base cimport MAX_JOBS, Engine, Extent, Job, fail
from ._descriptors cimport ALL_PINNED, MAX_ALIGNMENT, MAX_GAP, RESIZED, Descriptors, OpenFile
from ._mmap cimport FAULT_PAGES, MmapEngine, thread_usage
from .._checksum cimport CHECKED_BLOCK, crc_blocks

import os

cdef enum:
    MAX_READ = 1024 * 1024
    MAX_STALLS = 1000  # attempts in a row that bring nothing, before that counts as a failure
    READS_PER_ENTRY = 4  # reads retire in order, so a slow one must not use up the table

cdef struct Read:
    Job *job  # NULL once finished
    const Extent *extents
    Py_ssize_t count
    OpenFile *source
    char *target
    int64_t offset  # in the file, of target[0]
    int64_t length  # with O_DIRECT's padding
    int64_t needed  # bytes that must arrive; the padding after them may lie past the end of the file
    int64_t arrived
    int64_t staging_end  # the staging area is free up to here once this read retires
    int alignment  # of the attempt in flight
    int stalls
    bint staged


cdef inline int64_t round_up(int64_t value, int64_t multiple) noexcept nogil:
    return (value + multiple - 1) // multiple * multiple


cdef inline bint is_transient(int result) noexcept nogil:
    return result == -EINTR or result == -EAGAIN or result == -EBUSY


@cython.final
@cython.no_gc_clear
cdef class UringEngine(Engine):
    """Keeps up to `depth` reads in flight, going on into later jobs while the oldest finishes.

    The constructor raises OSError where the ring cannot be set up, or cannot carry out a real read.
    """

    cdef uring.io_uring ring
    cdef bint has_ring
    cdef int depth
    cdef int queued  # prepared, and not yet taken by the kernel
    cdef int in_kernel
    cdef int stalls
    cdef int64_t issuing  # the first job with extents left
    cdef Read *reads
    cdef int64_t reads_size
    cdef int64_t reads_head  # this and the next only grow; a read is at its number modulo reads_size
    cdef int64_t reads_tail
    cdef uint8_t[::1] staging
    cdef int64_t staging_head  # likewise, in bytes
    cdef int64_t staging_tail
    cdef uint8_t[::1] offered
    cdef int64_t reads_before_registering  # direct ones. 0 if there is nothing to register
    cdef readonly bint registered
    cdef MmapEngine mapped  # or None
    cdef int64_t mapped_from  # this job and later ones are offered to `mapped` first. INT64_MAX while data is cold
    cdef int64_t retry_bytes
    cdef int64_t retry_at  # in the tally's bytes
    cdef int64_t disk_bytes  # what this thread had read from a disk when `retry_at` was set

    def __cinit__(self, Descriptors descriptors, counters, uint8_t[::1] staging, int depth):
        if <uintptr_t>&staging[0] % MAX_ALIGNMENT or staging.shape[0] % MAX_ALIGNMENT or staging.shape[0] < 65536:
            raise ValueError("the staging area must be whole pages, and 64 KiB or more")
        self.attach(descriptors, counters, min(MAX_READ, staging.shape[0] // 8))
        self.staging = staging
        self.mapped_from = self.retry_at = INT64_MAX
        self.set_up(max(1, depth))
        self.reads_size = READS_PER_ENTRY * self.depth
        self.reads = <Read *>calloc(self.reads_size, sizeof(Read))
        if self.reads == NULL:
            raise MemoryError
        self.probe()

    def __dealloc__(self):
        if self.pid == getpid():  # a forked child has no ring, and must leave the parent's alone
            self.shut_down()
        free(self.reads)

    def close(self):
        """Wait for the reads in flight, then release the ring and the files. Safe to repeat."""
        if self.pid == getpid():
            self.shut_down()
        Engine.close(self)

    def copy_cached_with(self, MmapEngine mapped not None, int64_t retry_bytes):
        """Have cached data copied out of mappings, which takes half the time of a read.

        The ring takes over where `mapped` meets cold data, until it has read `retry_bytes` with hardly any from a disk.
        """
        if mapped.descriptors is not self.descriptors or self.descriptors.direct or self.submitted:
            raise ValueError("the engines must share buffered descriptors, from before the first job")
        self.mapped = mapped
        self.mapped_from = 0
        self.retry_bytes = retry_bytes

    def register_later(self, uint8_t[::1] memory, int64_t direct_reads):
        """Offer memory that reads land in. Registered, it spares the kernel pinning the pages of each direct read.

        Registering touches every page, so it waits for so many reads. If it fails, plain reads go on.
        """
        if self.registered or self.reads_before_registering or direct_reads < 1 or memory.shape[0] < 1:
            raise ValueError("there is no memory, or some has been offered before")
        self.offered = memory
        self.reads_before_registering = direct_reads

    cdef void count_direct_read(self) noexcept nogil:
        cdef iovec whole
        self.tally.direct_reads += 1
        if self.reads_before_registering:
            self.reads_before_registering -= 1
            if self.reads_before_registering == 0:
                whole.iov_base, whole.iov_len = &self.offered[0], self.offered.shape[0]
                self.registered = uring.io_uring_register_buffers(&self.ring, &whole, 1) == 0

    cdef bint is_registered(self, const Read *read) noexcept nogil:
        if not self.registered:
            return False
        cdef int64_t start = <int64_t><uintptr_t>read.target - <int64_t><uintptr_t>&self.offered[0]
        return 0 <= start <= self.offered.shape[0] - read.length

    cdef int set_up(self, int depth) except -1:
        cdef unsigned flags = (
            uring.IORING_SETUP_COOP_TASKRUN | uring.IORING_SETUP_SINGLE_ISSUER | uring.IORING_SETUP_DEFER_TASKRUN
        )
        cdef int result
        while True:
            result = uring.io_uring_queue_init(depth, &self.ring, flags)
            if result == -EINVAL and flags:  # a kernel before 6.1
                flags = 0
            elif result == -ENOMEM and depth > 8:  # some kernels charge the ring to the memlock limit
                depth //= 2
            elif result < 0:
                raise OSError(-result, os.strerror(-result))
            else:
                break
        self.has_ring = True
        self.depth = depth
        uring.io_uring_ring_dontfork(&self.ring)
        return 0

    cdef int probe(self) except -1:
        """Read from a pipe: gVisor and kernels before 5.6 set up a ring that cannot read."""
        cdef uring.io_uring_cqe *cqe
        cdef int result
        reading, writing = os.pipe()
        try:
            os.write(writing, b"ok")
            uring.io_uring_prep_read(uring.io_uring_get_sqe(&self.ring), reading, &self.staging[0], 2, 0)
            self.queued = 1
            result = 0
            while result == 0 and uring.io_uring_peek_cqe(&self.ring, &cqe) != 0:
                result = -self.enter(1)
            if result == 0:
                result = cqe.res
                uring.io_uring_cqe_seen(&self.ring, cqe)
                self.in_kernel -= 1
        finally:
            os.close(reading)
            os.close(writing)
        if result != 2 or bytes(self.staging[:2]) != b"ok":
            result = -result if result < 0 else EIO
            raise OSError(result, os.strerror(result))
        return 0

    cdef void shut_down(self) noexcept:
        """Closing a ring does not wait for its reads, and cancelling does not stop them: so drain it."""
        cdef uring.io_uring_cqe *cqe
        cdef int result
        if not self.has_ring:
            return
        self.has_ring = False
        with nogil:
            while self.in_kernel:
                result = uring.io_uring_wait_cqe(&self.ring, &cqe)
                if result == 0:
                    uring.io_uring_cqe_seen(&self.ring, cqe)
                    self.in_kernel -= 1
                elif not is_transient(result):
                    break
            uring.io_uring_queue_exit(&self.ring)
        if self.in_kernel:  # the kernel may still write to these, so they must never be freed
            Py_INCREF((self.staging, self.held[:]))

    cdef void run(self, Job *job) noexcept nogil:
        cdef int code
        cdef bint finished
        if self.oldest >= self.mapped_from:  # so no read is in flight, and no file is pinned
            if self.mapped.copy_cached(job, &self.interrupted):
                return
            self.mapped_from = INT64_MAX
            self.put_off_retry()
        elif self.tally.bytes >= self.retry_at and self.put_off_retry() <= self.retry_bytes // FAULT_PAGES:
            # The ring finishes the jobs that it has begun. Where disk reads go uncounted, as on FUSE, this is a guess.
            self.mapped_from, self.retry_at = max(self.issuing, self.oldest) + 1, INT64_MAX
        while not self.interrupted:
            self.issue()
            finished = job.issued == job.count and job.pending == 0
            if finished and not self.queued:
                return
            # Waking for an eighth of the queue at a time makes few system calls, and keeps the disk busy.
            code = self.enter(0 if finished else max(1, (self.queued + self.in_kernel) // 8))
            self.tally.submit_calls += 1
            if finished:
                return
            if code:
                fail(job, code, job.extents[0].file, job.extents[0].offset)
                return
            self.reap()

    cdef int64_t put_off_retry(self) noexcept nogil:
        """Returns the bytes that have come from a disk since the last call."""
        cdef int64_t before = self.disk_bytes
        self.disk_bytes = thread_usage().ru_inblock * 512
        self.retry_at = self.tally.bytes + self.retry_bytes
        return self.disk_bytes - before

    cdef int enter(self, unsigned wait_for) noexcept nogil:
        """Submit what is queued. Returns 0 or an errno; after a signal it returns 0 with nothing complete."""
        cdef int result = uring.io_uring_submit_and_wait(&self.ring, wait_for)
        if result >= 0:
            result = min(result, self.queued)
            self.queued -= result
            self.in_kernel += result
            self.stalls = 0
        elif not is_transient(result) or self.stalls == MAX_STALLS:
            return -result
        elif result != -EINTR:
            self.stalls += 1
            usleep(1000)
        return 0

    cdef void issue(self) noexcept nogil:
        """Turn extents into reads until the queue, the staging area or the open files run out."""
        cdef Job *job
        self.issuing = max(self.issuing, self.oldest)
        while (
            self.issuing < min(self.submitted, self.mapped_from)
            and self.queued + self.in_kernel < self.depth
            and self.reads_head - self.reads_tail < self.reads_size
        ):
            job = &self.jobs[self.issuing % MAX_JOBS]
            if job.issued == job.count:
                self.issuing += 1
            elif not self.start_read(job):
                return

    cdef bint start_read(self, Job *job) noexcept nogil:
        """Returns False if the read has to wait for others to finish."""
        cdef Read *read = &self.reads[self.reads_head % self.reads_size]
        cdef const Extent *first = &job.extents[job.issued]
        cdef int64_t end, alignment, checked_size = self.descriptors.known[first.file].checked_size
        cdef int code = self.descriptors.pin(first.file, &read.source)
        if code == ALL_PINNED:
            return False
        if code:
            fail(job, code, first.file, first.offset)
            return True

        # 4,098 bytes at offset 1,000 with an alignment of 512: offset 512, 4,586 needed, length 4,608.
        alignment = read.source.alignment
        read.extents = first
        read.count = self.neighbours(job, job.issued, max(alignment - 1, MAX_GAP), &end)
        read.offset = first.offset - first.offset % alignment
        if checked_size:  # a checksum needs all of its block
            read.offset -= read.offset % CHECKED_BLOCK
            end = min(round_up(end, CHECKED_BLOCK), checked_size)
        read.needed = end - read.offset
        read.length = round_up(read.needed, alignment)
        read.target = job.slot + first.place
        read.staged = not self.fits_in_place(read)
        if read.staged:
            read.target = self.reserve(read.length, max(alignment, 64))
            if read.target == NULL:
                read.source.pins -= 1
                return False
        read.staging_end = self.staging_head
        read.job = job
        read.arrived = 0
        read.stalls = 0
        job.issued += read.count
        job.pending += 1
        self.reads_head += 1
        self.attempt(read)
        return True

    cdef bint fits_in_place(self, const Read *read) noexcept nogil:
        """Whether the read covers its extents exactly, and they lie in the slot as they do in the file."""
        cdef int64_t covered = 0
        cdef Py_ssize_t i
        for i in range(read.count):
            if read.extents[i].offset != read.offset + covered:
                return False
            if read.extents[i].place != read.extents[0].place + covered:
                return False
            covered += read.extents[i].length
        return covered == read.length and <uintptr_t>read.target % read.source.alignment == 0

    cdef char *reserve(self, int64_t length, int64_t alignment) noexcept nogil:
        """A region of the staging area, or NULL for now. A read at a file's tail overwrites all of its region."""
        cdef int64_t size = self.staging.shape[0]
        cdef int64_t start = round_up(self.staging_head, alignment)
        if self.reads_head == self.reads_tail:  # empty: begin again where the CPU's cache is warm
            start = self.staging_tail = 0
        elif start % size + length > size:
            start = round_up(start, size)
        if start + length - self.staging_tail > size:
            return NULL
        self.staging_head = start + length
        return <char *>&self.staging[start % size]

    cdef void attempt(self, Read *read) noexcept nogil:
        """Queue what has not arrived. There is room: at most `depth` reads are unfinished, each with one entry."""
        cdef uring.io_uring_sqe *sqe = uring.io_uring_get_sqe(&self.ring)
        cdef int64_t length = read.length - read.arrived
        read.alignment = read.source.alignment
        if read.alignment > 1 and self.is_registered(read):
            uring.io_uring_prep_read_fixed(
                sqe, read.source.fd, read.target + read.arrived, length, read.offset + read.arrived, 0
            )
        else:
            uring.io_uring_prep_read(
                sqe, read.source.fd, read.target + read.arrived, length, read.offset + read.arrived
            )
        sqe.user_data = read - self.reads
        self.queued += 1

    cdef void reap(self) noexcept nogil:
        cdef uring.io_uring_cqe *cqe
        cdef Read *read
        cdef int result
        while uring.io_uring_peek_cqe(&self.ring, &cqe) == 0:
            read = &self.reads[cqe.user_data]
            result = cqe.res
            uring.io_uring_cqe_seen(&self.ring, cqe)
            self.in_kernel -= 1
            self.complete(read, result)
        while self.reads_tail < self.reads_head and self.reads[self.reads_tail % self.reads_size].job == NULL:
            self.staging_tail = self.reads[self.reads_tail % self.reads_size].staging_end
            self.reads_tail += 1

    cdef void complete(self, Read *read, int result) noexcept nogil:
        """Finish the read, fail it, or attempt the rest."""
        cdef int code = 0
        if result > 0:
            self.tally.reads += 1
            if read.alignment > 1:
                self.count_direct_read()
            self.tally.bytes += result
            if read.arrived + result >= read.needed:
                self.finish(read, 0)
                return
            if result >= read.alignment:  # short: go on from the last aligned point
                read.arrived += result - result % read.alignment
                read.stalls = 0
            else:  # O_DIRECT would repeat this for ever. Either the file ends here, or a buffered read gets further.
                code = self.descriptors.check_size(read.source) or self.descriptors.make_buffered(read.source)
        elif result == 0:
            code = RESIZED
        elif (result == -EINVAL or result == -EFAULT) and read.alignment > 1:
            code = self.descriptors.make_buffered(read.source)  # the filesystem or the memory refuses O_DIRECT
        elif is_transient(result) and read.stalls < MAX_STALLS:
            read.stalls += 1
        else:
            code = -result
        if code:
            self.finish(read, code)
        else:
            self.attempt(read)

    cdef void finish(self, Read *read, int code) noexcept nogil:
        cdef const Extent *extent
        cdef Py_ssize_t i
        cdef int64_t start, end
        if code:
            fail(read.job, code, read.source.file, max(read.offset + read.arrived, read.extents[0].offset))
        for i in range(0 if code else read.count):
            extent = &read.extents[i]
            if extent.crcs != NULL:
                start = extent.offset - extent.offset % CHECKED_BLOCK - read.offset
                end = min(round_up(extent.offset + extent.length, CHECKED_BLOCK) - read.offset, read.needed)
                crc_blocks(read.target + start, end - start, extent.crcs)
            if read.staged:
                memcpy(read.job.slot + extent.place, read.target + (extent.offset - read.offset), extent.length)
        read.source.pins -= 1
        read.job.pending -= 1
        read.job = NULL
