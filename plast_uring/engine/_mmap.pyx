"""The mmap backend."""

cimport cython
from libc.errno cimport EIO, errno
from libc.stdint cimport int64_t, uint32_t
from posix cimport mman
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport _SC_PAGESIZE, sysconf

from ._base cimport Engine, Extent, Job, fail
from ._descriptors cimport ALL_PINNED, MAX_GAP, Descriptors, OpenFile
from .._checksum cimport CHECKED_BLOCK
from .._memory cimport map_file

import numpy as np


cdef extern from "mapped_reads.h" nogil:
    struct mapped_copy:
        char *target
        const char *source
        size_t length
        const char *next_target
        const char *next_source
        uint32_t *crcs
        size_t before
        size_t after
    void guard_install()
    bint guard_displaced()
    int copy_mapped(mapped_copy *copy)
    int crc_mapped(const char *source, size_t length, uint32_t *out)
    int touch_mapped(const char *source, size_t length)

cdef enum:
    MAX_READ = 128 * 1024  # the kernel cuts one piece of advice to the read-ahead size, which is this by default
    SLOW_COPY_NS = 30000  # plus 1 ns per byte: above a page fault in memory, below a trip to the disk
    SUSPECT_READS = 16  # one slow copy may be the scheduler's doing; a second within this many is not
    TABLE_SPAN = 2 * 1024 * 1024  # one 4 KiB page table covers this much of a mapping
    MAX_TABLES = 8192
    MAX_CREDIT = 16 * FAULT_PAGES
    UNCHECKED_PAGES = 64  # counting the faults costs about as much as copying two pages


cdef inline int64_t now_ns() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return <int64_t>now.tv_sec * 1000000000 + now.tv_nsec


