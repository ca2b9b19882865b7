"""Packing documents into rows, and the records in which a plan keeps those rows.

Saved states depend on which pieces share a row, and on the order of both: they must be the same in all releases.

A row's record has, for each piece in the order of the stream, the gap since the last one's end (or since 0) and its
length, as LEB128. A row's entry is its record's offset, shifted over a check of the row's number and pieces.
"""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy

from ._shuffle cimport fold

import numpy as np


cdef extern from "../guard.h" nogil:
    void guard_install()
    int guarded_call(void (*function)(void *) noexcept nogil, void *argument)
    int __builtin_ctzll(unsigned long long)

cdef enum:
    MAX_LEVELS = 6  # of 64 branches each, which is enough for any int32
    CHECK_BITS = 20
    CHECK_MASK = (1 << CHECK_BITS) - 1


cdef inline uint8_t *put(uint8_t *out, uint64_t value) noexcept nogil:
    while value > 127:
        out[0] = (value & 127) | 128
        out += 1
        value >>= 7
    out[0] = value
    return out + 1


cdef inline int64_t get(const uint8_t **at, const uint8_t *end) noexcept nogil:
    """The next number, or -1 if there is none below 2^56."""
    cdef int64_t value = 0
    cdef int shift = 0
    while at[0] < end and shift < 56:
        value |= <int64_t>(at[0][0] & 127) << shift
        shift += 7
        at[0] += 1
        if (at[0] - 1)[0] < 128:
            return value
    return -1


cdef struct RoomSet:
    # Level 0 has a bit for each number in the set, and each further level a bit for each word below that is not 0.
    uint64_t *levels[MAX_LEVELS]
    int depth


cdef inline void add_room(RoomSet *rooms, Py_ssize_t room) noexcept nogil:
    cdef int level
    for level in range(rooms.depth):
        rooms.levels[level][room >> 6] |= 1ULL << (room & 63)
        room >>= 6


cdef inline void remove_room(RoomSet *rooms, Py_ssize_t room) noexcept nogil:
    cdef int level
    for level in range(rooms.depth):
        rooms.levels[level][room >> 6] &= ~(1ULL << (room & 63))
        room >>= 6
        if rooms.levels[level][room]:
            break


cdef inline Py_ssize_t least_room(const RoomSet *rooms, Py_ssize_t needed) noexcept nogil:
    """The lowest number in the set that is `needed` or more, or -1."""
    cdef int level
    cdef uint64_t bits
    for level in range(rooms.depth):
        bits = rooms.levels[level][needed >> 6] >> (needed & 63)
        if bits:
            needed += __builtin_ctzll(bits)
            while level:
                level -= 1
                needed = 64 * needed + __builtin_ctzll(rooms.levels[level][needed])
            return needed
        needed = (needed >> 6) + 1
    return -1


