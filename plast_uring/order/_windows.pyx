"""Samples that are windows on the stream: where they lie, and where documents end inside them."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from ._shards cimport shard_of
from .._checksum cimport CHECKED_BLOCK, crc_of, place_mask

import numpy as np


cdef extern from "../guard.h" nogil:
    void guard_install()
    int guarded_call(void (*function)(void *) noexcept nogil, void *argument)

cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void *address)

cdef enum:
    GROUP = 32  # spans whose documents are searched for side by side

ctypedef fused token_t:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef struct Table:  # a shard's `Boundaries`. The arrays may be unaligned, and nothing in them is trusted.
    const char *places
    const char *lengths  # or NULL
    int64_t count
    int64_t unit  # 0 if the table is not mapped
    const char *file  # that `places` lies in, if it has checksums; else NULL
    int64_t file_size
    const char *checksums
    uint64_t salt

cdef struct Span:
    int64_t start
    int64_t length
    int64_t place

cdef struct Search:  # for the last entry of a shard's table that is at or before `wanted`. It is in [low, high)
    Py_ssize_t shard
    int64_t wanted
    int64_t low
    int64_t high
    int64_t low_place
    int64_t high_place
    int64_t guess

cdef const uint64_t BEGINS = 1ULL << 62  # as in dataset/documents.py

cdef struct Cutting:
    const Py_buffer *tokens
    const int64_t *source_ids
    const Span *spans
    Py_ssize_t span_count
    int64_t row_bytes
    const int64_t *separators
    const int64_t *starts
    const Table *tables
    Py_ssize_t shards
    int64_t length  # of the current row, without its last target
    int64_t targets  # the tokens that a row has beyond its inputs
    int64_t *first
    uint8_t *runs_on
    int32_t *ends
    Py_ssize_t room
    Py_ssize_t count
    Py_ssize_t row  # how far it got
    Py_ssize_t shard  # whose table is being read


def windows(
    const int64_t[:, ::1] source_ids,
    const int64_t[:, ::1] sample_ids,
    const int64_t[::1] first_tokens,
    const int64_t[::1] input_ends,
    int64_t seq_len,
    int64_t row_tokens,
    int64_t row_bytes,
):
    """A span for each sample, and the tokens in each row. A padding row has no span, but keeps its place.

    A row is short if it would pass its source's entry in `input_ends`, the end of the tokens that can be inputs.
    """
    cdef Py_ssize_t row, count = 0, rows = sample_ids.shape[0] * sample_ids.shape[1]
    cdef const int64_t *sources = &source_ids[0, 0]
    cdef const int64_t *samples = &sample_ids[0, 0]
    spans, filled = np.empty((rows, 3), np.int64), np.empty(rows, np.int32)
    cdef int64_t[:, ::1] out = spans
    cdef int32_t[::1] filled_view = filled
    for row in range(rows):
        filled_view[row] = 0
        if samples[row] >= 0:
            out[count, 0] = first_tokens[sources[row]] + samples[row] * seq_len
            out[count, 1] = row_tokens - max(0, out[count, 0] + seq_len - input_ends[sources[row]])
            filled_view[row] = out[count, 1]
            out[count, 2] = row * row_bytes
            count += 1
    return spans[:count], filled


def unmapped(
    const int64_t[:, ::1] source_ids,
    const int64_t[:, ::1] spans,
    int64_t row_bytes,
    const int64_t[::1] separators,
    const int64_t[::1] starts,
    const int64_t[:, ::1] tables,
):
    """The shards whose tables `segments` would need for these spans, and would not find."""
    cdef Py_ssize_t i, shard
    cdef const int64_t *sources = &source_ids[0, 0]
    cdef set missing = set()
    for i in range(spans.shape[0]):
        if separators[sources[spans[i, 2] // row_bytes]] < 0:
            shard = shard_of(&starts[0], tables.shape[0], spans[i, 0])
            while starts[shard] < spans[i, 0] + spans[i, 1]:
                if tables[shard, 3] == 0 and starts[shard] < starts[shard + 1]:
                    missing.add(shard)
                shard += 1
    return missing


cdef inline int64_t place(const Table *table, int64_t i, int64_t size) noexcept nogil:
    """Entry i, with the shard's own ends before the first and after the last."""
    cdef int64_t value
    if i < 0 or i >= table.count:
        return 0 if i < 0 else size
    memcpy(&value, table.places + 8 * i, 8)
    return value


cdef inline Search search_for(const Cutting *job, Py_ssize_t shard, int64_t token) noexcept nogil:
    cdef const Table *table = &job.tables[shard]
    cdef int64_t start = job.starts[shard], size = (job.starts[shard + 1] - start) * table.unit
    return Search(shard, (token - start) * table.unit, -1, table.count if size else 0, 0, size, 0)