@cython.final
cdef class MmapEngine(Engine):
    """Copies extents out of file mappings, and announces up to `depth` reads ahead once copies have had to wait.

    On cached data the announcement would cost about as much as the copy. The clock tells the two cases apart,
    because mincore and cachestat do not answer truthfully for other users' files or on overlayfs.
    """

    def __cinit__(self, Descriptors descriptors, counters, str advice, int depth, int64_t read_bytes=0):
        """`read_bytes` is the size of all that it may be asked for, if that is less than all files."""
        self.attach(descriptors, counters, MAX_READ)
        self.advice = {"none": mman.MADV_NORMAL, "random": mman.MADV_RANDOM, "sequential": mman.MADV_SEQUENTIAL}[advice]
        self.depth = depth
        self.page_size = sysconf(_SC_PAGESIZE)
        self.limit_tables = (read_bytes or descriptors.files.total_bytes) > <int64_t>MAX_TABLES * TABLE_SPAN
        guard_install()

    @property
    def keeps_mappings(self):
        """Whether a file stays mapped. If not, most reads pay for a new mapping or a new page table."""
        return not self.limit_tables and self.descriptors.count <= self.descriptors.share()

    def view(self, int64_t file, int64_t offset, int64_t piece, int64_t stride, int64_t count):
        """Read-only bytes of a file's mapping, which stay valid after `close`.

        They span `count` pieces that begin `stride` apart. Only the pieces are brought in from the disk, and only
        until `interrupt`. They are checked now, and not when they are used.
        """
        mapped = self.unchecked_view(file, offset, piece, stride, count)
        if self.descriptors.known[file].checked_size:
            for _, start, length, _ in (wrong := self.mismatches_in_view(offset, piece, stride, count)):
                self.descriptors.files.read_again(file, start, np.empty(length, np.uint8))
            if wrong:  # the file is right now, so map it anew
                self.viewed = None
                self.descriptors.close()
                self.sums_reader.descriptors.close()
                mapped = self.unchecked_view(file, offset, piece, stride, count)
                for _, start, _, _ in self.mismatches_in_view(offset, piece, stride, count):
                    raise self.descriptors.error(EIO, file, start)
        elif code := self.descriptors.check_unchanged(file):
            raise self.descriptors.error(code, file, offset)
        return mapped

    def unchecked_view(self, int64_t file, int64_t offset, int64_t piece, int64_t stride, int64_t count):
        self.ensure_usable()
        if min(piece, stride, count) < 1:
            raise ValueError("a view cannot be empty")
        cdef int64_t i, done, length = (count - 1) * stride + piece
        if not (0 <= file < self.descriptors.count and 0 <= offset <= self.descriptors.known[file].size - length):
            raise ValueError(f"file {file} has no {length} bytes at {offset}")
        cdef OpenFile *source
        cdef int code = self.descriptors.pin(file, &source)
        if code == 0:
            source.pins -= 1
            code = self.descriptors.check_size(source)
        if code == 0 and (self.viewed is None or self.viewed_file != file):
            try:
                self.viewed = map_file(source.fd, source.size)
                self.viewed_file = file
                mman.madvise(self.viewed.address, self.viewed.size, self.advice)
            except OSError as error:
                code = error.errno
        if stride <= piece:
            piece, count = length, 1
        if code == 0:
            with nogil:
                for i in range(count):
                    if self.advice == mman.MADV_RANDOM:  # or each page would be a trip to the disk
                        self.will_need(self.viewed.address, offset + i * stride, offset + i * stride + piece)
                    done = 0
                    while done < piece and not (code or self.interrupted):
                        if touch_mapped(self.viewed.address + offset + i * stride + done, min(MAX_READ, piece - done)):
                            code = EIO
                        done += MAX_READ
                    if done < piece or code:
                        break
        if code:
            raise self.descriptors.error(code, file, offset)
        self.tally.reads += count
        self.tally.bytes += count * piece
        return np.frombuffer(self.viewed, np.uint8, length, offset)

    def close(self):
        self.viewed = None
        Engine.close(self)

    cdef list mismatches_in_view(self, int64_t offset, int64_t piece, int64_t stride, int64_t count):
        if stride <= piece:
            piece, count = (count - 1) * stride + piece, 1
        cdef int64_t[::1] storage = np.empty(sizeof(Extent) // 8 * count, np.int64)
        cdef Extent *extents = <Extent *>&storage[0]
        cdef int64_t i, start = 0, end, file = self.viewed_file
        cdef int failed = 0
        for i in range(count):
            extents[i] = Extent(file, offset + i * stride, piece, 0, NULL)
        _crcs = self.with_room_for_crcs(extents, count)
        with nogil:
            for i in range(count):
                start, end = extents[i].offset - extents[i].offset % CHECKED_BLOCK, extents[i].offset + piece
                end = min(end + (-end & (CHECKED_BLOCK - 1)), self.descriptors.known[file].checked_size)
                failed = self.interrupted or crc_mapped(self.viewed.address + start, end - start, extents[i].crcs)
                if failed:
                    break
        if failed and not self.interrupted:
            raise self.descriptors.error(EIO, file, start)
        return [] if failed else self.mismatches(extents, count)

    cdef void run(self, Job *job) noexcept nogil:
        cdef const Extent *first
        cdef OpenFile *source
        cdef Py_ssize_t count, announced = 0, suspect_until = 0  # extents
        cdef int ahead = 0  # reads that are announced and not yet copied
        cdef int code
        cdef int64_t end, started, ended = now_ns()
        cdef bint cold = False
        while job.issued < job.count and not self.interrupted:
            if cold and ahead <= self.depth // 2:
                announced = max(announced, job.issued)
                while ahead < self.depth and announced < job.count:
                    announced += self.announce(job, announced)
                    ahead += 1
            first = &job.extents[job.issued]
            count = self.neighbours(job, job.issued, MAX_GAP, &end)
            code = self.map(first.file, &source)
            if code == 0:
                code = self.copy(source, job, count)
            if code:
                fail(job, code, first.file, first.offset)
                return
            if not cold:
                started, ended = ended, now_ns()
                if ended - started > SLOW_COPY_NS + end - first.offset:
                    cold = job.issued - count <= suspect_until and self.advice != mman.MADV_NORMAL
                    suspect_until = job.issued - count + SUSPECT_READS * count
            ahead = max(0, ahead - 1)
            self.count_read(end - first.offset)

    cdef bint copy_cached(self, Job *job, const bint *interrupted) noexcept nogil:
        """Copy another engine's job for as long as its pages are in memory. Returns False if extents are left for it.

        Nothing fails here. The whole job is left in that case, so the error is always the other engine's.
        """
        cdef const Extent *first
        cdef OpenFile *source
        cdef Py_ssize_t count
        cdef int code = 0
        cdef bint unguarded = guard_displaced()
        cdef int64_t end, pages, unchecked = 0, faults_before, faults = thread_usage().ru_majflt
        while job.issued < job.count and not interrupted[0]:
            first = &job.extents[job.issued]
            count = self.neighbours(job, job.issued, MAX_GAP, &end)
            code = self.map(first.file, &source)
            if code == 0 and unguarded and (job.issued == 0 or job.extents[job.issued - 1].file != first.file):
                code = self.descriptors.check_size(source)
            if code:
                break
            pages = (end - 1) // self.page_size - first.offset // self.page_size + 1
            unchecked += pages
            if unchecked > min(self.credit, UNCHECKED_PAGES) or job.issued in (0, job.count - count):
                # One page stands for this read, which if it is cold would wait for each of its pages in turn.
                touch_mapped(source.mapping + (first.offset + end) // 2, 1)
                faults_before, faults = faults, thread_usage().ru_majflt
                self.credit = min(self.credit + unchecked, MAX_CREDIT) - (faults - faults_before) * pages * FAULT_PAGES
                unchecked = 0
                if self.credit < 0:
                    self.credit = 0
                    code = self.descriptors.check_size(source)  # for the copies before this one
                    break
            code = self.copy(source, job, count)
            if code:
                break
            self.count_read(end - first.offset)
        if code:
            job.issued = 0
        return job.issued == job.count

    cdef int map(self, int64_t file, OpenFile **source_out) noexcept nogil:
        """Map a file. The mapping is good until the next call, since nothing here stays pinned."""
        cdef int code = self.descriptors.pin(file, source_out)
        if code:
            return EIO if code == ALL_PINNED else code
        cdef OpenFile *source = source_out[0]
        cdef void *address
        source.pins -= 1
        if source.mapping == NULL:
            address = mman.mmap(NULL, source.size, mman.PROT_READ, mman.MAP_SHARED, source.fd, 0)
            if address == mman.MAP_FAILED:
                return errno
            source.mapping = <char *>address
            mman.madvise(address, source.size, self.advice)
        return 0

    cdef Py_ssize_t announce(self, const Job *job, Py_ssize_t index) noexcept nogil:
        """Start one read in the background, and return how many extents it covers. The copy reports any failure."""
        cdef const Extent *first = &job.extents[index]
        cdef int64_t end
        cdef Py_ssize_t count = self.neighbours(job, index, MAX_GAP, &end)
        cdef OpenFile *source
        if self.map(first.file, &source) == 0:
            self.will_need(source.mapping, first.offset, end)
        return count

    cdef void will_need(self, char *mapping, int64_t start, int64_t end) noexcept nogil:
        start -= start % self.page_size
        mman.madvise(mapping + start, end - start, mman.MADV_WILLNEED)
        self.tally.submit_calls += 1

    cdef int copy(self, OpenFile *source, Job *job, Py_ssize_t count) noexcept nogil:
        """Issue the job's next `count` extents."""
        cdef const Extent *extent
        cdef const Extent *following
        cdef mapped_copy copy
        cdef Py_ssize_t i
        cdef int64_t end, checked_size = self.descriptors.known[source.file].checked_size
        for i in range(job.issued, job.issued + count):
            extent = following = &job.extents[i]
            if i + 1 < job.count and job.extents[i + 1].file == extent.file:
                following += 1
            copy.target, copy.next_target = job.slot + extent.place, job.slot + following.place
            copy.source, copy.next_source = source.mapping + extent.offset, source.mapping + following.offset
            copy.length, copy.crcs, end = extent.length, extent.crcs, extent.offset + extent.length
            copy.before, copy.after = extent.offset % CHECKED_BLOCK, min(-end & (CHECKED_BLOCK - 1), checked_size - end)
            if copy_mapped(&copy):
                return self.descriptors.check_size(source) or EIO
        job.issued += count
        # Past a truncated end, the rest of the page reads as zeros. So look at the size after the copies.
        if job.issued == job.count or job.extents[job.issued].file != source.file:
            return self.descriptors.check_size(source)
        return 0

    cdef void count_read(self, int64_t length) noexcept nogil:
        cdef int i
        self.tally.reads += 1
        self.tally.bytes += length
        # Page tables stay until a file is unmapped, and would grow to 2 GiB for each TiB that is read at random.
        self.tables += 1
        if self.limit_tables and self.tables >= MAX_TABLES:
            self.tables = 0
            for i in range(self.descriptors.used):
                self.descriptors.unmap(&self.descriptors.entries[i])