cdef void best_fit(const int32_t[::1] lengths, Py_ssize_t count, int32_t seq_len, int32_t[::1] row_of):
    """Longest piece first, each into the fullest row that has room for it."""
    cdef int32_t[::1] top = np.full(seq_len + 1, -1, np.int32)  # by length, and later by room: a stack
    cdef int32_t[::1] below = np.empty(count, np.int32)
    cdef int32_t[::1] ordered = np.empty(count, np.int32)
    cdef uint64_t[::1] words = np.zeros(seq_len // 32 + 2 * MAX_LEVELS, np.uint64)
    cdef RoomSet rooms  # those whose stacks are not empty
    cdef Py_ssize_t i, length, room, done = 0, used = 0, highest = seq_len
    cdef int32_t piece, row, rows = 0
    rooms.depth = 0
    with nogil:
        while highest:
            highest >>= 6
            rooms.levels[rooms.depth] = &words[used]
            rooms.depth += 1
            used += highest + 2  # a search may look one word further

        for i in range(count - 1, -1, -1):
            below[i], top[lengths[i]] = top[lengths[i]], i
        for length in range(seq_len, 0, -1):
            while top[length] >= 0:
                ordered[done] = top[length]
                top[length] = below[top[length]]
                done += 1

        for i in range(count):
            piece = ordered[i]
            length = lengths[piece]
            room = least_room(&rooms, length)
            if room >= 0:
                row = top[room]
                top[room] = below[row]
                if top[room] < 0:
                    remove_room(&rooms, room)
            else:
                room, row = seq_len, rows
                rows += 1
            row_of[piece] = row
            room -= length
            below[row], top[room] = top[room], row
            add_room(&rooms, room)


def cut(const int64_t[::1] ends, int64_t at, int64_t seq_len, int64_t[::1] out):
    """Write the ends of the pieces after token `at`, while there is room. Returns the documents and the pieces done."""
    cdef Py_ssize_t done = 0, count = 0
    while done < ends.shape[0] and count < out.shape[0]:
        if at < ends[done]:
            at += min(seq_len, ends[done] - at)
            out[count] = at
            count += 1
        else:
            done += 1
    return done, count


def pack(
    const int64_t[::1] starts,
    const int32_t[::1] lengths,
    int32_t seq_len,
    bint share_rows,
    int64_t first_row,
    int64_t first_byte,
):
    """The records and the entries of a group's rows, in the order of their first pieces."""
    cdef Py_ssize_t i, piece, rows = 0, count = lengths.shape[0]
    cdef int32_t[::1] row_of = np.arange(count, dtype=np.int32)
    if share_rows:
        best_fit(lengths, count, seq_len, row_of)
    cdef int32_t[::1] head = np.full(count, -1, np.int32)
    cdef int32_t[::1] following = np.empty(count, np.int32)
    cdef uint8_t[::1] records = np.empty(14 * count, np.uint8)
    cdef uint64_t[::1] entries = np.empty(count, np.uint64)
    cdef uint8_t *out = &records[0]
    cdef int64_t end
    cdef uint64_t check
    with nogil:
        for i in range(count - 1, -1, -1):
            following[i], head[row_of[i]] = head[row_of[i]], i
        for i in range(count):
            if head[row_of[i]] == i:
                entries[rows] = <uint64_t>(first_byte + (out - &records[0])) << CHECK_BITS
                piece, end, check = i, 0, first_row + rows
                while piece >= 0:
                    out = put(put(out, starts[piece] - end), lengths[piece])
                    end = starts[piece] + lengths[piece]
                    check = fold(fold(check, starts[piece]), end)
                    piece = following[piece]
                entries[rows] |= check & CHECK_MASK
                rows += 1
    return np.asarray(records[:out - &records[0]]), np.asarray(entries[:rows])


cdef struct Plan:
    const uint8_t *records
    int64_t record_bytes  # the entries follow
    int64_t rows
    int64_t first_token
    int64_t tokens
    int64_t width

cdef struct Unpacking:
    const Plan *plans
    const int64_t *source_ids
    const int64_t *sample_ids
    Py_ssize_t rows
    int64_t seq_len
    int64_t row_bytes
    Py_ssize_t room
    int64_t *spans
    int32_t *ends
    int64_t *first
    int32_t *filled
    Py_ssize_t row  # how far it got


cdef void unpack_rows(void *argument) noexcept nogil:
    """Counts all pieces, and writes those that there is room for."""
    cdef Unpacking *job = <Unpacking *>argument
    cdef const Plan *plan
    cdef const uint8_t *at
    cdef uint64_t[2] entries
    cdef uint64_t check, stop
    cdef int64_t sample, gap, length, end, column, count = 0
    while job.row < job.rows:
        sample, column = job.sample_ids[job.row], 0
        if sample >= 0:
            plan = &job.plans[job.source_ids[job.row]]
            entries[1] = <uint64_t>plan.record_bytes << CHECK_BITS
            memcpy(entries, plan.records + plan.record_bytes + 8 * sample, 16 if sample + 1 < plan.rows else 8)
            stop = entries[1] >> CHECK_BITS
            if not entries[0] >> CHECK_BITS < stop <= <uint64_t>plan.record_bytes:
                return
            at, end, check = plan.records + (entries[0] >> CHECK_BITS), 0, sample
            while at < plan.records + stop:
                gap = get(&at, plan.records + stop)
                length = get(&at, plan.records + stop)
                if gap < 0 or not 0 < length <= job.seq_len - column or end + gap + length > plan.tokens:
                    return
                if count < job.room:
                    job.spans[3 * count] = plan.first_token + end + gap
                    job.spans[3 * count + 1] = length
                    job.spans[3 * count + 2] = job.row * job.row_bytes + column * plan.width
                    job.ends[count] = column + length
                check = fold(fold(check, end + gap), end + gap + length)
                end += gap + length
                column += length
                count += 1
            if (check ^ entries[0]) & CHECK_MASK:
                return
        job.filled[job.row] = column
        job.row += 1
        job.first[job.row] = count


def unpack(
    const int64_t[:, ::1] plans,
    const int64_t[:, ::1] source_ids,
    const int64_t[:, ::1] sample_ids,
    int64_t seq_len,
    int64_t row_bytes,
):
    """The spans of rows, the `first` and `ends` of their segments, and the tokens in each.

    `plans` has a `Plan` for each source. If one is damaged, the result is the number of its source.
    """
    cdef Py_ssize_t rows = sample_ids.shape[0] * sample_ids.shape[1]
    first, filled = np.zeros(rows + 1, np.int64), np.empty(rows, np.int32)
    cdef int64_t[::1] first_view = first
    cdef int32_t[::1] filled_view = filled, ends_view
    cdef int64_t[:, ::1] spans_view
    cdef Unpacking job
    cdef Py_ssize_t room = 0, needed = 8 * rows
    guard_install()
    while needed > room:
        room = needed
        spans, ends = np.empty((room, 3), np.int64), np.empty(room, np.int32)
        spans_view, ends_view = spans, ends
        job = Unpacking(
            <const Plan *>&plans[0, 0], &source_ids[0, 0], &sample_ids[0, 0], rows, seq_len, row_bytes, room,
            &spans_view[0, 0], &ends_view[0], &first_view[0], &filled_view[0], 0,
        )
        with nogil:
            guarded_call(unpack_rows, &job)
        if job.row < rows:
            return job.source_ids[job.row]
        needed = first_view[rows]
    return spans[:needed], first, ends[:needed], filled