cdef void finish_searches(Cutting *job, Search *searches, Py_ssize_t count) noexcept nogil:
    """Guesses by proportion, which touches few pages, and halves the range too where guessing does badly.

    Nearly every guess misses the CPU's cache. So all searches take a step together, and their misses overlap.
    """
    cdef Py_ssize_t[GROUP] unfinished
    cdef Search *own
    cdef const Table *table
    cdef Py_ssize_t i, left = 0, tries = 0
    cdef int64_t found, is_low
    cdef double share
    for i in range(count):
        unfinished[left] = i
        left += searches[i].high - searches[i].low > 1
    while left:
        for i in range(left):
            own = &searches[unfinished[i]]
            share = 0.5
            if (tries < 4 or tries % 2) and 0 <= own.low_place < own.high_place:
                share = <double>(own.wanted - own.low_place) / (own.high_place - own.low_place)
            own.guess = min(max(own.low + <int64_t>(share * (own.high - own.low)), own.low + 1), own.high - 1)
            prefetch(job.tables[own.shard].places + 8 * own.guess)
        count, left = left, 0
        for i in range(count):
            own = &searches[unfinished[i]]
            job.shard, table = own.shard, &job.tables[own.shard]
            found = place(table, own.guess, 0)
            is_low = -<int64_t>(found <= own.wanted)  # a mask, since a branch would go wrong every other time
            own.low ^= (own.low ^ own.guess) & is_low
            own.low_place ^= (own.low_place ^ found) & is_low
            own.high ^= (own.high ^ own.guess) & ~is_low
            own.high_place ^= (own.high_place ^ found) & ~is_low
            unfinished[left] = unfinished[i]
            left += own.high - own.low > 1
        tries += 1


