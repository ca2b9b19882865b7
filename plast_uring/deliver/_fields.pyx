"""Writing the fields of batches from rows and their segments."""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_STRIDES, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc

import numpy as np


cdef extern from "token_loops.h" nogil:
    void convert_ids(const void *ids, size_t width, void *target, size_t target_width, size_t count, const void *next)
    void fill_ids(void *target, size_t width, size_t count, int64_t value)
    void count_ids(void *target, size_t width, size_t count)
    bint any_id_above(const void *ids, size_t width, size_t count, uint64_t highest)
    void fill_unset(void *to, size_t width, size_t count, int64_t value, const uint64_t *, size_t words, size_t first)
    size_t count_set(size_t count, const uint64_t *bits, size_t words, size_t first)

cdef enum:  # as Content, Holes and Bit in output.py
    TOKENS, NEXT_TOKENS, POSITIONS, SEGMENTS, ONES

cdef enum:
    NO_HOLES, AT_STARTS, AT_ENDS

cdef enum:
    NO_BIT, OWN_BIT, NEXT_BIT

cdef enum:
    FLOAT_BYTES = 4
    FLOAT_ONE = 0x3F800000

cdef struct Pattern:
    int64_t content
    int64_t holes
    int64_t fill
    int64_t bit

cdef struct Line:  # of the table in row_table.py
    int64_t tokens
    int64_t first
    int64_t stop
    int64_t runs_on
    int64_t sample_id
    int64_t source_id
    int64_t loss_bits


cdef char *address_of(array) except NULL:
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE)
    PyBuffer_Release(&view)
    return <char *>view.buf


cdef inline Py_ssize_t whole_lines(Py_ssize_t size) noexcept nogil:
    return (size + 63) & ~63