cdef void find_first_documents(Cutting *job, const Span *spans, Search *searches, Py_ssize_t count) noexcept nogil:
    """For so many spans, as far as their sources have tables."""
    cdef Py_ssize_t i
    for i in range(count):
        searches[i] = Search(0, 0, -1, 0, 0, 0, 0)
        if job.separators[job.source_ids[spans[i].place // job.row_bytes]] < 0:
            searches[i] = search_for(job, shard_of(job.starts, job.shards, spans[i].start), spans[i].start)
    finish_searches(job, searches, count)
    for i in range(count):
        if searches[i].low >= 0 and job.tables[searches[i].shard].lengths:
            prefetch(job.tables[searches[i].shard].lengths + 4 * searches[i].low)


cdef inline void end_at(Cutting *job, int64_t column) noexcept nogil:
    if job.count < job.room:
        job.ends[job.count] = column
    job.count += 1
    job.runs_on[job.row] = column != job.length


cdef inline bint is_intact(const Table *table, int64_t i, int64_t *checked) noexcept nogil:
    """Whether places i and i + 1 match their checksums. The blocks before `checked` are taken to, and it moves on.

    Nothing else needs a check: a search only finds these two, and a length is only compared with them.
    """
    cdef int64_t start = table.places - table.file + 8 * max(i, 0)
    cdef int64_t end = table.places - table.file + 8 * min(i + 2, table.count)
    cdef int64_t at = max(checked[0], start - start % CHECKED_BLOCK)
    cdef uint32_t stored
    while at < end:
        memcpy(&stored, table.checksums + 4 * (at // CHECKED_BLOCK), 4)
        stored ^= place_mask(table.salt, at // CHECKED_BLOCK)
        if crc_of(table.file + at, min(<int64_t>CHECKED_BLOCK, table.file_size - at)) != stored:
            return False
        at += CHECKED_BLOCK
    checked[0] = at
    return True


cdef bint cut_by_tables(Cutting *job, int64_t first, int64_t stop, int64_t column, Search search) noexcept nogil:
    """For the tokens that a row has from a column on. Returns False at a damaged entry.

    Each document that they touch is checked against its neighbours.
    """
    cdef int64_t token = first, start, size, i, begin, end, checked
    cdef int32_t length
    cdef const Table *table
    job.shard = search.shard
    while token < stop:
        if job.shard != search.shard:
            search = search_for(job, job.shard, token)
            finish_searches(job, &search, 1)
        table, start = &job.tables[job.shard], job.starts[job.shard]
        size = (job.starts[job.shard + 1] - start) * table.unit
        i, checked = search.low, 0
        while token < min(stop, job.starts[job.shard + 1]):
            begin, end = place(table, i, size), place(table, i + 1, size)
            # A search that a passing fault has misled may have stopped past the token.
            if table.file != NULL and not (is_intact(table, i, &checked) and begin <= (token - start) * table.unit):
                return False
            if not 0 <= begin <= end <= size or end % table.unit or (i < 0 and table.lengths and end):
                return False
            if table.lengths and i >= 0:
                memcpy(&length, table.lengths + 4 * i, 4)
                if end - begin != length * table.unit:
                    return False
            if start + end // table.unit > token:
                token = start + end // table.unit
                if token <= stop:
                    end_at(job, column + token - first)
            i += 1
        job.shard += 1
    return True


cdef void cut_at(Cutting *job, const token_t *tokens, uint64_t separator) noexcept nogil:
    """A block is searched with no early exit, so that the search becomes vector instructions."""
    cdef Py_ssize_t i, block = 0, stop, count = job.length
    cdef token_t found, wanted = <token_t>(separator & (BEGINS - 1))
    if separator & BEGINS:  # a document ends where the next token is the separator
        tokens += 1
        count = min(count, job.tokens.shape[2] - 1)
    while block < count:
        stop, found = min(block + 128, count), 0
        for i in range(block, stop):
            found |= tokens[i] == wanted
        if found:
            for i in range(block, stop):
                if tokens[i] == wanted:
                    end_at(job, i + 1)
        block = stop


cdef void cut_rows(void *argument) noexcept nogil:
    """Counts all segments, and writes those that there is room for."""
    cdef Cutting *job = <Cutting *>argument
    cdef const Py_buffer *view = job.tokens
    cdef const char *tokens
    cdef const Span *span
    cdef int64_t source, separator, column, length
    cdef Py_ssize_t done = 0, stop  # spans
    cdef Search[GROUP] searches
    while job.row < view.shape[0] * view.shape[1]:
        job.runs_on[job.row] = True
        source, column = job.source_ids[job.row], 0
        if source >= 0:
            separator = job.separators[source]
            stop, job.length = done, -job.targets
            while stop < job.span_count and job.spans[stop].place < (job.row + 1) * job.row_bytes:
                job.length += job.spans[stop].length
                stop += 1
            while done < stop:
                span = &job.spans[done]
                if done % GROUP == 0:
                    find_first_documents(job, span, searches, min(job.span_count - done, GROUP))
                length = min(span.length, job.length - column)  # the last target is in no segment
                if separator < 0:
                    if not cut_by_tables(job, span.start, span.start + length, column, searches[done % GROUP]):
                        return
                column += length
                done += 1
            tokens = <const char *>view.buf + job.row // view.shape[1] * view.strides[0]
            tokens += job.row % view.shape[1] * view.strides[1]
            if separator < 0:
                pass
            elif view.itemsize == 1:
                cut_at(job, <const uint8_t *>tokens, separator)
            elif view.itemsize == 2:
                cut_at(job, <const uint16_t *>tokens, separator)
            elif view.itemsize == 4:
                cut_at(job, <const uint32_t *>tokens, separator)
            else:
                cut_at(job, <const uint64_t *>tokens, separator)
            if job.runs_on[job.row]:
                end_at(job, job.length)
                job.runs_on[job.row] = True
        job.row += 1
        job.first[job.row] = job.count


def segments(
    tokens,
    const int64_t[:, ::1] source_ids,
    const int64_t[:, ::1] spans,
    int64_t row_bytes,
    const int64_t[::1] separators,
    const int64_t[::1] starts,
    const int64_t[:, ::1] tables,
    int64_t seq_len,
):
    """The `first`, `ends` and `runs_on` of rows. If a table is damaged, the result is the number of its shard.

    The spans are those of the rows, in their order. A source's separator is what `documents.separator` gives:
    -1 if its shards have tables.
    """
    cdef Py_ssize_t rows = source_ids.shape[0] * source_ids.shape[1], room = 0, needed = 8 * rows
    first, runs_on = np.zeros(rows + 1, np.int64), np.empty(rows, np.uint8)
    cdef int64_t[::1] first_view = first
    cdef uint8_t[::1] runs_on_view = runs_on
    cdef int32_t[::1] ends_view
    cdef Cutting job
    cdef Py_buffer view
    guard_install()
    while needed > room:
        room = needed
        ends = np.empty(room, np.int32)
        ends_view = ends
        job = Cutting(
            &view, &source_ids[0, 0], <const Span *>&spans[0, 0], spans.shape[0], row_bytes, &separators[0],
            &starts[0], <const Table *>&tables[0, 0], tables.shape[0], 0, tokens.shape[2] - seq_len, &first_view[0],
            &runs_on_view[0], &ends_view[0], room, 0, 0, 0,
        )
        PyObject_GetBuffer(tokens, &view, PyBUF_STRIDES)
        with nogil:
            guarded_call(cut_rows, &job)
        PyBuffer_Release(&view)
        if job.row < rows:
            return job.shard
        needed = job.count
    return first, ends[:needed], runs_on