@cython.final
cdef class Writer:
    """For the rows of one chunk. `patterns` are rows of (content, holes, fill, bit), one for each field."""

    cdef Py_buffer tokens
    cdef Py_ssize_t steps
    cdef Py_ssize_t batch_size
    cdef int32_t seq_len
    cdef bint has_segments
    cdef const int64_t[::1] first
    cdef const int32_t[::1] ends
    cdef const uint8_t[::1] runs_on
    cdef bint checks_ids
    cdef const uint64_t[:, ::1] highest
    cdef const uint64_t[:, :, ::1] loss_bits
    cdef Py_ssize_t loss_words  # in a row; 0 if there are no loss bits

    def __cinit__(self, rows, int32_t seq_len):
        tokens, segments = rows.tokens, rows.segments
        if tokens.ndim != 3 or tokens.shape[2] < seq_len:
            raise ValueError("the tokens have the wrong shape")
        PyObject_GetBuffer(tokens, &self.tokens, PyBUF_STRIDES)
        self.steps, self.batch_size = tokens.shape[:2]
        self.seq_len = seq_len
        self.has_segments = segments is not None
        if self.has_segments:
            self.first, self.ends, self.runs_on = segments
            if not self.first.shape[0] - 1 == self.runs_on.shape[0] == self.steps * self.batch_size:
                raise ValueError("the segments are those of other rows")
        self.checks_ids = rows.check is not None
        if self.checks_ids:
            if rows.check.highest.shape != tokens.shape[:2]:
                raise ValueError("the highest ids are those of other rows")
            self.highest = rows.check.highest
        if rows.loss_bits is not None:
            if rows.loss_bits.shape[:2] != tokens.shape[:2] or 8 * rows.loss_bits.shape[2] < tokens.shape[2]:
                raise ValueError("the loss bits are those of other rows")
            self.loss_bits = rows.loss_bits.view(np.uint64)
            self.loss_words = self.loss_bits.shape[2]

    def __dealloc__(self):
        PyBuffer_Release(&self.tokens)

    def good_steps(self, size_t first=0, size_t most=2**31):
        """Check at `most` so many steps from `first` on. Returns where that ended: at them, or at a bad id."""
        cdef Py_ssize_t step = first, stop = min(first + most, <size_t>self.steps)
        with nogil:
            while step < stop and self.write_step(step, NULL, 0, NULL, 0):
                step += 1
        return step

    def make(self, const int64_t[:, ::1] patterns, dtype, Py_ssize_t first, Py_ssize_t count):
        """For each of `count` steps, a list of new arrays of [batch_size, seq_len]. Releases the GIL only once.

        The list ends before a step with an id that is too high.
        All fields share an allocation: with several, glibc returns the memory to the kernel after each batch.
        Only the last pattern may be of ONES.
        """
        cdef Py_ssize_t i, good = 0, width = dtype.itemsize
        self.check(patterns, first, count)
        cdef bint has_floats = patterns.shape[0] and patterns[patterns.shape[0] - 1, 0] == ONES
        cdef Py_ssize_t integers = patterns.shape[0] - has_floats, places = self.batch_size * self.seq_len
        cdef Py_ssize_t floats_at = whole_lines(integers * places * width)
        cdef Py_ssize_t size = floats_at + has_floats * places * FLOAT_BYTES
        cdef char **targets = <char **>malloc(count * sizeof(char *))
        if targets == NULL:
            raise MemoryError
        try:
            made = []
            for i in range(count):
                memory = np.empty(size + 64, np.uint8)
                targets[i] = address_of(memory)
                skip = -<uintptr_t>targets[i] % 64
                targets[i] += <Py_ssize_t>skip
                together = np.ndarray((integers, self.batch_size, self.seq_len), dtype, memory, skip)
                made.append([together[field] for field in range(integers)])
                if has_floats:
                    made[i].append(np.ndarray((self.batch_size, self.seq_len), np.float32, memory, skip + floats_at))
            with nogil:
                while good < count and self.write_step(
                    first + good, <const Pattern *>&patterns[0, 0], patterns.shape[0], targets[good], width
                ):
                    good += 1
        finally:
            free(targets)
        return made if good == count else made[:good]

    def offsets(self, Py_ssize_t step, Py_ssize_t at_least):
        """A step's `cu_seqlens`, padded to `at_least` segments, and its longest segment. Padding counts as one."""
        if not 0 <= step < self.steps:
            raise ValueError("there is no such step")
        cdef Py_ssize_t segments = max(at_least, self.count(step))
        result = np.empty(1 + segments, np.int32)
        return result, self.write_offsets(step, <uint32_t *>address_of(result), segments)

    def counts(self):
        """The segments in each step, as `offsets` counts them."""
        return [self.count(step) for step in range(self.steps)]

    def count_targets(self, pattern):
        """For each step and row, the places that a field of this pattern does not fill."""
        cdef Pattern own = Pattern(pattern[0], pattern[1], pattern[2], pattern[3])
        cdef Py_ssize_t row
        self.check_pattern(own)
        counts = np.empty((self.steps, self.batch_size), np.int64)
        cdef int64_t *out = <int64_t *>address_of(counts)
        with nogil:
            for row in range(self.steps * self.batch_size):
                out[row] = self.targets_in(row, own)
        return counts

    def tabulate(
        self, uint8_t[::1] slot, const int64_t[:, :] sample_ids, const int64_t[:, :] source_ids, Py_ssize_t limit
    ):
        """Write what row_table.py describes into the slot that has the tokens. Returns the parts of a `RowTable`.

        A `limit` other than 0 pads the offsets to so many segments, and ends the table before a step that has more.
        """
        cdef Py_ssize_t[3] last = [self.steps - 1, self.batch_size - 1, self.tokens.shape[2]]
        cdef Py_ssize_t step = 0, row, segments, own, word
        cdef int64_t base = <char *>self.tokens.buf - <char *>&slot[0]
        cdef int64_t start = base + sum([last[i] * self.tokens.strides[i] for i in range(3)])
        cdef int64_t bits = 0
        if self.loss_words:
            bits = <char *>&self.loss_bits[0, 0, 0] - <char *>&slot[0]
            if bits < start:
                raise ValueError("the loss bits do not lie behind the tokens")
            start = bits + 8 * self.loss_words * self.steps * self.batch_size
        start += -start & 7
        cdef int64_t stop = start + self.steps * self.batch_size * sizeof(Line)
        if base < 0 or stop > slot.shape[0]:
            raise ValueError("the tokens lie outside the slot, or leave no room in it")
        if not (
            sample_ids.shape[0] == source_ids.shape[0] == self.steps
            and sample_ids.shape[1] == source_ids.shape[1] == self.batch_size
        ):
            raise ValueError("the ids are those of other rows")
        offsets = np.empty((self.steps, 3), np.int64)
        cdef int64_t *summary = <int64_t *>address_of(offsets)
        cdef Line *line = <Line *>&slot[start]
        with nogil:
            while step < self.steps:
                segments = max(limit, self.count(step))
                if 0 < limit < segments:
                    break
                if stop + 4 * (segments + 1) > slot.shape[0]:
                    raise ValueError("the slot has no room for the offsets")
                summary[3 * step], summary[3 * step + 1] = stop, segments + 1
                summary[3 * step + 2] = self.write_offsets(step, <uint32_t *>&slot[stop], segments)
                word = stop // 4 + 1
                for row in range(self.batch_size):
                    own = self.segments_in(step * self.batch_size + row)
                    line.tokens = base + step * self.tokens.strides[0] + row * self.tokens.strides[1]
                    line.first, line.stop = word, word + own
                    line.runs_on = self.runs_on[step * self.batch_size + row] if self.has_segments else 1
                    line.sample_id, line.source_id = sample_ids[step, row], source_ids[step, row]
                    line.loss_bits = bits + 8 * self.loss_words * (step * self.batch_size + row)
                    word += own + self.is_padded(step * self.batch_size + row)
                    line += 1
                stop += 4 * (segments + 1)
                step += 1
        return start, stop, offsets[:step]

    cdef inline Py_ssize_t segments_in(self, Py_ssize_t row) noexcept nogil:
        """Without its padding. `row` counts through all steps."""
        return self.first[row + 1] - self.first[row] if self.has_segments else 1

    cdef inline bint is_padded(self, Py_ssize_t row) noexcept nogil:
        return self.has_segments and (self.segments_in(row) == 0 or self.ends[self.first[row + 1] - 1] < self.seq_len)

    cdef Py_ssize_t count(self, Py_ssize_t step) noexcept nogil:
        cdef Py_ssize_t row, total = 0
        for row in range(step * self.batch_size, (step + 1) * self.batch_size):
            total += self.segments_in(row) + self.is_padded(row)
        return total

    cdef inline const uint64_t *bits_of(self, Py_ssize_t row) noexcept nogil:
        return &self.loss_bits[0, 0, 0] + row * self.loss_words if self.loss_words else NULL

    cdef Py_ssize_t targets_in(self, Py_ssize_t row, Pattern pattern) noexcept nogil:
        cdef Py_ssize_t i, first, stop, start = 0, total = 0, segments = self.segments_in(row)
        cdef const int32_t *ends = &self.ends[self.first[row]] if self.has_segments else &self.seq_len
        cdef bint runs_on = self.runs_on[row] if self.has_segments else True
        for i in range(segments):
            first = start + (pattern.holes == AT_STARTS)
            stop = ends[i] - (pattern.holes == AT_ENDS and not (runs_on and i == segments - 1))
            if pattern.bit == NO_BIT:
                total += stop - first
            else:
                total += count_set(stop - first, self.bits_of(row), self.loss_words, first + (pattern.bit == NEXT_BIT))
            start = ends[i]
        return total

    cdef uint32_t write_offsets(self, Py_ssize_t step, uint32_t *out, Py_ssize_t segments) noexcept nogil:
        """Repeats the last offset until there are so many segments. Returns the longest."""
        cdef Py_ssize_t row, i, count = 0, top = step * self.batch_size
        cdef uint32_t longest = 0
        out[0] = 0
        for row in range(self.batch_size):
            if self.has_segments:
                for i in range(self.first[top + row], self.first[top + row + 1]):
                    count += 1
                    out[count] = row * self.seq_len + self.ends[i]
            if not self.has_segments or self.is_padded(top + row):
                count += 1
                out[count] = (row + 1) * self.seq_len
        for i in range(count):
            longest = max(longest, out[i + 1] - out[i])
        for i in range(count, segments):
            out[i + 1] = out[count]
        return longest

    cdef int check(self, const int64_t[:, ::1] patterns, Py_ssize_t first, Py_ssize_t count) except -1:
        if patterns.shape[1] != 4 or not 0 <= first < first + count <= self.steps:
            raise ValueError("the patterns or the steps do not fit")
        for i in range(patterns.shape[0]):
            self.check_pattern((<const Pattern *>&patterns[i, 0])[0])
            if patterns[i, 0] == ONES and i < patterns.shape[0] - 1:
                raise ValueError("the field of floats is not the last")
        return 0

    cdef int check_pattern(self, Pattern pattern) except -1:
        if (pattern.content == NEXT_TOKENS or pattern.bit == NEXT_BIT) and self.tokens.shape[2] == self.seq_len:
            raise ValueError("the rows have no token to spare")
        if pattern.bit != NO_BIT and not self.loss_words:
            raise ValueError("the rows have no loss bits")
        return 0

    cdef bint write_step(
        self, Py_ssize_t step, const Pattern *patterns, Py_ssize_t fields, char *out, Py_ssize_t width
    ) noexcept nogil:
        """A row is checked and all its fields are written while it is in the CPU's first cache. False at a bad id."""
        cdef Py_ssize_t row, number, field, segments = 1, row_bytes = self.seq_len * width
        cdef const int32_t *ends = &self.seq_len
        cdef bint runs_on = True
        cdef const char *tokens
        cdef char *target
        cdef Py_ssize_t own_width
        for row in range(self.batch_size):
            tokens = <const char *>self.tokens.buf + step * self.tokens.strides[0] + row * self.tokens.strides[1]
            if self.checks_ids and any_id_above(
                tokens, self.tokens.itemsize, self.tokens.shape[2], self.highest[step, row]
            ):
                return False
            number = step * self.batch_size + row
            if self.has_segments:
                ends = &self.ends[self.first[number]]
                segments = self.first[number + 1] - self.first[number]
                runs_on = self.runs_on[number]
            for field in range(fields):
                target, own_width = out + (field * self.batch_size + row) * row_bytes, width
                if patterns[field].content == ONES:
                    own_width = FLOAT_BYTES
                    target = out + whole_lines(field * self.batch_size * row_bytes) + row * self.seq_len * own_width
                self.write_row(
                    patterns[field], tokens, self.bits_of(number), ends, segments, runs_on, target, own_width
                )
        return True

    cdef inline void write_row(
        self,
        Pattern pattern,
        const char *tokens,
        const uint64_t *bits,
        const int32_t *ends,
        Py_ssize_t segments,
        bint runs_on,
        char *out,
        Py_ssize_t width,
    ) noexcept nogil:
        cdef Py_ssize_t i, start = 0, used = ends[segments - 1] if segments else 0, stored = self.tokens.itemsize
        if pattern.content == TOKENS or pattern.content == NEXT_TOKENS:
            tokens += stored if pattern.content == NEXT_TOKENS else 0
            convert_ids(tokens, stored, out, width, used, tokens + self.tokens.strides[1])
        elif pattern.content == ONES:
            fill_ids(out, width, used, FLOAT_ONE)
        if pattern.bit != NO_BIT:
            fill_unset(out, width, used, pattern.fill, bits, self.loss_words, pattern.bit == NEXT_BIT)
        for i in range(segments):
            if pattern.content == POSITIONS:
                count_ids(out + start * width, width, ends[i] - start)
            elif pattern.content == SEGMENTS:
                fill_ids(out + start * width, width, ends[i] - start, i + 1)
            if pattern.holes == AT_STARTS:
                fill_ids(out + start * width, width, 1, pattern.fill)
            elif pattern.holes == AT_ENDS and not (runs_on and i == segments - 1):
                fill_ids(out + (ends[i] - 1) * width, width, 1, pattern.fill)
            start = ends[i]
        if used < self.seq_len:
            fill_ids(out + used * width, width, self.seq_len - used, pattern.fill)
